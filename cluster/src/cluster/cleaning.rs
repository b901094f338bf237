//! The cleaner's changes to the metadata, and an operator's request to compact a topic now.

use std::sync::Arc;

use rangelog_peer::{
    NodeId, RangeId, SegmentId, SegmentRef,
    messages::control::{Flag, Pass, Stage, range_command::Change},
};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, cleanup::Compaction};
use tokio::time::timeout;

use super::{
    Cluster,
    reshape::{PATIENCE, slow},
};
use crate::{
    Metadata, Range, Replacement, Topic,
    controller::MAX_RETIRING,
    metadata::{from_ids, store_offer, topic_deleted},
};

impl Cluster {
    /// Opens a segment on `replicas` for this run to write, to replace `first` and perhaps the segments after it.
    pub async fn stage(&self, first: SegmentRef, replicas: &[NodeId]) -> Result<Replacement> {
        let unused = self.metadata().next_segment_id();
        let stage = Stage { writer: self.me().0, run: self.run().0, replicas: from_ids(replicas) };
        self.change_segments([(first, Change::Stage(stage))].into_iter()).await?;
        // An output that was known before the call may have been written to already.
        let is_ours = |it: &&Replacement| {
            let SegmentRef { id, base, .. } = it.output.segment;
            (it.writer, it.run, base) == (self.me(), self.run(), first.base) && id >= unused
        };
        let staged = self.metadata().replacement_in(first.range).filter(is_ours).cloned();
        staged.ok_or_else(|| ErrorKind::Unavailable.error("its segments changed while one was about to be replaced"))
    }

    /// Offers a replacement that is written and synced here. It is swapped in once it has its copies.
    pub async fn offer(&self, written: &Replacement) -> Result<()> {
        self.change_segments([(written.output.segment, Change::Offer(store_offer(written)))].into_iter()).await
    }

    /// Gives up a replacement, unless it has been swapped in.
    pub async fn discard(&self, output: SegmentRef) -> Result<()> {
        self.change_segments([(output, Change::Discard(Flag {}))].into_iter()).await
    }

    /// Records that no record before `end` has an older one of its key, and that the tombstones before `purged_to` were due.
    pub async fn record_pass(
        &self,
        range: RangeId,
        end: Offset,
        has_tombstones: bool,
        purged_to: Offset,
    ) -> Result<()> {
        self.change_range(range, Change::RecordPass(Pass { end: end.0, has_tombstones, purged_to: purged_to.0 })).await
    }

    /// For a restore: notes that the tombstones before `end` had been removed from a range (C4).
    pub async fn advance_purge(&self, range: RangeId, end: Offset) -> Result<()> {
        self.change_range(range, Change::AdvancePurge(end.0)).await
    }

    /// Says why a range cannot be cleaned or, with no text, that nothing is in the way any more.
    pub async fn report_obstacle(&self, range: RangeId, why: &str) -> Result<()> {
        self.change_range(range, Change::Obstacle(why.to_owned())).await
    }

    /// Rolls a topic, has it cleaned as far as its settings allow, and waits for that however long it takes. It fails
    /// if a range has an obstacle, once the others are done. The work goes on if the future is dropped.
    pub async fn compact(&self, name: &str) -> Result<()> {
        let metadata = self.refresh().await?;
        let topic = metadata.existing(name)?;
        compaction_of(topic)?;
        self.roll(&metadata, topic).await?;

        let metadata = self.metadata();
        let topic = metadata.topic_by_id(topic.id).ok_or_else(topic_deleted)?;
        let ranges = topic.ranges.ids().filter_map(|id| metadata.range(id)).filter(|range| !range.sealed.is_empty());
        let requests = ranges.map(|range| range.command(SegmentId(0), Change::RequestCleaning(Flag {})));
        self.context.propose(requests.collect()).await?;

        let asked_ms = self.metadata().clock_ms().unwrap_or_default();
        let cleaned = self.outlast(topic.id, |range, compaction| {
            let oldest = range.dirty_segments().next().filter(|_| range.dirty_from() < range.cleaning().requested_to);
            oldest.is_some_and(|sealed| sealed.cleanable_ms(compaction) <= asked_ms)
        });
        let cleaned = cleaned.await?;
        // Tombstones that are due go in a pass of their own.
        let passes = cleaned.passes(topic.id);
        let cleaned_ms = cleaned.clock_ms().unwrap_or_default();
        let purged = self.outlast(topic.id, |range, compaction| {
            range
                .cleaning()
                .tombstones
                .first()
                .is_some_and(|it| it.pass <= passes && it.due_ms(compaction) <= cleaned_ms)
        });
        purged.await.map(drop)
    }

    /// Has each of a topic's active segments sealed.
    async fn roll(&self, metadata: &Metadata, topic: &Topic) -> Result<()> {
        let active = Vec::from_iter(topic.ranges.ids().filter_map(|id| Some(metadata.active_in(id)?.segment)));
        let mut changes = self.subscribe();
        for segments in active.chunks(MAX_RETIRING) {
            self.retire(segments.to_vec()).await?;
            let sealed = changes.wait_for(|metadata| segments.iter().all(|&segment| metadata.is_closed(segment)));
            timeout(PATIENCE, sealed).await.map(drop).map_err(|_| slow().context("a range must roll first"))?;
        }
        Ok(())
    }

    /// Waits until none of a topic's ranges `has_work`, and gives the metadata that shows it.
    async fn outlast(&self, topic: TopicId, has_work: impl Fn(&Range, &Compaction) -> bool) -> Result<Arc<Metadata>> {
        let mut changes = self.subscribe();
        loop {
            let metadata = changes.borrow_and_update().clone();
            let topic = metadata.topic_by_id(topic).ok_or_else(topic_deleted)?;
            let compaction = compaction_of(topic)?;
            let ranges = topic.ranges.ids().filter_map(|id| metadata.range(id));
            let waiting = ranges.filter(|range| has_work(range, &compaction));
            let obstacles: Option<Vec<_>> =
                waiting.map(|range| Some((range.number, range.cleaning().obstacle.clone()?))).collect();
            match obstacles.as_deref() {
                Some([]) => return Ok(metadata.clone()),
                Some([(number, why), ..]) => {
                    let refusal = ErrorKind::Conflict.error(format!("it cannot be cleaned: {why}"));
                    return Err(refusal.in_range(&topic.name, *number));
                }
                // A node that is cut off would never hear of the outcome.
                None if timeout(PATIENCE, changes.changed()).await.is_err() => _ = self.refresh().await?,
                None => {}
            }
        }
    }
}

fn compaction_of(topic: &Topic) -> Result<Compaction> {
    topic.settings.compaction.ok_or_else(|| {
        let name = &topic.name;
        ErrorKind::Conflict.error(format!(
            "topic {name} is not compacted; to keep only each key's last record, first run \
             `rangelog topic alter {name} --set cleanup.policy=compact`"
        ))
    })
}
