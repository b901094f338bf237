//! Native groups: who holds which range, and what comes again, as members and nodes come and go.

use std::collections::BTreeSet;

use rangelog_client::{ErrorKind, GroupDescription, GroupReset, ResetTo, Result, Start, TopicOptions};
use rangelog_cluster::{InternalTopic, Range};
use rangelog_protocol::{
    Offset,
    api::{self, subscribe_response::Event},
    checksum,
};
use rangelog_tests::{
    simulation::{CLIENTS, Host, Setup, Simulation},
    workload::Subject,
};

use crate::{
    subscribers::{Bare, EVENTUALLY, PROMPTLY, Subscriber, offsets, produce, pushed},
    support::{SECOND, kind, ms, power_cycle},
};

const GROUP: &str = "billing";

/// Three nodes, and a topic with this many records in each of its ranges.
fn stage(ranges: u32, records: usize) -> (Simulation, Subject) {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(4)).start_with_topic("orders", TopicOptions::new().ranges(ranges));
    produce(&mut sim, &topic, records);
    (sim, topic)
}

fn join(sim: &mut Simulation, nodes: &[Host]) -> Subscriber {
    Subscriber::open(sim, nodes, "orders", |it| it.group(GROUP)).unwrap()
}

fn join_bare(sim: &mut Simulation, node: Host) -> Bare {
    let membership = Some(api::Membership { group: GROUP.to_owned(), ..Default::default() });
    Bare::open(sim, node, api::Subscription { topic: "orders".to_owned(), membership, ..Default::default() })
}

fn describe(sim: &mut Simulation) -> Result<GroupDescription> {
    sim.ask(|client| async move { client.describe_group(GROUP).await })
}

fn committed(sim: &mut Simulation) -> Vec<Option<u64>> {
    describe(sim).unwrap().ranges.iter().map(|range| range.committed).collect()
}

fn holders(sim: &mut Simulation) -> Vec<Option<String>> {
    describe(sim).unwrap().ranges.into_iter().map(|range| range.member).collect()
}

/// The range of the internal topic that the group lives in. The rule is a stored format.
fn home(sim: &Simulation) -> Range {
    let metadata = sim.metadata();
    let id = metadata.internal_topic(InternalTopic::Groups).unwrap().ranges[checksum(GROUP.as_bytes()) % 16];
    Range::clone(metadata.range(id).unwrap())
}

/// The group's coordinator, and the other two nodes. It makes the group, without a position.
fn coordinator_and_others(sim: &mut Simulation) -> (Host, [Host; 2]) {
    join(sim, &[1]).close(sim).unwrap();
    let coordinator = sim.label(home(sim).active.unwrap().primary);
    (coordinator, sim.others(&[coordinator]).try_into().unwrap())
}

#[test]
fn a_dead_members_unacknowledged_records_are_delivered_again_in_order() {
    let (mut sim, _) = stage(1, 8);
    let mut first = join(&mut sim, &[1]);
    let handled = first.take(&mut sim, 6);
    first.commit(&mut sim, &handled[..3]).unwrap();
    let mut second = join(&mut sim, &[2]);
    assert_eq!(second.drain(&mut sim), []);

    drop(first);
    assert_eq!(offsets(&second.drain(&mut sim)), [3, 4, 5, 6, 7]);
}

#[test]
fn a_member_that_dies_with_its_node_loses_its_range_when_its_lease_ends() {
    let (mut sim, _) = stage(1, 4);
    let (coordinator, [frontend, _]) = coordinator_and_others(&mut sim);
    let mut first = join(&mut sim, &[frontend]);
    let handled = first.take(&mut sim, 3);
    first.commit(&mut sim, &handled[..1]).unwrap();
    let mut second = join(&mut sim, &[coordinator]);

    sim.power_cut(frontend);
    assert_eq!(offsets(&second.take(&mut sim, 3)), [1, 2, 3]);
}

