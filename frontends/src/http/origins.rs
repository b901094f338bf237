//! Keeps other sites' pages from acting as the user of a browser, and lets in those that the operator has named.
//!
//! A browser sends its saved login with any page's request, but it always says which site the page is from. Programs
//! say nothing of the kind, and are not in question here.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, Method, StatusCode, Uri,
        header::{
            ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
            ACCESS_CONTROL_EXPOSE_HEADERS, HOST, ORIGIN, VARY,
        },
    },
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{Audience, Observed, records};

/// Comes before the login, since a browser asks for leave without one.
pub(super) async fn guard(State(node): State<Arc<dyn Observed>>, request: Request, next: Next) -> Response {
    let origin = request
        .headers()
        .get(ORIGIN)
        .filter(|origin| node.origins().iter().any(|named| is_same(named, origin)))
        .cloned();
    // A named site may produce and consume. It gets no part of the console.
    if let Some(origin) = origin.clone().filter(|_| records::is_route(request.uri().path())) {
        let response = match *request.method() {
            Method::OPTIONS => StatusCode::NO_CONTENT.into_response(),
            _ => next.run(request).await,
        };
        let leave = [
            (ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
            (ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, Content-Type, Idempotency-Key"),
            (ACCESS_CONTROL_EXPOSE_HEADERS, "Rangelog-Cursor, Rangelog-At-End"),
            (VARY, "Origin"),
        ];
        return ([(ACCESS_CONTROL_ALLOW_ORIGIN, origin)], leave, response).into_response();
    }
    let trusts_name = origin.is_some() || node.audience() == Audience::Users;
    match refusal(request.headers(), trusts_name).filter(|_| !request.method().is_safe()) {
        Some(why) => (StatusCode::FORBIDDEN, why).into_response(),
        None => next.run(request).await,
    }
}

fn is_same(named: &str, origin: &HeaderValue) -> bool {
    named.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes())
}

/// Why a change is refused. Any site can point a name of its own at a node, and its pages then pass for the node's. It
/// would get no saved login that way, so the name matters only where there are none.
fn refusal(headers: &HeaderMap, trusts_name: bool) -> Option<&'static str> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let origin =
        text(ORIGIN.as_str()).map(|origin| origin.parse::<Uri>().ok().and_then(|uri| uri.authority().cloned()));
    let is_own = match (text("sec-fetch-site"), &origin) {
        (Some(site), _) => site == "same-origin",
        // Browsers leave that header out in the clear, except on loopback.
        (None, Some(origin)) => origin.as_ref().is_some_and(|origin| text(HOST.as_str()) == Some(origin.as_str())),
        (None, None) => return None,
    };
    let is_no_sites = |host: &str| !host.contains('.') || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if !is_own {
        Some("a page of another site may change nothing here; to let it produce, add its origin to http_origins\n")
    } else if !trusts_name && !origin.flatten().is_some_and(|origin| is_no_sites(origin.host())) {
        Some(
            "this node has no logins, so a browser changes nothing under this name; \
             add the page's origin to http_origins\n",
        )
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_programs_and_the_nodes_own_pages_may_make_a_change() {
        for (host, origin, site, [without_logins, with_logins]) in [
            ("node.example:7402", None, None, [true, true]),
            ("127.0.0.1:7402", Some("http://127.0.0.1:7402"), Some("same-origin"), [true, true]),
            ("node1:7402", Some("http://node1:7402"), None, [true, true]),
            ("node.example:7402", Some("http://node.example:7402"), None, [false, true]),
            ("127.0.0.1:7402", Some("http://127.0.0.1:8000"), Some("same-site"), [false, false]),
            ("node1:7402", Some("http://node1:8000"), None, [false, false]),
            ("node1:7402", Some("null"), None, [false, false]),
            ("node1:7402", None, Some("cross-site"), [false, false]),
        ] {
            let given = [("host", Some(host)), ("origin", origin), ("sec-fetch-site", site)].into_iter();
            let headers =
                given.filter_map(|(name, value)| Some((name.parse().unwrap(), value?.parse().unwrap()))).collect();
            assert_eq!(
                [false, true].map(|it| refusal(&headers, it).is_none()),
                [without_logins, with_logins],
                "{origin:?}"
            );
        }
    }
}
