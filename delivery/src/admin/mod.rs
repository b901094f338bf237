//! What an operator does to groups of any kind: list, describe, reset and delete them, and watch their lag.

mod ages;
mod answers;
mod copies;
mod history;
mod lag;
mod positions;
mod ranking;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub(crate) use ages::Timestamps;
pub(crate) use answers::serve;
pub use copies::COPIED_EPOCH;
use futures::future::{join_all, try_join_all};
pub use history::LagHistory;
pub(crate) use history::NotedLags;
pub use lag::Lag;
pub use positions::{MAX_METADATA_LEN, StoredPosition};
use rangelog_broker::Log;
use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::messages::{
    DeleteGroupRequest, DescribeGroupRequest, GroupOffset, ListGroupsRequest, ResetGroupRequest, ShareStartAt,
};
use rangelog_protocol::{ErrorKind, FormatLevel, Offset, Result, TopicId, transaction::Isolation};
pub use ranking::{MAX_RANKED_GROUPS, Ranking};

use self::lag::{Positions, is_read_by_partition, lag};
use crate::{Delivery, GroupKind, MemberInfo, forward::Route, partitions::position_number};

/// Topics asked for their ends at once. They share their probes.
const QUESTIONS_AT_ONCE: usize = 64;

/// A line in the list of groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSummary {
    /// Its name.
    pub name: String,
    /// Its kind.
    pub kind: GroupKind,
    /// How many members it has.
    pub members: u32,
}

/// A group, as it was at one moment of the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupDescription {
    /// Its kind.
    pub kind: GroupKind,
    /// Its members, those that hold no range too.
    pub members: Vec<MemberInfo>,
    /// Every range of its topics, by topic name and number.
    pub ranges: Vec<GroupRange>,
    /// For a queue or a share group, how many records were deleted before it had finished with them.
    pub skipped: u64,
}

/// Where a group stands in one range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupRange {
    /// The topic's name.
    pub topic: String,
    /// The range's number.
    pub range: u32,
    /// The group's position, if it has one.
    pub committed: Option<Offset>,
    /// Where the range ends, unless it is unavailable.
    pub end: Option<Offset>,
    /// The records between the position, or else the range's start, and its end.
    pub lag: Option<u64>,
    /// The age of the oldest of those records, if [`Delivery::date_lags`] has found it.
    pub lag_time: Option<Duration>,
    unread: Vec<ages::Unread>,
    /// The member that holds it, as an index into the group's members.
    pub holder: Option<usize>,
}

/// A request to move a group's positions in one topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reset {
    /// The group, which must be idle.
    pub group: String,
    /// The topic's name.
    pub topic: String,
    /// Only this range, rather than all.
    pub range: Option<u32>,
    /// Where to.
    pub to: ResetTo,
    /// Only say what would be done.
    pub dry_run: bool,
    /// The kind of group to make if there is none. Without it, the group must exist.
    pub create: Option<GroupKind>,
}

/// An offset in each range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetTo {
    /// The oldest record that is kept.
    Start,
    /// Just after the newest record.
    End,
    /// The first record with this timestamp or a later one.
    Time(i64),
    /// This offset, which must lie within the range.
    Offset(Offset),
}

/// What a reset did, or would do, to one range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResetRange {
    /// The range's number.
    pub range: u32,
    /// The position before, if there was one.
    pub from: Option<Offset>,
    /// The position after.
    pub to: Offset,
}

