//! Decides, from what the ranges have of a producer, whether the batch numbered before a given one is wholly stored.
//!
//! Sequence numbers count records, and a batch's parts share none. So the batch that begins at `p` is whole and ends at
//! `s` exactly when its committed parts have `s - p` records between them. It was sent on the same proof, so all
//! earlier ones are whole too. For the same reason, any part of batch `s` or of a later one is proof as well.

use std::collections::BTreeMap;

use rangelog_peer::messages::NewestBatch;
use rangelog_protocol::{Error, ErrorKind, Result, batch::Sequence};

/// The answers of some of a topic's active ranges, by number.
pub(super) type Answers = BTreeMap<u32, Option<NewestBatch>>;

/// The evidence that lets a batch be sent, weakest first. More answers can only strengthen it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precedent {
    /// It is its producer's first, or the one before it is wholly stored.
    Next,
    /// A part of it, or of a later one, is stored.
    Retry,
}

/// Whether the batch may be sent. More answers can turn a refusal into consent, and never the reverse.
pub(super) fn judge(sequence: Sequence, answers: &Answers) -> Result<Precedent> {
    let known = || answers.iter().filter_map(|(&number, newest)| Some((number, newest.as_ref()?)));
    // Both children of a split tell of their parent's part, which must count once.
    let mut batches = BTreeMap::<i32, BTreeMap<u32, u32>>::new();
    for (number, newest) in known().filter(|(_, newest)| newest.epoch == i32::from(sequence.epoch)) {
        let parts = newest.parts.iter().map(|part| (part.ancestor.unwrap_or(number), part.records));
        batches.entry(newest.first).or_default().extend(parts);
    }
    let stored = |first| Sequence { first, ..sequence };
    if batches.keys().any(|&first| first == sequence.first || stored(first).follows(sequence.first)) {
        return Ok(Precedent::Retry);
    }
    if sequence.first == 0
        || batches.iter().any(|(&first, parts)| stored(first).after(parts.values().sum()) == sequence)
    {
        return Ok(Precedent::Next);
    }
    if known().any(|(_, newest)| newest.epoch > i32::from(sequence.epoch)) {
        return Err(ErrorKind::ProducerFenced.error(format!("a later epoch has replaced {}", sequence.epoch)));
    }
    // Some ranges may have forgotten an idle producer's parts, and then no retry could ever bring the proof.
    if known().all(|(_, newest)| newest.is_idle) {
        let why = format!("the topic has no batch of the producer that ends at {}; begin again at 0", sequence.first);
        return Err(ErrorKind::UnknownProducer.error(why));
    }
    // Told that it is out of sequence, a client would number the batches afresh, and repeat the parts that are stored.
    Err(out_of_turn())
}

pub(super) fn out_of_turn() -> Error {
    ErrorKind::Unavailable.error("a batch that was sent before this one has not been stored; send both again, in order")
}

/// Mixes the addressee into the producer's id. A producer numbers each addressee's batches from 0, and several
/// addressees' batches meet in one range, which must therefore see them as different producers.
pub(super) fn own_sequence(addressee: u32, sequence: Sequence) -> Sequence {
    let salt = (u64::from(addressee) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1;
    Sequence { producer: sequence.producer ^ salt as i64, ..sequence }
}

#[cfg(test)]
mod tests {
    use rangelog_peer::messages::BatchPart;

    use super::*;

    const TENTH: Sequence = Sequence { producer: 7, epoch: 1, first: 10 };

    fn newest(first: i32, parts: &[(Option<u32>, u32)]) -> NewestBatch {
        let parts = parts.iter().map(|&(ancestor, records)| BatchPart { ancestor, records }).collect();
        NewestBatch { epoch: 1, first, parts, is_idle: false }
    }

    fn verdict<const N: usize>(sequence: Sequence, answers: [NewestBatch; N]) -> Result<Precedent, ErrorKind> {
        judge(sequence, &(1..).zip(answers.map(Some)).chain([(99, None)]).collect()).map_err(|error| error.kind())
    }

    #[test]
    fn a_batch_goes_once_the_parts_of_the_one_before_it_add_up() {
        let part = |first, records| newest(first, &[(None, records)]);
        assert_eq!(verdict(TENTH, [part(4, 2), part(0, 4), part(4, 4)]), Ok(Precedent::Next));
        assert_eq!(verdict(TENTH, [part(4, 2), part(0, 4), newest(4, &[])]), Err(ErrorKind::Unavailable));
        assert_eq!(verdict(TENTH, [part(0, 4)]), Err(ErrorKind::Unavailable));
        assert_eq!(verdict(TENTH, [part(i32::MAX, 5), part(i32::MAX, 6)]), Ok(Precedent::Next));
    }

    #[test]
    fn a_part_that_two_children_have_inherited_counts_once() {
        let inherited = || newest(4, &[(Some(0), 3)]);
        assert_eq!(verdict(TENTH, [inherited(), inherited()]), Err(ErrorKind::Unavailable));
        assert_eq!(verdict(TENTH, [inherited(), newest(4, &[(Some(0), 3), (None, 3)])]), Ok(Precedent::Next));
    }

    #[test]
    fn a_retry_goes_though_the_batch_before_it_is_forgotten() {
        assert_eq!([10, 14].map(|first| verdict(TENTH, [newest(first, &[])])), [Ok(Precedent::Retry); 2]);
    }

    #[test]
    fn another_epoch_proves_nothing() {
        let verdicts = [0, 2].map(|epoch| verdict(Sequence { epoch, ..TENTH }, [newest(4, &[(None, 6)])]));
        assert_eq!(verdicts, [Err(ErrorKind::ProducerFenced), Err(ErrorKind::Unavailable)]);
    }

    #[test]
    fn a_producer_that_is_forgotten_wholly_or_in_part_is_told_to_begin_again() {
        let idle = |records| NewestBatch { is_idle: true, ..newest(4, &[(None, records)]) };
        assert_eq!(verdict(TENTH, []), Err(ErrorKind::UnknownProducer));
        assert_eq!(verdict(TENTH, [idle(2)]), Err(ErrorKind::UnknownProducer));
        assert_eq!(verdict(TENTH, [idle(2), idle(4)]), Ok(Precedent::Next));
    }
}
