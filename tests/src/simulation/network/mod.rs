//! TCP between simulated hosts.
//!
//! Invariant: a connection delivers a prefix of what was written, in order. A cut link loses nothing for good: its
//! segments are sent again with backoff, and may arrive long after the sender gave up on them.

mod socket;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    hash::{Hash, Hasher},
    ops::RangeInclusive,
    sync::Arc,
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_runtime::network::Network;
use rustc_hash::FxHasher;

pub use crate::Host;

/// The machine on which every client runs.
pub const CLIENTS: Host = 0;

/// Bytes that may be written and not yet read before a writer must wait.
const WINDOW: usize = 256 << 10;
const FIRST_RETRANSMISSION: Duration = Duration::from_millis(200);
const LAST_RETRANSMISSION: Duration = Duration::from_millis(3200);
/// After this long, a keepalive probe finds out that the other end went down with its power.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The network of one simulation. Clones share it.
#[derive(Clone)]
pub struct SimNetwork(Arc<Mutex<State>>);

/// One end of one connection: the caller's is `(n, false)`, and the listener's is `(n, true)`.
type SocketId = (u64, bool);

fn opposite((connection, side): SocketId) -> SocketId {
    (connection, !side)
}

struct State {
    now: Duration,
    random: StdRng,
    latency: RangeInclusive<Duration>,
    delays: BTreeMap<(Host, Host), Duration>,
    cuts: BTreeSet<(Host, Host)>,
    unpowered: BTreeSet<Host>,
    backlogs: BTreeMap<(Host, u16), Backlog>,
    sockets: BTreeMap<SocketId, Socket>,
    /// The sockets that have something on its way.
    sending: BTreeSet<SocketId>,
    next_id: u64,
    digest: FxHasher,
}

struct Backlog {
    id: u64,
    waiting: VecDeque<SocketId>,
    acceptor: Option<Waker>,
}

#[derive(Default)]
struct Socket {
    host: Host,
    outbound: VecDeque<(Duration, Segment)>,
    backoff: Duration,
    /// Bytes written here that the other end has not read.
    unread: usize,
    inbound: VecDeque<Bytes>,
    established: bool,
    /// The other end will write no more.
    finished: bool,
    reset: bool,
    /// No process holds this end any more.
    closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

enum Segment {
    Connect(u16),
    Accept,
    Data(Bytes),
    Finish,
    Reset,
}

impl SimNetwork {
    /// A whole network with no delay beyond the next call of [`SimNetwork::deliver`].
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            now: Duration::ZERO,
            random: StdRng::seed_from_u64(seed),
            latency: Duration::ZERO..=Duration::ZERO,
            delays: BTreeMap::new(),
            cuts: BTreeSet::new(),
            unpowered: BTreeSet::new(),
            backlogs: BTreeMap::new(),
            sockets: BTreeMap::new(),
            sending: BTreeSet::new(),
            next_id: 0,
            digest: FxHasher::default(),
        })))
    }

    /// The network as the processes of `host` use it.
    pub fn interface(&self, host: Host) -> Arc<dyn Network> {
        Arc::new(socket::Interface { network: self.clone(), host })
    }

    /// Sets the bounds of every segment's time on its way.
    pub fn set_latency(&self, latency: RangeInclusive<Duration>) {
        self.0.lock().latency = latency;
    }

    /// Adds `delay` to all that `from` sends to `to` from now on.
    pub fn delay(&self, from: Host, to: Host, delay: Duration) {
        self.0.lock().delays.insert((from, to), delay);
    }

    /// Drops all that `from` sends to `to`. The other direction is left alone.
    pub fn cut(&self, from: Host, to: Host) {
        self.0.lock().cuts.insert((from, to));
    }

    /// Ends the cut and the delay from `from` to `to`.
    pub fn mend(&self, from: Host, to: Host) {
        let mut state = self.0.lock();
        state.cuts.remove(&(from, to));
        state.delays.remove(&(from, to));
    }

    /// Ends every cut and delay.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        state.cuts.clear();
        state.delays.clear();
    }

    /// Resets the connections between two hosts, as a firewall might. What was on its way is lost.
    pub fn reset(&self, a: Host, b: Host) {
        let mut state = self.0.lock();
        let between = |id: &&SocketId| [(a, b), (b, a)].contains(&state.link(**id));
        for id in state.sockets.keys().filter(between).copied().collect::<Vec<_>>() {
            let socket = state.socket(id);
            socket.outbound.clear();
            socket.receive(Segment::Reset);
        }
    }

    /// The process on `host` died, and the kernel closes what it had open.
    pub(crate) fn kill(&self, host: Host) {
        let mut state = self.0.lock();
        for id in state.release(host) {
            state.close(id);
        }
    }

    /// `host` goes silent without a goodbye, and some of what it wrote never leaves.
    pub(crate) fn power_off(&self, host: Host) {
        let state = &mut *self.0.lock();
        state.unpowered.insert(host);
        for id in state.release(host) {
            let now = state.now;
            let left = state.random.random_range(0..3);
            let socket = state.socket(id);
            socket.outbound.truncate(left);
            socket.outbound.push_back((now + KEEPALIVE, Segment::Reset));
            state.sending.insert(id);
            state.forget(id);
        }
    }

    pub(crate) fn power_on(&self, host: Host) {
        self.0.lock().unpowered.remove(&host);
    }

    /// Moves time on to `now`, and hands over every segment that is due.
    pub(crate) fn deliver(&self, now: Duration) {
        let state = &mut *self.0.lock();
        state.now = now;
        for id in state.sending.iter().copied().collect::<Vec<_>>() {
            while let Some(segment) = state.next_due(id) {
                state.arrive(opposite(id), segment);
            }
            if state.sockets.get(&id).is_none_or(|socket| socket.outbound.is_empty()) {
                state.sending.remove(&id);
            }
        }
    }

    /// A hash of everything that was sent, and of when.
    pub(crate) fn digest(&self) -> u64 {
        self.0.lock().digest.finish()
    }
}

