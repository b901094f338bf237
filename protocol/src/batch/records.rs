//! The records inside a batch: building a batch from them, and reading them back.

use bytes::{BufMut, Bytes};

use super::{Batch, HEADER_LEN, MAGIC, Sequence, at, corrupt};
use crate::{Offset, Result, checksum};

/// A named value that travels with a record. Names may repeat.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The header's name.
    pub name: String,
    /// A missing value differs from an empty one.
    pub value: Option<Bytes>,
}

/// One record, as its producer gave it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// A missing key differs from an empty one.
    pub key: Option<Bytes>,
    /// A missing value differs from an empty one.
    pub value: Option<Bytes>,
    /// In the producer's order.
    pub headers: Vec<Header>,
}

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
        if self.count == 0 {
            self.base_timestamp = record.timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
        let timestamp_delta = record.timestamp.wrapping_sub(self.base_timestamp);
        let headers = record.headers.iter().flat_map(|header| [Some(header.name.as_bytes()), header.value.as_deref()]);
        let len = 1
            + varint_len(timestamp_delta)
            + varint_len(self.count.into())
            + field_len(record.key.as_deref())
            + field_len(record.value.as_deref())
            + varint_len(record.headers.len() as i64)
            + headers.clone().map(field_len).sum::<usize>();

        let out = &mut self.buffer;
        put_varint(out, len as i64);
        out.put_u8(0); // A record has no attributes of its own.
        put_varint(out, timestamp_delta);
        put_varint(out, self.count.into());
        put_field(out, record.key.as_deref());
        put_field(out, record.value.as_deref());
        put_varint(out, record.headers.len() as i64);
        headers.for_each(|field| put_field(out, field));
        self.count += 1;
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
    pub fn finish(mut self, sequence: Option<Sequence>) -> Batch {
        assert!(self.count > 0, "a batch needs a record");
        let sequence = sequence.unwrap_or(Sequence { producer: -1, epoch: -1, first: -1 });
        let len = (self.buffer.len() - at::LEADER_EPOCH) as u32;
        let mut header = &mut self.buffer[at::LENGTH..HEADER_LEN];
        header.put_u32(len);
        header.put_i32(-1);
        header.put_u8(MAGIC);
        header.put_u32(0); // The checksum, which covers all that follows.
        header.put_u16(0);
        header.put_u32(self.count - 1);
        header.put_i64(self.base_timestamp);
        header.put_i64(self.max_timestamp);
        header.put_i64(sequence.producer);
        header.put_i16(sequence.epoch);
        header.put_i32(sequence.first);
        header.put_u32(self.count);
        let crc = checksum(&self.buffer[at::ATTRIBUTES..]);
        (&mut self.buffer[at::CRC..]).put_u32(crc);
        Batch(self.buffer.into())
    }
}

impl Batch {
    /// A batch of these records, of which there must be at least one.
    pub fn of<'a>(records: impl IntoIterator<Item = &'a Record>, sequence: Option<Sequence>) -> Self {
        let mut builder = BatchBuilder::with_capacity(0);
        records.into_iter().for_each(|record| builder.push(record));
        builder.finish(sequence)
    }

    /// Each record with its offset. Offsets rise, but may have gaps. The first error ends the iteration.
    pub fn records(&self) -> Result<impl Iterator<Item = Result<(Offset, Record)>> + use<>> {
        let (base_offset, base_timestamp) = (self.base_offset(), i64::from_be_bytes(self.field(at::BASE_TIMESTAMP)));
        let mut body = Reader(self.0.slice(HEADER_LEN..));
        Ok(std::iter::from_fn(move || {
            let record = (!body.0.is_empty()).then(|| body.record(base_offset, base_timestamp))?;
            Some(record.ok_or_else(|| {
                body.0.clear();
                corrupt("a record is malformed")
            }))
        }))
    }
}

pub(super) fn validate(batch: &Batch) -> Result<()> {
    let mut next = batch.base_offset();
    for record in batch.records()? {
        if record?.0 != next {
            return Err(corrupt("its records' offsets are not consecutive"));
        }
        next = next + 1;
    }
    if next != batch.end_offset() || u32::from_be_bytes(batch.field(at::RECORD_COUNT)) != batch.span() {
        return Err(corrupt("its header does not count its records"));
    }
    Ok(())
}

/// Takes fields off the front of a buffer. Nothing is allocated from a length that the buffer only claims.
struct Reader(Bytes);

impl Reader {
    fn record(&mut self, base_offset: Offset, base_timestamp: i64) -> Option<(Offset, Record)> {
        let mut body = Reader(self.field()??);
        body.take(1)?;
        let timestamp = base_timestamp.wrapping_add(body.varint()?);
        let offset = base_offset + u64::try_from(body.varint()?).ok()?;
        let (key, value) = (body.field()?, body.field()?);
        let headers = (0..u32::try_from(body.varint()?).ok()?)
            .map(|_| Some(Header { name: String::from_utf8_lossy(&body.field()??).into_owned(), value: body.field()? }))
            .collect::<Option<_>>()?;
        body.0.is_empty().then_some((offset, Record { timestamp, key, value, headers }))
    }

    /// `None` if malformed, and `Some(None)` for a missing field.
    fn field(&mut self) -> Option<Option<Bytes>> {
        match self.varint()? {
            -1 => Some(None),
            len => self.take(usize::try_from(len).ok()?).map(Some),
        }
    }

    fn take(&mut self, len: usize) -> Option<Bytes> {
        (len <= self.0.len()).then(|| self.0.split_to(len))
    }

    fn varint(&mut self) -> Option<i64> {
        let zigzag = prost::encoding::decode_varint(&mut self.0).ok()?;
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }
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
