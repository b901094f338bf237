//! One partition of an elastic topic, as a log of its own: which segments have its records, and at which offsets.
//!
//! Invariant: a partition's offsets rise from each segment to the next, and from each range to its children.

use std::sync::Arc;

use rangelog_peer::SegmentRef;
use rangelog_protocol::{
    Offset, TopicId,
    elastic::{KeySpan, Kin, Lineage, Partitions},
};

use super::{ActiveSegment, Holding, Metadata, Range, SealedSegment, Topic};

/// A partition, as of one snapshot.
#[derive(Clone, Copy)]
pub struct PartitionLog<'a> {
    metadata: &'a Metadata,
    topic: &'a Topic,
    lineage: &'a Lineage,
    number: u32,
    counts_removed: bool,
}

/// What one segment has of a partition, from some offset on.
#[derive(Clone, Copy, Debug)]
pub struct PartitionSlice<'a> {
    /// The segment's range.
    pub range: &'a Range,
    /// That range's entry in the lineage.
    pub kin: &'a Kin,
    /// The segment.
    pub segment: SegmentRef,
    /// Absent if it is the active one.
    pub sealed: Option<&'a SealedSegment>,
    /// Whether the segment is labelled.
    pub is_labelled: bool,
    /// The partition has no record between the offset that was sought and this one.
    pub from: Offset,
    /// Where the partition's records in it end, unless it is active.
    pub end: Option<Offset>,
}

impl Metadata {
    /// `None` unless the topic is elastic and has such a partition.
    pub fn partition_log(&self, topic: TopicId, number: u32) -> Option<PartitionLog<'_>> {
        let topic = self.topic_by_id(topic).filter(|it| number < it.settings.elasticity.partitions.count())?;
        Some(PartitionLog { metadata: self, topic, lineage: topic.lineage.as_ref()?, number, counts_removed: false })
    }
}

impl<'a> PartitionLog<'a> {
    /// Its number.
    pub fn number(self) -> u32 {
        self.number
    }

    /// The snapshot that it is of.
    pub fn metadata(self) -> &'a Metadata {
        self.metadata
    }

    /// All the partitions of its topic.
    pub fn partitions(self) -> Partitions {
        self.topic.settings.elasticity.partitions
    }

    /// Its keys.
    pub fn span(self) -> KeySpan {
        self.partitions().span(self.number)
    }

    /// The range that takes the partition's records. If several ranges divide the partition, the first of them.
    pub fn active_range(self) -> &'a Arc<Range> {
        self.active().0
    }

    /// The active range, with its entry in the lineage and its active segment.
    pub fn active(self) -> (&'a Arc<Range>, &'a Kin, &'a ActiveSegment) {
        let number = self.lineage.route(self.span().first());
        let range = self.metadata.range_of(self.topic, number).expect("a lineage's active ranges exist");
        (range, self.lineage.get(number).expect("it was routed to"), range.active.as_ref().expect("it was routed to"))
    }

    /// The records before this offset have been deleted. A reader that is further back has lost some.
    pub fn floor(self) -> Offset {
        self.metadata.partition_floor(self.topic.id, self.number)
    }

    /// The offset of its first record, as near as the metadata can tell, or its end if it has none. Compaction does not
    /// move it (C1).
    pub fn start(self) -> Offset {
        self.counting_removed().seek(Offset(0)).from
    }

    /// The same log, in which seeks find the records that compaction has removed too.
    #[must_use]
    pub fn counting_removed(self) -> Self {
        Self { counts_removed: true, ..self }
    }

    /// The first segment that may have a record of it at `offset` or later. That is the active one if no other can.
    pub fn seek(self, offset: Offset) -> PartitionSlice<'a> {
        let offset = offset.max(self.floor());
        let (newest, kin, active) = self.active();
        let first_base =
            newest.sealed.first().map_or_else(|| self.base_in(kin, active), |it| self.bounds_in(kin, it).start);
        let found = if offset >= first_base && self.partitions().are_whole_in(kin.span) {
            self.seek_in(newest, kin, offset)
        } else {
            self.slices_from(offset).next()
        };
        found.expect("a partition has an active segment")
    }

    /// Moves a position over a gap in the offsets, if only the active segment follows the gap. A batch takes a reader
    /// over any other gap, but here there may be none yet.
    pub fn past_last_gap(self, position: Offset) -> Offset {
        let slice = self.seek(position);
        if position >= self.floor() && slice.sealed.is_none() && slice.is_labelled { slice.from } else { position }
    }

    /// The offset after its last record in a sealed segment, if it has one.
    pub fn sealed_records_end(self) -> Option<Offset> {
        self.slices_from(Offset(0)).filter_map(|slice| slice.end).last()
    }

    /// Each segment that may have a record of it at `offset` or later, in order. The last is the active one.
    pub fn slices_from(self, offset: Offset) -> impl Iterator<Item = PartitionSlice<'a>> {
        let offset = offset.max(self.floor());
        self.lineage.chain(self.span()).flat_map(move |(number, kin)| {
            let first = self.metadata.range_of(self.topic, number).and_then(|range| self.seek_in(range, kin, offset));
            std::iter::successors(first, move |slice| self.seek_in(slice.range, kin, slice.end?))
        })
    }

    /// As [`PartitionLog::seek`], within one range.
    pub fn seek_in(self, range: &'a Range, kin: &'a Kin, offset: Offset) -> Option<PartitionSlice<'a>> {
        // A trim of a labelled segment has raised the floor. In an unlabelled one, the range's start must be applied.
        let kept = |is_labelled: bool| if is_labelled { offset } else { offset.max(range.start + kin.shift) };
        let mut candidates = range.sealed.after(|sealed| self.bounds_in(kin, sealed).end <= offset);
        let sealed = candidates.find_map(|sealed| {
            let holding = self.holding_in(kin, sealed);
            let from = kept(sealed.is_labelled).max(holding.first);
            let end = if self.counts_removed { holding.end } else { holding.records_end };
            (from < end && sealed.end > range.start).then_some(PartitionSlice {
                range,
                kin,
                segment: sealed.segment,
                sealed: Some(sealed),
                is_labelled: sealed.is_labelled,
                from,
                end: Some(end),
            })
        });
        sealed.or_else(|| {
            let active = range.active.as_ref()?;
            let is_labelled = active.partition_bases.is_some();
            let from = kept(is_labelled).max(self.base_in(kin, active));
            Some(PartitionSlice { range, kin, segment: active.segment, sealed: None, is_labelled, from, end: None })
        })
    }

    /// What a sealed segment holds of it. Until an unlabelled one has had its census, that may be any of its records.
    pub fn holding_in(self, kin: &Kin, sealed: &SealedSegment) -> Holding {
        sealed.holding(self.number).unwrap_or_else(|| Holding {
            records: sealed.records(),
            records_end: sealed.records_end() + kin.shift,
            ..Holding::full(self.number, self.bounds_in(kin, sealed))
        })
    }

    /// The offsets that a sealed segment takes up in it, with or without records.
    pub fn bounds_in(self, kin: &Kin, sealed: &SealedSegment) -> std::ops::Range<Offset> {
        match sealed.holding(self.number).filter(|_| sealed.is_labelled) {
            Some(holding) => holding.first..holding.end,
            None => sealed.segment.base + kin.shift..sealed.end + kin.shift,
        }
    }

    /// The offset at which it begins in an active segment.
    pub fn base_in(self, kin: &Kin, active: &ActiveSegment) -> Offset {
        let labelled = active.partition_bases.as_ref().and_then(|bases| bases.get(self.number));
        labelled.unwrap_or(active.segment.base + kin.shift)
    }
}
