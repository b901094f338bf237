//! A queue on its coordinator: the takes that wait, and which of them gets what.
//!
//! Invariant: between steps, no waiting take could be served. So a new one never passes an older one, and n records
//! serve the n oldest (R11). A take passes over a topic only when a probe made after it arrived, and a read up to that
//! end, have shown that the topic has nothing (R9, R10).

pub(super) mod retention;
mod waiter;

use std::{collections::BTreeSet, mem, sync::Arc};

use rangelog_cluster::Metadata;
use rangelog_peer::messages::{LeaseRecordsReply, LeaseRecordsRequest, LeaseRef, TakeTry};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId};
use tokio::sync::oneshot;

pub(super) use self::waiter::Ticket;
use self::waiter::{Arrival, Waiter, Waiters};
use super::{
    QueueIo, TopicRange, account,
    backlog::{Backlog, Takers, start_of},
    claim::Claim,
    range_queue::{self, KeyQueueId, Lease, Supply, Verdict},
    rows,
    tasks::{Server, Tasks},
};
use crate::{
    GroupKind, MemberInfo,
    coordinator::{Context, Kind},
    millis,
};

const MAX_WAITERS: usize = 16_384;

pub(crate) struct Queue {
    backlog: Backlog,
    tasks: Tasks,
    waiters: Waiters,
    arrivals: Arrival,
}

impl Queue {
    pub(crate) fn restore(cx: &mut Context, io: Arc<QueueIo>) -> Result<Self> {
        let mut queue = Self {
            backlog: Backlog::restore(cx, Takers::Workers)?,
            tasks: Tasks::new(io, cx.now),
            waiters: Waiters::default(),
            // A take of a queue that was deleted must not be mistaken for a take of this one.
            arrivals: cx.runtime.random() >> 1,
        };
        queue.on_timer(cx);
        Ok(queue)
    }

    /// Registers a take for all of its topics in one step, or fails before anything has changed (R10).
    pub(super) fn enter(
        &mut self,
        cx: &mut Context,
        request: &LeaseRecordsRequest,
        topics: Vec<TopicId>,
    ) -> Result<Ticket> {
        self.admit(cx, request, &topics)?;
        topics.iter().for_each(|&topic| account::note_use(cx, topic));
        let take = request.take.unwrap_or_default();
        let refused = self.apply(cx, &request.acknowledged, Verdict::Ack, take.number > 0);
        if let Some(number) = take.number.checked_sub(1) {
            self.abandon(cx, TakeTry { number, ..take });
        }
        self.tasks.on_take::<Self>(cx, &mut self.backlog);

        let arrival = self.arrivals;
        let claim = Arc::<Claim>::default();
        let served = oneshot::channel();
        let found_nothing = oneshot::channel();
        self.arrivals = arrival + 1;
        let waiter = Waiter {
            take,
            topics,
            confirmed: 0,
            max_records: request.max_records.max(1) as usize,
            lease: millis(request.lease_ms),
            claim: claim.clone(),
            served: served.0,
            found_nothing: Some(found_nothing.0),
        };
        self.waiters.insert(arrival, waiter);
        self.offer(cx, arrival);
        self.conclude(cx);
        Ok(Ticket { arrival, claim, served: served.1, found_nothing: found_nothing.1, refused })
    }

    /// Takes the ends of the ranges of a take's next topic, from a probe made after it arrived.
    pub(super) fn confirm(&mut self, cx: &mut Context, arrival: Arrival, ends: &[(u32, Offset)]) {
        let Some(waiter) = self.waiters.by_arrival.get_mut(&arrival) else { return };
        let topic = waiter.topics[waiter.confirmed];
        waiter.confirmed += 1;
        if let Err(error) = self.follow_topic(cx, topic) {
            return self.waiters.refuse(arrival, error);
        }
        for &(range, end) in ends {
            self.backlog.edit(TopicRange { topic, range }, |range_queue| range_queue.on_end(end));
        }
        self.offer(cx, arrival);
        self.conclude(cx);
    }

    /// Forgets a take that has been given up. It fails if there may be records that the take could not be given.
    pub(super) fn leave(&mut self, cx: &mut Context, arrival: Arrival, topics: &[TopicId]) -> Result<()> {
        self.waiters.remove(arrival);
        self.tasks.last_used = cx.now;
        self.backlog.obstacle(cx, topics)
    }

    /// Applies a worker's ack, nack or extension, and gives the indexes of the leases that it did not hold.
    pub(super) fn settle(&mut self, cx: &mut Context, leases: &[LeaseRef], verdict: Verdict, retry: bool) -> Vec<u32> {
        let refused = self.apply(cx, leases, verdict, retry);
        self.conclude(cx);
        refused
    }

