//! The part of a labelled segment's index that knows its partitions (E3). It has an entry for every frame.

use std::collections::BTreeMap;

use rangelog_protocol::{Offset, elastic::PartitionOffsets};

use super::{copy::Boundary, stored};
use crate::frame::{Frame, LabelKind};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PartitionIndex {
    /// Each partition's frames, in order.
    pub frames: BTreeMap<u32, Vec<IndexedFrame>>,
    /// The batches that have several parts, in order.
    pub parted: Vec<Parted>,
}

/// One frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct IndexedFrame {
    pub at: Boundary,
    pub len: u32,
    pub records: u32,
    /// The offset of its first record in its partition.
    pub offset: Offset,
    pub max_timestamp: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Parted {
    pub from: Boundary,
    /// `None` until its last part has been seen.
    pub end: Option<Offset>,
}

/// Where a segment's partitions stand at one of its offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tally {
    /// The end of each partition that has records before that offset.
    pub ends: PartitionOffsets,
    /// If that offset lies among the parts of one batch: where the first of them begins.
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

    pub fn tally(&self, end: Offset) -> Tally {
        let end_of = |(&partition, frames): (&u32, &Vec<IndexedFrame>)| {
            let last = frames[..frames.partition_point(|entry| entry.at.offset < end)].last()?;
            Some((partition, last.offset + (end.0 - last.at.offset.0).min(last.records.into())))
        };
        let last_parted = self.parted[..self.parted.partition_point(|parted| parted.from.offset < end)].last();
        let torn = last_parted.filter(|parted| parted.end.is_none_or(|whole| end < whole));
        Tally { ends: self.frames.iter().filter_map(end_of).collect(), torn_from: torn.map(|parted| parted.from) }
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
