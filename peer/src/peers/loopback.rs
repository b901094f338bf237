//! Peers for unit tests.

use rangelog_runtime::Runtime;

use super::Peers;
use crate::NodeId;

impl Peers {
    /// Starts a run's connections on a [`Loopback`](rangelog_runtime::simulation::Loopback) network, among nodes 1 to
    /// `nodes` whose ids and addresses are their labels.
    pub async fn on_loopback(runtime: &Runtime, nodes: u64) -> Self {
        let listener = runtime.network().listen(&runtime.label().to_string()).await.expect("any address is free");
        let peers = Self::start(runtime, NodeId(runtime.label().0.into()), listener);
        (1..=nodes).for_each(|node| peers.learn(NodeId(node), &node.to_string()));
        peers
    }
}
