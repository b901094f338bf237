//! A batch with the hash of each record's key: enough to divide it, and to tell afterwards where each record went.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, BatchBuilder},
    elastic::{KeySpan, Lineage, Piece},
    routing::key_hash,
    topic::MAX_BATCH_BYTES,
};

#[derive(Clone, Debug)]
pub(super) struct Keyed {
    pub batch: Batch,
    pub hashes: Arc<[u32]>,
    /// What stands for the hash of a record without a key.
    pub keyless: u32,
    /// The smallest span that has all the hashes.
    extent: KeySpan,
}

impl Keyed {
    pub fn of(batch: Batch, keyless: u32) -> Result<Self> {
        let hashes = batch.records()?.map(|record| Ok(record?.1.key.map_or(keyless, |key| key_hash(&key))));
        let hashes: Arc<[u32]> = hashes.collect::<Result<_>>()?;
        let [first, last] = [hashes.iter().min(), hashes.iter().max()].map(|hash| *hash.unwrap_or(&keyless));
        Ok(Self { batch, hashes, keyless, extent: KeySpan::between(first, last) })
    }

    /// What it and its parts take in memory.
    pub fn size(&self) -> usize {
        2 * self.batch.bytes().len() + size_of_val(&*self.hashes)
    }

    pub fn lies_within(&self, span: KeySpan) -> bool {
        span.contains(self.extent.first()) && span.contains(self.extent.last())
    }

    pub fn is_covered_by(&self, pieces: &[Piece]) -> bool {
        pieces.iter().any(|piece| self.lies_within(piece.span)) || self.hashes.iter().all(|&hash| has(pieces, hash))
    }

    /// A batch for each active range, of its records that are in none of the `stored` pieces.
    pub fn divide(&self, lineage: &Lineage, stored: &[Piece]) -> Result<Vec<(u32, Batch)>> {
        let mut builders = BTreeMap::new();
        for (record, &hash) in self.batch.records()?.zip(&*self.hashes).filter(|(_, hash)| !has(stored, **hash)) {
            builders.entry(lineage.route(hash)).or_insert_with(|| BatchBuilder::with_capacity(0)).push(&record?.1);
        }
        let (sequence, compression) = (self.batch.sequence(), self.batch.compression()?);
        let parts =
            builders.into_iter().map(|(number, builder)| match builder.finish_compressed(sequence, compression) {
                part if part.bytes().len() <= MAX_BATCH_BYTES => Ok((number, part)),
                _ => {
                    Err(ErrorKind::RecordTooLarge
                        .error("a part of the batch is too large once it is divided; send less"))
                }
            });
        parts.collect()
    }

    /// `pieces` cover every record, and are in the order of their ranges.
    pub fn positions(&self, mut pieces: Vec<Piece>) -> impl Iterator<Item = (u32, Offset)> {
        self.hashes.iter().filter_map(move |&hash| {
            let piece = pieces.iter_mut().find(|piece| piece.span.contains(hash))?;
            let offset = piece.offset;
            piece.offset = offset + 1;
            Some((piece.range, offset))
        })
    }
}

fn has(pieces: &[Piece], hash: u32) -> bool {
    pieces.iter().any(|piece| piece.span.contains(hash))
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Record;

    use super::*;

    #[test]
    fn what_a_half_has_stored_is_left_out_and_each_record_is_found_where_it_went() {
        let [lower, _] = KeySpan::ALL.halves().unwrap();
        let keys = |is_lower| {
            (0..)
                .map(|key: u32| key.to_string())
                .filter(move |key| lower.contains(key_hash(key.as_bytes())) == is_lower)
        };
        let keys = keys(true).zip(keys(false)).take(2).flat_map(<[String; 2]>::from);
        let records = Vec::from_iter(keys.map(|key| Record { key: Some(key.into()), ..Record::default() }));
        let keyed = Keyed::of(Batch::of(&records, None), 0).unwrap();

        let mut pieces = vec![Piece { range: 1, span: lower, offset: Offset(40) }];
        assert!(!keyed.is_covered_by(&pieces));
        assert_eq!(keyed.divide(&Lineage::new(1), &pieces), Ok(vec![(0, Batch::of([&records[1], &records[3]], None))]));
        pieces.push(Piece { range: 3, span: KeySpan::ALL, offset: Offset(0) });
        let positions = Vec::from_iter(keyed.positions(pieces).map(|(range, offset)| (range, offset.0)));
        assert_eq!(positions, [(1, 40), (3, 0), (1, 41), (3, 1)]);
    }
}
