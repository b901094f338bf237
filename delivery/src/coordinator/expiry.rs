//! Removes groups that have long been idle.
//!
//! Promise: a group goes only when none of its positions leads to a record that is still kept. Idle time is measured
//! by the cluster's clock, which one node's wrong clock cannot move, and is stored, so a failover does not restart it.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use rangelog_broker::ReadPath;
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_protocol::{Offset, Result, TopicId, transaction::Isolation};

use super::{changelog::Tables, epoch::Epoch};
use crate::{
    partitions::{committed, position_number},
    table::Table,
};

/// Kafka's `offsets.retention.minutes`.
const MIN_IDLE: Duration = Duration::from_secs(7 * 86_400);

/// How far the cluster's clock advances between two looks at all the groups of a range.
const INTERVAL_MS: i64 = 60_000;
/// How much too early a stored idle time can be. It is rounded down to a minute, and the clock may lag by one.
const STAMP_ERROR: Duration = Duration::from_secs(120);

/// The ends of topics' ranges and elastic partitions, by the numbers that positions in them are kept under. A topic has
/// none if any of them could not be confirmed.
type Ends = BTreeMap<TopicId, Option<BTreeMap<u32, Offset>>>;

pub(super) async fn run(epoch: &Arc<Epoch>, reads: &ReadPath) -> Result<Infallible> {
    let mut changes = epoch.cluster.subscribe();
    loop {
        // Any time is later than `None`, so the first look after an upgrade comes at once.
        let next = changes.borrow().clock_ms().map(|now| now + INTERVAL_MS);
        let is_due = |metadata: &Arc<Metadata>| metadata.clock_ms().is_some() && metadata.clock_ms() >= next;
        changes.wait_for(is_due).await.map(drop).expect("the cluster outlives every epoch");
        expire_all(epoch, reads).await?;
    }
}

async fn expire_all(epoch: &Arc<Epoch>, reads: &ReadPath) -> Result<()> {
    let mut after = Arc::default();
    let mut ends = Ends::new();
    let empty_retention = epoch.kinds.empty_retention();
    loop {
        let mut overdue = Vec::new();
        let mut unasked = Vec::new();
        let has_more = epoch.step(&mut after, |shard, env, name| {
            let Some(table) = shard.groups.table(name) else { return };
            if table.idle_since_ms().is_none() {
                // It is in use, or it came to rest before the upgrade, and its idle time starts now.
                shard.start_idle_time(env, name);
            } else if is_overdue(&table, env.metadata, empty_retention) {
                unasked.extend(table.topics().filter(|topic| !ends.contains_key(topic)));
                overdue.push(name.clone());
            }
        })?;
        // A topic's retention may just have been raised. Without fresh metadata, nothing expires this time.
        if !unasked.is_empty() && ask_ends(&epoch.cluster, reads, unasked, &mut ends).await.is_err() {
            return Ok(());
        }
        epoch.act(|shard, env| {
            for name in overdue {
                // It may have been used meanwhile.
                let has_expired = |table: &Table| {
                    is_overdue(table, env.metadata, empty_retention) && is_spent(table, env.metadata, &ends)
                };
                if shard.groups.table(&name).is_some_and(|table| has_expired(&table)) {
                    tracing::debug!(group = ?name, "removing an idle group");
                    shard.expire(env, &name);
                }
            }
            Ok(())
        })?;
        if !has_more {
            return Ok(());
        }
        epoch.pause().await?;
    }
}

async fn ask_ends(cluster: &Cluster, reads: &ReadPath, topics: Vec<TopicId>, ends: &mut Ends) -> Result<()> {
    let metadata = cluster.refresh().await?;
    for topic in topics.into_iter().filter_map(|topic| metadata.topic_by_id(topic)) {
        if let Entry::Vacant(unknown) = ends.entry(topic.id) {
            unknown.insert(ends_of(reads, topic).await.ok());
        }
    }
    Ok(())
}

async fn ends_of(reads: &ReadPath, topic: &Topic) -> Result<BTreeMap<u32, Offset>> {
    let mut ends = reads.ends_by_number(topic, &Vec::from_iter(topic.ranges.numbers()), Isolation::Uncommitted).await?;
    if topic.lineage.is_some() {
        let partitions = Vec::from_iter(0..topic.settings.elasticity.partitions.count());
        let found = reads.partition_ends(topic.id, &partitions).await?;
        ends.extend(found.iter().map(|(partition, end)| (position_number(topic, partition), end)));
    }
    Ok(ends)
}

/// Whether the group has been idle for seven days and for the retention of each of its topics.
fn is_overdue(table: &Table, metadata: &Metadata, empty_retention: Duration) -> bool {
    let Some((since, now)) = table.idle_since_ms().zip(metadata.clock_ms()) else { return false };
    let idle = Duration::from_millis(now.saturating_sub(since).try_into().unwrap_or(0));
    if table.topics().next().is_none() {
        return idle >= empty_retention && table.pending_in().next().is_none();
    }
    let is_outlasted = |topic| {
        let retention = metadata.topic_by_id(topic).and_then(|topic| topic.settings.age_limit());
        retention.is_some_and(|retention| idle.saturating_sub(STAMP_ERROR) >= retention.max(MIN_IDLE))
    };
    table.topics().all(is_outlasted)
}

/// Whether no position of the group is of use any more. Records outlast their retention until their whole segment has,
/// or while a queue still owes them, and a quiet topic may have had new ones.
fn is_spent(table: &Table, metadata: &Metadata, ends: &Ends) -> bool {
    let is_spent_in = |topic: &Topic, ends: &BTreeMap<u32, Offset>| {
        let is_spent_in_partition = |(partition, position)| {
            let log = metadata.partition_log(topic.id, partition);
            let end = ends.get(&position_number(topic, partition));
            log.zip(end).is_some_and(|(log, &end)| position < log.floor() || log.start() >= end)
        };
        let is_spent_in_range = |range| {
            let position = table.position(topic.id, range);
            ends.get(&range).is_some_and(|&end| !is_usable(position, metadata.start_of(topic, range), end))
        };
        let mut partitions = committed(table, topic.id).peekable();
        // Kafka's clients go on from a group's positions in ranges, if it has any.
        let has_ranges =
            partitions.peek().is_none() || topic.ranges.numbers().any(|it| table.position(topic.id, it).is_some());
        partitions.all(is_spent_in_partition) && (!has_ranges || topic.ranges.numbers().all(is_spent_in_range))
    };
    table.topics().all(|id| match (metadata.topic_by_id(id), ends.get(&id)) {
        (Some(topic), Some(Some(ends))) => is_spent_in(topic, ends),
        _ => false,
    })
}

/// Whether a position lies among the kept records, and so says which of them were read. A group with no position in a
/// range may have come to it from its parents, and then stands at 0.
fn is_usable(position: Option<Offset>, start: Offset, end: Offset) -> bool {
    start < end && (start..=end).contains(&position.unwrap_or_default())
}
