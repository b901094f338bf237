//! The console's files, which are served as they are written.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 17] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/assets/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/assets/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/assets/app.js", SCRIPT, include_str!("app.js")),
    ("/assets/parts.js", SCRIPT, include_str!("parts.js")),
    ("/assets/patch.js", SCRIPT, include_str!("patch.js")),
    ("/assets/plot.js", SCRIPT, include_str!("plot.js")),
    ("/assets/overview.js", SCRIPT, include_str!("overview.js")),
    ("/assets/topics.js", SCRIPT, include_str!("topics.js")),
    ("/assets/groups.js", SCRIPT, include_str!("groups.js")),
    ("/assets/records.js", SCRIPT, include_str!("records.js")),
    ("/assets/record.js", SCRIPT, include_str!("record.js")),
    ("/assets/listing.js", SCRIPT, include_str!("listing.js")),
    ("/assets/dialog.js", SCRIPT, include_str!("dialog.js")),
    ("/assets/changes.js", SCRIPT, include_str!("changes.js")),
    ("/assets/transactions.js", SCRIPT, include_str!("transactions.js")),
    ("/assets/mirrors.js", SCRIPT, include_str!("mirrors.js")),
];

/// The browser is to load nothing but those files, and to refuse every way of turning a string into markup or code.
pub(super) const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub(super) fn routes() -> Router {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(move || std::future::ready(([(CONTENT_TYPE, kind)], text))))
    })
}
