//! `rangelog transaction`.

use std::time::Duration;

use anyhow::Context;
use clap::{Args, Subcommand};
use rangelog_client::{TransactionDescription, TransactionSummary};
use rangelog_protocol::units::format_duration;
use serde_json::json;

use super::Report;
use crate::commands::text::{age, list, or_dash, printable, table};

#[derive(Subcommand)]
pub(crate) enum TransactionCommand {
    /// List every transactional id, those of Kafka's clients too, with the state of its latest transaction
    #[command(after_help = "Example:\n  rangelog transaction list --json")]
    List(Report),
    /// Show an id's latest transaction, and what it writes to
    #[command(after_help = "Example:\n  rangelog transaction describe billing-1")]
    Describe(OneTransaction),
    /// Abort an id's open transaction, so that readers go on. Its producer is fenced, and must start again
    #[command(after_help = "Example:\n  rangelog transaction abort billing-1")]
    Abort(OneTransaction),
}

#[derive(Args)]
pub(crate) struct OneTransaction {
    /// The transactional id
    id: String,
    #[command(flatten)]
    report: Report,
}

impl TransactionCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List(report) => report.print(&report.target.client()?.list_transactions().await?, |all| listing(all)),
            Self::Describe(OneTransaction { id, report }) => {
                report.print(&report.target.client()?.describe_transaction(&id).await?, description)
            }
            Self::Abort(OneTransaction { id, report }) => {
                let client = report.target.client()?;
                client.abort_transaction(&id).await.with_context(|| format!("cannot abort {id:?}"))?;
                let aborted = json!({ "id": id, "aborted": true });
                report.print(&aborted, |_| format!("The latest transaction of {} is aborted.", printable(&id)))
            }
        }
    }
}

fn listing(transactions: &[TransactionSummary]) -> String {
    let row = |it: &TransactionSummary| {
        let timeout = format_duration(Duration::from_millis(it.timeout_ms.into()));
        [it.id.clone(), it.state.to_string(), or_dash(it.age_ms.map(age)), timeout]
    };
    table(["ID", "STATE", "AGE", "TIMEOUT"], transactions.iter().map(row))
}

fn description(TransactionDescription { summary, topics, groups, .. }: &TransactionDescription) -> String {
    let mut parts = vec![listing(std::slice::from_ref(summary))];
    if !topics.is_empty() {
        parts.push(table(["TOPIC", "PARTITIONS"], topics.iter().map(|it| [it.topic.clone(), list(&it.partitions)])));
    }
    if !groups.is_empty() {
        parts.push(table(["GROUP"], groups.iter().map(|group| [group.clone()])));
    }
    parts.join("\n")
}
