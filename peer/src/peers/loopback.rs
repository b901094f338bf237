//! Peers for unit tests.

use std::sync::Arc;

use rangelog_protocol::Result;
use rangelog_runtime::Runtime;

use super::{Peers, Witness};
use crate::{NodeId, messages::Testimony};

impl Peers {
    /// Starts a run's connections on a [`Loopback`](rangelog_runtime::simulation::Loopback) network, among nodes 1 to
    /// `nodes` whose ids and addresses are their labels.
    pub async fn on_loopback(runtime: &Runtime, nodes: u64) -> Self {
        let listener = runtime.network().listen(&runtime.label().to_string()).await.expect("any address is free");
        let me = NodeId(runtime.label().0.into());
        let peers = Self::start_over(runtime, runtime.network().clone(), me, listener, Arc::new(NoWitness));
        (1..=nodes).for_each(|node| peers.learn(NodeId(node), &node.to_string()));
        peers
    }
}

/// For a node that stores nothing which it could forget.
struct NoWitness;

impl Witness for NoWitness {
    fn testify(&self, _: NodeId) -> Option<Testimony> {
        None
    }

    fn hear(&self, _: Testimony) -> Result<()> {
        Ok(())
    }

    fn permit(&self, _: u16) -> Result<()> {
        Ok(())
    }
}
