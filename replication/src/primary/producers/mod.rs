//! The producer table: what a range remembers of each idempotent producer, so that a retry is stored once (R6).
//!
//! Invariant: the table is a function of the batches in the range up to some offset. It is stored in the stream, in
//! front of a batch, so the table as of any sealed end is the last one stored before it plus the batches between.
//!
//! ```text
//! version u8 | per producer: id i64, epoch i16, idle ms u32, count u32 | per batch:
//!              first i32, span u32, digest u32, offset u64, inherited u8 | if so: range u32, first and last hash u32
//! ```
//!
//! A range of an elastic topic starts with its parents' tables. An inherited entry says where that batch's records with
//! keys in the ancestor's span are, and nothing about its others.

#[cfg(test)]
mod tests;

use std::{cmp::min_by_key, collections::VecDeque, time::Duration};

use bytes::{Buf, BufMut};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Compression, Sequence},
    checksum,
    elastic::{KeySpan, Piece},
    peer::{BatchPart, NewestBatch},
    topic::PRODUCER_EXPIRY,
};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

const VERSION: u8 = 1;
/// How many of a producer's latest batches are recognised, and so how many it may have in flight.
pub const BATCHES_REMEMBERED: usize = 5;
const MAX_PRODUCERS: usize = 32_768;
/// Only merges can make a table this large. With the largest batch, it must fit a frame that can be read back.
const MAX_STORED_BYTES: usize = 16 << 20;
/// What a producer takes when stored, and the most that one of its batches does.
const PRODUCER_BYTES: usize = 18;
const WRITTEN_BYTES: usize = 33;
/// The most recent producers are kept however long they are idle, since some clients never recover from being forgotten.
const ALWAYS_KEPT: usize = 64;
/// Beyond this many, those that have been idle longest make room, so that newcomers find some between two expiries.
const CROWDED: usize = MAX_PRODUCERS / 8 * 7;
/// How long a producer must be idle to make room. Clients have stopped retrying by then.
const CROWDED_EXPIRY: Duration = Duration::from_secs(300);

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
    /// It was sequenced before, at this offset.
    Duplicate(Offset),
    /// Ancestors have these parts of it. Whatever is left must be sent as a [`Numbering::Remainder`].
    Earlier(Vec<Piece>),
}

#[derive(Default)]
pub(super) struct ProducerTable {
    producers: FxHashMap<i64, Producer>,
}

struct Producer {
    epoch: i16,
    idleness: Idleness,
    /// Oldest first, and never empty. Several may be parts of one batch.
    batches: VecDeque<Written>,
}

/// How long a producer has been silent. It is measured by monotonic clocks alone, each primary's adding to the last's.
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
struct Written {
    first: i32,
    span: u32,
    digest: u32,
    offset: Offset,
    /// The ancestor that has it, unless it is in this range.
    origin: Option<(u32, KeySpan)>,
}

impl Producer {
    fn new(epoch: i16, idleness: Idleness) -> Self {
        Self { epoch, idleness, batches: VecDeque::new() }
    }

    fn forget_old_batches(&mut self) {
        let firsts = || self.batches.iter().map(|written| written.first);
        let batches = 1 + firsts().zip(firsts().skip(1)).filter(|(earlier, later)| earlier != later).count();
        for _ in BATCHES_REMEMBERED..batches {
            let oldest = self.batches[0].first;
            while self.batches.pop_front_if(|written| written.first == oldest).is_some() {}
        }
    }
}

