//! A client that writes down in a [`History`] everything that it asks and is told.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use bytes::{Buf, BufMut, Bytes};
use futures::future::BoxFuture;
use rangelog_client::{Client, ErrorKind, Producer, Record, Result, Start, StoredRecord};

use crate::history::{Action, History, Outcome, RecordId};

/// The bytes of a value that name its record and its length. The rest follows from them.
const HEADER_LEN: usize = 16;

/// The topic under test, as all its clients see it. Clones share it.
#[derive(Clone)]
pub struct Subject {
    /// The topic's name.
    pub topic: String,
    /// How many ranges it has.
    pub ranges: u32,
    /// The timestamp of every record.
    pub timestamp: i64,
    /// What its clients have done.
    pub history: History,
    producers: Arc<AtomicU32>,
}

/// One client of a [`Subject`].
#[derive(Clone)]
pub struct Witness {
    pub(super) subject: Subject,
    client: Client,
}

/// A producer whose records can be recognised when they are read.
pub struct Writer {
    subject: Subject,
    producer: Producer,
    next: RecordId,
}

impl Subject {
    /// A topic that exists, and is empty.
    pub fn new(topic: &str, ranges: u32, timestamp: i64) -> Self {
        Self { topic: topic.to_owned(), ranges, timestamp, history: History::default(), producers: Arc::default() }
    }

    /// Looks at the topic through `client`.
    pub fn through(&self, client: Client) -> Witness {
        Witness { subject: self.clone(), client }
    }
}

impl Witness {
    /// Opens a new producer.
    pub async fn writer(&self) -> Result<Writer> {
        let producer = self.client.producer(&self.subject.topic).create_topic(false).open().await?;
        let next = RecordId { producer: self.subject.producers.fetch_add(1, Relaxed), number: 0 };
        Ok(Writer { subject: self.subject.clone(), producer, next })
    }

    /// Reads a range from `from` to its end, or until it has `limit` records, and returns the offset that follows.
    pub async fn read(&self, range: u32, from: u64, limit: usize, fetch_bytes: u32) -> Result<u64> {
        let Subject { topic, history, .. } = &self.subject;
        let began = history.now();
        let mut records = Vec::new();
        let reading = async {
            let reader = self.client.reader(topic).range(range).start(Start::Offset(from)).fetch_bytes(fetch_bytes);
            let mut reader = reader.open().await?;
            while records.len() < limit {
                let Some(record) = reader.next().await? else { return Ok(true) };
                records.push((record.offset, recognise(&record)));
            }
            Ok(false)
        };
        let at_end: Result<bool> = reading.await;
        let next = records.last().map_or(from, |(offset, _)| offset + 1);
        if at_end.is_ok() || !records.is_empty() {
            history.note(range, began, Action::Read { from, records, at_end: at_end == Ok(true) });
        }
        if at_end.as_ref().is_err_and(|error| error.kind() == ErrorKind::OffsetOutOfRange) {
            history.note(range, began, Action::OutOfRange(next));
        }
        at_end.map(|_| next)
    }

    /// Follows every range from its start, with one cursor, until that falls behind a range's start.
    pub async fn follow(&self, fetch_bytes: u32) -> Result<()> {
        let Subject { topic, history, .. } = &self.subject;
        let began = history.now();
        let mut reader = self.client.reader(topic).follow(true).fetch_bytes(fetch_bytes).open().await?;
        let mut due = BTreeMap::new();
        loop {
            match reader.next().await {
                Ok(Some(record)) => {
                    let StoredRecord { range, offset, .. } = record;
                    let from = due.insert(range, offset + 1).unwrap_or_else(|| offset.min(history.trimmed(range)));
                    let records = vec![(offset, recognise(&record))];
                    history.note(range, began, Action::Read { from, records, at_end: false });
                }
                Ok(None) => unreachable!("a following reader never ends"),
                Err(error) if error.kind().is_transient() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Asks where each range ends.
    pub async fn ends(&self) -> Result<Vec<u64>> {
        let Subject { topic, history, .. } = &self.subject;
        let began = history.now();
        let ranges = self.client.offsets(topic).await?;
        ranges.iter().for_each(|range| history.note(range.range, began, Action::End(range.end)));
        Ok(ranges.iter().map(|range| range.end).collect())
    }

    /// Deletes a range's records below `start`.
    pub async fn trim(&self, range: u32, start: u64) -> Result<u64> {
        let Subject { topic, history, .. } = &self.subject;
        history.note(range, history.now(), Action::Trim(start));
        self.client.advance_start(topic, range, start).await
    }
}

impl Writer {
    /// Queues a record of at least `bytes` bytes. The inner future gives its offset.
    pub async fn send(&mut self, range: u32, bytes: usize) -> BoxFuture<'static, Result<u64>> {
        let id = self.next;
        self.next.number += 1;
        let record = Record::new(value(id, bytes.max(HEADER_LEN))).key(key(id)).range(range);
        let sent = self.subject.history.send(range, id);
        let queued = self.producer.send(record.timestamp(self.subject.timestamp)).await;
        Box::pin(async move {
            let stored: Result<_> = async { queued?.await }.await;
            sent.answered(match &stored {
                Ok(position) => Outcome::Acknowledged(position.offset),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Outcome::Unknown,
                Err(_) => Outcome::Refused,
            });
            stored.map(|position| position.offset)
        })
    }
}

fn key(id: RecordId) -> Bytes {
    Bytes::copy_from_slice(&id.producer.to_be_bytes())
}

fn value(id: RecordId, length: usize) -> Vec<u8> {
    let mut header = Vec::with_capacity(HEADER_LEN);
    header.put_u32(id.producer);
    header.put_u64(id.number);
    header.put_u32(length as u32);
    let mut value = header.repeat(length.div_ceil(HEADER_LEN));
    value.truncate(length);
    value
}

/// The record that these bytes are, if a [`Writer`] could have made them.
pub(super) fn recognise(record: &StoredRecord) -> Option<RecordId> {
    let bytes = record.value.as_deref()?;
    let mut header = bytes.get(..HEADER_LEN)?;
    let id = RecordId { producer: header.get_u32(), number: header.get_u64() };
    (bytes == value(id, bytes.len()) && record.key == Some(key(id)) && record.headers.is_empty()).then_some(id)
}
