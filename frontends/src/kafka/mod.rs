//! Kafka's protocol, translated onto the broker's operations. Any node answers any request, for any partition.
//!
//! `connection` frames and orders requests, `requests` lists those that are served, and each has a module with its
//! messages and its handler. A partition is a [`Log`](rangelog_broker::Log), its leader is the primary of the range
//! that has its end, and leader epochs are always -1.

mod admin;
mod assignments;
mod brokers;
mod code;
mod configs;
mod connection;
mod epochs;
mod fetch;
mod gaps;
mod groups;
mod metadata;
mod names;
mod offsets;
mod operations;
mod partitions;
mod produce;
mod quotas;
mod requests;
mod sasl;
mod security;
mod share;
mod topics;
mod transactions;
mod unsupported;

use std::sync::Arc;

use rangelog_access::{Authenticator, Need, Principal, ReadTurn};
use rangelog_broker::Session;
use rangelog_cluster::Metadata;
use rangelog_delivery::Delivery;
use rangelog_protocol::{Result, access::Permission, batch::Batch};
use rangelog_runtime::{Accepted, Acceptor, ConnectionSlot, WarningLimiter, network::Listener};
use rangelog_wire as wire;
use tokio_util::sync::CancellationToken;

pub use self::groups::ClassicSettings;
use self::{
    code::Refusal,
    connection::{Closed, Drain, Limits},
};
use crate::Backend;

/// What all of a node's Kafka connections share, beside the [`Backend`].
struct Frontend {
    authenticator: Authenticator,
    groups: ClassicSettings,
    limits: Limits,
    fetch_sessions: fetch::Sessions,
    share_sessions: share::Sessions,
    unreadable_warning: WarningLimiter,
    draining: CancellationToken,
}

/// The request being handled, and the connection that it came by.
struct Call {
    backend: Arc<Backend>,
    frontend: Arc<Frontend>,
    /// The name of the listener, which decides the addresses that the client is given.
    listener: Arc<str>,
    who: Principal,
    login: sasl::Login,
    client_id: String,
    version: i16,
    session: Session,
    gaps: Arc<gaps::Gaps>,
    drain: Drain,
    fetches: fetch::History,
    shares: share::Opener,
    transactions: transactions::Seen,
    read_turn: ReadTurn,
    /// What was fetched for the response. It is charged to the node's memory for readers until that has been sent.
    held: Vec<Batch>,
}

impl Call {
    /// The metadata with every change so far, if the client has `permission` on the cluster.
    async fn fresh_metadata(&self, permission: Permission) -> Result<Arc<Metadata>, Refusal> {
        let fresh = self.backend.cluster.refresh().await;
        let permitted = self.who.check_now(Need::Cluster(permission)).and(fresh);
        permitted.map_err(Refusal::on_cluster)
    }

    /// The operations on groups, if the client has `permission` on this one.
    async fn group(&self, permission: Permission, group: &str) -> Result<&Delivery> {
        self.who.check(Need::Group(permission, group)).await.map(|()| &self.backend.delivery)
    }
}

/// Answers Kafka's protocol on each of the named `listeners`, until the node's runtime stops. Draining the acceptor
/// sends producers on to other nodes, which may take a second or two.
pub fn serve(
    backend: Backend,
    authenticator: Authenticator,
    groups: ClassicSettings,
    acceptor: &Acceptor,
    listeners: Vec<(String, Box<dyn Listener>)>,
) {
    let backend = Arc::new(backend);
    let needs_login = authenticator.needs_login();
    let frontend = Arc::new(Frontend {
        authenticator,
        groups,
        limits: Limits::new(&backend.reads.memory),
        fetch_sessions: fetch::Sessions::start(&backend.runtime),
        share_sessions: share::Sessions::default(),
        unreadable_warning: WarningLimiter::default(),
        draining: acceptor.closing().clone(),
    });
    for (name, listener) in listeners {
        let backend = backend.clone();
        let frontend = frontend.clone();
        let name = Arc::<str>::from(name);
        let serve = move |accepted, slot| answer(backend.clone(), frontend.clone(), name.clone(), accepted, slot);
        acceptor.serve_with_logins(listener, needs_login, serve);
    }
}

async fn answer(
    backend: Arc<Backend>,
    frontend: Arc<Frontend>,
    listener: Arc<str>,
    Accepted { mut stream, from, certificate, is_refused }: Accepted,
    slot: ConnectionSlot,
) {
    let serving = async {
        // The protocol has no way to say why.
        if is_refused {
            return Err(Closed::Quietly);
        }
        let mut drain = Drain::default();
        let arriving = Box::pin(connection::log_in(&frontend, &mut stream, from, &certificate, &slot, &mut drain));
        let connection::Authenticated { who, login, head } = arriving.await?;
        let call = Call {
            backend: backend.clone(),
            frontend: frontend.clone(),
            listener,
            who,
            login,
            client_id: String::new(),
            version: 0,
            session: Session::new(&backend.writes),
            gaps: Arc::default(),
            drain,
            fetches: fetch::History::default(),
            shares: share::Opener::new(&frontend.share_sessions, &backend.delivery),
            transactions: transactions::Seen::default(),
            read_turn: ReadTurn::default(),
            held: Vec::new(),
        };
        connection::serve(call, head, stream).await
    };
    if let Err(Closed::Fault(why)) = serving.await {
        backend.runtime.counter("rangelog_kafka_dropped_connections_total").increment(1);
        tracing::info!(client = %from, "closed a Kafka connection: {why}");
    }
}
