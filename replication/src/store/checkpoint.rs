//! The two tasks that move data from the journal's care to the segment files', while rounds go on.
//!
//! A flush writes what has gathered in memory to the files, which frees the memory. A checkpoint syncs the files and
//! replaces the catalog, which frees the journal. They are apart so that thousands of syncs hold up no flush.

use std::{io, mem, sync::Arc, time::Duration};

use rangelog_peer::SegmentRef;
use tokio::time::timeout;

use super::{Inner, catalog::Catalog, copy::Boundary, files::Change, journal::Ring, state::State};

/// An index is saved again once it covers this much more than the saved one. Less is quick to scan.
const UNSAVED_INDEX_BYTES: u64 = 1 << 20;
/// How often the free space is measured.
const SPACE_INTERVAL: Duration = Duration::from_secs(1);

/// Flushes when asked, and measures the free space at intervals, since other programs may use it up too.
pub(super) async fn flush(store: Arc<Inner>) -> io::Result<()> {
    loop {
        let wanted = timeout(SPACE_INTERVAL, store.wants_flush.notified()).await.is_ok();
        let (changes, intake) = {
            let mut state = store.state.lock();
            if wanted { (state.take_backlog(), state.intake) } else { (Vec::new(), store.flushed_intake()) }
        };
        let work = store.files.blocking(|files| io::Result::Ok((files.apply(changes)?, files.disk.space())));
        // A flush is not timed as a sign of a hung disk, because a good one may take long to remove large files.
        let (vanished, space) = if wanted { work.await? } else { store.stopwatch.time(work).await? };
        for segment in vanished {
            store.found_damage(segment, Boundary::start(segment));
        }
        {
            let mut state = store.state.lock();
            state.evict(intake, store.config.memory_bytes / 2);
            if let Ok(space) = space {
                state.free_bytes = space.free.saturating_sub(state.intake - intake);
            }
        }
        if wanted {
            store.progress.send_modify(|progress| progress.flushed = intake);
        }
    }
}

pub(super) async fn checkpoint(store: Arc<Inner>, ring: Ring) -> io::Result<()> {
    loop {
        store.wants_checkpoint.notified().await;
        let (catalog, intake, dirty, trimmed) = {
            let mut state = store.state.lock();
            let copies = state.copies.values().map(|copy| copy.summary).collect();
            let catalog = Catalog { replay: Some((ring, state.head)), suspicion: state.suspicion, copies };
            let dirty: Vec<SegmentRef> = mem::take(&mut state.dirty).into_iter().collect();
            let trimmed = state.copies.iter().filter(|(_, copy)| copy.has_dead_bytes).map(|(&segment, _)| segment);
            (catalog, state.intake, dirty, trimmed.collect())
        };
        store.flushed(intake).await;
        let flushed = store.flushed_intake();
        assert!(flushed >= intake, "the catalog would count an intake of {intake}, and the files have {flushed}");
        store.files.sync_copies(dirty).await?;
        store.files.blocking(move |files| catalog.save(files)).await?;
        store.progress.send_modify(|progress| progress.checkpointed = intake);

        tidy(&mut store.state.lock(), trimmed, store.config.index_bytes);
        store.wants_flush.notify_one();
    }
}

/// Cuts the files of copies that the catalog now knows to be shorter, and saves the indexes that have grown.
fn tidy(state: &mut State, trimmed: Vec<SegmentRef>, index_bytes: usize) {
    for segment in trimmed {
        if let Some(copy) = state.copies.get_mut(&segment)
            && mem::take(&mut copy.has_dead_bytes)
        {
            state.backlog.push((segment, Change::Truncate { position: copy.summary.end.position }));
        }
    }
    for (&segment, copy) in &mut state.copies {
        if let Some(index) = &mut copy.index
            && index.covered.position >= index.saved + UNSAVED_INDEX_BYTES
            // A labelled segment's index is large, so while that grows it is saved only in ever longer steps.
            && (copy.summary.fenced || index.partitions.is_empty() || index.covered.position >= index.saved / 4 * 5)
        {
            index.saved = index.covered.position;
            state.backlog.push((segment, Change::SaveIndex(index.encode())));
        }
    }
    state.trim_indexes(index_bytes);
}
