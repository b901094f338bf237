//! One batch, from its first attempt to its outcome.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rangelog_cluster::{ActiveSegment, Metadata};
use rangelog_peer::{
    HighWatermark, Piece, RangeId, SegmentRef, Transaction,
    messages::{ForwardReply, ForwardRequest},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, majority};
use rangelog_replication::{BATCHES_REMEMBERED, Committed, Content, Numbering, Produce};
use rustc_hash::FxHashMap;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    PATIENCE, WritePath,
    resumption::Claim,
    send_queue::{Route, SendQueue, Ticket},
    succession::{Precedent, own_sequence},
    trace,
};
use crate::{Log, horizon::Source, retry::Retry};

/// How long a primary may take to answer. It gives up on a stalled segment sooner.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// The metadata is watched for a failover only after this long. Nearly every answer comes sooner, and saves that cost.
const PROMPT: Duration = Duration::from_millis(100);
/// How long a replaced primary's answer is still waited for, where the batch could not safely be sent again.
const LAST_WORD: Duration = Duration::from_secs(1);
const SEND_QUEUES_KEPT: usize = 1024;

/// One session's send queues, by log.
#[derive(Default)]
pub(super) struct SendQueues(FxHashMap<Log, Arc<SharedSendQueue>>);

impl SendQueues {
    pub fn of(&mut self, log: Log) -> Arc<SharedSendQueue> {
        if self.0.len() >= SEND_QUEUES_KEPT && self.0.len() == self.0.capacity() {
            self.0.retain(|_, send_queue| Arc::strong_count(send_queue) > 1);
        }
        self.0.entry(log).or_default().clone()
    }
}

#[derive(Default)]
pub(super) struct SharedSendQueue {
    send_queue: Mutex<SendQueue>,
    moved: Notify,
}

impl SharedSendQueue {
    fn update<T>(&self, change: impl FnOnce(&mut SendQueue) -> T) -> T {
        let mut send_queue = self.send_queue.lock();
        let result = change(&mut send_queue);
        if send_queue.has_unsent() {
            self.moved.notify_waiters();
        }
        result
    }
}

pub(super) struct Submission {
    writes: Arc<WritePath>,
    send_queue: Arc<SharedSendQueue>,
    ticket: Ticket,
    log: Log,
    content: Content,
    numbering: Numbering,
    transaction: Option<Transaction>,
    /// Its producer's earlier batches may have been divided by key, so a refused sequence is checked with the ranges.
    may_follow_divided: bool,
    /// Present if its producer may begin in the middle of its numbering.
    pub claim: Option<Claim>,
    first_attempt: Option<Attempt>,
    /// An attempt is in flight, or ended without saying that it stored nothing.
    maybe_stored: bool,
}

/// How a submission ended, unless it failed.
pub(super) enum Outcome {
    /// If it `is_parted`, its records are sorted by partition.
    Stored { offset: Offset, duplicate: bool, is_parted: bool },
    /// The range's ancestors have these parts of the batch, and it has stored nothing.
    Earlier(Vec<Piece>),
    /// The log takes no more content of this kind. Any error is that of an attempt that may have stored the batch.
    Gone(Option<Error>),
    /// It is the retry of a batch that was divided by key, and nothing more of it has been stored.
    Divided,
}

struct Attempt {
    route: Route,
    /// It followed another batch, whose failure would make the primary see a gap.
    pipelined: bool,
    answer: BoxFuture<'static, Result<Committed>>,
}

impl Submission {
    /// Takes the next place in `send_queue` and, if nothing stands in the way, sends the batch at once.
    pub fn begin(
        writes: &Arc<WritePath>,
        send_queue: Arc<SharedSendQueue>,
        log: Log,
        content: Content,
        numbering: Numbering,
        transaction: Option<Transaction>,
    ) -> Self {
        let ticket = send_queue.send_queue.lock().enter();
        let may_follow_divided = transaction.is_none()
            && matches!(log, Log::Partition(topic, _)
            if content.sequence().is_some() && writes.cluster.metadata().may_have_divided_batches(topic));
        let mut submission = Self {
            writes: writes.clone(),
            send_queue,
            ticket,
            log,
            content,
            numbering,
            transaction,
            may_follow_divided,
            claim: None,
            first_attempt: None,
            maybe_stored: false,
        };
        if !submission.must_ask_first() {
            submission.first_attempt = submission.try_send().ok().flatten();
        }
        submission.maybe_stored = submission.first_attempt.is_some();
        submission
    }

