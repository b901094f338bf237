//! All that the store keeps in memory, and the decisions that it makes there. Nothing here waits or touches a file.
//!
//! A change is decided when it is queued, and shows in a copy's end once its round is synced. A fence shows at once.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::{ErrorKind, Offset};

use super::{
    Refusal,
    catalog::{Catalog, Suspicion},
    copies::Copies,
    copy::{Boundary, Health, Slice, Summary},
    entry::{Entry, Extent},
    files::{Caching, Change, WRITE_BYTES},
    index::Index,
    journal,
    local_copy::{Chunk, LocalCopy},
};

/// Past this many bytes waiting for the journal, frames are refused.
const MAX_QUEUED_BYTES: usize = 64 << 20;
/// The most segment files that one round syncs. Frames for further copies go through the journal, however large.
const MAX_BYPASSES: usize = 16;
/// Only replacements can be newer than a range's active segment, so that is sought among this many of its copies.
const NEWEST_COPIES: usize = 16;

pub(super) struct Queued {
    pub entry: Entry,
    pub frames: Bytes,
    /// How many records the frames have.
    records: u64,
    /// For frames that bypass the journal.
    pub caching: Caching,
}

impl Queued {
    fn cost(&self) -> usize {
        journal::MAX_ENTRY_LEN + self.frames.len()
    }
}

/// The entries of the next round.
pub(super) struct Plan {
    pub queued: Vec<Queued>,
    /// How much it may add to the intake.
    pub room: u64,
    /// It writes to a segment file whose name may not be durable yet.
    pub syncs_names: bool,
}

/// A synced round whose buffers are kept alive by the chunks of these copies.
struct CachedRound {
    start: u64,
    end: u64,
    copies: Vec<SegmentRef>,
}

#[derive(Default)]
pub(super) struct State {
    pub copies: Copies,
    pub suspicion: Suspicion,
    queue: VecDeque<Queued>,
    queued_bytes: usize,
    /// How many entries have ever been queued. They are synced in order, so a count says which are durable.
    pub queued_entries: u64,
    /// How many of those have been synced.
    pub synced_entries: u64,
    /// Where the last synced round ends in the journal.
    pub head: u64,
    /// The bytes of all synced rounds, with the frames that bypassed the journal. Flushes and checkpoints are paced
    /// by this and not by `head`, so that memory and the work of a restart have the same bounds on either path.
    pub intake: u64,
    /// What is synced in the journal, and yet to be done to the files.
    pub backlog: Vec<(SegmentRef, Change)>,
    /// The bytes of the frames in `backlog`.
    backlog_bytes: usize,
    /// The copies written to since the last checkpoint began.
    pub dirty: BTreeSet<SegmentRef>,
    cached_rounds: VecDeque<CachedRound>,
    /// The free space last measured, less what has been taken in since.
    pub free_bytes: u64,
    /// The size of the file system, or 0 until that is known.
    pub disk_bytes: u64,
    /// The ranges that have the use of the disk's reserve.
    pub reserved_for: BTreeSet<RangeId>,
    /// The copies that have been created, fenced or found damaged since the replica manager last asked.
    pub changed: BTreeSet<SegmentRef>,
    /// The scrubber has found damage in the journal, and the writer has yet to mend it.
    pub is_journal_damaged: bool,
    /// The same of the catalog, so the next checkpoint writes all of it.
    pub is_catalog_damaged: bool,
    index_uses: u64,
}

impl State {
    pub fn new(catalog: Catalog) -> Self {
        Self { copies: catalog.copies.into_iter().collect(), suspicion: catalog.suspicion, ..Self::default() }
    }

    /// The copy, unless there is none or it is being deleted.
    pub fn live(&mut self, segment: SegmentRef) -> Option<&mut LocalCopy> {
        self.copies.get_mut(segment).filter(|copy| !copy.is_deleting)
    }

