//! Saving an elastic topic's partitions, and restoring them with the same offsets.

use std::time::Duration;

use rangelog_protocol::{
    ErrorKind, Result, api,
    batch::{Batch, Sequence},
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

/// Records that follow one another both in a range and in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The partition.
    pub partition: u32,
    /// The offset there of the first.
    pub offset: u64,
    /// How many there are.
    pub records: u32,
}

/// Appends records to an elastic topic, at given offsets in their partitions. What it retries is stored once.
#[derive(Debug)]
pub struct Restorer {
    client: Client,
    topic: String,
    next: Sequence,
}

impl Client {
    /// Where each partition of an elastic topic starts and ends.
    pub async fn partitions(&self, topic: &str) -> Result<Vec<Partition>> {
        let request = api::GetPartitionsRequest { topic: topic.to_owned() };
        let listed = self.query(attempt!(admin.get_partitions(request))).await?.partitions.into_iter();
        Ok(listed.map(|api::Partition { partition, start, end }| Partition { partition, start, end }).collect())
    }

    /// Says where some of a range's records are in their partitions, from the one at `offset` on.
    pub async fn runs(&self, topic: &str, range: u32, offset: u64) -> Result<Vec<Run>> {
        let request = api::GetRunsRequest { topic: topic.to_owned(), range, offset };
        let runs = self.query(attempt!(admin.get_runs(request))).await?.runs.into_iter();
        Ok(runs.map(|api::Run { partition, offset, records }| Run { partition, offset, records }).collect())
    }

    /// For restoring an elastic topic that nothing else writes to.
    pub fn restorer(&self, topic: &str) -> Restorer {
        let next = Sequence { producer: (self.random() >> 1) as i64, epoch: 0, first: 0 };
        Restorer { client: self.clone(), topic: topic.to_owned(), next }
    }
}

impl Restorer {
    /// Appends `records` to an active range, all or none. `runs` say where they go, and may not go back in a partition.
    pub async fn append(&mut self, range: u32, runs: &[Run], records: Vec<Record>) -> Result<()> {
        let records = records.into_iter().map(Record::checked).collect::<Result<Vec<_>>>()?;
        let counts = || runs.iter().map(|run| run.records as usize);
        if counts().any(|count| count == 0) || counts().sum::<usize>() != records.len() {
            return Err(ErrorKind::InvalidArgument.error("each record must be in one run, and no run may be empty"));
        }
        let mut records = records.iter();
        let restored = |run: &Run| {
            let batch = Batch::of(records.by_ref().take(run.records as usize), Some(self.next));
            api::RestoredRun { partition: run.partition, offset: run.offset, batch: batch.bytes().clone() }
        };
        let request =
            api::ProduceRunsRequest { topic: self.topic.clone(), range, runs: runs.iter().map(restored).collect() };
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