    pub async fn finish(mut self) -> Result<Outcome> {
        let mut retry = Retry::within(PATIENCE, &self.writes.cluster);
        let mut in_doubt: Option<Error> = None;
        if self.must_ask_first() {
            let precedent = self.precedent().await;
            // A failure is recorded, so that the producer's later batches cannot resume and leave a hole here.
            let precedent = precedent.inspect_err(|error| self.claim.iter().for_each(|it| it.on_failure(error)))?;
            if precedent == Precedent::Retry {
                return Ok(Outcome::Divided);
            }
        }
        loop {
            let (outcome, pipelined) = match self.next_attempt().await {
                Ok(attempt) => {
                    self.maybe_stored = true;
                    let (range, ..) = attempt.route;
                    let pipelined = attempt.pipelined;
                    (self.answer_to(attempt).await.map(|committed| (range, committed)), pipelined)
                }
                Err(error) => (Err(error), false),
            };
            let mut error = match outcome {
                Ok((_, Committed { earlier, .. })) if !earlier.is_empty() => return Ok(Outcome::Earlier(earlier)),
                Ok((range, Committed { offset, is_parted, duplicate, watermark, .. })) => {
                    self.writes.horizons.advance(Source::Acknowledgement, range, watermark);
                    return Ok(Outcome::Stored { offset, duplicate, is_parted });
                }
                Err(error) => error,
            };
            if error.kind() == ErrorKind::OutcomeUnknown {
                in_doubt = Some(error.clone());
            }
            self.maybe_stored = in_doubt.is_some();
            let is_unknown = error.kind() == ErrorKind::UnknownProducer;
            let mut resumes = false;
            if self.may_follow_divided && !pipelined && (is_unknown || error.kind() == ErrorKind::OutOfSequence) {
                match self.precedent().await {
                    Ok(Precedent::Retry) => return Ok(Outcome::Divided),
                    Ok(Precedent::Next) => resumes = is_unknown,
                    Err(refusal) if is_unknown => error = refusal,
                    Err(_) => {}
                }
            }
            resumes |= !pipelined && self.claim.as_ref().is_some_and(|claim| claim.overrules(&error));
            if resumes {
                self.numbering = Numbering::Sparse;
            }
            if resumes || may_retry(error.kind(), self.is_idempotent(), pipelined) {
                let metadata = self.writes.cluster.metadata();
                let Some(range) = self.open_range(&metadata) else { return Ok(Outcome::Gone(in_doubt)) };
                self.send_queue.update(|send_queue| send_queue.on_failed(self.ticket));
                self.writes.cluster.hasten_failover(&metadata, [range]);
                if !retry.is_in_vain(range) && retry.pause().await {
                    continue;
                }
            }
            self.claim.iter().for_each(|claim| claim.on_failure(&error));
            // A later refusal says nothing about an earlier attempt.
            return Err(match in_doubt {
                Some(doubt) if doubt != error => doubt.kind().error(format!("{doubt}; then {error}")),
                _ => error,
            });
        }
    }

    /// A partition accepts any batch with sequence 0, so the ranges must first be asked if it was stored divided.
    fn must_ask_first(&self) -> bool {
        self.may_follow_divided && self.content.sequence().is_some_and(|sequence| sequence.first == 0)
    }

    async fn precedent(&mut self) -> Result<Precedent> {
        let (Log::Partition(topic, partition), Some(sequence)) = (self.log, self.content.sequence()) else {
            unreachable!("only a partition's numbered batches can follow divided ones");
        };
        Box::pin(self.writes.recall.precedent(topic, own_sequence(partition, sequence), Precedent::Retry)).await
    }

    /// The log's active range, if that takes this kind of content or is about to.
    fn open_range(&self, metadata: &Metadata) -> Option<RangeId> {
        let range = self.log.newest_range(metadata).filter(|range| range.active.is_some())?;
        let topic = metadata.topic_by_id(range.topic)?;
        (metadata.labels(topic, range.number) == self.content.is_labelled()).then_some(range.id)
    }

    fn is_idempotent(&self) -> bool {
        self.content.sequence().is_some()
    }

    /// Waits for the batch's turn, which comes because every batch before it has a deadline.
    async fn next_attempt(&mut self) -> Result<Attempt> {
        if let Some(attempt) = self.first_attempt.take() {
            return Ok(attempt);
        }
        loop {
            let moved = self.send_queue.moved.notified();
            match self.try_send()? {
                Some(attempt) => return Ok(attempt),
                None => moved.await,
            }
        }
    }

    fn try_send(&self) -> Result<Option<Attempt>> {
        let metadata = self.writes.cluster.metadata();
        let active = self.destination(&metadata)?;
        let route = route_to(active);
        // With more in flight, the retry of the oldest might no longer be recognised.
        let window = if self.is_idempotent() { BATCHES_REMEMBERED as u64 } else { u64::MAX };
        // Sent under the send queue's lock, so that the order of turns is the order on the connection.
        let mut send_queue = self.send_queue.send_queue.lock();
        if !self.is_idempotent() && send_queue.is_overtaken(self.ticket) {
            return Err(ErrorKind::Conflict.error("the batch was refused, and a later one has been stored since"));
        }
        if !send_queue.try_send(self.ticket, route, window) {
            return Ok(None);
        }
        if send_queue.has_unsent() {
            self.send_queue.moved.notify_waiters();
        }
        Ok(Some(Attempt { route, pipelined: send_queue.has_flight_before(self.ticket), answer: self.send(active) }))
    }

