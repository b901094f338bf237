//! Tells a client which of the batches in a response to pass over (T5).
//!
//! A client takes a producer's batches for aborted from a listed offset until that producer's next abort marker.

use std::collections::BTreeSet;

use rangelog_protocol::{
    Offset,
    batch::{Batch, Decision},
};

use crate::kafka::wire::messages;

messages! { Encode:
    struct Aborted { producer: i64, first: i64 }
}

/// Lists the transactions of the batches with these base offsets. Compaction may have removed an abort marker since the
/// records before it were read, so the batches are cut off where a client would take a committed one for aborted.
pub(super) fn list(batches: &mut Vec<Batch>, aborted: &[Offset]) -> Vec<Aborted> {
    let mut listed = Vec::new();
    let mut skipped = BTreeSet::new();
    let is_misread = |batch: &Batch| {
        let Some(sequence) = batch.sequence().filter(|_| batch.is_transactional()) else { return false };
        match batch.decision() {
            Some(Decision::Abort) => _ = skipped.remove(&sequence.producer),
            Some(Decision::Commit) => {}
            None if aborted.binary_search(&batch.base_offset()).is_err() => {
                return skipped.contains(&sequence.producer);
            }
            None if skipped.insert(sequence.producer) => {
                listed.push(Aborted { producer: sequence.producer, first: batch.base_offset().0 as i64 });
            }
            None => {}
        }
        false
    };
    if !aborted.is_empty() {
        batches.truncate(batches.iter().position(is_misread).unwrap_or(batches.len()));
    }
    listed
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::{Record, Sequence};

    use super::*;

    /// One producer's batches: `a` is aborted, `c` is committed, and `A` is an abort marker.
    fn listed(log: &str) -> (Vec<i64>, usize) {
        let batch = |(offset, kind): (u64, char)| {
            let batch = match kind {
                'A' => Batch::marker(7, 0, Decision::Abort, 0),
                _ => {
                    Batch::of([&Record::default()], Some(Sequence { producer: 7, epoch: 0, first: 0 })).in_transaction()
                }
            };
            Batch::from_trusted([&offset.to_be_bytes(), &batch.bytes()[8..]].concat().into()).unwrap()
        };
        let mut batches = (0..).zip(log.chars()).map(batch).collect();
        let aborted = Vec::from_iter(log.match_indices('a').map(|(offset, _)| Offset(offset as u64)));
        (list(&mut batches, &aborted).iter().map(|it| it.first).collect(), batches.len())
    }

    #[test]
    fn each_aborted_transaction_is_listed_once_and_no_committed_batch_is_sent_where_it_would_be_skipped() {
        assert_eq!(listed("caaAcaAa"), (vec![1, 5, 7], 8));
        assert_eq!(listed("caacA"), (vec![1], 3));
    }
}
