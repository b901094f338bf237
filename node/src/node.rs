//! Wires one run of one node together, and takes it apart.
//!
//! The same code runs under `serve`, `dev`, the benchmarks and the simulation: only the [`Runtime`] differs.

use std::time::Duration;

use futures::future::join;
use rangelog_access::{Authenticator, Logins};
use rangelog_broker::Broker;
use rangelog_cluster::{Cluster, ClusterConfig, Identity, check_store};
use rangelog_delivery::Delivery;
use rangelog_frontends::{Backend, grpc, http, kafka};
use rangelog_mirror::Mirrors;
use rangelog_peer::Peers;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_replication::Store;
use rangelog_runtime::{Acceptor, Runtime};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    Settings,
    listeners::{Addresses, Listeners},
    secrets::Secrets,
};

/// Readiness depends on time as well as on events, so whoever waits for it asks again.
const READINESS_POLL: Duration = Duration::from_millis(10);
/// How long a node that is shutting down lets requests in flight finish. A client retries the rest elsewhere.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);
/// Kafka's producers must be sent on to other nodes before their connections close, and may take a second to call.
const KAFKA_DRAIN_TIMEOUT: Duration = Duration::from_millis(2500);

/// A running node. Dropping it does not stop it: [`Node::shutdown`] or [`Runtime::stop`] does.
pub struct Node {
    backend: Backend,
    peers: Peers,
    addresses: Addresses,
    authenticator: Authenticator,
    acceptors: [Acceptor; 2],
    phase: watch::Sender<Phase>,
}

#[expect(clippy::large_enum_variant, reason = "a node has one")]
enum Phase {
    Recovering,
    Serving(Backend, Authenticator),
    Stopping,
}

struct Observer {
    phase: watch::Receiver<Phase>,
    audience: http::Audience,
    origins: Vec<String>,
}

impl http::Observed for Observer {
    fn readiness(&self) -> Result<()> {
        match &*self.phase.borrow() {
            Phase::Recovering => Err(ErrorKind::Unavailable.error("this node is recovering its data directory")),
            Phase::Serving(backend, authenticator) => backend.cluster.readiness().and(authenticator.readiness()),
            Phase::Stopping => Err(ErrorKind::Unavailable.error("this node is shutting down")),
        }
    }

    fn backend(&self) -> Option<Backend> {
        if let Phase::Serving(backend, _) = &*self.phase.borrow() { Some(backend.clone()) } else { None }
    }

    fn authenticator(&self) -> Option<Authenticator> {
        if let Phase::Serving(_, authenticator) = &*self.phase.borrow() { Some(authenticator.clone()) } else { None }
    }

    fn audience(&self) -> http::Audience {
        self.audience
    }

    fn origins(&self) -> &[String] {
        &self.origins
    }
}

impl Node {
    /// Binds the node's addresses, recovers its data and starts to serve. It waits for no peer: see [`Node::ready`].
    ///
    /// If it fails, it has stopped `runtime`.
    pub async fn start(runtime: Runtime, settings: Settings) -> Result<Self> {
        let start = async {
            settings.check()?;
            let listeners = Listeners::bind(&settings, |address| runtime.network().listen(address)).await?;
            Self::start_on(&runtime, settings, listeners).await
        };
        let started = start.await;
        if started.is_err() {
            runtime.stop().await;
        }
        started
    }

    /// Starts on addresses that are bound already. Whatever the outcome, the caller is to stop `runtime`.
    pub(crate) async fn start_on(runtime: &Runtime, mut settings: Settings, listeners: Listeners) -> Result<Self> {
        let Secrets { policy, for_clients, for_peers } = Secrets::load(&settings.security)?;
        for_clients.iter().chain(&for_peers).for_each(|tls| tls.follow_files(runtime));
        let Listeners { grpc, peer, http, kafka, addresses } =
            listeners.secured(for_clients.as_ref(), for_peers.as_ref());
        let peer_network = for_peers.map_or(runtime.network().clone(), |tls| tls.network(runtime.network().clone()));
        addresses.pin(&mut settings);
        let cluster_config = ClusterConfig {
            kafka_addresses: settings.kafka_addresses(),
            rack: settings.rack,
            peer_address: settings.peer_advertise.unwrap_or(settings.peer_listen),
            client_address: settings.advertise.unwrap_or(settings.listen),
            founders: settings.peers,
            ..settings.cluster
        };

        // HTTP comes first, so that a long recovery is not taken for a hang, and so that every metric is recorded.
        let (phase, observed) = watch::channel(Phase::Recovering);
        if let Some(listener) = http {
            http::serve(
                runtime,
                listener,
                Observer { phase: observed, audience: settings.security.audience(), origins: settings.http_origins },
            );
        }
        let logins = Logins::start(runtime, settings.security.logins).await?;
        let identity = Identity::open(runtime).await?;
        if settings.tier_url.is_some() {
            check_store(runtime, identity.node).await?;
        }
        let peers = Peers::start_over(runtime, peer_network, identity.node, peer, identity.witness());
        let store = if identity.has_cluster() {
            Store::reopen(runtime, settings.store).await?
        } else {
            Store::open(runtime, settings.store).await?
        };
        let cluster = Cluster::start(runtime, &peers, identity, cluster_config).await?;
        let broker = Broker::start(runtime, &peers, &cluster, &store, settings.broker).await?;
        let delivery = Delivery::start(runtime, &peers, &cluster, broker.clone());
        let authenticator = Authenticator::start(runtime, &cluster, policy, logins);
        let mirrors = Mirrors::serve(runtime, &peers, &cluster, broker.clone(), &delivery);
        let Broker { topics, reads, writes, usage } = broker;
        let backend = Backend { runtime: runtime.clone(), cluster, topics, reads, writes, delivery, usage, mirrors };
        let acceptors = ["gRPC", "Kafka"].map(|protocol| Acceptor::new(runtime, protocol, settings.max_connections));
        grpc::serve(backend.clone(), authenticator.clone(), &acceptors[0], grpc);
        kafka::serve(backend.clone(), authenticator.clone(), settings.kafka_groups, &acceptors[1], kafka);
        phase.send_replace(Phase::Serving(backend.clone(), authenticator.clone()));
        Ok(Self { backend, peers, addresses, authenticator, acceptors, phase })
    }

    /// The node's operations, without a network in between.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// The node's connections to the others.
    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// Where the node listens.
    pub fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    /// Waits until the node can serve: it is a member, in touch with a leader, and has someone to let in.
    pub async fn ready(&self) {
        while self.backend.cluster.readiness().and(self.authenticator.readiness()).is_err() {
            sleep(READINESS_POLL).await;
        }
    }

    /// Hands this node's primaries and leadership to others, lets requests in flight finish, and stops the runtime.
    ///
    /// It takes a bounded time, whatever the state of the other nodes.
    pub async fn shutdown(self) {
        self.phase.send_replace(Phase::Stopping);
        self.backend.cluster.hand_over().await;
        let [grpc, kafka] = self.acceptors.map(Acceptor::drain);
        _ = join(timeout(DRAIN_TIMEOUT, grpc), timeout(KAFKA_DRAIN_TIMEOUT, kafka)).await;
        self.backend.runtime.stop().await;
    }
}
