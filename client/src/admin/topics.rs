//! What the calls that manage topics take and return. The results serialize to the JSON that `rangelog topic` prints.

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
    /// The mirror that writes it. It takes no other records until that is promoted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<String>,
}

impl Topic {
    pub(super) fn from_api(api::Topic { name, ranges, replicas, settings, elastic, mirror }: api::Topic) -> Self {
        Self { name, elastic, ranges, replicas, settings, mirror }
    }
}

/// The room that a topic takes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TopicSize {
    /// The size of one copy of it, with what only the object store has. It is missing if a primary has not answered.
    pub bytes: Option<u64>,
    /// What each node that has answered holds of it, by the node's id.
    pub node_bytes: BTreeMap<u32, u64>,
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
    /// The mirror that writes it. It takes no other records until that is promoted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<String>,
    /// By number.
    pub ranges: Vec<RangeDescription>,
}

impl TopicDescription {
    pub(super) fn from_api(response: api::DescribeTopicResponse) -> Self {
        let api::Topic { name, replicas, settings, elastic, mirror, ranges: _ } = response.topic.unwrap_or_default();
        let ranges = response.ranges.into_iter().map(RangeDescription::from_api).collect();
        Self { name, elastic, replicas, settings, mirror, ranges }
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
    /// Where readers of committed records stop, unless there is an `error`.
    pub stable: Option<u64>,
    /// The transaction that holds them back, if one does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_transaction: Option<OpenTransaction>,
    /// Why the end could not be found out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// In an elastic topic: its keys, and the ranges before and after it.
    #[serde(flatten)]
    pub lineage: Option<Lineage>,
    /// The nodes that it is to be on, if an operator has said.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assignment: Option<Assignment>,
    /// How far it has been compacted, if its topic is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cleaning: Option<Cleaning>,
    /// Oldest first.
    pub segments: Vec<SegmentDescription>,
}

impl RangeDescription {
    fn from_api(described: api::Range) -> Self {
        let api::Range {
            range,
            primary,
            start,
            end,
            error,
            segments,
            sealed,
            span,
            parents,
            children,
            assignment,
            cleaning,
            stable,
            oldest_transaction,
        } = described;
        let segments = segments.into_iter().map(SegmentDescription::from_api).collect();
        let state = if sealed { State::Sealed } else { State::Active };
        let error = error.map(|error| error.message);
        let lineage = span.map(|span| Lineage { span: [span.first, span.last], parents, children });
        let assignment = assignment.map(|api::Assignment { nodes, moving }| Assignment { nodes, moving });
        let cleaning = cleaning.map(|api::Cleaning { cleaned_to, obstacle, purged_to }| Cleaning {
            cleaned_to,
            obstacle,
            purged_to,
        });
        // A node of release 0.1 has no transactions, and names no stable offset.
        let stable = stable.or(end).filter(|_| error.is_none());
        let oldest_transaction =
            oldest_transaction.map(|api::OpenTransaction { id, age_ms }| OpenTransaction { id, age_ms });
        Self {
            range,
            state,
            primary,
            start,
            end,
            stable,
            oldest_transaction,
            error,
            lineage,
            assignment,
            cleaning,
            segments,
        }
    }
}

/// A transaction that is open in a range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OpenTransaction {
    /// Its transactional id, if the user may describe that.
    pub id: Option<String>,
    /// How long ago it began.
    pub age_ms: u64,
}

/// How far a range has been compacted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cleaning {
    /// No record before this offset has an older one of its key.
    pub cleaned_to: u64,
    /// Why the range cannot be cleaned, if it cannot.
    pub obstacle: Option<String>,
    /// The offset after the last tombstone that has been removed, or 0.
    pub purged_to: u64,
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
    /// Its first offset.
    pub base: u64,
    /// The offset after its last, if that is known.
    pub end: Option<u64>,
    /// Whether it takes records.
    pub state: State,
    /// The nodes that should hold it.
    pub replicas: Vec<u32>,
    /// Its size, once it is sealed.
    pub bytes: Option<u64>,
    /// How many records it has, if that is known. After compaction they are fewer than its offsets.
    pub records: Option<u64>,
    /// Whether the object store has it. Once its local copies have gone, it has no `replicas`.
    pub tiered: bool,
}

impl SegmentDescription {
    fn from_api(api::Segment { base, end, sealed, replicas, bytes, records, tiered }: api::Segment) -> Self {
        Self { base, end, state: if sealed { State::Sealed } else { State::Active }, replicas, bytes, records, tiered }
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
