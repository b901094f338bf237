//! A batch as it is replicated and stored. A segment is nothing but a run of frames.
//!
//! ```text
//! checksum u32 | table length u32 | batch length u32 | segment id u64 | producer table | batch      (little-endian)
//! ```
//!
//! The primary computes the checksum once, and every later holder verifies it. It covers the rest of the frame,
//! because Kafka's own leaves out the base offset. The segment id exposes bytes that landed in the wrong file. The
//! producer table is usually absent; where present, it is the range's table as of just before this batch (R6).
//!
//! The journal, the segment file and the peer handshake that carry frames each state the format's version.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::{Offset, SegmentId, batch::Batch, checksum};

/// The bytes of a frame before its producer table.
pub const HEADER_LEN: usize = 20;

const CHECKSUM_LEN: usize = 4;

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The bytes end early.
    #[error("the frame is cut short of its {needed} bytes")]
    Incomplete {
        /// How many it takes to go on. Damage can make this any number.
        needed: usize,
    },
    /// The checksum or the batch's header is wrong.
    #[error("the frame fails its checksum")]
    Damaged,
    /// It is intact, but belongs elsewhere.
    #[error("the frame belongs to segment {0}")]
    Misplaced(SegmentId),
}

/// One decoded frame. Its parts share the buffer that it was read from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The encoded producer table, or empty.
    pub table: Bytes,
    /// The batch, with its base offset filled in.
    pub batch: Batch,
}

impl Frame {
    /// Appends the frame that puts `batch` at `offset` of `segment`.
    pub fn encode(out: &mut BytesMut, segment: SegmentId, offset: Offset, table: &[u8], batch: &Batch) {
        let start = out.len();
        out.reserve(HEADER_LEN + table.len() + batch.bytes().len());
        out.put_u32_le(0);
        out.put_u32_le(table.len() as u32);
        out.put_u32_le(batch.bytes().len() as u32);
        out.put_u64_le(segment.0);
        out.put_slice(table);
        out.put_u64(offset.0);
        // Between the two is Kafka's leader epoch. Producers leave anything there, and readers must find none.
        out.put_slice(&batch.bytes()[8..12]);
        out.put_i32(-1);
        out.put_slice(&batch.bytes()[16..]);
        let crc = checksum(&out[start + CHECKSUM_LEN..]);
        (&mut out[start..]).put_u32_le(crc);
    }

    /// Verifies the first frame of `bytes` and takes it off. On an error, `bytes` is left as it was.
    pub fn take(bytes: &mut Bytes, segment: SegmentId) -> Result<Self, FrameError> {
        let mut header = bytes.get(..HEADER_LEN).ok_or(FrameError::Incomplete { needed: HEADER_LEN })?;
        let crc = header.get_u32_le();
        let batch_start = HEADER_LEN + header.get_u32_le() as usize;
        let len = batch_start + header.get_u32_le() as usize;
        if checksum(bytes.get(CHECKSUM_LEN..len).ok_or(FrameError::Incomplete { needed: len })?) != crc {
            return Err(FrameError::Damaged);
        }
        let owner = SegmentId(header.get_u64_le());
        if owner != segment {
            return Err(FrameError::Misplaced(owner));
        }
        let batch = Batch::from_trusted(bytes.slice(batch_start..len)).map_err(|_| FrameError::Damaged)?;
        let table = bytes.slice(HEADER_LEN..batch_start);
        bytes.advance(len);
        Ok(Self { table, batch })
    }

    /// The bytes that the frame takes up.
    pub fn encoded_len(&self) -> usize {
        HEADER_LEN + self.table.len() + self.batch.bytes().len()
    }
}

/// Verifies and yields each frame of `bytes`. The first error ends the iteration.
pub fn frames(mut bytes: Bytes, segment: SegmentId) -> impl Iterator<Item = Result<Frame, FrameError>> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| Frame::take(&mut bytes, segment).inspect_err(|_| bytes.clear()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::Record;

    const SEGMENT: SegmentId = SegmentId(7);

    fn encoded() -> BytesMut {
        let record = Record { value: Some("invoice".into()), ..Record::default() };
        let mut out = BytesMut::new();
        Frame::encode(&mut out, SEGMENT, Offset(41), b"table", &Batch::of([&record, &record], None));
        out
    }

    #[test]
    fn a_frame_gives_its_batch_an_offset_and_leaves_it_valid() {
        let frame = Frame::take(&mut encoded().freeze(), SEGMENT).unwrap();
        assert_eq!((frame.batch.base_offset(), frame.batch.end_offset()), (Offset(41), Offset(43)));
        assert_eq!((&frame.table[..], frame.encoded_len()), (&b"table"[..], encoded().len()));
        Batch::validate(frame.batch.bytes().clone()).unwrap();
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        for bit in 0..encoded().len() * 8 {
            let mut bytes = encoded();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(Frame::take(&mut bytes.freeze(), SEGMENT).is_err(), "bit {bit}");
            let cut = Frame::take(&mut encoded().split_to(bit / 8).freeze(), SEGMENT);
            assert!(matches!(cut, Err(FrameError::Incomplete { .. })), "cut at {}", bit / 8);
        }
    }

    #[test]
    fn a_frame_of_another_segment_is_refused() {
        assert_eq!(Frame::take(&mut encoded().freeze(), SegmentId(8)), Err(FrameError::Misplaced(SEGMENT)));
    }
}
