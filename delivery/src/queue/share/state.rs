//! A share group on its coordinator: its members, its backlog, and the fetches that wait.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::messages::{
    ClassicPhase, ClassicVerdict, DescribeMembersReply, LeasedPartition, MemberDescription, MemberHeartbeat,
    MemberHeartbeatReply, PartitionAcks, PartitionList, ShareAck, ShareFetchReply, ShareFetchRequest, ShareProgress,
    ShareVerdict, TakeTry,
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId};
use rangelog_runtime::Sabotage;
use tokio::{sync::oneshot, time::Instant};

use super::{
    fetches::{Allowance, Arrival, Fetch, Fetches, Source},
    members::{self, Members},
};
use crate::{
    GroupKind, MemberInfo,
    assignment::{LEAVING_EPOCH, Partition, by_topic, each_of},
    consumers::{has_room, member_info},
    coordinator::{Context, Kind},
    partitions::position_number,
    queue::{
        QueueIo, TopicRange,
        backlog::{Backlog, MAX_KEY_QUEUES, TAKE_BYTES, Takers, sharing},
        range_queue::{Lease, RangeQueue, Verdict},
        rows,
        tasks::{Server, Tasks},
    },
    table::Table,
};

const MAX_FETCHES: usize = 16_384;
/// A member has a session on each node, and each session has one fetch's records in work while the next is under way.
const FETCHES_PER_MEMBER: usize = 4;
/// How soon a member asks again, while the group has yet to find out where to begin one of its topics.
const UNBEGUN_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Share {
    members: Members,
    backlog: Backlog,
    tasks: Tasks,
    fetches: Fetches,
    arrivals: Arrival,
}

/// A waiting fetch's end of its [`Fetch`].
pub(super) struct Ticket {
    pub arrival: Arrival,
    pub served: oneshot::Receiver<Vec<LeasedPartition>>,
}

impl Share {
    pub(crate) fn restore(cx: &mut Context, io: Arc<QueueIo>) -> Result<Self> {
        let mut share = Self {
            backlog: Backlog::restore(cx, Takers::ShareConsumers)?,
            // A fetch of a group that was deleted must not be mistaken for a fetch of this one.
            arrivals: cx.runtime.random() >> 1,
            members: Members::restore(cx, cx.now + cx.metadata.group_settings(cx.name()).share.session_timeout)?,
            tasks: Tasks::new(io, cx.now),
            fetches: Fetches::default(),
        };
        share.on_timer(cx);
        Ok(share)
    }

    pub(crate) fn without_topics(table: &Table, io: Arc<QueueIo>, now: Instant) -> Result<Self> {
        Ok(Self {
            members: Members::restore(table, now)?,
            backlog: Backlog::empty(Takers::ShareConsumers),
            tasks: Tasks::new(io, now),
            fetches: Fetches::default(),
            arrivals: 0,
        })
    }

    /// Refuses an entry that this release cannot read whole.
    pub(crate) fn check(table: &Table) -> Result<()> {
        Members::restore(table, Instant::now())?;
        let mut others = table.entries(&[]).filter(|(key, _)| !matches!(key, [members::HEADER | members::MEMBER, ..]));
        others.try_for_each(|(key, value)| rows::check_entry(key, value))
    }

    /// The member's topics that the group has not begun, each with whether a member subscribed before it was made.
    pub(super) fn unbegun(&self, metadata: &Metadata, heartbeat: &MemberHeartbeat) -> Vec<(Arc<Topic>, bool)> {
        let names = heartbeat.topics.as_ref().map_or(self.members.subscription(&heartbeat.member), |it| &it.names);
        let begun = BTreeSet::from_iter(self.backlog.topics());
        let topics = BTreeSet::from_iter(names).into_iter().filter_map(|name| metadata.topic(name));
        topics.filter(|it| !begun.contains(&it.id)).map(|it| (it.clone(), self.members.have_awaited(it))).collect()
    }

