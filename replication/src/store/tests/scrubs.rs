//! Damage to the catalog and the journal is mended from memory, while the node still runs.

use super::*;

/// Scrubs, gives the mending its time, and checks that a start after a power cut finds nothing amiss.
async fn assert_mended(mut node: Node, what: &str) {
    Scrubber::new(&node.store).step(1 << 20).await;
    tokio::time::sleep(Duration::from_millis(40)).await;
    node.write(B, 0, 1).await;
    node.lose_power().await;
    let reports = [node.fence(A).await, node.fence(B).await, node.fence(STRANGER).await];
    assert_eq!(reports, [6, 1, 0].map(|end| (Health::Sound, offset(end))), "after damage to {what}");
    node.assert_holds(A, 0, 6).await;
}

/// A node whose journal alone has two rounds for A.
async fn journalled() -> Node {
    let node = Node::new().await;
    node.write(A, 0, 3).await;
    node.write(A, 3, 6).await;
    node
}

#[tokio::test(start_paused = true)]
async fn a_flipped_bit_anywhere_in_the_journal_costs_nothing_once_the_scrubber_has_passed() {
    for position in (0..journalled().await.head()).step_by(47) {
        let node = journalled().await;
        node.flip_journal(position);
        assert_mended(node, &format!("byte {position}")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_stamp_is_written_again() {
    let node = journalled().await;
    node.rest().await;
    let stamp = || node.machine.disk.inspect().open(journal::PATH).unwrap().read_up_to(node.head(), 40).unwrap();
    let intact = stamp();
    node.flip_journal(node.head() + 20);
    Scrubber::new(&node.store).step(1 << 20).await;
    tokio::time::sleep(Duration::from_millis(40)).await;
    assert_eq!(stamp(), intact);
}

#[tokio::test(start_paused = true)]
async fn a_lost_journal_or_catalog_is_made_again() {
    for path in [journal::PATH, catalog::PATH] {
        let node = journalled().await;
        node.machine.disk.lose_file(path);
        assert_mended(node, path).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_half_of_the_catalog_is_mended_before_the_other_goes_too() {
    let node = journalled().await;
    node.rest().await;
    let file = || node.machine.disk.inspect().read_whole(catalog::PATH).unwrap().unwrap();
    let intact = file();
    node.machine.disk.flip_bit(catalog::PATH, intact.len() as u64 - 1);
    Scrubber::new(&node.store).step(1 << 20).await;
    tokio::time::sleep(Duration::from_millis(40)).await;
    assert_eq!(file(), intact);
}

#[tokio::test(start_paused = true)]
async fn scrubbing_beside_writes_and_checkpoints_raises_no_false_alarm() {
    let node = Node::with(7, StoreConfig { journal_bytes: 16 << 10, ..StoreConfig::small() }).await;
    node.machine.disk.set_latency(Duration::ZERO..=Duration::from_millis(6));
    let write = async {
        for number in 0..300 {
            node.write(A, number, number + 1).await;
            tokio::time::sleep(Duration::from_millis(number % 7)).await;
        }
    };
    let scrub = async {
        loop {
            own_files::OwnFiles::new(&node.store).step(1 << 20).await;
            assert!(!node.store.0.state.lock().is_journal_damaged);
        }
    };
    tokio::select! {
        () = write => {}
        () = scrub => {}
    }
}
