//! `rangelog mirror`.

mod properties;
mod stores;

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use futures::future::try_join_all;
use rangelog_client::{MirrorOptions, MirrorPlan, MirrorStatus, MirrorTopic};
use serde_json::json;

use self::properties::Properties;
use super::Report;
use crate::commands::text::{counted, or_dash, printable, table};

#[derive(Subcommand)]
pub(crate) enum MirrorCommand {
    /// Begin copying. A mirror that exists goes on from where it is, with these addresses, topics and login
    #[command(after_help = "The nodes do the copying, so they must reach every broker of the source.

Examples:
  rangelog mirror start old --from kafka1:9092,kafka2:9092 --dry-run
  rangelog mirror start old --from kafka1:9093 --topic orders --client-config client.properties")]
    Start(Start),
    /// Show how far a mirror is behind its source, or list all mirrors
    #[command(after_help = "Example:\n  rangelog mirror status old --json")]
    Status {
        /// The mirror
        name: Option<String>,
        #[command(flatten)]
        report: Report,
    },
    /// Make a mirror's topics writable. Stop their producers and consumers at the source first
    #[command(after_help = "Examples:
  rangelog mirror promote old
  rangelog mirror promote old --accept-loss    when the source is gone")]
    Promote {
        /// The mirror
        name: String,
        /// Go ahead with whatever has been copied, without checking that the source has no more
        #[arg(long)]
        accept_loss: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Stop copying. The topics take no records until the mirror is promoted. One that was promoted is forgotten
    #[command(after_help = "Example:\n  rangelog mirror stop old")]
    Stop {
        /// The mirror
        name: String,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(Args)]
pub(crate) struct Start {
    /// A name for the mirror
    name: String,
    /// Some brokers of the source, separated by commas. Of a Rangelog cluster, name the addresses for Kafka's clients
    #[arg(long, required = true, value_name = "HOST:PORT", value_delimiter = ',', value_parser = super::address)]
    from: Vec<String>,
    /// Only this topic. May be repeated. Without it, all are copied, and so are those that the source gains
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// A Kafka client's .properties, for TLS and SASL. The cluster keeps the login until the mirror is promoted
    #[arg(long, value_name = "FILE")]
    client_config: Option<PathBuf>,
    /// Only say what would be copied, and what would not
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    report: Report,
}

impl MirrorCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Start(start) => start.run().await,
            Self::Status { name: Some(name), report } => {
                report.print(&report.target.client()?.mirror_status(&name).await?, description)
            }
            Self::Status { name: None, report } => {
                let client = report.target.client()?;
                let names = client.list_mirrors().await?;
                report.print(&try_join_all(names.iter().map(|name| client.mirror_status(name))).await?, |all| {
                    listing(all)
                })
            }
            Self::Promote { name, accept_loss, report } => {
                let status = report.target.client()?.promote_mirror(&name, accept_loss).await?;
                let topics = counted(status.topics.len() as u64, "topic");
                report.print(&status, |_| {
                    format!("Promoted mirror {name}, with {topics}. Applications may move here now.")
                })
            }
            Self::Stop { name, report } => {
                report.target.client()?.stop_mirror(&name).await?;
                report.print(&json!({ "name": name, "stopped": true }), |_| format!("Stopped mirror {name}."))
            }
        }
    }
}

impl Start {
    async fn run(self) -> anyhow::Result<()> {
        let Self { name, from, topic, client_config, dry_run, report } = self;
        let options = MirrorOptions::new(from.iter().map(|address| address.trim())).dry_run(dry_run);
        let mut options = topic.into_iter().fold(options, MirrorOptions::topic);
        if let Some(path) = client_config {
            let secured = Properties::read(&path).and_then(|properties| properties.secure(options));
            options = secured.with_context(|| format!("cannot use {path:?}"))?;
        }
        let MirrorPlan { topics, not_honoured, .. } = report.target.client()?.start_mirror(&name, options).await?;
        let started = json!({ "name": name, "dry_run": dry_run, "topics": topics, "not_honoured": not_honoured });
        report.print(&started, |_| {
            let lines = String::from_iter(not_honoured.iter().map(|line| format!("  {}\n", printable(line))));
            let unlike = if lines.is_empty() { lines } else { format!("Not carried over from the source:\n{lines}\n") };
            let count = counted(topics.len() as u64, "topic");
            match dry_run {
                true => format!(
                    "{unlike}Mirror {name} would copy {count}: {}\nThis was a dry run, and changed nothing.",
                    topics.join(", ")
                ),
                false => {
                    format!("{unlike}Mirror {name} copies {count}. `rangelog mirror status {name}` shows its lag.")
                }
            }
        })
    }
}

fn listing(mirrors: &[MirrorStatus]) -> String {
    let row = |it: &MirrorStatus| {
        [it.name.clone(), it.state.to_string(), it.topics.len().to_string(), or_dash(it.lag), it.from.join(",")]
    };
    table(["MIRROR", "STATE", "TOPICS", "LAG", "FROM"], mirrors.iter().map(row))
}

fn description(MirrorStatus { name, state, from, lag, topics, problems, .. }: &MirrorStatus) -> String {
    let row =
        |it: &MirrorTopic| [it.name.clone(), it.partitions.to_string(), or_dash(it.lag), or_dash(it.error.as_ref())];
    let topics = table(["TOPIC", "PARTITIONS", "LAG", "ERROR"], topics.iter().map(row));
    let problems =
        String::from_iter(problems.iter().map(|problem| format!("Being tried again: {}\n", printable(problem))));
    format!("Mirror {name} of {}: {state}, lag {}\n\n{topics}\n{problems}", printable(&from.join(",")), or_dash(*lag))
}
