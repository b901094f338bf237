//! The acknowledgements of one partition, as ShareFetch and ShareAcknowledge carry them.

use rangelog_peer::messages::{ShareAck, ShareVerdict};

use crate::kafka::{
    code::{Refusal, invalid},
    wire::messages,
};

messages! { Decode:
    /// It has one type for all of its offsets, or one for each.
    struct AckBatch { first: i64, last: i64, types: Vec<i8> }
}

/// Runs of offsets that have one verdict, in order. Renewals must have been announced in the request.
pub(super) fn acks_of(batches: &[AckBatch], may_renew: bool) -> Result<Vec<ShareAck>, Refusal> {
    let mut acks = Vec::<ShareAck>::new();
    for &AckBatch { first, last, ref types } in batches {
        let is_in_order = (0..=last).contains(&first) && acks.last().is_none_or(|before| before.last < first as u64);
        if !is_in_order {
            return Err(invalid("acknowledgements must be of rising offsets"));
        }
        let (first, last) = (first as u64, last as u64);
        if types.len() != 1 && types.len() as u64 != last - first + 1 {
            return Err(invalid("a batch of acknowledgements must have one type, or one for each offset"));
        }
        let mut next = first;
        for alike in types.chunk_by(i8::eq) {
            let verdict = match alike[0] {
                // An offset that has no record needs nothing more, like one that is accepted.
                0 | 1 => ShareVerdict::Accept,
                2 => ShareVerdict::Release,
                3 => ShareVerdict::Reject,
                4 if may_renew => ShareVerdict::Renew,
                other => return Err(invalid(format!("{other} is no type of acknowledgement in this request"))),
            };
            let last = if types.len() == 1 { last } else { next + alike.len() as u64 - 1 };
            acks.push(ShareAck { first: next, last, verdict: verdict.into() });
            next = last + 1;
        }
    }
    Ok(acks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn acks(batches: &[(i64, i64, &[i8])]) -> Option<Vec<(u64, u64, ShareVerdict)>> {
        let batches =
            Vec::from_iter(batches.iter().map(|&(first, last, it)| AckBatch { first, last, types: it.into() }));
        Some(acks_of(&batches, false).ok()?.iter().map(|ack| (ack.first, ack.last, ack.verdict())).collect())
    }

    #[test]
    fn offsets_of_one_type_become_one_run() {
        let expected =
            vec![(0, 9, ShareVerdict::Accept), (20, 21, ShareVerdict::Release), (22, 22, ShareVerdict::Reject)];
        assert_eq!(acks(&[(0, 9, &[1]), (20, 22, &[2, 2, 3])]), Some(expected));
        assert_eq!(acks(&[(0, i64::MAX, &[1])]), Some(vec![(0, i64::MAX as u64, ShareVerdict::Accept)]));
    }

    #[test]
    fn batches_that_overlap_or_miscount_are_refused() {
        let wrong: [&[(i64, i64, &[i8])]; 7] = [
            &[(1, 0, &[1])],
            &[(-1, 0, &[1])],
            &[(0, 1, &[1]), (1, 2, &[1])],
            &[(0, 0, &[])],
            &[(0, 2, &[1, 1])],
            &[(0, 0, &[4])],
            &[(0, 0, &[-1])],
        ];
        wrong.into_iter().for_each(|batches| assert_eq!(acks(batches), None, "{batches:?}"));
    }
}
