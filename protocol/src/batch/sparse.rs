//! Batches as compaction reads and leaves them: with records at only some of their offsets, or at none.

use std::{borrow::Cow, ops::Range};

use super::{
    Batch, BatchBuilder, HEADER_LEN, at,
    records::{Fields, malformed},
};
use crate::{Offset, Result};

/// The most that a record's length, attributes, timestamp and offset take.
const MAX_LEAD_BYTES: usize = 5 + 1 + 10 + 5;

/// A batch whose records can be looked at without being decoded.
pub struct Inflated<'a> {
    batch: &'a Batch,
    body: Cow<'a, [u8]>,
}

/// A record as it lies in its batch.
#[derive(Clone, Copy, Debug)]
pub struct EncodedRecord<'a> {
    /// Its offset.
    pub offset: Offset,
    /// Its timestamp.
    pub timestamp: i64,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// Whether it has a value. One with a key and no value is a tombstone.
    pub has_value: bool,
    /// Its key, value and headers, which are moved to another batch byte for byte.
    pub(super) fields: &'a [u8],
}

impl EncodedRecord<'_> {
    /// The most bytes that it takes in any batch.
    pub fn encoded_len(&self) -> usize {
        MAX_LEAD_BYTES + self.fields.len()
    }
}

impl Batch {
    /// The most offsets that one batch can take up.
    pub const MAX_SPAN: u32 = i32::MAX.unsigned_abs();

    /// A batch without records, which takes up these offsets or as many of the first as a batch can.
    pub fn filler(offsets: Range<Offset>) -> Self {
        assert!(!offsets.is_empty(), "a batch takes up at least one offset, and {offsets:?} has none");
        let span = (offsets.end.0 - offsets.start.0).min(Self::MAX_SPAN.into());
        BatchBuilder::with_capacity(0).finish_empty(offsets.start, span as u32)
    }

    /// How many records it has, which is fewer than its [span](Batch::span) if it has gaps.
    pub fn count(&self) -> u32 {
        u32::from_be_bytes(self.field(at::RECORD_COUNT))
    }

    /// Whether it only takes up offsets.
    pub fn is_filler(&self) -> bool {
        self.count() == 0
    }

    /// Whether each of its records has a key.
    pub fn has_keys(&self) -> Result<bool> {
        self.inflate()?.records().try_fold(true, |so_far, record| Ok(record?.key.is_some() && so_far))
    }

    /// Inflates it, if it is compressed.
    pub fn inflate(&self) -> Result<Inflated<'_>> {
        let encoded = &self.0[HEADER_LEN..];
        let body = self.compression()?.inflate(encoded)?.map_or(Cow::Borrowed(encoded), Cow::Owned);
        Ok(Inflated { batch: self, body })
    }
}

impl Inflated<'_> {
    /// Its records, in order. The first error ends the iteration.
    pub fn records(&self) -> impl Iterator<Item = Result<EncodedRecord<'_>>> {
        let base_offset = self.batch.base_offset();
        let base_timestamp = i64::from_be_bytes(self.batch.field(at::BASE_TIMESTAMP));
        let stamp = self.batch.stamp();
        let mut rest = Fields(&self.body);
        std::iter::from_fn(move || {
            if rest.0.is_empty() {
                return None;
            }
            let Some(parsed) = rest.record(|_, _| ()) else {
                rest = Fields(&[]);
                return Some(Err(malformed()));
            };
            Some(Ok(EncodedRecord {
                offset: base_offset + parsed.offset_delta.into(),
                timestamp: stamp.unwrap_or(base_timestamp.wrapping_add(parsed.timestamp_delta)),
                key: parsed.key,
                has_value: parsed.value.is_some(),
                fields: parsed.fields,
            }))
        })
    }
}
