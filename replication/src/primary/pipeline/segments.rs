//! How segments begin and end on their primary: assignment, the producer table, rolls, and giving up.

use std::time::Duration;

use futures::FutureExt;
use rangelog_peer::{
    NodeId, RangeId, SegmentId, SegmentRef,
    messages::{Recalled, SegmentTransactionsReply, SegmentTransactionsRequest},
};
use rangelog_protocol::{ErrorKind, Result, majority};
use tokio::time::Instant;

use super::{Context, Event, Pipeline, if_active, not_primary};
use crate::primary::{
    Assignment, Assignments,
    active::{ActiveSegment, Phase},
    producers::ProducerTable,
    rebuild::rebuild,
    replicator::Replicator,
    request::refuse,
    watermarks::Published,
};

/// How long a request may wait for a segment before it is refused, and its frontend looks again.
const MAX_PARKED: Duration = Duration::from_secs(2);
/// How long nothing may be committed while a majority fails to answer. It outlasts a reconnection.
const MAX_STALL_WITHOUT_MAJORITY: Duration = Duration::from_millis(1500);
/// How long nothing may be committed, or the local disk take over one round, for any reason.
const MAX_STALL: Duration = Duration::from_secs(10);
/// Bounds the memory of reading predecessors when a failover brings thousands of ranges at once.
const MAX_TABLES_BEING_REBUILT: usize = 32;
/// Requests for a full seal are repeated once in this many ticks.
const TICKS_PER_SWEEP: u64 = 5;
/// How often a table forgets its expired producers, for each `RANGES_PER_EXPIRY` that this node leads.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
const RANGES_PER_EXPIRY: usize = 4096;
/// Many segments may come due together, and a tick looks at no more than this many.
const LOOKS_PER_TICK: usize = 1024;

impl Pipeline {
    pub(super) fn on_assignments(&mut self, assignments: Assignments, now: Instant) {
        // What is put back last is sequenced first, and parked requests are older than early ones.
        self.next_segment = assignments.next_segment;
        self.accumulator.put_back(std::mem::take(&mut self.early));
        for (range, assignment) in assignments.changes {
            if assignment.as_ref().is_some_and(|it| it.has_transactions) {
                self.transactional.insert(range);
            } else {
                self.transactional.remove(&range);
            }
            match (self.ranges.get_mut(&range), assignment) {
                (Some(active), Some(updated)) if active.segment() == updated.segment => active.assignment = updated,
                (None, None) => continue,
                (_, assignment) => self.replace_segment(range, assignment),
            }
            self.start_due_work(range, now);
        }
        self.replicators.retain(|node, replicator| assignments.members.contains(node) || !replicator.is_idle());
        self.context.watermarks.retain_replicas(&assignments.members);
        self.context.pumps.retain_peers(&assignments.members);
    }

    fn replace_segment(&mut self, range: RangeId, assignment: Option<Assignment>) {
        let mut earlier = self.ranges.remove(&range);
        let parked = earlier.as_mut().map(|earlier| {
            earlier.depose("it was replaced");
            earlier.next_look.into_iter().for_each(|at| _ = self.agenda.remove(&(at, range)));
            std::mem::take(&mut earlier.parked)
        });
        let Some(assignment) = assignment else {
            self.context.watermarks.published.remove(&range);
            self.context.pumps.forget(range);
            return refuse(parked.unwrap_or_default(), &not_primary(&self.context.runtime));
        };
        let mut active = ActiveSegment::new(assignment, self.context.peers.me(), earlier.as_deref_mut());
        let Assignment { segment, ref replicas, .. } = active.assignment;
        let published = Published { segment, replicas: replicas.clone(), watermark: active.watermark, appending: true };
        self.context.watermarks.published.insert(range, published);
        match active.watermark {
            Some(watermark) => self.context.control.committed(range, watermark),
            None => {
                active.is_table_wanted = true;
                self.busy.insert(range);
            }
        }
        self.ranges.insert(range, Box::new(active));
        self.accumulator.put_back(parked.unwrap_or_default());
    }

