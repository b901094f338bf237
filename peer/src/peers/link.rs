//! The calling end of one lane to one node.
//!
//! Invariant: a call fails as `Unavailable` or `Overloaded` only if none of it was written. Every other failure of
//! the connection is `OutcomeUnknown`. Producers decide by this whether a retry is safe.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::network::Stream;
use rustc_hash::FxHashMap;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, oneshot},
    time::{Instant, timeout, timeout_at},
};

use super::{
    Peers,
    wire::{self, MAX_BODY_LEN, Packet, PacketReader},
};
use crate::messages::Welcome;

/// Bytes that may wait to be written before further calls are refused.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection that has owed an answer for this long, and delivered nothing, is given up when a call times out.
const MAX_SILENCE: Duration = Duration::from_secs(2);
const PACKETS_PER_WRITE: usize = 256;

/// One attempt at a connection, with the calls made on it. Once broken, it is replaced by a new one.
#[derive(Default)]
pub(super) struct Link {
    state: Mutex<State>,
    queued: Notify,
    abandoned: Notify,
}

#[derive(Default)]
struct State {
    broken: bool,
    /// Present while the connection is established.
    welcome: Option<Welcome>,
    next_id: u32,
    unsent: VecDeque<(u32, Bytes)>,
    unsent_bytes: usize,
    waiting: FxHashMap<u32, oneshot::Sender<Result<Packet>>>,
    silent_since: Option<Instant>,
}

impl State {
    /// Takes a call out of the queue, and says whether it was still there.
    fn withdraw(&mut self, id: u32) -> bool {
        let position = self.unsent.iter().position(|(queued, _)| *queued == id);
        position.and_then(|at| self.unsent.remove(at)).map(|(_, packet)| self.unsent_bytes -= packet.len()).is_some()
    }
}

/// A call that awaits its answer. Dropping it forgets the answer, but does not stop the call.
pub(super) struct Pending {
    link: Arc<Link>,
    id: u32,
    answer: oneshot::Receiver<Result<Packet>>,
}

impl Link {
    pub fn is_broken(&self) -> bool {
        self.state.lock().broken
    }

    /// How the callee greeted this connection, if it is established.
    pub fn welcome(&self) -> Option<Welcome> {
        self.state.lock().welcome.clone()
    }

    /// Ends the connection, and fails its calls.
    pub fn abandon(&self) {
        self.abandoned.notify_one();
    }

    /// Queues a call behind all earlier ones.
    pub fn send(self: &Arc<Self>, method: u16, request: &impl prost::Message) -> Result<Pending> {
        let id = {
            let mut state = self.state.lock();
            state.next_id = state.next_id.wrapping_add(1);
            state.next_id
        };
        let packet = Packet::encode(id, method, request);
        let (reply, answer) = oneshot::channel();
        let mut state = self.state.lock();
        if state.broken {
            return Err(ErrorKind::Unavailable.error("the connection was lost"));
        }
        if state.unsent_bytes >= MAX_QUEUED_BYTES {
            return Err(ErrorKind::Overloaded.error("too much is waiting to be sent"));
        }
        state.unsent_bytes += packet.len();
        state.unsent.push_back((id, packet));
        state.waiting.insert(id, reply);
        state.silent_since.get_or_insert_with(Instant::now);
        drop(state);
        self.queued.notify_one();
        Ok(Pending { link: self.clone(), id, answer })
    }

