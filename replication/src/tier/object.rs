//! The questions that a local copy answers, put to a segment's object.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, elastic::PartitionOffsets};

use super::{Tier, TieredSegment};
use crate::{
    frame::Frame,
    store::{Boundary, Index, PartitionSpan, Read, SPAN_BYTES, Slice, fits_within},
};

/// A partition's frames lie among those of all the others, so one read of it gathers them from up to this many blocks.
const BLOCKS_PER_PARTITION_READ: usize = 4;

/// An object whose index has been fetched. If it has been restored, its frames name the segment of another cluster, as
/// its index does.
pub(crate) struct Object {
    pub(super) tier: Tier,
    pub(super) tiered: TieredSegment,
    pub(super) index: Arc<Index>,
}

impl Object {
    /// As [`Store::read`](crate::Store::read). Only a patient reader is expected to read on.
    pub async fn read(&self, Read { from, until, max_bytes, is_patient, .. }: Read) -> Result<Slice> {
        let at = self.index.before(from);
        if at == self.index.covered {
            return Err(ErrorKind::Unavailable.error(format!("its object ends at {}", at.offset)));
        }
        let (start, block) = self.tier.block(self, at.position, is_patient).await?;
        let rest = block.slice((at.position - start) as usize..);
        let slice = Slice::about(self.index.segment, at, &rest, max_bytes.saturating_add(SPAN_BYTES as usize));
        if slice.to.offset <= from {
            return Err(self.damaged(at, slice.to.offset));
        }
        // Two reads of a usual size share a block, and neither needs a copy.
        Ok(slice.answer(self.index.segment, from..until, max_bytes, block.len() / 2))
    }

    pub fn last_table(&self, end: Offset) -> Result<Offset> {
        let lacking = || ErrorKind::InvalidArgument.error(format!("its object has no producer table below {end}"));
        self.index.last_table(end).ok_or_else(lacking)
    }

    pub fn tally(&self, end: Offset) -> PartitionOffsets {
        self.index.partitions.tally(Boundary::start(self.index.segment), end).ends
    }

    /// The base offset of the first batch in `from..until` with a record at or after `timestamp`.
    pub async fn seek_time(&self, mut from: Offset, until: Offset, timestamp: i64) -> Result<Option<Offset>> {
        let until = until.min(self.index.covered.offset);
        while let Some(candidate) = self.index.first_candidate(from, timestamp).filter(|&it| it < until) {
            let segment = self.index.segment;
            let read = Read { segment, from: candidate, until, max_bytes: SPAN_BYTES as usize, is_patient: false };
            let slice = self.read(read).await?;
            if let Some(frame) = slice.frames.iter().find(|frame| frame.batch.max_timestamp() >= timestamp) {
                return Ok(Some(frame.batch.base_offset()));
            }
            from = slice.to.offset;
        }
        Ok(None)
    }

    /// The offset in its partition of a span's first batch with a record at or after `timestamp`.
    pub fn seek_partition_time(&self, span: PartitionSpan, timestamp: i64) -> Option<Offset> {
        self.index.partitions.seek_time(span.partition, span.from, span.until, timestamp)
    }

    /// The first frames of a span, one after another: up to `max_bytes`, but at least one.
    pub async fn read_partition(&self, span: PartitionSpan, max_bytes: usize) -> Result<Bytes> {
        let mut fits = fits_within(max_bytes);
        let entries = self.index.partitions.frames_of(span.partition, span.from, span.until);
        let entries = Vec::from_iter(entries.take_while(|entry| fits(entry.len as usize)));
        let span_of = |at: Boundary| self.index.before(at.offset);
        let block_of = |at| span_of(at).position / self.tier.0.block_bytes;
        let mut frames = BytesMut::new();
        for entries in
            entries.chunk_by(|one, next| block_of(one.at) == block_of(next.at)).take(BLOCKS_PER_PARTITION_READ)
        {
            let gathered =
                self.tier.block(self, span_of(entries[0].at).position, true).await.and_then(|(start, block)| {
                    entries.iter().try_for_each(|entry| {
                        let frame = block.slice((entry.at.position - start) as usize..).slice(..entry.len as usize);
                        let verified = Frame::take(&mut frame.clone(), self.index.segment.id).ok();
                        let is_right = verified.is_some_and(|it| it.batch.base_offset() == entry.at.offset);
                        is_right
                            .then(|| frames.extend_from_slice(&frame))
                            .ok_or_else(|| self.damaged(span_of(entry.at), entry.at.offset))
                    })
                });
            match gathered {
                Err(error) if frames.is_empty() => return Err(error),
                Err(_) => break,
                Ok(()) => {}
            }
        }
        let lacking = || format!("its object lacks offset {} of partition {}", span.from, span.partition);
        if frames.is_empty() { Err(ErrorKind::Unavailable.error(lacking())) } else { Ok(frames.freeze()) }
    }

    fn damaged(&self, span: Boundary, offset: Offset) -> Error {
        self.tier.distrust(&self.tiered, span.position);
        self.tier.damaged(&self.tiered, &format!("at offset {offset}"))
    }
}
