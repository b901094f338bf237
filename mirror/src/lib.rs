//! Mirrors: topics that are copied from Kafka, or from another Rangelog cluster, with their offsets.
//!
//! A mirror is a client of its `source`, over Kafka's protocol. Each node's `copier` fetches the partitions of the
//! ranges that it is the primary of, so the work fails over with them. The Raft leader has the `topics` and their
//! groups' `positions` follow the source. Any node can `start` a mirror, give its `status` and `promote` it.

mod copier;
mod positions;
mod preflight;
mod promote;
mod settings;
mod source;
mod start;
mod status;
mod topics;
mod workers;

use std::sync::Arc;

use rangelog_broker::{Broker, ReadPath, Topics, WritePath};
use rangelog_cluster::Cluster;
use rangelog_delivery::Delivery;
use rangelog_peer::Peers;
use rangelog_protocol::{Error, ErrorKind};
use rangelog_runtime::Runtime;
pub use start::NewMirror;
pub use workers::Health;

use self::workers::Workers;

/// One node's part in all mirrors. Clones share it.
#[derive(Clone)]
pub struct Mirrors {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    topics: Topics,
    reads: Arc<ReadPath>,
    writes: Arc<WritePath>,
    delivery: Delivery,
    workers: Arc<Workers>,
}

impl Mirrors {
    /// Starts to do this node's share of each running mirror.
    pub fn serve(runtime: &Runtime, peers: &Peers, cluster: &Cluster, broker: Broker, delivery: &Delivery) -> Self {
        let mirrors = Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            topics: broker.topics,
            reads: broker.reads,
            writes: broker.writes,
            delivery: delivery.clone(),
            workers: Workers::serve(peers),
        };
        runtime.spawn("mirrors", mirrors.clone().keep_workers());
        mirrors
    }
}

/// Whatever the source or its state is to blame for. It is not transient, or a client would ask again in silence.
fn conflict(message: impl Into<String>) -> Error {
    ErrorKind::Conflict.error(message)
}

/// "a, b, c and 5 more".
fn some_of<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 3;
    let names = Vec::from_iter(names);
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(T::as_ref)).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}
