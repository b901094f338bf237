//! How much of a log the object store has, as Kafka's clients ask for it.

use rangelog_cluster::{Metadata, Range, SealedSegment};
use rangelog_protocol::Offset;

use crate::Log;

/// Where a log's tiered and local records lie. The two may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TierBounds {
    /// Nodes have every record from here on.
    pub local_start: Offset,
    /// The object store has every record before this. `None` if it lacks the first.
    pub tiered_end: Option<Offset>,
}

impl Log {
    /// `None` if the log is gone.
    pub fn tier_bounds(self, metadata: &Metadata) -> Option<TierBounds> {
        let start = self.start(metadata)?;
        let newest = self.newest_range(metadata)?;
        let topic = metadata.topic_by_id(newest.topic)?;
        let partition =
            if let Self::Partition(topic, number) = self { metadata.partition_log(topic, number) } else { None };
        let kin = |range: &Range| topic.lineage.as_ref()?.get(range.number);
        let end_of = |range: &Range, sealed: &SealedSegment| {
            partition.zip(kin(range)).map_or(sealed.end, |(log, kin)| log.bounds_in(kin, sealed).end)
        };
        let ancestors = partition.and(topic.lineage.as_ref()).map(|lineage| lineage.ancestors([newest.number]));
        let ancestors = ancestors.into_iter().flatten().filter_map(|number| metadata.range_of(topic, number));
        let has_it = |range: &&Range| {
            partition
                .zip(kin(range))
                .is_none_or(|(log, kin)| log.partitions().overlapping(kin.span).any(|it| it == log.number()))
        };
        let ranges = Vec::from_iter(ancestors.map(|range| &**range).chain([&**newest]).filter(has_it));

        let released = ranges.iter().filter_map(|range| Some(end_of(range, range.last_released()?)));
        let mut tiered_end = None;
        for range in &ranges {
            let untiered = range.first_untiered();
            let last = range.sealed.before(untiered.map_or(range.sealed_end(), |it| it.segment.base)).next();
            tiered_end = last.filter(|last| last.object.is_some()).map(|last| end_of(range, last)).max(tiered_end);
            if untiered.is_some() {
                break;
            }
        }
        Some(TierBounds {
            local_start: released.fold(start, Offset::max),
            tiered_end: tiered_end.filter(|&end| end > start),
        })
    }
}
