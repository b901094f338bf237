//! ConsumerGroupHeartbeat, the way into the group protocol of KIP-848, which is refused.
//!
//! It is advertised all the same, as it is by a Kafka with that protocol turned off. Clients take the refusal as final
//! or fall back, whereas librdkafka takes a missing request for a dead coordinator and waits for ever in silence.

use crate::kafka::{
    Call,
    code::Code,
    wire::{Uuid, messages},
};

messages! { Decode:
    struct ConsumerGroupHeartbeatRequest {
        _group: String,
        _member: String,
        _epoch: i32,
        _instance: String,
        _rack: String,
        _rebalance_timeout_ms: i32,
        _topics: Vec<String>,
        _pattern: String [1..],
        _assignor: String,
        _held: Vec<HeldTopic>,
    }
    struct HeldTopic { _id: Uuid, _partitions: Vec<i32> }
}

messages! { Encode:
    struct ConsumerGroupHeartbeatResponse {
        throttle_ms: i32,
        error: Code,
        message: String,
        member: Option<String>,
        epoch: i32,
        heartbeat_interval_ms: i32,
        /// A null struct.
        assignment: i8 = -1,
    }
}

pub(in crate::kafka) async fn refuse(_: &Call, _: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
    let message = "the consumer group protocol is not supported; set group.protocol=classic".to_owned();
    ConsumerGroupHeartbeatResponse { error: Code::UnsupportedVersion, message, ..Default::default() }
}
