//! `rangelog cluster`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::ensure;
use clap::{ArgGroup, Subcommand};
use rangelog_client::{Client, ClusterStatus, NodeStatus, Recovery, RecoveryReport};
use rangelog_protocol::units::format_duration;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Report, restore::Restore};
use crate::commands::{
    progress,
    text::{counted, list, or_dash, size, table},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
pub(crate) enum ClusterCommand {
    /// Show the nodes, the leader, and whether every segment has all its copies
    #[command(after_help = "A node may be restarted when nothing is under-replicated.\n\n\
                            Example:\n  rangelog cluster status --json")]
    Status(Report),
    /// Move everything off a node, and remove it from the cluster
    #[command(after_help = "Interrupting this command does not stop the move. Run it again to keep watching.\n\n\
                            Example:\n  rangelog cluster decommission 3")]
    Decommission {
        /// The node's --node-id
        node: u32,
        /// Start the move, and do not wait for it
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Go on after a majority of the nodes, or of a range's copies, is gone for good
    #[command(group = ArgGroup::new("named").multiple(true))]
    #[command(after_help = "Nothing changes without --accept-loss.\n\n\
        Examples:\n  \
          rangelog cluster recover                                 which ranges need it?\n  \
          rangelog cluster recover --lost 2,3                      what would be lost?\n  \
          rangelog cluster recover --lost 2,3 --accept-loss\n  \
          rangelog cluster recover --range orders:0 --accept-loss")]
    Recover {
        /// Nodes that will never return, separated by commas
        #[arg(long, value_name = "NODE", value_delimiter = ',', group = "named")]
        lost: Vec<u32>,
        /// A range that has too few sound copies. May be repeated
        #[arg(long, value_name = "TOPIC:N", value_parser = topic_range, group = "named")]
        range: Vec<(String, u32)>,
        /// Go ahead, giving up the records that the report lists
        #[arg(long, requires = "named")]
        accept_loss: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Bring the tiered topics of a lost cluster back from the object store
    #[command(
        after_help = "Start this cluster with the lost one's tier.url. Its objects are copied, and left as they are.\n\n\
        Examples:\n  \
          rangelog cluster restore --list\n  \
          rangelog cluster restore\n  \
          rangelog cluster restore --topic orders --replicas 1"
    )]
    Restore(Restore),
}

fn topic_range(text: &str) -> Result<(String, u32), &'static str> {
    let parsed = text.rsplit_once(':').and_then(|(topic, range)| Some((topic.to_owned(), range.parse().ok()?)));
    parsed.ok_or("write it as TOPIC:N, like orders:0")
}

impl ClusterCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Status(report) => report.print(&report.target.client()?.cluster_status().await?, status),
            Self::Decommission { node, no_wait, report } => {
                let client = report.target.client()?;
                client.decommission(node).await?;
                let text = if no_wait {
                    format!(
                        "Node {node} is leaving. Keep it running until `rangelog cluster status` no longer lists it."
                    )
                } else {
                    watch_leaving(&client, node, report.target.timeout).await?;
                    format!("Node {node} has left the cluster, and may be stopped.")
                };
                report.print(&json!({ "node": node, "left": !no_wait }), |_| text)
            }
            Self::Recover { lost, range, accept_loss, report } => {
                let is_named = !(lost.is_empty() && range.is_empty());
                let recovery = lost.into_iter().fold(Recovery::new().accept_loss(accept_loss), Recovery::lost_node);
                let recovery =
                    range.into_iter().fold(recovery, |recovery, (topic, range)| recovery.range(topic, range));
                report.print(&report.target.client()?.recover(recovery).await?, |done| recovered(done, is_named))
            }
            Self::Restore(restore) => restore.run().await,
        }
    }
}

fn status(status: &ClusterStatus) -> String {
    let leader = match status.leader {
        Some(leader) => format!("leader {leader}"),
        None => "NO LEADER (this view may be out of date)".to_owned(),
    };
    let rows = status.nodes.iter().map(|node| {
        let NodeStatus { id, rack, address, primaries, segments, .. } = node;
        [
            id.to_string(),
            state(node),
            or_dash(rack.as_ref()),
            address.clone(),
            primaries.to_string(),
            segments.to_string(),
            or_dash(node.version.as_ref()),
            or_dash(node.max_format_level),
            size(node.stored_bytes),
            or_dash(node.free_bytes.map(size)),
            or_dash(node.used_bytes.map(size)),
        ]
    });
    let nodes = table(
        [
            "NODE",
            "STATE",
            "RACK",
            "ADDRESS",
            "PRIMARIES",
            "SEGMENTS",
            "VERSION",
            "READS LEVEL",
            "SEALED",
            "FREE",
            "USED",
        ],
        rows,
    );
    let ClusterStatus { cluster_id, under_replicated, format_level, .. } = status;
    format!(
        "Cluster {cluster_id}: {leader}, {under_replicated} under-replicated, format level {format_level}\n\n{nodes}{}",
        moves(&status.nodes)
    )
}

