//! The producer table: what a range remembers of each idempotent producer, so that a retry is stored once (R6).
//!
//! Invariant: the table is a function of the batches in the range up to some offset. It is stored in the stream, in
//! front of a batch, so the table as of any sealed end is the last one stored before it plus the batches between.
//!
//! A range of an elastic topic starts with its parents' tables. A producer that sends to partitions has an entry for
//! each, which goes with its partition (E1). Any other inherited entry says where that batch's records with keys in the
//! ancestor's span are, and nothing about its others.

mod stored;
#[cfg(test)]
mod tests;
mod transactions;

use std::{cmp::min_by_key, collections::VecDeque, time::Duration};

use rangelog_peer::{
    Piece, Writer,
    messages::{BatchPart, KnownProducer, NewestBatch},
};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Compression, Sequence},
    checksum,
    elastic::KeySpan,
    topic::PRODUCER_EXPIRY,
};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

pub(super) use self::transactions::{Effect, Transactions};
use super::content::Content;
use crate::frame::{Label, LabelKind};

/// How many of a producer's latest batches are recognised, and so how many it may have in flight.
pub const BATCHES_REMEMBERED: usize = 5;
const MAX_PRODUCERS: usize = 32_768;
/// Only merges can make a table this large. With the largest batch, it must fit a frame that can be read back.
const MAX_STORED_BYTES: usize = 16 << 20;
/// The most recent producers are kept however long they are idle, since some clients never recover from being forgotten.
const ALWAYS_KEPT: usize = 64;
/// Beyond this many, the producers idle longest are forgotten early, to leave room until the next expiry.
const CROWDED: usize = MAX_PRODUCERS / 8 * 7;
/// How long a producer must be idle to make room. Clients have stopped retrying by then.
const CROWDED_EXPIRY: Duration = Duration::from_secs(300);

/// Producers of [one request](Sequence::of_one_request) come by the thousand, and must not crowd out the others. Beyond
/// the first number they are forgotten early, and beyond the second none is let in.
const CROWDED_BY_REQUESTS: usize = MAX_PRODUCERS / 2;
const MAX_WITH_REQUESTS: usize = MAX_PRODUCERS / 4 * 3;

/// How a producer numbers its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    /// Kafka's rule: from 0, each batch starts where the last one's records ended. A gap reveals a lost batch.
    Consecutive,
    /// Each batch has any higher number than the last, because the producer counts requests that span ranges.
    Sparse,
    /// As `Sparse`, and the records that the range's ancestors have stored under this number have been left out.
    Remainder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    New,
    /// It was sequenced before.
    Duplicate(Location),
    /// Ancestors have these parts of it. Whatever is left must be sent as a [`Numbering::Remainder`].
    Earlier(Vec<Piece>),
}

/// Where a batch stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Location {
    /// What its producer is told: the offset in the partition that it was sent to, or else in the range.
    pub offset: Offset,
    /// The batch may be acknowledged once the range is committed up to here.
    pub end: Offset,
    /// Its records are sorted by partition.
    pub is_parted: bool,
}

impl Location {
    /// The location of `records` from `offset` of the range on, the first of which has this label.
    pub fn of(label: Option<Label>, offset: Offset, records: u32) -> Self {
        Layout::of(label).location(offset, records)
    }
}

#[derive(Default)]
pub(super) struct ProducerTable {
    producers: FxHashMap<Key, Producer>,
    pub transactions: Transactions,
}

/// Names one series of sequence numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    id: i64,
    /// The partition of an elastic topic that the batches were sent to.
    partition: Option<u32>,
}

struct Producer {
    epoch: i16,
    idleness: Idleness,
    /// Oldest first, and never empty. Several may be parts of one batch.
    batches: VecDeque<BatchInfo>,
}

/// How long a producer has been silent. Each primary adds the time on its own monotonic clock to the last one's.
#[derive(Clone, Copy)]
struct Idleness {
    measured: Instant,
    idle: Duration,
}

impl Idleness {
    fn at(self, now: Instant) -> Duration {
        self.idle + now.saturating_duration_since(self.measured)
    }
}

