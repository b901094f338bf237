//! A queue's range queues, one for each range of its topics, and the limits that they share.
//!
//! Invariant: a range queue is changed only through [`Backlog::edit`], so [`Backlog::save`] stores all of a step or
//! none.

mod lookups;
mod ranges;
mod topic_queues;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use rangelog_cluster::Topic;
use rangelog_peer::messages::{LeaseRef, RecordOnLease, TakeTry};
use rangelog_protocol::{Error, ErrorKind, Result, TopicId};
use tokio::time::Instant;

pub(super) use self::lookups::{Takers, log_of, sharing, start_of};
use self::{lookups::moment, topic_queues::TopicQueues};
use super::{
    TopicRange, account,
    claim::Claimed,
    range_queue::{Lease, RangeQueue, Supply},
    rows::{self, KEY_QUEUE_BYTES, RANGE_QUEUE_BYTES},
};
use crate::{coordinator::Context, removals};

/// The records that may be leased, delayed or dying at once. Past it, only those that come again are handed out.
pub(super) const MAX_KEY_QUEUES: usize = 32_768;
const MAX_RANGE_QUEUES: usize = 16_384;
/// What all key queues together keep in memory.
const CACHE_BYTES: usize = 8 << 20;
/// A take is given no further record once it has this much.
pub(super) const TAKE_BYTES: usize = 1 << 20;
/// How long a range that cannot be read is left alone.
const FAULT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Backlog {
    pub takers: Takers,
    topics: BTreeMap<TopicId, TopicQueues>,
    range_queue_count: usize,
    key_queues: usize,
    leases: usize,
    unsaved: BTreeSet<TopicRange>,
    /// The ranges that cannot be read, with why and until when.
    faults: BTreeMap<TopicRange, (Error, Instant)>,
    /// The feeder should look again.
    pub has_new_wants: bool,
    /// The topics that retention has yet to be told of. As in Kafka, it does not wait for a share group.
    pub unannounced: Vec<TopicId>,
}

impl Backlog {
    pub fn empty(takers: Takers) -> Self {
        Self { takers, ..Self::default() }
    }

    pub fn restore(cx: &mut Context, takers: Takers) -> Result<Self> {
        let mut backlog = Self::empty(takers);
        for at in cx.positions().map(|(topic, range, _)| TopicRange { topic, range }).chain(rows::range_queues(cx)) {
            backlog.add_range_queue(cx, at)?;
        }
        for topic in Vec::from_iter(cx.topics().filter_map(|topic| cx.metadata.topic_by_id(topic))) {
            backlog.follow(cx, topic)?;
        }
        Ok(backlog)
    }

    /// Makes sure that there is a range queue for each range of these topics: for all of them, or none.
    pub fn add_topics(&mut self, cx: &mut Context, topics: &[&Topic]) -> Result<()> {
        let is_seen = |topic: &Topic| {
            self.topics.get(&topic.id).is_some_and(|TopicQueues { ranges_made, lineage, .. }| {
                *ranges_made == topic.ranges.made()
                    && (!self.takers.follows_lineage(topic)
                        || lineage.as_ref().map(Arc::as_ptr) == topic.lineage.as_ref().map(Arc::as_ptr))
            })
        };
        let topics = Vec::from_iter(topics.iter().filter(|topic| !is_seen(topic)));
        if topics.is_empty() {
            return Ok(());
        }
        let ranges = topics
            .iter()
            .flat_map(|it| self.takers.numbers(it).into_iter().map(|range| TopicRange { topic: it.id, range }));
        let missing = ranges.filter(|&at| self.range_queue(at).is_none()).count();
        if self.range_queue_count + missing > MAX_RANGE_QUEUES {
            let why =
                format!("queue {:?} would read more than {MAX_RANGE_QUEUES} ranges; use several queues", cx.name());
            return Err(ErrorKind::Conflict.error(why));
        }
        cx.check_room(missing * RANGE_QUEUE_BYTES)?;
        for topic in topics {
            self.begin(cx, topic.id);
            self.follow(cx, topic)?;
        }
        Ok(())
    }

    /// Forgets the topics that have left the table.
    pub fn drop_deleted(&mut self, cx: &mut Context) {
        for (topic, queues) in Vec::from_iter(self.topics.extract_if(.., |&topic, _| !cx.has_topic(topic))) {
            queues.by_range.values().for_each(|range_queue| self.uncount(range_queue));
            rows::remove_topic(cx, topic);
        }
        removals::drop_deleted(cx);
        self.faults.retain(|at, _| cx.has_topic(at.topic));
        self.has_new_wants = true;
    }

    /// Starts a range afresh from the group's position.
    pub fn reset(&mut self, cx: &mut Context, at: TopicRange) -> Result<()> {
        self.begin(cx, at.topic);
        account::note_use(cx, at.topic);
        rows::remove_range_queue(cx, at);
        let fresh = rows::load(cx, at, moment(cx))?;
        self.edit(at, |range_queue| *range_queue = fresh);
        self.faults.remove(&at);
        self.add_range_queue(cx, at)?;
        // Without a lineage, a range that is open stays so. A reset of many must not look at all the others for each.
        let may_differ = |it: &&mut TopicQueues| it.lineage.is_some() || it.open.binary_search(&at.range).is_err();
        self.topics.get_mut(&at.topic).into_iter().filter(may_differ).for_each(TopicQueues::reopen);
        Ok(())
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.topics.keys().copied()
    }

