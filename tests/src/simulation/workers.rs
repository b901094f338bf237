//! A queue's workers inside a simulation.

use rand::RngExt;

use super::{PATIENCE, Simulation, clients::CLIENT_TIMEOUT};
use crate::workers::Workers;

impl Simulation {
    /// Starts two workers that know all nodes, and two that each know one and so keep asking it while it is cut off.
    pub fn start_workers(&mut self, replicas: u32) -> Workers {
        let backwards = Vec::from_iter(self.nodes().rev());
        let mut clients = vec![self.client(), self.client_of(&backwards, CLIENT_TIMEOUT)];
        for _ in 0..2 {
            let node = self.random.random_range(self.nodes());
            clients.push(self.client_of(&[node], CLIENT_TIMEOUT / 4));
        }
        let seed = self.random.random();
        self.run(Workers::start(clients, replicas, seed)).expect("the cluster is healthy")
    }

    /// Stops them and judges what they were handed. In a cluster that `has_healed`, they must first drain the queue.
    pub fn stop_workers(&mut self, workers: Workers, has_healed: bool) -> Result<usize, String> {
        self.run(async move { if has_healed { workers.finish(PATIENCE / 2).await } else { workers.stop().await } })
    }
}
