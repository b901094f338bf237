//! Carries an elastic topic's partitions through seals, splits, merges and retention.
//!
//! From format level 2 on, a range that holds whole partitions has **labelled** segments, whose batches carry their
//! offsets in their partitions. Each such segment is opened with the offsets at which its partitions go on, and is sealed
//! with those that they have reached (E2). In any other segment, a record's offset in its partition is its offset in the
//! range plus the range's shift (E4).

use std::sync::Arc;

use rangelog_peer::{
    RangeId, SegmentId,
    messages::control::{Labelling, Seal},
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, elastic::PartitionOffsets};

use super::{ActiveSegment, Holding, Metadata, Range, Topic, model::LOSS_GAP};

/// How long release 0.1 remembered a producer.
const DIVIDED_RETRY_MS: i64 = 3_600_000;

impl Metadata {
    /// Whether elastic topics have begun to label their segments.
    pub fn is_labelling(&self) -> bool {
        self.labelling.is_some()
    }

    /// Whether a range's new segments are labelled.
    pub fn labels(&self, topic: &Topic, number: u32) -> bool {
        let span = topic.lineage.as_ref().and_then(|lineage| lineage.get(number)).map(|kin| kin.span);
        self.is_labelling() && span.is_some_and(|span| topic.settings.elasticity.partitions.are_whole_in(span))
    }

    /// Whether a Kafka producer may still retry, or go on from, a batch that was divided by key before format level 2.
    pub fn may_have_divided_batches(&self, topic: TopicId) -> bool {
        let is_recent =
            |(began, now): (Labelling, i64)| topic.0 < began.first_topic && now - began.since_ms < DIVIDED_RETRY_MS;
        self.labelling.zip(self.clock_ms()).is_some_and(is_recent)
    }

    /// Retires the active segments that should now be labelled. It runs with the first entry of format level 2.
    pub(super) fn begin_labelling(&mut self, now_ms: i64) {
        self.labelling = Some(Labelling { since_ms: now_ms, first_topic: self.next_topic.0 });
        let is_due = |range: &&Arc<Range>| {
            range.active.as_ref().is_some_and(|active| active.partition_bases.is_none())
                && self.labels(&self.topics[&range.topic], range.number)
        };
        for id in Vec::from_iter(self.ranges().filter(is_due).map(|range| range.id)) {
            Arc::make_mut(&mut self.ranges[&id]).active.iter_mut().for_each(|active| active.retiring = true);
        }
    }

    /// The bases of a range's next segment, if that is labelled. A partition that is not in `reached` has had only
    /// unlabelled records, which lie before `base` of this range.
    pub(super) fn partition_bases(
        &self,
        topic: &Topic,
        number: u32,
        base: Offset,
        reached: &PartitionOffsets,
    ) -> Option<PartitionOffsets> {
        let kin = topic.lineage.as_ref()?.get(number).filter(|_| self.labels(topic, number))?;
        let partitions = topic.settings.elasticity.partitions.overlapping(kin.span);
        Some(partitions.map(|partition| (partition, reached.get(partition).unwrap_or(base + kin.shift))).collect())
    }

    /// Labels the first segment of a range that has just been stored, if its segments are labelled.
    pub(super) fn label_first_segment(&mut self, id: RangeId, reached: &PartitionOffsets) {
        let range = &self.ranges[&id];
        let bases = self.partition_bases(&self.topics[&range.topic], range.number, Offset(0), reached);
        if bases.is_some() {
            let active = Arc::make_mut(&mut self.ranges[&id]).active.as_mut().expect("a new range is active");
            active.partition_bases = bases;
        }
    }

    /// The offset before which a partition's records have been deleted.
    pub(super) fn partition_floor(&self, topic: TopicId, partition: u32) -> Offset {
        self.partition_floors.get(&topic).and_then(|floors| floors.get(partition)).unwrap_or_default()
    }

    pub(super) fn raise_partition_floors(&mut self, topic: TopicId, floors: impl Iterator<Item = (u32, Offset)>) {
        let mut floors = floors.peekable();
        if floors.peek().is_some() {
            let earlier = self.partition_floors.get(&topic).cloned().unwrap_or_default();
            self.partition_floors.insert(topic, earlier.iter().chain(floors).collect());
        }
    }

    /// Raises the floors past the sealed segments that lie wholly before a range's new start. A partition that has lost
    /// nothing keeps its floor, so its readers are not told otherwise.
    pub(super) fn raise_floors_to_start(&mut self, range: &Range) {
        let expired = range.sealed.iter().take_while(|sealed| sealed.end <= range.start);
        let holdings = expired.flat_map(|sealed| sealed.holdings.iter().flat_map(|holdings| holdings.iter()));
        let lost =
            holdings.filter(|holding| holding.records > 0).map(|holding| (holding.partition, holding.records_end));
        self.raise_partition_floors(range.topic, lost);
    }
}

impl ActiveSegment {
    /// What the segment holds of each partition once `seal` ends it, or `None` if it is not labelled.
    pub(super) fn holdings(&self, seal: &Seal) -> Result<Option<Arc<[Holding]>>> {
        let Some(bases) = &self.partition_bases else { return Ok(None) };
        let ends = seal.partition_ends.as_ref().map(PartitionOffsets::from).unwrap_or_default();
        if ends.is_empty() && Offset(seal.end) > self.segment.base {
            let SegmentId(id) = self.segment.id;
            return Err(ErrorKind::Internal.error(format!("the seal of segment {id} leaves out its partitions")));
        }
        let holding = |(partition, first): (u32, Offset)| {
            Holding::full(partition, first..ends.get(partition).unwrap_or(first).max(first))
        };
        Ok(Some(bases.iter().map(holding).collect()))
    }

    /// Where its partitions go on after it, which is past any offsets that were handed out and then lost. There are none
    /// unless it is labelled.
    pub(super) fn partitions_after(&self, holdings: Option<&[Holding]>) -> PartitionOffsets {
        let gap = if self.forfeited { LOSS_GAP } else { 0 };
        let ends = holdings.into_iter().flatten().map(|holding| (holding.partition, holding.end + gap));
        PartitionOffsets::from_iter(ends).raised_to(&self.next_partition_bases.clone().unwrap_or_default())
    }
}
