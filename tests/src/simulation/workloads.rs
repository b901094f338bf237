//! Starts and stops the workloads that have checkers of their own: subscribers, a queue's workers, an elastic topic's
//! producers and readers, a compacted topic's, Kafka's clients, and transactions.

use hyper_util::rt::TokioIo;
use rand::RngExt;
use rangelog_client::{Client, TopicOptions};
use rangelog_protocol::api::log_client::LogClient;
use tonic::transport::{Channel, Endpoint};

use super::{CLIENTS, Host, PATIENCE, Simulation, client_address, clients::CLIENT_TIMEOUT};
use crate::{
    checker::Violations,
    compacted::Compacted,
    kafka::{self, KafkaClients},
    keyed::Keyed,
    transactional::Transactional,
    workers::Workers,
    workload::{Consumers, Subject},
};

impl Simulation {
    /// The generated stub for one node, as a program in any language would have it.
    pub fn stub(&self, node: Host) -> LogClient<Channel> {
        let network = self.network.interface(CLIENTS);
        let connect = tower::service_fn(move |_| {
            let network = network.clone();
            async move { network.connect(&client_address(node)).await.map(TokioIo::new) }
        });
        let endpoint = Endpoint::from_static("http://node").connect_timeout(CLIENT_TIMEOUT / 10);
        LogClient::new(self.clients.enter(|| endpoint.connect_with_connector_lazy(connect)))
    }

    /// Starts a lone subscriber, and a group with two members that know all nodes and one that knows only one.
    pub fn start_consumers(&mut self, subject: &Subject) -> Consumers {
        let (clients, seed) = self.three_clients_and_a_seed();
        self.clients.enter(|| Consumers::start(subject, clients, seed))
    }

    /// Judges what the subscribers were handed. In a cluster that `has_healed`, they must first get every record.
    pub fn stop_consumers(&mut self, consumers: Consumers, has_healed: bool) -> Result<usize, Violations> {
        self.run(consumers.stop(has_healed.then_some(PATIENCE / 2)))
    }

    /// Starts two workers that know all nodes, and two that each know one and so keep asking it while it is cut off.
    pub fn start_workers(&mut self, replicas: u32) -> Workers {
        let mut clients = self.two_clients_of_all();
        for _ in 0..2 {
            let node = self.random.random_range(self.nodes());
            clients.push(self.client_of(&[node], CLIENT_TIMEOUT / 4));
        }
        let seed = self.random.random();
        self.run(Workers::start(clients, replicas, seed)).expect("the cluster is healthy")
    }

    /// Judges what the workers were handed. In a cluster that `has_healed`, they must first drain the queue.
    pub fn stop_workers(&mut self, workers: Workers, has_healed: bool) -> Result<usize, String> {
        self.run(workers.stop(has_healed.then_some(PATIENCE / 2)))
    }

    /// Starts an elastic topic's producers and readers, on two clients that know all nodes and one that knows only one.
    pub fn start_keyed(&mut self, replicas: u32) -> Keyed {
        let (clients, seed) = self.three_clients_and_a_seed();
        let stubs = self.nodes().map(|node| self.stub(node)).collect();
        let starting = Keyed::start(clients, stubs, self.network.interface(CLIENTS), replicas, seed);
        self.run(starting).expect("the cluster is healthy")
    }

    /// Judges what was read of the elastic topic. In a cluster that `has_healed`, each reader must first get all of it.
    pub fn stop_keyed(&mut self, keyed: Keyed, has_healed: bool) -> Result<usize, String> {
        self.run(keyed.stop(has_healed.then_some(PATIENCE / 2)))
    }

    /// Starts a compacted topic's producers and readers, native and Kafka's.
    pub fn start_compacted(&mut self, replicas: u32) -> Compacted {
        let (clients, seed) = self.three_clients_and_a_seed();
        let starting = Compacted::start(clients, self.network.interface(CLIENTS), *self.nodes().end(), replicas, seed);
        self.run(starting).expect("the cluster is healthy")
    }

    /// Judges the tables that were built from the compacted topic. A cluster that `has_healed` must first clean all of it.
    pub fn stop_compacted(&mut self, compacted: Compacted, has_healed: bool) -> Result<usize, String> {
        self.run(compacted.stop(has_healed.then_some(PATIENCE / 2)))
    }

    /// Creates a topic whose segments roll every few seconds, and starts Kafka's clients on it, through all nodes.
    pub fn start_kafka(&mut self, replicas: u32) -> KafkaClients {
        let options = TopicOptions::new().ranges(kafka::PARTITIONS as u32).replicas(replicas);
        self.create_topic(kafka::TOPIC, options.set("segment.ms", "3s").set("retention.ms", "-1"));
        let seed = self.random.random();
        self.clients.enter(|| KafkaClients::start(self.network.interface(CLIENTS), *self.nodes().end(), seed))
    }

    /// Stops Kafka's clients in a healed cluster. Gives the count of acknowledged records, or a broken promise.
    pub fn stop_kafka(&mut self, clients: KafkaClients) -> Result<u64, String> {
        self.run(clients.finish(PATIENCE / 2))
    }

    /// Starts Kafka's transactional producers, and readers of what they commit, native and Kafka's.
    pub fn start_transactional(&mut self, replicas: u32) -> Transactional {
        let (clients, seed) = self.three_clients_and_a_seed();
        let network = self.network.interface(CLIENTS);
        let starting = Transactional::start(clients, network, *self.nodes().end(), replicas, seed);
        self.run(starting).expect("the cluster is healthy")
    }

    /// Judges what was read of the transactions, in a healed cluster. Gives the count of commits, or a broken promise.
    pub fn stop_transactional(&mut self, transactional: Transactional) -> Result<usize, String> {
        self.run(transactional.stop(PATIENCE / 2))
    }

    /// Two clients of all nodes. The second has them in reverse order, so that each begins at another node.
    fn two_clients_of_all(&mut self) -> Vec<Client> {
        let backwards = Vec::from_iter(self.nodes().rev());
        vec![self.client(), self.client_of(&backwards, CLIENT_TIMEOUT)]
    }

    /// Two clients of all nodes and one of a single node, and a seed for the workload that uses them.
    fn three_clients_and_a_seed(&mut self) -> (Vec<Client>, u64) {
        let node = self.random.random_range(self.nodes());
        let seed = self.random.random();
        let mut clients = self.two_clients_of_all();
        clients.push(self.client_of(&[node], CLIENT_TIMEOUT / 4));
        (clients, seed)
    }
}
