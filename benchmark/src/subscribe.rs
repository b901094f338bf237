//! `subscribe`: how soon a subscriber on another node has a record, and how much memory subscribers take.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use rangelog_client::{Client, Producer, Start, Subscription, TopicOptions};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Bench,
    cluster::{Cluster, Node},
    load::Schedule,
    report::{Bound, Figure, Report, Row, Unit},
    timings::Timings,
    topic::Topic,
    up_to,
};

const NODES: u32 = 3;
/// How long subscribers have to catch up once the last record has been acknowledged.
const PATIENCE: Duration = Duration::from_secs(60);
/// Each record's times are kept, so that its delivery can be set against its own acknowledgement.
const MAX_RECORDS: u64 = 2_000_000;
/// What a topic with a crowd of subscribers is written at, in records a second.
const CROWD_RATE: u32 = 20;
const IDLE_TOPICS: usize = 100;
const OPENINGS_AT_ONCE: usize = 64;
const MEMORY_TARGET: f64 = (100 << 20) as f64;

#[derive(Args)]
pub struct Subscribe {
    /// Records per second, for one subscriber
    #[arg(long, value_delimiter = ',', default_value = "200,2000,20000", value_parser = up_to(1_000_000))]
    rates: Vec<u32>,
    /// How long each rate is kept up
    #[arg(long, default_value = "10s", value_parser = crate::duration)]
    duration: Duration,
    /// The size of the records
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = crate::record_size)]
    record_bytes: usize,
    /// Subscribers of one busy topic
    #[arg(long, value_name = "N", default_value = "1000", value_parser = up_to(20_000))]
    active: u32,
    /// Subscribers of 100 quiet topics
    #[arg(long, value_name = "N", default_value = "10000", value_parser = up_to(200_000))]
    idle: u32,
    /// Subscribers that share a connection
    #[arg(long, value_name = "N", default_value = "100", value_parser = up_to(1000))]
    per_connection: u32,
}

