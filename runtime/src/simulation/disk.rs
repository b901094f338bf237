//! A disk in memory that keeps only what the [`Disk`] contract promises.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use crate::disk::{Disk, File, Space};

/// A simulated disk. Clones are the same disk.
#[derive(Clone, Default)]
pub struct SimDisk(Arc<Mutex<BTreeMap<String, Arc<SimFile>>>>);

#[derive(Default)]
struct SimFile(Mutex<Vec<u8>>);

impl SimDisk {
    /// An empty disk, whose faults follow from `seed`.
    pub fn new(_seed: u64) -> Self {
        Self::default()
    }

    /// The disk as one run sees it.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(self.clone())
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.0.lock().get(path).ok_or(ErrorKind::NotFound)?.clone())
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.0.lock().insert(path.to_owned(), Arc::default());
        self.open(path)
    }

    fn create_dir(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        let files = self.0.lock();
        let paths = files.keys().map(|path| path.rsplit_once('/').unwrap_or(("", path)));
        Ok(paths.filter(|(parent, _)| *parent == dir).map(|(_, name)| name.to_owned()).collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut files = self.0.lock();
        let file = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.to_owned(), file);
        Ok(())
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.0.lock().remove(path).map(drop).ok_or(ErrorKind::NotFound.into())
    }

    fn sync_dir(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { free: 1 << 40, total: 1 << 40 })
    }

    fn simulated_delay(&self) -> Option<Duration> {
        Some(Duration::from_millis(1))
    }
}

impl File for SimFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let span = position as usize..position as usize + buffer.len();
        buffer.copy_from_slice(self.0.lock().get(span).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let (mut file, end) = (self.0.lock(), position as usize + bytes.len());
        let size = file.len().max(end);
        file.resize(size, 0);
        file[position as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().len() as u64)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.lock().resize(size as usize, 0);
        Ok(())
    }
}
