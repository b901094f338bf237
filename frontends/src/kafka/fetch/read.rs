//! Reads a fetch's partitions: finds them, gathers their ranges, and checks that the client may still have them.

use std::collections::BTreeMap;

use rangelog_access::Need;
use rangelog_broker::{Found, Gather, Gathered, Quiet, Wanted};
use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, Offset, RangeId, access::Permission, batch::Batch};
use tokio::time::Instant;

use super::{Key, Position, TopicKey, session::Session};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    elastic::Scans,
    names::{Name, Partition, View, log_start},
};

/// What a fetch waits for, and how much it takes.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub deadline: Instant,
}

/// What is wanted of one partition.
pub(in crate::kafka) struct Ask {
    pub partition: Partition,
    pub from: u64,
    pub max_bytes: usize,
}

/// What one partition has to give.
pub(in crate::kafka) struct Answer {
    pub batches: Vec<Batch>,
    pub start: i64,
    pub end: i64,
}

impl Answer {
    fn of(found: Result<Found, Error>, range: RangeId, metadata: &Metadata) -> Result<Self, Refusal> {
        let Found { batches, end } = found?;
        Ok(Self { batches, start: log_start(metadata, range), end: end.0 as i64 })
    }
}

pub(super) struct Row {
    pub key: Key,
    /// `None` if it was refused before it was read.
    pub partition: Option<Partition>,
    pub answer: Result<Answer, Code>,
}

/// A row for each of `wanted`, and then one for each of the session's quiet partitions that changed meanwhile.
pub(super) async fn read(
    call: &mut Call,
    wanted: Vec<(Key, Position)>,
    mut limits: Limits,
    mut session: Option<&mut Session>,
) -> Vec<Row> {
    let broker = call.broker().clone();
    let (mut refusals, mut asks) = find(call, wanted).await;
    if refusals.iter().any(|(_, refusal)| refusal.is_some()) {
        limits.min_bytes = 0;
    }

    let answers = loop {
        let scans = Scans::plan(&broker.cluster().metadata(), &asks);
        let whole = |ask: &Ask| {
            let range = ask.partition.range()?;
            Some(Wanted { range, from: Offset(ask.from), max_bytes: ask.max_bytes, may_go_quiet: true })
        };
        let ranges = Vec::from_iter(asks.iter().filter_map(whole).chain(scans.wanted()));
        // Earlier ranges have first claim on the room, and not every client takes turns by itself. A session does
        // that for its partitions, but scans do not follow their order.
        let first = call.fetches.passed_over.filter(|_| session.is_none() || scans.wanted().len() > 0);
        let gathered = gather(call, ranges, first, limits, session.as_deref_mut().map(Session::quiet)).await;

        let mut found = gathered.ranges;
        let scanned = found.split_off(found.len() - scans.wanted().len());
        for (range, woken) in gathered.woken {
            let (key, ask) = session.as_deref_mut().expect("only a session has quiet ranges").on_woken(range);
            refusals.push((key, None));
            asks.push(ask);
            found.push(woken);
        }
        if let Some(shown) = scans.show(&broker, scanned, limits.max_bytes).await {
            let metadata = broker.cluster().metadata();
            let mut found = found.into_iter();
            let mut shown = shown.into_iter();
            let answer = |ask: &Ask| match ask.partition.range() {
                Some(range) => found.next().map(|found| Answer::of(found, range, &metadata)),
                None => shown.next(),
            };
            break Vec::from_iter(asks.iter().filter_map(answer));
        }
    };

    let mut answers = asks.into_iter().zip(answers);
    let row = |(key, refusal)| {
        if let Some(code) = refusal {
            return Row { key, partition: None, answer: Err(code) };
        }
        let (Ask { partition, .. }, answer) = answers.next().expect("every ask has an answer");
        // The permission may have been revoked during the wait.
        let allowed = call.who.check_now(Need::Topic(Permission::Read, &partition.topic.name));
        let answer = allowed.map_err(Refusal::from).and(answer);
        let answer = answer.map_err(|refusal| refusal.for_client(call.version >= 6).code);
        Row { key, partition: Some(partition), answer }
    };
    refusals.into_iter().map(row).collect()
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

/// Gives the first claim on the room to the range `first`, and to those after it.
async fn gather(
    call: &mut Call,
    mut ranges: Vec<Wanted>,
    first: Option<RangeId>,
    Limits { min_bytes, max_bytes, deadline }: Limits,
    quiet: Option<&mut Quiet>,
) -> Gathered {
    let first = ranges.iter().position(|wanted| Some(wanted.range) == first).unwrap_or(0);
    ranges.rotate_left(first);
    // Those of an earlier try must go first, since a reader that holds memory may not wait for more.
    call.held.clear();
    let wait = deadline.saturating_duration_since(Instant::now());
    let mut gathered = call.broker().gather(Gather { ranges: &ranges, quiet, min_bytes, max_bytes, wait }).await;
    call.fetches.passed_over = gathered.passed_over;
    let all = gathered.ranges.iter().chain(gathered.woken.iter().map(|(_, found)| found));
    call.held.extend(all.flatten().flat_map(|found| found.batches.iter().cloned()));
    gathered.ranges.rotate_right(first);
    gathered
}
