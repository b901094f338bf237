//! Records, as they are sent and as they are read back.

use std::time::SystemTime;

use bytes::Bytes;
use rangelog_protocol::{
    ErrorKind, Result,
    batch::{self, BatchBuilder, Header, MAX_HEADERS},
};

/// A record to send. A missing key or value differs from an empty one; the default record has neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Records with one key go to one range, and so keep their order.
    pub key: Option<Bytes>,
    /// Any bytes.
    pub value: Option<Bytes>,
    /// Kept in order. Names may repeat.
    pub headers: Vec<Header>,
    /// Milliseconds since the Unix epoch. If missing, it is the time of sending. Kafka writes -1 for "none".
    pub timestamp: Option<i64>,
    /// Sends the record to this range, whatever its key. In an elastic topic, only a record without a key may choose.
    pub range: Option<u32>,
}

impl Record {
    /// A record with this value, and no key.
    pub fn new(value: impl Into<Bytes>) -> Self {
        Self { value: Some(value.into()), ..Self::default() }
    }

    /// Sets the key.
    #[must_use]
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push(Header { name: name.into(), value: Some(value.into()) });
        self
    }

    /// Sets the timestamp, in milliseconds since the Unix epoch.
    #[must_use]
    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Chooses the range.
    #[must_use]
    pub fn range(self, range: u32) -> Self {
        Self { range: Some(range), ..self }
    }

    /// The size that counts against a topic's `max.message.bytes`. Fails if no topic would take the record.
    pub fn stored_len(&self) -> Result<usize> {
        Ok(BatchBuilder::len_alone(&self.clone().checked()?))
    }

    /// The record as a batch holds it.
    pub(crate) fn checked(self) -> Result<batch::Record> {
        let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64);
        let Self { key, value, headers, timestamp, range: _ } = self;
        let invalid = |message| Err(ErrorKind::InvalidArgument.error(message));
        match timestamp.unwrap_or_else(now) {
            early @ ..-1 => {
                invalid(format!("the timestamp {early} is negative; give milliseconds since 1970, or none"))
            }
            _ if headers.len() > MAX_HEADERS => invalid(format!("a record may have at most {MAX_HEADERS} headers")),
            timestamp => Ok(batch::Record { timestamp, key, value, headers }),
        }
    }
}

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Position {
    /// The range's number within the topic.
    pub range: u32,
    /// The offset within the range.
    pub offset: u64,
}

/// A record that was read. Its bytes share a buffer with its neighbours, so copy any that you keep for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRecord {
    /// The range's number within the topic.
    pub range: u32,
    /// The offset within the range.
    pub offset: u64,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// As produced.
    pub key: Option<Bytes>,
    /// As produced.
    pub value: Option<Bytes>,
    /// As produced.
    pub headers: Vec<Header>,
}

impl StoredRecord {
    /// Where it is stored.
    pub fn position(&self) -> Position {
        Position { range: self.range, offset: self.offset }
    }
}
