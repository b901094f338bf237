//! Lets a request in, by HTTP's Basic or Bearer scheme or by a certificate. Each request logs in, so there are no sessions.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        StatusCode,
        header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use rangelog_access::Principal;
use rangelog_protocol::{ErrorKind, Result, address::is_loopback};
use rangelog_runtime::network::Certificate;

use super::Observed;

/// For orchestrators, which have no password and must get their answer from a crowded node too.
const PUBLIC: [&str; 2] = ["/healthz", "/readyz"];

/// Whom a node serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// Anyone, but it listens only on loopback.
    ThisMachine,
    /// Anyone who can reach it.
    Anyone,
    /// Only users.
    Users,
}

/// The connection that a request came by. Each has one among its extensions.
#[derive(Clone)]
pub(super) struct Caller {
    pub from: SocketAddr,
    pub certificate: Certificate,
    pub is_refused: bool,
}

/// Adds the [`Principal`] to a request's extensions. There is none while an open node has no operations.
pub(super) async fn admit(State(node): State<Arc<dyn Observed>>, mut request: Request, next: Next) -> Response {
    if PUBLIC.contains(&request.uri().path()) {
        return next.run(request).await;
    }
    // A web page can point its own site's name at 127.0.0.1, and the browser would then let it read the answers.
    let host = request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default());
    if node.audience() == Audience::ThisMachine
        && host.is_some_and(|it| !is_loopback(it) && !is_loopback(&format!("{it}:80")))
    {
        let why = "this node has no logins, and so answers only as localhost; start it with --auth or --insecure\n";
        return (StatusCode::FORBIDDEN, why).into_response();
    }
    let caller = request.extensions().get().expect("the server names each request's caller");
    match principal(&*node, caller, request.headers().get(AUTHORIZATION).map(AsRef::as_ref)).await {
        Ok(who) => {
            who.map(|who| request.extensions_mut().insert(who));
            next.run(request).await
        }
        // On a challenge, a browser keeps the answer from the page and prompts the user, with no word of why.
        Err(error) if error.kind() == ErrorKind::Unauthenticated && is_from_logged_in_page(&request) => {
            (StatusCode::UNAUTHORIZED, format!("{error}\n")).into_response()
        }
        Err(error) if error.kind() == ErrorKind::Unauthenticated => {
            let challenge = [(WWW_AUTHENTICATE, r#"Basic realm="Rangelog", charset="UTF-8""#)];
            (StatusCode::UNAUTHORIZED, challenge, format!("{error}\n")).into_response()
        }
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")).into_response(),
    }
}

fn is_from_logged_in_page(request: &Request) -> bool {
    request.headers().contains_key("x-requested-with") && request.headers().contains_key(AUTHORIZATION)
}

async fn principal(node: &dyn Observed, caller: &Caller, header: Option<&[u8]>) -> Result<Option<Principal>> {
    if caller.is_refused {
        return Err(ErrorKind::Overloaded.error("this node has too many HTTP connections; try again"));
    }
    match node.authenticator() {
        Some(authenticator) => authenticator.log_in_by_header(caller.from, header, &caller.certificate).await.map(Some),
        None if node.audience() != Audience::Users => Ok(None),
        None => Err(ErrorKind::Unavailable.error("this node is starting or stopping, and cannot check a login")),
    }
}
