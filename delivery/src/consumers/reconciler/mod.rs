//! Kafka's consumer protocol (KIP-848), as a state machine with no clock and no I/O.
//!
//! Whenever the members, their subscriptions or their topics change, the group's epoch rises and each member gets a new
//! target. Each then moves towards its target by itself, a heartbeat at a time: it is told what to release, says that
//! it has, enters the group's epoch, and is given the rest as others release it. One whose target is unchanged never
//! pauses.
//!
//! Invariant (G1): no partition is held by two members. A member holds one from the answer that gives it, until the
//! member has said that it no longer owns it or has been removed.

mod assignors;
mod classic;
mod heartbeat;
mod member;
mod stored;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use prost::Message;
use rangelog_peer::messages::{ClassicPhase, ClassicVerdict as Verdict, DescribeMembersReply};
use tokio::time::Instant;

pub use self::assignors::Assignor;
pub(crate) use self::stored::is_stored_in;
use self::{assignors::Candidate, member::Member};
pub(super) use self::{
    assignors::Topics,
    classic::Convert,
    member::{ClassicTerms, Pattern, Profile, Subscription},
};
use super::{MAX_MEMBERS, MEMBER_BYTES, Sender};
use crate::assignment::{Partition, Partitions};

/// About what a partition takes in the rows of the members that hold it and await it.
const PARTITION_BYTES: usize = 12;

/// What the protocol needs to know of the cluster.
pub(super) trait World {
    /// The topics that a subscription stands for now.
    fn topics_of(&mut self, subscription: &Subscription) -> Arc<Topics>;

    /// Whether an answer of [`World::topics_of`] may have changed since this was last asked.
    fn has_changed(&mut self) -> bool;

    /// Whether the group's state may grow by so many bytes.
    fn has_room(&self, bytes: usize) -> bool;

    /// For a simulation, which proves that its checker would notice.
    fn ignores_holders(&self) -> bool {
        false
    }
}

#[derive(Default)]
pub(super) struct Reconciler {
    epoch: i32,
    members: BTreeMap<String, Member>,
    /// The member that each instance id stands for.
    instances: BTreeMap<String, String>,
    /// The partitions that some member holds.
    held: Partitions,
    /// Why the members need new targets, until they have them.
    change: Option<String>,
    /// Members that have changed since they were last stored.
    unstored: BTreeSet<String>,
    /// Why the epoch last rose, until that has been logged.
    pub cause: Option<String>,
}

impl Reconciler {
    /// Removes the members whose time is up, and brings the targets up to date.
    pub fn advance(&mut self, now: Instant, session_timeout: Duration, world: &mut impl World) {
        let late = self.members.iter().filter(|(_, member)| member.deadline(session_timeout) <= now);
        for id in Vec::from_iter(late.map(|(id, _)| id.clone())) {
            self.remove(&id);
            self.change = Some(format!("{id:?} timed out"));
        }
        self.retarget(world);
    }

    /// When [`Reconciler::advance`] may next remove a member.
    pub fn next_deadline(&self, session_timeout: Duration) -> Option<Instant> {
        self.members.values().map(|member| member.deadline(session_timeout)).min()
    }

    /// A member whose epoch has risen meanwhile may still commit for the partitions that it has held all along.
    pub fn allow_commit(&self, sender: Sender, mut partitions: impl Iterator<Item = Partition>) -> Result<(), Verdict> {
        if sender.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        let member = self.member_as(sender.member, sender.instance)?;
        let has_held = |partition| member.holds_since(&partition).is_some_and(|since| since <= sender.generation);
        let is_current =
            sender.generation == member.epoch || sender.generation < member.epoch && partitions.all(has_held);
        match member.is_classic() {
            _ if is_current && !member.is_away => Ok(()),
            true => Err(Verdict::WrongGeneration),
            false => Err(Verdict::StaleEpoch),
        }
    }

    /// Makes `id` a member with this profile, or gives the member this profile. A static member that has restarted takes
    /// over from its `earlier` self, and disturbs nobody.
    fn admit(
        &mut self,
        now: Instant,
        id: &str,
        earlier: Option<&str>,
        profile: Profile,
        world: &mut impl World,
    ) -> Result<(), Verdict> {
        let before = earlier.map(|earlier| &self.members[earlier].profile);
        if earlier == Some(id) && before == Some(&profile) {
            return Ok(());
        }
        if earlier != Some(id) && self.members.contains_key(id) {
            return Err(Verdict::Fenced);
        }
        let reads_alike = before.is_some_and(|it| it.subscription == profile.subscription);
        let partitions = if reads_alike { 0 } else { world.topics_of(&profile.subscription).values().sum::<u32>() };
        let size = profile.encoded_len() + id.len() + partitions as usize * PARTITION_BYTES;
        let growth = before.map_or(size + MEMBER_BYTES, |before| size.saturating_sub(before.encoded_len()));
        if before.is_none() && self.members.len() >= MAX_MEMBERS || !world.has_room(growth) {
            return Err(Verdict::Full);
        }
        if !reads_alike || before.is_some_and(|it| it.assignor != profile.assignor) {
            self.change = Some(format!("{id:?} {}", if before.is_some() { "changed what it reads" } else { "joined" }));
        }
        let member = match earlier.map(|earlier| self.remove(earlier)) {
            Some(member) => Member { profile, ..member },
            None => Member::new(profile, now),
        };
        self.insert(id, member);
        Ok(())
    }

