//! Gives batches their offsets, and turns them into the one stream of frames that every copy is a prefix of (R2).

use bytes::BytesMut;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch, elastic::PartitionOffsets};
use tokio::time::Instant;

use super::{
    content::Content,
    labeller::Labeller,
    producers::{Location, Numbering, ProducerTable, Verdict},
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
    /// Present if the segment is labelled.
    pub labeller: Option<Labeller>,
    /// The size at which the next table is due. At 0, the first frame carries one (R6).
    next_table_at: u64,
}

impl Sequencer {
    pub fn new(segment: SegmentRef, partitions: Option<PartitionOffsets>, producers: Option<ProducerTable>) -> Self {
        let extent = Extent { end: segment.base, bytes: 0, max_timestamp: -1 };
        Self { segment, extent, producers, labeller: partitions.map(Labeller::new), next_table_at: 0 }
    }

    /// Appends the frames of `content` to `out`, unless it is refused or was stored before. Returns its location, and
    /// whether it was new.
    pub fn sequence(
        &mut self,
        content: &Content,
        numbering: Numbering,
        out: &mut BytesMut,
        now: Instant,
    ) -> Result<(Location, Verdict)> {
        if content.is_labelled() != self.labeller.is_some() {
            return Err(ErrorKind::Unavailable.error("the range is changing over to labelled batches"));
        }
        let producers = self.producers.as_ref().expect("requests are parked until the table is rebuilt");
        match producers.judge(content, numbering)? {
            Verdict::New => {}
            verdict @ Verdict::Duplicate(location) => return Ok((location, verdict)),
            verdict @ Verdict::Earlier(_) => return Ok((Location::default(), verdict)),
        }
        let mut table = Vec::new();
        if self.extent.bytes >= self.next_table_at {
            producers.check_size()?;
            table = producers.encode(now);
        }
        let labels = self.labeller.as_mut().map(|labeller| labeller.label(content)).transpose()?.unwrap_or_default();
        if !table.is_empty() {
            self.next_table_at = self.extent.bytes + TABLE_SPACING.max(table.len() as u64 * SPACING_PER_TABLE_BYTE);
        }
        let location = Location::of(labels.first().copied(), self.extent.end, content.records());
        for (index, batch) in content.batches().enumerate() {
            self.write(batch, labels.get(index).copied(), &std::mem::take(&mut table), out, now);
        }
        Ok((location, Verdict::New))
    }

    fn write(&mut self, batch: &Batch, label: Option<Label>, table: &[u8], out: &mut BytesMut, now: Instant) {
        let offset = self.extent.end;
        assert!(self.extent.bytes > 0 || !table.is_empty(), "{:?} would begin with no table (R6)", self.segment);
        let len_before = out.len();
        Frame::encode(out, self.segment.id, offset, label, table, batch);
        self.producers.as_mut().expect("it has judged the batch").record(batch, label, offset, now);
        self.extent = Extent {
            end: offset + batch.span().into(),
            bytes: self.extent.bytes + (out.len() - len_before) as u64,
            max_timestamp: self.extent.max_timestamp.max(batch.max_timestamp()),
        };
    }
}
