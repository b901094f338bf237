//! Writes that go past the system's cache.
//!
//! The system takes these only in whole sectors, from memory that is aligned in the same way. Any other write is copied
//! to such memory, and its ragged ends go through the cache, up to the nearest page. So no direct write touches a byte
//! that it was not given.

use std::{
    fs,
    io::{self, ErrorKind, IoSlice},
    ops::Range,
    os::unix::fs::FileExt,
};

use bytes::{Buf, BytesMut};
use rustix::io::{pwritev, retry_on_intr};

const SECTOR: u64 = 512;
const PAGE: u64 = 4096;

/// An empty buffer with room for `len` bytes. If it is filled with whole sectors, they need no copy on their way past the
/// cache.
pub fn aligned_buffer(len: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(len + SECTOR as usize);
    let padding = buffer.as_ptr().addr().wrapping_neg() % SECTOR as usize;
    buffer.resize(padding, 0);
    buffer.advance(padding);
    buffer
}

/// A file that is open for direct I/O.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) struct Direct(fs::File);

impl Direct {
    /// `None` unless the system says that it takes direct writes of single sectors to this file.
    #[cfg(target_os = "linux")]
    pub fn reopen(file: &fs::File) -> Option<Self> {
        use std::os::fd::AsRawFd;

        use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, open, statx};

        let stats = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
        let alignments = [stats.stx_dio_offset_align, stats.stx_dio_mem_align];
        if !alignments.iter().all(|&alignment| (1..=SECTOR).contains(&alignment.into())) {
            return None;
        }
        // This name leads to the same file even if its own has been removed, or given to another.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Some(Self(open(path, OFlags::WRONLY | OFlags::DIRECT | OFlags::CLOEXEC, Mode::empty()).ok()?.into()))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn reopen(_: &fs::File) -> Option<Self> {
        None
    }

    /// `cached` is the same file, opened in the usual way.
    pub fn write(&self, cached: &fs::File, pieces: &[&[u8]], position: u64) -> io::Result<()> {
        let bounds = pieces.iter().flat_map(|piece| [piece.as_ptr().addr() as u64, piece.len() as u64]);
        if bounds.chain([position]).all(|bound| bound.is_multiple_of(SECTOR)) {
            return self.write_aligned(pieces, position);
        }
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut buffer = Vec::<u8>::with_capacity(len + PAGE as usize);
        // Each byte gets the same place in a page of memory as it has in a page of the file.
        let padding = (position as usize).wrapping_sub(buffer.as_ptr().addr()) % PAGE as usize;
        buffer.resize(padding, 0);
        pieces.iter().for_each(|piece| buffer.extend_from_slice(piece));

        let direct = direct_part(position..position + len as u64);
        let (head, rest) = buffer[padding..].split_at((direct.start - position) as usize);
        let (pages, tail) = rest.split_at((direct.end - direct.start) as usize);
        cached.write_all_at(head, position)?;
        self.0.write_all_at(pages, direct.start)?;
        cached.write_all_at(tail, direct.end)
    }

    fn write_aligned(&self, pieces: &[&[u8]], mut position: u64) -> io::Result<()> {
        let mut slices = Vec::from_iter(pieces.iter().filter(|piece| !piece.is_empty()).map(|it| IoSlice::new(it)));
        let mut left = &mut slices[..];
        while !left.is_empty() {
            let written = retry_on_intr(|| pwritev(&self.0, left, position))?;
            if written == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut left, written);
            position += written as u64;
        }
        Ok(())
    }
}

/// The whole pages of a write.
fn direct_part(write: Range<u64>) -> Range<u64> {
    let start = write.start.next_multiple_of(PAGE).min(write.end);
    start..(write.end / PAGE * PAGE).max(start)
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::disk::{Directory, Disk};

    #[test]
    fn only_the_whole_pages_of_a_ragged_write_go_past_the_cache() {
        assert_eq!(direct_part(512..9000), 4096..8192);
        assert_eq!(direct_part(100..8192), 4096..8192);
        for ragged in [100..200, 100..5000, 4096..5000] {
            let part = direct_part(ragged.clone());
            assert!(part.is_empty() && (ragged.start..=ragged.end).contains(&part.start), "{part:?} of {ragged:?}");
        }
    }

    #[test]
    fn cached_and_uncached_writes_of_any_shape_are_read_back_as_one_file() {
        let root = tempfile::tempdir().unwrap();
        let disk = Directory::lock(root.path()).unwrap();
        let file = disk.create("mixed").unwrap();
        let mut random = StdRng::seed_from_u64(1);
        let mut expected = Vec::new();
        for _ in 0..200 {
            let unit = [1, 512][random.random_range(0..2)];
            let [position, len] = [200_000, 40_000].map(|most| random.random_range(1..most / unit) * unit);
            let mut bytes = aligned_buffer(len);
            bytes.resize(len, 0);
            assert!(bytes.as_ptr().addr().is_multiple_of(512));
            random.fill(&mut bytes[..]);
            let (first, second) = bytes.split_at(random.random_range(0..len / unit) * unit);
            if random.random() {
                file.write_uncached(&[first, second], position as u64).unwrap();
            } else {
                file.write_at(&bytes, position as u64).unwrap();
            }
            expected.resize(expected.len().max(position + len), 0);
            expected[position..position + len].copy_from_slice(&bytes);
            assert!(file.read_up_to(0, 1 << 20).unwrap() == expected, "after {len} bytes at {position}");
        }
        file.sync().unwrap();
        assert!(disk.read_afresh("mixed").unwrap().unwrap() == expected);
    }
}
