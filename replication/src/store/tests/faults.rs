//! Recovery (R4): what each kind of damage makes of the copies.

use futures::FutureExt;

use super::*;
use crate::store::envelope::Format;

/// Far enough into a round of one entry to be in its frames.
const IN_FRAMES: u64 = 150;
const IN_HEADER: u64 = 20;

/// A node that has acknowledged one round for A and then one for B, with where the two rounds start.
async fn two_rounds() -> (Node, u64, u64) {
    let node = Node::new().await;
    node.write(A, 0, 3).await;
    let second = node.head();
    node.write(B, 0, 3).await;
    (node, 0, second)
}

async fn healths(node: &Node) -> [Health; 3] {
    [node.fence(A).await.0, node.fence(B).await.0, node.fence(STRANGER).await.0]
}

#[tokio::test(start_paused = true)]
async fn a_clean_end_leaves_every_copy_sound_and_open() {
    let (mut node, ..) = two_rounds().await;
    node.restart().await;
    node.write(A, 3, 4).await;
    node.lose_power().await;
    node.write(A, 4, 5).await;
    assert_eq!(healths(&node).await, [Health::Sound; 3]);
    node.assert_holds(A, 0, 5).await;
}

#[tokio::test(start_paused = true)]
async fn a_process_that_dies_half_way_through_writing_a_round_leaves_a_clean_end() {
    let (mut node, ..) = two_rounds().await;
    node.machine.disk.fail_next_write(journal::PATH);
    node.try_write(A, 3, 50).await.unwrap_err();
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Sound; 3]);
}

#[tokio::test(start_paused = true)]
async fn damage_to_the_last_rounds_frames_makes_just_their_copy_doubtful_for_good() {
    let (mut node, _, last) = two_rounds().await;
    node.flip_journal(last + IN_FRAMES);
    for _ in 0..2 {
        node.lose_power().await;
        assert_eq!(node.try_write(B, 0, 1).await, Err(Refusal::Fenced));
    }
    assert_eq!(healths(&node).await, [Health::Sound, Health::Doubtful, Health::Sound]);
    assert_eq!(node.fence(B).await.1, offset(0));
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_last_round_makes_every_copy_doubtful_even_those_never_heard_of() {
    let (mut node, _, last) = two_rounds().await;
    node.flip_journal(last + IN_HEADER);
    node.lose_power().await;
    node.lose_power().await;
    assert_eq!(healths(&node).await, [Health::Doubtful; 3]);
}

#[tokio::test(start_paused = true)]
async fn damage_before_the_last_sync_makes_a_copy_unknown_and_is_not_taken_for_the_end() {
    let (mut node, first, _) = two_rounds().await;
    node.flip_journal(first + IN_FRAMES);
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Unknown, Health::Sound, Health::Sound]);
    node.assert_holds(A, 1, 3).await;
    node.assert_holds(B, 0, 3).await;
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_earlier_round_makes_every_open_copy_unknown() {
    let (mut node, first, _) = two_rounds().await;
    node.flip_journal(first + IN_HEADER);
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Unknown; 3]);
    node.assert_holds(B, 0, 3).await;
}

#[tokio::test(start_paused = true)]
async fn after_a_pause_the_last_round_is_known_to_have_been_synced() {
    let (mut node, _, last) = two_rounds().await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    node.flip_journal(last + IN_FRAMES);
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Sound, Health::Unknown, Health::Sound]);
}

#[tokio::test(start_paused = true)]
async fn damaged_frames_in_the_journal_do_not_replace_good_ones_in_the_file() {
    let (mut node, first, _) = two_rounds().await;
    node.store.0.flushed(node.intake()).await;
    node.flip_journal(first + IN_FRAMES);
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Sound; 3]);
    node.assert_holds(A, 0, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_fence_still_holds_and_a_bound_frees_only_later_segments() {
    let mut node = Node::new().await;
    node.fence(A).await;
    node.flip_journal(IN_HEADER);
    node.restart().await;
    assert!(matches!(node.try_write(B, 0, 1).await, Err(Refusal::Failed(error)) if error.kind().is_transient()));

    node.store.bound_suspicion(B.id);
    node.rest().await;
    node.lose_power().await;
    assert_eq!(node.try_write(A, 0, 1).await, Err(Refusal::Fenced));
    node.write(B, 0, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_or_short_segment_file_makes_its_copy_unknown() {
    let (mut node, ..) = two_rounds().await;
    node.rest().await;
    node.machine.disk.lose_file(&log_path(A));
    node.machine.disk.inspect().open(&log_path(B)).unwrap().resize(200).unwrap();
    node.restart().await;
    assert_eq!(healths(&node).await, [Health::Unknown, Health::Unknown, Health::Sound]);
}

#[tokio::test(start_paused = true)]
async fn without_the_journal_or_the_catalog_nothing_is_sound_and_no_data_is_thrown_away() {
    for path in [journal::PATH, catalog::PATH] {
        let (mut node, ..) = two_rounds().await;
        node.rest().await;
        node.machine.disk.lose_file(path);
        node.restart().await;
        assert_eq!(healths(&node).await, [Health::Unknown; 3], "without the {path}");
        node.assert_holds(A, 0, 3).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flipped_bit_in_either_half_of_the_catalog_costs_nothing() {
    let (mut node, ..) = two_rounds().await;
    node.restart().await;
    for position in 0..node.machine.disk.inspect().open(catalog::PATH).unwrap().size().unwrap() - 8 {
        node.machine.disk.flip_bit(catalog::PATH, position);
        node.restart().await;
        assert!(!node.store.is_fenced(A) && !node.store.is_fenced(STRANGER), "byte {position}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_newer_format_is_refused_and_left_as_it_is() {
    let (node, ..) = two_rounds().await;
    let newer = Format { version: catalog::FORMAT.version + 1, ..catalog::FORMAT }.wrap(b"?");
    node.machine.disk.inspect().replace(catalog::PATH, &newer.repeat(2)).unwrap();
    let changes = node.machine.disk.counts().changes;
    let error = node.refusal_to_start().await;
    assert!(error.message().contains("newer release"), "{error}");
    assert_eq!(node.machine.disk.counts().changes, changes);
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_sync_nothing_is_acknowledged_and_the_node_fails() {
    let (node, ..) = two_rounds().await;
    node.machine.disk.fail_next_sync(journal::PATH);
    for number in 3..5 {
        let outcome = node.try_write(A, number, number + 1).await;
        assert!(matches!(outcome, Err(Refusal::Failed(error)) if error.kind() == ErrorKind::OutcomeUnknown));
    }
    assert!(node.store.fence(vec![A]).await.is_err());
    assert!(node.runtime.failed().now_or_never().unwrap().contains("restart"));
}

#[tokio::test(start_paused = true)]
async fn what_recovery_keeps_after_a_failed_sync_is_really_on_disk() {
    for seed in 0..8 {
        let mut node = Node::with(seed, StoreConfig::small()).await;
        node.write(A, 0, 20).await;
        node.machine.disk.fail_next_sync(files::DIRECTORY);
        node.rest().await;
        assert!(node.runtime.failed().now_or_never().is_some());
        node.restart().await;
        node.lose_power().await;
        node.assert_holds(A, 0, 20).await;
    }
}
