//! The task that reads for a queue: ahead of its workers within a bound, and again where a range queue needs it.
//!
//! It is told of commits, so a queue with nothing to read does no I/O. What it reads is committed, so a chunk is true
//! whenever it arrives, and a range queue takes from it whatever it still needs.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use prost::Message;
use rangelog_broker::{Log, TailReader, Tailed};
use rangelog_protocol::{
    ErrorKind, Offset, Result, api,
    batch::{Header, Record, Records},
    transaction::Isolation,
    units::format_size,
};
use tokio::sync::watch;

use super::Server;
use crate::{
    coordinator::{Context, Group},
    queue::{
        QueueIo, TopicRange,
        backlog::{log_of, start_of},
        range_queue::{Chunk, Item, RangeQueue},
    },
};

/// Once a queue or its node has prefetched this much, the queue reads only for takes that are waiting.
const QUEUE_BYTES: usize = 32 << 20;
const NODE_BYTES: usize = 128 << 20;
const READ_AHEAD_BYTES: usize = 512 << 10;
const READ_AGAIN_BYTES: usize = 128 << 10;
/// A chunk ends here even within a batch, whose rest is read again later.
const CHUNK_BYTES: usize = 2 << 20;
/// With the others of its take, a record must fit one message between nodes.
const MAX_RECORD_BYTES: usize = 60 << 20;

/// One queue's part of the bytes that the node's queues have prefetched. It is given back when dropped.
struct Charge<'a> {
    total: &'a AtomicUsize,
    own: usize,
}

