//! Applies the commands that create, alter and delete topics.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::{
    RangeId,
    messages::control::{AlterTopic, CreateTopic, Placement, Setting},
};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Offset, Result, TopicId,
    elastic::{Elasticity, KeySpan, Lineage, PartitionOffsets, Partitions},
    kafka_settings::{KafkaSetting, check_quorum},
    topic::{MAX_START, TopicSettings, check_name},
};

use super::{INTERNAL_TOPIC, Metadata, Range, Ranges, Segments, Topic, assignments::check_partitioned, ranges::replan};

const MAX_TOPICS: usize = 50_000;
const MAX_RANGES_PER_TOPIC: u32 = 50_000;
const MAX_RANGES: usize = 200_000;
pub(super) const MAX_REPLICAS: u32 = 9;
const DEFAULT_REPLICAS: u32 = 3;
const MAX_SETTING_LEN: usize = 64;
/// Kafka's tool lists every replica of a throttled move in one setting. This is the longest that it can send.
const MAX_REPLICA_LIST_LEN: usize = i16::MAX as usize;

/// The ranges that a command adds, each of which needs a placement.
pub(crate) struct Growth {
    pub ranges: usize,
    pub replicas: u32,
}

impl Metadata {
    /// How many replicas a new topic has, unless it is told otherwise.
    pub fn default_replicas(&self) -> u32 {
        DEFAULT_REPLICAS.min(self.staying() as u32)
    }

    /// What creating a topic would add, or why it is refused.
    pub(crate) fn check_create(&self, create: &CreateTopic) -> Result<Growth> {
        if create.name != INTERNAL_TOPIC {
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
        let default = if create.name == INTERNAL_TOPIC { self.internal_replicas() } else { self.default_replicas() };
        let replicas = create.replicas.unwrap_or(default);
        self.check_replicas(replicas)?;
        check_quorum(&overrides, replicas, self.format_level)?;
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
        check_kind(&overrides, topic.lineage.is_some())?;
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
        let topic = Topic { id, name, replicas: growth.replicas, ranges, lineage, settings, overrides };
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
        let topic = Topic { replicas: growth.replicas, settings, overrides, ..topic };
        let id = topic.id;
        if alter.replicas.is_some() {
            self.resize_assignments(&topic);
        }
        self.store_topic(topic, &alter.placements, &[]);
        self.assign_new_ranges(id, &alter.assignments);
        Ok(())
    }

    pub(super) fn delete_topic(&mut self, name: &str) -> Result<()> {
        let topic = self.existing(name)?.clone();
        self.names.remove(name);
        self.topics.remove(&topic.id);
        self.replica_counts.count(&topic, -1);
        self.forget_queue_homes(topic.id);
        self.partition_floors.remove(&topic.id);
        for range in topic.ranges.ids().filter_map(|id| self.ranges.remove(&id)) {
            self.loads.count_range(&range, -1);
        }
        Ok(())
    }

    /// Stores `topic`, with one more range for each placement. One whose number is not in `starts` starts at 0.
    pub(super) fn store_topic<'a>(
        &mut self,
        mut topic: Topic,
        placements: impl IntoIterator<Item = &'a Placement>,
        starts: &[u64],
    ) {
        topic.settings = topic.settings.for_topic(&topic.name, &topic.overrides);
        for placement in placements {
            let id = self.next_range;
            let number = topic.ranges.made();
            self.next_range = RangeId(id.0 + 1);
            let start = Offset(starts.get(number as usize).copied().unwrap_or(0));
            let active = Some(self.open_segment(id, start, placement));
            let range =
                Range { id, topic: topic.id, number, start, sealed: Segments::default(), active, assignment: None };
            self.ranges.insert(id, Arc::new(range));
            topic.ranges.listed.push((number, id));
            topic.ranges.made += 1;
        }
        self.replica_counts.count(&topic, 1);
        if let Some(earlier) = self.topics.insert(topic.id, Arc::new(topic)) {
            self.replica_counts.count(&earlier, -1);
        }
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
        let Some(added) = (wanted as usize).checked_sub(present) else {
            let why = format!("the topic has {present} ranges, and can only gain more; for fewer, create a new topic");
            return Err(ErrorKind::InvalidArgument.error(why));
        };
        self.check_room(wanted as usize, added).map(|()| added)
    }

    /// Whether a topic may gain `added` ranges, and so have `total`.
    pub(super) fn check_room(&self, total: usize, added: usize) -> Result<()> {
        let why = match self.ranges.len() {
            used if used + added > MAX_RANGES => {
                format!("the cluster has {used} of at most {MAX_RANGES} ranges; use fewer, or delete a topic")
            }
            _ if total > MAX_RANGES_PER_TOPIC as usize => {
                format!(
                    "a topic has at most {MAX_RANGES_PER_TOPIC} ranges, sealed ones included; shorten its retention"
                )
            }
            _ => return Ok(()),
        };
        Err(ErrorKind::Conflict.error(why))
    }

    fn check_placements(&self, growth: &Growth, placements: &[Placement]) -> Result<()> {
        let fit = placements.len() == growth.ranges && placements.iter().all(|placement| self.can_open(placement));
        if fit { Ok(()) } else { Err(replan()) }
    }
}

