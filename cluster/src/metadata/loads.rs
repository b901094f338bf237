//! What each node has of the segments, kept in step with them so that nothing need count them.

use imbl::OrdMap;
use rangelog_peer::NodeId;

use super::{ActiveSegment, Range, SealedSegment};

/// The segments that name a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// Active segments of which it is the primary.
    pub primaries: u64,
    /// Active segments of which it is a replica, those included.
    pub active: u64,
    /// Sealed segments that it holds, or should.
    pub sealed: u64,
    /// The size of those that it holds.
    pub stored_bytes: u64,
    /// The size of those that it has yet to fetch.
    pub incoming_bytes: u64,
    /// The size of those that it holds only until other nodes do.
    pub outgoing_bytes: u64,
}

impl Load {
    /// What it will hold once all that is planned has been done.
    pub fn planned_bytes(&self) -> u64 {
        self.stored_bytes + self.incoming_bytes - self.outgoing_bytes
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Loads(OrdMap<NodeId, Load>);

impl Loads {
    pub fn of(&self, node: NodeId) -> Load {
        self.0.get(&node).copied().unwrap_or_default()
    }

    pub fn count_range(&mut self, range: &Range, by: i64) {
        range.active.iter().for_each(|active| self.count_active(active, by));
        range.sealed.iter().for_each(|sealed| self.count_sealed(sealed, by));
    }

    pub fn count_active(&mut self, active: &ActiveSegment, by: i64) {
        for &node in &active.replicas {
            self.change(node, |load| {
                add(&mut load.active, by);
                add(&mut load.primaries, by * i64::from(node == active.primary));
            });
        }
    }

    pub fn count_sealed(&mut self, sealed: &SealedSegment, by: i64) {
        for node in sealed.nodes() {
            let bytes_if = |applies: bool| by * sealed.bytes as i64 * i64::from(applies);
            self.change(node, |load| {
                add(&mut load.sealed, by);
                add(&mut load.stored_bytes, bytes_if(sealed.holders.contains(&node)));
                add(&mut load.incoming_bytes, bytes_if(!sealed.holders.contains(&node)));
                add(&mut load.outgoing_bytes, bytes_if(!sealed.replicas.contains(&node)));
            });
        }
    }

    fn change(&mut self, node: NodeId, change: impl FnOnce(&mut Load)) {
        let load = self.0.entry(node).or_default();
        change(load);
        if *load == Load::default() {
            self.0.remove(&node);
        }
    }
}

fn add(count: &mut u64, by: i64) {
    *count = count.strict_add_signed(by);
}
