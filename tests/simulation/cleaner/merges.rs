//! The small segments that restarts and failovers leave are merged, and no client can tell (X1, X4).

use rangelog_client::{ErrorKind, Start, TopicOptions};
use rangelog_protocol::batch::{Batch, Record, Sequence};
use rangelog_runtime::{Sabotage, simulation::EPOCH_MS};
use rangelog_tests::{
    actors::read_all,
    kafka::Connection,
    simulation::{Release, Setup, Simulation},
};

use super::{TOPIC, alter, catches, compact, compacted, compare, put, read, setup, store_sealed, table_of};
use crate::support::{SECOND, kind, ms, network, power_cycle, run_until_sealed, upgrade};

/// A Kafka producer's `nth` batch. Its two records have one key, and neither they nor the batches are in order of time.
fn batch(nth: i32) -> Batch {
    let record = |at: i32| Record {
        timestamp: EPOCH_MS + [10, 5, 40, 30, 20, 50][at as usize],
        key: Some("key".into()),
        value: Some(at.to_string().into()),
        headers: Vec::new(),
    };
    Batch::of(&[record(2 * nth), record(2 * nth + 1)], Some(Sequence { producer: 7, epoch: 0, first: 2 * nth }))
}

/// Gives Kafka's error code, and the offset.
fn produce(sim: &mut Simulation, batch: Batch) -> (i16, Option<u64>) {
    let network = network(sim);
    let produced = sim.run(async move {
        let mut connection = Connection::open(&*network, 1).await?;
        connection.produce(TOPIC, &batch).await?;
        connection.produce_answer().await
    });
    produced.map(|it| (it.error, it.offset)).unwrap()
}

/// The offset at which a reader begins, for each of some times.
fn searches(sim: &mut Simulation) -> [Option<u64>; 5] {
    [0, 11, 35, 45, 51].map(|time| {
        let records = sim.ask(|client| read_all(client.reader(TOPIC).start(Start::Time(EPOCH_MS + time))));
        records.unwrap().first().map(|record| record.offset)
    })
}

#[test]
fn what_a_restart_a_failover_and_a_power_cut_leave_is_merged_with_its_records_times_and_producers() {
    let faults = [(Sabotage::ReplacementSkipsInput, "is lost"), (Sabotage::ReplacementDropsProducers, "a retry")];
    catches(&faults, |sabotage| {
        let (mut sim, topic) =
            Setup::nodes(3).tick(ms(10)).sabotage(sabotage).start_with_topic(TOPIC, TopicOptions::new());
        for nth in 0..3 {
            assert_eq!(produce(&mut sim, batch(nth)), (0, Some(2 * nth as u64)));
            let segment = sim.active(&topic, 0).segment;
            let primary = sim.primary(&topic, 0);
            match nth {
                0 => sim.restart(primary),
                1 => {
                    sim.power_cut(primary);
                    run_until_sealed(&mut sim, segment);
                    sim.start(primary);
                }
                _ => power_cycle(&mut sim),
            }
            run_until_sealed(&mut sim, segment);
            sim.run_until_healthy();
        }
        let records = read(&mut sim)?;
        let found = searches(&mut sim);
        assert_eq!(found, [Some(0), Some(2), Some(2), Some(5), None]);
        assert_eq!(sim.range(&topic, 0).sealed.len(), 3);

        sim.run_until("they were merged", |sim| sim.range(&topic, 0).sealed.len() == 1);
        sim.run_until_tidy()?;
        // Now the merged segment is all that knows the producer.
        power_cycle(&mut sim);
        compare(&read(&mut sim)?, &records)?;
        assert_eq!(searches(&mut sim), found);
        match [1, 2].map(|nth| produce(&mut sim, batch(nth))) {
            [(0, Some(2)), (0, Some(4))] => compare(&read(&mut sim)?, &records),
            answers => Err(format!("a retry was answered with one of {answers:?}")),
        }
    });
}

#[test]
fn a_retry_is_recognised_after_its_records_have_been_cleaned_away_and_its_primary_has_died() {
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, compacted());
    assert_eq!(produce(&mut sim, batch(0)), (0, Some(0)));
    store_sealed(&mut sim, &topic, [put("key", "newer")]);
    compact(&mut sim).unwrap();
    power_cycle(&mut sim);

    assert_eq!([0, 1].map(|nth| produce(&mut sim, batch(nth))), [(0, Some(0)), (0, Some(3))]);
    assert_eq!(super::offsets(&mut sim), [2, 3, 4]);
}

#[test]
fn nothing_is_replaced_or_compacted_until_every_node_has_been_upgraded() {
    let eager = setup(3).release(Release::Old).configure(|_, it| it.broker.cleaner.merge_delay = ms(100));
    let (mut sim, topic) = eager.start_with_topic(TOPIC, TopicOptions::new());
    (0..3).for_each(|nth| store_sealed(&mut sim, &topic, [put("key", nth.to_string())]));
    let records = read(&mut sim).unwrap();
    for node in [1, 2] {
        sim.install(node, Release::New);
        sim.restart(node);
        sim.run_until_healthy();
    }
    let is_touched = |sim: &Simulation| sim.range(&topic, 0).replacement.is_some();
    assert!(!sim.run_until_or(SECOND * 3, is_touched));
    assert_eq!(sim.range(&topic, 0).sealed.len(), 3);

    let client = sim.client_of(&[1], SECOND * 10);
    let [altered, created, compacted_now] = sim.run(async move {
        let altered = client.alter_topic(TOPIC, compacted()).await.map(drop);
        [altered, client.create_topic("other", compacted()).await.map(drop), client.compact_topic(TOPIC).await]
    });
    for refusal in [altered, created].map(Result::unwrap_err) {
        assert!(refusal.message().contains("format level 2"), "{refusal}");
    }
    assert_eq!(kind(compacted_now), Some(ErrorKind::Conflict));

    upgrade(&mut sim);
    sim.run_until("they were merged", |sim| sim.range(&topic, 0).sealed.len() == 1);
    assert_eq!(compare(&read(&mut sim).unwrap(), &records), Ok(()));
    alter(&mut sim, compacted());
    compact(&mut sim).unwrap();
    assert_eq!(compare(&read(&mut sim).unwrap(), &table_of(&records)), Ok(()));
}
