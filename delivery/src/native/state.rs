//! A native group on its coordinator: its members, their leases, and who holds which range.
//!
//! Members and holds are stored, so a new coordinator carries on where the last one stopped, and nobody pauses. Leases
//! are not: each begins afresh with an epoch, which is later than any renewal that an earlier coordinator answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rangelog_cluster::Metadata;
use rangelog_peer::messages::{
    GrantOffset, Holding, Holdings, NativeCommitRequest, NativeJoinRequest, NativeSendRequest,
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId};
use rangelog_runtime::Sabotage;
use tokio::{sync::watch, time::Instant};

use super::{
    LEASE,
    assign::{Hold, MemberId, plan},
    passes,
    stored::{self, Row},
    unreported,
};
use crate::{
    GroupKind, MemberInfo,
    coordinator::{Context, Kind},
    partitions,
    pending::{self, TRANSACTION_BYTES},
    removals,
    table::{Commit, POSITION_BYTES, Table},
};

const MAX_MEMBERS: usize = 2048;
/// The coordinator waits this much longer than a frontend believes in a lease. Their clocks may run differently, and a
/// client takes two seconds to notice that its frontend has fallen silent.
const LEASE_MARGIN: Duration = Duration::from_secs(3);
/// About what a member, and a hold, add to the table.
const MEMBER_BYTES: usize = 512;
const HOLD_BYTES: usize = 88;

#[derive(Default)]
pub(crate) struct Native {
    members: BTreeMap<MemberId, Member>,
    /// For each topic that has members, by range number.
    holds: BTreeMap<TopicId, BTreeMap<u32, Hold>>,
    last_grant: Option<u64>,
}

struct Member {
    topic: TopicId,
    host: String,
    expires: Instant,
    /// When this coordinator first knew of the member, and when the member's last heartbeat came.
    joined: Instant,
    last_heartbeat: Option<Instant>,
    /// It has less than its share until recalled ranges come back.
    is_short: bool,
    /// Rises when its holdings change. It is closed when the member is gone.
    version: watch::Sender<u64>,
}

impl Member {
    fn new(topic: TopicId, host: String, cx: &mut Context) -> Self {
        let expires = cx.now + LEASE + LEASE_MARGIN;
        cx.wake_at(expires);
        let version = watch::Sender::new(0);
        Self { topic, host, expires, joined: cx.now, last_heartbeat: None, is_short: false, version }
    }
}

impl Native {
    pub(crate) fn restore(cx: &mut Context) -> Result<Self> {
        let mut group = Self::default();
        for row in stored::rows(cx).collect::<Result<Vec<_>>>()? {
            match row {
                Row::LastGrant(grant) => group.last_grant = Some(grant),
                Row::Member { id, topic, host } => _ = group.members.insert(id, Member::new(topic, host, cx)),
                Row::Hold { topic, range, hold } if group.members.contains_key(&hold.member) => {
                    group.holds.entry(topic).or_default().insert(range, hold);
                }
                // Members sort first. A hold can be without its member only after a loss that an operator accepted.
                Row::Hold { topic, range, .. } => stored::remove_hold(cx, topic, range),
                Row::Unreported { .. } | Row::Passes { .. } => {}
            }
        }
        group.on_topics_changed(cx);
        Ok(group)
    }

    /// The state of a group whose table has been checked, if it has no members.
    pub(crate) fn at_rest(table: &Table) -> Option<Self> {
        let mut last_grant = None;
        for row in stored::rows(table) {
            match row.expect("the table has been checked") {
                Row::LastGrant(grant) => last_grant = Some(grant),
                Row::Member { .. } | Row::Hold { .. } => return None,
                Row::Unreported { .. } | Row::Passes { .. } => {}
            }
        }
        Some(Self { last_grant, ..Self::default() })
    }

