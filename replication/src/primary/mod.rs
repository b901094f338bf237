//! The write path of every segment that this run is the primary of.
//!
//! Promise: a batch is answered with an offset only once a majority of its segment's replicas has synced it.

mod accumulator;
mod active;
mod committer;
mod content;
mod labeller;
mod pipeline;
mod producers;
mod quorum;
mod rebuild;
mod replicator;
mod request;
mod sequencer;
mod stability;
#[cfg(test)]
mod tests;
mod watermarks;

use std::{collections::BTreeMap, sync::Arc};

pub use accumulator::AccumulateConfig;
pub use active::{Assignment, Finished, Inheritance, Lag, Predecessor};
pub use content::{Content, Part};
use futures::{FutureExt, future::BoxFuture};
pub use producers::{BATCHES_REMEMBERED, Numbering};
use rangelog_peer::{
    AbortedTransaction, HighWatermark, NodeId, OpenTransaction, Peers, RangeId, SegmentId, SegmentRef,
    messages::{
        CommitPoints, NewestBatch, ProbeRequest, RecallReply, RecallRequest, SegmentTransactionsReply,
        SegmentTransactionsRequest, named,
    },
};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{Runtime, Sabotage};
pub use request::{Committed, Produce};
pub use sequencer::Extent;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    time::Instant,
};

use self::{
    pipeline::{Command, Context, Pipeline},
    request::{Answer, Request},
    watermarks::WatermarkTable,
};
use crate::{Replica, Store, follower, pump::Pumps};

/// The memory for unanswered requests. Each frontend slows its clients long before, but cannot see the others.
const MAX_HELD_BYTES: usize = 128 << 20;
/// What a request is charged beyond its batch, which also bounds how many there can be.
const REQUEST_OVERHEAD: usize = 512;

/// What the data plane needs of the control plane and of the frontend on its own node. No call may block.
pub trait Control: Send + Sync + 'static {
    /// Whether durably applied metadata says that `segment` will never take another append.
    fn is_closed(&self, segment: SegmentRef) -> bool;

    /// A commit point has moved.
    fn committed(&self, range: RangeId, watermark: HighWatermark);

    /// Proposes the seals of segments that this primary has finished.
    fn seal(&self, finished: Vec<Finished>) -> BoxFuture<'static, Result<()>>;

    /// Asks for these segments to be fenced and sealed. It is repeated until they are.
    fn request_seal(&self, segments: Vec<SegmentRef>);
}

/// What a step in the metadata means for this run.
#[derive(Clone, Debug, Default)]
pub struct Assignments {
    /// The ranges that changed, each with its assignment if this run is now its primary.
    pub changes: Vec<(RangeId, Option<Assignment>)>,
    /// The id that the next new segment will get.
    pub next_segment: SegmentId,
    /// Every member of the cluster.
    pub members: Vec<NodeId>,
}

/// This node in its role as a primary. Clones are the same one.
#[derive(Clone)]
pub struct Primary(Arc<Inner>);

struct Inner {
    context: Context,
    commands: mpsc::Sender<Command>,
    room: Arc<Semaphore>,
}

impl Primary {
    /// Starts the pipeline, and answers probes and other primaries' appends from now on.
    pub fn start(
        runtime: &Runtime,
        peers: &Peers,
        store: &Store,
        replica: &Replica,
        control: Arc<dyn Control>,
        config: AccumulateConfig,
    ) -> Self {
        let metadata = control.clone();
        follower::serve(peers, store, Arc::new(move |segment| metadata.is_closed(segment)));
        let context = Context {
            runtime: runtime.clone(),
            peers: peers.clone(),
            store: store.clone(),
            replica: replica.clone(),
            control,
            watermarks: Arc::new(WatermarkTable::new(runtime, peers)),
            pumps: Pumps::over(runtime, peers),
        };
        let (commands, inbox) = mpsc::channel(MAX_HELD_BYTES / REQUEST_OVERHEAD);
        runtime.spawn("write pipeline", Pipeline::new(context.clone(), config).run(inbox));

        let primary = Self(Arc::new(Inner { context, commands, room: Arc::new(Semaphore::new(MAX_HELD_BYTES)) }));
        let probed = primary.clone();
        peers.handle(move |caller, request| probed.clone().answer_probe(caller, request).map(Ok));
        let asked = primary.clone();
        peers.handle(move |_, request| asked.clone().answer_recall(request).map(Ok));
        let asked = primary.clone();
        peers.handle(move |_, request| asked.clone().describe_transactions(request));
        primary
    }

    /// Tells the primary which segments are its own. Calls must follow the metadata's order.
    pub async fn assign(&self, assignments: Assignments) {
        _ = self.0.commands.send(Command::Assign(assignments)).await;
    }

    /// The replicas that are behind a commit point at this moment.
    pub async fn lags(&self) -> Vec<Lag> {
        let (reply, lags) = oneshot::channel();
        _ = self.0.commands.send(Command::Lags(reply)).await;
        lags.await.unwrap_or_default()
    }

    /// The transactions that are open in the ranges that this run leads.
    pub async fn open_transactions(&self) -> Vec<(RangeId, OpenTransaction)> {
        let (reply, open) = oneshot::channel();
        _ = self.0.commands.send(Command::OpenTransactions(reply)).await;
        open.await.unwrap_or_default()
    }

