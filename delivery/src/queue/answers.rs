//! The coordinator's side of a queue's calls. Nothing is answered before the flush that stores it.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join, stream::FuturesOrdered};
use rangelog_cluster::Topic;
use rangelog_peer::messages::{
    AbandonTakeRequest, Empty, LeaseRecordsReply, LeaseRecordsRequest, SettleLeasesReply, SettleLeasesRequest, TakeTry,
    settle_leases_request as settle,
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId, transaction::Isolation};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::{Queue, account, claim::Claim, range_queue::Verdict, state::Ticket};
use crate::{Delivery, Inner, coordinator::Group, millis};

/// How long past its wait a take may spend on finding out whether its topics are empty.
const LOOK_TIMEOUT: Duration = Duration::from_secs(3);
/// After this, as when there is no leader, only the ranges that this node knows of are probed.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn serve(delivery: &Delivery) {
    delivery.handle(take);
    delivery.handle(settle);
    delivery.handle(abandon);
}

async fn take(delivery: Delivery, request: LeaseRecordsRequest) -> Result<LeaseRecordsReply> {
    let deadline = Instant::now() + millis(request.wait_ms);
    let mut topics = Vec::new();
    for name in &request.topics {
        topics.push(delivery.0.topics.get(name).await?);
    }
    let group = delivery.0.coordinator.group(&request.group).await?;
    let ids = Vec::from_iter(topics.iter().map(|topic| topic.id));
    // A late acknowledgement must not bring back a deleted queue.
    let create = request.acknowledged.is_empty();
    let ticket = group.with(create, |queue: &mut Queue, cx| queue.enter(cx, &request, ids.clone()));
    let Ticket { arrival, claim, mut served, found_nothing, refused } = match ticket.flatten() {
        Ok(ticket) => ticket,
        Err(refusal) => return group.answer(Err(refusal)).await,
    };
    let take = request.take.unwrap_or_default();
    let mut entered = EnteredTake { group: &group, arrival, claim, take, topics: &ids, is_answered: false };

    let outcome = tokio::select! {
        biased;
        outcome = &mut served => outcome,
        waited = wait_out(&delivery, &group, arrival, &topics, found_nothing, deadline) => {
            if entered.claim.give_up() {
                Ok(waited.and(entered.leave()).map(|()| LeaseRecordsReply::default()))
            } else {
                served.await
            }
        }
    };
    let outcome = outcome.unwrap_or_else(|_| Err(ErrorKind::Unavailable.error("the queue's coordinator was replaced")));
    let outcome = outcome.map(|reply| {
        let skipped = group.with_same(|_: &mut Queue, cx| account::tell(cx, &ids, take.id));
        LeaseRecordsReply { skipped: skipped.unwrap_or(0), ..reply }
    });
    let reply = group.answer(outcome).await;
    entered.is_answered = true;
    reply.map(|reply| LeaseRecordsReply { refused, ..reply }).map_err(in_doubt)
}

/// A take that has entered its queue. If it is dropped unanswered, its connection has closed (R11).
struct EnteredTake<'a> {
    group: &'a Group,
    arrival: u64,
    claim: Arc<Claim>,
    take: TakeTry,
    topics: &'a [TopicId],
    is_answered: bool,
}

impl EnteredTake<'_> {
    fn leave(&self) -> Result<()> {
        self.group.with_same(|queue: &mut Queue, cx| queue.leave(cx, self.arrival, self.topics))?
    }
}

impl Drop for EnteredTake<'_> {
    fn drop(&mut self) {
        if !self.is_answered {
            _ = if self.claim.give_up() { self.leave() } else { abandon_now(self.group, self.take) };
        }
    }
}

/// Returns once the wait is over and every topic has been found empty, since only then may a take return nothing (R9).
async fn wait_out(
    delivery: &Delivery,
    group: &Group,
    arrival: u64,
    topics: &[Arc<Topic>],
    found_nothing: oneshot::Receiver<()>,
    deadline: Instant,
) -> Result<()> {
    // With no order among topics to keep, a take that is served in time needs no probe.
    if topics.len() == 1 {
        sleep_until(deadline).await;
    }
    let mut confirmed = 0;
    let look = async {
        let mut ends = FuturesOrdered::from_iter(topics.iter().map(|topic| confirmed_ends(delivery, topic)));
        while let Some(ends) = ends.next().await.transpose()? {
            group.with_same(|queue: &mut Queue, cx| queue.confirm(cx, arrival, &ends))?;
            confirmed += 1;
        }
        found_nothing.await.map_err(|_| ErrorKind::Unavailable.error("the queue's coordinator was replaced"))
    };
    let looked = timeout_at(deadline + LOOK_TIMEOUT, look).await;
    looked.unwrap_or_else(|_| {
        let doubted = topics.get(confirmed..=confirmed).unwrap_or(topics);
        let names = Vec::from_iter(doubted.iter().map(|topic| &*topic.name)).join(" or ");
        Err(ErrorKind::Unavailable.error(format!("a range of topic {names} does not answer, and may have a record")))
    })?;
    sleep_until(deadline).await;
    Ok(())
}

/// The ends of all the ranges that the topic had when this was called, some of which may be news to this node.
async fn confirmed_ends(delivery: &Delivery, topic: &Topic) -> Result<Vec<(u32, Offset)>> {
    let Inner { reads, cluster, .. } = &*delivery.0;
    reads.check_reach(topic, topic.ranges.numbers())?;
    let ends_from = async |topic: &Topic, first: u32| {
        let numbers = Vec::from_iter(topic.ranges.numbers().filter(|&number| number >= first));
        Vec::from_iter(numbers.iter().copied().zip(reads.visible_ends(topic, &numbers, Isolation::Committed).await))
    };
    let (mut ends, _) = join(ends_from(topic, 0), timeout(REFRESH_TIMEOUT, cluster.refresh())).await;
    if let Some(newer) = cluster.metadata().topic_by_id(topic.id).cloned() {
        ends.retain(|&(number, _)| newer.ranges.get(number).is_some());
        ends.extend(ends_from(&newer, topic.ranges.made()).await);
    }
    ends.into_iter().map(|(number, end)| Ok((number, end?))).collect()
}

async fn settle(delivery: Delivery, request: SettleLeasesRequest) -> Result<SettleLeasesReply> {
    let verdict = match request.verdict {
        Some(settle::Verdict::Ack(_)) => Verdict::Ack,
        Some(settle::Verdict::Nack(nacked)) => Verdict::Nack(nacked.delay_ms.map(millis)),
        Some(settle::Verdict::ExtendMs(length)) => Verdict::Extend(millis(length)),
        None => {
            return Err(ErrorKind::Unavailable.error("the queue's coordinator is too old for this call; upgrade it"));
        }
    };
    let group = delivery.0.coordinator.group(&request.group).await?;
    let refused = group.with_same(|queue: &mut Queue, cx| queue.settle(cx, &request.leases, verdict, request.is_retry));
    group.answer(refused).await.map(|refused| SettleLeasesReply { refused })
}

async fn abandon(delivery: Delivery, request: AbandonTakeRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    group.answer(abandon_now(&group, request.take.unwrap_or_default())).await.map(|()| Empty {})
}

fn abandon_now(group: &Group, take: TakeTry) -> Result<()> {
    group.with_same(|queue: &mut Queue, cx| queue.abandon(cx, take))
}

/// A take that has entered has acknowledged records and used up some of its wait, so it cannot just be sent again.
pub(super) fn in_doubt(error: Error) -> Error {
    if error.kind() == ErrorKind::Unavailable { ErrorKind::OutcomeUnknown.error(error.message()) } else { error }
}
