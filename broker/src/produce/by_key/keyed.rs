//! A batch with the hash of each record's key: enough to divide it, and to tell afterwards where each record went.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_cluster::Topic;
use rangelog_peer::Piece;
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, BatchBuilder, Sequence},
    elastic::{KeySpan, Partitions},
    routing::key_hash,
    topic::MAX_BATCH_BYTES,
};
use rangelog_replication::{Content, Part};

#[derive(Clone, Debug)]
pub(in crate::produce) struct Keyed {
    pub batch: Batch,
    pub hashes: Arc<[u32]>,
    /// What stands for the hash of a record without a key.
    pub keyless: u32,
    partitions: Partitions,
    /// The smallest span that has all the hashes.
    extent: KeySpan,
}

impl Keyed {
    pub fn of(batch: Batch, keyless: u32, partitions: Partitions) -> Result<Self> {
        let hashes = batch.records().map(|record| Ok(record?.1.key.map_or(keyless, |key| key_hash(&key))));
        let hashes: Arc<[u32]> = hashes.collect::<Result<_>>()?;
        let [first, last] = [hashes.iter().min(), hashes.iter().max()].map(|hash| *hash.unwrap_or(&keyless));
        Ok(Self { batch, hashes, keyless, partitions, extent: KeySpan::between(first, last) })
    }

    /// This batch, renumbered to `sequence` if that is given.
    pub fn renumbered(self, sequence: Option<Sequence>) -> Self {
        Self { batch: sequence.map(|sequence| self.batch.renumbered(sequence)).unwrap_or(self.batch), ..self }
    }

    /// The memory that the batch takes, with its hashes and the parts that it may be divided into.
    pub fn size(&self) -> usize {
        2 * self.batch.bytes().len() + size_of_val(&*self.hashes)
    }

    pub fn lies_within(&self, span: KeySpan) -> bool {
        span.contains(self.extent.first()) && span.contains(self.extent.last())
    }

    pub fn is_covered_by(&self, pieces: &[Piece]) -> bool {
        pieces.iter().any(|piece| self.lies_within(piece.span)) || self.hashes.iter().all(|&hash| has(pieces, hash))
    }

    /// The batch as content for one range, or `None` if the range is labelled and the keys span several partitions.
    pub fn undivided(&self, is_labelled: bool) -> Option<Content> {
        if !is_labelled {
            return Some(Content::Unlabelled(self.batch.clone()));
        }
        let partition = self.partitions.of_hash(self.extent.first());
        let only =
            || Content::Parted(vec![Part { partition, offset: None, range_offset: None, batch: self.batch.clone() }]);
        self.lies_within(self.partitions.span(partition)).then(only)
    }

    /// For each range that `route` names, its records that are in none of the `stored` pieces. `route` also says whether
    /// the range is labelled, and they are then parted by partition.
    pub fn divide(&self, route: impl Fn(u32) -> (u32, bool), stored: &[Piece]) -> Result<Vec<(u32, Content)>> {
        let mut ranges = BTreeMap::<u32, BTreeMap<Option<u32>, BatchBuilder>>::new();
        for (record, &hash) in self.batch.records().zip(&*self.hashes).filter(|(_, hash)| !has(stored, **hash)) {
            let (range, is_labelled) = route(hash);
            let builder = ranges.entry(range).or_default().entry(is_labelled.then(|| self.partitions.of_hash(hash)));
            builder.or_insert_with(|| BatchBuilder::with_capacity(0)).push(&record?.1);
        }
        ranges.into_iter().map(|(range, builders)| Ok((range, self.finish(builders)?))).collect()
    }

    fn finish(&self, mut builders: BTreeMap<Option<u32>, BatchBuilder>) -> Result<Content> {
        let compression = self.batch.compression()?;
        let finish = |builder: BatchBuilder| builder.finish_compressed(self.batch.sequence(), compression);
        let part = |(partition, builder): (Option<u32>, _)| {
            Some(Part { partition: partition?, offset: None, range_offset: None, batch: finish(builder) })
        };
        let content = match builders.remove(&None) {
            Some(builder) => Content::Unlabelled(finish(builder)),
            None => Content::Parted(builders.into_iter().filter_map(part).collect()),
        };
        if content.batches().map(|batch| batch.bytes().len()).sum::<usize>() > MAX_BATCH_BYTES {
            return Err(ErrorKind::RecordTooLarge.error("the batch is too large once it is divided; send less"));
        }
        Ok(content)
    }

