//! Copies fall behind, die or rot, and are made whole again.

use rangelog_client::ErrorKind;
use rangelog_tests::{
    simulation::{Setup, Simulation},
    workload::Subject,
};

use crate::support::{Cast, SECOND, cast, contents, ms, path_of, rolling, settle, stored};

/// Three nodes with a sealed segment in their files, and that segment's path.
fn with_a_sealed_segment(scrubs: bool) -> (Simulation, Subject, String) {
    let interval = if scrubs { SECOND } else { SECOND * 3600 };
    let setup = Setup::nodes(3).tick(ms(4));
    let mut sim = setup.configure(move |_, it| it.broker.replica_manager.scrub_interval = interval).start();
    let topic = sim.create_topic("orders", rolling());
    sim.fill(&topic, 0, 160).unwrap();
    settle(&mut sim);
    let path = path_of(sim.range(&topic, 0).sealed[0].segment);
    (sim, topic, path)
}

#[test]
fn a_follower_that_missed_more_than_memory_holds_catches_up_from_disk() {
    let setup = Setup::nodes(3).tick(ms(4)).configure(|_, it| it.cluster.liveness_timeout = SECOND * 60);
    let (mut sim, topic, Cast { range, primary, leader, follower }) = cast(setup);
    let segment = sim.active(&topic, range).segment;
    sim.sever(primary, follower);
    sim.fill(&topic, range, 1024).unwrap();
    assert_eq!(stored(&sim, follower), 0);

    sim.heal();
    sim.run_until("the follower had caught up", |sim| stored(sim, follower) >= 1 << 20);
    sim.freeze(leader);
    sim.produce_through(&[primary], &topic, range).unwrap();
    assert_eq!(sim.active(&topic, range).segment, segment, "it rejoined the same segment's quorum");
}

#[test]
fn a_dead_nodes_segments_are_copied_elsewhere_after_the_grace_period() {
    let mut sim = Setup::nodes(4).tick(ms(4)).configure(|_, it| it.cluster.repair_grace = SECOND * 10).start();
    let topic = sim.create_topic("orders", rolling());
    sim.fill(&topic, 0, 80).unwrap();
    sim.run_until_healthy();
    let holders = |sim: &Simulation| sim.labels(&sim.range(&topic, 0).sealed[0].holders);
    let before = holders(&sim);

    sim.power_cut(before[0]);
    sim.run_for(SECOND * 9);
    assert_eq!(holders(&sim), before, "it may yet return");
    assert!(sim.metadata().under_replicated() > 0);

    sim.run_until("the spare had a copy", |sim| holders(sim) == sim.others(&before[..1]));
    sim.audit(&topic).unwrap();
}

#[test]
fn repair_keeps_to_its_rate() {
    let slow = |_, it: &mut rangelog::Settings| it.broker.replica_manager.repair_bytes_per_second = 64 << 10;
    let mut sim = Setup::nodes(3).tick(ms(10)).configure(slow).start();
    let topic = sim.create_topic("orders", rolling().set("segment.ms", "1ms"));
    sim.fill(&topic, 0, 800).unwrap();

    sim.wipe(2);
    sim.start(2);
    let began = sim.now();
    sim.run_until_healthy();
    // The rate holds over time: a few dozen small segments are fetched at once, and paid for afterwards.
    assert!(sim.now() - began >= SECOND * 8, "800 KiB took {:?}", sim.now() - began);
    sim.audit(&topic).unwrap();
}

#[test]
fn the_scrubber_mends_a_flipped_bit_that_nobody_reads() {
    let (mut sim, _, path) = with_a_sealed_segment(true);
    let sound = contents(&sim, 2, &path);
    sim.disk(2).flip_bit(&path, 30_000);
    assert!(sim.run_until_or(SECOND * 10, |sim| contents(sim, 2, &path) == sound));
}

