//! The write path, on real stores and connections. The test plays the control plane.

use std::time::Duration;

use futures::future::{join_all, pending};
use parking_lot::Mutex;
use rangelog_peer::messages::{FenceRequest, NotifyReply, NotifyRequest};
use rangelog_protocol::{
    Offset,
    batch::{Batch, Record, Sequence},
};
use rangelog_runtime::simulation::{Loopback, Machine};
use tokio::time::{sleep, timeout};

use super::*;
use crate::{StoreConfig, frame};

const RANGE: RangeId = RangeId(1);
const FIRST: SegmentRef = SegmentRef { range: RANGE, id: SegmentId(1), base: Offset(0) };
const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const MOMENT: Duration = Duration::from_millis(50);
const LONG: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Script {
    closed: Mutex<Vec<SegmentRef>>,
    sealed: Mutex<Vec<Finished>>,
    asked_to_seal: Mutex<Vec<SegmentRef>>,
}

impl Control for Script {
    fn is_closed(&self, segment: SegmentRef) -> bool {
        self.closed.lock().contains(&segment)
    }

    fn committed(&self, _: RangeId, _: HighWatermark) {}

    fn seal(&self, finished: Vec<Finished>) -> BoxFuture<'static, Result<()>> {
        self.sealed.lock().extend(finished);
        futures::future::ok(()).boxed()
    }

    fn request_seal(&self, segments: Vec<SegmentRef>) {
        self.asked_to_seal.lock().extend(segments);
    }
}

struct Node {
    machine: Machine,
    runtime: Runtime,
    peers: Peers,
    store: Store,
    script: Arc<Script>,
    primary: Primary,
}

impl Node {
    async fn start(machine: Machine) -> Self {
        let runtime = machine.boot();
        let script = Arc::<Script>::default();
        let peers = Peers::on_loopback(&runtime, 3).await;
        let store = Store::open(&runtime, StoreConfig { journal_bytes: 1 << 20, ..Default::default() }).await.unwrap();
        let replica = Replica::start(&peers, &store, crate::Tier::none(&runtime));
        let primary = Primary::start(&runtime, &peers, &store, &replica, script.clone(), AccumulateConfig::default());
        Self { machine, runtime, peers, store, script, primary }
    }

    async fn lead(&self, assignment: Assignment) {
        let next_segment = SegmentId(assignment.segment.id.0 + 1);
        let members = assignment.replicas.to_vec();
        let range = assignment.segment.range;
        self.primary.assign(Assignments { changes: vec![(range, Some(assignment))], next_segment, members }).await;
    }

    fn append(
        &self,
        segment: SegmentRef,
        batch: Batch,
    ) -> impl Future<Output = Result<(u64, bool), ErrorKind>> + use<> {
        let produce = Produce {
            transaction: None,
            range: segment.range,
            segment: segment.id,
            content: Content::Unlabelled(batch),
            numbering: Numbering::Consecutive,
        };
        self.primary.append(produce).map(|it| it.map(|it| (it.offset.0, it.duplicate)).map_err(|error| error.kind()))
    }

    async fn probe(&self, request: ProbeRequest) -> Option<u64> {
        let points = self.peers.call(NodeId(1), &ProbeRequest { ranges: vec![RANGE.0], ..request }, LONG).await;
        points.unwrap().commits.first().copied()
    }

    async fn fence(&self, segment: SegmentRef) {
        self.peers.call(self.peers.me(), &FenceRequest { segments: vec![segment.into()] }, LONG).await.unwrap();
    }

    async fn stored_end(&self) -> u64 {
        let frames = self.store.read(FIRST, Offset(0), Offset(u64::MAX), usize::MAX).await.unwrap_or_default();
        frame::frames(frames, FIRST.id).last().map_or(0, |frame| frame.unwrap().batch.end_offset().0)
    }
}

fn assignment(segment: SegmentRef) -> Assignment {
    Assignment {
        partition_bases: None,
        segment,
        replicas: NODES.into_iter().collect(),
        predecessor: None,
        inheritance: None,
        max_bytes: u64::MAX,
        max_age: Duration::MAX,
        retiring: false,
        has_transactions: false,
        is_mirror: false,
    }
}