impl ProducerTable {
    /// Decides whether `batch` may be appended.
    pub fn judge(&self, batch: &Batch, numbering: Numbering) -> Result<Verdict> {
        let Some(sequence @ Sequence { producer: id, epoch, first }) = batch.sequence() else {
            return Ok(Verdict::New);
        };
        let may_begin = first == 0 || numbering != Numbering::Consecutive;
        let refuse = |kind: ErrorKind, why: String| Err(kind.error(format!("producer {id}, sequence {first}: {why}")));
        let Some(producer) = self.producers.get(&id) else {
            return if !may_begin {
                refuse(ErrorKind::UnknownProducer, "the range has no earlier batch of it; begin again at 0".into())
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
        let inherited =
            parts().filter_map(|it| it.origin.map(|(range, span)| Piece { range, span, offset: it.offset }));
        let earlier = Vec::from_iter(inherited);
        if !earlier.is_empty() && numbering != Numbering::Remainder {
            return Ok(Verdict::Earlier(earlier));
        }
        if let Some(written) = parts().find(|it| it.origin.is_none() && it.span == batch.span()) {
            if written.digest != digest(batch) {
                let why = "other records are stored under that number; a retry must have the same records, and \
                           cannot be recognised if the topic has gained ranges since";
                return refuse(ErrorKind::OutOfSequence, why.into());
            }
            return Ok(Verdict::Duplicate(written.offset));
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
        let producer = self.producers.get(&id)?;
        let first = producer.batches.back()?.first;
        let is_committed = |written: &&Written| written.origin.is_some() || written.offset < commit;
        let part = |it: &Written| BatchPart { ancestor: it.origin.map(|(number, _)| number), records: it.span };
        Some(NewestBatch {
            epoch: producer.epoch.into(),
            first,
            parts: producer.batches.iter().filter(|it| it.first == first).filter(is_committed).map(part).collect(),
            is_idle: producer.idleness.at(now) >= CROWDED_EXPIRY,
        })
    }

    /// Notes that `batch` stands at `offset`.
    pub fn record(&mut self, batch: &Batch, offset: Offset, now: Instant) {
        let Some(Sequence { producer, epoch, first }) = batch.sequence() else { return };
        let idleness = Idleness { measured: now, idle: Duration::ZERO };
        let producer = self.producers.entry(producer).or_insert(Producer::new(epoch, idleness));
        if producer.epoch != epoch {
            producer.batches.clear();
        }
        producer.batches.push_back(Written { first, span: batch.span(), digest: digest(batch), offset, origin: None });
        producer.forget_old_batches();
        producer.epoch = epoch;
        producer.idleness = idleness;
    }

    /// Takes in what the table of an ancestor, which has this number and span, says of the keys in `own`.
    pub fn inherit(&mut self, own: KeySpan, ancestor: (u32, KeySpan), table: Self) {
        for (id, Producer { epoch, idleness, mut batches }) in table.producers {
            batches.retain_mut(|written| written.origin.get_or_insert(ancestor).1.overlaps(own));
            if batches.is_empty() {
                continue;
            }
            let producer = self.producers.entry(id).or_insert(Producer::new(epoch, idleness));
            if epoch < producer.epoch {
                continue;
            } else if epoch > producer.epoch {
                producer.batches.clear();
            }
            for written in batches {
                if !producer.batches.iter().any(|it| (it.first, it.origin) == (written.first, written.origin)) {
                    let sequence = Sequence { producer: id, epoch, first: written.first };
                    let is_before = |it: &&Written| it.first == written.first || sequence.follows(it.first);
                    producer.batches.insert(producer.batches.iter().take_while(is_before).count(), written);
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
        self.forget_idle(PRODUCER_EXPIRY, ALWAYS_KEPT, now);
        self.forget_idle(CROWDED_EXPIRY, if self.check_size().is_ok() { CROWDED } else { 0 }, now);
    }

    /// Forgets those that have been idle for `limit`, the longest idle first, until only `kept` are left.
    fn forget_idle(&mut self, limit: Duration, kept: usize, now: Instant) {
        let surplus = self.producers.len().saturating_sub(kept);
        if surplus == 0 {
            return;
        }
        let idle = self.producers.iter().map(|(&id, producer)| (producer.idleness.at(now), id));
        let mut expired = Vec::from_iter(idle.filter(|&(idle, _)| idle >= limit));
        expired.sort_unstable();
        for (_, id) in expired.iter().rev().take(surplus) {
            self.producers.remove(id);
        }
    }

    /// Refuses to go on with a table that is too large to store. Leaving producers out would store their retries twice.
    pub fn check_size(&self) -> Result<()> {
        let sizes = self.producers.values().map(|producer| PRODUCER_BYTES + producer.batches.len() * WRITTEN_BYTES);
        if sizes.sum::<usize>() <= MAX_STORED_BYTES {
            return Ok(());
        }
        let why = "merges have left the range too many producers to remember; it goes on once some have been idle for \
                   five minutes";
        Err(ErrorKind::Overloaded.error(why))
    }

    /// Never empty, so that a frame with a table of no producers differs from a frame with no table.
    pub fn encode(&self, now: Instant) -> Vec<u8> {
        let mut out = vec![VERSION];
        for (&id, producer) in &self.producers {
            out.put_i64_le(id);
            out.put_i16_le(producer.epoch);
            out.put_u32_le(producer.idleness.at(now).as_millis().try_into().unwrap_or(u32::MAX));
            out.put_u32_le(producer.batches.len() as u32);
            for written in &producer.batches {
                out.put_i32_le(written.first);
                out.put_u32_le(written.span);
                out.put_u32_le(written.digest);
                out.put_u64_le(written.offset.0);
                out.put_u8(written.origin.is_some().into());
                if let Some((range, span)) = written.origin {
                    [range, span.first(), span.last()].into_iter().for_each(|field| out.put_u32_le(field));
                }
            }
        }
        out
    }

    /// Each producer resumes as idle as it was, so a clock that differs between nodes expires nobody early.
    pub fn decode(mut bytes: &[u8], now: Instant) -> Result<Self> {
        let unreadable =
            || ErrorKind::Internal.error("a stored producer table is not in a format that this node reads");
        if bytes.try_get_u8() != Ok(VERSION) {
            return Err(unreadable());
        }
        let entries = std::iter::from_fn(|| bytes.has_remaining().then(|| decode_producer(&mut bytes, now)));
        Ok(Self { producers: entries.collect::<Option<_>>().ok_or_else(unreadable)? })
    }
}

/// Once a topic has gained ranges, a retry of a request is divided differently, and its number alone would pass other
/// records for the stored ones. Timestamps are left out, since a node may have set them anew.
fn digest(batch: &Batch) -> u32 {
    let is_divided = batch.sequence().is_some_and(|sequence| sequence.epoch == Sequence::DIVIDED_EPOCH);
    if !is_divided || batch.compression() != Ok(Compression::None) {
        return 0;
    }
    let fields = batch.records().into_iter().flatten().flatten().flat_map(|(_, record)| [record.key, record.value]);
    fields.fold(0, |digest, field| {
        checksum([digest, field.map_or(u32::MAX, |bytes| checksum(&bytes))].map(u32::to_le_bytes).as_flattened())
    })
}

fn decode_producer(bytes: &mut &[u8], now: Instant) -> Option<(i64, Producer)> {
    let (id, epoch) = (bytes.try_get_i64_le().ok()?, bytes.try_get_i16_le().ok()?);
    let idle = Duration::from_millis(bytes.try_get_u32_le().ok()?.into());
    let count = bytes.try_get_u32_le().ok().filter(|&count| count > 0)?;
    let batches = (0..count).map(|_| {
        let (first, span) = (bytes.try_get_i32_le().ok()?, bytes.try_get_u32_le().ok()?);
        let (digest, offset) = (bytes.try_get_u32_le().ok()?, Offset(bytes.try_get_u64_le().ok()?));
        let (is_inherited, mut field) = (bytes.try_get_u8().ok()? != 0, || bytes.try_get_u32_le().ok());
        let origin = if is_inherited { Some((field()?, KeySpan::between(field()?, field()?))) } else { None };
        Some(Written { first, span, digest, offset, origin })
    });
    let batches = batches.collect::<Option<_>>()?;
    Some((id, Producer { epoch, idleness: Idleness { measured: now, idle }, batches }))
}
