//! Full seals, hand-overs and retention. Times are those of the paused clock: they pin the timers, not the machine.

use std::time::Duration;

use rangelog_peer::messages::Health;
use rangelog_protocol::{Offset, topic::PRODUCER_EXPIRY};
use rangelog_runtime::Sabotage;
use tokio::time::{Instant, sleep};

use super::world::{World, named, pass};
use crate::{ActiveSegment, TopicChange};

async fn deposed(world: &World, label: u32) -> Duration {
    world.until("its ranges have other primaries", || world.led_by(label).is_empty()).await
}

/// A segment whose primary does not lead the cluster, and that primary.
fn off_leader(world: &World) -> (ActiveSegment, u32) {
    (world.led_by(world.follower()).remove(0), world.follower())
}

#[tokio::test(start_paused = true)]
async fn a_killed_primary_is_noticed_without_waiting_for_the_timeout() {
    let mut world = World::with_ranges(3, 300, 3).await;
    let victim = world.follower();
    let before = world.metadata().index();
    world.kill(victim).await;
    assert!(deposed(&world, victim).await < Duration::from_millis(120));
    assert_eq!((world.copies.lock().fence_calls, world.metadata().index() - before), (2, 2), "all of it is batched");
    assert!(world.active().iter().all(|active| active.replicas.len() == 3));
}

