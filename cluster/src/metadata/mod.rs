//! What the cluster has agreed on, as an immutable snapshot.
//!
//! Invariant: a snapshot is a function of the commands applied to it and of nothing else, so every node that has
//! applied the same entries has the same one. Copying a snapshot, and comparing two, cost what changed between them.

mod assignments;
mod builder;
mod cleaning;
mod clock;
mod codec;
mod elastic;
mod groups;
mod health;
mod internal;
mod level;
mod loads;
mod manifest;
mod members;
mod mirrors;
mod model;
mod numbering;
mod partition_log;
#[cfg(test)]
mod partition_tests;
mod partitions;
mod queues;
mod quotas;
mod ranges;
mod reading;
mod replacement;
#[cfg(test)]
mod replacement_tests;
mod sealed;
mod segments;
mod settings;
mod spec;
#[cfg(test)]
pub(crate) mod tests;
mod throttles;
mod tier;
#[cfg(test)]
mod tier_tests;
mod topics;
mod users;

use std::{collections::BTreeSet, sync::Arc};

pub use builder::MetadataBuilder;
pub use cleaning::{Cleaning, Purge, Tombstones};
use imbl::{OrdMap, OrdSet, Vector, ordmap::DiffItem};
pub use internal::InternalTopic;
pub use loads::Load;
pub use mirrors::{Mirror, MirrorTopic};
pub(crate) use model::FormerMember;
pub use model::{ActiveSegment, Assignment, Member, Range, Topic};
pub use numbering::Ranges;
pub use partition_log::{PartitionLog, PartitionSlice};
pub use quotas::Quotas;
use rangelog_peer::{
    NodeId, RangeId, SegmentId, SegmentRef,
    messages::control::{
        Charter, Command, Labelling, RangeCommand, ThrottleKind, command::Kind, range_command::Change,
    },
};
use rangelog_protocol::{
    ClusterId, Error, ErrorKind, FormatLevel, NodeLabel, Result, TopicId, elastic::PartitionOffsets,
    group::GroupSettings,
};
pub use replacement::Replacement;
pub use sealed::{Holding, Rewritten, SealedSegment};
pub use segments::Segments;
pub use spec::{NewTopic, TopicChange};
pub use users::User;

pub(crate) use self::{
    assignments::to_labels,
    codec::{decode_part, from_ids, store_holdings, store_offer, to_ids, to_settings},
    level::{check_readable, level_of},
    members::unknown_node,
    settings::{check_first_width, check_settings},
    tier::{Garbage, tier_command},
};

/// The most members that vote.
pub(crate) const MAX_VOTERS: usize = 5;

/// How many requests are remembered, so that their retries do nothing.
const REQUESTS_KEPT: usize = 4096;

/// The cluster's members, users, topics, ranges and segments, as of one entry of the Raft log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    cluster: Option<ClusterId>,
    index: u64,
    members: OrdMap<NodeId, Member>,
    former_members: Vector<FormerMember>,
    voters: BTreeSet<NodeId>,
    topics: OrdMap<TopicId, Arc<Topic>>,
    ranges: OrdMap<RangeId, Arc<Range>>,
    next_topic: TopicId,
    next_range: RangeId,
    next_segment: SegmentId,
    requests: Vector<u64>,
    users: OrdMap<String, Arc<User>>,
    decoy_key: Arc<[u8]>,
    clock: Option<clock::Clock>,
    queue_homes: OrdSet<(TopicId, u32)>,
    quotas: Quotas,
    groups: OrdMap<String, Arc<GroupSettings>>,
    throttles: OrdMap<(Option<NodeLabel>, ThrottleKind), u64>,
    labelling: Option<Labelling>,
    partition_floors: OrdMap<TopicId, PartitionOffsets>,
    passes: OrdMap<TopicId, u64>,
    objects: tier::Objects,
    mirrors: OrdMap<Arc<str>, Arc<Mirror>>,
    // These follow from the rest, and are not stored.
    format_level: FormatLevel,
    names: OrdMap<String, TopicId>,
    loads: loads::Loads,
    replica_counts: internal::ReplicaCounts,
}