    /// Ends a take's tries up to `last`, and puts back what they were served.
    pub(super) fn abandon(&mut self, cx: &mut Context, last: TakeTry) {
        let cancelled = ErrorKind::Conflict.error("the take was cancelled");
        self.waiters.refuse_all(|waiter| range_queue::ends(last, waiter.take), cancelled);
        if self.backlog.abandon(cx, |take| range_queue::ends(last, take)) {
            self.reconsider(cx);
        }
    }

    /// Passes over what has been deleted from the start of any range.
    fn on_trimmed(&mut self, cx: &mut Context) {
        self.backlog.edit_all(|at, range_queue| range_queue.on_start(start_of(cx.metadata, at)));
        self.reconsider(cx);
    }

    /// Deletes the queue with its leases. A take that waits would only make it again, from the start of its topics.
    pub(crate) fn delete(&mut self, cx: &mut Context) -> Result<()> {
        if !self.waiters.by_arrival.is_empty() {
            let why = format!("queue {:?} has takes waiting; stop its workers first", cx.name());
            return Err(ErrorKind::Conflict.error(why));
        }
        self.backlog = Backlog::default();
        cx.clear();
        Ok(())
    }

    fn admit(&mut self, cx: &mut Context, request: &LeaseRecordsRequest, topics: &[TopicId]) -> Result<()> {
        let name = &request.group;
        let is_ordered = rows::is_ordered(cx);
        if let Some((is, _)) = is_ordered.zip(request.ordered).filter(|(is, wanted)| is != wanted) {
            let is = if is { "ordered" } else { "not ordered" };
            let why = format!("queue {name:?} is {is}, and that cannot change; use another name, or delete the queue");
            return Err(ErrorKind::Conflict.error(why));
        }
        if self.waiters.by_arrival.len() >= MAX_WAITERS {
            return Err(ErrorKind::Overloaded.error(format!("queue {name:?} has {MAX_WAITERS} takes waiting already")));
        }
        let topics = topics.iter().map(|&topic| cx.metadata.topic_by_id(topic).map(|it| &**it).ok_or_else(deleted));
        let topics = topics.collect::<Result<Vec<_>>>()?;
        if is_ordered.is_some() {
            return self.backlog.add_topics(cx, &topics);
        }
        rows::set_ordered(cx, request.ordered == Some(true));
        self.backlog.add_topics(cx, &topics).inspect_err(|_| cx.remove_all(&[]))
    }

    fn follow_topic(&mut self, cx: &mut Context, topic: TopicId) -> Result<()> {
        self.backlog.add_topics(cx, &[cx.metadata.topic_by_id(topic).ok_or_else(deleted)?])
    }

    fn apply(&mut self, cx: &mut Context, leases: &[LeaseRef], verdict: Verdict, is_retry: bool) -> Vec<u32> {
        let had_room = self.backlog.has_room(cx);
        let mut refused = Vec::new();
        for (index, lease) in (0..).zip(leases) {
            let topic = TopicId(lease.topic);
            let offset = Offset(lease.offset);
            let id = KeyQueueId::new(offset, lease.key);
            let terms = Takers::Workers.terms(cx, topic);
            let is_settled = self.backlog.edit(TopicRange { topic, range: lease.range }, |range_queue| {
                range_queue.settle(id, offset, lease.nonce, verdict, terms)
                    || match verdict {
                        Verdict::Ack => is_retry && range_queue.is_finished(id, offset),
                        Verdict::Nack(_) | Verdict::Reject => is_retry,
                        Verdict::Extend(_) => false,
                    }
            });
            refused.extend((is_settled != Some(true)).then_some(index));
        }
        if had_room {
            self.serve(cx, BTreeSet::from_iter(leases.iter().map(|lease| TopicId(lease.topic))));
        } else {
            self.backlog.has_new_wants = true;
            self.conclude(cx);
            self.reconsider(cx);
        }
        refused
    }

    /// Offers each topic's records to its takes, oldest first.
    fn serve(&mut self, cx: &mut Context, topics: impl IntoIterator<Item = TopicId>) {
        for topic in topics {
            let mut from = 0;
            while let Some(arrival) = self.waiters.next(topic, from)
                && self.backlog.supply(cx, topic) == Supply::Ready
            {
                self.offer(cx, arrival);
                from = arrival + 1;
            }
        }
    }

