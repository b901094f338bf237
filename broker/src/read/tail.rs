//! A reader that stays: it keeps its wake-ups armed, and is told of commits instead of asking for them.
//!
//! Promises: only committed records are returned, in order and each once; and none is missed, because a range is
//! watched before it is first looked at. Its primary is probed once per segment, to start the notifications. A
//! tail reader with nothing to read does no I/O and has no timer, and is told if its node can no longer hear of
//! commits.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Error, Offset, Result, batch::Batch, transaction::Isolation};
use rangelog_runtime::Backoff;
use tokio::time::sleep;

use super::{
    ReadPath,
    log_reader::{LogReader, Step},
    span::Fetched,
};
use crate::{
    Log,
    horizon::{Signal, Watch},
};

/// Several fetches run at once, so that one slow range delays no other. They share the caller's `max_bytes`.
const FETCHES_AT_ONCE: usize = 4;
const MAX_FETCH_BYTES: usize = 1 << 20;
const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

/// Reads any logs, of any topics, as they grow. Its user names them as `L`.
pub struct TailReader<L = RangeId> {
    reads: Arc<ReadPath>,
    /// The tails are boxed, since a `BTreeMap` allocates room for eleven values at once and most readers have one.
    tails: BTreeMap<L, Box<Tail>>,
    /// Shared by the watches of all ranges.
    signal: Arc<Signal>,
    /// The log that was served last.
    turn: Option<L>,
    work: FuturesUnordered<BoxFuture<'static, Done<L>>>,
    fetches: usize,
    /// The ranges whose partitions are being tallied.
    tallying: BTreeSet<RangeId>,
    /// Counts seeks, so that work which was begun before a log's last one is dropped.
    seeks: u64,
    passes: Option<u64>,
    isolation: Isolation,
}

/// What a log has next.
#[derive(Debug)]
pub struct Tailed {
    /// Whole batches, so the first may begin before the position. There are none if the reader has crossed a gap.
    pub batches: Vec<Batch>,
    /// Where the reader goes on.
    pub next: Offset,
}

struct Tail {
    reader: LogReader,
    /// The end of a gap that follows the last batches. It is told by itself, as any other.
    gap_end: Option<Offset>,
    /// The value of `seeks` at this log's last seek. Work that was begun at a lower value is dropped.
    since: u64,
    is_fetching: bool,
    is_backing_off: bool,
    backoff: Backoff,
    /// Of the range that has the log's end.
    _watch: Watch,
}

enum Done<L> {
    Fetched(u64, L, Result<Arc<Fetched>>),
    Probed(u64, Vec<(L, RangeId, Result<HighWatermark>)>),
    Tallied(RangeId, Option<Error>),
    BackedOff(u64, L),
}

