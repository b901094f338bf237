//! Makes this node's copies match the metadata: truncates, completes, repairs, reports and deletes them.
//!
//! Every duty can be worked out again from the metadata and the store, so a restart or a lost message costs only time.
//! The manager looks at what has changed in either, and sweeps slowly through the rest in case it missed something.

mod plan;
mod repair;
mod sweep;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use parking_lot::Mutex;
use rangelog_cluster::{Cluster, CopyChange, Metadata};
use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::{Error, Result};
use rangelog_replication::{Replica, Scrubber, Store};
use rangelog_runtime::{Backoff, Runtime, Sabotage};
use tokio::{
    sync::watch,
    task::yield_now,
    time::{Instant, sleep},
};

use self::{
    plan::{Duty, Fate},
    repair::{Repairs, Worker},
    sweep::Sweep,
};

/// A tick looks at this many segments in turn, and at as many that failed earlier.
const SWEEP_SEGMENTS: usize = 256;
/// While everything is being examined, a step looks at this many, and then lets other work in.
const SURVEY_SEGMENTS: usize = 1024;
const MAX_REPORTS: usize = 4096;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(30);

/// The pace of the replica manager and the scrubber.
#[derive(Clone, Debug)]
pub struct ReplicaManagerConfig {
    /// The time between ticks, each of which retries what has failed and sweeps a few more segments.
    pub interval: Duration,
    /// The pause between two steps of the scrubber.
    pub scrub_interval: Duration,
    /// How much stored data one step verifies.
    pub scrub_bytes: u64,
    /// How fast this node fetches the copies that it should hold.
    pub repair_bytes_per_second: u64,
}

impl Default for ReplicaManagerConfig {
    fn default() -> Self {
        Self {
            interval: Duration::from_millis(500),
            scrub_interval: Duration::from_secs(1),
            scrub_bytes: 8 << 20,
            repair_bytes_per_second: 64 << 20,
        }
    }
}

/// What the replica manager needs of the control plane.
pub(crate) trait Control: Clone + Send + Sync + 'static {
    fn me(&self) -> NodeId;
    fn subscribe(&self) -> watch::Receiver<Arc<Metadata>>;
    fn refresh(&self) -> impl Future<Output = Result<Arc<Metadata>>> + Send;
    fn request_seal(&self, segments: Vec<SegmentRef>);
    fn report_copies(&self, reports: Vec<CopyChange>) -> impl Future<Output = Result<()>> + Send;
    fn set_disk_full(&self, full: bool);
}

impl Control for Cluster {
    fn me(&self) -> NodeId {
        self.me()
    }

    fn subscribe(&self) -> watch::Receiver<Arc<Metadata>> {
        self.subscribe()
    }

    async fn refresh(&self) -> Result<Arc<Metadata>> {
        self.refresh().await
    }

    fn request_seal(&self, segments: Vec<SegmentRef>) {
        self.request_seal(segments);
    }

    async fn report_copies(&self, reports: Vec<CopyChange>) -> Result<()> {
        self.report_copies(reports).await
    }

    fn set_disk_full(&self, full: bool) {
        self.set_disk_full(full);
    }
}

/// Starts the replica manager and the scrubber. They stop with the runtime.
pub(crate) fn start(
    runtime: &Runtime,
    control: impl Control,
    store: &Store,
    replica: &Replica,
    config: ReplicaManagerConfig,
) {
    let mut scrubber = Scrubber::new(store);
    runtime.spawn("scrubber", async move {
        loop {
            sleep(config.scrub_interval).await;
            scrubber.step(config.scrub_bytes).await;
        }
    });

    let repairs = Repairs::new(Worker {
        me: control.me(),
        store: store.clone(),
        replica: replica.clone(),
        metadata: control.subscribe(),
        bytes_per_second: config.repair_bytes_per_second,
        paid_until: Mutex::new(Instant::now()),
        last_throttled: Mutex::new((Instant::now(), 0)),
        moved: runtime.counter("rangelog_repair_bytes_total"),
    });
    let replica_manager = ReplicaManager {
        runtime: runtime.clone(),
        control,
        store: store.clone(),
        metadata: Arc::default(),
        repairs,
        to_seal: BTreeSet::new(),
        to_report: BTreeMap::new(),
        to_retry: BTreeMap::new(),
        sweep: Sweep::default(),
        survey: None,
        complained: None,
    };
    runtime.spawn("replica manager", replica_manager.run(config.interval));
}

