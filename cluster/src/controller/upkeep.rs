//! Carries out the plans: retires segments, has copies made and released, ends moves, and removes emptied members.
//!
//! It looks only at segments that have changed, and at all those of a topic that has. When the members have changed, it
//! sweeps through everything, a piece at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rangelog_peer::{
    RangeId, SegmentId,
    messages::control::{Command, command::Kind, range_command::Change},
};
use tokio::time::{Instant, timeout};

use super::{
    Controller, POLL_INTERVAL,
    plan::{self, Conditions, Pinned, retire},
};
use crate::{Load, Metadata, Range, Sweep, context::MAX_PROPOSAL_LEN, metadata::command, sweep::PIECE};

/// How many segments may be retiring at once. Producers wait through each roll, so not all ranges roll together.
pub(crate) const MAX_RETIRING: usize = 2048;
/// A primary that was deposed while it looked alive may be half cut off, so it gets ranges back this much later.
const DEPOSED_DELAY_FACTOR: u32 = 5;

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let delay = context.config.rebalance_delay;
    let mut published = context.published.subscribe();
    let mut upkeep = Upkeep::new(context.metadata()).await;
    let mut steady_since = Instant::now();
    loop {
        let metadata = published.borrow_and_update().clone();
        if !metadata.members().eq(upkeep.seen.members()) {
            steady_since = Instant::now();
        }
        let calm = steady_since.elapsed() >= delay;
        let trusting = controller.deposed_at.lock().is_none_or(|at| at.elapsed() >= delay * DEPOSED_DELAY_FACTOR);
        upkeep.review(metadata.clone(), Conditions { overdue: controller.overdue(&metadata), calm });
        if !controller.propose(upkeep.plan(calm && trusting)).await {
            upkeep.sweep.restart(&metadata);
        }
        if upkeep.backlog.is_empty() && upkeep.sweep.is_over() {
            _ = timeout(POLL_INTERVAL, published.changed()).await;
        } else {
            tokio::task::yield_now().await;
        }
    }
}

#[derive(Default)]
pub(super) struct Upkeep {
    seen: Arc<Metadata>,
    conditions: Conditions,
    /// Ranges to look at.
    backlog: BTreeMap<RangeId, Scope>,
    sweep: Sweep,
    /// Ranges whose primaries have been asked to seal, and those that are waiting for their turn.
    retiring: BTreeSet<RangeId>,
    waiting: BTreeSet<RangeId>,
    /// Ranges that are to move to their assigned nodes. Like the evening out of primaries, that waits for steady
    /// members.
    off_assignment: BTreeSet<RangeId>,
    pinned: Pinned,
    /// Where the evening out of primaries goes on.
    evened_to: RangeId,
}

/// Which of a range's sealed segments to look at.
enum Scope {
    All,
    /// Those that have changed.
    Only(BTreeSet<SegmentId>),
}

impl Upkeep {
    async fn new(metadata: Arc<Metadata>) -> Self {
        let mut upkeep = Self::default();
        Sweep::visit_all(&metadata, |range| upkeep.count_pinned(range, 1)).await;
        upkeep.sweep.restart(&metadata);
        Self { seen: metadata, ..upkeep }
    }

    fn count_pinned(&mut self, range: &Range, by: i64) {
        if let Some(active) = range.active.as_ref().filter(|_| range.assignment.is_some()) {
            let count = self.pinned.entry(active.primary).or_default();
            *count = count.strict_add_signed(by);
        }
    }

