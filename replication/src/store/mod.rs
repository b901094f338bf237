//! This node's copies of segments.
//!
//! Promise: what the store has acknowledged it either still holds, or it says that it may not (R3, R4).
//!
//! Every change goes through one journal, where it is synced together with whatever else was waiting. From there it
//! reaches the copy's own file in the background, and a catalog then records how far the files can be relied on.
//! Large appends go straight to their file, so that bulk data is written once; the journal only takes note of them.

mod catalog;
mod checkpoint;
mod config;
mod copies;
mod copy;
mod entry;
mod envelope;
mod files;
mod index;
mod journal;
mod local_copy;
mod own_files;
mod partition_index;
mod partition_read;
mod read;
mod reclaim;
mod recovery;
mod repair;
mod replay;
mod room;
mod round;
mod scrub;
mod state;
mod stopwatch;
mod stored;
#[cfg(test)]
pub(crate) mod tests;
mod throttle;
mod upkeep;
mod writer;

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use bytes::Bytes;
use futures::future::{BoxFuture, try_join3};
use parking_lot::Mutex;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::sync::{Notify, Semaphore, watch};

pub use self::{config::StoreConfig, partition_read::PartitionSpan, scrub::Scrubber, upkeep::CopyStatus};
pub(crate) use self::{
    copy::{Boundary, Health, Slice, Summary, fits_within},
    index::{Index, SPAN_BYTES},
    read::Read,
    repair::Need,
};
use self::{files::Files, reclaim::Reclaimer, room::Purpose, state::State, stopwatch::Stopwatch, throttle::Throttle};

/// Reads of files beyond this many wait their turn, which bounds their threads and their buffers.
const CONCURRENT_FILE_READS: usize = 16;

/// Frames from a segment's primary.
#[derive(Clone, Debug)]
pub struct Append {
    /// The segment that they belong to.
    pub segment: SegmentRef,
    /// Where the copy must end for them to be taken.
    pub at: Offset,
    /// The encoded frames. There may be none, to ask for an acknowledgement of `at`.
    pub frames: Bytes,
}

/// Why an append is not acknowledged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The copy ends here instead, counting appends that are not yet synced.
    EndsAt(Offset),
    /// The copy takes nothing more from its primary.
    Fenced,
    /// Anything else. Only after `OutcomeUnknown` may the frames have been stored.
    Failed(Error),
}

/// This node's copies of segments. Clones share them.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    config: StoreConfig,
    files: Arc<Files>,
    state: Mutex<State>,
    progress: watch::Sender<Progress>,
    queued: Notify,
    changed: Notify,
    wants_flush: Notify,
    wants_checkpoint: Notify,
    file_reads: Semaphore,
    throttle: Mutex<Throttle>,
    /// Times the work that a disk in good order finishes at once.
    stopwatch: Stopwatch,
    /// The memory of the indexes loaded since they were last trimmed.
    index_growth: AtomicUsize,
    stored_records: metrics::Counter,
    repairs: metrics::Counter,
}

#[derive(Default)]
struct Progress {
    /// How many entries have been synced.
    synced: u64,
    /// The intake (see `State::intake`) up to which the segment files have been written.
    flushed: u64,
    /// The intake as of the durable catalog.
    checkpointed: u64,
    /// Why nothing more will be acknowledged.
    stopped: Option<String>,
}

