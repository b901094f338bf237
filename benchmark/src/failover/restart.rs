//! How long a node takes to come back after `kill -9`. That should follow its journal's size, not its data's.

use std::time::Duration;

use anyhow::Result;
use rangelog_client::TopicOptions;
use tokio::time::Instant;

use crate::{
    Bench,
    cluster::Cluster,
    load::Flood,
    report::{Bound, Figure, Report, Row},
    timings::Timings,
    topic::Topic,
};

const RANGES: u32 = 6;
const RECORD_BYTES: usize = 1 << 10;
/// How much slower ten times the data may make a restart. This allows for a fuller journal, but not for reading data.
const MAX_GROWTH: f64 = 2.0;

pub(super) async fn run(bench: &Bench, bytes: u64, trials: u32, report: &mut Report) -> Result<()> {
    bench.progress.plan(2 * trials as usize);
    let mut medians = Vec::new();
    for bytes in [bytes, 10 * bytes] {
        let mut ready = Timings::default();
        let mut written = Timings::default();
        for number in 1..=trials {
            bench.progress.step(format!("restart with {}, trial {number}", Figure::bytes(bytes)));
            let (until_ready, until_written) = trial(bench, bytes).await?;
            ready.record(until_ready);
            written.record(until_written);
        }
        let row = Row::default()
            .figure("data", Figure::bytes(bytes))
            .figure("median until ready", ready.p50())
            .figure("median until written", written.p50())
            .figure("worst until written", written.max());
        report.row("Restart of one node after kill -9", row);
        medians.push(Figure::from(written.p50()));
    }
    report.target("restart with ten times the data", medians[1].over(medians[0]), Bound::AtMost(MAX_GROWTH));
    Ok(())
}

/// The time from starting the process until it says that it is ready, and until every range has taken a record.
async fn trial(bench: &Bench, bytes: u64) -> Result<(Duration, Duration)> {
    let mut cluster = Cluster::open(bench, 1).await?;
    let topic = Topic::create(&cluster.client()?, TopicOptions::new().ranges(RANGES), RECORD_BYTES).await?;
    Flood::fill(&cluster, &topic, bytes).await?;
    // The node is killed at once, while its journal still holds records that no segment file has.
    drop(cluster.nodes[0].process.take());

    let began = Instant::now();
    cluster.spawn(0)?;
    cluster.ready().await?;
    let until_ready = began.elapsed();
    topic.sweep(&topic.producer(&cluster.client()?).await?, 1).await?;
    let until_written = began.elapsed();
    topic.expect_no_errors()?;
    topic.verify().await?;
    Ok((until_ready, until_written))
}
