//! Stores the records of an exported file in the ranges that have been made for them.

use std::io::BufRead;

use anyhow::Context;
use rangelog_client::{Client, Record, Restorer, Run};

use super::{
    file::{Label, Reader},
    plan::Fill,
};

/// A failure is noticed within this many records.
const FLUSH_RECORDS: u64 = 50_000;
/// About the most that one request restores, but for a single record. Each record counts for a batch's header too.
const RESTORED_BYTES: usize = 4 << 20;
const RECORD_OVERHEAD: usize = 100;

/// Stores records that have no labels. A producer knows only the ranges that there are when it is opened.
pub(super) async fn produce(
    client: &Client,
    topic: &str,
    reader: &mut Reader<impl BufRead>,
    fills: impl Iterator<Item = Fill>,
    is_elastic: bool,
) -> anyhow::Result<()> {
    let producer = client.producer(topic).create_topic(false).open().await?;
    let ranges = fills.flat_map(|fill| std::iter::repeat_n(fill.range, fill.records as usize));
    for (count, range) in (1..).zip(ranges) {
        let (record, _) = reader.record()?;
        // A key finds its range in an elastic topic by itself.
        producer.send(if is_elastic && record.key.is_some() { record } else { record.range(range) }).await?;
        if count % FLUSH_RECORDS == 0 {
            producer.flush().await?;
        }
    }
    Ok(producer.flush().await?)
}

/// Stores records at the offsets that their labels give in their partitions.
pub(super) async fn restore(
    restorer: &mut Restorer,
    reader: &mut Reader<impl BufRead>,
    fill: Fill,
) -> anyhow::Result<()> {
    let mut pending = Pending::default();
    for _ in 0..fill.records {
        let (record, label) = reader.record()?;
        let size = size_of(&record);
        if pending.bytes > 0 && pending.bytes + size > RESTORED_BYTES {
            std::mem::take(&mut pending).send(restorer, fill.range).await?;
        }
        pending.push(record, label.context("the file does not say which partition a record is in")?, size);
    }
    pending.send(restorer, fill.range).await
}

#[derive(Default)]
struct Pending {
    runs: Vec<Run>,
    records: Vec<Record>,
    bytes: usize,
}

impl Pending {
    fn push(&mut self, record: Record, Label { partition, offset }: Label, size: usize) {
        let is_next = |run: &&mut Run| run.partition == partition && run.offset + u64::from(run.records) == offset;
        match self.runs.last_mut().filter(is_next) {
            Some(run) => run.records += 1,
            None => self.runs.push(Run { partition, offset, records: 1 }),
        }
        self.records.push(record);
        self.bytes += size;
    }

    async fn send(self, restorer: &mut Restorer, range: u32) -> anyhow::Result<()> {
        if !self.records.is_empty() {
            restorer.append(range, &self.runs, self.records).await?;
        }
        Ok(())
    }
}

fn size_of(record: &Record) -> usize {
    let headers =
        record.headers.iter().map(|header| header.name.len() + header.value.as_ref().map_or(0, |it| it.len()));
    RECORD_OVERHEAD + record.key.iter().chain(&record.value).map(|field| field.len()).chain(headers).sum::<usize>()
}
