//! `rangelog topic import`. It reads the file twice, so that a bad one changes nothing.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read, Seek},
    ops::Range,
    path::PathBuf,
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use rangelog_client::{Client, ErrorKind, GroupKind, GroupPosition, Partition, Place, TopicOptions};
use rangelog_protocol::{cleanup::CLEANUP_POLICY, elastic::Elasticity, kafka_settings::TIMESTAMP_TYPE};
use serde_json::json;

use super::{
    file::{MAX_LINE_BYTES, Reader},
    fill::{CHANGED, produce, restore},
    manifest::{Group, Manifest, SavedPlace, SavedPosition, SavedRange},
    plan::{Plan, Section, Step},
};
use crate::commands::{
    client::{Report, setting},
    progress,
};

/// These hold until all is in place, because the topic's own could remove, refuse or restamp records on their way in.
const WHILE_IMPORTING: [(&str, &str); 5] = [
    ("retention.ms", "-1"),
    ("retention.bytes", "-1"),
    ("max.message.bytes", "32MiB"),
    (TIMESTAMP_TYPE, ""),
    (CLEANUP_POLICY, ""),
];
/// An elastic topic must not follow the load of its own import, and may once have had narrower ranges than it allows now.
const WHILE_IMPORTING_ELASTIC: [(&str, &str); 2] =
    [("split.bytes_per_second", "-1"), (Elasticity::WITHIN_PARTITIONS, "true")];

#[derive(Args)]
#[command(after_help = "The topic must not exist. Start its producers and its groups' members only afterwards.

Examples:
  rangelog topic import orders.export
  rangelog topic import orders.export --name orders-restored --replicas 1 --set retention.ms=-1
  gunzip < orders.export.gz | rangelog topic import -")]
pub(crate) struct Import {
    /// A file that `topic export` wrote, or - for standard input. A pipe is first copied to $TMPDIR
    file: PathBuf,
    /// The topic's name, if it is not to be the exported one's
    #[arg(long)]
    name: Option<String>,
    /// How many copies, if not as many as before
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// A topic setting, in place of the exported one. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    /// Leave out the groups' positions
    #[arg(long)]
    no_groups: bool,
    /// Under another --name, also give positions to the groups that exist here already
    #[arg(long, conflicts_with = "no_groups")]
    existing_groups: bool,
    #[command(flatten)]
    report: Report,
}

impl Import {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let cannot_import = || format!("cannot import {:?}", self.file);
        let file = self.open().with_context(cannot_import)?;
        let (mut manifest, plan) = verify(&file).with_context(cannot_import)?;
        super::check_level(&client).await?;
        let is_renamed = self.name.as_ref().is_some_and(|name| *name != manifest.topic);
        manifest.topic = self.name.clone().unwrap_or(manifest.topic);
        manifest.settings.extend(self.set.clone());
        manifest.groups.retain(|_| !self.no_groups);
        rangelog_protocol::topic::TopicSettings::from_overrides(&manifest.settings)?;
        let name = &manifest.topic;
        let exists = || anyhow!("topic {name} exists already; delete it, or give the imported one another --name");
        // Checked first, since an existing topic is the likely reason for a group to have members.
        ensure!(client.list_topics().await?.iter().all(|topic| topic.name != *name), exists());

        // A group that is here already reads the original, and positions in a copy would only add to its lag.
        let members = BTreeMap::from_iter(client.list_groups().await?.into_iter().map(|it| (it.group, it.members)));
        let is_left_alone =
            |group: &mut Group| is_renamed && !self.existing_groups && members.contains_key(&group.name);
        let left_alone = Vec::from_iter(manifest.groups.extract_if(.., is_left_alone).map(|group| group.name));
        if let Some(busy) = manifest.groups.iter().find(|group| members.get(&group.name) > Some(&0)) {
            bail!("group {:?} has members here; stop them, or import with --no-groups", busy.name);
        }

