//! A batch as it is replicated and stored. A segment is nothing but a sequence of frames.
//!
//! ```text
//! frame   checksum u32 | lead length u32 | batch length u32 | segment id u64 | lead | batch         (little-endian)
//! lead    label | tag | producer table                                                              (each may be absent)
//! label   kind u8 | partition u32 | offset u64
//! tag     0x90 | number u64 | began ms i64 | id length u8 | id
//! ```
//!
//! The primary computes the checksum once, and every later holder verifies it. It covers the rest of the frame, because
//! Kafka's own leaves out the base offset. The segment id exposes bytes that landed in the wrong file. The producer
//! table is usually absent; where present, it is the range's table as of just before this batch (R6), or in
//! a segment that has replaced others, as of the segment's end (X4). A table's first
//! byte is its version, which no label or tag begins with. A tag names the transaction that its batch opens or ends.
//!
//! The journal, the segment file and the peer handshake that carry frames each state the format's version.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rangelog_peer::{SegmentId, Transaction};
use rangelog_protocol::{Offset, batch::Batch, checksum};

/// The bytes of a frame before its lead.
pub const HEADER_LEN: usize = 20;

/// The bytes of a [`Label`].
pub const LABEL_LEN: usize = 13;

const CHECKSUM_LEN: usize = 4;
const TAG_KIND: u8 = 0x90;
/// The bytes of a tag before its id.
const TAG_LEN: usize = 18;

/// Where a batch of an elastic topic stands in its partition (E1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// How the batch came about.
    pub kind: LabelKind,
    /// The partition.
    pub partition: u32,
    /// The offset there of the batch's first record.
    pub offset: Offset,
}

/// How a labelled batch came about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum LabelKind {
    /// It was sent to the partition, and its producer numbers each partition's batches apart.
    Whole = 0x80,
    /// It is one partition's part of a larger batch, and counts only together with the parts that follow it.
    Part = 0x81,
    /// It is the last such part.
    LastPart = 0x82,
}

impl Label {
    /// Takes the label off the front of a lead, if it has one.
    fn take(lead: &mut &[u8]) -> Option<Self> {
        let mut fields = lead.get(..LABEL_LEN)?;
        let found = fields.get_u8();
        let kind =
            [LabelKind::Whole, LabelKind::Part, LabelKind::LastPart].into_iter().find(|&it| it as u8 == found)?;
        lead.advance(LABEL_LEN);
        Some(Self { kind, partition: fields.get_u32_le(), offset: Offset(fields.get_u64_le()) })
    }
}

/// Takes the tag off the front of a lead, if it has one.
fn take_tag(lead: &mut &[u8]) -> Option<Transaction> {
    let mut fields = lead.strip_prefix(&[TAG_KIND])?;
    let number = fields.try_get_u64_le().ok()?;
    let began_ms = fields.try_get_i64_le().ok()?;
    let id_len = fields.try_get_u8().ok()?;
    let id = str::from_utf8(fields.split_off(..usize::from(id_len))?).ok()?;
    *lead = fields;
    Some(Transaction { id: id.into(), number, began_ms })
}

fn tag_len(transaction: Option<&Transaction>) -> usize {
    transaction.map_or(0, |transaction| TAG_LEN + transaction.id.len())
}

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The bytes end early.
    #[error("the frame is cut short of its {needed} bytes")]
    Incomplete {
        /// The bytes that decoding needs. A damaged length can make this any number.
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
    /// Either all of a segment's frames that hold records have one, or none has.
    pub label: Option<Label>,
    /// Present in a transaction's first frame in a log and in its marker, as the primary wrote them.
    pub transaction: Option<Transaction>,
    /// The encoded producer table, or empty.
    pub table: Bytes,
    /// The batch, with its base offset filled in.
    pub batch: Batch,
}

impl Frame {
    /// Appends the frame that puts `batch` at `offset` of `segment`, and at its `label` in its partition.
    pub fn encode(
        out: &mut BytesMut,
        segment: SegmentId,
        offset: Offset,
        label: Option<Label>,
        table: &[u8],
        batch: &Batch,
    ) {
        Self::encode_tagged(out, segment, offset, label, None, table, batch);
    }

