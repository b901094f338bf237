//! `rangelog topic export`. The file appears only once it is whole and durable.

use std::{
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, bail};
use clap::Args;
use futures::{StreamExt, TryStreamExt, future::OptionFuture, stream};
use rangelog_client::{Client, ErrorKind, GroupKind, RangeDescription, State};
use serde_json::json;

use super::{
    copier::Copier,
    file::Writer,
    manifest::{Group, Manifest, SavedRange},
};
use crate::commands::{
    client::{
        Report, held,
        output::{Output, unexcused},
    },
    process::StopRequests,
};

/// Each round copies what was written during the one before, so they get shorter unless producers are the faster.
const MAX_ROUNDS: usize = 20;
const GROUPS_AT_ONCE: usize = 32;

#[derive(Args)]
#[command(after_help = "The topic may be in use. The file holds all that was acknowledged before the command began,
or in a compacted topic, a later record of the same key. It has only committed records, so the command first waits for
the transactions that are open.

Examples:
  rangelog topic export orders orders.export
  rangelog topic export orders - | gzip > orders.export.gz")]
pub(crate) struct Export {
    /// The topic
    name: String,
    /// The file to write, or - for standard output. One that exists is replaced, once the new one is whole
    file: PathBuf,
    /// Do not wait for open transactions, and leave out the records that they hold back
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    report: Report,
}

impl Export {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let path = &self.file;
        let cannot_write = || format!("cannot write {path:?}");
        let output = Output::open(path)?;
        // A signal must not end the process before a draft is removed. It must end one that is stuck on a full pipe.
        let stop = matches!(output, Output::Draft { .. }).then(StopRequests::listen).transpose()?;
        let stopped = OptionFuture::from(stop.map(async |mut stop| stop.next().await));
        let copying = async {
            super::check_level(&client).await?;
            if self.no_wait {
                held::warn(&client, &self.name, None).await;
            } else {
                held::wait(&client, &self.name).await?;
            }
            copy(&client, &self.name, BufWriter::new(output.file()), cannot_write).await
        };
        let (manifest, records) = tokio::select! {
                    copied = copying => copied.map_err(unexcused)?,
                    Some(()) = stopped => bail!("stopped; {path:?} is unchanged"),
        };
        let aside = output.aside();
        output.keep().with_context(cannot_write)?;
        let exported = json!({ "name": self.name, "records": records, "groups": manifest.groups.len() });
        self.report.print_to(aside, &exported, |_| format!("Exported {}.", manifest.contents(records)))
    }
}

/// Gives the file's manifest, and how many records it has.
///
/// Compaction may remove a record before it is copied, because a sealed record past the manifest's ends has its key. So
/// if a round meets a gap and there are such records by then, another round copies them too.
async fn copy(
    client: &Client,
    topic: &str,
    out: impl Write,
    cannot_write: impl Fn() -> String,
) -> anyhow::Result<(Manifest, u64)> {
    let mut copier = Copier::begin(client, topic, &cannot_write).await?;
    let mut manifest = survey(client, topic).await?;
    let mut writer = Writer::begin(out, &manifest).with_context(&cannot_write)?;
    for round in 0..MAX_ROUNDS {
        let has_gaps = copier.copy_to_ends(&manifest, &mut writer).await?;
        let later = if has_gaps { client.describe_topic(topic).await?.ranges } else { Vec::new() };
        let reach = SavedRange::all_of(&later)?;
        if !later.iter().zip(&reach).any(|(range, reach)| is_sealed_beyond(&manifest, range, reach.end)) {
            if round > 0 {
                writer.manifest(&manifest).with_context(&cannot_write)?;
            }
            writer.finish().with_context(&cannot_write)?;
            return Ok((manifest, copier.records));
        }
        manifest.extend(reach)?;
        if manifest.is_elastic() {
            for (saved, partition) in manifest.partitions.iter_mut().zip(client.stable_partitions(topic).await?) {
                saved.end = partition.end;
            }
        }
    }
    bail!("the topic is compacted faster than it can be exported; raise its min.compaction.lag.ms, and try again")
}

/// The cleaner stops at the stable offset too, so only what can be read up to `reach` may have displaced a record.
fn is_sealed_beyond(manifest: &Manifest, range: &RangeDescription, reach: u64) -> bool {
    let copied_to = manifest.range(range.range).map_or(0, |saved| saved.end);
    reach > copied_to
        && range.segments.iter().any(|segment| segment.state == State::Sealed && segment.end > Some(copied_to))
}

async fn survey(client: &Client, name: &str) -> anyhow::Result<Manifest> {
    // Positions are taken before ends, so that none lies past the records in the file.
    let groups = stream::iter(client.list_groups().await?).map(async |listed| {
        let positions = match client.group_positions(&listed.group, name).await {
            Err(error) if error.kind() == ErrorKind::UnknownGroup => Vec::new(),
            positions => positions?.into_iter().map(Into::into).collect(),
        };
        let has_settings = matches!(listed.kind, GroupKind::Consumer | GroupKind::Share) && !positions.is_empty();
        let settings = if has_settings { client.describe_group(&listed.group).await?.settings } else { [].into() };
        anyhow::Ok(Group { name: listed.group, kind: listed.kind.to_string(), positions, settings })
    });
    let groups = groups.buffered(GROUPS_AT_ONCE).try_filter(|group| std::future::ready(!group.positions.is_empty()));
    let groups = groups.try_collect().await?;
    let topic = client.describe_topic(name).await?;
    let ranges = SavedRange::all_of(&topic.ranges)?;
    // And partitions after ranges, so that none ends before its records in the file.
    let is_elastic = topic.ranges.iter().any(|range| range.lineage.is_some());
    let partitions = if is_elastic { client.stable_partitions(name).await? } else { Vec::new() };
    let partitions = partitions.into_iter().map(|partition| partition.start..partition.end).collect();
    let mut manifest =
        Manifest { topic: topic.name, replicas: topic.replicas, settings: topic.settings, ranges, partitions, groups };
    if topic.ranges.iter().any(|range| range.stable < range.end) {
        manifest.clamp_positions();
    }
    Ok(manifest)
}
