//! The producer table as it is stored.
//!
//! ```text
//! table      1 | producers,  or  2 | length u32 | StoredTransactions | producers
//! producer   id i64 | epoch i16 | idle ms u32 | count u32 | batches
//! batch      first i32 | span u32 | digest u32 | offset u64 | flags u8
//!            | if inherited: range u32, first and last hash u32 | if whole: partition u32, offset there u64
//! ```

use std::{collections::VecDeque, time::Duration};

use bytes::{Buf, BufMut};
use prost::Message;
use rangelog_peer::decode_whole;
use rangelog_protocol::{ErrorKind, Offset, Result, elastic::KeySpan};
use tokio::time::Instant;

use super::{BatchInfo, Idleness, Key, Layout, Producer, ProducerTable, Transactions};

pub(super) const VERSION: u8 = 1;
/// Only a table that has transactions is of this version, so none is written before format level 2.
const WITH_TRANSACTIONS: u8 = 2;
const INHERITED: u8 = 1;
/// These two are from format level 2 on.
const PARTED: u8 = 2;
const WHOLE: u8 = 4;

pub(super) const PRODUCER_BYTES: usize = 18;
/// With the fields of an inherited batch, which any may become.
pub(super) const BATCH_BYTES: usize = 33;
const WHOLE_BYTES: usize = 12;

impl ProducerTable {
    /// The most that its producers take when stored, here or in a descendant.
    pub(super) fn encoded_len(&self) -> usize {
        let each = |key: &Key| BATCH_BYTES + key.partition.map_or(0, |_| WHOLE_BYTES);
        self.producers.iter().map(|(key, producer)| PRODUCER_BYTES + producer.batches.len() * each(key)).sum()
    }

    /// Never empty, so that a frame with a table of no producers differs from a frame with no table.
    pub fn encode(&self, now: Instant) -> Vec<u8> {
        let mut out = vec![VERSION];
        if !self.transactions.is_empty() {
            let transactions = self.transactions.to_stored(now).encode_to_vec();
            out[0] = WITH_TRANSACTIONS;
            out.put_u32_le(transactions.len() as u32);
            out.put_slice(&transactions);
        }
        for (key, producer) in &self.producers {
            out.put_i64_le(key.id);
            out.put_i16_le(producer.epoch);
            out.put_u32_le(producer.idleness.at(now).as_millis().try_into().unwrap_or(u32::MAX));
            out.put_u32_le(producer.batches.len() as u32);
            producer.batches.iter().for_each(|batch| encode_batch(&mut out, batch, key.partition));
        }
        out
    }

    /// Each producer resumes as idle as it was, so a clock that differs between nodes expires nobody early.
    pub fn decode(mut bytes: &[u8], now: Instant) -> Result<Self> {
        let unreadable =
            || ErrorKind::Internal.error("a stored producer table is not in a format that this node reads");
        let transactions = match bytes.try_get_u8() {
            Ok(VERSION) => Transactions::default(),
            Ok(WITH_TRANSACTIONS) => decode_transactions(&mut bytes, now).ok_or_else(unreadable)?,
            _ => return Err(unreadable()),
        };
        let entries = std::iter::from_fn(|| bytes.has_remaining().then(|| decode_producer(&mut bytes, now)));
        Ok(Self { producers: entries.collect::<Option<_>>().ok_or_else(unreadable)?, transactions })
    }
}

fn encode_batch(out: &mut Vec<u8>, batch: &BatchInfo, partition: Option<u32>) {
    out.put_i32_le(batch.first);
    out.put_u32_le(batch.span);
    out.put_u32_le(batch.digest);
    out.put_u64_le(batch.offset.0);
    let layout = match batch.layout {
        Layout::Unlabelled => 0,
        Layout::Parted => PARTED,
        Layout::Whole(_) => WHOLE,
    };
    out.put_u8(layout | batch.origin.map_or(0, |_| INHERITED));
    if let Some((range, span)) = batch.origin {
        [range, span.first(), span.last()].into_iter().for_each(|field| out.put_u32_le(field));
    }
    if let Layout::Whole(offset) = batch.layout {
        out.put_u32_le(partition.expect("a whole batch is kept under its partition"));
        out.put_u64_le(offset.0);
    }
}

fn decode_transactions(bytes: &mut &[u8], now: Instant) -> Option<Transactions> {
    let len = bytes.try_get_u32_le().ok()?;
    let stored = decode_whole(bytes.split_off(..len as usize)?).ok()?;
    Some(Transactions::from_stored(stored, now))
}

fn decode_producer(bytes: &mut &[u8], now: Instant) -> Option<(Key, Producer)> {
    let mut key = Key { id: bytes.try_get_i64_le().ok()?, partition: None };
    let epoch = bytes.try_get_i16_le().ok()?;
    let idle = Duration::from_millis(bytes.try_get_u32_le().ok()?.into());
    let count = bytes.try_get_u32_le().ok().filter(|&count| count > 0)?;
    let batches = (0..count).map(|_| decode_batch(bytes, &mut key)).collect::<Option<VecDeque<_>>>()?;
    Some((key, Producer { epoch, idleness: Idleness { measured: now, idle }, batches }))
}

/// A whole batch also names its producer's partition, which goes into `key`.
fn decode_batch(bytes: &mut &[u8], key: &mut Key) -> Option<BatchInfo> {
    let first = bytes.try_get_i32_le().ok()?;
    let span = bytes.try_get_u32_le().ok()?;
    let digest = bytes.try_get_u32_le().ok()?;
    let offset = Offset(bytes.try_get_u64_le().ok()?);
    let flags = bytes.try_get_u8().ok()?;
    let mut field = || bytes.try_get_u32_le().ok();
    let origin = if flags & INHERITED == 0 { None } else { Some((field()?, KeySpan::between(field()?, field()?))) };
    let layout = match flags & !INHERITED {
        0 => Layout::Unlabelled,
        PARTED => Layout::Parted,
        WHOLE => {
            key.partition = Some(field()?);
            Layout::Whole(Offset(bytes.try_get_u64_le().ok()?))
        }
        _ => return None,
    };
    Some(BatchInfo { first, span, digest, offset, origin, layout })
}
