//! `rangelog topic`.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args, Subcommand};
use rangelog_client::{
    Client, RangeDescription, SegmentDescription, State, Succession, Topic, TopicDescription, TopicOptions, TopicSize,
};
use rangelog_protocol::tiering;
use serde::Serialize;
use serde_json::json;

use super::{Report, setting, transfer};
use crate::commands::text::{age, counted, list, or_dash, size, table};

const SETTINGS: &str = "\
Settings, with their defaults:
  retention.ms=7d         how long records are kept; -1 for ever
  retention.bytes=-1      how much each range keeps; -1 for no limit
  segment.ms=6h           a segment rolls at this age
  segment.bytes=256MiB    a segment rolls at this size
  max.message.bytes=8MiB  the largest batch of records
  queue.max_attempts=5    how often a queue hands out a record; -1 for no limit
  cleanup.policy=delete   compact keeps each key's last record, and leaves gaps in the offsets; or compact,delete

Of a compacted topic:
  delete.retention.ms=1d         how long a tombstone outlives the older records of its key
  min.compaction.lag.ms=0        a record is left alone for this long
  max.compaction.lag.ms          a record is cleaned after this long; no limit unless given
  min.cleanable.dirty.ratio=0.5  a range is cleaned once this share of its bytes is new

Of a tiered topic:
  remote.storage.enable=false         upload sealed segments to the object store
  local.retention.ms=-2               how long nodes keep an uploaded segment; -2 for as long as the topic does
  local.retention.bytes=-2            how much of each range nodes keep; -2 for as much as the topic does
  remote.log.copy.disable=false       upload nothing new
  remote.log.delete.on.disable=false  let tiering be turned off, which deletes what only the store has

Of an elastic topic:
  split.bytes_per_second=16MiB  a range that takes more is split; -1 to split and merge only by hand
  split.after.ms=3s             how long it must take that much
  merge.after.ms=30s            how long two halves must take less than a quarter of that
  split.min_ranges=1            the floor
  split.max_ranges=64           the ceiling
  kafka.partitions=64           how many partitions Kafka's clients see; it cannot change";

#[derive(Subcommand)]
pub(crate) enum TopicCommand {
    /// Create a topic
    #[command(after_help = format!("{SETTINGS}\n\nExamples:\n  rangelog topic create orders --ranges 6 --set retention.ms=30d\n  rangelog topic create clicks --elastic"))]
    Create {
        /// 1 to 249 ASCII letters, digits, '.', '_' or '-'
        name: String,
        /// Let its ranges split and merge to follow its load. Each key keeps its order
        #[arg(long)]
        elastic: bool,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        report: Report,
    },
    /// List every topic, with its size
    #[command(after_help = "Example:\n  rangelog topic list --json")]
    List(Report),
    /// Show a topic's settings, size and ranges. With --json, its segments too
    #[command(after_help = "Example:\n  rangelog topic describe orders --json")]
    Describe(OneTopic),
    /// Add ranges, or change the number of copies or a setting
    #[command(group = ArgGroup::new("change").required(true).multiple(true).args(["ranges", "replicas", "set"]))]
    #[command(after_help = format!("{SETTINGS}\n\nExample:\n  rangelog topic alter orders --replicas 5 --set retention.bytes=10GiB"))]
    Alter {
        /// The topic
        name: String,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        report: Report,
    },
    /// Split a range of an elastic topic in two
    #[command(after_help = "Example:\n  rangelog topic split clicks --range 0")]
    Split(Reshaping),
    /// Merge a range of an elastic topic with its other half
    #[command(after_help = "Example:\n  rangelog topic merge clicks --range 1")]
    Merge(Reshaping),
    /// Clean a compacted topic now, and wait until that is done. If interrupted, the work goes on
    #[command(after_help = "Example:\n  rangelog topic compact prices")]
    Compact(OneTopic),
    /// Advance a range's start, deleting the records before it for good
    #[command(after_help = "Example:\n  rangelog topic trim orders --range 0 --before 1000")]
    Trim {
        /// The topic
        name: String,
        /// The range
        #[arg(long, value_name = "N")]
        range: u32,
        /// The first offset to keep: at most the range's end
        #[arg(long, value_name = "OFFSET")]
        before: u64,
        #[command(flatten)]
        report: Report,
    },
    /// Remove the assignments to nodes that Kafka's clients or tools gave a topic. New segments are then placed afresh
    #[command(after_help = "Example:\n  rangelog topic unassign orders --range 0")]
    Unassign {
        /// The topic
        name: String,
        /// Only this range
        #[arg(long, value_name = "N")]
        range: Option<u32>,
        #[command(flatten)]
        report: Report,
    },
    /// Write a topic to a file, with its settings and its groups' positions
    Export(transfer::Export),
    /// Create a topic from an exported file, with the same offsets
    Import(transfer::Import),
    /// Delete a topic and its records for good
    #[command(after_help = "Example:\n  rangelog topic delete orders")]
    Delete(OneTopic),
}

#[derive(Args)]
pub(crate) struct OneTopic {
    /// The topic
    name: String,
    #[command(flatten)]
    report: Report,
}

