//! The offset of each key's last dirty record.
//!
//! A key is known by 128 bits of a hash whose salt is drawn for each pass, so no producer can make two keys pass for one
//! (C2). The map takes at most [`BYTES_PER_KEY`], also while it grows: it is many tables, each grown by a little.

use std::hash::Hasher;

use rangelog_protocol::Offset;
use siphasher::sip128::{Hasher128, SipHasher13};

/// The most memory that a key takes, once there are a thousand.
pub(super) const BYTES_PER_KEY: usize = 32;

const TABLES: usize = 64;
/// A table grows by a quarter once this many hundredths of its slots are taken.
const MAX_LOAD_PERCENT: usize = 85;

/// Stands for one key in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct KeyHash([u32; 4]);

impl KeyHash {
    /// One of only sixteen hashes, for the simulation's deliberate bug.
    pub fn shortened(self) -> Self {
        Self([self.0[0] % 16, 0, 0, 0])
    }
}

pub(super) struct KeyMap {
    salted: SipHasher13,
    tables: Vec<Table>,
    /// Offsets are kept as their distance from this one.
    base: Offset,
    len: usize,
    max_len: usize,
}

/// Open addressing with linear probing. A slot's place rises with its hash, so growing moves through memory in order.
#[derive(Clone, Default)]
struct Table {
    slots: Box<[Slot]>,
    len: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: KeyHash,
    /// How far the record ends from the base, or 0 if the slot is free.
    end: u32,
}

impl KeyMap {
    pub fn new(salt: [u64; 2], max_bytes: usize) -> Self {
        Self {
            salted: SipHasher13::new_with_keys(salt[0], salt[1]),
            tables: vec![Table::default(); TABLES],
            base: Offset(0),
            len: 0,
            max_len: (max_bytes / BYTES_PER_KEY).max(1),
        }
    }

    pub fn hash(&self, partition: u32, key: &[u8]) -> KeyHash {
        let mut hasher = self.salted;
        hasher.write_u32(partition);
        hasher.write(key);
        let hash = hasher.finish128().as_u128();
        KeyHash([0, 32, 64, 96].map(|shift| (hash >> shift) as u32))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn memory(&self) -> usize {
        self.tables.iter().map(|table| size_of::<Table>() + size_of_val(&*table.slots)).sum()
    }

    /// Notes a record that follows all the earlier ones. Returns false, and changes nothing, if there is no room for it.
    #[must_use]
    pub fn insert(&mut self, hash: KeyHash, offset: Offset) -> bool {
        if self.is_empty() {
            self.base = offset;
        }
        let Ok(end) = u32::try_from(offset.0 - self.base.0 + 1) else { return false };
        let table = &mut self.tables[table_of(hash)];
        match table.find(hash) {
            Some(at) => table.slots[at].end = end,
            None if self.len == self.max_len => return false,
            None => {
                table.add(Slot { hash, end });
                self.len += 1;
            }
        }
        true
    }

    pub fn last_offset(&self, hash: KeyHash) -> Option<Offset> {
        let table = &self.tables[table_of(hash)];
        table.find(hash).map(|at| self.base + u64::from(table.slots[at].end - 1))
    }
}

fn table_of(KeyHash(words): KeyHash) -> usize {
    words[0] as usize % TABLES
}

impl Table {
    fn find(&self, hash: KeyHash) -> Option<usize> {
        (self.len > 0).then(|| self.place_of(hash)).filter(|&at| self.slots[at].end != 0)
    }

    /// The slot that has the hash, or else the free one where it belongs. There always is a free one.
    fn place_of(&self, hash: KeyHash) -> usize {
        let mut at = ((u64::from(hash.0[1]) * self.slots.len() as u64) >> u32::BITS) as usize;
        while self.slots[at].end != 0 && self.slots[at].hash != hash {
            at = if at + 1 == self.slots.len() { 0 } else { at + 1 };
        }
        at
    }

    fn add(&mut self, slot: Slot) {
        self.len += 1;
        if self.len * 100 > self.slots.len() * MAX_LOAD_PERCENT {
            let larger = vec![Slot::default(); self.slots.len() + self.slots.len() / 4 + 2];
            let smaller = std::mem::replace(&mut self.slots, larger.into());
            for slot in smaller.into_iter().filter(|slot| slot.end != 0) {
                self.slots[self.place_of(slot.hash)] = slot;
            }
        }
        self.slots[self.place_of(slot.hash)] = slot;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(map: &KeyMap, key: u64) -> KeyHash {
        map.hash(0, &key.to_le_bytes())
    }

    #[test]
    fn it_has_each_keys_last_offset_in_at_most_its_bytes_for_each() {
        let mut map = KeyMap::new([1, 2], usize::MAX);
        for key in 0..50_000 {
            assert!(map.insert(hash(&map, key), Offset(7 + 2 * key)));
            assert!(map.insert(hash(&map, key / 2), Offset(8 + 2 * key)));
            assert!(key < 1000 || key % 97 != 0 || map.memory() <= map.len() * BYTES_PER_KEY, "at {key} keys");
        }
        let last = |key| map.last_offset(hash(&map, key));
        assert!((0..25_000).all(|key| last(key) == Some(Offset(10 + 4 * key))));
        assert!((25_000..50_000).all(|key| last(key) == Some(Offset(7 + 2 * key))));
        assert_eq!(last(50_000), None);
    }

    #[test]
    fn a_full_map_takes_only_the_keys_that_it_has_and_only_offsets_that_it_can_keep() {
        let mut map = KeyMap::new([1, 2], 2 * BYTES_PER_KEY);
        let far = 1 << 40;
        let records = [(0, far), (1, far + 1), (2, far + 2), (0, far + 3), (1, 2 * far)];
        let taken = records.map(|(key, offset)| map.insert(hash(&map, key), Offset(offset)));
        assert_eq!(taken, [true, true, false, true, false]);
        assert_eq!([0, 1].map(|key| map.last_offset(hash(&map, key))), [far + 3, far + 1].map(Offset).map(Some));
    }

    #[test]
    fn the_salt_and_the_partition_are_part_of_a_keys_hash() {
        let [one, other] = [[1, 2], [1, 3]].map(|salt| KeyMap::new(salt, 0));
        assert_ne!(one.hash(0, b"k"), other.hash(0, b"k"));
        assert_ne!(one.hash(0, b"k"), one.hash(1, b"k"));
    }
}
