//! `consume`: how fast stored records are read. The timed read is the check itself: every byte is compared.

use anyhow::Result;
use clap::Args;
use rangelog_client::{Client, TopicOptions};
use tokio::time::Instant;

use crate::{
    Bench,
    cluster::{Cluster, Usage},
    load::Flood,
    report::{Figure, Report, Row, Unit},
    topic::Topic,
    up_to,
};

#[derive(Args)]
pub struct Consume {
    /// The sizes of the clusters to start
    #[arg(long, value_delimiter = ',', default_value = "1,3", value_parser = up_to(9), conflicts_with = "server")]
    nodes: Vec<u32>,
    /// The topic's ranges
    #[arg(long, default_value = "6", value_parser = up_to(256))]
    ranges: u32,
    /// How much to write and then read
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = crate::data_size)]
    bytes: u64,
    /// The sizes of the records
    #[arg(long, value_name = "SIZE", value_delimiter = ',', default_value = "100,1KiB", value_parser = crate::record_size)]
    record_bytes: Vec<usize>,
}

impl Consume {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        let mut cases = Vec::new();
        for size in bench.cluster_sizes(&self.nodes) {
            // With one replica, a frontend has to fetch most ranges from its peers.
            for replicas in [None].into_iter().chain((size > 1).then_some(Some(1))) {
                cases.extend(self.record_bytes.iter().map(|&record_bytes| (size, replicas, record_bytes)));
            }
        }
        bench.progress.plan(cases.len());
        for (size, replicas, record_bytes) in cases {
            let copies = if replicas.is_some() { ", one replica" } else { "" };
            bench.progress.step(format!("{size}-node cluster{copies}, records of {record_bytes} B"));
            let cluster = Cluster::open(bench, size).await?;
            let client = cluster.client()?;
            let options = replicas.into_iter().fold(TopicOptions::new().ranges(self.ranges), TopicOptions::replicas);
            self.measure(&cluster, &client, Topic::create(&client, options, record_bytes).await?, report).await?;
        }
        report.note(
            "The one reader gets most of the records from the disk, and leaves them in the page cache for the others.",
        );
        report.note("All readers go through the first node, which fetches from its peers what it does not hold.");
        Ok(())
    }

    async fn measure(&self, cluster: &Cluster, client: &Client, topic: Topic, report: &mut Report) -> Result<()> {
        Flood::fill(cluster, &topic, self.bytes).await?;
        cluster.settle().await;
        let replicas = client.describe_topic(topic.name()).await?.replicas;

        let reader = || anyhow::Ok(cluster.nodes[0].client()?.reader(topic.name()));
        let by_range = (0..self.ranges).map(|range| Ok(reader()?.range(range))).collect::<Result<Vec<_>>>()?;
        for readers in [vec![reader()?], by_range] {
            let usage = || [cluster.usage(), vec![Usage::of(std::process::id())]].concat();
            let count = readers.len();
            let before = usage();
            let began = Instant::now();
            topic.verify_with(readers).await?;
            let seconds = began.elapsed().as_secs_f64();
            let mut cores: Vec<_> =
                before.into_iter().zip(usage()).map(|(from, to)| Usage::cores(from, to, seconds)).collect();
            let own = cores.remove(cluster.nodes.len());
            let per_second = topic.acknowledged() as f64 / seconds;
            let row = Row::default()
                .figure("nodes", cluster.nodes.len() as u64)
                .figure("replicas", replicas)
                .figure("record", Figure::bytes(topic.record_bytes() as u64))
                .figure("readers", count as u64)
                .figure("records/s", Figure::new(Unit::Count, per_second))
                .figure("throughput", Figure::new(Unit::BytesPerSecond, per_second * topic.record_bytes() as f64))
                .figures("CPU", cores)
                .figure("client CPU", own);
            report.row("Consume", row);
        }
        topic.delete().await
    }
}
