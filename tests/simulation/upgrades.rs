//! Nodes of two format levels in one cluster (U1).

use std::panic::{AssertUnwindSafe, catch_unwind};

use rangelog_client::{Acl, Grant, Permission, Scope};
use rangelog_protocol::{ErrorKind, FormatLevel};
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    simulation::{Host, OLD_LEVEL, Release, Setup, Simulation},
    workload::Load,
};

use crate::support::{SECOND, contents, ms, rolling};

fn old_cluster(sabotage: Option<Sabotage>) -> Simulation {
    Setup::nodes(3).release(Release::Old).sabotage(sabotage).tick(ms(4)).start()
}

/// The documented steps for one node.
fn restart_with(sim: &mut Simulation, node: Host, release: Release) {
    sim.install(node, release);
    sim.terminate(node);
    sim.run_until("the node had stopped", |sim| !sim.is_up(node));
    sim.start(node);
    sim.run_until_healthy();
}

/// The level in `cluster status`, and what each node reads.
fn levels(sim: &mut Simulation) -> (u32, Vec<u32>) {
    let status = sim.ask(|client| async move { client.cluster_status().await }).unwrap();
    (status.format_level, status.nodes.iter().map(|node| node.max_format_level.unwrap()).collect())
}

fn files(sim: &Simulation, node: Host) -> Vec<(String, Option<Vec<u8>>)> {
    sim.disk(node).files().into_iter().map(|(path, _)| (path.clone(), contents(sim, node, &path))).collect()
}

#[track_caller]
fn assert_is_refused(sim: &mut Simulation, node: Host) {
    sim.run_until("the node had exited", |sim| !sim.is_up(node));
    let why = sim.exit(node).unwrap().clone().unwrap_err();
    assert!(why.contains("at format level 2") && why.contains("run a newer release"), "{why}");
}

#[test]
fn the_level_rises_with_the_last_node_and_until_then_the_old_release_can_be_put_back() {
    let mut sim = old_cluster(None);
    let topic = sim.create_topic("orders", rolling().ranges(3));
    let workload = sim.start_workload(&topic, &Load::default());
    for (node, release, expected) in [
        (1, Release::New, (1, vec![2, 1, 1])),
        (2, Release::New, (1, vec![2, 2, 1])),
        (1, Release::Old, (1, vec![1, 2, 1])),
        (3, Release::New, (1, vec![1, 2, 2])),
        (1, Release::New, (2, vec![2, 2, 2])),
    ] {
        restart_with(&mut sim, node, release);
        assert_eq!(levels(&mut sim), expected);
    }
    sim.stop_workload(workload).unwrap();
    sim.audit(&topic).unwrap();

    sim.crash(2);
    let before = files(&sim, 2);
    sim.install(2, Release::Old);
    sim.start(2);
    assert_is_refused(&mut sim, 2);
    assert!(files(&sim, 2) == before, "the old release changed the directory");
}

#[test]
fn a_dead_member_holds_the_level_and_is_named_until_it_is_removed() {
    let mut sim = Setup::nodes(4).release(Release::Old).tick(ms(4)).start();
    (1..=3).for_each(|node| restart_with(&mut sim, node, Release::New));
    sim.crash(4);
    sim.run_for(SECOND * 5);
    let refusal = sim.metadata().require_level(FormatLevel::TWO, "a feature").unwrap_err();
    assert_eq!((sim.metadata().format_level(), refusal.kind()), (OLD_LEVEL, ErrorKind::Conflict));
    assert!(refusal.message().ends_with("upgrade or decommission node 4"), "{refusal}");

    sim.ask(|client| async move { client.decommission(4).await }).unwrap();
    sim.run_until("the level had risen", |sim| sim.metadata().format_level() == FormatLevel::NEWEST);
}

