//! Idempotent Kafka producers, which batch and send as Java's client does by default.

use std::{collections::VecDeque, time::SystemTime};

use anyhow::{Result, ensure};
use bytes::Bytes;
use rangelog_protocol::{
    batch::{BatchBuilder, Compression, Record, Sequence},
    routing::range_for_key,
};

use super::PARTITIONS;
use crate::{
    kafka_wire::Broker,
    ledger::{Tallies, Values},
};

/// Java's `batch.size`.
const BATCH_BYTES: usize = 16 << 10;
/// Java's `max.in.flight.requests.per.connection`.
const IN_FLIGHT: usize = 5;

/// All that one producer sends, by partition. It is encoded beforehand, so that only the brokers' work is timed.
pub struct Script(Vec<Vec<Prepared>>);

struct Prepared {
    bytes: Bytes,
    ids: Vec<u64>,
}

impl Script {
    /// Each record has its id for a key, and goes to that key's partition.
    pub fn new(producer: Sequence, ids: std::ops::Range<u64>, values: &Values, compression: Compression) -> Self {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64);
        let mut by_partition = vec![Vec::new(); PARTITIONS as usize];
        ids.for_each(|id| by_partition[range_for_key(&id.to_le_bytes(), PARTITIONS) as usize].push(id));
        let record = |id: u64| Record {
            timestamp,
            key: Some(id.to_le_bytes().to_vec().into()),
            value: values.make(id..id + 1).next(),
            ..Record::default()
        };
        let batches = |ids: Vec<u64>| {
            let mut batches = Vec::new();
            let mut sequence = producer;
            let mut rest = ids.into_iter().map(|id| (id, record(id))).peekable();
            while rest.peek().is_some() {
                let mut batch = BatchBuilder::with_capacity(BATCH_BYTES);
                let mut ids = Vec::new();
                while let Some((id, record)) =
                    rest.next_if(|(_, it)| ids.is_empty() || batch.len_with(it) <= BATCH_BYTES)
                {
                    batch.push(&record);
                    ids.push(id);
                }
                let bytes = batch.finish_compressed(Some(sequence), compression).bytes().clone();
                sequence = sequence.after(ids.len() as u32);
                batches.push(Prepared { bytes, ids });
            }
            batches
        };
        Self(by_partition.into_iter().map(batches).collect())
    }

    /// The size of a partition's batches.
    pub fn bytes(&self, partition: u32) -> u64 {
        self.0[partition as usize].iter().map(|batch| batch.bytes.len() as u64).sum()
    }

    /// Sends the batches of one leader's partitions, one of each in a request, and gives what was acknowledged.
    pub async fn play(&self, mut leader: Broker, topic: &str, partitions: &[u32]) -> Result<Tallies> {
        let request = |index: usize| {
            let batches = partitions.iter().filter_map(|&it| Some((it, self.0[it as usize].get(index)?)));
            Vec::from_iter(batches)
        };
        let mut requests = (0..).map(request).take_while(|batches| !batches.is_empty());
        let mut unanswered = VecDeque::new();
        let mut acknowledged = Tallies::default();
        loop {
            while unanswered.len() < IN_FLIGHT
                && let Some(batches) = requests.next()
            {
                let bytes = Vec::from_iter(batches.iter().map(|(partition, batch)| (*partition, &batch.bytes[..])));
                leader.produce_to_each(topic, &bytes).await?;
                unanswered.push_back(batches);
            }
            let Some(batches) = unanswered.pop_front() else { return Ok(acknowledged) };
            let offsets = leader.produced_to_each().await?;
            ensure!(offsets.keys().eq(batches.iter().map(|(it, _)| it)), "the answer is about other partitions");
            for (partition, batch) in batches {
                let stored = (offsets[&partition]..).zip(&batch.ids);
                stored.for_each(|(offset, &id)| acknowledged.count(partition, offset, id));
            }
        }
    }
}
