//! The native API of `rangelog.proto`, translated onto the broker and the cluster.
//!
//! A request is checked whole before any of it is acted on, so a bad one changes nothing.

mod admin;
mod answers;
mod backup;
mod batches;
mod budget;
mod expiring;
mod groups;
mod health;
mod log;
mod pipeline;
mod produce;
mod queues;
mod quotas;
mod read;
mod restore;
mod server;
mod subscribe;
mod throttled;
mod transactions;
mod unauthenticated;
mod users;

use std::sync::Arc;

use rangelog_access::{Authenticator, Principal};
use rangelog_broker::{Placed, ReadPath, Topics, WritePath, range_id};
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_delivery::Delivery;
use rangelog_protocol::{
    ClusterId, Error, ErrorKind, Result,
    api::{
        self, admin_server::AdminServer, groups_server::GroupsServer, log_server::LogServer,
        queues_server::QueuesServer, quotas_server::QuotasServer, subscriptions_server::SubscriptionsServer,
        transactions_server::TransactionsServer, users_server::UsersServer,
    },
    elastic::KeySpan,
    transaction::Isolation,
};
use rangelog_runtime::{Acceptor, Runtime, network::Listener};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::Routes};
use tonic_health::pb::health_server::HealthServer;

use crate::Backend;

/// Health and reflection need no login, keep their requests for as long as their streams, and take only names.
const PUBLIC_REQUEST_BYTES: usize = 512;

/// Answers gRPC on `listener` until the node's runtime stops. Draining the acceptor lets the calls in flight finish.
pub fn serve(backend: Backend, authenticator: Authenticator, acceptor: &Acceptor, listener: Box<dyn Listener>) {
    let Backend { runtime, cluster, topics, reads, writes, delivery } = backend;
    let draining = acceptor.closing().clone();
    let frontend = Frontend { runtime, cluster, topics, reads, writes, delivery, authenticator, draining };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let sound = "the descriptors were compiled with this program";
    let routes = Routes::new(LogServer::new(frontend.clone()).max_decoding_message_size(api::MAX_REQUEST_BYTES))
        .add_service(AdminServer::new(frontend.clone()))
        .add_service(SubscriptionsServer::new(frontend.clone()))
        .add_service(GroupsServer::new(frontend.clone()))
        .add_service(QueuesServer::new(frontend.clone()))
        .add_service(TransactionsServer::new(frontend.clone()))
        .add_service(UsersServer::new(frontend.clone()))
        .add_service(QuotasServer::new(frontend.clone()))
        .add_service(HealthServer::new(frontend.clone()).max_decoding_message_size(PUBLIC_REQUEST_BYTES))
        .add_service(reflection().build_v1().expect(sound).max_decoding_message_size(PUBLIC_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha().expect(sound).max_decoding_message_size(PUBLIC_REQUEST_BYTES));
    server::start(frontend, acceptor, listener, routes.prepare());
}

type Answer<T> = Result<Response<T>, Status>;

/// Splits a request into its caller and its message.
fn opened<T>(request: Request<T>) -> (Principal, T) {
    let (_, mut extensions, message) = request.into_parts();
    (extensions.remove().expect("the server lets no call in without a principal"), message)
}

#[derive(Clone)]
struct Frontend {
    runtime: Runtime,
    cluster: Cluster,
    topics: Topics,
    reads: Arc<ReadPath>,
    writes: Arc<WritePath>,
    delivery: Delivery,
    authenticator: Authenticator,
    /// Cancelled when the node begins to shut down.
    draining: CancellationToken,
}

impl Frontend {
    /// Takes in changes made through other nodes, and says whether it could. Without a leader, requests go on with
    /// what this node knows.
    async fn catch_up(&self) -> bool {
        self.cluster.refresh().await.is_ok()
    }

    /// The topic, fresh if `range` is not in the local copy: it may have been added through another node just now.
    async fn topic_with_range(&self, name: &str, range: Option<u32>) -> Result<Arc<Topic>> {
        let topic = self.topics.get(name).await?;
        if range.is_none_or(|range| range < topic.ranges.made()) {
            return Ok(topic);
        }
        self.cluster.refresh().await?;
        self.topics.get(name).await
    }
}

fn check_range(name: &str, range: u32, ranges: u32) -> Result<u32> {
    if range < ranges {
        return Ok(range);
    }
    Err(ErrorKind::UnknownRange.error(format!("topic {name} has no range {range}; its ranges are 0 to {}", ranges - 1)))
}

/// The one range that a request names, or else all of them.
fn selected_ranges(topic: &Topic, range: Option<u32>) -> Result<Vec<u32>> {
    match range {
        Some(range) => range_id(topic, range).map(|_| vec![range]),
        None => Ok(topic.ranges.numbers().collect()),
    }
}

fn isolation(uncommitted: bool) -> Isolation {
    if uncommitted { Isolation::Uncommitted } else { Isolation::Committed }
}

fn key_span(span: KeySpan) -> api::KeySpan {
    api::KeySpan { first: span.first(), last: span.last() }
}

fn positions(placed: &Placed) -> Vec<api::Position> {
    placed.positions().into_iter().map(|(range, offset)| api::Position { range, offset: offset.0 }).collect()
}

fn cluster_id(metadata: &Metadata) -> Result<ClusterId> {
    let why = "this node has not yet founded or joined a cluster; start the nodes of its --peers";
    metadata.cluster_id().ok_or_else(|| ErrorKind::Unavailable.error(why))
}

fn shutting_down() -> Error {
    ErrorKind::Unavailable.error("this node is shutting down; use another")
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}
