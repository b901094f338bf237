//! `elastic`: how the number of ranges follows the load, and what one split costs the writes around it.

mod chart;
mod partitions;
mod ramp;
mod splits;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;

pub use self::partitions::Partitions;
use crate::{Bench, cluster::Cluster, load::Schedule, report::Report, topic::Topic, up_to};

const RECORD_BYTES: usize = 1024;

#[derive(Args)]
pub struct Elastic {
    /// The highest load of the ramp, in bytes a second. A range splits at a sixth of it
    #[arg(long, value_name = "SIZE", default_value = "24MiB", value_parser = crate::data_size)]
    peak: u64,
    /// How long each of the ramp's loads lasts
    #[arg(long, default_value = "5s", value_parser = crate::duration)]
    step: Duration,
    /// How many splits to time
    #[arg(long, default_value = "20", value_parser = up_to(1000))]
    splits: u32,
    /// How often that is done
    #[arg(long, default_value = "5", value_parser = up_to(100))]
    repeats: u32,
    /// Draw the ramp in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

impl Elastic {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        bench.progress.plan(2);
        bench.progress.step("splits by hand".to_owned());
        splits::measure(&Cluster::open(bench, 3).await?, self.splits, self.repeats, report).await?;
        bench.progress.step("the ramp".to_owned());
        let samples = ramp::measure(&Cluster::open(bench, 3).await?, self.peak, self.step, report).await?;
        let draw = |path: &PathBuf| {
            std::fs::write(path, chart::draw(&samples)).with_context(|| format!("cannot write {}", path.display()))
        };
        self.svg.as_ref().map_or(Ok(()), draw)
    }
}

/// Records that were sent together.
struct Write {
    first_id: u64,
    records: u32,
    due: Instant,
    answered: Instant,
}

/// Sends keyed records on a schedule, whatever became of the earlier ones, until `records` gives no number for a tick.
async fn offer(
    cluster: &Cluster,
    topic: &Topic,
    per_second: u32,
    mut records: impl FnMut(Instant) -> Option<u32>,
) -> Result<Vec<Write>> {
    let producer = topic.producer(&cluster.client()?).await?;
    // The first record pays for the connections, so it is not timed.
    topic.send(&producer, None, 1).await?.await;
    let mut ticks = Schedule::from_now(per_second).ticks();
    let mut unanswered = FuturesUnordered::new();
    let mut writes = Vec::new();
    loop {
        tokio::select! {
            biased;
            Some(write) = unanswered.next() => writes.push(write),
            Some(due) = ticks.recv() => {
                let Some(records) = records(due) else { break };
                let first_id = topic.sent();
                let answer = topic.send(&producer, None, records).await?;
                unanswered.push(async move { Write { first_id, records, due, answered: answer.await } });
            }
        }
    }
    writes.extend(unanswered.collect::<Vec<_>>().await);
    topic.expect_no_errors().map(|()| writes)
}
