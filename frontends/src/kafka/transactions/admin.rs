//! ListTransactions and DescribeTransactions.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use rangelog_access::Need;
use rangelog_delivery::whole_match;
use rangelog_peer::messages::{TransactionDescription, TransactionPhase};
use rangelog_protocol::access::Permission;

use super::Codes;
use crate::{
    kafka::{Call, brokers::Endpoints, code::Code, names::View, wire::messages},
    shared::enlisted_topics,
};

const IDS_AT_ONCE: usize = 8;
const STATES: [(TransactionPhase, &str); 6] = [
    (TransactionPhase::Empty, "Empty"),
    (TransactionPhase::Open, "Ongoing"),
    (TransactionPhase::Committing, "PrepareCommit"),
    (TransactionPhase::Aborting, "PrepareAbort"),
    (TransactionPhase::Committed, "CompleteCommit"),
    (TransactionPhase::Aborted, "CompleteAbort"),
];
/// Kafka knows these too, though it never shows a transaction in them.
const PASSING_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];

messages! { Decode:
    struct ListRequest { states: Vec<String>, producers: Vec<i64>, min_age_ms: i64 [1..] = -1, pattern: String [2..] }
}

messages! { Encode:
    struct ListResponse { throttle_ms: i32, error: Code, unknown_states: Vec<String>, transactions: Vec<Listed> }
    struct Listed { id: String, producer: i64, state: String }

    struct DescribeResponse { throttle_ms: i32, transactions: Vec<Described> }
    struct Described {
        error: Code,
        id: String,
        state: String,
        timeout_ms: i32,
        began_ms: i64,
        producer: i64,
        epoch: i16,
        topics: Vec<DescribedTopic>,
    }
    struct DescribedTopic { name: String, partitions: Vec<i32> }
}

fn state_of(transaction: &TransactionDescription) -> &'static str {
    STATES.iter().find(|(phase, _)| *phase == transaction.phase()).expect("every phase has a name").1
}

/// Clients ask every broker, so each lists the ids that it would name itself the coordinator of.
pub(in crate::kafka) async fn list(call: &Call, request: ListRequest) -> ListResponse {
    let ListRequest { states, producers, min_age_ms, pattern } = request;
    let pattern = (!pattern.is_empty()).then(|| whole_match(&pattern));
    let Ok(pattern) = pattern.transpose() else {
        return ListResponse { error: Code::InvalidRegularExpression, ..Default::default() };
    };
    let now_ms = call.backend.runtime.now_ms();
    let is_wanted = |it: &TransactionDescription| {
        it.transaction.as_ref().zip(it.instance).is_some_and(|(transaction, instance)| {
            (states.is_empty() || states.iter().any(|state| state == state_of(it)))
                && (producers.is_empty() || producers.contains(&instance.producer))
                && (min_age_ms < 0 || now_ms - transaction.began_ms > min_age_ms)
                && pattern.as_ref().is_none_or(|pattern| pattern.is_match(transaction.id.as_bytes()))
                && call.who.may(Need::Transaction(Permission::Describe, &transaction.id))
        })
    };
    let endpoints = Endpoints::new(call, &View::fresh(call, Permission::Describe).await.metadata);
    let found = call.backend.delivery.list_transactions(|node| endpoints.is_listed_here(node), is_wanted).await;
    let Ok(found) = found else { return ListResponse { error: Code::CoordinatorLoadInProgress, ..Default::default() } };
    let listed = |it: TransactionDescription| Listed {
        state: state_of(&it).to_owned(),
        id: it.transaction.unwrap_or_default().id,
        producer: it.instance.unwrap_or_default().producer,
    };
    let is_unknown =
        |state: &String| !STATES.iter().any(|(_, name)| name == state) && !PASSING_STATES.contains(&&**state);
    ListResponse {
        unknown_states: states.into_iter().filter(is_unknown).collect(),
        transactions: found.into_iter().map(listed).collect(),
        ..Default::default()
    }
}

pub(in crate::kafka) async fn describe(call: &Call, mut ids: Vec<String>) -> DescribeResponse {
    // Once each, or naming an id over and over would multiply its partitions.
    let mut named = BTreeSet::new();
    ids.retain(|id| named.insert(id.clone()));
    let transactions = stream::iter(ids).map(|id| describe_one(call, id)).buffered(IDS_AT_ONCE).collect().await;
    DescribeResponse { throttle_ms: 0, transactions }
}

async fn describe_one(call: &Call, id: String) -> Described {
    let codes = Codes {
        unknown_id: Code::TransactionalIdNotFound,
        unreachable: Code::CoordinatorLoadInProgress,
        ..Codes::of_coordinator(true)
    };
    let found = match async { call.transaction(Permission::Describe, &id).await?.describe_transaction(&id).await }.await
    {
        Ok(found) => found,
        Err(error) => return Described { error: codes.code(&error), id, ..Default::default() },
    };
    let topics = enlisted_topics(&call.backend.cluster, &call.who, &found).into_iter().map(|it| DescribedTopic {
        name: it.topic,
        partitions: it.partitions.into_iter().map(|partition| partition as i32).collect(),
    });
    let instance = found.instance.unwrap_or_default();
    Described {
        error: Code::None,
        id,
        state: state_of(&found).to_owned(),
        timeout_ms: found.timeout_ms as i32,
        began_ms: found.transaction.as_ref().map_or(-1, |transaction| transaction.began_ms),
        producer: instance.producer,
        epoch: instance.epoch as i16,
        topics: topics.collect(),
    }
}
