//! The data directory and its files, as the system has them.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use rustix::{
    buffer::spare_capacity,
    io::{pread, retry_on_intr},
};

use super::{Disk, File, Space, direct::Direct, write_each};

/// A real data directory, locked against other processes for as long as this value lives.
pub struct Directory {
    root: PathBuf,
    _lock: fs::File,
}

impl Directory {
    /// Creates `root` if need be, and locks it. Fails with [`ErrorKind::WouldBlock`] if it is locked already.
    pub fn lock(root: &Path) -> io::Result<Self> {
        // It will hold records and the hashes of passwords, which are not for other users of the machine.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(root)?;
        let root = root.canonicalize()?;
        // The directory may be new, and every acknowledgement depends on its name surviving a power cut. An ancestor
        // that cannot be opened is not one that this process made.
        for ancestor in root.ancestors().skip(1).filter_map(|path| fs::File::open(path).ok()) {
            match ancestor.sync_all() {
                Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem) => {}
                synced => synced?,
            }
        }
        let lock = fs::File::open(&root)?;
        lock.try_lock()?;
        Ok(Self { root, _lock: lock })
    }

    fn file(&self, path: &str, fresh: bool) -> io::Result<Arc<dyn File>> {
        let file = fs::File::options().read(true).write(true).create(fresh).truncate(fresh).open(self.root.join(path));
        Ok(Arc::new(Opened { file: file?, direct: OnceLock::new() }))
    }
}

impl Disk for Directory {
    fn path(&self) -> Option<&Path> {
        Some(&self.root)
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.file(path, false)
    }

    fn create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.file(path, true)
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        fs::create_dir_all(self.root.join(path))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        let names = fs::read_dir(self.root.join(dir))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        let mut names = names.collect::<io::Result<Vec<String>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        fs::remove_file(self.root.join(path))
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        fs::File::open(self.root.join(dir))?.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::statvfs(&self.root)?;
        Ok(Space { free: stats.f_bavail * stats.f_frsize, total: stats.f_blocks * stats.f_frsize })
    }

    #[cfg(target_os = "linux")]
    fn fetched_by_thread(&self) -> u64 {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap_or_default();
        counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse().ok()).unwrap_or(0)
    }
}

struct Opened {
    file: fs::File,
    /// Only a file that is written past the cache pays for a second descriptor.
    direct: OnceLock<Option<Direct>>,
}

impl File for Opened {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    /// Zeroing the buffer first would take almost as long as reading a cached file into it.
    fn read_up_to(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = position + bytes.len() as u64;
            if retry_on_intr(|| pread(&self.file, spare_capacity(&mut bytes), at))? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn write_uncached(&self, pieces: &[&[u8]], position: u64) -> io::Result<()> {
        let direct = self.direct.get_or_init(|| Direct::reopen(&self.file));
        match direct.as_ref().map(|direct| direct.write(&self.file, pieces, position)) {
            // A file system that offers direct writes may still refuse one, and that says nothing of the disk.
            Some(Err(refusal)) if refusal.kind() == ErrorKind::InvalidInput => write_each(self, pieces, position),
            Some(outcome) => outcome,
            None => write_each(self, pieces, position),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn shed(&self, len: u64) -> bool {
        let metadata = self.file.metadata();
        metadata.is_ok_and(|file| file.nlink() == 0 && file.len() > len && self.resize(file.len() - len).is_ok())
    }

    #[cfg(target_os = "linux")]
    fn release(&self, position: u64, len: u64) {
        // With no length, the advice would reach to the end of the file.
        if let Some(len) = std::num::NonZero::new(len) {
            _ = rustix::fs::fadvise(&self.file, position, Some(len), rustix::fs::Advice::DontNeed);
        }
    }
}