#[derive(Clone, Copy)]
struct BatchInfo {
    first: i32,
    span: u32,
    digest: u32,
    offset: Offset,
    /// The ancestor that has it, unless it is in this range.
    origin: Option<(u32, KeySpan)>,
    layout: Layout,
}

/// How a batch was stored.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Unlabelled,
    /// At this offset of the partition that it was sent to.
    Whole(Offset),
    Parted,
}

impl Layout {
    fn of(label: Option<Label>) -> Self {
        let Some(Label { kind, offset, .. }) = label else { return Self::Unlabelled };
        if kind == LabelKind::Whole { Self::Whole(offset) } else { Self::Parted }
    }

    fn location(self, offset: Offset, records: u32) -> Location {
        let told = if let Self::Whole(in_partition) = self { in_partition } else { offset };
        Location { offset: told, end: offset + records.into(), is_parted: self == Self::Parted }
    }
}

impl BatchInfo {
    fn location(&self) -> Location {
        let location = self.layout.location(self.offset, self.span);
        // What an ancestor has is committed.
        Location { end: if self.origin.is_some() { Offset(0) } else { location.end }, ..location }
    }

    /// Where its records are, if an ancestor has them and may have only some of the batch.
    fn piece(&self) -> Option<Piece> {
        let (range, span) = self.origin.filter(|_| !matches!(self.layout, Layout::Whole(_)))?;
        Some(Piece { range, span, offset: self.offset, is_parted: self.layout == Layout::Parted })
    }
}

impl Producer {
    fn new(epoch: i16, idleness: Idleness) -> Self {
        // In an idle range, one is often all that there will be.
        Self { epoch, idleness, batches: VecDeque::with_capacity(1) }
    }

    fn is_of_one_request(&self) -> bool {
        let only = Sequence::of_one_request(0);
        self.epoch == only.epoch && self.batches[0].first == only.first
    }

    fn forget_old_batches(&mut self) {
        let firsts = || self.batches.iter().map(|batch| batch.first);
        let batches = 1 + firsts().zip(firsts().skip(1)).filter(|(earlier, later)| earlier != later).count();
        for _ in BATCHES_REMEMBERED..batches {
            let oldest = self.batches[0].first;
            while self.batches.pop_front_if(|batch| batch.first == oldest).is_some() {}
        }
    }
}

impl ProducerTable {
    /// Decides whether `content` may be appended.
    pub fn judge(&self, content: &Content, numbering: Numbering) -> Result<Verdict> {
        let Some(sequence @ Sequence { producer: id, epoch, first }) = content.sequence() else {
            return Ok(Verdict::New);
        };
        let partition = if let Content::Whole(partition, _) = *content { Some(partition) } else { None };
        let may_begin = first == 0 || numbering != Numbering::Consecutive;
        let refuse = |kind: ErrorKind, why: String| Err(kind.error(format!("producer {id}, sequence {first}: {why}")));
        let Some(producer) = self.producers.get(&Key { id, partition }) else {
            return if !may_begin {
                refuse(ErrorKind::UnknownProducer, "the range has no earlier batch of it; begin again at 0".into())
            } else if sequence == Sequence::of_one_request(id) && self.producers.len() >= MAX_WITH_REQUESTS {
                let why = format!(
                    "the range remembers {MAX_WITH_REQUESTS} idempotency keys; put more records in each request"
                );
                Err(ErrorKind::Overloaded.error(why))
            } else if self.producers.len() >= MAX_PRODUCERS {
                refuse(ErrorKind::Overloaded, format!("the range has {MAX_PRODUCERS} active producers; reuse ids"))
            } else {
                Ok(Verdict::New)
            };
        };
        if epoch < producer.epoch {
            return refuse(ErrorKind::ProducerFenced, format!("epoch {} has replaced {epoch}", producer.epoch));
        }
        if epoch > producer.epoch {
            return if may_begin {
                Ok(Verdict::New)
            } else {
                refuse(ErrorKind::OutOfSequence, "a new epoch must begin at 0".into())
            };
        }
        let parts = || producer.batches.iter().filter(|it| it.first == first);
        let earlier = Vec::from_iter(parts().filter_map(BatchInfo::piece));
        if !earlier.is_empty() && numbering != Numbering::Remainder {
            return Ok(Verdict::Earlier(earlier));
        }
        if let Some(batch) = parts().find(|it| it.piece().is_none() && it.span == content.records()) {
            // Parting reorders the records, so a retry that has crossed the change to labels cannot be compared.
            let is_comparable = content.is_labelled() == (batch.layout != Layout::Unlabelled);
            if is_comparable && batch.digest != content.batches().fold(0, digest) {
                let why = "other records are stored under that number; a retry must have the same records, and \
                           cannot be recognised if the topic has gained ranges since";
                return refuse(ErrorKind::OutOfSequence, why.into());
            }
            return Ok(Verdict::Duplicate(batch.location()));
        }
        let last = producer.batches.back().expect("a producer is recorded with a batch");
        let next = Sequence { first: last.first, ..sequence }.after(last.span).first;
        match numbering {
            Numbering::Consecutive if first != next => refuse(ErrorKind::OutOfSequence, format!("{next} comes next")),
            Numbering::Remainder if first == last.first && last.origin.is_some() => Ok(Verdict::New),
            Numbering::Sparse | Numbering::Remainder if !sequence.follows(last.first) => refuse(
                ErrorKind::OutOfSequence,
                format!("{} is stored already, and only the last {BATCHES_REMEMBERED} can be retried", last.first),
            ),
            _ => Ok(Verdict::New),
        }
    }

