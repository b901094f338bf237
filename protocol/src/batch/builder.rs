//! Encodes records into a batch.

use bytes::BufMut;

use super::{Batch, Compression, EncodedRecord, HEADER_LEN, MAGIC, Record, Sequence, UNDATED, at};
use crate::{Offset, checksum};

/// Encodes records into one batch.
#[derive(Debug)]
pub struct BatchBuilder {
    buffer: Vec<u8>,
    count: u32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl BatchBuilder {
    /// An empty batch, with room for about `bytes` of records.
    pub fn with_capacity(bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(HEADER_LEN + bytes);
        buffer.resize(HEADER_LEN, 0);
        Self { buffer, count: 0, base_timestamp: 0, max_timestamp: i64::MIN }
    }

    /// Adds a record after those pushed so far.
    pub fn push(&mut self, record: &Record) {
        self.push_at(self.count, record);
    }

    /// Adds a record that lies `offset_delta` after the batch's base. For [`BatchBuilder::finish_spanning`].
    pub fn push_at(&mut self, offset_delta: u32, record: &Record) {
        self.begin_record(offset_delta, record.timestamp, fields_len(record));
        let out = &mut self.buffer;
        put_field(out, record.key.as_deref());
        put_field(out, record.value.as_deref());
        put_varint(out, record.headers.len() as i64);
        header_fields(record).for_each(|field| put_field(out, field));
    }

    /// As [`BatchBuilder::push_at`], for a record of another batch.
    pub fn push_encoded(&mut self, offset_delta: u32, record: &EncodedRecord) {
        self.begin_record(offset_delta, record.timestamp, record.fields.len());
        self.buffer.put_slice(record.fields);
    }

    /// Writes all of a record that comes before its key.
    fn begin_record(&mut self, offset_delta: u32, timestamp: i64, fields_len: usize) {
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        self.count += 1;
        let timestamp_delta = timestamp.wrapping_sub(self.base_timestamp);
        let out = &mut self.buffer;
        put_varint(out, (lead_len(timestamp_delta, offset_delta) + fields_len) as i64);
        out.put_u8(0); // A record has no attributes of its own.
        put_varint(out, timestamp_delta);
        put_varint(out, offset_delta.into());
    }

    /// The size of a batch that holds only `record`.
    pub fn len_alone(record: &Record) -> usize {
        let len = lead_len(0, 0) + fields_len(record);
        HEADER_LEN + varint_len(len as i64) + len
    }

    /// The size that the batch would have with `record` pushed.
    pub fn len_with(&self, record: &Record) -> usize {
        let timestamp_delta = if self.count == 0 { 0 } else { record.timestamp.wrapping_sub(self.base_timestamp) };
        let len = lead_len(timestamp_delta, self.count) + fields_len(record);
        self.buffer.len() + varint_len(len as i64) + len
    }

    /// How many records have been pushed.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The size that the batch has so far.
    pub fn encoded_len(&self) -> usize {
        self.buffer.len()
    }

    /// The finished batch.
    ///
    /// # Panics
    ///
    /// If no record was pushed: a batch takes up at least one offset.
    pub fn finish(self, sequence: Option<Sequence>) -> Batch {
        self.finish_compressed(sequence, Compression::None)
    }

    /// As [`BatchBuilder::finish`], compressed unless that would not make it smaller.
    pub fn finish_compressed(mut self, sequence: Option<Sequence>, compression: Compression) -> Batch {
        let compression = self.deflate(compression, None);
        let span = self.count;
        self.close(span, compression, sequence)
    }

    /// A batch that takes up `span` offsets from `base`, with records at only some of them, as compaction leaves it. It
    /// is compressed unless that would not make it smaller.
    ///
    /// # Panics
    ///
    /// If no record was pushed: some clients repeat or stall on an empty batch (E2).
    pub fn finish_spanning(mut self, base: Offset, span: u32, compression: Compression, level: Option<i32>) -> Batch {
        let compression = self.deflate(compression, level);
        (&mut self.buffer[at::BASE_OFFSET..]).put_u64(base.0);
        self.close(span, compression, None)
    }

    pub(super) fn finish_empty(mut self, base: Offset, span: u32) -> Batch {
        self.base_timestamp = UNDATED;
        self.max_timestamp = UNDATED;
        (&mut self.buffer[at::BASE_OFFSET..]).put_u64(base.0);
        self.close(span, Compression::None, None)
    }

    /// Compresses the records if that makes them smaller, and says how they are compressed.
    fn deflate(&mut self, compression: Compression, level: Option<i32>) -> Compression {
        assert!(self.count > 0, "a batch needs a record");
        let plain = &self.buffer[HEADER_LEN..];
        let Some(deflated) = compression.deflate(plain, level).filter(|deflated| deflated.len() < plain.len()) else {
            return Compression::None;
        };
        self.buffer = [&self.buffer[..HEADER_LEN], &deflated].concat();
        compression
    }

    fn close(mut self, span: u32, compression: Compression, sequence: Option<Sequence>) -> Batch {
        let len = (self.buffer.len() - at::LEADER_EPOCH) as u32;
        let mut header = &mut self.buffer[at::LENGTH..HEADER_LEN];
        header.put_u32(len);
        header.put_i32(-1);
        header.put_u8(MAGIC);
        header.put_u32(0); // The checksum, which covers all that follows.
        header.put_u16(compression as u16);
        header.put_u32(span - 1);
        header.put_i64(self.base_timestamp);
        header.put_i64(self.max_timestamp);
        (&mut self.buffer[at::RECORD_COUNT..]).put_u32(self.count);
        with_sequence(self.buffer, sequence)
    }
}

impl Batch {
    /// A batch of these records, of which there must be at least one.
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record>, sequence: Option<Sequence>) -> Self {
        let mut builder = BatchBuilder::with_capacity(0);
        records.into_iter().for_each(|record| builder.push(record));
        builder.finish(sequence)
    }

