//! Deletes the first records of partitions.
//!
//! A partition's readers lose the records at once. But a range's start moves only past records that every one of its
//! partitions has deleted, so a deleted record stays on disk while an earlier one of another partition is kept.

use std::collections::BTreeSet;

use rangelog_cluster::{Metadata, PartitionLog, Range, Topic};
use rangelog_protocol::{
    Error, Offset, Result, TopicId,
    elastic::{Kin, PartitionOffsets},
};

use crate::{read::ReadPath, topics::deleted};

impl ReadPath {
    /// Deletes the records of partitions before these offsets, each of which may be its partition's end at most.
    pub async fn advance_partition_starts(&self, topic: TopicId, starts: &PartitionOffsets) -> Result<()> {
        let ends = self.partition_ends(topic, &Vec::from_iter(starts.iter().map(|(partition, _)| partition))).await?;
        if let Some(((partition, start), (_, end))) =
            starts.iter().zip(ends.iter()).find(|(start, end)| start.1 > end.1)
        {
            return Err(Error::past_end(start, end).context(format_args!("partition {partition}")));
        }
        self.cluster.advance_partition_starts(topic, starts).await
    }

    /// Advances the starts of a topic's ranges past the records that their partitions have deleted.
    pub async fn trim_to_partition_starts(&self, topic: TopicId) -> Result<()> {
        let lineage =
            self.cluster.metadata().topic_by_id(topic).and_then(|it| it.lineage.clone()).ok_or_else(deleted)?;
        let mut blocked = BTreeSet::new();
        for (number, kin) in lineage.iter() {
            if blocked.contains(&number) || !self.trim_range(topic, number, kin).await? {
                blocked.extend(kin.children.iter().copied());
            }
        }
        Ok(())
    }

    /// Trims one range as far as its partitions allow, and says whether that leaves it empty.
    async fn trim_range(&self, topic: TopicId, number: u32, kin: &Kin) -> Result<bool> {
        let metadata = self.cluster.metadata();
        let topic = metadata.topic_by_id(topic).ok_or_else(deleted)?;
        let Some(range) = metadata.range_of(topic, number).filter(|_| !kin.is_drained) else { return Ok(true) };
        let end = self.end(range.id).await?.commit;
        if range.start >= end || !metadata.labels(topic, number) {
            return Ok(range.start >= end);
        }
        // A bisection for the last place before which every record has been deleted.
        let mut deleted_before = range.start;
        let mut kept_before = end + 1;
        while deleted_before + 1 < kept_before {
            let middle = Offset(deleted_before.0.midpoint(kept_before.0));
            let reached = self.partition_offsets_at(topic, number, middle).await?;
            if is_deleted(&metadata, topic, range, kin, &reached) {
                deleted_before = middle;
            } else {
                kept_before = middle;
            }
        }
        if deleted_before > range.start {
            self.advance_start(topic, number, deleted_before).await?;
        }
        Ok(deleted_before == end)
    }
}

/// Whether each partition has deleted all its records in this range that lie before its offset in `reached`.
fn is_deleted(metadata: &Metadata, topic: &Topic, range: &Range, kin: &Kin, reached: &PartitionOffsets) -> bool {
    reached.iter().all(|(partition, offset)| {
        // A trim over a gap would move the partition's start beyond what was asked for.
        let log = metadata.partition_log(topic.id, partition).map(PartitionLog::counting_removed);
        let first_kept = log.and_then(|log| log.seek_in(range, kin, log.floor()));
        first_kept.is_none_or(|slice| offset <= slice.from)
    })
}
