//! Moves sealed segments from fuller disks to emptier ones, and out of racks that have too many of their copies.
//!
//! It only names other replicas, as a decommission and a reassignment do. Replica managers copy at a move's pace, and the
//! old copy goes once the new one is complete.
//!
//! Invariant: a move leaves its segment over more racks, or over as many with the source no emptier than the target. So
//! the moves come to rest.

use std::{collections::BTreeMap, time::Duration};

use rangelog_peer::{
    NodeId,
    messages::control::{Command, SetReplicas, range_command::Change},
};
use tokio::time::{Instant, sleep};

use super::Controller;
use crate::{Member, Metadata, Range, SealedSegment, Sweep, placement::is_fit};

const INTERVAL: Duration = Duration::from_secs(1);
/// Two disks count as even unless one is this many times as full, and by more than `SLACK_BYTES`.
const TOLERANCE: f64 = 1.1;
const SLACK_BYTES: f64 = 1024.0 * 1024.0;
/// A smaller segment costs more to move than it evens out.
const LEAST_BYTES: u64 = 16 << 10;
/// No move fills a disk further than this.
const FULLEST: f64 = 0.9;

/// The room that each fit member has for sealed segments: what those take up, and what is free.
pub(super) type Capacities = BTreeMap<NodeId, u64>;

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    if !context.config.rebalances_segments {
        return;
    }
    let mut sweep = Sweep::default();
    let mut members = Vec::new();
    let mut steady_since = Instant::now();
    loop {
        sleep(INTERVAL).await;
        let metadata = context.metadata();
        if !metadata.members().eq(&members) {
            members = metadata.members().cloned().collect();
            steady_since = Instant::now();
        }
        let capacity = |it: &Member| {
            Some((it.id, context.free_bytes_of(it.id)?.saturating_add(metadata.load(it.id).stored_bytes)))
        };
        let capacities = Capacities::from_iter(metadata.members().filter(|it| is_fit(it)).filter_map(capacity));
        if steady_since.elapsed() >= context.config.rebalance_delay && may_move(&metadata, &capacities) {
            if sweep.is_over() {
                sweep.restart(&metadata);
            }
            controller.propose(plan(&metadata, &capacities, sweep.next_piece(&metadata))).await;
        }
    }
}

/// Whether any segment could be worth moving, as far as that shows without looking at them.
fn may_move(metadata: &Metadata, capacities: &Capacities) -> bool {
    let disks = Vec::from_iter(disks(metadata, capacities));
    let fullest = disks.iter().max_by(|one, other| one.share(0).total_cmp(&other.share(0)));
    let is_uneven = fullest.is_some_and(|fullest| disks.iter().any(|disk| fullest.is_fuller_than(disk)));
    is_uneven || disks.iter().any(|disk| disk.member.rack.is_some())
}

pub(super) fn plan(metadata: &Metadata, capacities: &Capacities, ranges: Vec<&Range>) -> Vec<Command> {
    // Each move counts against the next.
    let mut planned = metadata.clone();
    let mut commands = Vec::new();
    for range in ranges.into_iter().filter(|range| range.assignment.is_none()) {
        for sealed in range.sealed.local().filter(|sealed| metadata.is_whole(range, sealed)) {
            if let Some(set) = better_place(&planned, capacities, sealed) {
                let command = range.command(sealed.segment.id, Change::SetReplicas(set));
                _ = planned.apply(&command);
                commands.push(command);
            }
        }
    }
    commands
}

/// The replicas of a segment, with one of them changed for a better one, if there is one.
fn better_place(metadata: &Metadata, capacities: &Capacities, sealed: &SealedSegment) -> Option<SetReplicas> {
    let bytes = sealed.bytes as i64;
    let (sources, targets): (Vec<_>, Vec<_>) =
        disks(metadata, capacities).partition(|disk| sealed.replicas.contains(&disk.member.id));
    // How many of the copies that would stay are in a disk's rack.
    let crowding = |disk: &Disk, leaving: &Disk| {
        let staying = sealed.replicas.iter().filter(|&&node| node != leaving.member.id);
        let racks = staying.filter_map(|&node| metadata.member(node)?.rack.as_ref());
        racks.filter(|&rack| Some(rack) == disk.member.rack.as_ref()).count() as i64
    };
    let moves = sources.iter().flat_map(|from| targets.iter().map(move |to| (from, to)));
    let gains = moves.filter(|(_, to)| to.share(bytes) <= FULLEST).filter_map(|(from, to)| {
        let spread = crowding(from, from) - crowding(to, from);
        let evens = sealed.bytes >= LEAST_BYTES && from.is_fuller_than(to) && from.share(-bytes) >= to.share(bytes);
        (spread > 0 || spread == 0 && evens).then(|| (spread, from.share(0) - to.share(0), from, to))
    });
    let (.., from, to) = gains.max_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)))?;
    let moved = |&node: &NodeId| if node == from.member.id { to.member.id.0 } else { node.0 };
    let is_settled = sealed.holders.len() == sealed.replicas.len();
    is_settled.then(|| SetReplicas {
        revision: sealed.revision,
        replicas: sealed.replicas.iter().map(moved).collect(),
        release: false,
    })
}

/// A member's disk, as it will be once all that is planned has been done.
struct Disk<'a> {
    member: &'a Member,
    bytes: f64,
    capacity: f64,
}

fn disks<'a>(metadata: &'a Metadata, capacities: &Capacities) -> impl Iterator<Item = Disk<'a>> {
    capacities.iter().filter_map(|(&node, &capacity)| {
        let bytes = metadata.load(node).planned_bytes() as f64;
        Some(Disk { member: metadata.member(node)?, bytes, capacity: capacity.max(1) as f64 })
    })
}

impl Disk<'_> {
    /// How full it would be with `more` bytes.
    fn share(&self, more: i64) -> f64 {
        (self.bytes + more as f64) / self.capacity
    }

    fn is_fuller_than(&self, other: &Self) -> bool {
        let excess_bytes = (self.share(0) - other.share(0)) * self.capacity.min(other.capacity);
        self.share(0) > TOLERANCE * other.share(0) && excess_bytes > SLACK_BYTES
    }
}
