//! The producer table: what a range remembers of each idempotent producer, so that a retry is stored once (R6).
//!
//! Invariant: the table is a function of the batches in the range up to some offset. It is stored in the stream, in
//! front of a batch, so the table as of any sealed end is the last one stored before it plus the batches between.
//!
//! ```text
//! version u8 | per producer: id i64, epoch i16, idle ms u32, count u8 | per batch:
//!              first i32, span u32, digest u32, offset u64
//! ```

use std::{collections::VecDeque, time::Duration};

use bytes::{Buf, BufMut};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Compression, Sequence},
    checksum,
    topic::PRODUCER_EXPIRY,
};
use rustc_hash::FxHashMap;
use tokio::time::Instant;

const VERSION: u8 = 1;
/// How many of a producer's latest batches are recognised, and so how many it may have in flight.
pub const BATCHES_REMEMBERED: usize = 5;
const MAX_PRODUCERS: usize = 32_768;
/// In a full table, a producer idle for this long makes room. Clients have stopped retrying well before.
const CROWDED_EXPIRY: Duration = Duration::from_secs(300);

/// How a producer numbers its batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    /// Kafka's rule: from 0, each batch starts where the last one's records ended. A gap reveals a lost batch.
    Consecutive,
    /// Each batch has any higher number than the last, because the producer counts requests that span ranges.
    Sparse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    New,
    /// It was sequenced before, at this offset.
    Duplicate(Offset),
}

#[derive(Default)]
pub(super) struct ProducerTable {
    producers: FxHashMap<i64, Producer>,
}

struct Producer {
    epoch: i16,
    expires: Instant,
    /// Oldest first, and never empty.
    batches: VecDeque<Written>,
}

#[derive(Clone, Copy)]
struct Written {
    first: i32,
    span: u32,
    digest: u32,
    offset: Offset,
}

impl Producer {
    fn idle(&self, now: Instant) -> Duration {
        PRODUCER_EXPIRY.saturating_sub(self.expires.saturating_duration_since(now))
    }
}

impl ProducerTable {
    /// Decides whether `batch` may be appended.
    pub fn judge(&self, batch: &Batch, numbering: Numbering) -> Result<Verdict> {
        let Some(Sequence { producer: id, epoch, first }) = batch.sequence() else { return Ok(Verdict::New) };
        let may_begin = first == 0 || numbering == Numbering::Sparse;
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
        if let Some(written) = producer.batches.iter().find(|it| it.first == first && it.span == batch.span()) {
            if written.digest != digest(batch) {
                let why = "other records are stored under that number; a retry must have the same records, and \
                           cannot be recognised if the topic has gained ranges since";
                return refuse(ErrorKind::OutOfSequence, why.into());
            }
            return Ok(Verdict::Duplicate(written.offset));
        }
        let last = producer.batches.back().expect("a producer is recorded with a batch");
        let next = last.first.wrapping_add_unsigned(last.span) & i32::MAX;
        match numbering {
            Numbering::Consecutive if first != next => refuse(ErrorKind::OutOfSequence, format!("{next} comes next")),
            Numbering::Sparse if first <= last.first => refuse(
                ErrorKind::OutOfSequence,
                format!("{} is stored already, and only the last {BATCHES_REMEMBERED} can be retried", last.first),
            ),
            _ => Ok(Verdict::New),
        }
    }

    /// Notes that `batch` stands at `offset`.
    pub fn record(&mut self, batch: &Batch, offset: Offset, now: Instant) {
        let Some(Sequence { producer, epoch, first }) = batch.sequence() else { return };
        let expires = now + PRODUCER_EXPIRY;
        let producer = self.producers.entry(producer).or_insert(Producer { epoch, expires, batches: VecDeque::new() });
        if producer.epoch != epoch {
            producer.batches.clear();
        } else if producer.batches.len() == BATCHES_REMEMBERED {
            producer.batches.pop_front();
        }
        producer.batches.push_back(Written { first, span: batch.span(), digest: digest(batch), offset });
        (producer.epoch, producer.expires) = (epoch, expires);
    }

    /// Forgets the producers that have been idle for too long.
    pub fn expire(&mut self, now: Instant) {
        let limit = if self.producers.len() >= MAX_PRODUCERS { CROWDED_EXPIRY } else { PRODUCER_EXPIRY };
        self.producers.retain(|_, producer| producer.idle(now) < limit);
    }

