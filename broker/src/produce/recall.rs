//! Asks a topic's active ranges what they have of a producer.
//!
//! Their primaries know. At format level 1 they cannot be asked, so each table is then read from the end of its range,
//! as a new primary would read it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_peer::{
    HighWatermark, NodeId, Peers, RangeId, SegmentRef,
    messages::{NewestBatch, RecallRequest, Recalled},
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result, TopicId, batch::Sequence};
use rangelog_replication::{Assignment, Predecessor, Primary};
use rangelog_runtime::{Coalescer, Runtime};
use tokio::time::timeout;

use super::{
    PATIENCE,
    succession::{Answers, Precedent, judge},
};
use crate::{duties::assignment, probe::Prober, retry::Retry, topics::deleted};

/// How long a call may take. It allows for the primary's own round trip to its followers.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the memory of the tables being read.
const READS_AT_ONCE: usize = 8;

/// For each range: the commit point to read its table at, and the producers to look up.
type Wanted = BTreeMap<RangeId, (HighWatermark, BTreeSet<i64>)>;
type Found = Arc<BTreeMap<(RangeId, i64), Option<NewestBatch>>>;

pub(super) struct Recall {
    peers: Peers,
    cluster: Cluster,
    prober: Arc<Prober>,
    /// Reads producer tables. When a node stops, all of its clients' streams ask at once, so they share the reads.
    tables: Coalescer<Wanted, Found>,
}

impl Recall {
    pub fn new(runtime: &Runtime, peers: &Peers, cluster: &Cluster, primary: &Primary, prober: Arc<Prober>) -> Self {
        let current = cluster.clone();
        let primary = primary.clone();
        let tables = Coalescer::new(runtime, move |wanted| read_tables(current.metadata(), primary.clone(), wanted));
        Self { peers: peers.clone(), cluster: cluster.clone(), prober, tables }
    }

    /// Succeeds only if the batch numbered before `sequence` is wholly stored. It waits through failovers, and for
    /// every range unless the answers so far amount to `enough`.
    pub async fn precedent(&self, topic: TopicId, sequence: Sequence, enough: Precedent) -> Result<Precedent> {
        let mut retry = Retry::within(PATIENCE, &self.cluster);
        loop {
            let metadata = self.cluster.metadata();
            let topic = metadata.topic_by_id(topic).ok_or_else(deleted)?;
            let active = topic.lineage.iter().flat_map(|lineage| lineage.active());
            let mut unheard = BTreeMap::from_iter(active.map(|(number, _)| (topic.ranges[number], number)));
            let mut calls = self.recall(&metadata, unheard.keys().copied(), sequence.producer);
            let mut answers = Answers::new();
            while let Some(recalled) = calls.next().await {
                let number_of = |it: Recalled| Some((unheard.remove(&RangeId(it.range))?, it.newest));
                answers.extend(recalled.into_iter().filter_map(number_of));
                let verdict = judge(sequence, &answers);
                // Enough evidence ends the wait, so a range that is down delays only the producers that wrote to it.
                if verdict.as_ref().is_ok_and(|&found| found >= enough) || unheard.is_empty() {
                    return verdict;
                }
            }
            if unheard.keys().any(|&range| retry.is_in_vain(range)) || !retry.pause().await {
                let numbers = Vec::from_iter(unheard.into_values());
                let why = format!(
                    "cannot tell whether the producer's last batch is stored: ranges {numbers:?} do not answer"
                );
                return Err(ErrorKind::Unavailable.error(why));
            }
        }
    }

    /// It waits through failovers.
    async fn shares(&self, topic: &Topic, producer: i64) -> Result<BTreeMap<u32, u32>> {
        let mut retry = Retry::within(PATIENCE, &self.cluster);
        let mut unheard = BTreeMap::from_iter(topic.ranges.iter().map(|(number, id)| (id, number)));
        let mut shares = BTreeMap::new();
        loop {
            let answers: Vec<_> =
                self.recall(&self.cluster.metadata(), unheard.keys().copied(), producer).collect().await;
            for Recalled { range, newest } in answers.into_iter().flatten() {
                let records = newest.and_then(|newest| Some(newest.parts.first()?.records));
                shares.extend(unheard.remove(&RangeId(range)).zip(records));
            }
            let Some((&range, number)) = unheard.first_key_value() else { return Ok(shares) };
            if retry.is_in_vain(range) || !retry.pause().await {
                return Err(ErrorKind::Unavailable
                    .error(format!("cannot tell whether the request is a retry: range {number} does not answer")));
            }
        }
    }

