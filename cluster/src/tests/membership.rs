//! Joining, replacing, repairing and leaving.

use std::time::Duration;

use rangelog_protocol::{ErrorKind, NodeLabel};
use rangelog_runtime::Sabotage;

use super::world::{World, named, pass};
use crate::{Load, TopicChange};

fn voters(world: &World) -> usize {
    let metadata = world.metadata();
    metadata.members().filter(|member| metadata.is_voter(member.id)).count()
}

async fn with_data(nodes: u32, replicas: u32) -> World {
    let world = World::with_ranges(nodes, 2 * nodes, replicas).await;
    world.roll().await;
    world
}

fn holders(world: &World) -> Vec<usize> {
    let mut counts: Vec<_> =
        world.metadata().ranges().flat_map(|range| range.sealed.iter()).map(|s| s.holders.len()).collect();
    counts.dedup();
    counts
}

#[tokio::test(start_paused = true)]
async fn a_cluster_grows_from_one_node_to_five_voters_and_then_learners() {
    let mut world = World::with_ranges(1, 14, 1).await;
    world.start_all(2..=7).await;
    world.whole().await;
    assert_eq!((world.metadata().members().count(), voters(&world)), (7, 5));
    world.until("all take writes", || (1..=7).all(|label| world.led_by(label).len() == 2)).await;

    let dead = (2..=7).find(|&label| world.metadata().is_voter(world.node(label).me())).unwrap();
    let id = world.node(dead).me();
    world.kill(dead).await;
    world.until("a learner takes its seat", || !world.metadata().is_voter(id)).await;
    assert_eq!(voters(&world), 5);
}

#[tokio::test(start_paused = true)]
async fn all_disks_may_be_replaced_one_after_another() {
    let mut world = with_data(3, 3).await;
    let cluster = world.metadata().cluster_id();
    for label in 1..=3 {
        world.active().iter().for_each(|active| world.write(active, &[4; 3]));
        let old = world.node(label).me();
        world.wipe(label).await;
        world.start(label).await;
        assert_ne!(world.node(label).me(), old);
        assert!(world.whole().await < world.config.repair_grace, "there is no grace for a replaced member");
        world.until("the old one is forgotten", || world.metadata().load(old) == Load::default()).await;
        world.check_holders();
    }
    assert_eq!((world.metadata().cluster_id(), voters(&world), holders(&world)), (cluster, 3, vec![3]));
    assert!(world.active().iter().all(|active| active.segment.base.0 == 22));
}

#[tokio::test(start_paused = true)]
async fn a_sabotaged_node_is_taken_for_its_old_self() {
    let mut world = World::new(3);
    world.machines.values_mut().for_each(|machine| machine.sabotage = Some(Sabotage::WipedNodeKeepsIdentity));
    let mut world = world.founded().await;
    let label = world.follower();
    let old = world.node(label).me();
    world.wipe(label).await;
    world.machines[&label].jump_clock(1000);
    world.bring_in(label).await;
    assert_eq!(world.node(label).me(), old);
}

#[tokio::test(start_paused = true)]
async fn a_sole_founder_that_starts_afresh_does_not_stop_those_that_joined_it() {
    let mut world = World::of(1).await;
    world.start_all([2, 3]).await;
    world.whole().await;
    world.wipe(1).await;
    world.kill(2).await;
    world.start(1).await;
    pass(3).await;
    world.start(2).await;
    pass(3).await;
    assert_eq!([2, 3].map(|label| (world.failure(label), world.reason(label))), [2, 3].map(|_| (None, String::new())));
}

#[tokio::test(start_paused = true)]
async fn a_namesake_waits_while_the_member_is_alive_and_the_replaced_one_cannot_return() {
    let mut world = World::of(3).await;
    // A second machine that calls itself node 3.
    world.machines.get_mut(&4).unwrap().label = NodeLabel(3);
    world.start(4).await;
    pass(5).await;
    assert!(world.reason(4).contains("another node 3 still looks alive"), "{}", world.reason(4));

    world.kill(3).await;
    world.whole().await;
    assert_eq!(world.metadata().member_labelled(NodeLabel(3)).unwrap().id, world.node(4).me());
    world.start(3).await;
    world.until("it stops", || world.failure(3).is_some()).await;
    assert!(world.failure(3).unwrap().contains("has been replaced"));
}

#[tokio::test(start_paused = true)]
async fn two_wiped_nodes_do_not_make_a_majority() {
    let mut world = with_data(3, 3).await;
    for label in [1, 2] {
        world.wipe(label).await;
    }
    world.start_all([1, 2]).await;
    pass(10).await;
    assert!((1..=3).all(|label| world.node(label).readiness().is_err()));
    assert!(world.node(3).create_topic(named("u")).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_dead_nodes_segments_are_copied_elsewhere_only_after_the_grace_period() {
    let mut world = with_data(4, 3).await;
    let label = world.follower();
    let id = world.node(label).me();
    let held = world.metadata().load(id).sealed;
    world.kill(label).await;
    pass(8).await;
    assert_eq!(world.metadata().load(id).sealed, held);
    let took = world.until("all has moved", || world.metadata().load(id) == Load::default()).await;
    assert!(took < Duration::from_secs(3));
    assert_eq!((holders(&world), world.metadata().under_replicated()), (vec![3], 1), "only its vote is missed");
}

#[tokio::test(start_paused = true)]
async fn old_segments_follow_a_new_replica_count() {
    let world = with_data(3, 1).await;
    for replicas in [3, 2] {
        let change = TopicChange { replicas: Some(replicas), ..TopicChange::default() };
        world.node(1).alter_topic("t", change).await.unwrap();
        pass(1).await;
        assert_eq!((holders(&world), world.metadata().under_replicated()), (vec![replicas as usize], 0));
        assert!(world.active().iter().all(|active| active.replicas.len() == replicas as usize));
    }
}

#[tokio::test(start_paused = true)]
async fn a_decommissioned_leader_goes_only_once_others_hold_its_data() {
    let world = with_data(4, 3).await;
    let label = world.leader();
    let other = world.follower();
    world.copies.lock().idle_replica_managers = true;
    world.node(other).decommission(NodeLabel(label)).await.unwrap();
    assert_eq!(world.node(other).decommission(NodeLabel(other)).await.unwrap_err().kind(), ErrorKind::Conflict);
    pass(5).await;
    assert_eq!(world.metadata().remaining(NodeLabel(label)), Some(6));

    world.copies.lock().idle_replica_managers = false;
    world.create("u", 1, 3).await;
    world.until("it is gone", || world.metadata().remaining(NodeLabel(label)).is_none()).await;
    world.node(label).decommissioned().await;
    assert!(world.reason(label).contains("has been decommissioned"));
    assert_eq!((world.failure(label), voters(&world), holders(&world)), (None, 3, vec![3]));
    assert_eq!(world.metadata().under_replicated(), 0);
}
