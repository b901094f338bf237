//! Groups of Kafka clients, through failures of their coordinator. The protocol itself is tested with its rebalancer.

use rangelog_client::TopicOptions;
use rangelog_cluster::InternalTopic;
use rangelog_delivery::Delivery;
use rangelog_peer::messages::{
    ClassicAssignment, ClassicCommitRequest, ClassicHeartbeatRequest, ClassicJoinReply, ClassicJoinRequest,
    ClassicPosition, ClassicPositionsRequest, ClassicProtocol, ClassicSyncRequest, ClassicVerdict as Verdict,
};
use rangelog_protocol::{Result, checksum};
use rangelog_tests::simulation::{Host, Setup, Simulation, Task};

use crate::support::{SECOND, ms, power_cycle};

const GROUP: &str = "billing";

fn spawn<F>(sim: &Simulation, node: Host, work: impl FnOnce(Delivery) -> F) -> Task<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    sim.spawn_on(node, |_| work(sim.backend(node).delivery.clone()))
}

fn ask<F>(sim: &mut Simulation, node: Host, work: impl FnOnce(Delivery) -> F) -> F::Output
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    sim.wait(spawn(sim, node, work))
}

/// `member` is empty for a newcomer, which gets `id`.
fn join(sim: &Simulation, node: Host, member: &str, id: &str) -> Task<Result<ClassicJoinReply>> {
    let request = ClassicJoinRequest {
        group: GROUP.to_owned(),
        member: member.to_owned(),
        fresh_id: id.to_owned(),
        session_timeout_ms: 20_000,
        rebalance_timeout_ms: 60_000,
        protocol_type: "consumer".to_owned(),
        protocols: vec![ClassicProtocol::default()],
        ..Default::default()
    };
    spawn(sim, node, async move |it| it.classic_join(request).await)
}

/// Member a's assignment in generation 1.
fn sync(sim: &mut Simulation, node: Host, assigns: &'static str) -> String {
    let assignments = vec![ClassicAssignment { member: "a".to_owned(), assignment: assigns.into() }];
    let group = GROUP.to_owned();
    let member = "a".to_owned();
    let request = ClassicSyncRequest { group, member, generation: 1, assignments, ..Default::default() };
    let reply = ask(sim, node, async move |it| it.classic_sync(request).await).unwrap();
    String::from_utf8(reply.assignment.into()).unwrap()
}

fn heartbeat(sim: &mut Simulation, node: Host) -> Result<Verdict> {
    let request = ClassicHeartbeatRequest { group: GROUP.into(), member: "a".into(), instance: None, generation: 1 };
    ask(sim, node, async move |it| Ok(it.classic_heartbeat(request).await?.verdict()))
}

fn commit(sim: &mut Simulation, node: Host, offset: i64) -> Result<Verdict> {
    let topic = sim.metadata().topic("orders").unwrap().id.0;
    let positions = vec![ClassicPosition { topic, offset: Some(offset), ..Default::default() }];
    let group = GROUP.to_owned();
    let member = "a".to_owned();
    let request = ClassicCommitRequest { pending_in: None, group, member, instance: None, generation: 1, positions };
    ask(sim, node, async move |it| Ok(it.classic_commit(request).await?.verdict()))
}

fn committed(sim: &mut Simulation, node: Host) -> Option<i64> {
    let request = ClassicPositionsRequest { group: GROUP.to_owned(), all: true, ranges: Vec::new() };
    ask(sim, node, async move |it| it.classic_positions(request).await).unwrap().positions.first()?.offset
}

/// Makes a the only member of a stable generation 1. Returns the group's coordinator.
fn form_group(sim: &mut Simulation) -> Host {
    sim.create_topic("orders", TopicOptions::new());
    assert_eq!(sim.wait(join(sim, 1, "", "a")).unwrap().generation, 1);
    assert_eq!(sync(sim, 1, "all"), "all");
    sim.label(sim.backend(1).delivery.coordinator_of(GROUP).unwrap())
}