    /// Starts whatever a segment is due for: its roll, or the rebuilding of a table that requests wait for.
    pub(super) fn start_due_work(&mut self, range: RangeId, now: Instant) {
        self.plan_next_look(range, now);
        let Some(active) = self.ranges.get_mut(&range).filter(|it| it.phase == Phase::Appending) else { return };
        if active.is_due_to_roll(now) {
            active.phase = Phase::Draining;
            self.publish_stopped(range);
            self.seal_if_finished(range, false);
        } else if (active.is_table_wanted || !active.parked.is_empty()) && !active.rebuilding_table {
            if active.sequencer.producers.is_some() || !active.assignment.has_earlier_producers() {
                active.sequencer.producers.get_or_insert_with(ProducerTable::default);
                active.is_table_wanted = false;
                return self.accumulator.put_back(std::mem::take(&mut active.parked));
            }
            if self.tables_being_rebuilt < MAX_TABLES_BEING_REBUILT {
                self.tables_being_rebuilt += 1;
                active.rebuilding_table = true;
                let assignment = active.assignment.clone();
                let Context { runtime, replica, .. } = self.context.clone();
                self.events.push(Box::pin(async move {
                    Event::TableRebuilt(assignment.segment, rebuild(&runtime, &replica, &assignment).await)
                }));
            } else if !std::mem::replace(&mut active.awaits_rebuild, true) {
                self.rebuild_queue.push_back(range);
            }
        }
    }

    /// Puts a segment on the agenda, or further up it. One that is empty and has no producer table needs no look.
    fn plan_next_look(&mut self, range: RangeId, now: Instant) {
        let expiry_interval = EXPIRY_INTERVAL * self.ranges.len().div_ceil(RANGES_PER_EXPIRY) as u32;
        let Some(active) = self.ranges.get_mut(&range) else { return };
        let expiry = active.sequencer.producers.as_ref().map(|_| now + expiry_interval);
        let roll = active.too_old_at().filter(|&at| at > now);
        if let Some(at) =
            expiry.into_iter().chain(roll).min().filter(|&at| active.next_look.is_none_or(|next| at < next))
        {
            active.next_look.replace(at).into_iter().for_each(|later| _ = self.agenda.remove(&(later, range)));
            self.agenda.insert((at, range));
        }
    }

    /// What a range's table says of a producer. If the table must be rebuilt first, the caller is to ask again.
    pub(super) fn recall(&mut self, range: RangeId, producer: i64, now: Instant) -> Option<(SegmentId, Recalled)> {
        self.ranges.get_mut(&range)?.is_table_wanted = true;
        self.start_due_work(range, now);
        let active = &self.ranges[&range];
        let newest = active.sequencer.producers.as_ref()?.newest(producer, active.quorum.commit(), now);
        Some((active.segment().id, Recalled { range: range.0, newest }))
    }

    /// As [`Pipeline::recall`], for the transactions of an active segment.
    pub(super) fn describe_transactions(
        &mut self,
        request: &SegmentTransactionsRequest,
        now: Instant,
    ) -> Option<SegmentTransactionsReply> {
        let segment = SegmentRef::from(request.segment?);
        if_active(&mut self.ranges, segment)?.is_table_wanted = true;
        self.start_due_work(segment.range, now);
        self.ranges[&segment.range].describe_transactions(request, now)
    }

    pub(super) fn on_table_rebuilt(&mut self, segment: SegmentRef, table: Result<ProducerTable>, now: Instant) {
        self.tables_being_rebuilt -= 1;
        if let Some(active) = if_active(&mut self.ranges, segment) {
            active.rebuilding_table = false;
            active.is_table_wanted = false;
            let parked = std::mem::take(&mut active.parked);
            match table {
                Ok(table) => {
                    active.sequencer.begin_with(table);
                    if active.watermark.is_none() {
                        self.context.publish(segment.range, active.update_watermark().expect("it has its table now"));
                    }
                    self.accumulator.put_back(parked);
                }
                Err(error) => {
                    let why = format!(
                        "the primary cannot tell retries from new batches until it can read the segment before offset {}: {error}",
                        segment.base
                    );
                    refuse(parked, &ErrorKind::Unavailable.error(why));
                }
            }
        }
        while self.tables_being_rebuilt < MAX_TABLES_BEING_REBUILT
            && let Some(range) = self.rebuild_queue.pop_front()
        {
            self.ranges.entry(range).and_modify(|active| active.awaits_rebuild = false);
            self.start_due_work(range, now);
        }
    }

    /// Queues a drained segment's seal. Unless `impatient`, it first gives healthy followers time to finish, which
    /// saves repairing their copies.
    pub(super) fn seal_if_finished(&mut self, range: RangeId, impatient: bool) {
        let Some(active) = self.ranges.get_mut(&range) else { return };
        let Some(finished) = active.finished() else { return };
        let is_awaited =
            |node| !finished.holders.contains(node) && !self.replicators.get(node).is_some_and(Replicator::is_failing);
        if impatient || !active.assignment.replicas.iter().any(is_awaited) {
            active.phase = Phase::Sealing;
            self.finished.push(finished);
        }
    }

