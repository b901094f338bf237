//! What a node's control plane is told when it starts.

use std::{collections::BTreeMap, time::Duration};

use rangelog_protocol::{ErrorKind, NodeLabel, Result};
use rangelog_runtime::objects::REQUEST_TIMEOUT;

const MAX_TEXT_LEN: usize = 300;

/// A node's addresses, the nodes that it founds a cluster with, and its timeouts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterConfig {
    /// Replicas are spread across racks.
    pub rack: Option<String>,
    /// Where other nodes are told to reach this one.
    pub peer_address: String,
    /// Where clients are told to reach this node.
    pub client_address: String,
    /// Where Kafka's clients are told to reach this node, by the name of the listener that they came in by.
    pub kafka_addresses: BTreeMap<String, String>,
    /// The founders' peer addresses. If there are none, the node founds a cluster alone.
    pub founders: BTreeMap<NodeLabel, String>,
    /// A node that has been silent for this long is dead. Heartbeats and elections are timed by fractions of it.
    pub liveness_timeout: Duration,
    /// How long a node may be dead before its segments are copied elsewhere.
    pub repair_grace: Duration,
    /// How long the members must have been steady before primaries and disks are evened out.
    pub rebalance_delay: Duration,
    /// Whether sealed segments are moved to even out the disks, and to spread them over racks.
    pub rebalances_segments: bool,
    /// How long an object stays after its last use. It outlasts any request that might still store it.
    pub object_delete_delay: Duration,
    /// How often a part of the ranges is checked for expired segments.
    pub retention_interval: Duration,
    /// The fewest Raft entries that are applied between snapshots.
    pub snapshot_entries: u64,
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            rack: None,
            peer_address: "127.0.0.1:7401".to_owned(),
            client_address: "127.0.0.1:7400".to_owned(),
            kafka_addresses: BTreeMap::new(),
            founders: BTreeMap::new(),
            liveness_timeout: Duration::from_millis(1500),
            repair_grace: Duration::from_secs(300),
            rebalance_delay: Duration::from_secs(2),
            rebalances_segments: true,
            object_delete_delay: 2 * REQUEST_TIMEOUT,
            retention_interval: Duration::from_secs(1),
            snapshot_entries: 1024,
        }
    }
}

impl ClusterConfig {
    pub(crate) fn check(&self) -> Result<()> {
        let texts = self.rack.iter().chain([&self.peer_address, &self.client_address]);
        let mut texts = texts.chain(self.kafka_addresses.values());
        let why = if !(Duration::from_millis(100)..=Duration::from_secs(600)).contains(&self.liveness_timeout) {
            "the liveness timeout is out of bounds; use 100ms to 10m".to_owned()
        } else if self.rebalance_delay.max(self.retention_interval) > Duration::from_secs(365 * 86_400) {
            "the rebalance delay or the retention interval is too long; use at most 365d".to_owned()
        } else if self.retention_interval.is_zero() || self.snapshot_entries == 0 {
            "the retention interval and the entries between snapshots must be above zero".to_owned()
        } else if texts.any(|text| text.len() > MAX_TEXT_LEN) {
            format!("a rack or an advertised address is too long; use at most {MAX_TEXT_LEN} bytes")
        } else {
            return Ok(());
        };
        Err(ErrorKind::InvalidArgument.error(why))
    }
}
