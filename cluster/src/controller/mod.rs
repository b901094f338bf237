//! What the Raft leader does besides leading: it compares what is with what should be, and proposes the difference.
//!
//! Its loops remember nothing that matters, and their commands are compare-and-set. So a new leader simply starts them
//! again, and a deposed leader that has not noticed yet does no harm.

#[cfg(test)]
mod assignment_tests;
mod autoscaler;
mod clock;
mod elastic;
mod failover;
mod garbage;
mod manifests;
mod owed;
mod plan;
mod preferred;
mod rebalance;
mod release;
mod retention;
#[cfg(test)]
mod tests;
mod upkeep;
mod voters;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::Mutex;
use rangelog_peer::{
    NodeId, RangeId, SegmentId,
    messages::control::{Command, Done, SealRequest, SetStatus, command::Kind},
};
use rangelog_protocol::Error;
use rangelog_runtime::WarningLimiter;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
pub(crate) use upkeep::MAX_RETIRING;
pub(crate) use voters::transfer_leadership;

use crate::{Member, Metadata, context::Context, liveness::PeerStatuses, metadata::command, raft::Consensus};

/// The longest that a loop goes without checking its timers.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Controller {
    context: Arc<Context>,
    consensus: Consensus,
    /// Full seals that nodes have asked for, at most one per range, with whether the primary itself asked.
    requests: Mutex<BTreeMap<RangeId, (SegmentId, bool)>>,
    requested: Notify,
    /// When this leader first saw that each dead member was dead.
    dead_since: Mutex<BTreeMap<NodeId, Instant>>,
    /// When a primary that looked alive last had to be replaced.
    deposed_at: Mutex<Option<Instant>>,
    store_warnings: WarningLimiter,
}

/// Runs the controller whenever this node leads.
pub(crate) fn start(context: &Arc<Context>, consensus: &Consensus) {
    let controller = Arc::new(Controller {
        context: context.clone(),
        consensus: consensus.clone(),
        requests: Mutex::default(),
        requested: Notify::new(),
        dead_since: Mutex::default(),
        deposed_at: Mutex::default(),
        store_warnings: WarningLimiter::default(),
    });
    let inbox = controller.clone();
    context.peers.handle(move |caller, request| {
        inbox.request(caller, request);
        std::future::ready(Ok(Done {}))
    });
    context.runtime.spawn("controller", async move {
        let mut leadership = controller.context.leadership.subscribe();
        let me = controller.context.me();
        while leadership.wait_for(|leadership| leadership.leader == Some(me)).await.is_ok() {
            tokio::select! {
                biased;
                _ = leadership.changed() => {}
                () = controller.lead() => {}
            }
        }
    });
}

impl Controller {
    async fn lead(&self) {
        self.requests.lock().clear();
        self.dead_since.lock().clear();
        while self.context.refresh().await.is_err() {}
        tokio::join!(
            biased;
            self.record_statuses(),
            clock::run(self),
            failover::run(self),
            upkeep::run(self),
            preferred::run(self),
            rebalance::run(self),
            retention::run(self),
            release::run(self),
            manifests::run(self),
            garbage::run(self),
            elastic::follow_load(self),
            elastic::end_long_holds(self),
            voters::run(self),
        );
    }

    fn request(&self, caller: NodeId, request: SealRequest) {
        let metadata = self.context.metadata();
        let mut requests = self.requests.lock();
        for (range, segment) in request.ranges.into_iter().map(RangeId).zip(request.segments) {
            if let Some(active) = metadata.active(range, SegmentId(segment)) {
                let gave_up = active.primary == caller && !metadata.needs_fence(active);
                requests.insert(range, (active.segment.id, gave_up));
            }
        }
        self.requested.notify_one();
    }

    /// Carries what heartbeats show into the metadata, on which every other loop acts.
    async fn record_statuses(&self) {
        let mut statuses = self.context.liveness.subscribe();
        loop {
            let metadata = self.context.metadata();
            let changes: Vec<SetStatus> = {
                let statuses = statuses.borrow_and_update();
                metadata.members().filter_map(|member| self.new_status(member, &statuses)).collect()
            };
            if self.propose(changes.iter().map(|&status| command(Kind::SetStatus(status))).collect()).await {
                for SetStatus { node, alive, disk_full, .. } in changes {
                    let state = match (alive, disk_full) {
                        (false, _) => "dead",
                        (true, true) => "alive, with a full disk",
                        (true, false) => "alive",
                    };
                    tracing::info!("{} is {state}", metadata.name_of(NodeId(node)));
                }
            }
            _ = tokio::time::timeout(POLL_INTERVAL, statuses.changed()).await;
        }
    }

    fn new_status(&self, member: &Member, statuses: &PeerStatuses) -> Option<SetStatus> {
        let (alive, disk_full) = if member.id == self.context.me() {
            (true, self.context.disk_full.load(Ordering::Relaxed))
        } else {
            // An answer from a later run does not show that the registered run is alive. The later run will register.
            let status = statuses.get(&member.id).filter(|status| status.run >= member.run)?;
            match status.answer {
                Some(_) if status.run > member.run => return None,
                Some(answer) => (true, answer.disk_full),
                None => (false, member.disk_full),
            }
        };
        let changed = (alive, disk_full) != (member.alive, member.disk_full);
        changed.then_some(SetStatus { node: member.id.0, run: member.run.0, alive, disk_full })
    }

    /// The time on the clock that dates segments. Below format level 2 that is the leader's wall clock.
    fn now_ms(&self, metadata: &Metadata) -> Option<i64> {
        match self.context.tick(metadata) {
            Some(tick) => Some(metadata.clock_after(&tick).now_ms),
            // This run's registration may be about to raise the level.
            None => self.context.registration.lock().is_ok().then(|| self.context.runtime.now_ms()),
        }
    }

    /// Counts a failure of work at the object store, and says so now and then.
    fn note_store_failure(&self, work: &str, error: &Error) {
        self.context.runtime.counter("rangelog_tier_failures_total").increment(1);
        if self.store_warnings.is_due() {
            tracing::warn!(%error, "cannot {work} yet");
        }
    }

    /// The members that have been dead for longer than the grace period.
    fn overdue(&self, metadata: &Metadata) -> BTreeSet<NodeId> {
        let mut dead_since = self.dead_since.lock();
        let grace = self.context.config.repair_grace;
        let since = |node| (node, dead_since.get(&node).copied().unwrap_or_else(Instant::now));
        *dead_since = metadata.members().filter(|member| !member.alive).map(|member| since(member.id)).collect();
        dead_since.iter().filter(|(_, since)| since.elapsed() >= grace).map(|(&node, _)| node).collect()
    }

    /// Says whether the commands were committed. If not, it pauses, so that its caller may simply plan again.
    async fn propose(&self, commands: Vec<Command>) -> bool {
        // A leader without a majority is probably cut off itself, so what it has seen of the others is not proposed.
        let done = commands.is_empty()
            || self.context.leading_term().is_some() && self.context.propose(commands).await.is_ok();
        if !done {
            sleep(POLL_INTERVAL).await;
        }
        done
    }
}
