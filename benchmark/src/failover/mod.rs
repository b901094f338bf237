//! `failover`: how long writes stall when a node fails, that load alone fails no node, and how long a restart takes.

mod faults;
mod full_load;
mod restart;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

use self::faults::Fault;
use crate::{Bench, report::Report, up_to};

#[derive(Args)]
pub struct Failover {
    /// Run only these parts
    #[arg(long, value_delimiter = ',', default_value = "faults,load,restart")]
    only: Vec<Part>,
    /// The faults to cause
    #[arg(long, value_delimiter = ',', default_value = "none,kill,freeze,cut,term", conflicts_with = "server")]
    faults: Vec<Fault>,
    /// The numbers of ranges to cause them with
    #[arg(long, value_delimiter = ',', default_value = "12,10000", value_parser = clap::value_parser!(u32).range(3..=50_000))]
    ranges: Vec<u32>,
    /// How often each fault and each restart is repeated, in a new cluster
    #[arg(long, default_value = "3", value_parser = up_to(100), conflicts_with = "server")]
    trials: u32,
    /// How long the full load lasts; with --server, also how long to watch for a fault that you cause
    #[arg(long, default_value = "60s", value_parser = crate::duration)]
    duration: Duration,
    /// The data stored before a restart, which is also measured with ten times as much
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = crate::data_size, conflicts_with = "server")]
    restart_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// How long writes stall after each fault
    Faults,
    /// Full load, which must cause no failover
    Load,
    /// The time to restart, at one and at ten times the data
    Restart,
}

impl Failover {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        for part in Part::value_variants().iter().filter(|part| self.only.contains(part)) {
            match (part, bench.is_remote()) {
                (Part::Faults, false) => faults::run(bench, &self, report).await?,
                (Part::Faults, true) => faults::watch(bench, self.ranges[0], self.duration, report).await?,
                (Part::Load, _) => full_load::run(bench, self.duration, report).await?,
                (Part::Restart, false) => restart::run(bench, self.restart_bytes, self.trials, report).await?,
                (Part::Restart, true) => report.note("Restarts are timed only on nodes that this program starts."),
            }
        }
        Ok(())
    }
}
