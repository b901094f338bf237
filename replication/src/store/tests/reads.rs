//! Reads, indexes and the scrubber.

use futures::FutureExt;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_read_is_whole_frames_within_its_bounds_from_memory_and_from_the_file() {
    let node = Node::new().await;
    node.write(A, 0, 10).await;
    node.write(A, 10, 20).await;
    for _ in ["memory", "file"] {
        let read = |from, until, max_bytes| node.store.read(A, from, until, max_bytes);
        assert_eq!(read(offset(3) + 1, offset(12) + 1, 1 << 20).await.unwrap(), frames(A, 3, 13));
        assert_eq!(read(offset(3), offset(20), 0).await.unwrap(), frames(A, 3, 4));
        assert_eq!(read(offset(3), offset(20), frames(A, 3, 7).len() + 9).await.unwrap(), frames(A, 3, 7));
        assert_eq!(read(offset(19), Offset(u64::MAX), usize::MAX).await.unwrap(), frames(A, 19, 20));
        assert_eq!(read(offset(20), offset(21), 1).await.unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(read(offset(3), offset(3), 1).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(read(Offset(0), offset(3), 1).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
        node.rest().await;
    }
}

#[tokio::test(start_paused = true)]
async fn recent_frames_are_read_without_waiting() {
    let node = Node::new().await;
    node.write(A, 0, 10).await;
    assert_eq!(node.store.read(A, offset(4), offset(10), 1 << 20).now_or_never(), Some(Ok(frames(A, 4, 10))));
}

#[tokio::test(start_paused = true)]
async fn a_saved_index_spares_a_scan_and_a_damaged_one_is_rebuilt() {
    let mut node = Node::new().await;
    node.write(A, 0, 2400).await;
    node.rest().await;
    let mut costs = Vec::new();
    for _ in ["saved", "damaged"] {
        node.restart().await;
        let before = node.machine.disk.counts().read;
        node.assert_holds(A, 1500, 1501).await;
        costs.push(node.machine.disk.counts().read - before);
        assert_eq!(node.store.last_table(A, offset(2400)).await, Ok(offset(2384)));
        node.machine.disk.flip_bit(&files::index_path(A), 40);
    }
    assert!(costs[0] < 200 << 10 && costs[1] > 800 << 10, "{costs:?}");
    assert_eq!(node.fence(A).await.0, Health::Sound);
}

#[tokio::test(start_paused = true)]
async fn tables_and_times_are_found_across_spans() {
    let mut node = Node::new().await;
    node.write(A, 0, 300).await;
    for _ in ["built while writing", "rebuilt"] {
        for (end, table) in [(1, 0), (16, 0), (17, 16), (300, 288)] {
            assert_eq!(node.store.last_table(A, offset(end)).await, Ok(offset(table)));
        }
        assert_eq!(node.store.last_table(A, offset(301)).await.unwrap_err().kind(), ErrorKind::Unavailable);
        for (from, until, time, found) in
            [(0, 300, 0, Some(0)), (0, 300, 1209, Some(210)), (250, 300, 1100, Some(250)), (0, 200, 1200, None)]
        {
            assert_eq!(node.store.seek_time(A, offset(from), offset(until), time).await, Ok(found.map(offset)));
        }
        node.restart().await;
    }
}

#[tokio::test(start_paused = true)]
async fn indexes_stay_within_their_limit() {
    let mut node = Node::new().await;
    node.store.append((10..110).map(|id| append(segment(id), 0, 2)).collect()).await;
    node.rest().await;
    node.restart().await;
    for id in 10..110 {
        node.assert_holds(segment(id), 1, 2).await;
    }
    let mut state = node.store.0.state.lock();
    let memory: usize =
        state.copies.awake_mut(..).filter_map(|copy| copy.index.as_ref()).map(|index| index.memory()).sum();
    assert!(memory <= 2 * node.store.0.config.index_bytes, "{memory} bytes");
}

#[tokio::test(start_paused = true)]
async fn a_damaged_frame_is_an_error_that_marks_the_copy_for_good_and_spares_its_neighbours() {
    let mut node = Node::new().await;
    node.write(A, 0, 20).await;
    node.restart().await;
    node.rot(A, 5);
    assert_eq!(node.read(A, 0, 20).await.unwrap_err().kind(), ErrorKind::Damaged);
    node.assert_holds(A, 0, 5).await;
    node.assert_holds(A, 6, 20).await;
    assert_eq!(node.try_write(A, 20, 21).await, Err(Refusal::Fenced));
    node.write(B, 0, 0).await;
    node.lose_power().await;
    assert_eq!(node.fence(A).await, (Health::Unknown, offset(5)));
}

#[tokio::test(start_paused = true)]
async fn bytes_past_a_sealed_end_are_never_served_and_their_room_is_freed() {
    let mut node = Node::new().await;
    node.write(A, 0, 20).await;
    node.store.seal(A, offset(12));
    assert_eq!(node.store.read(A, offset(10), offset(20), 1 << 20).await.unwrap(), frames(A, 10, 12));
    assert!(node.read(A, 12, 13).await.is_err());
    assert_eq!(node.store.last_table(A, offset(20)).await, Ok(offset(0)));

    assert_eq!(node.store.need(A, offset(12)).await, Ok(Need::Nothing));
    node.rest().await;
    let size = node.machine.disk.inspect().open(&log_path(A)).unwrap().size().unwrap();
    assert_eq!(size, FILE_HEADER_LEN + frames(A, 0, 12).len() as u64);
    node.lose_power().await;
    assert!(node.store.status(A).unwrap().is_final);
    node.assert_holds(A, 0, 12).await;
}

#[tokio::test(start_paused = true)]
async fn the_scrubber_finds_damage_a_bounded_step_at_a_time() {
    let node = Node::new().await;
    node.write(A, 0, 300).await;
    node.write(B, 0, 300).await;
    node.rest().await;
    node.rot(B, 290);
    let mut scrubber = Scrubber::new(&node.store);
    for _ in 0..16 {
        let before = node.machine.disk.counts().read;
        scrubber.step(32 << 10).await;
        assert!(node.machine.disk.counts().read - before <= 34 << 10);
    }
    assert!(!node.store.status(A).unwrap().damaged);
    assert_eq!(node.store.status(B).unwrap().intact_end, offset(290));
}

#[tokio::test(start_paused = true)]
async fn the_scrubber_mends_a_header_by_itself_and_notices_a_file_that_has_gone() {
    let node = Node::new().await;
    node.write(A, 0, 3).await;
    node.write(B, 0, 3).await;
    node.rest().await;
    node.machine.disk.flip_bit(&log_path(A), 12);
    node.machine.disk.lose_file(&log_path(B));
    let mut scrubber = Scrubber::new(&node.store);
    for _ in 0..2 {
        scrubber.step(1 << 20).await;
    }
    node.rest().await;
    assert!(node.store.0.files.has_header(A).unwrap());
    assert_eq!((node.fence(A).await, node.fence(B).await), ((Health::Sound, offset(3)), (Health::Unknown, offset(0))));
}

#[tokio::test(start_paused = true)]
async fn a_large_frame_that_does_not_fit_is_not_read_in_vain() {
    let config = StoreConfig { journal_bytes: 4 << 20, index_bytes: 1 << 20, ..StoreConfig::small() };
    let node = Node::with(7, config).await;
    let batch = Batch::of([&Record { value: Some(vec![7; 200 << 10].into()), ..Record::default() }], None);
    let mut bytes = BytesMut::new();
    (0..3).for_each(|number| Frame::encode(&mut bytes, A.id, A.base + number, None, b"", &batch));
    let frame_len = bytes.len() / 3;
    node.store.append(vec![Append { segment: A, at: A.base, frames: bytes.freeze() }]).await.remove(0).unwrap();
    node.rest().await;
    let before = node.machine.disk.counts().read;
    assert_eq!(node.store.read(A, A.base, A.base + 3, 2 * frame_len - 1).await.unwrap().len(), frame_len);
    assert_eq!(node.machine.disk.counts().read - before, frame_len as u64 + index::SPAN_BYTES);
}