impl Store {
    /// Recovers what is on disk (R4) and syncs it. Changes nothing if it is in a newer format.
    pub async fn open(runtime: &Runtime, config: StoreConfig) -> Result<Self> {
        let (reclaimer, removed) = Reclaimer::new();
        let files = Arc::new(Files::new(runtime, config.open_files, reclaimer));
        let (catalog, journal) = recovery::recover(runtime, &files, config.capacity()).await?;
        let mut state = State::new(catalog);
        let space = files.blocking(|files| files.disk.space()).await;
        (state.free_bytes, state.disk_bytes) = space.map_or((u64::MAX, 0), |space| (space.free, space.total));
        let store = Arc::new(Inner {
            runtime: runtime.clone(),
            throttle: Mutex::new(Throttle::new(config.read_bytes_per_second)),
            stopwatch: Stopwatch::default(),
            config,
            files,
            state: Mutex::new(state),
            progress: watch::Sender::default(),
            queued: Notify::new(),
            changed: Notify::new(),
            wants_flush: Notify::new(),
            wants_checkpoint: Notify::new(),
            file_reads: Semaphore::new(CONCURRENT_FILE_READS),
            index_growth: AtomicUsize::new(0),
            stored_records: runtime.counter("rangelog_stored_records_total"),
            repairs: runtime.counter("rangelog_scrub_repairs_total"),
        });
        runtime.spawn("store", store.clone().work(journal));
        runtime.spawn("reclaimer", reclaim::run(store.clone(), removed));
        Ok(Self(store))
    }

    /// As [`Store::open`], for a directory that is known to have had a store. If no trace of one is left, it has been
    /// lost, and must not pass for a new one that never acknowledged anything (R4).
    pub async fn reopen(runtime: &Runtime, config: StoreConfig) -> Result<Self> {
        let disk = runtime.disk().clone();
        runtime.blocking(move || disk.create_dir(files::DIRECTORY)).await.map_err(recovery::cannot)?;
        Self::open(runtime, config).await
    }

    /// Stores frames at the ends of copies (R3). A segment that is new here starts empty, at its base.
    ///
    /// They are queued before this returns, so calls keep their order and may be pipelined, and dropping the future
    /// cancels nothing. Each append has its own outcome: the copy's new end, once everything below it is synced.
    pub fn append(&self, appends: Vec<Append>) -> impl Future<Output = Vec<Result<Offset, Refusal>>> + Send + use<> {
        // Verified before the lock is taken, and so before the frames' position is known.
        let verify =
            |append: &Append| Slice::whole(append.segment, Boundary { position: 0, offset: append.at }, &append.frames);
        let slices: Vec<Option<Slice>> = appends.iter().map(verify).collect();
        let mut outcomes = Vec::with_capacity(appends.len());
        let synced = self.0.queue(|state| {
            outcomes.extend(appends.iter().zip(slices).map(|(&Append { segment, at, .. }, slice)| {
                let from = state.admit(segment, at)?;
                let slice = slice.ok_or_else(|| Refusal::Failed(not_frames(segment, at)))?;
                let to = Boundary { position: from.position + slice.to.position, offset: slice.to.offset };
                if from < to {
                    let purpose = state.purpose_in(segment.range, Purpose::Replicate);
                    self.0.write(state, segment, Slice { from, to, ..slice }, purpose).map_err(Refusal::Failed)?;
                }
                Ok(to.offset)
            }));
        });
        let waits = outcomes.iter().any(Result::is_ok) && !self.0.runtime.sabotaged(Sabotage::AcknowledgeBeforeSync);
        async move {
            if waits && let Err(error) = synced.await {
                outcomes.iter_mut().filter(|outcome| outcome.is_ok()).for_each(|outcome| {
                    *outcome = Err(Refusal::Failed(error.clone()));
                });
            }
            outcomes
        }
    }

    /// Whether the copy refuses its primary: from the moment that a fence is asked for, and if it is sealed, doubtful
    /// or unknown.
    pub fn is_fenced(&self, segment: SegmentRef) -> bool {
        self.0.state.lock().is_fenced(segment)
    }

    /// The bytes of the copy that are synced.
    pub fn size_of(&self, segment: SegmentRef) -> u64 {
        self.0.state.lock().copies.summary(segment).map_or(0, |summary| summary.end.position)
    }

    /// How long the disk has kept the node waiting for an answer that it has yet to give.
    pub fn unanswered_for(&self) -> Duration {
        self.0.stopwatch.longest()
    }
}