struct ReplicaManager<C> {
    runtime: Runtime,
    control: C,
    store: Store,
    /// The snapshot that every decision is made from. It is only ever replaced by a newer one.
    metadata: Arc<Metadata>,
    repairs: Repairs,
    // These queues are keyed by segment, so none can grow beyond the number of segments.
    to_seal: BTreeSet<SegmentRef>,
    to_report: BTreeMap<SegmentRef, CopyChange>,
    /// The segments whose repair or report has failed, and when it last did.
    to_retry: BTreeMap<SegmentRef, Instant>,
    /// The slow sweep, which never ends.
    sweep: Sweep,
    /// A quick one, after a start.
    survey: Option<Sweep>,
    complained: Option<Instant>,
}

impl<C: Control> ReplicaManager<C> {
    async fn run(mut self, interval: Duration) {
        let mut updates = self.control.subscribe();
        let store = self.store.clone();
        self.metadata = updates.borrow_and_update().clone();
        self.begin_survey();
        let mut bounding = bound_suspicion(self.control.clone(), store.clone()).boxed().fuse();
        let mut reporting = Fuse::terminated();
        let mut tick = Box::pin(sleep(Duration::ZERO));
        loop {
            if reporting.is_terminated() && !self.to_report.is_empty() {
                reporting = self.report().fuse();
            }
            tokio::select! {
                biased;
                () = &mut tick => {
                    self.tick();
                    tick.as_mut().reset(Instant::now() + interval);
                }
                was_unbounded = &mut bounding, if !bounding.is_terminated() => if was_unbounded {
                    self.begin_survey();
                    tick.as_mut().reset(Instant::now());
                },
                (segments, outcome) = &mut reporting, if !reporting.is_terminated() => {
                    self.follow(updates.borrow_and_update().clone());
                    // An applied report shows in the metadata. A failed one is sent again after a pause.
                    if let Err(error) = outcome {
                        segments.into_iter().for_each(|segment| self.postpone(segment, &error));
                    }
                }
                (segment, outcome) = self.repairs.next() => {
                    // The repair may have seen newer metadata, and must not be started again from the older.
                    self.follow(updates.borrow_and_update().clone());
                    match outcome {
                        Ok(()) => self.examine(segment),
                        Err(error) => self.postpone(segment, &error),
                    }
                }
                Ok(()) = updates.changed() => self.follow(updates.borrow_and_update().clone()),
                changed = store.changes() => changed.into_iter().for_each(|segment| self.examine(segment)),
                () = yield_now(), if self.survey.is_some() => self.survey_on(),
            }
        }
    }

    fn examine(&mut self, segment: SegmentRef) {
        let fate = Fate::of(&self.metadata, self.control.me(), segment);
        let mut duty = self.decide(segment, fate);
        if let Duty::Finish { sealed, .. } = duty {
            // The copy nearly always has all its records, and needs only to be told where the segment ends.
            self.store.seal(segment, sealed.end);
            duty = self.decide(segment, fate);
        }
        self.to_seal.remove(&segment);
        self.to_report.remove(&segment);
        match duty {
            Duty::Nothing => {}
            Duty::AskForSeal => _ = self.to_seal.insert(segment),
            Duty::Finish { sealed, disclaim } => {
                if disclaim {
                    self.to_report.insert(segment, CopyChange { segment, revision: sealed.revision, held: false });
                }
                // A segment has no status while an earlier copy is being deleted. The store reports when that is over.
                if let Some(copy) = self.store.status(segment) {
                    self.repairs.add(segment, sealed.bytes.saturating_sub(copy.intact_bytes));
                }
            }
            Duty::Claim { revision } => {
                _ = self.to_report.insert(segment, CopyChange { segment, revision, held: true })
            }
            Duty::Delete => self.store.delete(segment),
        }
    }

