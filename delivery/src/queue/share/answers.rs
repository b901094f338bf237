//! The coordinator's side of a share group's calls. No lease and no acknowledgement is answered before it is stored.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::{join_all, try_join_all};
use rangelog_cluster::Topic;
use rangelog_peer::messages::{
    ClassicChangeReply, ClassicVerdict, Empty, MemberHeartbeat, MemberHeartbeatReply, ShareFetchReply,
    ShareFetchRequest, ShareHeartbeatRequest, ShareOffsetsReply, ShareOffsetsRequest, ShareReleaseRequest,
    ShareResetRequest, ShareStartAt, TakeTry,
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, group::ShareStart};
use rangelog_runtime::Sabotage;
use tokio::time::timeout;

use super::{Share, state::Ticket};
use crate::{
    Delivery, ResetTo,
    assignment::by_topic,
    consumers::{act, refused_heartbeat},
    coordinator::{Group, Kind},
    millis,
    queue::{answers::in_doubt, tasks::Server},
};

/// How long a heartbeat waits to learn where a topic is to be begun. The next one tries again.
const START_TIMEOUT: Duration = Duration::from_secs(2);

pub(in crate::queue) fn serve(delivery: &Delivery) {
    delivery.handle(heartbeat);
    delivery.handle(fetch);
    delivery.handle(release);
    delivery.handle(offsets);
    delivery.handle(reset);
}

async fn heartbeat(delivery: Delivery, request: ShareHeartbeatRequest) -> Result<MemberHeartbeatReply> {
    let (group, is_joining) = delivery.group_of_heartbeat(request.heartbeat.as_ref()).await?;
    let heartbeat = request.heartbeat.unwrap_or_default();
    let starts = unbegun(&delivery, &group, &heartbeat).into_iter().map(async |(topic, to)| {
        let starts = timeout(START_TIMEOUT, delivery.partition_offsets(&topic, to)).await.ok()?.ok()?;
        Some((topic, starts))
    });
    let starts = Vec::from_iter(join_all(Vec::from_iter(starts)).await.into_iter().flatten());
    let outcome = act(&group, is_joining, |share: &mut Share, cx| share.heartbeat(cx, &heartbeat, &starts));
    Ok(group.answer(outcome).await?.unwrap_or_else(refused_heartbeat))
}

/// The member's topics that the group has not begun, each with where it is to.
fn unbegun(delivery: &Delivery, group: &Group, heartbeat: &MemberHeartbeat) -> Vec<(Arc<Topic>, ResetTo)> {
    let metadata = delivery.0.cluster.metadata();
    let known =
        group.inspect(|_, kind| (kind as &dyn Any).downcast_ref().map(|it: &Share| it.unbegun(&metadata, heartbeat)));
    let topics = known.ok().flatten().unwrap_or_else(|| {
        let names = BTreeSet::from_iter(heartbeat.topics.iter().flat_map(|it| &it.names));
        names.into_iter().filter_map(|name| Some((metadata.topic(name)?.clone(), false))).collect()
    });
    // All the records of a topic that was awaited are newer than the subscription.
    let start = |was_awaited| if was_awaited { ResetTo::Start } else { default_start(delivery, group) };
    topics.into_iter().map(|(topic, was_awaited)| (topic, start(was_awaited))).collect()
}

fn default_start(delivery: &Delivery, group: &Group) -> ResetTo {
    match delivery.0.cluster.metadata().group_settings(group.name()).sharing.start {
        ShareStart::Earliest => ResetTo::Start,
        ShareStart::Latest => ResetTo::End,
        ShareStart::Ago(age) => {
            let age_ms = age.as_millis().try_into().unwrap_or(i64::MAX);
            ResetTo::Time(delivery.0.runtime.now_ms().saturating_sub(age_ms).max(0))
        }
    }
}