    /// A copy with another sequence.
    pub fn renumbered(&self, sequence: Sequence) -> Self {
        with_sequence(self.0.to_vec(), Some(sequence))
    }

    /// A copy that also takes up the offsets before `end`, or as many of them as a batch can. It is for readers only.
    pub fn stretched_to(&self, end: Offset) -> Self {
        let span = (end.max(self.end_offset()).0 - self.base_offset().0).min(Self::MAX_SPAN.into());
        let mut buffer = self.0.to_vec();
        (&mut buffer[at::LAST_OFFSET_DELTA..]).put_u32(span as u32 - 1);
        with_sequence(buffer, self.sequence())
    }
}

/// Fills in the sequence, and then the checksum that covers it.
pub(super) fn with_sequence(mut buffer: Vec<u8>, sequence: Option<Sequence>) -> Batch {
    let sequence = sequence.unwrap_or(Sequence { producer: -1, epoch: -1, first: -1 });
    let mut fields = &mut buffer[at::PRODUCER_ID..];
    fields.put_i64(sequence.producer);
    fields.put_i16(sequence.epoch);
    fields.put_i32(sequence.first);
    let crc = checksum(&buffer[at::ATTRIBUTES..]);
    (&mut buffer[at::CRC..]).put_u32(crc);
    Batch(buffer.into())
}

fn header_fields(record: &Record) -> impl Iterator<Item = Option<&[u8]>> {
    record.headers.iter().flat_map(|header| [Some(header.name.as_bytes()), header.value.as_deref()])
}

/// The bytes of a record between its length and its key.
fn lead_len(timestamp_delta: i64, offset_delta: u32) -> usize {
    1 + varint_len(timestamp_delta) + varint_len(offset_delta.into())
}

fn fields_len(record: &Record) -> usize {
    field_len(record.key.as_deref())
        + field_len(record.value.as_deref())
        + varint_len(record.headers.len() as i64)
        + header_fields(record).map(field_len).sum::<usize>()
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn varint_len(value: i64) -> usize {
    prost::encoding::encoded_len_varint(zigzag(value))
}

fn put_varint(out: &mut Vec<u8>, value: i64) {
    prost::encoding::encode_varint(zigzag(value), out);
}

fn field_len(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint_len(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    put_varint(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.put_slice(field.unwrap_or_default());
}
