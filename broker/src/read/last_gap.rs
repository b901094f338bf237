//! Takes one of Kafka's consumers over a gap that compaction has left between it and the end of its log (V1).
//!
//! Only a batch moves such a consumer's position, and Kafka Streams and Kafka Connect wait until that has reached the
//! end. Kafka sends an empty batch, on which kafka-go repeats its partition and KafkaJS stalls. So the consumer is sent
//! the log's last batch again, stretched to the end. It skips the records, as it does any before its position.

use rangelog_cluster::Metadata;
use rangelog_protocol::{Offset, batch::Batch};

use super::{
    ReadPath,
    fetch::Charging,
    gathering::Gathering,
    log_reader::{LogReader, Step},
};
use crate::Log;

impl ReadPath {
    /// Gives a batch to each portion that has found only a gap, as far as the request has room.
    pub(super) async fn cross_last_gaps(&self, gathering: &mut Gathering<'_>) {
        for portion in &mut gathering.portions {
            let reader = &portion.reader;
            let is_before_gap = portion.batches.is_empty() && reader.next() > reader.from() && reader.is_at_end();
            if !is_before_gap || gathering.room == 0 {
                continue;
            }
            let bridge = self.bridge(reader.log(), reader.from()..reader.next()).await;
            let size = bridge.as_ref().map_or(0, |batch| batch.bytes().len());
            if size <= gathering.room || !gathering.has_records {
                gathering.has_records |= bridge.is_some();
                portion.batches.extend(bridge);
            }
            gathering.room = gathering.room.saturating_sub(size);
        }
    }

    /// A batch that reaches into `gap`, if the log is compacted. After a failure, the consumer's next fetch tries again.
    async fn bridge(&self, log: Log, gap: std::ops::Range<Offset>) -> Option<Batch> {
        let metadata = self.cluster.metadata();
        let range = log.newest_range(&metadata)?;
        if metadata.topic_by_id(range.topic)?.settings.compaction.is_none() && metadata.passes(range.topic) == 0 {
            return None;
        }
        let Some(last) = last_record(&metadata, log).filter(|&last| last < gap.start) else {
            return Some(Batch::filler(gap));
        };
        let step = LogReader::new(log, last, &metadata).step(&metadata, &self.horizons.bound(range.id));
        let Step::Fetch(span) = step else { return None };
        let fetched = self.fetch_all(&[(&span, 1)], Charging::IfThereIsRoom).await.swap_remove(0).ok()?;
        let stretched = fetched.batches.first()?.stretched_to(gap.end);
        // One batch spans only so many offsets.
        Some(if stretched.end_offset() > gap.start { stretched } else { Batch::filler(gap) })
    }
}

/// The offset of the last record in a log's sealed segments.
fn last_record(metadata: &Metadata, log: Log) -> Option<Offset> {
    let end = match log {
        Log::Range(range) => {
            let range = metadata.range(range)?;
            let last = range.sealed.before(Offset(u64::MAX)).find(|sealed| sealed.records() > 0)?;
            Some(last.records_end()).filter(|&end| end > range.start)
        }
        Log::Partition(topic, number) => {
            metadata.partition_log(topic, number)?.slices_from(Offset(0)).filter_map(|slice| slice.end).last()
        }
    };
    end.map(|end| Offset(end.0 - 1))
}
