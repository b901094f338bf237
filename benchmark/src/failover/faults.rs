//! How long writes stall when one of three nodes fails.
//!
//! A stall is the longest that any record waits for its acknowledgement. One producer writes steadily to a sample of
//! the ranges throughout. Another writes to every range at the moment of the fault, so that the slowest of them counts.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rangelog_client::TopicOptions;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::Failover;
use crate::{
    Bench,
    cluster::{Cluster, Routes},
    load::{Paced, Schedule},
    report::{Bound, Report, Row},
    timings::Timings,
    topic::Topic,
};

const NODES: u32 = 3;
const RECORD_BYTES: usize = 100;
const STEADY_RATE: u32 = 600;
const STEADY_RANGES_PER_NODE: usize = 4;

/// How long the steady load runs before the fault, and after all seems well again.
const MARGIN: Duration = Duration::from_millis(750);
const EXIT_PATIENCE: Duration = Duration::from_secs(30);

/// From this many ranges on, a stall may take twice as long.
const MANY_RANGES: u32 = 10_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Fault {
    /// No fault: what the measurement itself costs
    None,
    /// SIGKILL
    Kill,
    /// SIGSTOP
    Freeze,
    /// The node hears none of its peers and they do not hear it, but clients still reach it
    Cut,
    /// SIGTERM
    Term,
}

impl Fault {
    fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Kill => "kill -9",
            Self::Freeze => "freeze",
            Self::Cut => "cut",
            Self::Term => "SIGTERM",
        }
    }

    fn longest_stall_seconds(self, ranges: u32) -> Option<f64> {
        let seconds = match self {
            Self::None => return None,
            Self::Kill | Self::Term => 0.5,
            Self::Freeze | Self::Cut => 2.0,
        };
        Some(if ranges >= MANY_RANGES { 2.0 * seconds } else { seconds })
    }

    fn cause(self, cluster: &mut Cluster, victim: u32) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Kill => cluster.process(victim)?.signal(Signal::KILL),
            Self::Freeze => cluster.process(victim)?.signal(Signal::STOP),
            Self::Cut => cluster.proxies.cut_off(victim),
            Self::Term => cluster.process(victim)?.signal(Signal::TERM),
        }
    }

    /// The victims that are worth measuring: each one's name in the report, and whether it is the Raft leader.
    fn victims(self) -> &'static [(&'static str, bool)] {
        if self == Self::None { &[("-", false)] } else { &[("Raft follower", false), ("Raft leader", true)] }
    }
}

pub(super) async fn run(bench: &Bench, args: &Failover, report: &mut Report) -> Result<()> {
    let Failover { ref faults, ranges: ref sizes, trials, .. } = *args;
    bench.progress.plan(sizes.len() * faults.iter().map(|it| it.victims().len()).sum::<usize>() * trials as usize);
    let mut all_errors = 0;
    for (&ranges, &fault) in sizes.iter().flat_map(|ranges| faults.iter().map(move |fault| (ranges, fault))) {
        let mut worst = None;
        for &(victim, of_leader) in fault.victims() {
            let mut stalls = Timings::default();
            let mut errors = 0;
            for number in 1..=trials {
                bench.progress.step(format!("{ranges} ranges, {}, {victim}, trial {number}", fault.name()));
                let (stall, topic) = trial(bench, ranges, fault, of_leader).await?;
                stalls.record(stall);
                errors += topic.errors();
                topic.first_error().into_iter().for_each(|error| report.note(format!("A record failed: {error}")));
            }
            let row = Row::default().figure("ranges", ranges).text("fault", fault.name()).text("victim", victim);
            let row = row.figure("median stall", stalls.p50()).figure("worst stall", stalls.max());
            report.row("Faults", row.figure("errors", errors));
            worst = worst.max(stalls.max());
            all_errors += errors;
        }
        if let Some(bound) = fault.longest_stall_seconds(ranges) {
            report.target(format!("stall after {}, {ranges} ranges", fault.name()), worst.into(), Bound::AtMost(bound));
        }
    }
    report.no_errors("errors at the client during faults", all_errors);
    Ok(())
}

