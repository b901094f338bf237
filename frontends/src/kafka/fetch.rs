//! Fetch. Every one is a full fetch: a client that asks for a session is told, as Kafka may tell it, that it has none.

use std::time::Duration;

use rangelog_access::Need;
use rangelog_broker::{Found, Gather, Gathered, Wanted};
use rangelog_protocol::{Error, Offset, access::Permission, batch::Batch};
use tokio::time::Instant;

use super::{
    Call,
    code::Code,
    elastic::Scans,
    names::{Name, Partition, View, log_start},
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

/// What is wanted of one partition.
pub(super) struct Ask {
    pub partition: Partition,
    pub from: u64,
    pub max_bytes: usize,
}

/// What one partition has to give.
pub(super) struct Answer {
    pub batches: Vec<Batch>,
    pub start: i64,
    pub end: i64,
}

impl Answer {
    fn of(Found { batches, end }: Found, start: i64) -> Self {
        Self { batches, start, end: end.0 as i64 }
    }
}

pub(super) async fn fetch(call: &mut Call, request: FetchRequest) -> FetchResponse {
    if !FULL_EPOCHS.contains(&request.session_epoch) {
        return FetchResponse { error: Code::FetchSessionIdNotFound, ..Default::default() };
    }
    let (broker, version) = (call.broker().clone(), call.version);
    let mut view = View::new(call, Permission::Read);
    let (mut response, mut asks) = (FetchResponse::default(), Vec::new());
    for WantedTopic { name, id, partitions } in request.topics {
        let mut topic = view.topic(if version < 13 { Name::Text(&name) } else { Name::Id(id) }).await;
        let mut rows = Vec::with_capacity(partitions.len());
        for WantedPartition { index, offset, max_bytes, .. } in partitions {
            let ask = view.partition(&mut topic, index).await.map_err(|refusal| refusal.code).and_then(|partition| {
                let from = offset.try_into().map_err(|_| Code::OffsetOutOfRange)?;
                Ok(Ask { partition, from, max_bytes: size(max_bytes) })
            });
            rows.push(FetchedPartition {
                index,
                error: ask.as_ref().err().copied().unwrap_or_default(),
                ..Default::default()
            });
            asks.extend(ask);
        }
        response.topics.push(FetchedTopic { name, id, partitions: rows });
    }

    let has_refusal = response.topics.iter().flat_map(|topic| &topic.partitions).any(|row| row.error != Code::None);
    let (min_bytes, max_bytes) = (if has_refusal { 0 } else { size(request.min_bytes) }, size(request.max_bytes));
    let deadline = Instant::now() + Duration::from_millis(size(request.max_wait_ms) as u64);
    let answers = loop {
        let scans = Scans::plan(&broker.cluster().metadata(), &asks);
        let whole = |ask: &Ask| {
            Some(Wanted { range: ask.partition.range()?, from: Offset(ask.from), max_bytes: ask.max_bytes })
        };
        let ranges = Vec::from_iter(asks.iter().filter_map(whole).chain(scans.wanted()));
        let mut found = gather(call, ranges, min_bytes, max_bytes, deadline).await;
        let scanned = found.split_off(found.len() - scans.wanted().len());
        if let Some(shown) = scans.show(&broker, scanned, max_bytes).await {
            let (metadata, mut found, mut shown) = (broker.cluster().metadata(), found.into_iter(), shown.into_iter());
            let answer = |ask: &Ask| match ask.partition.range() {
                Some(range) => found.next().map(|found| Ok(Answer::of(found?, log_start(&metadata, range)))),
                None => shown.next(),
            };
            break Vec::from_iter(asks.iter().filter_map(answer));
        }
    };

    let rows = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions).filter(|row| row.error == Code::None);
    for ((row, answer), ask) in rows.zip(answers).zip(&asks) {
        // The permission may have been revoked during the wait.
        let allowed = call.who.check_now(Need::Topic(Permission::Read, &ask.partition.topic.name));
        match allowed.map_err(Into::into).and(answer) {
            Ok(Answer { batches, start, end }) => {
                (row.high_watermark, row.last_stable_offset, row.log_start) = (end, end, start.min(end));
                row.records = Records(batches.iter().map(|batch| batch.bytes().clone()).collect());
            }
            Err(refusal) => row.error = refusal.for_client(version >= 6).code,
        }
    }
    response
}

async fn gather(
    call: &mut Call,
    mut ranges: Vec<Wanted>,
    min_bytes: usize,
    max_bytes: usize,
    deadline: Instant,
) -> Vec<Result<Found, Error>> {
    // Earlier partitions have first claim on the room, and not every client takes turns by itself.
    let first = ranges.iter().position(|wanted| Some(wanted.range) == call.passed_over).unwrap_or(0);
    ranges.rotate_left(first);
    // Those of an earlier try must go first, since a reader that holds memory may not wait for more.
    call.held.clear();
    let wait = deadline.saturating_duration_since(Instant::now());
    let gathered = call.broker().gather(Gather { ranges: &ranges, min_bytes, max_bytes, wait }).await;
    let Gathered { ranges: mut found, passed_over } = gathered;
    call.passed_over = passed_over;
    call.held.extend(found.iter().flatten().flat_map(|found| found.batches.iter().cloned()));
    found.rotate_right(first);
    found
}

fn size(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}
