//! Subscribers inside a simulation.

use rand::RngExt;

use super::{PATIENCE, Simulation, clients::CLIENT_TIMEOUT};
use crate::{
    checker::Violations,
    workload::{Consumers, Subject},
};

impl Simulation {
    /// Starts a lone subscriber, and a group with two members that know all nodes and one that knows only one.
    pub fn start_consumers(&mut self, subject: &Subject) -> Consumers {
        let node = self.random.random_range(self.nodes());
        let seed = self.random.random();
        // Each begins at another node.
        let backwards = Vec::from_iter(self.nodes().rev());
        let clients = vec![
            self.client(),
            self.client_of(&backwards, CLIENT_TIMEOUT),
            self.client_of(&[node], CLIENT_TIMEOUT / 4),
        ];
        self.clients.enter(|| Consumers::start(subject, clients, seed))
    }

    /// Stops them and judges what they were handed. In a cluster that `has_healed`, they must first get every record.
    pub fn stop_consumers(&mut self, consumers: Consumers, has_healed: bool) -> Result<usize, Violations> {
        self.run(async move { if has_healed { consumers.finish(PATIENCE / 2).await } else { consumers.stop().await } })
    }
}