async fn fetch(delivery: Delivery, request: ShareFetchRequest) -> Result<ShareFetchReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let (mut reply, ticket) = match group.with_same(|share: &mut Share, cx| share.enter(cx, &request)).flatten() {
        Ok(entered) => entered,
        Err(refusal) => return group.answer(Err(refusal)).await,
    };
    let mut unanswered = Unanswered(Some((&group, request.take.unwrap_or_default())));
    if let Some(Ticket { arrival, mut served }) = ticket {
        let replaced = || ErrorKind::OutcomeUnknown.error("the group's coordinator was replaced");
        reply.partitions = match timeout(millis(request.wait_ms), &mut served).await {
            Ok(served) => served.map_err(|_| replaced())?,
            Err(_) => {
                let faulty = group.with_same(|share: &mut Share, cx| share.leave(cx, arrival));
                reply.faulty = by_topic(faulty.map_err(|_| replaced())?);
                // It may have been served just before it left.
                served.try_recv().unwrap_or_default()
            }
        };
    }
    // An idle member is promised nothing, so its fetches need cost no flush.
    let has_news = !request.acks.is_empty() || !reply.partitions.is_empty() || request.closes_session;
    if has_news && !delivery.0.runtime.sabotaged(Sabotage::ConfirmBeforeDurable) {
        group.sync().await.map_err(in_doubt)?;
    }
    unanswered.0 = None;
    Ok(reply)
}

/// A try of a fetch that has entered its group. If it is dropped unanswered, its connection has closed (R11).
struct Unanswered<'a>(Option<(&'a Group, TakeTry)>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let Some((group, take)) = self.0 else { return };
        _ = group.with_same(|share: &mut Share, cx| {
            share.abandon(cx, |other| other == take);
            share.reconsider(cx);
        });
    }
}

async fn release(delivery: Delivery, request: ShareReleaseRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let take = request.take.unwrap_or_default();
    let released = group.with_same(|share: &mut Share, cx| {
        match request.is_disconnected {
            true => share.on_disconnected(cx, take.id),
            false => share.abandon(cx, |other| other.is_of_same_request(take)),
        }
        share.reconsider(cx);
    });
    group.answer(released).await.map(|()| Empty {})
}

async fn offsets(delivery: Delivery, request: ShareOffsetsRequest) -> Result<ShareOffsetsReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let partitions =
        group.inspect(|_, kind| (kind as &dyn Any).downcast_ref().map(Share::progress).unwrap_or_default());
    group.answer(partitions).await.map(|partitions| ShareOffsetsReply { partitions })
}

async fn reset(delivery: Delivery, request: ShareResetRequest) -> Result<ClassicChangeReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let start = |&ShareStartAt { topic, partition, offset }| ((TopicId(topic), partition), Offset(offset));
    let starts = BTreeMap::from_iter(request.starts.iter().map(start));
    let topics = BTreeSet::from_iter(starts.keys().map(|&(topic, _)| topic));
    // The partitions that are not named begin where they would have.
    let metadata = delivery.0.cluster.refresh().await?;
    let unbegun = topics.iter().filter(|&&topic| !group.inspect(|table, _| table.has_topic(topic)).unwrap_or(false));
    let defaults = unbegun.filter_map(|&topic| metadata.topic_by_id(topic)).map(async |topic| {
        delivery.partition_offsets(topic, default_start(&delivery, &group)).await.map(|starts| (topic.id, starts))
    });
    let defaults = try_join_all(Vec::from_iter(defaults)).await?;

    let outcome = act(&group, !request.starts.is_empty(), |share: &mut Share, cx| {
        if share.is_busy() {
            return Err(ClassicVerdict::InUse);
        }
        for (topic, starts) in &defaults {
            share.begin(cx, *topic, starts).map_err(|_| ClassicVerdict::Full)?;
        }
        starts.iter().for_each(|(&partition, &start)| share.reset(cx, partition, start));
        let unread = Vec::from_iter(request.removed.iter().copied().filter(|&topic| !cx.has_topic(TopicId(topic))));
        request.removed.iter().for_each(|&topic| cx.remove_topic(TopicId(topic)));
        share.on_topics_changed(cx);
        Ok(unread)
    });
    Ok(match group.answer(outcome).await? {
        Ok(refused_topics) => ClassicChangeReply { refused_topics, ..Default::default() },
        Err(verdict) => ClassicChangeReply { verdict: verdict.into(), ..Default::default() },
    })
}
