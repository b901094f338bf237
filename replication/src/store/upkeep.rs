//! What the replica manager sees of the store, and the changes that only committed metadata can justify.

use std::{collections::BTreeSet, ops::Bound};

use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::Offset;

use super::{
    Store,
    copy::{Boundary, Health},
};

/// How a local copy stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyStatus {
    /// Everything below this is synced, and has no known damage.
    pub intact_end: Offset,
    /// The size of that part.
    pub intact_bytes: u64,
    /// A frame past that part is known to be bad.
    pub damaged: bool,
    /// It takes no more appends from its primary.
    pub fenced: bool,
    /// It has been told of its segment's sealed end, holds everything below it, and nothing more.
    pub is_final: bool,
}

impl Store {
    /// `None` if this node has neither a copy of the segment nor a fence on it.
    pub fn status(&self, segment: SegmentRef) -> Option<CopyStatus> {
        let summary = self.0.state.lock().live_summary(segment)?;
        let Boundary { offset: intact_end, position: intact_bytes } = summary.intact();
        let damaged = summary.damage.is_some();
        Some(CopyStatus { intact_end, intact_bytes, damaged, fenced: summary.fenced, is_final: summary.is_final() })
    }

    /// Whether the copy is doubtful or unknown, and so may lack what it acknowledged (R4).
    pub fn is_suspect(&self, segment: SegmentRef) -> bool {
        self.0.state.lock().live_summary(segment).is_some_and(|summary| summary.health != Health::Sound)
    }

    /// The next `limit` segments that have a status, in order.
    pub fn segments_after(&self, after: Option<SegmentRef>, limit: usize) -> Vec<SegmentRef> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.0.state.lock().copies.segments(start).take(limit).collect()
    }

    /// The segments of one range that have a status, from the id `first` on.
    pub fn segments_of(&self, range: RangeId, first: SegmentId) -> Vec<SegmentRef> {
        let first = SegmentRef { range, id: first, base: Offset(0) };
        let state = self.0.state.lock();
        state.copies.segments(Bound::Included(first)).take_while(|segment| segment.range == range).collect()
    }

    /// Waits until copies have been created, fenced, found damaged or deleted, and names them. For one caller only.
    pub async fn changes(&self) -> BTreeSet<SegmentRef> {
        loop {
            let changed = std::mem::take(&mut self.0.state.lock().changed);
            if !changed.is_empty() {
                return changed;
            }
            self.0.changed.notified().await;
        }
    }

    /// Tells the copy, which is made if there is none, of the end that Raft has committed. Nothing past it is served
    /// from now on (R5). A crash may undo this, so the caller repeats it until the status is final.
    pub fn seal(&self, segment: SegmentRef, end: Offset) {
        let mut state = self.0.state.lock();
        let copy = state.copy(segment);
        copy.summary.sealed = Some(end);
        copy.summary.fenced = true;
        // The sealed end shows exactly what a doubtful or empty copy lacks, so the doubt is over.
        if copy.summary.health == Health::Doubtful || copy.summary.end.offset == segment.base {
            copy.summary.health = Health::Sound;
        }
    }

    /// Deletes a copy and its fence. The caller has durable metadata that rules the copy out for ever (R7).
    pub fn delete(&self, segment: SegmentRef) {
        drop(self.0.queue(|state| state.delete(segment)));
    }

    /// Whether every segment that this node has no record of is suspect, for want of [`Store::bound_suspicion`].
    pub fn suspects_everything(&self) -> bool {
        self.0.state.lock().suspicion.is_unbounded()
    }

    /// Clears the segments from `next` on of suspicion. It must come from metadata that was refreshed since the
    /// store was opened, so that none of them existed when the journal was damaged.
    pub fn bound_suspicion(&self, next: SegmentId) {
        self.0.state.lock().suspicion.bound(next);
        self.0.wants_checkpoint.notify_one();
    }
}