    pub fn range_queues(&self) -> impl Iterator<Item = (TopicRange, &RangeQueue)> {
        self.topics
            .iter()
            .flat_map(|(&topic, it)| it.by_range.iter().map(move |(&range, it)| (TopicRange { topic, range }, it)))
    }

    /// The range queues that may be served, and so are worth reading for.
    pub fn open_range_queues(&self) -> impl Iterator<Item = (TopicRange, &RangeQueue)> {
        let ranges =
            self.topics.iter().flat_map(|(&topic, it)| it.open.iter().map(move |&range| TopicRange { topic, range }));
        ranges.filter_map(|at| Some((at, self.range_queue(at)?)))
    }

    pub fn edit<T>(&mut self, at: TopicRange, act: impl FnOnce(&mut RangeQueue) -> T) -> Option<T> {
        let queues = self.topics.get_mut(&at.topic)?;
        let was_finished = queues.is_finished(at.range);
        let range_queue = queues.by_range.get_mut(&at.range)?;
        let key_queues = range_queue.key_queue_count();
        let leases = range_queue.lease_count();
        let wants = range_queue.wants();
        range_queue.limit_cache(CACHE_BYTES / self.range_queue_count);
        let outcome = act(range_queue);
        self.key_queues = self.key_queues + range_queue.key_queue_count() - key_queues;
        self.leases = self.leases + range_queue.lease_count() - leases;
        self.has_new_wants |= range_queue.wants() != wants;
        self.unsaved.extend(range_queue.has_changes().then_some(at));
        if queues.is_finished(at.range) != was_finished {
            queues.reopen();
            self.has_new_wants = true;
        }
        Some(outcome)
    }

    pub fn edit_all(&mut self, mut act: impl FnMut(TopicRange, &mut RangeQueue)) {
        for at in Vec::from_iter(self.range_queues().map(|(at, _)| at)) {
            self.edit(at, |range_queue| act(at, range_queue));
        }
    }

    pub fn has_leases(&self) -> bool {
        self.leases > 0
    }

    /// Whether there may be another key queue.
    pub fn has_room(&self, cx: &Context) -> bool {
        self.key_queues < MAX_KEY_QUEUES && cx.check_room(KEY_QUEUE_BYTES).is_ok()
    }

    /// How many more key queues there may be.
    pub fn room(&self, cx: &Context) -> usize {
        if self.has_room(cx) { MAX_KEY_QUEUES - self.key_queues } else { 0 }
    }

    pub fn has_unfinished(&self) -> bool {
        self.key_queues > 0
    }

    /// The best supply of any of a topic's ranges. If a range has a record ready, it becomes that range's turn.
    pub fn supply(&mut self, cx: &Context, topic: TopicId) -> Supply {
        let has_room = self.has_room(cx);
        let mut best = Supply::Empty;
        let Some(turn) = self.topics.get(&topic).map(|queues| queues.turn) else { return best };
        // A look at one range may finish it and open its children, which have higher numbers.
        let mut from = turn;
        let mut has_wrapped = turn == 0;
        loop {
            let open = &self.topics[&topic].open;
            let next = open.get(open.partition_point(|&range| range < from));
            let Some(&range) = next else {
                if mem::replace(&mut has_wrapped, true) {
                    return best;
                }
                from = 0;
                continue;
            };
            from = range + 1;
            let at = TopicRange { topic, range };
            let supply = self.edit(at, |range_queue| {
                if range_queue.bytes() > 0 {
                    range_queue.on_start(start_of(cx.metadata, at));
                }
                range_queue.supply(has_room)
            });
            match supply {
                Some(Supply::Ready) => {
                    self.topics.entry(topic).and_modify(|queues| queues.turn = range);
                    return Supply::Ready;
                }
                Some(Supply::Loading) if self.fault(at).is_none() => best = Supply::Loading,
                _ => {}
            }
        }
    }

    /// Puts back the records of leases that nobody was told of, and says whether there were any.
    pub fn abandon(&mut self, cx: &Context, is_abandoned: impl Fn(TakeTry) -> bool) -> bool {
        let mut returned = 0;
        self.edit_all(|_, range_queue| returned += range_queue.abandon(&is_abandoned));
        if returned > 0 {
            cx.runtime.counter("rangelog_queue_returned_records_total").increment(returned as u64);
        }
        returned > 0
    }

