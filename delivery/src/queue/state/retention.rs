//! How queues and retention deal with each other.
//!
//! Promise: age deletes nothing that a queue in use still owes. The leader asks before it deletes, in the topics that
//! queues have announced. What is deleted all the same, by a size limit, by a trim or from an abandoned queue, is
//! counted.

use std::{collections::BTreeSet, time::Duration};

use rangelog_cluster::{Cluster, Metadata};
use rangelog_peer::messages::{OwedRange, OwedReply, OwedRequest};
use rangelog_protocol::{Result, TopicId};
use tokio::time::sleep;

use super::Queue;
use crate::{
    Delivery, GroupKind,
    coordinator::{Group, home_of},
    queue::{QueueIo, account::Account},
    table::Table,
};

/// A queue has abandoned a topic once it has not taken from it for this long, and for the topic's retention.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 86_400);
const ANNOUNCE_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Answers the leader's questions, and follows what retention does, for all of a node's queues.
pub(in crate::queue) fn serve(delivery: &Delivery) {
    delivery.handle(owed);
    delivery.0.runtime.spawn("queue starts", follow_starts(delivery.clone()));
}

/// Starts a task that tells the leader that this queue reads `topic`, as soon as the cluster's format level allows.
pub(super) fn announce(group: Group, io: &QueueIo, topic: TopicId) {
    let cluster = io.cluster.clone();
    io.runtime.spawn("queue announcement", async move { _ = announce_until_heard(&group, &cluster, topic).await });
}

async fn announce_until_heard(group: &Group, cluster: &Cluster, topic: TopicId) -> Result<()> {
    let home = home_of(group.name());
    loop {
        let is_read = group.with_same(|_: &mut Queue, cx| {
            // A queue from before format level 2 has no account, and counts as used when it gets one.
            Account::update(cx, topic, |_| {});
            cx.has_topic(topic)
        })?;
        let metadata = cluster.metadata();
        if !is_read || metadata.queue_homes(topic).any(|known| known == home) {
            return Ok(());
        }
        if metadata.clock_ms().is_none() || cluster.add_queue_home(topic, home).await.is_err() {
            sleep(ANNOUNCE_AGAIN_AFTER).await;
        }
    }
}

async fn owed(delivery: Delivery, request: OwedRequest) -> Result<OwedReply> {
    let metadata = delivery.0.cluster.metadata();
    let floors = delivery.0.coordinator.scan(request.home, |_, table, _| {
        let floors = request.ranges.iter().map(|range| floor(&metadata, table, range));
        (GroupKind::of(table) == Some(GroupKind::Queue)).then(|| Vec::from_iter(floors))
    });
    let mut offsets = vec![u64::MAX; request.ranges.len()];
    for floors in floors.await?.into_iter().flatten() {
        offsets.iter_mut().zip(floors).for_each(|(least, floor)| *least = floor.unwrap_or(u64::MAX).min(*least));
    }
    Ok(OwedReply { offsets })
}

/// The oldest offset that a queue has not finished with, if it is using the range's topic.
fn floor(metadata: &Metadata, table: &Table, &OwedRange { topic, range }: &OwedRange) -> Option<u64> {
    let topic = TopicId(topic);
    let is_used = table.has_topic(topic) && !has_abandoned(metadata, table, topic);
    is_used.then(|| table.position(topic, range).unwrap_or_default().0)
}

fn has_abandoned(metadata: &Metadata, table: &Table, topic: TopicId) -> bool {
    let Some(idle) = Account::of(table, topic).and_then(|account| account.idle(metadata)) else { return false };
    let retention = metadata.topic_by_id(topic).and_then(|topic| topic.settings.age_limit());
    idle > ABANDONED_AFTER && retention.is_some_and(|retention| idle > retention)
}

/// Tells this node's queues when a range is trimmed, so that even an abandoned queue counts what it has lost.
async fn follow_starts(delivery: Delivery) {
    let mut changes = delivery.0.cluster.subscribe();
    let mut seen = changes.borrow_and_update().clone();
    while changes.changed().await.is_ok() {
        let metadata = changes.borrow_and_update().clone();
        let trimmed = trimmed_topics(&seen, &metadata);
        seen = metadata;
        let mut queues = Vec::new();
        if !trimmed.is_empty() {
            delivery.0.coordinator.scan_unsynced(|name, table| {
                let is_queue = GroupKind::of(table) == Some(GroupKind::Queue);
                if is_queue && table.topics().any(|topic| trimmed.contains(&topic)) {
                    queues.push(name.to_owned());
                }
            });
        }
        // If a queue has moved on meanwhile, its new coordinator looks at the starts as it restores it.
        for name in queues {
            if let Ok(group) = delivery.0.coordinator.group(&name).await {
                _ = group.with_same(|queue: &mut Queue, cx| queue.on_trimmed(cx));
            }
        }
    }
}

/// The topics of queues in which a range has lost records between two snapshots.
fn trimmed_topics(before: &Metadata, after: &Metadata) -> BTreeSet<TopicId> {
    let changed = after.changed_ranges(before).into_iter().filter_map(|id| after.range(id));
    let trimmed = changed.filter(|range| range.start > before.range(range.id).map(|it| it.start).unwrap_or_default());
    trimmed.map(|range| range.topic).filter(|&topic| after.queue_homes(topic).next().is_some()).collect()
}
