//! The peak memory of nodes with many ranges, each of which has been written to and read.

use anyhow::Result;
use rangelog_client::TopicOptions;

use crate::{
    Bench,
    cluster::Cluster,
    report::{Bound, Figure, Report, Row},
    topic::Topic,
};

/// How many records each range gets. At 10,000 ranges that overflows the journal, so every range comes to have a file.
const ROUNDS: u32 = 16;
const RECORD_BYTES: usize = 1 << 10;
const MAX_BYTES: u64 = 200 << 20;

pub(super) async fn run(bench: &Bench, ranges: u32, report: &mut Report) -> Result<()> {
    bench.progress.plan(2);
    for size in [1, 3] {
        bench.progress.step(format!("memory of a {size}-node cluster with {ranges} ranges"));
        let cluster = Cluster::open(bench, size).await?;
        let peaks = || Vec::from_iter(cluster.usage().into_iter().map(|usage| Some(usage?.peak_resident_bytes)));
        let empty = peaks();
        let client = cluster.client()?;
        let topic = Topic::create(&client, TopicOptions::new().ranges(ranges), RECORD_BYTES).await?;
        cluster.settle().await;

        let created = peaks();
        let producer = topic.producer(&client).await?;
        for _ in 0..ROUNDS {
            topic.sweep(&producer, 1).await?;
        }
        topic.expect_no_errors()?;
        for node in &cluster.nodes {
            topic.verify_with([node.client()?.reader(topic.name())]).await?;
        }
        cluster.settle().await;

        let used = peaks();
        let row = Row::default()
            .figure("nodes", size)
            .figure("ranges", ranges)
            .figures("empty", empty.into_iter().map(Figure::bytes))
            .figures("created", created.into_iter().map(Figure::bytes))
            .figures("written and read", used.iter().copied().map(Figure::bytes));
        report.row("Peak memory of each node", row);
        if ranges == super::MANY {
            let highest = Figure::bytes(used.into_iter().max().flatten());
            let what = format!("10,000 ranges: memory of a node in a cluster of {size}");
            report.target(what, highest, Bound::AtMost(MAX_BYTES as f64));
        }
    }
    Ok(())
}
