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
mod mirrors;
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

use rangelog_access::{Authenticator, Principal};
use rangelog_protocol::{
    Error, ErrorKind, Result,
    api::{
        self, admin_server::AdminServer, groups_server::GroupsServer, log_server::LogServer,
        mirrors_server::MirrorsServer, queues_server::QueuesServer, quotas_server::QuotasServer,
        subscriptions_server::SubscriptionsServer, transactions_server::TransactionsServer, users_server::UsersServer,
    },
    elastic::KeySpan,
};
use rangelog_runtime::{Acceptor, network::Listener};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::Routes};
use tonic_health::pb::health_server::HealthServer;

use crate::{
    Backend,
    native::{check_range, cluster_id, invalid, isolation, positions, selected_ranges},
};

/// Health and reflection need no login, keep their requests for as long as their streams, and take only names.
const PUBLIC_REQUEST_BYTES: usize = 512;

/// Answers gRPC on `listener` until the node's runtime stops. Draining the acceptor lets the calls in flight finish.
pub fn serve(backend: Backend, authenticator: Authenticator, acceptor: &Acceptor, listener: Box<dyn Listener>) {
    let draining = acceptor.closing().clone();
    let frontend = Frontend { backend, authenticator, draining };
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
        .add_service(MirrorsServer::new(frontend.clone()))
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
    backend: Backend,
    authenticator: Authenticator,
    /// Cancelled when the node begins to shut down.
    draining: CancellationToken,
}

fn shutting_down() -> Error {
    ErrorKind::Unavailable.error("this node is shutting down; use another")
}

fn key_span(span: KeySpan) -> api::KeySpan {
    api::KeySpan { first: span.first(), last: span.last() }
}