    /// Yields the answers primary by primary. A range that cannot answer yet is left out.
    fn recall(
        &self,
        metadata: &Arc<Metadata>,
        ranges: impl Iterator<Item = RangeId>,
        producer: i64,
    ) -> FuturesUnordered<BoxFuture<'_, Vec<Recalled>>> {
        if metadata.format_level() < FormatLevel::TWO {
            let probes = self.prober.probe(metadata, ranges, false).into_iter();
            return probes.map(|ends| ends.then(move |ends| self.read(ends, producer)).boxed()).collect();
        }
        let mut by_primary = BTreeMap::<NodeId, Vec<u64>>::new();
        for active in ranges.filter_map(|range| metadata.range(range)?.active.as_ref()) {
            by_primary.entry(active.primary).or_default().push(active.segment.range.0);
        }
        let calls = by_primary.into_iter().map(|(primary, ranges)| {
            let call = self.peers.call(primary, &RecallRequest { ranges, producer }, CALL_TIMEOUT);
            call.map(|reply| reply.unwrap_or_default().ranges).boxed()
        });
        calls.collect()
    }

    async fn read(&self, ends: Vec<(RangeId, Result<HighWatermark>)>, producer: i64) -> Vec<Recalled> {
        let ends = Vec::from_iter(ends.into_iter().filter_map(|(range, end)| Some((range, end.ok()?))));
        let found = self.tables.ask(|wanted| {
            for &(range, end) in &ends {
                let (furthest, producers) = wanted.entry(range).or_insert((end, BTreeSet::new()));
                *furthest = end.max(*furthest);
                producers.insert(producer);
            }
        });
        let found = found.await;
        let recalled =
            |range: RangeId| Some(Recalled { range: range.0, newest: found.get(&(range, producer))?.clone() });
        ends.into_iter().filter_map(|(range, _)| recalled(range)).collect()
    }
}

async fn read_tables(metadata: Arc<Metadata>, primary: Primary, wanted: Wanted) -> Found {
    let read = async |(range, (end, producers)): (RangeId, (HighWatermark, BTreeSet<i64>))| {
        let producers = Vec::from_iter(producers);
        let sequel = sequel(&metadata, range, end)?;
        let newest = timeout(READ_TIMEOUT, primary.read_newest(&sequel, &producers)).await.ok()?.ok()?;
        Some(Vec::from_iter(producers.into_iter().map(|producer| (range, producer)).zip(newest)))
    };
    let reads = Vec::from_iter(wanted.into_iter().map(read));
    let found: Vec<_> = futures::stream::iter(reads).buffered(READS_AT_ONCE).collect().await;
    Arc::new(found.into_iter().flatten().flatten().collect())
}

/// What a new primary would be assigned if the range's active segment were sealed at `end`.
fn sequel(metadata: &Metadata, range: RangeId, end: HighWatermark) -> Option<Assignment> {
    let range = metadata.range(range)?;
    let active = range.active.as_ref().filter(|active| active.segment.id == end.segment)?;
    let current = assignment(metadata, range, active.primary, active.run)?;
    if end.commit == active.segment.base {
        return Some(current);
    }
    let predecessor = Predecessor {
        segment: active.segment,
        end: end.commit,
        sources: active.replicas.to_vec(),
        table: None,
        is_rewritten: false,
    };
    Some(Assignment {
        segment: SegmentRef { base: end.commit, ..active.segment },
        predecessor: Some(predecessor),
        ..current
    })
}

impl super::WritePath {
    /// How many records of a producer's last request each range of a partitioned topic has, of those that have any.
    pub async fn shares_of(&self, topic: &Topic, producer: i64) -> Result<BTreeMap<u32, u32>> {
        self.recall.shares(topic, producer).await
    }
}
