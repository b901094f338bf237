//! An operator assigns ranges to nodes, and they go there and stay there.

use std::collections::BTreeSet;

use rangelog_client::TopicOptions;
use rangelog_cluster::{Preference, Reassignment};
use rangelog_peer::messages::control::{Throttle, ThrottleKind};
use rangelog_protocol::{ErrorKind, NodeLabel, Result};
use rangelog_tests::{
    simulation::{Host, Release, Setup, Simulation},
    workload::{Load, Subject},
};

use crate::support::{SECOND, ms, primaries, rolling, settle, stored};

fn reassign(sim: &mut Simulation, topic: &Subject, range: u32, change: Reassignment) -> Result<()> {
    let topic = sim.range(topic, range).topic;
    sim.on(sim.leader().unwrap(), |backend| async move { backend.cluster.reassign(topic, vec![(range, change)]).await })
}

fn to(nodes: &[Host]) -> Reassignment {
    Reassignment::To(nodes.iter().copied().map(NodeLabel).collect())
}

fn throttle(sim: &mut Simulation, bytes_per_second: Option<u64>) {
    let throttle = Throttle { node: None, kind: ThrottleKind::Follower.into(), bytes_per_second };
    sim.on(sim.leader().unwrap(), |backend| async move { backend.cluster.set_throttles(vec![throttle]).await })
        .unwrap();
}

/// The nodes that any segment of range 0 names.
fn homes(sim: &Simulation, topic: &Subject) -> Vec<Host> {
    sim.metadata().nodes_of(&sim.range(topic, 0)).into_iter().map(|label| label.0).collect()
}

#[track_caller]
fn run_until_moved(sim: &mut Simulation, topic: &Subject) {
    sim.run_until("the move was over", |sim| !sim.range(topic, 0).is_moving());
}

/// A topic of one range with 600 KiB, wholly on these nodes.
fn filled_on(sim: &mut Simulation, nodes: &[Host]) -> Subject {
    let topic = sim.create_topic("orders", rolling().replicas(nodes.len() as u32));
    reassign(sim, &topic, 0, to(nodes)).unwrap();
    run_until_moved(sim, &topic);
    sim.fill(&topic, 0, 600).unwrap();
    sim.run_until_healthy();
    topic
}

#[test]
fn a_range_moves_whole_under_load_although_its_primary_and_the_leader_crash() {
    let mut sim = Setup::nodes(6).tick(ms(4)).start();
    let topic = filled_on(&mut sim, &[1, 2, 3]);
    let workload = sim.start_workload(&topic, &Load::default());
    throttle(&mut sim, Some(64 << 10));
    reassign(&mut sim, &topic, 0, to(&[6, 5, 4])).unwrap();
    sim.run_until("its new primary wrote it", |sim| sim.primary(&topic, 0) == 6);

    let victims = BTreeSet::from([6, sim.leader().unwrap()]);
    victims.iter().for_each(|&node| sim.crash(node));
    sim.run_for(SECOND * 3);
    assert!(sim.range(&topic, 0).is_moving());
    victims.iter().for_each(|&node| sim.start(node));
    run_until_moved(&mut sim, &topic);
    assert_eq!(homes(&sim, &topic), [4, 5, 6]);

    sim.stop_workload(workload).unwrap();
    settle(&mut sim);
    assert_eq!([1, 2, 3].map(|node| stored(&sim, node)), [0; 3]);
    sim.audit(&topic).unwrap();
}

#[test]
fn a_throttle_paces_a_move_and_a_cancellation_brings_back_what_had_left() {
    let mut sim = Setup::nodes(3).tick(ms(4)).start();
    let topic = filled_on(&mut sim, &[1]);
    throttle(&mut sim, Some(32 << 10));
    reassign(&mut sim, &topic, 0, to(&[2])).unwrap();
    sim.run_for(SECOND * 8);
    let range = sim.range(&topic, 0);
    let arrived = range.sealed.iter().filter(|sealed| sim.labels(&sealed.holders) == [2]).map(|sealed| sealed.bytes);
    let arrived_kib = arrived.sum::<u64>() >> 10;
    assert!((128..=8 * 32 + 80).contains(&arrived_kib), "{arrived_kib} KiB");

    for _ in 0..2 {
        reassign(&mut sim, &topic, 0, Reassignment::Cancel).unwrap();
        assert!(sim.range(&topic, 0).is_moving(), "node 2 has the only copy of some segments");
    }
    throttle(&mut sim, None);
    run_until_moved(&mut sim, &topic);
    assert_eq!(homes(&sim, &topic), [1]);
    sim.audit(&topic).unwrap();
}

#[test]
fn a_throttle_does_not_hold_back_a_copy_that_safety_needs() {
    let mut sim = Setup::nodes(4).tick(ms(4)).start();
    let topic = filled_on(&mut sim, &[1, 2, 3]);
    throttle(&mut sim, Some(1));
    reassign(&mut sim, &topic, 0, to(&[1, 2, 4])).unwrap();
    assert!(!sim.run_until_or(SECOND * 10, |sim| !sim.range(&topic, 0).is_moving()));

    sim.crash(3);
    run_until_moved(&mut sim, &topic);
    assert_eq!(homes(&sim, &topic), [1, 2, 4]);
}

