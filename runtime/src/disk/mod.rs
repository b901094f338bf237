//! A node's data directory. Paths are relative to it, with `/` between their parts. Every call blocks.
//!
//! Nothing is durable until it is synced: a file's bytes and length by [`File::sync`], and its name (after a create,
//! a rename or a removal) by [`Disk::sync_dir`]. A power cut may keep any part of the rest, sector by sector.

mod direct;
mod directory;

use std::{
    io::{self, ErrorKind},
    path::Path,
    sync::Arc,
    time::Duration,
};

pub use self::{direct::aligned_buffer, directory::Directory};

const LARGEST_PAGE: u64 = 64 << 10;
const EARLY_WRITEBACK_BYTES: usize = 128 << 10;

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

    /// As [`File::write_at`], for pieces that follow each other and will not be read soon. Where the system allows it,
    /// they go to the disk past its cache, which takes a fraction of the CPU time. They still need a sync.
    fn write_uncached(&self, pieces: &[&[u8]], position: u64) -> io::Result<()> {
        write_each(self, pieces, position)
    }

    /// As [`File::write_at`]. If the bytes are many, the disk starts on them at once, so that a later sync is short.
    fn write_early(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_at(bytes, position).map(|()| start_writeback(self, position, bytes.len()))
    }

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

fn write_each(file: &(impl File + ?Sized), pieces: &[&[u8]], position: u64) -> io::Result<()> {
    let end =
        pieces.iter().try_fold(position, |at, piece| file.write_at(piece, at).map(|()| at + piece.len() as u64))?;
    start_writeback(file, position, (end - position) as usize);
    Ok(())
}

/// The system takes a release of bytes that it has yet to write as a reason to write them, and keeps them cached.
fn start_writeback(file: &(impl File + ?Sized), position: u64, len: usize) {
    if len >= EARLY_WRITEBACK_BYTES {
        file.release(position, len as u64);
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
