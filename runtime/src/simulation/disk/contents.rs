//! One file's bytes, as the page cache shows them and as the disk holds them.

use std::{collections::BTreeSet, mem};

use rand::{RngExt, rngs::StdRng};

/// The most that a disk writes atomically.
pub(super) const SECTOR: usize = 512;

/// How much of what was never synced reaches the disk all the same.
#[derive(Clone, Copy)]
pub(super) enum Luck {
    Nothing,
    Half,
    Most,
    Everything,
}

impl Luck {
    pub(super) fn draw(random: &mut StdRng) -> Self {
        [Self::Nothing, Self::Half, Self::Most, Self::Everything][random.random_range(0..4)]
    }

    pub(super) fn lands(self, random: &mut StdRng) -> bool {
        match self {
            Self::Nothing => false,
            Self::Half => random.random_bool(0.5),
            Self::Most => random.random_bool(0.9),
            Self::Everything => true,
        }
    }
}

#[derive(Default)]
pub(super) struct Contents {
    cache: Vec<u8>,
    disk: Vec<u8>,
    dirty: BTreeSet<usize>,
    /// The shortest length that the file was cut to since it was last synced.
    cut_to: Option<usize>,
    /// Sectors as they were before an unsynced write replaced an earlier one: writeback may have caught them so.
    superseded: Vec<(usize, Vec<u8>)>,
}

impl Contents {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.cache
    }

    pub(super) fn write(&mut self, bytes: &[u8], position: usize) {
        if bytes.is_empty() {
            return;
        }
        let end = position + bytes.len();
        for sector in position / SECTOR..end.div_ceil(SECTOR) {
            if !self.dirty.insert(sector) {
                self.superseded.push((sector, sector_of(&self.cache, sector).to_vec()));
            }
        }
        resize(&mut self.cache, end, false);
        self.cache[position..end].copy_from_slice(bytes);
    }

    pub(super) fn resize(&mut self, size: usize) {
        if size < self.cache.len() {
            self.cut_to = Some(self.cut_to.map_or(size, |shortest| shortest.min(size)));
            self.dirty.split_off(&size.div_ceil(SECTOR));
            self.superseded.retain(|(sector, _)| *sector < size / SECTOR);
        }
        resize(&mut self.cache, size, true);
    }

    /// Makes the length durable, and as many of the dirty sectors as `luck` allows. All then count as clean.
    pub(super) fn sync(&mut self, luck: Luck, random: &mut StdRng) {
        if let Some(size) = self.cut_to.take() {
            self.disk.truncate(size);
        }
        resize(&mut self.disk, self.cache.len(), true);
        self.superseded.clear();
        self.write_back(luck, random);
    }

    pub(super) fn power_cut(&mut self, luck: Luck, random: &mut StdRng) {
        if let Some(size) = self.cut_to.take().filter(|_| luck.lands(random)) {
            self.disk.truncate(size);
        }
        // A file's length and its sectors travel apart, so a longer file may show zeros where data was written.
        let old = self.disk.len();
        let new = self.cache.len();
        if new > old && luck.lands(random) {
            let partway = random.random_range(old..=new).next_multiple_of(SECTOR).min(new);
            resize(&mut self.disk, if luck.lands(random) { new } else { partway }, true);
        }
        for (sector, bytes) in mem::take(&mut self.superseded) {
            if luck.lands(random) {
                land(&mut self.disk, sector, &bytes);
            }
        }
        self.write_back(luck, random);
        self.cache.clone_from(&self.disk);
    }

    pub(super) fn flip(&mut self, position: usize, bit: u8) {
        self.cache[position] ^= 1 << bit;
        if let Some(byte) = self.disk.get_mut(position) {
            *byte ^= 1 << bit;
        }
    }

    fn write_back(&mut self, luck: Luck, random: &mut StdRng) {
        for sector in mem::take(&mut self.dirty) {
            if luck.lands(random) {
                land(&mut self.disk, sector, sector_of(&self.cache, sector));
            }
        }
    }
}

fn sector_of(file: &[u8], sector: usize) -> &[u8] {
    let rest = file.get(sector * SECTOR..).unwrap_or_default();
    &rest[..rest.len().min(SECTOR)]
}

/// Stores as much of a sector as lies within the file's length.
fn land(file: &mut [u8], sector: usize, bytes: &[u8]) {
    let rest = file.get_mut(sector * SECTOR..).unwrap_or_default();
    let length = rest.len().min(bytes.len());
    rest[..length].copy_from_slice(&bytes[..length]);
}

/// `Vec::resize` fills byte by byte in an unoptimised build, which would dominate a test with a large journal.
fn resize(file: &mut Vec<u8>, size: usize, may_shrink: bool) {
    if size > file.len() {
        file.extend_from_slice(&vec![0; size - file.len()]);
    } else if may_shrink {
        file.truncate(size);
    }
}