#[derive(Args)]
pub(crate) struct Reshaping {
    /// The topic
    name: String,
    /// The range, as `rangelog topic describe` numbers it
    #[arg(long, value_name = "N")]
    range: u32,
    #[command(flatten)]
    report: Report,
}

#[derive(Args)]
pub(crate) struct Options {
    /// How many ranges: 1 in a new topic unless given. Adding ranges sends keys to other ranges than before
    #[arg(long, visible_alias = "partitions", value_name = "N")]
    ranges: Option<u32>,
    /// How many copies: in a new topic 3 unless given, or the number of nodes if there are fewer
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// A topic setting. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
}

impl From<Options> for TopicOptions {
    fn from(Options { ranges, replicas, set }: Options) -> Self {
        let options = ranges.into_iter().fold(Self::new(), Self::ranges);
        let options = replicas.into_iter().fold(options, Self::replicas);
        set.into_iter().fold(options, |options, (key, value)| options.set(key, value))
    }
}

#[derive(Serialize)]
struct Measured<T> {
    #[serde(flatten)]
    topic: T,
    #[serde(flatten)]
    size: TopicSize,
}

impl TopicCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Create { name, elastic, options, report } => {
                let topic =
                    report.target.client()?.create_topic(&name, TopicOptions::from(options).elastic(elastic)).await?;
                report.print(&topic, |topic| changed("Created", &name, topic))
            }
            Self::List(report) => {
                let client = report.target.client()?;
                let (topics, mut sizes) = (client.list_topics().await?, sizes(&client, None).await);
                let measured = |topic: Topic| Measured { size: sizes.remove(&topic.name).unwrap_or_default(), topic };
                report.print(&Vec::from_iter(topics.into_iter().map(measured)), |topics| listing(topics))
            }
            Self::Describe(OneTopic { name, report }) => {
                let client = report.target.client()?;
                let (topic, mut sizes) = (client.describe_topic(&name).await?, sizes(&client, Some(&name)).await);
                report.print(&Measured { topic, size: sizes.remove(&name).unwrap_or_default() }, description)
            }
            Self::Alter { name, options, report } => {
                let topic = report.target.client()?.alter_topic(&name, options.into()).await?;
                report.print(&topic, |topic| changed("Altered", &name, topic))
            }
            Self::Split(Reshaping { name, range, report }) => {
                let split = report.target.client()?.split_range(&name, range).await?;
                report.print(&split, |it| format!("Split range {range} of topic {name} into {}.", both(&it.children)))
            }
            Self::Merge(Reshaping { name, range, report }) => {
                let merged = report.target.client()?.merge_range(&name, range).await?;
                report.print(&merged, |Succession { parents, children, .. }| {
                    format!("Merged ranges {} of topic {name} into {}.", both(parents), both(children))
                })
            }
            Self::Compact(OneTopic { name, report }) => {
                report.target.client()?.compact_topic(&name).await?;
                report.print(&json!({ "name": name, "compacted": true }), |_| format!("Compacted topic {name}."))
            }
            Self::Trim { name, range, before, report } => {
                let start = report.target.client()?.advance_start(&name, range, before).await?;
                let trimmed = json!({ "name": name, "range": range, "start": start });
                report.print(&trimmed, |_| format!("Range {range} of topic {name} starts at offset {start}."))
            }
            Self::Unassign { name, range, report } => {
                let ranges = report.target.client()?.unassign(&name, range).await?;
                report.print(&json!({ "name": name, "unassigned": ranges }), |_| {
                    format!("Unassigned {} of topic {name}.", counted(ranges.len() as u32, "range"))
                })
            }
            Self::Export(export) => export.run().await,
            Self::Import(import) => import.run().await,
            Self::Delete(OneTopic { name, report }) => {
                report.target.client()?.delete_topic(&name).await?;
                report.print(&json!({ "name": name, "deleted": true }), |_| format!("Deleted topic {name}."))
            }
        }
    }
}

/// The rest of the answer is of use without them, and during a rolling upgrade some nodes cannot give them.
async fn sizes(client: &Client, topic: Option<&str>) -> BTreeMap<String, TopicSize> {
    client.topic_sizes(topic).await.unwrap_or_default()
}

fn changed(verb: &str, name: &str, topic: &Topic) -> String {
    format!("{verb} topic {name}: {}.", shape(topic.elastic, topic.ranges, topic.replicas))
}

fn shape(elastic: bool, ranges: u32, replicas: u32) -> String {
    format!("{}{}, {}", if elastic { "elastic, " } else { "" }, counted(ranges, "range"), counted(replicas, "replica"))
}

fn both(ranges: &[u32]) -> String {
    list(ranges).replace(',', " and ")
}

fn listing(topics: &[Measured<Topic>]) -> String {
    let kind = |topic: &Topic| match topic {
        Topic { mirror: Some(_), .. } => "mirrored",
        Topic { elastic: true, .. } => "elastic",
        _ => "partitioned",
    };
    let row = |it: &Measured<Topic>| {
        let Topic { name, ranges, replicas, .. } = &it.topic;
        [
            name.clone(),
            ranges.to_string(),
            replicas.to_string(),
            kind(&it.topic).to_owned(),
            or_dash(it.size.bytes.map(size)),
        ]
    };
    table(["TOPIC", "RANGES", "REPLICAS", "KIND", "SIZE"], topics.iter().map(row))
}

