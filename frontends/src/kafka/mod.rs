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
mod topics;
mod unsupported;
mod wire;

use std::sync::Arc;

use rangelog_access::{Authenticator, Need, Principal, ReadTurn};
use rangelog_broker::{ReadPath, Session, Topics, WritePath};
use rangelog_cluster::{Cluster, Metadata};
use rangelog_delivery::Delivery;
use rangelog_protocol::{Result, access::Permission, batch::Batch};
use rangelog_runtime::{Accepted, Acceptor, ConnectionSlot, Runtime, WarningLimiter, network::Listener};
use tokio_util::sync::CancellationToken;

pub use self::groups::GroupSettings;
use self::{
    code::Refusal,
    connection::{Closed, Drain, Limits},
};
use crate::Backend;

/// What all of a node's connections share.
struct Frontend {
    runtime: Runtime,
    cluster: Cluster,
    topics: Topics,
    reads: Arc<ReadPath>,
    writes: Arc<WritePath>,
    delivery: Delivery,
    authenticator: Authenticator,
    groups: GroupSettings,
    limits: Limits,
    fetch_sessions: fetch::Sessions,
    unreadable_warning: WarningLimiter,
    draining: CancellationToken,
}

/// The request being handled, and the connection that it came by.
struct Call {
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
    read_turn: ReadTurn,
    /// What was fetched for the response. It is charged to the node's memory for readers until that has been sent.
    held: Vec<Batch>,
}

impl Call {
    fn delivery(&self) -> &Delivery {
        &self.frontend.delivery
    }

    /// The metadata with every change so far, if the client has `permission` on the cluster.
    async fn fresh_metadata(&self, permission: Permission) -> Result<Arc<Metadata>, Refusal> {
        let fresh = self.frontend.cluster.refresh().await;
        let permitted = self.who.check_now(Need::Cluster(permission)).and(fresh);
        permitted.map_err(Refusal::on_cluster)
    }

    /// The operations on groups, if the client has `permission` on this one.
    async fn group(&self, permission: Permission, group: &str) -> Result<&Delivery> {
        self.who.check(Need::Group(permission, group)).await.map(|()| self.delivery())
    }
}

/// Answers Kafka's protocol on each of the named `listeners`, until the node's runtime stops. Draining the acceptor
/// sends producers on to other nodes, which may take a second or two.
pub fn serve(
    backend: Backend,
    authenticator: Authenticator,
    groups: GroupSettings,
    acceptor: &Acceptor,
    listeners: Vec<(String, Box<dyn Listener>)>,
) {
    let Backend { runtime, cluster, topics, reads, writes, delivery } = backend;
    let draining = acceptor.closing().clone();
    let limits = Limits::new(&reads.memory);
    let fetch_sessions = fetch::Sessions::start(&runtime);
    let frontend = Arc::new(Frontend {
        runtime,
        cluster,
        topics,
        reads,
        writes,
        delivery,
        authenticator,
        groups,
        limits,
        fetch_sessions,
        unreadable_warning: WarningLimiter::default(),
        draining,
    });
    for (name, listener) in listeners {
        let frontend = frontend.clone();
        let name = Arc::<str>::from(name);
        let needs_login = frontend.authenticator.needs_login();
        let serve = move |accepted, slot| answer(frontend.clone(), name.clone(), accepted, slot);
        acceptor.serve_with_logins(listener, needs_login, serve);
    }
}

async fn answer(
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
            frontend: frontend.clone(),
            listener,
            who,
            login,
            client_id: String::new(),
            version: 0,
            session: Session::new(&frontend.writes),
            gaps: Arc::default(),
            drain,
            fetches: fetch::History::default(),
            read_turn: ReadTurn::default(),
            held: Vec::new(),
        };
        connection::serve(call, head, stream).await
    };
    if let Err(Closed::Fault(why)) = serving.await {
        frontend.runtime.counter("rangelog_kafka_dropped_connections_total").increment(1);
        tracing::info!(client = %from, "closed a Kafka connection: {why}");
    }
}