#[test]
fn a_crashed_coordinators_groups_move_and_their_members_carry_on() {
    let (mut sim, topic) = stage(1, 4);
    let (coordinator, [frontend, other]) = coordinator_and_others(&mut sim);
    let mut member = join(&mut sim, &[frontend]);
    let handled = member.take(&mut sim, 4);
    member.commit(&mut sim, &handled[..2]).unwrap();
    let before = holders(&mut sim);

    sim.power_cut(coordinator);
    assert_eq!(committed(&mut sim), [Some(2)]);
    assert_ne!(sim.label(home(&sim).active.unwrap().primary), coordinator);
    member.commit(&mut sim, &handled).unwrap();
    sim.run_for(SECOND * 15);
    sim.produce_through(&[other], &topic, 0).unwrap();
    assert_eq!(offsets(&member.drain(&mut sim)), [4]);
    assert_eq!((committed(&mut sim), holders(&mut sim)), (vec![Some(4)], before));
}

#[test]
fn a_coordinator_that_is_cut_off_answers_no_acknowledgement() {
    let (mut sim, _) = stage(1, 2);
    let (coordinator, _) = coordinator_and_others(&mut sim);
    let mut member = join_bare(&mut sim, coordinator);
    let sent = member.hear(&mut sim).unwrap();
    let &api::Pushed { range, grant, .. } = pushed(&sent).last().unwrap();
    let [first, second] = [1, 2].map(|offset| api::HeldOffset { range, grant, offset });
    member.acknowledge(first);
    assert_eq!(member.hear(&mut sim), Ok(vec![Event::Committed(first)]));

    sim.isolate(coordinator);
    member.acknowledge(second);
    assert_eq!(member.hear(&mut sim), Ok(vec![]));
    sim.power_cut(coordinator);
    assert_eq!(committed(&mut sim), [Some(1)]);
}

#[test]
fn a_member_whose_node_crashes_keeps_its_range_and_is_handed_nothing_twice() {
    let (mut sim, _) = stage(1, 5);
    let (coordinator, [frontend, other]) = coordinator_and_others(&mut sim);
    let mut member = join(&mut sim, &[frontend, other]);
    let mut standby = join(&mut sim, &[coordinator]);
    let handled = member.take(&mut sim, 3);

    sim.crash(frontend);
    member.commit(&mut sim, &handled).unwrap();
    assert_eq!(offsets(&member.take(&mut sim, 2)), [3, 4]);
    assert_eq!((committed(&mut sim), standby.drain(&mut sim)), (vec![Some(3)], vec![]));
}

#[test]
fn two_members_never_hold_one_range_even_if_one_cannot_be_told() {
    for client_is_cut_off in [false, true] {
        let (mut sim, _) = stage(1, 4);
        let (coordinator, [frontend, _]) = coordinator_and_others(&mut sim);
        let mut first = join(&mut sim, &[frontend]);
        let handled = first.take(&mut sim, 1);
        let mut second = join(&mut sim, &[coordinator]);
        // The frontend still hears from a leader, unless that is the coordinator, so only its lease can stop it.
        sim.sever(frontend, coordinator);
        if client_is_cut_off {
            sim.sever(frontend, CLIENTS);
        }

        assert_eq!(offsets(&second.take(&mut sim, 1)), [0]);
        // It had been sent the other three, and has given them up.
        assert!(!matches!(first.next(&mut sim, PROMPTLY), Ok(Some(_))));
        sim.heal();
        assert!(first.commit(&mut sim, &handled).is_err());
        assert_eq!(committed(&mut sim), [None]);
    }
}

#[test]
fn a_join_and_a_leave_move_only_what_must_move_and_nobody_else_pauses() {
    let (mut sim, topic) = stage(4, 1);
    let mut first = join(&mut sim, &[1]);
    let unacknowledged = first.take(&mut sim, 4);
    let mut second = join(&mut sim, &[2]);
    produce(&mut sim, &topic, 1);

    // The two recalled ranges wait for their acknowledgements, and the other two go on.
    let kept = BTreeSet::from_iter(first.drain(&mut sim).iter().map(|record| record.range));
    assert_eq!((kept.len(), second.drain(&mut sim)), (2, vec![]));
    first.commit(&mut sim, &unacknowledged).unwrap();
    let moved = second.drain(&mut sim);
    assert!(offsets(&moved) == [1, 1] && moved.iter().all(|record| !kept.contains(&record.range)), "{moved:?}");

    second.commit(&mut sim, &moved[..1]).unwrap();
    second.close(&mut sim).unwrap();
    assert_eq!(first.drain(&mut sim), moved[1..]);
}

