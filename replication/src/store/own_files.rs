//! Scrubs the catalog and the journal, which nothing else reads until the next start.
//!
//! While the node runs, all that they say is in its memory too. So damage to either is mended by a checkpoint, needs no
//! other node, and makes no copy suspect. A false alarm costs no more than that checkpoint.

use std::{io, sync::Arc};

use tokio::time::{Instant, sleep};

use super::{
    Inner, Store,
    catalog::{self, Catalog, OnBase},
    copy::Slice,
    entry::Entry,
    files::Files,
    journal::{self, Journal, Ring, SECTOR},
    read::SCAN_BYTES,
};

/// The fewest steps of the scrubber from one pass over these files to the next.
const STEPS_PER_PASS: u64 = 5;
/// Over time, these files take no more than the scrubber's budget divided by this.
const BUDGET_DIVISOR: u64 = 4;

pub(super) struct OwnFiles {
    store: Arc<Inner>,
    steps_until_pass: u64,
    /// The intake as of the durable catalog, at the last pass.
    checkpointed: u64,
}

impl OwnFiles {
    pub fn new(store: &Store) -> Self {
        Self { store: store.0.clone(), steps_until_pass: 1, checkpointed: store.0.checkpointed_intake() }
    }

    /// Makes a pass if one is due. Returns the bytes that it verified.
    pub async fn step(&mut self, budget: u64) -> u64 {
        self.steps_until_pass -= 1;
        if self.steps_until_pass > 0 {
            return 0;
        }
        let verified = self.pass().await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot scrub the catalog and the journal just now");
            0
        });
        self.steps_until_pass = STEPS_PER_PASS.max(verified * BUDGET_DIVISOR / budget.max(1));
        verified
    }

    async fn pass(&mut self) -> io::Result<u64> {
        let checkpointed = self.store.checkpointed_intake();
        let is_under_load = std::mem::replace(&mut self.checkpointed, checkpointed) != checkpointed;
        let Some((ring, start, catalog_bytes)) = self.on_disk(read_catalog).await? else {
            self.found_damage(catalog::PATH);
            self.store.state.lock().is_catalog_damaged = true;
            self.store.wants_checkpoint.notify_one();
            return Ok(0);
        };
        let head = self.store.state.lock().head;
        // Under load, a checkpoint frees these rounds before the next pass, and to read them would only slow the writes.
        let from = if is_under_load { head } else { start };
        // It is opened by name, because the writer's handle goes on working after the name is gone.
        let is_intact = match self.on_disk(move |files| Journal::open(files, ring)).await? {
            Some(journal) => self.has_rounds(&journal, from, head).await? && self.has_stamp(journal).await?,
            None => false,
        };
        // After a checkpoint, the rounds that were being read may have been overwritten with good reason.
        if !is_intact && self.store.checkpointed_intake() == checkpointed {
            self.found_damage(journal::PATH);
            self.store.state.lock().is_journal_damaged = true;
            self.store.queued.notify_one();
        }
        Ok(catalog_bytes + head.saturating_sub(from))
    }

    async fn has_rounds(&self, journal: &Journal, mut from: u64, until: u64) -> io::Result<bool> {
        while from < until {
            let journal = journal.clone();
            let step_end = until.min(from + SCAN_BYTES as u64);
            let verify = move |_: &Files| Ok(verify_rounds(&journal, from, step_end).unwrap_or_default());
            let Some(reached) = self.on_disk(verify).await? else { return Ok(false) };
            let pause = self.store.throttle.lock().charge(reached - from, Instant::now());
            sleep(pause).await;
            from = reached;
        }
        Ok(true)
    }

    /// A stamp that a round is overwriting counts as good.
    async fn has_stamp(&self, journal: Journal) -> io::Result<bool> {
        let synced = self.store.progress.borrow().synced;
        let is_at_rest = || self.store.state.lock().queued_entries == synced;
        if !is_at_rest() {
            return Ok(true);
        }
        let head = self.store.state.lock().head;
        let read = move |_: &Files| {
            journal.forget(head..head + SECTOR);
            Ok(journal.read(head, SECTOR as usize).and_then(|sector| journal.directory(head, &sector)))
        };
        Ok(matches!(self.on_disk(read).await?, Ok(Some(_))) || !is_at_rest())
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.store.stopwatch.time(self.store.files.blocking(work)).await
    }

    fn found_damage(&self, file: &str) {
        tracing::error!(file, "found damage; the file will be written again from memory");
        self.store.repairs.increment(1);
    }
}

/// The journal's ring, where a start would begin to read it, and the size of the catalog and its base. `None` unless both
/// halves of each are good.
fn read_catalog(files: &Files) -> io::Result<Option<(Ring, u64, u64)>> {
    let has_equal_halves = |file: &Vec<u8>| file[..file.len() / 2] == file[file.len() / 2..];
    let Some(file) = files.disk.read_afresh(catalog::PATH)?.filter(has_equal_halves) else { return Ok(None) };
    let Ok(Catalog { replay: Some((ring, start)), base, .. }) = Catalog::decode(&file) else { return Ok(None) };
    let Some(OnBase { generation, .. }) = base else { return Ok(Some((ring, start, file.len() as u64))) };
    let base = files.disk.read_afresh(&catalog::base_path(generation))?.filter(has_equal_halves);
    let base = base.filter(|base| catalog::decode_base(base, generation).is_some());
    Ok(base.map(|base| (ring, start, (file.len() + base.len()) as u64)))
}

/// Verifies the rounds that start in `from..until`. Returns where the last one ends, or `None` if one is damaged.
fn verify_rounds(journal: &Journal, mut from: u64, until: u64) -> io::Result<Option<u64>> {
    journal.forget(from..until);
    while from < until {
        let sector = journal.read(from, SECTOR as usize)?;
        let Some((header, entries)) = journal.directory(from, &sector)? else { return Ok(None) };
        let mut frames = journal.frames(header)?;
        let mut is_intact = |entry: &Entry| match entry {
            Entry::Write(extent) => Slice::whole(extent.segment, extent.from, &frames.split_to(extent.len())).is_some(),
            Entry::Fence { .. } | Entry::Delete { .. } | Entry::Bypassed(_) => true,
        };
        if header.is_stamp() || !entries.iter().all(&mut is_intact) {
            return Ok(None);
        }
        from = header.end();
    }
    Ok(Some(from))
}
