//! A read of [logs](Log) of any topics, with a limit for each and a least amount to wait for: what Kafka's Fetch asks.
//!
//! Promise (R9): a log comes back with no records and its end at the reader's position only after a probe sent after
//! the request arrived. One whose end cannot be confirmed fails alone, and delays the others by [`GRACE`] at most.
//! Nothing is said of a range that is [`Quiet`] and stays so.

mod quiet;
mod share;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Offset, Result, batch::Batch};
use tokio::time::{Instant, sleep_until};

pub use self::quiet::Quiet;
use self::share::Share;
use super::{
    FETCHES_AT_ONCE, MAX_READ_BYTES, MAX_WAIT, PATIENCE,
    fetch::{Charging, Fetched},
    locate::Span,
    pause::Pauses,
    position::Need,
};
use crate::{
    Broker, Log,
    horizon::{Signal, Watch},
    retry::Retry,
};

/// How long an answer that is otherwise due waits for the ranges that are in doubt.
const GRACE: Duration = Duration::from_millis(500);

/// What to gather.
pub struct Gather<'a> {
    /// Earlier ones have first claim on `max_bytes`.
    pub logs: &'a [Wanted],
    /// More ranges that are wanted, which cost nothing unless they change.
    pub quiet: Option<&'a mut Quiet>,
    /// How much is worth an answer before `wait` is over.
    pub min_bytes: usize,
    /// How much to return. The first batch is returned whatever its size.
    pub max_bytes: usize,
    /// How long to wait for `min_bytes`.
    pub wait: Duration,
}

/// One log of a [`Gather`].
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The log.
    pub log: Log,
    /// The first offset wanted.
    pub from: Offset,
    /// How much of this log to return.
    pub max_bytes: usize,
}

/// What was gathered.
#[derive(Debug)]
pub struct Gathered {
    /// One for each log of the request.
    pub logs: Vec<Result<Found>>,
    /// The quiet ranges that changed meanwhile.
    pub woken: Vec<(RangeId, Result<Found>)>,
    /// The first log that has records, and was left no room for any.
    pub passed_over: Option<Log>,
}

/// What was gathered of one log.
#[derive(Clone, Debug)]
pub struct Found {
    /// Whole batches, so the first may begin before the position.
    pub batches: Vec<Batch>,
    /// How far the log is known to be committed: never before the position, or the end of the batches.
    pub end: Offset,
}

impl Broker {
    /// Reads from any number of logs.
    pub async fn gather(&self, request: Gather<'_>) -> Gathered {
        let metadata = self.cluster().metadata();
        let mut gathering = Gathering {
            broker: self,
            shares: request.logs.iter().map(|&wanted| Share::new(wanted, &metadata, &self.0.unlabelled)).collect(),
            quiet: request.quiet,
            signal: Arc::default(),
            watches: Vec::new(),
            is_watching: false,
            room: request.max_bytes.min(self.read_memory().read_limit()).clamp(1, MAX_READ_BYTES),
            has_records: false,
            pauses: Pauses::default(),
            probes: FuturesUnordered::new(),
        };
        gathering.run(request.min_bytes, request.wait.min(MAX_WAIT)).await;
        gathering.finish(request.logs.len())
    }
}

/// A primary's answers, each with the index of the share that asked.
type Answers = Vec<(usize, RangeId, Result<HighWatermark>)>;

struct Gathering<'a> {
    broker: &'a Broker,
    /// Those of the request, and then those of the quiet ranges that have changed.
    shares: Vec<Share>,
    quiet: Option<&'a mut Quiet>,
    /// Raised by the watches, which cover all shares if the reader waits or will come back.
    signal: Arc<Signal>,
    watches: Vec<Watch>,
    is_watching: bool,
    room: usize,
    has_records: bool,
    pauses: Pauses,
    probes: FuturesUnordered<BoxFuture<'static, Answers>>,
}

