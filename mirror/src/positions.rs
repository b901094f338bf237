//! Copies the positions that the source's groups have in a mirror's topics.
//!
//! Promise: no position is stored past the end of its range here. If the source is lost, new records get those offsets,
//! and the group would skip them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, future::join_all, stream};
use rangelog_cluster::{Metadata, Mirror};
use rangelog_delivery::{COPIED_EPOCH, GroupKind, StoredPosition};
use rangelog_peer::messages::{ClassicPosition, ClassicPositionsRequest, CopyPositionsRequest};
use rangelog_protocol::{ErrorKind, Offset, Result, group::GroupSettings};

use tokio::time::Instant;

use crate::{
    Mirrors,
    source::{Group, Position, Resource, Setting, Source, Survey},
    topics::{is_recreated, topics_of},
};

const GROUPS_AT_ONCE: usize = 32;
const TOPICS_AT_ONCE: usize = 64;

/// Positions that have not changed are copied again after this long, since the group may have been deleted here.
const COPY_LIFETIME: Duration = Duration::from_secs(30);

/// Where each range of a mirror's topics ends here, by the topics' names.
pub(crate) type Ends = BTreeMap<String, Vec<Result<Offset>>>;

/// The source's groups that have members, or positions in a mirror's topics.
#[derive(Default)]
pub(crate) struct Readers {
    pub groups: Vec<(Group, Vec<Position>)>,
    /// Why some may be missing.
    pub failure: Option<rangelog_protocol::Error>,
}

/// What was last copied of each group, and when.
pub(crate) type Copied = BTreeMap<String, (Vec<Position>, Instant)>;

/// A topic that has been created again has other records at its offsets, so its positions are left out.
pub(crate) async fn readers(
    source: &mut Source,
    survey: &Survey,
    metadata: &Metadata,
    mirror: &Mirror,
    stable: bool,
) -> Readers {
    let is_same = |name: &str, original| survey.topic(name).is_ok_and(|found| !is_recreated(original, found));
    let topics = topics_of(metadata, mirror)
        .filter(|(topic, original)| original.failure.is_none() && is_same(&topic.name, original));
    let topics = BTreeSet::from_iter(topics.map(|(topic, _)| topic.name.as_str()));
    let mut readers = Readers::default();
    let mut seen = BTreeSet::new();
    for broker in survey.brokers.values() {
        let asked = async {
            let mut groups = source.groups(broker).await?;
            groups.retain(|group| !seen.contains(&group.name));
            let positions = source.positions(broker, &groups, stable).await?;
            Ok(groups.into_iter().zip(positions))
        };
        for (group, positions) in asked.await.map_err(|error| readers.failure = Some(error)).into_iter().flatten() {
            match positions {
                Ok(mut positions) => {
                    seen.insert(group.name.clone());
                    positions.retain(|position| topics.contains(position.topic.as_str()));
                    readers.groups.extend((group.has_members || !positions.is_empty()).then_some((group, positions)));
                }
                Err(error) => readers.failure = Some(error.context(format_args!("group {:?}", group.name))),
            }
        }
    }
    readers
}

/// The settings that a group of the source has been given and can have here, and those that it cannot.
pub(crate) fn group_settings(settings: &[Setting]) -> (BTreeMap<String, String>, Vec<String>) {
    let mut taken = BTreeMap::new();
    let mut refused = Vec::new();
    for Setting { key, value, .. } in settings.iter().filter(|setting| !setting.is_default) {
        let pairs =
            taken.iter().chain([(key, value)]).map(|(key, value): (&String, &String)| (key.as_str(), value.as_str()));
        match GroupSettings::default().altered(pairs) {
            Ok(_) => _ = taken.insert(key.clone(), value.clone()),
            Err(error) => refused.push(format!("{key}={value} is replaced by its default: {error}")),
        }
    }
    (taken, refused)
}

