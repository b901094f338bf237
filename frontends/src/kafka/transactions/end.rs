//! EndTxn.
//!
//! An older client keeps its epoch, so its request does not say which transaction it means. In Kafka, one that was
//! delayed and given up on commits half of the next (KAFKA-17754). Here it means the transaction that its connection last
//! saw. If that is not the open one, it is told to try again, which only a client that still waits for it will do.

use rangelog_delivery::Instance;
use rangelog_protocol::{Result, access::Permission, batch::Decision};
use rustc_hash::FxHashMap;

use super::Codes;
use crate::kafka::{Call, code::Code, wire::messages};

/// A connection has one producer, unless a proxy has joined several.
const PRODUCERS_KEPT: usize = 1024;

messages! { Decode:
    struct EndTxnRequest { id: String, producer: i64, epoch: i16, commits: bool }
}

messages! { Encode:
    struct EndTxnResponse { throttle_ms: i32, error: Code, producer: i64 [5..] = -1, epoch: i16 [5..] = -1 }
}

/// For each producer, the number of the transaction that was open when a connection last asked about it.
#[derive(Default)]
pub(in crate::kafka) struct Seen(FxHashMap<i64, u64>);

impl Seen {
    pub fn note(&mut self, producer: i64, number: u64) {
        if self.0.len() >= PRODUCERS_KEPT {
            self.0.clear();
        }
        self.0.insert(producer, number);
    }
}

pub(in crate::kafka) async fn end(call: &mut Call, request: EndTxnRequest) -> EndTxnResponse {
    let refused = |error| EndTxnResponse { error, ..Default::default() };
    match try_end(call, request).await {
        Ok(Some(Instance { producer, epoch })) => EndTxnResponse { producer, epoch, ..Default::default() },
        Ok(None) => refused(Code::ConcurrentTransactions),
        Err(error) => refused(Codes::of_coordinator(call.version >= 2).code(&error)),
    }
}

/// What the producer goes on with, or `None` if it must repeat the request.
async fn try_end(call: &mut Call, request: EndTxnRequest) -> Result<Option<Instance>> {
    let EndTxnRequest { id, producer, epoch, commits } = request;
    let instance = Instance { producer, epoch };
    let decision = Decision::of(commits);
    let delivery = call.transaction(Permission::Write, &id).await?;
    if call.version >= 5 {
        return delivery.end_transaction(&id, instance, decision).await.map(Some);
    }
    let seen = call.transactions.0.get(&producer).copied();
    let Some(open) = delivery.end_numbered_transaction(&id, instance, decision, seen).await? else {
        return Ok(Some(instance));
    };
    call.transactions.note(producer, open);
    Ok(None)
}
