//! Puts one round on the disk.
//!
//! Invariant: no power cut can leave a round that looks like an acknowledged one with damage in it (R4).
//!
//! - A round that lies wholly over synced blanks is written and synced at once. If it is torn, a blank is left in it.
//! - Of any other round, all but the first sector is synced first. Until that sector follows, the old stamp stands.
//! - Frames that bypass the journal are synced before the round that names them is written.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use futures::future::{try_join_all, try_join3};
use rangelog_peer::SegmentRef;
use rangelog_runtime::disk::File;

use super::{
    entry::Entry,
    files::{self, Files},
    journal::{Journal, Round, SECTOR},
    state::{Plan, Queued},
};

/// Blanks double what the journal writes. After a round that is larger, that would cost more than a second sync does.
const MAX_ROUND_TO_BLANK_AFTER: u64 = 256 << 10;
/// The least that is kept blank ahead of the rounds, and the step in which more is added.
const BLANK_STEP: u64 = 32 << 10;
/// A sync is several times slower if the file system must allocate blocks, so the first lap takes fewer, longer steps.
const FIRST_LAP_BLANK_STEP: u64 = 1 << 20;

pub(super) struct Rounds {
    files: Arc<Files>,
    journal: Journal,
    head: u64,
    /// The sectors between the stamp and this position are blank, and synced.
    blank_until: u64,
}

/// A round before its header is written. All that must be synced ahead of the header has been written.
struct Staged {
    queued: Vec<Queued>,
    round: Round,
    /// The files that frames went straight to.
    bypassed: BTreeMap<SegmentRef, Arc<dyn File>>,
    is_over_blanks: bool,
    /// What is to be made blank for the rounds after it.
    blanks: Range<u64>,
}

impl Staged {
    fn needs_early_syncs(&self) -> bool {
        !self.is_over_blanks || !self.bypassed.is_empty()
    }

    fn commit(&self, files: &Files, journal: &Journal) -> io::Result<()> {
        let Round { header, bytes } = &self.round;
        journal.write(header.position, if self.is_over_blanks { bytes } else { &bytes[..SECTOR as usize] })?;
        journal.write_blanks(self.blanks.clone())?;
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
            self.sync_early(&staged, syncs_names).await?;
            let journal = self.journal.clone();
            staged = self.files.blocking(move |files| staged.commit(files, &journal).map(|()| staged)).await?;
        }
        self.head = staged.round.header.end();
        self.blank_until = staged.blanks.end;
        Ok((staged.queued, self.head))
    }

    /// Syncs, side by side, all that a round's header will vouch for.
    async fn sync_early(&self, staged: &Staged, syncs_names: bool) -> io::Result<()> {
        let copies = staged.bypassed.clone().into_iter();
        let copies = copies.map(|(segment, file)| self.files.blocking(move |files| files.sync_copy(segment, &*file)));
        let names = syncs_names.then(|| self.files.blocking(|files| files.sync_dir(files::DIRECTORY)));
        let journal = self.journal.clone();
        let body = (!staged.is_over_blanks).then(|| self.files.blocking(move |files| journal.sync(files)));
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
    /// What to make blank along with a round whose stamp ends at `end`, so that one of twice its size would fit next.
    fn blanks_after(self, end: u64, capacity: u64) -> Range<u64> {
        let len = end - self.head;
        let from = self.blank_until.max(end);
        let wanted = end + BLANK_STEP.max(2 * len);
        if from >= wanted || len > MAX_ROUND_TO_BLANK_AFTER {
            return from..from;
        }
        let step = if end < capacity { FIRST_LAP_BLANK_STEP } else { BLANK_STEP };
        let free_until = self.free_until / SECTOR * SECTOR;
        from..(wanted + step).min(free_until).max(from)
    }
}

fn stage(files: &Files, journal: &Journal, plan: Plan, ahead: Ahead) -> io::Result<Staged> {
    let mut queued = plan.queued;
    let mut bypassed = BTreeMap::new();
    for Queued { entry, frames, .. } in &mut queued {
        if let Entry::Bypassed(extent) = *entry {
            match files.write_through(extent.segment, extent.from.position, frames)? {
                Some(file) => {
                    // Writing to memory that has just been given back takes a fraction of the time of fresh memory.
                    let old = files::left_behind(extent.from.position, extent.to.position);
                    if !old.is_empty() && !plan.cached.contains(&extent.segment) {
                        file.release(old.start, old.end - old.start);
                    }
                    bypassed.insert(extent.segment, file);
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
    // Readers are served from the round's own buffer, which frees the buffers that the frames came in.
    let mut copied = round.frames();
    carried.iter_mut().for_each(|frames| **frames = copied.split_to(frames.len()));

    let end = round.header.end() + SECTOR;
    assert!(end <= ahead.free_until, "a round to {end} would overwrite what is needed from {}", ahead.free_until);
    let is_over_blanks = end <= ahead.blank_until;
    if !is_over_blanks {
        journal.write(ahead.head + SECTOR, &round.bytes[SECTOR as usize..])?;
    }
    let blanks = ahead.blanks_after(end, journal.ring.capacity);
    Ok(Staged { queued, round, bypassed, is_over_blanks, blanks })
}