    /// Appends a batch. It is queued before this returns, so calls keep their order, and dropping the future
    /// cancels nothing. Any error but `OutcomeUnknown` means that this call stored nothing.
    pub fn append(&self, produce: Produce) -> impl Future<Output = Result<Committed>> + Send + use<> {
        let primary = self.clone();
        let range = produce.range;
        let queued = self.enqueue(produce);
        async move {
            let stopping = |_| ErrorKind::OutcomeUnknown.error("the primary is stopping");
            let (segment, outcome) = queued?;
            match outcome.await.map_err(stopping)? {
                // A primary that was replaced without knowing it has a stale table. If its refusal were passed on, the
                // producer would begin again under a new epoch, and store a second time what the successor already has.
                Err(refusal) if matches!(refusal.kind(), ErrorKind::OutOfSequence | ErrorKind::UnknownProducer) => {
                    let confirmed = primary.confirm([range].into_iter()).await;
                    let is_current = confirmed.watermarks().any(|(_, watermark)| watermark.segment == segment);
                    Err(if is_current { refusal } else { ErrorKind::Unavailable.error("the primary may have changed") })
                }
                outcome => outcome,
            }
        }
    }

    /// The newest batch of each of these producers, as of where `assignment` begins. It is read from the range's
    /// replicas, so any node can do it, at the price of a few MiB.
    pub async fn read_newest(&self, assignment: &Assignment, producers: &[i64]) -> Result<Vec<Option<NewestBatch>>> {
        let table = rebuild::rebuild(&self.0.context.runtime, &self.0.context.replica, assignment).await?;
        Ok(producers.iter().map(|&id| table.newest(id, assignment.segment.base, Instant::now())).collect())
    }

    /// The producer table as of the end of a sealed segment, in the form that [`Predecessor::table`] takes. It
    /// lists `aborted` in place of the transactions that this segment has aborted.
    pub async fn read_table(&self, sealed: &Predecessor, aborted: Vec<AbortedTransaction>) -> Result<Vec<u8>> {
        let mut table = rebuild::read(&self.0.context.runtime, &self.0.context.replica, sealed).await?;
        table.transactions.aborted = aborted;
        Ok(table.encode(Instant::now()))
    }

    /// The transactions that are open at the end of a sealed segment, and those that it has aborted.
    pub async fn read_transactions(
        &self,
        sealed: &Predecessor,
    ) -> Result<(Vec<OpenTransaction>, Vec<AbortedTransaction>)> {
        let table = rebuild::read(&self.0.context.runtime, &self.0.context.replica, sealed).await?;
        Ok((table.transactions.open().cloned().collect(), table.transactions.aborted))
    }

    fn enqueue(&self, produce: Produce) -> Result<(SegmentId, oneshot::Receiver<Result<Committed>>)> {
        // Readers wait for a marker, and no disk can be drained until they have it.
        if !produce.content.head().is_marker() || produce.content.is_mirrored() {
            self.0.context.store.check_room_for(produce.range)?;
        }
        let overloaded = || ErrorKind::Overloaded.error("the primary has too many unanswered writes; slow down");
        let charge = produce.content.bytes() + REQUEST_OVERHEAD;
        let room = self.0.room.clone().try_acquire_many_owned(charge as u32).map_err(|_| overloaded())?;
        let (reply, outcome) = oneshot::channel();
        let segment = produce.segment;
        let request = Request { produce, arrived: Instant::now(), answer: Answer { reply, _room: room } };
        self.0.commands.try_send(Command::Produce(request)).map_err(|_| overloaded())?;
        Ok((segment, outcome))
    }

    async fn answer_probe(self, caller: NodeId, request: ProbeRequest) -> CommitPoints {
        let Context { runtime, peers, watermarks, pumps, .. } = &self.0.context;
        // Watched before the commit points are read, so that a commit in between is notified rather than missed.
        if caller != peers.me() {
            let leads = |range| watermarks.published.contains_key(&range);
            pumps.watch(caller, request.watch.into_iter().map(RangeId), leads);
        }
        let ranges = request.ranges.into_iter().map(RangeId);
        if request.confirm && !runtime.sabotaged(Sabotage::UnconfirmedProbe) {
            self.confirm(ranges).await
        } else {
            watermarks.unconfirmed(ranges)
        }
    }

    /// A primary that was replaced without knowing it might deny a producer that its successor knows (R9).
    async fn answer_recall(self, request: RecallRequest) -> RecallReply {
        let (reply, recalled) = oneshot::channel();
        _ = self.0.commands.try_send(Command::Recall(request, reply));
        let recalled = recalled.await.unwrap_or_default();
        let confirmed = self.confirm(recalled.iter().map(|(_, it)| RangeId(it.range))).await;
        let current = BTreeMap::from_iter(confirmed.watermarks().map(|(range, it)| (range.0, it.segment)));
        let vouched = recalled.into_iter().filter(|(segment, it)| current.get(&it.range) == Some(segment));
        RecallReply { ranges: vouched.map(|(_, recalled)| recalled).collect() }
    }

    async fn describe_transactions(self, request: SegmentTransactionsRequest) -> Result<SegmentTransactionsReply> {
        let unknown =
            || ErrorKind::Unavailable.error("the primary has changed, or is still reading its producer table");
        let segment = named(request.segment)?;
        if request.confirm {
            let confirmed = self.confirm([segment.range].into_iter()).await;
            confirmed.watermarks().find(|(_, watermark)| watermark.segment == segment.id).ok_or_else(unknown)?;
        }
        let (reply, described) = oneshot::channel();
        _ = self.0.commands.try_send(Command::DescribeTransactions(request, reply));
        described.await.ok().flatten().ok_or_else(unknown)
    }

    async fn confirm(&self, ranges: impl Iterator<Item = RangeId>) -> CommitPoints {
        let (confirmed, fenced) = self.0.context.watermarks.confirm(ranges).await;
        if !fenced.is_empty() {
            // Only a hint: if the queue is full, the next append meets the same fences.
            _ = self.0.commands.try_send(Command::Fenced(fenced));
        }
        confirmed
    }
}
