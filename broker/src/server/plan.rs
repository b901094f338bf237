//! Decides which ranges of a batch are probed, and groups them into one call per primary.

use std::{collections::BTreeMap, time::Duration};

use rangelog_cluster::Range;
use rangelog_peer::{NodeId, RangeId};
use rangelog_runtime::Backoff;
use tokio::time::Instant;

/// The most ticks for which an unreachable primary is left alone.
const LONGEST_BACKOFF_TICKS: u32 = 16;

/// The ranges to ask each primary about.
pub(super) type Calls = BTreeMap<NodeId, Vec<RangeId>>;

pub(super) struct Planner {
    me: NodeId,
    interval: Duration,
    unreachable: BTreeMap<NodeId, Unreachable>,
}

struct Unreachable {
    backoff: Backoff,
    until: Instant,
}

impl Planner {
    pub fn new(me: NodeId, interval: Duration) -> Self {
        Self { me, interval, unreachable: BTreeMap::new() }
    }

    /// `refreshed` tells when another source last brought news of a range.
    pub fn plan(&self, batch: &[&Range], refreshed: impl Fn(RangeId) -> Option<Instant>, now: Instant) -> Calls {
        let mut calls = Calls::new();
        for range in batch {
            // A sealed range needs no probe, since the metadata already says where it ends.
            let Some(primary) = range.active.as_ref().map(|active| active.primary) else { continue };
            let is_mine = primary == self.me;
            let is_backed_off = || self.unreachable.get(&primary).is_some_and(|it| now < it.until);
            let is_fresh = || refreshed(range.id).is_some_and(|at| now - at < self.interval);
            if !(is_mine || is_backed_off() || is_fresh()) {
                calls.entry(primary).or_default().push(range.id);
            }
        }
        calls
    }

    pub fn on_answer(&mut self, primary: NodeId) {
        self.unreachable.remove(&primary);
    }

    pub fn on_failure(&mut self, primary: NodeId, now: Instant) {
        let backoff = Backoff::new(self.interval, self.interval * LONGEST_BACKOFF_TICKS);
        let unreachable = self.unreachable.entry(primary).or_insert(Unreachable { backoff, until: now });
        unreachable.until = now + unreachable.backoff.fail();
    }

    pub fn retain_primaries(&mut self, exists: impl Fn(NodeId) -> bool) {
        self.unreachable.retain(|&primary, _| exists(primary));
    }
}
