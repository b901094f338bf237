//! Members that speak the classic protocol, in a group whose coordinator assigns.
//!
//! Such a member is never the leader, and rebalances alone. Its generation is its epoch. A join says what it owns and
//! takes it a step towards its target, a sync tells it what it holds, and a heartbeat has it join again once there is
//! another step to take.

use rangelog_peer::messages::{ClassicIdentity, ClassicJoinRequest, ClassicVerdict as Verdict};
use tokio::time::Instant;

use super::{
    Profile, Reconciler, World,
    member::{Holds, Member},
};
use crate::{
    assignment::{Partition, Partitions},
    consumers::Sender,
};

/// A classic member, as it passes from one protocol's care to the other's.
pub struct Convert {
    pub id: String,
    pub profile: Profile,
    pub assigned: Partitions,
    /// What it owned when it last joined. It may be giving some of that up still.
    pub owned: Partitions,
}

impl Reconciler {
    /// A group of classic members that were all of this generation.
    pub fn of_classic(now: Instant, generation: i32, converts: Vec<Convert>) -> Self {
        let mut group = Self { epoch: generation, ..Self::default() };
        // What is assigned to one member is not another's, whatever that one once owned.
        let mut claim = |partitions: &Partitions| {
            Holds::from_iter(partitions.iter().filter(|&&it| group.held.insert(it)).map(|&it| (it, generation)))
        };
        let assigned = Vec::from_iter(converts.iter().map(|convert| claim(&convert.assigned)));
        let revoking = Vec::from_iter(converts.iter().map(|convert| claim(&convert.owned)));
        for ((Convert { id, profile, .. }, assigned), revoking) in converts.into_iter().zip(assigned).zip(revoking) {
            let target = assigned.keys().copied().collect();
            group.insert(&id, Member { epoch: generation, assigned, revoking, target, ..Member::new(profile, now) });
        }
        group
    }

    /// The group's generation and its members, once they are all classic, of one epoch, and have nothing to release.
    pub fn as_classic(&self) -> Option<(i32, Vec<Convert>)> {
        let epoch = self.members.values().next().map_or(self.epoch, |member| member.epoch);
        let is_ready = |it: &Member| it.is_classic() && it.epoch == epoch && it.revoking.is_empty();
        let convert = |(id, member): (&String, &Member)| Convert {
            id: id.clone(),
            profile: member.profile.clone(),
            assigned: member.assigned.keys().copied().collect(),
            owned: Partitions::new(),
        };
        self.members.values().all(is_ready).then(|| (epoch, self.members.iter().map(convert).collect()))
    }

    /// Gives the member's id and its epoch.
    pub fn classic_join<'a>(
        &mut self,
        now: Instant,
        request: &'a ClassicJoinRequest,
        profile: Profile,
        owns: &Partitions,
        world: &mut impl World,
    ) -> Result<(&'a str, i32), Verdict> {
        let is_newcomer = request.member.is_empty();
        let id = if is_newcomer { &request.fresh_id } else { &request.member };
        let earlier = self.earlier_id(id, request.instance.as_ref());

        // The group must be able to go back to the classic protocol, in which all members have a protocol in common.
        let others = self.members.iter().filter(|&(other, _)| Some(other) != earlier.as_ref());
        let others = Vec::from_iter(others.filter_map(|(_, other)| other.profile.classic.as_ref()));
        let is_common = |name: &str| others.iter().all(|other| other.protocols.iter().any(|it| it.name == name));
        if !request.protocols.iter().any(|protocol| is_common(&protocol.name)) {
            return Err(Verdict::WrongProtocol);
        }
        match (is_newcomer, &request.instance) {
            (true, None) if earlier.is_none() && request.takes_invitation => return Err(Verdict::Invited),
            (true, _) => {}
            // Invitations are not kept, but only a member that was removed can own anything.
            (false, None) if earlier.is_none() && owns.is_empty() => {}
            (false, instance) => _ = self.classic_member(id, instance.as_deref())?,
        }
        self.admit(now, id, earlier.as_deref(), profile, world)?;
        self.reconcile(now, id, self.members[id].epoch, Some(owns), world);
        let member = self.members.get_mut(id).expect("it has just been admitted");
        member.due_by = None;
        member.start_rebalance_timeout(now);
        Ok((id, member.epoch))
    }

    /// What the sender holds. `protocol` is the one that it believes to be in use.
    pub fn classic_sync(
        &mut self,
        now: Instant,
        sender: Sender,
        protocol: Option<&str>,
    ) -> Result<(String, Vec<Partition>), Verdict> {
        let epoch = self.epoch;
        let member = self.renew(now, sender)?;
        let own = member.profile.classic.iter().flat_map(|it| &it.protocols).next().map(|it| it.name.clone());
        let own = own.filter(|own| protocol.is_none_or(|it| it == own)).ok_or(Verdict::WrongProtocol)?;
        // One that is to release partitions learns which from this answer.
        if member.epoch < epoch && member.revoking.is_empty() {
            return Err(Verdict::Rebalancing);
        }
        member.due_by = None;
        Ok((own, member.assigned.keys().copied().collect()))
    }

    pub fn classic_heartbeat(&mut self, now: Instant, sender: Sender) -> Result<(), Verdict> {
        let member = self.classic_member(sender.member, sender.instance)?;
        // An eager member pauses for each join, so it joins once for all that it awaits.
        let can_take = member.awaited().next().is_some() && member.awaited().all(|it| !self.held.contains(&it));
        let is_due = member.epoch < self.epoch || !member.revoking.is_empty() || can_take;
        let member = self.renew(now, sender)?;
        if is_due {
            member.start_rebalance_timeout(now);
            return Err(Verdict::Rebalancing);
        }
        Ok(())
    }

    /// An operator removes a member of either protocol in this way, and a static one by its instance id alone.
    pub fn classic_leave(&mut self, who: &ClassicIdentity, reason: &str) -> Result<(), Verdict> {
        let id = match &who.instance {
            Some(instance) if who.member.is_empty() => self.instances.get(instance).ok_or(Verdict::UnknownMember)?,
            _ => &who.member,
        };
        let id = id.clone();
        self.member_as(&id, who.instance.as_deref())?;
        self.remove(&id);
        self.change = Some(format!("{id:?} left, saying {reason:?}"));
        Ok(())
    }

    fn classic_member(&self, id: &str, instance: Option<&str>) -> Result<&Member, Verdict> {
        Some(self.member_as(id, instance)?).filter(|member| member.is_classic()).ok_or(Verdict::UnknownMember)
    }

    fn renew(&mut self, now: Instant, sender: Sender) -> Result<&mut Member, Verdict> {
        if self.classic_member(sender.member, sender.instance)?.epoch != sender.generation {
            return Err(Verdict::WrongGeneration);
        }
        let member = self.members.get_mut(sender.member).expect("the id has been checked");
        member.last_heard = now;
        Ok(member)
    }
}
