//! A node's data directory. Paths are relative to it, with `/` between their parts. Every call blocks.
//!
//! Nothing is durable until it is synced: a file's bytes and length by [`File::sync`], and its name (after a create,
//! a rename or a removal) by [`Disk::sync_dir`]. A power cut may keep any part of the rest, sector by sector.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustix::{
    buffer::spare_capacity,
    io::{pread, retry_on_intr},
};

const LARGEST_PAGE: u64 = 64 << 10;

/// An open file.
pub trait File: Send + Sync {
    /// Fills `buffer` from `position`, or fails with [`ErrorKind::UnexpectedEof`].
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()>;

    /// Up to `len` bytes from `position`: fewer only where the file ends.
    fn read_up_to(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()?.saturating_sub(position).min(len as u64) as usize];
        self.read_at(&mut bytes, position).map(|()| bytes)
    }

    /// Writes all of `bytes` at `position`, growing the file if need be.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;

    /// Makes the file's bytes and length durable. After a failure, reads may show bytes that the disk does not hold.
    fn sync(&self) -> io::Result<()>;

    /// The file's length.
    fn size(&self) -> io::Result<u64>;

    /// Cuts the file, or extends it with zeros.
    fn resize(&self, size: u64) -> io::Result<()>;

    /// A hint that the system need not cache `len` bytes at `position`. It starts to write those that it has yet to,
    /// and drops the others. Nothing becomes durable by this, and a failure shows at the next sync.
    fn release(&self, _position: u64, _len: u64) {}

    /// Frees the last `len` bytes of a file that has been removed, and returns whether there are more to free so. A
    /// file that has a name, such as a backup's hard link, is left whole. What is left is freed when the file is closed.
    fn shed(&self, _len: u64) -> bool {
        false
    }
}

/// How much of a file system is in use.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// Bytes that this process may still write.
    pub free: u64,
    /// The file system's size in bytes.
    pub total: u64,
}

/// A data directory.
pub trait Disk: Send + Sync {
    /// Opens a file for reading and writing, or fails with [`ErrorKind::NotFound`].
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>>;

    /// Creates an empty file, in place of any that is there.
    fn create(&self, path: &str) -> io::Result<Arc<dyn File>>;

    /// Creates a directory, unless it exists.
    fn create_dir(&self, path: &str) -> io::Result<()>;

    /// The names in a directory, sorted. The data directory itself is `""`.
    fn list(&self, dir: &str) -> io::Result<Vec<String>>;

    /// Gives a file another name, in place of any file that has it.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Removes a file.
    fn remove(&self, path: &str) -> io::Result<()>;

    /// Makes the names in a directory durable.
    fn sync_dir(&self, dir: &str) -> io::Result<()>;

    /// The room that is left.
    fn space(&self) -> io::Result<Space>;

    /// Where the directory is, if it is a real one.
    fn path(&self) -> Option<&Path> {
        None
    }

    /// How many bytes the calling thread's reads have brought into the system's cache so far, or 0 if that is not known.
    fn fetched_by_thread(&self) -> u64 {
        0
    }

    /// For a simulated disk, how long the next piece of work is to take.
    fn simulated_delay(&self) -> Option<Duration> {
        None
    }

    /// A whole file, or `None` if there is none.
    fn read_whole(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = unless_missing(self.open(path))? else { return Ok(None) };
        let mut bytes = vec![0; file.size()? as usize];
        file.read_at(&mut bytes, 0)?;
        Ok(Some(bytes))
    }

    /// A whole file as the disk has it, and not the system's cache. `None` if there is none, or it cannot be read.
    fn read_afresh(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = unless_missing(self.open(path))? else { return Ok(None) };
        let size = file.size()?;
        // A page that is released only in part would stay cached.
        file.release(0, size.next_multiple_of(LARGEST_PAGE));
        Ok(file.read_up_to(0, size as usize).ok())
    }

    /// Durably replaces a whole file. A crash leaves the old contents or the new, never a mixture.
    fn replace(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = format!("{path}.new");
        let file = self.create(&draft)?;
        file.write_at(bytes, 0)?;
        file.sync()?;
        self.rename(&draft, path)?;
        self.sync_dir(path.rsplit_once('/').map_or("", |(dir, _)| dir))
    }
}

/// `None` in place of [`ErrorKind::NotFound`].
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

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
        Ok(Arc::new(file?))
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

impl File for fs::File {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.read_exact_at(buffer, position)
    }

    /// Zeroing the buffer first would take almost as long as reading a cached file into it.
    fn read_up_to(&self, position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let at = position + bytes.len() as u64;
            if retry_on_intr(|| pread(self, spare_capacity(&mut bytes), at))? == 0 {
                break;
            }
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn shed(&self, len: u64) -> bool {
        self.metadata()
            .is_ok_and(|file| file.nlink() == 0 && file.len() > len && self.set_len(file.len() - len).is_ok())
    }

    #[cfg(target_os = "linux")]
    fn release(&self, position: u64, len: u64) {
        // With no length, the advice would reach to the end of the file.
        if let Some(len) = std::num::NonZero::new(len) {
            _ = rustix::fs::fadvise(self, position, Some(len), rustix::fs::Advice::DontNeed);
        }
    }
}
