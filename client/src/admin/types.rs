//! What the managing calls take and return. The results serialize to the JSON that the `rangelog` command prints.

use std::collections::BTreeMap;

use rangelog_protocol::api;
use serde::Serialize;

/// What to set when creating or altering a topic. Whatever is left out takes its default, or stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct TopicOptions {
    pub(super) ranges: Option<u32>,
    pub(super) replicas: Option<u32>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) elastic: bool,
    pub(super) starts: Vec<u64>,
}

impl TopicOptions {
    /// Options that set nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of ranges. The default is 1.
    pub fn ranges(self, ranges: u32) -> Self {
        Self { ranges: Some(ranges), ..self }
    }

    /// Gives a new, partitioned topic a range for each of these offsets, which starts there instead of at 0.
    pub fn starts(self, starts: impl IntoIterator<Item = u64>) -> Self {
        let starts = Vec::from_iter(starts);
        Self { ranges: Some(starts.len() as u32), starts, ..self }
    }

    /// The number of copies. The default is 3, or the number of nodes if there are fewer.
    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// Whether a new topic's ranges split and merge to follow its load. By default they do not.
    pub fn elastic(self, elastic: bool) -> Self {
        Self { elastic, ..self }
    }

    /// A topic setting, such as `retention.ms` with the value `7d`.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }
}

/// A topic's definition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// Whether its ranges split and merge.
    pub elastic: bool,
    /// How many ranges take records.
    pub ranges: u32,
    /// How many copies each segment should have.
    pub replicas: u32,
    /// Every setting, defaults included.
    pub settings: BTreeMap<String, String>,
}

impl Topic {
    pub(super) fn from_api(api::Topic { name, ranges, replicas, settings, elastic }: api::Topic) -> Self {
        Self { name, elastic, ranges, replicas, settings }
    }
}

/// A topic with the state of its ranges.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicDescription {
    /// Its name.
    pub name: String,
    /// Whether its ranges split and merge.
    pub elastic: bool,
    /// How many copies each segment should have.
    pub replicas: u32,
    /// Every setting, defaults included.
    pub settings: BTreeMap<String, String>,
    /// By number.
    pub ranges: Vec<RangeDescription>,
}

impl TopicDescription {
    pub(super) fn from_api(response: api::DescribeTopicResponse) -> Self {
        let api::Topic { name, replicas, settings, elastic, ranges: _ } = response.topic.unwrap_or_default();
        let ranges = response.ranges.into_iter().map(RangeDescription::from_api).collect();
        Self { name, elastic, replicas, settings, ranges }
    }
}

/// Whether a range or a segment can still grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It takes records.
    Active,
    /// It will never grow again.
    Sealed,
}

/// The state of a range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RangeDescription {
    /// Its number.
    pub range: u32,
    /// Whether it takes records.
    pub state: State,
    /// The node that writes it, if there is one.
    pub primary: Option<u32>,
    /// The oldest offset that is kept.
    pub start: u64,
    /// The offset after the newest record, unless there is an `error`.
    pub end: Option<u64>,
    /// Why the end could not be found out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// In an elastic topic: its keys, and the ranges before and after it.
    #[serde(flatten)]
    pub lineage: Option<Lineage>,
    /// The nodes that it is to be on, if an operator has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assignment: Option<Assignment>,
    /// Oldest first.
    pub segments: Vec<SegmentDescription>,
}

impl RangeDescription {
    fn from_api(described: api::Range) -> Self {
        let api::Range { range, primary, start, end, error, segments, sealed, span, parents, children, assignment } =
            described;
        let segments = segments.into_iter().map(SegmentDescription::from_api).collect();
        let state = if sealed { State::Sealed } else { State::Active };
        let error = error.map(|error| error.message);
        let lineage = span.map(|span| Lineage { span: [span.first, span.last], parents, children });
        let assignment = assignment.map(|api::Assignment { nodes, moving }| Assignment { nodes, moving });
        Self { range, state, primary, start, end, error, lineage, assignment, segments }
    }
}

/// The nodes that Kafka's clients or tools have assigned a range to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Assignment {
    /// The preferred primary comes first.
    pub nodes: Vec<u32>,
    /// Whether some of its segments have yet to get there.
    pub moving: bool,
}

/// A range's place in an elastic topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Lineage {
    /// The lowest and the highest hash of its keys.
    pub span: [u32; 2],
    /// The ranges that it came from. Retention may have removed them.
    pub parents: Vec<u32>,
    /// The ranges that follow it, once it is sealed.
    pub children: Vec<u32>,
}

/// What a split or a merge did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Succession {
    /// The ranges that it sealed.
    pub parents: Vec<u32>,
    /// The ranges that follow them.
    pub children: Vec<u32>,
}

/// A stretch of a range that is replicated as one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct SegmentDescription {
    /// The offset of its first record.
    pub base: u64,
    /// The offset after its last record, if that is known.
    pub end: Option<u64>,
    /// Whether it takes records.
    pub state: State,
    /// The nodes that should hold it.
    pub replicas: Vec<u32>,
}

impl SegmentDescription {
    fn from_api(api::Segment { base, end, sealed, replicas }: api::Segment) -> Self {
        Self { base, end, state: if sealed { State::Sealed } else { State::Active }, replicas }
    }
}

/// The offsets that a range holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RangeOffsets {
    /// The range's number.
    pub range: u32,
    /// The oldest offset that is kept.
    pub start: u64,
    /// The offset after the newest record.
    pub end: u64,
}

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
    /// By id.
    pub nodes: Vec<NodeStatus>,
}

impl ClusterStatus {
    pub(super) fn from_api(status: api::ClusterStatus) -> Self {
        let api::ClusterStatus { cluster_id, leader, under_replicated, format_level, nodes } = status;
        let nodes = nodes.into_iter().map(NodeStatus::from_api).collect();
        // A node of release 0.1 states no level, and answers only in a cluster of the first.
        Self { cluster_id, leader, under_replicated, format_level: format_level.max(1), nodes }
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
        let losses = losses.into_iter().map(|api::Loss { topic, range, start, end }| Loss { topic, range, start, end });
        Self { applied, survivors, majority_lost, losses: losses.collect() }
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
