//! One client's ordered stream of batches: the one way in which a batch is admitted, for every protocol.
//!
//! A batch goes whole to one log, unless its keys choose the ranges of an elastic topic. So the batch of a Kafka client
//! is stored whole in the one range that holds its partition, and one primary sees all of its producer's sequence
//! numbers there (E1).

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, Either, ready},
};
use rangelog_cluster::Topic;
use rangelog_peer::Transaction;
use rangelog_protocol::{
    Error, ErrorKind, Result,
    batch::{Batch, Sequence},
    topic::keyless_refusal,
    units::format_size,
};
use rangelog_replication::{Content, Numbering};
use rangelog_runtime::Sabotage;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Addressee, Appended, NODE_BYTES, Placement, WritePath,
    by_key::{Dispatch, Progress, Streams},
    meter, reserve,
    resumption::{Claim, Resumption},
    submission::{Outcome, SendQueues, Submission},
};
use crate::{
    Log,
    topics::{deleted, in_range, range_id},
};

/// The most bytes of unanswered batches of one client. Past this, it is made to wait.
const SESSION_BYTES: usize = 8 << 20;

/// One client's ordered stream of batches.
pub struct Session {
    writes: Arc<WritePath>,
    room: Arc<Semaphore>,
    send_queues: SendQueues,
    streams: Streams,
    failures: Arc<Resumption>,
    resumes: bool,
}

impl Session {
    /// A session that has sent nothing yet.
    pub fn new(writes: &Arc<WritePath>) -> Self {
        Self {
            writes: writes.clone(),
            room: Arc::new(Semaphore::new(SESSION_BYTES)),
            send_queues: SendQueues::default(),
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

    /// Waits for room, and fixes the batch's place in its addressee's order. The returned future gives the outcome, and
    /// waits through rolls, failovers, splits and merges. Poll it concurrently with the session's others, and with later
    /// calls, since those may wait for its room.
    pub async fn append(&mut self, topic: &Topic, to: Addressee, batch: Batch) -> BoxFuture<'static, Result<Appended>> {
        self.append_in(None, topic, to, batch).await
    }

    /// As [`Session::append`], in a transaction that has enlisted the batch's [partitions](WritePath::partitions_of).
    pub async fn append_in(
        &mut self,
        transaction: Option<Transaction>,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
    ) -> BoxFuture<'static, Result<Appended>> {
        let records = batch.span();
        let bytes = batch.bytes().len();
        match self.admit(transaction, topic, to, batch).await {
            Ok(outcome) => outcome.inspect(meter::start(&self.writes, records, bytes)).boxed(),
            Err(refusal) => ready(Err(refusal)).boxed(),
        }
    }

    async fn admit(
        &mut self,
        transaction: Option<Transaction>,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
    ) -> Result<impl Future<Output = Result<Appended>> + use<>> {
        self.writes.cluster.check_writable(topic).await?;
        check_size(topic, &batch)?;
        // The batches of Kafka's clients have been held to the topic's rules already.
        if topic.settings.batch_rules.needs_keys && !matches!(to, Addressee::Partition(_)) {
            let unchecked = batch.clone();
            if !self.writes.decoder.run(std::slice::from_ref(&batch), move || unchecked.has_keys()).await? {
                return Err(keyless_refusal(&topic.name));
            }
        }
        let (number, log, numbering) = match (to, topic.lineage.is_some()) {
            (Addressee::Part(number), false) => (number, Log::Range(range_id(topic, number)?), Numbering::Sparse),
            (Addressee::Range { number, .. } | Addressee::Partition(number), false) => {
                (number, Log::Range(range_id(topic, number)?), Numbering::Consecutive)
            }
            (Addressee::Partition(number), true) if self.writes.cluster.metadata().is_labelling() => {
                self.streams.finish(topic.id, number).await;
                self.writes.traffic.count_partition(topic, number, &batch);
                let is_lax = self.writes.runtime.sabotaged(Sabotage::PartitionTakesAnySequence);
                let numbering = if is_lax { Numbering::Sparse } else { Numbering::Consecutive };
                (number, Log::Partition(topic.id, number), numbering)
            }
            (Addressee::Range { .. }, true) if transaction.is_some() => {
                return Err(
                    ErrorKind::InvalidArgument.error("in a transaction, keys choose the ranges of an elastic topic")
                );
            }
            (Addressee::Topic | Addressee::Range { .. } | Addressee::Partition(_), true) => {
                return self.send_by_key(transaction, topic, to, batch, false).await.map(Either::Right);
            }
            (Addressee::Topic, false) | (Addressee::Part(_), true) => unreachable!("{to:?} of topic {}", topic.name),
        };
        Ok(Either::Left(self.send_whole(transaction, topic, number, log, numbering, batch).await))
    }