impl Gathering<'_> {
    async fn run(&mut self, min_bytes: usize, wait: Duration) {
        let broker = self.broker;
        let arrived = Instant::now();
        self.is_watching = (min_bytes > 0 && !wait.is_zero()) || self.quiet.is_some();
        self.watch(self.shares.iter().map(Share::range).collect());
        if let Some(quiet) = &mut self.quiet {
            self.shares.iter().for_each(|share| quiet.remove(share.range()));
        }
        let mut retry = Retry::within(MAX_WAIT + PATIENCE, broker.cluster());
        let mut due = arrived + wait;
        loop {
            self.take_in_woken();
            let metadata = self.serve().await;
            self.probe(&metadata);
            let now = Instant::now();
            if self.has_enough(min_bytes) {
                due = due.min(now);
            }
            let in_doubt = self.shares.iter().filter(|share| share.is_in_doubt()).count();
            let limit = match in_doubt {
                0 => due,
                // With nothing else to say, it is better to sit out a failover than to report it.
                all if all == self.shares.len() && !self.has_records => (due + GRACE).max(arrived + PATIENCE),
                _ => due + GRACE,
            };
            if now >= limit {
                return;
            }
            let has_setback = self.shares.iter().any(Share::has_setback);
            tokio::select! {
                biased;
                Some(answers) = self.probes.next() => {
                    answers.into_iter().for_each(|(index, range, end)| self.shares[index].on_probed(range, end));
                }
                () = self.signal.raised() => {}
                Some(()) = OptionFuture::from(self.quiet.as_deref().map(Quiet::changed)) => {}
                true = retry.pause(), if has_setback => self.shares.iter_mut().for_each(Share::forget_setback),
                // To wait for more would be to hold memory that others need.
                () = broker.read_memory().shortage(), if self.has_records && now < due => due = now,
                () = sleep_until(limit) => {}
            }
        }
    }

    fn watch(&mut self, mut ranges: Vec<RangeId>) {
        if self.is_watching && !ranges.is_empty() {
            // Neighbouring partitions often share a range.
            ranges.sort_unstable();
            ranges.dedup();
            self.watches.push(self.broker.horizons().watch_with(self.signal.clone(), ranges));
        }
    }

    /// Gives a share to each quiet range that has changed.
    fn take_in_woken(&mut self) {
        let woken = self.quiet.as_deref_mut().map(Quiet::take_changed).unwrap_or_default();
        let woken = Vec::from_iter(woken.into_iter().map(|(range, wanted, end)| Share::woken(wanted, range, end)));
        self.watch(woken.iter().map(Share::range).collect());
        self.shares.extend(woken);
    }

    /// `named` is how many logs the request had.
    fn finish(mut self, named: usize) -> Gathered {
        let horizons = self.broker.horizons();
        if let Some(quiet) = &mut self.quiet {
            self.shares.iter().filter(|it| it.is_in_doubt()).for_each(|share| quiet.on_unconfirmed(share.range()));
            self.shares
                .iter()
                .filter_map(Share::caught_up)
                .for_each(|(range, wanted, end)| quiet.add(range, wanted, end));
        }
        let passed_over = self.shares.iter().find(|share| share.is_passed_over(horizons)).map(Share::log);
        let woken = self.shares.drain(named..).map(|share| (share.range(), share.finish(horizons))).collect();
        let logs = self.shares.into_iter().map(|share| share.finish(horizons)).collect();
        Gathered { logs, woken, passed_over }
    }

    /// An error that will not pass is reported at once, and more is not waited for where it would not fit.
    fn has_enough(&self, min_bytes: usize) -> bool {
        let is_stopped = self.room == 0 || self.shares.iter().all(Share::is_full);
        is_stopped
            || self.shares.iter().any(Share::has_failed)
            || self.shares.iter().map(Share::counted_bytes).sum::<usize>() >= min_bytes
    }

    /// Fetches what lies below the horizons, until there is no more or no room. Gives the metadata that it went by.
    async fn serve(&mut self) -> Arc<Metadata> {
        let mut metadata = self.broker.cluster().metadata();
        let mut first_unserved = 0;
        self.follow_partitions(&metadata).await;
        loop {
            let mut spans = Vec::new();
            let mut stale = Vec::new();
            for (index, share) in self.shares.iter_mut().enumerate().skip(first_unserved) {
                match share.need(&metadata, self.broker.horizons()) {
                    Need::Fetch(_) | Need::FreshMetadata if self.room == 0 => share.close(),
                    Need::Fetch(span) => spans.push((index, span)),
                    Need::FreshMetadata => stale.push(index),
                    Need::Nothing => {}
                }
                if spans.len() == FETCHES_AT_ONCE {
                    break;
                }
            }
            let Some(&first) = spans.first().map(|(index, _)| index).into_iter().chain(stale.first()).min() else {
                return metadata;
            };
            first_unserved = first;
            self.fetch(spans).await;
            if !self.pauses.take().await {
                self.room = 0;
            }
            if !stale.is_empty() {
                match self.broker.cluster().refresh().await {
                    Ok(fresh) => {
                        metadata = fresh;
                        self.follow_partitions(&metadata).await;
                    }
                    Err(error) => stale.into_iter().for_each(|index| self.shares[index].fail(error.clone())),
                }
            }
        }
    }

    /// Moves the shares of partitions on to the ranges that now hold them, and finds how far they have come there.
    async fn follow_partitions(&mut self, metadata: &Metadata) {
        let moved = self.shares.iter_mut().filter_map(|share| share.follow(metadata)).collect();
        self.watch(moved);
        let ranges = BTreeSet::from_iter(self.shares.iter().filter(|share| share.is_partition()).map(Share::range));
        if ranges.is_empty() {
            return;
        }
        for (range, error) in self.broker.tally_horizons(metadata, ranges.into_iter()).await {
            self.shares.iter_mut().filter(|share| share.range() == range).for_each(|share| share.on_untallied(&error));
        }
    }

    async fn fetch(&mut self, spans: Vec<(usize, Span)>) {
        let Some(even) = self.room.checked_div(spans.len()) else { return };
        let size = |index: usize| self.shares[index].room().min(even).max(1);
        let limited = Vec::from_iter(spans.iter().map(|(index, span)| (span, size(*index))));
        let charging = if self.has_records { Charging::IfThereIsRoom } else { Charging::WaitForRoom };
        let fetched = self.broker.fetch_all(&limited, charging).await;
        let is_short = fetched.iter().flatten().any(Fetched::found_no_room);
        for ((index, span), fetched) in spans.into_iter().zip(fetched) {
            match fetched {
                Ok(Fetched { batches, gap_end, pause, .. }) => {
                    self.pauses.owe(pause);
                    gap_end.into_iter().for_each(|end| self.shares[index].cross_gap(end, &self.broker.0.unlabelled));
                    batches.into_iter().for_each(|batch| self.offer(index, batch));
                }
                Err(error) => self.shares[index].fail(error.context(format_args!("offset {}", span.from))),
            }
            self.shares[index].close_if_done_with(&span, self.room);
        }
        if is_short && self.has_records {
            self.room = 0;
        }
    }

    fn offer(&mut self, index: usize, batch: Batch) {
        let share = &mut self.shares[index];
        let size = batch.bytes().len();
        if share.is_full() || (self.has_records && size > share.room().min(self.room)) {
            return share.close();
        }
        self.has_records = true;
        self.room = self.room.saturating_sub(size);
        share.push(batch);
    }

    /// Asks about every range whose end is unconfirmed, with one call to each primary.
    fn probe(&mut self, metadata: &Metadata) {
        let mut asking: BTreeMap<RangeId, Vec<usize>> = BTreeMap::new();
        for (index, share) in self.shares.iter_mut().enumerate() {
            if share.begin_probe(metadata) {
                asking.entry(share.range()).or_default().push(index);
            }
        }
        if asking.is_empty() {
            return;
        }
        let asking = Arc::new(asking);
        for call in self.broker.0.prober.probe(metadata, asking.keys().copied(), self.is_watching) {
            let asking = asking.clone();
            let answers = call.map(move |ends| {
                let askers =
                    ends.iter().flat_map(|(range, end)| asking[range].iter().map(|&it| (it, *range, end.clone())));
                askers.collect()
            });
            self.probes.push(answers.boxed());
        }
    }
}
