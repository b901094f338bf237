//! Calls between nodes: protobuf messages, multiplexed over one connection per pair of nodes and [`Lane`].
//!
//! The framing is our own rather than gRPC's, because replication needs two things that unary gRPC does not give:
//! calls that are handled in the order in which they were made, and failures that say whether the call was sent.

mod link;
#[cfg(feature = "simulation")]
mod loopback;
mod server;
#[cfg(test)]
mod tests;
mod wire;
mod witness;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, Either, ready},
};
use parking_lot::{Mutex, RwLock};
use rangelog_protocol::{ClusterId, ErrorKind, FormatLevel, Result, VERSION};
use rangelog_runtime::{
    Acceptor, Runtime, WarningLimiter,
    network::{Listener, Network},
};
use rustc_hash::FxHashMap;
use tokio::{
    sync::{Notify, broadcast},
    time::{Instant, timeout_at},
};

pub use self::witness::Witness;
use self::{link::Link, wire::Packet};
use crate::{
    NodeId,
    messages::{Call, Empty, Hello, Lane},
};

/// How many lost connections a slow subscriber may fall behind by. They are only hints, so missing some is harmless.
const LOSSES_KEPT: usize = 64;

/// The only release that does not give its version in the handshake.
const FIRST_VERSION: &str = "0.1.0";

type Handler = Arc<dyn Fn(NodeId, Packet) -> BoxFuture<'static, Bytes> + Send + Sync>;

/// This node's connections to the others, and its handlers for their calls. Clones share them.
#[derive(Clone)]
pub struct Peers(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    network: Arc<dyn Network>,
    me: NodeId,
    witness: Arc<dyn Witness>,
    cluster: OnceLock<ClusterId>,
    address: OnceLock<String>,
    known: Mutex<FxHashMap<NodeId, Peer>>,
    handlers: RwLock<FxHashMap<u16, Handler>>,
    callers: Mutex<FxHashMap<(NodeId, u32), Arc<Notify>>>,
    losses: broadcast::Sender<NodeId>,
    sought: Mutex<Option<Seeker>>,
    tls_warning: WarningLimiter,
}

/// A member of some cluster that has looked for another node at this address.
#[derive(Clone, Debug)]
pub struct Seeker {
    /// Its cluster.
    pub cluster: ClusterId,
    /// Where it listens, unless its cluster is at format level 1.
    pub address: Option<String>,
    /// When it called.
    pub at: Instant,
}

struct Peer {
    address: String,
    links: FxHashMap<Lane, Arc<Link>>,
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.links.values().for_each(|link| link.abandon());
    }
}

impl Peers {
    /// Starts to answer the calls that arrive on `listener`, until the runtime stops, and makes its own connections
    /// over `network`. It takes part only as `witness` permits.
    pub fn start_over(
        runtime: &Runtime,
        network: Arc<dyn Network>,
        me: NodeId,
        listener: Box<dyn Listener>,
        witness: Arc<dyn Witness>,
    ) -> Self {
        /// Handlers hold the components that hold `Peers`, a cycle that must be cut when the node stops.
        struct Serving(Peers);
        impl Drop for Serving {
            fn drop(&mut self) {
                let handlers = std::mem::take(&mut *self.0.0.handlers.write());
                drop(handlers);
            }
        }

        let peers = Self(Arc::new(Inner {
            runtime: runtime.clone(),
            network,
            me,
            witness,
            cluster: OnceLock::new(),
            address: OnceLock::new(),
            known: Mutex::default(),
            handlers: RwLock::default(),
            callers: Mutex::default(),
            losses: broadcast::Sender::new(LOSSES_KEPT),
            sought: Mutex::default(),
            tls_warning: WarningLimiter::default(),
        }));
        let serving = Serving(peers.clone());
        Acceptor::new(runtime, "peer", server::MAX_CONNECTIONS).serve(listener, move |accepted| {
            let serving = &serving;
            server::answer(serving.0.clone(), accepted)
        });
        peers
    }

    /// This node's identity.
    pub fn me(&self) -> NodeId {
        self.0.me
    }