    /// As [`State::live`], without waking the copy.
    pub fn live_summary(&self, segment: SegmentRef) -> Option<Summary> {
        self.copies.summary(segment).filter(|_| self.copies.if_awake(segment).is_none_or(|copy| !copy.is_deleting))
    }

    /// The copy, which is made if there is none. It inherits any suspicion.
    pub fn copy(&mut self, segment: SegmentRef) -> &mut LocalCopy {
        if self.copies.get_mut(segment).is_none() {
            self.changed.insert(segment);
            let summary = Summary { health: self.suspicion.of(segment.id), ..Summary::empty(segment) };
            self.copies.insert(LocalCopy { index: Some(Box::new(Index::new(segment))), ..LocalCopy::new(summary) });
        }
        self.copies.get_mut(segment).expect("it has just been woken or made")
    }

    pub fn is_fenced(&self, segment: SegmentRef) -> bool {
        match self.copies.if_awake(segment) {
            Some(copy) => copy.summary.fenced || copy.is_deleting,
            None => self.copies.summary(segment).map_or(self.suspicion.of(segment.id) != Health::Sound, |it| it.fenced),
        }
    }

    /// The boundary at which a primary's append at `at` would go (R3).
    pub fn admit(&mut self, segment: SegmentRef, at: Offset) -> Result<Boundary, Refusal> {
        let end = self.copies.get_mut(segment).map(|copy| copy.queued);
        if end.is_none() && self.suspicion.is_unbounded() {
            // The segment may be a new one, so the refusal is not for good.
            let why = "this node's journal was damaged, and it has yet to learn which segments that may concern";
            return Err(Refusal::Failed(ErrorKind::Unavailable.error(why)));
        }
        if self.is_fenced(segment) {
            return Err(Refusal::Fenced);
        }
        let end = end.unwrap_or(Boundary::start(segment));
        if at == end.offset { Ok(end) } else { Err(Refusal::EndsAt(end.offset)) }
    }

    pub fn is_overloaded(&self) -> bool {
        self.queued_bytes >= MAX_QUEUED_BYTES
    }

    /// Queues frames that start at or before the copy's end, in entries of about `max_bytes`.
    pub fn write(&mut self, segment: SegmentRef, mut slice: Slice, max_bytes: usize) {
        let uses = self.index_uses;
        let copy = self.copy(segment);
        assert!(slice.from <= copy.queued, "{:?} would leave a hole after {:?}", slice.from, copy.queued);
        let added = slice.to.position.saturating_sub(copy.queued.position);
        copy.queued = copy.queued.max(slice.to);
        if let Some(index) = &mut copy.index {
            index.extend(&slice);
            index.used = uses;
        }
        self.free_bytes = self.free_bytes.saturating_sub(added);
        while slice.bytes.len() > max_bytes && slice.frames.len() > 1 {
            let front = slice.split_to(slice.fitting(max_bytes));
            self.push_write(segment, front);
        }
        self.push_write(segment, slice);
    }

    fn push_write(&mut self, segment: SegmentRef, slice: Slice) {
        let extent = Extent { segment, from: slice.from, to: slice.to, max_timestamp: slice.max_timestamp() };
        let records = slice.frames.iter().map(|frame| u64::from(frame.batch.count())).sum();
        self.push(Entry::Write(extent), slice.bytes, records);
    }

    /// Refuses the primary from now on, and queues whatever makes that durable.
    pub fn fence(&mut self, segment: SegmentRef) {
        let copy = self.copy(segment);
        if !copy.summary.fenced && !copy.is_deleting {
            copy.summary.fenced = true;
            self.push_fence(segment);
        }
    }

    /// Notes that the frame at `at` is bad. Returns whether that is news.
    pub fn damage(&mut self, segment: SegmentRef, at: Boundary) -> bool {
        // The reader may have been overtaken by a truncation or a deletion.
        if self.live(segment).is_none_or(|copy| at >= copy.summary.intact()) {
            return false;
        }
        self.copy(segment).summary.damage_at(at);
        self.push_fence(segment);
        true
    }

