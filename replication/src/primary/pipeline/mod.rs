//! The one task that drives every segment this node is primary of.
//!
//! ```text
//! accumulator ─► sequencer ─┬─► writer (own disk)  ─┬─► committer ─► answer
//!                           └─► replicator (peers) ─┘       └─► notify pump
//! ```
//!
//! It owns the stages' state and never waits for anything but its next event, so no disk, peer or range can hold up
//! another. This file carries a round from the accumulator to its answers; [`followers`] deals with the peers, and
//! [`segments`] with segments that begin and end.

mod followers;
mod segments;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::BytesMut;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_peer::{
    HighWatermark, NodeId, OpenTransaction, Peers, RangeId, SegmentId, SegmentRef,
    messages::{RecallRequest, Recalled, SegmentTransactionsReply, SegmentTransactionsRequest},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use rangelog_runtime::{Runtime, Sabotage};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};

use self::followers::{Sent, Stretch};
use super::{
    AccumulateConfig, Assignments, Control, Finished,
    accumulator::Accumulator,
    active::{ActiveSegment, Lag, Phase},
    producers::ProducerTable,
    replicator::Replicator,
    request::Request,
    watermarks::WatermarkTable,
};
use crate::{Append, Refusal, Replica, Store, pump::Pumps};

/// How often deadlines are checked: one timer for all ranges.
const TICK: Duration = Duration::from_millis(100);
const COMMANDS_PER_TURN: usize = 4096;

pub(super) enum Command {
    Produce(Request),
    Assign(Assignments),
    /// A probe has met these fences.
    Fenced(FxHashSet<SegmentRef>),
    Lags(oneshot::Sender<Vec<Lag>>),
    /// Each answer comes with the segment whose table gave it.
    Recall(RecallRequest, oneshot::Sender<Vec<(SegmentId, Recalled)>>),
    DescribeTransactions(SegmentTransactionsRequest, oneshot::Sender<Option<SegmentTransactionsReply>>),
    OpenTransactions(oneshot::Sender<Vec<(RangeId, OpenTransaction)>>),
}

/// What a replica has said to each append of one call.
type Outcomes = Vec<Result<Offset, Refusal>>;

/// The outcome of work that the pipeline started.
enum Event {
    Written(Vec<SegmentRef>, Outcomes),
    Replicated(NodeId, Sent, Result<Outcomes>),
    ReadForCatchUp(NodeId, Vec<(SegmentRef, Result<Stretch>)>),
    TableRebuilt(SegmentRef, Result<ProducerTable>),
    SealProposed(Vec<SegmentRef>, Result<()>),
}

/// What the pipeline acts through.
#[derive(Clone)]
pub(super) struct Context {
    pub runtime: Runtime,
    pub peers: Peers,
    pub store: Store,
    pub replica: Replica,
    pub control: Arc<dyn Control>,
    pub watermarks: Arc<WatermarkTable>,
    pub pumps: Pumps,
}

impl Context {
    fn publish(&self, range: RangeId, mut watermark: HighWatermark) {
        if self.runtime.sabotaged(Sabotage::ReadPastStable) {
            watermark.stable = watermark.commit;
        }
        self.watermarks.advance(range, watermark);
        self.control.committed(range, watermark);
        self.pumps.committed(range, watermark);
    }
}

pub(super) struct Pipeline {
    context: Context,
    accumulator: Accumulator<Request>,
    ranges: FxHashMap<RangeId, Box<ActiveSegment>>,
    /// The ranges that a tick must look at, which leaves out idle ones.
    busy: FxHashSet<RangeId>,
    /// When each of the others may be too old, or have producers to forget.
    agenda: BTreeSet<(Instant, RangeId)>,
    /// The ranges in which a replica may lack something that is committed.
    behind: FxHashSet<RangeId>,
    /// The ranges whose topics have had transactions.
    transactional: FxHashSet<RangeId>,
    /// Every segment below this one has been heard of.
    next_segment: SegmentId,
    /// Requests from frontends whose metadata is ahead of ours.
    early: VecDeque<Request>,
    /// For each round that the local disk is still writing, when it was flushed.
    writing: VecDeque<Instant>,
    /// Rounds are cut from this buffer, which takes its memory back once they have been written and sent.
    buffer: BytesMut,
    replicators: BTreeMap<NodeId, Replicator>,
    /// Seals that are proposed together at the end of the turn.
    finished: Vec<Finished>,
    /// Segments whose full seal is asked for at the end of the turn.
    deposed: Vec<SegmentRef>,
    tables_being_rebuilt: usize,
    /// Ranges whose table is rebuilt as soon as there is room.
    rebuild_queue: VecDeque<RangeId>,
    ticks: u64,
    events: FuturesUnordered<BoxFuture<'static, Event>>,
}

