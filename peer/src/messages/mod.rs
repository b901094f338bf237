//! The calls that nodes make on each other. They are private to a cluster: clients never see them.

mod calls;
pub mod control;

use rangelog_protocol::{
    Error, ErrorKind, Offset,
    elastic::{KeySpan, PartitionOffsets},
};

pub use self::calls::{Call, Lane};
use crate::{HighWatermark, Piece, RangeId, SegmentId, SegmentRef};

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rangelog.peer.v1.rs"));
}

pub use generated::*;

impl From<SegmentRef> for Segment {
    fn from(segment: SegmentRef) -> Self {
        Self { range: segment.range.0, id: segment.id.0, base: segment.base.0 }
    }
}

impl From<Segment> for SegmentRef {
    fn from(segment: Segment) -> Self {
        Self { range: RangeId(segment.range), id: SegmentId(segment.id), base: Offset(segment.base) }
    }
}

/// The segment that a request must name.
pub fn named(segment: Option<Segment>) -> Result<SegmentRef, Error> {
    segment.map(SegmentRef::from).ok_or_else(|| ErrorKind::InvalidArgument.error("the peer's call names no segment"))
}

/// The high half of a try's number says which request it is of, and the low half counts a frontend's tries of that.
impl TakeTry {
    /// A frontend's first try of a request.
    pub fn first(id: u64, request: u32) -> Self {
        Self { id, number: u64::from(request) << u32::BITS }
    }

    /// Whether the frontend has tried this request before.
    pub fn is_retry(self) -> bool {
        self.number as u32 > 0
    }

    /// Whether both are tries of one request.
    pub fn is_of_same_request(self, other: Self) -> bool {
        self.id == other.id && self.number >> u32::BITS == other.number >> u32::BITS
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind().name().to_owned(), message: error.message().to_owned() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        ErrorKind::from_name(&failure.kind).error(failure.message)
    }
}

impl TallyReply {
    /// Where each partition ends.
    pub fn partition_ends(&self) -> PartitionOffsets {
        self.partitions.iter().copied().zip(self.ends.iter().copied().map(Offset)).collect()
    }
}

impl HighWatermark {
    /// The high watermark that was sent as these fields.
    pub fn from_wire(segment: u64, commit: u64, stability: Option<Stability>) -> Self {
        let plain = Self::plain(SegmentId(segment), Offset(commit));
        let Some(Stability { stable, is_settled, aborts }) = stability else { return plain };
        Self { stable: Offset(stable), is_settled, aborts, ..plain }
    }

    /// What must be sent beside the commit point. There is nothing unless the range has had transactions.
    pub fn stability(self) -> Option<Stability> {
        let Self { segment, commit, stable, is_settled, aborts } = self;
        (self != Self::plain(segment, commit)).then_some(Stability { stable: stable.0, is_settled, aborts })
    }
}

impl CommitPoints {
    /// Each range, with its commit point.
    pub fn watermarks(&self) -> impl Iterator<Item = (RangeId, HighWatermark)> + '_ {
        let mut stabilities = self.stabilities.iter().peekable();
        let points = self.ranges.iter().zip(&self.segments).zip(&self.commits);
        (0..).zip(points).map(move |(index, ((&range, &segment), &commit))| {
            let stability = stabilities.next_if(|it| it.index == index).and_then(|it| it.stability);
            (RangeId(range), HighWatermark::from_wire(segment, commit, stability))
        })
    }
}

impl FromIterator<(RangeId, HighWatermark)> for CommitPoints {
    fn from_iter<I: IntoIterator<Item = (RangeId, HighWatermark)>>(watermarks: I) -> Self {
        let mut points = Self::default();
        for (index, (range, watermark)) in (0..).zip(watermarks) {
            points.ranges.push(range.0);
            points.segments.push(watermark.segment.0);
            points.commits.push(watermark.commit.0);
            points.stabilities.extend(watermark.stability().map(|it| RangeStability { index, stability: Some(it) }));
        }
        points
    }
}

impl From<Piece> for StoredPiece {
    fn from(Piece { range, span, offset, is_parted }: Piece) -> Self {
        Self { range, first_hash: span.first(), last_hash: span.last(), offset: offset.0, parted: is_parted }
    }
}

impl From<StoredPiece> for Piece {
    fn from(StoredPiece { range, first_hash, last_hash, offset, parted }: StoredPiece) -> Self {
        Self { range, span: KeySpan::between(first_hash, last_hash), offset: Offset(offset), is_parted: parted }
    }
}