impl Charge<'_> {
    /// Says whether there is room for more.
    fn set(&mut self, bytes: usize) -> bool {
        self.total.fetch_add(bytes, Relaxed);
        self.total.fetch_sub(std::mem::replace(&mut self.own, bytes), Relaxed);
        bytes < QUEUE_BYTES && self.total.load(Relaxed) < NODE_BYTES
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Where each range is to be read.
type Reads = BTreeMap<Log, (TopicRange, Offset)>;

/// Starts a feeder, which looks at the range queues again on each send, and ends when the sender is dropped.
pub(super) fn start<S: Server>(group: Group, io: &Arc<QueueIo>, isolation: Isolation) -> watch::Sender<()> {
    let (wake, woken) = watch::channel(());
    let shared = io.clone();
    io.runtime.spawn("queue feeder", async move { _ = feed::<S>(group, &shared, isolation, woken).await });
    wake
}

async fn feed<S: Server>(
    group: Group,
    io: &QueueIo,
    isolation: Isolation,
    mut woken: watch::Receiver<()>,
) -> Result<()> {
    let memory = &io.broker.reads.memory;
    let mut charge = Charge { total: &io.prefetched_bytes, own: 0 };
    let reader = |max_bytes| Reader {
        tail_reader: TailReader::new(&io.broker.reads, isolation),
        reads: Reads::new(),
        max_bytes,
    };
    let mut ahead = reader(READ_AHEAD_BYTES);
    let mut behind = reader(READ_AGAIN_BYTES);
    while woken.has_changed().is_ok() {
        woken.mark_unchanged();
        let (reads, rereads) = group.with_same(|queue: &mut S, cx| plan(queue, cx, &mut charge))?;
        let is_paused = reads.map(|reads| ahead.aim(reads)).is_none();
        behind.aim(rereads);
        let ((at, from, tailed), on_chunk): (_, fn(&mut RangeQueue, Chunk)) = tokio::select! {
            biased;
            read = behind.next() => (read, RangeQueue::on_reread),
            read = ahead.next_unless(is_paused) => (read, RangeQueue::on_read),
            _ = woken.changed() => continue,
        };
        let chunk = match tailed {
            Ok(tailed) => memory.decode(&tailed.batches.clone(), move || chunk(at.number(), from, tailed)).await,
            Err(error) => Err(error),
        };
        group.with_same(|queue: &mut S, cx| {
            match chunk {
                Ok(chunk) => {
                    let topic = cx.metadata.topic_by_id(at.topic);
                    queue.backlog().edit(at, |range_queue| {
                        range_queue.set_compacted(topic.is_some_and(|topic| cx.metadata.may_have_gaps(topic)));
                        // This comes first, so that the range queue can tell a gap that retention made from any other.
                        range_queue.on_start(start_of(cx.metadata, at));
                        on_chunk(range_queue, chunk);
                    });
                }
                Err(error) => {
                    let topic = cx.metadata.topic_by_id(at.topic).map_or("that was deleted", |topic| &topic.name);
                    let error = error.in_range(topic, at.number());
                    queue.backlog().on_fault(cx, at, error);
                }
            }
            queue.reconsider(cx);
        })?;
    }
    Ok(())
}

/// What to read ahead, unless that is to pause, and what to read again.
fn plan(queue: &mut impl Server, cx: &mut Context, charge: &mut Charge) -> (Option<Reads>, Reads) {
    let has_room = charge.set(queue.backlog().range_queues().map(|(_, range_queue)| range_queue.bytes()).sum());
    let awaited = (!has_room).then(|| queue.awaited(cx));
    let backlog = &*queue.backlog();
    let mut ahead = Reads::new();
    let mut behind = Reads::new();
    for (at, range_queue) in backlog.open_range_queues().filter(|&(at, _)| backlog.fault(at).is_none()) {
        let (Some(log), wants) = (log_of(cx.metadata, at), range_queue.wants()) else { continue };
        let may_read = awaited.as_ref().is_none_or(|awaited| awaited.contains(&at));
        ahead.extend(wants.ahead.filter(|_| may_read).map(|from| (log, (at, from))));
        behind.extend(wants.behind.map(|from| (log, (at, from))));
    }
    // A pause keeps the fetches that are under way, so ranges that are slower to read still get their turn.
    ((has_room || !ahead.is_empty()).then_some(ahead), behind)
}

struct Reader {
    tail_reader: TailReader<Log>,
    reads: Reads,
    max_bytes: usize,
}

impl Reader {
    fn aim(&mut self, reads: Reads) {
        self.reads.keys().filter(|range| !reads.contains_key(range)).for_each(|&range| self.tail_reader.remove(range));
        for (&range, &(_, from)) in reads.iter().filter(|&(range, read)| self.reads.get(range) != Some(read)) {
            self.tail_reader.seek(range, from);
        }
        self.reads = reads;
    }

    /// While it is paused, it only gives up what it has fetched ahead, if other readers need the memory.
    async fn next_unless(&mut self, is_paused: bool) -> (TopicRange, Offset, Result<Tailed>) {
        if is_paused {
            self.tail_reader.shed_when_short().await;
            return std::future::pending().await;
        }
        self.next().await
    }

    /// What some range has next, and from which offset on. Dropping the future loses nothing.
    async fn next(&mut self) -> (TopicRange, Offset, Result<Tailed>) {
        let (range, tailed) = self.tail_reader.next(self.max_bytes).await;
        let (at, from) = self.reads.remove(&range).expect("it is followed");
        self.reads.extend(tailed.iter().map(|tailed| (range, (at, tailed.next))));
        // To a queue, what retention has removed is a gap like any other.
        let gap = |start| Tailed { batches: Vec::new(), next: Offset(start) };
        (at, from, tailed.or_else(|error| error.log_start().map(gap).ok_or(error)))
    }
}

fn chunk(range: u32, from: Offset, Tailed { batches, next }: Tailed) -> Result<Chunk> {
    let mut items = Vec::new();
    let mut bytes = 0;
    let mut records = Records::new(batches, from);
    while bytes < CHUNK_BYTES {
        let Some(record) = records.next() else { return Ok(Chunk { from, to: next, items }) };
        match record.and_then(|(offset, record)| item(range, offset, record)) {
            Ok(item) => {
                bytes += item.charge();
                items.push(item);
            }
            Err(error) if items.is_empty() => {
                return Err(error.context(format_args!("cannot take the record at offset {from}")));
            }
            // What came before an error is good, and the next read meets the error again.
            Err(_) => break,
        }
    }
    Ok(Chunk { from, to: items.last().expect("a record has been taken").offset + 1, items })
}

/// Encoding copies the record, so it keeps no batch alive, and is charged what it costs.
fn item(range: u32, offset: Offset, Record { timestamp, key, value, headers }: Record) -> Result<Item> {
    // The hash is stored, so it can never change. Keys that share one are merely served in one key queue.
    let hash = key.as_deref().map(crc_fast::crc64_nvme);
    let headers = headers.into_iter().map(|Header { name, value }| api::Header { name, value }).collect();
    let record = api::StoredRecord { range, offset: offset.0, timestamp, key, value, headers };
    if record.encoded_len() > MAX_RECORD_BYTES {
        let limit = format_size(MAX_RECORD_BYTES as u64);
        return Err(ErrorKind::RecordTooLarge.error(format!("it inflates to over {limit}; reset the group past it")));
    }
    Ok(Item { offset, key: hash, record: record.encode_to_vec().into() })
}
