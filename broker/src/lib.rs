//! A node as a frontend: the operations that every protocol translates onto, for any range, wherever it is stored.
//!
//! At the centre are the [`Horizons`], which say how far each range is known to be committed. Produces and reads
//! consult and advance them; the `BrokerServer` actor (in `server`) keeps them in step when nothing else does.

mod disk;
mod duties;
mod horizon;
mod laggards;
mod log;
mod probe;
mod produce;
mod read;
mod replica_manager;
mod retry;
mod server;
mod topics;
mod vacate;

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::ready};
pub use horizon::{Horizons, Source, Sources};
pub use log::Log;
pub use produce::{Acknowledged, Addressee, Appended, Placed, Session};
use rangelog_cluster::Cluster;
use rangelog_peer::{
    Peers, RangeId, SegmentRef,
    messages::{NotifyReply, NotifyRequest, ProbeRequest},
};
use rangelog_protocol::Result;
pub use rangelog_replication::{AccumulateConfig, Numbering, Part};
use rangelog_replication::{Primary, Replica, Store};
use rangelog_runtime::Runtime;
pub use read::{
    Found, Gather, Gathered, Grant, Quiet, RangeRead, Read, ReadMemory, ReadRequest, Run, SinceTime, TailReader, Wanted,
};
pub use replica_manager::ReplicaManagerConfig;
pub use server::{RECONCILE_SPAN, ReconcileConfig};
use tokio::sync::Semaphore;
pub use topics::range_id;

use crate::{
    duties::ControlPlane,
    probe::Prober,
    server::{BrokerServer, Probe},
};

const INFLATIONS_AT_ONCE: usize = 4;

/// A broker's settings.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// The pace of the reconcile cycle.
    pub reconcile: ReconcileConfig,
    /// When the primary flushes a round.
    pub accumulate: AccumulateConfig,
    /// The pace of scrubbing and repair.
    pub replica_manager: ReplicaManagerConfig,
    /// Whether a produce creates its topic.
    pub auto_create_topics: bool,
    /// How many ranges a new topic has, unless its creator says.
    pub default_ranges: u32,
    /// The fewest replicas that a Kafka client's new topic gets, if the cluster has as many nodes.
    pub min_replicas: u32,
    /// What feeds the horizons.
    pub sources: Sources,
    /// The bytes that the node may hold for all its readers.
    pub reader_memory: usize,
}

impl Default for BrokerConfig {
    fn default() -> Self {
        Self {
            reconcile: ReconcileConfig::default(),
            accumulate: AccumulateConfig::default(),
            replica_manager: ReplicaManagerConfig::default(),
            auto_create_topics: true,
            default_ranges: 1,
            min_replicas: 3,
            sources: Sources::default(),
            reader_memory: 256 << 20,
        }
    }
}

/// One node's broker. Clones are the same one.
#[derive(Clone)]
pub struct Broker(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    store: Store,
    replica: Replica,
    primary: Primary,
    horizons: Arc<Horizons>,
    prober: Prober,
    produce_room: Arc<Semaphore>,
    traffic: Arc<produce::Traffic>,
    recall: produce::Recall,
    inflations: Arc<Semaphore>,
    read_room: read::ReadRoom,
    shared_fetches: read::SharedFetches,
    unlabelled: read::Unlabelled,
    read_memory: ReadMemory,
    cut_off: read::CutOff,
    fetches: metrics::Counter,
    fetched_bytes: metrics::Counter,
    produces: produce::Meters,
    probe_timeout: Duration,
    auto_create_topics: bool,
    default_ranges: u32,
    min_replicas: u32,
}