    pub(super) fn join(&mut self, cx: &mut Context, request: &NativeJoinRequest) -> Result<Holdings> {
        let id = request.member;
        let topic = TopicId(request.topic);
        if let Some(member) = self.members.get_mut(&id) {
            member.expires = cx.now + LEASE + LEASE_MARGIN;
            return self.holdings(cx, id);
        }
        let ranges = match cx.metadata.topic_by_id(topic) {
            Some(topic) => topic.ranges.iter().len(),
            None if cx.is_deleted(topic) => return Err(ErrorKind::UnknownTopic.error("the topic has been deleted")),
            None => return Err(ErrorKind::Unavailable.error("the group's coordinator has not heard of the topic yet")),
        };
        partitions::check_unused(cx, cx.name(), topic)?;
        let replaced = request.replaces.filter(|old| self.members.get(old).is_some_and(|old| old.topic == topic));
        if self.members.len() >= MAX_MEMBERS && replaced.is_none() {
            let why = format!("group {:?} has {MAX_MEMBERS} members, and can have no more", cx.name());
            return Err(ErrorKind::Conflict.error(why));
        }
        let unheld = if self.holds.contains_key(&topic) { 0 } else { ranges };
        let unplaced = if cx.has_topic(topic) { 0 } else { ranges };
        cx.check_room(MEMBER_BYTES + unheld * HOLD_BYTES + unplaced * POSITION_BYTES)?;

        if !cx.has_topic(topic) {
            cx.add_topic(topic);
            request.initial.iter().for_each(|it| cx.set_position(topic, it.range, Offset(it.offset)));
            match request.passes {
                Some(inherited) => passes::inherit(cx, topic, inherited),
                None => passes::begin(cx, topic),
            }
        } else if request.replaces.is_none() && !self.members.values().any(|member| member.topic == topic) {
            passes::renew(cx, topic);
        }
        Row::Member { id, topic, host: request.host.clone() }.put(cx);
        self.members.insert(id, Member::new(topic, request.host.clone(), cx));
        if let Some(old) = replaced {
            for (range, hold) in Vec::from_iter(self.held_by(old)) {
                self.set_hold(cx, topic, range, Some(Hold { member: id, ..hold }));
            }
            self.dismiss(cx, old);
        }
        self.rebalance(cx, topic);
        self.holdings(cx, id)
    }

    /// Extends a lease, and gives the means to wait for the member's holdings to change.
    pub(super) fn renew(&mut self, cx: &Context, id: MemberId) -> Result<watch::Receiver<u64>> {
        let member = self.members.get_mut(&id).ok_or_else(|| not_a_member(cx.name()))?;
        member.expires = cx.now + LEASE + LEASE_MARGIN;
        member.last_heartbeat = Some(cx.now);
        Ok(member.version.subscribe())
    }

    pub(super) fn holdings(&self, cx: &Context, id: MemberId) -> Result<Holdings> {
        let member = self.members.get(&id).ok_or_else(|| not_a_member(cx.name()))?;
        let are_losses_counted =
            cx.metadata.topic_by_id(member.topic).is_some_and(|topic| removals::are_counted(cx, topic));
        let holding = |(range, Hold { grant, is_recalled, .. })| {
            let unreported = stored::unreported_in(cx, member.topic, range);
            let position = || cx.position(member.topic, range).map(|it| it.0).or(are_losses_counted.then_some(0));
            let offset = unreported.as_ref().map(|offsets| offsets.start.0).or_else(position);
            Holding { range, grant, is_recalled, offset, removed_end: unreported.map(|offsets| offsets.end.0) }
        };
        let version = *member.version.borrow();
        let ranges = self.held_by(id).map(holding).collect();
        let awaits_more = member.is_short || self.may_inherit(id, member);
        Ok(Holdings { epoch: cx.epoch(), version, ranges, awaits_more, passes: passes::of(cx, member.topic) })
    }

    /// Whether the topic is shared with a member that has given no sign of life since this one joined. It may have been
    /// killed, or be an earlier try of the same subscriber, and then nobody else is going to read its ranges.
    fn may_inherit(&self, id: MemberId, member: &Member) -> bool {
        let mut holds = self.holds.get(&member.topic).into_iter().flat_map(BTreeMap::values);
        let mut others = self.members.iter().filter(|&(&other, it)| other != id && it.topic == member.topic);
        holds.any(|hold| hold.member != id || hold.is_recalled)
            && others.any(|(_, other)| other.last_heartbeat < Some(member.joined))
    }

    /// Returns the acknowledged ranges that the member does not hold.
    pub(super) fn commit(&mut self, cx: &mut Context, request: &NativeCommitRequest) -> Result<Vec<u32>> {
        let topic = self.members.get(&request.member).ok_or_else(|| not_a_member(cx.name()))?.topic;
        let is_held = |it: &&GrantOffset| {
            let hold = self.holds.get(&topic).and_then(|holds| holds.get(&it.range));
            hold.is_some_and(|hold| (hold.member, hold.grant) == (request.member, it.grant))
        };
        let (held, lost): (Vec<&GrantOffset>, Vec<_>) = request.acknowledged.iter().partition(is_held);
        let released = Vec::from_iter(request.released.iter().filter(is_held));

        let lineage = cx.metadata.topic_by_id(topic).and_then(|topic| topic.lineage.as_ref());
        let finishes =
            |it: &&GrantOffset| lineage.is_some_and(|lineage| !lineage.has_more(it.range, Offset(it.offset)));
        let has_finished = held.iter().any(finishes);
        if !held.is_empty() {
            passes::on_commit(cx, topic);
        }
        for &GrantOffset { range, offset, .. } in held {
            // A request that was given up on may still arrive after its successor.
            if !unreported::commit(cx, topic, range, Offset(offset))
                && cx.position(topic, range).is_none_or(|position| position.0 < offset)
            {
                cx.set_position(topic, range, Offset(offset));
            }
        }
        if has_finished || !released.is_empty() {
            released.into_iter().for_each(|it| self.set_hold(cx, topic, it.range, None));
            self.rebalance(cx, topic);
        }
        Ok(lost.into_iter().map(|it| it.range).collect())
    }

