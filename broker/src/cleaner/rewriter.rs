//! Turns the frames of adjacent segments into the frames of one that replaces them.
//!
//! Invariants: the output's frames take up exactly the inputs' offsets (X1), with **fillers** where no record is left.
//! So a copy of it is a prefix of one stream like any other, and the store knows nothing of gaps. A survivor keeps its
//! offset, in its range and in its partition, its timestamp, its codec, and every byte of its key, value and headers
//! (C1). The last frame carries the producer table as of the end (X4).

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use rangelog_peer::SegmentRef;
use rangelog_protocol::{
    Error, Offset, Result,
    batch::{Batch, BatchBuilder, Compression, EncodedRecord},
    topic::{MAX_BATCH_BYTES, TopicSettings},
};
use rangelog_replication::frame::{Frame, Label, LabelKind};

use super::filter::{Filter, Verdict};
use crate::transactions::{Outcome, Outcomes};

/// Survivors are joined into batches of about this size before compression.
const BATCH_BYTES: usize = 64 << 10;
/// A batch that loses nothing is copied as it is, unless it is so small that joining it with others saves its header.
const COPIED_FROM_BYTES: usize = 1 << 10;

pub(super) struct Rewriter {
    segment: SegmentRef,
    settings: TopicSettings,
    /// Batches that end by this offset have been deleted, and are left out.
    start: Offset,
    /// Absent for a merge, which removes no record.
    filter: Option<Filter>,
    pub renumbers: bool,
    open: Option<OpenBatch>,
    /// The newest frame, which is encoded only once it is known whether it is the last.
    held: Option<(Option<Label>, Batch)>,
    encoded: BytesMut,
    contents: Contents,
}

/// What a rewriter has made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Contents {
    /// The offset after its frames, the held one included.
    pub end: Offset,
    pub bytes: u64,
    pub max_timestamp: i64,
    pub records: Survivors,
    /// By partition, if the segment is labelled.
    pub partitions: BTreeMap<u32, Survivors>,
    /// The offset after the last tombstone that it has purged.
    pub purged_to: Option<Offset>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Survivors {
    pub count: u64,
    /// The offset after the last of them.
    pub end: Offset,
}

impl Survivors {
    fn add(&mut self, batch: &Batch, at: Offset) {
        self.count += u64::from(batch.count());
        self.end = at + batch.span().into();
    }
}

/// What the records of one batch must have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind {
    codec: Compression,
    stamp: Option<i64>,
    /// The partition, and what to add to an offset of the range to get the offset there.
    shift: Option<(u32, u64)>,
}

impl Kind {
    fn of(frame: &Frame) -> Result<Self> {
        let shift = |label: Label| (label.partition, label.offset.0.wrapping_sub(frame.batch.base_offset().0));
        Ok(Self { codec: frame.batch.compression()?, stamp: frame.batch.stamp(), shift: frame.label.map(shift) })
    }

    /// Whether a batch was a part matters only until its segment is sealed, so every label says that it is whole.
    fn label_at(self, Offset(offset): Offset) -> Option<Label> {
        let (partition, shift) = self.shift?;
        Some(Label { kind: LabelKind::Whole, partition, offset: Offset(offset.wrapping_add(shift)) })
    }
}

struct OpenBatch {
    kind: Kind,
    builder: BatchBuilder,
    offsets: std::ops::Range<Offset>,
    first_timestamp: i64,
}

impl OpenBatch {
    /// Some clients keep a record's distance in time from its batch's first in 32 bits.
    fn takes(&self, kind: Kind, record: &EncodedRecord, max_bytes: usize) -> bool {
        self.kind == kind
            && self.builder.encoded_len() + record.encoded_len() <= max_bytes
            && record.offset.0 - self.offsets.start.0 < Batch::MAX_SPAN.into()
            && record.timestamp.abs_diff(self.first_timestamp) <= i32::MAX.unsigned_abs().into()
    }
}

impl Rewriter {
    pub fn new(segment: SegmentRef, settings: TopicSettings, start: Offset, filter: Option<Filter>) -> Self {
        let contents = Contents {
            end: segment.base,
            bytes: 0,
            max_timestamp: -1,
            records: Survivors { count: 0, end: segment.base },
            partitions: BTreeMap::new(),
            purged_to: None,
        };
        let encoded = BytesMut::new();
        Self { segment, settings, start, filter, renumbers: false, open: None, held: None, encoded, contents }
    }

    /// About the size of what it has made so far. It is 0 only while no record has survived.
    pub fn bytes(&self) -> u64 {
        let open = self.open.as_ref().map_or(0, |open| open.builder.encoded_len());
        let held = self.held.as_ref().map_or(0, |(_, batch)| batch.bytes().len());
        self.contents.bytes + (open + held) as u64
    }

