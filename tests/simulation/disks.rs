//! Disks fill up and fail.

use rangelog_client::ErrorKind;
use rangelog_replication::StoreConfig;
use rangelog_tests::simulation::{Setup, Simulation};

use crate::support::{Cast, SECOND, cast, ms, rolling, settle};

#[test]
fn nearly_full_disks_refuse_produces_but_not_reads_or_deletes_and_recover_by_themselves() {
    let mut sim = Setup::nodes(3).tick(ms(2)).start();
    let (topic, ballast) = (sim.create_topic("orders", rolling()), sim.create_topic("ballast", rolling()));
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
fn one_full_disk_of_three_stops_no_range() {
    let mut sim = Setup::nodes(3).tick(ms(2)).start();
    let (topic, Cast { range, primary, .. }) = cast(&mut sim);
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
    let mut sim = Setup::nodes(3).tick(ms(2)).start();
    let (topic, Cast { range, follower, .. }) = cast(&mut sim);
    sim.produce(&topic, range).unwrap();
    sim.crash(follower);
    let disk = sim.disk(follower).clone();
    for (path, size) in disk.files().into_iter().filter(|(path, _)| path.starts_with("raft")) {
        (0..size).step_by(64).for_each(|position| disk.flip_bit(&path, position));
    }

    sim.start(follower);
    sim.run_until("the node had refused", |sim| !sim.is_up(follower));
    assert!(
        matches!(sim.exit(follower), Some(Err(why)) if why.contains("move the directory aside")),
        "{:?}",
        sim.exit(follower)
    );

    sim.wipe(follower);
    sim.start(follower);
    sim.run_until_healthy();
    sim.audit(&topic).unwrap();
}
