//! Reads a fetch's partitions: finds them, gathers their records, and checks that the client may still have them.

use std::{collections::BTreeMap, time::Duration};

use rangelog_access::Need;
use rangelog_broker::{Found, Gather, Gathered, Log, Quiet, Wanted};
use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, ErrorKind, Offset, access::Permission, transaction::Isolation};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::time::{Instant, sleep};

use super::{
    aborted,
    partition::{Answer, Ask, Key, Position, Row, TopicKey},
    session::Session,
};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    names::{Name, Partition, View},
};

/// Some clients ask again at once after any refusal, however final.
const UNREADABLE_PAUSE: Duration = Duration::from_millis(500);

/// What a fetch waits for, and how much it takes.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub deadline: Instant,
    pub isolation: Isolation,
}

impl Answer {
    fn of(found: Result<Found, Error>, partition: &Partition, metadata: &Metadata) -> Result<Self, Refusal> {
        let Found { mut batches, end, stable, aborted } = found.map_err(Refusal::of_partition)?;
        let aborted = aborted::list(&mut batches, &aborted);
        let start = partition.log_start(metadata);
        let [end, stable] = [end, stable].map(|offset| offset.0 as i64);
        Ok(Self { batches, start, end, stable: stable.max(start).min(end), aborted })
    }
}

/// Whether a partition has come to a range that is narrower than it.
fn is_unreadable(error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidArgument
}

/// A row for each of `wanted`, and then one for each of the session's quiet partitions that changed meanwhile.
pub(super) async fn read(
    call: &mut Call,
    wanted: Vec<(Key, Position)>,
    mut limits: Limits,
    mut session: Option<&mut Session>,
) -> Vec<Row> {
    let (mut refusals, mut asks) = find(call, wanted).await;
    if refusals.iter().any(|(_, refusal)| refusal.is_some()) {
        limits.min_bytes = 0;
    }

    let wanted = |ask: &Ask| Wanted { log: ask.partition.log(), from: Offset(ask.from), max_bytes: ask.max_bytes };
    let logs = Vec::from_iter(asks.iter().map(wanted));
    // Earlier partitions have first claim on the room, and not every client takes turns by itself. A session does.
    let first = call.fetches.passed_over.filter(|_| session.is_none());
    let gathered = gather(call, logs, first, limits, session.as_deref_mut().map(|it| &mut it.quiet)).await;
    let mut found = gathered.logs;
    for (range, woken) in gathered.woken {
        let (key, ask) = session.as_deref_mut().expect("only a session has quiet ranges").on_woken(range);
        refusals.push((key, None));
        asks.push(ask);
        found.push(woken);
    }
    assert_eq!(found.len(), asks.len(), "a fetch must have one outcome for each partition that it read");
    if let Some(at) = found.iter().position(|found| found.as_ref().is_err_and(is_unreadable)) {
        if let Err(error) = &found[at]
            && call.frontend.unreadable_warning.is_due()
        {
            tracing::warn!(topic = asks[at].partition.topic.name, "refused a Kafka client's fetch: {error}");
        }
        if call.held.is_empty() {
            sleep(UNREADABLE_PAUSE).await;
        }
    }

    let metadata = call.backend.cluster.metadata();
    let mut answers = asks.into_iter().zip(found);
    let row = |(key, refusal)| {
        if let Some(code) = refusal {
            return Row { key, partition: None, answer: Err(code) };
        }
        let (Ask { partition, from, .. }, found) = answers.next().expect("every ask has an answer");
        let found = sabotaged(&call.backend.runtime, found, Offset(from));
        // The permission may have been revoked during the wait.
        let allowed = call.who.check_now(Need::Topic(Permission::Read, &partition.topic.name));
        let answer = allowed.map_err(Refusal::from).and(Answer::of(found, &partition, &metadata));
        let answer = answer.map_err(|refusal| refusal.for_client(call.version >= 6).code);
        Row { key, partition: Some(partition), answer }
    };
    refusals.into_iter().map(row).collect()
}

/// Outside a simulation, this changes nothing.
fn sabotaged(runtime: &Runtime, found: Result<Found, Error>, from: Offset) -> Result<Found, Error> {
    match found {
        Err(_) if runtime.sabotaged(Sabotage::FetchHidesFailure) => {
            Ok(Found { batches: Vec::new(), end: from, stable: from, aborted: Vec::new() })
        }
        Ok(mut found) if runtime.sabotaged(Sabotage::FetchSkipsBegunBatch) => {
            found.batches.retain(|batch| batch.base_offset() >= from);
            Ok(found)
        }
        found => found,
    }
}

/// Each key with the code that it is refused with, if any, and an ask for each that is not refused.
async fn find(call: &Call, wanted: Vec<(Key, Position)>) -> (Vec<(Key, Option<Code>)>, Vec<Ask>) {
    let mut view = View::new(call, Permission::Read);
    let mut topics = BTreeMap::new();
    let mut refusals = Vec::with_capacity(wanted.len());
    let mut asks = Vec::with_capacity(wanted.len());
    for (key, Position { offset, max_bytes }) in wanted {
        if !topics.contains_key(&key.topic) {
            let name = match &key.topic {
                TopicKey::Name(name) => Name::Text(name),
                TopicKey::Id(id) => Name::Id(*id),
            };
            topics.insert(key.topic.clone(), view.topic(name).await);
        }
        let topic = topics.get_mut(&key.topic).expect("it has just been looked up");
        let ask = view.partition(topic, key.index).await.map_err(|refusal| refusal.code).and_then(|partition| {
            let from = offset.try_into().map_err(|_| Code::OffsetOutOfRange)?;
            Ok(Ask { partition, from, max_bytes })
        });
        refusals.push((key, ask.as_ref().err().copied()));
        asks.extend(ask);
    }
    (refusals, asks)
}

/// Gives the first claim on the room to `first`, and to those after it.
async fn gather(
    call: &mut Call,
    mut logs: Vec<Wanted>,
    first: Option<Log>,
    Limits { min_bytes, max_bytes, deadline, isolation }: Limits,
    quiet: Option<&mut Quiet>,
) -> Gathered {
    let first = logs.iter().position(|wanted| Some(wanted.log) == first).unwrap_or(0);
    logs.rotate_left(first);
    let wait = deadline.saturating_duration_since(Instant::now());
    let mut gathered =
        call.backend.reads.gather(Gather { logs: &logs, quiet, isolation, min_bytes, max_bytes, wait }).await;
    call.fetches.passed_over = gathered.passed_over;
    let all = gathered.logs.iter().chain(gathered.woken.iter().map(|(_, found)| found));
    call.held.extend(all.flatten().flat_map(|found| found.batches.iter().cloned()));
    gathered.logs.rotate_right(first);
    gathered
}
