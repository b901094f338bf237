//! HTTP/2 for the gRPC services. Every connection and call is a task of the runtime, and so ends with the node.

use std::{net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use hyper::{Request, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rangelog_runtime::{
    Backoff, Runtime,
    network::{Listener, Stream},
};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::budget::{self, Budget};

/// Connections served at once. Further ones wait in the kernel's backlog.
const MAX_CONNECTIONS: u32 = 10_000;
/// Calls at once on one connection. A client queues further ones.
const MAX_STREAMS: u32 = 1024;

/// What a call, and a connection, may have sent that has not been looked at. The second is several times the first,
/// so that a call that is made to wait does not stop the others.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 256 << 10;

/// A client that has been silent this long is pinged, and has as long again to answer.
const PING_AFTER: Duration = Duration::from_secs(30);

/// Where a request came from. Each has one among its extensions.
#[derive(Clone, Copy)]
pub(super) struct Caller(pub SocketAddr);

/// A running gRPC server. Dropping this changes nothing.
pub struct Serving {
    draining: CancellationToken,
    places: Arc<Semaphore>,
}

impl Serving {
    /// Takes no more connections or requests, and waits until those that were taken have been answered.
    pub async fn drain(self) {
        self.draining.cancel();
        _ = self.places.acquire_many(MAX_CONNECTIONS).await;
    }
}

pub(super) fn start(
    runtime: &Runtime,
    listener: Box<dyn Listener>,
    routes: Routes,
    draining: CancellationToken,
) -> Serving {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accepting = accept(runtime.clone(), listener, routes, places.clone(), draining.clone());
    let accepting = draining.clone().run_until_cancelled_owned(accepting);
    runtime.spawn("gRPC listener", async move { _ = accepting.await });
    Serving { draining, places }
}

async fn accept(
    runtime: Runtime,
    listener: Box<dyn Listener>,
    routes: Routes,
    places: Arc<Semaphore>,
    draining: CancellationToken,
) {
    let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
    let requests = Budget::new(budget::REQUEST_BYTES);
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, from)) => {
                backoff.reset();
                let answering = answer(
                    runtime.clone(),
                    stream,
                    Caller(from),
                    routes.clone(),
                    requests.clone(),
                    draining.child_token(),
                );
                runtime.spawn("gRPC connection", async move {
                    _ = answering.await.inspect_err(|error| tracing::debug!(%error, "a gRPC connection failed"));
                    drop(place);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a gRPC connection");
                backoff.wait().await;
            }
        }
    }
}

async fn answer(
    runtime: Runtime,
    stream: Stream,
    caller: Caller,
    routes: Routes,
    requests: Budget,
    draining: CancellationToken,
) -> hyper::Result<()> {
    let responses = Budget::new(budget::RESPONSE_BYTES);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller);
        budget::call(routes.clone(), request, requests.clone(), responses.clone())
    });
    let connection = http2::Builder::new(Calls(runtime))
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_AFTER)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection);
    if let Some(ended) = draining.run_until_cancelled(connection.as_mut()).await {
        return ended;
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}

#[derive(Clone)]
struct Calls(Runtime);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Calls {
    fn execute(&self, call: F) {
        self.0.spawn("gRPC call", call);
    }
}
