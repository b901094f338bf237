//! Nodes come and go, and segments are placed among them.

use std::collections::BTreeSet;

use rangelog_client::TopicOptions;
use rangelog_protocol::NodeLabel;
use rangelog_tests::{
    simulation::{Setup, Simulation},
    workload::Load,
};

use crate::support::{ms, primaries, rolling, stored};

#[test]
fn every_segment_has_a_copy_in_each_rack() {
    let rack = |node: u32| [0, 0, 0, 1, 2][node as usize - 1];
    let setup = Setup::nodes(5).tick(ms(2));
    let mut sim = setup.configure(move |node, it| it.rack = Some(format!("rack{}", rack(node)))).start();
    let topic = sim.create_topic("orders", rolling().ranges(4));
    sim.fill(&topic, 0, 300).unwrap();

    for range in sim.metadata().ranges() {
        let sealed = range.sealed.iter().map(|sealed| &sealed.replicas);
        for replicas in sealed.chain(range.active.iter().map(|active| &active.replicas)) {
            assert_eq!(sim.labels(replicas).into_iter().map(rack).collect::<BTreeSet<_>>().len(), 3);
        }
    }
}

#[test]
fn primaries_even_out_after_a_node_returns() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(4)).start_with_topic("orders", TopicOptions::new().ranges(9));
    assert_eq!(primaries(&sim, &topic), [3, 3, 3]);

    sim.crash(2);
    sim.run_until("its ranges had moved", |sim| primaries(sim, &topic)[1] == 0);
    sim.start(2);
    sim.run_until("it had its share again", |sim| primaries(sim, &topic) == [3, 3, 3]);
    sim.audit(&topic).unwrap();
}

#[test]
fn a_node_that_joins_takes_its_share_of_writes() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(4)).start_with_topic("orders", TopicOptions::new().ranges(8));
    sim.add_node();
    sim.run_until("it had its share", |sim| primaries(sim, &topic) == [2, 2, 2, 2]);
    sim.audit(&topic).unwrap();
}

#[test]
fn altering_the_replica_count_applies_to_what_is_already_stored() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(4)).start_with_topic("orders", rolling().replicas(1));
    sim.fill(&topic, 0, 200).unwrap();
    let alter = |sim: &mut Simulation, replicas| {
        let options = TopicOptions::new().replicas(replicas);
        sim.ask(|client| async move { client.alter_topic("orders", options).await }).unwrap();
    };

    alter(&mut sim, 3);
    sim.run_until("each node had all of it", |sim| sim.nodes().all(|node| stored(sim, node) >= 200 << 10));
    alter(&mut sim, 2);
    sim.run_until("a copy had gone", |sim| sim.nodes().map(|node| stored(sim, node)).sum::<u64>() < 420 << 10);
    sim.run_until_healthy();

    sim.wipe(1);
    sim.start(1);
    assert_eq!(sim.read_through(&[2], &topic, 0).or_else(|_| sim.read_through(&[3], &topic, 0)), Ok(25));
}

#[test]
fn a_decommissioned_node_is_emptied_under_load_before_it_leaves() {
    let (mut sim, topic) = Setup::nodes(4).tick(ms(2)).start_with_topic("orders", rolling().ranges(4));
    sim.fill(&topic, 0, 200).unwrap();
    let workload = sim.start_workload(&topic, &Load::default());
    let leaver = sim.leader().unwrap();

    sim.ask(|client| async move { client.decommission(leaver).await }).unwrap();
    assert!(sim.metadata().remaining(NodeLabel(leaver)) > Some(0));
    sim.run_until("it had left", |sim| sim.metadata().remaining(NodeLabel(leaver)).is_none());
    assert_eq!(sim.metadata().under_replicated(), 0);

    sim.wipe(leaver);
    sim.stop_workload(workload).unwrap();
    sim.audit(&topic).unwrap();
}

#[test]
fn a_node_that_hears_of_its_decommission_while_it_registers_goes_on_saying_so() {
    let mut sim = Setup::nodes(4).tick(ms(8)).start();
    let leader = sim.leader().unwrap();
    let leaver = sim.others(&[leader])[0];
    sim.crash(leaver);
    sim.ask(|client| async move { client.decommission(leaver).await }).unwrap();
    sim.run_until("it had left", |sim| sim.metadata().remaining(NodeLabel(leaver)).is_none());

    // With the leader cut off, the news comes in the others' heartbeats while its registration has no answer.
    sim.sever(leader, leaver);
    sim.start(leaver);
    let says_so = |sim: &Simulation| {
        let refusal = sim.look(leaver, |backend| backend.cluster.readiness().err()).flatten();
        refusal.is_some_and(|refusal| refusal.message().contains("has been decommissioned"))
    };
    sim.run_until("it had heard", says_so);
    assert!(!sim.run_until_or(ms(20_000), |sim| !says_so(sim)), "{}", sim.describe());
}
