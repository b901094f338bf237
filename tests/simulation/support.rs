//! What several stories need.

use std::time::Duration;

use rangelog_client::TopicOptions;
use rangelog_peer::SegmentRef;
use rangelog_tests::{
    simulation::{Release, Simulation, network::Host},
    workload::Subject,
};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A topic whose segments roll at 64 KiB.
pub fn rolling() -> TopicOptions {
    TopicOptions::new().set("segment.bytes", "64KiB")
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

/// A topic on three nodes, with a range whose primary is not the leader.
pub fn cast(sim: &mut Simulation) -> (Subject, Cast) {
    let topic = sim.create_topic("orders", TopicOptions::new().ranges(2));
    let leader = sim.leader().expect("a healthy cluster has a leader");
    let range = (0..2).find(|range| sim.primary(&topic, *range) != leader).expect("primaries are spread");
    let primary = sim.primary(&topic, range);
    (topic, Cast { range, primary, leader, follower: sim.others(&[primary, leader])[0] })
}

/// Lets time pass until the range's active segment is no longer `segment`.
#[track_caller]
pub fn run_until_sealed(sim: &mut Simulation, segment: SegmentRef) {
    sim.run_until("the segment was sealed", |sim| sim.metadata().is_closed(segment));
}

pub fn path_of(segment: SegmentRef) -> String {
    format!("segments/{}-{}-{}.log", segment.range, segment.id, segment.base)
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
