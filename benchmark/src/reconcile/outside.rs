//! The reconcile cycle of a node that someone else runs, as far as its `/metrics` show it.

use std::time::Duration;

use anyhow::{Result, ensure};
use rangelog_client::TopicOptions;
use tokio::time::{Instant, sleep};

use super::trial::{PRODUCE_RATE, RECORD_BYTES};
use crate::{
    Bench,
    cluster::{Cluster, Metrics, Node},
    load::{Paced, Schedule},
    report::{Figure, Report, Row, Unit},
    topic::Topic,
};

const POLL: Duration = Duration::from_millis(200);
const CYCLE_PATIENCE: Duration = Duration::from_secs(600);

pub(super) async fn run(bench: &Bench, sizes: &[u32], duration: Duration, report: &mut Report) -> Result<()> {
    bench.progress.plan(sizes.len());
    let cluster = Cluster::open(bench, 3).await?;
    let client = cluster.client()?;
    let frontend = &cluster.nodes[0];
    for &ranges in sizes {
        bench.progress.step(format!("{ranges} ranges"));
        client.cluster_status().await?;
        frontend.metrics().await?;
        let topic = Topic::create(&client, TopicOptions::new().ranges(ranges), RECORD_BYTES).await?;
        topic.sweep(&topic.producer(&client).await?, 1).await?;
        let routes = frontend.routes(topic.name()).await?;
        let range = routes.first_remote_range().unwrap_or_default();
        let producer = topic.producer(&frontend.client()?).await?;

        // From the end of one cycle to the end of another, so that only whole cycles over the new ranges count.
        let before = end_of_cycle(frontend, routes.node).await?;
        let load = Paced::start(&topic, producer, vec![range], Schedule::from_now(PRODUCE_RATE));
        sleep(duration).await;
        let seen = end_of_cycle(frontend, routes.node).await?.since(&before);
        let waits = load.stop().await?;
        topic.expect_no_errors()?;

        let seconds = |seconds: Option<f64>| Figure::new(Unit::Seconds, seconds);
        let row = Row::default()
            .figure("ranges", ranges)
            .figure("mean pass", seconds(seen.mean("rangelog_reconcile_pass_seconds")))
            .figure("mean cycle", seconds(seen.mean("rangelog_reconcile_cycle_seconds")))
            .figure("mean probing per cycle", seconds(seen.mean("rangelog_reconcile_cycle_probing_seconds")))
            .figure("mailbox p99 at most", seconds(seen.quantile_bound("rangelog_broker_mailbox_delay_seconds", 0.99)))
            .figure("produce p99", waits.since_due.p99());
        report.row("Reconcile, from the first node's metrics", row);
        topic.finish().await?;
    }
    report.note("The node runs at its own reconcile.interval, and its cycles cover the cluster's other topics too.");
    Ok(())
}

/// The node's metrics, just after its next cycle has ended.
async fn end_of_cycle(node: &Node, id: u32) -> Result<Metrics> {
    let began = Instant::now();
    let mut first = None;
    loop {
        let metrics = node.metrics().await?.of_node(id);
        let cycles = metrics.sum("rangelog_reconcile_cycle_seconds_count");
        if cycles > *first.get_or_insert(cycles) {
            return Ok(metrics);
        }
        ensure!(began.elapsed() < CYCLE_PATIENCE, "no reconcile cycle ended in {CYCLE_PATIENCE:?} at {}", node.http);
        sleep(POLL).await;
    }
}
