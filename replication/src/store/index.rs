//! A sparse index of one copy: by offset, by time, and of the frames that carry a producer table. That of a
//! labelled segment also knows its partitions.
//!
//! It describes a prefix of the segment's stream, which never changes, so an old index is merely short. That is why
//! index files are never synced: one that is missing, stale or damaged costs a scan of what it does not cover.

use rangelog_peer::SegmentRef;
use rangelog_protocol::Offset;

use super::{
    copy::{Boundary, Slice, Summary},
    envelope::Format,
    partition_index::PartitionIndex,
    stored,
};

/// Every frame starts less than this many bytes after the start of its span.
pub(crate) const SPAN_BYTES: u64 = 32 << 10;

/// An index is saved again once it covers this much more than the saved one. Less is quick to scan.
pub(super) const UNSAVED_BYTES: u64 = 1 << 20;

const FORMAT: Format = Format { magic: *b"RLINDEX\0", version: 1 };
const LABELLED_FORMAT: Format = Format { magic: *b"RLPINDEX", version: 1 };

#[derive(Clone, Debug)]
pub(crate) struct Index {
    pub segment: SegmentRef,
    pub covered: Boundary,
    pub spans: Vec<Span>,
    pub tables: Vec<Offset>,
    pub partitions: PartitionIndex,
    /// The position that its file covers.
    pub saved: u64,
    /// When it was last used, by the store's count of uses.
    pub used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub from: Boundary,
    pub max_timestamp: i64,
}

impl Index {
    pub fn new(segment: SegmentRef) -> Self {
        Self {
            segment,
            covered: Boundary::start(segment),
            spans: Vec::new(),
            tables: Vec::new(),
            partitions: PartitionIndex::default(),
            saved: 0,
            used: 0,
        }
    }

    /// The index of a copy that is one span or none, without labels, and has a producer table only in its first frame.
    pub fn plain(copy: &Summary) -> Self {
        let from = Boundary::start(copy.segment);
        let spans = Vec::from_iter((copy.end > from).then_some(Span { from, max_timestamp: copy.max_timestamp }));
        let tables = spans.iter().map(|span| span.from.offset).collect();
        Self { covered: copy.end, spans, tables, ..Self::new(copy.segment) }
    }

    /// Whether it can be made again from the copy's summary.
    pub fn is_plain(&self, copy: &Summary) -> bool {
        let facts = |index: &Self| (index.covered, index.spans.clone(), index.tables.clone());
        self.spans.len() <= 1 && self.partitions.is_empty() && facts(self) == facts(&Self::plain(copy))
    }

    /// Whether making it again would take no more than a short scan.
    pub fn is_cheap_to_load(&self) -> bool {
        self.covered.position < UNSAVED_BYTES
    }

    pub fn decode(file: &[u8]) -> Option<Self> {
        let (index, partitions): (stored::Index, stored::PartitionIndex) = match LABELLED_FORMAT.unwrap(file) {
            Ok(body) => stored::decode(body)?,
            Err(_) => (stored::decode(FORMAT.unwrap(file).ok()?)?, stored::PartitionIndex::default()),
        };
        let covered = Boundary::from(index.covered);
        let span = |span: stored::Span| Span { from: span.from.into(), max_timestamp: span.max_timestamp };
        Some(Self {
            covered,
            spans: index.spans.into_iter().map(span).collect(),
            tables: index.tables.into_iter().map(Offset).collect(),
            partitions: partitions.into(),
            saved: covered.position,
            ..Self::new(index.segment.into())
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let span = |span: &Span| stored::Span { from: span.from.into(), max_timestamp: span.max_timestamp };
        let index = stored::Index {
            segment: self.segment.into(),
            covered: self.covered.into(),
            spans: self.spans.iter().map(span).collect(),
            tables: self.tables.iter().map(|offset| offset.0).collect(),
        };
        if self.partitions.is_empty() {
            FORMAT.wrap(&stored::encode(&index))
        } else {
            LABELLED_FORMAT.wrap(&stored::encode(&(index, stored::PartitionIndex::from(&self.partitions))))
        }
    }

    pub fn memory(&self) -> usize {
        let sparse = self.spans.capacity() * size_of::<Span>() + self.tables.capacity() * size_of::<Offset>();
        size_of::<Self>() + sparse + self.partitions.memory()
    }

    /// Takes in the frames of `slice` that continue what is covered.
    pub fn extend(&mut self, slice: &Slice) {
        let mut at = slice.from;
        for frame in &slice.frames {
            if at == self.covered {
                let max_timestamp = frame.batch.max_timestamp();
                match self.spans.last_mut().filter(|span| at.position - span.from.position < SPAN_BYTES) {
                    Some(span) => span.max_timestamp = span.max_timestamp.max(max_timestamp),
                    None => self.spans.push(Span { from: at, max_timestamp }),
                }
                if !frame.table.is_empty() {
                    self.tables.push(at.offset);
                }
                self.partitions.push(at, frame);
                self.covered = at.after(frame);
            }
            at = at.after(frame);
        }
    }

    /// The last known boundary at or before `offset`.
    pub fn before(&self, offset: Offset) -> Boundary {
        if offset >= self.covered.offset {
            return self.covered;
        }
        self.spans.get(self.span_of(offset)).map_or(self.covered, |span| span.from)
    }

    /// The position of the first span that begins at or after `position`, or else that of the end.
    pub fn first_span_from(&self, position: u64) -> u64 {
        let span = self.spans.get(self.spans.partition_point(|span| span.from.position < position));
        span.map_or(self.covered, |span| span.from).position
    }

    /// Where a read that may reach `position` can stop, because no frame ends between the two.
    pub fn worth_reading_to(&self, position: u64) -> u64 {
        let span = self.spans[..self.spans.partition_point(|span| span.from.position <= position)].last();
        let span = span.filter(|_| position < self.covered.position);
        span.map_or(position, |span| position.min(span.from.position + SPAN_BYTES))
    }

    /// The first offset from `from` on whose span has a record at or after `timestamp`.
    pub fn first_candidate(&self, from: Offset, timestamp: i64) -> Option<Offset> {
        let span = self.spans[self.span_of(from)..].iter().find(|span| span.max_timestamp >= timestamp)?;
        Some(span.from.offset.max(from))
    }

    pub fn last_table(&self, end: Offset) -> Option<Offset> {
        self.tables[..self.tables.partition_point(|&table| table < end)].last().copied()
    }

    fn span_of(&self, offset: Offset) -> usize {
        self.spans.partition_point(|span| span.from.offset <= offset).saturating_sub(1)
    }
}
