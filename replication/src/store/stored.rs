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
    pub copies: Vec<Summary>,
}

/// What a catalog of version 2 has besides.
#[derive(Serialize, Deserialize)]
pub(super) struct OnBase {
    pub generation: u64,
    pub removed: Vec<Segment>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Base {
    pub generation: u64,
    /// Each is an encoded `Vec<Summary>`.
    pub pieces: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Replay {
    pub generation: u64,
    pub capacity: u64,
    pub start: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    segment: Segment,
    end: Boundary,
    max_timestamp: i64,
    fenced: bool,
    health: Health,
    sealed: Option<u64>,
    damage: Option<Boundary>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Write(Extent),
    Fence { segment: Segment, health: Health, damage: Option<Boundary> },
    Delete { segment: Segment },
    Bypassed(Extent),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Extent {
    pub segment: Segment,
    pub from: Boundary,
    pub to: Boundary,
    pub max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    pub segment: Segment,
    pub covered: Boundary,
    pub spans: Vec<Span>,
    pub tables: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Span {
    pub from: Boundary,
    pub max_timestamp: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct PartitionIndex {
    pub frames: Vec<(u32, Vec<IndexedFrame>)>,
    pub parted: Vec<(Boundary, Option<u64>)>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct IndexedFrame {
    pub at: Boundary,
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
pub(super) struct Boundary {
    position: u64,
    offset: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Health {
    Sound,
    Doubtful,
    Unknown,
}

impl From<copy::Summary> for Summary {
    fn from(summary: copy::Summary) -> Self {
        Self {
            segment: summary.segment.into(),
            end: summary.end.into(),
            max_timestamp: summary.max_timestamp,
            fenced: summary.fenced,
            health: summary.health.into(),
            sealed: summary.sealed.map(|end| end.0),
            damage: summary.damage.map(Into::into),
        }
    }
}

impl From<Summary> for copy::Summary {
    fn from(stored: Summary) -> Self {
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

impl From<copy::Boundary> for Boundary {
    fn from(boundary: copy::Boundary) -> Self {
        Self { position: boundary.position, offset: boundary.offset.0 }
    }
}

impl From<Boundary> for copy::Boundary {
    fn from(stored: Boundary) -> Self {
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
