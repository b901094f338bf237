//! Runs seeds of the simulation, fresh or named, one after another.

use std::{
    ops::Range,
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::Parser;
use rangelog_tests::simulation::storm::{self, Plan};

const PROGRESS_EVERY: usize = 100;

/// Runs whole clusters through random faults. For a seed's logs, set RANGELOG_LOG to a filter such as `debug`.
#[derive(Parser)]
struct Arguments {
    /// Seeds to run, each a number or a span like 100..200.
    #[arg(value_parser = span, required_unless_present = "fresh")]
    seeds: Vec<Range<u64>>,
    /// Runs this many seeds from a random place.
    #[arg(long, value_name = "COUNT")]
    fresh: Option<u32>,
    /// Runs short storms whose only workload is transactions.
    #[arg(long)]
    transactions: bool,
    /// Runs short storms whose only workload is a consumer group and a share group.
    #[arg(long, conflicts_with = "transactions")]
    members: bool,
    /// Runs each seed twice, and fails it if the runs differ.
    #[arg(long)]
    replay: bool,
    /// Prints a line for every seed, not only for those that fail.
    #[arg(long, short)]
    verbose: bool,
}

fn span(text: &str) -> Result<Range<u64>, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|_| format!("{text:?} is not a seed; write 7 or 100..200"));
    let span = match text.split_once("..") {
        Some((first, end)) => number(first)?..number(end)?,
        None => number(text).map(|seed| seed..seed.saturating_add(1))?,
    };
    if span.is_empty() { Err(format!("{text:?} holds no seed")) } else { Ok(span) }
}

fn main() -> ExitCode {
    let Arguments { mut seeds, fresh, transactions, members, replay, verbose } = Arguments::parse();
    if let Some(count) = fresh {
        let first = u64::from(rand::random::<u32>());
        println!("fresh seeds: {first}..{}", first + u64::from(count));
        seeds.push(first..first + u64::from(count));
    }
    let began = Instant::now();
    let mut failed = Vec::new();
    let mut runs = 0;
    let mut simulated = Duration::ZERO;
    let mut records = 0;
    let mut commits = 0;
    let mut segments = 0;
    for seed in seeds.into_iter().flatten() {
        let plan = match (transactions, members) {
            (true, _) => Plan::of_transactions(seed),
            (_, true) => Plan::of_members(seed),
            _ => Plan::of(seed),
        };
        match storm::run_plan(&plan) {
            Ok(report) if replay && storm::run_plan(&plan) != Ok(report) => {
                println!("seed {seed} did not replay");
                failed.push(seed);
            }
            Ok(report) => {
                if verbose {
                    println!("seed {seed} passed ({plan}): {report:?}");
                }
                simulated += report.elapsed;
                records += report.acknowledged;
                commits += report.commits;
                segments += report.segments;
            }
            Err(failure) => {
                println!("{failure}\n");
                failed.push(seed);
            }
        }
        runs += 1;
        if runs % PROGRESS_EVERY == 0 {
            println!("{runs} seeds in {:.0?}; {} failed", began.elapsed(), failed.len());
        }
    }
    println!(
        "{} of {runs} seeds passed in {:.0?}: {simulated:.0?} simulated, {records} records, {commits} commits, \
         {segments} segments",
        runs - failed.len(),
        began.elapsed()
    );
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("failed: {failed:?}");
    ExitCode::FAILURE
}
