//! Applies splits and merges, and keeps an elastic topic's lineage in step with its ranges.
//!
//! A request only gives active segments their [`Fate`], and retires them. The seal carries it out, whether the primary
//! or a failover makes it, so it needs no safeguards of its own. Two halves are sealed one after the other: the first
//! is left with a held segment, and the second's seal ends both. So every key has an active range at every step, and a
//! merge whose second seal is slow to come can be called off.

use std::sync::Arc;

use rangelog_peer::messages::control::{Fate, Placement, Reshape};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Offset, Result, TopicId,
    elastic::{Lineage, Parent, PartitionOffsets},
};

use super::{Metadata, Range, Topic, topic_deleted};

/// Range numbers skipped after a loss of the log.
const NUMBER_GAP: u32 = 1_000_000;

/// Where a range would have gone on after its last segment, past any offsets that were handed out and then lost.
pub(super) struct Reached {
    pub offset: Offset,
    /// Empty unless that segment was labelled.
    pub partitions: PartitionOffsets,
}

impl Metadata {
    /// The range of a topic that has this number.
    pub fn range_of(&self, topic: &Topic, number: u32) -> Option<&Arc<Range>> {
        self.range(topic.ranges.get(number)?)
    }

    /// Where a topic's range starts. One that has just been removed has no start, and what is asked of it will say so.
    pub fn start_of(&self, topic: &Topic, number: u32) -> Offset {
        self.range_of(topic, number).map_or(Offset(0), |range| range.start)
    }

    /// The nearest ancestors that have had records, if the range itself has had none. They have its producer table (R6).
    pub fn donors(&self, range: &Range) -> Vec<&Arc<Range>> {
        let Some((topic, lineage)) = self.lineage_of(range) else { return Vec::new() };
        let is_empty = |range: &Range| range.sealed_end() == Offset(0);
        let mut donors = Vec::new();
        let mut wanted = std::collections::BTreeSet::new();
        let mut heir = Some(range).filter(|range| is_empty(range));
        loop {
            let parents = heir.and_then(|heir| lineage.get(heir.number)).into_iter().flat_map(|kin| &kin.parents);
            wanted.extend(parents.filter_map(|parent| topic.ranges.get(parent.number)));
            // Newest first, so that each is met once however many ways lead to it.
            let Some(ancestor) = wanted.pop_last().and_then(|id| self.range(id)) else { return donors };
            heir = Some(&**ancestor).filter(|ancestor| is_empty(ancestor));
            donors.extend(heir.is_none().then_some(ancestor));
        }
    }

    pub(crate) fn lineage_of(&self, range: &Range) -> Option<(&Arc<Topic>, &Lineage)> {
        let topic = self.topic_by_id(range.topic)?;
        Some((topic, topic.lineage.as_ref()?))
    }

    pub(crate) fn other_half(&self, range: &Range) -> Option<&Arc<Range>> {
        let (topic, lineage) = self.lineage_of(range)?;
        self.range_of(topic, lineage.other_half(range.number).ok()?)
    }

    pub(super) fn reshape(&mut self, request: &Reshape) -> Result<()> {
        let topic = self.topic_by_id(TopicId(request.topic)).ok_or_else(topic_deleted)?.clone();
        let named = |error: rangelog_protocol::Error| error.context(format_args!("topic {}", topic.name));
        for number in self.check_reshape(&topic, request).map_err(named)? {
            self.set_fate(&topic, number, request.fate());
        }
        Ok(())
    }

    /// The ranges that are to be sealed.
    fn check_reshape(&self, topic: &Topic, request: &Reshape) -> Result<Vec<u32>> {
        let conflict = |why: String| Err(ErrorKind::Conflict.error(why));
        let partitioned = "it is partitioned, and only the ranges of one created with --elastic split and merge";
        let Some(lineage) = &topic.lineage else { return conflict(partitioned.to_owned()) };
        let parents = match request.fate() {
            Fate::Split | Fate::SplitByHand => lineage.check_split(request.range).map(|()| vec![request.range])?,
            Fate::Merge => vec![request.range, lineage.other_half(request.range)?],
            Fate::Roll | Fate::Held => return Err(super::meaningless_command()),
        };
        for &number in &parents {
            match self.range_of(topic, number).and_then(|range| range.active.as_ref()).map(|active| active.fate) {
                Some(Fate::Roll) => {}
                Some(Fate::Merge | Fate::Held) => return conflict(format!("range {number} is being merged already")),
                _ => return conflict(format!("range {number} is being split already")),
            }
        }
        if parents.len() == 1 {
            self.check_room(topic.ranges.iter().len() + 2, 2)?;
        }
        Ok(parents)
    }

    fn set_fate(&mut self, topic: &Topic, number: u32, fate: Fate) {
        if let Some(active) = &mut Arc::make_mut(&mut self.ranges[&topic.ranges[number]]).active {
            active.fate = fate;
            active.retiring = active.retiring || fate != Fate::Roll;
        }
    }

