//! Share sessions: what a node remembers of a member from one request to the next.
//!
//! A session is the node's and not a connection's, since some clients fetch and acknowledge on different connections.
//! It ends with the connection that opened it, and what was leased through it is then released.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use rangelog_delivery::Delivery;
use rangelog_peer::messages::TakeTry;

use crate::kafka::{code::Code, wire::Uuid};

/// The epoch of the request that opens a session.
pub(super) const OPENING_EPOCH: i32 = 0;
/// The epoch of the request that closes one.
pub(super) const CLOSING_EPOCH: i32 = -1;

const MAX_SESSIONS: usize = 20_000;
/// As many as a group can read.
const MAX_SESSION_PARTITIONS: usize = 16_384;
/// Of all of a node's sessions together.
const MAX_PARTITIONS: usize = 1 << 20;

/// A partition, as a client has named it.
pub(super) type Named = (Uuid, i32);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub user: Option<String>,
    pub group: String,
    pub member: String,
}

struct Session {
    /// What its leases are known by. It outlasts a reopening, so that closing releases those from before too.
    id: u64,
    /// How many requests it has had under that id.
    requests: u32,
    /// The connection that last opened it.
    connection: u64,
    next_epoch: i32,
    partitions: BTreeSet<Named>,
}

#[derive(Default)]
struct Table {
    sessions: BTreeMap<Key, Session>,
    by_connection: BTreeSet<(u64, Key)>,
    partitions: usize,
    /// How many there have been, which numbers them.
    connections: u64,
}

/// All of a node's share sessions. Clones share them.
#[derive(Clone, Default)]
pub(in crate::kafka) struct Sessions(Arc<Mutex<Table>>);

/// One connection's way to the sessions. Dropping it ends those that the connection has opened.
pub(in crate::kafka) struct Opener {
    sessions: Sessions,
    delivery: Delivery,
    connection: u64,
}

/// What a request does to its session.
pub(super) struct Step<'a> {
    pub epoch: i32,
    pub added: &'a [Named],
    pub forgotten: &'a [Named],
    /// The id for a session that is new.
    pub fresh_id: u64,
}

impl Opener {
    pub fn new(sessions: &Sessions, delivery: &Delivery) -> Self {
        let mut table = sessions.0.lock();
        table.connections += 1;
        Self { sessions: sessions.clone(), delivery: delivery.clone(), connection: table.connections }
    }

    /// Gives the request's number in its session, and the partitions that the session now has.
    pub(super) fn step(&self, key: Key, step: Step) -> Result<(TakeTry, Vec<Named>), Code> {
        self.sessions.0.lock().step(self.connection, key, step)
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        let mut table = self.sessions.0.lock();
        let least = Key { user: None, group: String::new(), member: String::new() };
        let opened = table.by_connection.range((self.connection, least)..).take_while(|(it, _)| *it == self.connection);
        for key in Vec::from_iter(opened.map(|(_, key)| key.clone())) {
            let session = table.remove(&key).expect("each session is indexed");
            self.delivery.share_disconnected(key.group, session.id);
        }
    }
}

impl Table {
    fn step(&mut self, connection: u64, key: Key, step: Step) -> Result<(TakeTry, Vec<Named>), Code> {
        match (step.epoch, self.sessions.get(&key)) {
            (OPENING_EPOCH, None) if self.sessions.len() >= MAX_SESSIONS => return Err(Code::ShareSessionLimitReached),
            (OPENING_EPOCH, _) | (CLOSING_EPOCH, Some(_)) => {}
            (_, None) => return Err(Code::ShareSessionNotFound),
            (epoch, Some(session)) if epoch != session.next_epoch => return Err(Code::InvalidShareSessionEpoch),
            _ => {}
        }
        let had = self.sessions.get(&key).map(|session| &session.partitions);
        let kept = had.filter(|_| step.epoch != OPENING_EPOCH);
        let new = step.added.iter().filter(|partition| kept.is_none_or(|kept| !kept.contains(partition))).count();
        let own = kept.map_or(0, BTreeSet::len) + new;
        let others = self.partitions - had.map_or(0, BTreeSet::len);
        if step.epoch != CLOSING_EPOCH && (own > MAX_SESSION_PARTITIONS || others + own > MAX_PARTITIONS) {
            return Err(Code::ShareSessionLimitReached);
        }
        let fresh = Session { id: step.fresh_id, requests: 0, connection, next_epoch: 0, partitions: BTreeSet::new() };
        let mut session = self.remove(&key).unwrap_or(fresh);
        session.requests = session.requests.wrapping_add(1);
        let take = TakeTry::first(session.id, session.requests);
        match step.epoch {
            CLOSING_EPOCH => return Ok((take, Vec::new())),
            OPENING_EPOCH => (session.connection, session.partitions) = (connection, BTreeSet::new()),
            _ => {}
        }
        session.next_epoch = step.epoch.checked_add(1).unwrap_or(1);
        session.partitions.extend(step.added);
        step.forgotten.iter().for_each(|partition| _ = session.partitions.remove(partition));
        let partitions = Vec::from_iter(session.partitions.iter().copied());
        self.partitions += partitions.len();
        self.by_connection.insert((session.connection, key.clone()));
        self.sessions.insert(key, session);
        Ok((take, partitions))
    }

    fn remove(&mut self, key: &Key) -> Option<Session> {
        let (key, session) = self.sessions.remove_entry(key)?;
        self.by_connection.remove(&(session.connection, key));
        self.partitions -= session.partitions.len();
        Some(session)
    }
}