fn description(Measured { topic, size: TopicSize { bytes, node_bytes, .. } }: &Measured<TopicDescription>) -> String {
    let settings = table(["SETTING", "VALUE"], topic.settings.clone().into_iter().map(Into::into));
    let ranges = topic.ranges.iter().map(|range| {
        [
            range.range.to_string(),
            or_dash(range.primary),
            or_dash(range.segments.last().map(|newest| list(&newest.replicas))),
            range.start.to_string(),
            or_dash(range.end),
            or_dash(range.stable),
            range.segments.len().to_string(),
        ]
    });
    let mut ranges = table(["RANGE", "PRIMARY", "REPLICAS", "START", "END", "STABLE", "SEGMENTS"], ranges);
    if topic.elastic {
        let lineage = table(["RANGE", "STATE", "SPAN", "PARENTS", "CHILDREN"], topic.ranges.iter().filter_map(descent));
        ranges = format!("{ranges}\n{lineage}");
    }
    if topic.ranges.iter().any(|range| range.assignment.is_some()) {
        let assignments = table(["RANGE", "ASSIGNED", "MOVING"], topic.ranges.iter().filter_map(assignment));
        ranges = format!("{ranges}\n{assignments}");
    }
    if topic.ranges.iter().any(|range| range.cleaning.is_some()) {
        let cleanings = table(["RANGE", "CLEANED TO", "RECORDS", "OBSTACLE"], topic.ranges.iter().filter_map(cleaning));
        ranges = format!("{ranges}\n{cleanings}");
    }
    if tiering::is_on(&topic.settings, tiering::ENABLE) {
        ranges += &format!("\n{}", table(["RANGE", "TIERED", "LOCAL", "TO UPLOAD"], topic.ranges.iter().map(tiers)));
    }
    if topic.ranges.iter().any(|range| range.oldest_transaction.is_some()) {
        let open = table(["RANGE", "OLDEST OPEN TRANSACTION", "AGE"], topic.ranges.iter().filter_map(transaction));
        ranges = format!("{ranges}\n{open}");
    }
    let problems: String =
        topic.ranges.iter().filter_map(|range| Some(format!("{}\n", range.error.as_ref()?))).collect();
    let active = topic.ranges.iter().filter(|range| range.state == State::Active).count();
    let shape = shape(topic.elastic, active as u32, topic.replicas);
    let mirror = topic.mirror.iter().map(|name| format!("Only mirror {name} writes it, until that is promoted.\n"));
    let notes = String::from_iter(mirror.chain(bytes.map(|bytes| format!("One copy takes {}.\n", size(bytes)))));
    let nodes = table(["NODE", "HOLDS"], node_bytes.iter().map(|(node, &bytes)| [node.to_string(), size(bytes)]));
    format!("Topic {}: {shape}\n{notes}\n{settings}\n{nodes}\n{ranges}\n{problems}", topic.name)
}

fn assignment(range: &RangeDescription) -> Option<[String; 3]> {
    let assignment = range.assignment.as_ref()?;
    Some([range.range.to_string(), list(&assignment.nodes), if assignment.moving { "yes" } else { "no" }.to_owned()])
}

fn cleaning(range: &RangeDescription) -> Option<[String; 4]> {
    let cleaning = range.cleaning.as_ref()?;
    let records: Option<u64> = range.segments.iter().map(|segment| segment.records).sum();
    Some([
        range.range.to_string(),
        cleaning.cleaned_to.to_string(),
        or_dash(records),
        or_dash(cleaning.obstacle.as_ref()),
    ])
}

/// The sizes of a range's sealed segments that the object store has, that nodes have, and that only nodes have.
fn tiers(range: &RangeDescription) -> [String; 4] {
    let sum = |counts: fn(&SegmentDescription) -> bool| {
        size(range.segments.iter().filter(|segment| counts(segment)).filter_map(|segment| segment.bytes).sum())
    };
    [range.range.to_string(), sum(|it| it.tiered), sum(|it| !it.replicas.is_empty()), sum(|it| !it.tiered)]
}

fn transaction(range: &RangeDescription) -> Option<[String; 3]> {
    let open = range.oldest_transaction.as_ref()?;
    Some([range.range.to_string(), or_dash(open.id.as_ref()), age(open.age_ms)])
}

fn descent(range: &RangeDescription) -> Option<[String; 5]> {
    let lineage = range.lineage.as_ref()?;
    let state = if range.state == State::Active { "active" } else { "sealed" };
    let [first, last] = lineage.span;
    let numbers = |ranges: &[u32]| or_dash((!ranges.is_empty()).then(|| list(ranges)));
    let span = format!("{first:08x}-{last:08x}");
    Some([range.range.to_string(), state.to_owned(), span, numbers(&lineage.parents), numbers(&lineage.children)])
}