impl Metadata {
    /// The cluster's id, once this node has found it.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster
    }

    /// The last entry applied. Of two snapshots, the one with the higher index is the later.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// The topic with this name.
    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(name)?).filter(|topic| !topic.is_internal())
    }

    /// The topic with this id.
    pub fn topic_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        self.topics.get(&id)
    }

    /// Every topic but the internal ones, by name.
    pub fn topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.names.values().map(|id| &self.topics[id]).filter(|topic| !topic.is_internal())
    }

    /// The range with this id.
    pub fn range(&self, id: RangeId) -> Option<&Arc<Range>> {
        self.ranges.get(&id)
    }

    /// Every range, by id.
    pub fn ranges(&self) -> impl Iterator<Item = &Arc<Range>> {
        self.ranges.values()
    }

    /// The ranges whose id is `first` or higher, by id.
    pub fn ranges_from(&self, first: RangeId) -> impl Iterator<Item = &Arc<Range>> {
        self.ranges.range(first..).map(|(_, range)| range)
    }

    /// Every range so far has a lower id.
    pub fn next_range_id(&self) -> RangeId {
        self.next_range
    }

    /// Every segment so far has a lower id.
    pub fn next_segment_id(&self) -> SegmentId {
        self.next_segment
    }

    /// The member with this identity. Segments may still name one that has been replaced.
    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.get(&id)
    }

    /// The member with this label.
    pub fn member_labelled(&self, label: NodeLabel) -> Option<&Member> {
        self.members().find(|member| member.label == label)
    }

    /// Every member, dead or alive.
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    /// The label of a member, present or former.
    pub fn label_of(&self, id: NodeId) -> Option<NodeLabel> {
        self.member(id).map(|member| member.label).or_else(|| self.former_member(id).map(|former| former.label))
    }

    /// Whether a node votes in Raft.
    pub fn is_voter(&self, id: NodeId) -> bool {
        self.voters.contains(&id)
    }

    /// The segments that name a node.
    pub fn load(&self, id: NodeId) -> Load {
        self.loads.of(id)
    }

    /// The ranges that were added, changed or removed between `since` and this snapshot, by id.
    pub fn changed_ranges(&self, since: &Metadata) -> Vec<RangeId> {
        changed(&since.ranges, &self.ranges)
    }

    /// A range's sealed segments that were added, changed or removed between `since` and this snapshot, and its active
    /// segment and its replacement in either. Each is named once.
    pub fn changed_segments(&self, since: &Metadata, range: RangeId) -> impl Iterator<Item = SegmentRef> + use<> {
        let none = Segments::default();
        let [before, after] = [since, self].map(|it| it.range(range).map_or(&none, |range| &range.sealed));
        let active = [since, self].into_iter().filter_map(|it| Some(it.active_in(range)?.segment));
        let staged = [since, self].into_iter().filter_map(|it| Some(it.replacement_in(range)?.output.segment));
        let changed = after.changed_since(before).map(|sealed| sealed.segment);
        BTreeSet::from_iter(changed.chain(active).chain(staged)).into_iter()
    }

    /// The topics that were added, changed or removed between `since` and this snapshot, by id.
    pub fn changed_topics(&self, since: &Metadata) -> Vec<TopicId> {
        changed(&since.topics, &self.topics)
    }

    /// Whether a segment will never take an append again. A snapshot too old to know the segment says no (R7).
    pub fn is_closed(&self, segment: SegmentRef) -> bool {
        segment.id < self.next_segment && self.active(segment.range, segment.id).is_none()
    }

    pub(crate) fn active(&self, range: RangeId, segment: SegmentId) -> Option<&ActiveSegment> {
        self.range(range)?.active_segment(segment)
    }

    pub(crate) fn active_in(&self, range: RangeId) -> Option<&ActiveSegment> {
        self.range(range)?.active.as_ref()
    }

    pub(crate) fn former_members(&self) -> impl Iterator<Item = &FormerMember> {
        self.former_members.iter()
    }

    pub(crate) fn former_member(&self, id: NodeId) -> Option<&FormerMember> {
        self.former_members().find(|former| former.id == id)
    }

    /// "node 3", for a message.
    pub(crate) fn name_of(&self, id: NodeId) -> String {
        self.label_of(id).map_or_else(|| format!("member {id}"), |label| format!("node {label}"))
    }

    /// The state in which a cluster starts.
    pub(crate) fn founded(charter: &Charter) -> Self {
        let mut founded = Self {
            cluster: Some(ClusterId(charter.cluster)),
            members: charter.founders.iter().map(|card| (NodeId(card.node), Member::from(card))).collect(),
            voters: charter.founders.iter().take(MAX_VOTERS).map(|card| NodeId(card.node)).collect(),
            next_topic: TopicId(1),
            next_range: RangeId(1),
            next_segment: SegmentId(1),
            ..Self::default()
        };
        founded.fit_format_level();
        founded
    }

    /// Notes what Raft itself has decided: how far the log is applied, and who votes.
    pub(crate) fn set_raft_state(&mut self, index: u64, voters: impl IntoIterator<Item = NodeId>) {
        self.index = index;
        self.voters = voters.into_iter().collect();
    }

    /// Carries out a command, or refuses it and changes nothing.
    pub(crate) fn apply(&mut self, command: &Command) -> Result<()> {
        let once = command.request != 0;
        if once && self.requests.contains(&command.request) {
            return Ok(());
        }
        match command.kind.as_ref().ok_or_else(meaningless_command)? {
            Kind::CreateTopic(create) => self.create_topic(create)?,
            Kind::AlterTopic(alter) => self.alter_topic(alter)?,
            Kind::DeleteTopic(delete) => self.delete_topic(&delete.name)?,
            Kind::Range(change) => self.change_range(change)?,
            Kind::Reshape(request) => self.reshape(request)?,
            Kind::Reassign(request) => self.reassign(request)?,
            Kind::SetThrottles(set) => self.set_throttles(&set.throttles),
            Kind::Register(card) => self.register(card)?,
            Kind::SetStatus(status) => self.set_status(status),
            Kind::Drain(drain) => self.drain(drain),
            Kind::Decommission(label) => self.decommission(NodeLabel(*label))?,
            Kind::Remove(node) => self.remove(NodeId(*node)),
            Kind::User(change) => self.change_user(change)?,
            Kind::Abandon(abandon) => self.abandon(abandon),
            Kind::Tick(tick) => self.tick(tick),
            Kind::AdmitTransactions(topic) => self.admit_transactions(TopicId(*topic)),
            Kind::AddQueueHome(home) => self.add_queue_home(home),
            Kind::AlterGroup(change) => self.alter_group(change)?,
            Kind::Tier(change) => self.change_tier(change)?,
            Kind::Mirror(change) => self.change_mirror(change)?,
            Kind::AlterQuota(change) => self.quotas.alter(&change.try_into()?)?,
        }
        self.fit_internal_topics();
        if once {
            self.requests.push_back(command.request);
            if self.requests.len() > REQUESTS_KEPT {
                self.requests.pop_front();
            }
        }
        Ok(())
    }
}

