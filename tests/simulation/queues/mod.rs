//! Work queues, through the real client.

mod dead_letters;
mod leases;
mod races;
mod refusals;
mod retention;
mod takes;

use std::time::Duration;

use rangelog_client::{ErrorKind, Job, Queue, Record, Result, TopicOptions};
use rangelog_cluster::InternalTopic;
use rangelog_protocol::checksum;
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::simulation::{Host, Simulation};

use crate::support::{SECOND, kind, ms, store};

const NOW: Duration = Duration::ZERO;

/// Three nodes, with a topic `jobs` that holds these records.
fn stage(options: TopicOptions, records: &[&str]) -> Simulation {
    let mut sim = Simulation::with_nodes(3);
    sim.create_topic("jobs", options);
    produce(&mut sim, "jobs", records);
    sim
}

/// As [`stage`] with the default options, and the queue `workers` on that topic.
fn queue_of(records: &[&str]) -> (Simulation, Queue) {
    let mut sim = stage(TopicOptions::new(), records);
    let queue = workers(&mut sim, &["jobs"]);
    (sim, queue)
}

/// A record from `value` or `key:value`. Its timestamp is fixed, so that every run sends the same bytes.
fn record(text: &str) -> Record {
    let record = Record::new(text.to_owned()).timestamp(EPOCH_MS);
    text.split_once(':').into_iter().fold(record, |record, (key, _)| record.key(key.to_owned()))
}

fn produce(sim: &mut Simulation, topic: &str, records: &[&str]) {
    store(sim, topic, records.iter().copied().map(record));
}

/// The queue `workers`, through any node.
fn workers(sim: &mut Simulation, topics: &[&str]) -> Queue {
    sim.client().queue("workers", topics.iter().copied())
}

pub fn take(sim: &mut Simulation, queue: &Queue, wait: Duration) -> Result<Option<Job>> {
    let queue = queue.clone();
    sim.run(async move { queue.take(wait).await })
}

fn ack(sim: &mut Simulation, receipt: &str) -> Result<()> {
    let receipt = receipt.to_owned();
    sim.ask(|client| async move { client.ack(&receipt).await })
}

fn nack(sim: &mut Simulation, job: &Job, delay: Option<Duration>) -> Result<()> {
    let receipt = job.receipt.clone();
    sim.ask(|client| async move { client.nack(&receipt, delay).await })
}

/// A job as `value`, or `value#attempt` after the first; or else `-`.
fn shown<'a>(job: impl Into<Option<&'a Job>>) -> String {
    let Some(job) = job.into() else { return "-".to_owned() };
    let value = String::from_utf8_lossy(job.record.value.as_deref().unwrap_or_default());
    if job.attempt == 1 { value.into_owned() } else { format!("{value}#{}", job.attempt) }
}

#[track_caller]
fn expect(sim: &mut Simulation, queue: &Queue, wait: Duration, wanted: &str) -> Job {
    let job = take(sim, queue, wait).unwrap();
    assert_eq!(shown(&job), wanted);
    job.unwrap()
}

#[track_caller]
fn expect_none(sim: &mut Simulation, queue: &Queue, wait: Duration) {
    assert_eq!(take(sim, queue, wait), Ok(None));
}

/// The node that owns a group, or would. Some group must have been used.
fn coordinator(sim: &Simulation, group: &str) -> Host {
    let metadata = sim.metadata();
    let homes = &metadata.internal_topic(InternalTopic::Groups).expect("a group has been used").ranges;
    let home = metadata.range(homes[checksum(group.as_bytes()) % homes.made()]).unwrap();
    sim.label(home.active.as_ref().unwrap().primary)
}

/// Finishes up to `most` records, and gives their offsets and how many were reported as skipped.
pub fn work(sim: &mut Simulation, queue: &Queue, most: usize) -> (Vec<u64>, u64) {
    let mut offsets = Vec::new();
    let mut skipped = 0;
    while offsets.len() < most
        && let Some(job) = take(sim, queue, NOW).unwrap()
    {
        ack(sim, &job.receipt).unwrap();
        offsets.push(job.record.offset);
        skipped += job.skipped;
    }
    (offsets, skipped)
}
