//! A primary, or the leader that replaces it, fails.

use std::time::Duration;

use rangelog_client::ErrorKind;
use rangelog_tests::{
    history::{Action, Outcome},
    simulation::{Setup, Simulation},
    workload::{Load, Subject},
};

use crate::support::{Cast, SECOND, cast, ms, run_until_sealed};

/// Strikes a primary under load, and returns how long a producer then waited. No client may be told anything wrong.
fn outage(strike: impl Fn(&mut Simulation, Cast)) -> Duration {
    let (mut sim, topic, cast) = cast(Setup::nodes(3).tick(ms(4)));
    let workload = sim.start_workload(&topic, &Load::default());
    sim.run_for(ms(300));

    let struck = sim.now();
    strike(&mut sim, cast);
    sim.produce_through(&[cast.follower], &topic, cast.range).unwrap();
    let outage = sim.now() - struck;

    sim.run_for(ms(500));
    sim.heal();
    sim.thaw(cast.primary);
    sim.run_for(ms(500));
    sim.stop_workload(workload).unwrap();
    sim.audit(&topic).unwrap();
    outage
}

#[test]
fn a_crashed_primary_is_replaced_without_waiting_for_its_silence() {
    let crashed = outage(|sim, it| sim.crash(it.primary));
    let silent = outage(|sim, it| sim.power_cut(it.primary));
    assert!(crashed < silent / 2 && silent < SECOND * 3, "{crashed:?} after a crash, {silent:?} after a power cut");
}

#[test]
fn a_frozen_primary_is_replaced_and_does_no_harm_when_it_wakes() {
    assert!(outage(|sim, it| sim.freeze(it.primary)) < SECOND * 3);
}

#[test]
fn a_primary_that_is_cut_off_is_replaced() {
    assert!(outage(|sim, it| sim.isolate(it.primary)) < SECOND * 3);
}

#[test]
fn a_primary_that_hears_but_is_not_heard_is_replaced() {
    let mute = |sim: &mut Simulation, it: Cast| [it.leader, it.follower].map(|to| sim.network().cut(it.primary, to));
    assert!(outage(|sim, it| _ = mute(sim, it)) < SECOND * 3);
}

#[test]
fn a_primary_that_is_heard_but_does_not_hear_is_replaced() {
    let deafen = |sim: &mut Simulation, it: Cast| [it.leader, it.follower].map(|by| sim.network().cut(by, it.primary));
    assert!(outage(|sim, it| _ = deafen(sim, it)) < SECOND * 3);
}

#[test]
fn a_primary_that_is_told_to_stop_hands_over_at_once() {
    let outage = outage(|sim, it| {
        sim.terminate(it.primary);
        sim.run_until("it had stopped", |sim| !sim.is_up(it.primary));
        assert_eq!(sim.exit(it.primary), Some(&Ok(())));
    });
    assert!(outage < ms(500), "{outage:?}");
}

/// A range whose restarted primary needs a full seal, with a tail that the leader's replica lacks.
fn about_to_seal() -> (Simulation, Subject, Cast) {
    let (mut sim, topic, cast) = cast(Setup::nodes(3).tick(ms(2)));
    sim.produce(&topic, cast.range).unwrap();
    sim.network().cut(cast.primary, cast.leader);
    sim.produce_through(&[cast.primary], &topic, cast.range).unwrap();
    sim.network().reset(cast.primary, cast.leader);
    sim.crash(cast.primary);
    sim.heal();
    (sim, topic, cast)
}

/// Runs the same seal again and again, and interrupts it one tick later each time.
fn at_each_step_of_a_seal(interrupt: impl Fn(&mut Simulation, Cast)) {
    let (mut sim, topic, cast) = about_to_seal();
    let began = sim.now();
    let segment = sim.active(&topic, cast.range).segment;
    run_until_sealed(&mut sim, segment);
    let took = sim.now() - began;

    for ticks_left in 0..20 {
        let (mut sim, topic, cast) = about_to_seal();
        sim.run_for(took.saturating_sub(ms(2) * ticks_left));
        interrupt(&mut sim, cast);
        assert_eq!(sim.produce(&topic, cast.range), Ok(2), "interrupted {ticks_left} ticks before the end");
        sim.audit(&topic).unwrap();
    }
}

#[test]
fn a_seal_survives_the_loss_of_the_leader_at_any_step() {
    at_each_step_of_a_seal(|sim, cast| {
        sim.crash(cast.leader);
        sim.start(cast.primary);
    });
}

#[test]
fn of_two_leaders_that_seal_at_once_only_one_succeeds() {
    at_each_step_of_a_seal(|sim, cast| {
        sim.freeze(cast.leader);
        sim.start(cast.primary);
        let deposed = sim.backend(cast.leader).cluster.me();
        let has_rival = |sim: &Simulation| sim.look(cast.follower, |it| it.cluster.leader()).flatten();
        sim.run_until("there was a second leader", |sim| has_rival(sim).is_some_and(|leader| leader != deposed));
        sim.thaw(cast.leader);
    });
}

#[test]
fn a_node_on_the_minority_side_refuses_and_says_why() {
    let (mut sim, topic, Cast { range, primary, leader, .. }) = cast(Setup::nodes(3).tick(ms(4)));
    sim.isolate(primary);
    sim.produce_through(&[leader], &topic, range).unwrap();
    sim.run_until("it was no longer ready", |sim| !sim.is_ready(primary));

    let read = sim.read_through(&[primary], &topic, range).unwrap_err();
    let produce = sim.produce_through(&[primary], &topic, range).unwrap_err();
    for refusal in [read, produce] {
        assert!(refusal.kind() == ErrorKind::Unavailable && refusal.message().contains("is cut off"), "{refusal}");
    }

    sim.heal();
    sim.audit(&topic).unwrap();
}

#[test]
fn every_acknowledged_record_outlives_a_power_cut_of_all_nodes_in_mid_write() {
    let (mut sim, topic, _) = cast(Setup::nodes(3).tick(ms(4)));
    let workload = sim.start_workload(&topic, &Load::default());
    for changes in 0..6 {
        let before = topic.history.acknowledged();
        sim.run_until("more was acknowledged", |_| topic.history.acknowledged() > before + 20);
        sim.nodes().for_each(|node| sim.disk(node).power_cut_after(changes));
        sim.run_until_or(ms(100), |sim| sim.nodes().all(|node| !sim.is_up(node)));
        sim.nodes().for_each(|node| sim.power_cut(node));
        sim.nodes().for_each(|node| sim.start(node));
    }
    sim.stop_workload(workload).unwrap();
    sim.audit(&topic).unwrap();
}

#[test]
fn a_rolling_restart_shows_a_producer_no_error() {
    let (mut sim, topic, _) = cast(Setup::nodes(3).tick(ms(4)));
    let workload = sim.start_workload(&topic, &Load { producers: 1, ..Load::default() });
    for node in sim.nodes() {
        sim.terminate(node);
        sim.run_until("it had stopped", |sim| !sim.is_up(node));
        sim.start(node);
        sim.run_until_healthy();
        sim.run_for(ms(200));
    }
    let sent = topic.history.now();
    sim.run_for(SECOND);
    sim.stop_workload(workload).unwrap();

    let operations = topic.history.operations().into_iter().filter(|operation| operation.began < sent);
    let failed = operations.filter(|it| matches!(it.action, Action::Produce(_, Outcome::Refused | Outcome::Unknown)));
    assert_eq!(failed.count(), 0);
    sim.audit(&topic).unwrap();
}
