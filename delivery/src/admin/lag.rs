//! Counts the records that a group has yet to read.
//!
//! In an elastic topic, Kafka's clients stand at an offset in each partition. A range's lag is then what its partitions
//! have in it past those offsets, so the lags add up to what Kafka's own tools show, unless there are gaps: those tools
//! count offsets.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use rangelog_broker::Log;
use rangelog_cluster::{Holding, Metadata, PartitionLog, Range, SealedSegment, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{
    Offset, Result,
    elastic::{Kin, PartitionOffsets},
};
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout_at},
};

use super::ages::Unread;
use crate::{
    Delivery, GroupKind,
    partitions::{inherited_positions, partition_of, position_number},
    table::Table,
};

/// How long the lags of many groups wait for fresh tallies of their partitions. After that, the last known are used.
const PATIENCE: Duration = Duration::from_secs(2);
const COUNTS_AT_ONCE: usize = 16;

/// How far a group is behind in one topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lag {
    /// The group's name.
    pub group: String,
    /// The topic's name.
    pub topic: String,
    /// The sum over its ranges.
    pub records: u64,
    /// The age of the oldest of those records, if that is known.
    pub time: Option<Duration>,
}

/// A group's positions in one topic, by the numbers that it keeps them under.
pub(super) type Positions = BTreeMap<u32, Offset>;

/// A group's lag in one topic, as far as a look at its table tells.
pub(super) enum Estimate {
    Records(u64),
    /// The group has these positions, and Kafka's clients read from them by partition.
    ByPartition(Positions),
}

/// A group's positions in one topic, and how it reads from them.
pub(super) enum Standing {
    ByRange(Positions),
    ByPartition(Positions),
}

/// Where a group stands in one partition, and where that ends.
#[derive(Clone, Copy)]
struct InPartition<'a> {
    log: PartitionLog<'a>,
    position: Offset,
    end: Offset,
}

impl Delivery {
    /// The `count` largest lags of the groups that this node coordinates, among the groups and topics that `is_wanted`.
    /// They are by its horizons, and may be a little low.
    pub async fn lags(&self, count: usize, is_wanted: impl Fn(&str, &str) -> bool) -> Vec<Lag> {
        let largest = self.largest_lags(count, is_wanted).await;
        let metadata = self.0.cluster.metadata();
        let deadline = Instant::now() + PATIENCE;
        let unread = Vec::from_iter(
            largest.iter().map(|(lag, standing)| timeout_at(deadline, self.unread_of(&metadata, lag, standing))),
        );
        let unread: Vec<_> =
            stream::iter(unread).buffered(COUNTS_AT_ONCE).map(|unread| unread.ok().flatten()).collect().await;
        let ages = self.greatest_ages(unread.iter().map(|it| it.clone().unwrap_or_default()).collect()).await;
        largest
            .into_iter()
            .zip(unread)
            .zip(ages)
            .map(|(((lag, _), unread), age)| Lag { time: unread.and(age), ..lag })
            .collect()
    }

    /// As [`Delivery::lags`], without their times.
    pub(super) async fn largest_lags(
        &self,
        count: usize,
        is_wanted: impl Fn(&str, &str) -> bool,
    ) -> Vec<(Lag, Standing)> {
        let metadata = self.0.cluster.metadata();
        let mut estimates = Vec::new();
        self.0.coordinator.scan_unsynced(|group, table| {
            for (topic, estimate) in self.estimates(&metadata, table).filter(|(topic, _)| is_wanted(group, &topic.name))
            {
                let standing = match &estimate {
                    Estimate::Records(0) => Standing::ByRange(Positions::new()),
                    Estimate::Records(_) => Standing::ByRange(positions_of(table, topic).collect()),
                    Estimate::ByPartition(positions) => Standing::ByPartition(positions.clone()),
                };
                estimates.push(((group.to_owned(), standing), topic.clone(), estimate));
            }
        });
        let mut lags = self.settle_estimates(&metadata, estimates).await;
        lags.sort_by_key(|&(.., records)| Reverse(records));
        let lags = lags.into_iter().take(count);
        lags.map(|((group, standing), topic, records)| {
            (Lag { group, topic: topic.name.clone(), records, time: None }, standing)
        })
        .collect()
    }

