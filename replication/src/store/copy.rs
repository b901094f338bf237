//! What a node knows about its copy of one segment.
//!
//! Invariant: every copy of a segment is a prefix of one stream of bytes (R2). A position therefore means the same on
//! every node, writing a frame twice is harmless, and damage is mended in place without touching a good byte.

use std::collections::VecDeque;

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::Offset;

use super::index::Index;
use crate::frame::Frame;

/// The boundary between two frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cursor {
    /// The bytes of all the frames before it.
    pub position: u64,
    /// The offset of the record after it.
    pub offset: Offset,
}

impl Cursor {
    pub fn start(segment: SegmentRef) -> Self {
        Self { position: 0, offset: segment.base }
    }

    pub fn after(self, frame: &Frame) -> Self {
        Self { position: self.position + frame.encoded_len() as u64, offset: frame.batch.end_offset() }
    }
}

/// Verified frames that follow each other, without a gap, from a known boundary.
#[derive(Debug)]
pub(crate) struct Run {
    pub from: Cursor,
    pub to: Cursor,
    pub bytes: Bytes,
    pub frames: Vec<Frame>,
}

impl Run {
    /// The longest run at the front of `bytes`, which may be empty.
    pub fn longest(segment: SegmentRef, from: Cursor, bytes: &Bytes) -> Self {
        Self::about(segment, from, bytes, usize::MAX)
    }

