//! Sealed segments are replaced (X1 to X4), to merge them and to compact them (C1 to C6).
//!
//! A story that has a planted fault returns the promise that it found broken, so that it can be run with the fault too.

mod interruptions;
mod merges;
mod obstacles;
mod records;
mod timing;

use rangelog_client::{Record, StoredRecord, TopicOptions};
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::{
    actors::read_all,
    simulation::{Setup, Simulation},
    workload::Subject,
};

use crate::support::{SECOND, Verdict, catches, ms, run_until_sealed, store};

const TOPIC: &str = "accounts";

/// Nodes whose cleaners begin at once, and merge nothing.
fn setup(nodes: u32) -> Setup {
    Setup::nodes(nodes).tick(ms(10)).configure(|_, settings| {
        settings.broker.cleaner.interval = ms(50);
        settings.broker.cleaner.merge_delay = SECOND * 3600;
    })
}

fn compacted() -> TopicOptions {
    TopicOptions::new().set("cleanup.policy", "compact")
}

fn put(key: impl Into<String>, value: impl Into<String>) -> Record {
    Record::new(value.into()).key(key.into()).timestamp(EPOCH_MS)
}

fn tombstone(key: impl Into<String>) -> Record {
    Record::default().key(key.into()).timestamp(EPOCH_MS)
}

/// Stores these records, and has every range's segment sealed after them.
#[track_caller]
fn store_sealed(sim: &mut Simulation, topic: &Subject, records: impl IntoIterator<Item = Record>) {
    store(sim, &topic.topic, records);
    let metadata = sim.metadata();
    let ranges = metadata.topic(&topic.topic).unwrap().ranges.ids();
    let active = Vec::from_iter(ranges.filter_map(|id| Some(metadata.range(id)?.active.as_ref()?.segment)));
    let segments = active.clone();
    sim.on(sim.leader().unwrap(), |backend| async move { backend.cluster.request_seal(segments) });
    active.into_iter().for_each(|segment| run_until_sealed(sim, segment));
    sim.run_until_healthy();
}

#[track_caller]
fn alter(sim: &mut Simulation, options: TopicOptions) {
    sim.ask(|client| async move { client.alter_topic(TOPIC, options).await }).unwrap();
}

fn compact(sim: &mut Simulation) -> Verdict {
    sim.ask(|client| async move { client.compact_topic(TOPIC).await }).map_err(|error| error.to_string())
}

/// All of the topic's records, range by range.
fn read(sim: &mut Simulation) -> Result<Vec<StoredRecord>, String> {
    let records = sim.ask(|client| read_all(client.reader(TOPIC)));
    let mut records = records.map_err(|error| format!("it cannot be read: {error}"))?;
    records.sort_by_key(|record| record.range);
    Ok(records)
}

#[track_caller]
fn offsets(sim: &mut Simulation) -> Vec<u64> {
    read(sim).unwrap().iter().map(|record| record.offset).collect()
}

/// The last record of each key that has not been deleted.
fn table_of(records: &[StoredRecord]) -> Vec<StoredRecord> {
    let is_last = |&(at, record): &(usize, &StoredRecord)| records[at + 1..].iter().all(|it| it.key != record.key);
    records
        .iter()
        .enumerate()
        .filter(is_last)
        .map(|(_, record)| record.clone())
        .filter(|it| it.value.is_some())
        .collect()
}

/// Checks that a reader was given exactly the `expected` records, and names the first that differs.
fn compare(given: &[StoredRecord], expected: &[StoredRecord]) -> Verdict {
    let name = |it: &StoredRecord| format!("{:?} at offset {} of range {}", it.key, it.offset, it.range);
    if let Some(missing) = expected.iter().find(|record| !given.contains(record)) {
        let changed = given.iter().find(|it| it.key == missing.key && it.value == missing.value);
        let fate = changed.map_or("is lost".to_owned(), |changed| format!("has become {}", name(changed)));
        return Err(format!("{} {fate}", name(missing)));
    }
    match given.iter().find(|record| !expected.contains(record)) {
        Some(extra) => Err(format!("{} is still there", name(extra))),
        None => (given == expected).then_some(()).ok_or_else(|| "records are repeated or out of order".to_owned()),
    }
}
