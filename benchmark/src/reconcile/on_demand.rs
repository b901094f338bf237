//! What a probe on demand adds to a read.
//!
//! Two reads of one record take turns, through a node that is not the range's primary. One has no room for more, so
//! it stops below the horizon. The other goes on to ask whether that was the end, which takes a confirmed probe and a
//! look at the newest metadata.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rangelog_client::TopicOptions;
use rangelog_protocol::api::{ReadRequest, read_request::From};
use tokio::time::Instant;

use super::{
    Primaries,
    trial::{RECORD_BYTES, SLOWNESS},
};
use crate::{
    Bench,
    cluster::Cluster,
    report::{Figure, Report, Row, Unit},
    timings::Timings,
    topic::Topic,
};

const RANGES: u32 = 16;

pub(super) async fn run(bench: &Bench, duration: Duration, report: &mut Report) -> Result<()> {
    bench.progress.plan(if bench.is_remote() { 1 } else { 2 });
    bench.progress.step("a probe on demand".to_owned());
    measure(&Cluster::open(bench, 3).await?, Primaries::Healthy, duration, report).await?;
    if !bench.is_remote() {
        bench.progress.step("a probe on demand, 5 ms slow".to_owned());
        let cluster = Cluster::lay_out(bench, 3, true, &[])?.start().await?;
        cluster.proxies.slow_down(SLOWNESS);
        measure(&cluster, Primaries::Slow, duration, report).await?;
    }
    Ok(())
}

async fn measure(cluster: &Cluster, primaries: Primaries, duration: Duration, report: &mut Report) -> Result<()> {
    let client = cluster.client()?;
    let topic = Topic::create(&client, TopicOptions::new().ranges(RANGES), RECORD_BYTES).await?;
    topic.sweep(&topic.producer(&client).await?, 1).await?;
    topic.expect_no_errors()?;

    let frontend = cluster.nodes.last().context("there is no node")?;
    let routes = frontend.routes(topic.name()).await?;
    let mut api = frontend.api().await?;
    let Some(range) = routes.first_remote_range() else {
        report.note("A probe on demand was not measured: the node leads every range, so it has no one to ask.");
        return topic.finish().await;
    };
    let mut read = async |to_the_end: bool| {
        let topic = topic.name().to_owned();
        let max_bytes = if to_the_end { 1 << 20 } else { 1 };
        let request =
            ReadRequest { topic, from: Some(From::Offset(0)), range: Some(range), max_bytes, ..Default::default() };
        let began = Instant::now();
        let page = api.read_batches(request).await?.into_inner();
        let elapsed = began.elapsed();
        ensure!(page.at_end == to_the_end && page.ranges.len() == 1, "a read did not stop where it was meant to");
        Ok(elapsed)
    };
    // A first read, which is not timed, brings the horizon up to the record.
    read(true).await?;
    let mut below = Timings::default();
    let mut probing = Timings::default();
    let began = Instant::now();
    while began.elapsed() < duration {
        below.record(read(false).await?);
        probing.record(read(true).await?);
    }

    let added = probing.p50().zip(below.p50()).map(|(probing, below)| probing.as_secs_f64() - below.as_secs_f64());
    let row = Row::default()
        .text("primaries", primaries.name())
        .figure("below the horizon p50", below.p50())
        .figure("below the horizon p99", below.p99())
        .figure("to the end p50", probing.p50())
        .figure("to the end p99", probing.p99())
        .figure("added p50", Figure::new(Unit::Seconds, added));
    report.row("A read, without and with a probe on demand", row);
    topic.finish().await
}
