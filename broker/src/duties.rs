//! Joins the two planes, which do not know each other: the metadata tells the primary what it leads, and the primary
//! proposes its seals.

use std::{collections::BTreeSet, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use rangelog_cluster::{Cluster, Metadata, Range, Seal, SealedSegment};
use rangelog_peer::{HighWatermark, NodeId, RangeId, RunId, SegmentRef};
use rangelog_protocol::{Offset, Result};
use rangelog_replication::{Assignment, Assignments, Control, Extent, Finished, Inheritance, Primary};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::task::consume_budget;

use crate::{
    horizon::{Horizons, Source},
    sources::predecessor,
};

pub(crate) struct ControlPlane {
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub horizons: Arc<Horizons>,
}

impl Control for ControlPlane {
    fn is_closed(&self, segment: SegmentRef) -> bool {
        self.cluster.metadata().is_closed(segment)
    }

    fn committed(&self, range: RangeId, watermark: HighWatermark) {
        self.horizons.advance(Source::Local, range, watermark);
    }

    fn seal(&self, finished: Vec<Finished>) -> BoxFuture<'static, Result<()>> {
        let seals = finished.into_iter().map(|Finished { segment, extent, partition_ends, holders, last_append }| {
            let Extent { end, bytes, max_timestamp } = extent;
            let idle = last_append.map(|at| at.elapsed()).unwrap_or_default();
            // The sabotage zeroes the partitions' ends rather than omitting them, since that seal would be refused.
            let forgotten = || partition_ends.iter().map(|(partition, _)| (partition, Offset(0))).collect();
            let partition_ends =
                if self.runtime.sabotaged(Sabotage::ForgetPartitionEnds) { forgotten() } else { partition_ends };
            Seal { segment, end, bytes, max_timestamp, partition_ends, holders, idle }
        });
        let cluster = self.cluster.clone();
        let seals = seals.collect();
        async move { cluster.seal(seals).await }.boxed()
    }

    fn request_seal(&self, segments: Vec<SegmentRef>) {
        self.cluster.request_seal(segments);
    }
}

/// Tells `primary` which segments this run leads. Each update costs only as much as the metadata has changed.
pub(crate) async fn assign(cluster: Cluster, primary: Primary) {
    let mut changes = cluster.subscribe();
    let mut old = Arc::new(Metadata::default());
    loop {
        let new = changes.borrow_and_update().clone();
        let mut ranges = new.changed_ranges(&old);
        let mut altered =
            BTreeSet::from_iter(new.changed_topics(&old).into_iter().filter(|&it| old.topic_by_id(it).is_some()));
        for &id in &ranges {
            // A sealed range's last segment may have moved, and its children must know where to read its producer table.
            let has_moved =
                |range: &&Arc<Range>| old.range(id).is_none_or(|was| was.sealed.last() != range.sealed.last());
            altered.extend(new.range(id).filter(|range| range.active.is_none()).filter(has_moved).map(|it| it.topic));
            consume_budget().await;
        }
        ranges.extend(altered.into_iter().filter_map(|it| new.topic_by_id(it)).flat_map(|topic| topic.ranges.ids()));

        let mut changed = Vec::new();
        for id in ranges {
            let mut active = [&old, &new].into_iter().filter_map(|it| it.range(id)?.active.as_ref());
            if active.any(|active| (active.primary, active.run) == (cluster.me(), cluster.run())) {
                changed.push((id, new.range(id).and_then(|it| assignment(&new, it, cluster.me(), cluster.run()))));
            }
            consume_budget().await;
        }
        let members = new.members().map(|member| member.id).collect();
        primary.assign(Assignments { changes: changed, next_segment: new.next_segment_id(), members }).await;
        old = new;
        if changes.changed().await.is_err() {
            return;
        }
    }
}

/// A segment given to an earlier run of this node is not ours: only that run knew its commit point (R2).
pub(crate) fn assignment(metadata: &Metadata, range: &Range, me: NodeId, run: RunId) -> Option<Assignment> {
    let active =
        range.active.as_ref().filter(|active| (active.primary, active.run) == (me, run) && !active.is_held())?;
    let topic = metadata.topic_by_id(range.topic)?;
    let span = |number| Some(topic.lineage.as_ref()?.get(number)?.span);
    let stored = |sealed: &SealedSegment| predecessor(metadata, sealed);
    let donors = metadata.donors(range).into_iter();
    let donors =
        Vec::from_iter(donors.filter_map(|it| Some(((it.number, span(it.number)?), stored(it.sealed.last()?)))));
    Some(Assignment {
        segment: active.segment,
        replicas: active.replicas.clone(),
        predecessor: range.sealed.last().map(stored),
        inheritance: span(range.number).filter(|_| !donors.is_empty()).map(|span| Inheritance { span, donors }),
        partition_bases: active.partition_bases.clone(),
        max_bytes: topic.settings.segment_bytes,
        max_age: topic.settings.roll_age(active.segment.id.0),
        has_transactions: topic.has_transactions,
        is_mirror: topic.mirror.is_some(),
        retiring: active.retiring || range.start > active.segment.base,
    })
}
