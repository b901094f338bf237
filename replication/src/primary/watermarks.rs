//! Answers probes from the commit points that the pipeline publishes, so that a probe never queues behind a write.
//!
//! Invariant (R9): a confirmed answer covers every record acknowledged before the probe arrived. A later segment can
//! exist only after this primary has stopped, or after a fence that every majority would know of; so it is enough to
//! be appending, and to hear "not fenced" from a majority, both after the probe's arrival.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dashmap::DashMap;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use rangelog_peer::{
    HighWatermark, NodeId, Peers, RangeId, SegmentId, SegmentRef,
    messages::{CommitPoints, ConfirmRequest},
};
use rangelog_protocol::majority;
use rangelog_runtime::{Coalescer, Runtime};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

const CONFIRM_TIMEOUT: Duration = Duration::from_millis(750);

#[derive(Clone)]
pub(super) struct Published {
    pub segment: SegmentRef,
    pub replicas: rangelog_peer::Nodes,
    /// `None` until the stable offset is known. No probe is answered meanwhile.
    pub watermark: Option<HighWatermark>,
    pub appending: bool,
}

/// The segments that a replica has fenced, of those that it was asked about, or `None` if it did not answer.
type Fenced = Option<Arc<FxHashSet<SegmentId>>>;

pub(super) struct WatermarkTable {
    pub published: DashMap<RangeId, Published, FxBuildHasher>,
    runtime: Runtime,
    peers: Peers,
    /// One message per replica serves every probe that waits.
    confirmers: Mutex<FxHashMap<NodeId, Coalescer<FxHashSet<SegmentRef>, Fenced>>>,
}

/// Counts the replicas' confirmations of a commit point, as a probe found it when it arrived.
struct Vote {
    on: Published,
    confirmations: usize,
    unanswered: usize,
}

impl Vote {
    fn is_confirmed(&self) -> bool {
        self.confirmations >= majority(self.on.replicas.len())
    }

    fn is_decided(&self) -> bool {
        self.is_confirmed() || self.confirmations + self.unanswered < majority(self.on.replicas.len())
    }
}

impl WatermarkTable {
    pub fn new(runtime: &Runtime, peers: &Peers) -> Self {
        Self {
            published: DashMap::default(),
            runtime: runtime.clone(),
            peers: peers.clone(),
            confirmers: Mutex::default(),
        }
    }

    /// Publishes a new commit point of the range's active segment.
    pub fn advance(&self, range: RangeId, to: HighWatermark) {
        let mut published = self.published.get_mut(&range).expect("an active segment is published");
        let from = published.watermark.replace(to);
        let is_later = published.segment.id == to.segment && from.is_none_or(|from| from.commit < to.commit);
        assert!(is_later, "range {range} would move from {from:?} to {to:?}");
    }

    /// Commit points that were true, though a successor may have passed them.
    pub fn unconfirmed(&self, ranges: impl Iterator<Item = RangeId>) -> CommitPoints {
        ranges.filter_map(|range| Some((range, self.published.get(&range)?.watermark?))).collect()
    }

    /// The latest commit points, of those ranges for which that can be confirmed. Also names the fenced segments met.
    pub async fn confirm(&self, ranges: impl Iterator<Item = RangeId>) -> (CommitPoints, FxHashSet<SegmentRef>) {
        let appending = ranges.filter_map(|range| Some(self.published.get(&range)?.clone())).filter(|it| it.appending);
        let mut votes =
            Vec::from_iter(appending.map(|on| Vote { confirmations: 0, unanswered: on.replicas.len(), on }));

        let mut questions: BTreeMap<NodeId, Vec<SegmentRef>> = BTreeMap::new();
        for Published { segment, replicas, .. } in votes.iter().map(|vote| &vote.on) {
            replicas.iter().for_each(|&replica| questions.entry(replica).or_default().push(*segment));
        }
        let ask = |(replica, segments)| self.ask(replica, segments).map(move |fenced| (replica, fenced));
        let mut answers = FuturesUnordered::from_iter(questions.into_iter().map(ask));

        let mut met = FxHashSet::default();
        while !votes.iter().all(Vote::is_decided)
            && let Some((replica, fenced)) = answers.next().await
        {
            for vote in votes.iter_mut().filter(|vote| vote.on.replicas.contains(&replica)) {
                vote.unanswered -= 1;
                match &fenced {
                    Some(fenced) if fenced.contains(&vote.on.segment.id) => _ = met.insert(vote.on.segment),
                    Some(_) => vote.confirmations += 1,
                    None => {}
                }
            }
        }
        let confirmed = votes.iter().filter(|vote| vote.is_confirmed());
        (confirmed.filter_map(|vote| Some((vote.on.segment.range, vote.on.watermark?))).collect(), met)
    }

    /// Forgets the replicas that have left the cluster.
    pub fn retain_replicas(&self, members: &[NodeId]) {
        self.confirmers.lock().retain(|replica, _| members.contains(replica));
    }

    fn ask(&self, replica: NodeId, segments: Vec<SegmentRef>) -> BoxFuture<'static, Fenced> {
        let mut confirmers = self.confirmers.lock();
        let confirmer = confirmers.entry(replica).or_insert_with(|| {
            let peers = self.peers.clone();
            Coalescer::new(&self.runtime, move |segments: FxHashSet<SegmentRef>| {
                let request = ConfirmRequest { segments: segments.into_iter().map(Into::into).collect() };
                let reply = peers.call(replica, &request, CONFIRM_TIMEOUT);
                reply.map(|reply| Some(Arc::new(reply.ok()?.fenced.into_iter().map(SegmentId).collect())))
            })
        });
        confirmer.ask(|question| question.extend(segments))
    }
}
