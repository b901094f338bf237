//! Disks fill up and fail.

use std::{cell::Cell, rc::Rc};

use rangelog_client::{Client, ErrorKind, Result, TopicOptions};
use rangelog_replication::StoreConfig;
use rangelog_tests::simulation::{CLIENTS, Setup, Simulation};

use crate::support::{Cast, SECOND, cast, ms, rolling, settle, stored};

/// Leaves each disk this much room.
fn fill_disks(sim: &mut Simulation, free_bytes: u64) {
    sim.nodes().for_each(|node| sim.disk(node).set_capacity(sim.disk(node).used() + free_bytes));
    sim.run_for(SECOND * 2);
}

/// What `consume --group` does. Returns how many records it was given.
async fn consume(client: Client) -> Result<usize> {
    let mut subscription = client.subscription("orders").group("billing").follow(false).open().await?;
    let mut count = 0;
    while let Some(record) = subscription.next().await? {
        subscription.acknowledge(record.position());
        count += 1;
    }
    subscription.close().await.map(|()| count)
}

#[test]
fn nearly_full_disks_refuse_produces_but_not_reads_or_deletes_and_recover_by_themselves() {
    let mut sim = Setup::nodes(3).tick(ms(2)).start();
    let topic = sim.create_topic("orders", rolling());
    let ballast = sim.create_topic("ballast", rolling());
    sim.produce(&topic, 0).unwrap();
    sim.fill(&ballast, 0, 512).unwrap();
    settle(&mut sim);
    for node in sim.nodes() {
        sim.disk(node).set_capacity(sim.disk(node).used() + StoreConfig::small().min_free_bytes - (128 << 10));
    }
    sim.run_for(SECOND * 2);

    let error = sim.produce(&topic, 0).unwrap_err();
    assert!(error.kind() == ErrorKind::DiskFull && error.message().contains("disk"), "{error}");
    assert_eq!(sim.read(&topic, 0), Ok(1));

    sim.ask(|client| async move { client.delete_topic("ballast").await }).unwrap();
    sim.audit(&topic).unwrap();
}

#[test]
fn groups_queues_seals_and_reads_go_on_however_far_the_disks_are_below_their_reserve() {
    let min_free = Rc::new(Cell::new(StoreConfig::small().min_free_bytes));
    let setting = min_free.clone();
    let setup = Setup::nodes(3).tick(ms(4)).configure(move |_, it| it.store.min_free_bytes = setting.get());
    let (mut sim, topic, Cast { range, primary, leader, follower }) = cast(setup);
    // The seal will have to copy these records to the leader.
    let witness = sim.witness(&topic, &[primary]);
    let mut writer = sim.run(async move { witness.writer().await }).unwrap();
    sim.network().cut(primary, leader);
    sim.run(async move { writer.send(range, 0).await.await.and(writer.send(range, 0).await.await) }).unwrap();
    sim.network().reset(primary, leader);
    sim.nodes().for_each(|node| sim.power_cut(node));
    sim.heal();
    min_free.set(1 << 50);
    sim.start(leader);
    sim.start(follower);
    sim.run_for(SECOND * 5);

    assert_eq!(sim.read(&topic, range), Ok(2));
    assert_eq!(sim.ask(consume), Ok(2));
    assert_eq!(sim.ask(consume), Ok(0));
    let groups = sim.ask(|client| async move {
        let job = client.queue("workers", ["orders"]).take(SECOND * 5).await?.expect("the topic has records");
        client.ack(&job.receipt).await?;
        client.list_groups().await
    });
    assert_eq!(groups.unwrap().len(), 2);
    let error = sim.produce(&topic, range).unwrap_err();
    assert!(error.kind() == ErrorKind::DiskFull && error.message().contains("disk"), "{error}");
}

#[test]
fn a_group_that_finds_even_the_reserve_used_up_is_told_of_the_disk() {
    let (mut sim, topic) = Setup::nodes(1).tick(ms(4)).start_with_topic("orders", rolling());
    sim.produce(&topic, 0).unwrap();
    fill_disks(&mut sim, 128 << 10);

    let error = sim.ask(consume).unwrap_err();
    assert!(error.kind() == ErrorKind::DiskFull && !error.message().contains("TLS"), "{error}");
    fill_disks(&mut sim, 1 << 30);
    assert_eq!(sim.ask(consume), Ok(1));
}

#[test]
fn a_member_is_not_told_of_the_end_while_one_that_has_vanished_holds_the_records() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(10)).start_with_topic("orders", rolling());
    sim.fill(&topic, 0, 24).unwrap();
    let client = sim.client_of(&[1], SECOND);
    let _vanished = sim.run(async move { client.subscription("orders").group("billing").open().await }).unwrap();
    sim.sever(CLIENTS, 1);
    sim.restart(1);

    let client = sim.client_of(&[2, 3], SECOND * 30);
    assert_eq!(sim.run(consume(client)), Ok(3));
}

