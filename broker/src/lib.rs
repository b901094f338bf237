//! A node as a frontend: the operations that every protocol translates onto, for any range, wherever it is stored.
//!
//! At the centre are the [`Horizons`], which say how far each range is known to be committed. Produces and reads
//! consult and advance them; the `BrokerServer` actor (in `server`) keeps them in step when nothing else does.

mod cleaner;
mod decoder;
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
mod sources;
mod tier;
mod topics;
mod transactions;
mod usage;
mod vacate;

use std::{sync::Arc, time::Duration};

pub use cleaner::CleanerConfig;
use futures::{FutureExt, future::ready};
pub use horizon::{Horizons, Source, Sources};
pub use log::Log;
pub use produce::{Addressee, Appended, Appends, Placed, Placement, Session, WritePath};
use rangelog_cluster::Cluster;
use rangelog_peer::{
    Peers, RangeId,
    messages::{NotifyReply, NotifyRequest, ProbeRequest},
};
use rangelog_protocol::Result;
pub use rangelog_replication::{AccumulateConfig, Content, Part};
use rangelog_replication::{Primary, Replica, Store, Tier};
use rangelog_runtime::Runtime;
pub use read::{
    Found, Gather, Gathered, Grant, LogProducer, Quiet, RangeRead, Read, ReadMemory, ReadPath, ReadRequest, Run,
    SinceTime, TailReader, Tailed, Wanted,
};
pub use replica_manager::ReplicaManagerConfig;
pub use server::{RECONCILE_SPAN, ReconcileConfig};
pub use tier::TierBounds;
pub use topics::{Topics, range_id};
pub use usage::{TopicSize, Usage};

use crate::{
    duties::ControlPlane,
    probe::Prober,
    server::{BrokerServer, Probe},
    transactions::TransactionIndex,
};

/// A broker's settings.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// The pace of the reconcile cycle.
    pub reconcile: ReconcileConfig,
    /// When the primary flushes a round.
    pub accumulate: AccumulateConfig,
    /// The pace of scrubbing and repair.
    pub replica_manager: ReplicaManagerConfig,
    /// The limits of compaction.
    pub cleaner: CleanerConfig,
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
    /// The bytes that it may keep of what it has fetched from the object store.
    pub tier_cache_bytes: usize,
}

impl Default for BrokerConfig {
    fn default() -> Self {
        Self {
            reconcile: ReconcileConfig::default(),
            accumulate: AccumulateConfig::default(),
            replica_manager: ReplicaManagerConfig::default(),
            cleaner: CleanerConfig::default(),
            auto_create_topics: true,
            default_ranges: 1,
            min_replicas: 3,
            sources: Sources::default(),
            reader_memory: 256 << 20,
            tier_cache_bytes: 128 << 20,
        }
    }
}

/// The parts of one node's broker. Each is handed to those who use it.
#[derive(Clone)]
pub struct Broker {
    /// Finds topics by name.
    pub topics: Topics,
    /// Reads any log.
    pub reads: Arc<ReadPath>,
    /// Appends to any log.
    pub writes: Arc<WritePath>,
    /// Counts the bytes of topics.
    pub usage: Arc<Usage>,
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

        let tier = Tier::start(runtime, config.tier_cache_bytes, tier::finder(cluster.clone()));
        let replica = Replica::start(peers, store, tier);
        runtime.spawn("uploader", tier::upload_sealed(runtime.clone(), cluster.clone(), replica.clone()));
        let usage = Usage::start(runtime, peers, cluster, store, config.replica_manager.interval);
        disk::start(runtime, cluster, store, &config.replica_manager);
        replica_manager::start(runtime, cluster.clone(), store, &replica, config.replica_manager);
        let control =
            Arc::new(ControlPlane { runtime: runtime.clone(), cluster: cluster.clone(), horizons: horizons.clone() });
        let primary = Primary::start(runtime, peers, store, &replica, control, config.accumulate);
        runtime.spawn("assignments", duties::assign(cluster.clone(), primary.clone()));
        runtime.spawn("vacate", vacate::run(cluster.clone(), primary.clone()));
        runtime.spawn("laggards", laggards::report(cluster.clone(), primary.clone()));

        let index = TransactionIndex::start(runtime, peers, cluster, &primary, &horizons);
        let prober = Arc::new(Prober::new(runtime, peers, cluster, &horizons, index));
        cleaner::start(runtime, cluster, store, &replica, &primary, &prober, config.cleaner);
        let writes = WritePath::start(runtime, peers, cluster, primary, prober.clone());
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

        let probe_timeout = config.reconcile.probe_timeout;
        let reads = ReadPath::start(runtime, peers, cluster, replica, prober, config.reader_memory, probe_timeout);
        let topics = Topics {
            cluster: cluster.clone(),
            auto_create: config.auto_create_topics,
            default_ranges: config.default_ranges,
            min_replicas: config.min_replicas,
        };
        Ok(Self { topics, reads, writes, usage })
    }
}

/// The reconcile cycle asks for no majority's confirmation, because a stale answer cannot move a horizon back.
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
