//! Judges whether everything has the copies that it should.

use rangelog_peer::{NodeId, RunId, SegmentRef};
use rangelog_protocol::NodeLabel;

use super::{ActiveSegment, MAX_VOTERS, Metadata, Range, SealedSegment};

impl Metadata {
    /// The segments that have too few sound copies on live members, plus the Raft voters that are dead or yet to be replaced.
    /// At 0, any one node may be restarted. It looks at every segment.
    pub fn under_replicated(&self) -> u64 {
        self.ranges().map(|range| self.under_replicated_in(range)).sum::<u64>() + self.missing_voters()
    }

    /// How many segments still name a node, or `None` if it is no member. A decommission counts this down.
    pub fn remaining(&self, node: NodeLabel) -> Option<u64> {
        self.member_labelled(node).map(|member| self.load(member.id)).map(|load| load.active + load.sealed)
    }

    /// The segments of one range that have too few sound copies on live members.
    pub fn under_replicated_in(&self, range: &Range) -> u64 {
        let sealed = range.sealed.iter().filter(|sealed| self.is_short(range, sealed)).count();
        sealed as u64 + u64::from(range.active.as_ref().is_some_and(|active| !self.is_in_step(range, active)))
    }

    /// Whether a segment exists, and has too few sound copies on live members.
    pub(crate) fn is_under_replicated(&self, segment: SegmentRef) -> bool {
        let Some(range) = self.range(segment.range) else { return false };
        match range.active_segment(segment.id) {
            Some(active) => !self.is_in_step(range, active),
            None => range.sealed_segment(segment.id).is_some_and(|sealed| self.is_short(range, sealed)),
        }
    }

    /// Whether each of the replicas that a sealed segment should have is alive, and has a sound copy.
    pub fn is_whole(&self, range: &Range, sealed: &SealedSegment) -> bool {
        (!sealed.needs_copies() || sealed.replicas.len() >= self.replicas_of(range) as usize)
            && sealed.replicas.iter().all(|&node| self.is_alive(node) && sealed.holders.contains(&node))
    }

    /// A segment that is being moved is not short, since its old copies stay until the new ones are complete.
    fn is_short(&self, range: &Range, sealed: &SealedSegment) -> bool {
        sealed.needs_copies() && self.live_holders(sealed).count() < self.replicas_of(range) as usize
    }

    /// The live members that have a complete copy.
    pub fn live_holders(&self, sealed: &SealedSegment) -> impl Iterator<Item = NodeId> {
        sealed.holders.iter().copied().filter(|&holder| self.is_alive(holder))
    }

    fn is_in_step(&self, range: &Range, active: &ActiveSegment) -> bool {
        active.replicas.len() >= self.replicas_of(range) as usize
            && active.replicas.iter().all(|&node| self.is_alive(node))
            && !self.needs_fence(active)
            && !self.may_lag(active)
            && !active.lagging
    }

    pub(crate) fn missing_voters(&self) -> u64 {
        let live = self.voters.iter().filter(|&&voter| self.is_alive(voter)).count();
        (self.voters.len().max(self.staying().min(MAX_VOTERS)) - live) as u64
    }

    /// Whether a node is a member that the leader hears from.
    pub fn is_alive(&self, node: NodeId) -> bool {
        self.member(node).is_some_and(|member| member.alive)
    }

    /// Whether a node is alive, and has not been restarted since `run`.
    pub(crate) fn is_running(&self, node: NodeId, run: RunId) -> bool {
        self.member(node).is_some_and(|member| member.alive && member.run == run)
    }

    /// Whether only a full seal can end the segment, because the run that wrote it cannot (R2).
    pub fn needs_fence(&self, active: &ActiveSegment) -> bool {
        !self.is_running(active.primary, active.run) || active.stuck.is_some() || active.forfeited
    }

    /// Whether a replica has been away during the segment's life. Only a seal tells how much of it that replica has.
    pub(crate) fn may_lag(&self, active: &ActiveSegment) -> bool {
        let mut replicas = active.replicas.iter().filter_map(|&node| self.member(node));
        replicas.any(|member| member.alive && member.present_since > active.segment.id)
    }

    /// Whether neither the object store nor any member, dead or alive, has a complete copy.
    pub(crate) fn is_lost(&self, sealed: &SealedSegment) -> bool {
        sealed.producers.is_none() && sealed.object.is_none() && self.copies_of(sealed) == 0
    }
}
