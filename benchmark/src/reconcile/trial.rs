//! One cluster of three nodes, one of them the observed frontend, with one design and one number of ranges.
//!
//! While it is measured, a producer writes through the frontend to one range of a healthy primary, and a small topic
//! comes and goes so that the metadata keeps changing. Every other range is idle, so none is spared its probe.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result, ensure};
use rangelog_client::{Client, TopicOptions};
use rangelog_protocol::units::format_duration;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::{Case, Design, Primaries, Reconcile, baseline::CUT_OFF, frontend::Frontend, instruments::Instruments};
use crate::{
    Bench,
    cluster::Cluster,
    load::{Paced, Schedule},
    report::{Figure, Unit},
    timings::Timings,
    topic::{Topic, fresh_name},
};

pub const SLOWNESS: Duration = Duration::from_millis(5);
pub const PRODUCE_RATE: u32 = 500;
pub const RECORD_BYTES: usize = 100;

/// The frontend's index. It is node 3, which is the least likely to lead Raft.
const FRONTEND: usize = 2;
const CHANGE_INTERVAL: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(25);
/// How long a case may run over, for want of a whole cycle.
const OVERTIME: Duration = Duration::from_secs(120);
/// The liveness timeout outlasts any case, so that a frozen node stays a primary.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Measured {
    pub pass: Figure,
    pub cycle: Figure,
    pub probing: Figure,
    pub probed: Figure,
    pub tick_cpu: Figure,
    pub mailbox_p99: Figure,
    pub produce_p99: Figure,
}

pub struct Trial {
    /// The frontend is declared before `cluster`, so that it stops before its directory is removed.
    frontend: Frontend,
    cluster: Cluster,
    topic: Topic,
    design: Design,
    duration: Duration,
    /// The primary that may be frozen, and the one that is written to.
    victim: u32,
    healthy: u32,
}

impl Trial {
    /// Starts a cluster for the first case that is to be measured in it.
    pub async fn set_up(bench: &Bench, args: &Reconcile, (primaries, ranges, design): Case) -> Result<Self> {
        let settings = [("liveness.timeout", format_duration(LIVENESS_TIMEOUT))];
        let mut cluster = Cluster::lay_out(bench, 3, primaries == Primaries::Slow, &settings)?;
        (0..FRONTEND).try_for_each(|index| cluster.spawn(index))?;
        let mut settings = cluster.nodes[FRONTEND].settings.clone();
        settings.push(("reconcile.interval".to_owned(), format_duration(args.interval)));
        let frontend = Frontend::start(&settings, design).await?;
        cluster.ready().await?;
        wait_until("the frontend to be ready", OVERTIME, || frontend.is_ready()).await?;

        let client = cluster.client()?;
        let topic = Topic::create(&client, TopicOptions::new().ranges(ranges), RECORD_BYTES).await?;
        topic.sweep(&topic.producer(&client).await?, 1).await?;
        cluster.settle().await;
        let (victim, healthy) = if cluster.leader().await? == 2 { (1, 2) } else { (2, 1) };
        Ok(Self { frontend, cluster, topic, design, duration: args.duration, victim, healthy })
    }

    pub async fn measure(&mut self, primaries: Primaries, of_process: &Instruments) -> Result<Measured> {
        let frontend = &self.cluster.nodes[FRONTEND];
        let client = frontend.client()?;
        let routes = frontend.routes(self.topic.name()).await?;
        let range = routes.first_range(|primary| primary == self.healthy).context("the healthy node leads no range")?;
        let producer = self.topic.producer(&client).await?;
        self.topic.send(&producer, Some(range), 1).await?.await;
        self.impose(primaries, true)?;

        let load = Paced::start(&self.topic, producer, vec![range], Schedule::from_now(PRODUCE_RATE));
        let baseline = match self.design {
            Design::Rangelog => None,
            Design::Baseline => Some(self.frontend.start_baseline().await?),
        };
        of_process.reset();
        let instruments = baseline.as_ref().map_or(of_process, |baseline| &baseline.instruments);
        // Rangelog's first cycle is left out, since it began before `impose`. The baseline has no such cycle.
        let stale_cycles = usize::from(baseline.is_none());
        let began = Instant::now();
        let is_done = || began.elapsed() >= self.duration && instruments.cycle.count() > stale_cycles;
        tokio::select! {
            done = wait_until("a whole cycle", self.duration.max(CUT_OFF) + OVERTIME, is_done) => done?,
            failed = change_metadata(&client) => failed.context("cannot change the metadata")?,
        }
        let mut measured = summarise(instruments, stale_cycles);
        drop(baseline);
        measured.produce_p99 = load.stop().await?.since_due.p99().into();

        let is_unmoved = self.cluster.nodes[FRONTEND].routes(self.topic.name()).await? == routes;
        ensure!(is_unmoved, "primaries moved during the measurement, which therefore is not of the case it names");
        self.impose(primaries, false)?;
        self.topic.expect_no_errors()?;
        Ok(measured)
    }

    pub async fn finish(self) -> Result<()> {
        self.topic.verify().await
    }

    fn impose(&mut self, primaries: Primaries, is_on: bool) -> Result<()> {
        match primaries {
            Primaries::Healthy => {}
            Primaries::Slow => self.cluster.proxies.slow_down(if is_on { SLOWNESS } else { Duration::ZERO }),
            Primaries::Frozen => {
                self.cluster.process(self.victim)?.signal(if is_on { Signal::STOP } else { Signal::CONT })?;
            }
        }
        Ok(())
    }
}

/// Makes every figure but `produce_p99`, which the caller fills in once the producer has stopped.
fn summarise(instruments: &Instruments, stale_cycles: usize) -> Measured {
    let is_cut_off = instruments.was_cut_off.load(Relaxed);
    let cpu = instruments.cpu_nanoseconds.load(Relaxed);
    let probed = instruments.probed_ranges.load(Relaxed);
    let passes = instruments.pass.take();
    let cycles = instruments.cycle.take();
    let median = |samples: &[Duration], skip| {
        Figure::from(samples.iter().copied().skip(skip).collect::<Timings>().p50()).cut_off(is_cut_off)
    };
    Measured {
        pass: median(&passes, 0),
        cycle: median(&cycles, stale_cycles),
        probing: median(&instruments.probing.take(), stale_cycles),
        probed: Figure::new(Unit::Count, probed as f64 / cycles.len() as f64),
        tick_cpu: cpu.checked_div(passes.len() as u64).filter(|&cpu| cpu > 0).map(Duration::from_nanos).into(),
        mailbox_p99: Figure::from(Timings::from_iter(instruments.mailbox_delay.take()).p99()).cut_off(is_cut_off),
        produce_p99: Figure::new(Unit::Seconds, None),
    }
}

/// Creates and deletes a topic, in turns, until it is dropped or fails.
async fn change_metadata(client: &Client) -> Result<()> {
    loop {
        let name = fresh_name();
        client.create_topic(&name, TopicOptions::new()).await?;
        sleep(CHANGE_INTERVAL).await;
        client.delete_topic(&name).await?;
        sleep(CHANGE_INTERVAL).await;
    }
}

async fn wait_until(what: &str, patience: Duration, is_so: impl Fn() -> bool) -> Result<()> {
    let deadline = Instant::now() + patience;
    while !is_so() {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(POLL).await;
    }
    Ok(())
}
