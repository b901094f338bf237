//! A cluster of `rangelog serve` processes.

use std::{collections::BTreeMap, path::PathBuf, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Cli, Output, Port, Process, eventually, http_get, rangelog, readiness};

/// Lets nodes work on a machine that has little room left.
pub const SMALL: &str = "--set disk.min_free=1MiB";

pub struct Cluster {
    /// Every process that a node has had, the latest last. They end before their directory is removed.
    runs: BTreeMap<u32, Vec<Process>>,
    ports: BTreeMap<u32, Ports>,
    /// What every node is started with.
    flags: String,
    variables: Vec<(&'static str, &'static str)>,
    root: TempDir,
}

struct Ports {
    grpc: Port,
    peer: Port,
    http: Port,
    kafka: Port,
}

impl Cluster {
    /// Nodes 1 to `founders`, ready.
    pub fn start(founders: u32) -> Self {
        let mut cluster = Self::plan(founders);
        cluster.start_nodes(1..=founders);
        cluster
    }

    /// One node, ready, and a client of it. The node ends when the cluster is dropped.
    pub fn of_one() -> (Self, Cli) {
        let cluster = Self::start(1);
        let cli = cluster.cli();
        (cluster, cli)
    }

    /// Nodes 1 to `founders`, none of them started.
    pub fn plan(founders: u32) -> Self {
        let root = TempDir::new().unwrap();
        let mut cluster =
            Self { runs: BTreeMap::new(), ports: BTreeMap::new(), flags: String::new(), variables: Vec::new(), root };
        let peers: Vec<_> = (1..=founders).map(|node| format!("{node}={}", cluster.reserve(node).peer)).collect();
        cluster.with(&format!("{SMALL} --peers {}", peers.join(",")))
    }

    /// Adds flags for every node that is started from now on.
    pub fn with(mut self, flags: &str) -> Self {
        self.flags += &format!(" {flags}");
        self
    }

    /// Sets a variable for every node that is started from now on.
    pub fn with_variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    /// All that the nodes' processes have printed.
    pub fn output(&self) -> String {
        self.runs.values().flatten().map(|process| process.stdout() + &process.stderr()).collect()
    }

    fn reserve(&mut self, node: u32) -> &Ports {
        let fresh =
            || Ports { grpc: Port::reserve(), peer: Port::reserve(), http: Port::reserve(), kafka: Port::reserve() };
        self.ports.entry(node).or_insert_with(fresh)
    }

    /// The command that runs a node. One that is not a founder joins.
    pub fn command(&mut self, node: u32) -> Command {
        let Ports { grpc, peer, http, kafka } = self.reserve(node);
        let addresses = format!("--listen {grpc} --peer-listen {peer} --http-listen {http} --kafka-listen {kafka}");
        let mut command = rangelog(&format!("serve --node-id {node} {addresses} {}", self.flags));
        command.arg("--data-dir").arg(self.data_dir(node)).envs(self.variables.iter().copied());
        command
    }

    /// Starts a node with `command`, and does not wait for it.
    pub fn spawn_with(&mut self, node: u32, command: &mut Command) {
        self.runs.entry(node).or_default().push(Process::spawn(command));
    }

    /// Starts a node, and does not wait for it.
    pub fn spawn(&mut self, node: u32) {
        let mut command = self.command(node);
        self.spawn_with(node, &mut command);
    }

    /// Starts some nodes, and waits until they are ready.
    #[track_caller]
    pub fn start_nodes(&mut self, nodes: impl IntoIterator<Item = u32> + Clone) {
        nodes.clone().into_iter().for_each(|node| self.spawn(node));
        for node in nodes {
            self.wait_until_ready(node);
        }
    }

    #[track_caller]
    pub fn wait_until_ready(&mut self, node: u32) {
        eventually(&format!("node {node} is ready"), || {
            assert!(self.process(node).is_running(), "node {node} has exited");
            readiness(&self.http(node))
        });
    }

    /// The node's latest process.
    pub fn process(&mut self, node: u32) -> &mut Process {
        self.runs.get_mut(&node).and_then(|runs| runs.last_mut()).expect("the node was started")
    }

    /// `kill -9`, of all these nodes at once.
    pub fn kill(&mut self, nodes: impl IntoIterator<Item = u32> + Clone) {
        nodes.clone().into_iter().for_each(|node| self.process(node).signal(Signal::KILL));
        nodes.into_iter().for_each(|node| drop(self.process(node).wait()));
    }

    /// SIGTERM.
    pub fn terminate(&mut self, node: u32) -> Output {
        self.process(node).signal(Signal::TERM);
        self.process(node).wait()
    }

    pub fn data_dir(&self, node: u32) -> PathBuf {
        self.root.path().join(format!("node{node}"))
    }

    /// The size of a node's segment files.
    pub fn stored_bytes(&self, node: u32) -> u64 {
        let files = self.data_dir(node).join("segments").read_dir().unwrap();
        files.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
    }

    /// Every file in the directory of a node that is not running, with its contents.
    pub fn files(&self, node: u32) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = BTreeMap::new();
        let mut folders = vec![self.data_dir(node)];
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else {
                    files.insert(path.clone(), std::fs::read(path).unwrap());
                }
            }
        }
        files
    }

    pub fn http(&self, node: u32) -> String {
        self.ports[&node].http.to_string()
    }

    /// Every node's Kafka address, as `bootstrap.servers` takes them.
    pub fn kafka(&self) -> String {
        self.ports.values().map(|ports| ports.kafka.to_string()).collect::<Vec<_>>().join(",")
    }

    /// The first sample of a node's metric.
    pub fn metric(&self, node: u32, name: &str) -> Option<f64> {
        let text = http_get(&self.http(node), "/metrics").unwrap().1;
        let start = format!("{name}{{node=\"{node}\"");
        text.lines().find(|line| line.starts_with(&start))?.rsplit(' ').next()?.parse().ok()
    }

    /// A client that knows every node.
    pub fn cli(&self) -> Cli {
        Cli::new(self.ports.values().map(|ports| &ports.grpc))
    }

    /// A client that knows only one node.
    pub fn via(&self, node: u32) -> Cli {
        Cli::new([&self.ports[&node].grpc])
    }
}
