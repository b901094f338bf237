//! The bodies of the catalog, of the journal's directories, of indexes and of segment files' headers (U3).
//!
//! The types here are the format: `postcard` stores fields and variants by their order, and no names. They are plain
//! numbers, apart from the live types, so that those can change freely. A body is read whole or not at all (U2).

use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::Offset;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::copy;

/// Whether `bytes` are the start of a directory that goes on after them.
pub(super) fn is_start_of_directory(bytes: &[u8]) -> bool {
    matches!(postcard::from_bytes::<Vec<Entry>>(bytes), Err(postcard::Error::DeserializeUnexpectedEnd))
}

/// Its numbers have a fixed width, so that the frames of every segment file start at the same place.
pub(super) fn encode_segment_header(segment: SegmentRef) -> Vec<u8> {
    [segment.range.0, segment.id.0, segment.base.0].map(u64::to_le_bytes).concat()
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

/// `None` if the bytes are nothing that this release writes.
pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    postcard::take_from_bytes(body).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}

#[derive(Serialize, Deserialize)]
pub(super) struct Catalog {
    pub replay: Option<Replay>,
    pub doubtful_below: u64,
    pub unknown_below: u64,
    pub copies: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Replay {
    pub generation: u64,
    pub capacity: u64,
    pub start: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    segment: Segment,
    end: Cursor,
    max_timestamp: i64,
    fenced: bool,
    health: Health,
    sealed: Option<u64>,
    damage: Option<Cursor>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Write(Extent),
    Fence { segment: Segment, health: Health, damage: Option<Cursor> },
    Delete { segment: Segment },
    Filed(Extent),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Extent {
    pub segment: Segment,
    pub from: Cursor,
    pub to: Cursor,
    pub max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub segment: Segment,
    pub covered: Cursor,
    pub spans: Vec<Span>,
    pub tables: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Span {
    pub from: Cursor,
    pub max_timestamp: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct PartitionIndex {
    pub frames: Vec<(u32, Vec<IndexedFrame>)>,
    pub parted: Vec<(Cursor, Option<u64>)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct IndexedFrame {
    pub at: Cursor,
    pub len: u32,
    pub records: u32,
    pub offset: u64,
    pub max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Segment {
    range: u64,
    id: u64,
    base: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Cursor {
    position: u64,
    offset: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Health {
    Sound,
    Doubtful,
    Unknown,
}

impl From<copy::Record> for Record {
    fn from(record: copy::Record) -> Self {
        Self {
            segment: record.segment.into(),
            end: record.end.into(),
            max_timestamp: record.max_timestamp,
            fenced: record.fenced,
            health: record.health.into(),
            sealed: record.sealed.map(|end| end.0),
            damage: record.damage.map(Into::into),
        }
    }
}

impl From<Record> for copy::Record {
    fn from(stored: Record) -> Self {
        Self {
            segment: stored.segment.into(),
            end: stored.end.into(),
            max_timestamp: stored.max_timestamp,
            fenced: stored.fenced,
            health: stored.health.into(),
            sealed: stored.sealed.map(Offset),
            damage: stored.damage.map(Into::into),
        }
    }
}

impl From<SegmentRef> for Segment {
    fn from(segment: SegmentRef) -> Self {
        Self { range: segment.range.0, id: segment.id.0, base: segment.base.0 }
    }
}

impl From<Segment> for SegmentRef {
    fn from(stored: Segment) -> Self {
        Self { range: RangeId(stored.range), id: SegmentId(stored.id), base: Offset(stored.base) }
    }
}

impl From<copy::Cursor> for Cursor {
    fn from(cursor: copy::Cursor) -> Self {
        Self { position: cursor.position, offset: cursor.offset.0 }
    }
}

impl From<Cursor> for copy::Cursor {
    fn from(stored: Cursor) -> Self {
        Self { position: stored.position, offset: Offset(stored.offset) }
    }
}

impl From<copy::Health> for Health {
    fn from(health: copy::Health) -> Self {
        match health {
            copy::Health::Sound => Self::Sound,
            copy::Health::Doubtful => Self::Doubtful,
            copy::Health::Unknown => Self::Unknown,
        }
    }
}

impl From<Health> for copy::Health {
    fn from(stored: Health) -> Self {
        match stored {
            Health::Sound => Self::Sound,
            Health::Doubtful => Self::Doubtful,
            Health::Unknown => Self::Unknown,
        }
    }
}
