//! Decides which segments get a full seal, and when. Each is tried until it is sealed, and says why while it is not.
//!
//! A dead node may have led a million idle ranges. Those are sealed a piece at a time, and a range that a client waits
//! for is asked for by its frontend, and is sealed at once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use rangelog_peer::{
    RangeId, SegmentId, SegmentRef,
    messages::control::{Command, range_command::Change},
};
use tokio::{
    task::yield_now,
    time::{Instant, sleep_until},
};

use super::{Controller, POLL_INTERVAL};
use crate::{
    ActiveSegment, Metadata, Sweep,
    seal::{Driver, FailedAttempt, Job},
};

/// The sweep waits while this many seals are under way, so that one which is asked for has few ahead of it.
const MAX_SWEPT_SEALS: usize = 1024;
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Failures after which a segment is declared stuck. The first few may only mean that a node is still starting.
const FAILURES_UNTIL_STUCK: u32 = 3;

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let mut published = context.published.subscribe();
    let mut driver = Driver::new(context.clone());
    let patience = 2 * context.config.liveness_timeout;
    let mut pending = PendingSeals { patience, seen: context.metadata(), ..PendingSeals::default() };
    pending.sweep.restart(&pending.seen);
    let mut notices = FuturesUnordered::new();
    loop {
        let metadata = published.borrow_and_update().clone();
        let now = Instant::now();
        pending.review(metadata, now);
        for (range, (segment, depose)) in std::mem::take(&mut *controller.requests.lock()) {
            pending.want(range, segment, now, depose);
        }
        let may_sweep_on = pending.sweep_on(now);
        // A fence from a leader without a majority would stop a segment that it cannot then seal.
        let jobs = if context.leading_term().is_some() { pending.take_due(now) } else { Vec::new() };
        if jobs.iter().any(|job| job.depose) {
            *controller.deposed_at.lock() = Some(now);
        }
        driver.start(&jobs);

        let wake = pending.next.map(|next| if next > now { next } else { now + POLL_INTERVAL });
        tokio::select! {
            biased;
            failed = driver.failed_attempts() => {
                notices.push(controller.propose(pending.postpone(failed, Instant::now())));
            }
            Some(_) = notices.next() => {}
            _ = published.changed() => {}
            () = controller.requested.notified() => {}
            () = sleep_until(wake.unwrap_or(now)), if wake.is_some() => {}
            () = yield_now(), if may_sweep_on => {}
        }
    }
}

/// The full seals that are wanted.
#[derive(Default)]
struct PendingSeals {
    /// How long a primary has to seal a segment that is retiring.
    patience: Duration,
    seen: Arc<Metadata>,
    seals: BTreeMap<RangeId, PendingSeal>,
    sweep: Sweep,
    /// No seal is due before this.
    next: Option<Instant>,
}

struct PendingSeal {
    segment: SegmentId,
    /// `None` while an attempt is running.
    due: Option<Instant>,
    depose: bool,
    failures: u32,
}

impl PendingSeals {
    fn review(&mut self, metadata: Arc<Metadata>, now: Instant) {
        let before = std::mem::replace(&mut self.seen, metadata.clone());
        for range in metadata.changed_ranges(&before) {
            if self.seals.get(&range).is_some_and(|seal| metadata.active(range, seal.segment).is_none()) {
                self.seals.remove(&range);
            }
            metadata.active_in(range).into_iter().for_each(|active| self.look_at(active, now));
        }
        // A node that has come back may be the one that a stuck segment was waiting for.
        if !metadata.members().eq(before.members()) {
            self.sweep.restart(&metadata);
            let waiting = self.seals.values_mut().filter(|seal| seal.failures > 0).filter_map(|seal| seal.due.as_mut());
            for due in waiting {
                *due = now;
                self.next = Some(now);
            }
        }
    }

    /// Looks at the sweep's next piece, if there is room for its seals. Returns whether there may be room for another.
    fn sweep_on(&mut self, now: Instant) -> bool {
        let is_under_way = |seal: &&PendingSeal| seal.failures == 0 && seal.due.is_none_or(|due| due <= now);
        if self.sweep.is_over() || self.seals.values().filter(is_under_way).count() >= MAX_SWEPT_SEALS {
            return false;
        }
        let metadata = self.seen.clone();
        let piece = self.sweep.next_piece(&metadata);
        piece.into_iter().filter_map(|range| range.active.as_ref()).for_each(|active| self.look_at(active, now));
        !self.sweep.is_over()
    }

    fn look_at(&mut self, active: &ActiveSegment, now: Instant) {
        let SegmentRef { range, id, .. } = active.segment;
        if self.seen.needs_fence(active) {
            self.want(range, id, now, false);
        } else if active.retiring {
            self.want(range, id, now + self.patience, true);
        }
    }

    fn want(&mut self, range: RangeId, segment: SegmentId, due: Instant, depose: bool) {
        if self.seen.active(range, segment).is_none() {
            return;
        }
        let seal = self.seals.entry(range).or_insert(PendingSeal { segment, due: Some(due), depose, failures: 0 });
        if seal.failures == 0 && seal.due >= Some(due) {
            seal.due = Some(due);
            seal.depose = depose;
            self.next = Some(self.next.unwrap_or(due).min(due));
        }
    }

    fn take_due(&mut self, now: Instant) -> Vec<Job> {
        if self.next.is_none_or(|next| next > now) {
            return Vec::new();
        }
        let due = self.seals.iter_mut().filter_map(|(&range, seal)| {
            seal.due.take_if(|due| *due <= now)?;
            Some(Job { active: self.seen.active(range, seal.segment)?.clone(), depose: seal.depose })
        });
        let jobs = due.collect();
        self.next = self.seals.values().filter_map(|seal| seal.due).min();
        jobs
    }

    /// Sets a time for the next attempts, and gives the commands that record why ranges are unavailable.
    fn postpone(&mut self, failed: Vec<FailedAttempt>, now: Instant) -> Vec<Command> {
        let mut notices = Vec::new();
        let mut example = None;
        for FailedAttempt { segment, why } in failed {
            let seal = self.seals.get_mut(&segment.range).filter(|seal| seal.segment == segment.id);
            let (Some(seal), Some(range)) = (seal, self.seen.range(segment.range)) else { continue };
            seal.failures = seal.failures.saturating_add(1);
            let due = now + POLL_INTERVAL.saturating_mul(seal.failures).min(LONGEST_RETRY_DELAY);
            seal.due = Some(due);
            self.next = Some(self.next.unwrap_or(due).min(due));

            let why = format!("its active segment cannot be sealed: {why}");
            let recorded = range.active.as_ref().and_then(|active| active.stuck.as_deref());
            // Causes may alternate, so a reason that is already recorded is replaced only now and then.
            let time_to_say = recorded.is_none() || seal.failures % FAILURES_UNTIL_STUCK == 0;
            if seal.failures >= FAILURES_UNTIL_STUCK && time_to_say && recorded != Some(&why) {
                example.get_or_insert_with(|| (range, why.clone()));
                notices.push(range.command(segment.id, Change::Stuck(why)));
            }
        }
        if let Some((range, why)) = example {
            let topic = self.seen.topic_by_id(range.topic).map(|topic| topic.name.as_str());
            tracing::warn!(topic, range = range.number, others = notices.len() - 1, why, "a range is unavailable");
        }
        notices
    }
}
