//! `produce`: how fast a cluster takes records, and what each node spends on them.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use rangelog_client::TopicOptions;

use crate::{
    Bench,
    cluster::{Cluster, Usage},
    load::Flood,
    report::{Bound, Figure, Report, Row, Unit},
    topic::Topic,
    up_to,
};

/// With `CROWD` producers of single records, a sync must cover `MIN_RECORDS_PER_SYNC` records on average.
const CROWD: u32 = 128;
const MIN_RECORDS_PER_SYNC: f64 = 10.0;

#[derive(Args)]
pub struct Produce {
    /// The sizes of the clusters to start
    #[arg(long, value_delimiter = ',', default_value = "1,3", value_parser = up_to(9), conflicts_with = "server")]
    nodes: Vec<u32>,
    /// The topic's ranges
    #[arg(long, default_value = "6", value_parser = up_to(50_000))]
    ranges: u32,
    /// How long each load lasts
    #[arg(long, default_value = "10s", value_parser = crate::duration)]
    duration: Duration,
    /// End a load early once it has written this much
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = crate::data_size)]
    max_bytes: u64,
    /// Run one load of this many producers, in place of the usual loads
    #[arg(long, value_parser = up_to(1024))]
    producers: Option<u32>,
    /// How many records each of them keeps unanswered
    #[arg(long, default_value = "1", value_parser = up_to(1 << 16), requires = "producers")]
    in_flight: u32,
    /// The size of their records
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = crate::record_size, requires = "producers")]
    record_bytes: usize,
}

impl Produce {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        let sizes = bench.cluster_sizes(&self.nodes);
        let shapes = self.shapes();
        let mut errors = 0;
        bench.progress.plan(sizes.len() * shapes.len());
        for size in sizes {
            for &(flood, record_bytes) in &shapes {
                let Flood { producers, in_flight, .. } = flood;
                let what = format!("{size}-node cluster, {producers} × {in_flight} records of {record_bytes} B");
                bench.progress.step(what);
                errors += self.measure(&Cluster::open(bench, size).await?, flood, record_bytes, report).await?;
            }
        }
        report.no_errors("errors at the client", errors);
        if bench.is_remote() {
            report.note("A node's CPU time and memory cannot be seen from outside. Its syncs include other clients'.");
        }
        Ok(())
    }

    fn shapes(&self) -> Vec<(Flood, usize)> {
        let Self { duration, max_bytes, .. } = *self;
        let flood = |producers, in_flight| Flood { producers, in_flight, duration, max_bytes, is_keyed: false };
        let bulk = |record_bytes| (Flood::bulk(record_bytes, duration, max_bytes), record_bytes);
        match self.producers {
            Some(producers) => {
                let most = (1 << 30) / self.record_bytes as u32 / producers;
                vec![(flood(producers, self.in_flight.min(most).max(1)), self.record_bytes)]
            }
            None => vec![(flood(1, 1), 100), (flood(CROWD, 1), 100), bulk(100), bulk(1 << 10), bulk(64 << 10)],
        }
    }

    /// Returns the number of errors.
    async fn measure(&self, cluster: &Cluster, flood: Flood, record_bytes: usize, report: &mut Report) -> Result<u64> {
        let topic = Topic::create(&cluster.client()?, TopicOptions::new().ranges(self.ranges), record_bytes).await?;
        let flood = Flood { max_bytes: flood.max_bytes.min(cluster.room().unwrap_or(u64::MAX)), ..flood };
        let metrics_before = cluster.metrics().await;
        let usage_before = cluster.usage();
        let own_before = Usage::of(std::process::id());
        let flooded = flood.run(cluster, &topic).await?;
        let own = Usage::of(std::process::id());
        let usage = cluster.usage();
        let metrics = cluster.metrics().await;

        let mut per_sync = Vec::new();
        for ((node, before), after) in cluster.nodes.iter().zip(metrics_before).zip(metrics) {
            let id = node.routes(topic.name()).await.ok().map(|routes| routes.node);
            let counted = after.zip(before).zip(id).map(|((after, before), id)| after.since(&before).of_node(id));
            if counted.is_none() {
                report.note(format!("No metrics came from {}; name the nodes' HTTP addresses with --http.", node.http));
            }
            per_sync
                .push(counted.map(|it| it.sum("rangelog_stored_records_total") / it.sum("rangelog_disk_syncs_total")));
        }
        let seconds = flooded.elapsed.as_secs_f64();
        let per_second = topic.acknowledged() as f64 / seconds;
        let errors = topic.errors();
        let size = cluster.nodes.len();

        let shape = Row::default()
            .figure("nodes", size as u64)
            .figure("producers", flood.producers)
            .figure("in flight", flood.in_flight)
            .figure("record", Figure::bytes(record_bytes as u64));
        let speed = (shape.clone())
            .figure("records/s", Figure::new(Unit::Count, per_second))
            .figure("throughput", Figure::new(Unit::BytesPerSecond, per_second * record_bytes as f64))
            .figure("p50", flooded.latency.p50())
            .figure("p99", flooded.latency.p99())
            .figure("errors", errors);
        let cost = shape
            .figures("records per sync", per_sync.iter().map(|&it| Figure::new(Unit::Number, it)))
            .figures("CPU", usage_before.into_iter().zip(&usage).map(|(from, &to)| Usage::cores(from, to, seconds)))
            .figures("peak memory", usage.iter().map(|it| Figure::bytes(it.map(|it| it.peak_resident_bytes))))
            .figure("client CPU", Usage::cores(own_before, own, seconds));
        report.row("Produce", speed);
        report.row("What each node spent", cost);
        if (flood.producers, flood.in_flight) == (CROWD, 1) {
            let fewest = per_sync.into_iter().try_fold(f64::INFINITY, |fewest, it| Some(fewest.min(it?)));
            let what = format!("records per sync on each of {size}, with {CROWD} one-record producers");
            report.target(what, Figure::new(Unit::Number, fewest), Bound::AtLeast(MIN_RECORDS_PER_SYNC));
        }
        topic.first_error().into_iter().for_each(|error| report.note(format!("A record failed: {error}")));
        topic.finish().await?;
        Ok(errors)
    }
}
