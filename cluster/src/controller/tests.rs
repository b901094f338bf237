use std::{collections::BTreeSet, sync::Arc, time::Duration};

use proptest::prelude::*;
use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{Command, RangeCommand, ReportCopy, command::Kind, range_command::Change},
};
use rangelog_protocol::{Offset, topic::TopicSettings};

use super::{
    plan::Conditions,
    retention::{NOTHING_OWED, new_start},
    upkeep::Upkeep,
    voters,
};
use crate::{
    Load, Metadata, MetadataBuilder,
    metadata::{
        command,
        tests::{arbitrary, commit, register, roll, seal, seeded, status, with_primaries, with_topic},
    },
    placement::is_fit,
    raft::{GroupChange, RaftGroup},
};

fn nodes(ids: &[u64]) -> BTreeSet<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

#[test]
fn retention_keeps_at_least_the_bytes_and_the_age_that_it_was_told_to() {
    let mut metadata = with_topic(1, 1, 1);
    // Three segments of ten one-byte records. Their own timestamps are long past, missing and far ahead.
    for (max_timestamp, sealed_at) in [(0, 150), (-1, 200), (i64::MAX, 300)] {
        let mut command = seal(&metadata, RangeId(1), 10);
        if let Some(Kind::Range(RangeCommand { change: Some(Change::Seal(seal)), .. })) = &mut command.kind {
            seal.max_timestamp = max_timestamp;
        }
        crate::placement::complete(&metadata, &mut command, sealed_at);
        metadata.apply(&command).unwrap();
    }
    let start_if_owed = |bytes, age_ms: Option<u64>, now_ms, owed| {
        let mut settings = TopicSettings::default();
        settings.retention_bytes = bytes;
        settings.retention_age = age_ms.map(Duration::from_millis);
        new_start(metadata.range(RangeId(1)).unwrap(), &settings, 0, now_ms, owed).map_or(0, |start| start.0)
    };
    let start = |bytes, age_ms, now_ms| start_if_owed(bytes, age_ms, now_ms, NOTHING_OWED);
    assert_eq!([31, 21, 20, 11, 10, 0].map(|bytes| start(Some(bytes), None, i64::MAX)), [0, 0, 10, 10, 20, 30]);
    assert_eq!([i64::MIN, 200, 201, 251, 351].map(|now| start(None, Some(50), now)), [0, 0, 10, 20, 30]);
    assert_eq!([9, 10, 29].map(|owed| start_if_owed(None, Some(50), 351, Offset(owed))), [0, 10, 20]);
    assert_eq!(start_if_owed(Some(10), Some(50), 351, Offset(0)), 20, "a size limit waits for no queue");
}

#[test]
fn a_replacement_votes_only_once_it_has_caught_up() {
    let mut metadata = MetadataBuilder::new(3).0;
    for command in [status(&metadata, NodeId(3), false, false), register(30, 3, None)] {
        metadata.apply(&command).unwrap();
    }
    let plan = |all: &[u64], voters: &[u64], caught_up: &[u64]| {
        let group =
            RaftGroup { nodes: nodes(all), voters: nodes(voters), caught_up: nodes(caught_up), changing: false };
        voters::plan(&metadata, &group, &BTreeSet::new(), NodeId(1))
    };
    assert_eq!(plan(&[1, 2, 3], &[1, 2, 3], &[1, 2]), Some(GroupChange::AddLearners(nodes(&[30]))));
    assert_eq!(plan(&[1, 2, 3, 30], &[1, 2, 3], &[1]), None, "the new voters could not commit the change");
    assert_eq!(plan(&[1, 2, 3, 30], &[1, 2, 3], &[1, 2]), Some(GroupChange::SetVoters(nodes(&[1, 2]))));
    assert_eq!(plan(&[1, 2, 3, 30], &[1, 2], &[1, 2]), Some(GroupChange::RemoveLearners(nodes(&[3]))));
    assert_eq!(plan(&[1, 2, 30], &[1, 2], &[1, 2, 30]), Some(GroupChange::SetVoters(nodes(&[1, 2, 30]))));
    assert_eq!(plan(&[1, 2, 30], &[1, 2, 30], &[1, 2, 30]), None);
}

