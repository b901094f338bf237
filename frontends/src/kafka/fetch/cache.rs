//! A node's fetch sessions. They outlive connections, as in Kafka, but only their own client finds them.
//!
//! A fetch takes its session out on a [`Checkout`], so no lock is held while it reads. Losing a session costs its
//! client one full fetch and nothing else, so any may be closed at any time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangelog_access::Principal;
use rangelog_runtime::Runtime;
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    session::Session,
    slots::{Client, Slots},
};
use crate::kafka::code::Code;

/// The partitions in all sessions, by [`Session::weight`].
const MAX_CACHED_PARTITIONS: usize = 500_000;
/// A session that has not been used for this long is closed by the next sweep.
const MAX_IDLE: Duration = Duration::from_secs(120);
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// Clones are the same cache.
#[derive(Clone)]
pub(in crate::kafka) struct Sessions(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    slots: Mutex<Slots<State>>,
    count: metrics::Gauge,
    evictions: metrics::Counter,
    incremental_fetches: metrics::Counter,
}

enum State {
    Idle(Box<Session>),
    /// Dropping the guard tells the fetch that its session has been closed.
    CheckedOut {
        _closes: DropGuard,
    },
}

/// The slot of a session that a fetch is using. Dropping it closes the session: the fetch may have been abandoned
/// half-way, and its client has had no answer.
pub(super) struct Checkout {
    sessions: Sessions,
    client: Client,
    pub id: i32,
    closed: CancellationToken,
}

impl Sessions {
    pub fn start(runtime: &Runtime) -> Self {
        let sessions = Self(Arc::new(Inner {
            runtime: runtime.clone(),
            slots: Mutex::new(Slots::new(MAX_CACHED_PARTITIONS)),
            count: runtime.gauge("rangelog_kafka_fetch_sessions"),
            evictions: runtime.counter("rangelog_kafka_fetch_session_evictions_total"),
            incremental_fetches: runtime.counter("rangelog_kafka_incremental_fetches_total"),
        }));
        runtime.spawn("fetch sessions", sessions.clone().sweep());
        sessions
    }

    /// Gives a new session an id, unless there is no room for it.
    pub(super) fn open(&self, who: &Principal, session: &Session) -> Option<Checkout> {
        let client = client_of(who);
        let closed = CancellationToken::new();
        let state = State::CheckedOut { _closes: closed.clone().drop_guard() };
        let id = self.evicting(|slots, evicted| {
            let mut ids = std::iter::repeat_with(|| self.0.runtime.random() as i32 & i32::MAX);
            let id = ids.find(|&id| id > 0 && !slots.contains(id)).expect("there is no end to them");
            slots.insert(&client, id, session.weight(), state, Instant::now(), evicted);
            id
        });
        (!closed.is_cancelled()).then(|| Checkout { sessions: self.clone(), client, id, closed })
    }

    /// Takes out a session for one fetch. If `check` refuses the fetch, the session stays as it was.
    pub(super) fn check_out(
        &self,
        who: &Principal,
        id: i32,
        check: impl FnOnce(&Session) -> Result<(), Code>,
    ) -> Result<(Checkout, Session), Code> {
        let client = client_of(who);
        let closed = CancellationToken::new();
        let session = self.change(|slots| {
            let slot = slots.get(&client, id).ok_or(Code::FetchSessionIdNotFound)?;
            // Another fetch has the session, so no client can know the next epoch yet.
            let State::Idle(session) = &slot.value else { return Err(Code::InvalidFetchSessionEpoch) };
            check(session)?;
            match std::mem::replace(&mut slot.value, State::CheckedOut { _closes: closed.clone().drop_guard() }) {
                State::Idle(session) => Ok(*session),
                State::CheckedOut { .. } => unreachable!("it was just seen to be idle"),
            }
        })?;
        self.0.incremental_fetches.increment(1);
        Ok((Checkout { sessions: self.clone(), client, id, closed }, session))
    }

    pub(super) fn close(&self, who: &Principal, id: i32) {
        self.change(|slots| slots.remove(&client_of(who), id));
    }

    async fn sweep(self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.change(|slots| {
                slots.remove_if(|slot| matches!(slot.value, State::Idle(_)) && slot.last_used.elapsed() >= MAX_IDLE)
            });
        }
    }

    /// Runs `change` under the lock. It must return the sessions that it removes, since a large one is slow to drop.
    fn change<T>(&self, change: impl FnOnce(&mut Slots<State>) -> T) -> T {
        let mut slots = self.0.slots.lock();
        let outcome = change(&mut slots);
        self.0.count.set(slots.len() as f64);
        outcome
    }

    fn evicting<T>(&self, change: impl FnOnce(&mut Slots<State>, &mut Vec<State>) -> T) -> T {
        let mut evicted = Vec::new();
        let outcome = self.change(|slots| change(slots, &mut evicted));
        self.0.evictions.increment(evicted.len() as u64);
        outcome
    }
}

impl Checkout {
    /// Follows a change in the session's size, and says whether it is still in the cache.
    pub fn make_room_for(&self, session: &Session) -> bool {
        self.sessions.evicting(|slots, evicted| {
            if let Some(state) = slots.remove(&self.client, self.id) {
                slots.insert(&self.client, self.id, session.weight(), state, Instant::now(), evicted);
            }
            slots.contains(self.id)
        })
    }

    pub async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.closed.run_until_cancelled(work).await
    }

    pub fn give_back(self, session: Session) {
        let mut state = State::Idle(Box::new(session));
        self.sessions.change(|slots| {
            if let Some(slot) = slots.get(&self.client, self.id) {
                slot.last_used = Instant::now();
                std::mem::swap(&mut slot.value, &mut state);
            }
        });
        // `state` is now the guard. Dropping it cancels `closed`, so the checkout's own drop leaves the slot alone.
        drop(state);
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        if !self.closed.is_cancelled() {
            self.sessions.change(|slots| slots.remove(&self.client, self.id));
        }
    }
}

fn client_of(who: &Principal) -> Client {
    who.name().map_or_else(|| Client::Host(who.address().ip()), |name| Client::User(name.to_owned()))
}
