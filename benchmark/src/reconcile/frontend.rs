//! The node that is observed. It runs in this process, on threads of its own, apart from the load and the proxies.

use std::sync::Arc;

use anyhow::{Context, Result};
use rangelog::{Backend, Node, Settings};
use rangelog_broker::ReconcileConfig;
use rangelog_peer::Peers;
use rangelog_runtime::{Runtime, disk::Directory};

use super::{Design, baseline::Baseline};

pub struct Frontend {
    backend: Backend,
    peers: Peers,
    config: ReconcileConfig,
    threads: Threads,
}

impl Frontend {
    pub async fn start(settings: &[(String, String)], design: Design) -> Result<Self> {
        let mut all = Settings::default();
        settings.iter().try_for_each(|(key, value)| all.set(key, value))?;
        all.http_listen = None;
        all.broker.sources.reconcile = design == Design::Rangelog;

        std::fs::create_dir_all(&all.data_dir)?;
        let runtime = Runtime::real(all.node_id, Arc::new(Directory::lock(&all.data_dir)?), all.objects()?);
        let config = all.broker.reconcile;
        let threads = Threads(Some(tokio::runtime::Runtime::new()?));
        let node = threads.get().spawn(Node::start(runtime, all)).await?.context("cannot start the frontend")?;
        Ok(Self { backend: node.backend().clone(), peers: node.peers().clone(), config, threads })
    }

    pub fn is_ready(&self) -> bool {
        self.backend.cluster.readiness().is_ok()
    }

    pub async fn start_baseline(&self) -> Result<Baseline> {
        self.threads.get().spawn(Baseline::start(self.backend.clone(), self.peers.clone(), self.config)).await?
    }
}

/// An executor that may be dropped inside another.
struct Threads(Option<tokio::runtime::Runtime>);

impl Threads {
    fn get(&self) -> &tokio::runtime::Runtime {
        self.0.as_ref().expect("taken only when dropped")
    }
}

impl Drop for Threads {
    /// Waits for the node's disk work, which would otherwise race with the removal of its directory.
    fn drop(&mut self) {
        let executor = self.0.take();
        _ = std::thread::spawn(move || drop(executor)).join();
    }
}
