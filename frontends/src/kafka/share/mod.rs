//! ShareFetch and ShareAcknowledge (KIP-932). Any node serves any partition, from the group's coordinator.

mod acks;
mod batches;
mod exchange;
mod sessions;

use std::{collections::BTreeMap, time::Duration};

pub(super) use self::sessions::{Opener, Sessions};
use self::{
    acks::AckBatch,
    batches::Acquired,
    exchange::{Exchange, Limits, Row, Rows},
    sessions::{Named, OPENING_EPOCH},
};
use super::{
    Call,
    code::{Code, Refusal, invalid},
    quotas,
    wire::{Records, Uuid, messages},
};

messages! { Decode:
    struct ShareFetchRequest {
        group: String,
        member: String,
        epoch: i32,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32,
        max_records: i32,
        // No fetch is given more than `max_records`, which suits both modes and any size of batch.
        _batch_size: i32,
        _acquire_mode: i8 [2..],
        is_renewal: bool [2..],
        topics: Vec<NamedTopic>,
        forgotten: Vec<ForgottenTopic>,
    }
    struct ForgottenTopic { id: Uuid, partitions: Vec<i32> }

    struct ShareAcknowledgeRequest { group: String, member: String, epoch: i32, is_renewal: bool [2..], topics: Vec<NamedTopic> }
    struct NamedTopic { id: Uuid, partitions: Vec<NamedPartition> }
    struct NamedPartition { index: i32, acks: Vec<AckBatch> }
}

messages! { Encode:
    struct ShareFetchResponse { throttle_ms: i32, refusal: Refusal, lease_ms: i32, topics: Vec<FetchedTopic>, new_leaders: Vec<i8> }
    struct FetchedTopic { id: Uuid, partitions: Vec<FetchedPartition> }
    struct FetchedPartition {
        index: i32,
        refusal: Refusal,
        ack_refusal: Refusal,
        leader: NoLeader,
        records: Records,
        acquired: Vec<Acquired>,
    }

    struct ShareAcknowledgeResponse {
        throttle_ms: i32,
        refusal: Refusal,
        lease_ms: i32 [2..],
        topics: Vec<AckedTopic>,
        new_leaders: Vec<i8>,
    }
    struct AckedTopic { id: Uuid, partitions: Vec<AckedPartition> }
    struct AckedPartition { index: i32, refusal: Refusal, leader: NoLeader }
    struct NoLeader { id: i32 = -1, epoch: i32 = -1 }
}

pub(super) async fn fetch(call: &mut Call, request: ShareFetchRequest) -> ShareFetchResponse {
    let lease_ms = lease_ms(call, &request.group);
    let rows = match async { exchange_of(request)?.run(call).await }.await {
        Ok(rows) => rows,
        Err(refusal) => return ShareFetchResponse { refusal, ..Default::default() },
    };
    let batches = Vec::from_iter(rows.values().flat_map(|row| &row.batches).cloned());
    let throttle_ms = quotas::charge_fetch(call, || batches.iter().map(|batch| batch.bytes().len()).sum());
    call.held = call.backend.reads.memory.charge_answer(batches).await;
    let topics = by_topic(rows, |index, Row { error, ack_error, batches, acquired }| FetchedPartition {
        index,
        refusal: error.into(),
        ack_refusal: ack_error.into(),
        leader: NoLeader::default(),
        records: Records(batches.iter().map(|batch| batch.bytes().clone()).collect()),
        acquired,
    });
    let topics = topics.into_iter().map(|(id, partitions)| FetchedTopic { id, partitions }).collect();
    ShareFetchResponse { throttle_ms, lease_ms, topics, ..Default::default() }
}

fn exchange_of(request: ShareFetchRequest) -> Result<Exchange, Refusal> {
    let ShareFetchRequest { group, member, epoch, is_renewal, topics, forgotten, .. } = request;
    let limits = [request.max_records, request.max_bytes, request.max_wait_ms, request.min_bytes];
    let [records, bytes, wait_ms, _] = limits.map(|limit| u32::try_from(limit).unwrap_or(0));
    let (added, acks) = named(topics);
    if epoch == OPENING_EPOCH && !acks.is_empty() {
        return Err(invalid("the fetch that opens a session cannot acknowledge"));
    }
    if is_renewal && limits != [0; 4] {
        return Err(invalid("a fetch that renews must ask for no records, no bytes and no wait"));
    }
    let forgotten =
        forgotten.iter().flat_map(|topic| topic.partitions.iter().map(|&index| (topic.id, index))).collect();
    let wait = Duration::from_millis(wait_ms.into());
    let limits = (records > 0 && bytes > 0).then_some(Limits { records, bytes: bytes as usize, wait });
    Ok(Exchange { group, member, epoch, may_renew: is_renewal, acks, added, forgotten, limits })
}

pub(super) async fn acknowledge(call: &Call, request: ShareAcknowledgeRequest) -> ShareAcknowledgeResponse {
    let ShareAcknowledgeRequest { group, member, epoch, is_renewal, topics } = request;
    let lease_ms = lease_ms(call, &group);
    let (_, acks) = named(topics);
    let (added, forgotten) = Default::default();
    let rows = match epoch {
        OPENING_EPOCH => Err(Code::InvalidShareSessionEpoch.into()),
        _ => {
            Exchange { group, member, epoch, may_renew: is_renewal, acks, added, forgotten, limits: None }
                .run(call)
                .await
        }
    };
    let acked = |index, row: Row| AckedPartition { index, refusal: row.ack_error.into(), leader: NoLeader::default() };
    match rows.map(|rows| by_topic(rows, acked).into_iter().map(|(id, partitions)| AckedTopic { id, partitions })) {
        Ok(topics) => ShareAcknowledgeResponse { lease_ms, topics: topics.collect(), ..Default::default() },
        Err(refusal) => ShareAcknowledgeResponse { refusal, ..Default::default() },
    }
}

/// The partitions that a request names, and the acknowledgements of those that have any. Those of a partition
/// that is named twice are joined.
fn named(topics: Vec<NamedTopic>) -> (Vec<Named>, BTreeMap<Named, Vec<AckBatch>>) {
    let mut partitions = BTreeMap::<Named, Vec<AckBatch>>::new();
    for NamedTopic { id, partitions: named } in topics {
        named
            .into_iter()
            .for_each(|NamedPartition { index, acks }| partitions.entry((id, index)).or_default().extend(acks));
    }
    let all = partitions.keys().copied().collect();
    partitions.retain(|_, acks| !acks.is_empty());
    (all, partitions)
}

fn by_topic<T>(rows: Rows, partition: impl Fn(i32, Row) -> T) -> Vec<(Uuid, Vec<T>)> {
    let mut topics = Vec::<(Uuid, Vec<T>)>::new();
    for ((id, index), row) in rows {
        match topics.last_mut() {
            Some((last, partitions)) if *last == id => partitions.push(partition(index, row)),
            _ => topics.push((id, vec![partition(index, row)])),
        }
    }
    topics
}

fn lease_ms(call: &Call, group: &str) -> i32 {
    call.backend.cluster.metadata().group_settings(group).sharing.lease.as_millis() as i32
}
