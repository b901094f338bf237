//! What one fetch asks for, and what it brings.

use std::{ops::Range, time::Duration};

use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::{Offset, TopicId, batch::Batch};
use rangelog_replication::PartitionSpan;

use super::sieve::Sieve;

/// Committed records of one segment, between two offsets of its range.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub segment: SegmentRef,
    pub from: Offset,
    pub until: Offset,
    /// The nodes to ask, best first. There are none if only the object store has the segment.
    pub sources: Vec<NodeId>,
    /// Present if only one partition's records are wanted.
    pub selection: Option<Selection>,
    /// Present if only committed records are wanted: the log's stable offset, from which on no batch is.
    pub stable: Option<Offset>,
}

/// Which records of a [`Span`] are wanted: those of one partition, between two of its offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Selection {
    pub topic: TopicId,
    pub partition: u32,
    pub from: Offset,
    pub until: Offset,
    /// How to find them, if the segment is unlabelled.
    pub sieve: Option<Sieve>,
}

impl Span {
    /// The offsets that it covers in the log that is being read.
    pub fn offsets(&self) -> Range<Offset> {
        let all = self.selection.map_or(self.from..self.until, |selection| selection.from..selection.until);
        all.start..self.stable.map_or(all.end, |stable| stable.min(all.end))
    }

    pub fn is_sifted(&self) -> bool {
        self.selection.is_some_and(|selection| selection.sieve.is_some())
    }
}

impl Selection {
    pub fn within(self, span: &Span) -> PartitionSpan {
        PartitionSpan { segment: span.segment, partition: self.partition, from: self.from, until: span.until }
    }
}

#[derive(Default)]
pub(super) struct Fetched {
    /// Empty if there was no room for them, or if there is only a gap.
    pub batches: Vec<Batch>,
    /// The base offsets of those that were aborted, if only committed records are wanted.
    pub aborted: Vec<Offset>,
    /// The log has no record between the batches and this offset.
    pub gap_end: Option<Offset>,
    /// How long to pause before reading on, so that the disk is left to writes.
    pub pause: Duration,
    /// The size of what was read, whether or not there was room for it.
    pub bytes: usize,
}

impl Fetched {
    pub fn of(batches: Vec<Batch>, pause: Duration) -> Self {
        Self { bytes: batches.iter().map(|batch| batch.bytes().len()).sum(), batches, pause, ..Self::default() }
    }

    pub fn gap(end: Offset, pause: Duration) -> Self {
        Self { gap_end: Some(end), pause, ..Self::default() }
    }

    /// The same without markers and aborted batches, which become gaps (V2).
    pub fn records_only(mut self) -> Self {
        let end = self.batches.last().map(Batch::end_offset);
        let aborted = std::mem::take(&mut self.aborted);
        self.batches.retain(|batch| !batch.is_marker() && aborted.binary_search(&batch.base_offset()).is_err());
        let gap_end = end.filter(|&end| self.batches.last().is_none_or(|last| last.end_offset() < end));
        Self { gap_end: self.gap_end.or(gap_end), ..self }
    }

    pub fn found_no_room(&self) -> bool {
        self.batches.is_empty() && self.gap_end.is_none()
    }
}
