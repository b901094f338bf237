//! Produce and consume, for `curl`, webhooks and browsers. Records are the JSON lines of `rangelog produce` and
//! `consume`, and take the same way as those of gRPC.

mod consume;
mod produce;
mod retries;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Path, Request},
    http::Uri,
    routing::get,
};
pub(super) use consume::{Collected, Limits, Search, collect};
pub(super) use produce::{await_quota, sequence_for, store};
use tokio::sync::Semaphore;

use super::{
    Observed, Who,
    answers::{BODY_MEMORY, as_json, serving},
    query::Query,
};

/// Reads that may be waiting for records. The other connections stay free for the console and for scrapes.
const WAITING_READS: usize = 128;
/// Answers that are being put together, before the node's memory for readers is charged for them.
const ANSWERS_AT_ONCE: usize = 8;

struct Records {
    node: Arc<dyn Observed>,
    bodies: Semaphore,
    waits: Semaphore,
    answers: Semaphore,
}

pub(super) fn routes(node: Arc<dyn Observed>) -> Router {
    let [bodies, waits, answers] = [BODY_MEMORY, WAITING_READS, ANSWERS_AT_ONCE].map(Semaphore::new);
    let reader = Arc::new(Records { node, bodies, waits, answers });
    let writer = reader.clone();
    let query = |uri: &Uri| Query::parse_strictly(uri.query().unwrap_or_default().as_bytes());
    let read = move |Path(topic): Path<String>, who: Who, uri: Uri| async move {
        let answer = async { reader.consume(serving(&*reader.node, who)?, topic, &query(&uri)).await };
        answer.await.unwrap_or_else(|error| as_json(Err(error)))
    };
    let write = move |Path(topic): Path<String>, who: Who, request: Request| async move {
        let query = query(request.uri());
        as_json(async { writer.produce(serving(&*writer.node, who)?, topic, &query, request).await }.await)
    };
    Router::new().route("/api/topics/{topic}/records", get(read).post(write))
}

pub(super) fn is_route(path: &str) -> bool {
    matches!(Vec::from_iter(path.split('/'))[..], ["", "api", "topics", _, "records"])
}
