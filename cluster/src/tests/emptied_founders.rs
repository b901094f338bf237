//! Every founder loses its disk, while a member that joined later keeps its own.

use rangelog_protocol::NodeLabel;

use super::world::{World, pass};
use crate::Recovery;

/// Three founders, which are down and empty, and node 4, which is up and knows of a topic.
async fn survivor_alone() -> World {
    let mut world = World::of(3).await;
    world.bring_in(4).await;
    world.create("orders", 1, 3).await;
    world.node(4).refresh().await.unwrap();
    for founder in 1..=3 {
        world.wipe(founder).await;
    }
    world
}

async fn founders_waiting() -> World {
    let mut world = survivor_alone().await;
    world.start_all(1..=3).await;
    pass(5).await;
    world
}

async fn recover(world: &World) {
    let lost = [1, 2, 3].map(NodeLabel).into();
    world.node(4).recover(Recovery { lost, accept_loss: true, ..Recovery::default() }).await.unwrap();
}

#[track_caller]
fn assert_says(world: &World, label: u32, words: &[&str]) {
    assert!(words.iter().all(|it| world.reason(label).contains(it)), "node {label}: {}", world.reason(label));
}

#[tokio::test(start_paused = true)]
async fn empty_founders_wait_for_as_long_as_a_member_has_their_clusters_data() {
    let mut world = founders_waiting().await;
    (1..=3).for_each(|founder| assert_says(&world, founder, &["node 4 at \"4:0\"", "still has its data"]));
    assert_says(&world, 4, &["node 1,2,3 has started with an empty data directory", "--lost 1,2,3"]);

    // The survivor no longer looks for them.
    recover(&world).await;
    pass(20).await;
    assert_eq!(world.node(1).metadata().cluster_id(), None);

    world.config.founders.insert(NodeLabel(4), "4:0".to_owned());
    for founder in 1..=3 {
        world.kill(founder).await;
        world.start(founder).await;
    }
    world.ready().await;
    assert!(world.node(1).refresh().await.unwrap().topic("orders").is_some());
}

#[tokio::test(start_paused = true)]
async fn empty_founders_found_anew_once_the_survivor_is_stopped() {
    let mut world = founders_waiting().await;
    world.kill(4).await;
    world.ready().await;
}

#[tokio::test(start_paused = true)]
async fn a_member_that_returns_to_a_cluster_founded_anew_keeps_its_data_and_can_serve_it() {
    let mut world = survivor_alone().await;
    world.kill(4).await;
    let mut world = world.founded().await;
    world.start(4).await;
    pass(5).await;
    assert_eq!(world.failure(4), None);
    assert_says(&world, 4, &["node 1,2,3 started with an empty data directory", "anew", "--lost 1,2,3"]);

    recover(&world).await;
    pass(5).await;
    world.ready().await;
    assert!((1..=4).all(|label| world.failure(label).is_none()));
    assert!(world.node(4).metadata().topic("orders").is_some() && world.node(1).metadata().topic("orders").is_none());
}
