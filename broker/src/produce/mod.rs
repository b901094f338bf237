//! The produce path of a frontend: admit a batch, send it to the range's primary, and see it through.
//!
//! Promises: a session's batches for one range are stored in the order in which they were given; a batch is sent
//! again only where that cannot store it twice; and an error other than `OutcomeUnknown` means that it was not stored.

mod elastic;
mod local;
mod meter;
mod partition;
mod resumption;
mod send_queue;
mod submission;
mod trace;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use rangelog_cluster::Topic;
use rangelog_peer::{
    Peers, RangeId, SegmentId,
    messages::{ForwardReply, ForwardRequest},
};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Sequence},
    units::format_size,
};
use rangelog_replication::{Committed, Content, Numbering, Primary, Produce};
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::{
    elastic::Streams,
    resumption::{Claim, Resumption},
    submission::{Outcome, SharedSendQueue, Submission},
};
pub use self::{
    elastic::{Addressee, Placed},
    partition::Acknowledged,
};
pub(crate) use self::{
    elastic::{Recall, Traffic},
    meter::Meters,
};
use crate::{
    Broker, Log,
    topics::{deleted, in_range, range_id},
};

/// The unanswered batches of all of a node's clients, and of one of them. Past either, a client is made to wait.
pub(crate) const NODE_BYTES: usize = 64 << 20;
const SESSION_BYTES: usize = 8 << 20;
/// What a batch is charged beyond its size, which also bounds how many there can be.
const BATCH_OVERHEAD: usize = 2048;
const SEND_QUEUES_KEPT: usize = 1024;

/// A batch that is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    /// The offset of its first record.
    pub offset: Offset,
    /// It had been stored before, and was not stored again.
    pub duplicate: bool,
    /// The timestamp that its records were given, if the topic gives them one and the batch is no duplicate.
    pub stamp: Option<i64>,
}

/// One client's ordered stream of batches.
pub struct Session {
    broker: Broker,
    room: Arc<Semaphore>,
    send_queues: FxHashMap<Log, Arc<SharedSendQueue>>,
    streams: Streams,
    failures: Arc<Resumption>,
    resumes: bool,
}

impl Session {
    pub(crate) fn new(broker: Broker) -> Self {
        let room = Arc::new(Semaphore::new(SESSION_BYTES));
        Self {
            broker,
            room,
            send_queues: FxHashMap::default(),
            streams: Streams::default(),
            failures: Arc::default(),
            resumes: false,
        }
    }

    /// Says whether, from now on, a producer that a range does not know may begin at any sequence, as in Kafka. It never
    /// may where that would leave a hole.
    pub fn let_resume(&mut self, resumes: bool) {
        self.resumes = resumes;
    }

    /// Tells the session of a batch for a partition that failed before it got here, and may be sent again.
    pub fn note_failure(&self, number: u32, sequence: Sequence) {
        self.failures.on_failure(number, sequence);
    }

    fn claim(&self, number: u32, batch: &Batch) -> Option<Claim> {
        let sequence = batch.sequence().filter(|_| self.resumes)?;
        Some(Claim { failures: self.failures.clone(), number, sequence })
    }