impl Delivery {
    /// Every group of every kind, by name.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>> {
        let homes = self.homes().await?;
        let lists = homes.map(async |home| self.forward_to(home, &ListGroupsRequest { home }, Route::READ).await);
        let listed = try_join_all(lists).await?.into_iter().flat_map(|reply| reply.groups);
        let groups = listed
            .map(|it| Ok(GroupSummary { kind: GroupKind::from_number(it.kind)?, name: it.name, members: it.members }));
        let mut groups = groups.collect::<Result<Vec<_>>>()?;
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(groups)
    }

    /// A group's members, and its position and lag in every range of its topics.
    pub async fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        let reply = self.forward(group, &DescribeGroupRequest { group: group.to_owned() }, Route::READ).await?;
        let members = Vec::from_iter(reply.members.into_iter().map(|member| {
            let ranges = member.topics.into_iter().map(TopicId).zip(member.ranges).collect();
            MemberInfo { id: member.id, host: member.host, ranges }
        }));
        let held =
            members.iter().enumerate().flat_map(|(index, it)| it.ranges.iter().map(move |&range| (range, index)));
        let holders = BTreeMap::from_iter(held);
        let positions = by_range(reply.positions);

        let kind = GroupKind::from_number(reply.kind)?;
        let metadata = self.fresh_metadata().await;
        // Kafka's clients may hold ranges of a topic in which they have not committed yet.
        let ids = reply.topics.into_iter().map(TopicId).chain(holders.keys().map(|&(topic, _)| topic));
        let mut topics = Vec::from_iter(BTreeSet::from_iter(ids).into_iter().filter_map(|id| metadata.topic_by_id(id)));
        topics.sort_by_key(|topic| &topic.name);
        let mut ranges = Vec::new();
        for topics in topics.chunks(QUESTIONS_AT_ONCE) {
            let described = topics
                .iter()
                .map(|topic| self.describe_ranges(&metadata, topic, kind, positions_in(&positions, topic)));
            for (topic, described) in topics.iter().zip(join_all(described).await) {
                let held = |it: GroupRange| GroupRange { holder: holders.get(&(topic.id, it.range)).copied(), ..it };
                ranges.extend(described.into_iter().map(held));
            }
        }
        Ok(GroupDescription { kind, members, ranges, skipped: reply.skipped })
    }

    async fn describe_ranges(
        &self,
        metadata: &Metadata,
        topic: &Topic,
        kind: GroupKind,
        positions: Positions,
    ) -> Vec<GroupRange> {
        let ends = self.0.reads.end_offsets(topic, &Vec::from_iter(topic.ranges.numbers())).await;
        let ranges = topic.ranges.iter().zip(ends).map(|((range, id), end)| {
            let committed = positions.get(&range).copied();
            let end = end.ok();
            let lag = end.map(|end| lag(metadata, id, committed, end));
            let unread =
                vec![(topic.ranges[range].into(), committed.unwrap_or_default().max(metadata.start_of(topic, range)))];
            GroupRange { topic: topic.name.clone(), range, committed, end, lag, lag_time: None, unread, holder: None }
        });
        let mut ranges = Vec::from_iter(ranges);
        if is_read_by_partition(topic, Some(kind), positions.keys().copied()) {
            self.recount_by_partition(topic, &positions, &mut ranges).await;
        }
        ranges
    }

    /// Kafka's clients have no single offset in a range, so their position is shown as its end less their lag.
    async fn recount_by_partition(&self, topic: &Topic, positions: &Positions, ranges: &mut [GroupRange]) {
        // The probes for `ranges` have advanced the horizons, perhaps into segments that only this metadata has.
        let metadata = self.fresh_metadata().await;
        let Some(topic) = metadata.topic_by_id(topic.id) else { return };
        let untallied = self.0.reads.tally_topic(&metadata, topic).await;
        let inherited = self.inherited(topic, positions).await;
        let mut lags = inherited.map(|it| self.lags_by_partition(&metadata, topic, positions, &it)).unwrap_or_default();
        lags.retain(|&number, _| !untallied.contains(&topic.ranges[number]));
        for described in ranges {
            let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(described.range));
            let mut partitions =
                kin.into_iter().flat_map(|kin| topic.settings.elasticity.partitions.overlapping(kin.span));
            let has_committed = partitions.any(|partition| positions.contains_key(&position_number(topic, partition)));
            let (lag, unread) = lags.remove(&described.range).unzip();
            (described.lag, described.unread) = (described.end.and(lag), unread.unwrap_or_default());
            if has_committed {
                described.committed =
                    described.end.zip(described.lag).map(|(end, lag)| Offset(end.0.saturating_sub(lag)));
            }
        }
    }

    /// Deletes a group that nobody is using, with its positions.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let route = Route { repeatable: false, ..Route::READ };
        self.forward(group, &DeleteGroupRequest { group: group.to_owned() }, route).await.map(drop)
    }

    /// Moves the positions of a group that nobody is using: all that were asked for, or none.
    pub async fn reset_group(&self, reset: Reset) -> Result<Vec<ResetRange>> {
        let Reset { group, topic, range, to, dry_run, create } = reset;
        let metadata = self.fresh_metadata().await;
        if create == Some(GroupKind::Share) {
            metadata.require_level(FormatLevel::TWO, "a share group")?;
        }
        let topic = self.0.topics.get(&topic).await?;
        let ranges = range.map_or_else(|| topic.ranges.numbers().collect(), |range| vec![range]);
        let targets = self.resolve(&metadata, &topic, &ranges, to).await?;

        let position = |(&range, to): (&u32, &Offset)| GroupOffset { topic: topic.id.0, range, offset: to.0 };
        let positions = ranges.iter().zip(&targets).map(position).collect();
        let create = create.filter(|_| !dry_run).map(|kind| kind.stored().into());
        let is_whole = range.is_none();
        let begins_again = ranges.len() == topic.ranges.iter().len() && metadata.format_level() >= FormatLevel::TWO;
        let request = ResetGroupRequest { positions, group, dry_run, is_whole, create, begins_again };
        let route = Route { create: create.is_some(), ..Route::READ };
        let (kind, shown) = self.shown_positions(&request.group, &topic).await.unzip();
        let mut earlier = Positions::new();
        if topic.lineage.is_some() && kind.or(reset.create) == Some(GroupKind::Share) {
            self.reset_by_partition(&request, &topic, to).await?;
        } else {
            earlier = positions_in(&by_range(self.forward(&request.group, &request, route).await?.earlier), &topic);
        }
        earlier.extend(shown.into_iter().flatten());
        let moved = |(range, to)| ResetRange { range, from: earlier.get(&range).copied(), to };
        Ok(ranges.into_iter().zip(targets).map(moved).collect())
    }

    /// A share group has no positions in an elastic topic's ranges, so it is moved in all of the partitions.
    async fn reset_by_partition(&self, request: &ResetGroupRequest, topic: &Topic, to: ResetTo) -> Result<()> {
        if !request.is_whole || matches!(to, ResetTo::Offset(_)) {
            let why =
                "a share group reads an elastic topic by partition; reset all of it to its start, its end or a time";
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        let start =
            |(partition, offset): (u32, Offset)| ShareStartAt { topic: topic.id.0, partition, offset: offset.0 };
        let starts = (0..).zip(self.partition_offsets(topic, to).await?).map(start).collect();
        if request.dry_run { Ok(()) } else { self.move_share_group(&request.group, starts).await }
    }

    /// The kind of a group of Kafka's clients, and where a description shows it in an elastic topic, since it stores no
    /// positions by range.
    async fn shown_positions(&self, group: &str, topic: &Topic) -> Option<(GroupKind, Positions)> {
        topic.lineage.as_ref()?;
        let reply = self.forward(group, &DescribeGroupRequest { group: group.to_owned() }, Route::READ).await.ok()?;
        let kind = GroupKind::from_number(reply.kind).ok().filter(|kind| kind.reads_partitions())?;
        let metadata = self.fresh_metadata().await;
        let Some(topic) = metadata.topic_by_id(topic.id).filter(|_| reply.topics.contains(&topic.id.0)) else {
            return Some((kind, Positions::new()));
        };
        let positions = positions_in(&by_range(reply.positions), topic);
        let ranges = self.describe_ranges(&metadata, topic, kind, positions).await;
        Some((kind, ranges.into_iter().filter_map(|it| Some((it.range, it.committed?))).collect()))
    }

    /// An offset in each of the partitions that Kafka's clients see.
    pub(crate) async fn partition_offsets(&self, topic: &Topic, to: ResetTo) -> Result<Vec<Offset>> {
        let (metadata, reads) = (self.0.cluster.metadata(), &self.0.reads);
        let partitions = Vec::from_iter(0..topic.partition_count());
        if to == ResetTo::Start {
            let start = |&partition: &u32| Log::of_partition(topic, partition).and_then(|log| log.start(&metadata));
            return Ok(partitions.iter().map(|partition| start(partition).unwrap_or_default()).collect());
        }
        if topic.lineage.is_none() {
            return self.resolve(&metadata, topic, &partitions, to).await;
        }
        let ends = reads.visible_partition_ends(topic.id, &partitions, Isolation::Uncommitted).await?;
        let mut offsets = Vec::new();
        for partition in partitions {
            let found = match to {
                ResetTo::Time(time) => reads.partition_record_since(topic.id, partition, time).await?,
                _ => None,
            };
            offsets.push(found.map(|(offset, _)| offset).or(ends.get(partition)).expect("it was asked for"));
        }
        Ok(offsets)
    }

    async fn resolve(&self, metadata: &Metadata, topic: &Topic, ranges: &[u32], to: ResetTo) -> Result<Vec<Offset>> {
        if let ResetTo::Time(timestamp) = to {
            return self.0.reads.offsets_for_time(topic, ranges, timestamp).await;
        }
        let target = |(&range, end): (&u32, Result<Offset>)| match (to, metadata.start_of(topic, range), end?) {
            (ResetTo::Start, start, _) => Ok(start),
            (ResetTo::Offset(offset), start, end) if (start..=end).contains(&offset) => Ok(offset),
            (ResetTo::Offset(offset), start, end) => Err(ErrorKind::OffsetOutOfRange.error(format!(
                "offset {offset} is outside range {range} of topic {}; use {start} to {end}, or name another range",
                topic.name
            ))),
            (_, _, end) => Ok(end),
        };
        ranges.iter().zip(self.0.reads.end_offsets(topic, ranges).await).map(target).collect()
    }

    /// The leader's metadata, or this node's own if there is no leader.
    pub(crate) async fn fresh_metadata(&self) -> Arc<Metadata> {
        let cluster = &self.0.cluster;
        cluster.refresh().await.unwrap_or_else(|_| cluster.metadata())
    }
}

fn by_range(positions: Vec<GroupOffset>) -> BTreeMap<(TopicId, u32), Offset> {
    positions.into_iter().map(|it| ((TopicId(it.topic), it.range), Offset(it.offset))).collect()
}

fn positions_in(positions: &BTreeMap<(TopicId, u32), Offset>, topic: &Topic) -> Positions {
    positions.range((topic.id, 0)..=(topic.id, u32::MAX)).map(|(&(_, number), &offset)| (number, offset)).collect()
}
