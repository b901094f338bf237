//! The data directory of a real node: locked, and watched for failed writes.

use std::{
    io::{self, ErrorKind},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::anyhow;
use rangelog_runtime::disk::{Directory, Disk, File, Space};

/// Creates the directory if need be, and locks it.
pub(super) fn lock(path: &Path) -> anyhow::Result<Directory> {
    Directory::lock(path).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!(
            "the data directory {path:?} is locked by another process; \
             stop that node, or give this one a directory of its own with --data-dir"
        ),
        ErrorKind::AlreadyExists => anyhow!("{path:?} is not a directory; name a writable directory with --data-dir"),
        _ => anyhow!("cannot use {path:?} as the data directory: {error}; name a writable directory with --data-dir"),
    })
}

/// A disk or a file that remembers whether any change to it failed, whichever part of the node made it.
pub(super) struct Watched<T: ?Sized> {
    inner: Arc<T>,
    failed: Arc<AtomicBool>,
}

impl<T: ?Sized> Watched<T> {
    pub(super) fn new(inner: Arc<T>) -> Self {
        Self { inner, failed: Arc::default() }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// A missing file or permission is an answer from a working disk, and would be the same after a restart.
    fn note<R>(&self, outcome: io::Result<R>) -> io::Result<R> {
        let is_fault = |error: &io::Error| !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied);
        if outcome.as_ref().is_err_and(is_fault) {
            self.failed.store(true, Ordering::Relaxed);
        }
        outcome
    }

    fn watch(&self, file: Arc<dyn File>) -> Arc<dyn File> {
        Arc::new(Watched { inner: file, failed: self.failed.clone() })
    }
}

impl Disk for Watched<dyn Disk> {
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.inner.open(path).map(|file| self.watch(file))
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.note(self.inner.create(path)).map(|file| self.watch(file))
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        self.note(self.inner.create_dir(path))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        self.inner.list(dir)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.note(self.inner.rename(from, to))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.note(self.inner.remove(path))
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.note(self.inner.sync_dir(dir))
    }

    fn space(&self) -> io::Result<Space> {
        self.inner.space()
    }

    fn path(&self) -> Option<&Path> {
        self.inner.path()
    }

    fn fetched_by_thread(&self) -> u64 {
        self.inner.fetched_by_thread()
    }
}

impl File for Watched<dyn File> {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.inner.read_at(buffer, position)
    }

    fn read_up_to(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        self.inner.read_up_to(position, len)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.note(self.inner.write_at(bytes, position))
    }

    fn write_uncached(&self, pieces: &[&[u8]], position: u64) -> io::Result<()> {
        self.note(self.inner.write_uncached(pieces, position))
    }

    fn sync(&self) -> io::Result<()> {
        self.note(self.inner.sync())
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.note(self.inner.resize(size))
    }

    fn release(&self, position: u64, len: u64) {
        self.inner.release(position, len);
    }

    fn shed(&self, len: u64) -> bool {
        self.inner.shed(len)
    }
}
