//! The read path of a frontend: serve up to the horizon, and on reaching it, ask the primary whether there is more.
//!
//! Promises: only committed records are returned. A read that has room returns every record acknowledged before it
//! began, or does not claim to be at the end; and "the end" and "out of range" are said only after a probe sent after
//! the request arrived (R9). A failure is an error, never an empty answer.

mod fetch;
mod gather;
mod locate;
mod memory;
mod offsets;
mod partition;
mod pause;
mod position;
mod reach;
mod room;
mod shared_fetch;
mod tail;
mod times;

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
pub use gather::{Found, Gather, Gathered, Quiet, Wanted};
pub(crate) use locate::sources_of;
pub use memory::{Grant, ReadMemory};
pub use partition::Run;
pub(crate) use partition::Unlabelled;
use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, Offset, Result, batch::Batch};
pub(crate) use reach::CutOff;
pub(crate) use room::ReadRoom;
use rustc_hash::FxHashMap;
pub(crate) use shared_fetch::SharedFetches;
pub use tail::TailReader;
pub use times::SinceTime;
use tokio::time::{Instant, timeout, timeout_at};

use self::{
    fetch::{Charging, Fetched},
    locate::Span,
    pause::Pauses,
    position::{Need, Position},
};
use crate::{
    Broker,
    horizon::Watch,
    retry::Retry,
    topics::{deleted, in_range, range_id},
};

/// What one read may return.
const MAX_READ_BYTES: usize = 16 << 20;
const FETCHES_AT_ONCE: usize = 8;
const MAX_WAIT: Duration = Duration::from_secs(300);
/// How long a read with nothing to return waits for a failover, before it reports the failure.
const PATIENCE: Duration = Duration::from_secs(5);

/// What to read.
#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// The topic.
    pub topic: Arc<Topic>,
    /// Range numbers, each with the first offset wanted. Earlier ones have first claim on `max_bytes`.
    pub positions: Vec<(u32, Offset)>,
    /// How much to return. One batch is returned even if it is larger.
    pub max_bytes: usize,
    /// How long to wait for a record when there is none.
    pub wait: Duration,
}

/// What was read.
#[derive(Clone, Debug)]
pub struct Read {
    /// The topic, as fresh as any `at_end`. It may have gained ranges.
    pub topic: Arc<Topic>,
    /// One for each position of the request.
    pub ranges: Vec<Result<RangeRead>>,
}

/// What was read of one range.
#[derive(Clone, Debug)]
pub struct RangeRead {
    /// Whole batches, so the first may begin before the position.
    pub batches: Vec<Batch>,
    /// Where to go on.
    pub next: Offset,
    /// No record at or after `next` had been acknowledged when the request arrived.
    pub at_end: bool,
}

/// Starts what the read path does in the background, and for other nodes.
pub(crate) fn start(broker: &Broker) {
    let watching = broker.0.cut_off.clone().watch(broker.cluster().clone(), broker.horizons().clone());
    broker.runtime().spawn("cut links", watching);
    broker.runtime().spawn("census", partition::take_censuses(broker.clone()));
    let searcher = broker.clone();
    broker.peers().handle(move |_, request| searcher.clone().answer_searches(request));
}

impl Broker {
    /// Reads from any number of a topic's ranges.
    pub async fn read(&self, request: ReadRequest) -> Result<Read> {
        let ReadRequest { mut topic, positions, max_bytes, wait } = request;
        if positions.iter().any(|&(number, _)| number >= topic.ranges.made()) {
            // The range may have been added through another node a moment ago.
            topic = self.cluster().refresh().await?.topic_by_id(topic.id).ok_or_else(deleted)?.clone();
        }
        let positions = positions.into_iter().map(|(number, at)| Ok(Position::new(range_id(&topic, number)?, at)));
        let positions = positions.collect::<Result<Vec<_>>>()?;
        let watch = (!wait.is_zero()).then(|| self.horizons().watch(positions.iter().map(|it| it.range).collect()));
        let limit = if topic.is_internal() { max_bytes } else { self.read_memory().read_limit() };
        let room = max_bytes.min(limit).clamp(1, MAX_READ_BYTES);
        Reading { broker: self, topic, positions, room, has_records: false, watch, pauses: Pauses::default() }
            .run(wait.min(MAX_WAIT))
            .await
    }
}

