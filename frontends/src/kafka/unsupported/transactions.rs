//! Transactions. None can begin, since FindCoordinator and InitProducerId refuse a transactional id.

use super::NoRows;
use crate::kafka::{
    Call,
    code::Code,
    wire::{Uuid, messages},
};

/// Of the codes that a transactional producer takes as final, this is the one that every client knows.
const REFUSED: Code = Code::TransactionalIdAuthorizationFailed;
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

messages! { Decode:
    struct NamedTopic { name: String, partitions: Vec<i32> }

    /// Later versions are for brokers, and are refused as a whole.
    struct AddPartitionsRequest {
        _transactions: Vec<BrokersTransaction> [4..],
        _id: String [..=3],
        _producer: i64 [..=3],
        _epoch: i16 [..=3],
        topics: Vec<NamedTopic> [..=3],
    }
    struct BrokersTransaction { _id: String, _producer: i64, _epoch: i16, _verify_only: bool, _topics: Vec<NamedTopic> }

    struct Marker {
        producer: i64,
        _epoch: i16,
        _commits: bool,
        topics: Vec<NamedTopic>,
        _coordinator_epoch: i32,
        _transaction_version: i8 [2..],
    }

    struct CommitRequest {
        _id: String,
        _group: String,
        _producer: i64,
        _epoch: i16,
        _generation: i32 [3..],
        _member: String [3..],
        _instance: String [3..],
        topics: Vec<CommitTopic>,
    }
    struct CommitTopic { name: String [..=5], id: Uuid [6..], partitions: Vec<CommitPartition> }
    struct CommitPartition { index: i32, _offset: i64, _leader_epoch: i32 [2..], _metadata: String }
}

messages! { Encode:
    struct RefusedTopic { name: String [..=5], id: Uuid [6..], partitions: Vec<RefusedPartition> }
    struct RefusedPartition { index: i32, error: Code }

    struct AddPartitionsResponse { throttle_ms: i32, error: Code [4..] = REFUSED, topics: Vec<RefusedTopic> }
    /// For EndTxn, and for AddOffsetsToTxn, whose response is laid out in the same way.
    struct EndResponse { throttle_ms: i32, error: Code = REFUSED, producer: i64 [5..] = -1, epoch: i16 [5..] = -1 }
    struct MarkersResponse { markers: Vec<RefusedMarker> }
    struct RefusedMarker { producer: i64, topics: Vec<RefusedTopic> }
    struct CommitResponse { throttle_ms: i32, topics: Vec<RefusedTopic> }

    struct ProducersResponse { throttle_ms: i32, topics: Vec<ProducersOfTopic> }
    struct ProducersOfTopic { name: String, partitions: Vec<ProducersOfPartition> }
    struct ProducersOfPartition {
        index: i32,
        error: Code = Code::UnsupportedVersion,
        message: Option<String>,
        producers: NoRows,
    }

    struct DescribeResponse { throttle_ms: i32, transactions: Vec<AbsentTransaction> }
    struct AbsentTransaction {
        error: Code = Code::TransactionalIdNotFound,
        id: String,
        state: String,
        timeout_ms: i32,
        started_ms: i64,
        producer: i64,
        epoch: i16,
        topics: NoRows,
    }
    struct ListResponse { throttle_ms: i32, error: Code, unknown_states: Vec<String>, transactions: NoRows }
}

fn refuse_each(topics: Vec<NamedTopic>, error: Code) -> Vec<RefusedTopic> {
    let refuse = |NamedTopic { name, partitions }| RefusedTopic {
        name,
        id: Uuid::default(),
        partitions: partitions.into_iter().map(|index| RefusedPartition { index, error }).collect(),
    };
    topics.into_iter().map(refuse).collect()
}

pub(in crate::kafka) async fn add_partitions(_: &Call, request: AddPartitionsRequest) -> AddPartitionsResponse {
    AddPartitionsResponse { topics: refuse_each(request.topics, REFUSED), ..Default::default() }
}

pub(in crate::kafka) async fn write_markers(_: &Call, markers: Vec<Marker>) -> MarkersResponse {
    let refuse = |Marker { producer, topics, .. }| RefusedMarker {
        producer,
        topics: refuse_each(topics, Code::UnsupportedVersion),
    };
    MarkersResponse { markers: markers.into_iter().map(refuse).collect() }
}

pub(in crate::kafka) async fn commit_offsets(_: &Call, request: CommitRequest) -> CommitResponse {
    let refuse = |CommitTopic { name, id, partitions }| RefusedTopic {
        name,
        id,
        partitions: partitions.iter().map(|it| RefusedPartition { index: it.index, error: REFUSED }).collect(),
    };
    CommitResponse { throttle_ms: 0, topics: request.topics.into_iter().map(refuse).collect() }
}

/// Tools use DescribeProducers to find hanging transactions. An empty list would be untrue, since idempotent producers
/// count too.
pub(in crate::kafka) async fn describe_producers(_: &Call, topics: Vec<NamedTopic>) -> ProducersResponse {
    let refuse = |NamedTopic { name, partitions }| ProducersOfTopic {
        name,
        partitions: partitions.into_iter().map(|index| ProducersOfPartition { index, ..Default::default() }).collect(),
    };
    ProducersResponse { throttle_ms: 0, topics: topics.into_iter().map(refuse).collect() }
}

pub(in crate::kafka) async fn describe(_: &Call, ids: Vec<String>) -> DescribeResponse {
    let transactions = ids.into_iter().map(|id| AbsentTransaction { id, ..Default::default() });
    DescribeResponse { throttle_ms: 0, transactions: transactions.collect() }
}

pub(in crate::kafka) async fn list(_: &Call, mut states: Vec<String>) -> ListResponse {
    states.retain(|state| !STATES.contains(&state.as_str()));
    ListResponse { unknown_states: states, ..Default::default() }
}
