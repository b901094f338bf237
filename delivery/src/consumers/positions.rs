//! The coordinator's side of committing, reading and removing positions for Kafka's clients.

use std::collections::BTreeSet;

use rangelog_peer::messages::{
    ClassicChangeReply, ClassicCommitRequest, ClassicPosition, ClassicPositionsReply, ClassicPositionsRequest,
    ClassicRange, ClassicRemoveRequest, ClassicVerdict as Verdict, PendingIn,
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId};
use rangelog_runtime::Sabotage;

use super::{Consumers, Protocol, Sender, act, has_room, verdict_of};
use crate::{
    Delivery, GroupKind,
    coordinator::{Context, Kind},
    partitions,
    pending::{self, TRANSACTION_BYTES},
    table::{Commit, POSITION_BYTES, Table},
};

/// The topics that a change left alone.
type Refused = BTreeSet<u64>;

pub(super) async fn commit(delivery: Delivery, request: ClassicCommitRequest) -> Result<ClassicChangeReply> {
    let ClassicCommitRequest { group, member, instance, generation, positions, pending_in } = request;
    let group = delivery.0.coordinator.group(&group).await?;
    let outcome = act(&group, generation < 0, |consumers: &mut Consumers, cx| {
        let sender = Sender { member: &member, instance: instance.as_deref(), generation };
        let partition =
            |it: &ClassicPosition| (TopicId(it.topic), partitions::partition_of(it.range).unwrap_or(it.range));
        match (&mut consumers.protocol, &pending_in) {
            (_, Some(_)) if sender.is_anonymous() || cx.runtime.sabotaged(Sabotage::AcceptOldGeneration) => {}
            (Protocol::Classic(group), None) => group.allow_commit(cx.now, sender)?,
            (Protocol::Classic(group), Some(_)) => group.allow_pending(sender)?,
            (Protocol::Incremental(group), _) => group.allow_commit(sender, positions.iter().map(partition))?,
        }
        let refused = match pending_in {
            None => Ok(write(cx, positions)?),
            Some(pending_in) => write_pending(cx, pending_in, positions)?,
        };
        // `settle` looks at every member, and after a commit it has work only in a group that has none.
        if !consumers.is_busy() {
            consumers.settle(cx);
        }
        Ok(refused)
    });
    let is_share = || group.inspect(|table, _| GroupKind::of(table) == Some(GroupKind::Share)).unwrap_or(false);
    // As in Kafka, a share group is no consumer group at all, and not one that is in use.
    let outcome = outcome.map(|verdict| verdict.map_err(|it| if is_share() { Verdict::UnknownGroup } else { it }));
    // The group's refusal is a verdict. A transaction's may pass, so it is an error on which the client asks again.
    let outcome =
        outcome.and_then(|verdict| verdict.map_or_else(|verdict| Ok(Err(verdict)), |written| written.map(Ok)));
    group.answer(outcome).await.map(reply)
}

/// A group that is full can still move the positions that it has.
fn write(cx: &mut Context, positions: Vec<ClassicPosition>) -> Result<Refused, Verdict> {
    let size = |metadata: &Option<String>| POSITION_BYTES + metadata.as_ref().map_or(0, String::len);
    let growth = |new: &ClassicPosition| {
        size(&new.metadata).saturating_sub(cx.commit(TopicId(new.topic), new.range).map_or(0, |it| size(&it.metadata)))
    };
    let growth = positions.iter().map(growth).sum();
    if growth > 0 && !has_room(cx, growth) {
        return Err(Verdict::Full);
    }
    let mut deleted = Refused::new();
    let mut removed = Vec::new();
    for ClassicPosition { topic, range, offset, metadata, leader_epoch } in positions {
        cx.overrule_pending(TopicId(topic), range);
        match offset {
            _ if cx.is_deleted(TopicId(topic)) => _ = deleted.insert(topic),
            Some(offset) => cx.set_commit(TopicId(topic), range, &Commit { offset, metadata, leader_epoch }),
            None => removed.push(ClassicRange { topic, range }),
        }
    }
    forget(cx, &removed);
    Ok(deleted)
}