/// What is left of the repairs and the moves, if any are under way.
fn moves(nodes: &[NodeStatus]) -> String {
    let busy = Vec::from_iter(nodes.iter().filter(|node| node.incoming_bytes + node.outgoing_bytes > 0));
    let rows = busy.iter().map(|node| [node.id.to_string(), size(node.incoming_bytes), size(node.outgoing_bytes)]);
    let left = size(nodes.iter().map(|node| node.incoming_bytes).sum());
    let text =
        format!("\n{left} of segments are yet to be copied.\n\n{}", table(["NODE", "TO FETCH", "TO GIVE UP"], rows));
    if busy.is_empty() { String::new() } else { text }
}

fn state(node: &NodeStatus) -> String {
    let states =
        [(node.alive, "alive"), (!node.alive, "dead"), (node.leaving, "leaving"), (node.disk_full, "disk full")];
    let states = states.into_iter().filter_map(|(holds, word)| holds.then_some(word.to_owned()));
    Vec::from_iter(states.chain(node.clock_skew_ms.map(wrong_clock))).join(", ")
}

/// The skew is rounded to its largest unit, since it is measured no better than to a round trip.
fn wrong_clock(skew_ms: i64) -> String {
    let size_ms = skew_ms.unsigned_abs();
    let unit_ms = [86_400_000, 3_600_000, 60_000].into_iter().find(|&unit| size_ms >= unit).unwrap_or(1_000);
    let rounded = Duration::from_millis((size_ms + unit_ms / 2) / unit_ms * unit_ms);
    format!("clock {} {}", format_duration(rounded), if skew_ms < 0 { "behind" } else { "ahead" })
}

/// Shows what is left on `node` until it is no longer a member.
async fn watch_leaving(client: &Client, node: u32, timeout: Duration) -> anyhow::Result<()> {
    let bar = progress::of_count(0, "segments moved");
    let mut shown = None;
    let mut shown_at = Instant::now();
    let mut most = 0;
    while let Some(leaving) = client.cluster_status().await?.nodes.into_iter().find(|member| member.id == node) {
        let left = counted(leaving.segments, "segment");
        if shown.replace(leaving.segments) != Some(leaving.segments) {
            shown_at = Instant::now();
            most = most.max(leaving.segments);
            bar.set_length(most);
            bar.set_position(most - leaving.segments);
            if !io::stderr().is_terminal() {
                _ = writeln!(io::stderr(), "node {node} has {left} left");
            }
        }
        ensure!(
            shown_at.elapsed() < timeout,
            "node {node} has had {left} left for {}, and is still leaving; check with `rangelog cluster status` that \
             the other nodes are alive and have room, or watch on with a longer --timeout; if it is dead and has the \
             only copy of something, start it, or give that up with `rangelog cluster recover`",
            format_duration(timeout)
        );
        sleep(PROGRESS_INTERVAL).await;
    }
    Ok(())
}

fn recovered(report: &RecoveryReport, is_named: bool) -> String {
    let mut text = format!("Surviving nodes: {}\n", list(&report.survivors));
    if report.majority_lost {
        text += "A majority of the voters is gone, so the latest changes to topics may be lost.\n";
    }
    if report.losses.is_empty() {
        text += "No range is known to lose records.\n";
    } else {
        let rows = report.losses.iter().map(|loss| {
            let end = loss.end.map_or_else(|| "unknown".to_owned(), |end| end.to_string());
            [loss.topic.clone(), loss.range.to_string(), loss.start.to_string(), end]
        });
        let losses = table(["TOPIC", "RANGE", "FROM", "UNTIL"], rows);
        text += &format!("Acknowledged records may be lost here:\n\n{losses}\n");
    }
    text + match (report.applied, is_named) {
        (true, _) => "The cluster has been recovered.",
        (false, true) => "Nothing has been changed. To go ahead, run this again with --accept-loss.",
        (false, false) => "Nothing has been changed. To recover, name what is gone with --lost or --range.",
    }
}