    /// Connects, and carries calls until the connection fails. Returns whether it had been established.
    pub async fn run(&self, peers: &Peers, address: &str, hello: Bytes) -> bool {
        let (established, cause) = match timeout(CONNECT_TIMEOUT, greet(peers, address, hello)).await {
            Ok(Ok((stream, welcome))) => {
                self.state.lock().welcome = Some(welcome);
                (true, self.carry(stream).await.to_string())
            }
            Ok(Err(refusal)) => (false, refusal.to_string()),
            Err(_) => (false, "it does not answer".to_owned()),
        };
        tracing::debug!(address, established, cause, "a peer connection ended");
        let mut state = self.state.lock();
        state.broken = true;
        state.welcome = None;
        for (id, _) in std::mem::take(&mut state.unsent) {
            if let Some(reply) = state.waiting.remove(&id) {
                _ = reply.send(Err(ErrorKind::Unavailable.error(format!("cannot reach {address}: {cause}"))));
            }
        }
        for (_, reply) in state.waiting.drain() {
            _ = reply.send(Err(ErrorKind::OutcomeUnknown.error(format!("lost the connection to {address}: {cause}"))));
        }
        established
    }

    async fn carry(&self, stream: Stream) -> io::Error {
        let (reader, writer) = tokio::io::split(stream);
        tokio::select! {
            biased;
            error = self.read_answers(reader) => error,
            error = self.write_calls(writer) => error,
            () = self.abandoned.notified() => io::Error::other("it stopped answering"),
        }
    }

    async fn write_calls(&self, mut writer: impl AsyncWrite + Unpin) -> io::Error {
        let mut packets = Vec::new();
        loop {
            {
                let mut state = self.state.lock();
                let count = state.unsent.len().min(PACKETS_PER_WRITE);
                packets.clear();
                packets.extend(state.unsent.drain(..count).map(|(_, packet)| packet));
                state.unsent_bytes -= packets.iter().map(Bytes::len).sum::<usize>();
                assert_eq!(state.unsent.is_empty(), state.unsent_bytes == 0, "{} bytes unsent", state.unsent_bytes);
            }
            if packets.is_empty() {
                self.queued.notified().await;
            } else if let Err(error) = wire::write_all(&mut writer, packets.iter()).await {
                return error;
            }
        }
    }

    async fn read_answers(&self, reader: impl AsyncRead + Unpin) -> io::Error {
        let mut reader = PacketReader::new(reader);
        loop {
            let packet = match reader.next(MAX_BODY_LEN).await {
                Ok(packet) => packet,
                Err(error) => return error,
            };
            let mut state = self.state.lock();
            let reply = state.waiting.remove(&packet.id);
            state.silent_since = (!state.waiting.is_empty()).then(Instant::now);
            drop(state);
            if let Some(reply) = reply {
                _ = reply.send(Ok(packet));
            }
        }
    }
}

impl Pending {
    pub async fn answer(mut self, deadline: Instant) -> Result<Packet> {
        match timeout_at(deadline, &mut self.answer).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) => Err(ErrorKind::OutcomeUnknown.error("this node is stopping")),
            Err(_) => Err(self.timed_out()),
        }
    }

    fn timed_out(&self) -> Error {
        let mut state = self.link.state.lock();
        if state.silent_since.is_some_and(|since| since.elapsed() >= MAX_SILENCE) {
            self.link.abandon();
        }
        let kind = if state.withdraw(self.id) { ErrorKind::Unavailable } else { ErrorKind::OutcomeUnknown };
        kind.error("the peer did not answer in time")
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if !self.answer.is_terminated() {
            self.link.state.lock().waiting.remove(&self.id);
        }
    }
}

async fn greet(peers: &Peers, address: &str, hello: Bytes) -> io::Result<(Stream, Welcome)> {
    let mut stream = peers.0.network.connect(address).await?;
    wire::write_all(&mut stream, [Bytes::from_static(&wire::MAGIC), hello].iter()).await?;
    // Nothing follows the answer until a call is made, so this reader has no bytes left when it is dropped.
    let answer = PacketReader::new(&mut stream).next(4096).await;
    let answer = answer.map_err(|error| io::Error::other(format!("{error}; is that a node's peer port?")))?;
    let welcome: Welcome = answer.decode_greeting().map_err(io::Error::other)?;
    welcome.testimony.map_or(Ok(()), |testimony| peers.0.witness.hear(testimony)).map_err(io::Error::other)?;
    Ok((stream, welcome))
}
