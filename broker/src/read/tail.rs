//! A reader that stays: it keeps its wake-ups armed, and is told of commits instead of asking for them.
//!
//! Promises: only committed records are returned, in order and each once; and none is missed, because a range is
//! watched before it is first looked at. Its primary is probed once per segment, to start the notifications. A
//! tail reader with nothing to read does no I/O and has no timer, and is told if its node can no longer hear of
//! commits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_peer::{HighWatermark, RangeId, SegmentId};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, batch::Batch};
use rangelog_runtime::Backoff;
use tokio::time::sleep;

use super::locate::{Location, locate};
use crate::{
    Broker,
    horizon::{Signal, Watch},
    topics::deleted,
};

/// So that one slow range delays no other. They divide the caller's `max_bytes` among them.
const FETCHES_AT_ONCE: usize = 4;
const MAX_FETCH_BYTES: usize = 1 << 20;
const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

/// Reads any ranges, of any topics, as they grow.
pub struct TailReader {
    broker: Broker,
    /// Boxed, since a map makes room for eleven at once and most tail readers have one.
    positions: BTreeMap<RangeId, Box<Position>>,
    /// Shared by the watches of all ranges.
    signal: Arc<Signal>,
    /// The range that is served first.
    turn: RangeId,
    work: FuturesUnordered<BoxFuture<'static, Done>>,
    fetches: usize,
    seeks: u64,
}

struct Position {
    next: Offset,
    /// Counts seeks, so that a fetch that was begun before the last one is dropped.
    seek: u64,
    /// The newest segment whose primary knows to notify this node.
    announced: Option<SegmentId>,
    is_probing: bool,
    /// A fetch is under way, or the pause after one that failed.
    is_fetching: bool,
    /// The last fetch failed.
    has_failed: bool,
    backoff: Backoff,
    _watch: Watch,
}

/// A range, and the seek that work on it was begun for.
type RangeSeek = (RangeId, u64);

enum Done {
    Fetched(RangeSeek, Result<Arc<[Batch]>>),
    Probed(Vec<(RangeId, Result<HighWatermark>)>),
    MayFetch(RangeSeek),
    MayProbe(RangeId),
}

impl Broker {
    /// A tail reader of no ranges yet.
    pub fn tail(&self) -> TailReader {
        TailReader {
            broker: self.clone(),
            positions: BTreeMap::new(),
            signal: Arc::default(),
            turn: RangeId::default(),
            work: FuturesUnordered::new(),
            fetches: 0,
            seeks: 0,
        }
    }
}

impl TailReader {
    /// Follows `range` from `next`, in place of wherever it was followed from.
    pub fn seek(&mut self, range: RangeId, next: Offset) {
        self.seeks += 1;
        let position = self.positions.entry(range).or_insert_with(|| {
            Box::new(Position {
                next,
                seek: 0,
                announced: None,
                is_probing: false,
                is_fetching: false,
                has_failed: false,
                backoff: RETRY,
                _watch: self.broker.horizons().watch_with(self.signal.clone(), vec![range]),
            })
        });
        position.next = next;
        position.seek = self.seeks;
        position.is_fetching = false;
    }

    /// Stops following `range`.
    pub fn remove(&mut self, range: RangeId) {
        self.positions.remove(&range);
    }

    /// Waits until other readers need the memory of what it has fetched ahead, and then drops that. It is for the times
    /// when [`TailReader::next`] is not being called.
    pub async fn shed_when_short(&mut self) {
        if self.fetches == 0 {
            return std::future::pending().await;
        }
        self.broker.read_memory().shortage().await;
        self.shed();
    }

    /// Drops all work that is under way. It is begun again when it is needed.
    pub fn shed(&mut self) {
        self.work.clear();
        self.fetches = 0;
        for position in self.positions.values_mut() {
            position.is_fetching = false;
            position.is_probing = false;
        }
    }