    /// Where a group's unread records begin, in each range or partition that has any.
    async fn unread_of(&self, metadata: &Metadata, of: &Lag, standing: &Standing) -> Option<Vec<Unread>> {
        let Some(topic) = metadata.topic(&of.topic).filter(|_| of.records > 0) else { return Some(Vec::new()) };
        let end = |id| self.0.reads.horizons.get(id).unwrap_or_default().commit;
        Some(match standing {
            Standing::ByRange(positions) => {
                let ranges = topic.ranges.iter().map(|(number, id)| (number, id, positions.get(&number).copied()));
                let behind = ranges.filter(|&(_, id, position)| lag(metadata, id, position, end(id)) > 0);
                behind
                    .map(|(number, id, position)| {
                        (id.into(), position.unwrap_or_default().max(metadata.start_of(topic, number)))
                    })
                    .collect()
            }
            Standing::ByPartition(positions) => {
                let readers = self.readers(metadata, topic, positions, &self.inherited(topic, positions).await.ok()?);
                readers.iter().filter_map(|reader| reader.unread_from(topic, Offset(0))).collect()
            }
        })
    }

    /// One group's lag in each of its topics, by this node's horizons.
    pub(super) fn estimates<'a>(
        &'a self,
        metadata: &'a Metadata,
        table: &'a Table,
    ) -> impl Iterator<Item = (&'a Arc<Topic>, Estimate)> {
        let horizons = &self.0.reads.horizons;
        table.topics().filter_map(|topic| metadata.topic_by_id(topic)).map(move |topic| {
            let position = |number| table.position(topic.id, number);
            let positions = || positions_of(table, topic);
            if is_read_by_partition(topic, GroupKind::of(table), positions().map(|(number, _)| number)) {
                return (topic, Estimate::ByPartition(positions().collect()));
            }
            let ranges = topic
                .ranges
                .iter()
                .map(|(range, id)| lag(metadata, id, position(range), horizons.get(id).unwrap_or_default().commit));
            (topic, Estimate::Records(ranges.sum()))
        })
    }

    /// Turns estimates into numbers of records.
    pub(super) async fn settle_estimates<T: Send>(
        &self,
        metadata: &Metadata,
        estimates: Vec<(T, Arc<Topic>, Estimate)>,
    ) -> Vec<(T, Arc<Topic>, u64)> {
        let deadline = Instant::now() + PATIENCE;
        // The groups of a topic share one tally of it.
        let tallies = &BTreeMap::from_iter(estimates.iter().map(|(_, topic, _)| (topic.id, OnceCell::new())));
        let settle = |(whose, topic, estimate): (T, Arc<Topic>, Estimate)| async move {
            let records = match estimate {
                Estimate::Records(records) => records,
                Estimate::ByPartition(positions) => {
                    let tally = || timeout_at(deadline, self.0.reads.tally_topic(metadata, &topic));
                    _ = tallies[&topic.id].get_or_init(tally).await;
                    let inherited = timeout_at(deadline, self.inherited(&topic, &positions)).await;
                    let inherited = inherited.ok().and_then(Result::ok).unwrap_or_default();
                    self.lags_by_partition(metadata, &topic, &positions, &inherited)
                        .into_values()
                        .map(|(lag, _)| lag)
                        .sum()
                }
            };
            (whose, topic, records)
        };
        stream::iter(estimates).map(settle).buffered(COUNTS_AT_ONCE).collect().await
    }

    /// Where a group stands in the partitions in which it has no position by partition.
    pub(super) async fn inherited(&self, topic: &Topic, positions: &Positions) -> Result<PartitionOffsets> {
        let partitions = 0..topic.settings.elasticity.partitions.count();
        let others = partitions.filter(|&partition| !positions.contains_key(&position_number(topic, partition)));
        let position = |range| positions.get(&range).copied();
        inherited_positions(&self.0.reads, &self.0.cluster.metadata(), topic, others, position).await
    }

    fn readers<'a>(
        &self,
        metadata: &'a Metadata,
        topic: &Topic,
        positions: &Positions,
        inherited: &PartitionOffsets,
    ) -> Vec<InPartition<'a>> {
        let partitions = 0..topic.settings.elasticity.partitions.count();
        let logs = partitions.filter_map(|partition| metadata.partition_log(topic.id, partition));
        Vec::from_iter(logs.map(|log| {
            let own = positions.get(&position_number(topic, log.number())).copied();
            let position = own.or(inherited.get(log.number())).unwrap_or_default().max(log.floor());
            InPartition { log, position: log.past_last_gap(position), end: self.0.reads.known_partition_end(log) }
        }))
    }

    /// The lag in each range of an elastic topic as of the latest tallies, and where it begins, for a group with
    /// positions in its partitions.
    pub(super) fn lags_by_partition(
        &self,
        metadata: &Metadata,
        topic: &Topic,
        positions: &Positions,
        inherited: &PartitionOffsets,
    ) -> BTreeMap<u32, (u64, Vec<Unread>)> {
        let partitions = topic.settings.elasticity.partitions;
        let readers = self.readers(metadata, topic, positions, inherited);
        let lag_in = |(number, kin): (u32, &Kin)| {
            let range = metadata.range_of(topic, number)?;
            let readers = Vec::from_iter(partitions.overlapping(kin.span).map(|partition| readers[partition as usize]));
            let beginnings = readers.iter().filter_map(|reader| {
                let first = range.sealed.first().map(|sealed| reader.log.bounds_in(kin, sealed).start);
                reader.unread_from(topic, first.or_else(|| Some(reader.log.base_in(kin, range.active.as_ref()?)))?)
            });
            Some((number, (unread(range, kin, &readers, metadata.may_have_gaps(topic)), beginnings.collect())))
        };
        topic.lineage.iter().flat_map(|lineage| lineage.iter()).filter_map(lag_in).collect()
    }
}

