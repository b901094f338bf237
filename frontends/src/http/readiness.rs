//! `/readyz`, and its stricter form `/readyz?caught-up`, which a rolling update waits for before it stops the next node.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::{
    http::{StatusCode, Uri},
    routing::{MethodRouter, get},
};
use rangelog_protocol::{ErrorKind, Result};

use super::Observed;
use crate::Backend;

pub(super) fn route(node: Arc<dyn Observed>) -> MethodRouter {
    let has_caught_up = Arc::new(AtomicBool::new(false));
    get(async move |uri: Uri| {
        let is_strict =
            form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).any(|it| it.0 == "caught-up");
        match node.readiness().and_then(|()| if is_strict { caught_up(&*node, &has_caught_up) } else { Ok(()) }) {
            Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
        }
    })
}

/// Whether nothing has been under-replicated at some moment since this node started.
///
/// The same probe decides where clients are sent, so it must not fail on every node at once. Therefore a node that has
/// passed goes on passing, and so does the live node that has been up longest. In a rolling update that is never the
/// one that has just been restarted.
fn caught_up(node: &dyn Observed, has_caught_up: &AtomicBool) -> Result<()> {
    let may_pass = || {
        let Some(Backend { cluster, .. }) = node.backend() else { return false };
        let metadata = cluster.metadata();
        metadata.is_longest_present(cluster.me()) || metadata.under_replicated() == 0
    };
    if !has_caught_up.load(Ordering::Relaxed) && !may_pass() {
        let why = "this node serves, but the cluster has been under-replicated since it started; stop no other node";
        return Err(ErrorKind::Unavailable.error(why));
    }
    has_caught_up.store(true, Ordering::Relaxed);
    Ok(())
}