    /// Takes positions that count once their transaction commits: all of them, or none if one's range is not its sender's.
    pub(super) fn send(&mut self, cx: &mut Context, request: NativeSendRequest) -> Result<()> {
        let topic = TopicId(request.topic);
        let holds = self.holds.get(&topic);
        let is_lost = |it: &&GrantOffset| match holds {
            Some(holds) => holds.get(&it.range).is_none_or(|hold| hold.grant != it.grant),
            None => it.grant != 0,
        };
        if let Some(lost) = request.positions.iter().find(is_lost) {
            let why = format!(
                "range {} is not held under that grant in group {:?}; abort the transaction",
                lost.range,
                cx.name()
            );
            return Err(ErrorKind::RangeLost.error(why));
        }
        partitions::check_unused(cx, cx.name(), topic)?;
        cx.check_room(TRANSACTION_BYTES + request.positions.len() * POSITION_BYTES)?;
        let (producer, transaction) = pending::parts_of(request.pending_in.unwrap_or_default());
        cx.open_transaction(producer, &transaction)?;
        for GrantOffset { range, offset, .. } in request.positions {
            let offset = offset.try_into().unwrap_or(i64::MAX);
            cx.set_pending(producer, topic, range, &Commit { offset, ..Commit::default() });
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, cx: &mut Context, id: MemberId) {
        if let Some(topic) = self.dismiss(cx, id) {
            self.rebalance(cx, topic);
        }
    }

    /// Removes a member and frees its ranges. Returns the topic that is then to be rebalanced.
    fn dismiss(&mut self, cx: &mut Context, id: MemberId) -> Option<TopicId> {
        let held = Vec::from_iter(self.held_by(id));
        let topic = self.members.remove(&id)?.topic;
        stored::remove_member(cx, id);
        held.into_iter().for_each(|(range, _)| self.set_hold(cx, topic, range, None));
        Some(topic)
    }

    fn dismiss_all(&mut self, cx: &mut Context, is_gone: impl Fn(&Context, &Member) -> bool) -> BTreeSet<TopicId> {
        let gone = Vec::from_iter(self.members.iter().filter(|(_, member)| is_gone(cx, member)).map(|(&id, _)| id));
        gone.into_iter().filter_map(|id| self.dismiss(cx, id)).collect()
    }

    fn rebalance(&mut self, cx: &mut Context, topic: TopicId) {
        let metadata = cx.metadata;
        metadata.topic_by_id(topic).into_iter().for_each(|topic| unreported::gather(cx, metadata, topic));
        let members = Vec::from_iter(self.members.iter().filter(|(_, it)| it.topic == topic).map(|(&id, _)| id));
        if members.is_empty() {
            self.holds.remove(&topic);
            return;
        }
        let due = due_ranges(cx, topic);
        let holds = self.holds.entry(topic).or_default();
        // A new coordinator's metadata may be older than its predecessor's, so a range that it has yet to hear of keeps
        // its holder.
        let made = cx.metadata.topic_by_id(topic).map_or(0, |topic| topic.ranges.made());
        let finished =
            holds.range(..made).filter(|(range, hold)| !hold.is_recalled && due.binary_search(range).is_err());
        let mut recall = Vec::from_iter(finished.map(|(&range, _)| range));
        let unheard_of = holds.range(made..).map(|(&range, _)| range);
        let due = Vec::from_iter(due.into_iter().filter(|&range| range < made).chain(unheard_of));
        let plan = plan(&Vec::from_iter(due.iter().map(|range| holds.get(range).copied())), members.into_iter());

        recall.extend(plan.recall.into_iter().map(|index| due[index as usize]));
        for range in recall {
            self.set_hold(cx, topic, range, Some(Hold { is_recalled: true, ..self.holds[&topic][&range] }));
        }
        // A range's next holder must begin where the last one's transaction leaves it (T6).
        let waits = !cx.runtime.sabotaged(Sabotage::IgnorePendingPositions);
        let (pending, free): (Vec<_>, Vec<_>) =
            plan.give.into_iter().partition(|&(index, _)| waits && cx.is_pending(topic, due[index as usize]));
        free.into_iter().for_each(|(index, member)| self.give(cx, topic, due[index as usize], member));
        for (id, member) in self.members.iter_mut().filter(|(_, member)| member.topic == topic) {
            let is_short = plan.short.binary_search(id).is_ok() || pending.iter().any(|(_, member)| member == id);
            if std::mem::replace(&mut member.is_short, is_short) != is_short {
                member.version.send_modify(|version| *version += 1);
            }
        }
    }

    fn give(&mut self, cx: &mut Context, topic: TopicId, range: u32, member: MemberId) {
        let holder = self.holds.get(&topic).and_then(|holds| holds.get(&range));
        assert!(holder.is_none(), "range {range} would be given to {member:x}, and is still held: {holder:?}");
        // Grants begin at random, so that a deleted group's grant means nothing to a new group of that name.
        let grant = self.last_grant.unwrap_or_else(|| cx.runtime.random() >> 16) + 1;
        self.last_grant = Some(grant);
        Row::LastGrant(grant).put(cx);
        self.set_hold(cx, topic, range, Some(Hold { member, grant, is_recalled: false }));
    }

    fn set_hold(&mut self, cx: &mut Context, topic: TopicId, range: u32, hold: Option<Hold>) {
        match hold {
            Some(hold) => Row::Hold { topic, range, hold }.put(cx),
            None => stored::remove_hold(cx, topic, range),
        }
        let holds = self.holds.entry(topic).or_default();
        let earlier = holds.remove(&range);
        holds.extend(hold.map(|hold| (range, hold)));
        let affected = earlier.into_iter().chain(hold).filter_map(|hold| self.members.get(&hold.member));
        affected.for_each(|member| member.version.send_modify(|version| *version += 1));
    }

    fn held_by(&self, id: MemberId) -> impl Iterator<Item = (u32, Hold)> {
        let holds = self.members.get(&id).and_then(|member| self.holds.get(&member.topic)).into_iter().flatten();
        holds.filter(move |(_, hold)| hold.member == id).map(|(&range, &hold)| (range, hold))
    }
}

impl Kind for Native {
    fn number() -> u8 {
        GroupKind::Native as u8
    }

