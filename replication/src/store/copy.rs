//! What a node knows about its copy of one segment.
//!
//! Invariant: every copy of a segment is a prefix of one stream of bytes (R2). A position therefore means the same on
//! every node, writing a frame twice is harmless, and damage is mended in place without touching a good byte.

use std::ops::Range;

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::Offset;

use crate::frame::Frame;

const ZERO_COPY_FROM_BYTES: usize = 128 << 10;

/// The boundary between two frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Boundary {
    /// The bytes of all the frames before it.
    pub position: u64,
    /// The offset of the record after it.
    pub offset: Offset,
}

impl Boundary {
    pub fn start(segment: SegmentRef) -> Self {
        Self { position: 0, offset: segment.base }
    }

    pub fn after(self, frame: &Frame) -> Self {
        Self { position: self.position + frame.encoded_len() as u64, offset: frame.batch.end_offset() }
    }
}

/// Verified frames that follow each other, without a gap, from a known boundary.
#[derive(Debug)]
pub(crate) struct Slice {
    pub from: Boundary,
    pub to: Boundary,
    pub bytes: Bytes,
    pub frames: Vec<Frame>,
}

impl Slice {
    /// The longest slice at the front of `bytes`, which may be empty.
    pub fn longest(segment: SegmentRef, from: Boundary, bytes: &Bytes) -> Self {
        Self::about(segment, from, bytes, usize::MAX)
    }

    /// As `longest`, but no longer than it takes to have `wanted` bytes and one frame.
    pub fn about(segment: SegmentRef, from: Boundary, bytes: &Bytes, wanted: usize) -> Self {
        let mut rest = bytes.clone();
        let mut to = from;
        let mut frames = Vec::new();
        while bytes.len() - rest.len() < wanted.max(1)
            && let Ok(frame) = Frame::take(&mut rest, segment.id)
            && frame.batch.base_offset() == to.offset
        {
            to = to.after(&frame);
            frames.push(frame);
        }
        Self { from, to, bytes: bytes.slice(..(to.position - from.position) as usize), frames }
    }

    /// `None` unless all of `bytes` are intact frames that go on from `from`.
    pub fn whole(segment: SegmentRef, from: Boundary, bytes: &Bytes) -> Option<Self> {
        Some(Self::longest(segment, from, bytes)).filter(|slice| slice.bytes.len() == bytes.len())
    }

    /// Takes off the first `count` frames.
    pub fn split_to(&mut self, count: usize) -> Self {
        let rest = self.frames.split_off(count);
        let frames = std::mem::replace(&mut self.frames, rest);
        let from = self.from;
        let to = frames.iter().fold(self.from, Boundary::after);
        self.from = to;
        Self { from, to, bytes: self.bytes.split_to((to.position - from.position) as usize), frames }
    }

    /// How many of the first frames fit in `max_bytes`: at least one, if there is one.
    pub fn fitting(&self, max_bytes: usize) -> usize {
        let mut fits = fits_within(max_bytes);
        self.frames.iter().take_while(|frame| fits(frame.encoded_len())).count()
    }

    /// Drops the frames that start at or past `until`.
    pub fn below(mut self, until: Offset) -> Self {
        self.split_to(self.frames.partition_point(|frame| frame.batch.base_offset() < until))
    }

    /// What a read is to return of it: from the frame that has the first of the `wanted` offsets, as many as fit. It gets
    /// a buffer of its own if it is small, or less than half of `buffer_len`, so that it cannot keep a large one alive.
    pub fn answer(mut self, segment: SegmentRef, wanted: Range<Offset>, max_bytes: usize, buffer_len: usize) -> Self {
        self.split_to(self.frames.partition_point(|frame| frame.batch.end_offset() <= wanted.start));
        let answer = self.split_to(self.fitting(max_bytes)).below(wanted.end);
        if answer.bytes.len() < ZERO_COPY_FROM_BYTES || answer.bytes.len() < buffer_len / 2 {
            return Self::longest(segment, answer.from, &Bytes::copy_from_slice(&answer.bytes));
        }
        answer
    }

    pub fn max_timestamp(&self) -> i64 {
        self.frames.iter().map(|frame| frame.batch.max_timestamp()).max().unwrap_or(-1)
    }
}

/// Given the sizes of frames in turn, says whether each still fits in `max_bytes`. The first always does.
pub(crate) fn fits_within(max_bytes: usize) -> impl FnMut(usize) -> bool {
    let mut bytes = 0;
    move |len| {
        let is_first = bytes == 0;
        bytes += len;
        is_first || bytes <= max_bytes
    }
}

/// How far a copy can be trusted to hold what it acknowledged (R4). Worse is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Sound,
    /// A damaged tail was cut, which may have been acknowledged.
    Doubtful,
    /// Any part may be lacking.
    Unknown,
}

/// The part of a copy's state that the catalog keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub segment: SegmentRef,
    /// Everything before this has been synced.
    pub end: Boundary,
    pub max_timestamp: i64,
    pub fenced: bool,
    /// Only ever worsens, until the segment is sealed and the copy complete.
    pub health: Health,
    /// The end that Raft committed.
    pub sealed: Option<Offset>,
    /// The first frame that is not known to be good. There may be more damage after it.
    pub damage: Option<Boundary>,
}

impl Summary {
    pub fn empty(segment: SegmentRef) -> Self {
        let end = Boundary::start(segment);
        Self { segment, end, max_timestamp: -1, fenced: false, health: Health::Sound, sealed: None, damage: None }
    }

    /// Notes that the frames between two boundaries are synced.
    pub fn write(&mut self, from: Boundary, to: Boundary, max_timestamp: i64) {
        if from > self.end {
            self.damage_at(self.end);
        }
        self.end = self.end.max(to);
        self.max_timestamp = self.max_timestamp.max(max_timestamp);
    }

    pub fn fence(&mut self, health: Health) {
        self.fenced = true;
        self.health = self.health.max(health);
    }

    pub fn damage_at(&mut self, at: Boundary) {
        self.damage = Some(self.damage.map_or(at, |known| known.min(at)));
        self.fence(Health::Unknown);
    }

    /// Everything before this is synced, and good as far as anyone has seen.
    pub fn intact(&self) -> Boundary {
        self.damage.unwrap_or(self.end)
    }

    /// Whether the copy is exactly the sealed segment.
    pub fn is_final(&self) -> bool {
        self.sealed == Some(self.end.offset) && self.health == Health::Sound
    }
}
