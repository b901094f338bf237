//! The two tasks that move data from the journal's care to the segment files', while rounds go on.
//!
//! A flush writes what has gathered in memory to the files, which frees the memory. A checkpoint syncs the files and
//! replaces the catalog, which frees the journal. They are apart so that thousands of syncs hold up no flush.

use std::{io, mem, ops::Bound, sync::Arc, time::Duration};

use rangelog_peer::SegmentRef;
use rangelog_protocol::FormatLevel;
use tokio::time::{Instant, timeout};

use super::{
    Inner,
    catalog::{self, Catalog, OnBase},
    copy::Boundary,
    files::Change,
    index::UNSAVED_BYTES,
    journal::Ring,
    state::State,
    stored,
};

/// How often the free space is measured.
const SPACE_INTERVAL: Duration = Duration::from_secs(1);
/// A copy rests once it has gone unused for between one and two of these.
const REST_INTERVAL: Duration = Duration::from_secs(2);
/// How many copies are taken for a base at a time, while appends wait for the lock.
const COPIES_PER_PIECE: usize = 4096;

/// Flushes when asked, and measures the free space at intervals, since other programs may use it up too.
pub(super) async fn flush(store: Arc<Inner>) -> io::Result<()> {
    let mut rested_at = Instant::now();
    loop {
        let wanted = timeout(SPACE_INTERVAL, store.wants_flush.notified()).await.is_ok();
        let (changes, intake) = {
            let mut state = store.state.lock();
            if wanted { (state.take_backlog(), state.intake) } else { (Vec::new(), store.flushed_intake()) }
        };
        // A flush is not timed as a sign of a hung disk, because a good one may take long to remove large files.
        let vanished = store.files.flush(changes).await?;
        let measuring = store.files.blocking(|files| files.disk.space());
        let space = if wanted { measuring.await } else { store.stopwatch.time(measuring).await };
        for segment in vanished {
            store.found_damage(segment, Boundary::start(segment));
        }
        {
            let mut state = store.state.lock();
            state.evict(intake, store.config.memory_bytes / 2);
            if let Ok(space) = space {
                state.free_bytes = space.free.saturating_sub(state.intake - intake);
                state.disk_bytes = space.total;
            }
            if rested_at.elapsed() >= REST_INTERVAL {
                rested_at = Instant::now();
                state.copies.rest_unused();
            }
        }
        if wanted {
            store.progress.send_modify(|progress| progress.flushed = intake);
        }
    }
}

pub(super) async fn checkpoint(store: Arc<Inner>, ring: Ring) -> io::Result<()> {
    let mut bases = Bases { last_generation: store.runtime.random(), listed: None };
    loop {
        store.wants_checkpoint.notified().await;
        let generation = bases.choose(&store).await?;
        let (catalog, intake, dirty, trimmed) = {
            let mut state = store.state.lock();
            let (copies, base) = match generation {
                Some(generation) => {
                    let (changed, removed) = state.copies.changes();
                    bases.listed = bases.listed.map(|listed| listed + changed.len() + removed.len());
                    (changed, Some(OnBase { generation, removed }))
                }
                None => {
                    state.copies.begin_base();
                    (state.copies.piece_of_base(Bound::Unbounded, usize::MAX), None)
                }
            };
            let catalog = Catalog { replay: Some((ring, state.head)), suspicion: state.suspicion, copies, base };
            let dirty: Vec<SegmentRef> = mem::take(&mut state.dirty).into_iter().collect();
            let trimmed = state.copies.awake_mut(..).filter(|copy| copy.has_dead_bytes).map(|it| it.summary.segment);
            let trimmed = trimmed.collect();
            (catalog, state.intake, dirty, trimmed)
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

/// The catalog's bases.
struct Bases {
    last_generation: u64,
    /// How many changes the catalogs have listed since that base was written. `None` if it is not in use.
    listed: Option<usize>,
}

impl Bases {
    /// The base for the next catalog, if it is to have one. A new one is written once the changes have cost as much as
    /// that does, so on average a checkpoint costs little more than what has changed.
    async fn choose(&mut self, store: &Inner) -> io::Result<Option<u64>> {
        let (copies, is_damaged) = {
            let mut state = store.state.lock();
            (state.copies.len(), mem::take(&mut state.is_catalog_damaged))
        };
        if copies <= store.config.whole_catalog_copies || store.runtime.format_level() < FormatLevel::TWO {
            self.listed = None;
        } else if is_damaged || self.listed.is_none_or(|listed| listed >= copies) {
            self.last_generation = self.last_generation.wrapping_add(1);
            write_base(store, self.last_generation).await?;
            self.listed = Some(0);
        }
        Ok(self.listed.map(|_| self.last_generation))
    }
}

async fn write_base(store: &Inner, generation: u64) -> io::Result<()> {
    store.state.lock().copies.begin_base();
    let mut base = stored::Base { generation, pieces: Vec::new() };
    let mut start = Some(Bound::Unbounded);
    while let Some(from) = start {
        let piece = store.state.lock().copies.piece_of_base(from, COPIES_PER_PIECE);
        start = piece.get(COPIES_PER_PIECE - 1).map(|last| Bound::Excluded(last.segment));
        base.pieces.push(store.runtime.blocking(|| catalog::encode_piece(piece)).await);
    }
    store.files.blocking(move |files| catalog::save_base(files, &base)).await
}

/// Cuts the files of copies that the catalog now knows to be shorter, and saves the indexes that have grown.
fn tidy(state: &mut State, trimmed: Vec<SegmentRef>, index_bytes: usize) {
    for segment in trimmed {
        if let Some(copy) = state.copies.get_mut(segment)
            && mem::take(&mut copy.has_dead_bytes)
        {
            state.backlog.push((segment, Change::Truncate { position: copy.summary.end.position }));
        }
    }
    for copy in state.copies.awake_mut(..) {
        if let Some(index) = &mut copy.index
            && index.covered.position >= index.saved + UNSAVED_BYTES
            // A labelled segment's index is large, so while that grows it is saved only in ever longer steps.
            && (copy.summary.fenced || index.partitions.is_empty() || index.covered.position >= index.saved / 4 * 5)
        {
            index.saved = index.covered.position;
            state.backlog.push((copy.summary.segment, Change::SaveIndex(index.encode())));
        }
    }
    state.trim_indexes(index_bytes);
}
