//! The real client inside a simulation, and the few things that most stories ask of it.

use std::time::Duration;

use rand::RngExt;
use rangelog_client::{Client, Result, TopicOptions};
use rangelog_runtime::simulation::EPOCH_MS;

use super::{CLIENTS, Host, PATIENCE, Simulation, Task, client_address};
use crate::{
    checker::Violations,
    workload::{Load, Subject, Witness, Workload, Writer, audit},
};

/// Long enough for any failover, and short enough for a story to wait for a refusal.
pub(super) const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

impl Simulation {
    /// A new client that knows only these nodes. Use it in [`Simulation::spawn`] or [`Simulation::run`].
    pub fn client_of(&mut self, nodes: &[Host], timeout: Duration) -> Client {
        let network = self.network.interface(CLIENTS);
        let connect = move |address: String| {
            let network = network.clone();
            async move { network.connect(&address).await }
        };
        let builder = Client::builder(nodes.iter().copied().map(client_address)).connector(connect);
        let builder = builder.timeout(timeout).seed(self.random.random());
        self.clients.enter(|| builder.build()).expect("simulated addresses are valid")
    }

    /// A new client of all nodes.
    pub fn client(&mut self) -> Client {
        self.client_of(&Vec::from_iter(self.nodes()), CLIENT_TIMEOUT)
    }

    /// Starts work on the clients' machine.
    pub fn spawn<F: Future<Output: Send + 'static> + Send + 'static>(&self, work: F) -> Task<F::Output> {
        Task(self.clients.spawn(|| work))
    }

    /// Does work on the clients' machine, and lets time pass until it is done.
    #[track_caller]
    pub fn run<F: Future<Output: Send + 'static> + Send + 'static>(&mut self, work: F) -> F::Output {
        self.wait(self.spawn(work))
    }

    /// As [`Simulation::run`], with a new client of all nodes.
    #[track_caller]
    pub fn ask<F: Future<Output: Send + 'static> + Send + 'static>(
        &mut self,
        work: impl FnOnce(Client) -> F,
    ) -> F::Output {
        let client = self.client();
        self.run(work(client))
    }

    /// Creates a topic, and lets time pass until each node that can knows of it.
    #[track_caller]
    pub fn create_topic(&mut self, name: &'static str, options: TopicOptions) -> Subject {
        let topic = self.ask(|client| async move { client.create_topic(name, options).await }).expect("a new topic");
        let knows = |sim: &Self, node| sim.backend(node).cluster.metadata().topic(name).is_some();
        self.run_until_or(CLIENT_TIMEOUT, |sim| sim.nodes().all(|node| !sim.is_serving(node) || knows(sim, node)));
        Subject::new(name, topic.ranges, EPOCH_MS + self.now.as_millis() as i64)
    }

    /// A new client of these nodes, whose doings enter the subject's history.
    pub fn witness(&mut self, subject: &Subject, nodes: &[Host]) -> Witness {
        subject.through(self.client_of(nodes, CLIENT_TIMEOUT))
    }

    /// A producer that is already connected to one node, for a story that is about to get in its way.
    #[track_caller]
    pub fn writer(&mut self, subject: &Subject, node: Host, timeout: Duration) -> Writer {
        let witness = subject.through(self.client_of(&[node], timeout));
        let writer = self.run(async move { witness.writer().await }).expect("the node is well");
        self.run_for(Duration::from_millis(50));
        writer
    }

    /// Starts to produce a small record. The outcome is its offset.
    pub fn spawn_send(&self, mut writer: Writer, range: u32) -> Task<Result<u64>> {
        self.spawn(async move { writer.send(range, 0).await.await })
    }

    /// Starts to produce `records` records of `bytes` each, one after another. The outcome is the last one's offset.
    pub fn spawn_produce(&self, witness: Witness, range: u32, records: usize, bytes: usize) -> Task<Result<u64>> {
        self.spawn(async move {
            let mut writer = witness.writer().await?;
            for _ in 1..records {
                writer.send(range, bytes).await.await?;
            }
            writer.send(range, bytes).await.await
        })
    }

    /// Produces a small record through any node, and returns its offset.
    pub fn produce(&mut self, subject: &Subject, range: u32) -> Result<u64> {
        self.produce_through(&Vec::from_iter(self.nodes()), subject, range)
    }

    /// Produces a small record through these nodes, and returns its offset.
    pub fn produce_through(&mut self, nodes: &[Host], subject: &Subject, range: u32) -> Result<u64> {
        let witness = self.witness(subject, nodes);
        self.wait(self.spawn_produce(witness, range, 1, 0))
    }

    /// Produces `kib` KiB through any node, in records of 8 KiB, and returns the last one's offset.
    pub fn fill(&mut self, subject: &Subject, range: u32, kib: usize) -> Result<u64> {
        let witness = subject.through(self.client());
        self.wait(self.spawn_produce(witness, range, kib.div_ceil(8), 8 << 10))
    }

    /// Reads all of a range through any node, and returns its end.
    pub fn read(&mut self, subject: &Subject, range: u32) -> Result<u64> {
        self.read_through(&Vec::from_iter(self.nodes()), subject, range)
    }

    /// Reads all of a range through these nodes, and returns its end.
    pub fn read_through(&mut self, nodes: &[Host], subject: &Subject, range: u32) -> Result<u64> {
        let witness = self.witness(subject, nodes);
        let start = subject.history.trimmed(range);
        self.run(async move { witness.read(range, start, usize::MAX, 1 << 20).await })
    }

    /// Starts producers and readers, through all nodes and through each one. Those of one node give up sooner.
    pub fn start_workload(&mut self, subject: &Subject, load: &Load) -> Workload {
        let mut clients = vec![self.client()];
        for node in self.nodes() {
            let timeout = self.random.random_range(CLIENT_TIMEOUT / 20..CLIENT_TIMEOUT / 2);
            clients.push(self.client_of(&[node], timeout));
        }
        self.clients.enter(|| Workload::start(subject, clients, load))
    }

    /// Stops a workload, and judges its history without asking for progress.
    pub fn stop_workload(&mut self, mut workload: Workload) -> Result<(), Violations> {
        self.run(async move { workload.stop().await })
    }

    /// Writes to each range, reads all of it through each node that is up, and judges the subject's whole history.
    pub fn audit(&mut self, subject: &Subject) -> Result<(), Violations> {
        let up: Vec<Host> = self.nodes().filter(|node| self.is_up(*node)).collect();
        let mut witnesses = vec![self.witness(subject, &up)];
        witnesses.extend(up.iter().map(|node| self.witness(subject, &[*node])));
        self.run(async move { audit(&witnesses, PATIENCE / 2).await })
    }
}