impl State {
    fn socket(&mut self, id: SocketId) -> &mut Socket {
        self.sockets.get_mut(&id).expect("both ends are kept until both are closed")
    }

    fn link(&self, id: SocketId) -> (Host, Host) {
        (self.sockets[&id].host, self.sockets[&opposite(id)].host)
    }

    fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn send(&mut self, id: SocketId, segment: Segment) {
        let delay = self.delays.get(&self.link(id)).copied().unwrap_or_default();
        let due = self.now + delay + self.random.random_range(self.latency.clone());
        self.socket(id).outbound.push_back((due, segment));
        self.sending.insert(id);
    }

    /// gRPC answers carry the real date, so a client's bytes and their number must not affect the run or its digest.
    fn write(&mut self, id: SocketId, mut bytes: Bytes) {
        let (from, to) = self.link(id);
        (self.now, id).hash(&mut self.digest);
        self.socket(id).unread += bytes.len();
        if from != CLIENTS && to != CLIENTS {
            self.digest.write(&bytes);
            if bytes.len() > 1 && self.random.random_ratio(1, 16) {
                let first = bytes.split_to(self.random.random_range(1..bytes.len()));
                self.send(id, Segment::Data(first));
            }
        }
        self.send(id, Segment::Data(bytes));
    }

    fn next_due(&mut self, id: SocketId) -> Option<Segment> {
        let now = self.now;
        self.sockets.get(&id)?.outbound.front().filter(|(due, _)| *due <= now)?;
        let link = self.link(id);
        let dropped = self.cuts.contains(&link) || self.unpowered.contains(&link.1);
        let socket = self.socket(id);
        if dropped {
            socket.backoff = (socket.backoff * 2).clamp(FIRST_RETRANSMISSION, LAST_RETRANSMISSION);
            socket.outbound[0].0 = now + socket.backoff;
            return None;
        }
        socket.backoff = Duration::ZERO;
        socket.outbound.pop_front().map(|(_, segment)| segment)
    }

    fn arrive(&mut self, id: SocketId, segment: Segment) {
        let host = self.socket(id).host;
        match segment {
            Segment::Connect(port) => match self.backlogs.get_mut(&(host, port)) {
                Some(backlog) => {
                    backlog.waiting.push_back(id);
                    backlog.acceptor.take().into_iter().for_each(Waker::wake);
                    self.socket(id).closed = false;
                    self.send(id, Segment::Accept);
                }
                None => self.send(id, Segment::Reset),
            },
            Segment::Data(_) | Segment::Accept if self.socket(id).closed => {
                self.socket(id).outbound.retain(|(_, segment)| !matches!(segment, Segment::Reset));
                self.send(id, Segment::Reset);
            }
            segment => self.socket(id).receive(segment),
        }
    }

    /// Stops `host` listening, and names the sockets that it holds.
    fn release(&mut self, host: Host) -> Vec<SocketId> {
        self.backlogs.retain(|(owner, _), _| *owner != host);
        self.sockets.iter().filter(|(_, socket)| socket.host == host && !socket.closed).map(|(id, _)| *id).collect()
    }

    fn close(&mut self, id: SocketId) {
        if let Some(socket) = self.sockets.get(&id).filter(|socket| !socket.closed) {
            self.send(id, if socket.inbound.is_empty() { Segment::Finish } else { Segment::Reset });
            self.forget(id);
        }
    }

    fn forget(&mut self, id: SocketId) {
        self.socket(id).closed = true;
        if self.socket(opposite(id)).closed {
            self.sockets.remove(&id);
            self.sockets.remove(&opposite(id));
        }
    }
}

impl Socket {
    fn receive(&mut self, segment: Segment) {
        match segment {
            Segment::Data(bytes) => self.inbound.push_back(bytes),
            Segment::Connect(_) | Segment::Accept => self.established = true,
            Segment::Finish => self.finished = true,
            Segment::Reset => {
                self.reset = true;
                self.writer.take().into_iter().for_each(Waker::wake);
            }
        }
        self.reader.take().into_iter().for_each(Waker::wake);
    }
}
