//! Whole clusters of real nodes in one thread, on a simulated network, disks and clocks.
//!
//! Invariant: all that happens follows from the seed and from the test's own calls. Time passes only inside the calls
//! that say so, a tick at a time, so between two calls a test sees a still picture and may strike at an exact moment.
//!
//! ```
//! use rangelog_client::TopicOptions;
//! use rangelog_tests::simulation::Simulation;
//!
//! let mut sim = Simulation::with_nodes(3);
//! let orders = sim.create_topic("orders", TopicOptions::new());
//! sim.produce(&orders, 0).unwrap();
//!
//! sim.power_cut(sim.primary(&orders, 0));
//!
//! assert_eq!(sim.read(&orders, 0), Ok(1));
//! ```

mod clients;
mod copies;
mod faults;
mod logging;
mod network;
mod objects;
mod old_release;
mod process;
mod releases;
pub mod storm;
mod views;
mod workloads;

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::FutureExt;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog::{Backend, Node, Settings};
use rangelog_client::TopicOptions;
use rangelog_protocol::NodeLabel;
use rangelog_replication::StoreConfig;
use rangelog_runtime::{
    Runtime, Sabotage,
    simulation::{Machine, SimObjects},
};
use rustc_hash::FxHasher;
use tokio::{sync::Notify, task::JoinHandle};

use self::process::Process;
pub use self::{
    copies::path_of,
    network::{CLIENTS, Host, SimNetwork},
    old_release::OLD_LEVEL,
    releases::Release,
};
use crate::workload::Subject;

/// How long a test waits for anything before it fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

const PEER_PORT: u16 = 7401;

type Configure = Box<dyn Fn(Host, &mut Settings)>;

/// Describes a cluster to simulate.
#[must_use]
pub struct Setup {
    nodes: u32,
    seed: u64,
    tick: Duration,
    sabotage: Option<Sabotage>,
    release: Release,
    objects: Option<SimObjects>,
    configure: Vec<Configure>,
}

impl Setup {
    /// Founders labelled from 1, with default settings but for a small store.
    pub fn nodes(nodes: u32) -> Self {
        let tick = Duration::from_millis(1);
        Self { nodes, seed: 0, tick, sabotage: None, release: Release::New, objects: None, configure: Vec::new() }
    }

    /// Fixes every random choice.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the whole milliseconds that pass in a step, and the least that a message takes. A longer tick runs faster.
    pub fn tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    /// Makes every node leave out a safeguard.
    pub fn sabotage(self, sabotage: Option<Sabotage>) -> Self {
        Self { sabotage, ..self }
    }

    /// What the founders run at first.
    pub fn release(self, release: Release) -> Self {
        Self { release, ..self }
    }

    /// Gives the cluster an object store that another has used, in place of a new one.
    pub fn objects(self, objects: SimObjects) -> Self {
        Self { objects: Some(objects), ..self }
    }

    /// Changes each node's settings, at each of its starts.
    pub fn configure(mut self, configure: impl Fn(Host, &mut Settings) + 'static) -> Self {
        self.configure.push(Box::new(configure));
        self
    }

    /// Starts the founders, without letting any time pass.
    pub fn boot(self) -> Simulation {
        logging::start();
        let mut random = StdRng::seed_from_u64(self.seed);
        let network = SimNetwork::new(random.random());
        let clients = Process::new(random.random());
        let founders = self.nodes;
        let objects = self.objects.clone().unwrap_or_else(|| SimObjects::new(self.seed));
        let mut sim =
            Simulation { setup: self, random, now: Duration::ZERO, network, objects, clients, sites: BTreeMap::new() };
        (0..founders).for_each(|_| _ = sim.add_node());
        sim
    }

    /// Starts the founders, and runs until they are a healthy cluster.
    pub fn start(self) -> Simulation {
        let mut sim = self.boot();
        sim.run_until_healthy();
        sim
    }

    /// As [`Setup::start`], and then creates a topic.
    #[track_caller]
    pub fn start_with_topic(self, name: &'static str, options: TopicOptions) -> (Simulation, Subject) {
        let mut sim = self.start();
        let topic = sim.create_topic(name, options);
        (sim, topic)
    }
}

/// A cluster, its clients, and the world around them.
pub struct Simulation {
    setup: Setup,
    random: StdRng,
    now: Duration,
    network: SimNetwork,
    objects: SimObjects,
    clients: Process,
    sites: BTreeMap<Host, Site>,
}

/// A machine, and the node that runs on it now.
struct Site {
    machine: Machine,
    run: Option<Run>,
    /// Why the last run ended, if that was its own decision.
    exit: Option<Result<(), String>>,
}

struct Run {
    process: Process,
    main: Task<Result<(), String>>,
    backend: Arc<OnceLock<Backend>>,
    terminate: Arc<Notify>,
    is_stopping: bool,
    release: Release,
}

/// Work that goes on inside the simulation.
pub struct Task<T>(JoinHandle<T>);

impl<T> Task<T> {
    /// Whether it has ended, or its node has.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn outcome(&mut self) -> T {
        (&mut self.0).now_or_never().expect("the task has ended").expect("the task's node was up until it ended")
    }
}

impl Simulation {
    /// A healthy cluster, as [`Setup::nodes`] describes it.
    pub fn with_nodes(nodes: u32) -> Self {
        Setup::nodes(nodes).start()
    }

    /// Starts a node with an empty disk on a new machine, and returns its label.
    pub fn add_node(&mut self) -> Host {
        let node = self.sites.len() as Host + 1;
        let mut machine = Machine::new(NodeLabel(node), self.random.random());
        machine.sabotage = self.setup.sabotage;
        machine.objects = self.objects.clone();
        self.sites.insert(node, Site { machine, run: None, exit: None });
        self.install(node, if node <= self.setup.nodes { self.setup.release } else { Release::New });
        self.start(node);
        node
    }

