//! `rangelog topic`.

use clap::{ArgGroup, Args, Subcommand};
use rangelog_client::{Topic, TopicDescription, TopicOptions};
use serde_json::json;

use super::output::{Report, counted, list, or_dash, table};

const SETTINGS: &str = "\
Settings, with their defaults:
  retention.ms=7d         how long records are kept; -1 for ever
  retention.bytes=-1      how much each range keeps; -1 for no limit
  segment.ms=6h           a segment rolls at this age
  segment.bytes=256MiB    a segment rolls at this size
  max.message.bytes=8MiB  the largest batch of records";

#[derive(Subcommand)]
pub(crate) enum TopicCommand {
    /// Create a topic
    #[command(after_help = format!("{SETTINGS}\n\nExample:\n  rangelog topic create orders --ranges 6 --set retention.ms=30d"))]
    Create {
        /// 1 to 249 ASCII letters, digits, '.', '_' or '-'
        name: String,
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        report: Report,
    },
    /// List every topic
    List(Report),
    /// Show a topic's settings and ranges. With --json, its segments too
    #[command(after_help = "Example:\n  rangelog topic describe orders --json")]
    Describe {
        /// The topic
        name: String,
        #[command(flatten)]
        report: Report,
    },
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
    /// Delete a topic and its records for good
    Delete {
        /// The topic
        name: String,
        #[command(flatten)]
        report: Report,
    },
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

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE, like retention.ms=7d")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

impl TopicCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Create { name, options, report } => {
                let topic = report.target.client()?.create_topic(&name, options.into()).await?;
                report.print(&topic, |topic| format!("Created topic {name}: {}.", shape(topic.ranges, topic.replicas)))
            }
            Self::List(report) => report.print(&report.target.client()?.list_topics().await?, |topics| listing(topics)),
            Self::Describe { name, report } => {
                report.print(&report.target.client()?.describe_topic(&name).await?, description)
            }
            Self::Alter { name, options, report } => {
                let topic = report.target.client()?.alter_topic(&name, options.into()).await?;
                report.print(&topic, |topic| format!("Altered topic {name}: {}.", shape(topic.ranges, topic.replicas)))
            }
            Self::Trim { name, range, before, report } => {
                let start = report.target.client()?.advance_start(&name, range, before).await?;
                let trimmed = json!({ "name": name, "range": range, "start": start });
                report.print(&trimmed, |_| format!("Range {range} of topic {name} starts at offset {start}."))
            }
            Self::Delete { name, report } => {
                report.target.client()?.delete_topic(&name).await?;
                report.print(&json!({ "name": name, "deleted": true }), |_| format!("Deleted topic {name}."))
            }
        }
    }
}

fn shape(ranges: u32, replicas: u32) -> String {
    format!("{}, {}", counted(ranges, "range"), counted(replicas, "replica"))
}

fn listing(topics: &[Topic]) -> String {
    let row = |topic: &Topic| [topic.name.clone(), topic.ranges.to_string(), topic.replicas.to_string()];
    table(["TOPIC", "RANGES", "REPLICAS"], topics.iter().map(row))
}

fn description(topic: &TopicDescription) -> String {
    let settings = table(["SETTING", "VALUE"], topic.settings.clone().into_iter().map(Into::into));
    let ranges = topic.ranges.iter().map(|range| {
        [
            range.range.to_string(),
            or_dash(range.primary),
            or_dash(range.segments.last().map(|newest| list(&newest.replicas))),
            range.start.to_string(),
            or_dash(range.end),
            range.segments.len().to_string(),
        ]
    });
    let ranges = table(["RANGE", "PRIMARY", "REPLICAS", "START", "END", "SEGMENTS"], ranges);
    let problems: String =
        topic.ranges.iter().filter_map(|range| Some(format!("{}\n", range.error.as_ref()?))).collect();
    let shape = shape(topic.ranges.len() as u32, topic.replicas);
    format!("Topic {}: {shape}\n\n{settings}\n{ranges}\n{problems}", topic.name)
}
