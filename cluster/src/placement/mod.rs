//! Chooses the nodes for segments: by health first, then by the range's assignment, then across racks, then by load.
//!
//! Invariant: a placement has as many replicas as its topic asks for, if the cluster has that many members, dead ones
//! included. A node that is down is a follower that will catch up; one that was never named is a copy that is missing.

mod replacement;
#[cfg(test)]
mod tests;

use rangelog_peer::{
    NodeId, RangeId, SegmentId,
    messages::control::{
        AdoptTopic, Command, Fate, FollowTopic, MirrorCommand, Placement, RangeCommand, Seal, TierCommand,
        command::Kind, mirror_command, range_command::Change, tier_command,
    },
};
use rangelog_protocol::NodeLabel;

use crate::{Load, Member, Metadata, Range, metadata::from_ids};

/// Fills in the placements that a command leaves to the leader. A command that will be refused is left as it is.
pub(crate) fn complete(metadata: &Metadata, command: &mut Command, now_ms: i64) {
    let (growth, assignments, placements) = match &mut command.kind {
        Some(
            Kind::CreateTopic(create)
            | Kind::Mirror(MirrorCommand {
                change: Some(mirror_command::Change::Adopt(AdoptTopic { create: Some(create), .. })),
                ..
            }),
        ) => (metadata.check_create(create), &create.assignments, &mut create.placements),
        Some(
            Kind::AlterTopic(alter)
            | Kind::Mirror(MirrorCommand {
                change: Some(mirror_command::Change::Follow(FollowTopic { alter: Some(alter), .. })),
                ..
            }),
        ) => (metadata.check_alter(alter), &alter.assignments, &mut alter.placements),
        Some(Kind::Tier(TierCommand { change: Some(tier_command::Change::Restore(restore)) })) => {
            (metadata.check_restore(restore), &Vec::new(), &mut restore.placements)
        }
        Some(Kind::Range(RangeCommand { range, segment, change: Some(Change::Seal(seal)), .. })) => {
            let placed =
                metadata.range(RangeId(*range)).and_then(|it| successors(metadata, it, SegmentId(*segment), seal));
            let mut placed = placed.into_iter().flatten();
            seal.next = placed.next();
            seal.upper = placed.next();
            // Only for a cluster that has no clock of its own yet.
            seal.sealed_at = now_ms;
            return;
        }
        _ => return,
    };
    if let Ok(growth) = growth {
        let mut placer = Placer::new(metadata);
        let place = |nth: usize| {
            let assigned =
                Vec::from_iter(assignments.get(nth).into_iter().flat_map(|it| &it.labels).map(|&it| NodeLabel(it)));
            placer.place(growth.replicas, &assigned, &[], |member, load| (rank(&assigned, member), load.primaries))
        };
        *placements = (0..growth.ranges).map_while(place).collect();
    }
}

/// Whether a member may be given new segments or copies.
pub(crate) fn is_fit(member: &Member) -> bool {
    member.alive && !(member.draining || member.leaving || member.disk_full)
}

/// Whether a range's primary is the preferred one, which is the first node of its assignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preference {
    /// It is the preferred one, or none is preferred.
    Met,
    /// The preferred one could take over.
    Unmet,
    /// The preferred one is dead, stopping, leaving or nearly out of disk.
    Unavailable,
}

impl Metadata {
    /// Whether an election would give a range another primary.
    pub fn preference(&self, range: &Range) -> Preference {
        let (Some(&label), Some(active)) = (range.assigned_labels().first(), &range.active) else {
            return Preference::Met;
        };
        match self.member_labelled(label) {
            Some(preferred) if preferred.alive && preferred.id == active.primary => Preference::Met,
            Some(preferred) if is_fit(preferred) => Preference::Unmet,
            _ => Preference::Unavailable,
        }
    }
}

