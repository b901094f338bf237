//! The cluster under test: processes that this program starts and ends, or nodes that someone else runs.

mod machine;
mod process;
mod proxy;
mod scrape;

use std::{net::TcpListener, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
pub use machine::{Usage, describe, free_bytes};
pub use process::{NODE_VARIABLE, Process, be_a_node};
pub use proxy::Proxies;
use rangelog_client::Client;
use rangelog_protocol::{
    address::HostPort,
    api::{self, log_client::LogClient},
};
pub use scrape::Metrics;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::{Bench, Options};

const READY_TIMEOUT: Duration = Duration::from_secs(90);
const READY_POLL: Duration = Duration::from_millis(2);

/// Nodes listen below the ephemeral ports, so that no outgoing connection takes the port of a node that is down.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

pub struct Cluster {
    /// In a local cluster, node N is at index N - 1.
    pub nodes: Vec<Node>,
    pub proxies: Proxies,
    /// The nodes' data. It is declared after `nodes`, so that their processes end before it is removed.
    scratch: Option<TempDir>,
}

pub struct Node {
    pub grpc: String,
    pub http: String,
    /// The Kafka address, which is known only for a local node.
    pub kafka: String,
    /// What a local node runs with, by key.
    pub settings: Vec<(String, String)>,
    pub process: Option<Process>,
}

impl Cluster {
    /// The cluster of `--server`, or else a new one of `size` nodes.
    pub async fn open(bench: &Bench, size: u32) -> Result<Self> {
        if bench.is_remote() { Self::given(bench) } else { Self::lay_out(bench, size, false, &[])?.start().await }
    }

    fn given(bench: &Bench) -> Result<Self> {
        let Options { server: servers, http, .. } = &bench.options;
        Client::new(servers)?;
        ensure!(http.is_empty() || http.len() == servers.len(), "give --http one address for each of --server");
        let node = |(index, grpc): (usize, &String)| {
            let grpc = grpc.trim().to_owned();
            let http = http.get(index).cloned().or_else(|| usual_http_address(&grpc)).unwrap_or_default();
            Node { grpc, http, kafka: String::new(), settings: Vec::new(), process: None }
        };
        Ok(Self { nodes: servers.iter().enumerate().map(node).collect(), proxies: Proxies::default(), scratch: None })
    }

    /// Chooses directories and ports, and starts no node. If `proxied`, nodes reach each other through [`Proxies`].
    pub fn lay_out(bench: &Bench, size: u32, proxied: bool, settings: &[(&str, String)]) -> Result<Self> {
        let scratch = scratch(bench)?;
        let mut proxies = Proxies::default();
        let mut reserved = vec![];
        let mut nodes = vec![];
        let mut founders = vec![];
        for id in 1..=size {
            let mut reserve = || reserve(&mut reserved);
            let [grpc, peer, http, kafka] = [reserve()?, reserve()?, reserve()?, reserve()?];
            let advertised = if proxied { proxies.put_before(peer.clone())? } else { peer.clone() };
            founders.push(format!("{id}={advertised}"));
            let own = [
                ("node_id", id.to_string()),
                ("data_dir", scratch.path().join(format!("node{id}")).display().to_string()),
                ("listen", grpc.clone()),
                ("http_listen", http.clone()),
                ("kafka_listen", kafka.clone()),
                ("peer_listen", peer),
                ("peer_advertise", advertised),
            ];
            let ours = settings.iter().cloned().chain(own).map(|(key, value)| (key.to_owned(), value));
            nodes.push(Node { grpc, http, kafka, settings: ours.collect(), process: None });
        }
        for node in &mut nodes {
            node.settings.push(("peers".to_owned(), founders.join(",")));
            for (key, value) in &bench.options.set {
                let is_taken = node.settings.iter().any(|(ours, _)| *ours == key.trim().replace('-', "_"));
                ensure!(!is_taken, "this benchmark sets {key} itself; leave it out of --set");
                node.settings.push((key.clone(), value.clone()));
            }
        }
        Ok(Self { nodes, proxies, scratch: Some(scratch) })
    }

    pub async fn start(mut self) -> Result<Self> {
        (0..self.nodes.len()).try_for_each(|index| self.spawn(index))?;
        self.ready().await?;
        Ok(self)
    }

    /// Starts a node's process, or starts it again.
    pub fn spawn(&mut self, index: usize) -> Result<()> {
        let log = self.scratch().context("only a local node can be started")?.join(format!("node{}.log", index + 1));
        let node = &mut self.nodes[index];
        node.process = Some(Process::spawn(&node.settings, log)?);
        Ok(())
    }

    /// Waits until every process says that it can serve.
    pub async fn ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + READY_TIMEOUT;
        for Node { http, process, .. } in &mut self.nodes {
            let Some(process) = process else { continue };
            while let Err(error) = scrape::get(http, "/readyz").await {
                if process.has_exited() || Instant::now() > deadline {
                    bail!("a node did not become ready ({error:#}); its log ends:\n{}", process.log_tail());
                }
                sleep(READY_POLL).await;
            }
        }
        Ok(())
    }

    /// A client of every node, with connections of its own.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(self.nodes.iter().map(|node| &node.grpc))?)
    }

    pub fn process(&mut self, id: u32) -> Result<&mut Process> {
        let node = id.checked_sub(1).and_then(|index| self.nodes.get_mut(index as usize));
        node.and_then(|node| node.process.as_mut())
            .with_context(|| format!("node {id} is not a process of this program"))
    }

    /// A node that is not the primary of a topic's one range. In a cluster that has no such node, the first.
    pub async fn non_primary(&self, topic: &str) -> Result<&Node> {
        let mut found = &self.nodes[0];
        for node in &self.nodes {
            if node.routes(topic).await?.first_remote_range().is_some() {
                found = node;
            }
        }
        Ok(found)
    }

    pub async fn leader(&self) -> Result<u32> {
        self.client()?.cluster_status().await?.leader.context("the cluster has no leader")
    }

    /// Each node's metrics, or `None` if it does not answer on its HTTP address.
    pub async fn metrics(&self) -> Vec<Option<Metrics>> {
        futures::future::join_all(self.nodes.iter().map(|node| async { node.metrics().await.ok() })).await
    }

    /// Each node's CPU time and memory, or `None` if the node is not local or the system does not tell.
    pub fn usage(&self) -> Vec<Option<Usage>> {
        self.nodes.iter().map(|node| Usage::of(node.process.as_ref()?.id())).collect()
    }

    /// Waits until the work that earlier writes left behind is done, as far as the nodes' syncs show it.
    pub async fn settle(&self) {
        const STILL_FOR: Duration = Duration::from_millis(300);
        const MAX_LOOKS: u32 = 200;
        /// Even an idle node syncs twice a second, so a cluster may never be wholly still.
        const IDLE_SYNCS_PER_NODE: f64 = 1.0;

        let mut earlier = None;
        for _ in 0..MAX_LOOKS {
            let syncs: f64 = self.metrics().await.iter().flatten().map(|it| it.sum("rangelog_disk_syncs_total")).sum();
            if earlier.replace(syncs).is_some_and(|it| syncs - it <= IDLE_SYNCS_PER_NODE * self.nodes.len() as f64) {
                return;
            }
            sleep(STILL_FOR).await;
        }
    }

    /// How much can be written to every node while a quarter of the free disk stays free. `None` if it is not known.
    pub fn room(&self) -> Option<u64> {
        Some(machine::free_bytes(&self.scratch()?)? / 4 * 3 / self.nodes.len().min(3) as u64)
    }

    pub fn scratch(&self) -> Option<PathBuf> {
        self.scratch.as_ref().map(|scratch| scratch.path().to_owned())
    }
}

