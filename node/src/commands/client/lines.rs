//! Carries the client's records to and from lines of text.

use rangelog_client::{Record, StoredRecord};
use rangelog_protocol::lines::{Line, Written};

pub(super) fn record(Line { key, value, headers, timestamp, place: _ }: Line) -> Record {
    let mut record = Record::default();
    (record.key, record.value, record.headers, record.timestamp) = (key, value, headers, timestamp);
    record
}

pub(super) fn written<'a>(topic: &'a str, record: &'a StoredRecord) -> Written<'a> {
    let &StoredRecord { range, offset, timestamp, ref key, ref value, ref headers, .. } = record;
    Written { topic, range, offset, timestamp, key, value, headers }
}
