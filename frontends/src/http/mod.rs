//! What orchestrators, monitoring and people ask of a node: `/healthz`, `/readyz`, `/metrics`, the console, and
//! records.
//!
//! Only `api` and `records` need the cluster, so the rest answers while the node recovers or is cut off.

mod answers;
mod api;
mod catalog;
mod console;
mod gauges;
mod history;
mod login;
mod origins;
mod query;
mod readiness;
mod recorder;
mod records;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    middleware::{from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::get,
};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rangelog_access::{Authenticator, Principal};
use rangelog_protocol::{NodeLabel, Result};
use rangelog_runtime::{Accepted, Acceptor, Runtime, network::Listener};
use tokio::time::timeout;
use tower::Layer;

pub use self::login::Audience;
use self::login::Caller;
use crate::Backend;

/// Connections served at once.
const MAX_CONNECTIONS: u32 = 256;
/// The longest request head.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a connection may stay open without sending a whole request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay open at all, so that a client that never reads its answer does not keep a slot.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

const ROUTES: &str = "/         the console\n\
                      /healthz  whether the process lives\n\
                      /readyz   whether the node can serve, or why not\n\
                      /metrics  metrics, for Prometheus\n\
                      /api/topics/NAME/records  POST to produce, GET to consume\n";

/// The node that is reported on. HTTP is served before the rest of it has started.
pub trait Observed: Send + Sync + 'static {
    /// Whether the node can serve, or why not.
    fn readiness(&self) -> Result<()>;

    /// The node's operations, while it has any.
    fn backend(&self) -> Option<Backend>;

    /// What checks logins, while the node has operations.
    fn authenticator(&self) -> Option<Authenticator>;

    /// Whom the node serves.
    fn audience(&self) -> Audience;

    /// The sites whose pages may produce and consume, each like `https://app.example`.
    fn origins(&self) -> &[String];
}

/// Answers HTTP on `listener` until the runtime stops.
///
/// This installs the process's metrics recorder, and a metric made before that records nothing: call it first.
pub fn serve(runtime: &Runtime, listener: Box<dyn Listener>, node: impl Observed) {
    recorder::start(runtime);
    let node: Arc<dyn Observed> = Arc::new(node);
    let label = runtime.label();
    let scraped = node.clone();
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", readiness::route(node.clone()))
        .route("/metrics", get(move |who: Who| metrics(label, scraped, who)))
        .merge(console::routes())
        .merge(api::routes(node.clone(), history::start(runtime, node.clone())))
        .merge(records::routes(node.clone()))
        .fallback(async || (StatusCode::NOT_FOUND, format!("no such page; this node has:\n{ROUTES}")))
        .layer(from_fn_with_state(node.clone(), login::admit))
        .layer(from_fn_with_state(node, origins::guard))
        .layer(map_response(confined));
    Acceptor::new(runtime, "HTTP", MAX_CONNECTIONS).serve(listener, move |accepted| answer(accepted, routes.clone()));
}

/// What [`login::admit`] found.
type Who = Option<Extension<Principal>>;

/// Answers hold what clients wrote, so a browser must neither take one for a page nor keep it.
async fn confined(response: Response) -> impl IntoResponse {
    let headers =
        [(CONTENT_SECURITY_POLICY, console::POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    (headers, response)
}

async fn metrics(label: NodeLabel, node: Arc<dyn Observed>, who: Who) -> Response {
    let gauges = gauges::render(label, node.readiness().is_ok(), node.backend().as_ref().zip(who.as_deref())).await;
    match recorder::render().map(|text| text + &gauges) {
        Some(text) => ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        None => {
            (StatusCode::NOT_FOUND, "the program that runs this node collects its metrics itself\n").into_response()
        }
    }
}

/// Answers one request. Probes and scrapes are seconds apart, so a connection kept alive would only hold a slot.
async fn answer(Accepted { stream, from, certificate, is_refused }: Accepted, routes: Router) {
    let routes = Extension(Caller { from, certificate, is_refused }).layer(routes);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    if let Ok(Err(error)) = timeout(CONNECTION_TIMEOUT, connection).await {
        tracing::debug!(%error, "an HTTP connection failed");
    }
}
