use std::collections::BTreeSet;

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::{
    ErrorKind, Offset,
    routing::{key_hash, range_for_key},
};

/// Splits or merges the active range that `pick` chooses, with `records` in each parent, if that can be done.
fn reshape(lineage: &mut Lineage, (splits, pick, records): (bool, usize, u64)) {
    let number = lineage.active().nth(pick % lineage.active().len()).unwrap().0;
    let parents = match splits {
        true => lineage.check_split(number).map(|()| vec![number]),
        false => lineage.other_half(number).map(|other| vec![number, other]),
    };
    if let Ok(parents) = parents {
        let parents = parents.into_iter().zip(0..).map(|(number, more)| Parent { number, end: Offset(records + more) });
        lineage.succeed(&Vec::from_iter(parents), false, 0);
    }
}

fn split(lineage: &mut Lineage, number: u32, end: u64) {
    lineage.succeed(&[Parent { number, end: Offset(end) }], false, 0);
}

fn is_exact_cover(spans: impl Iterator<Item = KeySpan>) -> bool {
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable();
    let follow = |next: u64, span: KeySpan| (u64::from(span.first()) == next).then(|| u64::from(span.last()) + 1);
    spans.into_iter().try_fold(0, follow) == Some(1 << 32)
}

fn history() -> impl Strategy<Value = Vec<(bool, usize, u64)>> {
    vec((prop::bool::weighted(0.4), any::<usize>(), 0..3u64), 0..60)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 128, failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_splits_and_merges_keep_the_active_spans_an_exact_cover(ranges in 1..12u32, steps in history(), hash: u32) {
        let mut lineage = Lineage::new(ranges);
        prop_assert_eq!(lineage.active().len(), ranges as usize);
        for step in steps {
            reshape(&mut lineage, step);
            prop_assert!(is_exact_cover(lineage.iter().filter(|(_, kin)| kin.end.is_none()).map(|(_, kin)| kin.span)));
            let taker = lineage.get(lineage.route(hash)).unwrap();
            prop_assert!(taker.end.is_none() && taker.span.contains(hash));
        }
    }

    #[test]
    fn a_reader_gets_every_record_once_and_after_those_of_its_ancestors(steps in history(), picks in vec(any::<usize>(), 1..8)) {
        let mut lineage = Lineage::new(1);
        steps.into_iter().for_each(|step| reshape(&mut lineage, step));
        let records = |number| (0..lineage.get(number).unwrap().end.unwrap_or(Offset(1)).0).map(move |it| (number, it));
        let mut frontier = lineage.beginning(|_| Offset(0));
        let mut read = BTreeSet::new();
        for pick in picks.into_iter().cycle() {
            lineage.advance(&mut frontier).unwrap();
            prop_assert!(is_exact_cover(frontier.keys().map(|&number| lineage.get(number).unwrap().span)));
            let positions = lineage.positions(&frontier);
            let open = Vec::from_iter(frontier.iter().filter(|it| lineage.has_more(*it.0, *it.1)).map(|it| *it.0));
            prop_assert_eq!(&open, &lineage.ready(|number, kin| positions.get(&number).copied() >= kin.end));

            let unread = Vec::from_iter(open.into_iter().filter_map(|number| records(number).nth(frontier[&number].0 as usize)));
            let Some(&(number, offset)) = unread.get(pick % unread.len().max(1)) else { break };
            prop_assert!(lineage.ancestors([number]).into_iter().flat_map(records).all(|it| read.contains(&it)));
            prop_assert!(read.insert((number, offset)));
            frontier.insert(number, Offset(offset + 1));
        }
        prop_assert_eq!(read.len(), lineage.iter().flat_map(|(number, _)| records(number)).count());
    }

    #[test]
    fn a_partitions_shifted_offsets_rise_through_every_range_that_has_had_it(steps in history(), partition in 0..1024u32) {
        let mut lineage = Lineage::new(1);
        let partitions = Partitions::new(1024).unwrap();
        steps.into_iter().for_each(|step| reshape(&mut lineage, step));
        prop_assume!(lineage.iter().all(|(_, kin)| partitions.are_whole_in(kin.span)));
        let span = partitions.span(partition);
        let mut next = 0;
        for (_, kin) in lineage.chain(span) {
            prop_assert!(partitions.overlapping(kin.span).any(|it| it == partition));
            prop_assert!(kin.span.has_partition(partition) && kin.shift >= next);
            next = kin.shift + kin.end.unwrap_or_default().0;
        }
    }
}

#[test]
fn a_key_is_in_the_partition_that_kafkas_java_client_would_choose() {
    let partitions = Partitions::new(64).unwrap();
    for key in (0..200).map(|number: u32| number.to_string().into_bytes()) {
        assert_eq!(partitions.of_hash(key_hash(&key)), range_for_key(&key, 64));
        assert!(partitions.span(range_for_key(&key, 64)).contains(key_hash(&key)));
    }
}

#[test]
fn what_cannot_be_split_or_merged_says_why() {
    let mut lineage = Lineage::new(1);
    let why = |refusal: crate::Error| refusal.to_string();
    assert!(why(lineage.other_half(0).unwrap_err()).contains("spans every key"));
    for _ in 0..32 {
        let lowest = lineage.route(0);
        split(&mut lineage, lowest, 0);
    }
    assert!(why(lineage.check_split(63).unwrap_err()).contains("spans only one hash"));
    assert!(why(lineage.check_split(0).unwrap_err()).contains("is sealed"));
    assert!(why(lineage.other_half(62).unwrap_err()).contains("split further, into ranges 63, 64"));
    assert_eq!(lineage.check_split(65).unwrap_err().kind(), ErrorKind::UnknownRange);
}

#[test]
fn a_frontier_passes_a_forgotten_range_only_if_it_had_read_all_of_it() {
    let mut lineage = Lineage::new(1);
    split(&mut lineage, 0, 5);
    split(&mut lineage, 1, 3);
    let resume = |lineage: &Lineage, from: &[(u32, u64)]| {
        let mut frontier = from.iter().map(|&(number, next)| (number, Offset(next))).collect();
        lineage.advance(&mut frontier).map(|()| Vec::from_iter(frontier.into_keys())).map_err(|error| error.kind())
    };
    lineage.note_trimmed(0, true);
    assert_eq!(lineage.forget(|_| true), [0]);
    assert_eq!(resume(&lineage, &[(0, 5)]), Ok(vec![1, 2]));
    assert_eq!(resume(&lineage, &[(0, 4)]), Err(ErrorKind::OffsetOutOfRange));

    lineage.note_trimmed(1, true);
    assert_eq!(lineage.forget(|_| true), [1]);
    assert_eq!(resume(&lineage, &[(0, 5)]), Err(ErrorKind::OffsetOutOfRange));
    assert_eq!(resume(&lineage, &[(1, 3), (2, 0)]), Ok(vec![2, 3, 4]));
    assert_eq!(Vec::from_iter(lineage.beginning(|_| Offset(0)).into_keys()), [2, 3, 4]);
}
