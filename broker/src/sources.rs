//! Which nodes to read a segment from.

use rangelog_cluster::{ActiveSegment, Metadata, SealedSegment};
use rangelog_peer::NodeId;
use rangelog_replication::Predecessor;

/// The nodes to read a sealed segment from. Replicas with incomplete copies follow the holders, as a part may suffice.
pub(crate) fn sources_of(metadata: &Metadata, sealed: &SealedSegment) -> Vec<NodeId> {
    best_first(metadata, &sealed.holders, &sealed.replicas)
}

pub(crate) fn active_sources_of(metadata: &Metadata, active: &ActiveSegment) -> Vec<NodeId> {
    best_first(metadata, &[active.primary], &active.replicas)
}

/// The `likely` nodes and then the `others`, but with those believed dead last.
fn best_first(metadata: &Metadata, likely: &[NodeId], others: &[NodeId]) -> Vec<NodeId> {
    let mut nodes: Vec<NodeId> =
        likely.iter().chain(others.iter().filter(|it| !likely.contains(it))).copied().collect();
    nodes.sort_by_key(|&node| !metadata.is_alive(node));
    nodes
}

/// A sealed segment, as one whose producer table is to be read.
pub(crate) fn predecessor(metadata: &Metadata, sealed: &SealedSegment) -> Predecessor {
    let sources = sources_of(metadata, sealed);
    Predecessor {
        segment: sealed.segment,
        end: sealed.end,
        sources,
        table: sealed.producers.clone(),
        is_rewritten: sealed.rewritten.is_some(),
    }
}
