//! The requests of a Kafka broker for features that Rangelog lacks.
//!
//! They are advertised for two reasons. Tools tell a broker's release from its list of requests, and take one with gaps
//! for an ancient one. And librdkafka takes some missing requests for a dead coordinator, and waits for ever in silence.
//!
//! Promise: each is answered at once, with what is true or with an error that clients take as final. No answer depends
//! on the cluster's state, so none needs a permission. A request is read only as far as its answer repeats it.

pub(super) mod groups;
pub(super) mod tokens;

use super::{Call, code::Code, wire::messages};

/// An array that is always empty, so that the type of its elements does not matter.
type NoRows = Vec<i8>;

messages! { Encode:
    struct Refused { throttle_ms: i32, error: Code = Code::UnsupportedVersion, message: String }
}

/// Answers a request whose response is always the same.
pub(super) async fn always<Response: Default>(_: &Call, _: ()) -> Response {
    Response::default()
}

/// AddRaftVoter, RemoveRaftVoter and UnregisterController.
pub(super) async fn change_voters(_: &Call, _: ()) -> Refused {
    let message = "the cluster chooses its voters itself, from its nodes; see `rangelog cluster`".to_owned();
    Refused { message, ..Default::default() }
}
