//! The connections that have not logged in yet.
//!
//! Invariant: none of them keeps a new connection out. When there is no room, one of them is evicted. It is drawn at
//! random, so a flood mostly evicts itself, and a user needs only the moment that a login takes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

/// Connections of one acceptor that may be waiting to log in.
const MAX_STRANGERS: usize = 1024;

#[derive(Clone, Default)]
pub(crate) struct Strangers(Arc<Mutex<Vec<Arc<Slot>>>>);

struct Slot {
    /// Counts the connection against the acceptor's limit, until it ends or is evicted.
    permit: Mutex<Option<OwnedSemaphorePermit>>,
    evicted: CancellationToken,
}

/// A connection's slot under its acceptor's limit. It can be evicted until it has logged in.
#[derive(Clone)]
pub struct ConnectionSlot {
    strangers: Strangers,
    slot: Arc<Slot>,
}

impl Strangers {
    pub fn is_full(&self) -> bool {
        self.0.lock().len() >= MAX_STRANGERS
    }

    /// Ends the connection that `draw` picks, if there is any, and returns its permit.
    pub fn evict(&self, draw: impl FnOnce() -> u64) -> Option<OwnedSemaphorePermit> {
        let mut slots = self.0.lock();
        if slots.is_empty() {
            return None;
        }
        let index = draw() % slots.len() as u64;
        let slot = slots.swap_remove(index as usize);
        slot.evicted.cancel();
        slot.permit.lock().take()
    }

    /// Only a stranger, which is a connection that has yet to log in, can be evicted.
    pub fn admit(&self, permit: OwnedSemaphorePermit, is_stranger: bool) -> ConnectionSlot {
        let slot = Arc::new(Slot { permit: Mutex::new(Some(permit)), evicted: CancellationToken::new() });
        self.0.lock().extend(is_stranger.then(|| slot.clone()));
        ConnectionSlot { strangers: self.clone(), slot }
    }
}

impl ConnectionSlot {
    /// The connection has logged in, and can no longer be evicted.
    pub fn welcome(&self) {
        self.leave_strangers();
    }

    /// Runs `visit` until it ends or is evicted, and then gives up the permit.
    pub(crate) async fn hold_during(self, visit: impl Future<Output = ()>) {
        self.slot.evicted.run_until_cancelled(Box::pin(visit)).await;
        self.leave_strangers();
        self.slot.permit.lock().take();
    }

    fn leave_strangers(&self) {
        self.strangers.0.lock().retain(|slot| !Arc::ptr_eq(slot, &self.slot));
    }
}
