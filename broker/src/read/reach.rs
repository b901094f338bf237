//! Finds the nodes that this one is cut off from, though the cluster still hears from them.
//!
//! No failover mends that, and a reader here would take the silence for a quiet range. So it is told to use another
//! node. A node that is dead for everybody is waited for instead, since no other node could do better.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::RwLock;
use rangelog_cluster::{Cluster, Metadata, Range, Topic};
use rangelog_peer::{NodeId, RangeId};
use rangelog_protocol::{Error, ErrorKind, Result};
use tokio::time::sleep;

use super::{
    ReadPath,
    locate::{Location, locate},
    log_reader::LogReader,
};
use crate::{Horizons, topics::in_range};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Checks that a node may miss before it counts as cut off. If it is dead, the leader declares that sooner.
const CHECKS_FORGIVEN: u32 = 2;

/// The nodes that this one is cut off from. Clones share them.
#[derive(Clone, Default)]
pub(super) struct CutOff(Arc<RwLock<Vec<NodeId>>>);

impl CutOff {
    /// Keeps the list, and wakes the readers that wait for a node when that enters it.
    pub async fn watch(self, cluster: Cluster, horizons: Arc<Horizons>) {
        let mut failures = BTreeMap::<NodeId, u32>::new();
        loop {
            sleep(CHECK_INTERVAL).await;
            let metadata = cluster.metadata();
            // Without a leader, the metadata may call a dead node alive.
            let is_informed = cluster.readiness().is_ok();
            let silent =
                metadata.members().filter(|member| is_informed && member.alive && cluster.is_silent(member.id));
            failures = silent.map(|member| (member.id, failures.get(&member.id).map_or(1, |it| it + 1))).collect();

            let now = Vec::from_iter(failures.iter().filter(|(_, count)| **count > CHECKS_FORGIVEN).map(|it| *it.0));
            let before = std::mem::replace(&mut *self.0.write(), now.clone());
            for node in now.into_iter().filter(|node| !before.contains(node)) {
                tracing::warn!(%node, "cannot reach a member that the leader can; its ranges' readers are sent away");
                let ranges = metadata.ranges_from(RangeId::default());
                let led = ranges.filter(|range| range.active.as_ref().is_some_and(|active| active.primary == node));
                led.for_each(|range| horizons.wake(range.id));
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.0.read().is_empty()
    }

    /// Names one of the `needed` nodes that this one is cut off from, if there is one.
    fn refusal(&self, metadata: &Metadata, needed: &[NodeId], role: &str) -> Option<Error> {
        let cut_off = self.0.read();
        let label = metadata.member(*needed.iter().find(|node| cut_off.contains(node))?)?.label;
        Some(ErrorKind::Unavailable.error(format!(
            "this node is cut off from node {label}, which {role}; use another node, or mend the link between the two"
        )))
    }

    fn at_horizon(&self, metadata: &Metadata, range: &Range) -> Option<Error> {
        self.refusal(metadata, &[range.active.as_ref()?.primary], "is the range's primary")
    }
}

impl ReadPath {
    /// The error for a reader that would wait in vain, because this node is cut off from a node that it needs. A fetch
    /// must have failed first, since another of its sources may answer.
    pub(super) fn obstacle(&self, metadata: &Metadata, reader: &LogReader) -> Option<Error> {
        if self.cut_off.is_empty() {
            return None;
        }
        // Only a coordinator follows partitions, and it cannot send its reader elsewhere.
        let range = metadata.range(reader.range()).filter(|_| !reader.log().is_partition())?;
        match locate(metadata, range, self.horizons.get(range.id).unwrap_or_default(), reader.next()) {
            Location::AtHorizon(_) => self.cut_off.at_horizon(metadata, range),
            Location::Stored(span) if reader.cannot_fetch() => {
                self.cut_off.refusal(metadata, &span.sources, "has the records")
            }
            _ => None,
        }
    }

    /// Fails if this node would not hear of new records in one of these ranges, though other nodes do.
    pub fn check_reach(&self, topic: &Topic, numbers: impl Iterator<Item = u32>) -> Result<()> {
        if self.cut_off.is_empty() {
            return Ok(());
        }
        let metadata = self.cluster.metadata();
        for range in numbers.filter_map(|number| metadata.range_of(topic, number)) {
            if let Some(error) = self.cut_off.at_horizon(&metadata, range) {
                return Err(in_range(error, &metadata, range.id));
            }
        }
        Ok(())
    }
}
