//! How segments begin and end on their primary: assignment, the producer table, rolls, and giving up.

use std::time::Duration;

use futures::FutureExt;
use rangelog_peer::{NodeId, RangeId, SegmentId, SegmentRef, messages::Recalled};
use rangelog_protocol::{ErrorKind, Result, majority};
use tokio::time::Instant;

use super::{Edges, Event, Pipeline, lead_of, not_primary};
use crate::primary::{
    Assignment, Assignments,
    lead::{Lead, Phase},
    producers::ProducerTable,
    rebuild::rebuild,
    replicator::Replicator,
    request::refuse,
    watermark_table::Posting,
};

/// How long a request may wait for a segment before it is refused, and its frontend looks again.
const MAX_PARKED: Duration = Duration::from_secs(2);
/// How long nothing may be committed while a majority fails to answer. It outlasts a reconnection.
const MAX_STALL_WITHOUT_MAJORITY: Duration = Duration::from_millis(1500);
/// How long nothing may be committed, or the local disk take over one round, for any reason.
const MAX_STALL: Duration = Duration::from_secs(10);
/// Bounds the memory of reading predecessors when a failover brings thousands of ranges at once.
const MAX_TABLES_BEING_REBUILT: usize = 32;
/// Idle leads are checked for age, and requests for a full seal are repeated, once in this many ticks.
const TICKS_PER_SWEEP: u64 = 5;
const TICKS_PER_EXPIRY: u64 = 100;

impl Pipeline {
    pub(super) fn on_assignments(&mut self, assignments: Assignments, now: Instant) {
        // What is put back last is sequenced first, and a lead's parked requests are older than the early ones.
        self.next_segment = assignments.next_segment;
        self.accumulator.put_back(std::mem::take(&mut self.early));
        for (range, assignment) in assignments.changes {
            match (self.leads.get_mut(&range), assignment) {
                (Some(lead), Some(assignment)) if lead.segment() == assignment.segment => lead.assignment = assignment,
                (None, None) => continue,
                (_, assignment) => self.replace_lead(range, assignment),
            }
            self.tend(range, now);
        }
        self.replicators.retain(|node, replicator| assignments.members.contains(node) || !replicator.is_idle());
        self.edges.watermark_table.retain_replicas(&assignments.members);
        self.edges.pumps.retain_peers(&assignments.members);
    }

    fn replace_lead(&mut self, range: RangeId, assignment: Option<Assignment>) {
        let mut earlier = self.leads.remove(&range);
        let parked = earlier.as_mut().map(|earlier| {
            earlier.depose("it was replaced");
            std::mem::take(&mut earlier.parked)
        });
        let Some(assignment) = assignment else {
            self.edges.watermark_table.postings.remove(&range);
            self.edges.pumps.forget(range);
            return refuse(parked.unwrap_or_default(), &not_primary(&self.edges.runtime));
        };
        let segment = assignment.segment;
        let replicas = assignment.replicas.clone();
        self.leads.insert(range, Lead::new(assignment, self.edges.peers.me(), earlier.as_mut()));
        self.edges
            .watermark_table
            .postings
            .insert(range, Posting { segment, replicas, commit: segment.base, appending: true });
        self.accumulator.put_back(parked.unwrap_or_default());
    }

    /// Starts whatever a lead is due for: its roll, or the rebuilding of a table that requests wait for.
    pub(super) fn tend(&mut self, range: RangeId, now: Instant) {
        let Some(lead) = self.leads.get_mut(&range).filter(|lead| lead.phase == Phase::Appending) else { return };
        if lead.is_due_to_roll(now) {
            lead.phase = Phase::Draining;
            self.post_stopped(range);
            self.seal_if_finished(range, false);
        } else if (lead.is_table_wanted || !lead.parked.is_empty()) && !lead.rebuilding_table {
            if lead.sequencer.producers.is_some() || !lead.assignment.has_earlier_producers() {
                lead.sequencer.producers.get_or_insert_with(ProducerTable::default);
                lead.is_table_wanted = false;
                return self.accumulator.put_back(std::mem::take(&mut lead.parked));
            }
            if self.tables_being_rebuilt < MAX_TABLES_BEING_REBUILT {
                self.tables_being_rebuilt += 1;
                lead.rebuilding_table = true;
                let assignment = lead.assignment.clone();
                let Edges { runtime, replica, .. } = self.edges.clone();
                self.events.push(Box::pin(async move {
                    Event::TableRebuilt(assignment.segment, rebuild(&runtime, &replica, &assignment).await)
                }));
            } else if !std::mem::replace(&mut lead.awaits_rebuild, true) {
                self.rebuild_queue.push_back(range);
            }
        }
    }

    /// What a range's table says of a producer. If the table must be rebuilt first, the caller is to ask again.
    pub(super) fn recall(&mut self, range: RangeId, producer: i64, now: Instant) -> Option<(SegmentId, Recalled)> {
        self.leads.get_mut(&range)?.is_table_wanted = true;
        self.tend(range, now);
        let lead = &self.leads[&range];
        let newest = lead.sequencer.producers.as_ref()?.newest(producer, lead.quorum.commit(), now);
        Some((lead.segment().id, Recalled { range: range.0, newest }))
    }

