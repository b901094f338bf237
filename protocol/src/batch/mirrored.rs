//! Batches that another broker has stored, and what a mirror makes of them.

use bytes::{BufMut, Bytes};

use super::{Batch, BatchBuilder, Decision, UNDATED, at, attribute, builder::with_sequence, corrupt};
use crate::{Offset, Result, topic::MAX_START};

impl Batch {
    /// Whether the records of a Fetch begin with a message of a format from before Kafka 0.11.
    pub fn is_old_format(records: &[u8]) -> bool {
        records.get(at::MAGIC).is_some_and(|&magic| magic < 2)
    }

    /// Whether some of its offsets have no record.
    pub fn has_gaps(&self) -> bool {
        u32::from_be_bytes(self.field(at::RECORD_COUNT)) < self.span()
    }

    /// Takes the next whole batch off the records of a Fetch, whose last batch may be cut short.
    pub fn split_fetched(records: &mut Bytes) -> Result<Option<Self>> {
        let Some(length) = records.get(at::LENGTH..).and_then(<[u8]>::first_chunk) else { return Ok(None) };
        let length = at::LEADER_EPOCH + u32::from_be_bytes(*length) as usize;
        if length > records.len() {
            return Ok(None);
        }
        let batch = Self::from_trusted(records.split_to(length))?;
        if !batch.is_intact() {
            return Err(corrupt("its checksum does not match"));
        }
        if batch.base_offset().0 > MAX_START {
            return Err(corrupt("its offset is 2^62 or more"));
        }
        Ok(Some(batch))
    }

    /// A copy without what has meaning only at the source: its producer, its transaction and its leader's epoch. The
    /// records are not touched. A marker stays one, since it moves a consumer's position on to the log's end.
    #[must_use]
    pub fn mirrored(&self) -> Self {
        let dropped = attribute::DELETE_HORIZON | if self.is_marker() { 0 } else { attribute::TRANSACTIONAL };
        let mut buffer = self.0.to_vec();
        (&mut buffer[at::LEADER_EPOCH..]).put_i32(-1);
        (&mut buffer[at::ATTRIBUTES..]).put_u16(self.attributes() & !dropped);
        with_sequence(buffer, self.sequence().filter(|_| self.is_marker()))
    }

    /// As [`Batch::mirrored`], of the part that begins at `from`. `None` if no record is left there.
    pub fn mirrored_from(&self, from: Offset) -> Result<Option<Self>> {
        if from <= self.base_offset() {
            return Ok((!self.is_filler()).then(|| self.mirrored()));
        }
        let inflated = self.inflate()?;
        let mut rest = BatchBuilder::with_capacity(0);
        for record in inflated.records() {
            let record = record?;
            if (from..self.end_offset()).contains(&record.offset) {
                rest.push_encoded((record.offset.0 - from.0) as u32, &record);
            }
        }
        if rest.count() == 0 {
            return Ok(None);
        }
        let rest = rest.finish_spanning(from, (self.end_offset().0 - from.0) as u32, self.compression()?, None);
        Ok(Some(self.stamp().map(|stamp| rest.stamped(stamp)).unwrap_or(rest)))
    }

    /// A marker that ends nothing. Kafka's clients are never sent a filler, and only this takes them past a last gap.
    pub fn idle_marker(offset: Offset) -> Self {
        let mut buffer = Self::marker(0, 0, Decision::Commit, UNDATED).0.to_vec();
        (&mut buffer[at::BASE_OFFSET..]).put_u64(offset.0);
        Self(buffer.into())
    }
}