impl Pipeline {
    pub fn new(context: Context, config: AccumulateConfig) -> Self {
        Self {
            context,
            accumulator: Accumulator::new(config),
            ranges: FxHashMap::default(),
            busy: FxHashSet::default(),
            agenda: BTreeSet::new(),
            behind: FxHashSet::default(),
            transactional: FxHashSet::default(),
            next_segment: SegmentId::default(),
            early: VecDeque::new(),
            writing: VecDeque::new(),
            buffer: BytesMut::new(),
            replicators: BTreeMap::new(),
            finished: Vec::new(),
            deposed: Vec::new(),
            tables_being_rebuilt: 0,
            rebuild_queue: VecDeque::new(),
            ticks: 0,
            events: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut commands = Vec::new();
        loop {
            let due = self.accumulator.due(self.writing.len());
            tokio::select! {
                biased;
                _ = ticks.tick() => self.on_tick(Instant::now()),
                Some(event) = self.events.next() => self.on_event(event, Instant::now()),
                received = inbox.recv_many(&mut commands, COMMANDS_PER_TURN) => if received == 0 { return },
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => {}
            }

            // Take in all that is ready before cutting a round, so that the round is as full as it can be.
            let now = Instant::now();
            commands.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(COMMANDS_PER_TURN));
            commands.drain(..).for_each(|command| self.on_command(command, now));
            self.take_ready_events(now);
            // Frames still in memory are read at once, which lets a lagging follower rejoin the coming round.
            self.catch_up(now);
            self.take_ready_events(now);

            while self.accumulator.due(self.writing.len()).is_some_and(|due| due <= now) {
                self.flush(now);
            }
            self.propose_seals();
            self.request_seals();
        }
    }

    fn take_ready_events(&mut self, now: Instant) {
        while let Some(event) = self.events.next().now_or_never().flatten() {
            self.on_event(event, now);
        }
    }

    fn on_command(&mut self, command: Command, now: Instant) {
        match command {
            Command::Produce(request) => self.accumulator.push(request),
            Command::Assign(assignments) => self.on_assignments(assignments, now),
            Command::Fenced(segments) => segments.into_iter().for_each(|segment| self.depose(segment, "it was fenced")),
            Command::Lags(reply) => {
                let lags =
                    Vec::from_iter(self.behind.iter().filter_map(|it| self.ranges.get(it)).flat_map(|it| it.lags()));
                self.behind = lags.iter().map(|lag| lag.segment.range).collect();
                _ = reply.send(lags);
            }
            Command::DescribeTransactions(request, reply) => _ = reply.send(self.describe_transactions(&request, now)),
            Command::OpenTransactions(reply) => {
                let ranges = self.transactional.iter().map(|&range| (range, &self.ranges[&range]));
                let open = ranges.flat_map(|(range, it)| it.open_transactions().map(move |open| (range, open.clone())));
                _ = reply.send(open.collect());
            }
            Command::Recall(RecallRequest { ranges, producer }, reply) => {
                _ = reply.send(ranges.iter().filter_map(|&it| self.recall(RangeId(it), producer, now)).collect());
            }
        }
    }

    fn on_event(&mut self, event: Event, now: Instant) {
        match event {
            Event::Written(segments, outcomes) => self.on_written(segments, outcomes, now),
            Event::Replicated(follower, sent, outcomes) => self.on_replicated(follower, sent, outcomes, now),
            Event::ReadForCatchUp(follower, stretches) => self.on_read_for_catch_up(follower, stretches),
            Event::TableRebuilt(segment, table) => self.on_table_rebuilt(segment, table, now),
            Event::SealProposed(segments, outcome) => self.on_seal_proposed(segments, outcome),
        }
    }