    pub(super) fn on_table_rebuilt(&mut self, segment: SegmentRef, table: Result<ProducerTable>, now: Instant) {
        self.tables_being_rebuilt -= 1;
        if let Some(lead) = lead_of(&mut self.leads, segment) {
            lead.rebuilding_table = false;
            lead.is_table_wanted = false;
            let parked = std::mem::take(&mut lead.parked);
            match table {
                Ok(table) => {
                    lead.sequencer.producers.get_or_insert(table);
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
            self.leads.entry(range).and_modify(|lead| lead.awaits_rebuild = false);
            self.tend(range, now);
        }
    }

    /// Queues a drained lead's seal. Unless `impatient`, it first gives healthy followers time to finish, which
    /// saves repairing their copies.
    pub(super) fn seal_if_finished(&mut self, range: RangeId, impatient: bool) {
        let Some(lead) = self.leads.get_mut(&range) else { return };
        let Some(finished) = lead.finished() else { return };
        let is_awaited =
            |node| !finished.holders.contains(node) && !self.replicators.get(node).is_some_and(Replicator::is_failing);
        if impatient || !lead.assignment.replicas.iter().any(is_awaited) {
            lead.phase = Phase::Sealing;
            self.finished.push(finished);
        }
    }

    pub(super) fn propose_seals(&mut self) {
        if !self.finished.is_empty() {
            let segments = self.finished.iter().map(|finished| finished.segment).collect();
            let proposal = self.edges.control.seal(std::mem::take(&mut self.finished));
            self.events.push(proposal.map(|outcome| Event::SealProposed(segments, outcome)).boxed());
        }
    }

    /// A seal that was committed comes back as new assignments. One that failed is proposed again at the next tick.
    pub(super) fn on_seal_proposed(&mut self, segments: Vec<SegmentRef>, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        tracing::debug!(%error, segments = segments.len(), "cannot seal yet");
        for segment in segments {
            if let Some(lead) = lead_of(&mut self.leads, segment).filter(|lead| lead.phase == Phase::Sealing) {
                lead.phase = Phase::Draining;
            }
        }
    }

    /// Stops `segment` for good and asks for a full seal, unless its own seal needs nothing more from any replica.
    pub(super) fn depose(&mut self, segment: SegmentRef, why: &'static str) {
        let Some(lead) = lead_of(&mut self.leads, segment) else { return };
        if matches!(lead.phase, Phase::Appending | Phase::Draining) {
            tracing::debug!(range = %segment.range, segment = %segment.id, why, "the primary asks to be replaced");
            lead.depose(why);
            self.post_stopped(segment.range);
            self.deposed.push(segment);
        }
    }

    fn post_stopped(&mut self, range: RangeId) {
        self.busy.insert(range);
        if let Some(mut posting) = self.edges.watermark_table.postings.get_mut(&range) {
            posting.appending = false;
        }
    }

    pub(super) fn request_seals(&mut self) {
        if !self.deposed.is_empty() {
            self.edges.control.request_seal(std::mem::take(&mut self.deposed));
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
            let segments: Vec<SegmentRef> = self.leads.values().map(Lead::segment).collect();
            segments.into_iter().for_each(|segment| self.depose(segment, "its own disk does not answer"));
        }
        if sweep {
            self.busy.extend(self.leads.iter().filter(|(_, lead)| lead.is_due_to_roll(now)).map(|(&range, _)| range));
        }
        if self.ticks.is_multiple_of(TICKS_PER_EXPIRY) {
            self.leads.values_mut().flat_map(|lead| &mut lead.sequencer.producers).for_each(|table| table.expire(now));
        }
        for range in std::mem::take(&mut self.busy) {
            self.check_deadlines(range, sweep, now);
            self.seal_if_finished(range, true);
            self.tend(range, now);
            if self.leads.get(&range).is_some_and(|lead| !lead.is_idle()) {
                self.busy.insert(range);
            }
        }
    }

    fn check_deadlines(&mut self, range: RangeId, sweep: bool, now: Instant) {
        let Some(lead) = self.leads.get_mut(&range) else { return };
        if lead.parked.front().is_some_and(|request| now - request.arrived >= MAX_PARKED) {
            let why = match lead.phase {
                Phase::Appending => "the primary is still reading the previous segment".to_owned(),
                Phase::Draining | Phase::Sealing => "the segment is full, and the next is not open yet".to_owned(),
                Phase::Deposed(why) => format!("the primary stopped because {why}, and has not been replaced yet"),
            };
            // All go together, so that none overtakes an earlier one that its frontend is about to send again.
            refuse(lead.parked.drain(..), &ErrorKind::Unavailable.error(why));
        }
        let segment = lead.segment();
        if sweep && matches!(lead.phase, Phase::Deposed(_)) {
            self.deposed.push(segment);
        }
        let Some(stalled) = lead.committer.stalled_since.map(|since| now - since) else { return };
        let is_reachable = |node: &&NodeId| !self.replicators.get(node).is_some_and(Replicator::is_failing);
        let replicas = &lead.assignment.replicas;
        let has_majority = replicas.iter().filter(is_reachable).count() >= majority(replicas.len());
        if stalled >= if has_majority { MAX_STALL } else { MAX_STALL_WITHOUT_MAJORITY } {
            self.depose(segment, "it could not reach a majority of the replicas");
        }
    }
}
