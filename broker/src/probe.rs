//! Probes on demand: asking primaries where their ranges end right now.
//!
//! Promise (R9): an answer comes from a call that was sent after the question was asked, and that a majority
//! confirmed. Everyone who asks one primary at about the same time shares one call.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use rangelog_cluster::{Cluster, Metadata, Range};
use rangelog_peer::{HighWatermark, NodeId, Peers, RangeId, messages::ProbeRequest};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{Coalescer, Runtime};
use rustc_hash::FxHashMap;

use crate::{
    horizon::{Horizons, Source, floor},
    transactions::TransactionIndex,
};

/// How long a probe may take. It allows for the primary's own round trip to its followers.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Each range, and whether a reader wants to be notified of its later commits.
type Question = FxHashMap<RangeId, bool>;
type Answer = Result<Arc<FxHashMap<RangeId, HighWatermark>>>;
type Ends = Vec<(RangeId, Result<HighWatermark>)>;

pub(crate) struct Prober {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    /// Every answer to a probe advances these horizons.
    pub horizons: Arc<Horizons>,
    pub index: Arc<TransactionIndex>,
    primaries: Mutex<FxHashMap<NodeId, Coalescer<Question, Answer>>>,
}

impl Prober {
    pub fn new(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        horizons: &Arc<Horizons>,
        index: Arc<TransactionIndex>,
    ) -> Self {
        Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            horizons: horizons.clone(),
            index,
            primaries: Mutex::default(),
        }
    }

    /// Yields, primary by primary as they answer, the end of each range or why it is not known. The horizons have
    /// been advanced by then. A range that `metadata` lacks is left out, and a sealed one needs no call unless a
    /// transaction may be open in it.
    pub fn probe(
        &self,
        metadata: &Arc<Metadata>,
        ranges: impl Iterator<Item = RangeId>,
        watch: bool,
    ) -> FuturesUnordered<BoxFuture<'static, Ends>> {
        let mut by_primary: BTreeMap<NodeId, Vec<RangeId>> = BTreeMap::new();
        let mut sealed = Ends::new();
        let mut unsettled = Vec::new();
        for range in ranges.filter_map(|range| metadata.range(range)) {
            match &range.active {
                Some(active) => by_primary.entry(active.primary).or_default().push(range.id),
                None => {
                    let floor = floor(metadata, range);
                    self.horizons.advance(Source::Local, range.id, floor);
                    match self.horizons.get(range.id).unwrap_or(floor) {
                        known if known.is_settled => sealed.push((range.id, Ok(known))),
                        _ => unsettled.push(self.settle(metadata.clone(), range.clone()).boxed()),
                    }
                }
            }
        }
        let mut primaries = self.primaries.lock();
        primaries.retain(|&primary, _| metadata.member(primary).is_some());
        let calls = by_primary.into_iter().map(|(primary, ranges)| {
            self.cluster.hasten_failover(metadata, ranges.iter().copied());
            let shared = primaries.entry(primary).or_insert_with(|| self.calls_to(primary));
            let answer = shared.ask(|question| ranges.iter().for_each(|&it| *question.entry(it).or_default() |= watch));
            answer.map(move |answer| ranges.into_iter().map(|range| (range, end_of(range, &answer))).collect()).boxed()
        });
        calls.chain(unsettled).chain((!sealed.is_empty()).then(|| ready(sealed).boxed())).collect()
    }

    fn settle(&self, metadata: Arc<Metadata>, range: Arc<Range>) -> impl Future<Output = Ends> + use<> {
        let index = self.index.clone();
        async move { vec![(range.id, index.settle(&metadata, &range).await)] }
    }

    fn calls_to(&self, primary: NodeId) -> Coalescer<Question, Answer> {
        let peers = self.peers.clone();
        let horizons = self.horizons.clone();
        let calls = self.runtime.counter("rangelog_demand_probe_calls_total");
        Coalescer::new(&self.runtime, move |question: Question| {
            calls.increment(1);
            let request = ProbeRequest {
                ranges: question.keys().map(|range| range.0).collect(),
                watch: question.iter().filter(|(_, watch)| **watch).map(|(range, _)| range.0).collect(),
                confirm: true,
            };
            let reply = peers.call(primary, &request, TIMEOUT);
            let horizons = horizons.clone();
            async move {
                let points = reply.await?;
                points.watermarks().for_each(|(range, watermark)| horizons.advance(Source::Probe, range, watermark));
                Ok(Arc::new(points.watermarks().collect()))
            }
        })
    }
}

fn end_of(range: RangeId, answer: &Answer) -> Result<HighWatermark> {
    let unknown = |why: &str| ErrorKind::Unavailable.error(format!("cannot tell where the range ends: {why}"));
    let watermarks = answer.as_ref().map_err(|error| unknown(error.message()))?;
    watermarks.get(&range).copied().ok_or_else(|| unknown("its primary is being replaced, or cannot reach a majority"))
}
