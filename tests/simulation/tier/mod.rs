//! Sealed segments go to the object store, and are read from there (S1 to S4).

mod faults;
mod readers;
mod restore;

use rangelog_client::{ReaderBuilder, Record, StoredRecord, TopicOptions};
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::{
    actors::read_all,
    simulation::{Setup, Simulation},
    workload::Subject,
};

use crate::support::{SECOND, ms, rolling, store};

const TOPIC: &str = "archive";
/// Sixteen of these fill a segment.
const RECORD_BYTES: usize = 4 << 10;

/// Nodes that act soon, merge nothing, and fetch small blocks.
fn setup(nodes: u32) -> Setup {
    Setup::nodes(nodes).tick(ms(10)).configure(|_, settings| {
        settings.broker.cleaner.interval = ms(50);
        settings.broker.cleaner.merge_delay = SECOND * 3600;
        settings.broker.tier_cache_bytes = 1 << 20;
        settings.cluster.retention_interval = ms(100);
        settings.cluster.object_delete_delay = SECOND;
    })
}

/// A topic that keeps no local copy that it need not.
fn tiered() -> TopicOptions {
    rolling().set("remote.storage.enable", "true").set("local.retention.bytes", "0")
}

/// A record whose value and timestamp tell its number. There are ten keys.
fn record(number: u64) -> Record {
    let value = format!("{number:0RECORD_BYTES$}");
    Record::new(value).key((number % 10).to_string()).timestamp(EPOCH_MS + number as i64)
}

/// Stores these records, a few to a batch.
#[track_caller]
fn write(sim: &mut Simulation, numbers: std::ops::Range<u64>) {
    Vec::from_iter(numbers).chunks(4).for_each(|batch| store(sim, TOPIC, batch.iter().copied().map(record)));
}

fn number_of(record: &StoredRecord) -> u64 {
    str::from_utf8(record.value.as_ref().unwrap()).unwrap().parse().unwrap()
}

fn read_with(
    sim: &mut Simulation,
    reader: impl FnOnce(ReaderBuilder) -> ReaderBuilder,
) -> rangelog_protocol::Result<Vec<u64>> {
    Ok(sim.ask(|client| read_all(reader(client.reader(TOPIC))))?.iter().map(number_of).collect())
}

#[track_caller]
fn read(sim: &mut Simulation) -> Vec<u64> {
    read_with(sim, |reader| reader).unwrap()
}

#[track_caller]
fn alter(sim: &mut Simulation, options: TopicOptions) -> rangelog_protocol::Result<()> {
    sim.ask(|client| async move { client.alter_topic(TOPIC, options).await }).map(drop)
}

/// Lets time pass until all is uploaded, and the nodes have deleted all but each range's newest segments.
#[track_caller]
fn run_until_released(sim: &mut Simulation) {
    sim.run_until_tiered().unwrap();
    sim.run_until("the local copies had gone", |sim| {
        let metadata = sim.metadata();
        let mut ranges = metadata.ranges().filter(|range| metadata.is_tiered(range.topic));
        ranges.all(|range| range.sealed.local().count() <= 1)
    });
    sim.run_until_tidy().unwrap();
}

/// A cluster with `records` records, of which only the object store has all but the last few.
fn with_cold_records(setup: Setup, records: u64) -> (Simulation, Subject) {
    let (mut sim, topic) = setup.start_with_topic(TOPIC, tiered());
    write(&mut sim, 0..records);
    run_until_released(&mut sim);
    (sim, topic)
}

/// The name of the object of one of the first range's segments.
fn object_of(sim: &Simulation, topic: &Subject, nth: usize) -> String {
    let object = sim.range(topic, 0).sealed[nth].object.as_ref().expect("it is tiered").id;
    sim.metadata().object_name(rangelog_peer::ObjectKind::Segment, object)
}