    /// The last batch of a producer, with those of its parts that ancestors have, or this range below `commit`.
    pub fn newest(&self, id: i64, commit: Offset, now: Instant) -> Option<NewestBatch> {
        let producer = self.producers.get(&Key { id, partition: None })?;
        let first = producer.batches.back()?.first;
        let is_committed = |batch: &&BatchInfo| batch.origin.is_some() || batch.offset < commit;
        let part = |it: &BatchInfo| BatchPart { ancestor: it.origin.map(|(number, _)| number), records: it.span };
        Some(NewestBatch {
            epoch: producer.epoch.into(),
            first,
            parts: producer.batches.iter().filter(|it| it.first == first).filter(is_committed).map(part).collect(),
            is_idle: producer.idleness.at(now) >= CROWDED_EXPIRY,
        })
    }

    /// Every producer, for an operator.
    pub fn describe(&self, now: Instant) -> Vec<KnownProducer> {
        let describe = |(&Key { id, partition }, producer): (&Key, &Producer)| {
            let last = producer.batches.back().expect("a producer is recorded with a batch");
            let sequence = Sequence { producer: id, epoch: producer.epoch, first: last.first };
            let marked = self.transactions.marked_epoch(Writer { producer: id, partition });
            let bumped = marked.filter(|&epoch| epoch > producer.epoch);
            KnownProducer {
                producer: id,
                partition,
                epoch: bumped.unwrap_or(producer.epoch).into(),
                last_sequence: bumped.map_or(sequence.after(last.span - 1).first, |_| -1),
                idle_ms: producer.idleness.at(now).as_millis() as u64,
            }
        };
        self.producers.iter().map(describe).collect()
    }

    /// Notes that `batch` stands at `offset` of the range.
    pub fn record(&mut self, batch: &Batch, label: Option<Label>, offset: Offset, now: Instant) {
        // A marker has no sequence, and leaves its producer's as it is.
        let Some(Sequence { producer: id, epoch, first }) = batch.sequence().filter(|_| !batch.is_marker()) else {
            return;
        };
        let partition = label.filter(|label| label.kind == LabelKind::Whole).map(|label| label.partition);
        let idleness = Idleness { measured: now, idle: Duration::ZERO };
        let producer = self.producers.entry(Key { id, partition }).or_insert(Producer::new(epoch, idleness));
        if producer.epoch != epoch {
            producer.batches.clear();
        }
        let layout = Layout::of(label);
        let is_same_batch =
            |last: &&mut BatchInfo| last.first == first && last.origin.is_none() && layout == Layout::Parted;
        if let Some(earlier_parts) = producer.batches.back_mut().filter(is_same_batch) {
            earlier_parts.span += batch.span();
            earlier_parts.digest = digest(earlier_parts.digest, batch);
            return;
        }
        let digest = digest(0, batch);
        producer.batches.push_back(BatchInfo { first, span: batch.span(), digest, offset, origin: None, layout });
        producer.forget_old_batches();
        producer.epoch = epoch;
        producer.idleness = idleness;
    }

