//! Completes sealed copies from other replicas, a few at a time and at a limited rate.
//!
//! A follower is often a few rounds short when its segment rolls. Such copies have a queue of their own and do not wait
//! for the rate, so that a large repair cannot keep every new segment under-replicated. The copies that a move asks for
//! have a queue too, so that a large or throttled move holds up no repair. A replacement is quick however large it is:
//! its writer waits for it, and so sets its pace.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use rangelog_cluster::Metadata;
use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::Result;
use rangelog_replication::{Completion, Replica, Store};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use crate::cleaner::Pieces;

/// A copy that lacks no more than this goes in the quick queue.
const QUICK_BYTES: u64 = 4 << 20;
const LIGHT_BYTES: u64 = 64 << 10;
const QUICK_AT_ONCE: usize = 32;
const BULK_AT_ONCE: usize = 2;
/// How often a throttled copy looks again at its throttle, which an operator may have changed.
const THROTTLE_POLL: Duration = Duration::from_millis(200);

pub(super) struct Repairs {
    worker: Arc<Worker>,
    quick: RepairQueue,
    bulk: RepairQueue,
    moves: RepairQueue,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Quick,
    Bulk,
    Move,
}

pub(super) struct Worker {
    pub me: NodeId,
    pub store: Store,
    pub replica: Replica,
    pub metadata: watch::Receiver<Arc<Metadata>>,
    pub bytes_per_second: u64,
    /// The rate limit allows the next fetch at this time, given the bytes fetched so far.
    pub paid_until: Mutex<Instant>,
    /// The time and size of a move's last fetch. The wait is computed from these, so a new throttle applies at once.
    pub last_throttled: Mutex<(Instant, usize)>,
    pub moved: metrics::Counter,
}

#[derive(Default)]
struct RepairQueue {
    waiting: BTreeSet<SegmentRef>,
    started: BTreeSet<SegmentRef>,
    running: FuturesUnordered<BoxFuture<'static, (SegmentRef, Result<()>)>>,
}

impl Repairs {
    pub fn new(worker: Worker) -> Self {
        Self {
            worker: Arc::new(worker),
            quick: RepairQueue::default(),
            bulk: RepairQueue::default(),
            moves: RepairQueue::default(),
        }
    }

    /// Queues the copy for repair, unless it is queued or running already.
    pub fn add(&mut self, segment: SegmentRef, missing_bytes: u64) {
        // The segment may have lost another copy since this one was queued for a move, which makes this one urgent.
        self.moves.waiting.remove(&segment);
        if self.quick.has(segment) || self.bulk.has(segment) || self.moves.has(segment) {
            return;
        }
        let queue = if self.worker.is_spare(segment) {
            &mut self.moves
        } else if missing_bytes <= QUICK_BYTES || self.worker.is_replacement(segment) {
            &mut self.quick
        } else {
            &mut self.bulk
        };
        queue.waiting.insert(segment);
    }

    /// The copies that wait their turn in a move.
    pub fn spare(&self) -> Vec<SegmentRef> {
        self.moves.waiting.iter().copied().collect()
    }

    /// Works until one repair ends. Safe to cancel.
    pub async fn next(&mut self) -> (SegmentRef, Result<()>) {
        tokio::select! {
            biased;
            ended = self.bulk.next(&self.worker, Pace::Bulk) => ended,
            ended = self.quick.next(&self.worker, Pace::Quick) => ended,
            ended = self.moves.next(&self.worker, Pace::Move) => ended,
        }
    }
}

impl RepairQueue {
    fn has(&self, segment: SegmentRef) -> bool {
        self.waiting.contains(&segment) || self.started.contains(&segment)
    }

