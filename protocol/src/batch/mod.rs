//! Kafka's record batch (magic 2): the unit that is produced, replicated, stored and read, without re-encoding.

mod adopt;
mod builder;
mod compression;
mod mirrored;
mod records;
mod sparse;
#[cfg(test)]
mod tests;
mod transactional;

pub use adopt::{BatchRules, Rejection};
pub use builder::BatchBuilder;
use bytes::Bytes;
pub use compression::{Compression, MAX_INFLATED_BYTES};
pub use records::{Header, MAX_HEADERS, Record, Records};
pub use sparse::{EncodedRecord, Inflated};
pub use transactional::Decision;

use self::records::Spacing;
use crate::{Error, ErrorKind, Offset, Result};

/// The bytes of a batch before its first record.
pub const HEADER_LEN: usize = 61;

const MAGIC: u8 = 2;
/// The timestamp of a record that has none.
const UNDATED: i64 = -1;

/// Where each field of the header starts.
mod at {
    pub const BASE_OFFSET: usize = 0;
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    pub const CRC: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const BASE_SEQUENCE: usize = 53;
    pub const RECORD_COUNT: usize = 57;
}

/// The bits of the attributes field.
mod attribute {
    pub const COMPRESSION: u16 = 0b111;
    pub const LOG_APPEND_TIME: u16 = 1 << 3;
    pub const TRANSACTIONAL: u16 = 1 << 4;
    pub const CONTROL: u16 = 1 << 5;
    /// Kafka's cleaner has put the time at which tombstones go in place of the base timestamp.
    pub const DELETE_HORIZON: u16 = 1 << 6;
}

/// Who wrote a batch, and where it stands among their batches: what makes a retry recognisable (R6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence {
    /// The producer's id, which is never negative.
    pub producer: i64,
    /// A higher epoch fences the producer's lower ones, and starts its numbering again.
    pub epoch: i16,
    /// The number of the batch's first record.
    pub first: i32,
}

impl Sequence {
    /// The epoch of batches that a node has made by dividing a request among ranges. Kafka's clients never reach it.
    pub const DIVIDED_EPOCH: i16 = i16::MAX;

    /// That of a producer which sends one request and no more. It has the last number, which nothing can follow.
    pub fn of_one_request(producer: i64) -> Self {
        Self { producer, epoch: Self::DIVIDED_EPOCH, first: i32::MAX }
    }

    /// The sequence of the next batch, if this one has `records`.
    #[must_use]
    pub fn after(self, records: u32) -> Self {
        Self { first: self.first.wrapping_add_unsigned(records) & i32::MAX, ..self }
    }

    /// Whether it comes after the batch numbered `first`. Counts of records wrap around, and those of requests do not.
    pub fn follows(self, first: i32) -> bool {
        match self.epoch {
            Self::DIVIDED_EPOCH => self.first > first,
            _ => (1..1 << 30).contains(&(self.first.wrapping_sub(first) & i32::MAX)),
        }
    }
}

/// One encoded batch, whose header is known to be whole.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch(Bytes);

impl Batch {
    /// Takes bytes that a checksum of ours has covered, or that a peer has validated. Only the header is checked.
    pub fn from_trusted(bytes: Bytes) -> Result<Self> {
        if bytes.len() < HEADER_LEN {
            return Err(corrupt(format_args!("its {} bytes are fewer than a header", bytes.len())));
        }
        let batch = Self(bytes);
        if batch.0[at::MAGIC] != MAGIC {
            return Err(corrupt(format_args!("its magic is {}, and only {MAGIC} is read", batch.0[at::MAGIC])));
        }
        if u32::from_be_bytes(batch.field(at::LENGTH)) as usize != batch.0.len() - at::LEADER_EPOCH {
            return Err(corrupt("its length field does not match its size"));
        }
        if i32::from_be_bytes(batch.field(at::LAST_OFFSET_DELTA)) < 0 {
            return Err(corrupt("it spans no offsets"));
        }
        Ok(batch)
    }

