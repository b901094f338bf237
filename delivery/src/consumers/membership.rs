//! The coordinator's side of joining, syncing, staying and leaving.

use std::time::Duration;

use rangelog_peer::messages::{
    ClassicHeartbeatReply, ClassicHeartbeatRequest, ClassicJoinReply, ClassicJoinRequest, ClassicLeaveReply,
    ClassicLeaveRequest, ClassicSyncReply, ClassicSyncRequest, ClassicVerdict as Verdict, ConsumerHeartbeatRequest,
    MemberHeartbeat, MemberHeartbeatReply,
};
use rangelog_protocol::{ErrorKind, Result};
use tokio::time::timeout;

use super::{
    Consumers, PARKING, Protocol, Sender, act, conversion, has_room,
    rebalancer::{Promise, at_once, refused_join, refused_sync},
    verdict_of,
};
use crate::{
    Delivery,
    assignment::JOINING_EPOCH,
    coordinator::{Context, Group, Kind},
};

/// A heartbeat must not wait for an election.
const REFRESH_PATIENCE: Duration = Duration::from_millis(500);

pub(super) async fn join(delivery: Delivery, request: ClassicJoinRequest) -> Result<ClassicJoinReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let is_newcomer = request.member.is_empty();
    let promise = act(&group, is_newcomer, |consumers: &mut Consumers, cx| {
        if let Protocol::Incremental(group) = &consumers.protocol
            && !consumers.is_busy()
        {
            let classic = conversion::downgraded(group, cx.now, cx.metadata).expect("no member is in the way");
            consumers.change_over(cx, Protocol::Classic(classic));
            consumers.settle(cx);
        }
        let promise = match &mut consumers.protocol {
            Protocol::Classic(group) => group.join(cx.now, &request, |bytes| has_room(cx, bytes))?,
            Protocol::Incremental(group) => {
                at_once(conversion::join(group, cx.now, &request, cx.metadata, &mut consumers.subscriptions.world(cx))?)
            }
        };
        consumers.settle(cx);
        Ok(promise)
    })?;
    let promise = promise.unwrap_or_else(|verdict| at_once(refused_join(&request.member, verdict)));
    let id = if is_newcomer { &request.fresh_id } else { &request.member };
    Ok(park(&group, promise).await?.unwrap_or_else(|| refused_join(id, Verdict::Undecided)))
}

pub(super) async fn sync(delivery: Delivery, request: ClassicSyncRequest) -> Result<ClassicSyncReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let promise = act(&group, false, |consumers: &mut Consumers, cx| {
        let promise = match &mut consumers.protocol {
            Protocol::Classic(group) => group.sync(cx.now, &request, |bytes| has_room(cx, bytes)),
            Protocol::Incremental(group) => conversion::sync(group, cx.now, &request, cx.metadata).map(at_once),
        };
        consumers.settle(cx);
        promise
    })?;
    let promise = promise.unwrap_or_else(|verdict| at_once(refused_sync(verdict)));
    Ok(park(&group, promise).await?.unwrap_or_else(|| refused_sync(Verdict::Undecided)))
}

pub(super) async fn heartbeat(delivery: Delivery, request: ClassicHeartbeatRequest) -> Result<ClassicHeartbeatReply> {
    let ClassicHeartbeatRequest { group, member, instance, generation } = &request;
    let group = delivery.0.coordinator.group(group).await?;
    let sender = Sender { member, instance: instance.as_deref(), generation: *generation };
    let outcome = act(&group, false, |consumers: &mut Consumers, cx| match &mut consumers.protocol {
        Protocol::Classic(group) => group.heartbeat(cx.now, sender),
        Protocol::Incremental(group) => {
            let outcome = group.classic_heartbeat(cx.now, sender);
            consumers.settle(cx);
            outcome
        }
    });
    Ok(ClassicHeartbeatReply { verdict: verdict_of(&group.answer(outcome).await?) })
}

pub(super) async fn leave(delivery: Delivery, request: ClassicLeaveRequest) -> Result<ClassicLeaveReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let verdicts = act(&group, false, |consumers: &mut Consumers, cx| {
        let outcomes = request.members.iter().map(|who| match &mut consumers.protocol {
            Protocol::Classic(group) => group.leave(cx.now, who, &request.reason),
            Protocol::Incremental(group) => group.classic_leave(who, &request.reason),
        });
        let verdicts = outcomes.map(|outcome| verdict_of(&outcome)).collect();
        consumers.settle(cx);
        Ok(verdicts)
    });
    let verdicts = group.answer(verdicts).await?;
    Ok(ClassicLeaveReply { verdicts: verdicts.unwrap_or_else(|verdict| vec![verdict.into(); request.members.len()]) })
}

pub(super) async fn consumer_heartbeat(
    delivery: Delivery,
    request: ConsumerHeartbeatRequest,
) -> Result<MemberHeartbeatReply> {
    let (group, is_joining) = delivery.group_of_heartbeat(request.heartbeat.as_ref()).await?;
    let outcome = act(&group, is_joining, |consumers: &mut Consumers, cx: &mut Context| {
        let liveness = cx.metadata.group_settings(cx.name()).consumer;
        let mut world = consumers.subscriptions.world(cx);
        let reply = match &mut consumers.protocol {
            Protocol::Incremental(group) => group.heartbeat(cx.now, &request, liveness, &mut world)?,
            Protocol::Classic(_) if !is_joining => return Err(Verdict::UnknownMember),
            Protocol::Classic(classic) => {
                let mut group = conversion::upgraded(classic, cx.now, cx.metadata).ok_or(Verdict::WrongProtocol)?;
                let reply = group.heartbeat(cx.now, &request, liveness, &mut world)?;
                consumers.change_over(cx, Protocol::Incremental(group));
                reply
            }
        };
        consumers.settle(cx);
        Ok(reply)
    });
    Ok(group.answer(outcome).await?.unwrap_or_else(refused_heartbeat))
}

impl Delivery {
    /// The group that a heartbeat is for, and whether it is a join.
    pub(crate) async fn group_of_heartbeat(&self, heartbeat: Option<&MemberHeartbeat>) -> Result<(Group, bool)> {
        let heartbeat = heartbeat.ok_or_else(|| ErrorKind::InvalidArgument.error("the heartbeat names no member"))?;
        let metadata = self.0.cluster.metadata();
        // A topic that was made a moment ago, through another node, would go unread until the next heartbeat.
        if heartbeat.topics.iter().flat_map(|it| &it.names).any(|name| metadata.topic(name).is_none()) {
            _ = timeout(REFRESH_PATIENCE, self.0.cluster.refresh()).await;
        }
        Ok((self.0.coordinator.group(&heartbeat.group).await?, heartbeat.epoch == JOINING_EPOCH))
    }
}

pub(crate) fn refused_heartbeat(verdict: Verdict) -> MemberHeartbeatReply {
    MemberHeartbeatReply { verdict: verdict.into(), ..Default::default() }
}

/// The promised answer once it is safe to give, or `None` if there is none within [`PARKING`].
async fn park<T: Clone>(group: &Group, mut promise: Promise<T>) -> Result<Option<T>> {
    let kept = async { promise.wait_for(Option::is_some).await.map(|answer| answer.clone()) };
    // Only the end of an epoch breaks a promise.
    let answer = timeout(PARKING, kept).await.unwrap_or(Ok(None));
    group.answer(answer.map_err(|_| ErrorKind::OutcomeUnknown.error("the group's coordinator was replaced"))).await
}
