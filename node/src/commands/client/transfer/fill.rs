//! Stores the records of an exported file in the ranges that have been made for them.

use std::io::BufRead;

use anyhow::Context;
use rangelog_client::{Client, Record, Restorer, SavedRecord};

use super::{file::Reader, plan::Fill};

/// A failure is noticed within this many records.
const FLUSH_RECORDS: u64 = 50_000;
/// About the most that one request restores, but for a single record. Each record counts for a batch's header too.
const LABELLED_BYTES: usize = 4 << 20;
/// The same where a request is one batch, which consumers must take whole.
const UNLABELLED_BYTES: usize = 1 << 20;
const RECORD_OVERHEAD: usize = 100;

pub(super) const CHANGED: &str = "the file has changed since it was verified";

/// Stores records that have neither labels nor gaps. A producer knows only the ranges that there are when it is opened.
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
        let record = next(reader)?.record;
        // A key finds its range in an elastic topic by itself.
        producer.send(if is_elastic && record.key.is_some() { record } else { record.range(range) }).await?;
        if count % FLUSH_RECORDS == 0 {
            producer.flush().await?;
        }
    }
    Ok(producer.flush().await?)
}

/// Stores records at the offsets that the file gives them, in their range and in their partitions.
pub(super) async fn restore(
    client: &Client,
    topic: &str,
    restorer: &mut Restorer,
    reader: &mut Reader<impl BufRead>,
    fill: Fill,
) -> anyhow::Result<()> {
    let max_bytes = if fill.is_labelled { LABELLED_BYTES } else { UNLABELLED_BYTES };
    let mut pending = Vec::<SavedRecord>::new();
    let mut bytes = 0;
    let mut range_end = fill.from;
    for _ in 0..fill.records {
        let saved = next(reader)?;
        let size = size_of(&saved.record);
        let is_out_of_reach = |range_end| saved.offset.saturating_sub(range_end) >= Restorer::MAX_SPAN;
        if let Some(last) = pending.last().filter(|_| bytes + size > max_bytes || is_out_of_reach(range_end)) {
            range_end = last.offset + 1;
            restorer.append(fill.range, &pending).await?;
            pending.clear();
            bytes = 0;
        }
        // This seals a segment, which is too slow for any but the rare gaps that a request cannot cross.
        if is_out_of_reach(range_end) {
            range_end = saved.offset;
            client.advance_end(topic, fill.range, range_end).await?;
        }
        pending.push(saved);
        bytes += size;
    }
    Ok(restorer.append(fill.range, &pending).await?)
}

fn next(reader: &mut Reader<impl BufRead>) -> anyhow::Result<SavedRecord> {
    let (_, saved) = reader.next()?.context(CHANGED)?;
    Ok(saved)
}

fn size_of(record: &Record) -> usize {
    let headers =
        record.headers.iter().map(|header| header.name.len() + header.value.as_ref().map_or(0, |it| it.len()));
    RECORD_OVERHEAD + record.key.iter().chain(&record.value).map(|field| field.len()).chain(headers).sum::<usize>()
}