    /// Returns both halves to plain rolls. `range` is the held half, which the caller must store.
    pub(super) fn call_off_merge(&mut self, range: &mut Range) {
        range.active.iter_mut().for_each(|active| active.fate = Fate::Roll);
        if let Some(other) = self.other_half(range).map(|other| other.number) {
            self.set_fate(&self.topics[&range.topic].clone(), other, Fate::Roll);
        }
    }

    /// Whether the seal of a range that is being merged is the second, which ends both halves.
    pub(crate) fn completes_merge(&self, range: &Range) -> bool {
        // After a loss of the log, a segment that looks held may have been written.
        let other = self.other_half(range).and_then(|other| other.active.as_ref());
        other.is_some_and(|other| other.is_held() && !other.forfeited)
    }

    /// Opens a child on each placement, after a range whose last segment has been sealed. One child makes it a merge.
    pub(super) fn open_children(
        &mut self,
        range: &Range,
        reached: Reached,
        placements: &[Placement],
        fate: Fate,
        now_ms: i64,
    ) {
        let mut parents = vec![range.clone()];
        let mut reached = vec![(range.number, reached)];
        if let ([_], Some(other)) = (placements, self.other_half(range)) {
            let mut other = Range::clone(other);
            if let Some(held) = other.active.take() {
                self.loads.count_active(&held, -1);
                let partitions = held.partition_bases.unwrap_or_default();
                let partitions = partitions.raised_to(&held.next_partition_bases.unwrap_or_default());
                reached.push((other.number, Reached { offset: held.segment.base, partitions }));
            }
            self.ranges.insert(other.id, Arc::new(other.clone()));
            parents.push(other);
        }
        parents.sort_by_key(|parent| parent.number);
        let ends = Vec::from_iter(parents.iter().map(|it| Parent { number: it.number, end: it.sealed_end() }));

        let mut topic = Topic::clone(&self.topics[&range.topic]);
        let lineage = Arc::make_mut(topic.lineage.as_mut().expect("only an elastic topic's segments have a fate"));
        let children = lineage.succeed(&ends, fate == Fate::SplitByHand, now_ms);
        for (number, Reached { offset, partitions }) in &reached {
            let shifted = *offset + lineage.get(*number).expect("it is a parent").shift;
            lineage.shift_children(*number, partitions.iter().map(|(_, end)| end).fold(shifted, Offset::max).0);
        }
        for parent in parents.iter().filter(|it| it.start > Offset(0) && it.start == it.sealed_end()) {
            lineage.note_trimmed(parent.number, true);
        }
        self.store_topic(topic, placements, &[]);
        let partitions = reached.iter().flat_map(|(_, reached)| reached.partitions.iter()).collect();
        for child in children {
            self.label_first_segment(self.topics[&range.topic].ranges[child], &partitions);
        }
    }

    /// Entries that are gone may have opened ranges, which cursors and groups still name. If later ranges had the same
    /// numbers, those readers would skip records unawares.
    pub(super) fn skip_range_numbers(&mut self) {
        for id in Vec::from_iter(self.topics.values().filter(|it| it.lineage.is_some()).map(|it| it.id)) {
            let Topic { ranges, lineage, .. } = Arc::make_mut(&mut self.topics[&id]);
            ranges.made += NUMBER_GAP;
            lineage.iter_mut().for_each(|lineage| Arc::make_mut(lineage).skip_to(ranges.made));
        }
    }

    /// Records are deleted oldest first, so that a reader from the start meets no hole.
    pub(super) fn check_trim(&self, range: &Range) -> Result<()> {
        self.lineage_of(range).and_then(|(_, lineage)| lineage.older_records(range.number)).map_or(Ok(()), |older| {
            let why = format!("range {} follows range {older}, which still has records; trim that first", range.number);
            Err(ErrorKind::Conflict.error(why))
        })
    }

    /// Updates the lineage after a range may have lost records or segments, and removes the ranges that are used up.
    pub(super) fn tidy_lineage(&mut self, range: &Range, was_trimmed: bool) {
        let Some((topic, before)) = self.lineage_of(range) else { return };
        let mut lineage = before.clone();
        let end = range.active.is_none().then(|| range.sealed_end());
        if let Some(end) = end.filter(|&end| before.get(range.number).is_some_and(|kin| kin.end > Some(end))) {
            lineage.shorten(range.number, end);
        }
        if was_trimmed {
            lineage.note_trimmed(range.number, end == Some(range.start));
        }
        let forgotten = lineage.forget(|number| self.range_of(topic, number).is_some_and(|it| it.sealed.is_empty()));
        for &number in forgotten.iter().filter(|_| self.format_level >= FormatLevel::TWO) {
            let end = before.end_of(number).expect("only a sealed range is forgotten");
            lineage.removals.push(Parent { number, end });
        }
        if lineage != *before {
            let mut topic = Topic { lineage: Some(Arc::new(lineage)), ..Topic::clone(topic) };
            for (_, id) in topic.ranges.listed.extract_if(.., |(number, _)| forgotten.contains(number)) {
                self.ranges.remove(&id);
            }
            self.topics.insert(topic.id, Arc::new(topic));
        }
    }
}
