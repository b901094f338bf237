//! FindCoordinator.

use rangelog_access::Need;
use rangelog_protocol::access::Permission;

use crate::kafka::{
    Call,
    brokers::{Endpoint, Endpoints},
    code::{Code, Refusal, invalid},
    transactions::Codes,
    wire::messages,
};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
/// Further keys go unanswered. One takes a byte in the request, and a host's name or a message in the response.
const MAX_KEYS: usize = 10_000;

messages! { Decode:
    struct FindCoordinatorRequest { key: String [..=3], key_type: i8 [1..], keys: Vec<String> [4..] }
}

messages! { Encode:
    struct FindCoordinatorResponse {
        throttle_ms: i32 [1..],
        error: Code [..=3],
        message: Option<String> [1..=3],
        node: i32 [..=3],
        host: String [..=3],
        port: i32 [..=3],
        coordinators: Vec<Coordinator> [4..],
    }
    struct Coordinator { key: String, node: i32 = -1, host: String, port: i32 = -1, error: Code, message: Option<String> }
}

pub(in crate::kafka) async fn find(call: &Call, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let delivery = &call.backend.delivery;
    let served = match request.key_type {
        GROUP => delivery.prepare_groups().await.map_err(|it| Code::CoordinatorNotAvailable.because(it.message())),
        TRANSACTION => delivery.prepare_transactions().await.map_err(|it| Codes::of_coordinator(true).refusal(&it)),
        _ => Err(invalid("only consumer groups and transactions have coordinators")),
    };
    if let (TRANSACTION, id) = (request.key_type, request.keys.first().unwrap_or(&request.key)) {
        // The grant may have been made through another node a moment ago, and this looks again if it is missing.
        _ = call.transaction(Permission::Describe, id).await;
    }
    let endpoints = Endpoints::new(call, &call.backend.cluster.metadata());
    let find = |key: String| {
        let (coordinator, allowed) = match request.key_type {
            TRANSACTION => (
                delivery.transaction_coordinator_of(&key),
                call.who.check_now(Need::Transaction(Permission::Describe, &key)),
            ),
            _ => (delivery.coordinator_of(&key), Ok(())),
        };
        let allowed = allowed.map_err(|error| Code::TransactionalIdAuthorizationFailed.because(error.message()));
        let endpoint = endpoints.or_this_node(coordinator).cloned();
        match allowed.and(served.clone()).and(endpoint.ok_or(Code::CoordinatorNotAvailable.into())) {
            Ok(Endpoint { id, host, port, .. }) => Coordinator { key, node: id, host, port, ..Default::default() },
            Err(Refusal { code, message }) => Coordinator { key, error: code, message, ..Default::default() },
        }
    };
    let Coordinator { node, host, port, error, message, .. } = find(request.key);
    let coordinators = request.keys.into_iter().take(MAX_KEYS).map(find).collect();
    FindCoordinatorResponse { throttle_ms: 0, error, message, node, host, port, coordinators }
}
