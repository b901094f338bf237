//! An elastic topic's partitions, as Kafka's clients see them (E1 to E4).

mod labelled;
mod unlabelled;

use rangelog_client::{GroupKind, GroupPosition, Place, Record, TopicOptions};
use rangelog_protocol::{
    batch::{self, Batch},
    routing::range_for_key,
};
use rangelog_tests::{
    kafka::{Connection, FetchedPartition, Produced},
    simulation::{Host, Simulation},
};

use crate::support::{SECOND, network, store};

const TOPIC: &str = "clicks";
const PARTITIONS: u32 = 4;
const OFFSET_OUT_OF_RANGE: i16 = 1;

fn options() -> TopicOptions {
    let options = TopicOptions::new().elastic(true).set("kafka.partitions", PARTITIONS.to_string());
    options.set("split.bytes_per_second", "-1").set("retention.ms", "-1")
}

/// A key that Java's client would send to this partition.
fn key_in(partition: u32) -> String {
    (0..).map(|it: u32| it.to_string()).find(|it| range_for_key(it.as_bytes(), PARTITIONS) == partition).unwrap()
}

/// Stores one native batch, with a record of `size` bytes in each of these partitions.
fn write_natively(sim: &mut Simulation, partitions: &[u32], size: usize) {
    store(sim, TOPIC, partitions.iter().map(|&it| Record::new(vec![b'x'; size]).key(key_in(it))));
}

/// Records of `size` bytes with these timestamps, and keys that Java's client would spread over all partitions.
fn batch(timestamps: &[i64], size: usize) -> Batch {
    let record = |(&timestamp, nth): (&i64, u32)| batch::Record {
        timestamp,
        key: Some(key_in(nth % PARTITIONS).into()),
        value: Some(vec![b'x'; size].into()),
        headers: Vec::new(),
    };
    Batch::of(&Vec::from_iter(timestamps.iter().zip(0..).map(record)), None)
}

/// Gives the acknowledged offset.
fn produce(sim: &mut Simulation, node: Host, partition: u32, batch: Batch) -> Option<u64> {
    let produced = try_produce(sim, node, partition, batch);
    assert_eq!(produced.error, 0);
    produced.offset
}

fn try_produce(sim: &mut Simulation, node: Host, partition: u32, batch: Batch) -> Produced {
    let network = network(sim);
    let produced = sim.run(async move {
        let mut connection = Connection::open(&*network, node).await?;
        connection.produce_to(TOPIC, partition, &batch, -1).await?;
        connection.produce_answer().await
    });
    produced.unwrap()
}

fn fetch(sim: &mut Simulation, node: Host, partition: u32, offset: u64) -> FetchedPartition {
    let network = network(sim);
    let fetching = async move { Connection::open(&*network, node).await?.fetch(TOPIC, &[(partition, offset)]).await };
    sim.run(fetching).unwrap().partitions.remove(0)
}

/// The error code of a fetch from each of these partitions and offsets.
fn errors<const N: usize>(sim: &mut Simulation, asked: [(u32, u64); N]) -> [i16; N] {
    asked.map(|(partition, offset)| fetch(sim, 1, partition, offset).error)
}

/// The offsets of a partition's records from `from` on, as a consumer finds them that goes on after its last record.
fn offsets(sim: &mut Simulation, node: Host, partition: u32, from: u64) -> Vec<u64> {
    let mut offsets = Vec::new();
    for _ in 0..100 {
        let next = offsets.last().map_or(from, |last| last + 1);
        let fetched = fetch(sim, node, partition, next);
        assert_eq!(fetched.error, 0);
        if fetched.batches.is_empty() && fetched.end == next as i64 {
            return offsets;
        }
        for batch in fetched.batches {
            let count_before = offsets.len();
            offsets.extend(batch.records().map(|record| record.unwrap().0.0).filter(|&offset| offset >= next));
            assert!(offsets.len() > count_before, "a batch has nothing for the consumer");
        }
    }
    panic!("the consumer never came to the end, after {offsets:?}");
}

/// The lag that `group describe` and the metric agree on, for a Kafka group with these positions in partitions.
fn lag(sim: &mut Simulation, positions: &[(u32, i64)]) -> u64 {
    let positions =
        Vec::from_iter(positions.iter().map(|&(it, offset)| GroupPosition::new(Place::Partition(it), offset)));
    let described = sim.ask(|client| async move {
        client.set_group_positions("g", GroupKind::Kafka, TOPIC, positions).await?;
        client.describe_group("g").await
    });
    let described = described.unwrap().ranges.iter().map(|range| range.lag.unwrap()).sum();
    // The coordinator goes by its horizons, which the reconcile cycle brings up to date.
    sim.run_for(SECOND * 3);
    let measured = sim.nodes().flat_map(|node| {
        let delivery = sim.backend(node).delivery.clone();
        sim.on(node, |_| async move { delivery.lags(usize::MAX, |_, _| true).await })
    });
    assert_eq!(Vec::from_iter(measured.map(|lag| lag.records)), [described]);
    described
}