struct Reading<'a> {
    broker: &'a Broker,
    topic: Arc<Topic>,
    positions: Vec<Position>,
    room: usize,
    has_records: bool,
    /// Armed before the first look at a horizon, if the reader is willing to wait.
    watch: Option<Watch>,
    pauses: Pauses,
}

impl Reading<'_> {
    async fn run(mut self, wait: Duration) -> Result<Read> {
        let deadline = Instant::now() + wait;
        let mut retry = Retry::within(PATIENCE.max(wait), self.broker.cluster());
        loop {
            self.positions.iter_mut().for_each(Position::forget_setback);
            self.serve().await;
            self.check_reach()?;
            if self.room > 0 && self.probe().await {
                self.serve().await;
            }
            if self.has_records || self.positions.iter().any(Position::has_failed) || self.topic_has_changed() {
                break;
            }
            let is_worth_another_look = match &self.watch {
                // Ranges that are well must not wait for the backoff of one that is not.
                Some(watch) if self.has_setback() => tokio::select! {
                    biased;
                    in_time = retry.pause() => in_time,
                    () = watch.changed() => true,
                },
                None if self.positions.iter().any(|it| it.has_setback() && !retry.is_in_vain(it.range)) => {
                    retry.pause().await
                }
                Some(watch) => timeout_at(deadline, watch.changed()).await.is_ok(),
                None => false,
            };
            if !is_worth_another_look {
                break;
            }
        }
        self.finish().await
    }

    /// Fetches what lies below the horizons, until there is no more or no room.
    async fn serve(&mut self) {
        let mut metadata = self.broker.cluster().metadata();
        let mut first_unserved = 0;
        while self.room > 0 {
            let mut spans = Vec::new();
            let mut stale = Vec::new();
            for (index, position) in self.positions.iter_mut().enumerate().skip(first_unserved) {
                match position.need(&metadata, self.broker.horizons()) {
                    Need::Fetch(span) => spans.push((index, span)),
                    Need::FreshMetadata => stale.push(index),
                    Need::Nothing => {}
                }
                // A backlog fills the answer alone, and whatever was fetched beside it would be thrown away. Finding
                // that out costs no round trip if it is on this node.
                let goes_alone = |(_, first): &(_, Span)| first.sources.contains(&self.broker.peers().me());
                if spans.len() == FETCHES_AT_ONCE || (!self.has_records && spans.first().is_some_and(goes_alone)) {
                    break;
                }
            }
            let Some(&first) = spans.first().map(|(index, _)| index).into_iter().chain(stale.first()).min() else {
                break;
            };
            first_unserved = first;
            self.fetch(spans).await;
            // Groups cannot commit until their new coordinator has read their log, so that read waits for nobody.
            if !self.topic.is_internal() && !self.pauses.take().await {
                self.room = 0;
            }
            if !stale.is_empty() {
                match self.broker.cluster().refresh().await {
                    Ok(fresh) => metadata = fresh,
                    Err(error) => stale.into_iter().for_each(|index| self.positions[index].fail(error.clone())),
                }
            }
        }
    }

    async fn fetch(&mut self, spans: Vec<(usize, Span)>) {
        let Some(share) = self.room.checked_div(spans.len()) else { return };
        let charging = match self.has_records {
            _ if self.topic.is_internal() => Charging::Free,
            true => Charging::IfThereIsRoom,
            false => Charging::WaitForRoom,
        };
        let limited = Vec::from_iter(spans.iter().map(|(_, span)| (span, share.max(1))));
        let fetched = self.broker.fetch_all(&limited, charging).await;
        let is_short = fetched.iter().flatten().any(Fetched::found_no_room);
        let mut next_size = 0;
        for ((index, span), fetched) in spans.into_iter().zip(fetched) {
            let position = &mut self.positions[index];
            let Fetched { batches, pause, .. } = fetched.unwrap_or_else(|error| {
                position.fail(error.context(format_args!("offset {}", span.from)));
                Default::default()
            });
            self.pauses.owe(pause);
            let last = batches.last().filter(|last| last.end_offset() < span.until);
            next_size = next_size.max(last.map_or(0, |last| last.bytes().len()));
            for batch in batches {
                let size = batch.bytes().len();
                if size > self.room && self.has_records {
                    self.room = 0;
                    return;
                }
                self.room = self.room.saturating_sub(size);
                self.has_records = true;
                position.push(batch);
            }
        }
        // A range's next batch is taken to be as large as its last, rather than read only to find that it does not fit.
        if next_size > self.room || (is_short && self.has_records) {
            self.room = 0;
        }
    }

    /// Asks the primaries about every range whose end is unconfirmed, and says whether there was any.
    async fn probe(&mut self) -> bool {
        let metadata = self.broker.cluster().metadata();
        let mut asking: FxHashMap<RangeId, Vec<usize>> = FxHashMap::default();
        for (index, position) in self.positions.iter().enumerate().filter(|(_, it)| it.needs_probe(&metadata)) {
            asking.entry(position.range).or_default().push(index);
        }
        let mut answers = self.broker.0.prober.probe(&metadata, asking.keys().copied(), self.watch.is_some());
        let mut has_news = self.has_records;
        loop {
            // With something to return, a hung primary is given no longer than the reconcile cycle would give it.
            let limit = if has_news { self.broker.0.probe_timeout } else { MAX_WAIT };
            let Ok(Some(ends)) = timeout(limit, answers.next()).await else { return !asking.is_empty() };
            for (range, end) in ends {
                asking[&range].iter().for_each(|&index| has_news |= self.positions[index].on_probed(end.clone()));
            }
        }
    }

    /// The whole read fails, or the records of other ranges would hide for ever that one is silent.
    fn check_reach(&self) -> Result<()> {
        let cut_off = &self.broker.0.cut_off;
        if cut_off.is_empty() {
            return Ok(());
        }
        let metadata = self.broker.cluster().metadata();
        let obstacle = |position: &Position| {
            let error = position.obstacle(&metadata, self.broker.horizons(), cut_off)?;
            Some(in_range(error, &metadata, position.range))
        };
        self.positions.iter().find_map(obstacle).map_or(Ok(()), Err)
    }

    fn has_setback(&self) -> bool {
        self.positions.iter().any(Position::has_setback)
    }

    fn topic_has_changed(&self) -> bool {
        let metadata = self.broker.cluster().metadata();
        metadata.topic_by_id(self.topic.id).is_none_or(|topic| topic.ranges.made() != self.topic.ranges.made())
    }

    async fn finish(self) -> Result<Read> {
        let Self { broker, topic, positions, has_records, watch, .. } = self;
        // A reader that is following will be back, and has no use for the end; to vouch for it costs a round trip.
        let is_following = has_records && watch.is_some();
        let mut vouch = !is_following && positions.iter().any(Position::is_at_end);
        let mut metadata = broker.cluster().metadata();
        if vouch {
            // A primary knows where its range ends, but not whether the topic has gained ranges or been replaced.
            match broker.fresh_metadata(if has_records { Duration::ZERO } else { PATIENCE }).await {
                Ok(fresh) => metadata = fresh,
                Err(_) if has_records => vouch = false,
                Err(error) => return Err(error),
            }
        }
        let topic = metadata.topic_by_id(topic.id).ok_or_else(|| deleted().context(&topic.name))?.clone();
        let ranges = positions.into_iter().map(|position| {
            let range = position.range;
            let replicas = metadata.range(range).and_then(|range| Some(&range.active.as_ref()?.replicas));
            // That this node is on the minority side says more than what then failed.
            let explained = |error: Error| {
                let cause =
                    replicas.filter(|_| error.kind().is_transient()).and_then(|it| broker.cluster().cut_off_from(it));
                in_range(cause.unwrap_or(error), &metadata, range)
            };
            position.into_read(vouch, has_records).map_err(explained)
        });
        Ok(Read { ranges: ranges.collect(), topic })
    }
}

impl Broker {
    async fn fresh_metadata(&self, patience: Duration) -> Result<Arc<Metadata>> {
        let mut retry = Retry::within(patience, self.cluster());
        loop {
            match self.cluster().refresh().await {
                Err(_) if retry.pause().await => {}
                refreshed => return refreshed,
            }
        }
    }
}