        match client.create_topic(name, self.interim_options(&manifest, &plan)).await {
            Err(error) if error.kind() == ErrorKind::TopicExists => return Err(exists()),
            created => drop(created?),
        }
        // A user who may not set a group's positions must hear of it before all the records have been copied.
        for group in &manifest.groups {
            let prepared = async {
                client.set_group_positions(&group.name, kind(group), name, []).await?;
                if group.settings.is_empty() {
                    Ok(())
                } else {
                    client.alter_group(&group.name, &group.settings).await.map(drop)
                }
            };
            if let Err(refusal) = prepared.await {
                client.delete_topic(name).await?;
                bail!("cannot restore the groups' positions: {refusal}; or import with --no-groups");
            }
        }
        fill(&client, &file, &manifest, &plan).await.with_context(|| {
            format!("the import is incomplete; run `rangelog topic delete {name}`, and then import again. The cause")
        })?;

        let records = plan.records;
        let groups = manifest.groups.len();
        let report = json!({ "name": name, "records": records, "groups": groups, "groups_left_alone": left_alone });
        self.report.print(&report, |_| {
            let mut text = format!("Imported topic {name}: {}.", manifest.contents(records));
            if !left_alone.is_empty() {
                let names = Vec::from_iter(left_alone.iter().map(|name| format!("{name:?}"))).join(", ");
                text += &format!("\nLeft alone, since they exist here: {names}. --existing-groups includes them.");
            }
            text
        })
    }

    /// A file that can be read twice.
    fn open(&self) -> anyhow::Result<File> {
        if self.file.as_os_str() == "-" {
            ensure!(!io::stdin().is_terminal(), "standard input is a terminal; pipe an export into it");
            return spool(io::stdin());
        }
        let file = File::open(&self.file)?;
        ensure!(!file.metadata()?.is_dir(), "it is a directory");
        if file.metadata()?.is_file() { Ok(file) } else { spool(file) }
    }

    fn interim_options(&self, manifest: &Manifest, plan: &Plan) -> TopicOptions {
        let mut settings = manifest.settings.clone();
        let interim =
            WHILE_IMPORTING.into_iter().chain(WHILE_IMPORTING_ELASTIC.into_iter().filter(|_| manifest.is_elastic()));
        settings.extend(interim.map(|(key, value)| (key.to_owned(), value.to_owned())));
        settings.retain(|_, value| !value.is_empty());
        let options = options(&settings).replicas(self.replicas.unwrap_or(manifest.replicas));
        match manifest.is_elastic() {
            true => options.elastic(true).ranges(plan.first_ranges),
            false => options.starts(manifest.ranges.iter().map(|range| range.start)),
        }
    }
}

fn spool(pipe: impl Read) -> anyhow::Result<File> {
    let mut pipe = BufReader::new(pipe);
    // What is no export is refused before it can fill the disk.
    let mut first = Vec::new();
    (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut first)?;
    Reader::begin(&first[..])?;
    let kept = tempfile::tempfile().and_then(|mut file| io::copy(&mut first.chain(pipe), &mut file).map(|_| file));
    kept.with_context(|| {
        format!("cannot keep it in {:?}; set TMPDIR to a directory that has room", std::env::temp_dir())
    })
}

fn read<'a>(mut file: &'a File, doing: &'static str) -> anyhow::Result<Reader<impl BufRead + 'a>> {
    file.rewind()?;
    Reader::begin(BufReader::new(progress::of_bytes(file.metadata()?.len(), doing).wrap_read(file)))
}

fn verify(file: &File) -> anyhow::Result<(Manifest, Plan)> {
    let mut reader = read(file, "verifying")?;
    let mut sections = Vec::new();
    while let Some((range, saved)) = reader.next()? {
        Section::add(&mut sections, range, saved.offset, saved.in_partition.is_some());
    }
    Plan::of(&reader.manifest, &sections).map(|plan| (reader.manifest, plan))
}

