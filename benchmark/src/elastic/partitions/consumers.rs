//! Kafka consumers of a backlog, which fetch as Java's client does by default.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::{
    kafka_wire::{Broker, whole_batches},
    ledger::{Tallies, Values},
};

/// What one connection has read.
#[derive(Default)]
pub struct Read {
    pub tallies: Tallies,
    /// The size of the batches as the broker sent them, which may be compressed.
    pub bytes: u64,
}

/// Reads some of one leader's partitions from their starts to their ends, and checks each value.
pub async fn read(mut leader: Broker, topic: &str, partitions: &[u32], values: &Values) -> Result<Read> {
    let mut positions = BTreeMap::from_iter(partitions.iter().map(|&partition| (partition, 0)));
    let mut read = Read::default();
    while !positions.is_empty() {
        let asked = positions.clone();
        for fetched in leader.fetch_from_each(topic, &asked).await? {
            let partition = fetched.partition;
            let next = positions.get_mut(&partition).context("the answer is about another partition")?;
            read.bytes += fetched.batches.len() as u64;
            for batch in whole_batches(fetched.batches) {
                let batch = batch?;
                for record in batch.records() {
                    let (offset, record) = record?;
                    let id = values.id_of(record.value.as_deref().unwrap_or_default());
                    let id = id.with_context(|| format!("partition {partition}, offset {offset}"))?;
                    read.tallies.count(partition, offset.0, id);
                }
                *next = batch.end_offset().0;
            }
            if *next >= fetched.end {
                positions.remove(&partition);
            }
        }
        ensure!(positions != asked, "a fetch brought nothing, though its partitions have more");
    }
    Ok(read)
}
