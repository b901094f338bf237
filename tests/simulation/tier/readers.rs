//! Readers go on unchanged, and settings mean what they do in Kafka.

use std::collections::BTreeMap;

use rangelog_broker::{Log, TierBounds};
use rangelog_client::{Start, TopicOptions};
use rangelog_protocol::{ErrorKind, Offset};
use rangelog_runtime::simulation::{EPOCH_MS, ObjectFaults};
use rangelog_tests::{kafka::Connection, simulation::Simulation};

use super::*;
use crate::support::{kind, let_days_pass, network};

#[test]
fn each_segment_is_uploaded_once_and_is_read_by_offset_and_by_time_when_no_node_has_it() {
    let (mut sim, topic) = with_cold_records(setup(3), 166);
    let uploads = sim.objects().stored().into_keys().filter(|name| name.contains("segments")).count();
    assert_eq!((uploads, sim.range(&topic, 0).sealed.released()), (10, 10));

    assert_eq!(read(&mut sim), Vec::from_iter(0..166));
    assert_eq!(read_with(&mut sim, |it| it.range(0).start(Start::Offset(37))), Ok((37..166).collect()));
    assert_eq!(read_with(&mut sim, |it| it.start(Start::Time(EPOCH_MS + 91))), Ok((91..166).collect()));
    let described = sim.ask(|client| async move { client.describe_topic(TOPIC).await }).unwrap();
    let segments = Vec::from_iter(described.ranges[0].segments.iter().map(|it| (it.tiered, it.replicas.len())));
    assert_eq!(segments, [vec![(true, 0); 10], vec![(false, 3)]].concat());
}

#[test]
fn a_reader_fetches_only_the_part_that_it_wants_and_one_that_goes_on_is_fetched_ahead_of() {
    let (mut sim, _) = with_cold_records(setup(1), 660);
    let before = sim.objects().fetched_bytes();
    let reader = sim.client().reader(TOPIC).range(0).start(Start::Offset(300)).fetch_bytes(1);
    sim.run(async move { reader.open().await?.next().await }).unwrap();
    assert!(sim.objects().fetched_bytes() - before < 130 << 10);

    let delay = ms(100);
    sim.objects().set_faults(ObjectFaults { delay, ..ObjectFaults::default() });
    let began = sim.now();
    assert_eq!(read(&mut sim), Vec::from_iter(0..660));
    // An index and two blocks for each of 41 segments would take 123 round trips, one after another.
    assert!(sim.now() - began < delay * 60, "{:?}", sim.now() - began);
}

#[test]
fn local_copies_go_by_size_and_by_age_and_objects_by_the_topics_own_retention() {
    let options = tiered().set("local.retention.bytes", "200KiB").set("local.retention.ms", "1d");
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, options);
    write(&mut sim, 0..100);
    let local = |sim: &Simulation| sim.range(&topic, 0).sealed.local().count();
    sim.run_until_tiered().unwrap();
    sim.run_for(SECOND);
    assert_eq!(local(&sim), 3);
    let bounds = Log::Range(sim.range(&topic, 0).id).tier_bounds(&sim.metadata());
    assert_eq!(bounds, Some(TierBounds { local_start: Offset(48), tiered_end: Some(Offset(96)) }));

    let_days_pass(&mut sim, 2);
    sim.run_until("all were too old", |sim| local(sim) == 0);
    assert_eq!(read(&mut sim), Vec::from_iter(0..100));

    let_days_pass(&mut sim, 6);
    sim.run_until("all had expired", |sim| sim.range(&topic, 0).sealed.tiered() == 0);
    assert_eq!(sim.run_until_tiered(), Ok(()));
}

