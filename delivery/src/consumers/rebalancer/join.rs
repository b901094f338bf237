//! The first half of a rebalance: who may join, and how those who did become a generation.

use std::cmp::Reverse;

use prost::Message;
use rangelog_peer::messages::{ClassicJoinReply, ClassicJoinRequest, ClassicMember, ClassicVerdict as Verdict};
use tokio::time::Instant;

use super::{
    Phase, Rebalancer,
    member::{Invitation, Profile, Promise, at_once, refused_join},
};
use crate::{
    consumers::{MAX_MEMBERS, MEMBER_BYTES},
    millis,
};

/// Clients offer a handful. Finding those in common costs the square of it, for each member.
pub const MAX_PROTOCOLS: usize = 16;

type JoinPromise = Promise<ClassicJoinReply>;

impl Rebalancer {
    /// `has_room` says whether the group's state may grow by so many bytes.
    pub fn join(
        &mut self,
        now: Instant,
        request: &ClassicJoinRequest,
        has_room: impl FnOnce(usize) -> bool,
    ) -> Result<JoinPromise, Verdict> {
        let is_newcomer = request.member.is_empty();
        let id = if is_newcomer { &request.fresh_id } else { &request.member };
        // The sender's id, if it is a member already. A static member that has restarted had another id.
        let earlier = request.instance.as_ref().and_then(|instance| self.instances.get(instance));
        let earlier = earlier.or(self.members.contains_key(id).then_some(id)).cloned();
        let is_invited = request.instance.is_none() && self.invitations.contains_key(id);

        if earlier.is_none() && !is_invited && self.members.len() + self.invitations.len() >= MAX_MEMBERS {
            return Err(Verdict::Full);
        }
        self.check_protocols(request, earlier.as_ref())?;
        if !is_newcomer && !is_invited {
            self.check_member(id, request.instance.as_deref())?;
        }
        let before = earlier.as_ref().map(|earlier| &self.members[earlier].profile);
        let profile = Profile::of(request, before);
        let growth = match before {
            Some(before) => profile.encoded_len().saturating_sub(before.encoded_len()),
            None => MEMBER_BYTES + 2 * id.len() + request.protocol_type.len() + profile.encoded_len(),
        };
        if growth > 0 && !has_room(growth) {
            return Err(Verdict::Full);
        }

        self.unstored.insert(id.clone());
        Ok(match earlier {
            Some(earlier) if is_newcomer && request.instance.is_some() => self.restart(now, request, &earlier, profile),
            Some(_) => self.rejoin(now, request, id, profile),
            // A client that gives up waiting and tries again would otherwise leave a member behind each time.
            None if is_newcomer && request.instance.is_none() && request.takes_invitation => {
                self.invitations.insert(id.clone(), Invitation::new(request.session_timeout_ms, now));
                at_once(refused_join(id, Verdict::Invited))
            }
            None => self.admit(now, request, id, profile),
        })
    }

    fn check_protocols(&self, request: &ClassicJoinRequest, earlier: Option<&String>) -> Result<(), Verdict> {
        let is_of_type = match self.phase {
            Phase::Empty => !request.protocol_type.is_empty(),
            _ => request.protocol_type == self.protocol_type,
        };
        let others = || self.profiles().filter(|&(id, _)| Some(id) != earlier);
        let is_common = |name: &str| others().all(|(_, other)| other.metadata(name).is_some());
        let offered = &request.protocols;
        let fits = is_of_type && offered.len() <= MAX_PROTOCOLS && offered.iter().any(|it| is_common(&it.name));
        if fits { Ok(()) } else { Err(Verdict::WrongProtocol) }
    }

    fn admit(&mut self, now: Instant, request: &ClassicJoinRequest, id: &str, profile: Profile) -> JoinPromise {
        let is_first = self.phase == Phase::Empty;
        if is_first {
            self.protocol_type = request.protocol_type.clone();
            self.leader = id.to_owned();
        }
        self.withdraw_invitation(id);
        self.insert(id, profile, now);
        let promise = self.await_generation(now, request, id, "joined");
        if let Phase::Joining { gathers_until, .. } = &mut self.phase
            && (is_first || gathers_until.is_some())
        {
            *gathers_until = Some(now + millis(request.gathering_ms));
        }
        promise
    }