async fn trial(bench: &Bench, ranges: u32, fault: Fault, of_leader: bool) -> Result<(Duration, Topic)> {
    // Proxies would hide that a dead node's port refuses connections, so only a cut has them.
    let mut cluster = Cluster::lay_out(bench, NODES, fault == Fault::Cut, &[])?.start().await?;
    let client = cluster.client()?;
    let topic = Topic::create(&client, TopicOptions::new().ranges(ranges), RECORD_BYTES).await?;
    let sweeper = topic.producer(&client).await?;
    let steady = topic.producer(&cluster.client()?).await?;
    topic.sweep(&sweeper, 1).await?;
    cluster.settle().await;

    let routes = cluster.nodes[0].routes(topic.name()).await?;
    let load = Paced::start(&topic, steady, sample(&routes), Schedule::from_now(STEADY_RATE));
    sleep(MARGIN).await;
    let leader = cluster.leader().await?;
    let victim = if of_leader { leader } else { leader % NODES + 1 };
    let is_primary = routes.primaries.contains(&Some(victim));
    ensure!(is_primary, "node {victim} leads no range, so its failure would show nothing");

    let struck = Instant::now();
    fault.cause(&mut cluster, victim)?;
    topic.sweep(&sweeper, 1).await?;
    let swept = struck.elapsed();
    while fault == Fault::Term && !cluster.process(victim)?.has_exited() {
        ensure!(struck.elapsed() < EXIT_PATIENCE, "node {victim} did not exit on SIGTERM");
        sleep(Duration::from_millis(10)).await;
    }
    sleep(MARGIN).await;
    let stall = load.stop().await?.since_due.max().unwrap_or_default().max(swept);

    // The victim is still down, so the survivors alone must have every record.
    let survivor = &cluster.nodes[(victim % NODES) as usize];
    topic.verify_with([survivor.client()?.reader(topic.name())]).await?;
    Ok((stall, topic))
}

/// Times the stall of a fault that someone else causes.
pub(super) async fn watch(bench: &Bench, ranges: u32, duration: Duration, report: &mut Report) -> Result<()> {
    bench.progress.plan(1);
    bench.progress.step(format!("writing for {duration:?}: kill, pause or isolate a node now"));
    let cluster = Cluster::open(bench, NODES).await?;
    let client = cluster.client()?;
    let topic = Topic::create(&client, TopicOptions::new().ranges(ranges), RECORD_BYTES).await?;
    let producer = topic.producer(&client).await?;
    let routes = cluster.nodes[0].routes(topic.name()).await?;
    let load = Paced::start(&topic, producer, sample(&routes), Schedule::from_now(STEADY_RATE));
    sleep(duration).await;
    let waits = load.stop().await?.since_due;

    let row = Row::default().figure("ranges", ranges).figure("p50", waits.p50()).figure("worst stall", waits.max());
    report.row("Steady writes", row.figure("errors", topic.errors()));
    report.no_errors("errors at the client during faults", topic.errors());
    report.note("With --server no fault is caused. The stall is that of whatever you did to the cluster meanwhile.");
    topic.first_error().into_iter().for_each(|error| report.note(format!("A record failed: {error}")));
    topic.finish().await
}

/// A few ranges of every primary, from all over the topic.
fn sample(routes: &Routes) -> Vec<u32> {
    let mut by_primary: BTreeMap<_, Vec<u32>> = BTreeMap::new();
    (0..).zip(&routes.primaries).for_each(|(range, primary)| by_primary.entry(primary).or_default().push(range));
    let spread = |ranges: Vec<u32>| {
        let step = ranges.len().div_ceil(STEADY_RANGES_PER_NODE);
        ranges.into_iter().rev().step_by(step)
    };
    by_primary.into_values().flat_map(spread).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steady_load_reaches_every_primary_even_if_they_take_turns() {
        let routes = Routes { node: 1, primaries: (0..9000).map(|range| Some(range % 3)).collect() };
        let primaries: Vec<u32> = sample(&routes).iter().map(|range| range % 3).collect();
        assert_eq!(primaries, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]);
    }
}
