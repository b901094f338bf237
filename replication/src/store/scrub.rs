//! Finds damage before a reader does, by walking round all the stored frames a little at a time.

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::Result;
use tokio::time::{Instant, sleep};

use super::{
    Store,
    copy::{Boundary, Slice},
    own_files::OwnFiles,
    read::SCAN_BYTES,
};

/// What looking at a copy is reckoned to cost at least, so that a step over many small ones is bounded too.
const VISIT_BYTES: u64 = 16 << 10;

/// A walk over the store's files. What it finds in a segment file shows in [`Store::changes`].
pub struct Scrubber {
    store: Store,
    own_files: OwnFiles,
    finished: Option<SegmentRef>,
    current: Option<(SegmentRef, Boundary)>,
    scrubbed: metrics::Counter,
}

impl Scrubber {
    /// Starts at a random copy, so that a node that restarts often still gets round to all of them.
    pub fn new(store: &Store) -> Self {
        let finished = {
            let state = store.0.state.lock();
            state
                .copies
                .segments(std::ops::Bound::Unbounded)
                .nth(store.0.runtime.random() as usize % (state.copies.len() + 1))
        };
        let scrubbed = store.0.runtime.counter("rangelog_scrub_bytes_total");
        Self { store: store.clone(), own_files: OwnFiles::new(store), finished, current: None, scrubbed }
    }

    /// Verifies about `budget` more bytes, or up to the end of the last copy if that comes first.
    pub async fn step(&mut self, mut budget: u64) {
        self.scrubbed.increment(self.own_files.step(budget).await);
        while budget > 0 {
            let next = || self.store.segments_after(self.finished, 1).pop().map(|next| (next, Boundary::start(next)));
            let Some((segment, at)) = self.current.take().or_else(next) else {
                self.finished = None;
                return;
            };
            // Damage has been noted by the read, and a copy that is gone needs nothing.
            let reached = self.verify(segment, at, budget).await.ok().flatten();
            let verified = reached.map_or(0, |reached| reached.position - at.position);
            self.scrubbed.increment(verified);
            budget = budget.saturating_sub(verified.max(VISIT_BYTES));
            self.finished = Some(segment);
            self.current = reached.map(|reached| (segment, reached));
        }
    }

    /// Verifies some frames from `at`. `None` if the file has no more, or is waiting for repair anyway.
    async fn verify(&self, segment: SegmentRef, at: Boundary, budget: u64) -> Result<Option<Boundary>> {
        let store = &self.store;
        let end = store.0.state.lock().live(segment).map(|copy| copy.file_end().min(copy.summary.intact().position));
        if end.is_none_or(|end| at.position >= end) {
            return Ok(None);
        }
        if at.position == 0 && !store.with_files(move |files| files.has_header(segment)).await? {
            // Writing no frames at the start writes the header. If the whole file is gone, the read below says so.
            drop(store.0.queue(|state| {
                if state.live(segment).is_some() {
                    state.write(segment, Slice::longest(segment, at, &Bytes::new()), SCAN_BYTES);
                }
            }));
        }
        let slice = store.verify(segment, at, SCAN_BYTES.min(budget as usize)).await?;
        let pause = store.0.throttle.lock().charge(slice.bytes.len() as u64, Instant::now());
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Ok(Some(slice.to))
    }
}