    /// As `longest`, but no longer than it takes to have `wanted` bytes and one frame.
    pub fn about(segment: SegmentRef, from: Cursor, bytes: &Bytes, wanted: usize) -> Self {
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

    /// All of `bytes` as a run, if that is what they are.
    pub fn whole(segment: SegmentRef, from: Cursor, bytes: &Bytes) -> Option<Self> {
        Some(Self::longest(segment, from, bytes)).filter(|run| run.bytes.len() == bytes.len())
    }

    /// Takes off the first `count` frames.
    pub fn split_to(&mut self, count: usize) -> Self {
        let rest = self.frames.split_off(count);
        let frames = std::mem::replace(&mut self.frames, rest);
        let from = self.from;
        let to = frames.iter().fold(self.from, Cursor::after);
        self.from = to;
        Self { from, to, bytes: self.bytes.split_to((to.position - from.position) as usize), frames }
    }

    /// How many of the first frames fit in `max_bytes`: at least one, if there is one.
    pub fn fitting(&self, max_bytes: usize) -> usize {
        let mut bytes = 0;
        let fits = |frame: &&Frame| {
            bytes += frame.encoded_len();
            bytes <= max_bytes
        };
        self.frames.iter().take_while(fits).count().max(1).min(self.frames.len())
    }

    /// Drops the frames that start at or past `until`.
    pub fn below(mut self, until: Offset) -> Self {
        self.split_to(self.frames.partition_point(|frame| frame.batch.base_offset() < until))
    }

    pub fn max_timestamp(&self) -> i64 {
        self.frames.iter().map(|frame| frame.batch.max_timestamp()).max().unwrap_or(-1)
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

/// The part of a copy's state that outlives the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub segment: SegmentRef,
    /// Everything before this has been synced.
    pub end: Cursor,
    pub max_timestamp: i64,
    pub fenced: bool,
    /// Only ever worsens, until the segment is sealed and the copy complete.
    pub health: Health,
    /// The end that Raft committed.
    pub sealed: Option<Offset>,
    /// The first frame that is not known to be good. There may be more damage after it.
    pub damage: Option<Cursor>,
}

impl Record {
    pub fn empty(segment: SegmentRef) -> Self {
        let end = Cursor::start(segment);
        Self { segment, end, max_timestamp: -1, fenced: false, health: Health::Sound, sealed: None, damage: None }
    }

    /// Notes that the frames between two boundaries are synced.
    pub fn write(&mut self, from: Cursor, to: Cursor, max_timestamp: i64) {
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

    pub fn damage_at(&mut self, at: Cursor) {
        self.damage = Some(self.damage.map_or(at, |known| known.min(at)));
        self.fence(Health::Unknown);
    }

    /// Everything before this is synced, and good as far as anyone has seen.
    pub fn intact(&self) -> Cursor {
        self.damage.unwrap_or(self.end)
    }

    /// Whether the copy is exactly the sealed segment.
    pub fn is_final(&self) -> bool {
        self.sealed == Some(self.end.offset) && self.health == Health::Sound
    }
}

/// Synced frames that are still in memory.
pub(super) struct Chunk {
    /// The store's intake at the end of their round.
    pub round: u64,
    pub from: Cursor,
    pub bytes: Bytes,
}

pub(super) struct LocalCopy {
    pub record: Record,
    /// The end, counting writes that are not yet synced.
    pub queued: Cursor,
    /// The newest frames, up to the end. Whatever is not here is in the file.
    pub recent: VecDeque<Chunk>,
    /// Absent until a read needs it, and again once it has gone unused.
    pub index: Option<Box<Index>>,
    /// Its deletion is queued.
    pub doomed: bool,
    /// Its file goes on past the sealed end.
    pub has_dead_bytes: bool,
    /// Its file's name is known to be durable.
    pub is_named: bool,
    /// Its range has been read from files and not from memory, so its file is worth the system's cache.
    pub has_late_readers: bool,
}

impl LocalCopy {
    pub fn new(record: Record) -> Self {
        let queued = record.end;
        let recent = VecDeque::new();
        Self {
            record,
            queued,
            recent,
            index: None,
            doomed: false,
            has_dead_bytes: false,
            is_named: false,
            has_late_readers: false,
        }
    }

    /// Whether a primary's appends may go straight to the file. A copy that is fenced may be cut, deleted and made
    /// again, and one that has nothing in its file yet may be waiting for its predecessor's file to be removed.
    pub fn takes_bypass(&self) -> bool {
        !self.record.fenced && !self.doomed && self.file_end() > 0
    }

    /// The position up to which frames must be read from the file.
    pub fn file_end(&self) -> u64 {
        self.recent.front().map_or(self.record.end, |chunk| chunk.from.min(self.record.end)).position
    }

    /// A boundary at or before `offset`, if that is in memory.
    pub fn recent_before(&self, offset: Offset) -> Option<Cursor> {
        let after = self.recent.partition_point(|chunk| chunk.from.offset <= offset);
        let chunk = self.recent[after.checked_sub(1)?].from;
        Some(self.index.as_ref().map_or(chunk, |index| index.before(offset).max(chunk)))
    }

    /// The frame of `len` bytes at `position`, if that is in memory.
    pub fn recent_frame(&self, position: u64, len: usize) -> Option<Bytes> {
        let after = self.recent.partition_point(|chunk| chunk.from.position <= position);
        let chunk = &self.recent[after.checked_sub(1)?];
        let start = (position - chunk.from.position) as usize;
        (start + len <= chunk.bytes.len()).then(|| chunk.bytes.slice(start..start + len))
    }

    /// Whole frames from memory, starting at `position`: all of one chunk, and more until there are `wanted` bytes.
    pub fn recent_from(&self, position: u64, wanted: usize) -> Vec<Bytes> {
        let first = self.recent.partition_point(|chunk| chunk.from.position <= position).saturating_sub(1);
        let mut parts = Vec::new();
        let mut taken = 0;
        for chunk in self.recent.range(first..) {
            let within = |position: u64| chunk.bytes.len().min(position.saturating_sub(chunk.from.position) as usize);
            let start = within(position);
            let end = within(self.record.end.position);
            if start >= end || (taken > 0 && taken + end - start > wanted) {
                break;
            }
            taken += end - start;
            parts.push(chunk.bytes.slice(start..end));
        }
        parts
    }
}
