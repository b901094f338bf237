//! Applies the commands that create, alter and delete topics.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::{
    RangeId,
    messages::control::{AlterTopic, CreateTopic, Placement},
};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Offset, Result, TopicId,
    cleanup::Compaction,
    elastic::{Lineage, PartitionOffsets},
    kafka_settings::check_quorum,
    tiering::Tiering,
    topic::{MAX_START, check_name},
};

use super::{
    InternalTopic, Metadata, Range, Ranges, Segments, Topic,
    assignments::check_partitioned,
    model::{MAX_RANGES_PER_TOPIC, MAX_REPLICAS},
    ranges::replan,
    settings::{check_kind, implied_settings, settings_with},
};

const MAX_TOPICS: usize = 50_000;
const MAX_RANGES: usize = 2_000_000;
const MAX_RANGES_AT_LEVEL_ONE: usize = 200_000;
const DEFAULT_REPLICAS: u32 = 3;

/// The ranges that a command adds, each of which needs a placement.
pub(crate) struct Growth {
    pub ranges: usize,
    pub replicas: u32,
}

const GROWTHS_KEPT: usize = 16;

impl Metadata {
    /// How many replicas a new topic has, unless it is told otherwise.
    pub fn default_replicas(&self) -> u32 {
        DEFAULT_REPLICAS.min(self.staying() as u32)
    }

