//! What compaction means to a reader: how many records it has yet to read, and which tombstones it needs (C4).

use std::collections::BTreeSet;

use rangelog_protocol::{Offset, TopicId};

use super::{Cleaning, Metadata, Range, SealedSegment, Topic};

impl SealedSegment {
    /// How many of its records lie at or after `from`. Gaps among them make that too high, unless it is all of them.
    pub fn records_from(&self, from: Offset) -> u64 {
        self.records().min(self.records_end().0.saturating_sub(from.0))
    }
}

impl Cleaning {
    /// Whether a reader at `position` has yet to see a tombstone that was cleaned after this many passes.
    fn has_tombstones_for(&self, position: Offset, passes: u64) -> bool {
        self.has_purged_for(position, passes) || self.tombstones.iter().any(|it| position < it.end && passes < it.pass)
    }
}

impl Metadata {
    /// Whether a topic's segments may have fewer records than offsets.
    pub fn may_have_gaps(&self, topic: &Topic) -> bool {
        topic.settings.compaction.is_some() || self.passes(topic.id) > 0
    }

    /// How many records a range keeps between `from` and its `end`. The count is never low, and is 0 if only a gap is left.
    pub fn records_from(&self, range: &Range, from: Offset, end: Offset) -> u64 {
        let from = range.past_last_gap(from.max(range.start));
        // This runs for every group at every scrape, so segments are visited only where that can change the answer.
        if !self.topic_by_id(range.topic).is_some_and(|topic| self.may_have_gaps(topic)) {
            return end.0.saturating_sub(from.0);
        }
        let sealed = range.sealed.after(|sealed| sealed.end <= from).map(|sealed| sealed.records_from(from));
        let active = range.active.as_ref().map_or(0, |active| end.0.saturating_sub(from.max(active.segment.base).0));
        sealed.sum::<u64>() + active
    }

    /// The passes that a reader may go on with, if it began after `passes` and stands at `position` in each range.
    ///
    /// It is as good as one that begins now, unless a tombstone lies ahead of it whose key it may have seen. It has seen
    /// no key of a range while it stands at offset 0 there and in all the range's ancestors.
    pub fn renewed_passes(&self, topic: TopicId, passes: u64, position: impl Fn(u32) -> Option<Offset>) -> u64 {
        let latest = self.passes(topic);
        let Some(topic) = self.topic_by_id(topic).filter(|_| passes < latest) else { return passes };
        let mut begun = BTreeSet::new();
        for range in topic.ranges.ids().filter_map(|id| self.range(id)) {
            let position = position(range.number).unwrap_or_default();
            let has_begun_a_parent = topic.lineage.as_ref().is_some_and(|lineage| {
                let mut parents = lineage.get(range.number).into_iter().flat_map(|kin| &kin.parents);
                parents.any(|parent| begun.contains(&parent.number) || lineage.has_forgotten(parent.number))
            });
            if position > Offset(0) || has_begun_a_parent {
                if range.cleaning().has_tombstones_for(position, passes) {
                    return passes;
                }
                begun.insert(range.number);
            }
        }
        latest
    }
}
