//! Who answers. Every node sends heartbeats to every other, so a new leader knows at once who is dead.
//!
//! A heartbeat is a round trip, so a cut in either direction counts. Being wrong here is always safe: it costs a seal.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangelog_peer::{
    NodeId, Peers, RunId,
    messages::control::{Card, PingReply, PingRequest},
};
use rangelog_runtime::Runtime;
use tokio::{
    sync::{Notify, broadcast::error::RecvError, watch},
    time::{Instant, sleep, timeout},
};

use crate::witness::Witness;

const HEARTBEATS_PER_TIMEOUT: u32 = 10;
/// A node is down after this many quick failures in a row: nothing listens there.
const STRIKES: u32 = 3;
/// A heartbeat that takes this long to fail has met silence and no refusal, so it counts towards the timeout only.
const SLOW_FAILURE: Duration = Duration::from_millis(500);
const STRIKE_DELAY: Duration = Duration::from_millis(15);

/// What the latest heartbeats to a node showed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PeerStatus {
    /// The node's latest run that was known when they were sent.
    pub run: RunId,
    /// Its answer, or `None` if it is down.
    pub answer: Option<PingReply>,
}

pub(crate) type PeerStatuses = BTreeMap<NodeId, PeerStatus>;

pub(crate) struct Liveness {
    runtime: Runtime,
    peers: Peers,
    ping: PingRequest,
    witness: Arc<Witness>,
    timeout: Duration,
    contacts: Mutex<BTreeMap<NodeId, Contact>>,
    statuses: watch::Sender<PeerStatuses>,
}

#[derive(Clone, Default)]
struct Contact {
    run: RunId,
    wake: Arc<Notify>,
    /// What its wall clock showed in its last answer, and when that came.
    wall: Option<(i64, Instant)>,
    free_bytes: Option<u64>,
    used_bytes: Option<u64>,
}