    /// Takes a producer's bytes, once all that the broker and its readers rely on has been checked: the checksum, the
    /// attributes, the sequence, every record, and what the header says about them. Only inflating allocates.
    pub fn validate(bytes: Bytes) -> Result<Self> {
        Self::validate_spaced(bytes, Spacing::Consecutive)
    }

    /// As [`Batch::validate`], for a batch of a backup. It begins and ends with a record, but may have gaps between.
    pub fn validate_restored(bytes: Bytes) -> Result<Self> {
        Self::validate_spaced(bytes, Spacing::Rising)
    }

    fn validate_spaced(bytes: Bytes, spacing: Spacing) -> Result<Self> {
        let (batch, max_timestamp) = Self::inspect(bytes, spacing, |_| ())?;
        if batch.is_transactional() {
            return Err(corrupt("it is marked as transactional, which is for the node to do"));
        }
        // Retention and seeking by time trust the header, so a wrong one could delete or hide records.
        if max_timestamp != batch.max_timestamp() {
            return Err(corrupt("its max timestamp is not that of its newest record"));
        }
        Ok(batch)
    }

    /// Checks all but the header's max timestamp, and gives the true one.
    fn inspect(bytes: Bytes, spacing: Spacing, on_record: impl FnMut(records::Outline)) -> Result<(Self, i64)> {
        let batch = Self::from_trusted(bytes)?;
        if !batch.is_intact() {
            return Err(corrupt("its checksum does not match"));
        }
        let supported = match batch.attributes() & !(attribute::COMPRESSION | attribute::TRANSACTIONAL) {
            0 if batch.is_transactional() && batch.sequence().is_none() => {
                Err("it is transactional, but has no producer id")
            }
            0 => Ok(()),
            bits if bits & attribute::CONTROL != 0 => Err("it is a control batch, which no producer may write"),

            attribute::LOG_APPEND_TIME => Err("it asks for the broker's time; give each record a timestamp"),
            _ => Err("it has attributes that no producer may set"),
        };
        supported.map_err(corrupt)?;
        if batch.sequence().is_some_and(|sequence| sequence.epoch < 0 || sequence.first < 0) {
            return Err(corrupt("it has a producer id, but a negative epoch or sequence"));
        }
        records::validate(&batch, spacing, on_record).map(|max_timestamp| (batch, max_timestamp))
    }

    /// The encoded batch.
    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// The offset of the first record. It is 0 until the batch has been sequenced.
    pub fn base_offset(&self) -> Offset {
        Offset(u64::from_be_bytes(self.field(at::BASE_OFFSET)))
    }

    /// How many offsets the batch takes up: at least one.
    pub fn span(&self) -> u32 {
        u32::from_be_bytes(self.field(at::LAST_OFFSET_DELTA)) + 1
    }

    /// The offset after the last record.
    pub fn end_offset(&self) -> Offset {
        self.base_offset() + u64::from(self.span())
    }

    /// The newest timestamp among the records, in milliseconds since the Unix epoch.
    pub fn max_timestamp(&self) -> i64 {
        i64::from_be_bytes(self.field(at::MAX_TIMESTAMP))
    }

    /// `None` unless an idempotent producer wrote the batch.
    pub fn sequence(&self) -> Option<Sequence> {
        let producer = i64::from_be_bytes(self.field(at::PRODUCER_ID));
        (producer >= 0).then(|| Sequence {
            producer,
            epoch: i16::from_be_bytes(self.field(at::PRODUCER_EPOCH)),
            first: i32::from_be_bytes(self.field(at::BASE_SEQUENCE)),
        })
    }

    /// How the records are compressed.
    pub fn compression(&self) -> Result<Compression> {
        Compression::from_code(self.attributes() & attribute::COMPRESSION)
    }

    fn attributes(&self) -> u16 {
        u16::from_be_bytes(self.field(at::ATTRIBUTES))
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at..].first_chunk().expect("the header's length was checked")
    }
}

fn corrupt(fault: impl std::fmt::Display) -> Error {
    ErrorKind::CorruptBatch.error(format!("not a valid record batch: {fault}"))
}
