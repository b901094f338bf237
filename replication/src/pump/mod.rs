//! The notify pump: tells frontends with waiting readers that a commit point has moved.
//!
//! Promise: the committer never waits for it. It marks a range and nudges a one-slot signal; one task per peer sends
//! whatever has gathered, one message at a time. A notification that is lost for good costs only delay, because the
//! frontend's reconcile cycle finds the same commit point.

mod ledger;
#[cfg(test)]
mod tests;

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

use self::ledger::Ledger;

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

type Deliver = Arc<dyn Fn(NodeId, NotifyRequest) -> BoxFuture<'static, Result<NotifyReply>> + Send + Sync>;

/// The pumps of all peers that have asked to be notified.
#[derive(Clone)]
pub(crate) struct Pumps {
    runtime: Runtime,
    deliver: Deliver,
    pumps: Arc<RwLock<BTreeMap<NodeId, Pump>>>,
}

/// Dropping it ends its task.
struct Pump {
    ledger: Arc<Mutex<Ledger>>,
    nudge: mpsc::Sender<()>,
}

impl Pumps {
    pub fn over(runtime: &Runtime, peers: &Peers) -> Self {
        let peers = peers.clone();
        Self::new(runtime, Arc::new(move |peer, request| peers.call(peer, &request, DELIVERY_TIMEOUT).boxed()))
    }

    fn new(runtime: &Runtime, deliver: Deliver) -> Self {
        Self { runtime: runtime.clone(), deliver, pumps: Arc::default() }
    }

    /// Notifies `peer` of commits in those of `ranges` that this node leads, until it has no reader left there.
    pub fn watch(&self, peer: NodeId, ranges: impl ExactSizeIterator<Item = RangeId>, leads: impl Fn(RangeId) -> bool) {
        if ranges.len() == 0 {
            return;
        }
        let ledger = self.pumps.write().entry(peer).or_insert_with(|| self.start(peer)).ledger.clone();
        // Asked under the lock, so that `forget` cannot pass between the question and the entry.
        let mut ledger = ledger.lock();
        ranges.filter(|&range| leads(range)).for_each(|range| ledger.watch(range));
    }

    /// Never waits.
    pub fn committed(&self, range: RangeId, mark: HighWatermark) {
        for pump in self.pumps.read().values() {
            if pump.ledger.lock().committed(range, mark) {
                // A full slot means that the pump is about to look anyway.
                _ = pump.nudge.try_send(());
            }
        }
    }

    /// This node no longer leads `range`. Its readers learn that from the metadata, and turn to the new primary.
    pub fn forget(&self, range: RangeId) {
        self.pumps.read().values().for_each(|pump| pump.ledger.lock().forget(range));
    }

    pub fn retain_peers(&self, members: &[NodeId]) {
        self.pumps.write().retain(|peer, _| members.contains(peer));
    }

    fn start(&self, peer: NodeId) -> Pump {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let (nudge, nudges) = mpsc::channel(1);
        let dropped = self.runtime.counter("rangelog_notifications_dropped_total");
        let task = Task { peer, ledger: ledger.clone(), deliver: self.deliver.clone(), dropped };
        self.runtime.spawn("notify pump", task.run(nudges));
        Pump { ledger, nudge }
    }
}

struct Task {
    peer: NodeId,
    ledger: Arc<Mutex<Ledger>>,
    deliver: Deliver,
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
                    self.ledger.lock().retry_rejected();
                }
                nudge = nudges.recv() => if nudge.is_none() { return },
            }
            while self.drain().await.is_err() && !nudges.is_closed() {
                outage.wait().await;
            }
            outage.reset();
            if self.ledger.lock().has_rejected() {
                retry_at.get_or_insert_with(|| Instant::now() + rejection.fail());
            } else {
                rejection.reset();
            }
        }
    }

    /// Sends all that is pending in one message. If that fails, it is all pending again.
    async fn drain(&self) -> Result<()> {
        let marks = self.ledger.lock().drain();
        if marks.is_empty() {
            return Ok(());
        }
        let reply = (self.deliver)(self.peer, NotifyRequest { points: Some(marks.iter().copied().collect()) }).await;
        let mut ledger = self.ledger.lock();
        let sent = marks.iter().map(|&(range, _)| range);
        let reply = reply.inspect_err(|_| ledger.on_outage(sent.clone()))?;
        let rejected: FxHashSet<RangeId> = reply.rejected.into_iter().map(RangeId).collect();
        for range in sent {
            if !rejected.contains(&range) {
                ledger.on_delivered(range);
            } else if ledger.on_rejected(range) {
                tracing::warn!(peer = %self.peer, %range, "a peer keeps rejecting a range's notifications; dropped them");
                self.dropped.increment(1);
            }
        }
        reply.unwatched.into_iter().for_each(|range| ledger.on_unwatched(RangeId(range)));
        Ok(())
    }
}
