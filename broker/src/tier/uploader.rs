//! Uploads the sealed segments of tiered topics that are this node's job, oldest first and a few at a time.
//!
//! It follows what changes, so a range with nothing to upload costs it nothing. Two nodes may both take a segment for
//! their job while one of them only looks dead. The first to finish counts, and the other's object is deleted.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use rangelog_cluster::{Cluster, Metadata, SealedSegment, Topic};
use rangelog_peer::{NodeId, SegmentId, SegmentRef};
use rangelog_replication::Replica;
use rangelog_runtime::{Backoff, Runtime, WarningLimiter};
use tokio::time::{Instant, sleep_until};

use super::upload;

/// Each holds a part of its object in memory.
const UPLOADS_AT_ONCE: usize = 4;
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

pub(crate) async fn run(runtime: Runtime, cluster: Cluster, replica: Replica) {
    let mut updates = cluster.subscribe();
    let mut backlog = Backlog::new(cluster.me());
    let mut running = FuturesUnordered::new();
    let mut retry = RETRY;
    let mut resume_at = Instant::now();
    let warnings = WarningLimiter::default();
    let waiting = runtime.gauge("rangelog_tier_waiting_segments");
    loop {
        backlog.follow(updates.borrow_and_update().clone());
        waiting.set(backlog.len() as f64);
        let is_paused = Instant::now() < resume_at;
        while !is_paused
            && running.len() < UPLOADS_AT_ONCE
            && let Some(sealed) = backlog.start_next()
        {
            let cluster = &cluster;
            let replica = &replica;
            running.push(async move { (sealed.segment, upload(cluster, replica, &sealed).await.map(drop)) }.boxed());
        }
        tokio::select! {
            biased;
            Some((segment, outcome)) = running.next() => {
                backlog.follow(updates.borrow_and_update().clone());
                match (backlog.on_ended(segment), outcome) {
                    (true, Err(error)) => {
                        runtime.counter("rangelog_tier_failures_total").increment(1);
                        if warnings.is_due() {
                            tracing::warn!(range = %segment.range, segment = %segment.id, %error, "cannot upload a segment yet");
                        }
                        resume_at = Instant::now() + retry.fail();
                    }
                    _ => retry = RETRY,
                }
            }
            () = sleep_until(resume_at), if is_paused => {}
            changed = updates.changed() => if changed.is_err() { return },
        }
    }
}

/// Segments in the order of their ids, which is that of their age.
type Queue = BTreeSet<(SegmentId, SegmentRef)>;

/// The segments that this node holds, and the object store should have.
struct Backlog {
    me: NodeId,
    metadata: Arc<Metadata>,
    ours: Queue,
    /// Those that become ours if another node dies.
    others: Queue,
    started: BTreeSet<SegmentRef>,
    /// The segment that has just failed. The queue goes on after it, so that one which cannot be read holds up no other.
    failed: Option<(SegmentId, SegmentRef)>,
}

impl Backlog {
    fn new(me: NodeId) -> Self {
        Self {
            me,
            metadata: Arc::default(),
            ours: Queue::new(),
            others: Queue::new(),
            started: BTreeSet::new(),
            failed: None,
        }
    }

    fn len(&self) -> usize {
        self.ours.len() + self.started.len()
    }

    fn follow(&mut self, metadata: Arc<Metadata>) {
        let before = std::mem::replace(&mut self.metadata, metadata.clone());
        let mut segments = Vec::new();
        if !metadata.members().eq(before.members()) {
            segments.extend(self.ours.iter().chain(&self.others).map(|&(_, segment)| segment));
        }
        // The first metadata has only new topics, so no range need be looked at for its own sake.
        let changed = if before.cluster_id().is_some() { metadata.changed_ranges(&before) } else { Vec::new() };
        let was_tiered =
            |id| [&before, &metadata].iter().any(|it| it.range(id).is_some_and(|range| it.is_tiered(range.topic)));
        segments.extend(
            changed.into_iter().filter(|&id| was_tiered(id)).flat_map(|id| metadata.changed_segments(&before, id)),
        );
        for topic in metadata.changed_topics(&before).into_iter().filter_map(|id| metadata.topic_by_id(id)) {
            if uploads(topic) != before.topic_by_id(topic.id).is_some_and(|was| uploads(was)) {
                let ranges = topic.ranges.ids().filter_map(|id| metadata.range(id));
                segments.extend(ranges.flat_map(|range| range.sealed.local()).map(|sealed| sealed.segment));
            }
        }
        segments.into_iter().for_each(|segment| self.examine(segment));
    }

    fn examine(&mut self, segment: SegmentRef) {
        let key = (segment.id, segment);
        self.ours.remove(&key);
        self.others.remove(&key);
        match self.wanted(segment).filter(|_| !self.started.contains(&segment)) {
            Some(sealed) if self.metadata.uploader_for(sealed) == Some(self.me) => self.ours.insert(key),
            Some(_) => self.others.insert(key),
            None => false,
        };
    }

    fn wanted(&self, segment: SegmentRef) -> Option<&SealedSegment> {
        let range = self.metadata.range(segment.range)?;
        let topic = self.metadata.topic_by_id(range.topic).filter(|topic| uploads(topic))?;
        let sealed = range.sealed_segment(segment.id).filter(|it| it.object.is_none() && it.end > range.start)?;
        // A holder takes an unlabelled segment's census, so that comes first.
        let is_counted = topic.lineage.is_none() || sealed.holdings.is_some();
        (is_counted && sealed.holders.contains(&self.me)).then_some(sealed)
    }

    fn start_next(&mut self) -> Option<SealedSegment> {
        let later = self.failed.take().and_then(|failed| self.ours.range(failed..).find(|&&key| key != failed));
        let mut next = later.copied().and_then(|key| self.ours.take(&key));
        // A range's start may have passed a segment without changing it.
        while let Some((_, segment)) = next.take().or_else(|| self.ours.pop_first()) {
            if let Some(sealed) = self.wanted(segment).cloned() {
                self.started.insert(segment);
                return Some(sealed);
            }
        }
        None
    }

    /// Returns whether the segment is still to be uploaded.
    fn on_ended(&mut self, segment: SegmentRef) -> bool {
        self.started.remove(&segment);
        self.examine(segment);
        let is_wanted = self.wanted(segment).is_some();
        self.failed = is_wanted.then_some((segment.id, segment)).or(self.failed);
        is_wanted
    }
}

fn uploads(topic: &Topic) -> bool {
    topic.settings.tiering.is_some_and(|tiering| tiering.uploads)
}
