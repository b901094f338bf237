//! Fetch, with or without a session (KIP-227).
//!
//! A full fetch names all its partitions, is answered for all, and may open a session. An incremental one names only
//! those that the client has added or moved, and is answered for those that have records, an error or new bounds.

mod aborted;
mod cache;
mod partition;
mod read;
mod session;
mod slots;

use std::{collections::VecDeque, time::Duration};

use rangelog_broker::Log;
use rangelog_runtime::Sabotage;
use tokio::time::Instant;

pub(super) use self::cache::Sessions;
use self::{
    aborted::Aborted,
    cache::Checkout,
    partition::{Answer, Key, Position, Row, TopicKey},
    read::{Limits, read},
    session::Session,
};
use super::{
    Call,
    code::Code,
    quotas,
    transactions::isolation,
    wire::{Records, Uuid, messages},
};

/// The session epoch of a full fetch that wants no session.
const FINAL_EPOCH: i32 = -1;
/// The session epoch of a full fetch that asks for a session.
const INITIAL_EPOCH: i32 = 0;
const NO_SESSION: i32 = 0;
/// One is enough. The limit keeps a client that opens a session with every fetch from filling the cache.
const SESSIONS_PER_CONNECTION: usize = 8;

messages! { Decode:
    struct FetchRequest {
        _replica_id: i32 [..=14],
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = FINAL_EPOCH,
        topics: Vec<WantedTopic>,
        forgotten: Vec<ForgottenTopic> [7..],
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
    struct ForgottenTopic { name: String [..=12], id: Uuid [13..], partitions: Vec<i32> }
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
        aborted_transactions: Vec<Aborted>,
        preferred_replica: i32 [11..] = -1,
        records: Records,
    }
}

/// What a connection remembers from one fetch to the next.
#[derive(Default)]
pub(super) struct History {
    /// The first partition that the last fetch had no room for.
    passed_over: Option<Log>,
    /// The sessions that the connection has opened, oldest first.
    opened: VecDeque<i32>,
}

pub(super) async fn fetch(call: &mut Call, request: FetchRequest) -> FetchResponse {
    let asked = request.limits();
    let limits = quotas::fetch_allowance(call, asked.deadline).await.map(|bytes| asked.within(bytes));
    let answered = if [FINAL_EPOCH, INITIAL_EPOCH].contains(&request.session_epoch) {
        full(call, request, limits).await
    } else {
        incremental(call, request, limits).await
    };
    let response = answered.unwrap_or_else(|error| FetchResponse { error, ..Default::default() });
    FetchResponse { throttle_ms: quotas::charge_fetch(call, || response.record_bytes()), ..response }
}

/// Here and below, a fetch that has no `limits` is throttled, and reads nothing.
async fn full(call: &mut Call, request: FetchRequest, limits: Option<Limits>) -> Result<FetchResponse, Code> {
    let sessions = call.frontend.fetch_sessions.clone();
    if request.session_id != NO_SESSION {
        sessions.close(&call.who, request.session_id);
    }
    let Some(limits) = limits else { return Ok(FetchResponse::default()) };
    let wanted = request.wanted(call.version);
    if request.session_epoch == INITIAL_EPOCH {
        let mut session = Session::new(call);
        session.update(wanted.iter().cloned(), []);
        if let Some(checkout) = sessions.open(&call.who, &session) {
            call.fetches.opened.push_back(checkout.id);
            if call.fetches.opened.len() > SESSIONS_PER_CONNECTION {
                sessions.close(&call.who, call.fetches.opened.pop_front().expect("there are too many"));
            }
            return in_session(call, checkout, session, Some(limits)).await;
        }
    }
    Ok(response(NO_SESSION, read(call, wanted, limits, None).await))
}

async fn incremental(call: &mut Call, request: FetchRequest, limits: Option<Limits>) -> Result<FetchResponse, Code> {
    let is_next = |session: &Session| session.check(request.session_epoch, uses_topic_ids(call.version));
    let (checkout, mut session) = call.frontend.fetch_sessions.check_out(&call.who, request.session_id, is_next)?;
    let is_sabotaged = call.backend.runtime.sabotaged(Sabotage::SessionKeepsOffset);
    let moved = if is_sabotaged { Vec::new() } else { request.wanted(call.version) };
    session.update(moved, request.forgotten(call.version));
    if session.is_empty() {
        // As in Kafka, a session ends when its last partition is forgotten.
        drop(checkout);
        let Some(limits) = limits else { return Ok(FetchResponse::default()) };
        return Ok(response(NO_SESSION, read(call, request.wanted(call.version), limits, None).await));
    }
    if !checkout.make_room_for(&session) {
        return Err(Code::FetchSessionIdNotFound);
    }
    in_session(call, checkout, session, limits).await
}

