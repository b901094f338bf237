//! Gives batches their offsets, and turns them into the one stream of frames that every copy is a prefix of (R2).

use bytes::BytesMut;
use rangelog_protocol::{Offset, Result, SegmentId, batch::Batch, frame::Frame};
use tokio::time::Instant;

use super::producers::{Numbering, ProducerTable, Verdict};

/// How far apart producer tables stand in the stream, and so how much the next primary must read to rebuild one.
const TABLE_SPACING: u64 = 4 << 20;
/// A large table is spaced out further, so that tables never take more than this fraction of a segment.
const TABLE_SHARE: u64 = 16;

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
    segment: SegmentId,
    pub extent: Extent,
    /// `None` until it has been rebuilt as of the segment's base. Nothing can be sequenced before.
    pub producers: Option<ProducerTable>,
    /// The size at which the next table is due. At 0, the first frame carries one (R6).
    next_table_at: u64,
}

impl Sequencer {
    pub fn new(segment: SegmentId, base: Offset, producers: Option<ProducerTable>) -> Self {
        Self { segment, extent: Extent { end: base, bytes: 0, max_timestamp: -1 }, producers, next_table_at: 0 }
    }

    /// Appends `batch`'s frame to `out`, unless it is refused or was stored before. Returns its offset, and which it was.
    pub fn sequence(
        &mut self,
        batch: &Batch,
        numbering: Numbering,
        out: &mut BytesMut,
        now: Instant,
    ) -> Result<(Offset, Verdict)> {
        let producers = self.producers.as_mut().expect("requests are parked until the table is rebuilt");
        match producers.judge(batch, numbering)? {
            Verdict::New => {}
            verdict @ Verdict::Duplicate(offset) => return Ok((offset, verdict)),
            verdict @ Verdict::Earlier(_) => return Ok((self.extent.end, verdict)),
        }
        let mut table = Vec::new();
        if self.extent.bytes >= self.next_table_at {
            producers.check_size()?;
            table = producers.encode(now);
            self.next_table_at = self.extent.bytes + TABLE_SPACING.max(table.len() as u64 * TABLE_SHARE);
        }
        let (offset, len_before) = (self.extent.end, out.len());
        Frame::encode(out, self.segment, offset, &table, batch);
        producers.record(batch, offset, now);
        self.extent = Extent {
            end: offset + batch.span().into(),
            bytes: self.extent.bytes + (out.len() - len_before) as u64,
            max_timestamp: self.extent.max_timestamp.max(batch.max_timestamp()),
        };
        Ok((offset, Verdict::New))
    }
}
