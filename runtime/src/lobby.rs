//! The connections that have not logged in yet.
//!
//! Invariant: none of them keeps a newcomer out. When there is no room, one of them loses its place. It is drawn at
//! random, so a flood mostly displaces itself, and a user needs only the moment that a login takes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

/// Connections of one acceptor that may be waiting to log in.
const MAX_STRANGERS: usize = 1024;

#[derive(Clone, Default)]
pub(crate) struct Lobby(Arc<Mutex<Vec<Arc<Seat>>>>);

struct Seat {
    /// Its place among the acceptor's connections, until a newcomer takes that.
    place: Mutex<Option<OwnedSemaphorePermit>>,
    displaced: CancellationToken,
}

/// A connection's right to its place, which is in doubt until it has logged in.
#[derive(Clone)]
pub struct Pass {
    lobby: Lobby,
    seat: Arc<Seat>,
}

impl Lobby {
    pub fn is_full(&self) -> bool {
        self.0.lock().len() >= MAX_STRANGERS
    }

    /// Ends the connection that `draw` picks, if there is any, and gives its place.
    pub fn displace(&self, draw: impl FnOnce() -> u64) -> Option<OwnedSemaphorePermit> {
        let mut seats = self.0.lock();
        if seats.is_empty() {
            return None;
        }
        let index = draw() % seats.len() as u64;
        let seat = seats.swap_remove(index as usize);
        seat.displaced.cancel();
        seat.place.lock().take()
    }

    /// Only a stranger can be displaced.
    pub fn admit(&self, place: OwnedSemaphorePermit, is_stranger: bool) -> Pass {
        let seat = Arc::new(Seat { place: Mutex::new(Some(place)), displaced: CancellationToken::new() });
        self.0.lock().extend(is_stranger.then(|| seat.clone()));
        Pass { lobby: self.clone(), seat }
    }
}

impl Pass {
    /// The connection has logged in, and keeps its place from now on.
    pub fn welcome(&self) {
        self.leave_lobby();
    }

    /// Runs `visit` unless it is displaced, and then gives up the place.
    pub(crate) async fn hold_during(self, visit: impl Future<Output = ()>) {
        self.seat.displaced.run_until_cancelled(Box::pin(visit)).await;
        self.leave_lobby();
        self.seat.place.lock().take();
    }

    fn leave_lobby(&self) {
        self.lobby.0.lock().retain(|seat| !Arc::ptr_eq(seat, &self.seat));
    }
}