    /// The range and the offset of each record. `pieces` cover them all, and are in the order of their ranges.
    pub fn positions(&self, pieces: &[Piece]) -> Vec<(u32, Offset)> {
        let place = |(index, &hash): (usize, &u32)| {
            let piece =
                pieces.iter().position(|piece| piece.span.contains(hash)).expect("the pieces cover every record");
            (piece, pieces[piece].is_parted.then(|| self.partitions.of_hash(hash)), index)
        };
        let mut stored_order = Vec::from_iter(self.hashes.iter().enumerate().map(place));
        stored_order.sort_unstable();
        let mut positions = vec![(0, Offset(0)); stored_order.len()];
        for records in stored_order.chunk_by(|one, next| one.0 == next.0) {
            let Piece { range, offset, .. } = pieces[records[0].0];
            (0..).zip(records).for_each(|(nth, &(.., index))| positions[index] = (range, offset + nth));
        }
        positions
    }
}

/// Where a batch's records have been stored by key.
#[derive(Clone, Debug)]
pub struct Placed {
    pub(super) keyed: Keyed,
    /// By range number.
    pub(super) pieces: Vec<Piece>,
}

impl Placed {
    /// The range and the offset of each record, in the batch's order.
    pub fn positions(&self) -> Vec<(u32, Offset)> {
        self.keyed.positions(&self.pieces)
    }

    /// The first record's offset in `partition`, if all the records were stored together and appear in that partition.
    pub(super) fn offset_in(&self, topic: &Topic, partition: u32) -> Option<Offset> {
        let Keyed { hashes, keyless, partitions, .. } = &self.keyed;
        let [piece] = self.pieces[..] else { return None };
        let shown_by = |hash: &u32| if hash == keyless { piece.span.first() } else { *hash };
        let is_shown_there = hashes.iter().all(|hash| partitions.of_hash(shown_by(hash)) == partition);
        let shift = topic.lineage.as_ref()?.get(piece.range)?.shift;
        (!piece.is_parted && is_shown_there).then_some(piece.offset + shift)
    }
}

fn has(pieces: &[Piece], hash: u32) -> bool {
    pieces.iter().any(|piece| piece.span.contains(hash))
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Record;

    use super::*;

    /// Records whose keys lie in these of four partitions. The even ones have the lower half of all hashes.
    fn keyed<const N: usize>(in_partitions: [u32; N]) -> (Keyed, [Record; N]) {
        let partitions = Partitions::new(4).unwrap();
        let mut keys = (0..).map(|key: u32| key.to_string());
        let records = in_partitions.map(|partition| {
            let key = keys.find(|key| partitions.of_hash(key_hash(key.as_bytes())) == partition);
            Record { key: key.map(Into::into), ..Record::default() }
        });
        (Keyed::of(Batch::of(&records, None), 0, partitions).unwrap(), records)
    }

    fn positions(keyed: &Keyed, pieces: &[Piece]) -> Vec<(u32, u64)> {
        keyed.positions(pieces).into_iter().map(|(range, offset)| (range, offset.0)).collect()
    }

    #[test]
    fn what_a_half_has_stored_is_left_out_and_each_record_is_found_where_it_went() {
        let [lower, _] = KeySpan::ALL.halves().unwrap();
        let (keyed, records) = keyed([2, 3, 0, 1]);
        let mut pieces = vec![Piece { range: 1, span: lower, offset: Offset(40), is_parted: false }];
        assert!(!keyed.is_covered_by(&pieces));
        let rest = Content::Unlabelled(Batch::of([&records[1], &records[3]], None));
        assert_eq!(keyed.divide(|_| (3, false), &pieces), Ok(vec![(3, rest)]));
        pieces.push(Piece { range: 3, span: KeySpan::ALL, offset: Offset(0), is_parted: false });
        assert_eq!(positions(&keyed, &pieces), [(1, 40), (3, 0), (1, 41), (3, 1)]);
    }

    #[test]
    fn a_labelled_range_gets_the_records_sorted_by_partition_and_otherwise_in_their_order() {
        let (keyed, records) = keyed([3, 0, 3, 0]);
        let part = |partition, at: [usize; 2]| Part {
            partition,
            offset: None,
            range_offset: None,
            batch: Batch::of(at.map(|it| &records[it]), None),
        };
        assert_eq!(keyed.undivided(true), None);
        assert_eq!(
            keyed.divide(|_| (0, true), &[]),
            Ok(vec![(0, Content::Parted(vec![part(0, [1, 3]), part(3, [0, 2])]))])
        );
        let piece = Piece { range: 0, span: KeySpan::ALL, offset: Offset(10), is_parted: true };
        assert_eq!(positions(&keyed, &[piece]), [(0, 12), (0, 10), (0, 13), (0, 11)]);
    }
}