    /// Waits for the next batches of any range, in turn: one, or as many as fit `max_bytes`. The first may begin before
    /// the position. It waits out whatever may pass, so an error is lasting, or is `Unavailable` because another node
    /// could do better. Either way, its range is no longer followed.
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self, max_bytes: usize) -> (RangeId, Result<Vec<Batch>>) {
        loop {
            let mut outcome = self.begin_work(max_bytes).map(|(range, error)| (range, Err(error)));
            if outcome.is_none() {
                outcome = tokio::select! {
                    biased;
                    Some(done) = self.work.next() => self.on_done(done),
                    () = self.signal.raised() => None,
                };
            }
            if let Some((range, batches)) = outcome {
                if batches.is_err() {
                    self.remove(range);
                }
                return (range, batches);
            }
        }
    }

    /// Starts the fetches and probes that are called for, unless it meets a range that cannot be followed.
    fn begin_work(&mut self, max_bytes: usize) -> Option<(RangeId, Error)> {
        let broker = &self.broker;
        let metadata = self.broker.cluster().metadata();
        let share = (max_bytes / self.positions.len().clamp(1, FETCHES_AT_ONCE)).min(MAX_FETCH_BYTES);
        let mut unannounced = Vec::new();
        let mut readable = Vec::new();
        let is_cut_off = !broker.0.cut_off.is_empty();
        for (&id, position) in &self.positions {
            let Some(range) = metadata.range(id) else { return Some((id, deleted())) };
            let active = range.active.as_ref().map(|active| active.segment.id);
            unannounced.extend((!position.is_probing && position.announced < active).then_some(id));
            let location = locate(&metadata, range, broker.horizons().get(id).unwrap_or_default(), position.next);
            if is_cut_off
                && let Some(error) = broker.0.cut_off.obstacle(&metadata, range, &location, position.has_failed)
            {
                return Some((id, error));
            }
            match location {
                _ if position.is_fetching => {}
                Location::BeforeStart(start) => {
                    let why = format!(
                        "offset {} has been removed; the log begins at {start}, so read from there",
                        position.next
                    );
                    return Some((id, ErrorKind::OffsetOutOfRange.error(why)));
                }
                Location::AtHorizon => {}
                Location::Stored(span) => readable.push((id, Some(span))),
                Location::MetadataIsStale => readable.push((id, None)),
            }
        }

        let first = readable.partition_point(|&(id, _)| id < self.turn);
        readable.rotate_left(first);
        for (id, span) in readable.into_iter().take(FETCHES_AT_ONCE - self.fetches) {
            let position = self.positions.get_mut(&id).expect("it was just seen");
            let range_seek = (id, position.seek);
            let cluster = broker.cluster().clone();
            position.is_fetching = true;
            self.turn = RangeId(id.0 + 1);
            self.fetches += 1;
            let fetched = match span {
                Some(span) => broker.fetch_shared(span, share).boxed(),
                None => async move { cluster.refresh().await.map(|_| Arc::default()) }.boxed(),
            };
            self.work.push(fetched.map(move |batches| Done::Fetched(range_seek, batches)).boxed());
        }
        if !unannounced.is_empty() {
            unannounced.iter().for_each(|id| self.positions.get_mut(id).expect("it was just seen").is_probing = true);
            let calls = broker.0.prober.probe(&metadata, unannounced.into_iter(), true);
            self.work.extend(calls.into_iter().map(|call| call.map(Done::Probed).boxed()));
        }
        None
    }

    fn on_done(&mut self, done: Done) -> Option<(RangeId, Result<Vec<Batch>>)> {
        match done {
            Done::Fetched(range_seek, batches) => return self.on_fetched(range_seek, batches),
            Done::Probed(ends) => ends.into_iter().for_each(|(range, end)| self.on_probed(range, end)),
            Done::MayFetch(range_seek) => self.place_of(range_seek)?.is_fetching = false,
            Done::MayProbe(range) => self.positions.get_mut(&range)?.is_probing = false,
        }
        None
    }

    fn on_fetched(
        &mut self,
        range_seek: RangeSeek,
        batches: Result<Arc<[Batch]>>,
    ) -> Option<(RangeId, Result<Vec<Batch>>)> {
        self.fetches -= 1;
        let position = self.place_of(range_seek)?;
        position.has_failed = batches.is_err();
        match batches {
            Ok(batches) => {
                position.is_fetching = false;
                position.backoff = RETRY;
                position.next = batches.last()?.end_offset();
                Some((range_seek.0, Ok(batches.to_vec())))
            }
            Err(error) if error.kind().is_transient() => {
                let pause = sleep(position.backoff.fail());
                self.work.push(pause.map(move |()| Done::MayFetch(range_seek)).boxed());
                None
            }
            Err(error) => Some((range_seek.0, Err(error.context(format_args!("offset {}", position.next))))),
        }
    }

    fn on_probed(&mut self, range: RangeId, end: Result<HighWatermark>) {
        let Some(position) = self.positions.get_mut(&range) else { return };
        match end {
            Ok(end) if position.announced < Some(end.segment) => {
                position.announced = Some(end.segment);
                position.is_probing = false;
                position.backoff = RETRY;
            }
            // The primary failed, or has not yet heard of the segment that this node has.
            _ => self.work.push(sleep(position.backoff.fail()).map(move |()| Done::MayProbe(range)).boxed()),
        }
    }

    fn place_of(&mut self, (range, seek): RangeSeek) -> Option<&mut Position> {
        self.positions.get_mut(&range).map(Box::as_mut).filter(|position| position.seek == seek)
    }
}
