use std::collections::BTreeSet;

use proptest::prelude::*;
use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{Charter, RangeCommand, command::Kind, range_command::Change},
};

use super::is_fit;
use crate::{
    ActiveSegment, Metadata, MetadataBuilder,
    metadata::tests::{arbitrary, commit, create, register, roll, seal, seeded, status, with_primaries, with_topic},
};

fn active(metadata: &Metadata, range: u64) -> ActiveSegment {
    metadata.range(RangeId(range)).unwrap().active.clone().unwrap()
}

#[test]
fn ten_thousand_ranges_spread_evenly() {
    let metadata = with_topic(5, 10_000, 3);
    assert!(metadata.members().map(|member| metadata.load(member.id)).all(|l| (l.primaries, l.active) == (2000, 6000)));
}

#[test]
fn replicas_go_to_different_racks_even_if_that_is_uneven() {
    let mut metadata = Metadata::founded(&Charter::default());
    for (node, rack) in (1..).zip(["a", "a", "a", "b", "c"]) {
        commit(&mut metadata, register(node, node as u32, Some(rack))).unwrap();
    }
    commit(&mut metadata, create("t", 20, 3)).unwrap();
    for range in 1..=20 {
        let replicas = active(&metadata, range).replicas;
        let racks = replicas.iter().map(|&node| &metadata.member(node).unwrap().rack);
        assert_eq!(racks.collect::<BTreeSet<_>>().len(), 3);
    }
}

#[test]
fn a_roll_moves_the_primary_only_if_the_load_is_uneven() {
    let mut metadata = with_primaries(3, &[3, 3, 3, 2]);
    let primaries = [1, 2, 3, 4].map(|range| {
        roll(&mut metadata, RangeId(range), 5);
        active(&metadata, range).primary.0
    });
    assert_eq!(primaries, [1, 3, 3, 2]);
}

#[test]
fn a_failover_goes_to_a_node_that_holds_the_segment_however_busy() {
    let mut metadata = with_primaries(4, &[1, 3, 3]);
    let dies = status(&metadata, NodeId(1), false, false);
    let mut seal = seal(&metadata, RangeId(1), 5);
    if let Some(Kind::Range(RangeCommand { change: Some(Change::Seal(seal)), .. })) = &mut seal.kind {
        seal.holders = vec![1, 3];
    }
    for command in [dies, seal] {
        commit(&mut metadata, command).unwrap();
    }
    assert_eq!(active(&metadata, 1).primary, NodeId(3));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_new_segment_has_all_its_replicas_and_the_fittest_nodes(
        steps in prop::collection::vec(any::<(u8, u8, u8)>(), 0..80),
    ) {
        let mut metadata = MetadataBuilder::new(4).0;
        for step in steps {
            let before = metadata.clone();
            _ = commit(&mut metadata, arbitrary(&before, step));
            for range in metadata.ranges() {
                let new = range.active.as_ref().filter(|active| active.segment.id >= before.next_segment_id());
                let Some(new) = new else { continue };
                let wanted = metadata.replicas_of(range) as usize;
                prop_assert_eq!(new.replicas.iter().collect::<BTreeSet<_>>().len(), wanted);
                let fit = metadata.members().filter(|member| is_fit(member)).count().min(wanted);
                prop_assert!(new.replicas[..fit].iter().all(|&node| is_fit(metadata.member(node).unwrap())));
                prop_assert_eq!(new.run, metadata.member(new.primary).unwrap().run);
            }
        }
    }
}
