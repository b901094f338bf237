//! All that the console shows and does, as JSON. Every answer is bounded. Only a POST changes anything, and its
//! parameters come as a form.
//!
//! Names travel as parameters and not in the path, because a group may be called anything, `..` included.

mod changes;
mod cluster;
mod groups;
mod history;
mod letters;
mod mirrors;
mod records;
mod topics;
mod transactions;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::Uri,
    routing::{get, post},
};
use rangelog_access::{Need, Principal, ReadTurn};
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::{Describe, Read},
};
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use self::changes::Change;
use super::{
    Observed, Who,
    answers::{as_json, read_body, serving},
    history::History,
    query::{self, Query},
};
use crate::Backend;

/// Answers that are being made at once. One may hold an inflated batch, so this bounds their memory.
const AT_ONCE: usize = 4;
/// How long an answer may take, with its wait for a turn.
const PATIENCE: Duration = Duration::from_secs(8);
/// How long a page of records waits for its user's quota. A page that takes much longer is shown as out of date.
const THROTTLED_PATIENCE: Duration = Duration::from_secs(1);
const MAX_FORM_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
enum View {
    Cluster,
    History,
    Topics,
    Topic,
    Records,
    Record,
    Search,
    Groups,
    Group,
    Transactions,
    Mirrors,
}

const VIEWS: [(&str, View); 11] = [
    ("/api/cluster", View::Cluster),
    ("/api/history", View::History),
    ("/api/topics", View::Topics),
    ("/api/topic", View::Topic),
    ("/api/records", View::Records),
    ("/api/record", View::Record),
    ("/api/search", View::Search),
    ("/api/groups", View::Groups),
    ("/api/group", View::Group),
    ("/api/transactions", View::Transactions),
    ("/api/mirrors", View::Mirrors),
];

const CHANGES: [(&str, Change); 7] = [
    ("/api/topic/create", Change::CreateTopic),
    ("/api/topic/alter", Change::AlterTopic),
    ("/api/topic/delete", Change::DeleteTopic),
    ("/api/group/reset", Change::ResetGroup),
    ("/api/group/delete", Change::DeleteGroup),
    ("/api/letter/resend", Change::ResendLetter),
    ("/api/transaction/abort", Change::AbortTransaction),
];

struct Api {
    node: Arc<dyn Observed>,
    history: History,
    turns: Semaphore,
    forms: Semaphore,
}

pub(super) fn routes(node: Arc<dyn Observed>, history: History) -> Router {
    let forms = Semaphore::new(64 * MAX_FORM_BYTES);
    let api = Arc::new(Api { node, history, turns: Semaphore::new(AT_ONCE), forms });
    let views = VIEWS.into_iter().fold(Router::new(), |router, (path, view)| {
        let api = api.clone();
        router.route(path, get(move |who: Who, uri: Uri| async move { as_json(api.show(who, view, &uri).await) }))
    });
    CHANGES.into_iter().fold(views, |router, (path, change)| {
        let api = api.clone();
        router.route(
            path,
            post(move |who: Who, request: Request| async move { as_json(api.change(who, change, request).await) }),
        )
    })
}

impl Api {
    async fn show(&self, who: Who, view: View, uri: &Uri) -> Result<Value> {
        let (backend, who) = serving(&*self.node, who)?;
        let query = Query::parse(uri.query().unwrap_or_default().as_bytes());
        let late = |_| Err(ErrorKind::Unavailable.error("the cluster did not answer in time; check its nodes"));
        timeout(PATIENCE, self.answer(&backend, &who, view, &query)).await.unwrap_or_else(late)
    }

    async fn change(&self, who: Who, change: Change, request: Request) -> Result<Value> {
        let (backend, who) = serving(&*self.node, who)?;
        let (form, _memory) = read_body(request.into_body(), MAX_FORM_BYTES, &self.forms).await?;
        change.make(&backend, &who, &Query::parse(&form)).await
    }

    async fn answer(&self, backend: &Backend, who: &Principal, view: View, query: &Query) -> Result<Value> {
        let reader = ReadTurn::default();
        if matches!(view, View::Records | View::Record | View::Search) {
            who.check(Need::Topic(Read, query.name("topic")?)).await?;
            let throttled = || ErrorKind::Overloaded.error("your user is over its consumer_byte_rate; try again");
            reader.wait(who, Some(Instant::now() + THROTTLED_PATIENCE)).await.ok_or_else(throttled)?;
        }
        // The first two must answer while the others are stuck, and a mirror's source that hangs must hold up no other.
        let takes_turns = !matches!(view, View::Cluster | View::History | View::Mirrors);
        let _turn = if takes_turns { self.turns.acquire().await.ok() } else { None };
        let charged = |answer: &Value| _ = reader.charge(who, || answer["records"].to_string().len());
        match view {
            View::Cluster => Ok(cluster::describe(&backend.cluster, backend.runtime.label(), self.node.readiness())),
            View::History => Ok(history::charts(backend, who, &self.history).await),
            View::Topics => topics::list(backend, who, query).await,
            View::Topic => {
                who.check(Need::Topic(Describe, query.name("topic")?)).await?;
                topics::describe(backend, who, query.name("topic")?, query.page()?).await
            }
            View::Records => records::browse(backend, query.name("topic")?, query).await.inspect(charged),
            View::Record => records::one(backend, query).await.inspect(charged),
            View::Search => records::search(backend, who, query).await,
            View::Groups => groups::list(&backend.delivery, who, query.text("filter"), query.page()?).await,
            View::Group => groups::describe(&backend.delivery, who, query.name("group")?, query.page()?).await,
            View::Transactions => transactions::list(backend, who, query).await,
            View::Mirrors => mirrors::list(backend, who).await,
        }
    }
}