fn write_pending(
    cx: &mut Context,
    pending_in: PendingIn,
    positions: Vec<ClassicPosition>,
) -> Result<Result<Refused>, Verdict> {
    let size = |position: &ClassicPosition| POSITION_BYTES + position.metadata.as_ref().map_or(0, String::len);
    if !has_room(cx, TRANSACTION_BYTES + positions.iter().map(size).sum::<usize>()) {
        return Err(Verdict::Full);
    }
    let (producer, transaction) = pending::parts_of(pending_in);
    Ok(cx.open_transaction(producer, &transaction).map(|()| {
        let (deleted, kept): (Vec<_>, Vec<_>) = positions.into_iter().partition(|it| cx.is_deleted(TopicId(it.topic)));
        for ClassicPosition { topic, range, offset, metadata, leader_epoch } in kept {
            cx.set_pending(
                producer,
                TopicId(topic),
                range,
                &Commit { offset: offset.unwrap_or(-1), metadata, leader_epoch },
            );
        }
        deleted.into_iter().map(|position| position.topic).collect()
    }))
}

pub(super) async fn remove(delivery: Delivery, request: ClassicRemoveRequest) -> Result<ClassicChangeReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let outcome = match act(&group, false, |consumers, cx| remove_unread(consumers, cx, &request.ranges))? {
        // It may be a native group, which stays one.
        Err(Verdict::UnknownGroup) => group.with_idle(|_, cx| {
            if GroupKind::of(cx).is_some_and(GroupKind::leases_records) {
                return Err(Verdict::UnknownGroup);
            }
            forget(cx, &request.ranges);
            Ok(Refused::new())
        }),
        outcome => Ok(outcome),
    };
    let outcome = outcome.or_else(|error| match error.kind() {
        ErrorKind::Conflict => Ok(Err(Verdict::InUse)),
        _ => Err(error),
    });
    group.answer(outcome).await.map(reply)
}

fn remove_unread(consumers: &mut Consumers, cx: &mut Context, ranges: &[ClassicRange]) -> Result<Refused, Verdict> {
    if consumers.is_busy() && !consumers.has_consumers() {
        return Err(Verdict::InUse);
    }
    let in_use = consumers.topics_in_use(cx);
    let is_read = |range: &&ClassicRange| match (&in_use, cx.metadata.topic_by_id(TopicId(range.topic))) {
        (Some(in_use), Some(topic)) => in_use.contains(&topic.id),
        _ => consumers.is_busy(),
    };
    let (read, unread): (Vec<ClassicRange>, Vec<_>) = ranges.iter().partition(is_read);
    forget(cx, &unread);
    consumers.settle(cx);
    Ok(read.iter().map(|range| range.topic).collect())
}

/// Removes positions, and each topic that is then left without any.
fn forget(table: &mut Table, ranges: &[ClassicRange]) {
    if ranges.is_empty() {
        return;
    }
    ranges.iter().for_each(|it| table.remove_position(TopicId(it.topic), it.range));
    let mut emptied = BTreeSet::from_iter(ranges.iter().map(|it| TopicId(it.topic)));
    table.commits().for_each(|(topic, ..)| _ = emptied.remove(&topic));
    emptied.into_iter().for_each(|topic| table.remove_topic(topic));
}

pub(super) async fn read(delivery: Delivery, request: ClassicPositionsRequest) -> Result<ClassicPositionsReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let wanted = BTreeSet::from_iter(request.ranges.iter().map(|it| (TopicId(it.topic), it.range)));
    let metadata = delivery.0.cluster.metadata();
    let positions_in = |table: &Table| {
        if request.all {
            // An idle group is not visited as its topics change, so it may not have moved on from a removed range yet.
            let successors = table.topics().filter_map(|topic| metadata.topic_by_id(topic)).flat_map(|topic| {
                let implied = |at: Offset| Commit { offset: at.0 as i64, ..Commit::default() };
                let successors = partitions::successors(table, &metadata, topic);
                successors.into_iter().map(move |(range, at)| (topic.id, range, implied(at)))
            });
            let mut all = Vec::from_iter(table.commits().chain(successors).map(to_wire));
            all.sort_by_key(|position| (position.topic, position.range));
            return all;
        }
        let found = wanted.iter().filter_map(|&(topic, range)| Some((topic, range, table.commit(topic, range)?)));
        found.map(to_wire).collect()
    };
    let reply = group.inspect(|table, _| {
        let pending = table.pending_ranges().map(|(topic, range)| ClassicRange { topic: topic.0, range });
        ClassicPositionsReply { positions: positions_in(table), pending: pending.collect() }
    });
    pending::check_overdue(&delivery, &group);
    group.answer(reply).await
}

fn to_wire((topic, range, Commit { offset, metadata, leader_epoch }): (TopicId, u32, Commit)) -> ClassicPosition {
    ClassicPosition { topic: topic.0, range, offset: Some(offset), metadata, leader_epoch }
}

fn reply(outcome: Result<Refused, Verdict>) -> ClassicChangeReply {
    ClassicChangeReply { verdict: verdict_of(&outcome), refused_topics: outcome.into_iter().flatten().collect() }
}