    /// Takes in what the table of an ancestor, which has this number and span, says of the keys in `own`.
    pub fn inherit(&mut self, own: KeySpan, ancestor: (u32, KeySpan), table: Self) {
        for (key, Producer { epoch, idleness, mut batches }) in table.producers {
            batches.retain_mut(|batch| batch.origin.get_or_insert(ancestor).1.overlaps(own));
            if batches.is_empty() || key.partition.is_some_and(|partition| !own.has_partition(partition)) {
                continue;
            }
            let producer = self.producers.entry(key).or_insert(Producer::new(epoch, idleness));
            if epoch < producer.epoch {
                continue;
            } else if epoch > producer.epoch {
                producer.batches.clear();
            }
            for batch in batches {
                if !producer.batches.iter().any(|it| (it.first, it.origin) == (batch.first, batch.origin)) {
                    let sequence = Sequence { producer: key.id, epoch, first: batch.first };
                    let is_before = |it: &&BatchInfo| it.first == batch.first || sequence.follows(it.first);
                    producer.batches.insert(producer.batches.iter().take_while(is_before).count(), batch);
                }
            }
            producer.forget_old_batches();
            producer.epoch = epoch;
            let now = idleness.measured.max(producer.idleness.measured);
            producer.idleness = min_by_key(producer.idleness, idleness, |it| it.at(now));
        }
    }

    /// Forgets the producers that have been idle for too long, and in a crowded table those idle longest.
    pub fn expire(&mut self, now: Instant) {
        self.transactions.expire(now);
        self.forget_idle(PRODUCER_EXPIRY, ALWAYS_KEPT, now, |_| true);
        self.forget_idle(CROWDED_EXPIRY, CROWDED_BY_REQUESTS, now, Producer::is_of_one_request);
        self.forget_idle(CROWDED_EXPIRY, if self.check_size().is_ok() { CROWDED } else { 0 }, now, |_| true);
    }

    /// Forgets those that `may_go` and have been idle for `limit`, the longest idle first, until only `kept` are left.
    fn forget_idle(&mut self, limit: Duration, kept: usize, now: Instant, may_go: fn(&Producer) -> bool) {
        let surplus = self.producers.len().saturating_sub(kept);
        if surplus == 0 {
            return;
        }
        let candidates = self.producers.iter().filter(|(_, producer)| may_go(producer));
        let idle = candidates.map(|(&key, producer)| (producer.idleness.at(now), key));
        let mut expired = Vec::from_iter(idle.filter(|&(idle, _)| idle >= limit));
        expired.sort_unstable();
        for (_, key) in expired.iter().rev().take(surplus) {
            self.producers.remove(key);
        }
    }

    /// Refuses to go on with a table that is too large to store. Leaving producers out would store their retries twice.
    pub fn check_size(&self) -> Result<()> {
        if self.encoded_len() <= MAX_STORED_BYTES {
            return Ok(());
        }
        let why = "merges have left the range too many producers to remember; it goes on once some have been idle for \
                   five minutes";
        Err(ErrorKind::Overloaded.error(why))
    }
}

/// Once a topic has gained ranges, a retry of a request is divided differently, and its number alone would pass other
/// records for the stored ones. Timestamps are left out, since a node may have set them anew. The parts of a batch
/// are taken in one after another.
fn digest(so_far: u32, batch: &Batch) -> u32 {
    let is_divided = batch.sequence().is_some_and(|sequence| sequence.epoch == Sequence::DIVIDED_EPOCH);
    if !is_divided || batch.compression() != Ok(Compression::None) {
        return so_far;
    }
    let fields = batch.records().flatten().flat_map(|(_, record)| [record.key, record.value]);
    fields.fold(so_far, |digest, field| {
        checksum([digest, field.map_or(u32::MAX, |bytes| checksum(&bytes))].map(u32::to_le_bytes).as_flattened())
    })
}
