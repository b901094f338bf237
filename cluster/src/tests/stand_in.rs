//! Stands in for the data plane: copies that are only an end and a health, a primary, and a replica manager.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::ready,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rangelog_peer::{
    HighWatermark, NodeId, Peers, SegmentId, SegmentRef,
    messages::{
        CopyOrder, CopyOutcome, CopyReply, CopyReport, CopyRequest, FenceReply, FenceRequest, Health, ProbeRequest,
        Segment,
    },
};
use rangelog_protocol::{ErrorKind, Offset};
use rangelog_runtime::Runtime;
use tokio::time::sleep;

use crate::{ActiveSegment, Cluster, CopyChange, Seal, SealedSegment};

const RECORD_BYTES: u64 = 100;

/// What all nodes hold, and how they misbehave.
#[derive(Default)]
pub struct Copies {
    pub ends: BTreeMap<(NodeId, SegmentId), (Offset, Health)>,
    pub fenced: BTreeSet<(NodeId, SegmentId)>,
    pub fence_calls: usize,
    /// Copying these never ends.
    pub endless: BTreeSet<SegmentId>,
    /// These primaries never seal.
    pub stubborn: BTreeSet<NodeId>,
    /// Replica managers copy nothing.
    pub idle_replica_managers: bool,
}

impl Copies {
    pub fn end(&self, node: NodeId, segment: SegmentRef) -> (Offset, Health) {
        self.ends.get(&(node, segment.id)).copied().unwrap_or((segment.base, Health::Sound))
    }

    fn fence(&mut self, node: NodeId, segment: SegmentRef) -> CopyReport {
        self.fenced.insert((node, segment.id));
        let (end, health) = self.end(node, segment);
        let bytes = (end.0 - segment.base.0) * RECORD_BYTES;
        CopyReport { health: health.into(), end: end.0, bytes, max_timestamp: -1 }
    }

    fn copy(&mut self, node: NodeId, order: &CopyOrder) -> CopyOutcome {
        let segment = SegmentRef::from(order.segment.unwrap());
        if !order.sources.iter().any(|&source| self.end(NodeId(source), segment).0.0 >= order.end) {
            return CopyOutcome { failure: Some(ErrorKind::Unavailable.error("no source reaches the end").into()) };
        }
        self.ends.insert((node, segment.id), (Offset(order.end), Health::Sound));
        CopyOutcome { failure: None }
    }

    fn own_seal(&self, active: &ActiveSegment) -> Seal {
        let (end, _) = self.end(active.primary, active.segment);
        let holders = active.replicas.iter().copied().filter(|&node| self.end(node, active.segment).0 == end);
        seal(active.segment, end, holders.collect())
    }
}

pub fn seal(segment: SegmentRef, end: Offset, holders: Vec<NodeId>) -> Seal {
    let bytes = (end.0 - segment.base.0) * RECORD_BYTES;
    Seal { segment, end, bytes, max_timestamp: -1, partition_ends: Default::default(), holders, idle: Duration::ZERO }
}

pub fn start(runtime: &Runtime, peers: &Peers, cluster: &Cluster, shared: &Arc<Mutex<Copies>>) {
    let me = cluster.me();
    let copies = shared.clone();
    peers.handle(move |_, FenceRequest { segments }| {
        let mut copies = copies.lock();
        copies.fence_calls += 1;
        ready(Ok(FenceReply { copies: segments.into_iter().map(|at: Segment| copies.fence(me, at.into())).collect() }))
    });
    let copies = shared.clone();
    peers.handle(move |_, CopyRequest { orders }| {
        let copies = copies.clone();
        async move {
            if orders.iter().any(|order| copies.lock().endless.contains(&SegmentId(order.segment.unwrap().id))) {
                std::future::pending::<()>().await;
            }
            Ok(CopyReply { outcomes: orders.iter().map(|order| copies.lock().copy(me, order)).collect() })
        }
    });
    let copies = shared.clone();
    let node = cluster.clone();
    peers.handle(move |_, probe: ProbeRequest| {
        let metadata = node.metadata();
        let copies = copies.lock();
        let asked = metadata.ranges().filter(|range| probe.ranges.contains(&range.id.0));
        let segments = asked.filter_map(|range| Some(range.active.as_ref()?.segment));
        let watermark = |at: SegmentRef| (at.range, HighWatermark::plain(at.id, copies.end(me, at).0));
        ready(Ok(segments.map(watermark).collect()))
    });
    runtime.spawn("stand-in", follow(cluster.clone(), shared.clone()));
}

async fn follow(cluster: Cluster, copies: Arc<Mutex<Copies>>) {
    let me = cluster.me();
    let mut published = cluster.subscribe();
    loop {
        let metadata = published.borrow_and_update().clone();
        let (seals, reports): (Vec<Seal>, Vec<CopyChange>) = {
            let mut copies = copies.lock();
            let active = metadata.ranges().filter_map(|range| range.active.as_ref());
            let retiring =
                active.filter(|active| active.retiring && (active.primary, active.run) == (me, cluster.run()));
            let seals = retiring.filter(|_| !copies.stubborn.contains(&me)).map(|at| copies.own_seal(at)).collect();
            let idle = copies.idle_replica_managers;
            let lacks = |sealed: &&SealedSegment| {
                let has_source = sealed.holders.iter().any(|&holder| metadata.is_alive(holder));
                !idle && has_source && sealed.replicas.contains(&me) && !sealed.holders.contains(&me)
            };
            let fetched = metadata.ranges().flat_map(|range| range.sealed.iter()).filter(lacks).map(|sealed| {
                copies.ends.insert((me, sealed.segment.id), (sealed.end, Health::Sound));
                CopyChange { segment: sealed.segment, revision: sealed.revision, held: true }
            });
            (seals, fetched.collect())
        };
        if cluster.seal(seals).await.and(cluster.report_copies(reports).await).is_ok() {
            _ = published.changed().await;
        } else {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
