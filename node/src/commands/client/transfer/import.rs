//! `rangelog topic import`. It reads the file twice, so that a bad one changes nothing.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    path::PathBuf,
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, ErrorKind, GroupKind, GroupReset, ResetTo, TopicOptions};
use rangelog_protocol::kafka_settings::TIMESTAMP_TYPE;
use serde_json::json;

use super::file::{Group, Manifest, Reader};
use crate::commands::{
    client::output::{Report, counted},
    progress,
};

/// These hold until all is in place, because the topic's own could delete, refuse or restamp records on their way in.
const WHILE_IMPORTING: [(&str, &str); 4] =
    [("retention.ms", "-1"), ("retention.bytes", "-1"), ("max.message.bytes", "32MiB"), (TIMESTAMP_TYPE, "")];
/// A failure is noticed within this many records.
const FLUSH_RECORDS: usize = 50_000;
const RESETS_AT_ONCE: usize = 32;

#[derive(Args)]
#[command(after_help = "The topic must not exist. Start its producers and its groups' members only afterwards.

Examples:
  rangelog topic import orders.export
  rangelog topic import orders.export --name orders-restored --replicas 1 --set retention.ms=-1")]
pub(crate) struct Import {
    /// A file that `topic export` wrote
    file: PathBuf,
    /// The topic's name, if it is not to be the exported one's
    #[arg(long)]
    name: Option<String>,
    /// How many copies, if not as many as before
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// A topic setting, in place of the exported one. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = crate::commands::client::topic::setting)]
    set: Vec<(String, String)>,
    /// Leave out the groups' positions
    #[arg(long)]
    no_groups: bool,
    #[command(flatten)]
    report: Report,
}

impl Import {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let mut manifest = self.verify().with_context(|| format!("cannot import {:?}", self.file))?;
        manifest.topic = self.name.clone().unwrap_or(manifest.topic);
        manifest.settings.extend(self.set.clone());
        manifest.groups.retain(|_| !self.no_groups);
        rangelog_protocol::topic::TopicSettings::from_overrides(&manifest.settings)?;
        let name = &manifest.topic;
        let exists = || anyhow!("topic {name} exists already; delete it, or give the imported one another --name");
        // First, since it is the likely reason for a group to have members.
        ensure!(client.list_topics().await?.iter().all(|topic| topic.name != *name), exists());
        check_idle(&client, &manifest.groups).await?;

        let mut interim = manifest.settings.clone();
        interim.extend(WHILE_IMPORTING.map(|(key, value)| (key.to_owned(), value.to_owned())));
        interim.retain(|_, value| !value.is_empty());
        let options = options(&interim).replicas(self.replicas.unwrap_or(manifest.replicas));
        match client.create_topic(name, options.starts(manifest.ranges.iter().map(|range| range.start))).await {
            Err(error) if error.kind() == ErrorKind::TopicExists => return Err(exists()),
            created => drop(created?),
        }
        if let Err(refusal) = rehearse_resets(&client, &manifest).await {
            client.delete_topic(name).await?;
            bail!("cannot restore the groups' positions: {refusal}; or import with --no-groups");
        }
        self.fill(&client, &manifest).await.with_context(|| {
            format!("the import is incomplete; run `rangelog topic delete {name}`, and then import again. The cause")
        })?;

        let (records, groups) = (manifest.records(), manifest.groups.len() as u64);
        self.report.print(&json!({ "name": name, "records": records, "groups": groups }), |_| {
            let (records, groups) = (counted(records, "record"), counted(groups, "group"));
            format!("Imported topic {name}: {records} and the positions of {groups}.")
        })
    }

    fn open(&self, doing: &'static str) -> anyhow::Result<(Reader<impl BufRead + use<>>, Manifest)> {
        let found = self.file.metadata()?;
        ensure!(found.is_file(), "it is read twice, and so must be a regular file; save it as one");
        Reader::begin(BufReader::new(progress::of_bytes(found.len(), doing).wrap_read(File::open(&self.file)?)))
    }

    fn verify(&self) -> anyhow::Result<Manifest> {
        let (mut reader, manifest) = self.open("verifying")?;
        manifest.places().try_for_each(|_| reader.record().map(drop))?;
        reader.finish().map(|()| manifest)
    }

    async fn fill(&self, client: &Client, manifest: &Manifest) -> anyhow::Result<()> {
        let (name, (mut reader, _)) = (&manifest.topic, self.open("importing")?);
        let producer = client.producer(name).create_topic(false).open().await?;
        for (count, range) in (1..).zip(manifest.places()) {
            producer.send(reader.record()?.range(range)).await?;
            if count % FLUSH_RECORDS == 0 {
                producer.flush().await?;
            }
        }
        producer.flush().await?;
        reader.finish()?;
        // Each record is stored once and in order, so only a stranger's record could have moved one from its offset.
        let stored = client.offsets(name).await?.into_iter().map(|range| range.start..range.end);
        ensure!(
            stored.eq(manifest.ranges.iter().cloned()),
            "the offsets differ; stop whatever else writes to the topic"
        );

        for group in &manifest.groups {
            let resets = stream::iter(&group.positions).map(|&(number, offset)| {
                // A group that retention has overtaken goes on from the start.
                let start = manifest.ranges.get(number as usize).map_or(0, |range| range.start);
                let reset = GroupReset::new(&group.name, name, ResetTo::Offset(offset.max(start)));
                client.reset_group(reset.range(number).create(kind(group)))
            });
            resets.buffer_unordered(RESETS_AT_ONCE).try_for_each(async |_| Ok(())).await?;
        }
        Ok(client.alter_topic(name, options(&manifest.settings)).await.map(drop)?)
    }
}

/// A group that would refuse its positions must do so before all the records have been copied.
async fn rehearse_resets(client: &Client, manifest: &Manifest) -> rangelog_client::Result<()> {
    for group in &manifest.groups {
        let reset = GroupReset::new(&group.name, &manifest.topic, ResetTo::Beginning);
        match client.reset_group(reset.dry_run(true)).await {
            Err(refusal) if refusal.kind() != ErrorKind::UnknownGroup => return Err(refusal),
            _ => {}
        }
    }
    Ok(())
}

fn options(settings: &BTreeMap<String, String>) -> TopicOptions {
    settings.iter().fold(TopicOptions::new(), |options, (key, value)| options.set(key, value))
}

fn kind(group: &Group) -> GroupKind {
    [GroupKind::Kafka, GroupKind::Queue]
        .into_iter()
        .find(|kind| kind.to_string() == group.kind)
        .unwrap_or(GroupKind::Native)
}

/// A group that is in use would refuse its positions, and only after all the records had been copied.
async fn check_idle(client: &Client, groups: &[Group]) -> anyhow::Result<()> {
    let mut busy = client.list_groups().await?.into_iter().filter(|listed| listed.members > 0);
    match busy.find(|listed| groups.iter().any(|group| group.name == listed.group)) {
        Some(listed) => bail!("group {:?} has members here; stop them, or import with --no-groups", listed.group),
        None => Ok(()),
    }
}
