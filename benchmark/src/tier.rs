//! `tier`: how fast records are read from the object store, beside a plain download of the same objects.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rangelog::Settings;
use rangelog_client::{Client, State, TopicOptions};
use rangelog_runtime::objects::ObjectStore;
use tokio::time::{Instant, sleep};

use crate::{
    Bench,
    cluster::{Cluster, scratch},
    load::{Flood, Paced, Schedule},
    report::{Bound, Figure, Report, Row, Unit, median, spread},
    topic::Topic,
    up_to,
};

const RECORD_BYTES: usize = 1 << 10;
const SEGMENTS: u64 = 16;
const WRITES_PER_SECOND: u32 = 500;
const LONGEST_UPLOAD: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(100);
const LEAST_SHARE: f64 = 0.7;

/// It uses a directory, unless --set names a store with tier.url. That keeps the objects of an interrupted run.
#[derive(Args)]
pub struct Tier {
    /// How much to write and then read. It should be several times tier.cache_bytes
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = crate::data_size, conflicts_with = "server")]
    bytes: u64,
    /// How many turns each reader has
    #[arg(long, default_value = "3", value_parser = up_to(100))]
    repeats: u32,
}

impl Tier {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        ensure!(!bench.is_remote(), "this benchmark reads the nodes' object store, so it must start them itself");
        bench.progress.plan(1 + self.repeats as usize);
        let directory = scratch(bench)?;
        let mut ours = vec![("tier.delete_delay", "1s".to_owned())];
        if bench.options.set.iter().all(|(key, _)| key != "tier.url") {
            ours.push(("tier.url", format!("file://{}", std::path::absolute(directory.path())?.display())));
        }
        let cluster = Cluster::lay_out(bench, 3, false, &ours)?.start().await?;
        let store = store_of(&cluster)?;
        let client = cluster.client()?;

        bench.progress.step("writing and uploading".to_owned());
        let options = TopicOptions::new().set("remote.storage.enable", "true").set("local.retention.bytes", "0");
        let topic =
            Topic::create(&client, options.set("segment.bytes", (self.bytes / SEGMENTS).to_string()), RECORD_BYTES)
                .await?;
        Flood::fill(&cluster, &topic, self.bytes).await?;
        await_release(&client, &topic).await?;
        cluster.settle().await;
        let hot = Topic::create(&client, TopicOptions::new(), 100).await?;
        let objects = format!("{}/segments", client.cluster_status().await?.cluster_id);

        let mut turns = Vec::new();
        let mut delays = Vec::new();
        for turn in 1..=self.repeats {
            bench.progress.step(format!("reading, turn {turn}"));
            let plain = download(&*store, &objects).await?;
            let alone = read(&cluster, &topic).await?;
            let (beside, disturbed) = while_writing(&client, &hot, read(&cluster, &topic)).await?;
            let (_, usual) = while_writing(&client, &hot, async {
                sleep(Duration::from_secs_f64(self.bytes as f64 / beside)).await;
                Ok(0.0)
            })
            .await?;
            turns.push([plain, alone, beside]);
            delays.push([usual, disturbed]);
        }
        describe(report, &*store, &turns, &delays);
        hot.finish().await?;
        topic.delete().await?;
        while client.cluster_status().await?.objects_to_delete > 0 {
            sleep(POLL).await;
        }
        Ok(())
    }
}

fn describe(report: &mut Report, store: &dyn ObjectStore, turns: &[[f64; 3]], delays: &[[f64; 2]]) {
    let p99 = |nth: usize| median(Unit::Seconds, delays.iter().map(|delay| delay[nth]));
    let readers =
        [("a plain download", None), ("one reader", None), ("one reader, beside writes", Some(p99(1).over(p99(0))))];
    for (nth, (reader, slowdown)) in readers.into_iter().enumerate() {
        let rates = || turns.iter().map(|turn| turn[nth]);
        let share = median(Unit::Ratio, turns.iter().map(|turn| turn[nth] / turn[0]));
        let row = Row::default()
            .text("reader", reader)
            .figure("throughput", median(Unit::BytesPerSecond, rates()))
            .figure("spread", spread(rates()))
            .figure("over a download", share)
            .figure("produce p99, over the usual", slowdown.unwrap_or(Figure::new(Unit::Ratio, None)));
        report.row("Cold reads", row);
        if nth > 0 {
            report.target(format!("{reader}: over a plain download"), share, Bound::AtLeast(LEAST_SHARE));
        }
    }
    report.note(format!("The object store is {store}."));
}

fn store_of(cluster: &Cluster) -> Result<Arc<dyn ObjectStore>> {
    let mut settings = Settings::default();
    cluster.nodes[0].settings.iter().try_for_each(|(key, value)| settings.set(key, value))?;
    Ok(settings.objects()?)
}

/// Waits until no node has any but the newest sealed segment.
async fn await_release(client: &Client, topic: &Topic) -> Result<()> {
    let began = Instant::now();
    loop {
        let segments = client.describe_topic(topic.name()).await?.ranges.swap_remove(0).segments;
        let sealed = || segments.iter().filter(|segment| segment.state == State::Sealed);
        if sealed().all(|it| it.tiered) && sealed().rev().skip(1).all(|it| it.replicas.is_empty()) {
            return Ok(());
        }
        ensure!(began.elapsed() < LONGEST_UPLOAD, "the segments were not uploaded; see the nodes' tier.url");
        sleep(POLL).await;
    }
}

/// The bytes a second at which whole objects come, one after another. Nothing is verified.
async fn download(store: &dyn ObjectStore, directory: &str) -> Result<f64> {
    let names = store.list(directory).await?;
    let began = Instant::now();
    let mut bytes = 0;
    for name in names {
        bytes += store.get(&format!("{directory}/{name}"), None).await?.len();
    }
    Ok(bytes as f64 / began.elapsed().as_secs_f64())
}

/// The bytes a second at which one reader gets the topic through the first node, and compares every one.
async fn read(cluster: &Cluster, topic: &Topic) -> Result<f64> {
    let began = Instant::now();
    topic.verify_with([cluster.nodes[0].client()?.reader(topic.name())]).await?;
    Ok(topic.acknowledged() as f64 * RECORD_BYTES as f64 / began.elapsed().as_secs_f64())
}

/// The outcome of `work`, and the p99 of the writes that were made meanwhile.
async fn while_writing(client: &Client, topic: &Topic, work: impl Future<Output = Result<f64>>) -> Result<(f64, f64)> {
    let load = Paced::start(topic, topic.producer(client).await?, vec![0], Schedule::from_now(WRITES_PER_SECOND));
    sleep(POLL).await;
    let outcome = work.await?;
    Ok((outcome, load.stop().await?.since_due.p99().context("no write was answered")?.as_secs_f64()))
}