    /// Never empty, so that a frame with a table of no producers differs from a frame with no table.
    pub fn encode(&self, now: Instant) -> Vec<u8> {
        let mut out = vec![VERSION];
        for (&id, producer) in &self.producers {
            out.put_i64_le(id);
            out.put_i16_le(producer.epoch);
            out.put_u32_le(producer.idle(now).as_millis() as u32);
            out.put_u8(producer.batches.len() as u8);
            for written in &producer.batches {
                out.put_i32_le(written.first);
                out.put_u32_le(written.span);
                out.put_u32_le(written.digest);
                out.put_u64_le(written.offset.0);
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
    let count = bytes.try_get_u8().ok().filter(|&count| (1..=BATCHES_REMEMBERED).contains(&count.into()))?;
    let batches = (0..count).map(|_| {
        let (first, span) = (bytes.try_get_i32_le().ok()?, bytes.try_get_u32_le().ok()?);
        Some(Written {
            first,
            span,
            digest: bytes.try_get_u32_le().ok()?,
            offset: Offset(bytes.try_get_u64_le().ok()?),
        })
    });
    let batches = batches.collect::<Option<_>>()?;
    Some((id, Producer { epoch, expires: now + PRODUCER_EXPIRY.saturating_sub(idle), batches }))
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Record;

    use super::{Numbering::*, *};

    /// Two records.
    fn batch(producer: i64, epoch: i16, first: i32) -> Batch {
        Batch::of(&[Record::default(), Record::default()], Some(Sequence { producer, epoch, first }))
    }

    /// Producer 7 has written these batches in epoch 1, each at 100 plus its sequence.
    fn table(firsts: impl IntoIterator<Item = i32>, now: Instant) -> ProducerTable {
        let mut table = ProducerTable::default();
        firsts.into_iter().for_each(|first| table.record(&batch(7, 1, first), Offset(100 + first as u64), now));
        table
    }

    fn judge(table: &ProducerTable, batch: Batch, numbering: Numbering) -> Result<Verdict, ErrorKind> {
        table.judge(&batch, numbering).map_err(|error| error.kind())
    }

    #[test]
    fn the_last_five_batches_are_duplicates_also_after_storage_and_older_ones_are_refused() {
        let now = Instant::now();
        let table = ProducerTable::decode(&table([0, 2, 4, 6, 8, 10], now).encode(now), now).unwrap();
        for numbering in [Consecutive, Sparse] {
            assert_eq!(judge(&table, batch(7, 1, 2), numbering), Ok(Verdict::Duplicate(Offset(102))));
            assert_eq!(judge(&table, batch(7, 1, 0), numbering), Err(ErrorKind::OutOfSequence));
            assert_eq!(judge(&table, batch(7, 1, 12), numbering), Ok(Verdict::New));
        }
    }

    #[test]
    fn a_divided_request_is_a_duplicate_only_with_the_same_keys_and_values_whatever_its_timestamps() {
        let divided = |key: &'static str, value: &'static str, timestamp| {
            let record = Record { key: Some(key.into()), value: Some(value.into()), timestamp, headers: Vec::new() };
            Batch::of([&record], Some(Sequence { producer: 7, epoch: Sequence::DIVIDED_EPOCH, first: 3 }))
        };
        let (mut table, now) = (ProducerTable::default(), Instant::now());
        table.record(&divided("a", "b", 1), Offset(5), now);
        let table = ProducerTable::decode(&table.encode(now), now).unwrap();
        assert_eq!(judge(&table, divided("a", "b", 2), Sparse), Ok(Verdict::Duplicate(Offset(5))));
        for other in [divided("c", "b", 1), divided("a", "c", 1), divided("b", "a", 1)] {
            assert_eq!(judge(&table, other, Sparse), Err(ErrorKind::OutOfSequence));
        }
    }

    #[test]
    fn only_sparse_numbering_may_skip() {
        let table = table([0], Instant::now());
        for (skipping, refusal) in [
            (batch(7, 1, 4), ErrorKind::OutOfSequence),
            (batch(7, 2, 4), ErrorKind::OutOfSequence),
            (batch(8, 0, 4), ErrorKind::UnknownProducer),
        ] {
            assert_eq!(judge(&table, skipping.clone(), Consecutive), Err(refusal));
            assert_eq!(judge(&table, skipping, Sparse), Ok(Verdict::New));
        }
    }

    #[test]
    fn sequences_wrap_to_zero() {
        assert_eq!(judge(&table([i32::MAX], Instant::now()), batch(7, 1, 1), Consecutive), Ok(Verdict::New));
    }

    #[test]
    fn a_new_epoch_fences_the_old_and_forgets_its_batches() {
        let now = Instant::now();
        let mut table = table([0, 2], now);
        table.record(&batch(7, 2, 0), Offset(500), now);
        assert_eq!(judge(&table, batch(7, 1, 4), Consecutive), Err(ErrorKind::ProducerFenced));
        assert_eq!(judge(&table, batch(7, 2, 2), Consecutive), Ok(Verdict::New));
    }

    #[test]
    fn idleness_survives_storage_and_ends_in_expiry() {
        let (now, half) = (Instant::now(), PRODUCER_EXPIRY / 2);
        let mut table = ProducerTable::decode(&table([0], now).encode(now + half), now).unwrap();
        table.expire(now + half - Duration::from_secs(1));
        assert_eq!(judge(&table, batch(7, 1, 2), Consecutive), Ok(Verdict::New));
        table.expire(now + half);
        assert_eq!(judge(&table, batch(7, 1, 2), Consecutive), Err(ErrorKind::UnknownProducer));
    }

    #[test]
    fn a_full_table_refuses_newcomers_rather_than_forget_a_producer_that_may_retry() {
        let (mut table, now) = (ProducerTable::default(), Instant::now());
        (0..MAX_PRODUCERS as i64).for_each(|id| table.record(&batch(id, 0, 0), Offset(0), now));
        table.expire(now + CROWDED_EXPIRY / 2);
        assert_eq!(judge(&table, batch(1 << 40, 0, 0), Consecutive), Err(ErrorKind::Overloaded));
        table.expire(now + CROWDED_EXPIRY);
        assert_eq!(judge(&table, batch(1 << 40, 0, 0), Consecutive), Ok(Verdict::New));
    }

    #[test]
    fn a_cut_or_newer_table_is_refused() {
        let now = Instant::now();
        let stored = table([0], now).encode(now);
        assert!((2..stored.len()).all(|len| ProducerTable::decode(&stored[..len], now).is_err()));
        assert!(ProducerTable::decode(&[VERSION + 1], now).is_err());
    }
}