impl Liveness {
    pub fn start(runtime: &Runtime, peers: &Peers, me: &Card, witness: Arc<Witness>, timeout: Duration) -> Arc<Self> {
        let liveness = Arc::new(Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            ping: PingRequest { run: me.run, peer_address: me.peer_address.clone(), tick: 0 },
            witness,
            timeout,
            contacts: Mutex::default(),
            statuses: watch::Sender::default(),
        });
        let checker = liveness.clone();
        let mut losses = peers.losses();
        runtime.spawn("connection watcher", async move {
            loop {
                match losses.recv().await {
                    Ok(node) => checker.check(node),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                }
            }
        });
        liveness
    }

    /// Notes where a run of a node listens, unless a later run is known, and watches the node from now on.
    pub fn track(self: &Arc<Self>, node: NodeId, run: RunId, address: &str) {
        let mut contacts = self.contacts.lock();
        let known = contacts.get(&node).map(|contact| contact.run);
        if node == self.peers.me() || known >= Some(run) {
            return;
        }
        let contact = contacts.entry(node).or_default();
        contact.run = run;
        contact.wake.notify_one();
        self.peers.learn(node, address);
        self.statuses.send_if_modified(|statuses| statuses.remove(&node).is_some());
        if known.is_none() {
            self.runtime.spawn("heartbeat", self.clone().beat(node));
        }
    }

    pub fn forget(&self, node: NodeId) {
        let mut contacts = self.contacts.lock();
        if contacts.remove(&node).is_some() {
            self.peers.forget(node);
            self.statuses.send_if_modified(|statuses| statuses.remove(&node).is_some());
        }
    }

    /// Sends a node its next heartbeat now.
    pub fn check(&self, node: NodeId) {
        if let Some(contact) = self.contacts.lock().get(&node) {
            contact.wake.notify_one();
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<PeerStatuses> {
        self.statuses.subscribe()
    }

    pub fn is_down(&self, node: NodeId) -> bool {
        is_down(&self.statuses.borrow(), node)
    }

    /// Waits until a node is down.
    pub async fn down(&self, node: NodeId) {
        _ = self.subscribe().wait_for(|statuses| is_down(statuses, node)).await;
    }

    /// The other node that claims to lead in the highest term, and that term.
    pub fn claimed_leader(&self) -> Option<(u64, NodeId)> {
        let statuses = self.statuses.borrow();
        statuses.iter().filter_map(|(&node, status)| Some((status.answer?.leading_term?, node))).max()
    }

    /// What the wall clocks of the nodes that answer show now. Each may be behind by a round trip.
    pub fn wall_clocks(&self) -> Vec<(NodeId, i64)> {
        let contacts = self.contacts.lock();
        let now = |(&node, contact): (&NodeId, &Contact)| {
            let (wall_ms, heard) = contact.wall.filter(|(_, heard)| heard.elapsed() < self.timeout)?;
            Some((node, wall_ms.saturating_add(heard.elapsed().as_millis() as i64)))
        };
        contacts.iter().filter_map(now).collect()
    }

    /// Another node's free disk, while it answers.
    pub fn free_bytes_of(&self, node: NodeId) -> Option<u64> {
        self.contacts.lock().get(&node)?.free_bytes
    }

    pub fn used_bytes_of(&self, node: NodeId) -> Option<u64> {
        self.contacts.lock().get(&node)?.used_bytes
    }

    async fn beat(self: Arc<Self>, node: NodeId) {
        let mut suspicion = Suspicion::default();
        let mut watched = RunId::default();
        while let Some(Contact { run, wake, .. }) = self.contact(node) {
            if std::mem::replace(&mut watched, run) != run {
                suspicion = Suspicion::default();
            }
            let sent = Instant::now();
            let ping = PingRequest { tick: self.witness.synced_tick(), ..self.ping.clone() };
            let answer = self.peers.call(node, &ping, self.timeout).await.ok();
            if answer.is_some() {
                suspicion = Suspicion::default();
            } else if !suspicion.confirmed_by(sent.elapsed(), self.timeout) {
                sleep(STRIKE_DELAY).await;
                continue;
            }
            self.record(node, PeerStatus { run, answer });
            _ = timeout(self.timeout / HEARTBEATS_PER_TIMEOUT, wake.notified()).await;
        }
    }

    fn contact(&self, node: NodeId) -> Option<Contact> {
        self.contacts.lock().get(&node).cloned()
    }

    fn record(&self, node: NodeId, mut status: PeerStatus) {
        let mut contacts = self.contacts.lock();
        if let Some(contact) = contacts.get_mut(&node).filter(|contact| contact.run == status.run) {
            // These two are kept out of the status, or every heartbeat would wake those who watch the statuses.
            contact.free_bytes = status.answer.as_mut().and_then(|answer| answer.free_bytes.take());
            contact.used_bytes = status.answer.as_mut().and_then(|answer| answer.used_bytes.take());
            if let Some(wall_ms) = status.answer.as_mut().and_then(|answer| answer.wall_ms.take()) {
                contact.wall = Some((wall_ms, Instant::now()));
            }
            self.statuses.send_if_modified(|statuses| statuses.insert(node, status) != Some(status));
        }
    }
}

fn is_down(statuses: &PeerStatuses, node: NodeId) -> bool {
    statuses.get(&node).is_some_and(|status| status.answer.is_none())
}

/// The heartbeats that have failed in a row.
#[derive(Default)]
struct Suspicion {
    strikes: u32,
    silence: Duration,
}

impl Suspicion {
    /// Counts a heartbeat that failed after `waited`, and says whether the node is now down.
    fn confirmed_by(&mut self, waited: Duration, limit: Duration) -> bool {
        // A timeout this late means that this node was paused, and the answer may be waiting to be read.
        let silence = if waited < limit + limit / 10 { waited } else { Duration::ZERO };
        self.silence += silence;
        self.strikes = if silence < SLOW_FAILURE { self.strikes.saturating_add(1) } else { 0 };
        self.strikes >= STRIKES || self.silence >= limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(1);

    fn verdicts<const N: usize>(waits_ms: [u64; N]) -> [bool; N] {
        let mut suspicion = Suspicion::default();
        waits_ms.map(|waited| suspicion.confirmed_by(Duration::from_millis(waited), LIMIT))
    }

    #[test]
    fn a_node_is_down_after_one_full_silence_or_a_few_refusals() {
        assert_eq!(verdicts([1000]), [true]);
        assert_eq!(verdicts([0, 0, 0]), [false, false, true]);
    }

    #[test]
    fn a_frozen_node_has_its_whole_timeout_though_connections_to_it_fail_sooner() {
        let mut suspicion = Suspicion::default();
        let seconds = (1..).find(|_| suspicion.confirmed_by(Duration::from_secs(1), Duration::from_secs(30)));
        assert_eq!(seconds, Some(30));
    }

    #[test]
    fn a_node_that_stood_still_does_not_blame_the_others() {
        assert_eq!(verdicts([5000, 1000]), [false, true]);
    }
}
