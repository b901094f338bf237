//! How nodes name each other, and the places where records are stored.

use rangelog_protocol::{Offset, elastic::KeySpan, id, transaction::Isolation};

id!(
    /// A node's identity, drawn at random with its data directory. A wiped node has a new one (R1).
    NodeId(u64), "{:016x}"
);
id!(
    /// One start of one node's process. Each start has a higher one (R2).
    RunId(u64), "{}"
);
id!(
    /// Unique in the cluster and never reused; later ranges have higher ids.
    RangeId(u64), "{}"
);
id!(
    /// Unique in the cluster and never reused. A range's active segments have rising ids, but a sealed one may have
    /// replaced older ones, so offsets order those (X1).
    SegmentId(u64), "{}"
);

/// What never changes about a segment, and all that a replica must be told to keep a copy of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SegmentRef {
    /// The range that it belongs to.
    pub range: RangeId,
    /// The segment itself.
    pub id: SegmentId,
    /// The offset of its first record.
    pub base: Offset,
}

/// A commit point, with the segment that it was reached in.
///
/// High watermarks of one range are ordered by segment and then by offset, so the greater of two is the later news.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HighWatermark {
    /// The only segment whose reads this high watermark may bound (R8).
    pub segment: SegmentId,
    /// Every offset below this one is synced on a majority.
    pub commit: Offset,
    /// Every transaction with a record below this offset has ended (T4).
    pub stable: Offset,
    /// No transaction is open. One that began in an ancestor may be, although `stable` is at the commit point.
    pub is_settled: bool,
    /// How many transactions have been aborted in the segment. At 0, a reader need not ask which.
    pub aborts: u32,
}

impl HighWatermark {
    /// A commit point that no transaction bears on.
    pub const fn plain(segment: SegmentId, commit: Offset) -> Self {
        Self { segment, commit, stable: commit, is_settled: true, aborts: 0 }
    }

    /// The commit point alone, in the order of news.
    pub fn point(self) -> (SegmentId, Offset) {
        (self.segment, self.commit)
    }

    /// What two pieces of news say together. The later one may not know the stable offset yet, so that has its own `max`.
    #[must_use]
    pub fn merged(self, other: Self) -> Self {
        Self { stable: self.stable.max(other.stable), ..self.max(other) }
    }

    /// How far a reader may go.
    pub fn end(self, isolation: Isolation) -> Offset {
        match isolation {
            Isolation::Committed => self.stable,
            Isolation::Uncommitted => self.commit,
        }
    }
}

/// Where a part of a batch is stored: those of its records whose keys lie in `span`, and that no range with a lower
/// number has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    /// The range's number.
    pub range: u32,
    /// The range's span.
    pub span: KeySpan,
    /// The offset of the first of those records. The others follow it.
    pub offset: Offset,
    /// They are sorted by partition, and not in the batch's order.
    pub is_parted: bool,
}
