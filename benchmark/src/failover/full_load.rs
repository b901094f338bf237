//! A cluster that is written to as fast as it allows must not take a busy node for a dead one.

use std::time::Duration;

use anyhow::Result;
use rangelog_client::{Client, TopicOptions};
use tokio::time::sleep;

use crate::{
    Bench,
    cluster::Cluster,
    load::Flood,
    report::{Bound, Figure, Report, Row, Unit},
    topic::Topic,
};

const RANGES: u32 = 12;
/// Records are small enough to saturate the processors, and large enough to keep the disk busy too.
const RECORD_BYTES: usize = 256;
/// The most that the load writes if the free disk space is not known.
const MAX_BYTES: u64 = 16 << 30;
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn run(bench: &Bench, duration: Duration, report: &mut Report) -> Result<()> {
    bench.progress.plan(1);
    bench.progress.step(format!("full load for {duration:?}"));
    let cluster = Cluster::open(bench, 3).await?;
    let client = cluster.client()?;
    let topic = Topic::create(&client, TopicOptions::new().ranges(RANGES), RECORD_BYTES).await?;
    let flood = Flood::bulk(RECORD_BYTES, duration, cluster.room().unwrap_or(MAX_BYTES));

    let before = failovers(&cluster).await;
    let mut upsets = 0;
    let flooded = tokio::select! {
        flooded = flood.run(&cluster, &topic) => flooded?,
        failed = count_upsets(&client, &mut upsets) => return failed,
    };
    let is_short = flooded.elapsed < duration;
    let failovers = failovers(&cluster).await.zip(before).map(|(after, before)| after - before);
    let failovers = Figure::new(Unit::Count, failovers).cut_off(is_short);
    let bytes_per_second = topic.acknowledged() as f64 * RECORD_BYTES as f64 / flooded.elapsed.as_secs_f64();

    let row = Row::default()
        .figure("time", Some(flooded.elapsed))
        .figure("throughput", Figure::new(Unit::BytesPerSecond, bytes_per_second))
        .figure("longest wait", flooded.latency.max())
        .figure("segments failed over", failovers)
        .figure("changes of leader or liveness", upsets)
        .figure("errors", topic.errors());
    report.row("Full load", row);
    report.target("segments failed over at full load", failovers, Bound::AtMost(0.0));
    let upsets = Figure::from(upsets).cut_off(is_short);
    report.target("changes of leader or liveness at full load", upsets, Bound::AtMost(0.0));
    report.no_errors("errors at the client at full load", topic.errors());
    if is_short {
        let limit = Figure::bytes(flood.max_bytes);
        report.note(format!("The full load ended early: at its limit of {limit}, or on errors."));
    }
    topic.first_error().into_iter().for_each(|error| report.note(format!("A record failed: {error}")));
    topic.finish().await
}

/// How many segments have been failed over to a new primary, or `None` if a node's metrics cannot be read.
async fn failovers(cluster: &Cluster) -> Option<f64> {
    cluster.metrics().await.into_iter().map(|metrics| Some(metrics?.sum("rangelog_failovers_total"))).sum()
}

/// Counts the changes in who leads and who is alive. It returns only if it cannot tell.
async fn count_upsets(client: &Client, upsets: &mut u64) -> Result<()> {
    let mut earlier = None;
    loop {
        let status = client.cluster_status().await?;
        let now = (status.leader, Vec::from_iter(status.nodes.iter().map(|node| node.alive)));
        *upsets += u64::from(earlier.replace(now.clone()).is_some_and(|earlier| earlier != now));
        sleep(LOOK_INTERVAL).await;
    }
}