    /// The numbers of ranges among which a request that is still remembered may have been divided, but for today's.
    pub fn recent_range_counts<'a>(&self, topic: &'a Topic) -> &'a [u32] {
        let since = self.clock_ms().unwrap_or(0).saturating_sub(topic.grown_ms);
        if since < rangelog_protocol::topic::PRODUCER_EXPIRY.as_millis() as i64 { &topic.earlier_ranges } else { &[] }
    }

    /// See [`Topic::has_transactions`].
    pub fn has_transactions(&self, range: &Range) -> bool {
        self.topic_by_id(range.topic).is_some_and(|topic| topic.has_transactions)
    }

    /// What creating a topic would add, or why it is refused.
    pub(crate) fn check_create(&self, create: &CreateTopic) -> Result<Growth> {
        let is_internal = InternalTopic::named(&create.name).is_some();
        if !is_internal {
            check_name(&create.name)?;
        }
        let (overrides, _) = settings_with(implied_settings(create), &create.settings)?;
        if self.names.contains_key(&create.name) {
            let why = format!("topic {:?} exists already; alter it, or choose another name", create.name);
            return Err(ErrorKind::TopicExists.error(why));
        }
        if self.topics.len() >= MAX_TOPICS {
            return Err(ErrorKind::Conflict.error(format!("a cluster has at most {MAX_TOPICS} topics; delete some")));
        }
        let default = if is_internal { self.internal_replicas() } else { self.default_replicas() };
        let replicas = create.replicas.unwrap_or(default);
        self.check_replicas(replicas)?;
        check_quorum(&overrides, replicas, self.format_level)?;
        self.check_lags(&overrides)?;
        check_starts(create)?;
        check_kind(&overrides, create.elastic)?;
        check_partitioned(create.elastic && !create.assignments.is_empty())?;
        let ranges = self.check_ranges(0, create.ranges)?;
        self.check_assignments(&create.assignments, ranges, replicas)?;
        Ok(Growth { ranges, replicas })
    }

    /// What altering a topic would add, or why it is refused.
    pub(crate) fn check_alter(&self, alter: &AlterTopic) -> Result<Growth> {
        let topic = self.existing(&alter.name)?;
        let (overrides, settings) = settings_with(topic.overrides.clone(), &alter.settings)?;
        if topic.lineage.is_some() {
            let refuse = |why| Err(ErrorKind::InvalidArgument.error(format!("topic {} is elastic: {why}", topic.name)));
            if alter.ranges.is_some() {
                return refuse(
                    "split or merge its ranges, or set split.min_ranges and split.max_ranges; its Kafka partitions never change",
                );
            } else if settings.elasticity.partitions != topic.settings.elasticity.partitions {
                return refuse("its kafka.partitions cannot change, since that would reorder keys; create another");
            }
        }
        if topic.settings.tiering.is_some() && settings.tiering.is_none() {
            Tiering::check_end(&overrides)?;
        }
        check_kind(&overrides, topic.lineage.is_some())?;
        self.check_lags(&overrides)?;
        let replicas = alter.replicas.unwrap_or(topic.replicas);
        check_quorum(&overrides, replicas, self.format_level)?;
        for range in topic.ranges.ids().map(|id| &self.ranges[&id]).filter(|_| alter.replicas.is_none()) {
            range.assignment.iter().try_for_each(|it| check_quorum(&overrides, it.replicas, self.format_level))?;
        }
        alter.replicas.map_or(Ok(()), |replicas| self.check_replicas(replicas))?;
        let ranges = alter.ranges.map_or(Ok(0), |wanted| self.check_ranges(topic.ranges.iter().len(), wanted))?;
        self.check_assignments(&alter.assignments, ranges, replicas)?;
        Ok(Growth { ranges, replicas })
    }

    /// The topic with this name, or the error for a user who named it.
    pub(crate) fn existing(&self, name: &str) -> Result<&Arc<Topic>> {
        check_name(name)?;
        let why = || format!("topic {name:?} does not exist; `rangelog topic list` shows those that do");
        self.topic(name).ok_or_else(|| ErrorKind::UnknownTopic.error(why()))
    }

    pub(super) fn create_topic(&mut self, create: &CreateTopic) -> Result<()> {
        let growth = self.check_create(create)?;
        self.check_placements(&growth, &create.placements)?;
        let (overrides, settings) = settings_with(implied_settings(create), &create.settings)?;
        let id = self.next_topic;
        let name = create.name.clone();
        self.next_topic = TopicId(id.0 + 1);
        self.names.insert(name.clone(), id);
        let ranges = Ranges::default();
        let lineage = create.elastic.then(|| Arc::new(Lineage::new(create.ranges)));
        let replicas = growth.replicas;
        let topic = Topic {
            id,
            name,
            replicas,
            ranges,
            lineage,
            settings,
            overrides,
            has_transactions: false,
            earlier_ranges: Vec::new(),
            grown_ms: 0,
            mirror: None,
        };
        self.store_topic(topic, &create.placements, &create.starts);
        for range in self.topics[&id].clone().ranges.ids() {
            self.label_first_segment(range, &PartitionOffsets::default());
        }
        self.assign_new_ranges(id, &create.assignments);
        Ok(())
    }

    pub(super) fn alter_topic(&mut self, alter: &AlterTopic) -> Result<()> {
        let growth = self.check_alter(alter)?;
        self.check_placements(&growth, &alter.placements)?;
        let topic = Topic::clone(self.existing(&alter.name)?);
        let (overrides, settings) = settings_with(topic.overrides, &alter.settings)?;
        if (settings.cleanup, settings.compaction) != (topic.settings.cleanup, topic.settings.compaction) {
            self.interrupt_cleaning(&topic.ranges);
        }
        let mut topic = Topic { replicas: growth.replicas, settings, overrides, ..topic };
        if !alter.placements.is_empty() && self.format_level() >= FormatLevel::TWO {
            topic.earlier_ranges.push(topic.ranges.made());
            topic.earlier_ranges.drain(..topic.earlier_ranges.len().saturating_sub(GROWTHS_KEPT));
            topic.grown_ms = self.clock_ms().unwrap_or(0);
        }
        let id = topic.id;
        if alter.replicas.is_some() {
            self.resize_assignments(&topic);
        }
        self.store_topic(topic, &alter.placements, &[]);
        self.assign_new_ranges(id, &alter.assignments);
        Ok(())
    }

    pub(super) fn admit_transactions(&mut self, id: TopicId) {
        if let Some(topic) = self.topics.get_mut(&id).filter(|topic| !topic.has_transactions) {
            Arc::make_mut(topic).has_transactions = true;
            self.outdate_manifest(id);
        }
    }

    pub(super) fn delete_topic(&mut self, name: &str) -> Result<()> {
        let topic = self.existing(name)?.clone();
        self.names.remove(name);
        self.topics.remove(&topic.id);
        self.replica_counts.count(&topic, -1);
        self.forget_queue_homes(topic.id);
        self.forget_mirrored(topic.id);
        self.partition_floors.remove(&topic.id);
        self.passes.remove(&topic.id);
        for id in topic.ranges.ids() {
            let range = self.ranges.remove(&id).expect("a topic's ranges exist");
            self.loads.count_range(&range, -1);
            range.sealed.iter().for_each(|sealed| self.discard_object_of(topic.id, sealed));
        }
        self.outdate_manifest(topic.id);
        Ok(())
    }

    /// Stores `topic`, with one more range for each placement. One whose number is not in `starts` starts at 0.
    pub(super) fn store_topic(&mut self, mut topic: Topic, placements: &[Placement], starts: &[u64]) {
        topic.settings = topic.settings.for_topic(&topic.name, &topic.overrides);
        for placement in placements {
            let id = self.next_range;
            let number = topic.ranges.made();
            self.next_range = RangeId(id.0 + 1);
            let start = Offset(starts.get(number as usize).copied().unwrap_or(0));
            let active = Some(self.open_segment(id, start, placement));
            let range = Range {
                id,
                topic: topic.id,
                number,
                start,
                sealed: Segments::default(),
                active,
                assignment: None,
                replacement: None,
                cleaning: None,
            };
            self.ranges.insert(id, Arc::new(range));
            topic.ranges.listed.push((number, id));
            topic.ranges.made += 1;
        }
        self.replica_counts.count(&topic, 1);
        let id = topic.id;
        if let Some(earlier) = self.topics.insert(id, Arc::new(topic)) {
            self.replica_counts.count(&earlier, -1);
        }
        self.outdate_manifest(id);
    }

    /// As in Kafka, the lags of compaction must agree whatever the policy. Release 0.1 did not compare them.
    fn check_lags(&self, overrides: &BTreeMap<String, String>) -> Result<()> {
        if self.format_level < FormatLevel::TWO { Ok(()) } else { Compaction::from_overrides(overrides).map(drop) }
    }

    fn check_replicas(&self, replicas: u32) -> Result<()> {
        let members = self.staying();
        let why = if !(1..=MAX_REPLICAS).contains(&replicas) {
            format!("a topic cannot have {replicas} replicas; use 1 to {MAX_REPLICAS}")
        } else if replicas as usize > members {
            format!("{replicas} replicas need as many nodes, and the cluster has {members}; add nodes, or use fewer")
        } else {
            return Ok(());
        };
        Err(ErrorKind::InvalidArgument.error(why))
    }

    /// How many ranges a topic that has `present` must gain to have `wanted`.
    fn check_ranges(&self, present: usize, wanted: u32) -> Result<usize> {
        if !(1..=MAX_RANGES_PER_TOPIC).contains(&wanted) {
            let why = format!("a topic cannot have {wanted} ranges; use 1 to {MAX_RANGES_PER_TOPIC}");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        let fewer = || format!("the topic has {present} ranges, and can only gain more; for fewer, create a new topic");
        let added = (wanted as usize).checked_sub(present).ok_or_else(|| ErrorKind::InvalidArgument.error(fewer()))?;
        self.check_room(wanted as usize, added).map(|()| added)
    }

    /// Whether a topic may gain `added` ranges, and so have `total`.
    pub(super) fn check_room(&self, total: usize, added: usize) -> Result<()> {
        let used = self.ranges.len();
        let most = if self.format_level < FormatLevel::TWO { MAX_RANGES_AT_LEVEL_ONE } else { MAX_RANGES };
        let why = if used + added > most {
            format!("the cluster has {used} of at most {most} ranges; use fewer, or delete a topic")
        } else if total > MAX_RANGES_PER_TOPIC as usize {
            format!("a topic has at most {MAX_RANGES_PER_TOPIC} ranges, sealed ones included; shorten its retention")
        } else {
            return Ok(());
        };
        Err(ErrorKind::Conflict.error(why))
    }

    pub(super) fn check_placements(&self, growth: &Growth, placements: &[Placement]) -> Result<()> {
        let fit = placements.len() == growth.ranges && placements.iter().all(|placement| self.can_open(placement));
        if fit { Ok(()) } else { Err(replan()) }
    }
}

fn check_starts(CreateTopic { starts, ranges, elastic, .. }: &CreateTopic) -> Result<()> {
    let fit = !elastic && starts.len() == *ranges as usize && starts.iter().all(|&start| start <= MAX_START);
    let why = "start offsets are for a partitioned topic; give one for each range, below 2^62, or give none";
    if fit || starts.is_empty() { Ok(()) } else { Err(ErrorKind::InvalidArgument.error(why)) }
}