    fn rejoin(&mut self, now: Instant, request: &ClassicJoinRequest, id: &str, profile: Profile) -> JoinPromise {
        let member = self.member(id);
        let is_same = member.profile.protocols == profile.protocols;
        member.profile = profile;
        member.renew(now);
        // A member with unchanged protocols has only missed its answer. But this is also how a leader asks for a
        // rebalance, when it sees that a topic has gained partitions.
        if is_same && (self.phase == Phase::Syncing || self.phase == Phase::Stable && id != self.leader) {
            return at_once(self.welcome(id));
        }
        self.await_generation(now, request, id, "joined again")
    }

    /// A static member takes the place and the assignment of its earlier self, and disturbs nobody if it can (KIP-345).
    fn restart(&mut self, now: Instant, request: &ClassicJoinRequest, earlier: &str, profile: Profile) -> JoinPromise {
        let id = &request.fresh_id;
        let leader = self.leader.clone();
        self.remove(earlier, Verdict::Fenced);
        self.insert(id, profile, now);
        if leader == earlier {
            self.leader = id.clone();
        }
        // While the group is syncing, the leader may be assigning to the earlier id.
        if self.phase != Phase::Stable || self.vote() != self.protocol {
            return self.await_generation(now, request, id, "restarted");
        }
        let welcome = self.welcome(id);
        at_once(match self.leader == *id {
            false => welcome,
            true if request.can_skip_assignment => ClassicJoinReply { skip_assignment: true, ..welcome },
            // No other member would get the assignments that it made, so it is not told that it leads.
            true => ClassicJoinReply { leader, members: Vec::new(), ..welcome },
        })
    }

    fn await_generation(&mut self, now: Instant, request: &ClassicJoinRequest, id: &str, what: &str) -> JoinPromise {
        self.rebalance(now, || format!("{id:?} {what}, saying {:?}", request.reason));
        self.member(id).join.promise()
    }

    /// Makes a generation of those who have joined. A static member that has not joined stays until its session ends.
    pub(super) fn end_joining(&mut self, now: Instant) {
        for id in self.ids(|member| !member.join.is_awaited() && member.profile.instance.is_none()) {
            self.remove(&id, Verdict::UnknownMember);
        }
        let joined = self.ids(|member| member.join.is_awaited());
        let deadline = self.rebalance_deadline(now);
        if joined.is_empty() && self.has_members() {
            // There is nobody to lead.
            self.phase = Phase::Joining { deadline, gathers_until: None };
            return;
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        let Some(first) = joined.first() else {
            self.phase = Phase::Empty;
            self.protocol.clear();
            self.leader.clear();
            return;
        };
        if !joined.contains(&self.leader) {
            self.leader = first.clone();
        }
        self.protocol = self.vote();
        self.phase = Phase::Syncing;
        self.members.values_mut().for_each(|member| member.sync_by = Some(deadline));
        for id in joined {
            let welcome = self.welcome(&id);
            let member = self.member(&id);
            member.join.answer(welcome);
            member.renew(now);
        }
    }

    /// Each member votes for its favourite among the protocols that all have, and the leader breaks a tie.
    pub(super) fn vote(&self) -> String {
        let mut common = Vec::from_iter(self.members[&self.leader].profile.protocols.iter().map(|it| &it.name));
        common.retain(|name| self.profiles().all(|(_, profile)| profile.metadata(name).is_some()));
        let mut votes = vec![0; common.len()];
        for (_, profile) in self.profiles() {
            let favourite = profile.protocols.iter().find_map(|it| common.iter().position(|&name| *name == it.name));
            favourite.inspect(|&index| votes[index] += 1);
        }
        let winner = common.into_iter().zip(votes).min_by_key(|&(_, votes)| Reverse(votes));
        winner.map(|(name, _)| name.clone()).unwrap_or_default()
    }

    fn welcome(&self, id: &str) -> ClassicJoinReply {
        let for_leader = |(id, profile): (&String, &Profile)| ClassicMember {
            id: id.clone(),
            instance: profile.instance.clone(),
            metadata: profile.metadata(&self.protocol).cloned().unwrap_or_default(),
            ..Default::default()
        };
        ClassicJoinReply {
            verdict: Verdict::Accepted.into(),
            member: id.to_owned(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            members: if id == self.leader { self.profiles().map(for_leader).collect() } else { Vec::new() },
        }
    }
}
