//! Appends, fences and limits, on a disk that works.

use futures::{FutureExt, future::join_all};

use super::*;

#[tokio::test(start_paused = true)]
async fn an_append_is_taken_only_at_the_end_even_for_bytes_already_held() {
    let node = Node::new().await;
    assert_eq!(node.try_write(A, 1, 2).await, Err(Refusal::EndsAt(offset(0))));
    node.write(A, 0, 3).await;
    assert_eq!(node.try_write(A, 0, 3).await, Err(Refusal::EndsAt(offset(3))));
    assert_eq!(node.try_write(A, 4, 5).await, Err(Refusal::EndsAt(offset(3))));
}

#[tokio::test(start_paused = true)]
async fn pipelined_appends_to_many_segments_share_one_round() {
    let node = Node::new().await;
    node.write(A, 0, 1).await;
    let before = node.machine.disk.counts();
    let appends = (0..2).flat_map(|number| (10..60).map(move |id| append(segment(id), number, number + 1)));
    let outcomes = join_all(appends.map(|append| node.store.append(vec![append]))).await;
    assert!(outcomes.iter().flatten().all(Result::is_ok));
    let after = node.machine.disk.counts();
    assert_eq!(after.syncs - before.syncs, 1);
    assert_eq!(after.changes - before.changes, 2, "the round and its sync");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_acknowledged_or_read_before_it_is_synced() {
    let mut node = Node::new().await;
    drop(node.store.append(vec![append(A, 0, 2)]));
    assert_eq!(node.read(A, 0, 1).await.unwrap_err().kind(), ErrorKind::Unavailable);
    node.write(A, 2, 2).await;
    node.lose_power().await;
    node.assert_holds(A, 0, 2).await;
}

#[tokio::test(start_paused = true)]
async fn bad_frames_fail_alone() {
    let node = Node::new().await;
    let cut = Append { frames: frames(A, 0, 2).slice(..200), ..append(A, 0, 0) };
    let foreign = Append { frames: frames(B, 0, 1), ..append(A, 0, 0) };
    let skipping = Append { frames: frames(A, 1, 2), ..append(A, 0, 0) };
    let mut outcomes = node.store.append(vec![cut, foreign, skipping, append(A, 0, 1)]).await;
    assert_eq!(outcomes.pop(), Some(Ok(offset(1))));
    assert!(outcomes.iter().all(|o| matches!(o, Err(Refusal::Failed(e)) if e.kind() == ErrorKind::CorruptBatch)));
}

#[tokio::test(start_paused = true)]
async fn a_fence_counts_the_writes_in_flight_and_refuses_all_later_ones() {
    let node = Node::new().await;
    let in_flight = node.store.append(vec![append(A, 0, 4)]);
    let fence = node.store.fence(vec![A]);
    assert!(node.store.is_fenced(A));
    assert_eq!(node.try_write(A, 4, 4).now_or_never(), Some(Err(Refusal::Fenced)));
    let copy = fence.await.unwrap()[0];
    assert_eq!(copy.end, Boundary { position: frames(A, 0, 4).len() as u64, offset: offset(4) });
    assert_eq!(copy.max_timestamp, 1003);
    assert_eq!(in_flight.await, [Ok(offset(4))]);
}

#[tokio::test(start_paused = true)]
async fn a_fence_on_a_segment_never_heard_of_outlives_the_power() {
    let mut node = Node::new().await;
    assert_eq!(node.fence(STRANGER).await, (Health::Sound, offset(0)));
    for _ in 0..2 {
        node.lose_power().await;
        assert_eq!(node.try_write(STRANGER, 0, 1).await, Err(Refusal::Fenced));
    }
}

#[tokio::test(start_paused = true)]
async fn far_more_than_the_journal_holds_goes_through_it_in_bounded_memory() {
    let config = StoreConfig { journal_bytes: 32 << 10, memory_bytes: 8 << 10, ..StoreConfig::small() };
    let mut node = Node::with(1, config).await;
    node.write(A, 0, 1000).await;
    let held = |node: &Node| node.store.0.state.lock().copy(A).recent.iter().map(|c| c.bytes.len()).sum::<usize>();
    assert!(held(&node) <= 16 << 10, "{} bytes are held", held(&node));
    node.rest().await;
    assert_eq!(held(&node), 0);
    node.lose_power().await;
    node.assert_holds(A, 0, 1000).await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_too_large_for_the_journal_is_refused_by_name() {
    let node = Node::new().await;
    let mut frames = BytesMut::new();
    let message = Record { value: Some(vec![0; 129 << 10].into()), ..Record::default() };
    Frame::encode(&mut frames, A.id, A.base, None, b"", &Batch::of([&message], None));
    let outcome = node.store.append(vec![Append { segment: A, at: A.base, frames: frames.freeze() }]).await.remove(0);
    assert!(matches!(outcome, Err(Refusal::Failed(error)) if error.kind() == ErrorKind::RecordTooLarge));
    node.write(A, 0, 1).await;
}

#[tokio::test(start_paused = true)]
async fn rounds_go_on_while_a_checkpoint_syncs_many_files() {
    let node = Node::with(1, StoreConfig { journal_bytes: 1 << 20, ..StoreConfig::small() }).await;
    node.store.append((10..2010).map(|id| append(segment(id), 0, 1)).collect()).await;
    node.store.0.wants_checkpoint.notify_one();
    let head = node.intake();
    let mut rounds = 0;
    while node.store.0.checkpointed_intake() < head {
        node.write(A, rounds, rounds + 1).await;
        rounds += 1;
    }
    assert!(rounds >= 3, "only {rounds} rounds were made meanwhile");
}

#[tokio::test(start_paused = true)]
async fn a_filling_disk_refuses_producers_then_followers_and_recovers_by_a_deletion() {
    let node = Node::new().await;
    node.machine.disk.set_capacity(node.machine.disk.used() + (5 << 18));
    node.rest().await;
    let mut end = 0;
    while node.store.check_room().is_ok() {
        node.write(A, end, end + 50).await;
        end += 50;
    }
    assert_eq!(node.store.check_room().unwrap_err().kind(), ErrorKind::DiskFull);
    node.write(A, end, end + 50).await;
    end += 50;
    let refusal = loop {
        match node.try_write(A, end, end + 50).await {
            Ok(_) => end += 50,
            Err(refusal) => break refusal,
        }
    };
    assert!(matches!(refusal, Refusal::Failed(error) if error.kind() == ErrorKind::DiskFull));

    assert_eq!(node.fence(A).await, (Health::Sound, offset(end)));
    node.assert_holds(A, 0, end).await;
    node.store.delete(A);
    node.rest().await;
    node.store.check_room().unwrap();
    node.write(B, 0, 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_deleted_copy_stays_deleted_and_leaves_no_file() {
    let mut node = Node::new().await;
    node.write(A, 0, 5).await;
    node.rest().await;
    node.store.delete(A);
    node.write(B, 0, 0).await;
    node.lose_power().await;
    assert_eq!(node.store.status(A), None);
    assert_eq!(node.machine.disk.inspect().list(files::DIRECTORY).unwrap(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_start_reads_the_journal_and_not_the_data() {
    let mut node = Node::new().await;
    node.write(A, 0, 2000).await;
    node.rest().await;
    let before = node.machine.disk.counts().read;
    node.restart().await;
    let read = node.machine.disk.counts().read - before;
    assert!(read < 2048, "{read} bytes were read");
    assert_eq!(node.fence(A).await, (Health::Sound, offset(2000)));
}

#[tokio::test]
async fn a_real_directory_keeps_what_was_acknowledged_even_if_the_journal_changes_size() {
    let directory = tempfile::tempdir().unwrap();
    for (run, journal_bytes) in [(0, 64 << 10), (1, 8 << 10), (2, 4 << 20)] {
        let disk = rangelog_runtime::disk::Directory::lock(directory.path()).unwrap();
        let runtime =
            Runtime::real(NodeLabel(1), Arc::new(disk), Arc::new(rangelog_runtime::simulation::SimObjects::new(0)));
        let store = Store::open(&runtime, StoreConfig { journal_bytes, ..StoreConfig::small() }).await.unwrap();
        assert_eq!(store.append(vec![append(A, run * 40, run * 40 + 40)]).await, [Ok(offset(run * 40 + 40))]);
        assert!(store.read(A, offset(0), offset(1), 1).await.unwrap() == frames(A, 0, 1));
        runtime.stop().await;
    }
}

#[test]
fn a_removed_file_is_freed_in_steps_unless_a_backup_links_to_it() {
    use rangelog_runtime::disk::{Directory, Disk};

    let directory = tempfile::tempdir().unwrap();
    let disk = Directory::lock(directory.path()).unwrap();
    let file = disk.create("copy").unwrap();
    file.write_at(&[7; 250], 0).unwrap();
    std::fs::hard_link(directory.path().join("copy"), directory.path().join("backup")).unwrap();
    disk.remove("copy").unwrap();
    assert!(!file.shed(100));
    assert_eq!(disk.read_whole("backup").unwrap().unwrap(), [7; 250][..]);

    disk.remove("backup").unwrap();
    assert_eq!([(); 3].map(|()| (file.shed(100), file.size().unwrap())), [(true, 150), (true, 50), (false, 50)]);
}

#[tokio::test(start_paused = true)]
async fn a_flush_that_is_shared_among_threads_leaves_every_file_whole() {
    const FRAMES: u64 = 4800;
    let config = StoreConfig { bypass_bytes: usize::MAX, min_free_bytes: 0, ..StoreConfig::default() };
    let mut node = Node::with(7, config).await;
    let segments = [1, 2, 3, 4, 5].map(segment);
    let halves = [(0, FRAMES / 2), (FRAMES / 2, FRAMES)];
    let appends = Vec::from_iter(halves.into_iter().flat_map(|(from, to)| segments.map(|it| append(it, from, to))));
    assert!(appends.iter().map(|it| it.frames.len()).sum::<usize>() > 2 * files::FLUSH_BYTES_PER_THREAD);
    assert!(node.store.append(appends).await.iter().all(Result::is_ok));
    node.rest().await;
    node.lose_power().await;
    for segment in segments {
        node.assert_holds(segment, 0, FRAMES).await;
    }
}
