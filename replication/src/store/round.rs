//! Puts one round on the disk.
//!
//! Invariant: no power cut can leave a round that looks like an acknowledged one with damage in it (R4).
//!
//! - A round that lies wholly over synced blanks is written and synced at once. If it is torn, a blank is left in it.
//! - Of any other round, all but the first sector is synced first. Until that sector follows, the old stamp stands.
//! - Frames that bypass the journal are synced before the round that names them is written.

use std::{collections::BTreeMap, io, mem, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::future::{try_join_all, try_join3};
use rangelog_peer::SegmentRef;
use rangelog_runtime::disk::File;

use super::{
    entry::Entry,
    files::{self, Caching, Files},
    journal::{Journal, Round, SECTOR},
    state::{Plan, Queued},
};

/// Blanks double what the journal writes. After a round that is larger, that would cost more than a second sync does.
const MAX_ROUND_TO_BLANK_AFTER: u64 = 256 << 10;
/// The least that is kept blank ahead of the rounds, and the shortest step in which more is added.
const BLANK_STEP: u64 = 32 << 10;
/// A step lasts for this many rounds like the last one, up to the longest step.
const ROUNDS_PER_BLANK_STEP: u64 = 8;
/// A sync is several times slower if the file system must allocate blocks, so the first lap takes only such steps.
const LONGEST_BLANK_STEP: u64 = 1 << 20;

pub(super) struct Rounds {
    files: Arc<Files>,
    journal: Journal,
    head: u64,
    /// Any sectors between the stamp and this position are blank, and synced.
    blank_until: u64,
}

/// The frames of one round that go straight to one file. They follow each other, unless smaller appends came between.
struct Bypass {
    file: Arc<dyn File>,
    caching: Caching,
    frames: Vec<(Range<u64>, Bytes)>,
}

impl Bypass {
    fn write(&self) -> io::Result<()> {
        for run in self.frames.chunk_by(|(earlier, _), (later, _)| earlier.end == later.start) {
            let frames = Vec::from_iter(run.iter().map(|(_, frames)| frames.clone()));
            let written = run[0].0.start..run[run.len() - 1].0.end;
            if self.caching == Caching::Keep {
                files::write_cached(&*self.file, &frames, written.start)?;
                continue;
            }
            files::write_uncached(&*self.file, &frames, written.start)?;
            // Where writes cannot go past the cache, memory that has just been given back is the fastest to write to.
            let old = files::left_behind(written.start, written.end);
            self.file.release(old.start, old.end - old.start);
        }
        Ok(())
    }
}

/// A round before its header is written.
struct Staged {
    queued: Vec<Queued>,
    round: Round,
    bypassed: BTreeMap<SegmentRef, Bypass>,
    is_over_blanks: bool,
    /// How far the ring is to be made blank for the rounds after it, if it is not blank enough.
    blanks_to: Option<u64>,
}

impl Staged {
    fn needs_early_syncs(&self) -> bool {
        !self.is_over_blanks || !self.bypassed.is_empty()
    }

    fn commit(&self, files: &Files, journal: &Journal) -> io::Result<()> {
        let Round { header, bytes } = &self.round;
        if self.is_over_blanks {
            journal.write_with_blanks(header.position, bytes, self.blanks_to)?;
        } else {
            journal.write(header.position, &bytes[..SECTOR as usize])?;
        }
        journal.sync(files)
    }
}

impl Rounds {
    pub fn new(files: Arc<Files>, journal: Journal) -> Self {
        Self { files, journal, head: 0, blank_until: 0 }
    }

    /// Writes and syncs a round. Returns its entries as they were stored, and where it ends in the journal.
    ///
    /// The durable catalog needs none of the next `free_bytes` of the ring.
    pub async fn store(&mut self, plan: Plan, free_bytes: u64) -> io::Result<(Vec<Queued>, u64)> {
        let journal = self.journal.clone();
        let syncs_names = plan.syncs_names;
        let ahead = Ahead { head: self.head, blank_until: self.blank_until, free_until: self.head + free_bytes };
        // Most rounds need one sync, and then one trip to a disk thread.
        let write = move |files: &Files| {
            let staged = stage(files, &journal, plan, ahead)?;
            if !staged.needs_early_syncs() {
                staged.commit(files, &journal)?;
            }
            io::Result::Ok(staged)
        };
        let mut staged = self.files.blocking(write).await?;
        if staged.needs_early_syncs() {
            self.store_early(&mut staged, syncs_names).await?;
            let journal = self.journal.clone();
            staged = self.files.blocking(move |files| staged.commit(files, &journal).map(|()| staged)).await?;
        }
        self.head = staged.round.header.end();
        self.blank_until = staged.blanks_to.unwrap_or(self.blank_until);
        Ok((staged.queued, self.head))
    }

    /// Stores, side by side, all that a round's header will vouch for.
    async fn store_early(&self, staged: &mut Staged, syncs_names: bool) -> io::Result<()> {
        let copies = mem::take(&mut staged.bypassed).into_iter().map(|(segment, bypass)| {
            self.files.blocking(move |files| bypass.write().and_then(|()| files.sync_copy(segment, &*bypass.file)))
        });
        let names = syncs_names.then(|| self.files.blocking(|files| files.sync_dir(files::DIRECTORY)));
        let journal = self.journal.clone();
        let body = (!staged.is_over_blanks).then(|| {
            let position = staged.round.header.position + SECTOR;
            let body = staged.round.bytes.slice(SECTOR as usize..);
            let blanks_to = staged.blanks_to;
            self.files.blocking(move |files| {
                journal.write_with_blanks(position, &body, blanks_to)?;
                journal.sync(files)
            })
        });
        try_join3(try_join_all(copies), try_join_all(names), try_join_all(body)).await.map(drop)
    }

    /// Puts a stamp at the head of whatever file has the journal's name now, or of a new one.
    pub async fn begin_again(&mut self) -> io::Result<()> {
        let ring = self.journal.ring;
        let head = self.head;
        self.journal = self.files.blocking(move |files| Journal::begin(files, ring, head)).await?;
        self.blank_until = head;
        Ok(())
    }

    /// Lets the stamp say that the last round was synced, so that damage to it is not mistaken for a torn write.
    /// It needs no sync of its own: either stamp is true.
    pub async fn confirm_last_round(&self) -> io::Result<()> {
        let journal = self.journal.clone();
        let head = self.head;
        self.files.blocking(move |_| journal.write(head, &journal.ring.stamp(head, head))).await
    }
}

/// The part of the ring that a round is about to be written to.
#[derive(Clone, Copy)]
struct Ahead {
    head: u64,
    blank_until: u64,
    free_until: u64,
}

impl Ahead {
    /// How far to blank along with a round whose stamp ends at `end`, so that one of twice its size would fit next.
    fn blank_after(self, end: u64, capacity: u64) -> Option<u64> {
        let len = end - self.head;
        let wanted = end + BLANK_STEP.max(2 * len);
        if self.blank_until >= wanted || len > MAX_ROUND_TO_BLANK_AFTER {
            return None;
        }
        let step = (ROUNDS_PER_BLANK_STEP * len).clamp(BLANK_STEP, LONGEST_BLANK_STEP);
        let step = if end < capacity { LONGEST_BLANK_STEP } else { step };
        let free_until = self.free_until / SECTOR * SECTOR;
        Some((wanted + step).min(free_until)).filter(|&until| until > self.blank_until.max(end))
    }
}

fn stage(files: &Files, journal: &Journal, plan: Plan, ahead: Ahead) -> io::Result<Staged> {
    let mut queued = plan.queued;
    let mut bypassed = BTreeMap::new();
    for Queued { entry, frames, caching, .. } in &mut queued {
        if let Entry::Bypassed(extent) = *entry {
            match files.open(extent.segment)? {
                Some(file) => {
                    let empty = Bypass { file, caching: *caching, frames: Vec::new() };
                    let bypass = bypassed.entry(extent.segment).or_insert(empty);
                    bypass.frames.push((extent.from.position..extent.to.position, frames.clone()));
                }
                // The file has vanished. The frames go through the journal, and the flush will notice the loss.
                None => *entry = Entry::Write(extent),
            }
        }
    }

    let entries: Vec<Entry> = queued.iter().map(|queued| queued.entry).collect();
    let mut carried: Vec<_> =
        queued.iter_mut().filter(|it| it.entry.frames_len() > 0).map(|it| &mut it.frames).collect();
    let round = journal.ring.round(ahead.head, &entries, carried.iter().map(|frames| &**frames));
    // Readers are served from the round's own copy, which frees the buffers that the frames came in.
    let mut copied = round.frames();
    carried.iter_mut().for_each(|frames| **frames = copied.split_to(frames.len()));

    let end = round.header.end() + SECTOR;
    assert!(end <= ahead.free_until, "a round to {end} would overwrite what is needed from {}", ahead.free_until);
    let is_over_blanks = end <= ahead.blank_until;
    let blanks_to = ahead.blank_after(end, journal.ring.capacity);
    Ok(Staged { queued, round, bypassed, is_over_blanks, blanks_to })
}
