//! Does the I/O that the readers of one request ask for, and shares the request's room among them.
//!
//! When to answer is up to the request: see `read` and `gather`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Error, Offset, Result, batch::Batch, transaction::Isolation};
use tokio::time::{Instant, sleep_until};

use super::{
    ReadPath,
    fetch::Charging,
    log_reader::{LogReader, Step},
    pause::Pauses,
    span::{Fetched, Span},
};
use crate::{
    horizon::{Signal, Watch},
    retry::Retry,
};

/// What one request may return.
const MAX_BYTES: usize = 16 << 20;
const FETCHES_AT_ONCE: usize = 8;
/// How many chunks that hold none of a partition's records one request reads. The next request goes on from there.
const MAX_CROSSINGS: u32 = 16;
/// How much one request reads of aborted batches that it leaves out. The next request goes on from there.
const MAX_HIDDEN_BYTES: usize = 64 << 20;

/// One log's part of an answer.
pub(super) struct Portion {
    pub reader: LogReader,
    pub batches: Vec<Batch>,
    /// The base offsets of those of them that were aborted.
    pub aborted: Vec<Offset>,
    pub bytes: usize,
    pub max_bytes: usize,
    /// The log has more records, for which there is no room.
    pub is_full: bool,
    crossings: u32,
}

impl Portion {
    pub fn new(reader: LogReader, max_bytes: usize) -> Self {
        Self { reader, batches: Vec::new(), aborted: Vec::new(), bytes: 0, max_bytes, is_full: false, crossings: 0 }
    }

    fn room(&self) -> usize {
        self.max_bytes.saturating_sub(self.bytes)
    }
}

/// A request's limits, and how it waits.
pub(super) struct Policy {
    pub max_bytes: usize,
    pub isolation: Isolation,
    /// Whether markers and aborted batches are left out. Kafka's clients pass over them by themselves.
    pub wants_records_only: bool,
    /// Whether to be woken by commits, because the client is willing to wait or will come back.
    pub is_watching: bool,
    /// The node's own reads wait neither for clients' memory nor for the disk: groups cannot commit until their new
    /// coordinator has read their log.
    pub is_internal: bool,
    /// How long setbacks are retried.
    pub patience: Duration,
}

/// A primary's answers, each with the index of the portion that asked.
type Answers = Vec<(usize, RangeId, Result<HighWatermark>)>;

pub(super) struct Gathering<'a> {
    reads: &'a ReadPath,
    policy: Policy,
    /// Earlier ones have first claim on the room.
    pub portions: Vec<Portion>,
    pub room: usize,
    pub has_records: bool,
    hidden_bytes: usize,
    pub retry: Retry,
    signal: Arc<Signal>,
    watches: Vec<Watch>,
    pauses: Pauses,
    probes: FuturesUnordered<BoxFuture<'static, Answers>>,
    /// The ranges whose tallies failed, so that their partitions may be committed further than their heads show.
    untallied: Vec<(RangeId, Error)>,
}

impl<'a> Gathering<'a> {
    pub fn new(reads: &'a ReadPath, policy: Policy) -> Self {
        let limit = if policy.is_internal { MAX_BYTES } else { reads.memory.read_limit().min(MAX_BYTES) };
        Self {
            reads,
            portions: Vec::new(),
            room: policy.max_bytes.min(limit).max(1),
            has_records: false,
            hidden_bytes: 0,
            retry: Retry::within(policy.patience, &reads.cluster),
            signal: Arc::default(),
            watches: Vec::new(),
            pauses: Pauses::default(),
            probes: FuturesUnordered::new(),
            untallied: Vec::new(),
            policy,
        }
    }

    /// Adds portions. Their ranges are watched before they are first looked at, so that no commit is missed.
    pub fn add(&mut self, portions: impl IntoIterator<Item = Portion>) {
        let first = self.portions.len();
        self.portions.extend(portions);
        self.portions[first..].iter_mut().for_each(|portion| portion.reader.isolate(self.policy.isolation));
        self.watch(self.portions[first..].iter().map(|portion| portion.reader.range()).collect());
    }

    pub fn readers(&self) -> impl Iterator<Item = &LogReader> {
        self.portions.iter().map(|portion| &portion.reader)
    }