async fn in_session(
    call: &mut Call,
    checkout: Checkout,
    mut session: Session,
    limits: Option<Limits>,
) -> Result<FetchResponse, Code> {
    let mut rows = Vec::new();
    if let Some(limits) = limits {
        let due = session.due(call.backend.cluster.metadata(), call.who.address());
        // A session that has lost its room in the cache must not live on in a fetch that waits.
        let reading = checkout.unless_closed(read(call, due, limits, Some(&mut session)));
        rows = reading.await.ok_or(Code::FetchSessionIdNotFound)?;
    }
    session.keep_news(&mut rows);
    let id = checkout.id;
    checkout.give_back(session);
    Ok(response(id, rows))
}

fn uses_topic_ids(version: i16) -> bool {
    version >= 13
}

impl TopicKey {
    fn new(version: i16, name: &str, id: Uuid) -> Self {
        if uses_topic_ids(version) { Self::Id(id) } else { Self::Name(name.into()) }
    }
}

impl FetchRequest {
    fn wanted(&self, version: i16) -> Vec<(Key, Position)> {
        let topics = self.topics.iter().flat_map(|WantedTopic { name, id, partitions }| {
            let topic = TopicKey::new(version, name, *id);
            partitions.iter().map(move |&WantedPartition { index, offset, max_bytes, .. }| {
                (Key { topic: topic.clone(), index }, Position { offset, max_bytes: size(max_bytes) })
            })
        });
        topics.collect()
    }

    fn forgotten(&self, version: i16) -> impl Iterator<Item = Key> {
        self.forgotten.iter().flat_map(move |ForgottenTopic { name, id, partitions }| {
            let topic = TopicKey::new(version, name, *id);
            partitions.iter().map(move |&index| Key { topic: topic.clone(), index })
        })
    }

    fn limits(&self) -> Limits {
        let deadline = Instant::now() + Duration::from_millis(size(self.max_wait_ms) as u64);
        Limits {
            min_bytes: size(self.min_bytes),
            max_bytes: size(self.max_bytes),
            deadline,
            isolation: isolation(self.isolation_level),
        }
    }
}

fn response(session_id: i32, rows: Vec<Row>) -> FetchResponse {
    let topics = rows.chunk_by(|one, next| one.key.topic == next.key.topic).map(|rows| {
        let partitions = rows.iter().map(FetchedPartition::of).collect();
        match &rows[0].key.topic {
            TopicKey::Name(name) => FetchedTopic { name: name.to_string(), partitions, ..Default::default() },
            TopicKey::Id(id) => FetchedTopic { id: *id, partitions, ..Default::default() },
        }
    });
    FetchResponse { session_id, topics: topics.collect(), ..Default::default() }
}

impl Limits {
    /// These limits, cut to a quota's `bytes`. Whole batches seldom fill those exactly, so half is enough to answer.
    fn within(self, bytes: usize) -> Self {
        Self { min_bytes: self.min_bytes.min(bytes.div_ceil(2)), max_bytes: self.max_bytes.min(bytes), ..self }
    }
}

impl FetchResponse {
    fn record_bytes(&self) -> usize {
        let partitions = self.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.flat_map(|partition| &partition.records.0).map(|batch| batch.len()).sum()
    }
}

impl FetchedPartition {
    fn of(row: &Row) -> Self {
        let index = row.key.index;
        match &row.answer {
            Ok(Answer { batches, start, end, stable, aborted }) => Self {
                index,
                high_watermark: *end,
                last_stable_offset: *stable,
                aborted_transactions: aborted.clone(),
                log_start: *start.min(end),
                records: Records(batches.iter().map(|batch| batch.bytes().clone()).collect()),
                ..Default::default()
            },
            Err(error) => Self { index, error: *error, ..Default::default() },
        }
    }
}

fn size(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}
