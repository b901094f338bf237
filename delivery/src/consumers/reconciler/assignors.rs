//! Chooses which member is to have each partition.
//!
//! Promise: each partition that somebody subscribes to goes to exactly one subscriber, and a target that is given back
//! unchanged stays unchanged. So a new coordinator, which assigns afresh, moves nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rangelog_protocol::TopicId;

use crate::assignment::{Partition, Partitions};

/// The topics that a member reads, each with its number of partitions.
pub type Topics = BTreeMap<TopicId, u32>;

/// A way of assigning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assignor {
    /// Evens out the members' numbers of partitions, and moves as few as that allows.
    #[default]
    Uniform,
    /// Divides each topic into consecutive runs, so that topics of one width are divided alike.
    Range,
}

pub struct Candidate<'a> {
    /// Members that subscribe alike should share it, which spares comparing their topics.
    pub topics: Arc<Topics>,
    pub target: &'a Partitions,
}

/// Topics that have the same subscribers, by their places among the candidates.
struct Pool {
    topics: Topics,
    subscribers: Vec<usize>,
}

impl Assignor {
    /// Every assignor.
    pub const ALL: [Self; 2] = [Self::Uniform, Self::Range];

    /// What `group.remote.assignor` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// The new target of each candidate.
    pub(super) fn assign(self, candidates: &[Candidate]) -> Vec<Partitions> {
        match self {
            Self::Uniform => uniform(&pools_of(candidates), candidates),
            Self::Range => range(&pools_of(candidates), candidates.len()),
        }
    }
}

/// Those with the fewest subscribers come first, since they leave the least choice.
fn pools_of(candidates: &[Candidate]) -> Vec<Pool> {
    let mut alike = BTreeMap::<*const Topics, Vec<usize>>::new();
    candidates.iter().enumerate().for_each(|(at, it)| alike.entry(Arc::as_ptr(&it.topics)).or_default().push(at));
    let alike = Vec::from_iter(alike.into_values());

    let mut readers = BTreeMap::<(TopicId, u32), Vec<usize>>::new();
    for (subscription, members) in alike.iter().enumerate() {
        for (&topic, &width) in candidates[members[0]].topics.iter() {
            readers.entry((topic, width)).or_default().push(subscription);
        }
    }
    let mut pooled = BTreeMap::<Vec<usize>, Topics>::new();
    readers.into_iter().for_each(|((topic, width), it)| _ = pooled.entry(it).or_default().insert(topic, width));
    let mut pools = Vec::from_iter(pooled.into_iter().map(|(subscriptions, topics)| {
        let subscribers = BTreeSet::from_iter(subscriptions.iter().flat_map(|&it| &alike[it]).copied());
        Pool { topics, subscribers: Vec::from_iter(subscribers) }
    }));
    pools.sort_by_key(|pool| (pool.subscribers.len(), pool.topics.keys().next().copied()));
    pools
}

fn range(pools: &[Pool], members: usize) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); members];
    for Pool { topics, subscribers } in pools {
        for (&topic, &width) in topics {
            let (each, extra) = (width as usize / subscribers.len(), width as usize % subscribers.len());
            let mut partitions = (0..width).map(|partition| (topic, partition));
            for (rank, &member) in subscribers.iter().enumerate().take(width as usize) {
                targets[member].extend(partitions.by_ref().take(each + usize::from(rank < extra)));
            }
        }
    }
    targets
}

fn uniform(pools: &[Pool], candidates: &[Candidate]) -> Vec<Partitions> {
    let pool_of = pools.iter().enumerate().flat_map(|(at, pool)| pool.topics.keys().map(move |&topic| (topic, at)));
    let pool_of = BTreeMap::from_iter(pool_of);
    let mut shares = Vec::from_iter(pools.iter().map(|_| Shares::new()));
    let mut loads = vec![0; candidates.len()];
    let mut kept = Partitions::new();
    for (member, Candidate { topics, target }) in candidates.iter().enumerate() {
        for &(topic, partition) in *target {
            if topics.get(&topic).is_some_and(|&width| partition < width) && kept.insert((topic, partition)) {
                shares[pool_of[&topic]].entry(member).or_default().insert((partition, topic));
                loads[member] += 1;
            }
        }
    }
    for (pool, shares) in pools.iter().zip(&mut shares) {
        let all = pool.topics.iter().flat_map(|(&topic, &width)| (0..width).map(move |partition| (topic, partition)));
        deal(all.filter(|partition| !kept.contains(partition)), &pool.subscribers, shares, &mut loads);
    }
    // Each move lowers the sum of the loads' squares, so this ends.
    while pools.iter().zip(&mut shares).map(|(pool, it)| level(&pool.subscribers, it, &mut loads)).sum::<usize>() > 0 {}

    let mut targets = vec![Partitions::new(); candidates.len()];
    for (member, share) in shares.into_iter().flatten() {
        targets[member].extend(share.into_iter().map(|(partition, topic)| (topic, partition)));
    }
    targets
}

