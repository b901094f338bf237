//! Gives batches their offsets, and turns them into the one stream of frames that every copy is a prefix of (R2).

use std::ops::Range;

use bytes::BytesMut;
use rangelog_peer::{SegmentRef, Transaction};
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch, elastic::PartitionOffsets};
use tokio::time::Instant;

use super::{
    content::Content,
    labeller::Labeller,
    producers::{Effect, Location, Numbering, ProducerTable, Verdict},
    stability::Closing,
};
use crate::frame::{Frame, Label};

/// How far apart producer tables stand in the stream, and so how much the next primary must read to rebuild one.
const TABLE_SPACING: u64 = 4 << 20;
/// A large table is spaced out further, so that tables never take more than one byte in this many.
const SPACING_PER_TABLE_BYTE: u64 = 16;

/// What has been written to a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The offset after the last record.
    pub end: Offset,
    /// The size of all frames.
    pub bytes: u64,
    /// The newest record timestamp, or -1.
    pub max_timestamp: i64,
}

pub(super) struct Sequencer {
    segment: SegmentRef,
    pub extent: Extent,
    /// `None` until it has been rebuilt as of the segment's base. Nothing can be sequenced before.
    pub producers: Option<ProducerTable>,
    pub closing: Closing,
    /// Present if the segment is labelled.
    pub labeller: Option<Box<Labeller>>,
    /// The size at which the next table is due. At 0, the first frame carries one (R6).
    next_table_at: u64,
}

impl Sequencer {
    pub fn new(segment: SegmentRef, partitions: Option<PartitionOffsets>, producers: Option<ProducerTable>) -> Self {
        let extent = Extent { end: segment.base, bytes: 0, max_timestamp: -1 };
        let labeller = partitions.map(|bases| Box::new(Labeller::new(bases)));
        let mut sequencer =
            Self { segment, extent, producers: None, closing: Closing::default(), labeller, next_table_at: 0 };
        producers.into_iter().for_each(|table| sequencer.begin_with(table));
        sequencer
    }

    /// Takes the table as of the segment's base, unless it has one. What earlier segments aborted is theirs to tell.
    pub fn begin_with(&mut self, mut table: ProducerTable) {
        table.transactions.aborted = Vec::new();
        self.producers.get_or_insert(table);
    }

    /// Appends the frames of `content` to `out`, unless it is refused or was stored before. Returns its location, and
    /// whether it was new.
    pub fn sequence(
        &mut self,
        content: &Content,
        numbering: Numbering,
        transaction: Option<&Transaction>,
        out: &mut BytesMut,
        now: Instant,
    ) -> Result<(Location, Verdict)> {
        if content.is_labelled() != self.labeller.is_some() {
            return Err(ErrorKind::Unavailable.error("the range is changing over to labelled batches"));
        }
        let producers = self.producers.as_ref().expect("requests are parked until the table is rebuilt");
        let mut effect = Effect::Adds;
        // A mirror's markers ended their transactions at its source.
        for (partition, batch) in content.by_partition().filter(|_| !content.is_mirrored()) {
            effect = producers.transactions.judge(batch, partition, transaction)?;
        }
        let verdict = match effect {
            Effect::Ends => Verdict::New,
            // The earlier marker lies somewhere before the end.
            Effect::EndedBefore => Verdict::Duplicate(Location { end: self.extent.end, ..Location::default() }),
            Effect::Adds if content.is_mirrored() => Verdict::New,
            Effect::Adds => producers.judge(content, numbering)?,
        };
        match verdict {
            Verdict::New => {}
            verdict @ Verdict::Duplicate(location) => return Ok((location, verdict)),
            verdict @ Verdict::Earlier(_) => return Ok((Location::default(), verdict)),
        }
        let offsets = self.offsets_for(content)?;
        let mut table = Vec::new();
        if self.extent.bytes >= self.next_table_at {
            producers.check_size()?;
            table = producers.encode(now);
        }
        let labels = self.labeller.as_mut().map(|labeller| labeller.label(content)).transpose()?.unwrap_or_default();
        if !table.is_empty() {
            self.next_table_at = self.extent.bytes + TABLE_SPACING.max(table.len() as u64 * SPACING_PER_TABLE_BYTE);
        }
        let location = Location::of(labels.first().copied(), offsets.start, (offsets.end.0 - offsets.start.0) as u32);
        for (index, (wanted, batch)) in content.placed_batches().enumerate() {
            // Frames take up every offset of their segment, so a gap is stored too.
            if let Some(wanted) = wanted.filter(|&wanted| wanted > self.extent.end) {
                self.write(&Batch::filler(self.extent.end..wanted), None, None, &std::mem::take(&mut table), out, now);
            }
            self.write(batch, labels.get(index).copied(), transaction, &std::mem::take(&mut table), out, now);
        }
        assert_eq!(self.extent.end, offsets.end, "{:?} has not stored a batch where it was to", self.segment);
        Ok((location, Verdict::New))
    }

