//! Decides how much of an active segment readers may see, from what each replica has acknowledged (R3).
//!
//! Invariant: every offset below the commit point is synced on a majority of the segment's replicas, and the commit
//! point never moves back. Sealing relies on both to keep acknowledged records. It never lies among the parts of one
//! batch, so a seal may drop those if it finds only some.

use std::{collections::VecDeque, ops::Range};

use rangelog_peer::NodeId;
use rangelog_protocol::{Offset, majority};

pub(super) struct Quorum {
    synced: Vec<(NodeId, Offset)>,
    commit: Offset,
    /// The offsets of the parted batches that are not committed yet, in order.
    parted: VecDeque<Range<Offset>>,
}

impl Quorum {
    pub fn new(replicas: &[NodeId], base: Offset) -> Self {
        let synced = replicas.iter().map(|&replica| (replica, base)).collect();
        Self { synced, commit: base, parted: VecDeque::new() }
    }

    /// Keeps the commit point from resting among these offsets, which are the parts of the newest batch.
    pub fn keep_together(&mut self, offsets: Range<Offset>) {
        let earliest = self.parted.back().map_or(self.commit, |earlier| earlier.end);
        assert!(offsets.start >= earliest, "the parts at {offsets:?} begin before {earliest}");
        self.parted.push_back(offsets);
    }

    pub fn commit(&self) -> Offset {
        self.commit
    }

    /// What `replica` has acknowledged, or `None` if it is not one of this segment's.
    pub fn synced(&self, replica: NodeId) -> Option<Offset> {
        self.synced.iter().find(|(node, _)| *node == replica).map(|&(_, end)| end)
    }

    /// The replicas that have acknowledged all that is committed.
    pub fn holders_of_commit(&self) -> Vec<NodeId> {
        let holders = Vec::from_iter(self.holders(self.commit));
        assert!(holders.len() >= majority(self.synced.len()), "{} is committed with {:?}", self.commit, self.synced);
        holders
    }

    fn holders(&self, end: Offset) -> impl Iterator<Item = NodeId> {
        self.synced.iter().filter(move |(_, synced)| *synced >= end).map(|&(node, _)| node)
    }

    /// Counts an acknowledgement, and says whether the commit point moved.
    pub fn on_synced(&mut self, replica: NodeId, end: Offset) -> bool {
        let Some((_, known)) = self.synced.iter_mut().find(|(node, _)| *node == replica) else { return false };
        *known = end.max(*known); // A late acknowledgement must not undo a newer one.
        let ends = self.synced.iter().map(|&(_, end)| end);
        let reached = ends.filter(|&end| self.holders(end).count() >= majority(self.synced.len())).max();
        let reached = reached.expect("every replica holds the lowest end");
        while self.parted.pop_front_if(|parts| parts.end <= reached).is_some() {}
        let reached = self.parted.front().map_or(reached, |parts| reached.min(parts.start));
        assert!(reached >= self.commit, "{reached:?} fell behind {:?}", self.commit);
        std::mem::replace(&mut self.commit, reached) < reached
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit_after(replicas: u64, acknowledgements: &[(u64, u64)]) -> u64 {
        let mut quorum = Quorum::new(&(0..replicas).map(NodeId).collect::<Vec<_>>(), Offset(10));
        acknowledgements.iter().for_each(|&(node, end)| _ = quorum.on_synced(NodeId(node), Offset(end)));
        quorum.commit().0
    }

    #[test]
    fn the_commit_point_is_the_highest_end_that_a_majority_holds() {
        assert_eq!(commit_after(1, &[(0, 20)]), 20);
        assert_eq!(commit_after(2, &[(0, 20)]), 10);
        assert_eq!(commit_after(3, &[(0, 30), (2, 20)]), 20);
        assert_eq!(commit_after(4, &[(0, 30), (1, 30)]), 10);
        assert_eq!(commit_after(5, &[(0, 50), (1, 40), (2, 15), (3, 30)]), 30);
    }

    #[test]
    fn the_parts_of_a_batch_are_committed_all_at_once() {
        let mut quorum = Quorum::new(&[NodeId(0)], Offset(10));
        quorum.keep_together(Offset(12)..Offset(15));
        quorum.keep_together(Offset(15)..Offset(20));
        let commits = [11, 14, 19, 21].map(|end| (quorum.on_synced(NodeId(0), Offset(end)), quorum.commit().0).1);
        assert_eq!(commits, [11, 12, 15, 21]);
    }

    #[test]
    fn strangers_and_late_or_repeated_acknowledgements_change_nothing() {
        assert_eq!(commit_after(3, &[(0, 30), (0, 30), (9, 30)]), 10);
        assert_eq!(commit_after(3, &[(0, 30), (1, 30), (1, 20)]), 30);
    }
}
