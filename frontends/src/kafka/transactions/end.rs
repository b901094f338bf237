//! EndTxn.
//!
//! An older client keeps its epoch, so its request does not say which transaction it means. In Kafka, one that was
//! delayed and given up on commits half of the next (KAFKA-17754). Here it means the transaction that its connection last
//! saw. If that is not the open one, it is told to try again, which only a client that still waits for it will do.

use rangelog_delivery::Instance;
use rangelog_protocol::{ErrorKind, Result, access::Permission, batch::Decision};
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

/// What a connection has seen of each producer.
#[derive(Default)]
pub(in crate::kafka) struct Seen {
    /// The number of the transaction that was open when it last asked.
    open: FxHashMap<i64, u64>,
    /// The epoch at which it last asked for a commit while no transaction was open.
    early: FxHashMap<i64, i16>,
}

impl Seen {
    pub fn note(&mut self, producer: i64, number: u64) {
        remember(&mut self.open, producer, number);
    }

    /// Notes a commit for which no transaction is open, and says whether it is the instance's first.
    fn note_early(&mut self, Instance { producer, epoch }: Instance) -> bool {
        remember(&mut self.early, producer, epoch) != Some(epoch)
    }
}

fn remember<T>(known: &mut FxHashMap<i64, T>, producer: i64, value: T) -> Option<T> {
    if known.len() >= PRODUCERS_KEPT {
        known.clear();
    }
    known.insert(producer, value)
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
        let ended = delivery.end_transaction(&id, instance, decision).await;
        // By a race between its threads, Java's producer now and then sends a commit before the transaction's first batch.
        // The refusal would be fatal to it. Asked to try again, it sends its batches first.
        let is_early = commits && ended.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidTransactionState);
        return if is_early && call.transactions.note_early(instance) { Ok(None) } else { ended.map(Some) };
    }
    let seen = call.transactions.open.get(&producer).copied();
    let Some(open) = delivery.end_numbered_transaction(&id, instance, decision, seen).await? else {
        return Ok(Some(instance));
    };
    call.transactions.note(producer, open);
    Ok(None)
}