/// What each member has of one pool. A share is ordered by partition first, so that what is taken from its end is a
/// little of every topic, and not all of one that may be the busiest.
type Shares = BTreeMap<usize, BTreeSet<(u32, TopicId)>>;

/// Gives each partition to the subscriber that has the fewest.
fn deal(partitions: impl Iterator<Item = Partition>, subscribers: &[usize], shares: &mut Shares, loads: &mut [usize]) {
    let mut by_load = BTreeSet::from_iter(subscribers.iter().map(|&member| (loads[member], member)));
    for (topic, partition) in partitions {
        let (_, member) = by_load.pop_first().expect("a pool has subscribers");
        shares.entry(member).or_default().insert((partition, topic));
        loads[member] += 1;
        by_load.insert((loads[member], member));
    }
}

/// Moves partitions from those that have the most to those that have the fewest, and says how many.
fn level(subscribers: &[usize], shares: &mut Shares, loads: &mut [usize]) -> usize {
    let mut by_load = BTreeSet::from_iter(subscribers.iter().map(|&member| (loads[member], member)));
    let mut moves = 0;
    while let Some((most, giver)) = by_load.pop_last()
        && by_load.first().is_some_and(|&(fewest, _)| fewest + 1 < most)
    {
        // A member's load may all be in other pools.
        let Some(partition) = shares.get_mut(&giver).and_then(BTreeSet::pop_last) else { continue };
        let (_, taker) = by_load.pop_first().expect("it has just been seen");
        shares.entry(taker).or_default().insert(partition);
        loads[giver] -= 1;
        loads[taker] += 1;
        by_load.extend([giver, taker].map(|member| (loads[member], member)));
        moves += 1;
    }
    moves
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn topics(widths: &[u32]) -> Arc<Topics> {
        Arc::new((1..).map(TopicId).zip(widths.iter().copied()).filter(|&(_, width)| width > 0).collect())
    }

    fn assign(assignor: Assignor, subscriptions: &[Arc<Topics>], before: &[Partitions]) -> Vec<Partitions> {
        let none = Partitions::new();
        let candidates = subscriptions.iter().enumerate();
        let candidates =
            candidates.map(|(at, it)| Candidate { topics: it.clone(), target: before.get(at).unwrap_or(&none) });
        assignor.assign(&Vec::from_iter(candidates))
    }

    #[test]
    fn a_newcomer_takes_only_its_share_and_some_of_each_topic() {
        let both = topics(&[1000, 1000]);
        let before = assign(Assignor::Uniform, &vec![both.clone(); 200], &[]);
        let after = assign(Assignor::Uniform, &vec![both.clone(); 201], &before);
        assert!(before.iter().zip(&after).all(|(before, after)| after.is_subset(before)));
        assert_eq!(after[200].len(), 9);

        let alone = assign(Assignor::Uniform, std::slice::from_ref(&both), &[]);
        let second = &assign(Assignor::Uniform, &vec![both; 2], &alone)[1];
        assert_eq!(second.iter().filter(|(topic, _)| *topic == TopicId(1)).count(), 500);
    }

    #[test]
    fn range_divides_topics_of_one_width_alike() {
        let targets = assign(Assignor::Range, &vec![topics(&[5, 5]); 2], &[]);
        let runs =
            |run: std::ops::Range<u32>| Partitions::from_iter(run.flat_map(|n| [1, 2].map(|it| (TopicId(it), n))));
        assert_eq!(targets, [runs(0..3), runs(3..5)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(848), ..Default::default() })]

        #[test]
        fn each_partition_goes_to_one_subscriber_and_stays_there(
            widths in prop::collection::vec(1..20_u32, 4),
            rounds in prop::collection::vec(prop::collection::vec(0..16_u32, 0..8), 1..4),
        ) {
            let subscription = |mask: &u32| topics(&Vec::from_iter((0..4).map(|at| widths[at] * (mask >> at & 1))));
            for assignor in Assignor::ALL {
                let mut targets = Vec::new();
                for masks in &rounds {
                    let subscriptions = Vec::from_iter(masks.iter().map(subscription));
                    targets = assign(assignor, &subscriptions, &targets);
                    prop_assert_eq!(&assign(assignor, &subscriptions, &targets), &targets);

                    let wanted = Topics::from_iter(subscriptions.iter().flat_map(|it| (**it).clone()));
                    let given = Partitions::from_iter(targets.iter().flatten().copied());
                    prop_assert_eq!(given.len(), wanted.values().sum::<u32>() as usize);
                    prop_assert_eq!(given.len(), targets.iter().map(Partitions::len).sum::<usize>());
                    for (own, target) in subscriptions.iter().zip(&targets) {
                        for (topic, partition) in target {
                            prop_assert!(own.get(topic).is_some_and(|width| partition < width));
                            let mut rivals = subscriptions.iter().zip(&targets).filter(|(it, _)| it.contains_key(topic));
                            prop_assert!(assignor == Assignor::Range || rivals.all(|(_, it)| it.len() + 1 >= target.len()));
                        }
                    }
                }
            }
        }
    }
}