    /// `starts` say where to begin the member's topics that are new to the group, in each of their partitions.
    pub(super) fn heartbeat(
        &mut self,
        cx: &mut Context,
        heartbeat: &MemberHeartbeat,
        starts: &[(Arc<Topic>, Vec<Offset>)],
    ) -> Result<MemberHeartbeatReply, ClassicVerdict> {
        let (id, metadata, now) = (&heartbeat.member, cx.metadata, cx.now);
        let has_room = has_room(cx, members::bytes_for(heartbeat));
        let liveness = metadata.group_settings(cx.name()).share;
        self.members.hear(cx, now + liveness.session_timeout, heartbeat, metadata.next_topic_id(), has_room)?;
        if heartbeat.epoch == LEAVING_EPOCH {
            return Ok(MemberHeartbeatReply { epoch: LEAVING_EPOCH, ..Default::default() });
        }
        cx.wake_at(now + liveness.session_timeout);
        for (topic, starts) in starts {
            if let Err(error) = self.begin(cx, topic.id, starts) {
                tracing::info!("refused a share consumer: {error}");
                return Err(ClassicVerdict::Full);
            }
        }
        let epoch = self.members.catch_up(cx, metadata, id, heartbeat.epoch);
        let topics = self.members.assignment(id, metadata, |topic| cx.has_topic(topic));
        let names = self.members.subscription(id).iter();
        let has_all = names.filter(|name| metadata.topic(name).is_some()).count() == topics.len();
        let interval = liveness.heartbeat_interval.min(if has_all { Duration::MAX } else { UNBEGUN_INTERVAL });
        let assignment = Some(PartitionList { topics });
        Ok(MemberHeartbeatReply { epoch, interval_ms: interval.as_millis() as u32, assignment, ..Default::default() })
    }

    /// Makes a fetch's acknowledgements, and has it wait for records if it wants any. Nothing is stored on an error.
    pub(super) fn enter(
        &mut self,
        cx: &mut Context,
        request: &ShareFetchRequest,
    ) -> Result<(ShareFetchReply, Option<Ticket>)> {
        if self.fetches.count() >= MAX_FETCHES {
            let why = format!("share group {:?} has {MAX_FETCHES} fetches waiting already", cx.name());
            return Err(ErrorKind::Overloaded.error(why));
        }
        let take = request.take.unwrap_or_default();
        // The nonce is the member's, since it may acknowledge through another session than it fetched through.
        let lease = Lease { nonce: crc_fast::crc64_nvme(request.member.as_bytes()), take, length: sharing(cx).lease };
        if take.is_retry() {
            self.abandon(cx, |other| other.is_of_same_request(take));
        }
        let outcomes = (0..).zip(&request.acks).map(|(index, acks)| (index, self.acknowledge(cx, acks, lease)));
        let refused = outcomes.filter(|(_, is_made)| !is_made).map(|(index, _)| index).collect();
        if request.closes_session {
            self.end_session(cx, take.id);
        }

        let (mut partitions, mut unread) = (Vec::new(), Vec::new());
        for partition in each_of(&request.partitions) {
            match self.range_queue_of(cx.metadata, partition) {
                Some(at) => partitions.push(at),
                None => unread.push(partition),
            }
        }
        let ticket = (!partitions.is_empty()).then(|| self.wait(cx, request, lease, partitions));
        self.reconsider(cx);
        Ok((ShareFetchReply { refused, unread: by_topic(unread), ..Default::default() }, ticket))
    }

    /// Forgets a fetch whose wait is over, and says which of its partitions cannot be read.
    pub(super) fn leave(&mut self, cx: &Context, arrival: Arrival) -> Vec<Partition> {
        let partitions = self.fetches.remove(arrival).into_iter().flat_map(|fetch| fetch.partitions);
        let faults = partitions.filter_map(|at| Some((at, self.backlog.fault(at)?)));
        // A group that was set past the end only has to wait.
        let faults = faults.filter(|(_, error)| error.log_end().is_none());
        let logged =
            faults.inspect(|(_, error)| tracing::debug!(group = ?cx.name(), %error, "cannot read for a share group"));
        BTreeSet::from_iter(logged.map(|(at, _)| (at.topic, at.number()))).into_iter().collect()
    }

    /// Ends these tries of fetches, whose answers reached nobody, and puts back what they were served.
    pub(super) fn abandon(&mut self, cx: &mut Context, is_abandoned: impl Fn(TakeTry) -> bool) {
        self.fetches.end(&is_abandoned);
        self.backlog.abandon(cx, is_abandoned);
    }

