//! The things that metadata describes: members, topics, ranges and segments.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::{NodeId, Nodes, RangeId, RunId, SegmentId, SegmentRef, messages::control::Fate};
use rangelog_protocol::{
    FormatLevel, NodeLabel, Offset, TopicId,
    elastic::{Lineage, PartitionOffsets},
    topic::TopicSettings,
};

use super::{Cleaning, Ranges, Replacement, SealedSegment, Segments};

pub(super) const MAX_RANGES_PER_TOPIC: u32 = 50_000;
pub(super) const MAX_REPLICAS: u32 = 9;
/// Offsets and ids skipped after an accepted loss, so that none that was ever handed out can be handed out again.
pub(super) const LOSS_GAP: u64 = 1 << 32;

/// A node that belongs to the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// Its identity, which a wipe does not survive (R1).
    pub id: NodeId,
    /// Its `--node-id`. No two members share one.
    pub label: NodeLabel,
    /// Its latest run to have registered.
    pub run: RunId,
    /// Members of one rack may fail together.
    pub rack: Option<String>,
    /// Where other nodes reach it.
    pub peer_address: String,
    /// Where clients reach it.
    pub client_address: String,
    /// Where Kafka's clients reach it, by the name of the listener.
    pub kafka_addresses: BTreeMap<String, String>,
    /// The newest format that its latest run reads.
    pub max_format_level: FormatLevel,
    /// Whether it answers the leader's heartbeats.
    pub alive: bool,
    /// Whether its disk is nearly full.
    pub disk_full: bool,
    /// Whether this run is shutting down.
    pub draining: bool,
    /// Whether it is being decommissioned.
    pub leaving: bool,
    /// The first segment id since which it has been alive without a break. It may have missed appends to earlier
    /// segments.
    pub(crate) present_since: SegmentId,
}

/// A node that was a member, and can never be one again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FormerMember {
    pub id: NodeId,
    pub label: NodeLabel,
    /// It left in good order, and was neither replaced nor given up as lost.
    pub decommissioned: bool,
}

/// A name, its settings, and its ranges.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topic {
    /// Tells it from an earlier topic of the same name.
    pub id: TopicId,
    /// Its name.
    pub name: String,
    /// How many copies each segment should have.
    pub replicas: u32,
    /// Its ranges.
    pub ranges: Ranges,
    /// Its ranges' key spans, parents and children, if it is elastic.
    pub lineage: Option<Arc<Lineage>>,
    /// Its settings, with defaults filled in.
    pub settings: TopicSettings,
    /// The settings that were given, as they were given.
    pub overrides: BTreeMap<String, String>,
    /// Set before a transaction first writes to it. Until then its stable offsets are its commit points, and nobody has
    /// to read a producer table to know that.
    pub has_transactions: bool,
    /// How many ranges it had before each of the last few times that it was given more, oldest first.
    pub earlier_ranges: Vec<u32>,
    /// When it was last given more, by the cluster's clock.
    pub grown_ms: i64,
    /// The mirror that writes it. Nobody else may (M1).
    pub mirror: Option<Arc<str>>,
}

impl Topic {
    /// How many partitions Kafka's clients see.
    pub fn partition_count(&self) -> u32 {
        if self.lineage.is_some() { self.settings.elasticity.partitions.count() } else { self.ranges.made() }
    }

    /// Whether its ranges split and merge by themselves.
    pub fn follows_load(&self) -> bool {
        self.lineage.is_some() && self.settings.elasticity.hot_bytes_per_second.is_some()
    }
}

/// An ordered log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Range {
    /// Unique in the cluster.
    pub id: RangeId,
    /// Its topic.
    pub topic: TopicId,
    /// Its number within the topic.
    pub number: u32,
    /// No record before this offset may be read.
    pub start: Offset,
    /// In order, and none empty. Offsets may be missing between them where a loss was accepted. The last may lie wholly
    /// before `start`, because a new primary takes the producer table from it (R6).
    pub sealed: Segments,
    /// The segment that takes appends. A range that has been split or merged has none.
    pub active: Option<ActiveSegment>,
    /// The nodes that it is to be on, if an operator has said.
    pub assignment: Option<Arc<Assignment>>,
    /// The segment that is being made to take the place of sealed ones.
    pub replacement: Option<Arc<Replacement>>,
    /// Absent until the range has first been cleaned, or asked to be.
    pub(super) cleaning: Option<Arc<Cleaning>>,
}

