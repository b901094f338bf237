//! Founding, restarting, and what is stored in between.

use std::time::Duration;

use futures::future::join_all;
use rangelog_protocol::{ErrorKind, FormatLevel, NodeLabel};
use tokio::time::{Instant, sleep};

use super::world::{World, named, pass};
use crate::{Identity, bootstrap::LISTEN, identity};

#[tokio::test(start_paused = true)]
async fn a_lone_node_is_ready_without_waiting_for_an_election_timeout() {
    let mut world = World::new(0);
    for listens in [LISTEN, Duration::ZERO] {
        world.start(1).await;
        assert!(world.ready().await < listens + Duration::from_millis(100));
        world.kill(1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_wiped_founder_that_knows_no_other_member_founds_no_second_cluster() {
    let mut world = World::of(1).await;
    world.start_all([2, 3]).await;
    world.whole().await;
    world.wipe(1).await;
    world.start(1).await;
    pass(20).await;
    assert!(world.reason(1).contains("has a member at this address"), "{}", world.reason(1));
    assert_eq!(world.node(1).metadata().cluster_id(), None);
}

#[tokio::test(start_paused = true)]
async fn founders_are_ready_at_once_however_long_the_liveness_timeout_is() {
    for seed in 0..4 {
        let mut world = World::seeded(3, seed);
        world.config.liveness_timeout = Duration::from_secs(600);
        let began = Instant::now();
        world.founded().await;
        assert!(began.elapsed() < LISTEN + Duration::from_millis(700), "{:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn founders_may_start_in_any_order_and_are_all_counted_at_once() {
    for order in [[1, 2, 3], [1, 3, 2], [2, 1, 3], [2, 3, 1], [3, 1, 2], [3, 2, 1]] {
        let mut world = World::new(3);
        for label in order {
            pass(1).await;
            assert!(world.labels().iter().all(|&early| world.reason(early).contains("must be started too")));
            world.start(label).await;
        }
        world.until("one is ready", || world.node(order[0]).readiness().is_ok()).await;
        assert_eq!(world.node(order[0]).create_topic(named("t")).await.unwrap().replicas, 3);
        world.whole().await;
        assert!(order.iter().all(|&label| world.node(label).metadata().cluster_id() == world.metadata().cluster_id()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_founder_may_lose_power_at_any_write() {
    for changes in (0..24).filter(|changes| *changes < 14 || changes % 4 == 0) {
        let mut world = World::seeded(3, changes);
        world.start_all([2, 3, 1]).await;
        world.disk(1).power_cut_after(changes);
        world.until("the power fails", || world.disk(1).lost_power() || world.reason(1).is_empty()).await;
        world.kill(1).await;
        world.bring_in(1).await;
        assert_eq!(world.metadata().members().count(), 3, "after {changes} changes");
    }
}

#[tokio::test(start_paused = true)]
async fn a_founder_that_is_wiped_half_way_founds_no_second_cluster() {
    for millis in (0..120).step_by(12) {
        let mut world = World::new(3);
        world.start_all([2, 3, 1]).await;
        sleep(LISTEN + Duration::from_millis(millis)).await;
        world.wipe(1).await;
        world.bring_in(1).await;
        assert!((1..=3).all(|label| world.node(label).metadata().cluster_id() == world.metadata().cluster_id()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_never_shows_older_metadata() {
    for seed in 0..4 {
        let mut world = World::seeded(3, seed);
        world.config.snapshot_entries = 4;
        let mut world = world.founded().await;
        let node = world.node(1).clone();
        let creating = tokio::spawn(async move {
            for number in 0.. {
                _ = node.create_topic(named(&format!("t{number}"))).await;
            }
        });
        sleep(Duration::from_millis(100 + 7 * seed)).await;
        for label in 1..=3 {
            let mut published = world.node(label).subscribe();
            published.mark_unchanged();
            _ = tokio::time::timeout(Duration::from_millis(20), published.changed()).await;
            world.disk(label).power_cut_losing_all();
            let before = world.node(label).metadata();
            world.kill(label).await;
            world.isolate(label);
            world.start(label).await;
            assert!(before.topics().count() > 0 && world.node(label).metadata().index() >= before.index());
        }
        creating.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_missed_the_log_catches_up_from_a_snapshot() {
    let mut world = World::new(3);
    world.config.snapshot_entries = 4;
    let mut world = world.founded().await;
    let absent = world.follower();
    world.kill(absent).await;
    for number in 0..20 {
        world.create(&format!("t{number}"), 2, 3).await;
    }
    for _ in 0..2 {
        world.bring_in(absent).await;
        pass(1).await;
        assert_eq!(world.node(absent).metadata(), world.node(world.leader()).metadata());
        world.kill(absent).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_shows_what_any_node_has_been_told_is_done() {
    let world = World::of(3).await;
    let follower = world.follower();
    world.disk(follower).stall(Duration::from_millis(300));
    world.node(world.leader()).create_topic(named("t")).await.unwrap();
    assert!(world.node(follower).metadata().topic("t").is_none());
    assert!(world.node(follower).refresh().await.unwrap().topic("t").is_some());
}

#[tokio::test(start_paused = true)]
async fn a_retry_across_an_election_does_not_turn_success_into_an_error() {
    for millis in (0..14).step_by(2) {
        let mut world = World::of(3).await;
        let leader = world.leader();
        let node = world.node(world.follower()).clone();
        let created = tokio::spawn(async move { node.create_topic(named("t")).await });
        sleep(Duration::from_millis(millis)).await;
        world.kill(leader).await;
        assert_eq!(created.await.unwrap().map(|topic| topic.id.0), Ok(1));
    }
}

#[tokio::test(start_paused = true)]
async fn of_concurrent_creations_one_wins_and_the_rest_spread_out() {
    let world = World::of(3).await;
    let outcomes = join_all((1..=3).map(|label| world.node(label).create_topic(named("same")))).await;
    let refusals: Vec<_> = outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.kind())).collect();
    assert_eq!(refusals, [ErrorKind::TopicExists; 2]);

    let before = world.metadata().index();
    join_all((0..29).map(|number| world.node(1).create_topic(named(&format!("t{number}"))))).await;
    assert_eq!([1, 2, 3].map(|label| world.led_by(label).len()), [10; 3]);
    assert!(world.metadata().index() - before <= 3, "they share entries");
}

#[tokio::test(start_paused = true)]
async fn a_node_on_the_minority_side_says_so_even_if_it_led() {
    let world = World::of(3).await;
    let leader = world.leader();
    world.isolate(leader);
    pass(2).await;
    let started = Instant::now();
    let stale = world.node(leader).refresh().await.unwrap_err();
    assert!(started.elapsed() < Duration::from_millis(1100));
    let refused = world.node(leader).create_topic(named("t")).await.unwrap_err();
    for message in [world.reason(leader), stale.to_string(), refused.to_string()] {
        assert!(message.contains("cut off from a majority"), "{message}");
    }
    assert_eq!(refused.kind(), ErrorKind::Unavailable);

    let successor = world.leader();
    world.heal();
    world.whole().await;
    assert_eq!(world.leader(), successor, "a node that returns does not unseat the leader");
    assert!(world.metadata().topic("t").is_none());
}

#[tokio::test(start_paused = true)]
async fn nodes_find_each_other_at_new_addresses() {
    let mut world = World::of(3).await;
    world.kill(2).await;
    world.ports.insert(2, 1);
    world.bring_in(2).await;
    assert_eq!(world.metadata().member_labelled(NodeLabel(2)).unwrap().peer_address, "2:1");

    for label in 1..=3 {
        world.kill(label).await;
        world.ports.insert(label, 2);
        world.config.founders.insert(NodeLabel(label), format!("{label}:2"));
    }
    world.founded().await.whole().await;
}

#[tokio::test(start_paused = true)]
async fn another_clusters_directory_stops_only_the_node_that_has_it() {
    let mut stranger = World::new(0);
    stranger.start(3).await;
    stranger.ready().await;
    stranger.kill(3).await;

    let mut world = World::of(3).await;
    world.kill(3).await;
    world.machines.get_mut(&3).unwrap().disk = stranger.disk(3).clone();
    world.start(3).await;
    pass(3).await;
    assert!(world.failure(3).unwrap().contains("correct --data-dir or --peers"));
    assert_eq!((world.failure(1), world.failure(2)), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_directory_of_another_label_or_a_newer_format_is_refused_unchanged() {
    let mut world = World::of(1).await;
    world.kill(1).await;
    let disk = world.disk(1).clone();
    world.machines.get_mut(&2).unwrap().disk = disk.clone();
    let changes = disk.counts().changes;
    assert!(world.try_start(2).await.unwrap_err().message().contains("use --node-id 1"));
    assert_eq!(disk.counts().changes, changes);

    disk.inspect().replace("identity", &identity::FILE.wrap(FormatLevel(FormatLevel::NEWEST.0 + 1), &[])).unwrap();
    let changes = disk.counts().changes;
    assert!(Identity::open(&world.machines[&1].boot()).await.unwrap_err().message().contains("run a newer release"));
    assert_eq!(disk.counts().changes, changes);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_or_missing_file_keeps_the_node_out_and_says_how_to_rejoin() {
    for (path, missing) in ["identity", "raft/log", "raft/snapshot"].into_iter().flat_map(|p| [(p, false), (p, true)]) {
        let mut world = World::new(1);
        world.config.snapshot_entries = 2;
        let mut world = world.founded().await;
        for name in ["a", "b", "c", "d"] {
            world.create(name, 1, 1).await;
        }
        pass(1).await;
        world.kill(1).await;
        let size = world.disk(1).files().into_iter().find(|(name, _)| name == path).unwrap().1;
        if missing {
            world.disk(1).lose_file(path)
        } else {
            world.disk(1).flip_bit(path, size - 1)
        }
        let error = world.try_start(1).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{path}");
        assert!(error.message().starts_with(path) && error.message().contains("To rejoin"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_sync_stops_the_node_before_it_acknowledges() {
    let world = World::of(1).await;
    world.disk(1).fail_next_sync("raft/log");
    assert!(world.node(1).create_topic(named("t")).await.is_err());
    assert!(world.failure(1).unwrap().contains("raft/log"));
    assert!(world.metadata().topic("t").is_none());
}