    fn decide(&self, segment: SegmentRef, fate: Fate) -> Duty {
        let mut copy = self.store.status(segment);
        if let (Fate::Sealed(sealed), Some(copy)) = (fate, &mut copy)
            && (self.runtime.sabotaged(Sabotage::ServeDeadBytes)
                || self.runtime.sabotaged(Sabotage::ProducerTablePastSealedEnd))
        {
            copy.is_final |= copy.intact_end > sealed.end;
        }
        // Until `bound_suspicion` is done the store suspects every segment, even new ones that need no seal.
        let suspect = copy.is_none() && !self.store.suspects_everything() && self.store.is_fenced(segment);
        plan::decide(fate, copy, suspect)
    }

    fn begin_survey(&mut self) {
        self.survey = Some(Sweep::default());
        self.survey_on();
    }

    fn survey_on(&mut self) {
        let Some(survey) = &mut self.survey else { return };
        let segments = survey.next(&self.store, &self.metadata, SURVEY_SEGMENTS);
        self.survey.take_if(|survey| survey.has_come_round());
        segments.into_iter().for_each(|segment| self.examine(segment));
    }

    fn follow(&mut self, metadata: Arc<Metadata>) {
        let before = mem::replace(&mut self.metadata, metadata.clone());
        for range in metadata.changed_ranges(&before) {
            // The store may have a copy of a segment that came and went between the two snapshots.
            let mut segments = BTreeSet::from_iter(self.store.segments_of(range, before.next_segment_id()));
            segments.extend(metadata.changed_segments(&before, range));
            segments.into_iter().for_each(|segment| self.examine(segment));
        }
        // A node's death changes no range, but a copy that was queued for a move may now be needed as a repair.
        if before.members().any(|was| was.alive && metadata.member(was.id).is_none_or(|is| !is.alive)) {
            self.repairs.spare().into_iter().for_each(|segment| self.examine(segment));
        }
    }

    fn tick(&mut self) {
        self.control.set_disk_full(self.store.check_room().is_err());

        let mut failed = Vec::from_iter(self.to_retry.iter().map(|(&segment, &at)| (at, segment)));
        failed.sort_unstable();
        let mut due: Vec<SegmentRef> = failed.into_iter().take(SWEEP_SEGMENTS).map(|(_, segment)| segment).collect();
        due.iter().for_each(|segment| _ = self.to_retry.remove(segment));
        due.extend(self.sweep.next(&self.store, &self.metadata, SWEEP_SEGMENTS));
        due.extend(&self.to_seal);
        due.into_iter().for_each(|segment| self.examine(segment));

        if !self.to_seal.is_empty() {
            self.control.request_seal(self.to_seal.iter().copied().collect());
        }
    }

    /// Sends the queued reports. One call runs at a time, so that they are applied in order and gather into batches.
    fn report(&mut self) -> BoxFuture<'static, (Vec<SegmentRef>, Result<()>)> {
        let (segments, reports) = std::iter::from_fn(|| self.to_report.pop_first()).take(MAX_REPORTS).unzip();
        let control = self.control.clone();
        async move { (segments, control.report_copies(reports).await) }.boxed()
    }

    fn postpone(&mut self, segment: SegmentRef, error: &Error) {
        let now = Instant::now();
        self.to_retry.insert(segment, now);
        if self.complained.is_none_or(|at| now - at >= COMPLAINT_INTERVAL) {
            self.complained = Some(now);
            tracing::warn!(range = %segment.range, segment = %segment.id, %error, "cannot bring a copy up to date yet");
        }
    }
}

/// After damage to its journal, the store suspects that it has lost a copy of any segment that it does not know. This
/// tells it which segments are too new for that, and returns whether there was such a suspicion.
async fn bound_suspicion(control: impl Control, store: Store) -> bool {
    if !store.suspects_everything() {
        return false;
    }
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(100));
    loop {
        if let Ok(fresh) = control.refresh().await {
            store.bound_suspicion(fresh.next_segment_id());
            return true;
        }
        backoff.wait().await;
    }
}
