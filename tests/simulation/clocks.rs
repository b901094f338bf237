//! One wrong wall clock costs nothing, and is named.

use rangelog_client::{ErrorKind, Record, TopicOptions};
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    simulation::{Host, Setup, Simulation},
    workload::Subject,
};

use crate::support::{SECOND, let_days_pass, ms, rolling};

const DAY_MS: i64 = 86_400_000;
const MONTH_MS: i64 = 30 * DAY_MS;

/// A cluster with sealed segments in a topic of the default retention, and its leader.
fn stage(setup: Setup) -> (Simulation, Subject, Host) {
    let (mut sim, topic) = setup.tick(ms(10)).start_with_topic("orders", rolling());
    sim.fill(&topic, 0, 100).unwrap();
    sim.run_for(SECOND * 2);
    let leader = sim.leader().unwrap();
    (sim, topic, leader)
}

/// The nodes that `cluster status` names, each with how many days its clock is ahead.
fn named(sim: &mut Simulation) -> Vec<(Host, i64)> {
    let status = sim.ask(|client| async move { client.cluster_status().await }).unwrap();
    let days = |skew_ms: i64| (skew_ms + DAY_MS / 2).div_euclid(DAY_MS);
    status.nodes.iter().filter_map(|node| Some((node.id, days(node.clock_skew_ms?)))).collect()
}

fn restart_all(sim: &mut Simulation, meanwhile: impl FnOnce(&Simulation)) {
    sim.nodes().for_each(|node| sim.crash(node));
    meanwhile(sim);
    sim.nodes().for_each(|node| sim.start(node));
    sim.run_until_healthy();
}

#[test]
fn a_clock_that_jumps_ahead_deletes_nothing_and_is_named_also_after_a_restart() {
    for nodes in 1..=3 {
        let (mut sim, topic, leader) = stage(Setup::nodes(nodes));
        sim.machine(leader).jump_clock(MONTH_MS);
        sim.run_for(SECOND * 3);
        assert_eq!(named(&mut sim), [(leader, 30)], "of {nodes} nodes");

        restart_all(&mut sim, |_| {});
        sim.run_for(SECOND * 3);
        assert_eq!(named(&mut sim), [(leader, 30)], "of {nodes} nodes");

        sim.machine(leader).jump_clock(-MONTH_MS);
        sim.run_for(SECOND * 3);
        assert_eq!(named(&mut sim), [], "of {nodes} nodes");
        assert_eq!(sim.audit(&topic), Ok(()), "of {nodes} nodes");
    }
}

#[test]
fn a_clock_that_is_wrong_from_a_start_on_deletes_nothing() {
    for nodes in 1..=3 {
        let (mut sim, topic, leader) = stage(Setup::nodes(nodes));
        restart_all(&mut sim, |sim| sim.machine(leader).jump_clock(MONTH_MS));
        sim.run_for(SECOND * 3);
        assert_eq!(named(&mut sim), [(leader, 30)], "of {nodes} nodes");
        assert_eq!(sim.audit(&topic), Ok(()), "of {nodes} nodes");
    }
}

#[test]
fn a_segment_that_is_sealed_under_a_wrong_clock_is_kept_for_its_time_and_no_longer() {
    for (nodes, skew_ms) in [(1, -MONTH_MS), (1, MONTH_MS), (2, -MONTH_MS), (3, -MONTH_MS), (3, MONTH_MS)] {
        let mut sim = Setup::nodes(nodes).tick(ms(10)).start();
        let topic = sim.create_topic("orders", rolling().set("retention.ms", "8s"));
        sim.run_for(SECOND * 2);
        let leader = sim.leader().unwrap();
        sim.machine(leader).jump_clock(skew_ms);
        sim.fill(&topic, 0, 100).unwrap();
        sim.machine(leader).jump_clock(-skew_ms);

        sim.run_for(SECOND * 5);
        assert_eq!(sim.range(&topic, 0).start.0, 0, "{nodes} nodes, {skew_ms} ms ahead");
        assert!(sim.run_until_or(SECOND * 6, |sim| sim.range(&topic, 0).start.0 == 13), "{nodes}, {skew_ms}");
    }
}

#[test]
fn a_wrong_clock_that_all_nodes_share_deletes_nothing() {
    let (mut sim, topic, _) = stage(Setup::nodes(3));
    let jump = |sim: &Simulation| sim.nodes().for_each(|node| sim.machine(node).jump_clock(MONTH_MS));
    jump(&sim);
    sim.run_for(SECOND * 3);
    restart_all(&mut sim, jump);
    sim.run_for(SECOND * 3);
    assert_eq!(sim.audit(&topic), Ok(()));

    let_days_pass(&mut sim, 8);
    assert!(sim.range(&topic, 0).start.0 > 0, "records still expire in their time");
}

#[test]
fn a_wrong_clock_ends_no_lease_and_no_delay_also_on_a_new_coordinator() {
    let mut sim = Setup::nodes(1).tick(ms(10)).start();
    sim.create_topic("jobs", TopicOptions::new());
    let queue = sim.client().queue("workers", ["jobs"]).lease(SECOND * 600);
    let taker = queue.clone();
    let leased = sim.ask(|client| async move {
        let producer = client.producer("jobs").open().await?;
        producer.send_all(["a", "b"].map(|value| Record::new(value).timestamp(0))).await?;
        producer.flush().await?;
        let mut jobs = taker.take_up_to(2, SECOND).await?;
        client.nack(&jobs.remove(0).receipt, Some(SECOND * 600)).await?;
        Ok::<_, rangelog_client::Error>(jobs.remove(0))
    });

    restart_all(&mut sim, |sim| sim.machine(1).jump_clock(MONTH_MS));
    let taken = sim.run(async move { queue.take(SECOND * 3).await });
    assert_eq!(taken, Ok(None));
    let acknowledged = sim.ask(|client| async move { client.ack(&leased?.receipt).await });
    assert_eq!(acknowledged, Ok(()));
}

#[test]
fn a_leader_that_trusts_its_own_clock_loses_records() {
    let (mut sim, topic, leader) = stage(Setup::nodes(3).sabotage(Some(Sabotage::TrustOwnClock)));
    sim.machine(leader).jump_clock(MONTH_MS);
    sim.run_for(SECOND * 3);
    assert_eq!(sim.read(&topic, 0).map_err(|error| error.kind()), Err(ErrorKind::OffsetOutOfRange));
}