impl Range {
    /// The sealed segment with this id, or the replacement once it has been written. Nodes keep copies of both alike.
    pub fn finished_segment(&self, id: SegmentId) -> Option<&SealedSegment> {
        let offered = || self.replacement.as_ref().filter(|it| it.is_written()).map(|it| &it.output);
        self.sealed_segment(id).or_else(|| offered().filter(|output| output.segment.id == id))
    }

    /// The first sealed segment that may have a record at or after `offset`.
    pub fn sealed_with_records_from(&self, offset: Offset) -> Option<&SealedSegment> {
        let mut later = self.sealed.after(|sealed| sealed.end <= offset);
        later.find(|sealed| offset.max(sealed.segment.base) < sealed.records_end())
    }

    /// Moves a position over a gap in the offsets, if no sealed record follows the gap (V1).
    pub fn past_last_gap(&self, position: Offset) -> Offset {
        let next = self.active.as_ref().map_or_else(|| self.sealed_end(), |active| active.segment.base);
        let has_passed_all = position >= next || self.sealed_with_records_from(position).is_none();
        if has_passed_all && position >= self.start { position.max(next) } else { position }
    }

    /// The sealed segment with this id.
    pub fn sealed_segment(&self, id: SegmentId) -> Option<&SealedSegment> {
        self.sealed.get(id)
    }

    /// The active segment, if it has this id.
    pub fn active_segment(&self, id: SegmentId) -> Option<&ActiveSegment> {
        self.active.as_ref().filter(|active| active.segment.id == id)
    }

    /// The last sealed segment, if all its records have expired. It is kept only for its producer table (R6).
    pub fn spent_segment(&self) -> Option<&SealedSegment> {
        self.sealed.last().filter(|last| last.end <= self.start)
    }

    /// Its oldest segment with records that the object store lacks.
    pub fn first_untiered(&self) -> Option<&SealedSegment> {
        let untiered = self.sealed.local().filter(|sealed| sealed.object.is_none());
        untiered.take(self.sealed.len() - self.sealed.tiered()).filter(|sealed| sealed.end > self.start).last()
    }

    /// Every sealed segment below this offset is tiered.
    pub fn tiered_end(&self) -> Offset {
        self.first_untiered().map_or(self.sealed_end(), |untiered| untiered.segment.base)
    }

    /// Its newest segment with records that only the object store has.
    pub fn last_released(&self) -> Option<&SealedSegment> {
        let mut released = self.sealed.iter().rev().filter(|sealed| sealed.is_released()).take(self.sealed.released());
        released.next().filter(|sealed| sealed.end > self.start)
    }

    /// Where its sealed segments end: once there is no active one, that is where it ends for good.
    pub fn sealed_end(&self) -> Offset {
        self.sealed.last().map_or(self.start, |last| last.end.max(self.start))
    }
}

/// The nodes on which a range is to be.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assignment {
    /// The preferred primary comes first. They are labels, so that a node's replacement takes its place.
    pub nodes: Vec<NodeLabel>,
    /// How many copies each segment is to have. Those beyond `nodes` are placed afresh.
    pub replicas: u32,
    /// Where the range was, for as long as it is being moved from there.
    pub origin: Option<Box<Assignment>>,
}

/// A segment whose end is not yet decided.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ActiveSegment {
    /// Which segment.
    pub segment: SegmentRef,
    /// The node that writes it.
    pub primary: NodeId,
    /// The only run of that node that may (R2).
    pub run: RunId,
    /// The primary, and then its followers.
    pub replicas: Nodes,
    /// The controller wants the primary to seal it.
    pub retiring: bool,
    /// Its primary has said that a live replica is not keeping up.
    pub lagging: bool,
    /// Why it cannot be sealed, although it must be. Its range is unavailable meanwhile.
    pub stuck: Option<Arc<str>>,
    /// Present if it is labelled: the offset at which each of its range's partitions begins in it.
    pub partition_bases: Option<PartitionOffsets>,
    /// An operator has accepted that its tail may be lost.
    pub(crate) forfeited: bool,
    /// The least offset at which its range goes on after it.
    pub(crate) next_base: Offset,
    /// The least offsets at which its partitions go on after it.
    pub(crate) next_partition_bases: Option<PartitionOffsets>,
    /// What its seal leads to: a roll, a split or a merge.
    pub(crate) fate: Fate,
}

impl ActiveSegment {
    /// Whether it only stands in until its range is merged. Nothing may be appended to it meanwhile.
    pub fn is_held(&self) -> bool {
        self.fate == Fate::Held
    }
}
