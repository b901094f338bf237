//! `rangelog cluster restore`.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use clap::Args;
use rangelog_client::{RestorableTopic, Restorables, RestoreOptions, RestoredTopic};
use rangelog_protocol::ErrorKind;
use serde::Serialize;

use super::Report;
use crate::commands::text::{counted, or_dash, size, table};

#[derive(Args)]
pub(crate) struct Restore {
    /// The id of the lost cluster, if the store has the topics of several
    #[arg(long, value_name = "CLUSTER_ID")]
    from: Option<String>,
    /// Restore only this topic. May be repeated
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// Give the topics this many replicas, and not as many as they had
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Leave out the segments whose objects are missing, and list them
    #[arg(long)]
    accept_loss: bool,
    /// Only list what could be restored
    #[arg(long, conflicts_with_all = ["from", "topic", "replicas", "accept_loss"])]
    list: bool,
    #[command(flatten)]
    report: Report,
}

#[derive(Default, Serialize)]
struct Outcome {
    topics: Vec<RestoredTopic>,
    problems: Vec<String>,
}

impl Restore {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let found = client.list_restorable().await?;
        if self.list {
            return self.report.print(&found, listing);
        }
        let options = RestoreOptions::new().replicas(self.replicas).accept_loss(self.accept_loss);
        let mut outcome = Outcome { problems: found.problems.clone(), ..Outcome::default() };
        for topic in self.choose(&found)? {
            match client.restore_topic(topic, options).await {
                Ok(restored) => outcome.topics.push(restored),
                // A producer may have made it, and then the operator must not take the restore for complete.
                Err(error) if error.kind() == ErrorKind::TopicExists => outcome.problems.push(format!(
                    "topic {} is here already and was left alone; unless an earlier restore made it, delete it first",
                    topic.name
                )),
                Err(error) => outcome.problems.push(format!("topic {} was not restored: {error}", topic.name)),
            }
        }
        self.report.print(&outcome, summary)?;
        ensure!(outcome.problems.is_empty(), "{}", outcome.problems.join("; "));
        Ok(())
    }

    fn choose<'a>(&self, found: &'a Restorables) -> anyhow::Result<Vec<&'a RestorableTopic>> {
        let is_named = |topic: &&RestorableTopic| {
            self.from.as_ref().is_none_or(|from| from.trim().eq_ignore_ascii_case(&topic.cluster_id))
                && (self.topic.is_empty() || self.topic.contains(&topic.name))
        };
        let chosen = Vec::from_iter(found.topics.iter().filter(is_named));
        let clusters = BTreeSet::from_iter(chosen.iter().map(|topic| topic.cluster_id.as_str()));
        let absent = self.topic.iter().find(|&name| chosen.iter().all(|topic| topic.name != *name));
        if found.topics.is_empty() {
            let hint =
                "the object store has no tiered topic of another cluster; start this one with the lost one's tier.url";
            bail!(
                "{}",
                [hint].into_iter().chain(found.problems.iter().map(String::as_str)).collect::<Vec<_>>().join("; ")
            );
        } else if let Some(name) = absent {
            bail!("the object store has no topic {name:?} to restore; --list shows those that it has");
        } else if chosen.is_empty() {
            bail!("the object store has no topic of that cluster; --list shows the clusters that it has");
        } else if clusters.len() > 1 {
            let clusters = Vec::from_iter(clusters).join(", ");
            bail!("the object store has topics of the clusters {clusters}; see --list, and name one with --from");
        }
        Ok(chosen)
    }
}

fn listing(found: &Restorables) -> String {
    let rows = found.topics.iter().map(|topic| {
        let written = std::time::UNIX_EPOCH + std::time::Duration::from_millis(topic.written_ms.max(0) as u64);
        [
            topic.cluster_id.clone(),
            topic.name.clone(),
            size(topic.bytes),
            humantime::format_rfc3339_seconds(written).to_string(),
        ]
    });
    table(["CLUSTER", "TOPIC", "SIZE", "AS OF"], rows) + &found.problems.join("\n")
}

fn summary(outcome: &Outcome) -> String {
    let mut text = format!("Restored {}.", counted(outcome.topics.len() as u32, "topic"));
    if !outcome.topics.is_empty() {
        let ranges = outcome.topics.iter().flat_map(|topic| topic.ranges.iter().map(move |range| (topic, range)));
        let rows = ranges
            .map(|(topic, it)| [topic.name.clone(), it.range.to_string(), it.start.to_string(), it.end.to_string()]);
        text += &format!(" Each range goes on at its END.\n\n{}", table(["TOPIC", "RANGE", "START", "END"], rows));
    }
    let losses = outcome.topics.iter().flat_map(|topic| &topic.losses);
    let losses = Vec::from_iter(
        losses.map(|it| [it.topic.clone(), it.range.to_string(), it.start.to_string(), or_dash(it.end)]),
    );
    if !losses.is_empty() {
        text += &format!("\nThese records are lost:\n\n{}", table(["TOPIC", "RANGE", "FROM", "UNTIL"], losses));
    }
    text
}
