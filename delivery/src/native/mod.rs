//! Native groups, whose coordinator assigns the ranges of a topic to subscriptions.
//!
//! Promise: two members never hold one range. A frontend delivers only under a lease, which it counts from before it
//! asked; the coordinator gives the range to another only once it is released, or the lease has run out as counted from
//! after it was asked. An acknowledgement names its grant, so one from an earlier holder is refused.

mod assign;
mod passes;
mod state;
mod stored;
mod unreported;

use std::time::Duration;

pub(crate) use assign::MemberId;
use rangelog_peer::messages::{
    Empty, Holdings, NativeCommitReply, NativeCommitRequest, NativeHeartbeatRequest, NativeJoinRequest,
    NativeLeaveRequest, NativeSendRequest,
};
use rangelog_protocol::{Error, ErrorKind, Result, TopicId};
pub(crate) use state::Native;
pub(crate) use stored::check;
use tokio::time::timeout;

use crate::{
    Delivery,
    coordinator::{Context, Group},
    partitions, pending,
};

/// How long a member keeps its ranges without word from its frontend. It outlasts a failover of the coordinator.
pub(crate) const LEASE: Duration = Duration::from_secs(10);
/// How long the coordinator keeps a frontend's call when it has no news, and so how often leases are renewed.
pub(crate) const HEARTBEAT_WAIT: Duration = Duration::from_secs(2);

pub(crate) fn member_name(id: MemberId) -> String {
    format!("{id:016x}")
}

pub(crate) fn serve(delivery: &Delivery) {
    delivery.handle(join);
    delivery.handle(heartbeat);
    delivery.handle(commit);
    delivery.handle(leave);
    delivery.handle(send);
}

async fn join(delivery: Delivery, request: NativeJoinRequest) -> Result<Holdings> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    if request.replaces.is_none() && group.inspect(|table, _| table.has_topic(TopicId(request.topic))) != Ok(true) {
        // A group that is new to the topic would take a deletion that this node has yet to hear of for its own loss.
        _ = delivery.0.cluster.refresh().await;
    }
    // Joining would make the group a native one even if it were then refused.
    if let Ok(refusal @ Err(_)) = group.with_any(|cx| partitions::check_unused(cx, cx.name(), TopicId(request.topic))) {
        group.answer(refusal).await?;
    }
    // A subscriber that comes back only to repeat its acknowledgements must not bring back a deleted group.
    let create = request.replaces.is_none();
    let joined = group.with(create, |native: &mut Native, cx| native.join(cx, &request));
    group.answer(joined.flatten()).await
}

async fn heartbeat(delivery: Delivery, request: NativeHeartbeatRequest) -> Result<Holdings> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    pending::check_overdue(&delivery, &group);
    let renewed = as_member(&group, |native, cx| Ok((native.renew(cx, request.member)?, cx.epoch())));
    if let Ok((mut version, epoch)) = renewed
        && epoch == request.epoch
    {
        _ = timeout(HEARTBEAT_WAIT, version.wait_for(|&version| version != request.version)).await;
    }
    group.answer(as_member(&group, |native, cx| native.holdings(cx, request.member))).await
}

async fn commit(delivery: Delivery, request: NativeCommitRequest) -> Result<NativeCommitReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let refused = group.answer(as_member(&group, |native, cx| native.commit(cx, &request))).await?;
    Ok(NativeCommitReply { refused })
}

async fn send(delivery: Delivery, request: NativeSendRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let sent = match request.positions.iter().all(|position| position.grant == 0) {
        true => group.with(true, |native: &mut Native, cx| native.send(cx, request)).flatten(),
        false => as_member(&group, |native, cx| native.send(cx, request)),
    };
    group.answer(sent).await.map(|()| Empty {})
}

async fn leave(delivery: Delivery, request: NativeLeaveRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let left = as_member(&group, |native, cx| {
        native.leave(cx, request.member);
        Ok(Empty {})
    });
    group.answer(left).await
}

/// A member's late request must neither bring back a deleted group, nor take one back from Kafka's clients.
fn as_member<T>(group: &Group, act: impl FnOnce(&mut Native, &mut Context) -> Result<T>) -> Result<T> {
    let is_gone = |error: &Error| error.kind() == ErrorKind::UnknownGroup;
    group.with_same(act).map_err(|error| if is_gone(&error) { state::not_a_member(group.name()) } else { error })?
}