    /// Leases up to `most` of the records that are at hand. Ranges take turns, so a busy one starves no other.
    pub fn hand_out(
        &mut self,
        cx: &Context,
        _: Claimed,
        topic: TopicId,
        lease: Lease,
        most: usize,
    ) -> Vec<RecordOnLease> {
        let mut records = Vec::new();
        let mut bytes = 0;
        while records.len() < most && bytes < TAKE_BYTES && self.supply(cx, topic) == Supply::Ready {
            let queues = self.topics.get_mut(&topic).expect("it has a supply");
            let range = queues.turn;
            queues.turn += 1;
            while records.len() < most && bytes < TAKE_BYTES {
                let has_room = self.has_room(cx);
                let next = self.edit(TopicRange { topic, range }, |it| it.hand_out(lease, cx.now, has_room));
                let Some((id, attempt, item)) = next.flatten() else { break };
                bytes += item.record.len();
                let lease =
                    LeaseRef { topic: topic.0, range, offset: item.offset.0, key: id.key(), nonce: lease.nonce };
                records.push(RecordOnLease { lease: Some(lease), attempt, record: item.record });
            }
        }
        records
    }

    pub fn on_fault(&mut self, cx: &mut Context, at: TopicRange, error: Error) {
        self.faults.insert(at, (error, cx.now + FAULT_PAUSE));
        cx.wake_at(cx.now + FAULT_PAUSE);
    }

    pub fn fault(&self, at: TopicRange) -> Option<&Error> {
        self.faults.get(&at).map(|(error, _)| error)
    }

    /// Why these topics may seem empty though they are not.
    pub fn obstacle(&self, cx: &Context, topics: &[TopicId]) -> Result<()> {
        if let Some((_, (error, _))) = self.faults.iter().find(|(at, _)| topics.contains(&at.topic)) {
            return Err(error.clone());
        }
        if self.key_queues >= MAX_KEY_QUEUES {
            let why = format!("queue {:?} has {MAX_KEY_QUEUES} records leased or delayed; acknowledge some", cx.name());
            return Err(ErrorKind::Overloaded.error(why));
        }
        cx.check_room(KEY_QUEUE_BYTES)
    }

    pub fn on_timer(&mut self, cx: &mut Context) {
        self.has_new_wants |= self.faults.extract_if(.., |_, (_, until)| *until <= cx.now).count() > 0;
        let takers = self.takers;
        self.edit_all(|at, range_queue| {
            range_queue.on_timer(takers.terms(cx, at.topic));
            range_queue.on_start(start_of(cx.metadata, at));
        });
        let sum = |count: fn(&RangeQueue) -> usize| self.range_queues().map(|(_, it)| count(it)).sum::<usize>();
        debug_assert_eq!(self.key_queues, sum(RangeQueue::key_queue_count), "the key queues do not add up");
        debug_assert_eq!(self.leases, sum(RangeQueue::lease_count), "the leases do not add up");
        let faults = self.faults.values().map(|&(_, until)| until);
        let next = self.range_queues().filter_map(|(_, it)| it.next_timer()).chain(faults).min();
        next.inspect(|&next| cx.wake_at(next));
    }

    /// Writes what has changed to the table, and says whether any of it is bound for the dead-letter topic.
    pub fn save(&mut self, cx: &mut Context) -> bool {
        let mut has_dying = false;
        for at @ TopicRange { topic, range } in mem::take(&mut self.unsaved) {
            let Some(range_queue) = self.topics.get_mut(&topic).and_then(|it| it.by_range.get_mut(&range)) else {
                continue;
            };
            let moment = moment(cx);
            rows::save(cx, at, range_queue, moment);
            account::note_skipped(cx, topic, range_queue.take_skipped());
            if let dropped @ 1.. = range_queue.take_dropped() {
                cx.runtime.counter("rangelog_share_dropped_records_total").increment(dropped);
            }
            range_queue.next_timer().inspect(|&next| cx.wake_at(next));
            has_dying |= range_queue.dying().next().is_some();
            self.drop_if_removed(cx, at);
        }
        has_dying
    }

    pub fn range_queue(&self, TopicRange { topic, range }: TopicRange) -> Option<&RangeQueue> {
        self.topics.get(&topic)?.by_range.get(&range)
    }

    /// Adds a topic that is new to the queue. Records that were deleted before then are no loss to the queue.
    fn begin(&self, cx: &mut Context, topic: TopicId) {
        let metadata = cx.metadata;
        let Some(topic) = metadata.topic_by_id(topic).filter(|_| !self.topics.contains_key(&topic)) else { return };
        cx.add_topic(topic.id);
        if self.takers == Takers::Workers {
            removals::place_at_starts(cx, metadata, topic);
        }
    }

    fn add_range_queue(&mut self, cx: &Context, at: TopicRange) -> Result<()> {
        if self.range_queue(at).is_none() {
            let range_queue = rows::load(cx, at, moment(cx))?;
            self.key_queues += range_queue.key_queue_count();
            self.leases += range_queue.lease_count();
            self.range_queue_count += 1;
            let is_news = self.takers == Takers::Workers && !self.topics.contains_key(&at.topic);
            self.unannounced.extend(is_news.then_some(at.topic));
            self.topics.entry(at.topic).or_default().by_range.insert(at.range, range_queue);
            self.has_new_wants = true;
        }
        Ok(())
    }

    fn uncount(&mut self, range_queue: &RangeQueue) {
        self.key_queues -= range_queue.key_queue_count();
        self.leases -= range_queue.lease_count();
        self.range_queue_count -= 1;
    }
}
