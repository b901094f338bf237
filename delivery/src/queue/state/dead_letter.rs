//! The task that moves records which have had all their attempts to the dead-letter topic.
//!
//! Promise: a record is finished with only after its letter is stored. A failover in between stores the letter twice.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use rangelog_broker::{Addressee, ReadPath, Session};
use rangelog_cluster::{NewTopic, Topic};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    access::AUDIT_TARGET,
    batch::{BatchBuilder, Compression, Header, MAX_HEADERS, Record, Records},
    routing::range_for_key,
    topic::{MAX_BATCH_BYTES, dead_letter_name},
    units::format_size,
};

use super::Queue;
use crate::{
    coordinator::Group,
    queue::{QueueIo, TopicRange, range_queue::KeyQueueId},
};

const LETTERS_AT_ONCE: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

struct Letter {
    source: TopicRange,
    id: KeyQueueId,
    offset: Offset,
    attempts: u32,
}

enum Sent {
    Stored,
    /// Compaction has removed the record, since a later one has its key.
    RecordIsSuperseded,
    RecordIsGone,
}

/// Starts a task that ends when the queue has no dying record left.
pub(super) fn start(group: Group, io: &Arc<QueueIo>) {
    let shared = io.clone();
    io.runtime.spawn("dead letters", async move { _ = send_all(&group, &shared).await });
}

async fn send_all(group: &Group, io: &QueueIo) -> Result<()> {
    loop {
        let letters = group.with_same(|queue: &mut Queue, _| {
            let dying = queue.backlog.range_queues().flat_map(|(source, range_queue)| {
                range_queue.dying().map(move |(id, it)| Letter { source, id, offset: it.from, attempts: it.attempts })
            });
            let letters = Vec::from_iter(dying.take(LETTERS_AT_ONCE));
            queue.is_sending_dead_letters = !letters.is_empty();
            letters
        })?;
        if letters.is_empty() {
            return Ok(());
        }
        // A deposed coordinator must not give up on a record that its successor has seen acknowledged.
        group.sync().await?;
        let outcomes = join_all(letters.iter().map(|letter| send(io, group.name(), letter))).await;
        group.with_same(|queue: &mut Queue, cx| {
            for (Letter { source, id, offset, .. }, outcome) in letters.into_iter().zip(outcomes) {
                queue.backlog.edit(source, |range_queue| match outcome {
                    Ok(Sent::Stored | Sent::RecordIsSuperseded) => range_queue.on_dead_letter(id, offset, None),
                    Ok(Sent::RecordIsGone) => range_queue.on_dead_letter_lost(id, offset),
                    Err(error) => {
                        tracing::warn!(queue = ?group.name(), %error, "cannot store a dead letter; it will be tried again");
                        range_queue.on_dead_letter(id, offset, Some(cx.now + RETRY_PAUSE));
                    }
                });
            }
            queue.reconsider(cx);
        })?;
    }
}

async fn send(io: &QueueIo, queue: &str, letter: &Letter) -> Result<Sent> {
    let TopicRange { topic, range } = letter.source;
    let origin = io.cluster.metadata().topic_by_id(topic).cloned();
    let origin = origin.ok_or_else(|| ErrorKind::UnknownTopic.error("the record's topic has been deleted"))?;
    let Some(mut record) = read(&io.broker.reads, &origin, range, letter.offset).await? else {
        let metadata = io.cluster.metadata();
        let is_retained = metadata.range_of(&origin, range).is_some_and(|range| range.start <= letter.offset);
        return Ok(if is_retained && metadata.may_have_gaps(&origin) {
            Sent::RecordIsSuperseded
        } else {
            Sent::RecordIsGone
        });
    };

    let headers = [
        ("rangelog.queue", queue.to_owned()),
        ("rangelog.topic", origin.name.clone()),
        ("rangelog.range", range.to_string()),
        ("rangelog.offset", letter.offset.to_string()),
        ("rangelog.timestamp", record.timestamp.to_string()),
        ("rangelog.attempts", letter.attempts.to_string()),
    ];
    record.headers.truncate(MAX_HEADERS - headers.len());
    record.headers.extend(headers.map(|(name, value)| Header { name: name.to_owned(), value: Some(value.into()) }));
    record.timestamp = io.runtime.now_ms();

    let topic = dead_letter_topic(io, queue, &origin).await?;
    if topic.settings.batch_rules.needs_keys {
        // It would be refused for ever. No other record has this key, so compaction keeps the letter.
        record.key.get_or_insert_with(|| format!("{}/{range}/{}", origin.name, letter.offset).into());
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

/// The record, unless retention or compaction has removed it.
async fn read(reads: &ReadPath, topic: &Arc<Topic>, range: u32, offset: Offset) -> Result<Option<Record>> {
    let read = match reads.read_range(topic, range, offset, 1).await {
        Err(error) if error.kind() == ErrorKind::OffsetOutOfRange => return Ok(None),
        read => read?,
    };
    if let Some((at, record)) = Records::new(read.batches, offset).next().transpose()? {
        return Ok((at == offset).then_some(record));
    }
    let unread = || ErrorKind::Unavailable.error(format!("offset {offset} cannot be read yet"));
    (read.next > offset).then_some(None).ok_or_else(unread)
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
