//! The task that moves records which have had all their attempts to the dead-letter topic.
//!
//! Promise: a record is finished with only after its letter is stored. A failover in between stores the letter twice.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use rangelog_broker::{Addressee, Log, Session, TailReader};
use rangelog_cluster::{NewTopic, Topic};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    access::AUDIT_TARGET,
    batch::{BatchBuilder, Compression, Header, MAX_HEADERS, Record, Records},
    group::DeadLetters,
    kafka_settings::TAKES_DEAD_LETTERS,
    routing::range_for_key,
    topic::{MAX_BATCH_BYTES, dead_letter_name},
    transaction::Isolation,
    units::format_size,
};
use rangelog_runtime::WarningLimiter;
use tokio::time::{sleep, timeout};

use super::Server;
use crate::{
    coordinator::Group,
    queue::{
        QueueIo, TopicRange,
        backlog::{log_of, start_of},
        range_queue::{KeyQueue, KeyQueueId},
    },
};

const LETTERS_AT_ONCE: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// After a round in which no letter could be stored, since thousands may be failing for one reason.
const ROUND_PAUSE: Duration = Duration::from_millis(50);
/// A record that cannot be read must not hold up the other letters for longer.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

struct Letter {
    source: TopicRange,
    id: KeyQueueId,
    offset: Offset,
    attempts: u32,
    is_rejected: bool,
}

enum Sent {
    Stored,
    /// Compaction has removed the record, since a later one has its key; or the group no longer wants letters.
    Needless,
    RecordIsGone,
}

/// Starts a task that ends when the queue has no dying record left.
pub(super) fn start<S: Server>(group: Group, io: &Arc<QueueIo>) {
    let shared = io.clone();
    io.runtime.spawn("dead letters", async move { _ = send_all::<S>(&group, &shared).await });
}

async fn send_all<S: Server>(group: &Group, io: &QueueIo) -> Result<()> {
    let warnings = WarningLimiter::default();
    loop {
        let (letters, policy) = group.with_same(|queue: &mut S, cx| {
            let dying = queue.backlog().range_queues().flat_map(|(source, range_queue)| {
                range_queue.dying().map(move |(id, &KeyQueue { from, attempts, is_rejected, .. })| Letter {
                    source,
                    id,
                    offset: from,
                    attempts,
                    is_rejected,
                })
            });
            let letters = Vec::from_iter(dying.take(LETTERS_AT_ONCE));
            queue.tasks().is_sending_dead_letters = !letters.is_empty();
            (letters, queue.backlog().takers.dead_letters(cx))
        })?;
        if letters.is_empty() {
            return Ok(());
        }
        // A deposed coordinator must not give up on a record that its successor has seen acknowledged.
        group.sync().await?;
        let outcomes = join_all(letters.iter().map(|letter| send(io, group.name(), &policy, letter))).await;
        if let Some(error) = outcomes.iter().find_map(|outcome| outcome.as_ref().err()).filter(|_| warnings.is_due()) {
            tracing::warn!(queue = ?group.name(), %error, "cannot store a dead letter; it will be tried again");
        }
        let have_all_failed = outcomes.iter().all(Result::is_err);
        group.with_same(|queue: &mut S, cx| {
            // A letter that has failed waits until all the others have had their turn.
            let dying: usize = queue.backlog().range_queues().map(|(_, it)| it.dying_count()).sum();
            let retry = cx.now + RETRY_PAUSE + ROUND_PAUSE * (dying / LETTERS_AT_ONCE) as u32;
            for (Letter { source, id, offset, .. }, outcome) in letters.into_iter().zip(outcomes) {
                queue.backlog().edit(source, |range_queue| match outcome {
                    Ok(Sent::Stored | Sent::Needless) => range_queue.on_dead_letter(id, offset, None),
                    Ok(Sent::RecordIsGone) => range_queue.on_dead_letter_lost(id, offset),
                    Err(_) => range_queue.on_dead_letter(id, offset, Some(retry)),
                });
            }
            queue.reconsider(cx);
        })?;
        if have_all_failed {
            sleep(ROUND_PAUSE).await;
        }
    }
}

async fn send(io: &QueueIo, queue: &str, policy: &DeadLetters, letter: &Letter) -> Result<Sent> {
    let metadata = io.cluster.metadata();
    let origin = metadata.topic_by_id(letter.source.topic);
    let origin = origin.ok_or_else(|| ErrorKind::UnknownTopic.error("the record's topic has been deleted"))?;
    let Some(log) = log_of(&metadata, letter.source) else { return Ok(Sent::RecordIsGone) };
    let Some(record) = read(io, log, letter.offset).await? else {
        let metadata = io.cluster.metadata();
        let is_retained =
            log_of(&metadata, letter.source).is_some() && start_of(&metadata, letter.source) <= letter.offset;
        return Ok(if is_retained && metadata.may_have_gaps(origin) { Sent::Needless } else { Sent::RecordIsGone });
    };
    let (topic, mut record) = match policy {
        DeadLetters::Dropped => return Ok(Sent::Needless),
        DeadLetters::Beside => (dead_letter_topic(io, queue, origin).await?, letter.copy(queue, origin, record)),
        DeadLetters::Reported { topic, copies_record } => {
            (topic_for_reports(io, topic).await?, letter.report(queue, origin, copies_record.then_some(record)))
        }
    };
    record.timestamp = io.runtime.now_ms();
    if topic.settings.batch_rules.needs_keys {
        // It would be refused for ever. No other record has this key, so compaction keeps the letter.
        record
            .key
            .get_or_insert_with(|| format!("{}/{}/{}", origin.name, letter.source.number(), letter.offset).into());
    }
    let range = record.key.as_deref().map_or(0, |key| range_for_key(key, topic.ranges.made()));
    let mut batch = BatchBuilder::with_capacity(0);
    batch.push(&record);
    // The record may have fitted its own topic only because it was compressed.
    let fits = batch.encoded_len() as u64 <= topic.settings.max_message_bytes;
    let batch = batch.finish_compressed(None, if fits { Compression::None } else { Compression::Zstd });
    let to = if topic.lineage.is_some() { Addressee::Topic } else { Addressee::Part(range) };
    Session::new(&io.broker.writes).append(&topic, to, batch).await.await?;
    io.runtime.counter("rangelog_queue_dead_letters_total").increment(1);
    Ok(Sent::Stored)
}

