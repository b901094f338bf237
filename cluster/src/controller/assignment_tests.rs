use std::sync::Arc;

use rangelog_peer::{
    RangeId,
    messages::control::{AlterTopic, Charter, Flag, Setting, command::Kind, reassignment::Change},
};
use rangelog_protocol::{ErrorKind, NodeLabel, Result};

use super::{
    plan::{Conditions, repair},
    tests::responses,
    upkeep::Upkeep,
};
use crate::{
    Metadata, SealedSegment,
    metadata::{
        command,
        tests::{assign, commit, reassign, register, roll, with_topic},
    },
};

fn change(metadata: &mut Metadata, number: u32, change: Change) -> Result<()> {
    let range = metadata.range_of(metadata.topic("t").unwrap(), number).unwrap();
    commit(metadata, reassign(range, change))
}

fn alter(metadata: &mut Metadata, replicas: Option<u32>, min_insync: &str) -> Result<()> {
    let settings = vec![Setting { key: "min.insync.replicas".to_owned(), value: min_insync.to_owned() }];
    let alter = AlterTopic { name: "t".to_owned(), replicas, settings, ..AlterTopic::default() };
    commit(metadata, command(Kind::AlterTopic(alter)))
}

fn come_to_rest(metadata: &mut Metadata) {
    let mut upkeep = Upkeep::default();
    for _ in 0..8 {
        upkeep.review(Arc::new(metadata.clone()), Conditions::default());
        [upkeep.plan(true), responses(metadata)].concat().into_iter().for_each(|it| commit(metadata, it).unwrap());
    }
}

fn homes(metadata: &Metadata) -> Vec<u32> {
    metadata.nodes_of(metadata.range(RangeId(1)).unwrap()).into_iter().map(|label| label.0).collect()
}

#[test]
fn an_assignment_may_not_crowd_a_rack_while_another_has_room() {
    let mut metadata = Metadata::founded(&Charter::default());
    for (node, rack) in (1..).zip(["a", "a", "a", "b", "b", "c"]) {
        commit(&mut metadata, register(node, node as u32, Some(rack))).unwrap();
    }
    let is_accepted =
        |nodes: &[u32]| metadata.check_nodes(&Vec::from_iter(nodes.iter().copied().map(NodeLabel))).is_ok();
    assert!([&[1][..], &[3, 5, 6], &[1, 2, 4, 6], &[1, 2, 3, 4, 5, 6]].into_iter().all(is_accepted));
    assert!(![&[][..], &[1, 2], &[1, 2, 4], &[1, 2, 3, 4, 6], &[1, 4, 4], &[1, 4, 7]].into_iter().any(is_accepted));
}

#[test]
fn a_topic_takes_the_replica_count_that_all_its_ranges_have_been_moved_to() {
    let mut metadata = with_topic(4, 2, 1);
    let counts = [0, 1].map(|range| {
        change(&mut metadata, range, assign(&[2, 3, 4])).unwrap();
        assert!(alter(&mut metadata, None, "3").is_err(), "a majority of that range is two");
        come_to_rest(&mut metadata);
        metadata.topic("t").unwrap().replicas
    });
    assert_eq!(counts, [1, 3]);
}

#[test]
fn assigned_ranges_follow_a_new_replica_count_on_the_nodes_named_first() {
    let mut metadata = with_topic(4, 1, 3);
    roll(&mut metadata, RangeId(1), 10);
    change(&mut metadata, 0, assign(&[4, 3, 2])).unwrap();
    alter(&mut metadata, Some(2), "").unwrap();
    come_to_rest(&mut metadata);
    assert_eq!(homes(&metadata), [3, 4]);
    alter(&mut metadata, Some(4), "").unwrap();
    come_to_rest(&mut metadata);
    assert_eq!((homes(&metadata), metadata.under_replicated()), (vec![1, 2, 3, 4], 0));
}

#[test]
fn no_node_leaves_while_a_range_has_a_copy_on_every_one() {
    let mut metadata = with_topic(4, 2, 3);
    change(&mut metadata, 0, assign(&[1, 2, 3, 4])).unwrap();
    assert_eq!(metadata.apply(&command(Kind::Decommission(4))).unwrap_err().kind(), ErrorKind::Conflict);
    change(&mut metadata, 0, Change::Remove(Flag {})).unwrap();
    metadata.apply(&command(Kind::Decommission(4))).unwrap();
}

#[test]
fn a_segment_that_is_short_of_copies_is_completed_before_it_is_moved() {
    let mut metadata = with_topic(6, 1, 3);
    change(&mut metadata, 0, assign(&[1, 2, 3])).unwrap();
    come_to_rest(&mut metadata);
    roll(&mut metadata, RangeId(1), 10);
    change(&mut metadata, 0, assign(&[4, 5, 6])).unwrap();

    let range = metadata.range(RangeId(1)).unwrap();
    let whole = range.sealed.iter().next().unwrap();
    let with_holders =
        |count: usize| SealedSegment { holders: whole.replicas[..count].to_vec().into(), ..whole.clone() };
    let is_moved = |count| repair(&metadata, &Conditions::default(), range, &with_holders(count)).is_some();
    assert_eq!([2, 3].map(is_moved), [false, true]);
}
