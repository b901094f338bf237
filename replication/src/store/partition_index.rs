//! The part of a labelled segment's index that knows its partitions (E3). It has an entry for every frame.

use std::collections::BTreeMap;

use rangelog_protocol::{Offset, elastic::PartitionOffsets};

use super::{copy::Boundary, stored};
use crate::frame::{Frame, LabelKind};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PartitionIndex {
    /// Each partition's frames, in order.
    pub frames: BTreeMap<u32, Vec<IndexedFrame>>,
    /// The batches that have several parts, in order.
    pub parted: Vec<Parted>,
}

/// One frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IndexedFrame {
    pub at: Boundary,
    pub len: u32,
    pub records: u32,
    /// The offset of its first record in its partition.
    pub offset: Offset,
    pub max_timestamp: i64,
}

impl IndexedFrame {
    fn end(&self) -> Boundary {
        Boundary { position: self.at.position + u64::from(self.len), offset: self.at.offset + self.records.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parted {
    pub from: Boundary,
    /// `None` until its last part has been seen.
    pub end: Option<Offset>,
}

/// Where a segment's partitions stand at one of its offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tally {
    /// The end of each partition that has records before that offset.
    pub ends: PartitionOffsets,
    /// If that offset lies among the parts of one batch, or after the filler that leads to one: where those begin.
    pub torn_from: Option<Boundary>,
}

impl PartitionIndex {
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn memory(&self) -> usize {
        let entries: usize = self.frames.values().map(Vec::capacity).sum();
        entries * size_of::<IndexedFrame>() + self.parted.capacity() * size_of::<Parted>()
    }

    /// Takes in the frame that follows all the others, if it has a label.
    pub fn push(&mut self, at: Boundary, frame: &Frame) {
        let Some(label) = frame.label else { return };
        self.frames.entry(label.partition).or_default().push(IndexedFrame {
            at,
            len: frame.encoded_len() as u32,
            records: frame.batch.span(),
            offset: label.offset,
            max_timestamp: frame.batch.max_timestamp(),
        });
        match (label.kind, self.parted.last_mut().filter(|parted| parted.end.is_none())) {
            (LabelKind::Part, None) => self.parted.push(Parted { from: at, end: None }),
            (LabelKind::LastPart, Some(parted)) => parted.end = Some(frame.batch.end_offset()),
            _ => {}
        }
    }

    /// A partition's frames from the one that has its offset `from`, or else the next, that start below `until` of the range.
    pub fn frames_of(&self, partition: u32, from: Offset, until: Offset) -> impl Iterator<Item = IndexedFrame> {
        let frames = self.frames.get(&partition).map_or(&[][..], Vec::as_slice);
        let passed = frames.partition_point(|entry| entry.offset + entry.records.into() <= from);
        frames[passed..].iter().copied().take_while(move |entry| entry.at.offset < until)
    }

    /// The offset in its partition of the first of those frames that has a record at or after `timestamp`.
    pub fn seek_time(&self, partition: u32, from: Offset, until: Offset, timestamp: i64) -> Option<Offset> {
        self.frames_of(partition, from, until).find(|entry| entry.max_timestamp >= timestamp).map(|entry| entry.offset)
    }

    /// Where the partitions stand at `end` of the segment that begins at `start`.
    pub fn tally(&self, start: Boundary, end: Offset) -> Tally {
        let last_frames = || {
            self.frames.iter().filter_map(|(&partition, frames)| {
                Some((partition, frames[..frames.partition_point(|entry| entry.at.offset < end)].last()?))
            })
        };
        let end_of = |last: &IndexedFrame| last.offset + (end.0 - last.at.offset.0).min(last.records.into());
        let ends = last_frames().map(|(partition, last)| (partition, end_of(last))).collect();

        let last_parted = self.parted[..self.parted.partition_point(|parted| parted.from.offset < end)].last();
        let torn = last_parted.filter(|parted| parted.end.is_none_or(|whole| end < whole));
        let labelled_to = last_frames().map(|(_, last)| last.end()).max_by_key(|it| it.offset).unwrap_or(start);
        let filler = Some(labelled_to).filter(|labelled_to| labelled_to.offset < end);
        Tally { ends, torn_from: torn.map(|parted| parted.from).or(filler) }
    }
}

impl From<&PartitionIndex> for stored::PartitionIndex {
    fn from(index: &PartitionIndex) -> Self {
        let frame = |&IndexedFrame { at, len, records, offset, max_timestamp }| stored::IndexedFrame {
            at: at.into(),
            len,
            records,
            offset: offset.0,
            max_timestamp,
        };
        Self {
            frames: index.frames.iter().map(|(&partition, its)| (partition, its.iter().map(frame).collect())).collect(),
            parted: index.parted.iter().map(|parted| (parted.from.into(), parted.end.map(|end| end.0))).collect(),
        }
    }
}

impl From<stored::PartitionIndex> for PartitionIndex {
    fn from(stored::PartitionIndex { frames, parted }: stored::PartitionIndex) -> Self {
        let frame = |stored::IndexedFrame { at, len, records, offset, max_timestamp }| IndexedFrame {
            at: at.into(),
            len,
            records,
            offset: Offset(offset),
            max_timestamp,
        };
        let frames = frames.into_iter().map(|(partition, its)| (partition, its.into_iter().map(frame).collect()));
        let parted = parted.into_iter().map(|(from, end)| Parted { from: from.into(), end: end.map(Offset) });
        Self { frames: frames.collect(), parted: parted.collect() }
    }
}

#[cfg(test)]
mod tests {
    use bytes::{Bytes, BytesMut};
    use rangelog_peer::SegmentId;
    use rangelog_protocol::batch::{Batch, Record};

    use super::*;
    use crate::frame::Label;

    #[test]
    fn a_restore_that_is_cut_short_is_taken_back_with_its_fillers() {
        let start = Boundary { position: 0, offset: Offset(0) };
        let mut index = PartitionIndex::default();
        let mut boundaries = vec![start];
        for kind in [None, Some(LabelKind::Part), None, Some(LabelKind::LastPart), None] {
            let at = *boundaries.last().unwrap();
            let batch = kind.map_or(Batch::filler(Offset(0)..Offset(5)), |_| Batch::of(&[Record::default()], None));
            let label = kind.map(|kind| Label { kind, partition: 0, offset: at.offset });
            let mut encoded = BytesMut::new();
            Frame::encode(&mut encoded, SegmentId(1), at.offset, label, &[], &batch);
            let frame = Frame::take(&mut Bytes::from(encoded), SegmentId(1)).unwrap();
            index.push(at, &frame);
            boundaries.push(at.after(&frame));
        }
        let sealed_at =
            |&end| std::iter::successors(Some(end), |end: &Boundary| index.tally(start, end.offset).torn_from);
        let sealed = Vec::from_iter(boundaries.iter().map(|end| sealed_at(end).last().unwrap()));
        assert_eq!(sealed, [0, 0, 0, 0, 4, 4].map(|at| boundaries[at]));
    }
}
