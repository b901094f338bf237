//! `rangelog topic export`. The file appears only once it is whole and durable.

use std::{
    collections::VecDeque,
    fs::File,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, ErrorKind, Run, Start, StoredRecord};
use rangelog_protocol::{batch::BatchBuilder, topic::MAX_BATCH_BYTES};
use serde_json::json;

use super::{
    file::{Label, Writer},
    manifest::{Group, Manifest, SavedRange},
};
use crate::commands::{client::Report, json, process::StopRequests, progress};

const GROUPS_AT_ONCE: usize = 32;

#[derive(Args)]
#[command(after_help = "The topic may be in use. The file holds all that was acknowledged before the command began.

Example:
  rangelog topic export orders orders.export")]
pub(crate) struct Export {
    /// The topic
    name: String,
    /// The file to write. One that exists is replaced, once the new one is whole
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Export {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let path = &self.file;
        let is_file = path.as_os_str() != "-" && path.metadata().map_or(true, |found| found.is_file());
        ensure!(is_file, "{path:?} is not a regular file; name one");
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let cannot_write = || format!("cannot write {path:?}; name a file in a writable directory that has room");
        // A signal must not end the process before the draft is removed.
        let mut stop = StopRequests::listen()?;
        let draft = tempfile::Builder::new().suffix(".partial").tempfile_in(folder).with_context(cannot_write)?;

        let manifest = tokio::select! {
            copied = copy(&client, &self.name, BufWriter::new(draft.as_file()), cannot_write) => copied?,
            () = stop.next() => anyhow::bail!("stopped; {path:?} is unchanged"),
        };
        let keep = || {
            draft.as_file().sync_all()?;
            draft.persist(path)?;
            File::open(folder)?.sync_all()
        };
        keep().with_context(cannot_write)?;

        let exported = json!({ "name": self.name, "records": manifest.records(), "groups": manifest.groups.len() });
        self.report.print(&exported, |_| format!("Exported {}.", manifest.contents()))
    }
}

async fn copy(
    client: &Client,
    topic: &str,
    out: impl Write,
    cannot_write: impl Fn() -> String,
) -> anyhow::Result<Manifest> {
    let manifest = survey(client, topic).await?;
    let mut writer = Writer::begin(out, &manifest).with_context(&cannot_write)?;
    let bar = progress::of_count(manifest.records(), "records");
    let mut line = Vec::new();
    for (range, run) in manifest.ranges.iter().flat_map(|range| range.runs.iter().map(move |run| (range, run))) {
        let number = range.number;
        let labels = Labels { client, topic, range: number, runs: VecDeque::new(), left: 0 };
        let mut labels = manifest.is_labelled(range).then_some(labels);
        let mut reader = client.reader(topic).range(number).start(Start::Offset(run.start)).open().await?;
        for offset in run.clone() {
            let found = reader.next().await?.filter(|record| record.offset == offset);
            let found =
                found.with_context(|| format!("range {number} has lost offset {offset} meanwhile; try again"))?;
            let StoredRecord { timestamp, key, value, headers, .. } = found;
            let record = rangelog_protocol::batch::Record { timestamp, key, value, headers };
            ensure!(
                BatchBuilder::len_alone(&record) <= MAX_BATCH_BYTES,
                "offset {offset} of range {number} is too large to be imported once inflated; to save the \
                 records without their offsets, use `rangelog consume --format json`"
            );
            if let Some(labels) = &mut labels
                && let Some(label) = labels.begun_by(offset).await?
            {
                writer.label(label).with_context(&cannot_write)?;
            }
            line.clear();
            json::write_plain(&mut line, topic, number, offset, &record)?;
            writer.line(&line).with_context(&cannot_write)?;
            bar.inc(1);
        }
    }
    writer.finish().with_context(&cannot_write)?;
    Ok(manifest)
}

/// Follows the records of a range, one by one, through their partitions.
struct Labels<'a> {
    client: &'a Client,
    topic: &'a str,
    range: u32,
    runs: VecDeque<Run>,
    /// The records of the current run that are yet to come.
    left: u32,
}

impl Labels<'_> {
    /// The label of the next record, which has this offset. `None` if it follows from the label of the record before.
    async fn begun_by(&mut self, offset: u64) -> anyhow::Result<Option<Label>> {
        if let Some(left) = self.left.checked_sub(1) {
            self.left = left;
            return Ok(None);
        }
        if self.runs.is_empty() {
            self.runs = self.client.runs(self.topic, self.range, offset).await?.into();
        }
        let Run { partition, offset, records } = self.runs.pop_front().context("the node named no partition")?;
        self.left = records.saturating_sub(1);
        Ok(Some(Label { partition, offset }))
    }
}

async fn survey(client: &Client, name: &str) -> anyhow::Result<Manifest> {
    super::check_level(client).await?;
    // Positions are taken before ends, so that none lies past the records in the file.
    let groups = stream::iter(client.list_groups().await?).map(async |listed| {
        let positions = match client.group_positions(&listed.group, name).await {
            Err(error) if error.kind() == ErrorKind::UnknownGroup => Vec::new(),
            positions => positions?.into_iter().map(Into::into).collect(),
        };
        anyhow::Ok(Group { name: listed.group, kind: listed.kind.to_string(), positions })
    });
    let groups = groups.buffered(GROUPS_AT_ONCE).try_filter(|group| std::future::ready(!group.positions.is_empty()));
    let groups = groups.try_collect().await?;
    let topic = client.describe_topic(name).await?;
    let ranges = topic.ranges.iter().map(SavedRange::of).collect::<Result<_, _>>().map_err(|why| anyhow!(why))?;
    // And partitions after ranges, so that none ends before its records in the file.
    let is_elastic = topic.ranges.iter().any(|range| range.lineage.is_some());
    let partitions = if is_elastic { client.partitions(name).await? } else { Vec::new() };
    let partitions = partitions.into_iter().map(|partition| partition.start..partition.end).collect();
    Ok(Manifest { topic: topic.name, replicas: topic.replicas, settings: topic.settings, ranges, partitions, groups })
}