    fn push_fence(&mut self, segment: SegmentRef) {
        let Summary { health, damage, .. } = self.copy(segment).summary;
        self.changed.insert(segment);
        self.push(Entry::Fence { segment, health, damage }, Bytes::new(), 0);
    }

    pub fn delete(&mut self, segment: SegmentRef) {
        if let Some(copy) = self.live(segment) {
            copy.is_deleting = true;
            self.push(Entry::Delete { segment }, Bytes::new(), 0);
        }
    }

    fn push(&mut self, entry: Entry, frames: Bytes, records: u64) {
        let queued = Queued { entry, frames, records, caching: Caching::Avoid };
        self.queued_bytes += queued.cost();
        self.queued_entries += 1;
        self.queue.push_back(queued);
    }

    /// Takes the oldest entries that fit in `max_bytes`, and at least one. Appends of `bypass_bytes` or more are
    /// meant for their own files.
    pub fn take_round(&mut self, max_bytes: usize, bypass_bytes: usize) -> Plan {
        let mut queued = Vec::new();
        let mut bytes = 0;
        let mut bypassing = BTreeSet::new();
        let mut syncs_names = false;
        while let Some(mut next) = self.queue.pop_front_if(|next| bytes == 0 || bytes + next.cost() <= max_bytes) {
            if let Entry::Write(extent) = next.entry
                && extent.len() >= bypass_bytes
                && let Some(copy) = self.copies.if_awake(extent.segment).filter(|copy| copy.takes_bypass())
                && (bypassing.len() < MAX_BYPASSES || bypassing.contains(&extent.segment))
            {
                bypassing.insert(extent.segment);
                syncs_names |= !copy.has_durable_name;
                next.entry = Entry::Bypassed(extent);
                next.caching = copy.caching;
            }
            bytes += next.cost();
            queued.push(next);
        }
        self.queued_bytes -= bytes;
        // One sector for the stamp, and one since a round without the frames that bypass it is padded differently.
        let room = journal::round_len(bytes + journal::MAX_ENTRY_LEN) + 2 * journal::SECTOR;
        Plan { queued, room, syncs_names }
    }

    /// Applies a round that has been synced, and ends at `head`. Returns how many records it added, and whether it
    /// holds anything but appends for the files: a patch or a deletion, which should be flushed at once.
    pub fn apply(&mut self, round: Vec<Queued>, head: u64) -> (u64, bool) {
        assert!(head > self.head, "a round ends at {head} of the journal, and the one before at {}", self.head);
        // Appends are acknowledged by these counts, so an entry that went missing would pass for synced (R3).
        self.synced_entries += round.len() as u64;
        assert_eq!(self.synced_entries + self.queue.len() as u64, self.queued_entries, "entries synced or waiting");

        let bypassed =
            round.iter().filter(|it| matches!(it.entry, Entry::Bypassed(_))).map(|it| it.frames.len() as u64);
        let end = self.intake + (head - self.head) + bypassed.sum::<u64>();
        let mut cached = CachedRound { start: self.intake, end, copies: Vec::new() };
        let mut records = 0;
        let mut urgent = false;
        for Queued { entry, frames: bytes, records: count, .. } in round {
            match entry {
                Entry::Write(extent) | Entry::Bypassed(extent) => {
                    let Extent { segment, from, to, max_timestamp } = extent;
                    let copy = self.copies.get_mut(segment).expect("a copy outlives its queued writes");
                    if from == copy.summary.end && from < to && to <= copy.queued {
                        copy.summary.write(from, to, max_timestamp);
                        records += count;
                        copy.recent.push_back(Chunk { round: cached.end, from, bytes: bytes.clone() });
                        cached.copies.push(segment);
                    } else {
                        // Only a patch, or a write of a file's header, lands anywhere but at the synced end (R3).
                        let Summary { fenced, end, .. } = copy.summary;
                        assert!(fenced || from == to, "{extent:?} does not continue its open copy at {end:?}");
                        urgent = true;
                    }
                    if matches!(entry, Entry::Bypassed(_)) {
                        copy.has_durable_name = true;
                    } else {
                        self.dirty.insert(segment);
                        self.backlog_bytes += bytes.len();
                        let write = Change::Write { position: from.position, bytes, caching: copy.caching };
                        self.backlog.push((segment, write));
                    }
                }
                Entry::Fence { .. } => {}
                Entry::Delete { segment } => {
                    self.copies.remove(segment);
                    self.dirty.remove(&segment);
                    self.changed.insert(segment);
                    self.backlog.push((segment, Change::Remove));
                    urgent = true;
                }
            }
        }
        self.head = head;
        self.intake = cached.end;
        self.cached_rounds.push_back(cached);
        (records, urgent)
    }