#[test]
fn a_running_node_mends_its_own_files_from_memory() {
    let mut failures = Vec::new();
    for path in ["identity", "raft/log", "raft/snapshot", "catalog", "journal"] {
        for vanishes in [false, true] {
            // With no other node to refill this one, whatever is not mended is lost.
            let mut sim = Setup::nodes(1).tick(ms(10)).configure(|_, it| it.cluster.snapshot_entries = 4).start();
            let topic = sim.create_topic("orders", rolling());
            sim.fill(&topic, 0, 400).unwrap();
            settle(&mut sim);

            let size = contents(&sim, 1, path).expect("the file exists").len() as u64;
            match vanishes {
                true => sim.disk(1).lose_file(path),
                false => (0..size).step_by(32).for_each(|position| sim.disk(1).flip_bit(path, position)),
            }
            sim.run_for(SECOND * 12);
            let segment = sim.active(&topic, 0).segment;
            sim.power_cut(1);
            sim.start(1);

            let is_sealed = |sim: &Simulation| sim.is_up(1) && sim.is_healthy() && sim.metadata().is_closed(segment);
            if !sim.run_until_or(SECOND * 5, is_sealed) || sim.read(&topic, 0) != Ok(50) {
                failures.push(format!("{path} (vanished: {vanishes}) {}", sim.describe()));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_read_that_meets_damage_is_served_from_a_good_copy_and_mends_it() {
    let (mut sim, topic, path) = with_a_sealed_segment(false);
    let sound = contents(&sim, 2, &path);
    sim.disk(2).flip_bit(&path, 30_000);

    assert_eq!(sim.read_through(&[2], &topic, 0), Ok(20));
    assert!(sim.run_until_or(SECOND * 10, |sim| contents(sim, 2, &path) == sound));
    sim.audit(&topic).unwrap();
}

#[test]
fn copies_that_are_all_damaged_in_different_places_still_serve_every_record() {
    let (mut sim, topic, path) = with_a_sealed_segment(false);
    sim.nodes().for_each(|node| sim.disk(node).flip_bit(&path, u64::from(node) * 15_000));
    sim.audit(&topic).unwrap();
}

#[test]
fn with_no_good_copy_a_read_fails_and_names_the_place() {
    let (mut sim, topic, path) = with_a_sealed_segment(false);
    sim.nodes().for_each(|node| sim.disk(node).flip_bit(&path, 30_000));

    for node in sim.nodes() {
        let error = sim.read_through(&[node], &topic, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
        assert!(["orders", "range 0", "offset 3"].iter().all(|part| error.message().contains(part)), "{error}");
    }
    let witness = sim.witness(&topic, &[1]);
    assert_eq!(sim.run(async move { witness.read(0, 4, usize::MAX, 1 << 20).await }), Ok(20), "the rest is readable");
}

#[test]
fn replacing_all_three_disks_one_after_another_loses_nothing() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(2)).start_with_topic("orders", rolling().ranges(2));
    for node in sim.nodes() {
        sim.fill(&topic, node % 2, 100).unwrap();
        let old = sim.backend(node).cluster.me();
        sim.wipe(node);
        sim.start(node);
        sim.run_until_healthy();
        assert!(sim.metadata().member(old).is_none() && sim.metadata().members().count() == 3);
    }
    sim.audit(&topic).unwrap();
}

#[test]
fn a_follower_that_looks_alive_but_gets_no_appends_counts_as_under_replicated() {
    let (mut sim, topic, Cast { range, primary, follower, .. }) = cast(Setup::nodes(3).tick(ms(4)));
    sim.sever(primary, follower);
    sim.produce_through(&[primary], &topic, range).unwrap();
    assert!(sim.run_until_or(SECOND * 5, |sim| sim.metadata().under_replicated() == 1));
    assert!(sim.metadata().members().all(|member| member.alive));

    let segment = sim.active(&topic, range).segment;
    sim.heal();
    sim.run_until_healthy();
    assert_eq!(sim.backend(follower).reads.stored_bytes(segment), sim.backend(primary).reads.stored_bytes(segment));
}