#[test]
fn another_node_stands_in_for_a_dead_one_until_that_is_replaced() {
    let setup = Setup::nodes(4).tick(ms(4));
    let mut sim = setup.configure(|_, settings| settings.cluster.repair_grace = SECOND * 2).start();
    let topic = filled_on(&mut sim, &[3, 2, 1]);
    sim.crash(3);
    sim.run_until("it had three copies again", |sim| homes(sim, &topic) == [1, 2, 4]);
    assert_eq!(sim.metadata().under_replicated_in(&sim.range(&topic, 0)), 0);
    assert_eq!(sim.metadata().preference(&sim.range(&topic, 0)), Preference::Unavailable);
    sim.fill(&topic, 0, 100).unwrap();

    sim.wipe(3);
    sim.start(3);
    sim.run_until("it was back", |sim| homes(sim, &topic) == [1, 2, 3] && sim.primary(&topic, 0) == 3);
    sim.audit(&topic).unwrap();
}

#[test]
fn a_move_to_a_dead_node_costs_no_copy_and_ends_when_that_is_decommissioned() {
    let mut sim = Setup::nodes(4).tick(ms(4)).start();
    let topic = filled_on(&mut sim, &[1, 2, 3]);
    sim.crash(4);
    sim.run_until("it was missed", |sim| sim.leader().is_some() && sim.metadata().members().any(|it| !it.alive));
    reassign(&mut sim, &topic, 0, to(&[4, 1, 2])).unwrap();
    sim.fill(&topic, 0, 100).unwrap();
    sim.run_for(SECOND * 5);
    assert!(sim.range(&topic, 0).is_moving());
    assert_eq!(sim.metadata().under_replicated_in(&sim.range(&topic, 0)), 0);

    sim.ask(|client| async move { client.decommission(4).await }).unwrap();
    run_until_moved(&mut sim, &topic);
    assert_eq!(homes(&sim, &topic), [1, 2, 3]);
}

#[test]
fn segments_that_a_reassignment_leaves_short_of_copies_are_counted_until_they_are_trimmed() {
    let mut sim = Setup::nodes(3).tick(ms(4)).start();
    let topic = filled_on(&mut sim, &[1, 2]);
    sim.crash(3);
    sim.run_for(SECOND * 4);
    reassign(&mut sim, &topic, 0, to(&[1, 2, 3])).unwrap();
    sim.run_for(SECOND * 3);
    let range = sim.range(&topic, 0);
    assert_eq!(sim.metadata().under_replicated_in(&range), range.sealed.len() as u64 + 1);

    // Each node keeps a running count of them, which must not fall below zero.
    sim.ask(|client| async move { client.advance_start("orders", 0, range.sealed_end().0).await }).unwrap();
    sim.run_for(SECOND);
    assert!(sim.is_ready(1) && sim.is_ready(2), "{}", sim.describe());
}

#[test]
fn preferred_primaries_take_over_when_elected_or_in_time_and_the_others_even_out_around_them() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(8)).start_with_topic("orders", TopicOptions::new().ranges(9));
    let strangers = Vec::from_iter((0..9).filter(|&range| sim.primary(&topic, range) != 1).take(5));
    strangers.iter().for_each(|&range| reassign(&mut sim, &topic, range, to(&[1, 2, 3])).unwrap());

    let elected = [sim.range(&topic, strangers[0]).id];
    sim.on(2, |backend| async move { backend.cluster.elect_preferred(&elected).await }).unwrap();
    assert_eq!(sim.primary(&topic, strangers[0]), 1);
    assert_ne!(sim.primary(&topic, strangers[1]), 1);

    sim.run_for(SECOND * 20);
    sim.run_until("all had gone over", |sim| strangers.iter().all(|&range| sim.primary(&topic, range) == 1));
    sim.run_until("the rest had made way", |sim| primaries(sim, &topic) == [5, 2, 2]);

    assert_eq!(sim.ask(|client| async move { client.unassign("orders", None).await }), Ok(strangers));
    sim.run_until("all were even", |sim| primaries(sim, &topic) == [3, 3, 3]);
}

#[test]
fn nothing_is_assigned_while_the_last_release_runs() {
    let mut sim = Setup::nodes(3).tick(ms(8)).release(Release::Old).start();
    let topic = sim.create_topic("orders", TopicOptions::new());
    assert_eq!(reassign(&mut sim, &topic, 0, to(&[1, 2, 3])).map_err(|error| error.kind()), Err(ErrorKind::Conflict));
    let quorum = sim.on(2, |backend| async move { backend.cluster.quorum().await });
    assert_eq!(quorum.map_err(|error| error.kind()), Err(ErrorKind::Conflict));
}
