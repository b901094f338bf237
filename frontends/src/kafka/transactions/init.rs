//! InitProducerId.

use std::time::Duration;

use rangelog_delivery::Instance;
use rangelog_protocol::{access::Permission, transaction::check_timeout};

use super::Codes;
use crate::kafka::{Call, code::Code, wire::messages};

messages! { Decode:
    struct InitProducerIdRequest { id: Option<String>, timeout_ms: i32, producer: i64 [3..] = -1, epoch: i16 [3..] = -1 }
}

messages! { Encode:
    struct InitProducerIdResponse { throttle_ms: i32, error: Code, producer: i64 = -1, epoch: i16 = -1 }
}

pub(in crate::kafka) async fn init_producer_id(call: &Call, request: InitProducerIdRequest) -> InitProducerIdResponse {
    match init(call, request).await {
        Ok(Instance { producer, epoch }) => InitProducerIdResponse { producer, epoch, ..Default::default() },
        Err(error) => InitProducerIdResponse { error, ..Default::default() },
    }
}

async fn init(call: &Call, request: InitProducerIdRequest) -> Result<Instance, Code> {
    let InitProducerIdRequest { id, timeout_ms, producer, epoch } = request;
    if (producer == -1) != (epoch == -1) || id.as_ref().is_some_and(String::is_empty) {
        return Err(Code::InvalidRequest);
    }
    let Some(id) = id else {
        // An id is random, so it needs no agreement between nodes, and a producer that asks again gets a new one.
        return Ok(Instance { producer: (call.backend.runtime.random() >> 1) as i64, epoch: 0 });
    };
    let codes = Codes::of_coordinator(call.version >= 4);
    let delivery = call.transaction(Permission::Write, &id).await.map_err(|error| codes.code(&error))?;
    let timeout = Duration::from_millis(timeout_ms.try_into().unwrap_or(0));
    check_timeout(timeout).map_err(|_| Code::InvalidTransactionTimeout)?;
    let current = (producer != -1).then_some(Instance { producer, epoch });
    delivery.init_producer(&id, timeout, current).await.map_err(|error| codes.code(&error))
}
