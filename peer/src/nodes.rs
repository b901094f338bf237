//! Lists of nodes, which millions of segments share.

use std::{collections::BTreeSet, fmt, ops::Deref, sync::Arc};

use parking_lot::Mutex;

use crate::NodeId;

/// The lists that are in use, and how many there may be before the others are dropped.
static SHARED: Mutex<(BTreeSet<Arc<Vec<NodeId>>>, usize)> = Mutex::new((BTreeSet::new(), 0));

/// Nodes, in order. A cluster has few different lists, so equal ones share their memory and each costs one word.
#[derive(Clone, PartialEq, Eq)]
pub struct Nodes(Arc<Vec<NodeId>>);

impl Nodes {
    /// These, and then `node`.
    #[must_use]
    pub fn with(&self, node: NodeId) -> Self {
        self.iter().copied().chain([node]).collect()
    }

    /// Those that `keep` holds for.
    #[must_use]
    pub fn only(&self, keep: impl Fn(&NodeId) -> bool) -> Self {
        self.iter().copied().filter(keep).collect()
    }
}

impl From<Vec<NodeId>> for Nodes {
    fn from(nodes: Vec<NodeId>) -> Self {
        let (shared, limit) = &mut *SHARED.lock();
        if let Some(known) = shared.get(&nodes) {
            return Self(known.clone());
        }
        if shared.len() >= *limit {
            shared.retain(|list| Arc::strong_count(list) > 1);
            *limit = 2 * shared.len() + 64;
        }
        let nodes = Arc::new(nodes);
        shared.insert(nodes.clone());
        Self(nodes)
    }
}

impl FromIterator<NodeId> for Nodes {
    fn from_iter<I: IntoIterator<Item = NodeId>>(nodes: I) -> Self {
        Vec::from_iter(nodes).into()
    }
}

impl Default for Nodes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Deref for Nodes {
    type Target = [NodeId];

    fn deref(&self) -> &[NodeId] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a Nodes {
    type Item = &'a NodeId;
    type IntoIter = std::slice::Iter<'a, NodeId>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: AsRef<[NodeId]>> PartialEq<T> for Nodes {
    fn eq(&self, other: &T) -> bool {
        **self == *other.as_ref()
    }
}

impl fmt::Debug for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_lists_share_their_memory_and_unused_ones_are_dropped() {
        let kept = Nodes::from(vec![NodeId(7), NodeId(8)]);
        (0..10_000).for_each(|node| drop(kept.with(NodeId(node))));
        assert!(Arc::ptr_eq(&kept.0, &kept.with(NodeId(9)).only(|node| node.0 < 9).0));
        assert!(SHARED.lock().0.len() < 1000);
    }
}
