//! Kafka's classic group protocol, as a state machine with no clock and no I/O.
//!
//! ```text
//! Empty ─► Joining ─► Syncing ─► Stable      Joining ends when every member has joined again, or time is up.
//!   ▲        │ ▲         │          │        Syncing ends when the leader has sent the assignments.
//!   └────────┘ └─────────┴──────────┘        A member that comes, goes or changes starts a rebalance.
//! ```
//!
//! Invariants: a group is `Empty` exactly when it has no members; some protocol is common to all of them; and only a
//! member of the current generation gets an assignment or may commit.

mod join;
mod member;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rangelog_peer::messages::{
    ClassicDescription, ClassicIdentity, ClassicMember, ClassicPhase, ClassicSyncReply, ClassicSyncRequest,
    ClassicVerdict as Verdict,
};
use tokio::time::Instant;

use self::member::{Invitation, Member};
pub(super) use self::{
    join::MAX_PROTOCOLS,
    member::{Profile, Promise, Protocol, at_once, refused_join, refused_sync},
};
use super::Sender;
use crate::millis;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    Joining {
        deadline: Instant,
        /// A group that was empty waits until then for more newcomers, since clients tend to start together.
        gathers_until: Option<Instant>,
    },
    Syncing,
    Stable,
}

#[derive(Default)]
pub(super) struct Rebalancer {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol: String,
    leader: String,
    members: BTreeMap<String, Member>,
    /// The member that each instance id stands for.
    instances: BTreeMap<String, String>,
    invitations: BTreeMap<String, Invitation>,
    /// Members and invitations that have changed since they were last stored.
    unstored: BTreeSet<String>,
    /// Why the latest rebalance began, until that has been logged.
    pub cause: Option<String>,
}

impl Rebalancer {
    /// A group of members that a coordinator has been assigning to. They rebalance at once, since none knows that it
    /// leads, and only a leader watches the topics.
    pub fn of_consumers(
        now: Instant,
        generation: i32,
        protocol_type: &str,
        members: impl Iterator<Item = (String, Profile)>,
    ) -> Self {
        let mut group = Self { generation, protocol_type: protocol_type.to_owned(), ..Self::default() };
        for (id, profile) in members {
            group.insert(&id, profile, now);
            group.unstored.insert(id);
        }
        if let Some(first) = group.members.keys().next() {
            group.leader = first.clone();
            group.protocol = group.vote();
            group.rebalance(now, || "only classic members are left".to_owned());
        }
        group
    }

    /// Has the joins and syncs that are waiting made again, of whatever takes this rebalancer's place.
    pub fn dissolve(&mut self) {
        self.members.iter_mut().for_each(|(id, member)| member.turn_away(id, Verdict::Undecided));
    }

