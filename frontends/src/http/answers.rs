//! What the routes under `/api/` share: finding the node's operations, reading a body, and saying what went wrong.

use axum::{
    body::{Body, HttpBody},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use rangelog_access::Principal;
use rangelog_protocol::{Error, ErrorKind, Result, units::format_size};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Observed, Who};
use crate::{Backend, native::invalid};

/// The bodies of all the requests that a node is working on.
pub(super) const BODY_MEMORY: usize = 64 << 20;

pub(super) fn serving(node: &dyn Observed, who: Who) -> Result<(Backend, Principal)> {
    let unready = || node.readiness().err().unwrap_or(ErrorKind::Unavailable.error("this node is starting"));
    node.backend().zip(who.map(|who| who.0)).ok_or_else(unready)
}

/// Takes `memory` for each piece as it comes, so that a slow sender holds only what it has sent.
pub(super) async fn read_body(body: Body, limit: usize, memory: &Semaphore) -> Result<(Vec<u8>, SemaphorePermit<'_>)> {
    let too_large = || {
        Error::too_large(
            format!("a request has at most {}; send less at a time", format_size(limit as u64)),
            limit as u64,
        )
    };
    let take = |bytes: usize| {
        let crowded = |_| ErrorKind::Overloaded.error("this node is working on too many requests; try again");
        memory.try_acquire_many(bytes as u32).map_err(crowded)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let mut held = take(0)?;
    let mut bytes = Vec::new();
    let mut pieces = body.into_data_stream();
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| invalid(format!("the request was cut short: {error}")))?;
        if bytes.len() + piece.len() > limit {
            return Err(too_large());
        }
        held.merge(take(piece.len())?);
        bytes.extend_from_slice(&piece);
    }
    Ok((bytes, held))
}

pub(super) fn as_json(outcome: Result<Value>) -> Response {
    let (status, body) = match outcome {
        Ok(answer) => (StatusCode::OK, answer),
        Err(error) => (status(&error), json!({ "kind": error.kind().name(), "error": error.message() })),
    };
    (status, [(CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

fn status(error: &Error) -> StatusCode {
    use ErrorKind::*;
    match error.kind() {
        InvalidArgument | InvalidCursor | OffsetOutOfRange => StatusCode::BAD_REQUEST,
        UnknownTopic | UnknownRange | UnknownGroup | UnknownTransaction => StatusCode::NOT_FOUND,
        PermissionDenied | Unauthenticated => StatusCode::FORBIDDEN,
        TopicExists | Conflict | InvalidTransactionState => StatusCode::CONFLICT,
        RecordTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        OutOfSequence => StatusCode::UNPROCESSABLE_ENTITY,
        Unavailable | Overloaded => StatusCode::SERVICE_UNAVAILABLE,
        // Not 503, which proxies and libraries repeat by themselves.
        OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
        DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
