//! Puts one round on the disk.
//!
//! Invariant: frames that bypass the journal are written before the round that names them, so a process that is killed
//! leaves no entry without its frames. All syncs then run side by side, and the round counts only if each succeeds.

use std::{collections::BTreeMap, io, sync::Arc};

use futures::future::try_join_all;
use rangelog_protocol::SegmentRef;
use rangelog_runtime::{Runtime, disk::File};

use super::{
    Inner,
    files::{self, Files},
    journal::{Entry, Journal},
    state::{Plan, Queued},
};

pub(super) struct Rounds {
    runtime: Runtime,
    files: Arc<Files>,
    journal: Journal,
    head: u64,
    filled: u64,
}

/// A round that has been written.
struct Written {
    queued: Vec<Queued>,
    head: u64,
    filled: u64,
    /// The files that frames went straight to. With none, the round has been synced too.
    bypassed: BTreeMap<SegmentRef, Arc<dyn File>>,
}

impl Rounds {
    pub fn new(store: &Inner, journal: Journal) -> Self {
        Self { runtime: store.runtime.clone(), files: store.files.clone(), journal, head: 0, filled: 0 }
    }

    /// Writes and syncs a round. Returns its entries as they were stored, and where it ends in the journal.
    pub async fn store(&mut self, plan: Plan) -> io::Result<(Vec<Queued>, u64)> {
        let (files, journal, head, filled) = (self.files.clone(), self.journal.clone(), self.head, self.filled);
        let syncs_names = plan.syncs_names;
        let written = self.runtime.blocking(move || write(&files, &journal, plan, head, filled)).await?;
        if !written.bypassed.is_empty() {
            let journal = self.journal.clone();
            let rest = self.sync(move |files| {
                journal.sync(files)?;
                if syncs_names { files.sync_dir(files::DIRECTORY) } else { Ok(()) }
            });
            let copies = written.bypassed.into_iter();
            let copies = copies.map(|(segment, file)| self.sync(move |files| files.sync_copy(segment, &*file)));
            futures::future::try_join(try_join_all(copies), rest).await?;
        }
        (self.head, self.filled) = (written.head, written.filled);
        Ok((written.queued, written.head))
    }

    async fn sync(&self, sync: impl FnOnce(&Files) -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let files = self.files.clone();
        self.runtime.blocking(move || sync(&files)).await
    }

    /// Lets the stamp say that the last round was synced, so that damage to it is not mistaken for a torn write.
    /// It needs no sync of its own: either stamp is true.
    pub async fn confirm_last_round(&self) -> io::Result<()> {
        let (journal, head) = (self.journal.clone(), self.head);
        self.runtime.blocking(move || journal.write(head, &journal.ring.stamp(head, head))).await
    }
}

fn write(files: &Files, journal: &Journal, plan: Plan, head: u64, filled: u64) -> io::Result<Written> {
    let (mut queued, mut bypassed) = (plan.queued, BTreeMap::new());
    for Queued { entry, frames } in &mut queued {
        if let Entry::Filed(extent) = *entry {
            match files.write_through(extent.segment, extent.from.position, frames)? {
                Some(file) => {
                    // Writing to memory that has just been given back takes a fraction of the time of fresh memory.
                    let old = files::left_behind(extent.from.position, extent.to.position);
                    if !old.is_empty() && !plan.cached.contains(&extent.segment) {
                        file.release(old.start, old.end - old.start);
                    }
                    bypassed.insert(extent.segment, file);
                }
                // The flush will notice that the file has vanished.
                None => *entry = Entry::Write(extent),
            }
        }
    }

    let entries: Vec<Entry> = queued.iter().map(|queued| queued.entry).collect();
    let mut carried: Vec<_> =
        queued.iter_mut().filter(|it| it.entry.frames_len() > 0).map(|it| &mut it.frames).collect();
    let round = journal.ring.round(head, &entries, carried.iter().map(|frames| &**frames));
    // The copy frees the buffers that the frames came in, and is what readers are served from.
    let mut copied = round.frames();
    carried.iter_mut().for_each(|frames| **frames = copied.split_to(frames.len()));

    let filled = journal.fill_ahead(&round, filled)?;
    journal.write_round(&round)?;
    if bypassed.is_empty() {
        journal.sync(files)?;
    }
    Ok(Written { queued, head: round.header.end(), filled, bypassed })
}
