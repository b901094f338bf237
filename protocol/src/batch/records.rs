//! Reads the records inside batches. Nothing is allocated from a length that the bytes only claim.

use std::iter::{Once, once};

use bytes::Bytes;

use super::{Batch, HEADER_LEN, at, attribute, corrupt};
use crate::{Error, Offset, Result};

/// The most headers that a record may have. A decoded header is far larger than an encoded one.
pub const MAX_HEADERS: usize = 65_536;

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

impl Record {
    /// The same record in buffers of its own, so that it does not keep its whole batch in memory.
    #[must_use]
    pub fn copied(mut self) -> Self {
        let values = self.headers.iter_mut().map(|header| &mut header.value);
        for bytes in values.chain([&mut self.key, &mut self.value]).flatten() {
            *bytes = Bytes::copy_from_slice(bytes);
        }
        self
    }

    /// The bytes of its key, its value and its headers.
    pub fn content_len(&self) -> usize {
        let len = |field: &Option<Bytes>| field.as_ref().map_or(0, Bytes::len);
        let headers = self.headers.iter().map(|header| header.name.len() + len(&header.value));
        len(&self.key) + len(&self.value) + headers.sum::<usize>()
    }
}

/// The one way from batches to records: yields those of consecutive batches from an offset on, with their offsets.
///
/// Offsets rise, and may have gaps. Control batches hold nothing for a reader, and are passed over (V2). Each batch is
/// inflated only when it is reached. The first error ends the iteration.
#[derive(Debug)]
pub struct Records<I> {
    /// `None` after an error.
    batches: Option<I>,
    open: Option<OpenBatch>,
    position: Offset,
    copies_inflated: bool,
}

#[derive(Debug)]
struct OpenBatch {
    /// The encoded records, which keys and values share.
    body: Bytes,
    read: usize,
    is_inflated: bool,
    offsets: std::ops::Range<Offset>,
    base_timestamp: i64,
    stamp: Option<i64>,
}

impl Batch {
    /// All of its records.
    pub fn records(&self) -> Records<Once<Batch>> {
        Records::new(once(self.clone()), self.base_offset())
    }
}

impl<I: Iterator<Item = Batch>> Records<I> {
    /// The first batch may begin before `from`.
    pub fn new(batches: impl IntoIterator<IntoIter = I>, from: Offset) -> Self {
        Self { batches: Some(batches.into_iter()), open: None, position: from, copies_inflated: false }
    }

    /// Copies the records of compressed batches, for a caller that keeps them: one would keep all that was inflated.
    #[must_use]
    pub fn kept(self) -> Self {
        Self { copies_inflated: true, ..self }
    }

    /// Where to go on: every record before this offset has been yielded, and none after it.
    pub fn position(&self) -> Offset {
        self.position
    }

    fn fail(&mut self, error: Error, batch_end: Offset) -> Error {
        self.batches = None;
        self.open = None;
        let at = self.position;
        error.context(format_args!("cannot decode the record at offset {at} (the next batch is at {batch_end})"))
    }
}

impl<I: Iterator<Item = Batch>> Iterator for Records<I> {
    type Item = Result<(Offset, Record)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let Some(open) = self.open.as_mut().filter(|open| !open.is_read()) else {
                let batch = self.batches.as_mut()?.find(|batch| batch.end_offset() > self.position)?;
                match OpenBatch::of(&batch) {
                    Ok(open) if open.is_read() => self.position = open.offsets.end,
                    Ok(open) => self.open = Some(open),
                    Err(error) => return Some(Err(self.fail(error, batch.end_offset()))),
                }
                continue;
            };
            let end = open.offsets.end;
            let Some((offset, record)) = open.next_record() else { return Some(Err(self.fail(malformed(), end))) };
            let is_wanted = offset >= self.position;
            self.position = self.position.max(if open.is_read() { end } else { offset + 1 });
            if is_wanted {
                let is_copied = self.copies_inflated && open.is_inflated;
                return Some(Ok((offset, if is_copied { record.copied() } else { record })));
            }
        }
    }
}

impl OpenBatch {
    fn of(batch: &Batch) -> Result<Self> {
        let is_control = batch.attributes() & attribute::CONTROL != 0;
        let inflated = batch.compression()?.inflate(&batch.0[HEADER_LEN..])?;
        let is_inflated = inflated.is_some();
        let body = inflated.map_or_else(|| batch.0.slice(HEADER_LEN..), Bytes::from);
        Ok(Self {
            read: if is_control { body.len() } else { 0 },
            body,
            is_inflated,
            offsets: batch.base_offset()..batch.end_offset(),
            base_timestamp: i64::from_be_bytes(batch.field(at::BASE_TIMESTAMP)),
            stamp: batch.stamp(),
        })
    }

