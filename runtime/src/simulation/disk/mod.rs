//! A disk in memory that keeps only what the [`Disk`] contract promises, and fails in the ways that real ones do.

mod contents;
mod mount;
mod names;
#[cfg(test)]
mod tests;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use tokio::time::Instant;

use self::{contents::Luck, mount::Mount, names::Names};
use crate::disk::Disk;

/// A simulated disk. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk(Arc<Mutex<State>>);

struct State {
    names: Names,
    random: StdRng,
    /// The mount whose handles work.
    mount: u64,
    capacity: u64,
    latency: RangeInclusive<Duration>,
    /// A stall is timed from the next piece of work, because only that runs on the clock of the node.
    next_stall: Option<Duration>,
    stalled_until: Option<Instant>,
    changes_until_power_cut: Option<u64>,
    lost_power: bool,
    /// Prefixes of the paths whose next write, and next sync, will fail.
    failing_write: Option<String>,
    failing_sync: Option<String>,
    counts: Counts,
}

/// The files of a disk at one moment.
pub struct Snapshot(Vec<(String, Vec<u8>)>);

/// What a disk has been asked to do, over all its mounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Operations that change something: writes, resizes, syncs, creations, renames and removals.
    pub changes: u64,
    /// Syncs of files and directories.
    pub syncs: u64,
    /// Bytes written.
    pub written: u64,
    /// Bytes read.
    pub read: u64,
}

