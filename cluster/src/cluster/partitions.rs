//! Changes to what the metadata knows of an elastic topic's partitions.

use rangelog_peer::{
    RangeId, SegmentRef,
    messages::control::{Trim, range_command::Change},
};
use rangelog_protocol::{FormatLevel, Offset, Result, TopicId, elastic::PartitionOffsets};
use tokio::time::timeout;

use super::{
    Cluster,
    reshape::{PATIENCE, slow},
};
use crate::{
    ActiveSegment, Holding, Metadata,
    metadata::{store_holdings, topic_deleted},
};

impl Cluster {
    /// As [`Cluster::advance_start`], to an offset inside a segment. `cut` says where each partition then starts.
    pub async fn trim(&self, range: RangeId, start: Offset, cut: &PartitionOffsets) -> Result<()> {
        self.change_range(range, Change::Trim(Trim { start: start.0, partition_starts: Some(cut.into()) })).await
    }

    /// Hides the records of partitions before these offsets, which the caller has checked to be at most their ends.
    pub async fn advance_partition_starts(&self, topic: TopicId, starts: &PartitionOffsets) -> Result<()> {
        let metadata = self.metadata();
        metadata.require_level(FormatLevel::TWO, "deleting records of an elastic topic's partition")?;
        // Any range of the topic can carry the command, and an active one is not about to be removed.
        let range = metadata.partition_log(topic, 0).ok_or_else(topic_deleted)?.active_range().id;
        self.change_range(range, Change::AdvancePartitionStarts(starts.into())).await
    }

    /// Makes partitions go on at these offsets, unless they are there already.
    pub async fn advance_partition_ends(&self, topic: TopicId, ends: &PartitionOffsets) -> Result<()> {
        let mut changes = self.subscribe();
        // The command names a segment, so it is proposed again if that segment is sealed first.
        let advanced = async {
            loop {
                let metadata = changes.borrow_and_update().clone();
                let behind = segments_behind(&metadata, topic, ends)?;
                if behind.is_empty() {
                    return Ok(());
                }
                let unasked =
                    behind.iter().filter(|(active, wanted)| active.next_partition_bases.as_ref() != Some(wanted));
                let commands = unasked.map(|(it, wanted)| (it.segment, Change::AdvancePartitionEnds(wanted.into())));
                self.change_segments(Vec::from_iter(commands).into_iter()).await?;
                _ = changes.changed().await;
            }
        };
        timeout(PATIENCE, advanced).await.unwrap_or_else(|_| Err(slow()))
    }

    /// Records what an unlabelled segment holds of each partition.
    pub async fn report_census(&self, segment: SegmentRef, holdings: &[Holding]) -> Result<()> {
        self.change_segments([(segment, Change::Census(store_holdings(holdings)))].into_iter()).await
    }
}

/// The labelled active segments in which some partition begins before its offset in `ends`, with the bases wanted.
fn segments_behind<'a>(
    metadata: &'a Metadata,
    topic: TopicId,
    ends: &PartitionOffsets,
) -> Result<Vec<(&'a ActiveSegment, PartitionOffsets)>> {
    let ranges = metadata.topic_by_id(topic).ok_or_else(topic_deleted)?.ranges.ids();
    let behind = ranges.filter_map(|range| {
        let active = metadata.active_in(range)?;
        let bases = active.partition_bases.as_ref()?;
        Some((active, bases.raised_to(ends))).filter(|(_, wanted)| wanted != bases)
    });
    Ok(behind.collect())
}
