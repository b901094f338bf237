//! The bodies of the catalog, of the journal's directories, of indexes and of segment files' headers (U3).
//!
//! The types here are the format: `postcard` stores fields and variants by their order, and no names. They are plain
//! numbers, apart from the live types, so that those can change freely. A body is read whole or not at all (U2).

use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::Offset;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{catalog, copy, index, journal, partition_index};

/// The bytes passed their checksum, and yet are nothing that this release writes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Undecodable;

pub(super) fn encode_catalog(catalog: &catalog::Catalog) -> Vec<u8> {
    encode(&Catalog::from(catalog))
}

pub(super) fn decode_catalog(body: &[u8]) -> Result<catalog::Catalog, Undecodable> {
    decode::<Catalog>(body).map(Into::into)
}

pub(super) fn encode_directory(entries: &[journal::Entry]) -> Vec<u8> {
    encode(&Vec::from_iter(entries.iter().copied().map(Entry::from)))
}

pub(super) fn decode_directory(body: &[u8]) -> Result<Vec<journal::Entry>, Undecodable> {
    Ok(decode::<Vec<Entry>>(body)?.into_iter().map(Into::into).collect())
}

/// Whether `bytes` are the start of a directory that goes on after them.
pub(super) fn is_start_of_directory(bytes: &[u8]) -> bool {
    matches!(postcard::from_bytes::<Vec<Entry>>(bytes), Err(postcard::Error::DeserializeUnexpectedEnd))
}

pub(super) fn encode_index(index: &index::Index) -> Vec<u8> {
    encode(&Index::from(index))
}

pub(super) fn decode_index(body: &[u8]) -> Result<index::Index, Undecodable> {
    decode::<Index>(body).map(Into::into)
}

pub(super) fn encode_labelled_index(index: &index::Index) -> Vec<u8> {
    encode(&(Index::from(index), PartitionIndex::from(&index.partitions)))
}

pub(super) fn decode_labelled_index(body: &[u8]) -> Result<index::Index, Undecodable> {
    let (index, partitions) = decode::<(Index, PartitionIndex)>(body)?;
    Ok(index::Index { partitions: partitions.into(), ..index.into() })
}