#[test]
fn acls_wait_for_the_last_old_node_and_plain_grants_do_not() {
    let mut sim = old_cluster(None);
    (1..=2).for_each(|node| restart_with(&mut sim, node, Release::New));
    let plain = Grant::new(Permission::Read, Scope::Topic, "orders");
    let denial = plain.clone().into_acl(Acl { deny: true, host: Some("10.0.0.0/8".parse().unwrap()) });
    let grant = |sim: &mut Simulation, user: &'static str, grant: &Grant| {
        let grants = [grant.clone()];
        sim.ask(move |client| async move { client.grant(user, &grants).await }).map_err(|error| error.kind())
    };
    sim.ask(|client| async move { client.add_user("app", "open sesame").await }).unwrap();
    assert_eq!(grant(&mut sim, "app", &plain), Ok(()));
    assert_eq!([grant(&mut sim, "app", &denial), grant(&mut sim, "*", &plain)], [Err(ErrorKind::Conflict); 2]);

    restart_with(&mut sim, 3, Release::New);
    assert_eq!([grant(&mut sim, "app", &denial), grant(&mut sim, "*", &plain)], [Ok(()); 2]);
    sim.nodes().for_each(|node| sim.crash(node));
    sim.nodes().for_each(|node| sim.start(node));
    sim.run_until_healthy();
    let users = sim.ask(|client| async move { client.list_users().await }).unwrap();
    assert_eq!(Vec::from_iter(users.into_iter().map(|user| user.grants)), [vec![plain.clone()], vec![plain, denial]]);
}

#[test]
fn an_old_release_cannot_join_a_newer_cluster_and_stores_nothing_of_it() {
    let mut sim = Setup::nodes(3).tick(ms(4)).start();
    let node = sim.add_node();
    sim.wipe(node);
    sim.install(node, Release::Old);
    sim.start(node);
    sim.run_for(SECOND * 3);
    let why = sim.look(node, |backend| backend.cluster.readiness()).unwrap().unwrap_err();
    assert!(why.message().contains("at format level 2") && why.message().contains("run a newer release"), "{why}");
    assert_eq!(levels(&mut sim), (2, vec![2, 2, 2]));
    assert!(files(&sim, node).iter().all(|(path, _)| !path.starts_with("raft/")));
}

#[test]
fn a_node_that_is_put_back_while_the_last_one_is_upgraded_stops_and_loses_nothing() {
    let mut sim = old_cluster(None);
    let topic = sim.create_topic("orders", rolling());
    (1..=2).for_each(|node| restart_with(&mut sim, node, Release::New));
    sim.produce(&topic, 0).unwrap();
    // Node 1 misses the rise, so its directory does not turn the old release away.
    sim.crash(1);
    sim.install(3, Release::New);
    sim.restart(3);
    sim.run_until("the level had risen", |sim| sim.metadata().format_level() == FormatLevel::NEWEST);
    sim.produce(&topic, 0).unwrap();

    sim.install(1, Release::Old);
    sim.start(1);
    sim.run_for(SECOND * 3);
    assert!(!sim.is_ready(1));
    assert_eq!(sim.metadata().format_level(), FormatLevel::NEWEST);

    sim.install(1, Release::New);
    sim.restart(1);
    sim.run_until_healthy();
    sim.audit(&topic).unwrap();
}

/// Two new nodes, one of which leads, work beside an old one.
fn work_beside_an_old_node(sabotage: Option<Sabotage>) -> Simulation {
    let mut sim = old_cluster(sabotage);
    for node in [1, 2] {
        sim.install(node, Release::New);
    }
    sim.nodes().for_each(|node| sim.crash(node));
    [1, 2].into_iter().for_each(|node| sim.start(node));
    sim.run_until("the new nodes were ready", |sim| sim.is_ready(1) && sim.is_ready(2));
    sim.start(3);
    sim.run_until("the old node was ready, or gone", |sim| sim.is_ready(3) || !sim.is_up(3));
    sim
}

#[test]
fn an_entry_of_the_newer_level_stops_an_old_node_rather_than_being_skipped() {
    assert!(work_beside_an_old_node(None).is_ready(3));
    assert_is_refused(&mut work_beside_an_old_node(Some(Sabotage::WriteNewerLevel)), 3);
}

#[test]
fn a_field_of_the_newer_level_is_caught_on_its_way_to_an_old_node() {
    let planted = catch_unwind(AssertUnwindSafe(|| drop(work_beside_an_old_node(Some(Sabotage::SendNewerField)))));
    let caught = planted.expect_err("the sabotage went unnoticed").downcast::<String>().unwrap();
    assert!(caught.contains("the old release has no field 2 in Welcome"), "{caught}");
}
