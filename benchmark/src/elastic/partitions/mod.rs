//! `partitions`: the same clients on an elastic topic, and on a fixed one of as many partitions.
//!
//! A machine's speed drifts, so the topics take turns, and only rates of the same turn are divided by each other.

mod consumers;
mod producers;
mod results;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rangelog_client::TopicOptions;
use rangelog_protocol::batch::Compression;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use self::{
    producers::Script,
    results::{Clients, Results, Sample, Stopwatch},
};
use crate::{
    Bench,
    cluster::Cluster,
    kafka_wire::{Broker, Layout},
    ledger::{Ledger, Tallies, Values},
    load::Flood,
    report::Report,
    topic::Topic,
    up_to,
};

const PARTITIONS: u32 = 64;
const RECORD_BYTES: usize = 256;
const PRODUCERS: u64 = 4;
/// The consumers share the partitions, as the members of a group would.
const CONSUMERS: u32 = 4;
/// The partition of the consumer that reads only one.
const LONE_PARTITION: u32 = 21;
/// The cluster is left to settle only around loads of this size, since smaller ones leave it too little to do.
const SETTLE_FROM_BYTES: u64 = 16 << 20;
const LEADERS_TIMEOUT: Duration = Duration::from_secs(60);
const LEADERS_POLL: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Partitions {
    /// The size of the cluster
    #[arg(long, default_value = "3", value_parser = up_to(9))]
    nodes: u32,
    /// How much is written to each topic. The benchmark holds about one and a half times that in memory
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = crate::data_size)]
    bytes: u64,
    /// Consumers read the topic again and again, until this long has passed
    #[arg(long, default_value = "700ms", value_parser = crate::duration)]
    duration: Duration,
    /// How many turns each topic has
    #[arg(long, default_value = "5", value_parser = up_to(100))]
    repeats: u32,
}

/// A kind of topic that Kafka's clients see as [`PARTITIONS`] partitions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shape {
    Fixed,
    Elastic { ranges: u32 },
}

impl Shape {
    const ALL: [Self; 3] = [Self::Fixed, Self::Elastic { ranges: 1 }, Self::Elastic { ranges: 16 }];

    fn name(self) -> String {
        match self {
            Self::Fixed => "fixed".to_owned(),
            Self::Elastic { ranges: 1 } => "elastic, 1 range".to_owned(),
            Self::Elastic { ranges } => format!("elastic, {ranges} ranges"),
        }
    }

    async fn create(self, cluster: &Cluster) -> Result<Topic> {
        let options = match self {
            Self::Fixed => TopicOptions::new().ranges(PARTITIONS),
            Self::Elastic { ranges } => (TopicOptions::new().elastic(true).ranges(ranges))
                .set("kafka.partitions", PARTITIONS.to_string())
                .set("split.bytes_per_second", "-1"),
        };
        Topic::create(&cluster.client()?, options, RECORD_BYTES).await
    }
}

/// What Kafka's producers write. Every topic gets the very same batches.
struct Load {
    name: &'static str,
    values: Arc<Values>,
    scripts: Vec<Arc<Script>>,
}

/// A topic as Kafka's Metadata describes it.
struct Leaders {
    name: String,
    /// The partitions that each address leads, in order.
    partitions: BTreeMap<String, Vec<u32>>,
}

