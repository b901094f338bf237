//! Sorts what was read of one range into the partitions that asked for it.
//!
//! Invariant: a partition's batch takes up every offset from its position to where the sorting stopped, and has all of
//! that partition's records among them. So its client moves on past the others' records, and past nothing of its own.

use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, BatchBuilder},
    elastic::Partitions,
    routing::key_hash,
};

pub(super) struct Sieve {
    pub partitions: Partitions,
    /// The partition that shows the range's keyless records.
    pub keyless: u32,
    pub shift: u64,
    pub slots: Vec<Slot>,
}

/// One partition that asked.
pub(super) struct Slot {
    pub partition: u32,
    /// Shifted.
    pub from: u64,
    pub max_bytes: usize,
}

/// The most offsets that a batch can take up.
const MAX_SPAN: u64 = i32::MAX as u64;

struct Filling {
    builder: BatchBuilder,
    base: u64,
    /// The first record that there was no room for.
    stopped_at: Option<u64>,
}

impl Sieve {
    /// A batch for each slot that has anything to move past. `batches` are all that the range has from `from` on, as
    /// far as they go. They stop being sorted once `limit` more bytes have come out than went in.
    pub fn sift(&self, from: Offset, batches: &[Batch], limit: usize) -> Result<Vec<Option<Batch>>> {
        let first = self.shift + batches.first().map_or(from, |batch| batch.base_offset().max(from)).0;
        let filling = |slot: &Slot| Filling {
            builder: BatchBuilder::with_capacity(0),
            base: slot.from.max(first),
            stopped_at: None,
        };
        let mut fillings = Vec::from_iter(self.slots.iter().map(filling));
        let mut asked = vec![None; self.partitions.count() as usize];
        self.slots.iter().enumerate().for_each(|(index, slot)| _ = asked[slot.partition as usize].get_or_insert(index));

        let (mut next, mut room) = (first, limit + batches.iter().map(|batch| batch.bytes().len()).sum::<usize>());
        'sorting: for batch in batches {
            for record in batch.records()? {
                let (offset, record) = record?;
                let offset = self.shift + offset.0;
                if room == 0 || offset >= first + MAX_SPAN {
                    break 'sorting;
                }
                next = next.max(offset + 1);
                let partition = record.key.as_ref().map_or(self.keyless, |key| self.partitions.of_hash(key_hash(key)));
                let Some(index) = asked[partition as usize] else { continue };
                let Filling { builder, base, stopped_at } = &mut fillings[index];
                if offset < *base || stopped_at.is_some() {
                    continue;
                } else if builder.count() > 0 && builder.len_with(&record) > self.slots[index].max_bytes {
                    *stopped_at = Some(offset);
                    continue;
                }
                let before = builder.encoded_len();
                builder.push_at((offset - *base) as u32, &record);
                room = room.saturating_sub(builder.encoded_len() - before);
            }
        }
        let finish = |(index, (slot, Filling { builder, base, stopped_at })): (usize, (&Slot, Filling))| {
            // A partition that is named twice is served once. Where offsets are missing, a batch may stand for the last.
            let end = stopped_at.unwrap_or(next);
            let has_news = end > slot.from && asked[slot.partition as usize] == Some(index);
            has_news.then(|| builder.finish_spanning(base.min(end - 1), (end - base.min(end - 1)) as u32))
        };
        Ok(self.slots.iter().zip(fillings).enumerate().map(finish).collect())
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Record;

    use super::*;

    /// Offsets 100 to 104 have the partitions 0, 1, 1, 0 and none. Gives each slot's first and last offsets, and records.
    fn sift(slots: &[(u32, u64, usize)], is_read: bool) -> Vec<Option<(u64, u64, Vec<u64>)>> {
        let partitions = Partitions::new(4).unwrap();
        let key = |partition| {
            (0..).map(|it: u32| it.to_string()).find(|it| partitions.of_hash(key_hash(it.as_bytes())) == partition)
        };
        let keys =
            [key(0), key(1), key(1), key(0), None].map(|key| Record { key: key.map(Into::into), ..Record::default() });
        let slots = slots.iter().map(|&(partition, from, max_bytes)| Slot { partition, from, max_bytes }).collect();
        let batches = Vec::from_iter(is_read.then(|| Batch::of(&keys, None)));
        let parts = Sieve { partitions, keyless: 0, shift: 100, slots }.sift(Offset(0), &batches, 0).unwrap();
        let offsets = |batch: &Batch| batch.records().unwrap().map(|record| record.unwrap().0.0).collect();
        let shown = |batch: Batch| (batch.base_offset().0, batch.end_offset().0, offsets(&batch));
        parts.into_iter().map(|part| part.filter(Batch::is_intact).map(shown)).collect()
    }

    #[test]
    fn each_partition_gets_its_own_records_and_moves_past_the_others() {
        let sifted = sift(&[(0, 100, 999), (1, 102, 999), (2, 90, 999), (3, 105, 999)], true);
        assert_eq!(
            sifted,
            [Some((100, 105, vec![100, 103, 104])), Some((102, 105, vec![102])), Some((100, 105, vec![])), None]
        );
    }

    #[test]
    fn a_full_partition_stops_at_its_next_record_and_always_gets_one() {
        assert_eq!(sift(&[(0, 100, 1)], true), [Some((100, 103, vec![100]))]);
    }

    #[test]
    fn a_partition_is_taken_to_the_beginning_of_an_empty_range() {
        assert_eq!(sift(&[(0, 90, 1), (1, 100, 1)], false), [Some((99, 100, vec![])), None]);
    }
}