    fn destination<'a>(&self, metadata: &'a Metadata) -> Result<&'a ActiveSegment> {
        let active = self.log.newest_range(metadata).and_then(|range| range.active.as_ref());
        let closed = || ErrorKind::Unavailable.error("the range is being split or merged");
        let active = active.filter(|active| !active.is_held()).ok_or_else(closed)?;
        if self.writes.horizons.get(active.segment.range).is_some_and(|horizon| horizon.segment > active.segment.id) {
            return Err(ErrorKind::Unavailable.error("the range has a newer segment than this node's metadata shows"));
        }
        if let Some(refusal) = self.writes.cluster.cut_off_from(&active.replicas) {
            return Err(refusal);
        }
        if !self.content.head().is_marker() {
            check_disks(metadata, active)?;
        }
        Ok(active)
    }

    fn send(&self, to: &ActiveSegment) -> BoxFuture<'static, Result<Committed>> {
        let SegmentRef { range, id: segment, .. } = to.segment;
        let numbering = self.numbering;
        if to.primary == self.writes.peers.me() {
            let produce = Produce {
                range,
                segment,
                content: self.content.clone(),
                numbering,
                transaction: self.transaction.clone(),
            };
            return self.writes.primary.append(produce).boxed();
        }
        let request = ForwardRequest {
            range: range.0,
            segment: segment.0,
            sparse: numbering != Numbering::Consecutive,
            remainder: numbering == Numbering::Remainder,
            transaction: self.transaction.as_ref().map(Into::into),
            ..self.content.to_request()
        };
        let committed = |ForwardReply { offset, duplicate, segment, commit, earlier, parted, stability }| Committed {
            earlier: earlier.into_iter().map(Piece::from).collect(),
            offset: Offset(offset),
            is_parted: parted,
            duplicate,
            watermark: HighWatermark::from_wire(segment, commit, stability),
        };
        let call = self.writes.peers.call(to.primary, &request, ANSWER_TIMEOUT);
        trace::within(trace::sending(self.content.head(), range, to.primary), call).map_ok(committed).boxed()
    }

    async fn answer_to(&mut self, mut attempt: Attempt) -> Result<Committed> {
        match timeout(PROMPT, &mut attempt.answer).await {
            Ok(answer) => answer,
            Err(_) => Box::pin(self.late_answer_to(attempt)).await,
        }
    }

    /// A frozen primary never answers, so the wait also ends when the metadata names another.
    async fn late_answer_to(&mut self, attempt: Attempt) -> Result<Committed> {
        let (range, ..) = attempt.route;
        let grace = if self.is_idempotent() { Duration::ZERO } else { LAST_WORD };
        let mut changes = self.writes.cluster.subscribe();
        let replaced = pin!(async move {
            let route = |metadata: &Metadata| metadata.range(range)?.active.as_ref().map(route_to);
            _ = changes.wait_for(|metadata| route(metadata) != Some(attempt.route)).await;
            sleep(grace).await;
        });
        tokio::select! {
            biased;
            answer = attempt.answer => answer,
            () = replaced => Err(ErrorKind::OutcomeUnknown.error("the primary was replaced before it answered")),
            () = sleep(ANSWER_TIMEOUT) => Err(ErrorKind::OutcomeUnknown.error("the primary did not answer in time")),
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        self.send_queue.update(|send_queue| send_queue.leave(self.ticket, self.maybe_stored));
    }
}

pub(super) fn check_disks(metadata: &Metadata, active: &ActiveSegment) -> Result<()> {
    let has_room = |node: &&_| metadata.member(**node).is_none_or(|member| !member.disk_full);
    if active.replicas.iter().filter(has_room).count() < majority(active.replicas.len()) {
        return Err(ErrorKind::DiskFull.error("its replicas' disks are nearly full; free some space, or add a node"));
    }
    Ok(())
}

fn route_to(active: &ActiveSegment) -> Route {
    (active.segment.range, active.primary, active.run)
}

fn may_retry(failure: ErrorKind, idempotent: bool, pipelined: bool) -> bool {
    match failure {
        ErrorKind::Unavailable | ErrorKind::Overloaded => true,
        ErrorKind::OutcomeUnknown => idempotent,
        ErrorKind::OutOfSequence | ErrorKind::UnknownProducer => pipelined,
        _ => false,
    }
}
