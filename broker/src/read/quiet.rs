//! The ranges that a reader has read to their end and still wants, so that its next gathers need not look at each.
//!
//! Invariant: a range is quiet only from a probe that confirmed the reader's position as its end and asked its primary
//! for notifications, until its horizon or its metadata changes. It is watched all that time, between gathers too.
//!
//! A primary that is cut off sends no notifications, so silence alone proves nothing. Each gather therefore takes back
//! one range of each primary as a sample, and if that cannot be confirmed, the next takes back all the others.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, NodeId, RangeId};
use rangelog_protocol::Offset;
use rustc_hash::FxHashMap;

use super::{
    ReadPath,
    gathering::Portion,
    locate::{Location, locate},
    log_reader::LogReader,
};
use crate::horizon::{Signal, Watch};

/// One reader's quiet ranges. A gather adds those that it finds at their end, and takes back those that change.
pub struct Quiet {
    reads: Arc<ReadPath>,
    /// Changes up to this snapshot have been taken into account.
    metadata: Arc<Metadata>,
    signal: Arc<Signal>,
    ranges: FxHashMap<RangeId, QuietRange>,
    /// Each primary's ranges in the order in which they became quiet, so the first has gone longest without a probe.
    by_primary: BTreeMap<NodeId, BTreeMap<u64, RangeId>>,
    next_turn: u64,
    /// The ranges that the current gather probes as samples, each with its primary.
    samples: BTreeMap<RangeId, NodeId>,
}

struct QuietRange {
    from: Offset,
    max_bytes: usize,
    end: HighWatermark,
    primary: NodeId,
    turn: u64,
    _watch: Watch,
}

impl Quiet {
    /// An empty set.
    pub fn new(reads: &Arc<ReadPath>) -> Self {
        Self {
            reads: reads.clone(),
            metadata: reads.cluster.metadata(),
            signal: Arc::new(Signal::naming_ranges()),
            ranges: FxHashMap::default(),
            by_primary: BTreeMap::new(),
            next_turn: 0,
            samples: BTreeMap::new(),
        }
    }

    /// Whether `range` is quiet.
    pub fn contains(&self, range: RangeId) -> bool {
        self.ranges.contains_key(&range)
    }

    /// Stops watching `range`, which the reader no longer wants from the same position.
    pub fn remove(&mut self, range: RangeId) {
        self.take(range);
    }

    /// Takes out the ranges that the next gather must name: those that have changed, and the samples.
    pub fn take_due(&mut self) -> Vec<RangeId> {
        // Without a leader, this node may not hear that a range has moved to another primary.
        if self.reads.cluster.readiness().is_err() {
            return self.take_all();
        }
        let mut due = Vec::from_iter(self.take_changed().into_iter().map(|portion| portion.reader.range()));
        let oldest = |(&primary, turns): (&NodeId, &BTreeMap<u64, RangeId>)| Some((*turns.values().next()?, primary));
        self.samples = self.by_primary.iter().filter_map(oldest).collect();
        due.extend(self.samples.keys());
        due.iter().for_each(|&range| self.remove(range));
        due
    }

    /// Takes out every range.
    pub fn take_all(&mut self) -> Vec<RangeId> {
        let all = self.by_primary.values().flat_map(BTreeMap::values).copied().collect();
        *self = Self::new(&self.reads);
        all
    }

    /// Returns once there may be something for [`Quiet::take_changed`].
    pub(super) async fn changed(&self) {
        self.signal.raised().await;
    }

    /// Takes out the ranges that have changed, each with a reader that goes on where it stood.
    pub(super) fn take_changed(&mut self) -> Vec<Portion> {
        let mut changed = self.signal.take_ranges();
        // The metadata is compared too, since horizons follow it a moment late and do not move with a range's start.
        let metadata = self.reads.cluster.metadata();
        if !Arc::ptr_eq(&metadata, &self.metadata) {
            changed.extend(metadata.changed_ranges(&self.metadata));
            self.metadata = metadata;
        }
        let woken = changed.into_iter().filter_map(|range| {
            let QuietRange { from, max_bytes, end, .. } = self.take(range)?;
            Some(Portion::new(LogReader::after_watch(range, from, end), max_bytes))
        });
        woken.collect()
    }

    /// Adds a range whose reader has confirmed its end, if there is still nothing to read. The caller must have watched
    /// it since before that probe: a primary stops its notifications once this node has no watch left.
    pub(super) fn add_if_caught_up(&mut self, &Portion { ref reader, ref batches, max_bytes, .. }: &Portion) {
        let is_idle = !reader.log().is_partition() && batches.is_empty() && reader.error().is_none();
        let Some(end) = reader.confirmed().filter(|_| is_idle) else { return };
        let range = reader.range();
        let from = reader.from();
        self.remove(range);
        // Armed before the look at the horizon, so that a commit in between is not missed.
        let watch = self.reads.horizons.watch(self.signal.clone(), vec![range]);
        let horizon = self.reads.horizons.get(range).unwrap_or_default();
        let metadata = self.reads.cluster.metadata();
        let Some(range) = metadata.range(range) else { return };
        let Some(active) = range.active.as_ref().filter(|active| active.segment.id == end.segment) else { return };
        if !matches!(locate(&metadata, range, horizon, from), Location::AtHorizon(_)) {
            return;
        }
        let turn = self.next_turn;
        self.next_turn += 1;
        self.by_primary.entry(active.primary).or_default().insert(turn, range.id);
        self.ranges.insert(range.id, QuietRange { from, max_bytes, end, primary: active.primary, turn, _watch: watch });
    }

    /// The end of `range` could not be confirmed. If it was a sample, its primary's other ranges are in doubt too.
    pub(super) fn on_unconfirmed(&mut self, range: RangeId) {
        let others = self.samples.remove(&range).and_then(|primary| self.by_primary.get(&primary));
        others.into_iter().flat_map(BTreeMap::values).for_each(|&other| self.signal.raise(other));
    }

    fn take(&mut self, range: RangeId) -> Option<QuietRange> {
        let quiet = self.ranges.remove(&range)?;
        let turns = self.by_primary.get_mut(&quiet.primary).expect("every quiet range is listed under its primary");
        turns.remove(&quiet.turn);
        if turns.is_empty() {
            self.by_primary.remove(&quiet.primary);
        }
        Some(quiet)
    }
}
