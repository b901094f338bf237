//! The coordinator's side of joining, syncing, staying and leaving.

use rangelog_peer::messages::{
    ClassicHeartbeatReply, ClassicHeartbeatRequest, ClassicJoinReply, ClassicJoinRequest, ClassicLeaveReply,
    ClassicLeaveRequest, ClassicSyncReply, ClassicSyncRequest, ClassicVerdict as Verdict,
};
use rangelog_protocol::{ErrorKind, Result};
use tokio::time::timeout;

use super::{
    PARKING, act, has_room,
    rebalancer::{Promise, Sender, at_once, refused_join, refused_sync},
    verdict_of,
};
use crate::{Delivery, coordinator::Group};

pub(super) async fn join(delivery: Delivery, request: ClassicJoinRequest) -> Result<ClassicJoinReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let is_newcomer = request.member.is_empty();
    let promise = act(&group, is_newcomer, |classic, cx| {
        let promise = classic.rebalancer.join(cx.now, &request, |bytes| has_room(cx, bytes))?;
        classic.settle(cx);
        Ok(promise)
    })?;
    let promise = promise.unwrap_or_else(|verdict| at_once(refused_join(&request.member, verdict)));
    let id = if is_newcomer { &request.fresh_id } else { &request.member };
    Ok(park(&group, promise).await?.unwrap_or_else(|| refused_join(id, Verdict::Undecided)))
}

pub(super) async fn sync(delivery: Delivery, request: ClassicSyncRequest) -> Result<ClassicSyncReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let promise = act(&group, false, |classic, cx| {
        let promise = classic.rebalancer.sync(cx.now, &request, |bytes| has_room(cx, bytes));
        classic.settle(cx);
        promise
    })?;
    let promise = promise.unwrap_or_else(|verdict| at_once(refused_sync(verdict)));
    Ok(park(&group, promise).await?.unwrap_or_else(|| refused_sync(Verdict::Undecided)))
}

pub(super) async fn heartbeat(delivery: Delivery, request: ClassicHeartbeatRequest) -> Result<ClassicHeartbeatReply> {
    let ClassicHeartbeatRequest { group, member, instance, generation } = &request;
    let group = delivery.0.coordinator.group(group).await?;
    let sender = Sender { member, instance: instance.as_deref(), generation: *generation };
    let outcome = group.answer(act(&group, false, |classic, cx| classic.rebalancer.heartbeat(cx.now, sender))).await?;
    Ok(ClassicHeartbeatReply { verdict: verdict_of(&outcome) })
}

pub(super) async fn leave(delivery: Delivery, request: ClassicLeaveRequest) -> Result<ClassicLeaveReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let verdicts = act(&group, false, |classic, cx| {
        let outcomes = request.members.iter().map(|who| classic.rebalancer.leave(cx.now, who, &request.reason));
        let verdicts = outcomes.map(|outcome| verdict_of(&outcome)).collect();
        classic.settle(cx);
        Ok(verdicts)
    });
    let verdicts = group.answer(verdicts).await?;
    Ok(ClassicLeaveReply { verdicts: verdicts.unwrap_or_else(|verdict| vec![verdict.into(); request.members.len()]) })
}

/// The promised answer once it is safe to give, or `None` if there is none within [`PARKING`].
async fn park<T: Clone>(group: &Group, mut promise: Promise<T>) -> Result<Option<T>> {
    let kept = async { promise.wait_for(Option::is_some).await.map(|answer| answer.clone()) };
    // Only the end of an epoch breaks a promise.
    let answer = timeout(PARKING, kept).await.unwrap_or(Ok(None));
    group.answer(answer.map_err(|_| ErrorKind::OutcomeUnknown.error("the group's coordinator was replaced"))).await
}