    /// Sequences one round, and hands it to the writer and the replicators side by side.
    fn flush(&mut self, now: Instant) {
        let mut requests = self.accumulator.take_round();
        // Stable, so each range keeps its order, and its frames come out in one piece.
        requests.sort_by_key(|request| request.produce.range);
        self.buffer.reserve(requests.iter().map(|request| request.produce.content.bytes()).sum());

        let mut round = Vec::new();
        let mut requests = requests.into_iter().peekable();
        while let Some(range) = requests.peek().map(|request| request.produce.range) {
            let of_range = std::iter::from_fn(|| requests.next_if(|request| request.produce.range == range));
            round.extend(self.sequence(range, of_range, now));
        }
        if round.is_empty() {
            return;
        }

        let segments = round.iter().map(|stretch| stretch.segment).collect();
        let appends = round.iter().map(|it| Append { segment: it.segment, at: it.at, frames: it.frames.clone() });
        let written = self.context.store.append(appends.collect());
        self.events.push(written.map(|outcomes| Event::Written(segments, outcomes)).boxed());
        self.writing.push_back(now);
        self.replicate(&round, now);
    }

    fn sequence(&mut self, range: RangeId, requests: impl Iterator<Item = Request>, now: Instant) -> Option<Stretch> {
        let mut active = self.ranges.get_mut(&range);
        let at = active.as_ref().map(|active| active.end());
        for mut request in requests {
            match &mut active {
                _ if request.produce.segment >= self.next_segment => self.early.push_back(request),
                Some(active) => {
                    active.sabotage(&self.context.runtime, &mut request.produce);
                    active.admit(request, &mut self.buffer, now);
                }
                None => request.answer.send(Err(not_primary(&self.context.runtime))),
            }
        }
        let (active, at) = active.zip(at)?;
        let segment = active.segment();
        let end = active.end();
        let frames = self.buffer.split().freeze();
        assert_eq!(frames.is_empty(), at == end, "{} bytes for {at}..{end} of {segment:?}", frames.len());
        assert!(at == end || active.phase == Phase::Appending, "{segment:?} grew to {end} while {:?}", active.phase);
        self.busy.insert(range);
        self.start_due_work(range, now);
        (at < end).then_some(Stretch { segment, at, end, frames })
    }

    fn on_written(&mut self, segments: Vec<SegmentRef>, outcomes: Outcomes, now: Instant) {
        self.writing.pop_front();
        for (segment, outcome) in segments.into_iter().zip(outcomes) {
            match outcome {
                Ok(_) if self.context.control.is_closed(segment) => self.depose(segment, "it was replaced"),
                Ok(end) => self.on_synced(segment, self.context.peers.me(), end, now),
                Err(Refusal::Fenced) => self.depose(segment, "it was fenced"),
                Err(refusal) => {
                    tracing::warn!(segment = %segment.id, ?refusal, "the primary's own store refused an append");
                    self.depose(segment, "its own disk refused a write");
                }
            }
        }
    }

    fn on_synced(&mut self, segment: SegmentRef, replica: NodeId, end: Offset, now: Instant) {
        let Some(active) = if_active(&mut self.ranges, segment) else { return };
        assert!(end <= active.end(), "{replica} acknowledged {end} of {segment:?}, which ends at {}", active.end());
        if active.quorum.on_synced(replica, end) {
            let watermark = active.update_watermark().expect("nothing is sequenced without a producer table");
            // Published before any producer is answered, so that no probe can miss an acknowledged record.
            self.context.publish(segment.range, watermark);
            active.committer.answer_up_to(watermark, now);
            self.behind.insert(segment.range);
        }
        self.seal_if_finished(segment.range, false);
    }
}

/// `None` if `segment` has ended here, as it may have by the time that an event names it.
fn if_active(ranges: &mut FxHashMap<RangeId, Box<ActiveSegment>>, segment: SegmentRef) -> Option<&mut ActiveSegment> {
    ranges.get_mut(&segment.range).map(Box::as_mut).filter(|active| active.segment() == segment)
}

fn not_primary(runtime: &Runtime) -> Error {
    ErrorKind::Unavailable.error(format!("node {} is no longer the primary", runtime.label()))
}
