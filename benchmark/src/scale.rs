//! `scale`: what a cluster pays for the ranges that it is not using.

use std::{fmt, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use rangelog_client::TopicOptions;
use tokio::time::{Instant, sleep};

use crate::{
    Bench,
    cluster::{Cluster, Usage},
    load::{Flood, Paced, Schedule},
    report::{Bound, Figure, Report, Row, Unit, median},
    topic::Topic,
    up_to,
};

const NODES: u32 = 3;
const RANGES_PER_TOPIC: u32 = 10_000;
const RECORD_BYTES: usize = 256;
const PACED_PER_SECOND: u32 = 2000;
const LONGEST_FAILOVER: Duration = Duration::from_secs(600);
const LONGEST_CHECKPOINT: Duration = Duration::from_secs(300);
/// What three nodes use at most once they only scrub.
const RESTING_CORES: f64 = 0.3;
/// A pass may cost this many times as much as at the first size, and still count as costing the same.
const PASS_TOLERANCE: f64 = 1.5;
/// Each size with its targets: MiB of memory, the busy ranges' share of their rate, and seconds to restart and of stall.
const TARGETS: [(Size, [f64; 4]); 3] = [
    (Size { ranges: 100_000, segments: 1 }, [150.0, 0.95, 3.0, 1.0]),
    (Size { ranges: 100_000, segments: 10 }, [400.0, 0.9, 10.0, 1.0]),
    (Size { ranges: 1_000_000, segments: 1 }, [1024.0, 0.85, 20.0, 3.0]),
];

#[derive(Args)]
pub struct Scale {
    /// The idle ranges, each as RANGES or RANGESxSEGMENTS. Reconcile passes are held against those of the first
    #[arg(long, value_name = "SIZE", value_delimiter = ',', default_value = "10000,100000,100000x10", value_parser = size, conflicts_with = "server")]
    beside: Vec<Size>,
    /// How many ranges are busy
    #[arg(long, default_value = "1000", value_parser = up_to(RANGES_PER_TOPIC))]
    busy: u32,
    /// How long each turn of the load lasts
    #[arg(long, default_value = "2s", value_parser = crate::duration)]
    duration: Duration,
    /// How many turns each cluster has
    #[arg(long, default_value = "5", value_parser = up_to(100))]
    repeats: u32,
}

/// Idle ranges, each of which has had a record in each of this many segments.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Size {
    ranges: u32,
    segments: u32,
}

fn size(text: &str) -> Result<Size> {
    let (ranges, segments) = text.trim().split_once('x').unwrap_or((text.trim(), "1"));
    let size = ranges.parse().ok().zip(segments.parse().ok()).map(|(ranges, segments)| Size { ranges, segments });
    let size = size.filter(|it| (1..=1_900_000).contains(&it.ranges) && (1..=100).contains(&it.segments));
    size.ok_or_else(|| anyhow::anyhow!("use 1 to 1900000 ranges, with up to 100 segments each, like 100000x10"))
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ranges", Figure::from(self.ranges))?;
        if self.segments > 1 { write!(f, " of {} segments", self.segments) } else { Ok(()) }
    }
}

/// A cluster and its busy topic.
struct Subject {
    cluster: Cluster,
    busy: Topic,
}

/// What a node's death and return cost.
struct Fault {
    stall: Option<Duration>,
    /// Until every range, idle or not, had a live primary.
    failover: Duration,
    restart: Duration,
}