    async fn send_whole(
        &mut self,
        transaction: Option<Transaction>,
        topic: &Topic,
        number: u32,
        log: Log,
        numbering: Numbering,
        batch: Batch,
    ) -> impl Future<Output = Result<Appended>> + use<> {
        let room = self.reserve(batch.bytes().len()).await;
        let claim = self.claim(number, &batch);
        let stamp = self.stamp(topic);
        // Only a partition's batch can turn out to be the retry of a divided one.
        let unstamped = log.is_partition().then(|| batch.clone());
        let stamped = stamp.map(|stamp| batch.stamped(stamp)).unwrap_or(batch);
        let content = if log.is_partition() { Content::Whole(number, stamped) } else { Content::Unlabelled(stamped) };
        let content = if transaction.is_some() { content.in_transaction() } else { content };
        let mut submission =
            Submission::begin(&self.writes, self.send_queues.of(log), log, content, numbering, transaction);
        submission.claim = claim;
        let writes = self.writes.clone();
        let topic = topic.id;
        async move {
            let outcome = submission.finish().await;
            drop(room);
            let current = || writes.cluster.metadata().topic_by_id(topic).cloned().ok_or_else(deleted);
            match outcome {
                Ok(Outcome::Stored { offset, duplicate, .. }) => {
                    Ok(Appended { placement: Placement::At(offset), duplicate, stamp: stamp.filter(|_| !duplicate) })
                }
                Ok(Outcome::Gone(_)) if !log.is_partition() => Err(deleted()),
                Ok(Outcome::Gone(Some(doubt))) => Err(doubt),
                Ok(Outcome::Gone(None)) => {
                    current()?;
                    let why =
                        format!("partition {number} has been split, and takes nothing until its ranges are merged");
                    Err(ErrorKind::InvalidArgument.error(why))
                }
                Ok(Outcome::Divided) => {
                    let topic = current()?;
                    let batch = unstamped.expect("it was sent to a partition");
                    let mut session = Self::new(&writes);
                    Box::pin(session.send_by_key(None, &topic, Addressee::Partition(number), batch, true)).await?.await
                }
                Ok(Outcome::Earlier(_)) => unreachable!("a whole batch has no pieces"),
                Err(error) => {
                    let metadata = writes.cluster.metadata();
                    let range = log.newest_range(&metadata).map(|range| range.id);
                    Err(in_range(error, &metadata, range.unwrap_or_default()))
                }
            }
        }
    }

    /// A batch `is_retry` if a part of it is known to have been stored by key.
    async fn send_by_key(
        &mut self,
        transaction: Option<Transaction>,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
        is_retry: bool,
    ) -> Result<BoxFuture<'static, Result<Appended>>> {
        let claim = to.number().and_then(|number| self.claim(number, &batch));
        let keyed = self.writes.find_keys(topic, to, batch).await?;
        let room = self.reserve(keyed.size()).await;
        let stamp = self.stamp(topic);
        let writes = self.writes.clone();
        let dispatch = Dispatch {
            writes,
            topic: topic.id,
            to,
            is_retry,
            keyed,
            stamp,
            transaction,
            progress: Progress::default(),
        };
        self.streams.send(&mut self.send_queues, topic, dispatch, claim, room).await
    }

    async fn reserve(&self, bytes: usize) -> [OwnedSemaphorePermit; 2] {
        [reserve(&self.room, SESSION_BYTES, bytes).await, reserve(&self.writes.room, NODE_BYTES, bytes).await]
    }

    fn claim(&self, number: u32, batch: &Batch) -> Option<Claim> {
        let sequence = batch.sequence().filter(|_| self.resumes)?;
        Some(Claim { failures: self.failures.clone(), number, sequence })
    }

    fn stamp(&self, topic: &Topic) -> Option<i64> {
        topic.settings.stamps_records.then(|| self.writes.runtime.now_ms())
    }
}

fn check_size(topic: &Topic, batch: &Batch) -> Result<()> {
    let size = batch.bytes().len();
    let limit = topic.settings.max_message_bytes;
    if size as u64 <= limit {
        return Ok(());
    }
    let why = format!(
        "a batch of {size} bytes exceeds the {} that topic {} allows; send less, or raise its max.message.bytes",
        format_size(limit),
        topic.name,
    );
    Err(Error::too_large(why, limit))
}
