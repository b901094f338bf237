//! Kafka's protocol, translated onto the broker's operations. Any node answers any request, for any partition.
//!
//! `connection` frames and orders requests, `requests` lists those that are served, and each has a module with its
//! messages and its handler. A partition is a range, its leader is the primary, and leader epochs are always -1.
//! `elastic` shows the topics for which the first is not so.

mod brokers;
mod code;
mod configs;
mod connection;
mod elastic;
mod fetch;
mod groups;
mod metadata;
mod names;
mod offsets;
mod produce;
mod requests;
mod topics;
mod wire;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use rangelog_broker::{Broker, Session};
use rangelog_delivery::Delivery;
use rangelog_protocol::RangeId;
use rangelog_runtime::{Backoff, network::Listener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use self::connection::Limits;
pub use self::groups::GroupSettings;

/// Connections served at once, over all listeners. Further ones wait in the kernel's backlog.
const MAX_CONNECTIONS: u32 = 10_000;

/// What all of a node's connections share.
struct Frontend {
    broker: Broker,
    delivery: Delivery,
    groups: GroupSettings,
    limits: Limits,
    places: Arc<Semaphore>,
    draining: CancellationToken,
}

/// The request being handled, and the connection that it came by.
struct Call {
    frontend: Arc<Frontend>,
    /// The name of the listener, which decides the addresses that the client is given.
    listener: Arc<str>,
    client_address: SocketAddr,
    client_id: String,
    version: i16,
    session: Session,
    /// The first range that the last fetch had no room for. The next one starts there.
    passed_over: Option<RangeId>,
    /// The node's memory that the response takes up, until it has been sent.
    held: Option<OwnedSemaphorePermit>,
}

impl Call {
    fn broker(&self) -> &Broker {
        &self.frontend.broker
    }

    fn delivery(&self) -> &Delivery {
        &self.frontend.delivery
    }
}

/// A running Kafka server. Dropping this changes nothing.
pub struct Serving(Arc<Frontend>);

impl Serving {
    /// Takes no more connections or requests, and waits until the produces that were taken have been answered.
    pub async fn drain(self) {
        self.0.draining.cancel();
        _ = self.0.places.acquire_many(MAX_CONNECTIONS).await;
    }
}

/// Answers Kafka's protocol on each of the named `listeners`, until the broker's runtime stops.
pub fn serve(delivery: Delivery, groups: GroupSettings, listeners: Vec<(String, Box<dyn Listener>)>) -> Serving {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let (broker, draining) = (delivery.broker().clone(), CancellationToken::new());
    let frontend = Arc::new(Frontend { broker, delivery, groups, limits: Limits::default(), places, draining });
    for (name, listener) in listeners {
        let accepting = accept(frontend.clone(), name.into(), listener);
        let accepting = frontend.draining.clone().run_until_cancelled_owned(accepting);
        frontend.broker.runtime().spawn("Kafka listener", async move { _ = accepting.await });
    }
    Serving(frontend)
}

async fn accept(frontend: Arc<Frontend>, name: Arc<str>, listener: Box<dyn Listener>) {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
    while let Ok(place) = frontend.places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, client_address)) => {
                backoff.reset();
                let call = Call {
                    frontend: frontend.clone(),
                    listener: name.clone(),
                    client_address,
                    client_id: String::new(),
                    version: 0,
                    session: frontend.broker.session().resuming(),
                    passed_over: None,
                    held: None,
                };
                frontend.broker.runtime().spawn("Kafka connection", async move {
                    connection::serve(call, stream).await;
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a Kafka connection");
                backoff.wait().await;
            }
        }
    }
}