impl Scale {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        ensure!(!bench.is_remote(), "this benchmark kills its nodes, so it must start them itself");
        bench.progress.plan(3 * self.beside.len());
        let mut first_pass = None;
        for &size in &self.beside {
            bench.progress.step(format!("writing {size}"));
            let mut large = self.start(bench).await?;
            let idle = fill(&large.cluster, size).await?;
            bench.progress.step(format!("load beside {size}"));
            let (idle_cpu, pass) = self.at_rest(&large.cluster).await;
            let (rate, share) = self.beside_an_empty_one(bench, &large).await?;
            let [memory, _] = memory(&large.cluster);
            bench.progress.step(format!("kill -9 beside {size}"));
            let fault = self.kill_the_leader(&mut large).await?;
            let [_, peak] = self::memory(&large.cluster);
            for topic in idle.iter().chain([&large.busy]) {
                topic.expect_no_errors()?;
                topic.verify().await?;
            }

            let row = Row::default()
                .text("beside", size)
                .figure("reconcile pass", pass)
                .figure("idle CPU", idle_cpu)
                .figure("memory", memory)
                .figure("records/s", rate)
                .figure("over alone", share)
                .figure("stall", fault.stall)
                .figure("all failed over", Some(fault.failover))
                .figure("restart", Some(fault.restart))
                .figure("peak memory", peak);
            report.row("Scale", row);
            match first_pass {
                Some(first) => {
                    report.target(format!("{size}: reconcile pass"), pass.over(first), Bound::AtMost(PASS_TOLERANCE))
                }
                None => first_pass = Some(pass),
            }
            if let Some(&(_, [mib, least_share, restart, stall])) = TARGETS.iter().find(|(it, _)| *it == size) {
                report.target(format!("{size}: memory"), memory, Bound::AtMost(mib * f64::from(1 << 20)));
                report.target(format!("{size}: rate over alone"), share, Bound::AtLeast(least_share));
                report.target(format!("{size}: restart"), Some(fault.restart).into(), Bound::AtMost(restart));
                report.target(format!("{size}: stall"), fault.stall.into(), Bound::AtMost(stall));
            }
        }
        Ok(())
    }

    async fn start(&self, bench: &Bench) -> Result<Subject> {
        // The idle ranges' segments stand for full ones, which would not be merged.
        let cluster =
            Cluster::lay_out(bench, NODES, false, &[("cleaner.merge_delay", "30d".to_owned())])?.start().await?;
        let busy = Topic::create(&cluster.client()?, TopicOptions::new().ranges(self.busy), RECORD_BYTES).await?;
        busy.sweep(&busy.producer(&cluster.client()?).await?, 1).await?;
        Ok(Subject { cluster, busy })
    }

    /// The CPU time of all nodes, and the mean time of a reconcile pass, with no load.
    async fn at_rest(&self, cluster: &Cluster) -> (Figure, Figure) {
        const PASSES: &str = "rangelog_reconcile_pass_seconds";
        // A checkpoint follows some seconds after the last write.
        sleep(self.duration * 3).await;
        come_to_rest(cluster, self.duration).await;
        let before = cluster.metrics().await;
        let used = cpu(cluster);
        let period = self.duration * self.repeats;
        sleep(period).await;
        let cores = cpu(cluster).zip(used).map(|(to, from)| (to - from).as_secs_f64() / period.as_secs_f64());
        let passes =
            cluster.metrics().await.into_iter().zip(before).filter_map(|(to, from)| to?.since(&from?).mean(PASSES));
        (Figure::new(Unit::Cores, cores), median(Unit::Seconds, passes))
    }

    /// The busy ranges' rate, and that over their rate in a cluster that has nothing else. The two take turns.
    async fn beside_an_empty_one(&self, bench: &Bench, large: &Subject) -> Result<(Figure, Figure)> {
        let empty = self.start(bench).await?;
        let mut turns = Vec::new();
        for turn in 0..self.repeats {
            let rates = match turn % 2 {
                0 => (self.rate(large).await?, self.rate(&empty).await?),
                _ => {
                    let alone = self.rate(&empty).await?;
                    (self.rate(large).await?, alone)
                }
            };
            turns.push(rates);
        }
        empty.busy.verify().await?;
        let shares = turns.iter().map(|(beside, alone)| beside / alone);
        Ok((median(Unit::Count, turns.iter().map(|&(beside, _)| beside)), median(Unit::Ratio, shares)))
    }

    async fn rate(&self, Subject { cluster, busy }: &Subject) -> Result<f64> {
        let flood =
            Flood { producers: 16, in_flight: 128, duration: self.duration, max_bytes: u64::MAX, is_keyed: false };
        let before = busy.acknowledged();
        let flooded = flood.run(cluster, busy).await?;
        cluster.settle().await;
        Ok((busy.acknowledged() - before) as f64 / flooded.elapsed.as_secs_f64())
    }

    async fn kill_the_leader(&self, Subject { cluster, busy }: &mut Subject) -> Result<Fault> {
        let victim = cluster.leader().await?;
        let index = victim as usize - 1;
        let survivor = cluster.nodes[(index + 1) % NODES as usize].client()?;
        let producer = busy.producer(&cluster.client()?).await?;
        let load = Paced::start(busy, producer, (0..self.busy).collect(), Schedule::from_now(PACED_PER_SECOND));
        sleep(self.duration / 2).await;
        drop(cluster.nodes[index].process.take());
        let killed = Instant::now();
        while survivor.cluster_status().await?.nodes.iter().any(|node| node.id == victim && node.primaries > 0) {
            ensure!(killed.elapsed() < LONGEST_FAILOVER, "node {victim} still has primaries");
            sleep(Duration::from_millis(200)).await;
        }
        let failover = killed.elapsed();
        let stall = load.stop().await?.since_due.max();

        let began = Instant::now();
        cluster.spawn(index)?;
        cluster.ready().await?;
        Ok(Fault { stall, failover, restart: began.elapsed() })
    }
}

async fn fill(cluster: &Cluster, size: Size) -> Result<Vec<Topic>> {
    let client = cluster.client()?;
    let mut topics = Vec::new();
    for first in (0..size.ranges).step_by(RANGES_PER_TOPIC as usize) {
        let options = TopicOptions::new().ranges(RANGES_PER_TOPIC.min(size.ranges - first));
        // With that, each record is sealed into a segment of its own.
        let options = if size.segments > 1 { options.set("segment.ms", "1") } else { options };
        let topic = Topic::create(&client, options, RECORD_BYTES).await?;
        let producer = topic.producer(&client).await?;
        for _ in 0..size.segments {
            topic.sweep(&producer, 1).await?;
        }
        topic.expect_no_errors()?;
        topics.push(topic);
    }
    Ok(topics)
}

/// Waits for the checkpoint that syncs a file for each range that has been written.
async fn come_to_rest(cluster: &Cluster, look: Duration) {
    let began = Instant::now();
    while began.elapsed() < LONGEST_CHECKPOINT {
        let before = cpu(cluster);
        cluster.settle().await;
        sleep(look).await;
        if cpu(cluster).zip(before).is_none_or(|(to, from)| to - from < look.mul_f64(RESTING_CORES)) {
            return;
        }
    }
}

fn cpu(cluster: &Cluster) -> Option<Duration> {
    cluster.usage().into_iter().map(|usage| Some(usage?.cpu)).sum()
}

/// The most memory that a node has, and that one has had.
fn memory(cluster: &Cluster) -> [Figure; 2] {
    let most = |of: fn(&Usage) -> u64| Figure::bytes(cluster.usage().iter().flatten().map(of).max());
    [most(|usage| usage.resident_bytes), most(|usage| usage.peak_resident_bytes)]
}