#[test]
fn a_commit_and_its_generation_outlast_a_power_cut_of_every_node_right_after_the_answer() {
    let mut sim = Simulation::with_nodes(3);
    let coordinator = form_group(&mut sim);
    assert_eq!(commit(&mut sim, coordinator, 7), Ok(Verdict::Accepted));
    power_cycle(&mut sim);

    assert_eq!((committed(&mut sim, 1), heartbeat(&mut sim, 2)), (Some(7), Ok(Verdict::Accepted)));
    assert_eq!(sync(&mut sim, 3, "too late"), "all");
}

#[test]
fn a_coordinator_that_is_cut_off_accepts_neither_heartbeats_nor_commits() {
    let mut sim = Simulation::with_nodes(3);
    let coordinator = form_group(&mut sim);
    let other = sim.others(&[coordinator])[0];
    sim.isolate(coordinator);
    assert!(heartbeat(&mut sim, coordinator).unwrap_err().kind().is_transient());
    assert_eq!(commit(&mut sim, other, 7), Ok(Verdict::Accepted));
    assert!(commit(&mut sim, coordinator, 3).unwrap_err().kind().is_transient());

    sim.heal();
    sim.run_until_healthy();
    assert_eq!(committed(&mut sim, coordinator), Some(7));
}

#[test]
fn a_group_outlasts_as_many_dead_nodes_as_its_topic_does() {
    let mut sim = Setup::nodes(5).tick(ms(4)).start();
    let coordinator = form_group(&mut sim);
    assert_eq!(commit(&mut sim, coordinator, 7), Ok(Verdict::Accepted));
    sim.ask(|client| async move { client.alter_topic("orders", TopicOptions::new().replicas(5)).await }).unwrap();
    sim.run_for(SECOND);
    sim.run_until_healthy();

    let metadata = sim.metadata();
    let home = metadata
        .range_of(metadata.internal_topic(InternalTopic::Groups).unwrap(), checksum(GROUP.as_bytes()) % 16)
        .unwrap();
    let dead = sim.labels(&home.active.as_ref().unwrap().replicas[..2]);
    dead.iter().for_each(|&node| sim.power_cut(node));
    let survivor = sim.others(&dead)[0];
    assert_eq!(committed(&mut sim, survivor), Some(7));
    assert_eq!(commit(&mut sim, survivor, 8), Ok(Verdict::Accepted));
}

#[test]
fn a_join_that_has_waited_long_sees_no_error_when_the_coordinator_dies() {
    let mut sim = Simulation::with_nodes(3);
    let coordinator = form_group(&mut sim);
    let other = sim.others(&[coordinator])[0];
    let newcomer = join(&sim, other, "", "b");
    sim.run_for(SECOND * 12);
    sim.power_cut(coordinator);

    assert_eq!(heartbeat(&mut sim, other), Ok(Verdict::Rebalancing));
    let leader = sim.wait(join(&sim, other, "a", "")).unwrap();
    assert_eq!((leader.generation, leader.members.len()), (2, 2));
    assert_eq!(sim.wait(newcomer).map(|it| (it.member, it.generation)), Ok(("b".to_owned(), 2)));
}

#[test]
fn a_group_whose_members_fell_silent_is_forgotten_after_a_while_unless_it_has_positions() {
    for has_positions in [false, true] {
        let mut sim = Setup::nodes(1).tick(ms(50)).start();
        form_group(&mut sim);
        if has_positions {
            commit(&mut sim, 1, 7).unwrap();
        }
        let mut members_after = |seconds| {
            // A frozen node's time passes at no cost.
            sim.freeze(1);
            sim.run_for(SECOND * seconds);
            sim.thaw(1);
            sim.run_for(SECOND * 2);
            ask(&mut sim, 1, async |it| it.list_groups().await).unwrap().first().map(|group| group.members)
        };
        assert_eq!([10, 15, 500].map(&mut members_after), [Some(1), Some(0), Some(0)]);
        assert_eq!(members_after(200), has_positions.then_some(0));
    }
}