impl Partitions {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        ensure!(!bench.is_remote(), "this benchmark starts a cluster of its own; leave out --server");
        bench.progress.plan(1 + self.repeats as usize * 3 * Shape::ALL.len());
        bench.progress.step("encoding the batches".to_owned());
        let cluster = Cluster::open(bench, self.nodes).await?;
        ensure!(cluster.room().is_none_or(|room| room >= self.bytes), "the disk is too small; lower --bytes");
        let loads = [
            self.prepare(&cluster, "plain", Values::new(RECORD_BYTES), Compression::None).await?,
            self.prepare(&cluster, "LZ4", Values::compressible(RECORD_BYTES), Compression::Lz4).await?,
        ];
        let mut results = Results::default();
        for repeat in 0..self.repeats as usize {
            // Another topic goes first each time.
            let mut shapes = Shape::ALL;
            shapes.rotate_left(repeat % Shape::ALL.len());
            for load in &loads {
                for shape in shapes {
                    bench.progress.step(format!("Kafka's clients, {}: {}", load.name, shape.name()));
                    self.measure_kafka(&cluster, load, shape, &mut results).await?;
                }
            }
            for shape in shapes {
                bench.progress.step(format!("native producers: {}", shape.name()));
                results.add(Clients::NativeProducers, "plain", shape, self.measure_native(&cluster, shape).await?);
            }
        }
        results.report(report);
        Ok(())
    }

    async fn prepare(&self, cluster: &Cluster, name: &'static str, values: Values, codec: Compression) -> Result<Load> {
        let mut broker = Broker::connect(&cluster.nodes[0].kafka).await?;
        let each = self.bytes / RECORD_BYTES as u64 / PRODUCERS;
        let mut scripts = Vec::new();
        for first in (0..PRODUCERS).map(|producer| producer * each) {
            scripts.push(Arc::new(Script::new(broker.new_producer().await?, first..first + each, &values, codec)));
        }
        Ok(Load { name, values: Arc::new(values), scripts })
    }

    async fn measure_kafka(&self, cluster: &Cluster, load: &Load, shape: Shape, results: &mut Results) -> Result<()> {
        let topic = shape.create(cluster).await?;
        let leaders = Leaders::find(&cluster.nodes[0].kafka, topic.name()).await?;
        self.settle(cluster).await;
        let (sample, acknowledged) = produce(cluster, load, &leaders).await?;
        results.add(Clients::Producers, load.name, shape, sample);

        self.settle(cluster).await;
        let all = (0..CONSUMERS).map(|consumer| (0..PARTITIONS).filter(|it| it % CONSUMERS == consumer).collect());
        let lone = vec![vec![LONE_PARTITION]];
        for (clients, shares) in [(Clients::Consumers, all.collect()), (Clients::LoneConsumer, lone)] {
            let sample = self.consume(cluster, load, &leaders, &shares, &acknowledged).await?;
            results.add(clients, load.name, shape, sample);
        }
        topic.delete().await
    }

    /// Each of `shares` is the partitions of one consumer.
    async fn consume(
        &self,
        cluster: &Cluster,
        load: &Load,
        leaders: &Leaders,
        shares: &[Vec<u32>],
        acknowledged: &Tallies,
    ) -> Result<Sample> {
        let partitions = shares.concat();
        let ledger = Ledger { acknowledged: acknowledged.only(&partitions), ..Ledger::default() };
        let produced: u64 = load.scripts.iter().flat_map(|script| partitions.iter().map(|&it| script.bytes(it))).sum();
        let stopwatch = Stopwatch::start(cluster);
        let mut passes = 0;
        let mut fetched = 0;
        while passes == 0 || stopwatch.elapsed() < self.duration {
            let mut connections = JoinSet::new();
            let pairs = shares.iter().flat_map(|share| leaders.partitions.iter().map(move |it| (share, it)));
            for (share, (address, led)) in pairs {
                let wanted = Vec::from_iter(led.iter().copied().filter(|it| share.contains(it)));
                if !wanted.is_empty() {
                    let leader = Broker::connect(address).await?;
                    let topic = leaders.name.clone();
                    let values = load.values.clone();
                    connections.spawn(async move { consumers::read(leader, &topic, &wanted, &values).await });
                }
            }
            let mut tallies = Tallies::default();
            while let Some(read) = connections.join_next().await {
                let read = read?.context("a consumer failed")?;
                fetched += read.bytes;
                tallies.add(read.tallies);
            }
            ledger.check(&tallies).context("the consumers did not read what was acknowledged")?;
            passes += 1;
        }
        let sample = stopwatch.stop(passes * ledger.acknowledged.records());
        Ok(Sample { fetched_share: Some(fetched as f64 / (passes * produced) as f64), ..sample })
    }

    async fn measure_native(&self, cluster: &Cluster, shape: Shape) -> Result<Sample> {
        let topic = shape.create(cluster).await?;
        self.settle(cluster).await;
        let flood = Flood { is_keyed: true, ..Flood::bulk(RECORD_BYTES, crate::LONGEST_DURATION, self.bytes) };
        let stopwatch = Stopwatch::start(cluster);
        let elapsed = flood.run(cluster, &topic).await?.elapsed;
        let sample = Sample { elapsed, ..stopwatch.stop(topic.acknowledged()) };
        topic.expect_no_errors()?;
        topic.finish().await.map(|()| sample)
    }

    async fn settle(&self, cluster: &Cluster) {
        if self.bytes >= SETTLE_FROM_BYTES {
            cluster.settle().await;
        }
    }
}

/// Sends the load's batches and times that. Each producer has a connection to each leader.
async fn produce(cluster: &Cluster, load: &Load, leaders: &Leaders) -> Result<(Sample, Tallies)> {
    let mut connections = Vec::new();
    for script in &load.scripts {
        for (address, partitions) in &leaders.partitions {
            let leader = Broker::connect(address).await?;
            let script = script.clone();
            let topic = leaders.name.clone();
            let partitions = partitions.clone();
            connections.push(async move { script.play(leader, &topic, &partitions).await });
        }
    }
    let stopwatch = Stopwatch::start(cluster);
    let mut connections = JoinSet::from_iter(connections);
    let mut acknowledged = Tallies::default();
    while let Some(tallies) = connections.join_next().await {
        acknowledged.add(tallies?.context("a producer failed")?);
    }
    Ok((stopwatch.stop(acknowledged.records()), acknowledged))
}

impl Leaders {
    /// Waits until each partition has a leader that answers for it.
    async fn find(bootstrap: &str, topic: &str) -> Result<Self> {
        let deadline = Instant::now() + LEADERS_TIMEOUT;
        loop {
            match Self::ask(bootstrap, topic).await {
                Err(_) if Instant::now() < deadline => sleep(LEADERS_POLL).await,
                found => return found,
            }
        }
    }

    async fn ask(bootstrap: &str, topic: &str) -> Result<Self> {
        let Layout { brokers, leaders } = Broker::connect(bootstrap).await?.metadata(Some(topic)).await?;
        let mut partitions = BTreeMap::<String, Vec<u32>>::new();
        for partition in 0..PARTITIONS {
            let leader = brokers.iter().find(|(id, _)| leaders.get(&partition) == Some(id));
            let (_, address) = leader.with_context(|| format!("partition {partition} has no leader"))?;
            partitions.entry(address.clone()).or_default().push(partition);
        }
        for (address, led) in &partitions {
            let starts = led.iter().map(|&partition| (partition, 0)).collect();
            Broker::connect(address).await?.fetch_from_each(topic, &starts).await?;
        }
        Ok(Self { name: topic.to_owned(), partitions })
    }
}