    /// Starts a node that is down. It begins to recover when time next passes.
    pub fn start(&mut self, node: Host) {
        assert!(!self.is_up(node), "node {node} is up already");
        tracing::info!(node, "starting");
        self.network.power_on(node);
        let release = self.release(node);
        let process = Process::new(self.random.random());
        let settings = self.settings(node);
        let now = self.now;
        let backend = Arc::default();
        let terminate = Arc::default();
        let site = self.site(node);
        let main = || serve(site.machine.boot_at(now), settings, Arc::clone(&backend), Arc::clone(&terminate));
        let main = Task(process.spawn(main));
        site.run = Some(Run { process, main, backend, terminate, is_stopping: false, release });
        site.exit = None;
    }

    /// Changes [`Setup::tick`], for a story whose exact moments are over.
    pub fn set_tick(&mut self, tick: Duration) {
        self.setup.tick = tick;
    }

    /// How much time has passed.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Lets time pass.
    pub fn run_for(&mut self, duration: Duration) {
        self.run_until_or(duration, |_| false);
    }

    /// Lets time pass until `goal` holds. Panics if it does not within [`PATIENCE`].
    #[track_caller]
    pub fn run_until(&mut self, what: &str, goal: impl FnMut(&Self) -> bool) {
        assert!(self.run_until_or(PATIENCE, goal), "waited in vain until {what}\n{}", self.describe());
    }

    /// Lets time pass until `goal` holds or `limit` is over, and says whether it holds.
    pub fn run_until_or(&mut self, limit: Duration, mut goal: impl FnMut(&Self) -> bool) -> bool {
        let deadline = self.now + limit;
        while !goal(self) {
            if self.now >= deadline {
                return false;
            }
            self.step();
        }
        true
    }

    /// Lets time pass until [`Simulation::is_healthy`].
    #[track_caller]
    pub fn run_until_healthy(&mut self) {
        self.run_until("the cluster was healthy", Self::is_healthy);
    }

    /// Starts work inside a node.
    pub fn spawn_on<F>(&self, node: Host, work: impl FnOnce(Backend) -> F) -> Task<F::Output>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let backend = self.backend(node).clone();
        Task(self.sites[&node].run.as_ref().expect("it has a broker").process.spawn(|| work(backend)))
    }

    /// Does work inside a node, and lets time pass until it is done.
    #[track_caller]
    pub fn on<F>(&mut self, node: Host, work: impl FnOnce(Backend) -> F) -> F::Output
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.wait(self.spawn_on(node, work))
    }

    /// Lets time pass until `task` is done.
    #[track_caller]
    pub fn wait<T>(&mut self, mut task: Task<T>) -> T {
        self.run_until("a task was done", |_| task.is_finished());
        task.outcome()
    }

    /// A hash of all that was sent and written so far. Runs that differ at all are all but sure to differ in it.
    pub fn digest(&self) -> u64 {
        let mut digest = FxHasher::default();
        (self.now, self.network.digest()).hash(&mut digest);
        for disk in self.sites.values().map(|site| &site.machine.disk) {
            (disk.counts().changes, disk.counts().written, disk.files()).hash(&mut digest);
        }
        digest.finish()
    }

    fn step(&mut self) {
        let now = self.now;
        let tick = self.setup.tick;
        self.network.deliver(now);
        logging::enter(now, CLIENTS);
        self.clients.run(tick).unwrap_or_else(|panic| panic!("at {now:?}, a client {panic}"));
        for node in 1..=self.sites.len() as Host {
            let site = self.site(node);
            let Some(run) = &mut site.run else { continue };
            logging::enter(now, node);
            let ran = run.process.run(tick);
            // A real node would have stopped with the power, so what it made of its dead disk does not count.
            if site.machine.disk.lost_power() {
                self.power_cut(node);
            } else if let Err(panic) = ran {
                panic!("at {now:?}, node {node} {panic}");
            } else if run.main.is_finished() {
                let exit = run.main.outcome();
                tracing::info!(node, ?exit, "exited");
                self.crash(node);
                self.site(node).exit = Some(exit);
            }
        }
        self.now += tick;
        logging::enter(self.now, CLIENTS);
    }

    fn site(&mut self, node: Host) -> &mut Site {
        self.sites.get_mut(&node).unwrap_or_else(|| panic!("there is no node {node}"))
    }

    fn settings(&self, node: Host) -> Settings {
        let peer_address = |node| format!("node{node}:{PEER_PORT}");
        let mut settings = Settings {
            node_id: NodeLabel(node),
            listen: client_address(node),
            peer_listen: peer_address(node),
            http_listen: None,
            kafka_listen: [("default".to_owned(), crate::kafka::address(node))].into(),
            peers: (1..=self.setup.nodes).map(|founder| (NodeLabel(founder), peer_address(founder))).collect(),
            store: StoreConfig::small(),
            ..Settings::default()
        };
        settings.broker.auto_create_topics = false;
        settings.security.insecure = true;
        self.setup.configure.iter().for_each(|configure| configure(node, &mut settings));
        settings
    }
}

fn client_address(node: Host) -> String {
    format!("node{node}:7400")
}

/// What `rangelog serve` does.
async fn serve(
    runtime: Runtime,
    settings: Settings,
    backend: Arc<OnceLock<Backend>>,
    terminate: Arc<Notify>,
) -> Result<(), String> {
    let node = Node::start(runtime.clone(), settings).await.map_err(|error| error.to_string())?;
    backend.get_or_init(|| node.backend().clone());
    tokio::select! {
        biased;
        why = runtime.failed() => return Err(why),
        () = terminate.notified() => node.shutdown().await,
    }
    Ok(())
}
