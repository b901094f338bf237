//! Old records go, and take nothing else with them.

use rangelog_client::{ErrorKind, Record, Start, TopicOptions};
use rangelog_cluster::Segments;
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::{
    history::Action,
    simulation::{CLIENTS, Setup, Simulation},
    workload::Subject,
};

use crate::support::{SECOND, ms, rolling, settle, store, stored};

fn cluster(options: TopicOptions) -> (Simulation, Subject) {
    Setup::nodes(3).tick(ms(4)).start_with_topic("orders", options)
}

#[test]
fn records_are_kept_for_their_time_and_then_deleted() {
    let (mut sim, topic) = cluster(rolling().set("retention.ms", "10s"));
    sim.fill(&topic, 0, 200).unwrap();
    sim.run_for(SECOND * 8);
    assert_eq!(sim.read(&topic, 0), Ok(25));

    sim.run_until("all had expired", |sim| sim.range(&topic, 0).start.0 == 25);
    sim.run_until("the disks were freed", |sim| sim.nodes().all(|node| stored(sim, node) < 80 << 10));
    assert_eq!(sim.produce(&topic, 0), Ok(25));
}

#[test]
fn age_counts_from_when_a_record_was_stored_whatever_its_timestamp() {
    const MONTH_MS: i64 = 30 * 86_400_000;
    for (options, timestamp) in [
        (TopicOptions::new(), EPOCH_MS - MONTH_MS),
        (TopicOptions::new().set("segment.ms", "1s"), EPOCH_MS - MONTH_MS),
        (TopicOptions::new().set("segment.ms", "1s").elastic(true), 0),
        (TopicOptions::new(), EPOCH_MS + MONTH_MS),
    ] {
        let mut sim = Setup::nodes(1).tick(ms(10)).start();
        let topic = sim.create_topic("orders", options.set("retention.ms", "10s"));
        store(&mut sim, "orders", [Record::new("backfill").timestamp(timestamp)]);

        sim.run_for(SECOND * 9);
        assert_eq!(sim.range(&topic, 0).start.0, 0, "dated {timestamp}");
        // The wait for the roll is part of the record's age, and is not added to it.
        assert!(sim.run_until_or(SECOND * 4, |sim| sim.range(&topic, 0).start.0 == 1), "dated {timestamp}");
    }
}

#[test]
#[cfg(debug_assertions)]
fn a_roll_costs_the_same_however_many_segments_its_range_has() {
    // The replica manager's sweep and the count of bytes are left out, since they look at a fixed number of segments in
    // each interval.
    let setup = Setup::nodes(2).configure(|_, settings| {
        settings.broker.replica_manager.interval = SECOND * 3600;
        settings.broker.cleaner.merge_delay = SECOND * 3600;
        // Otherwise the cleaner would look at one stretch's rolls during the next.
        settings.broker.cleaner.interval = ms(10);
    });
    let mut sim = setup.tick(ms(10)).start();
    let topic = sim.create_topic("orders", TopicOptions::new().set("segment.ms", "1ms").set("retention.bytes", "1GiB"));
    let mut visits_in = |rolls| {
        let before = Segments::visits();
        let witness = sim.witness(&topic, &[1, 2]);
        sim.wait(sim.spawn_produce(witness, 0, rolls, 0)).unwrap();
        (Segments::visits() - before, sim.range(&topic, 0).sealed.len())
    };

    let [(early, _), _, (late, segments)] = [20, 120, 20].map(&mut visits_in);
    assert!(segments > 150, "there are {segments} segments");
    assert!(late <= early * 5 / 4, "20 rolls looked at {early} segments at first, and at {late} later");
}

#[test]
fn a_range_is_cut_back_to_its_size_but_no_further() {
    let (mut sim, topic) = cluster(rolling().set("retention.bytes", "200KiB"));
    sim.fill(&topic, 0, 800).unwrap();
    settle(&mut sim);

    let start = sim.range(&topic, 0).start.0;
    assert!((200..200 + 2 * 72).contains(&(800 - start * 8)), "it starts at {start}");
    assert!(sim.nodes().all(|node| stored(&sim, node) < 400 << 10));
    topic.history.note(0, topic.history.now(), Action::Trim(start));
    sim.audit(&topic).unwrap();
}

#[test]
fn a_cursor_behind_the_start_is_told_where_the_log_begins() {
    let (mut sim, topic) = cluster(rolling());
    sim.fill(&topic, 0, 200).unwrap();

    let resumed = sim.ask(|client| async move {
        let mut reader = client.reader("orders").open().await?;
        reader.next().await?;
        client.advance_start("orders", 0, 17).await?;
        client.reader("orders").start(Start::Cursor(reader.cursor())).open().await.map(drop)
    });
    let error = resumed.unwrap_err();
    assert!(error.kind() == ErrorKind::OffsetOutOfRange && error.message().contains("17"), "{error}");
}

#[test]
fn a_retry_is_recognised_after_its_record_has_expired_and_its_primary_has_died() {
    let (mut sim, topic) = cluster(rolling().set("retention.ms", "1s"));
    let primary = sim.primary(&topic, 0);
    let patient = sim.writer(&topic, primary, SECOND * 60);
    sim.network().cut(primary, CLIENTS);
    let produce = sim.spawn_send(patient, 0);
    sim.run_until("the record had expired", |sim| sim.range(&topic, 0).start.0 == 1);
    sim.run_for(SECOND * 3);

    sim.network().reset(primary, CLIENTS);
    sim.nodes().for_each(|node| sim.restart(node));
    sim.heal();

    assert_eq!(sim.wait(produce), Ok(0));
    assert_eq!(sim.produce(&topic, 0), Ok(1));
}

#[test]
fn deleting_a_topic_frees_its_disk_also_on_a_node_that_was_down() {
    let (mut sim, topic) = cluster(rolling());
    sim.fill(&topic, 0, 200).unwrap();
    settle(&mut sim);
    sim.crash(3);

    sim.ask(|client| async move { client.delete_topic("orders").await }).unwrap();
    sim.run_until("the others were empty", |sim| stored(sim, 1) + stored(sim, 2) == 0);
    assert!(stored(&sim, 3) >= 200 << 10);
    sim.start(3);
    sim.run_until("it was empty too", |sim| stored(sim, 3) == 0);
}
