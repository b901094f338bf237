//! Calls to and from primaries. Their methods are numbered from 60 to 79.

use super::{CommitPoints, StoredPiece};
use crate::{
    Mark, Offset, RangeId, SegmentId,
    elastic::{KeySpan, Piece},
};

calls! {
    60: AppendRequest -> AppendReply on Replication;
    61: ConfirmRequest -> ConfirmReply on Query;
    62: ProbeRequest -> CommitPoints on Query;
    63: NotifyRequest -> NotifyReply on Query;
    64: ForwardRequest -> ForwardReply on Forward;
    65: TrafficRequest -> TrafficReply on Query;
    66: RecallRequest -> RecallReply on Query;
}

impl CommitPoints {
    /// Each range, with its commit point.
    pub fn marks(&self) -> impl Iterator<Item = (RangeId, Mark)> + '_ {
        let marks = self.segments.iter().zip(&self.commits);
        let marks = marks.map(|(&segment, &commit)| Mark { segment: SegmentId(segment), commit: Offset(commit) });
        self.ranges.iter().copied().map(RangeId).zip(marks)
    }
}

impl FromIterator<(RangeId, Mark)> for CommitPoints {
    fn from_iter<I: IntoIterator<Item = (RangeId, Mark)>>(marks: I) -> Self {
        let (ranges, segments, commits) =
            marks.into_iter().map(|(range, mark)| (range.0, mark.segment.0, mark.commit.0)).collect();
        Self { ranges, segments, commits }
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