    pub(super) fn propose_seals(&mut self) {
        if !self.finished.is_empty() {
            let segments = self.finished.iter().map(|finished| finished.segment).collect();
            let proposal = self.context.control.seal(std::mem::take(&mut self.finished));
            self.events.push(proposal.map(|outcome| Event::SealProposed(segments, outcome)).boxed());
        }
    }

    /// A seal that was committed comes back as new assignments. One that failed is proposed again at the next tick.
    pub(super) fn on_seal_proposed(&mut self, segments: Vec<SegmentRef>, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        tracing::debug!(%error, segments = segments.len(), "cannot seal yet");
        for segment in segments {
            if let Some(active) = if_active(&mut self.ranges, segment).filter(|active| active.phase == Phase::Sealing) {
                active.phase = Phase::Draining;
            }
        }
    }

    /// Stops `segment` for good and asks for a full seal, unless its own seal needs nothing more from any replica.
    pub(super) fn depose(&mut self, segment: SegmentRef, why: &'static str) {
        let Some(active) = if_active(&mut self.ranges, segment) else { return };
        if matches!(active.phase, Phase::Appending | Phase::Draining) {
            tracing::debug!(range = %segment.range, segment = %segment.id, why, "the primary asks to be replaced");
            active.depose(why);
            self.publish_stopped(segment.range);
            self.deposed.push(segment);
        }
    }

    fn publish_stopped(&mut self, range: RangeId) {
        self.busy.insert(range);
        if let Some(mut published) = self.context.watermarks.published.get_mut(&range) {
            published.appending = false;
        }
    }

    pub(super) fn request_seals(&mut self) {
        if !self.deposed.is_empty() {
            self.context.control.request_seal(std::mem::take(&mut self.deposed));
        }
    }

    pub(super) fn on_tick(&mut self, now: Instant) {
        self.ticks += 1;
        let sweep = self.ticks.is_multiple_of(TICKS_PER_SWEEP);
        if self.early.front().is_some_and(|request| now - request.arrived >= MAX_PARKED) {
            refuse(self.early.drain(..), &ErrorKind::Unavailable.error("the primary has not yet heard that it is one"));
        }
        if self.writing.front().is_some_and(|&left| now - left >= MAX_STALL) {
            refuse(self.accumulator.take_all(), &ErrorKind::Unavailable.error("the primary's disk does not answer"));
            let segments: Vec<SegmentRef> = self.ranges.values().map(|active| active.segment()).collect();
            segments.into_iter().for_each(|segment| self.depose(segment, "its own disk does not answer"));
        }
        for _ in 0..LOOKS_PER_TICK {
            let Some(&(at, range)) = self.agenda.first().filter(|&&(at, _)| at <= now) else { break };
            self.agenda.remove(&(at, range));
            let active = self.ranges.get_mut(&range).expect("a segment leaves the agenda when it ends");
            active.next_look = None;
            active.tidy(now);
            self.busy.insert(range);
        }
        for range in std::mem::take(&mut self.busy) {
            self.check_deadlines(range, sweep, now);
            self.seal_if_finished(range, true);
            self.start_due_work(range, now);
            if self.ranges.get(&range).is_some_and(|active| !active.is_idle()) {
                self.busy.insert(range);
            }
        }
    }

    fn check_deadlines(&mut self, range: RangeId, sweep: bool, now: Instant) {
        let Some(active) = self.ranges.get_mut(&range) else { return };
        if active.parked.front().is_some_and(|request| now - request.arrived >= MAX_PARKED) {
            let why = match active.phase {
                Phase::Appending => "the primary is still reading the previous segment".to_owned(),
                Phase::Draining | Phase::Sealing => "the segment is full, and the next is not open yet".to_owned(),
                Phase::Deposed(why) => format!("the primary stopped because {why}, and has not been replaced yet"),
            };
            // All go together, so that none overtakes an earlier one that its frontend is about to send again.
            refuse(active.parked.drain(..), &ErrorKind::Unavailable.error(why));
        }
        active.is_table_wanted |= sweep && active.watermark.is_none();
        let segment = active.segment();
        if sweep && matches!(active.phase, Phase::Deposed(_)) {
            self.deposed.push(segment);
        }
        let Some(stalled) = active.committer.stalled_since.map(|since| now - since) else { return };
        let is_reachable = |node: &&NodeId| !self.replicators.get(node).is_some_and(Replicator::is_failing);
        let replicas = &active.assignment.replicas;
        let has_majority = replicas.iter().filter(is_reachable).count() >= majority(replicas.len());
        if stalled >= if has_majority { MAX_STALL } else { MAX_STALL_WITHOUT_MAJORITY } {
            self.depose(segment, "it could not reach a majority of the replicas");
        }
    }
}
