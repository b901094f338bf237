//! Giving up nodes and ranges.

use rangelog_peer::messages::Health;
use rangelog_protocol::{ErrorKind, NodeLabel, Offset};

use super::world::{World, named, pass};
use crate::Recovery;

fn without(lost: &[u32], accept_loss: bool) -> Recovery {
    Recovery { lost: lost.iter().copied().map(NodeLabel).collect(), accept_loss, ..Recovery::default() }
}

#[tokio::test(start_paused = true)]
async fn a_survivor_that_was_behind_reuses_no_id_and_no_offset() {
    let mut world = World::with_ranges(3, 3, 3).await;
    world.roll().await;
    let survivor = world.follower();
    let lost: Vec<u32> = (1..=3).filter(|&label| label != survivor).collect();
    world.node(survivor).refresh().await.unwrap();
    for active in world.active() {
        world.set_copy(world.node(survivor).me(), active.segment, 4, Health::Sound);
    }
    world.kill(survivor).await;
    world.create("later", 3, 3).await;
    let latest = world.metadata();
    for &label in &lost {
        world.kill(label).await;
    }
    world.start(survivor).await;

    let report = world.node(survivor).recover(without(&lost, false)).await.unwrap();
    assert!(report.majority_lost && !report.applied);
    assert_eq!(report.survivors, [NodeLabel(survivor)]);
    assert_eq!(report.losses.iter().map(|loss| (loss.from, loss.until)).collect::<Vec<_>>(), [(Offset(10), None); 3]);
    assert!(world.node(survivor).readiness().is_err(), "a report changes nothing");

    assert!(world.node(survivor).recover(without(&lost, true)).await.unwrap().applied);
    let is_writable = || world.led_by(survivor).len() == 3 && world.active().iter().all(|active| !active.forfeited);
    world.until("all ranges take writes", is_writable).await;
    assert!((0..3).all(|number| world.range("t", number).sealed[1].end == Offset(14)));
    assert!(world.active().iter().all(|at| at.segment.id >= latest.next_segment_id() && at.segment.base.0 > 1 << 32));
    let new = world.node(survivor).create_topic(named("new")).await.unwrap();
    assert!(new.id > latest.topic("later").unwrap().id && new.ranges[0] >= latest.next_range_id());

    world.start_all(lost.clone()).await;
    world.until("the lost ones are turned away", || lost.iter().all(|&label| world.failure(label).is_some())).await;
    for &label in &lost {
        world.wipe(label).await;
        world.start(label).await;
    }
    world.whole().await;
    assert!(world.range("t", 0).sealed.iter().all(|sealed| sealed.holders.len() == 3));
}

#[tokio::test(start_paused = true)]
async fn the_survivor_with_the_latest_log_is_the_one_that_counts() {
    let mut world = World::of(5).await;
    let informed = world.leader();
    let behind = world.follower();
    world.kill(behind).await;
    world.create("t", 1, 5).await;
    let lost: Vec<u32> = world.labels().into_iter().filter(|&label| label != informed).collect();
    for &label in &lost {
        world.kill(label).await;
    }
    world.kill(informed).await;
    world.start_all([informed, behind]).await;

    world.node(behind).recover(without(&lost, true)).await.unwrap();
    world.ready().await;
    assert!(world.node(behind).metadata().topic("t").is_some());
    world.until("both vote", || world.metadata().missing_voters() == 0).await;
}

#[tokio::test(start_paused = true)]
async fn only_nodes_that_are_really_silent_can_be_given_up() {
    let mut world = World::of(3).await;
    world.kill(3).await;
    let refusal = async |lost| world.node(1).recover(without(lost, true)).await.unwrap_err().to_string();
    assert!(refusal(&[2, 3]).await.contains("node 2 still answers"));
    assert!(refusal(&[7]).await.contains("no node 7"));
    assert!(refusal(&[]).await.contains("name the nodes"));
    world.kill(2).await;
    let refusal = world.node(1).recover(without(&[2], true)).await.unwrap_err();
    assert!(refusal.message().contains("node 3 does not answer"));
    assert_eq!(world.metadata().members().count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_lost_minority_costs_only_what_it_alone_held() {
    let mut world = World::of(3).await;
    world.create("safe", 3, 3).await;
    world.create("single", 3, 1).await;
    world.roll().await;
    world.kill(3).await;
    let report = world.node(1).recover(without(&[3], true)).await.unwrap();
    let losses: Vec<_> = report.losses.iter().map(|loss| (&*loss.topic, loss.from.0, loss.until)).collect();
    assert_eq!((report.majority_lost, losses), (false, vec![("single", 0, Some(Offset(10))), ("single", 10, None)]));
    world.until("all ranges take writes", || world.led_by(3).is_empty()).await;
    assert!((0..3).all(|number| world.range("safe", number).active.as_ref().unwrap().segment.base == Offset(10)));
}

#[tokio::test(start_paused = true)]
async fn a_range_with_too_few_sound_copies_waits_until_its_loss_is_accepted_by_name() {
    let world = World::with_ranges(3, 2, 3).await;
    for active in world.active() {
        world.write(&active, &[0, 0, 6]);
        active.replicas[..2].iter().for_each(|&node| world.set_copy(node, active.segment, 0, Health::Unknown));
        world.node(1).refresh().await.unwrap();
        world.node(1).request_seal(vec![active.segment]);
    }
    pass(5).await;
    let before = world.active();
    assert_eq!(world.node(2).recover(Recovery::default()).await.unwrap().losses.len(), 2);

    let name = |number| Recovery { ranges: vec![("t".to_owned(), number)], accept_loss: true, ..Recovery::default() };
    assert_eq!(world.node(2).recover(name(2)).await.unwrap_err().kind(), ErrorKind::UnknownRange);
    assert_eq!(world.node(2).recover(name(1)).await.unwrap().losses.len(), 1);
    assert_eq!(world.sealed(before[1].segment).await, Offset(6));
    assert_eq!(world.active()[0], before[0]);
    world.check_holders();
}
