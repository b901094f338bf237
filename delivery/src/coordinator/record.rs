//! The records of the internal topic: rows of groups' tables that were set or removed.
//!
//! Invariant: a record counts only if it is stored at the offset that it names, which is where its writer had read
//! the range up to. That makes an append a compare-and-set: a coordinator that has missed anything, because it was
//! deposed for a while or an append of its own was in doubt, writes a record that every reader skips.
//!
//! A batch has one record, whose value is a version byte and then a [`Changes`].

use bytes::Bytes;
use prost::Message;
use rangelog_peer::decode_whole;
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Record},
};

const VERSION: u8 = 1;

#[derive(Message)]
struct Changes {
    #[prost(uint64, tag = "1")]
    at: u64,
    #[prost(message, repeated, tag = "2")]
    groups: Vec<GroupChanges>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct GroupChanges {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub rows: Vec<Row>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Row {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    /// A row without a value is removed.
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub value: Option<Bytes>,
}

pub(super) fn encode(at: Offset, groups: Vec<GroupChanges>, timestamp: i64) -> Batch {
    let mut value = vec![VERSION];
    Changes { at: at.0, groups }.encode(&mut value).expect("a vector grows as needed");
    Batch::of([&Record { timestamp, value: Some(value.into()), ..Record::default() }], None)
}

/// The changes that a stored batch makes: none, if it does not count.
pub(super) fn decode(batch: &Batch) -> Result<Vec<GroupChanges>> {
    let offset = batch.base_offset();
    let unreadable = |why: &str| ErrorKind::Damaged.error(format!("the groups' record at offset {offset} {why}"));
    if batch.span() != 1 {
        return Err(unreadable("is one of several in a batch"));
    }
    let value = batch.records().next().transpose()?.and_then(|(_, record)| record.value).unwrap_or_default();
    match value.first() {
        Some(&VERSION) => {}
        Some(_) => return Err(unreadable("was written by a newer release; upgrade this node")),
        None => return Err(unreadable("is empty")),
    }
    let changes: Changes =
        decode_whole(value.slice(1..)).map_err(|why| unreadable(&format!("cannot be read: {why}")))?;
    Ok(if changes.at == offset.0 { changes.groups } else { Vec::new() })
}
