//! FindCoordinator.

use crate::kafka::{
    Call,
    brokers::{Endpoint, Endpoints},
    code::{Code, Refusal, invalid},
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
        // Of the codes that a transactional producer takes as final, this is the one that every client knows.
        TRANSACTION => Err(Code::TransactionalIdAuthorizationFailed.because("transactions are not supported")),
        _ => Err(invalid("only consumer groups have coordinators")),
    };
    let endpoints = Endpoints::new(call, &call.backend.cluster.metadata());
    let find = |key: String| {
        let endpoint = endpoints.or_this_node(delivery.coordinator_of(&key)).cloned();
        match served.clone().and(endpoint.ok_or(Code::CoordinatorNotAvailable.into())) {
            Ok(Endpoint { id, host, port, .. }) => Coordinator { key, node: id, host, port, ..Default::default() },
            Err(Refusal { code, message }) => Coordinator { key, error: code, message, ..Default::default() },
        }
    };
    let Coordinator { node, host, port, error, message, .. } = find(request.key);
    let coordinators = request.keys.into_iter().take(MAX_KEYS).map(find).collect();
    FindCoordinatorResponse { throttle_ms: 0, error, message, node, host, port, coordinators }
}