    /// Whether each dirty file would get a full-sized write, on average. To gather more would only make rounds wait
    /// behind a longer flush.
    pub fn is_worth_a_flush(&self) -> bool {
        self.backlog_bytes >= WRITE_BYTES * self.dirty.len().max(1)
    }

    pub fn take_backlog(&mut self) -> Vec<(SegmentRef, Change)> {
        self.backlog_bytes = 0;
        std::mem::take(&mut self.backlog)
    }

    /// Lets go of the oldest rounds until at most `keep_bytes` are held, but of none that ends after `flushed`.
    pub fn evict(&mut self, flushed: u64, keep_bytes: u64) {
        while let Some(cached) =
            self.cached_rounds.pop_front_if(|cached| cached.end <= flushed && self.intake - cached.start > keep_bytes)
        {
            for segment in cached.copies {
                if let Some(copy) = self.copies.get_mut(segment) {
                    copy.recent.pop_front_if(|chunk| chunk.round <= cached.end);
                    if copy.recent.len() * 4 < copy.recent.capacity() {
                        copy.recent.shrink_to(copy.recent.len() * 2);
                    }
                }
            }
        }
    }

    /// Notes a read at `position`. A reader that needs the file will need that of the range's active segment too.
    pub fn note_read(&mut self, segment: SegmentRef, position: u64) {
        if self.copies.get_mut(segment).is_some_and(|copy| position < copy.file_end()) {
            let first = SegmentRef { id: SegmentId(0), base: Offset(0), ..segment };
            let last = SegmentRef { id: SegmentId(u64::MAX), base: Offset(u64::MAX), ..segment };
            let mut newest = self.copies.awake_mut(first..=last).rev().take(NEWEST_COPIES);
            newest.find(|copy| !copy.summary.fenced).into_iter().for_each(|it| it.caching = Caching::Keep);
        }
    }

    /// The copy's index, if it is in memory.
    pub fn index(&mut self, segment: SegmentRef) -> Option<&mut Index> {
        self.index_uses += 1;
        let index = self.copies.get_mut(segment)?.index.as_mut()?;
        index.used = self.index_uses;
        Some(index)
    }

    /// Drops the indexes that have gone unused longest, until the rest fit in `max_bytes`. That of a labelled segment
    /// stays while the segment grows: each commit needs all of it, and so does its seal.
    pub fn trim_indexes(&mut self, max_bytes: usize) {
        let may_go = |copy: &&mut LocalCopy| {
            copy.index.as_ref().is_some_and(|it| copy.summary.fenced || it.partitions.is_empty())
        };
        let mut loaded: Vec<_> = self.copies.awake_mut(..).filter(may_go).map(|copy| &mut copy.index).collect();
        loaded.sort_by_key(|index| index.as_ref().map(|index| std::cmp::Reverse(index.used)));
        let mut bytes = 0;
        for index in loaded.into_iter().skip(1) {
            bytes += index.as_ref().map_or(0, |index| index.memory());
            if bytes > max_bytes {
                *index = None;
            }
        }
    }
}
