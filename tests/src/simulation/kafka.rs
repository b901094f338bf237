//! Kafka's clients inside a simulation.

use rand::RngExt;
use rangelog_client::TopicOptions;

use super::{PATIENCE, Simulation, network::CLIENTS};
use crate::kafka::{KafkaClients, PARTITIONS, TOPIC};

impl Simulation {
    /// Creates their topic, whose segments roll every few seconds, and starts them on all nodes.
    pub fn start_kafka(&mut self, replicas: u32) -> KafkaClients {
        let options = TopicOptions::new().ranges(PARTITIONS as u32).replicas(replicas);
        self.create_topic(TOPIC, options.set("segment.ms", "3s").set("retention.ms", "-1"));
        let seed = self.random.random();
        self.clients.enter(|| KafkaClients::start(self.network.interface(CLIENTS), *self.nodes().end(), seed))
    }

    /// Stops them in a cluster that has healed. Gives the number of acknowledged records, or a broken promise.
    pub fn stop_kafka(&mut self, clients: KafkaClients) -> Result<u64, String> {
        self.run(clients.finish(PATIENCE / 2))
    }
}