async fn fill(client: &Client, file: &File, manifest: &Manifest, plan: &Plan) -> anyhow::Result<()> {
    let name = &manifest.topic;
    let mut reader = read(file, "importing")?;
    let mut restorer = client.restorer(name);
    let plain = |step: &Step| if let Step::Fill(fill) = *step { Some(fill).filter(|it| it.is_plain) } else { None };
    for steps in plan.steps.chunk_by(|one, next| plain(one).and(plain(next)).is_some()) {
        match steps[0] {
            Step::Fill(fill) if !fill.is_plain => restore(client, name, &mut restorer, &mut reader, fill).await?,
            Step::Fill(_) => {
                produce(client, name, &mut reader, steps.iter().filter_map(plain), manifest.is_elastic()).await?;
            }
            Step::AdvanceStart { range, start } => _ = client.advance_start(name, range, start).await?,
            Step::AdvanceEnd { range, end } => client.advance_end(name, range, end).await?,
            Step::Split(range) => _ = client.split_range(name, range).await?,
            Step::Merge(range) => _ = client.merge_range(name, range).await?,
        }
    }
    ensure!(reader.next()?.is_none(), CHANGED);
    if manifest.is_elastic() {
        let saved = |(partition, &Range { start, end })| Partition { partition, start, end };
        restorer.advance(&Vec::from_iter((0..).zip(&manifest.partitions).map(saved))).await?;
    }

    check_ranges(client, manifest, plan).await?;
    set_purges(client, manifest, plan).await?;
    set_positions(client, manifest, plan).await?;
    Ok(client.alter_topic(name, options(&manifest.settings)).await.map(drop)?)
}

/// Each record is stored once and in order, so only another producer could have moved one from its offset.
async fn check_ranges(client: &Client, manifest: &Manifest, plan: &Plan) -> anyhow::Result<()> {
    let span = |range: &SavedRange| range.lineage.as_ref().map(|lineage| lineage.span);
    let described = client.describe_topic(&manifest.topic).await?.ranges;
    for saved in &manifest.ranges {
        let remade = plan.ranges[&saved.number];
        let is_same = match described.binary_search_by_key(&remade.number, |range| range.range) {
            Ok(at) => SavedRange::of(&described[at]).map(|it| it.end == remade.end && span(&it) == span(saved))?,
            // The cluster forgets a sealed range that has no records.
            Err(_) => remade.is_sealed && remade.end == saved.start,
        };
        ensure!(is_same, "the offsets differ; stop whatever else writes to the topic");
    }
    Ok(())
}

/// A group that had missed a tombstone must be told so in the copy too, or it would keep the deleted key.
async fn set_purges(client: &Client, manifest: &Manifest, plan: &Plan) -> rangelog_client::Result<()> {
    for saved in &manifest.ranges {
        let remade = plan.ranges[&saved.number];
        let Some(purged_to) = saved.purged_to.map(|end| end.min(remade.end)).filter(|&end| end > saved.start) else {
            continue;
        };
        client.advance_purge(&manifest.topic, remade.number, purged_to).await?;
    }
    Ok(())
}

async fn set_positions(client: &Client, manifest: &Manifest, plan: &Plan) -> rangelog_client::Result<()> {
    let restored = |saved: &SavedPosition| {
        let mut position = match saved.place {
            SavedPlace::Range(number) => {
                // A position in a range that retention has removed is needed no more.
                let remade = plan.ranges.get(&number)?;
                let offset = if remade.is_sealed { saved.offset.min(remade.end as i64) } else { saved.offset };
                GroupPosition::new(Place::Range(remade.number), offset)
            }
            SavedPlace::Partition(number) => GroupPosition::new(Place::Partition(number), saved.offset),
        };
        position.metadata = saved.metadata.clone();
        position.leader_epoch = saved.leader_epoch;
        Some(position)
    };
    for group in &manifest.groups {
        let positions = group.positions.iter().filter_map(restored);
        client.set_group_positions(&group.name, kind(group), &manifest.topic, positions).await?;
    }
    Ok(())
}

fn options(settings: &BTreeMap<String, String>) -> TopicOptions {
    settings.iter().fold(TopicOptions::new(), |options, (key, value)| options.set(key, value))
}

fn kind(group: &Group) -> GroupKind {
    let is_named = |kind: &GroupKind| kind.to_string() == group.kind;
    [GroupKind::Kafka, GroupKind::Queue, GroupKind::Consumer, GroupKind::Share]
        .into_iter()
        .find(is_named)
        .unwrap_or(GroupKind::Native)
}
