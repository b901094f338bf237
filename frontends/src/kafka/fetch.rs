//! Fetch. Every one is a full fetch: a client that asks for a session is told, as Kafka may tell it, that it has none.

use std::time::Duration;

use rangelog_broker::{Gather, Gathered, Wanted};
use rangelog_protocol::Offset;

use super::{
    Call,
    code::{Code, Refusal},
    names::{Name, View, log_start},
    wire::{Records, Uuid, messages},
};

/// The session epochs of a full fetch: one that wants no session, and one that would start one.
const FULL_EPOCHS: [i32; 2] = [-1, 0];

messages! { Decode:
    struct FetchRequest {
        _replica_id: i32 [..=14],
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32,
        _isolation_level: i8,
        _session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<WantedTopic>,
        _forgotten: Vec<ForgottenTopic> [7..],
        _rack: String [11..],
    }
    struct WantedTopic { name: String [..=12], id: Uuid [13..], partitions: Vec<WantedPartition> }
    struct WantedPartition {
        index: i32,
        _leader_epoch: i32 [9..],
        offset: i64,
        _last_fetched_epoch: i32 [12..],
        _log_start: i64 [5..],
        max_bytes: i32,
    }
    struct ForgottenTopic { _name: String [..=12], _id: Uuid [13..], _partitions: Vec<i32> }
}

messages! { Encode:
    struct FetchResponse { throttle_ms: i32, error: Code [7..], session_id: i32 [7..], topics: Vec<FetchedTopic> }
    struct FetchedTopic { name: String [..=12], id: Uuid [13..], partitions: Vec<FetchedPartition> }
    struct FetchedPartition {
        index: i32,
        error: Code,
        high_watermark: i64 = -1,
        last_stable_offset: i64 = -1,
        log_start: i64 [5..] = -1,
        aborted_transactions: Vec<i64>,
        preferred_replica: i32 [11..] = -1,
        records: Records,
    }
}

pub(super) async fn fetch(call: &mut Call, request: FetchRequest) -> FetchResponse {
    if !FULL_EPOCHS.contains(&request.session_epoch) {
        return FetchResponse { error: Code::FetchSessionIdNotFound, ..Default::default() };
    }
    let (broker, version) = (call.broker().clone(), call.version);
    let mut view = View::new(broker.cluster());
    let (mut response, mut ranges) = (FetchResponse::default(), Vec::new());
    for WantedTopic { name, id, partitions } in request.topics {
        let mut topic = view.topic(if version < 13 { Name::Text(&name) } else { Name::Id(id) }).await;
        let mut rows = Vec::with_capacity(partitions.len());
        for WantedPartition { index, offset, max_bytes, .. } in partitions {
            let wanted =
                view.partition(&mut topic, index).await.map_err(|refusal| refusal.code).and_then(|partition| {
                    let from = Offset(offset.try_into().map_err(|_| Code::OffsetOutOfRange)?);
                    Ok(Wanted { range: partition.range, from, max_bytes: size(max_bytes) })
                });
            rows.push(FetchedPartition { index, error: wanted.err().unwrap_or_default(), ..Default::default() });
            ranges.extend(wanted);
        }
        response.topics.push(FetchedTopic { name, id, partitions: rows });
    }

    // Earlier partitions have first claim on the room, and not every client takes turns by itself.
    let first = ranges.iter().position(|wanted| Some(wanted.range) == call.passed_over).unwrap_or(0);
    ranges.rotate_left(first);
    let has_refusal = response.topics.iter().flat_map(|topic| &topic.partitions).any(|row| row.error != Code::None);
    let gather = Gather {
        ranges: &ranges,
        min_bytes: if has_refusal { 0 } else { size(request.min_bytes) },
        max_bytes: size(request.max_bytes),
        wait: Duration::from_millis(size(request.max_wait_ms) as u64),
        memory: &call.frontend.limits.records,
    };
    let Gathered { ranges: mut found, passed_over, memory } = broker.gather(gather).await;
    (call.passed_over, call.held) = (passed_over, memory);
    ranges.rotate_right(first);
    found.rotate_right(first);

    let metadata = broker.cluster().metadata();
    let rows = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|row| row.error == Code::None);
    for ((row, wanted), found) in rows.zip(ranges).zip(found) {
        match found {
            Ok(found) => {
                (row.high_watermark, row.last_stable_offset) = (found.end.0 as i64, found.end.0 as i64);
                row.log_start = log_start(&metadata, wanted.range).min(row.high_watermark);
                row.records = Records(found.batches.iter().map(|batch| batch.bytes().clone()).collect());
            }
            Err(error) => row.error = Refusal::from(error).for_client(version >= 6).code,
        }
    }
    response
}

fn size(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}
