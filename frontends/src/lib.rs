//! Translations from gRPC, Kafka's protocol and HTTP onto a node's operations.

pub mod grpc;
pub mod http;
pub mod kafka;
mod native;
mod overlap;
mod shared;

use std::sync::Arc;

use rangelog_broker::{ReadPath, Topics, Usage, WritePath};
use rangelog_cluster::Cluster;
use rangelog_delivery::Delivery;
use rangelog_mirror::Mirrors;
use rangelog_runtime::Runtime;

/// The operations that every frontend translates onto.
#[derive(Clone)]
pub struct Backend {
    /// The node's clock, randomness and tasks.
    pub runtime: Runtime,
    /// The metadata, and changes to it.
    pub cluster: Cluster,
    /// Finds topics by name.
    pub topics: Topics,
    /// Reads any log.
    pub reads: Arc<ReadPath>,
    /// Appends to any log.
    pub writes: Arc<WritePath>,
    /// Groups, queues and subscriptions.
    pub delivery: Delivery,
    /// Counts the bytes of topics.
    pub usage: Arc<Usage>,
    /// Copies topics from other clusters.
    pub mirrors: Mirrors,
}