    /// Releases what was leased through a session.
    pub(super) fn end_session(&mut self, cx: &mut Context, session: u64) {
        self.fetches.end(|take| take.id == session);
        self.backlog.edit_all(|at, range_queue| {
            range_queue.revoke(|take| take.id == session, Takers::ShareConsumers.terms(cx, at.topic));
        });
    }

    /// A member that has lost its connection may still be at work, so where keys are ordered its leases must run out.
    pub(super) fn on_disconnected(&mut self, cx: &mut Context, session: u64) {
        if rows::is_ordered(cx) == Some(true) {
            self.fetches.end(|it| it.id == session)
        } else {
            self.end_session(cx, session)
        }
    }

    /// Begins a topic at these offsets of its partitions, unless the group has begun it.
    pub(super) fn begin(&mut self, cx: &mut Context, topic: TopicId, starts: &[Offset]) -> Result<()> {
        let Some(topic) = cx.metadata.topic_by_id(topic).filter(|_| !cx.has_topic(topic)) else { return Ok(()) };
        for (partition, &start) in (0..).zip(starts) {
            cx.set_position(topic.id, position_number(topic, partition), start);
        }
        self.backlog.add_topics(cx, &[topic]).inspect_err(|_| cx.remove_topic(topic.id))?;
        self.members.raise_epoch(cx);
        Ok(())
    }

    pub(super) fn reset(&mut self, cx: &mut Context, partition: Partition, start: Offset) {
        if let Some(TopicRange { topic, range }) = self.range_queue_of(cx.metadata, partition) {
            cx.set_position(topic, range, start);
            self.on_reset(cx, topic, range);
        }
    }

    pub(super) fn progress(&self) -> Vec<ShareProgress> {
        let range_queues = self.backlog.range_queues().map(|(at, range_queue)| ShareProgress {
            topic: at.topic.0,
            partition: at.number(),
            floor: range_queue.floor().0,
            frontier: range_queue.frontier().0,
            unfinished: range_queue.unfinished(),
        });
        range_queues.collect()
    }

    pub(crate) fn description(&self, metadata: &Metadata) -> DescribeMembersReply {
        let begun = BTreeSet::from_iter(self.backlog.topics());
        let members = self.members.descriptions().map(|member| MemberDescription {
            assignment: self.members.assignment(&member.id, metadata, |topic| begun.contains(&topic)),
            ..member
        });
        DescribeMembersReply {
            phase: if self.is_busy() { ClassicPhase::Stable } else { ClassicPhase::Empty }.into(),
            epoch: self.members.epoch(),
            assignor: "simple".to_owned(),
            members: members.collect(),
            ..Default::default()
        }
    }

    fn range_queue_of(&self, metadata: &Metadata, (topic, partition): Partition) -> Option<TopicRange> {
        let at = TopicRange { topic, range: position_number(metadata.topic_by_id(topic)?, partition) };
        self.backlog.range_queue(at).map(|_| at)
    }

    /// Says whether the member held all that it acknowledges in the partition. If not, nothing is done.
    fn acknowledge(&mut self, cx: &Context, of: &PartitionAcks, lease: Lease) -> bool {
        let Some(at) = self.range_queue_of(cx.metadata, (TopicId(of.topic), of.partition)) else { return false };
        let verdict = |ack: &ShareAck| match ack.verdict() {
            ShareVerdict::Accept => Verdict::Ack,
            ShareVerdict::Release if cx.runtime.sabotaged(Sabotage::ReleaseAccepts) => Verdict::Ack,
            ShareVerdict::Release => Verdict::Nack(None),
            ShareVerdict::Reject => Verdict::Reject,
            ShareVerdict::Renew => Verdict::Extend(lease.length),
        };
        let offsets = |ack: &ShareAck| Offset(ack.first)..Offset(ack.last.max(ack.first).saturating_add(1));
        let is_allowed = |ack: &ShareAck| {
            let is_held =
                |it: &RangeQueue| it.may_settle(offsets(ack), lease.nonce, verdict(ack), lease.take.is_retry(), cx.now);
            (ack.verdict() != ShareVerdict::Renew || sharing(cx).allows_renewal)
                && self.backlog.range_queue(at).is_some_and(is_held)
        };
        if !of.acks.iter().all(is_allowed) {
            return false;
        }
        let terms = Takers::ShareConsumers.terms(cx, at.topic);
        self.backlog.edit(at, |it| {
            of.acks.iter().for_each(|ack| it.settle_all(offsets(ack), lease.nonce, verdict(ack), terms))
        });
        true
    }