impl Range {
    /// The command that makes `change` to one of this range's segments.
    pub(crate) fn command(&self, segment: SegmentId, change: Change) -> Command {
        let change = Some(change);
        command(Kind::Range(RangeCommand { topic: self.topic.0, range: self.id.0, segment: segment.0, change }))
    }

    /// The command that makes `change` to this range's active segment, if it has one.
    pub(crate) fn active_command(&self, change: Change) -> Option<Command> {
        Some(self.command(self.active.as_ref()?.segment.id, change))
    }
}

/// A command that is harmless to repeat.
pub(crate) fn command(kind: Kind) -> Command {
    Command { request: 0, kind: Some(kind) }
}

/// The refusal of an empty or senseless command, in every release. A newer release's command never gets this far (U2).
fn meaningless_command() -> Error {
    ErrorKind::InvalidArgument.error("the command asks for nothing")
}

pub(crate) fn topic_deleted() -> Error {
    ErrorKind::UnknownTopic.error("the topic has been deleted")
}

fn changed<K: Ord + Copy, V: PartialEq>(before: &OrdMap<K, V>, after: &OrdMap<K, V>) -> Vec<K> {
    let key = |item| match item {
        DiffItem::Add(key, _) | DiffItem::Remove(key, _) | DiffItem::Update { new: (key, _), .. } => key,
    };
    before.diff(after).map(key).copied().collect()
}
