//! Decides what should move: which active segments to retire, and who should hold each sealed one.
//!
//! Invariant: a segment is retired only if placement would do better for its successor, so these plans come to rest.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    num::NonZero,
};

use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{
        Command, Flag, Reassign, Reassignment, SetReplicas, command::Kind, range_command::Change, reassignment,
    },
};

use crate::{
    ActiveSegment, Member, Metadata, Range, SealedSegment,
    metadata::{command, from_ids},
    placement::{fill, is_fit},
};

/// What the controller knows beyond the metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Conditions {
    /// The members that have been dead for longer than the grace period.
    pub overdue: BTreeSet<NodeId>,
    /// No member has changed lately.
    pub calm: bool,
}

/// The active segment, if its primary could be asked to seal it.
pub(super) fn retirable<'a>(metadata: &Metadata, range: &'a Range) -> Option<&'a ActiveSegment> {
    range.active.as_ref().filter(|active| !active.retiring && !metadata.needs_fence(active))
}

/// Asks the primary to seal a range's active segment.
pub(super) fn retire(range: &Range) -> Option<Command> {
    range.active_command(Change::Retire(Flag {}))
}

/// Whether a range's active segment is in the wrong place.
pub(super) fn should_retire(metadata: &Metadata, conditions: &Conditions, range: &Range) -> bool {
    let Some(active) = retirable(metadata, range) else { return false };
    let outsiders = || metadata.members().filter(|member| !active.replicas.contains(&member.id));
    let misplaced = |&node: &NodeId| match metadata.member(node) {
        None => true,
        Some(primary) if node == active.primary => !is_fit(primary) && metadata.members().any(is_fit),
        Some(follower) if follower.leaving => outsiders().any(|member| !member.leaving),
        Some(follower) => (follower.disk_full || conditions.overdue.contains(&node)) && outsiders().any(is_fit),
    };
    active.replicas.len() != wanted(metadata, range)
        || active.replicas.iter().any(misplaced)
        || conditions.calm && metadata.may_lag(active)
}

/// Whether a range's active segment leaves out a node that is assigned to it, and fit to take it.
pub(super) fn is_off_assignment(metadata: &Metadata, range: &Range) -> bool {
    let Some(active) = retirable(metadata, range) else { return false };
    metadata.assigned(range).any(|member| is_fit(member) && !active.replicas.contains(&member.id))
}

/// Records that a range's move is over, if it is.
pub(super) fn finish_move(metadata: &Metadata, range: &Range) -> Option<Command> {
    metadata.has_arrived(range).then(|| {
        let finish = Reassignment { range: range.number, change: Some(reassignment::Change::Finish(Flag {})) };
        command(Kind::Reassign(Reassign { topic: range.topic.0, ranges: vec![finish] }))
    })
}

/// Gives up a replacement whose writer has stopped, so that its copies are deleted and another node may begin again.
pub(super) fn discard_orphan(metadata: &Metadata, range: &Range) -> Option<Command> {
    let orphan = range.replacement.as_ref().filter(|it| !metadata.is_running(it.writer, it.run))?;
    Some(range.command(orphan.output.segment.id, Change::Discard(Flag {})))
}

/// For each node, how many assigned ranges it is the primary of. Evening out leaves those alone.
pub(super) type Pinned = BTreeMap<NodeId, u64>;

/// How many primaries each fit member should have: the average, or the number pinned to it if that is higher.
fn targets(metadata: &Metadata, pinned: &Pinned) -> Vec<(NodeId, u64)> {
    let pinned = |node: NodeId| pinned.get(&node).copied().unwrap_or(0);
    let mut fit: Vec<_> = metadata.members().filter(|member| is_fit(member)).map(|member| member.id).collect();
    let mut total: u64 = fit.iter().map(|&node| metadata.load(node).primaries).sum();
    let mut targets = Vec::new();
    fit.sort_by_key(|&node| pinned(node));
    while let Some(&node) = fit.last().filter(|&&node| pinned(node) * fit.len() as u64 > total) {
        fit.pop();
        total -= pinned(node);
        targets.push((node, pinned(node)));
    }
    fit.sort_by_key(|&node| Reverse(metadata.load(node).primaries));
    let nodes = fit.len() as u64;
    targets
        .extend(fit.into_iter().zip(0..).map(|(node, rank)| (node, total / nodes + u64::from(rank < total % nodes))));
    targets
}