    fn is_read(&self) -> bool {
        self.read == self.body.len()
    }

    /// `None` if it is malformed.
    fn next_record(&mut self) -> Option<(Offset, Record)> {
        let mut rest = Fields(&self.body[self.read..]);
        let share = |field: Option<&[u8]>| field.map(|bytes| self.body.slice_ref(bytes));
        let mut headers = Vec::new();
        let parsed = rest.record(|name, value| {
            headers.push(Header { name: String::from_utf8_lossy(name).into_owned(), value: share(value) });
        })?;
        self.read = self.body.len() - rest.0.len();
        let timestamp = self.stamp.unwrap_or(self.base_timestamp.wrapping_add(parsed.timestamp_delta));
        let record = Record { timestamp, key: share(parsed.key), value: share(parsed.value), headers };
        Some((self.offsets.start + parsed.offset_delta.into(), record))
    }
}

/// What a topic's rules look at in a record.
pub(super) struct Outline {
    pub index: u32,
    pub timestamp: i64,
    pub has_key: bool,
    /// The size that the record's length field gives.
    pub bytes: usize,
}

/// How the offsets of a batch's records must follow its first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spacing {
    Consecutive,
    Rising,
}

/// Checks that every record is well formed, and that the header counts them truly. Gives their newest timestamp.
pub(super) fn validate(batch: &Batch, spacing: Spacing, mut on_record: impl FnMut(Outline)) -> Result<i64> {
    let encoded = &batch.0[HEADER_LEN..];
    let inflated = batch.compression()?.inflate(encoded)?;
    let mut rest = Fields(inflated.as_deref().unwrap_or(encoded));
    let base_timestamp = i64::from_be_bytes(batch.field(at::BASE_TIMESTAMP));
    let mut count = 0;
    let mut span = 0;
    let mut max_timestamp = i64::MIN;
    while !rest.0.is_empty() {
        let record = rest.record(|_, _| ()).ok_or_else(malformed)?;
        let may_skip = spacing == Spacing::Rising && count > 0;
        if record.offset_delta < span || record.offset_delta > span && !may_skip {
            return Err(corrupt("its records' offsets are not consecutive"));
        }
        let timestamp = base_timestamp.wrapping_add(record.timestamp_delta);
        on_record(Outline { index: count, timestamp, has_key: record.key.is_some(), bytes: record.bytes });
        max_timestamp = max_timestamp.max(timestamp);
        count += 1;
        span = record.offset_delta + 1;
    }
    if span != batch.span() || count != u32::from_be_bytes(batch.field(at::RECORD_COUNT)) {
        return Err(corrupt("its header does not count its records"));
    }
    Ok(max_timestamp)
}

pub(super) fn malformed() -> Error {
    corrupt(format_args!("a record is malformed, or has more than {MAX_HEADERS} headers"))
}

pub(super) struct Parsed<'a> {
    bytes: usize,
    pub timestamp_delta: i64,
    pub offset_delta: u32,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// The key, the value and the headers, still encoded.
    pub fields: &'a [u8],
}

/// Takes fields off the front of a buffer. `None` means malformed.
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn record(&mut self, mut on_header: impl FnMut(&'a [u8], Option<&'a [u8]>)) -> Option<Parsed<'a>> {
        let mut body = Fields(self.field()??);
        let bytes = body.0.len();
        body.0.split_off_first()?; // The record's attributes, which are unused.
        let parsed = Parsed {
            bytes,
            timestamp_delta: body.varlong()?,
            offset_delta: u32::try_from(body.varint()?).ok()?,
            fields: body.0,
            key: body.field()?,
            value: body.field()?,
        };
        for _ in 0..usize::try_from(body.varint()?).ok().filter(|&headers| headers <= MAX_HEADERS)? {
            on_header(body.field()??, body.field()?);
        }
        body.0.is_empty().then_some(parsed)
    }

    /// `Some(None)` is a missing field.
    fn field(&mut self) -> Option<Option<&'a [u8]>> {
        match self.varint()? {
            -1 => Some(None),
            len => self.0.split_off(..usize::try_from(len).ok()?).map(Some),
        }
    }

    /// Kafka's readers refuse a 32-bit number that is padded past five bytes, so it must not be stored.
    fn varint(&mut self) -> Option<i32> {
        let before = self.0.len();
        i32::try_from(self.varlong()?).ok().filter(|_| before - self.0.len() <= 5)
    }

    fn varlong(&mut self) -> Option<i64> {
        let zigzag = prost::encoding::decode_varint(&mut self.0).ok()?;
        Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }
}
