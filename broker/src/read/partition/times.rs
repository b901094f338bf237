//! Finds a partition's records by their timestamps.

use rangelog_cluster::{Metadata, PartitionLog, PartitionSlice};
use rangelog_protocol::{Offset, Result, TopicId};

use crate::{
    read::{
        ReadPath,
        locate::{Head, span_of},
        times::{Hit, first_since, newest},
    },
    topics::deleted,
};

impl ReadPath {
    /// The offset and the timestamp of a partition's first record whose timestamp is at or after `time`.
    pub async fn partition_record_since(&self, topic: TopicId, partition: u32, time: i64) -> Result<Hit> {
        let search = || async {
            let (metadata, heads) = self.confirmed_heads(topic, &[partition]).await?;
            let log = metadata.partition_log(topic, partition).ok_or_else(deleted)?;
            self.search_partition(&metadata, log, heads[0], time).await
        };
        self.across_replacements(search, Result::is_err).await
    }

    /// The offset and the timestamp of the first record that has a partition's highest timestamp.
    pub async fn newest_partition_record(&self, topic: TopicId, partition: u32) -> Result<Hit> {
        let search = || async {
            let (metadata, heads) = self.confirmed_heads(topic, &[partition]).await?;
            let log = metadata.partition_log(topic, partition).ok_or_else(deleted)?;
            newest(|time| self.search_partition(&metadata, log, heads[0], time)).await
        };
        self.across_replacements(search, Result::is_err).await
    }

    async fn search_partition(&self, metadata: &Metadata, log: PartitionLog<'_>, head: Head, time: i64) -> Result<Hit> {
        let mut next = Offset(0);
        loop {
            let is_too_old = |it: &PartitionSlice| it.sealed.is_some_and(|sealed| sealed.max_timestamp < time);
            let slice = log.slices_from(next).find(|it| !is_too_old(it)).expect("the last is active");
            let Some(span) = span_of(metadata, log, slice, head)? else { return Ok(None) };
            let selection = span.selection.expect("it is of a partition");
            let replica = &self.replica;
            let candidate = match selection.sieve {
                None => replica.seek_partition_time(selection.within(&span), time, &span.sources).await?,
                Some(sieve) => {
                    let found = replica.seek_time(span.segment, span.from, span.until, time, &span.sources).await?;
                    found.map(|offset| offset + sieve.shift)
                }
            };
            next = candidate.map_or(selection.until, |candidate| candidate.clamp(selection.from, selection.until));
            if next == selection.until {
                continue;
            }

            let span = span_of(metadata, log, log.seek(next), head)?.expect("it has the candidate");
            let fetched = self.fetch(&span, 1).await?;
            let Some(batch) = fetched.batches.first().cloned() else {
                next = fetched.gap_end.expect("a fetch that waits for room brings a batch or a gap");
                continue;
            };
            let end = batch.end_offset();
            let hit = self.memory.decode(&fetched.batches, move || first_since(vec![batch], next, time)).await?;
            if hit.is_some() {
                return Ok(hit);
            }
            next = end;
        }
    }
}
