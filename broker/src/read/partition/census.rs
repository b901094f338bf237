//! The **census**: counts each partition's records in an unlabelled segment, once, for the metadata (E4).
//!
//! Before the census, a partition may have a record at any of the segment's offsets. After it, a reader skips the
//! segments without its partition, a lag counts only real records, and a reader is told if retention has taken some.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rangelog_cluster::{Holding, Metadata, SealedSegment};
use rangelog_peer::SegmentRef;
use rangelog_protocol::{FormatLevel, Offset, Result, batch::Batch};
use tokio::time::sleep;

use crate::{
    read::{ReadPath, sieve::Sieve},
    sources::sources_of,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The pause is long because an unreadable segment is most likely damaged, and must be repaired first.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 1 << 20;

/// If the segment needs a census: the segment, its range's partitions, and the sieve that sorts records into them.
fn uncounted(metadata: &Metadata, segment: SegmentRef) -> Option<(&SealedSegment, Vec<u32>, Sieve)> {
    let range = metadata.range(segment.range)?;
    let sealed = range.sealed_segment(segment.id).filter(|it| it.holdings.is_none() && it.end > range.start)?;
    let topic = metadata.topic_by_id(range.topic).filter(|topic| metadata.labels(topic, range.number))?;
    let kin = topic.lineage.as_ref()?.get(range.number)?;
    let partitions = topic.settings.elasticity.partitions;
    Some((sealed, partitions.overlapping(kin.span).collect(), Sieve::of(partitions, kin)))
}

impl ReadPath {
    /// Takes the census of each segment of which this node is the first live holder, so that only one node reads it.
    pub(in crate::read) async fn take_censuses(self: Arc<Self>) {
        let mut seen = Arc::<Metadata>::default();
        let mut due = BTreeSet::new();
        loop {
            sleep(INTERVAL).await;
            self.unlabelled.release_one();
            let metadata = self.cluster.metadata();
            if metadata.format_level() < FormatLevel::TWO || metadata.clock_ms().is_none() {
                continue;
            }
            let is_elastic = |range: &_| {
                metadata.range(*range).and_then(|it| metadata.topic_by_id(it.topic)?.lineage.as_ref()).is_some()
            };
            // At first every range has changed, and few of them are elastic.
            let changed = match seen.cluster_id() {
                Some(_) => metadata.changed_ranges(&seen),
                None => metadata.topics().filter(|it| it.lineage.is_some()).flat_map(|it| it.ranges.ids()).collect(),
            };
            let changed = changed.into_iter().filter(is_elastic);
            due.extend(changed.flat_map(|range| metadata.changed_segments(&seen, range)));
            due.retain(|&segment| uncounted(&metadata, segment).is_some());
            seen = metadata;
            for &segment in &due {
                if let Err(error) = self.take_census(segment).await {
                    tracing::warn!(segment = %segment.id, %error, "cannot count a segment's records by partition yet");
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn take_census(&self, segment: SegmentRef) -> Result<()> {
        let metadata = self.cluster.metadata();
        let Some((sealed, partitions, sieve)) = uncounted(&metadata, segment) else { return Ok(()) };
        if metadata.live_holders(sealed).next() != Some(self.cluster.me()) {
            return Ok(());
        }
        let base = segment.base + sieve.shift;
        let nothing = |partition| (partition, Holding::full(partition, base..base));
        let mut holdings = BTreeMap::from_iter(partitions.into_iter().map(nothing));
        let sources = sources_of(&metadata, sealed);
        let mut next = segment.base;
        while next < sealed.end {
            let (frames, pause) = self.replica.read_patiently(segment, next, sealed.end, READ_BYTES, &sources).await?;
            let batches = Vec::from_iter(frames.into_iter().map(|frame| frame.batch));
            next = batches.last().expect("a read is never empty").end_offset();
            let work = batches.clone();
            holdings = self.memory.decode(&batches, move || count(sieve, &work, holdings)).await?;
            // The loop always sleeps a little, so that other tasks get to run even when the disk asks for no pause.
            sleep(pause.max(Duration::from_millis(1))).await;
        }
        self.cluster.report_census(segment, &Vec::from_iter(holdings.into_values())).await
    }
}

fn count(sieve: Sieve, batches: &[Batch], mut holdings: BTreeMap<u32, Holding>) -> Result<BTreeMap<u32, Holding>> {
    for placed in sieve.place(batches, Offset(0)) {
        let (partition, offset, _) = placed?;
        let holding = holdings.get_mut(&partition).expect("an unlabelled record's key lies in its range's span");
        if holding.records == 0 {
            holding.first = offset;
        }
        holding.end = offset + 1;
        holding.records_end = holding.end;
        holding.records += 1;
    }
    Ok(holdings)
}
