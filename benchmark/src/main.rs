//! `rangelog-bench`: measures Rangelog on real processes, disks and sockets.
//!
//! Promise: no figure is printed unless every record that was acknowledged on the way to it has been read back.

mod apache_kafka;
mod cluster;
mod compare;
mod consume;
mod elastic;
mod failover;
mod kafka_wire;
mod latency;
mod ledger;
mod load;
mod nats;
mod produce;
mod progress;
mod queue;
mod reconcile;
mod report;
mod scale;
mod subscribe;
mod tier;
mod timings;
mod topic;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail};
use clap::{Args, Parser, Subcommand};
use rangelog_protocol::units;
use tokio::signal::unix::{SignalKind, signal};

use crate::{progress::Progress, report::Report};

const LONGEST_DURATION: Duration = Duration::from_secs(3600);

/// Benchmarks for Rangelog. Each starts a cluster of its own, unless given --server.
#[derive(Parser)]
#[command(name = "rangelog-bench", version)]
struct Cli {
    #[command(subcommand)]
    benchmark: Benchmark,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Benchmark {
    /// The cost of keeping a frontend's horizons fresh, beside that of probing one range at a time
    Reconcile(reconcile::Reconcile),
    /// Memory, throughput, failover, restart and the reconcile pass beside up to a million idle ranges
    Scale(scale::Scale),
    /// Write throughput, records per sync, and what a node spends on them
    Produce(produce::Produce),
    /// Read throughput
    Consume(consume::Consume),
    /// Read throughput from the object store, beside a plain download
    Tier(tier::Tier),
    /// The time to an acknowledgement and to a reader, at fixed rates
    Latency(latency::Latency),
    /// The time from an acknowledgement to a subscriber on another node, and the memory that subscribers take
    Subscribe(subscribe::Subscribe),
    /// How fast workers drain a queue, beside a NATS JetStream work queue
    Queue(queue::Queue),
    /// How long writes stall when a node fails, and how long a restart takes
    Failover(failover::Failover),
    /// How an elastic topic follows a rising and falling load, and what a split costs its writers
    Elastic(elastic::Elastic),
    /// Kafka's clients on an elastic topic, beside a fixed one of as many partitions
    Partitions(elastic::Partitions),
    /// Fixed workloads on both protocols, beside Apache Kafka, NATS JetStream and the bare disk
    Compare(compare::Compare),
}

/// What every benchmark takes.
#[derive(Args)]
#[command(next_help_heading = "For every benchmark")]
struct Options {
    /// Measure the cluster at these addresses, in topics named bench-*, which are deleted afterwards
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',')]
    server: Vec<String>,
    /// Those nodes' HTTP addresses, in the same order [default: each port of --server, plus 2]
    #[arg(long, global = true, value_name = "HOST:PORT,...", value_delimiter = ',', requires = "server")]
    http: Vec<String>,
    /// Where local nodes keep their data while they run
    #[arg(long, global = true, default_value = ".", conflicts_with = "server")]
    dir: PathBuf,
    /// A setting for every local node
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = setting, conflicts_with = "server")]
    set: Vec<(String, String)>,
    /// Print JSON in place of tables
    #[arg(long, global = true)]
    json: bool,
}

/// What a benchmark runs with.
struct Bench {
    options: Options,
    progress: Progress,
}

impl Bench {
    fn is_remote(&self) -> bool {
        !self.options.server.is_empty()
    }

    /// The sizes of the clusters to measure: those `wanted`, unless there is only the one that was given.
    fn cluster_sizes(&self, wanted: &[u32]) -> Vec<u32> {
        if self.is_remote() { vec![self.options.server.len() as u32] } else { wanted.to_vec() }
    }

    async fn run(&self, benchmark: Benchmark, report: &mut Report) -> anyhow::Result<()> {
        match benchmark {
            Benchmark::Reconcile(it) => it.run(self, report).await,
            Benchmark::Scale(it) => it.run(self, report).await,
            Benchmark::Tier(it) => it.run(self, report).await,
            Benchmark::Produce(it) => it.run(self, report).await,
            Benchmark::Consume(it) => it.run(self, report).await,
            Benchmark::Latency(it) => it.run(self, report).await,
            Benchmark::Subscribe(it) => it.run(self, report).await,
            Benchmark::Queue(it) => it.run(self, report).await,
            Benchmark::Failover(it) => it.run(self, report).await,
            Benchmark::Elastic(it) => it.run(self, report).await,
            Benchmark::Partitions(it) => it.run(self, report).await,
            Benchmark::Compare(it) => it.run(self, report).await,
        }
    }
}

fn main() -> ExitCode {
    if let Some(program) = std::env::var_os(cluster::NODE_VARIABLE) {
        return cluster::be_a_node(&program);
    }
    rangelog_runtime::tune_allocator();
    let cli = Cli::parse();
    let mut executor = match cli.benchmark {
        // These run on one thread, so that the load generator takes as little CPU from the brokers as it can.
        Benchmark::Compare(_) | Benchmark::Partitions(_) | Benchmark::Queue(_) => {
            tokio::runtime::Builder::new_current_thread()
        }
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let executor = executor.enable_all().build().context("cannot start threads");
    match executor.and_then(|executor| executor.block_on(run(cli))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Cli { benchmark, options }: Cli) -> anyhow::Result<()> {
    let mut report = Report::new(cluster::describe(&options)?);
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let bench = Bench { options, progress: Progress::new() };
    // Dropping the benchmark is what ends its nodes and removes their data.
    tokio::select! {
        outcome = bench.run(benchmark, &mut report) => outcome.map_err(|error| bench.progress.explain(error))?,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
    let text = if bench.options.json { format!("{:#}\n", report.to_json()) } else { report.to_string() };
    drop(bench);
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot print the report"),
        _ => report.outcome(),
    }
}

fn setting(text: &str) -> anyhow::Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
    rangelog::Settings::default().set(key, value)?;
    Ok((key.to_owned(), value.to_owned()))
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = units::parse_duration(text)?;
    anyhow::ensure!((Duration::from_millis(1)..=LONGEST_DURATION).contains(&duration), "use 1ms to 1h");
    Ok(duration)
}

/// A parser of whole numbers from 1 to `most`.
fn up_to(most: u32) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(most))
}

fn data_size(text: &str) -> anyhow::Result<u64> {
    let bytes = units::parse_size(text)?;
    anyhow::ensure!((1 << 20..=1 << 40).contains(&bytes), "use 1MiB to 1024GiB");
    Ok(bytes)
}

fn record_size(text: &str) -> anyhow::Result<usize> {
    let bytes = units::parse_size(text)?;
    anyhow::ensure!((ledger::ID_BYTES as u64..=4 << 20).contains(&bytes), "use {} to 4MiB", ledger::ID_BYTES);
    Ok(bytes as usize)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_call_that_could_not_be_measured_is_refused_before_anything_starts() {
        let parse = |line: &str| Cli::try_parse_from(["rangelog-bench"].into_iter().chain(line.split(' ')));
        assert!(parse("produce --nodes 1,3 --duration 2s --set journal.bytes=96MiB --json").is_ok());
        for line in [
            "produce --nodes 0",
            "produce --duration 0s",
            "produce --producers 1 --record-bytes 7",
            "produce --set journal.byte=8MiB",
            "produce --server a:1 --set journal.bytes=96MiB",
            "latency --rates 0",
            "reconcile --ranges 2",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