    fn wait(
        &mut self,
        cx: &mut Context,
        request: &ShareFetchRequest,
        lease: Lease,
        mut partitions: Vec<TopicRange>,
    ) -> Ticket {
        self.tasks.on_take::<Self>(cx, &mut self.backlog);
        // Any partition may come first, so that a busy one starves no other.
        let turn = cx.runtime.random() % partitions.len() as u64;
        partitions.rotate_left(turn as usize);
        let fair_share = MAX_KEY_QUEUES / (FETCHES_PER_MEMBER * self.members.count().max(1));
        let records = (request.max_records as usize).clamp(1, fair_share);
        let allowance = Allowance { records, bytes: (request.max_bytes as usize).clamp(1, TAKE_BYTES) };

        let (sender, served) = oneshot::channel();
        self.arrivals += 1;
        self.fetches.insert(self.arrivals, Fetch { lease, partitions, allowance, served: sender });
        // A feeder that is short of memory reads only what is waited for.
        self.backlog.has_new_wants = true;
        Ticket { arrival: self.arrivals, served }
    }

    /// Key order is turned on or off once every record that was handed out under the old rule is finished with. Says
    /// whether that is being waited for.
    fn follow_order(&mut self, cx: &mut Context) -> bool {
        let wanted = sharing(cx).is_key_ordered;
        if rows::is_ordered(cx).unwrap_or(false) == wanted {
            return false;
        }
        if !self.backlog.has_unfinished() {
            rows::set_ordered(cx, wanted);
            self.backlog.edit_all(|_, range_queue| range_queue.set_ordered(wanted));
        }
        self.backlog.has_unfinished()
    }
}

impl Server for Share {
    fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    fn tasks(&mut self) -> &mut Tasks {
        &mut self.tasks
    }

    fn reconsider(&mut self, cx: &mut Context) {
        if self.fetches.count() > 0 {
            let is_draining = self.follow_order(cx);
            self.fetches.serve(cx, Source { backlog: &mut self.backlog, sharing: sharing(cx), is_draining });
        }
        self.tasks.conclude::<Self>(cx, &mut self.backlog);
    }

    fn awaited(&mut self, cx: &mut Context) -> BTreeSet<TopicRange> {
        let source = Source { backlog: &mut self.backlog, sharing: sharing(cx), is_draining: false };
        self.fetches.awaited().filter(|&at| source.room(cx, at) > 0).collect()
    }
}

impl Kind for Share {
    fn number() -> u8 {
        GroupKind::Share.stored()
    }

    fn is_busy(&self) -> bool {
        self.members.count() > 0
    }

    /// Like a queue, a group that reads a topic never expires: it would come back at the end, past unread records.
    fn is_at_rest(&self) -> bool {
        !self.is_busy() && self.backlog.topics().next().is_none()
    }

    fn members(&self, metadata: &Metadata) -> Vec<MemberInfo> {
        self.description(metadata).members.into_iter().map(|member| member_info(member, metadata)).collect()
    }

    fn on_timer(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.members.expire(cx, now).inspect(|&next| cx.wake_at(next));
        self.backlog.on_timer(cx);
        self.reconsider(cx);
        self.tasks.on_timer(cx, &mut self.backlog, self.fetches.count() > 0);
    }

    /// Partitions that are added to a topic are read from their beginning.
    fn on_topics_changed(&mut self, cx: &mut Context) {
        self.backlog.drop_deleted(cx);
        for topic in Vec::from_iter(self.backlog.topics().filter_map(|topic| cx.metadata.topic_by_id(topic))) {
            if let Err(error) = self.backlog.add_topics(cx, &[topic]) {
                tracing::warn!(group = ?cx.name(), %error, "cannot read a topic's new partitions");
            }
        }
        self.reconsider(cx);
    }

    fn on_reset(&mut self, cx: &mut Context, topic: TopicId, range: u32) {
        if let Err(error) = self.backlog.reset(cx, TopicRange { topic, range }) {
            tracing::error!(group = ?cx.name(), %error, "cannot reset a partition");
        }
        self.tasks.conclude::<Self>(cx, &mut self.backlog);
    }
}
