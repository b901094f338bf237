//! Copies the records of a topic's ranges into the file of an export.
//!
//! Invariant: all its reads count as those of one reader, which began before the first of them. So a read fails if the
//! file may have a key whose tombstone has been removed since (C4), or if the topic is no longer the same.

use std::{
    collections::{BTreeMap, VecDeque},
    io::Write,
    ops::Range,
};

use anyhow::{Context, ensure};
use indicatif::ProgressBar;
use rangelog_client::{Client, Error, ErrorKind, PartitionOffset, Reader, Run, Start, StoredRecord};
use rangelog_protocol::{
    Offset,
    batch::{BatchBuilder, Record},
    cursor::Cursor,
    lines::{Tail, Written},
    topic::MAX_BATCH_BYTES,
};

use super::{file::Writer, manifest::Manifest};
use crate::commands::progress;

pub(super) struct Copier<'a> {
    client: &'a Client,
    topic: &'a str,
    cannot_write: &'a dyn Fn() -> String,
    beginning: Cursor,
    /// How far each range has been copied.
    copied_to: BTreeMap<u32, u64>,
    /// How many have been copied.
    pub records: u64,
    line: Vec<u8>,
    bar: ProgressBar,
}

impl<'a> Copier<'a> {
    pub async fn begin(
        client: &'a Client,
        topic: &'a str,
        cannot_write: &'a dyn Fn() -> String,
    ) -> anyhow::Result<Self> {
        let beginning = client.reader(topic).fetch_bytes(1).open().await?.cursor().parse()?;
        let bar = progress::of_count(0, "offsets");
        Ok(Self {
            client,
            topic,
            cannot_write,
            beginning,
            copied_to: BTreeMap::new(),
            records: 0,
            line: Vec::new(),
            bar,
        })
    }

    /// Copies what has yet to be, up to the ends in `manifest`. Says whether some of those offsets had no record.
    pub async fn copy_to_ends(&mut self, manifest: &Manifest, writer: &mut Writer<impl Write>) -> anyhow::Result<bool> {
        let left =
            Vec::from_iter(manifest.ranges.iter().map(|range| {
                (range, self.copied_to.insert(range.number, range.end).unwrap_or(range.start)..range.end)
            }));
        self.bar.inc_length(left.iter().map(|(_, it)| it.end.saturating_sub(it.start)).fold(0, u64::saturating_add));
        let mut has_gaps = false;
        for (range, offsets) in left.into_iter().filter(|(_, offsets)| !offsets.is_empty()) {
            let records_if_full = self.records + (offsets.end - offsets.start);
            self.copy(range.number, offsets, manifest.is_labelled(range), writer).await.map_err(explained)?;
            has_gaps |= self.records < records_if_full;
        }
        Ok(has_gaps)
    }

    async fn copy(
        &mut self,
        range: u32,
        mut left: Range<u64>,
        is_labelled: bool,
        writer: &mut Writer<impl Write>,
    ) -> anyhow::Result<()> {
        let mut reader = self.read(range, left.start).await?;
        let mut runs = VecDeque::new();
        let mut vanished = None;
        while !left.is_empty()
            && let Some(record) = reader.next().await?.filter(|record| record.offset < left.end)
        {
            let offset = record.offset;
            if is_labelled {
                let Some(in_partition) = self.locate(range, offset, &mut runs).await? else {
                    // It has been removed since it was fetched. Only a new read can tell whether it may be left out.
                    let is_new = vanished.replace(offset) != Some(offset);
                    ensure!(is_new, "the nodes disagree about offset {offset} of range {range}; try again");
                    reader = self.read(range, offset).await?;
                    continue;
                };
                writer.label(range, offset, in_partition).with_context(self.cannot_write)?;
            }
            self.write(record, writer)?;
            self.bar.inc(offset + 1 - left.start);
            left.start = offset + 1;
        }
        self.bar.inc(left.end - left.start);
        Ok(())
    }

    async fn read(&self, range: u32, offset: u64) -> anyhow::Result<Reader> {
        let mut cursor = self.beginning.at_start();
        cursor.set_passes(self.beginning.passes());
        // A frontier also says that the range's ancestors have been read, whose keys its tombstones may delete.
        match cursor.frontier_mut() {
            Some(frontier) => _ = frontier.insert(range, Offset(offset)),
            None => cursor.set_position(range, Offset(offset)),
        }
        Ok(self.client.reader(self.topic).range(range).start(Start::Cursor(cursor.to_string())).open().await?)
    }

    /// Where a record is in its partition, unless it is gone. `runs` has what is known from the last record on.
    async fn locate(
        &self,
        range: u32,
        offset: u64,
        runs: &mut VecDeque<Run>,
    ) -> anyhow::Result<Option<PartitionOffset>> {
        while runs.pop_front_if(|run| run.offsets.end <= offset).is_some() {}
        if runs.is_empty() {
            *runs = self.client.runs(self.topic, range, offset).await?.into();
        }
        Ok(runs.front().and_then(|run| run.locate(offset)))
    }

    fn write(&mut self, record: StoredRecord, writer: &mut Writer<impl Write>) -> anyhow::Result<()> {
        let StoredRecord { range, offset, timestamp, key, value, headers, .. } = record;
        let record = Record { timestamp, key, value, headers };
        ensure!(
            BatchBuilder::len_alone(&record) <= MAX_BATCH_BYTES,
            "offset {offset} of range {range} is too large to be imported once inflated; to save the records without \
             their offsets, use `rangelog consume --format json`"
        );
        self.line.clear();
        Written::of(self.topic, range, offset, &record).to(&mut self.line, Tail::Plain {})?;
        self.records += 1;
        writer.line(&self.line).with_context(self.cannot_write)
    }
}

fn explained(failure: anyhow::Error) -> anyhow::Error {
    match failure.downcast_ref().map(Error::kind) {
        Some(ErrorKind::OffsetOutOfRange) => failure.context("the export fell behind the topic; try again. The cause"),
        _ => failure,
    }
}