    /// Takes in the inputs' next frame.
    pub fn push(&mut self, frame: &Frame, outcomes: &Outcomes) -> Result<()> {
        if frame.batch.is_filler() || frame.batch.end_offset() <= self.start {
            return Ok(());
        }
        let kind = Kind::of(frame)?;
        let Some(filter) = &self.filter else { return self.copy(kind, &frame.batch) };
        let inflated = frame.batch.inflate()?;
        let verdicts = filter.judge(frame, &inflated, outcomes)?;
        if verdicts.iter().all(|&verdict| verdict == Verdict::Superseded) {
            return Ok(());
        }
        // A joined batch has no producer, so it would count as committed.
        let needs_producer = frame.batch.is_marker() || outcomes.of_frame(frame) == Outcome::Open;
        let is_worth_copying = needs_producer || frame.batch.bytes().len() >= COPIED_FROM_BYTES;
        if is_worth_copying && verdicts.iter().all(|&verdict| verdict == Verdict::Kept) {
            return self.copy(kind, &frame.batch);
        }
        for (record, verdict) in inflated.records().zip(verdicts) {
            match verdict {
                Verdict::Kept => self.keep(kind, record?)?,
                Verdict::Purged => self.contents.purged_to = Some(record?.offset + 1),
                Verdict::Superseded => {}
            }
        }
        Ok(())
    }

    /// The frames that have been encoded since they were last taken and the offset after them, if they have this size.
    pub fn take(&mut self, least_bytes: usize) -> Option<(Bytes, Offset)> {
        let (_, held) = self.held.as_ref().filter(|_| self.encoded.len() >= least_bytes.max(1))?;
        Some((self.encoded.split().freeze(), held.base_offset()))
    }

    /// Ends the segment at `end`, where the range has this producer table. Gives the frames that were not yet taken.
    pub fn finish(mut self, end: Offset, table: &[u8]) -> Result<(Bytes, Contents)> {
        self.close_batch()?;
        self.fill_to(end);
        self.encode_held(table);
        Ok((self.encoded.freeze(), self.contents))
    }

    fn copy(&mut self, kind: Kind, batch: &Batch) -> Result<()> {
        self.close_batch()?;
        self.add(kind, batch.clone());
        Ok(())
    }

    fn keep(&mut self, kind: Kind, mut record: EncodedRecord) -> Result<()> {
        let max_bytes = BATCH_BYTES.min(self.settings.max_message_bytes as usize);
        if self.open.as_ref().is_some_and(|open| !open.takes(kind, &record, max_bytes)) {
            self.close_batch()?;
        }
        let open = self.open.get_or_insert_with(|| OpenBatch {
            kind,
            builder: BatchBuilder::with_capacity(0),
            offsets: record.offset..record.offset,
            first_timestamp: record.timestamp,
        });
        if self.renumbers {
            record.offset = open.offsets.end;
        }
        open.builder.push_encoded((record.offset.0 - open.offsets.start.0) as u32, &record);
        open.offsets.end = record.offset + 1;
        Ok(())
    }

    fn close_batch(&mut self) -> Result<()> {
        let Some(OpenBatch { kind, builder, offsets, .. }) = self.open.take() else { return Ok(()) };
        let rules = self.settings.batch_rules;
        let level = rules.level.filter(|_| rules.codec == Some(kind.codec));
        let batch = builder.finish_spanning(offsets.start, (offsets.end.0 - offsets.start.0) as u32, kind.codec, level);
        if batch.bytes().len() > MAX_BATCH_BYTES {
            let why = format!("the record at offset {} is too large to be stored once recompressed", offsets.start);
            return Err(Error::too_large(why, MAX_BATCH_BYTES as u64));
        }
        self.add(kind, kind.stamp.map(|stamp| batch.stamped(stamp)).unwrap_or(batch));
        Ok(())
    }

    fn add(&mut self, kind: Kind, batch: Batch) {
        self.fill_to(batch.base_offset());
        let label = kind.label_at(batch.base_offset());
        let contents = &mut self.contents;
        contents.max_timestamp = contents.max_timestamp.max(batch.max_timestamp());
        contents.records.add(&batch, batch.base_offset());
        if let Some(label) = label {
            contents.partitions.entry(label.partition).or_default().add(&batch, label.offset);
        }
        self.hold(label, batch);
    }

    fn fill_to(&mut self, offset: Offset) {
        assert!(self.contents.end <= offset, "{:?} has passed offset {offset} already", self.segment);
        while self.contents.end < offset {
            self.hold(None, Batch::filler(self.contents.end..offset));
        }
    }

    fn hold(&mut self, label: Option<Label>, batch: Batch) {
        self.encode_held(&[]);
        self.contents.end = batch.end_offset();
        self.held = Some((label, batch));
    }

    fn encode_held(&mut self, table: &[u8]) {
        let Some((label, batch)) = self.held.take() else { return };
        let before = self.encoded.len();
        Frame::encode(&mut self.encoded, self.segment.id, batch.base_offset(), label, table, &batch);
        self.contents.bytes += (self.encoded.len() - before) as u64;
    }
}