impl Mirrors {
    pub(crate) async fn ends(&self, metadata: &Metadata, mirror: &Mirror) -> Ends {
        let mut ends = Ends::new();
        for topics in Vec::from_iter(topics_of(metadata, mirror).map(|(topic, _)| topic)).chunks(TOPICS_AT_ONCE) {
            let numbers = Vec::from_iter(topics.iter().map(|topic| Vec::from_iter(topic.ranges.numbers())));
            let asked = Vec::from_iter(
                topics.iter().zip(&numbers).map(|(topic, numbers)| self.reads.end_offsets(topic, numbers)),
            );
            ends.extend(topics.iter().map(|topic| topic.name.clone()).zip(join_all(asked).await));
        }
        ends
    }

    /// Copies all that it can, and then fails if anything is missing. A group's settings go with its first positions.
    pub(crate) async fn copy_positions(
        &self,
        source: &mut Source,
        readers: Readers,
        ends: &Ends,
        copied: &mut Copied,
    ) -> Result<()> {
        let mut outcome = readers.failure.map_or(Ok(()), Err);
        let groups = readers.groups.into_iter().map(|(group, positions)| (group, within(positions, ends)));
        let groups = Vec::from_iter(groups.filter(|(_, positions)| !positions.is_empty()));
        let names = BTreeSet::from_iter(groups.iter().map(|(group, _)| group.name.clone()));
        copied.retain(|name, _| names.contains(name));
        let is_due = |(group, positions): &(Group, Vec<Position>)| {
            copied.get(&group.name).is_none_or(|(earlier, at)| earlier != positions || at.elapsed() > COPY_LIFETIME)
        };
        let changed = Vec::from_iter(groups.into_iter().filter(is_due));
        let new =
            changed.iter().map(|(group, _)| group).filter(|it| it.has_settings() && !copied.contains_key(&it.name));
        let new = Vec::from_iter(new.map(|group| group.name.as_str()));
        for (name, settings) in new.iter().zip(source.settings(None, Resource::Group, &new).await?) {
            // Brokers before Kafka 4.0 have no settings for groups, and refuse the question.
            self.copy_group_settings(name, &settings.unwrap_or_default()).await?;
        }

        let storing = Vec::from_iter(changed.iter().map(|(group, positions)| {
            self.store(
                group,
                positions,
                copied.get(&group.name).is_none_or(|(earlier, _)| has_gone_back(earlier, positions)),
            )
        }));
        let stored: Vec<_> = stream::iter(storing).buffered(GROUPS_AT_ONCE).collect().await;
        for ((group, positions), stored) in changed.into_iter().zip(stored) {
            match stored {
                Ok(()) => _ = copied.insert(group.name, (positions, Instant::now())),
                Err(error) => {
                    outcome = Err(error.context(format_args!("cannot store the positions of group {:?}", group.name)))
                }
            }
        }
        outcome
    }

    /// What has been set here stays.
    async fn copy_group_settings(&self, group: &str, settings: &[Setting]) -> Result<()> {
        let (mut taken, _) = group_settings(settings);
        let own = self.cluster.metadata().group_settings(group).clone();
        taken.retain(|key, _| !own.overrides.contains_key(key));
        if taken.is_empty() { Ok(()) } else { self.cluster.alter_group(group, &taken, false).await }
    }

    async fn store(&self, group: &Group, positions: &[Position], may_go_back: bool) -> Result<()> {
        if group.is_share() {
            return self.store_shared(&group.name, positions, may_go_back).await;
        }
        self.delivery
            .copy_positions(&CopyPositionsRequest { may_go_back, ..self.request_for(&group.name, positions) })
            .await
    }

    fn request_for(&self, group: &str, positions: &[Position]) -> CopyPositionsRequest {
        let metadata = self.cluster.metadata();
        let stored = positions.iter().filter_map(|position| {
            Some(ClassicPosition {
                topic: metadata.topic(&position.topic)?.id.0,
                range: position.partition,
                offset: Some(position.offset.0 as i64),
                metadata: Some(position.metadata.clone()).filter(|text| !text.is_empty()),
                leader_epoch: None,
            })
        });
        CopyPositionsRequest { group: group.to_owned(), positions: stored.collect(), ..Default::default() }
    }