/// The segment after [`FIRST`], which was sealed at `end`.
fn successor(end: u64) -> Assignment {
    let predecessor =
        Some(Predecessor { segment: FIRST, end: Offset(end), sources: NODES.into(), table: None, is_rewritten: false });
    Assignment { predecessor, ..assignment(SegmentRef { id: SegmentId(2), base: Offset(end), ..FIRST }) }
}

/// Three nodes, the first of which has this assignment.
async fn cluster_with(assignment: Assignment) -> [Node; 3] {
    let network = Loopback::default();
    let nodes = join_all([1, 2, 3].map(|label| Node::start(network.machine(label)))).await;
    nodes[0].lead(assignment).await;
    nodes.try_into().ok().unwrap()
}

async fn cluster() -> [Node; 3] {
    cluster_with(assignment(FIRST)).await
}

fn plain() -> Batch {
    Batch::of([&Record::default()], None)
}

fn numbered(first: i32) -> Batch {
    Batch::of([&Record::default()], Some(Sequence { producer: 7, epoch: 0, first }))
}

fn confirmed() -> ProbeRequest {
    ProbeRequest { confirm: true, ..Default::default() }
}

fn watching() -> ProbeRequest {
    ProbeRequest { watch: vec![RANGE.0], ..Default::default() }
}

#[tokio::test(start_paused = true)]
async fn a_batch_and_its_duplicate_are_answered_only_once_a_majority_has_synced() {
    let [a, b, c] = cluster().await;
    b.machine.disk.stall(10 * MOMENT);
    c.machine.disk.stall(LONG);
    let answers = join_all([a.append(FIRST, numbered(0)), a.append(FIRST, numbered(0))]);
    sleep(9 * MOMENT).await;
    assert_eq!((a.stored_end().await, b.probe(confirmed()).await), (1, Some(0)));
    assert!(timeout(MOMENT / 2, a.append(FIRST, numbered(0))).await.is_err());
    assert_eq!(answers.await, [Ok((0, false)), Ok((0, true))]);
}