    /// Fetches what lies below the horizons, until there is no more or no room. Gives the metadata that it went by.
    pub async fn serve(&mut self) -> Arc<Metadata> {
        let mut metadata = self.reads.cluster.metadata();
        self.follow_partitions(&metadata).await;
        let mut first_unserved = 0;
        while self.room > 0 {
            let (spans, stale) = self.plan(&metadata, first_unserved);
            let Some(&first) = spans.first().map(|(index, _)| index).into_iter().chain(stale.first()).min() else {
                break;
            };
            first_unserved = first;
            self.fetch(spans).await;
            if !self.policy.is_internal && !self.pauses.take().await {
                self.room = 0;
            }
            if stale.is_empty() {
                continue;
            }
            match self.reads.cluster.refresh().await {
                Ok(fresh) => {
                    metadata = fresh;
                    self.follow_partitions(&metadata).await;
                }
                Err(error) => stale.into_iter().for_each(|index| self.portions[index].reader.on_failed(error.clone())),
            }
        }
        metadata
    }

    /// Once the room is used up, finds which of the logs have records that must be left for the next request.
    pub fn close_unserved(&mut self, metadata: &Metadata) {
        for index in 0..self.portions.len() {
            if let Some(Step::Fetch(_) | Step::Refresh) = self.step(index, metadata) {
                self.portions[index].is_full = true;
            }
        }
    }

    /// Asks about every range whose end is unconfirmed, with one call to each primary.
    pub fn probe(&mut self, metadata: &Arc<Metadata>) {
        let mut asking: BTreeMap<RangeId, Vec<usize>> = BTreeMap::new();
        for (index, Portion { reader, is_full, .. }) in self.portions.iter_mut().enumerate() {
            if !*is_full && reader.begin_probe(metadata) {
                asking.entry(reader.range()).or_default().push(index);
            }
        }
        if asking.is_empty() {
            return;
        }
        let asking = Arc::new(asking);
        for call in self.reads.prober.probe(metadata, asking.keys().copied(), self.policy.is_watching) {
            let asking = asking.clone();
            let answers = call.map(move |ends| {
                let askers =
                    ends.iter().flat_map(|(range, end)| asking[range].iter().map(|&it| (it, *range, end.clone())));
                askers.collect()
            });
            self.probes.push(answers.boxed());
        }
    }

    /// Waits until there may be more to do, or until `deadline`. Dropping the future loses nothing.
    pub async fn wait(&mut self, deadline: Instant, may_retry: bool) {
        let retries = may_retry && self.readers().any(LogReader::has_setback);
        tokio::select! {
            biased;
            Some(answers) = self.probes.next() => {
                // Each wake-up costs a look at every log, so it takes all the answers that have come.
                let others = std::iter::from_fn(|| self.probes.next().now_or_never().flatten());
                for (index, range, end) in answers.into_iter().chain(others.flatten()) {
                    self.portions[index].reader.on_probed(range, end);
                }
            }
            () = self.signal.raised() => {}
            true = self.retry.pause(), if retries => self.portions.iter_mut().for_each(|it| it.reader.retry()),
            () = sleep_until(deadline) => {}
        }
    }

    fn watch(&mut self, mut ranges: Vec<RangeId>) {
        if self.policy.is_watching && !ranges.is_empty() {
            // Neighbouring partitions often share a range.
            ranges.sort_unstable();
            ranges.dedup();
            self.watches.push(self.reads.horizons.watch(self.signal.clone(), ranges));
        }
    }

    /// Moves the readers of partitions on to the ranges that now hold them, and finds how far they have come there.
    async fn follow_partitions(&mut self, metadata: &Metadata) {
        let mut ranges = Vec::new();
        let mut entered = Vec::new();
        for reader in self.portions.iter_mut().map(|it| &mut it.reader).filter(|it| it.log().is_partition()) {
            entered.extend(reader.follow(metadata).then_some(reader.range()));
            ranges.push(reader.range());
        }
        if ranges.is_empty() {
            return;
        }
        self.watch(entered);
        ranges.sort_unstable();
        ranges.dedup();
        self.untallied = self.reads.tally_horizons(metadata, ranges.into_iter()).await;
    }

    fn step(&mut self, index: usize, metadata: &Metadata) -> Option<Step> {
        let reader = &mut self.portions.get_mut(index).filter(|portion| !portion.is_full)?.reader;
        let step = reader.step(metadata, &self.reads.horizons.bound(reader.range()));
        // Without a tally, only the sealed segments can be read.
        if let Some((_, error)) = self.untallied.iter().find(|(range, _)| *range == reader.range())
            && matches!(step, Step::Wait | Step::End)
        {
            reader.on_failed(error.clone());
        }
        Some(step)
    }

