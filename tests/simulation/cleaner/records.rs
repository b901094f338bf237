//! Which records a pass removes, and that it changes none of the others (C1, C2, C4, C5).

use rangelog_client::{Compression, Start, TopicOptions};
use rangelog_protocol::routing::key_hash;
use rangelog_runtime::{Sabotage, simulation::EPOCH_MS};
use rangelog_tests::{actors::read_all, simulation::Release};

use super::{TOPIC, alter, catches, compact, compacted, compare, put, read, setup, table_of, tombstone};
use crate::support::{SECOND, key_in_half, send_all, store, upgrade};

#[test]
fn each_keys_last_record_is_left_as_it_was_however_few_keys_fit_in_memory() {
    const KEYS: usize = 60;
    catches(&[(Sabotage::RenumberSurvivors, "has become"), (Sabotage::ShortKeyHash, "is lost")], |sabotage| {
        let cramped = setup(1).configure(|_, settings| settings.broker.cleaner.memory_bytes = 1 << 10);
        let (mut sim, topic) = cramped.sabotage(sabotage).start_with_topic(TOPIC, TopicOptions::new());
        let codecs = [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
        for (codec, stride) in codecs.into_iter().zip([1, 2, 3, 5, 7]) {
            let record = |key: usize| {
                let record =
                    put(key.to_string(), format!("{codec:?} ").repeat(10)).header("stride", stride.to_string());
                record.timestamp(EPOCH_MS - (key * stride) as i64)
            };
            let records = (0..KEYS).step_by(stride).map(record).collect();
            sim.ask(|client| send_all(client.producer(TOPIC).compression(codec), records)).unwrap();
        }
        let records = read(&mut sim)?;
        let bounds = sim.ask(|client| async move { client.offsets(TOPIC).await });

        alter(&mut sim, compacted());
        compact(&mut sim)?;
        compare(&read(&mut sim)?, &table_of(&records))?;
        assert_eq!(sim.ask(|client| async move { client.offsets(TOPIC).await }), bounds);
        assert!(sim.metadata().passes(sim.range(&topic, 0).topic) > 2, "32 keys fit in one pass");
        Ok(())
    });
}

#[test]
fn the_storms_checker_notices_a_record_that_has_moved_and_a_key_that_is_lost() {
    catches(&[(Sabotage::RenumberSurvivors, "and was at"), (Sabotage::ShortKeyHash, "is lost")], |sabotage| {
        let mut sim = setup(1).sabotage(sabotage).start();
        let workload = sim.start_compacted(1);
        sim.run_for(SECOND * 8);
        sim.stop_compacted(workload, true).map(drop)
    });
}

#[test]
fn a_key_that_is_deleted_in_a_descendant_does_not_return_from_an_ancestor() {
    catches(&[(Sabotage::SkipAncestors, "is still there")], |sabotage| {
        let options = compacted().elastic(true).set("kafka.partitions", "2").set("delete.retention.ms", "0");
        let (mut sim, _) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, options);
        let [low, high] = [0, 1].map(key_in_half);
        store(&mut sim, TOPIC, [put(&low, "1"), put(&high, "1"), put("deleted", "1"), put("kept", "1")]);
        sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
        store(&mut sim, TOPIC, [put(&low, "2"), put(&high, "2"), put("deleted later", "2")]);
        sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
        store(&mut sim, TOPIC, [tombstone("deleted"), tombstone("deleted later"), put(&low, "3"), put(&high, "3")]);
        let expected = table_of(&read(&mut sim)?);
        assert_eq!(Vec::from_iter(expected.iter().map(|record| record.range)), [0, 3, 3]);

        compact(&mut sim)?;
        compare(&read(&mut sim)?, &expected)?;
        sim.run_until_tidy()
    });
}

#[test]
fn a_tombstone_from_before_an_upgrade_stays_if_it_ends_its_partition_and_not_if_it_only_ends_its_range() {
    let options = TopicOptions::new().elastic(true).set("kafka.partitions", "2");
    let (mut sim, _) = setup(1).release(Release::Old).start_with_topic(TOPIC, options);
    let [low, high] = [0, 1].map(key_in_half);
    let later = (0..).map(|it: u32| format!("later {it}")).find(|it| key_hash(it.as_bytes()) >> 31 == 1).unwrap();
    store(&mut sim, TOPIC, [put(&low, "1"), put(&high, "1"), tombstone(&high)]);
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    store(&mut sim, TOPIC, [tombstone(later)]);
    upgrade(&mut sim);
    let records = read(&mut sim).unwrap();

    alter(&mut sim, compacted().set("delete.retention.ms", "0"));
    compact(&mut sim).unwrap();
    assert_eq!(compare(&read(&mut sim).unwrap(), &[0, 3].map(|nth| records[nth].clone())), Ok(()));
}

#[test]
fn a_reader_that_has_seen_a_key_and_is_too_slow_for_its_tombstone_is_told() {
    catches(&[(Sabotage::HideMissedTombstones, "was not told")], |sabotage| {
        let options = compacted().set("delete.retention.ms", "0");
        let (mut sim, _) = setup(1).sabotage(sabotage).start_with_topic(TOPIC, options);
        store(&mut sim, TOPIC, [put("deleted", "1")]);
        let cursor = sim.ask(|client| async move {
            let mut reader = client.reader(TOPIC).open().await.unwrap();
            assert!(reader.next().await.unwrap().is_some());
            reader.cursor()
        });
        store(&mut sim, TOPIC, [tombstone("deleted"), put("kept", "1")]);
        compact(&mut sim)?;
        assert_eq!(super::offsets(&mut sim), [2], "a new reader has missed nothing");

        match sim.ask(|client| read_all(client.reader(TOPIC).start(Start::Cursor(cursor)))) {
            Err(error) if error.message().contains("tombstone") => Ok(()),
            outcome => Err(format!("it was not told, and got {outcome:?}")),
        }
    });
}