impl Inner {
    /// Runs until the first write or sync fails. That one is never tried again, for the system may have dropped what
    /// it could not write, and would report success (R4).
    async fn work(self: Arc<Self>, journal: journal::Journal) {
        /// Tells all waiters why the store has stopped, even if the task is dropped because the node stops.
        struct Stopping(Arc<Inner>, String);
        impl Drop for Stopping {
            fn drop(&mut self) {
                self.0.progress.send_modify(|progress| progress.stopped = Some(std::mem::take(&mut self.1)));
            }
        }

        let mut stopping = Stopping(self.clone(), "the node is stopping".to_owned());
        let flushes = checkpoint::flush(self.clone());
        let checkpoints = checkpoint::checkpoint(self.clone(), journal.ring);
        if let Err(error) = try_join3(writer::run(self.clone(), journal), flushes, checkpoints).await {
            stopping.1 =
                format!("writing to the disk failed: {error}; check the disk, and restart the node to recover");
            tracing::error!("{}", stopping.1);
            self.runtime.fail(stopping.1.clone());
        }
    }

    /// Makes a change to the state. The future is ready once that, and all that was queued before it, is synced.
    fn queue<F: FnOnce(&mut State)>(&self, change: F) -> Synced {
        let mut state = self.state.lock();
        let before = state.queued_entries;
        change(&mut state);
        let last_entry = state.queued_entries;
        let changed = !state.changed.is_empty();
        drop(state);
        if last_entry > before {
            self.queued.notify_one();
        }
        if changed {
            self.changed.notify_one();
        }
        let mut progress = self.progress.subscribe();
        Box::pin(async move {
            let progress = progress.wait_for(|it| it.synced >= last_entry || it.stopped.is_some()).await;
            let stopped = progress.map_or(Some("the node has stopped".to_owned()), |progress| progress.stopped.clone());
            stopped.map_or(Ok(()), |why| Err(ErrorKind::OutcomeUnknown.error(why)))
        })
    }

    /// Queues frames if the limits allow it.
    fn write(&self, state: &mut State, segment: SegmentRef, slice: Slice, purpose: Purpose) -> Result<()> {
        let largest = self.config.capacity() as usize / 2;
        if let Some(frame) = slice.frames.iter().find(|frame| frame.encoded_len() > largest) {
            let len = frame.encoded_len();
            let why = format!("a batch of {len} bytes needs a journal of twice that size; give this node a larger one");
            return Err(ErrorKind::RecordTooLarge.error(why));
        }
        self.check_room(state, purpose, slice.bytes.len())?;
        if state.is_overloaded() {
            let why = format!("node {}'s disk is not keeping up; try again", self.runtime.label());
            return Err(ErrorKind::Overloaded.error(why));
        }
        state.write(segment, slice, self.config.round_bytes());
        Ok(())
    }

    fn found_damage(&self, segment: SegmentRef, at: Boundary) {
        let mut is_news = false;
        drop(self.queue(|state| is_news = state.damage(segment, at)));
        if is_news {
            tracing::error!(file = files::log_path(segment), offset = %at.offset, "found damage; the copy will be repaired");
        }
    }

    fn flushed_intake(&self) -> u64 {
        self.progress.borrow().flushed
    }

    fn checkpointed_intake(&self) -> u64 {
        self.progress.borrow().checkpointed
    }

    /// Waits until the segment files have been written up to an intake, or the store has stopped.
    async fn flushed(&self, intake: u64) {
        self.urge(&self.wants_flush, |progress| progress.flushed >= intake).await;
    }

    async fn checkpointed(&self, intake: u64) {
        self.urge(&self.wants_checkpoint, |progress| progress.checkpointed >= intake).await;
    }

    async fn urge(&self, task: &Notify, goal: impl Fn(&Progress) -> bool) {
        if !goal(&self.progress.borrow()) {
            task.notify_one();
            _ = self.progress.subscribe().wait_for(|progress| goal(progress) || progress.stopped.is_some()).await;
        }
    }
}

type Synced = BoxFuture<'static, Result<()>>;

fn not_frames(segment: SegmentRef, at: Offset) -> Error {
    ErrorKind::CorruptBatch
        .error(format!("the bytes sent are not intact frames of segment {} from {at} on", segment.id))
}