impl InPartition<'_> {
    fn unread_from(&self, topic: &Topic, least: Offset) -> Option<Unread> {
        let from = self.position.max(least).max(self.log.start());
        (from < self.end).then(|| (Log::Partition(topic.id, self.log.number()), from))
    }
}

fn positions_of(table: &Table, topic: &Topic) -> impl Iterator<Item = (u32, Offset)> {
    table.positions_from(topic.id, 0).filter_map(|number| Some((number, table.position(topic.id, number)?)))
}

/// Whether the topic is elastic, and Kafka's clients read it for a group that has positions under these numbers.
pub(super) fn is_read_by_partition(
    topic: &Topic,
    kind: Option<GroupKind>,
    mut numbers: impl Iterator<Item = u32>,
) -> bool {
    topic.lineage.is_some()
        && (kind.is_some_and(GroupKind::reads_partitions) || numbers.any(|it| partition_of(it).is_some()))
}

/// Records that retention or compaction has removed are not waiting for anybody.
pub(super) fn lag(metadata: &Metadata, range: RangeId, committed: Option<Offset>, end: Offset) -> u64 {
    metadata.range(range).map_or(0, |range| metadata.records_from(range, committed.unwrap_or_default(), end))
}

/// The records of a range that lie past the positions in its partitions. Unlabelled segments come before the others.
fn unread(range: &Range, kin: &Kin, readers: &[InPartition], may_have_gaps: bool) -> u64 {
    let start = range.start + kin.shift;
    let unlabelled = range.sealed.iter().take_while(|sealed| !sealed.is_labelled);
    let unlabelled = unlabelled.map(|sealed| unread_unlabelled(sealed, kin, start, readers));

    let first_labelled = range.sealed.after(|sealed| !sealed.is_labelled).next();
    let rest = readers.iter().filter_map(|&InPartition { log, position, end }| {
        let active = range.active.as_ref().map(|active| log.base_in(kin, active)..end);
        let sealed = first_labelled.zip(range.sealed.last());
        let sealed = sealed.map(|(first, last)| log.bounds_in(kin, first).start..log.bounds_in(kin, last).end);
        let from = sealed.as_ref().or(active.as_ref())?.start;
        let offsets = active.or(sealed)?.end.0.saturating_sub(position.max(from).0);
        Some(offsets.saturating_sub(if may_have_gaps { removed_after(range, kin, log, position) } else { 0 }))
    });
    // In an active segment without labels, all partitions share one series of offsets.
    let is_shared = range.active.as_ref().is_some_and(|active| active.partition_bases.is_none());
    unlabelled.sum::<u64>() + if is_shared { rest.max().unwrap_or(0) } else { rest.sum() }
}

/// How many of a partition's offsets from `position` on are known to have no record, in a range's labelled segments.
fn removed_after(range: &Range, kin: &Kin, log: PartitionLog, position: Offset) -> u64 {
    let later = range.sealed.after(|sealed| !sealed.is_labelled || log.bounds_in(kin, sealed).end <= position);
    let removed = |holding: Holding| {
        let from = holding.first.max(position);
        holding.end.0.saturating_sub(from.0) - records_from(holding, from)
    };
    later.map(|sealed| removed(log.holding_in(kin, sealed))).sum()
}

fn records_from(holding: Holding, from: Offset) -> u64 {
    holding.records.min(holding.records_end.0.saturating_sub(from.0))
}

/// The unread records of a segment without labels. The count is never low. It is exact after the segment's census,
/// unless a position lies among its partition's records in this segment.
fn unread_unlabelled(sealed: &SealedSegment, kin: &Kin, start: Offset, readers: &[InPartition]) -> u64 {
    let mut records = 0;
    let mut earliest = sealed.end + kin.shift;
    for InPartition { log, position, .. } in readers {
        let holding = log.holding_in(kin, sealed);
        let from = start.max(holding.first).max(*position);
        if from < holding.records_end {
            records += records_from(holding, from);
            earliest = earliest.min(from);
        }
    }
    records.min(sealed.end.0 + kin.shift - earliest.0).min(sealed.records())
}