impl Subscribe {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        bench.progress.plan(self.rates.len() + 1);
        for &rate in &self.rates {
            bench.progress.step(format!("one subscriber, {rate} records a second"));
            self.latency(&Cluster::open(bench, NODES).await?, rate, report).await?;
        }
        bench.progress.step(format!("{} subscribers of one topic, and {} idle ones", self.active, self.idle));
        self.memory(&Cluster::open(bench, NODES).await?, report).await
    }

    async fn latency(&self, cluster: &Cluster, rate: u32, report: &mut Report) -> Result<()> {
        let (topic, producer, frontend) = self.busy_topic(cluster).await?;
        let records = self.records_at(rate);
        let subscription = frontend.client()?.subscription(topic.name()).start(Start::End).open().await?;
        let arrivals = receive(&topic, subscription, records);
        let produced = produce(&topic, &producer, rate, records).await?;
        let arrivals = timeout(PATIENCE, arrivals).await.context("the subscriber did not get every record")???;

        let times = || produced.iter().zip(&arrivals);
        let acknowledged = Timings::from_iter(produced.iter().map(|it| it.acknowledged - it.sent));
        // A record may well reach the subscriber first, which counts as no delay.
        let delivered = Timings::from_iter(times().map(|(it, at)| at.saturating_duration_since(it.acknowledged)));
        let ratio = Figure::from(delivered.p99()).over(acknowledged.p99().into());
        report.target(format!("p99 of delivery over p99 of produce, at {rate} a second"), ratio, Bound::AtMost(1.0));
        for (span, timings) in [
            ("sent to acknowledged", acknowledged),
            ("acknowledged to delivered", delivered),
            ("sent to delivered", times().map(|(it, &at)| at - it.sent).collect()),
        ] {
            let row = Row::default().figure("rate", rate).text("from", span);
            let row = row.figure("p50", timings.p50()).figure("p99", timings.p99()).figure("max", timings.max());
            report.row("A subscriber on another node", row);
        }
        topic.finish().await
    }

    async fn memory(&self, cluster: &Cluster, report: &mut Report) -> Result<()> {
        let (topic, producer, frontend) = self.busy_topic(cluster).await?;
        let client = cluster.client()?;
        let quiet: Vec<Topic> = stream::iter(0..IDLE_TOPICS)
            .map(|_| Topic::create(&client, TopicOptions::new(), self.record_bytes))
            .buffered(OPENINGS_AT_ONCE)
            .try_collect()
            .await?;
        let before: Option<u64> = cluster.usage().into_iter().map(|usage| Some(usage?.resident_bytes)).sum();
        let added = || {
            let peak: Option<u64> = cluster.usage().into_iter().map(|usage| Some(usage?.peak_resident_bytes)).sum();
            peak.zip(before).map(|(peak, before)| peak.saturating_sub(before))
        };
        let mut row = |active: u32, idle: u32, added: Option<u64>| {
            let each = Figure::new(Unit::Bytes, added.map(|bytes| bytes as f64 / f64::from(active + idle)));
            let row = Row::default().figure("active", active).figure("idle", idle);
            let row = row.figure("peak", Figure::bytes(added)).figure("each", each);
            report.row("Memory that subscribers add, on all nodes", row);
        };

        let idle = self.open_all(frontend, quiet.iter().cycle().take(self.idle as usize)).await?;
        row(0, self.idle, added());
        let active = self.open_all(frontend, std::iter::repeat_n(&topic, self.active as usize)).await?;
        let records = self.records_at(CROWD_RATE);
        let arrivals = try_join_all(active.into_iter().map(|subscription| receive(&topic, subscription, records)));
        produce(&topic, &producer, CROWD_RATE, records).await?;
        let arrivals = timeout(PATIENCE, arrivals).await.context("a subscriber did not get every record")??;
        arrivals.into_iter().try_for_each(|arrivals| arrivals.map(drop))?;
        let added = added();
        row(self.active, self.idle, added);
        report.target("memory that all the subscribers add", Figure::bytes(added), Bound::AtMost(MEMORY_TARGET));

        // An idle subscriber counts only if it was still listening.
        for quiet in &quiet {
            quiet.sweep(&quiet.producer(&client).await?, 1).await?;
        }
        let woken = try_join_all(idle.into_iter().map(async |mut subscription| subscription.next().await));
        timeout(PATIENCE, woken).await.context("an idle subscriber did not get its record")??;
        stream::iter(quiet).map(Ok).try_for_each_concurrent(OPENINGS_AT_ONCE, Topic::finish).await?;
        topic.finish().await
    }

    /// A topic with a producer that is connected, and a node that is not its primary if there is one.
    async fn busy_topic<'a>(&self, cluster: &'a Cluster) -> Result<(Topic, Producer, &'a Node)> {
        let client = cluster.client()?;
        let topic = Topic::create(&client, TopicOptions::new(), self.record_bytes).await?;
        let producer = topic.producer(&client).await?;
        topic.sweep(&producer, 1).await?;
        let frontend = cluster.non_primary(topic.name()).await?;
        Ok((topic, producer, frontend))
    }

    /// Subscribes to the end of each of `topics`, all through one node.
    async fn open_all(&self, node: &Node, topics: impl Iterator<Item = &Topic>) -> Result<Vec<Subscription>> {
        let mut builders = Vec::new();
        let mut client = None::<Client>;
        for (number, topic) in (0..).zip(topics) {
            let shared = client.take().filter(|_| number % self.per_connection != 0);
            let client = client.insert(shared.map_or_else(|| node.client(), Ok)?);
            builders.push(client.subscription(topic.name()).start(Start::End));
        }
        let opened = stream::iter(builders).map(|builder| builder.open()).buffered(OPENINGS_AT_ONCE);
        opened.try_collect().await.context("cannot subscribe")
    }

    fn records_at(&self, rate: u32) -> u64 {
        ((self.duration.as_secs_f64() * f64::from(rate)) as u64).clamp(1, MAX_RECORDS)
    }
}

struct Produced {
    sent: Instant,
    acknowledged: Instant,
}

/// Sends single records on a schedule, whatever became of the earlier ones.
async fn produce(topic: &Topic, producer: &Producer, rate: u32, records: u64) -> Result<Vec<Produced>> {
    let mut ticks = Schedule::from_now(rate).ticks();
    let mut unanswered = stream::FuturesOrdered::new();
    let mut produced = Vec::with_capacity(records as usize);
    let mut unsent = records;
    loop {
        tokio::select! {
            biased;
            Some(answered) = unanswered.next() => produced.push(answered),
            Some(_) = ticks.recv(), if unsent > 0 => {
                let sent = Instant::now();
                let answer = topic.send(producer, Some(0), 1).await?;
                unanswered.push_back(async move { Produced { sent, acknowledged: answer.await } });
                unsent -= 1;
            }
            else => return topic.expect_no_errors().map(|()| produced),
        }
    }
}

/// When each of the topic's next `records` records arrives. They must come in order, and each once.
fn receive(topic: &Topic, mut subscription: Subscription, records: u64) -> AbortOnDropHandle<Result<Vec<Instant>>> {
    let first = topic.sent();
    let topic = topic.clone();
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut arrivals = Vec::with_capacity(records as usize);
        for expected in first..first + records {
            let record = subscription.next().await?.context("the subscription ended")?;
            arrivals.push(Instant::now());
            ensure!(topic.id_of(&record)? == expected, "record {expected} was skipped, or another came twice");
        }
        Ok(arrivals)
    }))
}