    fn is_busy(&self) -> bool {
        !self.members.is_empty()
    }

    fn is_at_rest(&self) -> bool {
        !self.is_busy()
    }

    fn members(&self, _: &Metadata) -> Vec<MemberInfo> {
        let info = |(&id, member): (&MemberId, &Member)| MemberInfo {
            id: super::member_name(id),
            host: member.host.clone(),
            ranges: self.held_by(id).map(|(range, _)| (member.topic, range)).collect(),
        };
        self.members.iter().map(info).collect()
    }

    fn on_timer(&mut self, cx: &mut Context) {
        for topic in self.dismiss_all(cx, |cx, member| member.expires <= cx.now) {
            self.rebalance(cx, topic);
        }
        self.members.values().for_each(|member| cx.wake_at(member.expires));
    }

    fn on_topics_changed(&mut self, cx: &mut Context) {
        self.dismiss_all(cx, |cx, member| cx.is_deleted(member.topic));
        stored::drop_deleted(cx);
        let topics = Vec::from_iter(self.holds.keys().copied().chain(cx.topics()));
        topics.into_iter().for_each(|topic| self.rebalance(cx, topic));
        if cx.topics().next().is_none() && !self.is_busy() {
            cx.remove_all(&[]);
        }
    }

    fn on_reset(&mut self, cx: &mut Context, topic: TopicId, _: u32) {
        self.rebalance(cx, topic);
    }

    fn on_settled(&mut self, cx: &mut Context, topic: TopicId) {
        passes::on_commit(cx, topic);
        self.rebalance(cx, topic);
    }

    fn on_topic_reset(&mut self, cx: &mut Context, topic: TopicId, begins_again: bool) {
        if begins_again { passes::begin(cx, topic) } else { passes::inherit(cx, topic, 0) }
    }
}

/// The ranges that members should hold, in order. In an elastic topic, a range is due once the group has committed the
/// ends of its parents, whoever held them, and until it has committed its own. One whose records have been deleted is
/// due until a member has been told of those that the group had not read.
fn due_ranges(cx: &Context, id: TopicId) -> Vec<u32> {
    let Some(topic) = cx.metadata.topic_by_id(id) else { return Vec::new() };
    let Some(lineage) = topic.lineage.as_ref().filter(|_| !cx.runtime.sabotaged(Sabotage::ChildrenBeforeParents))
    else {
        return topic.ranges.numbers().collect();
    };
    let are_losses_counted = removals::are_counted(cx, topic);
    let mut due = lineage.ready(|range, kin| {
        kin.is_drained && !are_losses_counted || Some(cx.position(id, range).unwrap_or_default()) >= kin.end
    });
    due.extend(stored::unreported(cx, id).map(|(range, _)| range));
    due.sort_unstable();
    due.dedup();
    due
}

pub(super) fn not_a_member(group: &str) -> Error {
    ErrorKind::RangeLost.error(format!("the subscription is no longer a member of group {group:?}"))
}
