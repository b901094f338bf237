//! Answers probes from the commit points that the pipeline posts, so that a probe never queues behind a write.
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
use rangelog_protocol::{Offset, majority};
use rangelog_runtime::{Coalescer, Runtime};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

const CONFIRM_TIMEOUT: Duration = Duration::from_millis(750);

#[derive(Clone)]
pub(super) struct Posting {
    pub segment: SegmentRef,
    pub replicas: Arc<[NodeId]>,
    pub commit: Offset,
    pub appending: bool,
}

impl Posting {
    fn watermark(&self) -> HighWatermark {
        HighWatermark { segment: self.segment.id, commit: self.commit }
    }
}

/// Which of the segments asked about a replica has fenced, or `None` if it did not answer.
type Fenced = Option<Arc<FxHashSet<SegmentId>>>;

pub(super) struct WatermarkTable {
    pub postings: DashMap<RangeId, Posting, FxBuildHasher>,
    runtime: Runtime,
    peers: Peers,
    /// One message per replica serves every probe that waits.
    confirmers: Mutex<FxHashMap<NodeId, Coalescer<FxHashSet<SegmentRef>, Fenced>>>,
}

/// What a probe found when it arrived, while the replicas' confirmations come in.
struct Poll {
    posting: Posting,
    confirmations: usize,
    unanswered: usize,
}

impl Poll {
    fn is_confirmed(&self) -> bool {
        self.confirmations >= majority(self.posting.replicas.len())
    }

    fn is_decided(&self) -> bool {
        self.is_confirmed() || self.confirmations + self.unanswered < majority(self.posting.replicas.len())
    }
}

impl WatermarkTable {
    pub fn new(runtime: &Runtime, peers: &Peers) -> Self {
        Self {
            postings: DashMap::default(),
            runtime: runtime.clone(),
            peers: peers.clone(),
            confirmers: Mutex::default(),
        }
    }

    /// True commit points, though perhaps no longer the latest.
    pub fn glance(&self, ranges: impl Iterator<Item = RangeId>) -> CommitPoints {
        ranges.filter_map(|range| Some((range, self.postings.get(&range)?.watermark()))).collect()
    }

    /// The latest commit points, of those ranges for which that can be confirmed. Also names the fenced segments met.
    pub async fn confirm(&self, ranges: impl Iterator<Item = RangeId>) -> (CommitPoints, FxHashSet<SegmentRef>) {
        let postings = ranges.filter_map(|range| Some(self.postings.get(&range)?.clone()));
        let mut polls: Vec<Poll> = postings
            .filter(|posting| posting.appending)
            .map(|posting| Poll { confirmations: 0, unanswered: posting.replicas.len(), posting })
            .collect();

        let mut questions: BTreeMap<NodeId, Vec<SegmentRef>> = BTreeMap::new();
        for Poll { posting, .. } in &polls {
            posting.replicas.iter().for_each(|&replica| questions.entry(replica).or_default().push(posting.segment));
        }
        let mut answers: FuturesUnordered<_> = questions
            .into_iter()
            .map(|(replica, segments)| self.ask(replica, segments).map(move |fenced| (replica, fenced)))
            .collect();

        let mut met = FxHashSet::default();
        while !polls.iter().all(Poll::is_decided)
            && let Some((replica, fenced)) = answers.next().await
        {
            for poll in polls.iter_mut().filter(|poll| poll.posting.replicas.contains(&replica)) {
                poll.unanswered -= 1;
                match &fenced {
                    Some(fenced) if fenced.contains(&poll.posting.segment.id) => _ = met.insert(poll.posting.segment),
                    Some(_) => poll.confirmations += 1,
                    None => {}
                }
            }
        }
        let confirmed = polls.iter().filter(|poll| poll.is_confirmed());
        (confirmed.map(|poll| (poll.posting.segment.range, poll.posting.watermark())).collect(), met)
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