    /// Serves a take from its first topic that has a record, if it is known which that is.
    fn offer(&mut self, cx: &mut Context, arrival: Arrival) {
        let Some(waiter) = self.waiters.by_arrival.get_mut(&arrival) else { return };
        for (index, &topic) in waiter.topics.iter().enumerate() {
            match self.backlog.supply(cx, topic) {
                Supply::Empty if index < waiter.confirmed => continue,
                Supply::Empty => {}
                Supply::Loading => _ = self.waiters.undecided.insert(arrival),
                Supply::Ready => return self.hand_out(cx, arrival, index),
            }
            // A feeder that is short of memory reads only what is waited for.
            self.backlog.has_new_wants |= self.waiters.next(topic, 0) == Some(arrival);
            return;
        }
        waiter.found_nothing.take().map(|found_nothing| found_nothing.send(()));
    }

    fn hand_out(&mut self, cx: &mut Context, arrival: Arrival, index: usize) {
        let Some(Waiter { take, topics, max_records, lease, claim, served, .. }) = self.waiters.remove(arrival) else {
            return;
        };
        // Records are picked under the claim, so a dead take leaves them where they are.
        claim.serve(|claimed| {
            let lease = Lease { nonce: cx.runtime.random(), take, length: lease };
            let records = self.backlog.hand_out(cx, claimed, topics[index], lease, max_records);
            // If the take has gone meanwhile, it found its token claimed, and gives these records back.
            _ = served.send(Ok(LeaseRecordsReply { topic: index as u32, records, ..Default::default() }));
        });
    }

    fn conclude(&mut self, cx: &mut Context) {
        self.tasks.conclude::<Self>(cx, &mut self.backlog);
        for topic in mem::take(&mut self.backlog.unannounced) {
            retention::announce(cx.group(), &self.tasks.io, topic);
        }
    }
}

impl Server for Queue {
    fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    fn tasks(&mut self) -> &mut Tasks {
        &mut self.tasks
    }

    fn reconsider(&mut self, cx: &mut Context) {
        self.serve(cx, Vec::from_iter(self.backlog.topics()));
        mem::take(&mut self.waiters.undecided).into_iter().for_each(|arrival| self.offer(cx, arrival));
        self.conclude(cx);
    }

    /// No read helps while there is no room for another key queue.
    fn awaited(&mut self, cx: &mut Context) -> BTreeSet<TopicRange> {
        if !self.backlog.has_room(cx) {
            return BTreeSet::new();
        }
        let mut topics = BTreeSet::from_iter(self.backlog.topics().filter(|&it| self.waiters.next(it, 0).is_some()));
        topics.retain(|&topic| self.backlog.supply(cx, topic) != Supply::Ready);
        self.conclude(cx);
        self.backlog.open_range_queues().map(|(at, _)| at).filter(|at| topics.contains(&at.topic)).collect()
    }
}

impl Kind for Queue {
    fn number() -> u8 {
        GroupKind::Queue as u8
    }

    fn is_busy(&self) -> bool {
        !self.waiters.by_arrival.is_empty() || self.backlog.has_leases()
    }

    fn members(&self, _: &Metadata) -> Vec<MemberInfo> {
        let holding =
            self.backlog.range_queues().flat_map(|(_, range_queue)| range_queue.leases()).map(|lease| lease.take.id);
        let takes = BTreeSet::from_iter(self.waiters.by_arrival.values().map(|waiter| waiter.take.id).chain(holding));
        takes.into_iter().map(|id| MemberInfo { id: format!("{id:016x}"), ..MemberInfo::default() }).collect()
    }

    fn on_timer(&mut self, cx: &mut Context) {
        self.backlog.on_timer(cx);
        self.reconsider(cx);
        self.tasks.on_timer(cx, &mut self.backlog, !self.waiters.by_arrival.is_empty());
    }

    fn on_topics_changed(&mut self, cx: &mut Context) {
        self.waiters.refuse_all(|waiter| waiter.topics.iter().any(|&topic| !cx.has_topic(topic)), deleted());
        self.backlog.drop_deleted(cx);
        // Like any group, a queue goes with its last topic.
        if cx.topics().next().is_none() {
            cx.remove_all(&[]);
        }
        for topic in Vec::from_iter(self.backlog.topics()) {
            if let Err(error) = self.follow_topic(cx, topic) {
                self.waiters.refuse_all(|waiter| waiter.topics.contains(&topic), error);
            }
        }
        self.reconsider(cx);
    }

    fn on_reset(&mut self, cx: &mut Context, topic: TopicId, range: u32) {
        if let Err(error) = self.backlog.reset(cx, TopicRange { topic, range }) {
            tracing::error!(queue = ?cx.name(), %error, "cannot reset a range");
        }
        self.conclude(cx);
    }
}

fn deleted() -> Error {
    ErrorKind::UnknownTopic.error("one of the take's topics has been deleted")
}