#[test]
fn a_compacted_topic_is_cleaned_in_the_store_and_its_old_objects_go() {
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, tiered());
    write(&mut sim, 0..100);
    run_until_released(&mut sim);
    alter(&mut sim, TopicOptions::new().set("cleanup.policy", "compact")).unwrap();
    sim.ask(|client| async move { client.compact_topic(TOPIC).await }).unwrap();
    assert_eq!(sim.range(&topic, 0).first_untiered(), None, "an output is swapped in only once it is tiered too");

    write(&mut sim, 100..101);
    run_until_released(&mut sim);
    assert_eq!(read(&mut sim), Vec::from_iter(90..101));
    assert!(sim.range(&topic, 0).sealed.bytes() < 12 * RECORD_BYTES as u64);
}

#[test]
fn a_committed_reader_of_the_store_passes_over_a_transaction_that_was_aborted_segments_later() {
    let (mut sim, _) = setup(3).start_with_topic(TOPIC, tiered());
    sim.ask(|client| async move {
        let mut producer = client.transactional_producer("billing").open().await?;
        for (numbers, commits) in [(0..40, false), (40..80, true)] {
            let mut transaction = producer.begin().await?;
            for number in numbers {
                transaction.send(TOPIC, record(number)).await?;
                transaction.flush().await?;
            }
            if commits { transaction.commit().await? } else { transaction.abort().await? }
        }
        rangelog_protocol::Result::<()>::Ok(())
    })
    .unwrap();
    run_until_released(&mut sim);
    crate::support::power_cycle(&mut sim);
    assert_eq!(read(&mut sim), Vec::from_iter(40..80));
    assert_eq!(read_with(&mut sim, |it| it.uncommitted(true)), Ok((0..80).collect()));
}

/// Each of an elastic topic's partitions, as Kafka's clients get it: the number of the record at each offset.
pub(super) fn partitions(sim: &mut Simulation) -> BTreeMap<(u32, u64), u64> {
    let network = network(sim);
    sim.run(async move {
        let mut connection = Connection::open(&*network, 1).await.unwrap();
        let mut found = BTreeMap::new();
        for partition in 0..4 {
            let mut next = 0;
            loop {
                let fetched = connection.fetch(TOPIC, &[(partition, next)]).await.unwrap().partitions.remove(0);
                assert_eq!(fetched.error, 0);
                for record in rangelog_protocol::batch::Records::new(fetched.batches, Offset(next)) {
                    let (offset, record) = record.unwrap();
                    found.insert((partition, offset.0), (record.timestamp - EPOCH_MS) as u64);
                    next = offset.0 + 1;
                }
                if next as i64 >= fetched.end {
                    break;
                }
            }
        }
        found
    })
}

pub(super) fn elastic() -> TopicOptions {
    tiered().elastic(true).set("kafka.partitions", "4").set("split.bytes_per_second", "-1")
}

#[test]
fn an_elastic_topics_partitions_read_the_same_from_the_store_as_from_the_nodes() {
    let (mut sim, _) = setup(3).start_with_topic(TOPIC, elastic().set("local.retention.bytes", "-2"));
    write(&mut sim, 0..60);
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    write(&mut sim, 60..160);
    let from_nodes = partitions(&mut sim);
    assert_eq!(from_nodes.len(), 160);

    alter(&mut sim, TopicOptions::new().set("local.retention.bytes", "0")).unwrap();
    run_until_released(&mut sim);
    assert_eq!(partitions(&mut sim), from_nodes);
}

#[test]
fn tiering_ends_only_by_consent_and_then_takes_what_no_node_has() {
    let (mut sim, _) = with_cold_records(setup(3), 50);
    alter(&mut sim, TopicOptions::new().set("remote.log.copy.disable", "true")).unwrap();
    write(&mut sim, 50..90);
    sim.run_for(SECOND * 2);
    let off = TopicOptions::new().set("remote.storage.enable", "false");
    assert_eq!(kind(alter(&mut sim, off.clone())), Some(ErrorKind::InvalidArgument));
    assert_eq!(read(&mut sim), Vec::from_iter(0..90));

    alter(&mut sim, off.set("remote.log.delete.on.disable", "true")).unwrap();
    sim.run_until("the store was empty", |sim| sim.objects().contents().is_empty());
    assert_eq!(read(&mut sim), Vec::from_iter(48..90));
}
