use proptest::prelude::*;
use rangelog_peer::{
    NodeId,
    messages::{CopyReport, Health},
};
use rangelog_protocol::{Offset, majority};

use super::decide::{Answer, decide, salvage};
use crate::metadata::tests::seeded;

const BASE: Offset = Offset(10);

fn answers(copies: &[Option<(Health, u64)>]) -> Vec<Answer> {
    let report = |(health, end): (Health, u64)| CopyReport { health: health.into(), end, bytes: end, max_timestamp: 0 };
    copies.iter().zip(1..).map(|(copy, node)| (NodeId(node), copy.map(report))).collect()
}

fn end(copies: &[Option<(Health, u64)>]) -> Option<u64> {
    decide(BASE, &answers(copies)).map(|verdict| verdict.end.0)
}

#[test]
fn a_doubtful_copy_counts_only_when_all_have_answered_and_none_is_unknown() {
    use Health::{Doubtful, Sound, Unknown};
    assert_eq!(end(&[None, Some((Sound, 15)), Some((Sound, 12))]), Some(15));
    assert_eq!(end(&[None, Some((Sound, 15)), Some((Doubtful, 12))]), None);
    assert_eq!(end(&[Some((Unknown, 20)), Some((Sound, 15)), Some((Doubtful, 12))]), None);
    assert_eq!(end(&[Some((Doubtful, 17)), Some((Sound, 15)), Some((Doubtful, 12))]), Some(17));
    assert_eq!(end(&[Some((Unknown, 20)), Some((Sound, 15)), Some((Sound, 12))]), Some(15));
    assert_eq!(end(&[Some((Doubtful, 12))]), Some(12));
    assert_eq!(end(&[Some((Unknown, 12))]), None);
}

#[test]
fn a_salvage_takes_the_longest_copy_whatever_its_health() {
    let salvaged = |copies| salvage(BASE, &answers(copies)).end;
    assert_eq!(salvaged(&[None, Some((Health::Unknown, 20)), Some((Health::Doubtful, 12))]), Offset(20));
    assert_eq!(salvaged(&[None, Some((Health::Unknown, 10)), None]), BASE);
}

proptest! {
    #![proptest_config(seeded(2000))]

    /// Each replica has synced some end, and then is left alone, silenced, or damaged with the loss of a part.
    #[test]
    fn no_verdict_drops_what_a_majority_synced(replicas in prop::collection::vec((10..20u64, 0..6u8, 0..10u64), 1..8)) {
        let mut synced: Vec<u64> = replicas.iter().map(|&(end, ..)| end).collect();
        synced.sort_unstable();
        let acknowledged = synced[synced.len() - majority(synced.len())];
        let copy = |&(end, fate, lost): &(u64, u8, u64)| match fate {
            0 => None,
            1 => Some((Health::Doubtful, (end - lost).max(BASE.0))),
            2 => Some((Health::Unknown, BASE.0 + lost)),
            _ => Some((Health::Sound, end)),
        };
        let copies: Vec<_> = replicas.iter().map(copy).collect();
        let cut = replicas.iter().filter(|&&(_, fate, lost)| fate == 1 && lost > 0).count();
        let harmed = replicas.iter().filter(|&&(_, fate, _)| fate < 3).count();

        match decide(BASE, &answers(&copies)) {
            Some(verdict) => {
                prop_assert!(verdict.end.0 >= acknowledged || cut >= majority(copies.len()));
                let copy_of = |node: &NodeId| copies[node.0 as usize - 1];
                prop_assert!(!verdict.sources.is_empty());
                prop_assert!(verdict.holders.iter().all(|node| copy_of(node) == Some((Health::Sound, verdict.end.0))));
            }
            None => prop_assert!(harmed >= majority(copies.len())),
        }
    }
}
