//! `latency`: how long one record takes to be acknowledged, and to reach a reader that waits on another node.
//!
//! Records leave on a fixed schedule, whatever became of the earlier ones, and are timed from when they were due. A
//! stall therefore counts against every record that it held up, and not only against the one that met it.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use rangelog_client::{Reader, TopicOptions};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Bench,
    cluster::Cluster,
    load::{Paced, Schedule},
    report::{Figure, Report, Row, Unit},
    timings::Timings,
    topic::Topic,
    up_to,
};

/// How long the reader has to catch up once the last record has been acknowledged.
const READER_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Latency {
    /// The sizes of the clusters to start
    #[arg(long, value_delimiter = ',', default_value = "1,3", value_parser = up_to(9), conflicts_with = "server")]
    nodes: Vec<u32>,
    /// Records per second
    #[arg(long, value_delimiter = ',', default_value = "200,2000,20000", value_parser = up_to(1_000_000))]
    rates: Vec<u32>,
    /// How long each rate is kept up
    #[arg(long, default_value = "10s", value_parser = crate::duration)]
    duration: Duration,
    /// The size of the records
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = crate::record_size)]
    record_bytes: usize,
}

impl Latency {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        let sizes = bench.cluster_sizes(&self.nodes);
        bench.progress.plan(sizes.len() * self.rates.len());
        for size in sizes {
            for &rate in &self.rates {
                bench.progress.step(format!("{size}-node cluster, {rate} records a second"));
                self.measure(&Cluster::open(bench, size).await?, rate, report).await?;
            }
        }
        Ok(())
    }

    async fn measure(&self, cluster: &Cluster, rate: u32, report: &mut Report) -> Result<()> {
        let client = cluster.client()?;
        let topic = Topic::create(&client, TopicOptions::new(), self.record_bytes).await?;
        let producer = topic.producer(&client).await?;
        // The first record pays for the connections, so it is not timed.
        topic.sweep(&producer, 1).await?;
        topic.expect_no_errors()?;

        let frontend = cluster.non_primary(topic.name()).await?;
        let mut reader = frontend.client()?.reader(topic.name()).follow(true).open().await?;
        reader.next().await?;

        let schedule = Schedule::from_now(rate);
        let (arrived, mut arrivals) = watch::channel(Timings::default());
        let reading =
            AbortOnDropHandle::new(tokio::spawn(follow(topic.clone(), reader, schedule, topic.sent(), arrived)));
        let load = Paced::start(&topic, producer, vec![0], schedule);
        sleep(self.duration).await;
        let waits = load.stop().await?;
        let achieved = waits.since_due.count() as f64 / schedule.start.elapsed().as_secs_f64();
        topic.expect_no_errors()?;
        let all = timeout(READER_PATIENCE, arrivals.wait_for(|it| it.count() >= waits.since_due.count())).await;
        let Ok(read) = all.context("the reader did not get every record")?.map(|timings| timings.clone()) else {
            return reading.await?.context("the reader failed");
        };
        drop(reading);

        for (span, timings) in [
            ("sent to acknowledged", waits.since_sent),
            ("due to acknowledged", waits.since_due),
            ("due to read", read),
        ] {
            let row = Row::default()
                .figure("nodes", cluster.nodes.len() as u64)
                .figure("rate", rate)
                .figure("achieved", Figure::new(Unit::Count, achieved))
                .text("from", span)
                .figure("p50", timings.p50())
                .figure("p99", timings.p99())
                .figure("p99.9", timings.quantile(0.999))
                .figure("max", timings.max());
            report.row("Latency", row);
        }
        topic.finish().await
    }
}

/// Times each record from when it was due. The one with `first_id` is the schedule's first.
async fn follow(
    topic: Topic,
    mut reader: Reader,
    schedule: Schedule,
    first_id: u64,
    arrived: watch::Sender<Timings>,
) -> Result<()> {
    while let Some(record) = reader.next().await? {
        let number = topic.id_of(&record)?.checked_sub(first_id).context("an old record was read again")?;
        arrived.send_modify(|timings| timings.record(schedule.due(number).elapsed()));
    }
    Ok(())
}
