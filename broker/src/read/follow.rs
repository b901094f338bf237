//! A reader that stays: it keeps its wake-ups armed, and is told of commits instead of asking for them.
//!
//! Promises: only committed records are returned, in order and each once; and none is missed, because a range is
//! watched before it is first looked at. Its primary is probed once per segment, to start the notifications. A
//! follower with nothing to read does no I/O and has no timer, and is told if its node can no longer hear of commits.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_protocol::{Error, ErrorKind, Mark, Offset, RangeId, Result, SegmentId, batch::Batch};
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
pub struct Follower {
    broker: Broker,
    /// Boxed, since a map makes room for eleven at once and most followers have one.
    places: BTreeMap<RangeId, Box<Place>>,
    /// Shared by the watches of all ranges.
    signal: Arc<Signal>,
    /// The range that is served first.
    turn: RangeId,
    work: FuturesUnordered<BoxFuture<'static, Done>>,
    fetches: usize,
    seeks: u64,
}

struct Place {
    next: Offset,
    /// Tells work that was begun for this place from work for an earlier one in the same range.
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
type Errand = (RangeId, u64);

enum Done {
    Fetched(Errand, Result<Arc<[Batch]>>),
    Probed(Vec<(RangeId, Result<Mark>)>),
    MayFetch(Errand),
    MayProbe(RangeId),
}

impl Broker {
    /// A follower of no ranges yet.
    pub fn follow(&self) -> Follower {
        Follower {
            broker: self.clone(),
            places: BTreeMap::new(),
            signal: Arc::default(),
            turn: RangeId::default(),
            work: FuturesUnordered::new(),
            fetches: 0,
            seeks: 0,
        }
    }
}

impl Follower {
    /// Follows `range` from `next`, in place of wherever it was followed from.
    pub fn seek(&mut self, range: RangeId, next: Offset) {
        self.seeks += 1;
        let place = self.places.entry(range).or_insert_with(|| {
            Box::new(Place {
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
        (place.next, place.seek, place.is_fetching) = (next, self.seeks, false);
    }

    /// Stops following `range`.
    pub fn remove(&mut self, range: RangeId) {
        self.places.remove(&range);
    }

    /// Waits until other readers need the memory of what it has fetched ahead, and then drops that. It is for the times
    /// when [`Follower::next`] is not being called.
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
        for place in self.places.values_mut() {
            place.is_fetching = false;
            place.is_probing = false;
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
        let (broker, metadata) = (&self.broker, self.broker.cluster().metadata());
        let share = (max_bytes / self.places.len().clamp(1, FETCHES_AT_ONCE)).min(MAX_FETCH_BYTES);
        let (mut unannounced, mut readable) = (Vec::new(), Vec::new());
        let is_cut_off = !broker.0.cut_off.is_empty();
        for (&id, place) in &self.places {
            let Some(range) = metadata.range(id) else { return Some((id, deleted())) };
            let active = range.active.as_ref().map(|active| active.segment.id);
            unannounced.extend((!place.is_probing && place.announced < active).then_some(id));
            let location = locate(&metadata, range, broker.horizons().get(id).unwrap_or_default(), place.next);
            if is_cut_off && let Some(error) = broker.0.cut_off.obstacle(&metadata, range, &location, place.has_failed)
            {
                return Some((id, error));
            }
            match location {
                _ if place.is_fetching => {}
                Location::BeforeStart(start) => {
                    let why = format!(
                        "offset {} has been removed; the log begins at {start}, so read from there",
                        place.next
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
            let place = self.places.get_mut(&id).expect("it was just seen");
            let (errand, cluster) = ((id, place.seek), broker.cluster().clone());
            (place.is_fetching, self.turn, self.fetches) = (true, RangeId(id.0 + 1), self.fetches + 1);
            let fetched = match span {
                Some(span) => broker.fetch_shared(span, share).boxed(),
                None => async move { cluster.refresh().await.map(|_| Arc::default()) }.boxed(),
            };
            self.work.push(fetched.map(move |batches| Done::Fetched(errand, batches)).boxed());
        }
        if !unannounced.is_empty() {
            unannounced.iter().for_each(|id| self.places.get_mut(id).expect("it was just seen").is_probing = true);
            let calls = broker.0.prober.probe(&metadata, unannounced.into_iter(), true);
            self.work.extend(calls.into_iter().map(|call| call.map(Done::Probed).boxed()));
        }
        None
    }

    fn on_done(&mut self, done: Done) -> Option<(RangeId, Result<Vec<Batch>>)> {
        match done {
            Done::Fetched(errand, batches) => return self.on_fetched(errand, batches),
            Done::Probed(ends) => ends.into_iter().for_each(|(range, end)| self.on_probed(range, end)),
            Done::MayFetch(errand) => self.place_of(errand)?.is_fetching = false,
            Done::MayProbe(range) => self.places.get_mut(&range)?.is_probing = false,
        }
        None
    }

    fn on_fetched(&mut self, errand: Errand, batches: Result<Arc<[Batch]>>) -> Option<(RangeId, Result<Vec<Batch>>)> {
        self.fetches -= 1;
        let place = self.place_of(errand)?;
        place.has_failed = batches.is_err();
        match batches {
            Ok(batches) => {
                (place.is_fetching, place.backoff) = (false, RETRY);
                place.next = batches.last()?.end_offset();
                Some((errand.0, Ok(batches.to_vec())))
            }
            Err(error) if error.kind().is_transient() => {
                let pause = sleep(place.backoff.fail());
                self.work.push(pause.map(move |()| Done::MayFetch(errand)).boxed());
                None
            }
            Err(error) => Some((errand.0, Err(error.context(format_args!("offset {}", place.next))))),
        }
    }

    fn on_probed(&mut self, range: RangeId, end: Result<Mark>) {
        let Some(place) = self.places.get_mut(&range) else { return };
        match end {
            Ok(end) if place.announced < Some(end.segment) => {
                (place.announced, place.is_probing, place.backoff) = (Some(end.segment), false, RETRY);
            }
            // The primary failed, or has not yet heard of the segment that this node has.
            _ => self.work.push(sleep(place.backoff.fail()).map(move |()| Done::MayProbe(range)).boxed()),
        }
    }

    fn place_of(&mut self, (range, seek): Errand) -> Option<&mut Place> {
        self.places.get_mut(&range).map(Box::as_mut).filter(|place| place.seek == seek)
    }
}
