//! A reader that stays: it keeps its wake-ups armed, and is told of commits instead of asking for them.
//!
//! Promises: only committed records are returned, in order and each once; and none is missed, because a range is
//! watched before it is first looked at. Its primary is probed once per segment, to start the notifications. A
//! tail reader with nothing to read does no I/O and has no timer, and is told if its node can no longer hear of
//! commits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Offset, Result, batch::Batch, transaction::Isolation};
use rangelog_runtime::Backoff;
use tokio::time::sleep;

use super::{
    ReadPath,
    log_reader::{LogReader, Step},
    span::Fetched,
};
use crate::horizon::{Signal, Watch};

/// Several fetches run at once, so that one slow range delays no other. They share the caller's `max_bytes`.
const FETCHES_AT_ONCE: usize = 4;
const MAX_FETCH_BYTES: usize = 1 << 20;
const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

/// Reads any ranges, of any topics, as they grow.
pub struct TailReader {
    reads: Arc<ReadPath>,
    /// The tails are boxed, since a `BTreeMap` allocates room for eleven values at once and most readers have one.
    tails: BTreeMap<RangeId, Box<Tail>>,
    /// Shared by the watches of all ranges.
    signal: Arc<Signal>,
    /// The range that is served first.
    turn: RangeId,
    work: FuturesUnordered<BoxFuture<'static, Done>>,
    fetches: usize,
    /// Counts seeks, so that work which was begun before a range's last one is dropped.
    seeks: u64,
    passes: Option<u64>,
    isolation: Isolation,
}

/// What a range has next.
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
    /// The value of `seeks` at this range's last seek. Work that was begun at a lower value is dropped.
    since: u64,
    is_fetching: bool,
    is_backing_off: bool,
    backoff: Backoff,
    _watch: Watch,
}

enum Done {
    Fetched(u64, RangeId, Result<Arc<Fetched>>),
    Probed(u64, Vec<(RangeId, Result<HighWatermark>)>),
    BackedOff(u64, RangeId),
}

impl TailReader {
    /// A reader with no ranges yet.
    pub fn new(reads: &Arc<ReadPath>, isolation: Isolation) -> Self {
        Self {
            reads: reads.clone(),
            tails: BTreeMap::new(),
            signal: Arc::default(),
            turn: RangeId::default(),
            work: FuturesUnordered::new(),
            fetches: 0,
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

    /// Follows `range` from `next`, in place of wherever it was followed from.
    pub fn seek(&mut self, range: RangeId, next: Offset) {
        self.seeks += 1;
        let moved = self.tails.get(&range).map(|tail| tail.reader.moved_to(next));
        let mut reader = moved.unwrap_or_else(|| LogReader::of_range(range, next)).with_passes(self.passes);
        reader.isolate(self.isolation);
        let tail = Tail {
            reader,
            gap_end: None,
            since: self.seeks,
            is_fetching: false,
            is_backing_off: false,
            backoff: RETRY,
            _watch: self.reads.horizons.watch(self.signal.clone(), vec![range]),
        };
        self.tails.insert(range, Box::new(tail));
    }

    /// Stops following `range`.
    pub fn remove(&mut self, range: RangeId) {
        self.tails.remove(&range);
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
        for tail in self.tails.values_mut() {
            tail.is_fetching = false;
            tail.is_backing_off = false;
            tail.reader.on_probe_dropped();
        }
    }

    /// Waits for the next batches of any range, in turn: one, or as many as fit `max_bytes`. It waits out whatever may
    /// pass, so an error is lasting, or is `Unavailable` because another node could do better. Either way, its range is
    /// no longer followed.
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self, max_bytes: usize) -> (RangeId, Result<Tailed>) {
        loop {
            if let Some((range, outcome)) = self.begin_work(max_bytes) {
                return (range, outcome.inspect_err(|_| self.remove(range)));
            }
            tokio::select! {
                biased;
                Some(done) = self.work.next() => if let Some((range, tailed)) = self.on_done(done) {
                    return (range, Ok(tailed));
                },
                () = self.signal.raised() => {}
            }
        }
    }

    /// Starts what the readers ask for, unless one of them has crossed a gap or failed.
    fn begin_work(&mut self, max_bytes: usize) -> Option<(RangeId, Result<Tailed>)> {
        let metadata = self.reads.cluster.metadata();
        let began = self.seeks;
        let mut readable = Vec::new();
        for (&range, tail) in self.tails.iter_mut().filter(|(_, tail)| !tail.is_fetching) {
            let reader = &mut tail.reader;
            let before = reader.next();
            reader.cross_gap(tail.gap_end.take().unwrap_or(before));
            let step = reader.step(&metadata, &self.reads.horizons.bound(range));
            if reader.next() > before {
                return Some((range, Ok(Tailed { batches: Vec::new(), next: reader.next() })));
            }
            let failure = reader.error().filter(|_| reader.has_failed()).cloned();
            if let Some(error) = failure.or_else(|| self.reads.obstacle(&metadata, reader)) {
                return Some((range, Err(error)));
            }
            if reader.has_setback() && !std::mem::replace(&mut tail.is_backing_off, true) {
                self.work.push(sleep(tail.backoff.fail()).map(move |()| Done::BackedOff(began, range)).boxed());
            }
            if matches!(step, Step::Fetch(_) | Step::Refresh) {
                readable.push((range, step));
            }
        }

        let size = (max_bytes / self.tails.len().clamp(1, FETCHES_AT_ONCE)).min(MAX_FETCH_BYTES);
        let first = readable.partition_point(|&(range, _)| range < self.turn);
        readable.rotate_left(first);
        for (range, step) in readable.into_iter().take(FETCHES_AT_ONCE - self.fetches) {
            self.tails.get_mut(&range).expect("it was just seen").is_fetching = true;
            self.turn = RangeId(range.0 + 1);
            self.fetches += 1;
            let fetched = match step {
                Step::Fetch(span) => self.reads.fetch_shared(span, size).boxed(),
                _ => {
                    let cluster = self.reads.cluster.clone();
                    async move { cluster.refresh().await.map(|_| Arc::default()) }.boxed()
                }
            };
            self.work.push(fetched.map(move |batches| Done::Fetched(began, range, batches)).boxed());
        }

        let due =
            self.tails.iter_mut().filter_map(|(&range, tail)| tail.reader.begin_probe(&metadata).then_some(range));
        let due = Vec::from_iter(due);
        if !due.is_empty() {
            let calls = self.reads.prober.probe(&metadata, due.into_iter(), true);
            self.work.extend(calls.into_iter().map(|call| call.map(move |ends| Done::Probed(began, ends)).boxed()));
        }
        None
    }

    fn on_done(&mut self, done: Done) -> Option<(RangeId, Tailed)> {
        match done {
            Done::Fetched(began, range, fetched) => {
                self.fetches -= 1;
                return self.tail(began, range)?.on_fetched(fetched).map(|tailed| (range, tailed));
            }
            Done::Probed(began, ends) => {
                for (range, end) in ends {
                    let Some(tail) = self.tail(began, range) else { continue };
                    tail.reader.on_probed(range, end);
                    if !tail.reader.has_setback() {
                        tail.backoff = RETRY;
                    }
                }
            }
            Done::BackedOff(began, range) => {
                let tail = self.tail(began, range)?;
                tail.is_backing_off = false;
                tail.reader.retry();
            }
        }
        None
    }

    /// The range's tail, unless it has been removed or replaced since the work `began`.
    fn tail(&mut self, began: u64, range: RangeId) -> Option<&mut Tail> {
        self.tails.get_mut(&range).map(Box::as_mut).filter(|tail| tail.since <= began)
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