    /// Removes the copies of positions that have been deleted at the source. That a group is missing from a list proves
    /// nothing, so its coordinator there must say so.
    pub(crate) async fn remove_deleted(
        &self,
        source: &mut Source,
        survey: &Survey,
        mirror: &Mirror,
        copied: &Copied,
        ends: &Ends,
    ) -> Result<()> {
        let metadata = self.cluster.metadata();
        let names =
            BTreeMap::from_iter(topics_of(&metadata, mirror).map(|(topic, _)| (topic.id.0, topic.name.as_str())));
        let is_stale = |group: &str, held: &ClassicPosition| {
            let Some(&topic) = names.get(&held.topic).filter(|_| held.leader_epoch == Some(COPIED_EPOCH)) else {
                return false;
            };
            !copied
                .get(group)
                .is_some_and(|(known, _)| known.iter().any(|it| it.partition == held.range && it.topic == topic))
        };
        let groups = self.delivery.list_groups().await?;
        let looks = Vec::from_iter(groups.iter().map(async |group| {
            let request = ClassicPositionsRequest { group: group.name.clone(), all: true, ranges: Vec::new() };
            let held = self.delivery.classic_positions(request).await;
            held.is_ok_and(|held| held.positions.iter().any(|it| is_stale(&group.name, it))).then_some(&group.name)
        }));
        let stale: Vec<_> = stream::iter(looks).buffered(GROUPS_AT_ONCE).collect().await;
        for group in stale.into_iter().flatten() {
            let positions = within(source.find_positions(survey, group).await?, ends);
            let whole_topics = names.keys().copied().collect();
            let removed = self
                .delivery
                .copy_positions(&CopyPositionsRequest { whole_topics, ..self.request_for(group, &positions) })
                .await;
            removed.map_err(|error| error.context(format_args!("group {group:?}")))?;
        }
        Ok(())
    }

    /// What a share group had acknowledged beyond its start is delivered again.
    async fn store_shared(&self, group: &str, positions: &[Position], may_go_back: bool) -> Result<()> {
        for positions in positions.chunk_by(|one, next| one.topic == next.topic) {
            let topic = &positions[0].topic;
            let held = match self.delivery.stored_positions(group, topic).await {
                Err(error) if error.kind() == ErrorKind::UnknownGroup => Vec::new(),
                held => held?,
            };
            let held = BTreeMap::from_iter(held.into_iter().map(|it| (it.number, it.offset)));
            let moved = positions.iter().filter(|it| {
                held.get(&it.partition)
                    .is_none_or(|&held| held < it.offset.0 as i64 || may_go_back && held > it.offset.0 as i64)
            });
            let moved = Vec::from_iter(moved.map(|it| StoredPosition {
                number: it.partition,
                is_partition: false,
                offset: it.offset.0 as i64,
                metadata: None,
                leader_epoch: None,
            }));
            self.delivery.store_positions(group, topic, moved, Some(GroupKind::Share)).await?;
        }
        Ok(())
    }
}

/// Holds each position back to its range's end, and leaves it out while that is not known.
fn within(positions: Vec<Position>, ends: &Ends) -> Vec<Position> {
    let held_back = |position: Position| {
        let end = *ends.get(&position.topic)?.get(position.partition as usize)?.as_ref().ok()?;
        Some(Position { offset: position.offset.min(end), ..position })
    };
    positions.into_iter().filter_map(held_back).collect()
}

/// Whether a group may have been reset at the source between two looks.
fn has_gone_back(earlier: &[Position], now: &[Position]) -> bool {
    let earlier = BTreeMap::from_iter(earlier.iter().map(|it| ((&it.topic, it.partition), it.offset)));
    now.iter().any(|it| earlier.get(&(&it.topic, it.partition)).is_none_or(|&offset| it.offset < offset))
}