    async fn next(&mut self, worker: &Arc<Worker>, pace: Pace) -> (SegmentRef, Result<()>) {
        let at_once = |queue: &Self| match pace {
            Pace::Quick => QUICK_AT_ONCE,
            Pace::Bulk => BULK_AT_ONCE,
            // Small segments cost more in round trips than in bytes, so they move side by side unless they are throttled.
            Pace::Move if queue.started.iter().chain(queue.waiting.first()).all(|&it| worker.is_light(it)) => {
                QUICK_AT_ONCE
            }
            Pace::Move => 1,
        };
        while !self.waiting.is_empty()
            && self.started.len() < at_once(self)
            && let Some(segment) = self.waiting.pop_first()
        {
            self.started.insert(segment);
            self.running.push(worker.clone().repair(segment, pace).map(move |outcome| (segment, outcome)).boxed());
        }
        let Some((segment, outcome)) = self.running.next().await else { return std::future::pending().await };
        self.started.remove(&segment);
        (segment, outcome)
    }
}

impl Worker {
    /// Completes one copy. It stops early if the copy now belongs in another queue, where the manager then puts it.
    async fn repair(self: Arc<Self>, segment: SegmentRef, pace: Pace) -> Result<()> {
        let Some(copy) = self.store.status(segment) else { return Ok(()) };
        let is_replacement = self.is_replacement(segment);
        let catching_up = pace == Pace::Quick && !is_replacement && copy.intact_bytes > 0;
        let mut pieces = Pieces::default();
        loop {
            if self.is_spare(segment) != (pace == Pace::Move) {
                return Ok(());
            }
            let throttle = self.metadata.borrow().throttle_on(self.me, segment);
            if let Some(wait) = throttle.and_then(|rate| self.wait_for_throttle(rate)) {
                sleep(wait.min(THROTTLE_POLL)).await;
                continue;
            }
            if !catching_up && !is_replacement {
                let paid_until = *self.paid_until.lock();
                sleep_until(paid_until).await;
            }
            // A new copy must not use up the disk space left for produces. Mending a damaged one seldom takes more.
            if !catching_up && !copy.damaged {
                self.store.check_room_for(segment.range)?;
            }
            let metadata = self.metadata.borrow().clone();
            let sealed = metadata.range(segment.range).and_then(|range| range.finished_segment(segment.id));
            let Some(sealed) = sealed.filter(|s| s.replicas.contains(&self.me) || s.holders.contains(&self.me)) else {
                return Ok(());
            };
            // A replica that is no holder may still have the very frames that the holders have lost.
            let mut sources: Vec<NodeId> = sealed.holders.iter().chain(&sealed.replicas).copied().collect();
            sources.sort_by_key(|&node| !metadata.is_alive(node));
            let completion = match is_replacement {
                true => pieces.time(self.replica.complete_by(pieces.bytes(), segment, sealed.end, &sources)).await?,
                false => self.replica.complete(segment, sealed.end, &sources).await?,
            };
            match completion {
                Completion::Done => return Ok(()),
                Completion::Advanced(_) if is_replacement => {}
                Completion::Advanced(bytes) => self.charge(bytes, pace),
            }
        }
    }

    fn is_replacement(&self, segment: SegmentRef) -> bool {
        self.metadata.borrow().replacement_by(segment).is_some()
    }

    fn is_light(&self, segment: SegmentRef) -> bool {
        let metadata = self.metadata.borrow();
        let sealed = metadata.range(segment.range).and_then(|range| range.sealed_segment(segment.id));
        sealed.is_none_or(|sealed| sealed.bytes <= LIGHT_BYTES) && metadata.throttle_on(self.me, segment).is_none()
    }

    fn is_spare(&self, segment: SegmentRef) -> bool {
        self.metadata.borrow().is_spare_copy(self.me, segment)
    }

    fn wait_for_throttle(&self, bytes_per_second: u64) -> Option<Duration> {
        let (moved_at, bytes) = *self.last_throttled.lock();
        cost(bytes, bytes_per_second).checked_sub(moved_at.elapsed()).filter(|wait| !wait.is_zero())
    }

    fn charge(&self, bytes: usize, pace: Pace) {
        if pace == Pace::Move {
            *self.last_throttled.lock() = (Instant::now(), bytes);
        }
        self.moved.increment(bytes as u64);
        let mut paid_until = self.paid_until.lock();
        *paid_until = Instant::now().max(*paid_until) + cost(bytes, self.bytes_per_second);
    }
}

fn cost(bytes: usize, bytes_per_second: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / bytes_per_second.max(1) as f64)
}
