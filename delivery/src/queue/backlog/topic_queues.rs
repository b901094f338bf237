//! The range queues of one topic, and which of them may be served.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rangelog_protocol::elastic::{Kin, Lineage};

use crate::queue::range_queue::RangeQueue;

#[derive(Default)]
pub(super) struct TopicQueues {
    pub by_range: BTreeMap<u32, RangeQueue>,
    /// The ranges that may be served, in order.
    pub open: Vec<u32>,
    /// The ranges that retention has removed, while some of their records are still with workers.
    pub removed: BTreeSet<u32>,
    /// The range that is served first.
    pub turn: u32,
    /// How many ranges the topic had ever had when it was last looked at, and their lineage then.
    pub ranges_made: u32,
    pub lineage: Option<Arc<Lineage>>,
}

impl TopicQueues {
    /// An ordered queue finishes with a range's parents before it starts on the range, or a key could be with two
    /// workers.
    pub fn reopen(&mut self) {
        let is_finished = |range| self.is_finished(range);
        self.open = match &self.lineage {
            Some(lineage) if self.by_range.values().any(RangeQueue::is_ordered) => {
                // Descent is no longer known among removed ranges, so any later one may be a descendant.
                let is_busy = |range| lineage.has_forgotten(range) && self.removed.range(..=range).next().is_some();
                let waits = |kin: &Kin| kin.parents.iter().any(|parent| is_busy(parent.number));
                let mut ready = lineage.ready(|range, kin| is_finished(range) && !waits(kin));
                ready.retain(|&range| !lineage.get(range).is_some_and(waits));
                ready
            }
            _ => self.by_range.keys().copied().filter(|it| !is_finished(*it) && !self.removed.contains(it)).collect(),
        };
    }

    pub fn is_finished(&self, range: u32) -> bool {
        let kin = self.lineage.as_ref().and_then(|lineage| lineage.get(range));
        kin.zip(self.by_range.get(&range)).is_some_and(|(kin, range_queue)| {
            kin.end.is_some_and(|end| range_queue.floor() >= end)
                || kin.is_drained && range_queue.key_queue_count() == 0
        })
    }
}
