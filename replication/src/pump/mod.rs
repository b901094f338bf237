//! The notify pump: tells frontends with waiting readers that a commit point has moved.
//!
//! Promise: the committer never waits for the pump. It only marks a range and nudges a one-slot signal; one task per
//! peer sends whatever has gathered, one message at a time. A notification that is lost for good costs only delay,
//! because the frontend's reconcile cycle finds the same commit point.

#[cfg(test)]
mod tests;
mod watches;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, RwLock};
use rangelog_peer::{
    HighWatermark, NodeId, Peers, RangeId,
    messages::{NotifyReply, NotifyRequest},
};
use rangelog_protocol::Result;
use rangelog_runtime::{Backoff, Runtime};
use rustc_hash::FxHashSet;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use self::watches::Watches;

const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

type Transport = Arc<dyn Fn(NodeId, NotifyRequest) -> BoxFuture<'static, Result<NotifyReply>> + Send + Sync>;

/// The pumps of all peers that have asked to be notified.
#[derive(Clone)]
pub(crate) struct Pumps {
    runtime: Runtime,
    transport: Transport,
    pumps: Arc<RwLock<BTreeMap<NodeId, Pump>>>,
}

/// Dropping it ends its task.
struct Pump {
    watches: Arc<Mutex<Watches>>,
    nudge: mpsc::Sender<()>,
}

impl Pumps {
    pub fn over(runtime: &Runtime, peers: &Peers) -> Self {
        let peers = peers.clone();
        Self::new(runtime, Arc::new(move |peer, request| peers.call(peer, &request, NOTIFY_TIMEOUT).boxed()))
    }

    fn new(runtime: &Runtime, transport: Transport) -> Self {
        Self { runtime: runtime.clone(), transport, pumps: Arc::default() }
    }

    /// Notifies `peer` of commits in those of `ranges` that this node leads, until it has no reader left there.
    pub fn watch(&self, peer: NodeId, ranges: impl ExactSizeIterator<Item = RangeId>, leads: impl Fn(RangeId) -> bool) {
        if ranges.len() == 0 {
            return;
        }
        let watches = self.pumps.write().entry(peer).or_insert_with(|| self.start(peer)).watches.clone();
        // Asked under the lock, so that `forget` cannot pass between the question and the entry.
        let mut watches = watches.lock();
        ranges.filter(|&range| leads(range)).for_each(|range| watches.watch(range));
    }

    /// Marks the range for each peer that watches it. It never waits.
    pub fn committed(&self, range: RangeId, watermark: HighWatermark) {
        for pump in self.pumps.read().values() {
            if pump.watches.lock().committed(range, watermark) {
                // A full slot means that the pump is about to look anyway.
                _ = pump.nudge.try_send(());
            }
        }
    }

    /// This node no longer leads `range`. Its readers learn that from the metadata, and turn to the new primary.
    pub fn forget(&self, range: RangeId) {
        self.pumps.read().values().for_each(|pump| pump.watches.lock().forget(range));
    }

    pub fn retain_peers(&self, members: &[NodeId]) {
        self.pumps.write().retain(|peer, _| members.contains(peer));
    }

    fn start(&self, peer: NodeId) -> Pump {
        let watches = Arc::<Mutex<Watches>>::default();
        let (nudge, nudges) = mpsc::channel(1);
        let dropped = self.runtime.counter("rangelog_notifications_dropped_total");
        let task = Task { peer, watches: watches.clone(), transport: self.transport.clone(), dropped };
        self.runtime.spawn("notify pump", task.run(nudges));
        Pump { watches, nudge }
    }
}

struct Task {
    peer: NodeId,
    watches: Arc<Mutex<Watches>>,
    transport: Transport,
    dropped: metrics::Counter,
}

impl Task {
    async fn run(self, mut nudges: mpsc::Receiver<()>) {
        let mut outage = RETRY;
        let mut rejection = RETRY;
        let mut retry_at = None;
        loop {
            tokio::select! {
                biased;
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    retry_at = None;
                    self.watches.lock().retry_rejected();
                }
                nudge = nudges.recv() => if nudge.is_none() { return },
            }
            while self.drain().await.is_err() && !nudges.is_closed() {
                outage.wait().await;
            }
            outage.reset();
            if self.watches.lock().has_rejected() {
                retry_at.get_or_insert_with(|| Instant::now() + rejection.fail());
            } else {
                rejection.reset();
            }
        }
    }

    /// Sends all that is pending in one message. If that fails, it is all pending again.
    async fn drain(&self) -> Result<()> {
        let watermarks = self.watches.lock().drain();
        if watermarks.is_empty() {
            return Ok(());
        }
        let request = NotifyRequest { points: Some(watermarks.iter().copied().collect()) };
        let reply = (self.transport)(self.peer, request).await;
        let mut watches = self.watches.lock();
        let sent = watermarks.iter().map(|&(range, _)| range);
        let reply = reply.inspect_err(|_| watches.on_outage(sent.clone()))?;
        let rejected: FxHashSet<RangeId> = reply.rejected.into_iter().map(RangeId).collect();
        for range in sent {
            if !rejected.contains(&range) {
                watches.on_accepted(range);
            } else if watches.on_rejected(range) {
                tracing::warn!(peer = %self.peer, %range, "a peer keeps rejecting a range's notifications; dropped them");
                self.dropped.increment(1);
            }
        }
        reply.unwatched.into_iter().for_each(|range| watches.on_unwatched(RangeId(range)));
        Ok(())
    }
}