    /// `has_room` says whether the group's state may grow by so many bytes.
    pub fn sync(
        &mut self,
        now: Instant,
        request: &ClassicSyncRequest,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<Promise<ClassicSyncReply>, Verdict> {
        let ClassicSyncRequest { member, instance, generation, protocol_type, protocol, .. } = request;
        self.check_sender(Sender { member, instance: instance.as_deref(), generation: *generation })?;
        if protocol_type.as_ref().is_some_and(|it| *it != self.protocol_type)
            || protocol.as_ref().is_some_and(|it| *it != self.protocol)
        {
            return Err(Verdict::WrongProtocol);
        }
        if self.is_joining() {
            return Err(Verdict::Rebalancing);
        }
        let sender = self.member(member);
        sender.sync_by = None;
        let promise = sender.sync.promise();
        if self.phase == Phase::Stable {
            self.hand_out(now, member);
        } else if *member == self.leader {
            self.assign(now, request, has_room)?;
        }
        Ok(promise)
    }

    pub fn heartbeat(&mut self, now: Instant, sender: Sender) -> Result<(), Verdict> {
        self.check_sender(sender)?;
        self.member(sender.member).renew(now);
        if self.is_joining() { Err(Verdict::Rebalancing) } else { Ok(()) }
    }

    /// Whether the sender may commit. Members do so as a rebalance begins, before they give up their ranges.
    pub fn allow_commit(&mut self, now: Instant, sender: Sender) -> Result<(), Verdict> {
        if sender.generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        self.check_sender(sender)?;
        if self.phase == Phase::Syncing {
            return Err(Verdict::Rebalancing);
        }
        self.member(sender.member).renew(now);
        Ok(())
    }

    /// A member of an older generation may have lost its partitions (KIP-447).
    pub fn allow_pending(&mut self, sender: Sender) -> Result<(), Verdict> {
        if sender.generation < 0 && self.phase == Phase::Empty { Ok(()) } else { self.check_sender(sender) }
    }

    /// An operator removes a static member by its instance id alone.
    pub fn leave(&mut self, now: Instant, who: &ClassicIdentity, reason: &str) -> Result<(), Verdict> {
        let id = match &who.instance {
            Some(instance) if who.member.is_empty() => self.instances.get(instance).ok_or(Verdict::UnknownMember)?,
            _ => &who.member,
        };
        let id = id.clone();
        if !self.withdraw_invitation(&id) {
            self.check_member(&id, who.instance.as_deref())?;
            self.remove(&id, Verdict::UnknownMember);
            self.rebalance(now, || format!("{id:?} left, saying {reason:?}"));
        }
        Ok(())
    }

    /// Does all that is due, and ends the joining if nothing is left to wait for. Call it after each join and leave.
    pub fn advance(&mut self, now: Instant) {
        let lapsed = self.invitations.extract_if(.., |_, invitation| invitation.expires <= now);
        self.unstored.extend(lapsed.map(|(id, _)| id));
        self.invitations.values_mut().for_each(|it| _ = it.expected_until.take_if(|until| *until <= now));
        for id in self.ids(|member| member.deadline().is_some_and(|deadline| deadline <= now)) {
            self.remove(&id, Verdict::UnknownMember);
            self.rebalance(now, || format!("{id:?} timed out"));
        }
        if let Phase::Joining { deadline, gathers_until } = &mut self.phase {
            gathers_until.take_if(|until| *until <= now);
            let expects_more = gathers_until.is_some()
                || self.invitations.values().any(|invitation| invitation.expected_until.is_some())
                || self.members.values().any(|member| !member.join.is_awaited());
            if *deadline <= now || !expects_more || self.members.is_empty() {
                self.end_joining(now);
            }
        }
        let members = self.members.len();
        assert_eq!(self.phase == Phase::Empty, members == 0, "the group is {:?} with {members} members", self.phase);
    }

    /// When [`Rebalancer::advance`] may next have something to do. Heartbeats and commits never make that earlier.
    pub fn next_deadline(&self) -> Option<Instant> {
        let joining = match self.phase {
            Phase::Joining { deadline, gathers_until } => Some(gathers_until.map_or(deadline, |it| it.min(deadline))),
            _ => None,
        };
        let invitations = self.invitations.values().map(Invitation::deadline);
        self.members.values().filter_map(Member::deadline).chain(invitations).chain(joining).min()
    }

    fn assign(
        &mut self,
        now: Instant,
        request: &ClassicSyncRequest,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<(), Verdict> {
        let assignments = BTreeMap::from_iter(request.assignments.iter().map(|it| (&*it.member, &it.assignment[..])));
        let assignment_of = |id: &str| assignments.get(id).copied().unwrap_or_default();
        let before: usize = self.members.values().map(|member| member.profile.assignment.len()).sum();
        let after: usize = self.members.keys().map(|id| assignment_of(id).len()).sum();
        if after > before && !has_room(after - before) {
            self.rebalance(now, || "its assignments are too large to store".to_owned());
            return Err(Verdict::Full);
        }
        self.phase = Phase::Stable;
        for id in self.ids(|_| true) {
            self.member(&id).profile.assignment = Bytes::copy_from_slice(assignment_of(&id));
            if self.members[&id].sync.is_awaited() {
                self.hand_out(now, &id);
            }
            self.unstored.insert(id);
        }
        Ok(())
    }

    fn hand_out(&mut self, now: Instant, id: &str) {
        let protocol_type = self.protocol_type.clone();
        let protocol = self.protocol.clone();
        let member = self.member(id);
        let assignment = member.profile.assignment.clone();
        member.sync.answer(ClassicSyncReply { verdict: Verdict::Accepted.into(), protocol_type, protocol, assignment });
        member.renew(now);
    }

    /// Has every member join again, unless they are doing so.
    fn rebalance(&mut self, now: Instant, cause: impl FnOnce() -> String) {
        if self.is_joining() {
            return;
        }
        for member in self.members.values_mut() {
            member.sync_by = None;
            if member.sync.is_awaited() {
                member.sync.answer(refused_sync(Verdict::Rebalancing));
                member.renew(now);
            }
        }
        self.phase = Phase::Joining { deadline: self.rebalance_deadline(now), gathers_until: None };
        self.cause = Some(cause());
    }

    fn rebalance_deadline(&self, now: Instant) -> Instant {
        now + millis(self.members.values().map(|member| member.profile.rebalance_timeout_ms).max().unwrap_or(0))
    }

    fn insert(&mut self, id: &str, profile: Profile, now: Instant) {
        self.instances.extend(profile.instance.clone().map(|instance| (instance, id.to_owned())));
        self.members.insert(id.to_owned(), Member::new(profile, now));
    }

    fn remove(&mut self, id: &str, verdict: Verdict) {
        let (id, mut member) = self.members.remove_entry(id).expect("only members are removed");
        member.turn_away(&id, verdict);
        member.profile.instance.inspect(|instance| _ = self.instances.remove(instance));
        self.unstored.insert(id);
    }

    fn withdraw_invitation(&mut self, id: &str) -> bool {
        self.invitations.remove_entry(id).map(|(id, _)| self.unstored.insert(id)).is_some()
    }

    fn check_member(&self, id: &str, instance: Option<&str>) -> Result<(), Verdict> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(Some(current)) if current != id => Err(Verdict::Fenced),
            Some(Some(_)) => Ok(()),
            None if self.members.contains_key(id) => Ok(()),
            _ => Err(Verdict::UnknownMember),
        }
    }