impl<L: Copy + Ord + Into<Log> + Send + Sync + 'static> TailReader<L> {
    /// A reader with no logs yet.
    pub fn new(reads: &Arc<ReadPath>, isolation: Isolation) -> Self {
        Self {
            reads: reads.clone(),
            tails: BTreeMap::new(),
            signal: Arc::default(),
            turn: None,
            work: FuturesUnordered::new(),
            fetches: 0,
            tallying: BTreeSet::new(),
            seeks: 0,
            passes: None,
            isolation,
        }
    }

    /// Makes the ranges that are sought from now on fail rather than miss a tombstone (C4). They must be of one topic,
    /// which had had this many passes of compaction when the client began.
    pub fn set_passes(&mut self, passes: u64) {
        self.passes = self.reads.unless_sabotaged(Some(passes));
    }

    /// Follows `log` from `next`, in place of wherever it was followed from.
    pub fn seek(&mut self, log: L, next: Offset) {
        self.seeks += 1;
        let moved = self.tails.get(&log).map(|tail| tail.reader.moved_to(next));
        let reader = moved.unwrap_or_else(|| LogReader::new(log.into(), next, &self.reads.cluster.metadata()));
        let mut reader = reader.with_passes(self.passes);
        reader.isolate(self.isolation);
        let tail = Tail {
            _watch: self.reads.horizons.watch(self.signal.clone(), vec![reader.range()]),
            reader,
            gap_end: None,
            since: self.seeks,
            is_fetching: false,
            is_backing_off: false,
            backoff: RETRY,
        };
        self.tails.insert(log, Box::new(tail));
    }

    /// Stops following `log`.
    pub fn remove(&mut self, log: L) {
        self.tails.remove(&log);
    }

    /// Waits until other readers need the memory of what it has fetched ahead, and then drops that. It is for the times
    /// when [`TailReader::next`] is not being called.
    pub async fn shed_when_short(&mut self) {
        if self.fetches == 0 {
            return std::future::pending().await;
        }
        self.reads.memory.shortage().await;
        self.shed();
    }

    /// Drops all work that is under way. It is begun again when it is needed.
    pub fn shed(&mut self) {
        self.work.clear();
        self.fetches = 0;
        self.tallying.clear();
        for tail in self.tails.values_mut() {
            tail.is_fetching = false;
            tail.is_backing_off = false;
            tail.reader.on_probe_dropped();
        }
    }

    /// Waits for the next batches of any log, in turn: one, or as many as fit `max_bytes`. It waits out whatever may
    /// pass, so an error is lasting, or is `Unavailable` because another node could do better. Either way, its log is
    /// no longer followed.
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self, max_bytes: usize) -> (L, Result<Tailed>) {
        loop {
            if let Some((log, outcome)) = self.begin_work(max_bytes) {
                return (log, outcome.inspect_err(|_| self.remove(log)));
            }
            tokio::select! {
                biased;
                Some(done) = self.work.next() => if let Some((log, tailed)) = self.on_done(done) {
                    return (log, Ok(tailed));
                },
                () = self.signal.raised() => {}
            }
        }
    }

    /// Starts what the readers ask for, unless one of them has crossed a gap or failed.
    fn begin_work(&mut self, max_bytes: usize) -> Option<(L, Result<Tailed>)> {
        let metadata = self.reads.cluster.metadata();
        let began = self.seeks;
        let mut readable = Vec::new();
        let mut waiting_in = BTreeSet::new();
        for (&log, tail) in self.tails.iter_mut().filter(|(_, tail)| !tail.is_fetching) {
            let reader = &mut tail.reader;
            let is_partition = reader.log().is_partition();
            if is_partition && reader.follow(&metadata) {
                tail._watch = self.reads.horizons.watch(self.signal.clone(), vec![reader.range()]);
            }
            let before = reader.next();
            reader.cross_gap(tail.gap_end.take().unwrap_or(before));
            let step = reader.step(&metadata, &self.reads.horizons.bound(reader.range()));
            if reader.next() > before {
                return Some((log, Ok(Tailed { batches: Vec::new(), next: reader.next() })));
            }
            let failure = reader.error().filter(|_| reader.has_failed()).cloned();
            if let Some(error) = failure.or_else(|| self.reads.obstacle(&metadata, reader)) {
                return Some((log, Err(error)));
            }
            if reader.has_setback() && !std::mem::replace(&mut tail.is_backing_off, true) {
                self.work.push(sleep(tail.backoff.fail()).map(move |()| Done::BackedOff(began, log)).boxed());
            }
            match step {
                Step::Fetch(_) | Step::Refresh => readable.push((log, step)),
                Step::Wait | Step::End if is_partition => _ = waiting_in.insert(reader.range()),
                Step::Wait | Step::End | Step::Failed => {}
            }
        }
        self.begin_fetches(readable, max_bytes);
        self.begin_tallies(&metadata, waiting_in);
        self.begin_probes(&metadata);
        None
    }

    fn begin_fetches(&mut self, mut readable: Vec<(L, Step)>, max_bytes: usize) {
        let began = self.seeks;
        let size = (max_bytes / self.tails.len().clamp(1, FETCHES_AT_ONCE)).min(MAX_FETCH_BYTES);
        let first = readable.partition_point(|&(log, _)| Some(log) <= self.turn);
        readable.rotate_left(first);
        for (log, step) in readable.into_iter().take(FETCHES_AT_ONCE - self.fetches) {
            self.tails.get_mut(&log).expect("it was just seen").is_fetching = true;
            self.turn = Some(log);
            self.fetches += 1;
            let fetched = match step {
                Step::Fetch(span) => self.reads.fetch_shared(span, size).boxed(),
                _ => {
                    let cluster = self.reads.cluster.clone();
                    async move { cluster.refresh().await.map(|_| Arc::default()) }.boxed()
                }
            };
            self.work.push(fetched.map(move |batches| Done::Fetched(began, log, batches)).boxed());
        }
    }

    /// A commit says only that a range has grown. A tally says which of its partitions have.
    fn begin_tallies(&mut self, metadata: &Arc<Metadata>, ranges: BTreeSet<RangeId>) {
        for range in ranges {
            if self.reads.due_tally(metadata, range).is_some() && self.tallying.insert(range) {
                let (reads, metadata) = (self.reads.clone(), metadata.clone());
                let failure = async move { reads.tally_horizons(&metadata, [range].into_iter()).await.pop() };
                self.work.push(failure.map(move |it| Done::Tallied(range, it.map(|(_, error)| error))).boxed());
            }
        }
    }

    fn begin_probes(&mut self, metadata: &Arc<Metadata>) {
        let mut asking = BTreeMap::<RangeId, Vec<L>>::new();
        for (&log, tail) in &mut self.tails {
            if tail.reader.begin_probe(metadata) {
                asking.entry(tail.reader.range()).or_default().push(log);
            }
        }
        if asking.is_empty() {
            return;
        }
        let (began, asking) = (self.seeks, Arc::new(asking));
        for call in self.reads.prober.probe(metadata, asking.keys().copied(), true) {
            let asking = asking.clone();
            let answers = call.map(move |ends| {
                let askers =
                    ends.iter().flat_map(|(range, end)| asking[range].iter().map(|&it| (it, *range, end.clone())));
                Done::Probed(began, askers.collect())
            });
            self.work.push(answers.boxed());
        }
    }

    fn on_done(&mut self, done: Done<L>) -> Option<(L, Tailed)> {
        match done {
            Done::Fetched(began, log, fetched) => {
                self.fetches -= 1;
                return self.tail(began, log)?.on_fetched(fetched).map(|tailed| (log, tailed));
            }
            Done::Probed(began, ends) => {
                for (log, range, end) in ends {
                    let Some(tail) = self.tail(began, log) else { continue };
                    tail.reader.on_probed(range, end);
                    if !tail.reader.has_setback() {
                        tail.backoff = RETRY;
                    }
                }
            }
            Done::Tallied(range, failure) => {
                self.tallying.remove(&range);
                let error = failure?;
                let waiting = self.tails.values_mut().filter(|tail| tail.reader.range() == range && !tail.is_fetching);
                waiting.for_each(|tail| tail.reader.on_failed(error.clone()));
            }
            Done::BackedOff(began, log) => {
                let tail = self.tail(began, log)?;
                tail.is_backing_off = false;
                tail.reader.retry();
            }
        }
        None
    }

    /// The log's tail, unless it has been removed or replaced since the work `began`.
    fn tail(&mut self, began: u64, log: L) -> Option<&mut Tail> {
        self.tails.get_mut(&log).map(Box::as_mut).filter(|tail| tail.since <= began)
    }
}

impl Tail {
    fn on_fetched(&mut self, fetched: Result<Arc<Fetched>>) -> Option<Tailed> {
        self.is_fetching = false;
        let at = self.reader.next();
        let fetched =
            fetched.map_err(|error| self.reader.on_failed(error.context(format_args!("offset {at}")))).ok()?;
        self.backoff = RETRY;
        match fetched.batches.last() {
            Some(last) => self.reader.on_fetched(last),
            None => self.reader.cross_gap(fetched.gap_end?),
        }
        self.gap_end = fetched.gap_end;
        Some(Tailed { batches: fetched.batches.clone(), next: self.reader.next() })
    }
}
