//! Kafka's replication throttles, which slow every move: a reassignment, a decommission, and the evening out of disks.
//!
//! Invariant: no throttle applies to a segment that is short of copies, so none delays a repair.

use rangelog_peer::{
    NodeId, SegmentRef,
    messages::control::{Throttle, ThrottleKind},
};
use rangelog_protocol::NodeLabel;

use super::Metadata;

impl Metadata {
    /// The bytes per second that are set for a node or, without one, for every node that has none of its own.
    pub fn throttle(&self, node: Option<NodeLabel>, kind: ThrottleKind) -> Option<u64> {
        self.throttles.get(&(node, kind)).copied()
    }

    /// Whether `node` is to fetch a sealed segment only because that is being moved, and not for lack of a copy.
    pub fn is_spare_copy(&self, node: NodeId, segment: SegmentRef) -> bool {
        self.sources_of_spare_copy(node, segment).is_some()
    }

    fn sources_of_spare_copy(&self, node: NodeId, segment: SegmentRef) -> Option<Vec<NodeId>> {
        let range = self.range(segment.range)?;
        let wanted = self.replicas_of(range);
        // A reassignment that adds replicas is a move too.
        let origin = range.assignment.as_ref().and_then(|assignment| assignment.origin.as_ref());
        let enough = origin.map_or(wanted, |origin| origin.replicas.min(wanted));
        let sealed = range.sealed_segment(segment.id)?;
        let sources = Vec::from_iter(self.live_holders(sealed));
        (sources.len() >= enough as usize && !sealed.holders.contains(&node)).then_some(sources)
    }

    /// The most bytes per second at which `node` may fetch a sealed segment, if that is throttled.
    pub fn throttle_on(&self, node: NodeId, segment: SegmentRef) -> Option<u64> {
        let sources = self.sources_of_spare_copy(node, segment)?;
        let rate = |node, kind| self.throttle(self.label_of(node), kind).or_else(|| self.throttle(None, kind));
        let sending = sources.into_iter().filter_map(|source| rate(source, ThrottleKind::Leader));
        sending.chain(rate(node, ThrottleKind::Follower)).min()
    }

    /// Also drops the throttles of nodes that have left, so there are at most three for each member, and three
    /// defaults.
    pub(super) fn set_throttles(&mut self, changes: &[Throttle]) {
        for change in changes {
            let key = (change.node.map(NodeLabel), change.kind());
            match change.bytes_per_second {
                Some(rate) => self.throttles.insert(key, rate),
                None => self.throttles.remove(&key),
            };
        }
        let is_member = |node: Option<NodeLabel>| node.is_none_or(|label| self.member_labelled(label).is_some());
        self.throttles = self.throttles.clone().into_iter().filter(|&((node, _), _)| is_member(node)).collect();
    }

    pub(super) fn stored_throttles(&self) -> Vec<Throttle> {
        let stored = |(&(node, kind), &rate): (&(Option<NodeLabel>, ThrottleKind), &u64)| Throttle {
            node: node.map(|label| label.0),
            kind: kind.into(),
            bytes_per_second: Some(rate),
        };
        self.throttles.iter().map(stored).collect()
    }
}