    /// As [`Frame::encode`], with a tag if `batch` opens or ends a `transaction`.
    pub fn encode_tagged(
        out: &mut BytesMut,
        segment: SegmentId,
        offset: Offset,
        label: Option<Label>,
        transaction: Option<&Transaction>,
        table: &[u8],
        batch: &Batch,
    ) {
        let start = out.len();
        let lead_len = label.map_or(0, |_| LABEL_LEN) + tag_len(transaction) + table.len();
        out.reserve(HEADER_LEN + lead_len + batch.bytes().len());
        out.put_u32_le(0);
        out.put_u32_le(lead_len as u32);
        out.put_u32_le(batch.bytes().len() as u32);
        out.put_u64_le(segment.0);
        if let Some(label) = label {
            out.put_u8(label.kind as u8);
            out.put_u32_le(label.partition);
            out.put_u64_le(label.offset.0);
        }
        if let Some(Transaction { id, number, began_ms }) = transaction {
            out.put_u8(TAG_KIND);
            out.put_u64_le(*number);
            out.put_i64_le(*began_ms);
            out.put_u8(id.len().try_into().expect("its coordinator has checked the id"));
            out.put_slice(id.as_bytes());
        }
        out.put_slice(table);
        out.put_u64(offset.0);
        // Bytes 12 to 16 are Kafka's leader epoch. Producers leave anything there, and readers must find -1.
        out.put_slice(&batch.bytes()[8..12]);
        out.put_i32(-1);
        out.put_slice(&batch.bytes()[16..]);
        fill_in_checksum(&mut out[start..]);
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
        let mut lead = &bytes[HEADER_LEN..batch_start];
        let label = Label::take(&mut lead);
        let transaction = take_tag(&mut lead);
        let table = bytes.slice_ref(lead);
        bytes.advance(len);
        Ok(Self { label, transaction, table, batch })
    }

    /// The bytes that the frame takes up.
    pub fn encoded_len(&self) -> usize {
        let lead_len = self.label.map_or(0, |_| LABEL_LEN) + tag_len(self.transaction.as_ref()) + self.table.len();
        HEADER_LEN + lead_len + self.batch.bytes().len()
    }

    /// The offset of its batch in its log: in its partition if it has a label, and otherwise in the range.
    pub fn log_offset(&self) -> Offset {
        self.label.map_or(self.batch.base_offset(), |label| label.offset)
    }
}

/// Writes over the first bytes the checksum of all the others, as frames, rounds and envelopes have it.
pub(crate) fn fill_in_checksum(mut bytes: &mut [u8]) {
    let crc = checksum(&bytes[CHECKSUM_LEN..]);
    bytes.put_u32_le(crc);
}

/// The batches of labelled frames that have been verified, each at its offset in its partition. Kafka's checksum leaves
/// that field out, so nothing else changes (E2). The bytes are not copied unless they are shared.
pub fn at_partition_offsets(frames: Bytes) -> Vec<Batch> {
    let mut frames = BytesMut::from(frames);
    let mut batches = Vec::new();
    while !frames.is_empty() {
        let mut lengths = &frames[CHECKSUM_LEN..];
        let lead_len = lengths.get_u32_le() as usize;
        let batch_len = lengths.get_u32_le() as usize;
        let label = Label::take(&mut &frames[HEADER_LEN..]).expect("the frames were found to have labels");
        frames.advance(HEADER_LEN + lead_len);
        let mut batch = frames.split_to(batch_len);
        (&mut batch[..]).put_u64(label.offset.0);
        batches.push(Batch::from_trusted(batch.freeze()).expect("the frames were verified"));
    }
    batches
}

/// The offset after frames that have been read.
pub fn end_of(frames: &[Frame]) -> Offset {
    frames.last().expect("a read is never empty").batch.end_offset()
}

/// Verifies and yields each frame of `bytes`. The first error ends the iteration.
pub fn frames(mut bytes: Bytes, segment: SegmentId) -> impl Iterator<Item = Result<Frame, FrameError>> {
    std::iter::from_fn(move || {
        (!bytes.is_empty()).then(|| Frame::take(&mut bytes, segment).inspect_err(|_| bytes.clear()))
    })
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Record;

    use super::*;

    const SEGMENT: SegmentId = SegmentId(7);

    fn encoded() -> BytesMut {
        let record = Record { value: Some("invoice".into()), ..Record::default() };
        let mut out = BytesMut::new();
        Frame::encode(&mut out, SEGMENT, Offset(41), None, b"table", &Batch::of([&record, &record], None));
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
    fn a_label_keeps_its_bytes_and_puts_the_unchanged_batch_at_its_offset_in_the_partition() {
        let batch = Frame::take(&mut encoded().freeze(), SEGMENT).unwrap().batch;
        let label = Label { kind: LabelKind::Part, partition: 5, offset: Offset(9) };
        let mut out = BytesMut::new();
        for table in [&b"\x01table"[..], b""] {
            Frame::encode(&mut out, SEGMENT, Offset(41), Some(label), table, &batch);
        }
        assert_eq!(&out[HEADER_LEN..][..LABEL_LEN + 1], b"\x81\x05\0\0\0\x09\0\0\0\0\0\0\0\x01");

        let read = Vec::from_iter(frames(out.clone().freeze(), SEGMENT).map(Result::unwrap));
        assert_eq!(
            read[0],
            Frame { transaction: None, label: Some(label), table: "\x01table".into(), batch: batch.clone() }
        );
        assert_eq!(read.iter().map(Frame::encoded_len).sum::<usize>(), out.len());
        let served = at_partition_offsets(out.freeze());
        assert_eq!(Vec::from_iter(served.iter().map(Batch::base_offset)), [Offset(9); 2]);
        assert!(served.iter().all(|it| it.bytes()[8..] == batch.bytes()[8..] && it.is_intact()));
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
