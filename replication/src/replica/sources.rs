//! Puts one question to several nodes in turn, so that a hung one costs a short wait, and only once.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rangelog_peer::{NodeId, Peers, messages::Call};
use rangelog_protocol::{ErrorKind, Result};
use tokio::time::{Instant, timeout};

/// How long a source has before the next one is asked as well.
const PATIENCE: Duration = Duration::from_millis(150);
/// How long a source that was slow or unreachable is asked last.
const DISFAVOUR: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Sources {
    peers: Peers,
    /// Until when each slow source is asked last. Entries are dropped as they expire.
    slow: Mutex<BTreeMap<NodeId, Instant>>,
}

impl Sources {
    pub fn new(peers: &Peers) -> Self {
        Self { peers: peers.clone(), slow: Mutex::default() }
    }

    /// `local`, which is the answer of this node's own copy; or if that failed, the first reply that `accept` takes.
    pub async fn ask<C: Call, T>(
        &self,
        sources: &[NodeId],
        request: &C,
        local: Result<T>,
        accept: impl Fn(C::Reply) -> Result<T>,
    ) -> Result<T> {
        let local = match local {
            Err(error) if error.kind() != ErrorKind::InvalidArgument => error,
            decided => return decided,
        };
        let mut untried = self.in_order(sources).into_iter();
        let mut calls = FuturesUnordered::new();
        let mut damaged = local.kind() == ErrorKind::Damaged;
        let mut all_answered = true;
        let mut reasons = vec![local.message().to_owned()];
        loop {
            let asked = untried.next();
            calls
                .extend(asked.map(|node| self.peers.call(node, request, CALL_TIMEOUT).map(move |reply| (node, reply))));
            let patience = if untried.len() > 0 { PATIENCE } else { CALL_TIMEOUT };
            let (node, error) = match timeout(patience, calls.next()).await {
                Ok(Some((node, Ok(reply)))) => match accept(reply) {
                    Ok(answer) => return Ok(answer),
                    Err(error) => (node, error),
                },
                Ok(Some((node, Err(error)))) => {
                    self.disfavour(node);
                    all_answered = false;
                    (node, error)
                }
                Ok(None) => break,
                Err(_) => {
                    asked.into_iter().for_each(|node| self.disfavour(node));
                    continue;
                }
            };
            damaged |= error.kind() == ErrorKind::Damaged;
            reasons.push(format!("member {node}: {error}"));
        }
        // While a source is out of reach there may be a good copy, and the reader should try again.
        let kind = if damaged && all_answered { ErrorKind::Damaged } else { ErrorKind::Unavailable };
        Err(kind.error(format!("no good copy can be read ({})", reasons.join("; "))))
    }

    fn in_order(&self, sources: &[NodeId]) -> Vec<NodeId> {
        let mut others: Vec<NodeId> = Vec::with_capacity(sources.len());
        for &node in sources {
            if node != self.peers.me() && !others.contains(&node) {
                others.push(node);
            }
        }
        let mut slow = self.slow.lock();
        let now = Instant::now();
        slow.retain(|_, until| *until > now);
        others.sort_by_key(|node| slow.contains_key(node));
        others
    }

    fn disfavour(&self, node: NodeId) {
        self.slow.lock().insert(node, Instant::now() + DISFAVOUR);
    }
}
