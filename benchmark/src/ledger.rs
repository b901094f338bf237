//! Accounts for every record, in memory that follows the number of ranges and not of records.
//!
//! A record's value is its id, followed by incompressible bytes that the id determines. Each range has a [`Tally`] of
//! the (offset, id) pairs that were acknowledged. What is read back has the same tally only if every acknowledged
//! record is there once, unchanged, at the offset that its producer was told.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use rand::{RngExt, SeedableRng, rngs::StdRng};

pub const ID_BYTES: usize = size_of::<u64>();

/// A value's filler is a slice of a buffer of random bytes, and begins at one of this many places in it.
const NOISE_STARTS: usize = 1 << 20;

/// Makes values of one size, and recognises them.
pub struct Values {
    noise: Vec<u8>,
    filler_bytes: usize,
}

impl Values {
    pub fn new(value_bytes: usize) -> Self {
        let filler_bytes = value_bytes - ID_BYTES;
        let mut noise = vec![0; NOISE_STARTS + filler_bytes];
        StdRng::seed_from_u64(0).fill(&mut noise[..]);
        Self { noise, filler_bytes }
    }

    /// Values that consist of a few words in random order, and so compress to about a third.
    pub fn compressible(value_bytes: usize) -> Self {
        const WORDS: usize = 32;
        const WORD_BYTES: usize = 12;

        let mut values = Self::new(value_bytes);
        let words = values.noise[..WORDS * WORD_BYTES].to_vec();
        for place in values.noise.chunks_exact_mut(WORD_BYTES) {
            place.copy_from_slice(&words[usize::from(place[0]) % WORDS * WORD_BYTES..][..WORD_BYTES]);
        }
        values
    }

    pub fn value_bytes(&self) -> usize {
        ID_BYTES + self.filler_bytes
    }

    /// The values of `ids`, in one allocation.
    pub fn make(&self, ids: std::ops::Range<u64>) -> impl Iterator<Item = Bytes> {
        let mut buffer = BytesMut::with_capacity((ids.end - ids.start) as usize * self.value_bytes());
        ids.map(move |id| {
            buffer.put_u64_le(id);
            buffer.put_slice(self.filler(id));
            buffer.split().freeze()
        })
    }

    /// The id of a value that [`Values::make`] made.
    pub fn id_of(&self, value: &[u8]) -> Result<u64> {
        let (id, filler) = value.split_first_chunk().context("its value was cut short")?;
        let id = u64::from_le_bytes(*id);
        ensure!(filler == self.filler(id), "its value is not one that was written");
        Ok(id)
    }

    fn filler(&self, id: u64) -> &[u8] {
        &self.noise[mix(id) as usize % NOISE_STARTS..][..self.filler_bytes]
    }
}

/// A digest of a set of records, whatever the order in which they were counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    records: u64,
    digest: u64,
}

/// A [`Tally`] for each range.
#[derive(Clone, Debug, Default)]
pub struct Tallies(BTreeMap<u32, Tally>);

impl Tallies {
    pub fn count(&mut self, range: u32, offset: u64, id: u64) {
        let tally = self.0.entry(range).or_default();
        tally.records += 1;
        tally.digest = tally.digest.wrapping_add(mix(mix(offset) ^ id));
    }

    pub fn add(&mut self, other: Self) {
        for (range, other) in other.0 {
            let tally = self.0.entry(range).or_default();
            tally.records += other.records;
            tally.digest = tally.digest.wrapping_add(other.digest);
        }
    }

    /// A copy that has only the tallies of `ranges`.
    pub fn only(&self, ranges: &[u32]) -> Self {
        Self(ranges.iter().filter_map(|range| Some((*range, *self.0.get(range)?))).collect())
    }

    pub fn records(&self) -> u64 {
        self.0.values().map(|tally| tally.records).sum()
    }
}

/// What producers were told.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub acknowledged: Tallies,
    /// The ids of records whose outcome is unknown. They may be stored or not, so a reader leaves them out.
    pub in_doubt: BTreeSet<u64>,
    pub errors: u64,
    pub first_error: Option<String>,
}

impl Ledger {
    pub fn check(&self, read: &Tallies) -> Result<()> {
        for range in self.acknowledged.0.keys().chain(read.0.keys()) {
            let [acknowledged, read] =
                [&self.acknowledged, read].map(|it| it.0.get(range).copied().unwrap_or_default());
            let [expected, found] = [acknowledged, read].map(|tally| tally.records);
            ensure!(expected == found, "range {range} acknowledged {expected} records, but {found} were read back");
            ensure!(acknowledged == read, "range {range} does not have its records at the offsets it acknowledged");
        }
        Ok(())
    }
}

/// The finaliser of SplitMix64: a permutation in which every bit of the input reaches every bit of the output.
fn mix(number: u64) -> u64 {
    let number = (number ^ (number >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let number = (number ^ (number >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    number ^ (number >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tallies(records: &[(u32, u64, u64)]) -> Tallies {
        let mut tallies = Tallies::default();
        records.iter().for_each(|&(range, offset, id)| tallies.count(range, offset, id));
        tallies
    }

    #[test]
    fn only_the_acknowledged_records_at_their_offsets_pass_the_check() {
        let ledger = Ledger { acknowledged: tallies(&[(0, 1, 11), (0, 0, 10), (1, 0, 12)]), ..Ledger::default() };
        let mut by_two_readers = tallies(&[(1, 0, 12), (0, 0, 10)]);
        by_two_readers.add(tallies(&[(0, 1, 11)]));
        ledger.check(&by_two_readers).unwrap();

        for (fault, read) in [
            ("lost", &[(0, 0, 10), (1, 0, 12)][..]),
            ("a whole range lost", &[(0, 0, 10), (0, 1, 11)]),
            ("stored twice", &[(0, 0, 10), (0, 1, 11), (0, 2, 11), (1, 0, 12)]),
            ("reordered", &[(0, 0, 11), (0, 1, 10), (1, 0, 12)]),
            ("moved", &[(0, 0, 10), (0, 2, 11), (1, 0, 12)]),
            ("never acknowledged", &[(0, 0, 10), (0, 1, 11), (1, 0, 12), (2, 0, 13)]),
        ] {
            assert!(ledger.check(&tallies(read)).is_err(), "{fault}");
        }
    }

    #[test]
    fn a_value_with_any_byte_changed_or_missing_is_not_recognised() {
        let values = Values::new(32);
        let value = values.make(5..8).last().unwrap();
        assert_eq!((value.len(), values.id_of(&value).unwrap()), (32, 7));
        for at in 0..value.len() {
            let mut changed = value.to_vec();
            changed[at] ^= 1;
            assert!(values.id_of(&changed).is_err() && values.id_of(&value[..at]).is_err(), "byte {at}");
        }
    }
}
