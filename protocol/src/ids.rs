//! Newtypes that keep the system's many integers apart. They serialize as plain numbers, for JSON and never for storage.

use std::{fmt, ops};

use serde::Serialize;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id!(
    /// Drawn at random when a cluster is founded.
    ClusterId(u64), "{:016x}"
);
id!(
    /// A node's identity, drawn at random with its data directory. A wiped node has a new one (R1).
    NodeId(u64), "{:016x}"
);
id!(
    /// The number that people and Kafka clients know a node by: its `--node-id`.
    NodeLabel(u32), "{}"
);
id!(
    /// One start of one node's process. Each start has a higher one (R2).
    RunId(u64), "{}"
);
id!(
    /// Never reused, so it tells a topic from an earlier one of the same name.
    TopicId(u64), "{}"
);
id!(
    /// Unique in the cluster and never reused; later ranges have higher ids.
    RangeId(u64), "{}"
);
id!(
    /// Unique in the cluster and never reused; later segments have higher ids.
    SegmentId(u64), "{}"
);
id!(
    /// A record's position within its range. As an end, it is the first position not included.
    Offset(u64), "{}"
);

impl ops::Add<u64> for Offset {
    type Output = Offset;

    fn add(self, records: u64) -> Offset {
        Offset(self.0.saturating_add(records))
    }
}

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
}

/// How many of `members` make a majority.
pub const fn majority(members: usize) -> usize {
    members / 2 + 1
}
