//! What a node keeps in memory of its copy of one segment: where it ends, its newest frames, and its index.

use std::collections::VecDeque;

use bytes::Bytes;
use rangelog_protocol::Offset;

use super::{
    copy::{Boundary, Summary},
    files::Caching,
    index::Index,
};

/// Synced frames that are still in memory.
pub(super) struct Chunk {
    /// The store's intake at the end of their round.
    pub round: u64,
    pub from: Boundary,
    pub bytes: Bytes,
}

pub(super) struct LocalCopy {
    pub summary: Summary,
    /// The end, counting writes that are not yet synced.
    pub queued: Boundary,
    /// The newest frames, up to the end. Whatever is not here is in the file.
    pub recent: VecDeque<Chunk>,
    /// Absent until a read needs it, and again once it has gone unused.
    pub index: Option<Box<Index>>,
    /// Its deletion is queued.
    pub is_deleting: bool,
    /// Its file goes on past the sealed end.
    pub has_dead_bytes: bool,
    /// Its file's name is known to be durable.
    pub has_durable_name: bool,
    /// Its file is kept in the page cache once a reader of its range has needed a file.
    pub caching: Caching,
}

impl LocalCopy {
    pub fn new(summary: Summary) -> Self {
        Self {
            summary,
            queued: summary.end,
            recent: VecDeque::new(),
            index: None,
            is_deleting: false,
            has_dead_bytes: false,
            has_durable_name: false,
            caching: Caching::Avoid,
        }
    }

    /// Whether a primary's appends may go straight to the file. A copy that is fenced may be cut, deleted and made
    /// again, and one with nothing in its file yet may be waiting for a deleted copy's file to go.
    pub fn takes_bypass(&self) -> bool {
        !self.summary.fenced && !self.is_deleting && self.file_end() > 0
    }

    /// Whether nothing is on its way to or from its file.
    pub fn is_quiet(&self) -> bool {
        self.recent.is_empty() && self.queued == self.summary.end && !self.is_deleting && !self.has_dead_bytes
    }

    /// The position up to which frames must be read from the file.
    pub fn file_end(&self) -> u64 {
        self.recent.front().map_or(self.summary.end, |chunk| chunk.from.min(self.summary.end)).position
    }

    /// A boundary at or before `offset`, if that is in memory.
    pub fn recent_before(&self, offset: Offset) -> Option<Boundary> {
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
            let end = within(self.summary.end.position);
            if start >= end || (taken > 0 && taken + end - start > wanted) {
                break;
            }
            taken += end - start;
            parts.push(chunk.bytes.slice(start..end));
        }
        parts
    }
}
