//! A topic's manifest: the topic as it would be if it had only its tiered segments. A restore makes a topic of one.
//!
//! Invariant: a manifest has no hole. Each range ends before its first segment that the object store lacks. An elastic
//! range is there only if all of its parents are there in full, and a range whose children are left out is active again.

use std::collections::BTreeSet;

use rangelog_peer::{
    ObjectId, RangeId, SegmentId,
    messages::control::{self as stored, CreateTopic, Restore},
};
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId, elastic::PartitionOffsets, kafka_settings::MIN_INSYNC_REPLICAS,
};

use super::{
    Metadata, Range, SealedSegment, Topic,
    codec::{decode_part, store_range},
    meaningless_command,
    topics::Growth,
};

impl Metadata {
    pub(crate) fn manifest_of(&self, topic: &Topic) -> stored::Topic {
        let all = || topic.ranges.ids().map(|id| &*self.ranges[&id]);
        let kin = |range: &Range| topic.lineage.as_ref().and_then(|lineage| lineage.get(range.number));
        let mut incomplete = BTreeSet::new();
        let mut left_out = BTreeSet::new();
        for range in all() {
            if kin(range).is_some_and(|kin| kin.parents.iter().any(|parent| incomplete.contains(&parent.number))) {
                left_out.insert(range.number);
            }
            if left_out.contains(&range.number) || range.first_untiered().is_some() {
                incomplete.insert(range.number);
            }
        }
        let ranges = all().filter(|range| !left_out.contains(&range.number)).map(|range| {
            let has_children = kin(range).is_some_and(|kin| kin.children.iter().any(|it| !left_out.contains(it)));
            self.tiered_part(topic, range, !has_children)
        });
        self.stored_topic(topic, ranges)
    }

    fn tiered_part(&self, topic: &Topic, range: &Range, is_active: bool) -> stored::Range {
        let untiered = range.first_untiered();
        let next = untiered.map(|sealed| sealed.segment).or(range.active.as_ref().map(|active| active.segment));
        let end = next.map_or(range.sealed_end(), |segment| segment.base).max(range.start);
        let mut part = store_range(range, topic.lineage.as_deref());
        part.sealed.retain(|sealed| range.start.0 < sealed.end && sealed.end <= end.0 && sealed.object.is_some());
        for sealed in &mut part.sealed {
            sealed.replicas.clear();
            sealed.holders.clear();
        }
        part.active = is_active.then(|| {
            let floors = self.partition_floors.get(&topic.id).cloned().unwrap_or_default();
            let bases = self.partition_bases(topic, range.number, end, &self.bases_at(topic, range, untiered));
            let raised =
                |(partition, base): (u32, Offset)| (partition, floors.get(partition).unwrap_or(base).max(base));
            let bases = bases.map(|bases| PartitionOffsets::from_iter(bases.iter().map(raised)));
            stored::ActiveSegment { base: end.0, partition_bases: bases.as_ref().map(Into::into), ..Default::default() }
        });
        if let Some(kin) = part.kin.as_mut().filter(|_| is_active) {
            *kin = stored::Kin { children: Vec::new(), end: None, sealed_at: 0, drained: false, ..kin.clone() };
        }
        let cleaning = part.cleaning.take().filter(|cleaning| cleaning.cleaned_to <= end.0);
        let cleaning = cleaning.map(|cleaning| stored::Cleaning { requested_to: 0, obstacle: None, ..cleaning });
        stored::Range { assignment: None, replacement: None, cleaning, ..part }
    }

    /// Where partitions begin in `sealed` or, without one, in whatever follows all of the range's sealed segments. There
    /// are none for an unlabelled segment.
    fn bases_at(&self, topic: &Topic, range: &Range, sealed: Option<&SealedSegment>) -> PartitionOffsets {
        if let Some(sealed) = sealed {
            let holdings = sealed.holdings.iter().filter(|_| sealed.is_labelled).flat_map(|holdings| holdings.iter());
            return holdings.map(|holding| (holding.partition, holding.first)).collect();
        } else if let Some(active) = &range.active {
            return active.partition_bases.clone().unwrap_or_default();
        }
        let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(range.number));
        let children = kin.into_iter().flat_map(|kin| &kin.children).filter_map(|&it| self.range_of(topic, it));
        let bases = Vec::from_iter(children.map(|child| self.bases_at(topic, child, child.sealed.first())));
        bases.iter().flat_map(PartitionOffsets::iter).collect()
    }

    /// What restoring a topic would add, or why it is refused.
    pub(crate) fn check_restore(&self, restore: &Restore) -> Result<Growth> {
        let topic = restore.topic.as_ref().ok_or_else(meaningless_command)?;
        let growth = self.check_create(&CreateTopic {
            name: topic.name.clone(),
            ranges: topic.ranges.len() as u32,
            replicas: Some(topic.replicas),
            // The other settings have been taken before, and are checked again when the topic is loaded.
            settings: topic.settings.iter().filter(|it| it.key == MIN_INSYNC_REPLICAS).cloned().collect(),
            ..CreateTopic::default()
        })?;
        Ok(Growth { ranges: restore.active_ranges as usize, ..growth })
    }

    pub(super) fn restore(&mut self, restore: &Restore) -> Result<()> {
        self.check_placements(&self.check_restore(restore)?, &restore.placements)?;
        // A copy, since a refusal must change nothing.
        let mut restored = self.clone();
        let id = restored.next_topic;
        restored.next_topic = TopicId(id.0 + 1);
        let topic = stored::Topic { id: id.0, ..restore.topic.clone().unwrap_or_default() };
        let mut placements = restore.placements.iter().cloned();
        let ranges = topic.ranges.iter().map(|range| restored.adopt_range(decode_part(range)?, &mut placements));
        let ranges = Vec::from_iter(ranges);
        restored.load_topic(&topic, ranges.into_iter())?;
        restored.outdate_manifest(id);
        *self = restored;
        Ok(())
    }

    /// Gives a manifest's range, and its segments, ids of this cluster.
    fn adopt_range(
        &mut self,
        mut range: stored::Range,
        placements: &mut impl Iterator<Item = stored::Placement>,
    ) -> Result<stored::Range> {
        let id = self.next_range;
        self.next_range = RangeId(id.0 + 1);
        range.id = id.0;
        for sealed in &mut range.sealed {
            let SegmentId(segment) = self.name_segment(id, Offset(sealed.base)).id;
            sealed.id = segment;
            if !sealed.object.is_some_and(|object| self.adopt_upload(ObjectId(object.id))) {
                return Err(ErrorKind::Conflict.error("the restore was given up while it was copying; run it again"));
            }
        }
        if let Some(active) = &mut range.active {
            active.id = self.name_segment(id, Offset(active.base)).id.0;
            active.placement = Some(placements.next().ok_or_else(meaningless_command)?);
        }
        Ok(range)
    }
}
