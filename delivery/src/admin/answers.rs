//! The coordinator's side of an operator's requests.

use rangelog_peer::messages::{
    DeleteGroupRequest, DescribeGroupReply, DescribeGroupRequest, Empty, GroupMember, GroupOffset, ListGroupsReply,
    ListGroupsRequest, ListedGroup, ResetGroupReply, ResetGroupRequest,
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId};

use super::{copies::copy, history, ranking::rank};
use crate::{
    Delivery, GroupKind, MemberInfo,
    coordinator::{Context, Kind},
    partitions, queue,
    queue::Queue,
    table::POSITION_BYTES,
};

pub(crate) fn serve(delivery: &Delivery) {
    delivery.handle(list);
    delivery.handle(describe);
    delivery.handle(delete);
    delivery.handle(reset);
    delivery.handle(rank);
    delivery.handle(copy);
    delivery.handle(history::answer);
}

async fn list(delivery: Delivery, request: ListGroupsRequest) -> Result<ListGroupsReply> {
    let metadata = delivery.0.cluster.metadata();
    let groups = delivery.0.coordinator.scan(request.home, |name, table, kind| ListedGroup {
        name: name.to_owned(),
        kind: GroupKind::number_of(table),
        members: kind.members(&metadata).len() as u32,
    });
    Ok(ListGroupsReply { groups: groups.await? })
}

async fn describe(delivery: Delivery, request: DescribeGroupRequest) -> Result<DescribeGroupReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let metadata = delivery.0.cluster.metadata();
    let member = |MemberInfo { id, host, ranges }| {
        let (topics, ranges) = ranges.into_iter().map(|(topic, range)| (topic.0, range)).unzip();
        GroupMember { id, host, topics, ranges }
    };
    let position = |(topic, range, at): (TopicId, u32, Offset)| GroupOffset { topic: topic.0, range, offset: at.0 };
    let description = group.inspect(|table, kind| DescribeGroupReply {
        kind: GroupKind::number_of(table),
        topics: table.topics().map(|topic| topic.0).collect(),
        positions: table.positions().map(position).collect(),
        members: kind.members(&metadata).into_iter().map(member).collect(),
        skipped: queue::skipped(table),
    });
    group.answer(description).await
}

async fn delete(delivery: Delivery, request: DeleteGroupRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let deleted = match group.with_same(Queue::delete).flatten() {
        // An idle group with an empty table is no group.
        Err(error) if error.kind() == ErrorKind::UnknownGroup => group.with_idle(|_, cx| cx.clear()),
        deleted => deleted,
    };
    group.answer(deleted).await.map(|()| Empty {})
}

async fn reset(delivery: Delivery, request: ResetGroupRequest) -> Result<ResetGroupReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    if request.dry_run {
        return group.answer(group.with_any(|cx| check_reset(cx, &request)).flatten()).await;
    }
    let reset = |kind: &mut dyn Kind, cx: &mut Context| -> Result<_> {
        let reply = check_reset(cx, &request)?;
        if let Some(first) = request.positions.first().filter(|_| request.is_whole) {
            partitions::remove(cx, TopicId(first.topic));
        }
        for &GroupOffset { topic, range, offset } in &request.positions {
            cx.overrule_pending(TopicId(topic), range);
            cx.set_position(TopicId(topic), range, Offset(offset));
            kind.on_reset(cx, TopicId(topic), range);
        }
        if let Some(first) = request.positions.first().filter(|_| request.is_whole || request.begins_again) {
            kind.on_topic_reset(cx, TopicId(first.topic), request.begins_again);
        }
        Ok(reply)
    };
    let moved = match (group.with_idle(reset), request.create) {
        (Err(error), Some(kind)) if error.kind() == ErrorKind::UnknownGroup => {
            group.with_kind(GroupKind::from_number(kind)?.stored(), true, reset)
        }
        (moved, _) => moved,
    };
    group.answer(moved.flatten()).await
}

/// The positions that a reset would replace, or why it would be refused even if the group were idle.
fn check_reset(cx: &Context, request: &ResetGroupRequest) -> Result<ResetGroupReply> {
    if request.positions.iter().any(|wanted| cx.is_deleted(TopicId(wanted.topic))) {
        return Err(ErrorKind::UnknownTopic.error("the topic has been deleted"));
    }
    if let Some(topic) = request.positions.first().and_then(|first| cx.metadata.topic_by_id(TopicId(first.topic)))
        && GroupKind::of(cx) == Some(GroupKind::Share)
        && (topic.lineage.is_some() || !cx.has_topic(topic.id) && request.positions.len() < topic.ranges.iter().len())
    {
        let why = format!("share group {:?} has no positions in these ranges; reset the whole topic", cx.name());
        return Err(ErrorKind::Conflict.error(why));
    }
    let earlier = |wanted: &GroupOffset| {
        cx.position(TopicId(wanted.topic), wanted.range).map(|at| GroupOffset { offset: at.0, ..*wanted })
    };
    let earlier = Vec::from_iter(request.positions.iter().filter_map(earlier));
    cx.check_room((request.positions.len() - earlier.len()) * POSITION_BYTES)?;
    if let Some(first) = request.positions.first().filter(|_| !request.is_whole) {
        partitions::check_unused(cx, cx.name(), TopicId(first.topic))?;
    }
    Ok(ResetGroupReply { earlier })
}
