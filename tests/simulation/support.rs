//! What several stories need.

use std::{io::Write, sync::Arc, time::Duration};

use rangelog_client::{ErrorKind, ProducerBuilder, Record, Result, TopicOptions};
use rangelog_peer::SegmentRef;
use rangelog_protocol::routing::key_hash;
use rangelog_runtime::{Sabotage, network::Network};
pub use rangelog_tests::simulation::path_of;
use rangelog_tests::{
    simulation::{CLIENTS, Host, Release, Setup, Simulation},
    workload::Subject,
};
use tempfile::NamedTempFile;

pub const SECOND: Duration = Duration::from_secs(1);
pub const PASSWORD: &str = "open sesame";

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A topic whose segments roll at 64 KiB.
pub fn rolling() -> TopicOptions {
    TopicOptions::new().set("segment.bytes", "64KiB")
}

/// A key in the lower half of all hashes for 0, and in the upper half for 1.
pub fn key_in_half(half: u32) -> String {
    (0..).map(|it: u32| it.to_string()).find(|it| key_hash(it.as_bytes()) >> 31 == half).unwrap()
}

pub fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

/// The network as clients use it.
pub fn network(sim: &Simulation) -> Arc<dyn Network> {
    sim.network().interface(CLIENTS)
}

/// Sends these records through a new producer, and waits until all are stored.
pub async fn send_all(producer: ProducerBuilder, records: Vec<Record>) -> Result<()> {
    let producer = producer.open().await?;
    producer.send_all(records).await?;
    producer.flush().await
}

/// Stores these records through any node.
#[track_caller]
pub fn store(sim: &mut Simulation, topic: &str, records: impl IntoIterator<Item = Record>) {
    sim.ask(|client| send_all(client.producer(topic), Vec::from_iter(records))).unwrap();
}

pub fn group_names(sim: &mut Simulation) -> Vec<String> {
    sim.ask(|client| async move { client.list_groups().await }).unwrap().into_iter().map(|it| it.group).collect()
}

/// Starts a cluster that needs logins, in which `admin` has [`PASSWORD`].
pub fn start_with_logins(setup: Setup) -> Simulation {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(PASSWORD.as_bytes()).unwrap();
    let setup = setup.configure(move |_, settings| {
        settings.security.auth = true;
        settings.security.admin_password_file = Some(file.path().to_owned());
    });
    let mut sim = setup.start();
    sim.run_until("there was an administrator", |sim| sim.metadata().has_administrator());
    sim
}

/// Cuts every node's power at once, starts them again, and lets time pass until the cluster is healthy.
#[track_caller]
pub fn power_cycle(sim: &mut Simulation) {
    sim.nodes().for_each(|node| sim.power_cut(node));
    sim.nodes().for_each(|node| sim.start(node));
    sim.run_until_healthy();
}

/// Who does what for a range on three nodes.
#[derive(Clone, Copy)]
pub struct Cast {
    pub range: u32,
    pub primary: Host,
    /// The follower that also leads the control plane.
    pub leader: Host,
    /// The other follower.
    pub follower: Host,
}

/// Starts a cluster of three nodes with a topic, and picks a range whose primary is not the leader.
pub fn cast(setup: Setup) -> (Simulation, Subject, Cast) {
    let (sim, topic) = setup.start_with_topic("orders", TopicOptions::new().ranges(2));
    let leader = sim.leader().expect("a healthy cluster has a leader");
    let range = (0..2).find(|range| sim.primary(&topic, *range) != leader).expect("primaries are spread");
    let primary = sim.primary(&topic, range);
    let follower = sim.others(&[primary, leader])[0];
    (sim, topic, Cast { range, primary, leader, follower })
}

/// Lets time pass until the range's active segment is no longer `segment`.
#[track_caller]
pub fn run_until_sealed(sim: &mut Simulation, segment: SegmentRef) {
    sim.run_until("the segment was sealed", |sim| sim.metadata().is_closed(segment));
}

pub fn contents(sim: &Simulation, node: Host, path: &str) -> Option<Vec<u8>> {
    sim.disk(node).inspect().read_whole(path).unwrap()
}

/// The size of all of a node's segment files.
pub fn stored(sim: &Simulation, node: Host) -> u64 {
    sim.disk(node).files().into_iter().filter(|(path, _)| path.ends_with(".log")).map(|(_, size)| size).sum()
}

/// Lets time pass until all is repaired, and is in the segment files rather than in memory.
pub fn settle(sim: &mut Simulation) {
    sim.run_until_healthy();
    sim.run_for(SECOND * 6);
}

pub fn primaries(sim: &Simulation, topic: &Subject) -> Vec<usize> {
    let all: Vec<Host> = (0..topic.ranges).map(|range| sim.primary(topic, range)).collect();
    sim.nodes().map(|node| all.iter().filter(|primary| **primary == node).count()).collect()
}

/// Skips some days on every node, and lets time pass until the cluster's clock and retention have followed.
pub fn let_days_pass(sim: &mut Simulation, days: u64) {
    sim.run_for(SECOND * 2);
    sim.nodes().for_each(|node| sim.machine(node).skip_time(days * 86_400_000));
    sim.run_for(SECOND * 4);
}

/// Restarts every node on this release, and lets time pass until elastic topics label their segments.
pub fn upgrade(sim: &mut Simulation) {
    for node in sim.nodes() {
        sim.install(node, Release::New);
        sim.restart(node);
        sim.run_until_healthy();
    }
    sim.run_until("the cluster had a clock", |sim| sim.nodes().all(|node| sim.metadata_of(node).clock_ms().is_some()));
    sim.run_until_healthy();
}

/// The promise that a story found broken, if any.
pub type Verdict = std::result::Result<(), String>;

/// Checks that a story passes as the product is, and that with each fault it fails for the reason given.
#[track_caller]
pub fn catches(faults: &[(Sabotage, &str)], story: impl Fn(Option<Sabotage>) -> Verdict) {
    assert_eq!(story(None), Ok(()), "with the safeguards");
    for &(sabotage, reason) in faults {
        let verdict = story(Some(sabotage));
        assert!(verdict.as_ref().is_err_and(|why| why.contains(reason)), "{sabotage:?} gave {verdict:?}");
    }
}
