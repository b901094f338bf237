//! Saving an elastic topic's partitions, and restoring any topic with the same offsets.

use std::{ops::Range, time::Duration};

use rangelog_protocol::{
    ErrorKind, Offset, Result, api,
    batch::{Batch, BatchBuilder, Compression, Sequence},
};

use crate::{Client, Record, connection::attempt};

/// How long a node may wait for the ranges to take a change.
const RANGE_TIME: Duration = Duration::from_secs(10);

/// One of the partitions that Kafka's clients see in an elastic topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    /// Its number.
    pub partition: u32,
    /// Its records before this offset have been deleted.
    pub start: u64,
    /// The offset that its next record will get.
    pub end: u64,
}

/// A record's place in an elastic topic, as Kafka's clients see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionOffset {
    /// The partition.
    pub partition: u32,
    /// The offset there.
    pub offset: u64,
}

/// Offsets that follow one another both in a range and in a partition. Some may have no record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The offsets in the range.
    pub offsets: Range<u64>,
    /// Where the first of them is in its partition.
    pub first: PartitionOffset,
}

impl Run {
    /// Where an offset of the range is in its partition, if the run has it.
    pub fn locate(&self, offset: u64) -> Option<PartitionOffset> {
        let located = || PartitionOffset { offset: self.first.offset + (offset - self.offsets.start), ..self.first };
        self.offsets.contains(&offset).then(located)
    }
}

/// A record of a backup, and where it is to be put.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SavedRecord {
    /// Its offset in its range.
    pub offset: u64,
    /// Present if that range holds whole partitions of an elastic topic.
    pub in_partition: Option<PartitionOffset>,
    /// The record.
    pub record: Record,
}

impl SavedRecord {
    /// The same for all the records of one run: the partition, and how far its offsets are from the range's.
    pub fn shift(&self) -> Option<(u32, u64)> {
        self.in_partition.map(|it| (it.partition, it.offset.wrapping_sub(self.offset)))
    }
}

/// Appends records at given offsets, with gaps between them. What it retries is stored once.
#[derive(Debug)]
pub struct Restorer {
    client: Client,
    topic: String,
    next: Sequence,
}

impl Client {
    /// Where each partition of an elastic topic starts and ends.
    pub async fn partitions(&self, topic: &str) -> Result<Vec<Partition>> {
        self.list_partitions(topic, false).await
    }

    /// As [`Client::partitions`], but each ends where its oldest open transaction begins.
    pub async fn stable_partitions(&self, topic: &str) -> Result<Vec<Partition>> {
        self.list_partitions(topic, true).await
    }

    async fn list_partitions(&self, topic: &str, stable: bool) -> Result<Vec<Partition>> {
        let request = api::GetPartitionsRequest { topic: topic.to_owned(), stable };
        let listed = self.query(attempt!(admin.get_partitions(request))).await?.partitions.into_iter();
        Ok(listed.map(|api::Partition { partition, start, end }| Partition { partition, start, end }).collect())
    }

    /// Says where some of a range's records are in their partitions, from `offset` on. If there is a record at that
    /// offset, the first run has it.
    pub async fn runs(&self, topic: &str, range: u32, offset: u64) -> Result<Vec<Run>> {
        let request = api::GetRunsRequest { topic: topic.to_owned(), range, offset };
        let runs = self.query(attempt!(admin.get_runs(request))).await?.runs.into_iter();
        let run = |api::Run { range_offset, partition, offset, span }| Run {
            offsets: range_offset..range_offset.saturating_add(span),
            first: PartitionOffset { partition, offset },
        };
        Ok(runs.map(run).collect())
    }

    /// For restoring a topic that nothing else writes to.
    pub fn restorer(&self, topic: &str) -> Restorer {
        let next = Sequence { producer: (self.random() >> 1) as i64, epoch: 0, first: 0 };
        Restorer { client: self.clone(), topic: topic.to_owned(), next }
    }
}

impl Restorer {
    /// The records of one call must end within this many offsets of the range's end. [`Client::advance_end`] crosses
    /// wider gaps.
    pub const MAX_SPAN: u64 = Batch::MAX_SPAN as u64;

    /// Appends `records` to an active range, all or none. They may not go back in the range, or in a partition.
    pub async fn append(&mut self, range: u32, records: &[SavedRecord]) -> Result<()> {
        let runs = records.chunk_by(|one, next| one.shift() == next.shift()).map(|run| encode(run, self.next));
        let request = api::ProduceRunsRequest { topic: self.topic.clone(), range, runs: runs.collect::<Result<_>>()? };
        self.next = self.next.after(1);
        self.client.slow_change(RANGE_TIME, attempt!(log.produce_runs(request))).await.result.map(drop)
    }

    /// Advances the starts and the ends of partitions, where they are not that far yet.
    pub async fn advance(&self, partitions: &[Partition]) -> Result<()> {
        let partitions =
            partitions.iter().map(|&Partition { partition, start, end }| api::Partition { partition, start, end });
        let request = api::PartitionList { topic: self.topic.clone(), partitions: partitions.collect() };
        self.client.slow_change(RANGE_TIME, attempt!(admin.restore_partitions(request))).await.result.map(drop)
    }
}

fn encode(run: &[SavedRecord], sequence: Sequence) -> Result<api::RestoredRun> {
    let SavedRecord { offset: base, in_partition, .. } = run[0];
    let mut builder = BatchBuilder::with_capacity(0);
    let mut span = 0;
    for saved in run {
        let delta = saved.offset.checked_sub(base).filter(|delta| (span..Restorer::MAX_SPAN).contains(delta));
        let delta =
            delta.ok_or_else(|| ErrorKind::InvalidArgument.error("offsets must rise, by less than 2^31 in all"))?;
        builder.push_at(delta as u32, &saved.record.clone().checked()?);
        span = delta + 1;
    }
    let batch = builder.finish_spanning(Offset(0), span as u32, Compression::None, None).renumbered(sequence);
    Ok(api::RestoredRun {
        range_offset: base,
        partition: in_partition.map(|it| it.partition),
        offset: in_partition.map_or(0, |it| it.offset),
        batch: batch.bytes().clone(),
    })
}