#[tokio::test(start_paused = true)]
async fn a_killed_leader_is_replaced_within_a_second_and_a_cut_one_within_two() {
    for seed in 0..6 {
        let mut world = World::seeded(3, seed).founded().await;
        world.create("t", 6, 3).await;
        sleep(Duration::from_millis(37 * seed)).await;
        let victim = world.leader();
        match seed % 3 {
            0 => world.kill(victim).await,
            1 => (1..=3).for_each(|other| world.cut(victim, other)),
            _ => (1..=3).for_each(|other| world.cut(other, victim)),
        }
        let took = deposed(&world, victim).await;
        let limit = if seed % 3 == 0 { 1000 } else { 2000 };
        assert!(took < Duration::from_millis(limit), "seed {seed} took {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_disks_cause_no_failover_and_no_election() {
    let world = World::with_ranges(3, 6, 3).await;
    // The cluster's clock takes an entry of its own once the wall clocks have been heard.
    pass(3).await;
    let before = world.metadata();
    let leader = world.leader();
    let active = world.active();
    (1..=3).for_each(|label| world.disk(label).set_latency(Duration::from_millis(1000)..=Duration::from_millis(1200)));
    for name in ["a", "b", "c"] {
        world.node(leader).create_topic(named(name)).await.unwrap();
    }
    pass(5).await;
    assert_eq!((world.metadata().index() - before.index(), &world.active()[..6]), (3, &active[..]));
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_disk_hangs_passes_on_the_lead() {
    let world = World::of(3).await;
    world.disk(world.leader()).stall(Duration::from_secs(600));
    world.node(world.follower()).create_topic(named("t")).await.unwrap();
}

async fn seal_with_a_lagging_follower(sabotage: Option<Sabotage>) {
    let mut world = World::new(3);
    world.machines.values_mut().for_each(|machine| machine.sabotage = sabotage);
    let mut world = world.founded().await;
    world.create("t", 3, 3).await;
    world.copies.lock().idle_replica_managers = true;
    let (active, primary) = off_leader(&world);
    world.write(&active, &[9, 7, 2]);
    world.kill(primary).await;

    assert_eq!(world.sealed(active.segment).await, Offset(7));
    assert_eq!(world.metadata().range(active.segment.range).unwrap().sealed[0].holders.len(), 2);
    world.check_holders();
}

#[tokio::test(start_paused = true)]
async fn the_longest_tail_is_on_a_majority_before_the_seal_commits() {
    seal_with_a_lagging_follower(None).await;
}

#[tokio::test(start_paused = true)]
#[should_panic = "lacks"]
async fn without_the_copy_step_it_is_not() {
    seal_with_a_lagging_follower(Some(Sabotage::SkipCopy)).await;
}

#[tokio::test(start_paused = true)]
async fn a_spare_takes_the_copy_that_no_replica_can() {
    let mut world = World::with_ranges(3, 3, 2).await;
    let (active, primary) = off_leader(&world);
    world.write(&active, &[5, 5]);
    world.kill(primary).await;
    assert_eq!(world.sealed(active.segment).await, Offset(5));
    let range = world.metadata().range(active.segment.range).unwrap().clone();
    assert!(range.sealed[0].holders.iter().any(|holder| !active.replicas.contains(holder)));
    assert!(!range.active.as_ref().unwrap().replicas.contains(&active.primary));
    world.check_holders();
}

#[tokio::test(start_paused = true)]
async fn a_range_with_too_few_sound_copies_waits_says_why_and_delays_no_other() {
    let mut world = World::with_ranges(3, 9, 3).await;
    let primary = world.follower();
    let [doubted, slow, plain] = &world.led_by(primary)[..] else { panic!("the load is even") };
    world.write(doubted, &[8, 0, 3]);
    world.set_copy(doubted.replicas[1], doubted.segment, 3, Health::Doubtful);
    world.write(slow, &[1 << 20, 1 << 20, 0]);
    world.copies.lock().endless.insert(slow.segment.id);
    world.write(plain, &[4, 4, 1]);
    world.kill(primary).await;

    let took = world.until("one is sealed", || world.metadata().is_closed(plain.segment)).await;
    assert!(took < Duration::from_millis(150));
    pass(3).await;
    let stuck = world.metadata().range(doubted.segment.range).unwrap().active.clone().unwrap().stuck.unwrap();
    assert!(stuck.contains(&format!("node {primary} does not answer")) && stuck.contains("lost the end"), "{stuck}");

    world.start(primary).await;
    assert_eq!(world.sealed(doubted.segment).await, Offset(8));
}

#[tokio::test(start_paused = true)]
async fn a_seal_is_finished_whenever_its_sealer_dies() {
    for millis in (30..66).step_by(6) {
        let mut world = World::with_ranges(5, 5, 5).await;
        let leader = world.leader();
        let (active, primary) = off_leader(&world);
        world.write(&active, &[9, 6, 6, 2, 1]);
        world.kill(primary).await;
        sleep(Duration::from_millis(millis)).await;
        world.kill(leader).await;
        assert_eq!(world.sealed(active.segment).await, Offset(6));
        world.check_holders();
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_run_never_inherits_a_segment() {
    let mut world = World::with_ranges(1, 1, 1).await;
    let before = world.active().remove(0);
    world.write(&before, &[3]);
    world.kill(1).await;
    world.start(1).await;
    assert_eq!(world.sealed(before.segment).await, Offset(3));
    assert!(world.copies.lock().fenced.contains(&(before.primary, before.segment.id)));
    assert_eq!(world.active()[0].run, world.node(1).run());
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_asks_to_be_replaced_is() {
    let world = World::with_ranges(3, 3, 3).await;
    let (active, primary) = off_leader(&world);
    world.node(primary).request_seal(vec![active.segment]);
    assert!(deposed(&world, primary).await < Duration::from_millis(50));
    pass(5).await;
    assert!(world.led_by(primary).is_empty(), "it is not trusted again at once");
}

#[tokio::test(start_paused = true)]
async fn primaries_even_out_after_a_return_even_if_one_will_not_let_go() {
    let mut world = World::with_ranges(3, 30, 3).await;
    let absent = world.follower();
    let stubborn = world.node(world.leader()).me();
    world.kill(absent).await;
    deposed(&world, absent).await;
    world.copies.lock().stubborn.insert(stubborn);
    world.bring_in(absent).await;
    world.copies.lock().stubborn.clear();
    world.until("the load is even", || [1, 2, 3].map(|label| world.led_by(label).len()) == [10; 3]).await;

    let index = world.metadata().index();
    pass(20).await;
    assert_eq!(world.metadata().index(), index, "then it rests");
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_was_away_counts_as_under_replicated_until_it_has_caught_up() {
    let mut world = World::with_ranges(3, 1, 3).await;
    let active = world.active().remove(0);
    let absent = world.label(active.replicas[2]);
    world.kill(absent).await;
    world.write(&active, &[5, 5, 0]);
    world.bring_in(absent).await;
    assert_eq!(world.copies.lock().end(active.replicas[2], active.segment).0, Offset(5));
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_passes_on_primaries_and_the_lead_without_a_fence() {
    let world = World::with_ranges(3, 30, 3).await;
    let leaving = world.leader();
    let started = Instant::now();
    world.node(leaving).hand_over().await;
    assert!(started.elapsed() < Duration::from_millis(150));
    assert!(world.led_by(leaving).is_empty());
    sleep(Duration::from_millis(20)).await;
    assert_ne!(world.leader(), leaving);
    assert_eq!(world.copies.lock().fence_calls, 0);
}

#[tokio::test(start_paused = true)]
async fn a_whole_cluster_that_shuts_down_waits_for_nobody() {
    let world = World::with_ranges(3, 30, 3).await;
    let started = Instant::now();
    tokio::join!(world.node(1).hand_over(), world.node(2).hand_over(), world.node(3).hand_over());
    assert!(started.elapsed() < Duration::from_millis(150));
}

#[tokio::test(start_paused = true)]
async fn a_node_with_a_full_disk_is_relieved() {
    let world = World::with_ranges(4, 8, 3).await;
    let full = world.node(world.follower());
    full.set_disk_full(true);
    world.until("it takes no writes", || world.metadata().load(full.me()).active == 0).await;
    full.set_disk_full(false);
    world.until("it does again", || world.metadata().load(full.me()).primaries == 2).await;
}

#[tokio::test(start_paused = true)]
async fn retention_keeps_the_last_segment_until_its_producer_table_is_not_needed() {
    let mut world = World::new(1);
    world.config.retention_interval = Duration::from_secs(5);
    world.config.liveness_timeout = Duration::from_secs(600);
    let world = world.founded().await;
    world.create("t", 2, 1).await;
    world.roll().await;
    world.roll().await;
    let settings = [("retention.ms".to_owned(), "1s".to_owned())].into();
    world.node(1).alter_topic("t", TopicChange { settings, ..TopicChange::default() }).await.unwrap();
    let state = || [0, 1].map(|number| world.range("t", number)).map(|range| (range.start.0, range.sealed.len()));

    pass(20).await;
    assert_eq!(state(), [(20, 1), (20, 1)]);
    world.write(&world.active()[0], &[1]);
    pass(10).await;
    assert_eq!(state(), [(20, 0), (20, 1)]);
    tokio::time::advance(PRODUCER_EXPIRY).await;
    pass(10).await;
    assert_eq!(state(), [(20, 0), (20, 0)]);
}
