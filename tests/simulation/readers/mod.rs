//! What a node does for its readers when links are cut, memory is short, ranges are many, or strangers crowd it.

mod memory;
mod reach;
mod strangers;
mod times;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use hyper_util::rt::TokioIo;
use rangelog_tests::simulation::{CLIENTS, Simulation};
use tonic::transport::{Channel, Endpoint};

/// A channel to node 1 whose calls take this much before they are read, and the count of its connections.
fn channel(sim: &mut Simulation, window_bytes: u32) -> (Channel, Arc<AtomicUsize>) {
    let network = sim.network().interface(CLIENTS);
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = connections.clone();
    let connect = tower::service_fn(move |_| {
        counted.fetch_add(1, Relaxed);
        let network = network.clone();
        async move { network.connect("node1:7400").await.map(TokioIo::new) }
    });
    let endpoint = Endpoint::from_static("http://node").initial_stream_window_size(window_bytes);
    (sim.run(async move { endpoint.connect_with_connector_lazy(connect) }), connections)
}
