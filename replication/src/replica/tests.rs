//! Three replicas on an in-memory network, and a fourth node that never answers.

use futures::future::{join, pending};
use rangelog_peer::messages::{CopyOrder, CopyRequest, FenceRequest, Health};
use rangelog_runtime::simulation::Loopback;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::store::{
    StoreConfig,
    tests::{A, Node, STRANGER, append, frames, offset, segment},
};

const TIMEOUT: Duration = Duration::from_secs(30);
const ALL: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const HUNG: NodeId = NodeId(4);

struct Member {
    node: Node,
    peers: Peers,
    replica: Replica,
}

impl Member {
    async fn read(&self, from: u64, to: u64, sources: &[NodeId]) -> Result<Vec<Offset>> {
        let frames = self.replica.read(A, offset(from), offset(to), 1 << 20, sources).await?;
        Ok(frames.iter().map(|frame| frame.batch.base_offset()).collect())
    }

    /// Orders node 3 to copy.
    async fn order(&self, segments: &[SegmentRef], end: u64, sources: &[NodeId]) -> Vec<Result<()>> {
        let sources: Vec<u64> = sources.iter().map(|node| node.0).collect();
        let order = |&segment: &SegmentRef| CopyOrder {
            segment: Some(segment.into()),
            end: offset(end).0,
            sources: sources.clone(),
        };
        let reply =
            self.peers.call(ALL[2], &CopyRequest { orders: segments.iter().map(order).collect() }, TIMEOUT).await;
        reply.unwrap().outcomes.into_iter().map(|outcome| outcome.failure.map_or(Ok(()), |f| Err(f.into()))).collect()
    }
}

/// Members that hold so many frames of A each, in their files.
async fn cluster(lengths: [u64; 3]) -> [Member; 3] {
    let network = Loopback::default();
    let mut members = Vec::new();
    Peers::on_loopback(&network.machine(4).boot(), 4).await.handle(|_, _: FetchRequest| pending());
    for (label, length) in (1..).zip(lengths) {
        let node = Node::on(network.machine(label), StoreConfig::small()).await.unwrap();
        let peers = Peers::on_loopback(&node.runtime, 4).await;
        node.write(A, 0, length).await;
        members.push(Member {
            replica: Replica::start(&peers, &node.store, crate::Tier::none(&node.runtime)),
            node,
            peers,
        });
    }
    members[0].node.rest().await;
    members.try_into().ok().unwrap()
}

fn offsets(from: u64, to: u64) -> Result<Vec<Offset>> {
    Ok((from..to).map(offset).collect())
}

#[tokio::test(start_paused = true)]
async fn a_fence_reports_each_copy_in_the_order_asked() {
    let [one, two, _] = cluster([0, 5, 0]).await;
    let request = FenceRequest { segments: vec![STRANGER.into(), A.into()] };
    let copies = one.peers.call(ALL[1], &request, TIMEOUT).await.unwrap().copies;
    let told: Vec<_> = copies.iter().map(|copy| (copy.health(), copy.end, copy.bytes, copy.max_timestamp)).collect();
    let bytes = frames(A, 0, 5).len() as u64;
    assert_eq!(told, [(Health::Sound, offset(0).0, 0, -1), (Health::Sound, offset(5).0, bytes, 1004)]);
    assert!(two.node.store.is_fenced(STRANGER));
}