    /// The cluster that this node belongs to, once it does.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.0.cluster.get().copied()
    }

    /// Who last looked for another node at this address.
    pub fn sought_by(&self) -> Option<Seeker> {
        self.0.sought.lock().clone()
    }

    /// Sets the address that this node gives as its own when it calls others.
    pub fn advertise(&self, address: &str) {
        assert_eq!(self.0.address.get_or_init(|| address.to_owned()), address, "a run has one address");
    }

    /// From now on, refuses connections with the members of any other cluster.
    pub fn set_cluster(&self, cluster: ClusterId) {
        assert_eq!(*self.0.cluster.get_or_init(|| cluster), cluster, "a node belongs to one cluster for life");
    }

    /// Notes where a node listens. If that has changed, connections to the old address are closed.
    pub fn learn(&self, node: NodeId, address: &str) {
        let mut known = self.0.known.lock();
        if known.get(&node).is_none_or(|peer| peer.address != address) {
            known.insert(node, Peer { address: address.to_owned(), links: FxHashMap::default() });
        }
    }

    /// Closes the connections to a node that has left for good.
    pub fn forget(&self, node: NodeId) {
        self.0.known.lock().remove(&node);
    }

    /// The release that a node runs, if this one is in touch with it.
    pub fn version_of(&self, node: NodeId) -> Option<String> {
        if node == self.me() {
            return Some(VERSION.to_owned());
        }
        let version = self.0.known.lock().get(&node)?.links.get(&Lane::Control)?.welcome()?.version;
        Some(if version.is_empty() { FIRST_VERSION.to_owned() } else { version })
    }

    /// Names each node whose established connection breaks: a reason to check on it at once.
    pub fn losses(&self) -> broadcast::Receiver<NodeId> {
        self.0.losses.subscribe()
    }

    /// Answers calls of type `C` with `handler`, which is also told who calls.
    ///
    /// The handler is called in each lane's order of arrival, and must not block. What it does before it returns its
    /// future therefore happens in order; the future itself is dropped if the caller's connection ends.
    pub fn handle<C: Call, F>(&self, handler: impl Fn(NodeId, C) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |caller, call: Packet| {
            let id = call.id;
            let answer = call.decode().map(|request| handler(caller, request));
            Box::pin(async move { Packet::encode_answer(id, async { answer?.await }.await) })
        });
        let earlier = self.0.handlers.write().insert(C::METHOD, handler);
        assert!(earlier.is_none(), "method {} has two handlers", C::METHOD);
    }

    /// Calls `node`, which may be this one. The call is queued before this returns, so calls keep their order.
    ///
    /// It fails with the handler's error; with `Unavailable` or `Overloaded` if it was never sent; and with
    /// `OutcomeUnknown` if it was sent, and the connection broke or `timeout` passed.
    pub fn call<C: Call>(
        &self,
        node: NodeId,
        request: &C,
        timeout: Duration,
    ) -> impl Future<Output = Result<C::Reply>> + Send + use<C> {
        let deadline = Instant::now() + timeout;
        if node == self.me() {
            let answer = self.dispatch(node, Packet::parse(Packet::encode(0, C::METHOD, request)));
            return Either::Left(timeout_at(deadline, answer).map(|answer| match answer {
                Ok(answer) => Packet::parse(answer).decode(),
                Err(_) => Err(ErrorKind::OutcomeUnknown.error("this node did not answer itself in time")),
            }));
        }
        let link = self.0.witness.permit(C::METHOD).and_then(|()| self.link(node, C::LANE));
        let pending = link.and_then(|link| link.send(C::METHOD, request));
        Either::Right(async move { pending?.answer(deadline).await?.decode() })
    }

    /// Calls whichever node listens at `address`, on a connection of its own and whatever cluster it is in.
    /// This is for finding a cluster, so the call itself must establish which one answers.
    pub async fn call_address<C: Call>(&self, address: &str, request: &C, timeout: Duration) -> Result<C::Reply> {
        let link = Arc::new(Link::default());
        let answer = link.send(C::METHOD, request)?.answer(Instant::now() + timeout);
        let connection = link.run(self, address, self.hello(None, C::LANE)).then(|_| std::future::pending());
        tokio::select! {
            biased;
            answer = answer => answer?.decode(),
            never = connection => never,
        }
    }

    fn link(&self, node: NodeId, lane: Lane) -> Result<Arc<Link>> {
        let mut known = self.0.known.lock();
        let unknown = || ErrorKind::Unavailable.error(format!("member {node} has no known address"));
        let peer = known.get_mut(&node).ok_or_else(unknown)?;
        if let Some(link) = peer.links.get(&lane).filter(|link| !link.is_broken()) {
            return Ok(link.clone());
        }
        let link = Arc::new(Link::default());
        peer.links.insert(lane, link.clone());
        let address = peer.address.clone();
        let hello = self.hello(Some(node), lane);
        drop(known);

        let running = link.clone();
        let peers = self.clone();
        self.0.runtime.spawn("peer link", async move {
            if running.run(&peers, &address, hello).await {
                _ = peers.0.losses.send(node);
            }
        });
        Ok(link)
    }

    fn hello(&self, callee: Option<NodeId>, lane: Lane) -> Bytes {
        let hello = Hello {
            format_level: self.0.runtime.format_level().0,
            max_format_level: self.0.runtime.max_format_level().0,
            cluster: callee.and(self.cluster()).map(|cluster| cluster.0),
            caller: self.me().0,
            callee: callee.map(|node| node.0),
            lane: lane as u32,
            testimony: callee.and_then(|node| self.0.witness.testify(node)),
            address: self.0.address.get().filter(|_| self.0.runtime.format_level() >= FormatLevel::TWO).cloned(),
        };
        Packet::encode(0, wire::HELLO, &hello)
    }

    fn dispatch(&self, caller: NodeId, call: Packet) -> BoxFuture<'static, Bytes> {
        let handler = self.0.handlers.read().get(&call.method).cloned().ok_or_else(|| {
            let why = format!("node {} is starting, or too old for call {}", self.0.runtime.label(), call.method);
            ErrorKind::Unavailable.error(why)
        });
        match self.0.witness.permit(call.method).and(handler) {
            Ok(handler) => handler(caller, call),
            Err(refusal) => ready(Packet::encode_answer(call.id, Err::<Empty, _>(refusal))).boxed(),
        }
    }
}
