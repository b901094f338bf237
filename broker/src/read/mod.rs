//! The read path of a frontend: serve up to the horizon, and on reaching it, ask the primary whether there is more.
//!
//! Every kind of read walks a log with the state machine in `log_reader`. They differ only in when they answer:
//! `ranges` is the native read, `gather` is Kafka's fetch, and `tail` follows ranges for subscriptions and queues.

mod fetch;
mod gather;
mod gathering;
mod locate;
mod log_reader;
mod memory;
mod offsets;
mod partition;
mod pause;
mod quiet;
mod ranges;
mod reach;
mod room;
mod shared_fetch;
mod sieve;
mod span;
mod tail;
mod times;
mod transactions;
mod unlabelled;

use std::{sync::Arc, time::Duration};

pub use gather::{Found, Gather, Gathered, Wanted};
pub use memory::{Grant, ReadMemory};
pub use partition::Run;
pub use quiet::Quiet;
use rangelog_cluster::{Cluster, Metadata};
use rangelog_peer::{Peers, SegmentRef};
use rangelog_protocol::Result;
use rangelog_replication::Replica;
use rangelog_runtime::Runtime;
pub use ranges::{RangeRead, Read, ReadRequest};
pub use tail::{TailReader, Tailed};
pub use times::SinceTime;
pub use transactions::LogProducer;

use self::{reach::CutOff, room::ReadRoom, shared_fetch::SharedFetches, unlabelled::Unlabelled};
use crate::{horizon::Horizons, probe::Prober, retry::Retry};

const MAX_WAIT: Duration = Duration::from_secs(300);
/// How long a read with nothing to return waits for a failover, before it reports the failure.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many replacements in a row one search outlasts.
const MAX_REPLACEMENTS: usize = 4;

/// Reads any log, wherever it is stored, and finds and trims its offsets.
pub struct ReadPath {
    /// How far each range is known here to be committed.
    pub horizons: Arc<Horizons>,
    /// What the node may hold for its readers.
    pub memory: ReadMemory,
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    replica: Replica,
    prober: Arc<Prober>,
    /// How long a read that has records waits for the ends of its other ranges.
    probe_timeout: Duration,
    room: ReadRoom,
    shared_fetches: SharedFetches,
    unlabelled: Unlabelled,
    cut_off: CutOff,
    fetches: metrics::Counter,
    fetched_bytes: metrics::Counter,
}

impl ReadPath {
    /// Also starts what the read path does in the background, and for other nodes.
    pub(crate) fn start(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        replica: Replica,
        prober: Arc<Prober>,
        memory_bytes: usize,
        probe_timeout: Duration,
    ) -> Arc<Self> {
        let reads = Arc::new(Self {
            horizons: prober.horizons.clone(),
            memory: ReadMemory::new(runtime, memory_bytes),
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            replica,
            prober,
            probe_timeout,
            room: ReadRoom::default(),
            shared_fetches: SharedFetches::default(),
            unlabelled: Unlabelled::default(),
            cut_off: CutOff::default(),
            fetches: runtime.counter("rangelog_fetches_total"),
            fetched_bytes: runtime.counter("rangelog_fetched_bytes_total"),
        });
        runtime.spawn("cut links", reads.cut_off.clone().watch(cluster.clone(), reads.horizons.clone()));
        runtime.spawn("census", reads.clone().take_censuses());
        let searcher = reads.clone();
        peers.handle(move |_, request| searcher.clone().answer_searches(request));
        reads
    }

    /// The size of this node's copy of a segment.
    pub fn stored_bytes(&self, segment: SegmentRef) -> u64 {
        self.replica.stored_bytes(segment)
    }

    /// Makes `attempt` again if it `has_failed` because segments were replaced under it (X3). Walks of a log need none of
    /// this, since they try again after any setback.
    async fn across_replacements<T, F: Future<Output = T>>(
        &self,
        attempt: impl Fn() -> F,
        has_failed: impl Fn(&T) -> bool,
    ) -> T {
        let mut retries = 0..MAX_REPLACEMENTS;
        loop {
            let before = self.cluster.metadata();
            let outcome = attempt().await;
            if !has_failed(&outcome) || self.cluster.leader().is_none() {
                return outcome;
            }
            if !self.cluster.refresh().await.is_ok_and(|fresh| fresh.has_lost_segments(&before))
                || retries.next().is_none()
            {
                return outcome;
            }
        }
    }

    async fn fresh_metadata(&self, patience: Duration) -> Result<Arc<Metadata>> {
        let mut retry = Retry::within(patience, &self.cluster);
        loop {
            match self.cluster.refresh().await {
                Err(_) if retry.pause().await => {}
                refreshed => return refreshed,
            }
        }
    }
}
