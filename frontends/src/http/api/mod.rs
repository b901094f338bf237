//! All of the dashboard's data, as JSON. It changes nothing, and every answer is bounded.
//!
//! Names travel in the query and not in the path, because a group may be called anything, `..` included.

mod cluster;
mod groups;
mod query;
mod records;
mod topics;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use rangelog_access::{Need, Principal, ReadTurn};
use rangelog_protocol::{
    Error, ErrorKind, Result,
    access::Permission::{Describe, Read},
};
use serde_json::{Value, json};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use self::query::Query;
use super::{Observed, Who, history::History};

/// Answers that are being made at once. One may hold an inflated batch, so this bounds their memory.
const AT_ONCE: usize = 4;
/// How long an answer may take, with its wait for a turn.
const PATIENCE: Duration = Duration::from_secs(8);
/// How long a page of records waits for its user's quota. A page that takes much longer is shown as out of date.
const THROTTLED_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Route {
    Cluster,
    History,
    Topics,
    Topic,
    Records,
    Groups,
    Group,
}

const ROUTES: [(&str, Route); 7] = [
    ("/api/cluster", Route::Cluster),
    ("/api/history", Route::History),
    ("/api/topics", Route::Topics),
    ("/api/topic", Route::Topic),
    ("/api/records", Route::Records),
    ("/api/groups", Route::Groups),
    ("/api/group", Route::Group),
];

struct Api {
    node: Arc<dyn Observed>,
    history: History,
    turns: Semaphore,
}

pub(super) fn routes(node: Arc<dyn Observed>, history: History) -> Router {
    let api = Arc::new(Api { node, history, turns: Semaphore::new(AT_ONCE) });
    ROUTES.into_iter().fold(Router::new(), |router, (path, route)| {
        let api = api.clone();
        router.route(path, get(move |who: Who, uri: Uri| async move { api.respond(who, route, &uri).await }))
    })
}

impl Api {
    async fn respond(&self, who: Who, route: Route, uri: &Uri) -> Response {
        let late = |_| Err(ErrorKind::Unavailable.error("the cluster did not answer in time; check its nodes"));
        let query = Query::parse(uri.query().unwrap_or_default());
        let (status, body) =
            match timeout(PATIENCE, self.answer(who.as_deref(), route, &query)).await.unwrap_or_else(late) {
                Ok(answer) => (StatusCode::OK, answer),
                Err(error) => (status(&error), json!({ "kind": error.kind().name(), "error": error.message() })),
            };
        (status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    }

    async fn answer(&self, who: Option<&Principal>, route: Route, query: &Query) -> Result<Value> {
        let (backend, who) = self.node.backend().zip(who).ok_or_else(|| self.unready())?;
        let reader = ReadTurn::default();
        if matches!(route, Route::Records) {
            let throttled = || ErrorKind::Overloaded.error("your user is over its consumer_byte_rate; try again");
            reader.wait(who, Some(Instant::now() + THROTTLED_PATIENCE)).await.ok_or_else(throttled)?;
        }
        // These two routes wait for nothing, and must answer while the others are stuck.
        let waits = !matches!(route, Route::Cluster | Route::History);
        let _turn = if waits { self.turns.acquire().await.ok() } else { None };
        match route {
            Route::Cluster => Ok(cluster::describe(&backend.cluster, backend.runtime.label(), self.node.readiness())),
            Route::History => Ok(json!({ "samples": *self.history.borrow() })),
            Route::Topics => {
                Ok(topics::list(&backend.cluster, &backend.reads, who, query.text("filter"), query.page()?).await)
            }
            Route::Topic => {
                who.check(Need::Topic(Describe, query.name("topic")?)).await?;
                topics::describe(&backend, who, query.name("topic")?, query.page()?).await
            }
            Route::Records => {
                who.check(Need::Topic(Read, query.name("topic")?)).await?;
                let page = records::browse(&backend, query.name("topic")?, query).await?;
                reader.charge(who, || page["records"].to_string().len());
                Ok(page)
            }
            Route::Groups => groups::list(&backend.delivery, who, query.text("filter"), query.page()?).await,
            Route::Group => groups::describe(&backend.delivery, who, query.name("group")?, query.page()?).await,
        }
    }

    fn unready(&self) -> Error {
        self.node.readiness().err().unwrap_or(ErrorKind::Unavailable.error("this node is starting"))
    }
}

fn status(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::OffsetOutOfRange => StatusCode::BAD_REQUEST,
        ErrorKind::UnknownTopic | ErrorKind::UnknownRange | ErrorKind::UnknownGroup => StatusCode::NOT_FOUND,
        ErrorKind::PermissionDenied | ErrorKind::Unauthenticated => StatusCode::FORBIDDEN,
        kind if kind.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