#[test]
fn retention_frees_a_full_disk_of_its_last_segment_and_still_recognises_a_retry() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(4)).start_with_topic("orders", TopicOptions::new());
    assert_eq!(sim.fill(&topic, 0, 512), Ok(63));
    let primary = sim.primary(&topic, 0);
    let patient = sim.writer(&topic, primary, SECOND * 100);
    sim.network().cut(primary, CLIENTS);
    let unanswered = sim.spawn_send(patient, 0);
    sim.run_for(ms(100));
    sim.sever(primary, CLIENTS);
    settle(&mut sim);
    fill_disks(&mut sim, StoreConfig::small().min_free_bytes - (128 << 10));

    let client = sim.client_of(&sim.others(&[primary]), SECOND * 10);
    sim.run(async move { client.alter_topic("orders", TopicOptions::new().set("retention.ms", "1s")).await }).unwrap();
    assert!(sim.run_until_or(SECOND * 10, |sim| sim.nodes().all(|node| stored(sim, node) == 0)), "{}", sim.describe());

    sim.nodes().for_each(|node| sim.restart(node));
    sim.run_until_healthy();
    sim.heal();
    assert_eq!(sim.wait(unanswered), Ok(64));
    assert_eq!(sim.produce(&topic, 0), Ok(65));
}

#[test]
fn a_torn_write_on_one_node_and_the_death_of_another_do_not_stop_the_range() {
    for bypass_bytes in [1 << 10, usize::MAX] {
        for changes in 0..4 {
            let setup = Setup::nodes(3).seed(changes).tick(ms(4));
            let setup = setup.configure(move |_, it| it.store.bypass_bytes = bypass_bytes);
            let (mut sim, topic, Cast { range, primary, leader, follower }) = cast(setup);
            sim.produce(&topic, range).unwrap();
            sim.run_for(SECOND * 2);

            sim.network().cut(primary, leader);
            sim.disk(follower).power_cut_after(changes);
            let witness = sim.witness(&topic, &[primary]);
            sim.spawn_produce(witness, range, 4, 8 << 10);
            sim.run_until("the power had failed", |sim| !sim.is_up(follower));
            sim.power_cut(primary);
            sim.start(follower);

            sim.set_tick(ms(10));
            sim.audit(&topic).unwrap();
        }
    }
}

#[test]
fn a_node_whose_disk_hangs_is_given_no_range_until_the_disk_answers() {
    for leads_the_cluster in [false, true] {
        let mut sim = Setup::nodes(4).tick(ms(10)).start();
        let old = sim.create_topic("old", TopicOptions::new().ranges(4));
        let leader = sim.leader().unwrap();
        let hung = if leads_the_cluster { leader } else { sim.others(&[leader])[0] };
        sim.disk(hung).stall(SECOND * 25);
        sim.run_for(SECOND * 15);

        let others = sim.others(&[hung]);
        let client = sim.client_of(&others, SECOND * 5);
        sim.run(async move { client.create_topic("new", TopicOptions::new().ranges(8)).await }).unwrap();
        let id = sim.backend(hung).cluster.me();
        assert_eq!(sim.metadata().load(id).primaries, 0);
        let why = sim.look(hung, |backend| backend.cluster.readiness()).unwrap().unwrap_err();
        assert!(why.message().contains("disk"), "{why}");
        (0..4).for_each(|range| assert_eq!(sim.produce_through(&others, &old, range), Ok(0)));

        sim.run_until("it led ranges again", |sim| sim.is_healthy() && sim.metadata().load(id).primaries > 0);
    }
}

#[test]
fn one_full_disk_of_three_stops_no_range() {
    let (mut sim, topic, Cast { range, primary, .. }) = cast(Setup::nodes(3).tick(ms(2)));
    sim.disk(primary).set_capacity(sim.disk(primary).used() + StoreConfig::small().min_free_bytes * 3 / 4);
    sim.run_for(SECOND * 3);
    assert_eq!(sim.produce(&topic, range), Ok(0));
}

#[test]
fn a_node_whose_sync_fails_acknowledges_nothing_more_and_recovers_from_what_is_on_disk() {
    let mut sim = Simulation::with_nodes(1);
    let topic = sim.create_topic("orders", rolling());
    sim.produce(&topic, 0).unwrap();

    sim.disk(1).fail_next_sync("journal");
    let witness = sim.witness(&topic, &[1]);
    let produce = sim.spawn_produce(witness, 0, 1, 4096);
    sim.run_until("the node had stopped", |sim| !sim.is_up(1));
    assert!(!produce.is_finished());
    assert!(matches!(sim.exit(1), Some(Err(why)) if why.contains("restart")), "{:?}", sim.exit(1));

    // The page cache still shows the record, so the retry is acknowledged: it had better be on the disk by then.
    sim.start(1);
    assert_eq!(sim.wait(produce), Ok(1));
    sim.power_cut(1);
    sim.start(1);
    sim.audit(&topic).unwrap();
}

#[test]
fn a_node_with_a_damaged_raft_store_refuses_to_start_and_rejoins_once_it_is_emptied() {
    let (mut sim, topic, Cast { range, follower, .. }) = cast(Setup::nodes(3).tick(ms(2)));
    sim.produce(&topic, range).unwrap();
    sim.crash(follower);
    let disk = sim.disk(follower).clone();
    for (path, size) in disk.files().into_iter().filter(|(path, _)| path.starts_with("raft")) {
        (0..size).step_by(64).for_each(|position| disk.flip_bit(&path, position));
    }

    sim.start(follower);
    sim.run_until("the node had refused", |sim| !sim.is_up(follower));
    let exit = sim.exit(follower);
    assert!(matches!(exit, Some(Err(why)) if why.contains("move the directory aside")), "{exit:?}");

    sim.wipe(follower);
    sim.start(follower);
    sim.run_until_healthy();
    sim.audit(&topic).unwrap();
}
