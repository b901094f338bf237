//! An elastic topic's producers and readers inside a simulation.

use hyper_util::rt::TokioIo;
use rand::RngExt;
use rangelog_protocol::api::log_client::LogClient;
use tonic::transport::{Channel, Endpoint};

use super::{
    PATIENCE, Simulation, client_address,
    clients::CLIENT_TIMEOUT,
    network::{CLIENTS, Host},
};
use crate::keyed::Keyed;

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

    /// Starts them on two clients that know all nodes, and one that knows only one.
    pub fn start_keyed(&mut self, replicas: u32) -> Keyed {
        let node = self.random.random_range(self.nodes());
        let seed = self.random.random();
        let backwards = Vec::from_iter(self.nodes().rev());
        let clients = vec![
            self.client(),
            self.client_of(&backwards, CLIENT_TIMEOUT),
            self.client_of(&[node], CLIENT_TIMEOUT / 4),
        ];
        let stubs = self.nodes().map(|node| self.stub(node)).collect();
        self.run(Keyed::start(clients, stubs, self.network.interface(CLIENTS), replicas, seed))
            .expect("the cluster is healthy")
    }

    /// Stops them and judges what was read. In a cluster that `has_healed`, every reader must first get every record.
    pub fn stop_keyed(&mut self, keyed: Keyed, has_healed: bool) -> Result<usize, String> {
        self.run(keyed.stop(has_healed.then_some(PATIENCE / 2)))
    }
}