#[tokio::test(start_paused = true)]
async fn a_node_without_the_bytes_reads_and_searches_through_others() {
    let [_, _, three] = cluster([3, 40, 0]).await;
    assert_eq!(three.read(5, 9, &ALL).await, offsets(5, 9));
    assert_eq!(three.replica.last_table(A, offset(40), &ALL).await, Ok(offset(32)));
    assert_eq!(three.replica.seek_time(A, offset(0), offset(40), 1020, &ALL).await, Ok(Some(offset(20))));
    assert_eq!(three.replica.seek_time(A, offset(0), offset(40), 2000, &ALL).await, Ok(None));
    assert_eq!(three.read(40, 41, &ALL).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_hung_source_costs_one_short_wait() {
    let [_, _, three] = cluster([5, 0, 0]).await;
    let started = Instant::now();
    for _ in 0..10 {
        assert_eq!(three.read(0, 5, &[HUNG, ALL[0]]).await, offsets(0, 5));
    }
    assert!(started.elapsed() < Duration::from_millis(300), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_read_that_meets_damage_is_served_by_another_replica_and_marks_the_copy() {
    let [one, ..] = cluster([9, 9, 0]).await;
    one.node.rot(A, 4);
    assert_eq!(one.read(4, 9, &ALL).await, offsets(4, 9));
    assert!(one.node.store.status(A).unwrap().damaged);
}

#[tokio::test(start_paused = true)]
async fn a_read_fails_as_damaged_only_when_no_source_can_have_a_good_copy() {
    let [one, two, _] = cluster([9, 9, 0]).await;
    one.node.rot(A, 4);
    two.node.rot(A, 4);
    let error = one.read(4, 9, &ALL).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.message().contains("offset 108"), "{error}");
    assert_eq!(one.read(4, 9, &[ALL[1], HUNG]).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_spare_copies_up_to_the_end_durably_and_is_fenced() {
    let [one, _, mut three] = cluster([1500, 0, 0]).await;
    assert_eq!(one.order(&[A], 1400, &ALL).await, [Ok(())]);
    three.node.lose_power().await;
    assert!(three.node.store.is_fenced(A));
    assert_eq!(three.node.store.status(A).unwrap().intact_end, offset(1400));
    three.node.assert_holds(A, 0, 1400).await;
}

#[tokio::test(start_paused = true)]
async fn two_sealers_may_copy_at_once_and_the_lower_end_truncates_nothing() {
    let [one, two, three] = cluster([60, 40, 5]).await;
    let outcomes = join(one.order(&[A], 60, &ALL[..1]), two.order(&[A], 40, &ALL[1..])).await;
    assert_eq!(outcomes, (vec![Ok(())], vec![Ok(())]));
    assert_eq!(two.order(&[A], 40, &[]).await, [Ok(())]);
    three.node.assert_holds(A, 0, 60).await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_is_dropped_at_any_moment_can_be_taken_up_again() {
    let [_, _, three] = cluster([3000, 0, 2]).await;
    three.node.fence(A).await;
    for patience in (0..).map(Duration::from_millis) {
        if timeout(patience, three.replica.complete(A, offset(3000), &ALL)).await == Ok(Ok(Completion::Done)) {
            break;
        }
    }
    three.node.assert_holds(A, 0, 3000).await;
}

#[tokio::test(start_paused = true)]
async fn of_many_orders_one_that_cannot_be_met_fails_alone() {
    let [one, _, three] = cluster([0, 0, 0]).await;
    let mut segments: Vec<SegmentRef> = (10..310).map(segment).collect();
    one.node.store.append(segments.iter().map(|&segment| append(segment, 0, 2)).collect()).await;
    segments.insert(7, STRANGER);
    let failed = one.order(&segments, 2, &ALL).await.iter().map(Result::is_err).collect::<Vec<_>>();
    assert_eq!(failed, (0..=300).map(|position| position == 7).collect::<Vec<_>>());
    three.node.assert_holds(segment(309), 0, 2).await;
}

#[tokio::test(start_paused = true)]
async fn copies_damaged_in_different_frames_mend_each_other() {
    let [one, two, _] = cluster([200, 200, 0]).await;
    for (member, rotten) in [(&one, [20, 150]), (&two, [10, 160])] {
        rotten.into_iter().for_each(|number| member.node.rot(A, number));
        member.node.read(A, 0, 200).await.unwrap_err();
        member.node.store.seal(A, offset(200));
    }
    for member in [&one, &two] {
        while member.replica.complete(A, offset(200), &ALL).await.unwrap() != Completion::Done {}
        assert!(member.node.store.status(A).unwrap().is_final);
    }
    for mut member in [one, two] {
        member.node.lose_power().await;
        member.node.assert_holds(A, 0, 200).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_repair_that_finds_no_source_keeps_every_good_frame() {
    let [one, ..] = cluster([20, 0, 0]).await;
    one.node.rot(A, 5);
    one.node.read(A, 0, 20).await.unwrap_err();
    one.node.store.seal(A, offset(20));
    one.replica.complete(A, offset(20), &ALL).await.unwrap_err();
    sleep(TIMEOUT).await;
    one.node.assert_holds(A, 0, 5).await;
    one.node.assert_holds(A, 6, 20).await;
}

#[tokio::test(start_paused = true)]
async fn only_a_patient_read_of_a_file_on_a_node_that_takes_writes_is_told_to_pause() {
    let [one, _, three] = cluster([100, 0, 0]).await;
    let pauses = async |member: &Member, from| {
        let read = member.replica.read_patiently(A, offset(from), offset(from + 1), 1 << 20, &ALL).await;
        !read.unwrap().1.is_zero()
    };
    assert!(!pauses(&one, 0).await);
    one.node.write(A, 100, 101).await;
    assert_eq!([pauses(&one, 0).await, pauses(&three, 0).await, pauses(&one, 100).await], [true, true, false]);
    let read = Read { segment: A, from: offset(0), until: offset(100), max_bytes: 1 << 20, is_patient: false };
    assert_eq!(three.replica.read_as(read, &ALL).await.unwrap().1, Duration::ZERO);
}
