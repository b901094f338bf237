//! Calls to and from primaries. Their methods are numbered from 60 to 79.

use rangelog_protocol::{Offset, elastic::KeySpan};

use super::{CommitPoints, StoredPiece};
use crate::{HighWatermark, Piece, RangeId, SegmentId};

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
    pub fn watermarks(&self) -> impl Iterator<Item = (RangeId, HighWatermark)> + '_ {
        let watermarks = self.segments.iter().zip(&self.commits);
        let watermarks =
            watermarks.map(|(&segment, &commit)| HighWatermark { segment: SegmentId(segment), commit: Offset(commit) });
        self.ranges.iter().copied().map(RangeId).zip(watermarks)
    }
}

impl FromIterator<(RangeId, HighWatermark)> for CommitPoints {
    fn from_iter<I: IntoIterator<Item = (RangeId, HighWatermark)>>(watermarks: I) -> Self {
        let (ranges, segments, commits) = watermarks
            .into_iter()
            .map(|(range, watermark)| (range.0, watermark.segment.0, watermark.commit.0))
            .collect();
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
