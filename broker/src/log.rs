//! What a Kafka client calls a partition: a range of a partitioned topic, or a partition of an elastic one.

use std::sync::Arc;

use rangelog_cluster::{Metadata, PartitionLog, Range, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Offset, TopicId};

/// A series of records with offsets of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Log {
    /// A range.
    Range(RangeId),
    /// A partition of an elastic topic, which lies in one range after another.
    Partition(TopicId, u32),
}

impl From<RangeId> for Log {
    fn from(range: RangeId) -> Self {
        Self::Range(range)
    }
}

impl Log {
    /// The log that Kafka's clients know by this partition number.
    pub fn of_partition(topic: &Topic, number: u32) -> Option<Self> {
        match topic.lineage {
            Some(_) => {
                (number < topic.settings.elasticity.partitions.count()).then_some(Self::Partition(topic.id, number))
            }
            None => topic.ranges.get(number).map(Self::Range),
        }
    }

    /// Whether it is a partition of an elastic topic.
    pub fn is_partition(self) -> bool {
        matches!(self, Self::Partition(..))
    }

    /// The range that holds the log's end, or `None` if the log has been deleted.
    pub fn newest_range(self, metadata: &Metadata) -> Option<&Arc<Range>> {
        match self {
            Self::Range(range) => metadata.range(range),
            Self::Partition(topic, number) => metadata.partition_log(topic, number).map(PartitionLog::active_range),
        }
    }

    /// The offset of the log's first record, or `None` if the log has been deleted.
    pub fn start(self, metadata: &Metadata) -> Option<Offset> {
        match self {
            Self::Range(range) => metadata.range(range).map(|range| range.start),
            Self::Partition(topic, number) => metadata.partition_log(topic, number).map(PartitionLog::start),
        }
    }
}