/// Up to `limit` ranges to retire, so that no fit member is the primary of two more than another, unless by assignment.
/// They are sought from the range `from` on, and then from the first.
pub(super) fn uneven<'a>(metadata: &'a Metadata, pinned: &Pinned, from: RangeId, limit: usize) -> Vec<&'a Range> {
    let surpluses = targets(metadata, pinned).into_iter().filter_map(|(node, target)| {
        Some((node, NonZero::new(metadata.load(node).primaries.saturating_sub(target) as usize)?))
    });
    let surpluses = Vec::from_iter(surpluses);
    let mut moves = Vec::new();
    for &(node, surplus) in &surpluses {
        let ranges = metadata.ranges_from(from).chain(metadata.ranges().take_while(|range| range.id < from));
        let led = ranges.filter(|range| retirable(metadata, range).is_some_and(|active| active.primary == node));
        let movable = metadata.load(node).primaries.saturating_sub(pinned.get(&node).copied().unwrap_or(0));
        // Picked at even steps, so that the moves are spread over the topics.
        let picked = led.filter(|range| range.assignment.is_none()).step_by((movable as usize / surplus).max(1));
        let share = limit.div_ceil(surpluses.len()).min(limit - moves.len());
        moves.extend(picked.take(surplus.get().min(share)).map(|range| &**range));
    }
    moves
}

/// A better set of replicas for a sealed segment, if there is one. Replica managers do the copying.
pub(super) fn repair(
    metadata: &Metadata,
    conditions: &Conditions,
    range: &Range,
    sealed: &SealedSegment,
) -> Option<SetReplicas> {
    // With no live holder to copy from, the lists are left alone: they alone say where parts of the segment may be.
    metadata.live_holders(sealed).next()?;
    let wanted = wanted(metadata, range);
    let holds = |member: &Member| sealed.holders.contains(&member.id);
    let expendable = |member: &Member| {
        member.leaving || conditions.overdue.contains(&member.id) || member.disk_full && !holds(member)
    };
    let named = || sealed.replicas.iter().filter_map(|&node| metadata.member(node));
    let able = |member: &&Member| is_fit(member) || holds(member) && member.alive && !member.leaving;
    let mut kept: Vec<&Member> = named().filter(|member| !expendable(member)).collect();
    // A replica that is dropped deletes its partial copy. So a segment that is short of copies is completed where it is,
    // and follows its range's assignment afterwards.
    let copies = metadata.live_holders(sealed).count();
    let is_catching_up = copies < wanted && kept.iter().any(|member| is_fit(member) && !holds(member));
    let assigned = metadata.assigned(range).filter(|_| !is_catching_up);
    // The order of preference: assigned nodes, present replicas with a copy, those without, and then any other node.
    let mut chosen: Vec<&Member> = assigned.filter(|it| kept.contains(it) || able(it)).collect();
    kept.retain(|member| !chosen.contains(member));
    let preference = |member: &Member| (!holds(member), metadata.load(member.id).sealed);
    if chosen.len() + kept.len() > wanted {
        fill(&mut chosen, wanted, || kept.iter().copied().filter(|member| holds(member)), &[], preference);
        fill(&mut chosen, wanted, || kept.iter().copied(), &[], preference);
    } else {
        chosen.extend(kept);
    }
    fill(&mut chosen, wanted, || metadata.members().filter(able), &[], preference);
    // A replica that should go stays until another can take its place.
    fill(&mut chosen, wanted, named, &[], preference);

    let replicas: Vec<NodeId> = chosen.iter().map(|member| member.id).collect();
    let same = replicas.len() == sealed.replicas.len() && replicas.iter().all(|node| sealed.replicas.contains(node));
    let complete = chosen.len() == wanted && chosen.iter().all(|member| member.alive && holds(member));
    let release = complete && sealed.holders.len() > replicas.len();
    (!same || release).then(|| SetReplicas { revision: sealed.revision, replicas: from_ids(&replicas), release })
}

/// How many replicas a range's segments can and should have.
fn wanted(metadata: &Metadata, range: &Range) -> usize {
    (metadata.replicas_of(range) as usize).min(metadata.members().count())
}
