//! The handles through which one run uses a simulated disk, and where its armed faults strike.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
    time::Duration,
};

use parking_lot::MutexGuard;
use rand::RngExt;
use rustix::io::Errno;

use super::{SimDisk, State, contents::Luck, names::Inode};
use crate::disk::{Disk, File, Space};

/// A capacity from which no test comes near to filling the disk, so that writes need not add up what is used.
const BOUNDLESS: u64 = 1 << 36;

#[derive(Clone)]
pub(super) struct Mount {
    pub disk: SimDisk,
    /// `None` for a test's own view.
    pub number: Option<u64>,
}

struct Handle {
    mount: Mount,
    inode: Inode,
    /// The name under which the file was opened.
    path: String,
}

impl Mount {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        let state = self.disk.0.lock();
        match self.number {
            Some(number) if number != state.mount => Err(gone()),
            _ => Ok(state),
        }
    }

    /// Makes a change that reaches only the cache. If the power fails during it, it may land all the same.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> io::Result<T>) -> io::Result<T> {
        let mut state = self.state()?;
        let outcome = change(&mut state);
        self.count_change(&mut state)?;
        outcome
    }

    /// Starts a sync. If the power fails during it, it does no better than no sync.
    fn start_sync(&self) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state()?;
        self.count_change(&mut state)?;
        state.counts.syncs += u64::from(self.is_run());
        Ok(state)
    }

    fn count_change(&self, state: &mut State) -> io::Result<()> {
        if self.is_run() {
            state.counts.changes += 1;
            if state.changes_until_power_cut == Some(0) {
                state.power_cut(None);
                return Err(gone());
            }
            state.changes_until_power_cut = state.changes_until_power_cut.map(|left| left - 1);
        }
        Ok(())
    }

    fn is_run(&self) -> bool {
        self.number.is_some()
    }

    fn handle(&self, inode: Inode, path: &str) -> Arc<dyn File> {
        Arc::new(Handle { mount: self.clone(), inode, path: path.to_owned() })
    }
}

impl Disk for Mount {
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.handle(self.state()?.names.file(path)?, path))
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.handle(self.change(|state| state.names.create(path))?, path))
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        self.change(|state| state.names.create_dir(path))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        self.state()?.names.list(dir)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.change(|state| state.names.rename(from, to))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.change(|state| state.names.remove(path))
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.start_sync()?.names.sync(dir)
    }

    fn space(&self) -> io::Result<Space> {
        let state = self.state()?;
        Ok(Space { free: state.capacity.saturating_sub(state.used()), total: state.capacity })
    }

    /// Every read counts as one that the cache could not serve.
    fn fetched_by_thread(&self) -> u64 {
        self.disk.0.lock().counts.read
    }

    fn simulated_delay(&self) -> Option<Duration> {
        Some(self.disk.0.lock().delay())
    }
}

impl Handle {
    /// Whether an armed fault is meant for this file. It strikes once.
    fn struck_by(&self, fault: &mut Option<String>) -> bool {
        fault.take_if(|prefix| self.mount.is_run() && self.path.starts_with(prefix.as_str())).is_some()
    }

    /// How long the file may become, if it wants to be `size`.
    fn limit(&self, state: &State, size: u64) -> u64 {
        let now = self.inode.lock().bytes().len() as u64;
        if size <= now || state.capacity >= BOUNDLESS || !self.mount.is_run() {
            return size;
        }
        size.min(now + state.capacity.saturating_sub(state.used()))
    }
}

impl File for Handle {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let mut state = self.mount.state()?;
        if !buffer.is_empty() {
            let span = position as usize..(position as usize).saturating_add(buffer.len());
            buffer.copy_from_slice(self.inode.lock().bytes().get(span).ok_or(ErrorKind::UnexpectedEof)?);
        }
        if self.mount.is_run() {
            state.counts.read += buffer.len() as u64;
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.mount.change(|state| {
            let fits = self.limit(state, position + bytes.len() as u64).saturating_sub(position) as usize;
            let (stored, outcome) = if self.struck_by(&mut state.failing_write) {
                (state.random.random_range(0..=fits), Err(Errno::IO.into()))
            } else if fits < bytes.len() {
                (fits, Err(Errno::NOSPC.into()))
            } else {
                (fits, Ok(()))
            };
            self.inode.lock().write(&bytes[..stored], position as usize);
            if self.mount.is_run() {
                state.counts.written += stored as u64;
            }
            outcome
        })
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.mount.start_sync()?;
        if self.struck_by(&mut state.failing_sync) {
            let luck = if state.random.random() { Luck::Nothing } else { Luck::Half };
            self.inode.lock().sync(luck, &mut state.random);
            return Err(Errno::IO.into());
        }
        self.inode.lock().sync(Luck::Everything, &mut state.random);
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        let _state = self.mount.state()?;
        Ok(self.inode.lock().bytes().len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.mount.change(|state| {
            if self.limit(state, size) < size {
                return Err(Errno::NOSPC.into());
            }
            self.inode.lock().resize(size as usize);
            Ok(())
        })
    }
}

fn gone() -> io::Error {
    io::Error::other("the run that mounted this simulated disk is over")
}