/// The primaries of a topic's ranges, as one node sees them.
#[derive(PartialEq)]
pub struct Routes {
    /// The id of the node that was asked.
    pub node: u32,
    /// The id of each range's primary, in the order of the ranges.
    pub primaries: Vec<Option<u32>>,
}

impl Routes {
    pub fn first_range(&self, is_wanted_primary: impl Fn(u32) -> bool) -> Option<u32> {
        self.primaries.iter().position(|primary| primary.is_some_and(&is_wanted_primary)).map(|range| range as u32)
    }

    /// The first range whose primary is not the node that was asked.
    pub fn first_remote_range(&self) -> Option<u32> {
        self.first_range(|primary| primary != self.node)
    }
}

impl Node {
    /// A client that can only go through this node.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::new([&self.grpc])?)
    }

    /// The bare gRPC API, for calls that the client library would retry or read ahead of.
    pub async fn api(&self) -> Result<LogClient<tonic::transport::Channel>> {
        let connected = LogClient::connect(format!("http://{}", self.grpc)).await;
        connected.with_context(|| format!("cannot connect to {}", self.grpc))
    }

    pub async fn routes(&self, topic: &str) -> Result<Routes> {
        let request = api::GetRoutesRequest { topic: topic.to_owned(), create: false };
        let routes = self.api().await?.get_routes(request).await?.into_inner();
        Ok(Routes { node: routes.node, primaries: routes.primaries.into_iter().map(|id| id.try_into().ok()).collect() })
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        let text = scrape::get(&self.http, "/metrics").await;
        Ok(Metrics::parse(&text.with_context(|| format!("no metrics at {}; name the address with --http", self.http))?))
    }
}

/// A directory for nodes' data, which is removed when it is dropped.
pub fn scratch(bench: &Bench) -> Result<TempDir> {
    let scratch = tempfile::Builder::new().prefix("rangelog-bench-").tempdir_in(&bench.options.dir);
    scratch.context("cannot make a directory for the nodes' data; choose a place with --dir")
}

/// A free address on loopback, which stays free while `reserved` lasts.
pub fn reserve(reserved: &mut Vec<TcpListener>) -> Result<String> {
    let mut listeners = (0..1000).map(|_| TcpListener::bind(("127.0.0.1", rand::random_range(PORTS))));
    let listener = listeners.find_map(Result::ok).context("cannot find a free port on 127.0.0.1")?;
    let address = listener.local_addr()?.to_string();
    reserved.push(listener);
    Ok(address)
}

/// Under `serve`, `dev` and `docker-cluster.sh` alike, a node's HTTP port is two above its gRPC port.
fn usual_http_address(grpc: &str) -> Option<String> {
    let grpc = HostPort::parse(grpc)?;
    Some(grpc.with_port(grpc.port.checked_add(2)?).to_string())
}