    fn retarget(&mut self, world: &mut impl World) {
        if !world.has_changed() && self.change.is_none() {
            return;
        }
        let assignor = self.assignor();
        // By instance id, so that `range` gives a static member the same partitions under each id that it gets.
        let mut members = Vec::from_iter(&mut self.members);
        members.sort_by_cached_key(|(_, member)| (member.profile.instance.is_none(), member.profile.instance.clone()));
        let candidates = members
            .iter()
            .map(|(_, it)| Candidate { topics: world.topics_of(&it.profile.subscription), target: &it.target });
        let targets = assignor.assign(&Vec::from_iter(candidates));

        for ((id, member), target) in members.into_iter().zip(targets).filter(|((_, it), target)| it.target != *target)
        {
            if member.is_away {
                // It reads nothing, so there is no release to wait for.
                let excess = member.assigned.extract_if(.., |partition, _| !target.contains(partition));
                excess.for_each(|(partition, _)| _ = self.held.remove(&partition));
            }
            member.target = target;
            self.unstored.insert(id.clone());
            self.change.get_or_insert_with(|| "its topics changed".to_owned());
        }
        if let Some(change) = self.change.take() {
            self.epoch = self.epoch.saturating_add(1);
            self.cause = Some(change);
        }
    }

    /// Moves a member as far towards its target as it can go. It has spoken in the epoch `spoken`, and may have said what
    /// it `owns`.
    fn reconcile(&mut self, now: Instant, id: &str, spoken: i32, owns: Option<&Partitions>, world: &mut impl World) {
        self.retarget(world);
        let member = self.members.get_mut(id).expect("the id has been checked");
        member.last_heard = now;
        member.is_away = false;
        let summary = |it: &Member| (it.epoch, it.previous_epoch, it.assigned.len(), it.revoking.len());
        let before = summary(member);

        let mut epoch = member.epoch;
        loop {
            if !member.revoking.is_empty() {
                if owns.is_none_or(|owns| member.revoking.keys().any(|partition| owns.contains(partition))) {
                    member.start_rebalance_timeout(now);
                    break;
                }
                mem::take(&mut member.revoking).keys().for_each(|partition| _ = self.held.remove(partition));
                member.due_by = None;
                // Commits that it sent while it held them must no longer count.
                epoch = self.epoch.min(epoch.saturating_add(1));
            }
            member.revoking =
                member.assigned.extract_if(.., |partition, _| !member.target.contains(partition)).collect();
            if member.revoking.is_empty() {
                epoch = self.epoch;
                let free = member.awaited().filter(|&partition| self.held.insert(partition) || world.ignores_holders());
                let free = Vec::from_iter(free);
                member.assigned.extend(free.into_iter().map(|partition| (partition, epoch)));
                break;
            }
        }
        (member.previous_epoch, member.epoch) = (spoken, epoch);
        if before != summary(member) || spoken == 0 {
            self.unstored.insert(id.to_owned());
        }
    }

    /// The assignor that most members ask for.
    fn assignor(&self) -> Assignor {
        let votes = |assignor: Assignor| {
            self.members.values().filter(|member| member.profile.assignor.as_deref() == Some(assignor.name())).count()
        };
        Assignor::ALL.into_iter().min_by_key(|&assignor| Reverse(votes(assignor))).unwrap_or_default()
    }

    fn insert(&mut self, id: &str, member: Member) {
        self.instances.extend(member.profile.instance.clone().map(|instance| (instance, id.to_owned())));
        self.held.extend(member.held());
        self.members.insert(id.to_owned(), member);
        self.unstored.insert(id.to_owned());
    }

    fn remove(&mut self, id: &str) -> Member {
        let (id, member) = self.members.remove_entry(id).expect("only members are removed");
        member.profile.instance.as_ref().inspect(|&instance| _ = self.instances.remove(instance));
        member.held().for_each(|partition| _ = self.held.remove(&partition));
        self.unstored.insert(id);
        member
    }

    fn member_as(&self, id: &str, instance: Option<&str>) -> Result<&Member, Verdict> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(Some(current)) if current != id => Err(Verdict::Fenced),
            Some(None) => Err(Verdict::UnknownMember),
            _ => self.members.get(id).ok_or(Verdict::UnknownMember),
        }
    }

    /// The id under which a joining client is a member already.
    fn earlier_id(&self, id: &str, instance: Option<&String>) -> Option<String> {
        let by_instance = instance.and_then(|instance| self.instances.get(instance)).cloned();
        by_instance.or_else(|| self.members.contains_key(id).then(|| id.to_owned()))
    }
}

/// What others may see.
impl Reconciler {
    pub fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.members.values().map(|member| &member.profile.subscription)
    }

    pub fn phase(&self) -> ClassicPhase {
        let is_settled = |it: &Member| it.epoch == self.epoch && !it.is_away && it.awaited().next().is_none();
        match self.members.values().all(is_settled) {
            _ if self.members.is_empty() => ClassicPhase::Empty,
            true => ClassicPhase::Stable,
            false => ClassicPhase::Reconciling,
        }
    }

    pub fn description(&self) -> DescribeMembersReply {
        DescribeMembersReply {
            phase: self.phase().into(),
            epoch: self.epoch,
            assignor: self.assignor().name().to_owned(),
            members: self.members.iter().map(|(id, member)| member.description(id)).collect(),
            ..Default::default()
        }
    }
}