#[test]
fn a_stalled_member_loses_a_recalled_range_and_its_acknowledgement_is_refused() {
    let (mut sim, _) = stage(2, 1);
    let mut stalled = join_bare(&mut sim, 1);
    let sent = stalled.hear(&mut sim).unwrap();
    let taken = join(&mut sim, &[2]).take(&mut sim, 1)[0].range;

    for &api::Pushed { range, grant, next, .. } in pushed(&sent) {
        stalled.acknowledge(api::HeldOffset { range, grant, offset: next });
    }
    let refusals = stalled.hear(&mut sim).unwrap().into_iter().filter_map(|event| match event {
        Event::Refused(it) => Some((it.acknowledgement?.range, it.error?.kind)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(refusals), [(taken, "RANGE_LOST".to_owned())]);
    assert_eq!(committed(&mut sim), [0, 1].map(|range| (range != taken).then_some(1)));
}

#[test]
fn a_late_acknowledgement_does_not_bring_back_a_deleted_group() {
    let (mut sim, _) = stage(1, 2);
    let (coordinator, [frontend, _]) = coordinator_and_others(&mut sim);
    let mut bare = join_bare(&mut sim, frontend);
    let mut member = join(&mut sim, &[frontend]);
    let sent = bare.hear(&mut sim).unwrap();
    let &api::Pushed { range, grant, next, .. } = pushed(&sent).last().unwrap();

    // The acknowledgement reaches the frontend, and is then held up for longer than any lease.
    sim.network().delay(frontend, coordinator, SECOND);
    bare.acknowledge(api::HeldOffset { range, grant, offset: next });
    sim.freeze(frontend);
    sim.run_for(SECOND * 15);
    let client = sim.client_of(&[coordinator], SECOND);
    sim.run(async move { client.delete_group(GROUP).await }).unwrap();
    sim.heal();
    sim.thaw(frontend);

    assert_eq!(kind(member.next(&mut sim, EVENTUALLY)), Some(ErrorKind::UnknownGroup));
    assert!(bare.hear(&mut sim).is_err());
    assert_eq!(kind(describe(&mut sim)), Some(ErrorKind::UnknownGroup));
}

#[test]
fn a_group_is_reset_or_deleted_only_while_it_has_no_members() {
    let (mut sim, _) = stage(2, 3);
    let reset = |sim: &mut Simulation, reset| sim.ask(|client| async move { client.reset_group(reset).await });
    let delete = |sim: &mut Simulation| sim.ask(|client| async move { client.delete_group(GROUP).await });
    let to = |to| GroupReset::new(GROUP, "orders", to);
    assert_eq!([kind(reset(&mut sim, to(ResetTo::End))), kind(delete(&mut sim))], [Some(ErrorKind::UnknownGroup); 2]);

    let mut member = Subscriber::open(&mut sim, &[1], "orders", |it| it.group(GROUP).start(Start::End)).unwrap();
    assert_eq!(member.drain(&mut sim), []);
    assert_eq!([kind(reset(&mut sim, to(ResetTo::End))), kind(delete(&mut sim))], [Some(ErrorKind::Conflict); 2]);
    member.close(&mut sim).unwrap();

    assert_eq!(kind(reset(&mut sim, to(ResetTo::Offset(4)))), Some(ErrorKind::OffsetOutOfRange));
    let planned = reset(&mut sim, to(ResetTo::Beginning).dry_run(true)).unwrap();
    assert_eq!((planned[1].before, planned[1].after, committed(&mut sim)), (Some(3), 0, vec![Some(3); 2]));
    reset(&mut sim, to(ResetTo::Offset(1)).range(1)).unwrap();
    let mut member = Subscriber::open(&mut sim, &[2], "orders", |it| it.group(GROUP).start(Start::End)).unwrap();
    assert_eq!(offsets(&member.drain(&mut sim)), [1, 2]);
}

#[test]
fn a_dry_run_of_a_reset_shows_what_would_change_and_leaves_the_members_alone() {
    let (mut sim, _) = stage(1, 3);
    let mut member = join(&mut sim, &[1]);
    let handled = member.take(&mut sim, 3);
    member.commit(&mut sim, &handled[..2]).unwrap();

    let reset = GroupReset::new(GROUP, "orders", ResetTo::Beginning).dry_run(true);
    let planned = sim.ask(|client| async move { client.reset_group(reset).await }).unwrap();
    assert_eq!((planned[0].before, planned[0].after, committed(&mut sim)), (Some(2), 0, vec![Some(2)]));
    member.commit(&mut sim, &handled).unwrap();
}

#[test]
fn a_group_that_trimming_overtakes_goes_on_from_the_start_and_says_so() {
    let (mut sim, _) = stage(1, 6);
    join(&mut sim, &[1]).commit_and_leave(&mut sim, 1);
    sim.ask(|client| async move { client.advance_start("orders", 0, 4).await }).unwrap();

    let mut member = join(&mut sim, &[1]);
    assert_eq!((offsets(&member.drain(&mut sim)), member.client().skipped()), (vec![4, 5], 3));
    member.close(&mut sim).unwrap();
    assert_eq!(committed(&mut sim), [Some(4)]);
}

#[test]
fn a_position_past_the_end_is_refused_rather_than_waited_for() {
    let (mut sim, _) = stage(1, 2);
    let mut first = join_bare(&mut sim, 1);
    let heard = first.hear(&mut sim).unwrap();
    let [Event::Opened(opened), Event::Assigned(held), ..] = &heard[..] else { panic!("{heard:?}") };
    let forged = api::HeldOffset { offset: 1000, ..*held };
    let group = GROUP.to_owned();
    let replaces = opened.member.clone();
    let membership = Some(api::Membership { group, replaces, resume: vec![forged], ..Default::default() });
    let open = api::Subscription { topic: "orders".to_owned(), membership, ..Default::default() };

    let mut second = Bare::open(&mut sim, 2, open);
    second.acknowledge(forged);
    assert_eq!((kind(second.hear(&mut sim)), committed(&mut sim)), (Some(ErrorKind::OffsetOutOfRange), vec![None]));
}

#[test]
fn positions_outlive_checkpoints_trimming_and_a_restart_of_every_node() {
    let (mut sim, _) = stage(1, 2);
    join(&mut sim, &[1]).commit_and_leave(&mut sim, 1);
    let written =
        sim.metadata().range(home(&sim).id).map(|range| sim.backend(1).reads.horizons.get(range.id).unwrap().commit);

    // Each failover adds a segment, and enough of them call for a checkpoint.
    for _ in 0..24 {
        if home(&sim).start > Offset(0) {
            break;
        }
        sim.restart(sim.label(home(&sim).active.unwrap().primary));
        sim.run_until_healthy();
        describe(&mut sim).unwrap();
    }
    assert!(Some(home(&sim).start) > written, "the record of the commit was never trimmed");
    power_cycle(&mut sim);
    assert_eq!(committed(&mut sim), [Some(1)]);
}

#[test]
fn the_internal_topic_is_hidden_and_gains_replicas_as_the_cluster_grows() {
    let (mut sim, topic) = Setup::nodes(1).tick(ms(4)).start_with_topic("orders", TopicOptions::new());
    produce(&mut sim, &topic, 1);
    join(&mut sim, &[1]).commit_and_leave(&mut sim, 1);

    let refusals = sim.ask(|client| async move {
        assert_eq!(client.list_topics().await.unwrap().len(), 1);
        [
            kind(client.producer("#groups").open().await),
            kind(client.reader("#groups").open().await),
            kind(client.create_topic("#groups", TopicOptions::new()).await),
            kind(client.alter_topic("#groups", TopicOptions::new().ranges(17)).await),
            kind(client.advance_start("#groups", 0, 0).await),
            kind(client.delete_topic("#groups").await),
        ]
    });
    assert_eq!(refusals, [Some(ErrorKind::InvalidArgument); 6]);

    (0..2).for_each(|_| _ = sim.add_node());
    sim.run_until("the groups had three copies", |sim| {
        let home = home(sim);
        home.active.is_some_and(|it| it.replicas.len() == 3) && home.sealed.iter().all(|it| it.holders.len() == 3)
    });
    sim.ask(|client| async move { client.alter_topic("orders", TopicOptions::new().replicas(3)).await }).unwrap();
    sim.run_for(SECOND);
    sim.run_until_healthy();
    sim.power_cut(1);
    assert_eq!(committed(&mut sim), [Some(1)]);
}
