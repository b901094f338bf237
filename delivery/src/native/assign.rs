//! Decides which member of a native group holds each range of a topic.
//!
//! Invariant: a range has at most one holder, and is given out only while it has none. A range that must move is
//! first recalled, and stays with its holder until that has released it or is gone.
//!
//! Shares are even, differing by one at most, and sticky: the larger shares go to those that hold most, so only a
//! surplus is ever recalled.

use std::collections::BTreeMap;

/// Drawn at random for each subscription.
pub(crate) type MemberId = u64;

/// A member's hold on a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hold {
    pub member: MemberId,
    /// Higher each time that the group gives out a range.
    pub grant: u64,
    pub is_recalled: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    pub recall: Vec<u32>,
    pub give: Vec<(u32, MemberId)>,
    /// Members that are short of their share until recalled ranges come back, in order.
    pub short: Vec<MemberId>,
}

/// `holds` has an entry for each range, and names only `members`.
pub(super) fn plan(holds: &[Option<Hold>], members: impl Iterator<Item = MemberId>) -> Plan {
    let mut kept: BTreeMap<MemberId, Vec<u32>> = members.map(|member| (member, Vec::new())).collect();
    let mut free = Vec::new();
    for (range, hold) in (0..).zip(holds) {
        match hold {
            None => free.push(range),
            Some(hold) if hold.is_recalled => {}
            Some(hold) => kept.entry(hold.member).or_default().push(range),
        }
    }
    let mut kept = Vec::from_iter(kept);
    kept.sort_by_key(|(_, ranges)| std::cmp::Reverse(ranges.len()));

    let mut plan = Plan::default();
    let mut free = free.into_iter();
    let members = kept.len();
    for (rank, (member, ranges)) in kept.into_iter().enumerate() {
        let share = holds.len() / members + usize::from(rank < holds.len() % members);
        plan.recall.extend(ranges.iter().skip(share));
        let wanted = share.saturating_sub(ranges.len());
        let given_before = plan.give.len();
        plan.give.extend(free.by_ref().take(wanted).map(|range| (range, member)));
        if plan.give.len() - given_before < wanted {
            plan.short.push(member);
        }
    }
    plan.short.sort_unstable();
    plan
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    /// Plans, and releases one recalled range at a time as `picks` choose, until nothing is left to do. Returns the
    /// number of ranges recalled.
    fn settle(holds: &mut [Option<Hold>], members: &BTreeSet<MemberId>, picks: &[usize]) -> usize {
        let mut recalls = 0;
        for pick in picks.iter().cycle() {
            let plan = plan(holds, members.iter().copied());
            recalls += plan.recall.len();
            plan.recall.iter().for_each(|&range| holds[range as usize].as_mut().unwrap().is_recalled = true);
            for (range, member) in plan.give {
                assert_eq!(holds[range as usize].replace(Hold { member, grant: 0, is_recalled: false }), None);
            }
            let mut recalled = Vec::from_iter(holds.iter_mut().filter(|hold| hold.is_some_and(|it| it.is_recalled)));
            assert_eq!(plan.short.is_empty(), recalled.is_empty());
            let Some(index) = pick.checked_rem(recalled.len()) else { break };
            *recalled[index] = None;
        }
        recalls
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 128, failure_persistence: None, ..Config::default() })]

        #[test]
        fn shares_are_even_and_a_join_or_a_leave_moves_only_what_must_move(
            ranges in 1..24usize,
            comings_and_goings in vec(0..8u64, 1..24),
            picks in vec(any::<usize>(), 1..8),
        ) {
            let mut holds = vec![None; ranges];
            let mut members = BTreeSet::new();
            for member in comings_and_goings {
                let joins = members.insert(member) || !members.remove(&member);
                holds.iter_mut().for_each(|hold| _ = hold.take_if(|it: &mut Hold| !members.contains(&it.member)));
                let recalls = settle(&mut holds, &members, &picks);
                prop_assert_eq!(recalls, if joins && members.len() > 1 { ranges / members.len() } else { 0 });
                for &member in &members {
                    let share = holds.iter().filter(|hold| hold.unwrap().member == member).count();
                    prop_assert!((ranges / members.len()..=ranges.div_ceil(members.len())).contains(&share));
                }
            }
        }
    }
}