/// Where the segment after `segment` goes, or the two after a split.
fn successors(metadata: &Metadata, range: &Range, segment: SegmentId, seal: &Seal) -> Option<Vec<Placement>> {
    let active = range.active_segment(segment)?;
    // The next primary reads the producer table from the last segment that has any records.
    let holders = match range.sealed.last() {
        _ if seal.end > active.segment.base.0 => seal.holders.clone(),
        Some(last) => from_ids(&last.holders),
        None => metadata.members().map(|member| member.id.0).collect(),
    };
    let failover = seal.depose || metadata.needs_fence(active) || !metadata.member(active.primary).is_some_and(is_fit);

    let mut placer = Placer::new(metadata);
    placer.count(&active.replicas, -1);
    let topic = metadata.topic_by_id(range.topic)?;
    if matches!(active.fate, Fate::Split | Fate::SplitByHand) {
        // The point of a split is to have more nodes write this topic, however many idle ranges they have of others.
        let others = topic.ranges.ids().filter(|&id| id != range.id).filter_map(|id| metadata.active_in(id));
        let mut writers = Vec::from_iter(others.map(|other| other.primary));
        let mut place = || {
            let placement = placer.place(topic.replicas, &[], &active.replicas, |member, load| {
                let led = writers.iter().filter(|&&writer| writer == member.id).count();
                (seal.depose && member.id == active.primary, led, load.primaries, !holders.contains(&member.id.0))
            })?;
            writers.push(NodeId(placement.replicas[0]));
            Some(placement)
        };
        return Some(vec![place()?, place()?]);
    }
    if active.fate == Fate::Merge && metadata.completes_merge(range) {
        placer.count(&metadata.other_half(range)?.active.as_ref()?.replicas, -1);
    }
    let assigned = range.assigned_labels();
    let next = placer.place(metadata.replicas_of(range), assigned, &active.replicas, |member, load| {
        let incumbent = member.id == active.primary;
        let stranger = !holders.contains(&member.id.0);
        // Writes are waiting on a failover, so it goes where the data is. A roll can afford to even out the load.
        (seal.depose && incumbent, failover && stranger, rank(assigned, member), load.primaries, !incumbent, stranger)
    });
    Some(vec![next?])
}

/// A member's position in an assignment. Those that it does not name come after all that it does.
fn rank(assigned: &[NodeLabel], member: &Member) -> usize {
    assigned.iter().position(|&label| label == member.label).unwrap_or(assigned.len())
}

/// Adds candidates to `chosen` until it has `wanted` members, or none is left. Each time it takes the fittest, then an
/// assigned one, then one in the rack least used, and then goes by `preference`.
pub(crate) fn fill<'a, I: Iterator<Item = &'a Member>, K: Ord>(
    chosen: &mut Vec<&'a Member>,
    wanted: usize,
    candidates: impl Fn() -> I,
    assigned: &[NodeLabel],
    preference: impl Fn(&Member) -> K,
) {
    while chosen.len() < wanted {
        let others = candidates().filter(|member| chosen.iter().all(|other| other.id != member.id));
        let best = others.min_by_key(|member| {
            let fitness = (member.leaving, !member.alive, member.draining, member.disk_full);
            let in_rack = chosen.iter().filter(|other| other.rack.is_some() && other.rack == member.rack).count();
            (fitness, rank(assigned, member), in_rack, preference(member), member.label)
        });
        let Some(best) = best else { return };
        chosen.push(best);
    }
}

/// Places one segment after another, and counts each against the next.
struct Placer<'a> {
    members: Vec<(&'a Member, Load)>,
}

impl<'a> Placer<'a> {
    fn new(metadata: &'a Metadata) -> Self {
        Self { members: metadata.members().map(|member| (member, metadata.load(member.id))).collect() }
    }

    fn place<K: Ord>(
        &mut self,
        replicas: u32,
        assigned: &[NodeLabel],
        previous: &[NodeId],
        preference: impl Fn(&Member, Load) -> K,
    ) -> Option<Placement> {
        let &(primary, _) = self.members.iter().min_by_key(|&&(member, load)| {
            let fitness = (!member.alive, member.draining, member.disk_full, member.leaving);
            (fitness, preference(member, load), load.active, member.label)
        })?;
        let mut chosen = vec![primary];
        let by_load = |member: &Member| (self.load(member.id).active, !previous.contains(&member.id));
        fill(&mut chosen, replicas as usize, || self.members.iter().map(|&(member, _)| member), assigned, by_load);
        let chosen: Vec<NodeId> = chosen.iter().map(|member| member.id).collect();
        let due = (replicas as usize).clamp(1, self.members.len());
        assert_eq!(chosen.len(), due, "{replicas} replicas were asked of {} members", self.members.len());
        self.count(&chosen, 1);
        Some(Placement { replicas: from_ids(&chosen), run: primary.run.0 })
    }

    fn load(&self, node: NodeId) -> Load {
        let position = self.members.binary_search_by_key(&node, |(member, _)| member.id);
        position.map_or_else(|_| Load::default(), |position| self.members[position].1)
    }

    /// Counts a segment whose primary is the first of `replicas`.
    fn count(&mut self, replicas: &[NodeId], by: i64) {
        for (member, load) in self.members.iter_mut().filter(|(member, _)| replicas.contains(&member.id)) {
            load.active = load.active.strict_add_signed(by);
            if replicas[0] == member.id {
                load.primaries = load.primaries.strict_add_signed(by);
            }
        }
    }
}