impl Broker {
    /// Starts the data plane over `store`, and the tasks that keep it in step with `cluster`.
    pub async fn start(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        store: &Store,
        config: BrokerConfig,
    ) -> Result<Self> {
        let metadata = cluster.metadata();
        let horizons = Arc::new(Horizons::new(&metadata, config.sources));

        let replica = Replica::start(runtime, peers, store);
        disk::start(runtime, cluster, store, &config.replica_manager);
        replica_manager::start(runtime, cluster, store, &replica, config.replica_manager);
        let control =
            Arc::new(ControlPlane { runtime: runtime.clone(), cluster: cluster.clone(), horizons: horizons.clone() });
        let primary = Primary::start(runtime, peers, store, &replica, control, config.accumulate);
        runtime.spawn("assignments", duties::assign(cluster.clone(), primary.clone()));
        runtime.spawn("vacate", vacate::run(cluster.clone(), primary.clone()));
        runtime.spawn("laggards", laggards::report(cluster.clone(), primary.clone()));
        produce::accept_forwarded(peers, &primary);
        accept_notifications(peers, cluster, &horizons);

        let server = BrokerServer {
            runtime: runtime.clone(),
            config: config.reconcile,
            me: peers.me(),
            metadata: cluster.subscribe(),
            horizons: horizons.clone(),
            probe: reconcile_probe(peers.clone(), config.reconcile.probe_timeout),
        };
        server.start(metadata).await?;

        let broker = Self(Arc::new(Inner {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            store: store.clone(),
            replica,
            recall: produce::Recall::new(runtime, cluster, &primary),
            primary,
            prober: Prober::new(runtime, peers, &horizons),
            horizons,
            produce_room: Arc::new(Semaphore::new(produce::NODE_BYTES)),
            traffic: produce::Traffic::serve(peers),
            inflations: Arc::new(Semaphore::new(INFLATIONS_AT_ONCE)),
            read_room: read::ReadRoom::default(),
            shared_fetches: read::SharedFetches::default(),
            unlabelled: read::Unlabelled::default(),
            read_memory: ReadMemory::new(runtime, config.reader_memory),
            cut_off: read::CutOff::default(),
            fetches: runtime.counter("rangelog_fetches_total"),
            fetched_bytes: runtime.counter("rangelog_fetched_bytes_total"),
            produces: produce::Meters::new(runtime),
            probe_timeout: config.reconcile.probe_timeout,
            auto_create_topics: config.auto_create_topics,
            default_ranges: config.default_ranges,
            min_replicas: config.min_replicas,
        }));
        read::start(&broker);
        Ok(broker)
    }

    /// The node's runtime.
    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    /// The node's connections to the others.
    pub fn peers(&self) -> &Peers {
        &self.0.peers
    }

    /// The control plane, for administration.
    pub fn cluster(&self) -> &Cluster {
        &self.0.cluster
    }

    /// How far each range is known here to be committed.
    pub fn horizons(&self) -> &Arc<Horizons> {
        &self.0.horizons
    }

    /// Whether `topics.auto_create` is on.
    pub fn creates_topics(&self) -> bool {
        self.0.auto_create_topics
    }

    /// The value of `topics.default_ranges`.
    pub fn default_ranges(&self) -> u32 {
        self.0.default_ranges
    }

    /// The value of `topics.min_replicas`.
    pub fn min_replicas(&self) -> u32 {
        self.0.min_replicas
    }

    /// The size of this node's copy of a segment.
    pub fn stored_bytes(&self, segment: SegmentRef) -> u64 {
        self.0.store.size_of(segment)
    }

    /// Whether this node can serve, or why not.
    pub fn readiness(&self) -> Result<()> {
        self.cluster().readiness()
    }

    /// A new stream of batches, for one client.
    pub fn session(&self) -> Session {
        Session::new(self.clone())
    }
}

/// A low answer cannot harm a horizon, so the reconcile cycle asks for no confirmation.
fn reconcile_probe(peers: Peers, timeout: Duration) -> Probe {
    Arc::new(move |primary, ranges: Vec<RangeId>| {
        let request = ProbeRequest { ranges: ranges.into_iter().map(|range| range.0).collect(), ..Default::default() };
        peers.call(primary, &request, timeout).boxed()
    })
}

/// The receiving end of other nodes' notify pumps.
fn accept_notifications(peers: &Peers, cluster: &Cluster, horizons: &Arc<Horizons>) {
    let cluster = cluster.clone();
    let horizons = horizons.clone();
    peers.handle(move |_, request: NotifyRequest| {
        let metadata = cluster.metadata();
        let mut reply = NotifyReply::default();
        for (range, watermark) in request.points.unwrap_or_default().watermarks() {
            if metadata.range(range).is_none() {
                reply.rejected.push(range.0);
                continue;
            }
            if !horizons.is_watched(range) {
                reply.unwatched.push(range.0);
            }
            horizons.advance(Source::Notification, range, watermark);
        }
        ready(Ok(reply))
    });
}