#[tokio::test(start_paused = true)]
async fn many_requests_share_one_sync_and_one_bad_request_fails_alone() {
    let [a, b, _c] = cluster().await;
    a.append(FIRST, numbered(0)).await.unwrap();
    sleep(MOMENT).await;
    let syncs = || [&a, &b].map(|node| node.machine.disk.counts().syncs);
    let before = syncs();

    let batches = (0..1000).map(|n| if n == 500 { numbered(9) } else { plain() });
    let mut answers = join_all(batches.map(|batch| a.append(FIRST, batch))).await;
    assert_eq!(answers.remove(500), Err(ErrorKind::OutOfSequence));
    assert_eq!(answers, (1..1000).map(|offset| Ok((offset, false))).collect::<Vec<_>>());
    assert_eq!(syncs(), before.map(|count| count + 1));
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_was_down_catches_up_and_counts_again() {
    let [a, b, c] = cluster().await;
    a.append(FIRST, plain()).await.unwrap();
    c.runtime.stop().await;
    for _ in 0..20 {
        a.append(FIRST, plain()).await.unwrap();
    }
    let c = Node::start(c.machine).await;
    sleep(LONG).await;
    assert_eq!(c.stored_end().await, 21);

    b.runtime.stop().await;
    assert_eq!(a.append(FIRST, plain()).await, Ok((21, false)));
}

#[tokio::test(start_paused = true)]
async fn a_primary_without_a_majority_asks_to_be_replaced_and_promises_nothing() {
    let [a, b, c] = cluster().await;
    join_all([b.runtime.stop(), c.runtime.stop()]).await;
    assert_eq!(a.append(FIRST, plain()).await, Err(ErrorKind::OutcomeUnknown));
    assert_eq!(a.append(FIRST, plain()).await, Err(ErrorKind::Unavailable));
    assert!(a.script.asked_to_seal.lock().len() > 1, "the request is repeated until it is met");
    assert_eq!(a.probe(confirmed()).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_fenced_primary_confirms_no_end_and_no_refusal() {
    for question in 0..2 {
        let [a, b, c] = cluster().await;
        a.append(FIRST, plain()).await.unwrap();
        assert_eq!(b.probe(confirmed()).await, Some(1));
        join_all([b.fence(FIRST), c.fence(FIRST)]).await;
        match question {
            0 => assert_eq!(b.probe(confirmed()).await, None),
            _ => assert_eq!(a.append(FIRST, numbered(5)).await, Err(ErrorKind::Unavailable)),
        }
        assert_eq!(b.probe(ProbeRequest::default()).await, Some(1));
    }
}

#[tokio::test(start_paused = true)]
async fn followers_whose_metadata_has_closed_the_segment_need_no_fence_marker_to_refuse() {
    let [a, b, c] = cluster().await;
    [&b, &c].iter().for_each(|node| node.script.closed.lock().push(FIRST));
    assert_eq!(a.append(FIRST, plain()).await, Err(ErrorKind::OutcomeUnknown));
}

#[tokio::test(start_paused = true)]
async fn producers_wait_through_a_roll_and_their_retries_are_still_known() {
    let [a, _b, _c] = cluster_with(Assignment { max_bytes: 1, ..assignment(FIRST) }).await;
    let answers = tokio::spawn(join_all([0, 0, 1].map(|first| a.append(FIRST, numbered(first)))));
    sleep(MOMENT).await;
    let sealed = Vec::from_iter(a.script.sealed.lock().iter().map(|it| (it.segment, it.extent.end, it.holders.len())));
    assert_eq!(sealed, [(FIRST, Offset(1), 3)]);
    assert_eq!(a.probe(confirmed()).await, None, "a primary that has stopped cannot know of its successor's records");

    a.lead(successor(1)).await;
    assert_eq!(answers.await.unwrap(), [Ok((0, false)), Ok((0, true)), Ok((1, false))]);
}

#[tokio::test(start_paused = true)]
async fn a_segment_rolls_by_age_only_once_it_has_a_record() {
    let [a, _b, _c] = cluster_with(Assignment { max_age: LONG, ..assignment(FIRST) }).await;
    sleep(2 * LONG).await;
    a.append(FIRST, plain()).await.unwrap();
    sleep(LONG - MOMENT).await;
    assert_eq!(a.script.sealed.lock().len(), 0);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(a.script.sealed.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_next_primary_knows_the_retries_below_the_sealed_end_and_no_others() {
    for next in 0..2 {
        let nodes = cluster().await;
        join_all([0, 1, 2].map(|first| nodes[0].append(FIRST, numbered(first)))).await;
        let primary = &nodes[next];
        let segment = successor(2).segment;
        // The frontend's metadata is ahead of the primary's.
        let retries = join_all([1, 2].map(|first| primary.append(segment, numbered(first))));
        sleep(MOMENT).await;
        primary.lead(successor(2)).await;
        assert_eq!(retries.await, [Ok((1, true)), Ok((2, false))]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_stalls_its_notifications_never_blocks_a_write() {
    let [a, b, _c] = cluster().await;
    let (notified, mut notifications) = mpsc::channel(1);
    b.peers.handle(move |_, _: NotifyRequest| {
        _ = notified.try_send(());
        pending()
    });
    b.probe(watching()).await;
    for offset in 0..100 {
        assert_eq!(timeout(MOMENT, a.append(FIRST, plain())).await, Ok(Ok((offset, false))));
    }
    assert!(notifications.try_recv().is_ok(), "the peer was never stalled");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hangs_up_loses_no_wake_up() {
    let [a, b, _c] = cluster().await;
    let (notified, mut notifications) = mpsc::channel(1);
    b.peers.handle(move |_, request: NotifyRequest| {
        notified.try_send(request.points.unwrap().commits).unwrap();
        futures::future::ok(NotifyReply::default())
    });
    b.probe(watching()).await;
    drop(a.append(FIRST, plain()));
    assert_eq!(timeout(MOMENT, notifications.recv()).await, Ok(Some(vec![1])));
}