impl SimDisk {
    /// An empty disk of one TiB, on which work takes a millisecond. Its faults follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            names: Names::default(),
            random: StdRng::seed_from_u64(seed),
            mount: 0,
            capacity: 1 << 40,
            latency: Duration::from_millis(1)..=Duration::from_millis(1),
            next_stall: None,
            stalled_until: None,
            changes_until_power_cut: None,
            lost_power: false,
            failing_write: None,
            failing_sync: None,
            counts: Counts::default(),
        })))
    }

    /// The disk as one run sees it. Any earlier run is taken to have crashed.
    pub fn mount(&self) -> Arc<dyn Disk> {
        let mut state = self.0.lock();
        state.unmount();
        state.lost_power = false;
        Arc::new(Mount { disk: self.clone(), number: Some(state.mount) })
    }

    /// The disk as a test sees it: this view ends no run, meets no fault and is not counted.
    pub fn inspect(&self) -> Arc<dyn Disk> {
        Arc::new(Mount { disk: self.clone(), number: None })
    }

    /// The process dies. Its handles stop working; what it did not sync stays in the page cache, still unsynced.
    pub fn crash(&self) {
        self.0.lock().unmount();
    }

    /// The power fails. Of what was not synced, each sector, length and name may land or not.
    pub fn power_cut(&self) {
        self.0.lock().power_cut(None);
    }

    /// The power fails, and nothing lands that was not synced.
    pub fn power_cut_losing_all(&self) {
        self.0.lock().power_cut(Some(Luck::Nothing));
    }

    /// Lets `changes` more changes succeed, and cuts the power in the middle of the next, which fails. A crash disarms it.
    pub fn power_cut_after(&self, changes: u64) {
        self.0.lock().changes_until_power_cut = Some(changes);
    }

    /// Whether the power has failed since the last mount.
    pub fn lost_power(&self) -> bool {
        self.0.lock().lost_power
    }

    /// The next write to a path that starts with `prefix` stores only a part of its bytes, and fails.
    pub fn fail_next_write(&self, prefix: &str) {
        self.0.lock().failing_write = Some(prefix.to_owned());
    }

    /// The next sync of a file whose path starts with `prefix` fails as it does on Linux: the sectors that missed the
    /// disk stay readable until the power fails, but count as clean, so that a later sync succeeds without them.
    pub fn fail_next_sync(&self, prefix: &str) {
        self.0.lock().failing_sync = Some(prefix.to_owned());
    }

    /// Calls off every fault that has yet to strike.
    pub fn disarm(&self) {
        let mut state = self.0.lock();
        state.failing_write = None;
        state.failing_sync = None;
        state.changes_until_power_cut = None;
        state.next_stall = None;
    }

    /// Flips a bit of the byte at `position`, on the disk and in the cache. Panics if there is no such byte.
    pub fn flip_bit(&self, path: &str, position: u64) {
        let mut state = self.0.lock();
        let bit = state.random.random_range(0..8);
        state.names.file(path).expect("a file to damage").lock().flip(position as usize, bit);
    }

    /// Flips a bit in one of the files whose paths start with `prefix`, and says where. `None` if all are empty.
    pub fn flip_random_bit(&self, prefix: &str) -> Option<(String, u64)> {
        let files = self.files().into_iter().filter(|(path, size)| path.starts_with(prefix) && *size > 0);
        let (path, size) = files.choose(&mut self.0.lock().random)?;
        let position = self.0.lock().random.random_range(0..size);
        self.flip_bit(&path, position);
        Some((path, position))
    }

    /// Makes a file vanish for good, whatever is synced later.
    pub fn lose_file(&self, path: &str) {
        self.0.lock().names.lose(path);
    }

    /// Puts an empty disk in this one's place.
    pub fn wipe(&self) {
        let mut state = self.0.lock();
        state.unmount();
        state.names = Names::default();
    }

    /// A copy of every file as it reads now, such as a backup or a file system's snapshot holds.
    pub fn snapshot(&self) -> Snapshot {
        let state = self.0.lock();
        Snapshot(state.names.files().map(|(path, file)| (path.to_owned(), file.lock().bytes().to_vec())).collect())
    }

    /// Puts a disk with the files of `snapshot` in this one's place.
    pub fn restore(&self, snapshot: &Snapshot) {
        self.wipe();
        let disk = self.inspect();
        for (path, bytes) in &snapshot.0 {
            let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
            let restored = disk.create_dir(folder).and_then(|()| disk.replace(path, bytes));
            restored.and_then(|()| disk.sync_dir("")).expect("a test's view of the disk meets no fault");
        }
    }

    /// Sets how many bytes fit. A write that would pass the limit stores what fits, and fails.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity = bytes;
    }

    /// Sets the bounds of how long each piece of work takes.
    pub fn set_latency(&self, latency: RangeInclusive<Duration>) {
        self.0.lock().latency = latency;
    }

    /// Holds up the next piece of work, and all that follows it, for `duration`.
    pub fn stall(&self, duration: Duration) {
        self.0.lock().next_stall = Some(duration);
    }

    /// The path and size of every file, sorted.
    pub fn files(&self) -> Vec<(String, u64)> {
        self.0.lock().names.files().map(|(path, file)| (path.to_owned(), file.lock().bytes().len() as u64)).collect()
    }

    /// The size of all files together.
    pub fn used(&self) -> u64 {
        self.0.lock().used()
    }

    /// What the disk has been asked to do so far.
    pub fn counts(&self) -> Counts {
        self.0.lock().counts
    }
}

impl State {
    fn unmount(&mut self) {
        self.mount += 1;
        self.stalled_until = None;
        self.changes_until_power_cut = None;
    }

    fn power_cut(&mut self, luck: Option<Luck>) {
        self.unmount();
        self.lost_power = true;
        let draw = |random: &mut StdRng| luck.unwrap_or_else(|| Luck::draw(random));
        self.names.power_cut(draw(&mut self.random), &mut self.random);
        for (_, file) in self.names.files() {
            file.lock().power_cut(draw(&mut self.random), &mut self.random);
        }
    }

    fn used(&self) -> u64 {
        self.names.files().map(|(_, file)| file.lock().bytes().len() as u64).sum()
    }

    fn delay(&mut self) -> Duration {
        let now = Instant::now();
        if let Some(stall) = self.next_stall.take() {
            self.stalled_until = Some(now + stall);
        }
        self.stalled_until.map_or(Duration::ZERO, |until| until - now) + self.random.random_range(self.latency.clone())
    }
}