#[test]
fn segments_retire_a_part_at_a_time() {
    let mut metadata = with_primaries(2, &[1; 2100]);
    let mut upkeep = Upkeep::default();
    metadata.apply(&status(&metadata, NodeId(1), true, true)).unwrap();
    let mut step = |metadata: &mut Metadata| {
        upkeep.review(Arc::new(metadata.clone()), Conditions::default());
        upkeep.plan(false).iter().map(|command| metadata.apply(command).unwrap()).count()
    };
    assert_eq!([step(&mut metadata), step(&mut metadata)], [2048, 0]);
    roll(&mut metadata, RangeId(1), 0);
    assert_eq!(step(&mut metadata), 1);
}

/// What primaries, sealers and replica managers would do next.
pub(super) fn responses(metadata: &Metadata) -> Vec<Command> {
    let mut commands = Vec::new();
    for range in metadata.ranges() {
        let active = range.active.as_ref().unwrap();
        if active.retiring || metadata.needs_fence(active) {
            commands.push(seal(metadata, range.id, 0));
        }
        for sealed in range.sealed.iter().filter(|sealed| sealed.holders.iter().any(|&at| metadata.is_alive(at))) {
            let lacking = sealed.replicas.iter().filter(|&&at| metadata.is_alive(at) && !sealed.holders.contains(&at));
            let report = |node: &NodeId| ReportCopy { node: node.0, revision: sealed.revision, held: true };
            commands.extend(lacking.map(|node| range.command(sealed.segment.id, Change::ReportCopy(report(node)))));
        }
    }
    commands
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn from_any_state_the_plans_come_to_rest_and_give_up_no_needed_copy(
        steps in prop::collection::vec(any::<(u8, u8, u8)>(), 0..60),
        healed: bool,
    ) {
        let mut metadata = MetadataBuilder::new(4).0;
        for step in steps {
            let command = arbitrary(&metadata, step);
            _ = commit(&mut metadata, command);
        }
        let members: Vec<NodeId> = metadata.members().map(|member| member.id).collect();
        for &node in &members[..if healed { members.len() } else { 1 }] {
            metadata.apply(&status(&metadata, node, true, false)).unwrap();
        }
        let staying: Vec<NodeId> = metadata.members().filter(|at| !at.leaving).map(|at| at.id).collect();
        metadata.set_raft_state(0, staying.into_iter().take(5));

        let mut upkeep = Upkeep::default();
        let start = metadata.clone();
        for step in 0.. {
            prop_assert!(step < 12, "the plans never end");
            let overdue = metadata.members().filter(|member| !member.alive).map(|member| member.id).collect();
            upkeep.review(Arc::new(metadata.clone()), Conditions { overdue, calm: true });
            let commands = [upkeep.plan(true), responses(&metadata)].concat();
            if commands.is_empty() {
                break;
            }
            commands.into_iter().try_for_each(|command| commit(&mut metadata, command)).unwrap();
        }

        let mut lost = 0;
        for range in metadata.ranges() {
            let wanted = metadata.replicas_of(range) as usize;
            for (now, then) in range.sealed.iter().zip(start.range(range.id).unwrap().sealed.iter()) {
                let live = |of: &Metadata, nodes: &[NodeId]| nodes.iter().filter(|&&node| of.is_alive(node)).count();
                prop_assert!(live(&metadata, &now.holders) >= live(&start, &then.holders).min(wanted));
                lost += u64::from(live(&start, &then.holders) == 0);
            }
        }
        let fit = metadata.members().filter(|member| is_fit(member));
        let fewest = fit.map(|member| metadata.load(member.id).primaries).min().unwrap_or(u64::MAX - 1);
        for range in metadata.ranges() {
            let active = range.active.as_ref().unwrap();
            let mut assigned = metadata.assigned(range).filter(|member| is_fit(member));
            prop_assert!(assigned.all(|member| active.replicas.contains(&member.id)));
            prop_assert!(range.assignment.is_some() || metadata.load(active.primary).primaries <= fewest + 1);
            prop_assert!(!(healed && lost == 0 && range.is_moving()), "{range:?}");
        }
        if healed {
            prop_assert_eq!(metadata.under_replicated(), lost);
            prop_assert!(lost > 0 || metadata.members().all(|member| !member.leaving));
        }
    }
}

#[test]
fn a_leaving_member_is_not_removed_while_a_segment_names_it() {
    let mut metadata = with_primaries(4, &[1]);
    for kind in [Kind::Decommission(2), Kind::Remove(2)] {
        metadata.apply(&command(kind)).unwrap();
    }
    assert!(metadata.member(NodeId(2)).is_some() && metadata.load(NodeId(2)) != Load::default());
}
