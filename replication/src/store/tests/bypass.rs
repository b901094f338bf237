//! Large appends, which go straight to their segment file.

use super::*;

/// A node whose copy of A has one frame in its file, and so takes large appends there.
async fn settled() -> Node {
    let node = Node::new().await;
    node.write(A, 0, 1).await;
    node.rest().await;
    node
}

#[tokio::test(start_paused = true)]
async fn a_large_append_is_written_once_and_survives_a_power_cut_between_small_ones() {
    let mut node = settled().await;
    node.write(A, 1, 2).await;
    let head = node.head();
    node.write(A, 2, 40).await;
    assert_eq!(node.head() - head, journal::SECTOR, "the journal took more than a note");
    node.write(A, 40, 41).await;
    node.assert_holds(A, 0, 41).await;

    node.lose_power().await;
    node.assert_holds(A, 0, 41).await;
    assert_eq!(node.fence(A).await, (Health::Sound, offset(41)));
}

#[tokio::test(start_paused = true)]
async fn a_file_that_no_checkpoint_has_seen_gets_a_durable_name_with_its_first_large_append() {
    let mut node = Node::new().await;
    node.write(A, 0, 1).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let head = node.head();
    node.write(A, 1, 40).await;
    assert_eq!((node.head() - head, node.store.0.checkpointed_intake()), (journal::SECTOR, 0));
    node.lose_power().await;
    node.assert_holds(A, 0, 40).await;
}

#[tokio::test(start_paused = true)]
async fn frames_whose_sync_failed_are_not_acknowledged_and_do_not_count() {
    let mut node = settled().await;
    node.machine.disk.fail_next_sync(files::DIRECTORY);
    node.try_write(A, 1, 40).await.unwrap_err();
    node.restart().await;
    assert_eq!(node.fence(A).await, (Health::Sound, offset(1)));
}

#[tokio::test(start_paused = true)]
async fn damage_to_them_is_doubt_in_the_last_round_and_certain_before_it() {
    for (is_last, expected) in [(true, (Health::Doubtful, offset(1))), (false, (Health::Unknown, offset(20)))] {
        let mut node = settled().await;
        node.write(A, 1, 40).await;
        if !is_last {
            node.write(B, 0, 1).await;
        }
        node.rot(A, 20);
        node.lose_power().await;
        assert_eq!(node.fence(A).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_round_syncs_a_bounded_number_of_files_however_many_copies_take_bulk() {
    let node = Node::with(7, StoreConfig { journal_bytes: 4 << 20, ..StoreConfig::small() }).await;
    let to_all = |from, to| node.store.append((1..=100).map(|id| append(segment(id), from, to)).collect());
    to_all(0, 1).await;
    node.rest().await;
    let before = node.machine.disk.counts().syncs;
    assert!(to_all(1, 5).await.iter().all(Result::is_ok));
    assert_eq!(node.machine.disk.counts().syncs - before, 16 + 2, "16 files, their directory and the journal");
}

#[test]
fn the_cache_is_given_up_in_whole_steps_and_never_near_the_end() {
    const MIB: u64 = 1 << 20;
    assert!(files::left_behind(0, 7 * MIB).is_empty() && files::left_behind(8 * MIB, 11 * MIB).is_empty());
    assert_eq!(files::left_behind(7 * MIB, 8 * MIB), 0..4 * MIB);
    assert_eq!(files::left_behind(11 * MIB, 17 * MIB), 4 * MIB..12 * MIB);
}

#[tokio::test(start_paused = true)]
async fn only_a_read_that_needs_the_file_keeps_it_cached() {
    let node = settled().await;
    let is_cached = || node.store.0.state.lock().copy(A).caching == files::Caching::Keep;
    node.write(A, 1, 2).await;
    node.store.read(A, offset(1), offset(2), 1 << 10).await.unwrap();
    assert!(!is_cached());
    node.store.read(A, offset(0), offset(1), 1 << 10).await.unwrap();
    assert!(is_cached());
}