    pub fn review(&mut self, metadata: Arc<Metadata>, conditions: Conditions) {
        let seen = self.seen.clone();
        for id in metadata.changed_ranges(&seen) {
            seen.range(id).into_iter().for_each(|range| self.count_pinned(range, -1));
            metadata.range(id).into_iter().for_each(|range| self.count_pinned(range, 1));
            if is_retiring(&metadata, id) {
                self.retiring.insert(id);
            } else {
                self.retiring.remove(&id);
            }
            let scope = self.backlog.entry(id).or_insert(Scope::Only(BTreeSet::new()));
            if metadata.is_reassigned(&self.seen, id) {
                *scope = Scope::All;
            } else if let Scope::Only(segments) = scope {
                segments.extend(metadata.changed_segments(&self.seen, id).map(|segment| segment.id));
            }
        }
        self.pinned.retain(|_, count| *count > 0);
        let altered = metadata.changed_topics(&self.seen).into_iter().filter_map(|id| metadata.topic_by_id(id));
        self.backlog.extend(altered.flat_map(|topic| topic.ranges.ids()).map(|id| (id, Scope::All)));
        if conditions != self.conditions || !metadata.members().eq(self.seen.members()) {
            self.retiring.retain(|&id| is_retiring(&metadata, id));
            self.sweep.restart(&metadata);
        }
        self.seen = metadata;
        self.conditions = conditions;
    }

    /// The next commands, which are a bounded part of all that is to be done.
    pub fn plan(&mut self, may_rebalance: bool) -> Vec<Command> {
        let metadata = &*self.seen;
        let mut commands = Vec::new();
        // Each repair counts against the next, so that they do not all go to one node.
        let mut planned = metadata.clone();
        if self.backlog.len() < PIECE {
            self.backlog.extend(self.sweep.next_piece(metadata).into_iter().map(|range| (range.id, Scope::All)));
        }
        for _ in 0..2 * PIECE {
            let Some((id, scope)) = self.backlog.pop_first() else { break };
            let Some(range) = metadata.range(id) else { continue };
            if is_retiring(metadata, id) {
                self.retiring.insert(id);
            } else if plan::should_retire(metadata, &self.conditions, range) {
                self.waiting.insert(id);
            } else if plan::is_off_assignment(metadata, range) {
                self.off_assignment.insert(id);
            }
            commands.extend(plan::finish_move(metadata, range));
            commands.extend(plan::discard_orphan(metadata, range));
            let segments = match scope {
                Scope::All => Vec::from_iter(range.sealed.iter().filter(|sealed| sealed.needs_copies())),
                Scope::Only(ids) => Vec::from_iter(ids.into_iter().filter_map(|id| range.sealed.get(id))),
            };
            for sealed in segments {
                if let Some(set) = plan::repair(&planned, &self.conditions, range, sealed) {
                    let repair = range.command(sealed.segment.id, Change::SetReplicas(set));
                    _ = planned.apply(&repair);
                    commands.push(repair);
                }
            }
            if commands.len() >= MAX_PROPOSAL_LEN {
                break;
            }
        }

        let has_looked = self.backlog.is_empty() && self.sweep.is_over();
        let idle = has_looked && self.waiting.is_empty() && self.retiring.is_empty();
        if idle && may_rebalance && !self.off_assignment.is_empty() {
            let off_assignment =
                std::iter::from_fn(|| self.off_assignment.pop_first()).filter_map(|id| metadata.range(id));
            let due = off_assignment.filter(|range| plan::is_off_assignment(metadata, range));
            commands.extend(due.take(MAX_RETIRING).filter_map(|range| retire(range)));
        } else if idle && may_rebalance {
            let uneven = plan::uneven(metadata, &self.pinned, self.evened_to, MAX_RETIRING);
            self.evened_to = uneven.last().map_or(RangeId(0), |range| range.id);
            commands.extend(uneven.into_iter().filter_map(retire));
        }
        let waiting = std::iter::from_fn(|| self.waiting.pop_first()).filter_map(|id| metadata.range(id));
        let due = waiting.filter(|range| plan::should_retire(metadata, &self.conditions, range));
        commands.extend(due.take(MAX_RETIRING.saturating_sub(self.retiring.len())).filter_map(|range| retire(range)));

        let leaving = metadata.members().filter(|member| member.leaving && !metadata.is_voter(member.id));
        let emptied = leaving.filter(|member| metadata.load(member.id) == Load::default());
        commands.extend(emptied.map(|member| command(Kind::Remove(member.id.0))));
        commands
    }
}

/// Whether a range's primary has been asked to seal it, and is there to do so.
fn is_retiring(metadata: &Metadata, range: RangeId) -> bool {
    metadata.active_in(range).is_some_and(|active| active.retiring && !metadata.needs_fence(active))
}