    fn check_sender(&self, sender: Sender) -> Result<(), Verdict> {
        self.check_member(sender.member, sender.instance)?;
        if sender.generation == self.generation { Ok(()) } else { Err(Verdict::WrongGeneration) }
    }

    fn member(&mut self, id: &str) -> &mut Member {
        self.members.get_mut(id).expect("the id has been checked")
    }

    fn ids(&self, is_wanted: impl Fn(&Member) -> bool) -> Vec<String> {
        self.members.iter().filter(|(_, member)| is_wanted(member)).map(|(id, _)| id.clone()).collect()
    }

    fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Joining { .. })
    }
}

/// What others may see.
impl Rebalancer {
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn expects_members(&self) -> bool {
        !self.invitations.is_empty()
    }

    pub fn generation(&self) -> i32 {
        self.generation
    }

    pub fn protocol_type(&self) -> &str {
        &self.protocol_type
    }

    pub fn profiles(&self) -> impl Iterator<Item = (&String, &Profile)> {
        self.members.iter().map(|(id, member)| (id, &member.profile))
    }

    /// The group's description, without its name, protocol and members.
    pub fn summary(&self) -> ClassicDescription {
        let phase = match self.phase {
            Phase::Empty => ClassicPhase::Empty,
            Phase::Joining { .. } => ClassicPhase::Joining,
            Phase::Syncing => ClassicPhase::Syncing,
            Phase::Stable => ClassicPhase::Stable,
        };
        ClassicDescription { phase: phase.into(), protocol_type: self.protocol_type.clone(), ..Default::default() }
    }

    /// As in Kafka, the protocol and the members' metadata are shown only while the group is stable. During a
    /// rebalance, each member is shown with its last assignment.
    pub fn description(&self) -> ClassicDescription {
        let protocol = (self.phase == Phase::Stable).then_some(&self.protocol);
        let describe = |(id, profile): (&String, &Profile)| ClassicMember {
            id: id.clone(),
            instance: profile.instance.clone(),
            metadata: protocol.and_then(|protocol| profile.metadata(protocol)).cloned().unwrap_or_default(),
            assignment: profile.assignment.clone(),
            client_id: profile.client_id.clone(),
            host: profile.host.clone(),
        };
        let members = self.profiles().map(describe).collect();
        ClassicDescription { protocol: protocol.cloned().unwrap_or_default(), members, ..self.summary() }
    }
}