fn check_starts(CreateTopic { starts, ranges, elastic, .. }: &CreateTopic) -> Result<()> {
    let fit = !elastic && starts.len() == *ranges as usize && starts.iter().all(|&start| start <= MAX_START);
    if fit || starts.is_empty() {
        return Ok(());
    }
    let why = "start offsets are for a partitioned topic; give one for each range, below 2^62, or give none";
    Err(ErrorKind::InvalidArgument.error(why))
}

/// A topic cannot become elastic later, so whoever forgot to ask for that must hear of it now.
fn check_kind(overrides: &BTreeMap<String, String>, is_elastic: bool) -> Result<()> {
    let mut keys = Elasticity::default().entries().into_iter().map(|(key, _)| key);
    keys.find(|&key| !is_elastic && overrides.contains_key(key)).map_or(Ok(()), |key| {
        let why = format!("topic setting {key:?} is only for a topic that is created with --elastic");
        Err(ErrorKind::InvalidArgument.error(why))
    })
}

/// Whoever asks for an elastic topic with several ranges does not want them merged for being idle, or too narrow for
/// Kafka's clients to read.
fn implied_settings(create: &CreateTopic) -> BTreeMap<String, String> {
    let defaults = Elasticity::default();
    let ranges = create.ranges;
    let bounds = [
        ("split.min_ranges", defaults.min_ranges, ranges),
        ("split.max_ranges", defaults.max_ranges, ranges),
        (Elasticity::PARTITIONS, defaults.partitions.count(), ranges.min(Partitions::MAX).next_power_of_two()),
    ];
    let passed = bounds.into_iter().filter(|&(_, default, _)| create.elastic && ranges > default);
    passed.map(|(key, _, value)| (key.to_owned(), value.to_string())).collect()
}

pub(super) fn settings_with(
    mut overrides: BTreeMap<String, String>,
    changes: &[Setting],
) -> Result<(BTreeMap<String, String>, TopicSettings)> {
    for Setting { key, value } in changes {
        let longest = if key.ends_with(".throttled.replicas") { MAX_REPLICA_LIST_LEN } else { MAX_SETTING_LEN };
        if key.len() > MAX_SETTING_LEN || value.len() > longest {
            let key: String = key.chars().take(MAX_SETTING_LEN).collect();
            let why = format!("topic setting {key:?}: a key or a value has at most {longest} bytes");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        match value.trim() {
            "" if TopicSettings::has(key) => overrides.remove(key),
            value => overrides.insert(key.clone(), value.to_owned()),
        };
    }
    TopicSettings::from_overrides(&overrides).map(|settings| (overrides, settings))
}

/// The level from which every node takes these settings alike.
pub(super) fn level_of_settings(settings: &[Setting]) -> FormatLevel {
    let levels = settings.iter().filter_map(|Setting { key, value }| match &**key {
        Elasticity::WITHIN_PARTITIONS => Some(FormatLevel::TWO),
        _ => Some(KafkaSetting::named(key)?.level_of(value)),
    });
    levels.max().unwrap_or(FormatLevel::ONE)
}

/// Refuses an elastic topic whose first ranges Kafka's clients could not read. Like the same check of a split, it is made
/// before the command is proposed, since release 0.1 would apply it.
pub(crate) fn check_first_width(create: &CreateTopic) -> Result<()> {
    let (_, settings) = settings_with(implied_settings(create), &create.settings)?;
    let narrowest = KeySpan::cover(create.ranges.min(MAX_RANGES_PER_TOPIC)).next().filter(|_| create.elastic);
    narrowest.map_or(Ok(()), |span| settings.elasticity.check_width(span))
}

/// Refuses bad settings before they are proposed, so that they never reach the log.
pub(crate) fn check_settings(settings: Vec<Setting>) -> Result<Vec<Setting>> {
    // The ceiling that the floor must be under may be one that the topic has already.
    let unbounded = [("split.max_ranges".to_owned(), u32::MAX.to_string())];
    settings_with(unbounded.into(), &settings).map(|_| settings)
}

#[cfg(test)]
mod tests {
    use rangelog_peer::messages::control::command::Kind;

    use super::*;
    use crate::metadata::{command, level_of};

    #[test]
    fn a_setting_that_the_first_release_refuses_is_proposed_only_from_the_second_level() {
        for (key, value, level) in [
            ("retention.ms", "1d", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "9223372036854775807", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "3600000", FormatLevel::TWO),
            ("message.timestamp.before.max.ms", "9223372036854775807", FormatLevel::ONE),
            ("message.timestamp.before.max.ms", "3600000", FormatLevel::TWO),
            ("message.timestamp.difference.max.ms", "3600000", FormatLevel::TWO),
            ("max.decompressed.message.bytes", "1000", FormatLevel::TWO),
            ("compression.gzip.level", "-1", FormatLevel::TWO),
            ("leader.replication.throttled.replicas", "", FormatLevel::TWO),
        ] {
            let settings = vec![Setting { key: key.to_owned(), value: value.to_owned() }];
            let create = Kind::CreateTopic(CreateTopic { settings: settings.clone(), ..CreateTopic::default() });
            let alter = Kind::AlterTopic(AlterTopic { settings, ..AlterTopic::default() });
            assert_eq!([create, alter].map(|kind| level_of(&command(kind))), [level; 2], "{key}={value}");
        }
    }
}
