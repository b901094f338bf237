//! A three-node NATS JetStream cluster to compare with: the installed `nats-server`, with its default settings.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use async_nats::jetstream::{
    self,
    stream::{self, StorageType, Stream},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Bench,
    cluster::{self, Process, Usage},
};

const PROGRAM: &str = "nats-server";
const NODES: usize = 3;
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const READY_POLL: Duration = Duration::from_millis(100);
/// Each attempt has a timeout, since NATS never answers a request that arrives during an election.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Nats {
    /// The server's name and version, such as `NATS 2.9.10`.
    pub version: String,
    /// Where clients reach each node.
    pub addresses: Vec<String>,
    pub jetstream: jetstream::Context,
    processes: Vec<Process>,
    /// The nodes' data. It is declared after `processes`, so that they end before it is removed.
    _scratch: TempDir,
}

impl Nats {
    /// Fails, and says what to do, unless `nats-server` is installed.
    pub fn program() -> Result<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        // Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
        let places = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
        let found = places.map(|place| place.join(PROGRAM)).find(|program| program.is_file());
        found.with_context(|| format!("{PROGRAM} is not installed; on Debian, run: apt-get install {PROGRAM}"))
    }

    pub async fn start(bench: &Bench) -> Result<Self> {
        let program = Self::program()?;
        let scratch = cluster::scratch(bench)?;
        let mut reserved = Vec::new();
        let mut reserve = || (0..NODES).map(|_| cluster::reserve(&mut reserved)).collect::<Result<Vec<_>>>();
        let addresses = reserve()?;
        let routes = reserve()?;
        drop(reserved);

        let mut processes = Vec::new();
        for (index, (address, route)) in addresses.iter().zip(&routes).enumerate() {
            let path = scratch.path().join(server_name(index));
            let others = routes.iter().filter(|&other| other != route).map(|other| format!("nats://{other}"));
            let settings = json!({
                "server_name": server_name(index),
                "listen": address,
                "jetstream": {"store_dir": path},
                "cluster": {"name": "bench", "listen": route, "routes": Vec::from_iter(others)},
            });
            let file = path.with_extension("json");
            fs::write(&file, format!("{settings:#}\n"))?;
            processes.push(Process::other(
                &program,
                ["--config".as_ref(), file.as_os_str()],
                path.with_extension("log"),
            )?);
        }

        let ready = persist(async || {
            let client = async_nats::connect(&addresses[0]).await?;
            Ok((format!("NATS {}", client.server_info().version), jetstream::new(client)))
        });
        let failure = || format!("NATS did not become ready; its log ends:\n{}", processes[0].log_tail());
        let (version, jetstream) = ready.await.with_context(failure)?;
        Ok(Self { version, addresses, jetstream, processes, _scratch: scratch })
    }

    /// Makes a stream in files, with three replicas. Also gives the address of its leader.
    pub async fn create_stream(&self, config: stream::Config) -> Result<(Stream, String)> {
        let config = stream::Config { storage: StorageType::File, num_replicas: NODES, ..config };
        let created = persist(async || {
            let mut stream = self.jetstream.create_stream(config.clone()).await?;
            let cluster = stream.info().await?.cluster.clone().context("it is not replicated")?;
            if cluster.replicas.iter().filter(|replica| replica.current).count() < NODES - 1 {
                bail!("its replicas are not ready");
            }
            let leader = (0..NODES).find(|&index| cluster.leader == Some(server_name(index)));
            Ok((stream, self.addresses[leader.context("it has no leader")?].clone()))
        });
        created.await.with_context(|| format!("NATS cannot make stream {}", config.name))
    }

    /// Each node's CPU time and memory, where the system tells.
    pub fn usage(&self) -> Vec<Option<Usage>> {
        self.processes.iter().map(|process| Usage::of(process.id())).collect()
    }
}

fn server_name(index: usize) -> String {
    format!("nats{}", index + 1)
}

/// Tries until it works, which it does once the cluster has held its elections.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + READY_TIMEOUT;
    loop {
        match timeout(ATTEMPT_TIMEOUT, attempt()).await.context("there is no answer").flatten() {
            Err(_) if Instant::now() < deadline => sleep(READY_POLL).await,
            outcome => return outcome,
        }
    }
}