/// Its numbers have a fixed width, so that the frames of every segment file start at the same place.
pub(super) fn encode_segment_header(segment: SegmentRef) -> Vec<u8> {
    [segment.range.0, segment.id.0, segment.base.0].map(u64::to_le_bytes).concat()
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be encoded")
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, Undecodable> {
    match postcard::take_from_bytes(body) {
        Ok((value, [])) => Ok(value),
        _ => Err(Undecodable),
    }
}

#[derive(Serialize, Deserialize)]
struct Catalog {
    replay: Option<Replay>,
    doubtful_below: u64,
    unknown_below: u64,
    copies: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
struct Replay {
    generation: u64,
    capacity: u64,
    start: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    segment: Segment,
    end: Cursor,
    max_timestamp: i64,
    fenced: bool,
    health: Health,
    sealed: Option<u64>,
    damage: Option<Cursor>,
}

#[derive(Serialize, Deserialize)]
enum Entry {
    Write(Extent),
    Fence { segment: Segment, health: Health, damage: Option<Cursor> },
    Delete { segment: Segment },
    Filed(Extent),
}

#[derive(Serialize, Deserialize)]
struct Extent {
    segment: Segment,
    from: Cursor,
    to: Cursor,
    max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
struct Index {
    segment: Segment,
    covered: Cursor,
    spans: Vec<Span>,
    tables: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct Span {
    from: Cursor,
    max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
struct PartitionIndex {
    frames: Vec<(u32, Vec<IndexedFrame>)>,
    parted: Vec<(Cursor, Option<u64>)>,
}

#[derive(Serialize, Deserialize)]
struct IndexedFrame {
    at: Cursor,
    len: u32,
    records: u32,
    offset: u64,
    max_timestamp: i64,
}

#[derive(Serialize, Deserialize)]
struct Segment {
    range: u64,
    id: u64,
    base: u64,
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    position: u64,
    offset: u64,
}

#[derive(Serialize, Deserialize)]
enum Health {
    Sound,
    Doubtful,
    Unknown,
}

impl From<&catalog::Catalog> for Catalog {
    fn from(catalog: &catalog::Catalog) -> Self {
        let replay = |(journal::Ring { generation, capacity }, start)| Replay { generation, capacity, start };
        Self {
            replay: catalog.replay.map(replay),
            doubtful_below: catalog.suspicion.doubtful_below.0,
            unknown_below: catalog.suspicion.unknown_below.0,
            copies: catalog.copies.iter().copied().map(Into::into).collect(),
        }
    }
}

impl From<Catalog> for catalog::Catalog {
    fn from(stored: Catalog) -> Self {
        let replay = |Replay { generation, capacity, start }| (journal::Ring { generation, capacity }, start);
        Self {
            replay: stored.replay.map(replay),
            suspicion: catalog::Suspicion {
                doubtful_below: SegmentId(stored.doubtful_below),
                unknown_below: SegmentId(stored.unknown_below),
            },
            copies: stored.copies.into_iter().map(Into::into).collect(),
        }
    }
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

impl From<journal::Entry> for Entry {
    fn from(entry: journal::Entry) -> Self {
        match entry {
            journal::Entry::Write(extent) => Self::Write(extent.into()),
            journal::Entry::Fence { segment, health, damage } => {
                Self::Fence { segment: segment.into(), health: health.into(), damage: damage.map(Into::into) }
            }
            journal::Entry::Delete { segment } => Self::Delete { segment: segment.into() },
            journal::Entry::Filed(extent) => Self::Filed(extent.into()),
        }
    }
}

impl From<Entry> for journal::Entry {
    fn from(stored: Entry) -> Self {
        match stored {
            Entry::Write(extent) => Self::Write(extent.into()),
            Entry::Fence { segment, health, damage } => {
                Self::Fence { segment: segment.into(), health: health.into(), damage: damage.map(Into::into) }
            }
            Entry::Delete { segment } => Self::Delete { segment: segment.into() },
            Entry::Filed(extent) => Self::Filed(extent.into()),
        }
    }
}

impl From<journal::Extent> for Extent {
    fn from(journal::Extent { segment, from, to, max_timestamp }: journal::Extent) -> Self {
        Self { segment: segment.into(), from: from.into(), to: to.into(), max_timestamp }
    }
}

impl From<Extent> for journal::Extent {
    fn from(Extent { segment, from, to, max_timestamp }: Extent) -> Self {
        Self { segment: segment.into(), from: from.into(), to: to.into(), max_timestamp }
    }
}

impl From<&index::Index> for Index {
    fn from(index: &index::Index) -> Self {
        let span = |span: &index::Span| Span { from: span.from.into(), max_timestamp: span.max_timestamp };
        Self {
            segment: index.segment.into(),
            covered: index.covered.into(),
            spans: index.spans.iter().map(span).collect(),
            tables: index.tables.iter().map(|offset| offset.0).collect(),
        }
    }
}

impl From<Index> for index::Index {
    fn from(stored: Index) -> Self {
        let span = |span: Span| index::Span { from: span.from.into(), max_timestamp: span.max_timestamp };
        Self {
            segment: stored.segment.into(),
            saved: stored.covered.position,
            covered: stored.covered.into(),
            spans: stored.spans.into_iter().map(span).collect(),
            tables: stored.tables.into_iter().map(Offset).collect(),
            partitions: partition_index::PartitionIndex::default(),
            used: 0,
        }
    }
}

impl From<&partition_index::PartitionIndex> for PartitionIndex {
    fn from(index: &partition_index::PartitionIndex) -> Self {
        let frame = |&partition_index::Entry { at, len, records, offset, max_timestamp }| IndexedFrame {
            at: at.into(),
            len,
            records,
            offset: offset.0,
            max_timestamp,
        };
        Self {
            frames: index.frames.iter().map(|(&partition, its)| (partition, its.iter().map(frame).collect())).collect(),
            parted: index.parted.iter().map(|parted| (parted.from.into(), parted.end.map(|end| end.0))).collect(),
        }
    }
}

impl From<PartitionIndex> for partition_index::PartitionIndex {
    fn from(stored: PartitionIndex) -> Self {
        let entry = |IndexedFrame { at, len, records, offset, max_timestamp }| partition_index::Entry {
            at: at.into(),
            len,
            records,
            offset: Offset(offset),
            max_timestamp,
        };
        let parted =
            |(from, end): (Cursor, Option<u64>)| partition_index::Parted { from: from.into(), end: end.map(Offset) };
        let frames =
            stored.frames.into_iter().map(|(partition, its)| (partition, its.into_iter().map(entry).collect()));
        Self { frames: frames.collect(), parted: stored.parted.into_iter().map(parted).collect() }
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
