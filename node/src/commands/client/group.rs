//! `rangelog group`.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, ErrorKind, GroupDescription, GroupReset, GroupSummary, ResetRange, ResetTo};
use serde::Serialize;
use serde_json::json;

use super::{Report, setting, start};
use crate::commands::text::{age, counted, or_dash, printable, table};

const GROUPS_AT_ONCE: usize = 32;

const SETTINGS: &str = "\
Settings of a share group, with their defaults:
  share.key.ordered=false            whether a key's records are delivered in order, one at a time
  share.dead.letter=false            whether a record that is given up on is copied to TOPIC.dead-letter
  share.auto.offset.reset=latest     where a topic is begun; or earliest, or by_duration:PT2H
  share.delivery.count.limit=5       how often a record is delivered at most
  share.record.lock.duration.ms=30s  how long a member has a record to itself

Kafka's other settings of share groups and consumer groups are taken too.";

#[derive(Subcommand)]
pub(crate) enum GroupCommand {
    /// List every group with its lag: native ones, those of Kafka's clients, and queues
    #[command(after_help = "Example:\n  rangelog group list --json")]
    List {
        /// Leave out the lag, which takes a request for each group
        #[arg(long)]
        no_lag: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Show a group's members, and its position and lag in each range
    #[command(after_help = "Example:\n  rangelog group describe billing")]
    Describe(OneGroup),
    /// Change a group's settings. It need not exist yet
    #[command(after_help = format!("{SETTINGS}\n\nExample:\n  rangelog group alter mailers --set share.key.ordered=true"))]
    Alter {
        /// The group
        group: String,
        /// A setting. May be repeated. An empty value brings back the default
        #[arg(long, value_name = "KEY=VALUE", value_parser = setting, required = true)]
        set: Vec<(String, String)>,
        #[command(flatten)]
        report: Report,
    },
    /// Move the positions of a group that has no members
    #[command(after_help = "Examples:
  rangelog group reset billing --topic orders --to 2h --dry-run
  rangelog group reset billing --topic orders --range 3 --to 1000")]
    Reset {
        /// The group
        group: String,
        /// The topic
        #[arg(long)]
        topic: String,
        /// Only this range
        #[arg(long, value_name = "N")]
        range: Option<u32>,
        /// Where to. A time is written 2026-01-31T09:00:00Z, 2026-01-31 or 15m (ago); a plain number is an offset
        #[arg(long, value_name = "start|end|TIME|OFFSET", value_parser = start::to)]
        to: ResetTo,
        /// Only show what would be done. The group may have members
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Delete a group that has no members, with its positions
    #[command(after_help = "Example:\n  rangelog group delete billing")]
    Delete(OneGroup),
}

#[derive(Args)]
pub(crate) struct OneGroup {
    /// The group
    group: String,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    summary: GroupSummary,
    lag: Option<u64>,
    lag_ms: Option<u64>,
}

impl GroupCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List { no_lag, report } => {
                report.print(&list(&report.target.client()?, no_lag).await?, |groups| listing(groups))
            }
            Self::Describe(OneGroup { group, report }) => {
                report.print(&report.target.client()?.describe_group(&group).await?, description)
            }
            Self::Alter { group, set, report } => {
                let settings = report.target.client()?.alter_group(&group, set).await?;
                report.print(&json!({ "group": group, "settings": settings }), |_| {
                    format!("Altered group {}.\n\n{}", printable(&group), settings_table(&settings))
                })
            }
            Self::Reset { group, topic, range, to, dry_run, report } => {
                let reset = range.into_iter().fold(GroupReset::new(&group, &topic, to), GroupReset::range);
                let ranges = report.target.client()?.reset_group(reset.dry_run(dry_run)).await?;
                let done = json!({ "group": group, "topic": topic, "dry_run": dry_run, "ranges": ranges });
                let note = if dry_run { "\nThis was a dry run, and changed nothing." } else { "" };
                report.print(&done, |_| moves(&ranges) + note)
            }
            Self::Delete(OneGroup { group, report }) => {
                report.target.client()?.delete_group(&group).await?;
                let deleted = json!({ "group": group, "deleted": true });
                report.print(&deleted, |_| format!("Deleted group {}.", printable(&group)))
            }
        }
    }
}

async fn list(client: &Client, no_lag: bool) -> rangelog_client::Result<Vec<Listed>> {
    let listed = stream::iter(client.list_groups().await?).map(async |summary| {
        let described = if no_lag { None } else { Some(client.describe_group(&summary.group).await) };
        let (lag, lag_ms) = match described.transpose() {
            Ok(group) => group.map_or((None, None), |group| (group.lag(), group.lag_ms())),
            // A group may have been deleted since, and the right to list one is not the right to describe it.
            Err(error) if matches!(error.kind(), ErrorKind::UnknownGroup | ErrorKind::PermissionDenied) => (None, None),
            Err(error) => return Err(error),
        };
        Ok(Listed { summary, lag, lag_ms })
    });
    listed.buffered(GROUPS_AT_ONCE).try_collect().await
}

fn listing(groups: &[Listed]) -> String {
    let row = |Listed { summary, lag, lag_ms }: &Listed| {
        [
            summary.group.clone(),
            summary.kind.to_string(),
            summary.members.to_string(),
            or_dash(*lag),
            or_dash(lag_ms.map(age)),
        ]
    };
    table(["GROUP", "KIND", "MEMBERS", "LAG", "BEHIND"], groups.iter().map(row))
}

fn description(group: &GroupDescription) -> String {
    let ranges = group.ranges.iter().map(|range| {
        [
            range.topic.clone(),
            range.range.to_string(),
            or_dash(range.committed),
            or_dash(range.end),
            or_dash(range.lag),
            or_dash(range.member.as_ref()),
            or_dash(range.host.as_ref()),
            or_dash(range.lag_ms.map(age)),
        ]
    });
    let ranges = table(["TOPIC", "RANGE", "COMMITTED", "END", "LAG", "MEMBER", "HOST", "BEHIND"], ranges);
    let members = counted(group.members.len() as u64, "member");
    let lag = or_dash(group.lag());
    let skipped =
        if group.skipped > 0 { format!(", {} skipped", counted(group.skipped, "record")) } else { String::new() };
    let settings = if group.settings.is_empty() { String::new() } else { settings_table(&group.settings) + "\n" };
    format!("Group {}: {}, {members}, lag {lag}{skipped}\n\n{settings}{ranges}", printable(&group.group), group.kind)
}

fn settings_table(settings: &BTreeMap<String, String>) -> String {
    table(["SETTING", "VALUE"], settings.clone().into_iter().map(Into::into))
}

fn moves(ranges: &[ResetRange]) -> String {
    let row = |it: &ResetRange| [it.range.to_string(), or_dash(it.before), it.after.to_string()];
    table(["RANGE", "BEFORE", "AFTER"], ranges.iter().map(row))
}
