//! Where partitions end, and how their offsets relate to those of their ranges.

use std::{collections::BTreeSet, sync::Arc};

use rangelog_cluster::{Metadata, PartitionLog, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, elastic::PartitionOffsets, transaction::Isolation};

use crate::{
    read::{PATIENCE, ReadPath, locate::Head},
    retry::Retry,
    topics::{deleted, in_range},
};

impl ReadPath {
    /// Where these partitions of an elastic topic end. Every record acknowledged before the call lies below (R9).
    pub async fn partition_ends(&self, topic: TopicId, partitions: &[u32]) -> Result<PartitionOffsets> {
        self.visible_partition_ends(topic, partitions, Isolation::Uncommitted).await
    }

    /// As [`ReadPath::partition_ends`], for a reader with this isolation.
    pub async fn visible_partition_ends(
        &self,
        topic: TopicId,
        partitions: &[u32],
        isolation: Isolation,
    ) -> Result<PartitionOffsets> {
        let (metadata, heads) = self.confirmed_heads(topic, partitions).await?;
        // Retention does not wait for an open transaction.
        let end = |(&number, head): (&u32, Head)| {
            let floor = metadata.partition_log(topic, number).map(PartitionLog::floor).unwrap_or_default();
            (number, head.end_for(isolation).max(floor).min(head.end))
        };
        Ok(partitions.iter().zip(heads).map(end).collect())
    }

    /// Brings the tallies of a topic's active ranges up to their horizons. Gives the ranges for which that failed.
    pub async fn tally_topic(&self, metadata: &Metadata, topic: &Topic) -> Vec<RangeId> {
        let active = topic.lineage.iter().flat_map(|lineage| lineage.active());
        let ranges = Vec::from_iter(active.map(|(number, _)| topic.ranges[number]));
        self.tally_horizons(metadata, ranges.into_iter()).await.into_iter().map(|(range, _)| range).collect()
    }

    /// Where a partition ends as of the latest tally, which may be a little low.
    pub fn known_partition_end(&self, log: PartitionLog) -> Offset {
        // If the horizon is in a segment that the metadata lacks, only the known segment's base is surely committed.
        self.head_of(log).unwrap_or_else(|| Head::at_opening(log)).end
    }

    fn head_of(&self, log: PartitionLog) -> Option<Head> {
        Head::of(log, &self.horizons.bound(log.active_range().id))
    }

    /// Probes the partitions' ranges, and gives each partition's head with the metadata that it was read from. It
    /// begins again if a split or a merge has moved a partition meanwhile, since the probe then shows no end.
    pub(super) async fn confirmed_heads(
        &self,
        topic: TopicId,
        partitions: &[u32],
    ) -> Result<(Arc<Metadata>, Vec<Head>)> {
        let mut retry = Retry::within(PATIENCE, &self.cluster);
        loop {
            let ranges = active_ranges(&self.cluster.metadata(), topic, partitions)?;
            let ends = self.ends(ranges.iter().copied()).await;
            let metadata = self.cluster.metadata();
            let named = |range, error| in_range(error, &metadata, range);
            if active_ranges(&metadata, topic, partitions)? == ranges {
                ranges.iter().try_for_each(|&range| ends[&range].clone().map(drop).map_err(|it| named(range, it)))?;
                if let Some((range, error)) = self.tally_horizons(&metadata, ranges.into_iter()).await.pop() {
                    return Err(named(range, error));
                }
                let head = |&number| self.head_of(metadata.partition_log(topic, number)?);
                if let Some(heads) = partitions.iter().map(head).collect() {
                    return Ok((metadata, heads));
                }
            }
            if !retry.pause().await {
                let why = "cannot tell where the partitions end: their ranges keep changing";
                return Err(ErrorKind::Unavailable.error(why));
            }
        }
    }

    /// For each partition of a range: the offset of its first record at or after `offset` of the range, or else the one
    /// that its next record will have. The offset must be committed.
    pub async fn partition_offsets_at(&self, topic: &Topic, number: u32, offset: Offset) -> Result<PartitionOffsets> {
        let metadata = self.cluster.metadata();
        let range = metadata.range_of(topic, number).ok_or_else(deleted)?;
        let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(number)).ok_or_else(deleted)?;
        let offset = offset.max(range.start);
        let passed = self.tally_at(range.id, offset).await?;
        let at = |log: PartitionLog| match (range.sealed.first_beyond(offset), &range.active) {
            (Some(sealed), _) if sealed.is_labelled => log.bounds_in(kin, sealed).start,
            (None, Some(active)) if active.partition_bases.is_some() => log.base_in(kin, active),
            (None, None) => range.sealed.last().map_or(log.floor(), |last| log.bounds_in(kin, last).end),
            _ => offset + kin.shift,
        };
        let logs = topic.settings.elasticity.partitions.overlapping(kin.span);
        let logs = logs.filter_map(|partition| metadata.partition_log(topic.id, partition));
        Ok(PartitionOffsets::from_iter(logs.map(|log| (log.number(), at(log)))).raised_to(&passed))
    }
}

fn active_ranges(metadata: &Metadata, topic: TopicId, partitions: &[u32]) -> Result<BTreeSet<RangeId>> {
    let range = |&number| Ok(metadata.partition_log(topic, number).ok_or_else(deleted)?.active_range().id);
    partitions.iter().map(range).collect()
}