    /// What to fetch side by side next, and the portions that need fresh metadata.
    fn plan(&mut self, metadata: &Metadata, first: usize) -> (Vec<(usize, Span)>, Vec<usize>) {
        let mut spans = Vec::new();
        let mut stale = Vec::new();
        for index in first..self.portions.len() {
            match self.step(index, metadata) {
                Some(Step::Fetch(span)) => spans.push((index, span)),
                Some(Step::Refresh) => stale.push(index),
                Some(Step::Wait | Step::End | Step::Failed) | None => {}
            }
            // A log with a backlog may fill the answer alone, which would waste whatever was fetched beside it. So the
            // first span is fetched alone if it is on this node, where that costs no round trip, or in the object store,
            // which is read ahead.
            let goes_alone = |(index, span): &(usize, Span)| {
                let is_near = span.sources.is_empty() || span.sources.contains(&self.reads.cluster.me());
                self.portions[*index].room() >= self.room && is_near
            };
            if spans.len() == FETCHES_AT_ONCE || (!self.has_records && spans.first().is_some_and(goes_alone)) {
                break;
            }
        }
        (spans, stale)
    }

    async fn fetch(&mut self, spans: Vec<(usize, Span)>) {
        let Some(even) = self.room.checked_div(spans.len()) else { return };
        let size = |index: usize| self.portions[index].room().min(even).max(1);
        let limited = Vec::from_iter(spans.iter().map(|(index, span)| (span, size(*index))));
        let charging = match self.has_records {
            _ if self.policy.is_internal => Charging::Free,
            true => Charging::IfThereIsRoom,
            false => Charging::WaitForRoom,
        };
        let fetched = self.reads.fetch_all(&limited, charging).await;
        let is_short = fetched.iter().flatten().any(Fetched::found_no_room);
        let mut largest_next = 0;
        for ((index, span), fetched) in spans.into_iter().zip(fetched) {
            match fetched {
                Ok(fetched) if self.policy.wants_records_only => {
                    let fetched = fetched.records_only();
                    self.hidden_bytes +=
                        if fetched.batches.is_empty() && fetched.gap_end.is_some() { fetched.bytes } else { 0 };
                    largest_next = largest_next.max(self.take(index, &span, fetched));
                }
                Ok(fetched) => largest_next = largest_next.max(self.take(index, &span, fetched)),
                Err(error) => {
                    let reader = &mut self.portions[index].reader;
                    reader.on_failed(error.context(format_args!("offset {}", reader.next())));
                }
            }
        }
        if self.has_records && (is_short || largest_next > self.room) || self.hidden_bytes > MAX_HIDDEN_BYTES {
            self.room = 0;
        }
    }

    /// Gives a portion what fits of a fetch. Returns the likely size of the span's next batch, taken from its last one,
    /// so that the caller need not read a batch only to find that it does not fit.
    fn take(&mut self, index: usize, span: &Span, Fetched { batches, aborted, gap_end, pause, .. }: Fetched) -> usize {
        let portion = &mut self.portions[index];
        self.pauses.owe(pause);
        portion.aborted.extend(aborted);
        if let Some(end) = gap_end.filter(|_| span.is_sifted()) {
            if portion.batches.is_empty() {
                self.reads.unlabelled.note_gap(portion.reader.log(), portion.reader.from()..end);
            }
            portion.crossings += 1;
            portion.is_full = portion.crossings == MAX_CROSSINGS;
        }
        for batch in batches {
            let size = batch.bytes().len();
            if self.has_records && size > portion.room().min(self.room) {
                portion.is_full = true;
                // If later logs took the rest, one with large batches might never get its turn.
                if size <= portion.room() {
                    self.room = 0;
                }
                return 0;
            }
            self.has_records = true;
            self.room = self.room.saturating_sub(size);
            portion.bytes += size;
            portion.reader.on_fetched(&batch);
            portion.batches.push(batch);
        }
        gap_end.into_iter().for_each(|end| portion.reader.cross_gap(end));
        let last = portion.batches.last().filter(|_| portion.reader.next() < span.offsets().end);
        let Some(next_size) = last.map(|last| last.bytes().len()) else { return 0 };
        // Unlabelled records go a chunk at a time, so that the partitions of one consumer keep in step and share each.
        portion.is_full |= span.is_sifted() || next_size > portion.room();
        if portion.is_full { 0 } else { next_size }
    }
}