    /// Waits for room, and fixes the batch's place in its range's order. The returned future gives the outcome, and
    /// waits through rolls and failovers; poll it concurrently with the session's others, and with later calls.
    ///
    /// It is for a partitioned topic. [`Session::append_to_partition`] is for either kind.
    pub async fn append(
        &mut self,
        topic: &Topic,
        number: u32,
        batch: Batch,
        numbering: Numbering,
    ) -> BoxFuture<'static, Result<Appended>> {
        let range = match range_id(topic, number).and_then(|range| check_size(topic, &batch).map(|()| range)) {
            Ok(range) => range,
            Err(refusal) => return ready(Err(refusal)).boxed(),
        };
        debug_assert!(topic.lineage.is_none());
        let delivered = self.deliver(topic, Log::Range(range), number, batch, numbering).await;
        let appended = delivered.map(|outcome| match outcome? {
            Outcome::Stored(appended, _) => Ok(appended),
            _ => Err(deleted()),
        });
        appended.boxed()
    }

    /// Sends a whole batch to the log that has this `number` in its topic.
    async fn deliver(
        &mut self,
        topic: &Topic,
        log: Log,
        number: u32,
        batch: Batch,
        numbering: Numbering,
    ) -> impl Future<Output = Result<Outcome>> + use<> {
        let room = self.reserve(batch.bytes().len()).await;
        let batch = if topic.settings.stamps_records { batch.stamped(self.broker.runtime().now_ms()) } else { batch };
        let meter = meter::start(&self.broker, &batch);
        let claim = self.claim(number, &batch);
        let content = match log {
            Log::Range(_) => Content::Unlabelled(batch),
            Log::Partition(_, partition) => Content::Whole(partition, batch),
        };
        let submission =
            Submission::begin(self.broker.clone(), self.send_queue(log), log, content, numbering).claiming(claim);
        let broker = self.broker.clone();
        let delivered = async move {
            let outcome = submission.finish().await;
            drop(room);
            outcome.map_err(|error| {
                let metadata = broker.cluster().metadata();
                in_range(error, &metadata, log.newest_range(&metadata).map(|range| range.id).unwrap_or_default())
            })
        };
        // With any other outcome the batch goes another way, and is counted there.
        delivered.inspect(|outcome| match outcome {
            Ok(Outcome::Stored(..)) | Err(_) => meter(outcome.is_ok()),
            Ok(_) => {}
        })
    }

    async fn reserve(&self, bytes: usize) -> [OwnedSemaphorePermit; 2] {
        let charge = (bytes + BATCH_OVERHEAD).min(NODE_BYTES);
        [take(&self.room, charge.min(SESSION_BYTES)).await, take(&self.broker.0.produce_room, charge).await]
    }

    fn send_queue(&mut self, log: Log) -> Arc<SharedSendQueue> {
        if self.send_queues.len() >= SEND_QUEUES_KEPT && self.send_queues.len() == self.send_queues.capacity() {
            self.send_queues.retain(|_, send_queue| Arc::strong_count(send_queue) > 1);
        }
        self.send_queues.entry(log).or_default().clone()
    }
}

async fn take(room: &Arc<Semaphore>, bytes: usize) -> OwnedSemaphorePermit {
    room.clone().acquire_many_owned(bytes as u32).await.expect("it is never closed")
}

fn check_size(topic: &Topic, batch: &Batch) -> Result<()> {
    let size = batch.bytes().len();
    let limit = topic.settings.max_message_bytes;
    if size as u64 <= limit {
        return Ok(());
    }
    Err(ErrorKind::RecordTooLarge.error(format!(
        "a batch of {size} bytes exceeds the {} that topic {} allows; send less, or raise its max.message.bytes",
        format_size(limit),
        topic.name,
    )))
}

/// Takes the batches that other frontends forward to this node's primary.
pub(crate) fn accept_forwarded(peers: &Peers, primary: &Primary) {
    let primary = primary.clone();
    peers.handle(move |frontend, request: ForwardRequest| {
        let range = RangeId(request.range);
        let segment = SegmentId(request.segment);
        let numbering = match (request.remainder, request.sparse) {
            (true, _) => Numbering::Remainder,
            (false, true) => Numbering::Sparse,
            (false, false) => Numbering::Consecutive,
        };
        let queued = Content::from_request(request).map(|content| {
            let span = trace::receiving(content.head(), range, frontend);
            trace::within(span, primary.append(Produce { range, segment, content, numbering }))
        });
        async move {
            let Committed { offset, is_parted, duplicate, watermark, earlier } = queued?.await?;
            Ok(ForwardReply {
                offset: offset.0,
                parted: is_parted,
                duplicate,
                segment: watermark.segment.0,
                commit: watermark.commit.0,
                earlier: earlier.into_iter().map(Into::into).collect(),
            })
        }
    });
}
