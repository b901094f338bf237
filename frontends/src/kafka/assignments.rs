//! Kafka's replica assignments, to and from the cluster's. A broker's id is a node's label.

use rangelog_broker::Topics;
use rangelog_cluster::Metadata;
use rangelog_protocol::{FormatLevel, NodeLabel};

use super::code::{Code, Refusal, if_invalid};

pub(super) fn to_labels(brokers: &[i32]) -> Result<Vec<NodeLabel>, Refusal> {
    let unknown = |id| Code::InvalidReplicaAssignment.because(format!("the cluster has no node {id}"));
    brokers.iter().map(|&id| u32::try_from(id).map(NodeLabel).map_err(|_| unknown(id))).collect()
}

pub(super) fn to_ids<'a>(nodes: impl IntoIterator<Item = &'a NodeLabel>) -> Vec<i32> {
    nodes.into_iter().map(|label| label.0 as i32).collect()
}

/// The fewest copies that Kafka's clients can give a partition. Many frameworks ask for one unless they are told
/// otherwise, and their users never chose that risk.
pub(super) fn min_replicas(topics: &Topics, metadata: &Metadata) -> u32 {
    topics.min_replicas.min(metadata.default_replicas())
}

/// The assignments of new partitions, in order.
pub(super) fn of_new_partitions(metadata: &Metadata, asked: &[&[i32]]) -> Result<Vec<Vec<NodeLabel>>, Refusal> {
    if asked.iter().any(|brokers| brokers.len() != asked[0].len()) {
        return Err(Code::InvalidReplicaAssignment.because("assign the same number of nodes to each partition"));
    }
    let assignments = asked.iter().map(|brokers| to_labels(brokers)).collect::<Result<Vec<_>, _>>()?;
    for nodes in &assignments {
        metadata.check_nodes(nodes).map_err(if_invalid(Code::InvalidReplicaAssignment))?;
    }
    match metadata.require_level(FormatLevel::TWO, "assigning partitions to nodes") {
        Ok(()) => Ok(assignments),
        // Until the upgrade is over, an assignment that names every node is met without being stored.
        Err(_) if assignments.iter().all(|nodes| nodes.len() == metadata.members().count()) => Ok(Vec::new()),
        Err(error) => Err(Code::InvalidReplicaAssignment.because(error.message())),
    }
}