/// What a queue puts after a dead letter's own headers, in this order.
pub const LETTER_HEADERS: [&str; 6] = [
    "rangelog.queue",
    "rangelog.topic",
    "rangelog.range",
    "rangelog.offset",
    "rangelog.timestamp",
    "rangelog.attempts",
];

impl Letter {
    /// The record, with where it came from.
    fn copy(&self, queue: &str, origin: &Topic, record: Record) -> Record {
        let values = [
            queue.to_owned(),
            origin.name.clone(),
            self.source.number().to_string(),
            self.offset.to_string(),
            record.timestamp.to_string(),
            self.attempts.to_string(),
        ];
        with_headers(record, LETTER_HEADERS.into_iter().zip(values))
    }

    /// As Kafka writes one (KIP-1191): without the record's own headers.
    fn report(&self, group: &str, origin: &Topic, record: Option<Record>) -> Record {
        let why = if self.is_rejected {
            "Offset rejected by client."
        } else {
            "Offset delivery count exceeded the threshold."
        };
        let headers = [
            ("__dlq.errors.topic", origin.name.clone()),
            ("__dlq.errors.partition", self.source.number().to_string()),
            ("__dlq.errors.offset", self.offset.to_string()),
            ("__dlq.errors.group", group.to_owned()),
            ("__dlq.errors.delivery.count", self.attempts.to_string()),
            ("__dlq.errors.message", why.to_owned()),
        ];
        with_headers(Record { headers: Vec::new(), ..record.unwrap_or_default() }, headers.into_iter())
    }
}

fn with_headers(mut record: Record, headers: impl ExactSizeIterator<Item = (&'static str, String)>) -> Record {
    record.headers.truncate(MAX_HEADERS - headers.len());
    record.headers.extend(headers.map(|(name, value)| Header { name: name.to_owned(), value: Some(value.into()) }));
    record
}

/// The record, unless retention or compaction has removed it. It has been delivered, so its transaction does not matter.
async fn read(io: &QueueIo, log: Log, offset: Offset) -> Result<Option<Record>> {
    let mut reader = TailReader::new(&io.broker.reads, Isolation::Uncommitted);
    reader.seek(log, offset);
    let unread = |_| ErrorKind::Unavailable.error(format!("offset {offset} cannot be read just now"));
    let batches = match timeout(READ_TIMEOUT, reader.next(1)).await.map_err(unread)?.1 {
        Err(error) if error.kind() == ErrorKind::OffsetOutOfRange => return Ok(None),
        tailed => tailed?.batches,
    };
    Ok(Records::new(batches, offset).next().transpose()?.and_then(|(at, record)| (at == offset).then_some(record)))
}

/// The topic must have agreed, or whoever may alter a group could have the cluster write to any topic.
async fn topic_for_reports(io: &QueueIo, name: &str) -> Result<Arc<Topic>> {
    let topic = io.broker.topics.get(name).await?;
    if topic.overrides.get(TAKES_DEAD_LETTERS).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(topic);
    }
    Err(ErrorKind::Conflict.error(format!("topic {name} takes no dead letters; set its {TAKES_DEAD_LETTERS} to true")))
}

/// It is created whatever `topics.auto_create` says, since the record has nowhere else to go.
async fn dead_letter_topic(io: &QueueIo, queue: &str, origin: &Topic) -> Result<Arc<Topic>> {
    let name = dead_letter_name(&origin.name);
    match io.broker.topics.get(&name).await {
        Err(error) if error.kind() == ErrorKind::UnknownTopic => {}
        found => return found,
    }
    // The retention is spelt out for nodes of format level 1, and for a copy under another name.
    let settings = [("max.message.bytes", format_size(MAX_BATCH_BYTES as u64)), ("retention.ms", "-1".to_owned())];
    let settings = settings.map(|(key, value)| (key.to_owned(), value)).into();
    let created = io.cluster.create_topic(NewTopic { name: name.clone(), settings, ..NewTopic::default() }).await;
    let outcome = created.as_ref().map_or_else(|error| error.kind().name(), |_| "done");
    tracing::info!(target: AUDIT_TARGET, outcome, "create topic {name:?} for the dead letters of queue {queue:?}");
    match created {
        Err(error) if error.kind() == ErrorKind::TopicExists => io.broker.topics.get(&name).await,
        created => created,
    }
}
