//! What the calls that manage nodes take and return. The results serialize to the JSON that `rangelog cluster` prints.

use rangelog_protocol::api;
use serde::Serialize;

/// The cluster, as one node knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// Drawn at random when the cluster was founded.
    pub cluster_id: String,
    /// The node that leads the control plane. If there is none, the rest may be out of date.
    pub leader: Option<u32>,
    /// 0 only when every segment has all its copies and every voter is alive: then one node may be restarted.
    pub under_replicated: u64,
    /// The lowest `max_format_level` of any member. A release that reads less cannot run in this cluster any more.
    pub format_level: u32,
    /// How many objects are yet to be deleted from the object store.
    pub objects_to_delete: u64,
    /// By id.
    pub nodes: Vec<NodeStatus>,
}

impl ClusterStatus {
    pub(super) fn from_api(status: api::ClusterStatus) -> Self {
        let api::ClusterStatus { cluster_id, leader, under_replicated, format_level, objects_to_delete, nodes } =
            status;
        let nodes = nodes.into_iter().map(NodeStatus::from_api).collect();
        // A node of release 0.1 states no level, and answers only in a cluster of the first.
        Self { cluster_id, leader, under_replicated, format_level: format_level.max(1), objects_to_delete, nodes }
    }
}

/// A member of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its `--node-id`.
    pub id: u32,
    /// Whether the leader hears from it.
    pub alive: bool,
    /// Its `--rack`.
    pub rack: Option<String>,
    /// How many ranges it writes.
    pub primaries: u64,
    /// How many segments it holds, or should hold.
    pub segments: u64,
    /// The address that it advertises to clients.
    pub address: String,
    /// Whether it is being decommissioned.
    pub leaving: bool,
    /// Whether its disk is nearly full.
    pub disk_full: bool,
    /// The release that it runs, if the answering node can tell.
    pub version: Option<String>,
    /// The newest format level that it reads, if the answering node can tell.
    pub max_format_level: Option<u32>,
    /// If its wall clock is wrong, how many milliseconds it is ahead, or behind if negative.
    pub clock_skew_ms: Option<i64>,
    /// The size of the sealed segments that it holds.
    pub stored_bytes: u64,
    /// The size of those that it has yet to fetch, for a repair or a move.
    pub incoming_bytes: u64,
    /// The size of those that it holds only until they have been moved.
    pub outgoing_bytes: u64,
    /// Its free disk, if the answering node can tell.
    pub free_bytes: Option<u64>,
    /// The size of all its copies, sealed and active, if the answering node can tell.
    pub used_bytes: Option<u64>,
}

impl NodeStatus {
    fn from_api(node: api::Node) -> Self {
        Self {
            id: node.id,
            alive: node.alive,
            rack: node.rack,
            primaries: node.primaries,
            segments: node.segments,
            address: node.address,
            leaving: node.leaving,
            disk_full: node.disk_full,
            version: node.version,
            max_format_level: node.max_format_level,
            clock_skew_ms: node.clock_skew_ms,
            stored_bytes: node.stored_bytes,
            incoming_bytes: node.incoming_bytes,
            outgoing_bytes: node.outgoing_bytes,
            free_bytes: node.free_bytes,
            used_bytes: node.used_bytes,
        }
    }
}

/// What is gone for good. With nothing named, a recovery reports which ranges need one.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Recovery(pub(super) api::RecoverRequest);

impl Recovery {
    /// A recovery that names nothing, and only reports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names a node that will never return.
    pub fn lost_node(mut self, node: u32) -> Self {
        self.0.lost_nodes.push(node);
        self
    }

    /// Names a range that has too few sound copies.
    pub fn range(mut self, topic: impl Into<String>, range: u32) -> Self {
        self.0.ranges.push(api::TopicRange { topic: topic.into(), range });
        self
    }

    /// Whether to go ahead, giving up the records that the report lists.
    pub fn accept_loss(mut self, accept: bool) -> Self {
        self.0.accept_loss = accept;
        self
    }
}

/// What a recovery costs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RecoveryReport {
    /// Whether the recovery was carried out.
    pub applied: bool,
    /// The nodes that remain.
    pub survivors: Vec<u32>,
    /// Whether a majority of the voters is gone, and with it perhaps the latest changes to topics.
    pub majority_lost: bool,
    /// Acknowledged records that may be lost.
    pub losses: Vec<Loss>,
}

impl RecoveryReport {
    pub(super) fn from_api(response: api::RecoverResponse) -> Self {
        let api::RecoverResponse { survivors, majority_lost, losses, applied } = response;
        Self { applied, survivors, majority_lost, losses: losses.into_iter().map(Loss::from_api).collect() }
    }
}

/// Offsets whose records may be lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Loss {
    /// The topic's name.
    pub topic: String,
    /// The range's number.
    pub range: u32,
    /// The first such offset.
    pub start: u64,
    /// The offset after the last, or `None` if an unknown part of what followed `start` is lost.
    pub end: Option<u64>,
}

impl Loss {
    pub(super) fn from_api(api::Loss { topic, range, start, end }: api::Loss) -> Self {
        Self { topic, range, start, end }
    }
}