    /// From where the first batch of `content` will begin to where its last will end.
    fn offsets_for(&self, content: &Content) -> Result<Range<Offset>> {
        let mut start = None;
        let mut end = self.extent.end;
        for (wanted, batch) in content.placed_batches() {
            if content.is_mirrored() && batch.base_offset() != end {
                let why = format!("the range ends at {end}, and the mirror would go on at {}", batch.base_offset());
                return Err(ErrorKind::Conflict.error(why));
            }
            let offset = wanted.unwrap_or(end);
            if offset < end {
                return Err(ErrorKind::Conflict.error(format!("the range is past offset {offset} already")));
            }
            start.get_or_insert(offset);
            end = offset + batch.span().into();
        }
        if end.0 - self.extent.end.0 > Batch::MAX_SPAN.into() {
            let why = "the records must end less than 2^31 offsets after the range does; advance its end first";
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        Ok(start.expect("there is at least one batch")..end)
    }

    fn write(
        &mut self,
        batch: &Batch,
        label: Option<Label>,
        transaction: Option<&Transaction>,
        table: &[u8],
        out: &mut BytesMut,
        now: Instant,
    ) {
        let offset = self.extent.end;
        assert!(self.extent.bytes > 0 || !table.is_empty(), "{:?} would begin with no table (R6)", self.segment);
        let len_before = out.len();
        let producers = self.producers.as_mut().expect("it has judged the batch");
        let tag = transaction.filter(|_| !producers.transactions.continues(batch, label));
        Frame::encode_tagged(out, self.segment.id, offset, label, tag, table, batch);
        producers.record(batch, label, offset, now);
        let closed = tag.and_then(|tag| producers.transactions.record(batch, label, offset, tag, now));
        if let Some((closed, decision)) = closed.zip(batch.decision()) {
            self.closing.push(offset, decision, closed);
        }
        self.extent = Extent {
            end: offset + batch.span().into(),
            bytes: self.extent.bytes + (out.len() - len_before) as u64,
            max_timestamp: self.extent.max_timestamp.max(batch.max_timestamp()),
        };
    }
}

#[cfg(test)]
mod tests {
    use rangelog_peer::{RangeId, SegmentId};
    use rangelog_protocol::batch::{Record, Sequence};

    use super::*;
    use crate::{Part, frame::frames};

    const SEGMENT: SegmentRef = SegmentRef { range: RangeId(1), id: SegmentId(1), base: Offset(10) };

    fn pair(first: i32) -> Batch {
        Batch::of(&[Record::default(), Record::default()], Some(Sequence { producer: 7, epoch: 0, first }))
    }

    /// A frame's offsets, and its offset in its partition if it has one.
    type Outline = (Range<u64>, Option<u64>);

    fn written(sequencer: &mut Sequencer, content: &Content) -> Result<Vec<Outline>, ErrorKind> {
        let mut out = BytesMut::new();
        sequencer.sequence(content, Numbering::Sparse, None, &mut out, Instant::now()).map_err(|error| error.kind())?;
        let outline = |Frame { label, batch, .. }| {
            (batch.base_offset().0..batch.end_offset().0, label.map(|label| label.offset.0))
        };
        Ok(frames(out.freeze(), SEGMENT.id).map(Result::unwrap).map(outline).collect())
    }

    #[test]
    fn a_restored_batch_follows_a_filler_is_stored_once_and_never_goes_back() {
        let mut sequencer = Sequencer::new(SEGMENT, None, Some(ProducerTable::default()));
        let mut restore = |offset, first| written(&mut sequencer, &Content::Restored(Offset(offset), pair(first)));
        assert_eq!(restore(15, 0), Ok(vec![(10..15, None), (15..17, None)]));
        assert_eq!(restore(15, 0), Ok(vec![]));
        assert_eq!(restore(16, 1), Err(ErrorKind::Conflict));
        assert_eq!(restore(17 + u64::from(Batch::MAX_SPAN), 1), Err(ErrorKind::InvalidArgument));
        assert_eq!(restore(17, 1), Ok(vec![(17..19, None)]));
    }

    #[test]
    fn mirrored_batches_are_stored_only_where_the_range_ends() {
        let mut sequencer = Sequencer::new(SEGMENT, None, Some(ProducerTable::default()));
        let mut mirror = |from, marker| {
            let batches = vec![Batch::filler(Offset(from)..Offset(15)), Batch::idle_marker(Offset(marker))];
            written(&mut sequencer, &Content::Mirrored(batches))
        };
        assert_eq!([mirror(9, 15), mirror(11, 15), mirror(10, 16)], [const { Err(ErrorKind::Conflict) }; 3]);
        assert_eq!(mirror(10, 15), Ok(vec![(10..15, None), (15..16, None)]));
        assert_eq!(mirror(10, 15), Err(ErrorKind::Conflict));
    }

    #[test]
    fn restored_parts_keep_both_their_offsets_and_are_stored_once_or_not_at_all() {
        let bases = [(0, Offset(0))].into_iter().collect();
        let mut sequencer = Sequencer::new(SEGMENT, Some(bases), Some(ProducerTable::default()));
        let mut restore = |offsets: [(u64, u64); 2], first| {
            let part = |(in_range, in_partition)| Part {
                partition: 0,
                offset: Some(Offset(in_partition)),
                range_offset: Some(Offset(in_range)),
                batch: pair(first),
            };
            written(&mut sequencer, &Content::Parted(offsets.map(part).into()))
        };
        let stored = vec![(10..12, None), (12..14, Some(1)), (14..30, None), (30..32, Some(5))];
        assert_eq!(restore([(12, 1), (30, 5)], 0), Ok(stored));
        assert_eq!(restore([(12, 1), (30, 5)], 0), Ok(vec![]));
        assert_eq!(restore([(40, 7), (41, 9)], 1), Err(ErrorKind::Conflict));
        assert_eq!(restore([(40, 7), (50, 8)], 1), Err(ErrorKind::Conflict));
        assert_eq!(restore([(32, 7), (34, 9)], 1), Ok(vec![(32..34, Some(7)), (34..36, Some(9))]));
    }
}
