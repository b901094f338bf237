//! Sorts unlabelled records into partitions, as release 0.1 showed them (E4).
//!
//! A record is in its key's partition, or without a key in the first of its range. Its offset there is its offset in the
//! range plus the range's shift, so a partition has gaps where the others' records are.

use std::collections::BTreeMap;

use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, BatchBuilder, Compression, Record, Records},
    elastic::{KeySpan, Kin, Partitions},
    routing::key_hash,
};

/// A batch is closed at this size, so that a reader with a small limit gets little more than it asks for.
const BATCH_BYTES: usize = 64 << 10;
/// Sifting stops once this much has come out, however little went in compressed.
const SIFTED_BYTES: usize = 4 << 20;

/// Assigns the unlabelled records of one range to partitions, and to offsets there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sieve {
    partitions: Partitions,
    pub span: KeySpan,
    pub shift: u64,
}

/// All the records between two offsets of a range, by partition. Offsets are those in the partitions.
pub(super) struct Sifted {
    pub offsets: std::ops::Range<Offset>,
    /// Each batch begins and ends with a record.
    pub batches: BTreeMap<u32, Vec<Batch>>,
    pub bytes: usize,
}

/// A batch that is being filled.
struct Open {
    builder: BatchBuilder,
    first: Offset,
    last: Offset,
}

impl Open {
    fn finish(self) -> Batch {
        self.builder.finish_spanning(self.first, (self.last.0 - self.first.0) as u32 + 1, Compression::None, None)
    }
}

impl Sieve {
    pub fn of(partitions: Partitions, kin: &Kin) -> Self {
        Self { partitions, span: kin.span, shift: kin.shift }
    }

    /// Each record of consecutive stored batches from `from` of the range on, with its partition and its offset there.
    pub fn place(self, batches: &[Batch], from: Offset) -> impl Iterator<Item = Result<(u32, Offset, Record)>> {
        Records::new(batches.iter().cloned(), from).map(move |record| {
            let (offset, record) = record?;
            let partition = self.partitions.of_hash(record.key.as_deref().map_or(self.span.first(), key_hash));
            Ok((partition, offset + self.shift, record))
        })
    }

    /// Sorts consecutive stored batches from `from` of the range on, as far as there is room. It always gets past `from`.
    pub fn sift(self, batches: &[Batch], from: Offset) -> Result<Sifted> {
        let first = from + self.shift;
        let end = batches.last().map_or(from, Batch::end_offset) + self.shift;
        let mut sifted = Sifted { offsets: first..end, batches: BTreeMap::new(), bytes: 0 };
        let mut open = BTreeMap::<u32, Open>::new();
        for placed in self.place(batches, from) {
            let (partition, offset, record) = placed?;
            if sifted.bytes >= SIFTED_BYTES {
                sifted.offsets.end = offset;
                break;
            }
            let is_full = |it: &Open| {
                it.builder.len_with(&record) > BATCH_BYTES || offset.0 - it.first.0 >= Batch::MAX_SPAN.into()
            };
            if open.get(&partition).is_some_and(is_full) {
                sifted.batches.entry(partition).or_default().extend(open.remove(&partition).map(Open::finish));
            }
            let empty = || Open { builder: BatchBuilder::with_capacity(0), first: offset, last: offset };
            let filling = open.entry(partition).or_insert_with(empty);
            let len_before = filling.builder.encoded_len();
            filling.builder.push_at((offset.0 - filling.first.0) as u32, &record);
            filling.last = offset;
            sifted.bytes += filling.builder.encoded_len() - len_before;
        }
        open.into_iter().for_each(|(partition, it)| sifted.batches.entry(partition).or_default().push(it.finish()));
        Ok(sifted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIEVE: fn() -> Sieve = || Sieve { partitions: Partitions::new(4).unwrap(), span: KeySpan::ALL, shift: 100 };

    fn record(partition: Option<u32>, size: usize) -> Record {
        let is_there = |key: &String| Some(SIEVE().partitions.of_hash(key_hash(key.as_bytes()))) == partition;
        let key = partition.and_then(|_| (0..).map(|it: u32| it.to_string()).find(is_there));
        Record { key: key.map(Into::into), value: Some(vec![0; size].into()), ..Record::default() }
    }

    fn offsets(sifted: &Sifted, partition: u32) -> Vec<Vec<u64>> {
        let of = |batch: &Batch| {
            let offsets = Vec::from_iter(batch.records().map(|record| record.unwrap().0));
            assert_eq!([batch.base_offset(), batch.end_offset()], [offsets[0], offsets[offsets.len() - 1] + 1]);
            offsets.into_iter().map(|offset| offset.0).collect()
        };
        sifted.batches.get(&partition).into_iter().flatten().map(of).collect()
    }

    #[test]
    fn each_partition_gets_its_own_records_at_shifted_offsets_and_one_without_any_gets_no_batch() {
        let records = [Some(1), Some(0), Some(1), Some(0), None].map(|partition| record(partition, 1));
        let sifted = SIEVE().sift(&[Batch::of(&records, None)], Offset(1)).unwrap();
        assert_eq!(sifted.offsets, Offset(101)..Offset(105));
        assert_eq!([0, 1, 2].map(|it| offsets(&sifted, it)), [vec![vec![101, 103, 104]], vec![vec![102]], vec![]]);
    }

    #[test]
    fn large_records_get_batches_of_their_own_and_sifting_says_where_it_stopped() {
        let records = [(); 3].map(|()| record(Some(2), SIFTED_BYTES / 2));
        let sifted = SIEVE().sift(&[Batch::of(&records, None)], Offset(0)).unwrap();
        assert_eq!((offsets(&sifted, 2), sifted.offsets.end), (vec![vec![100], vec![101]], Offset(102)));
    }
}
