//! `reconcile`: what it costs a frontend to keep its horizons fresh, beside the design that this one replaces.

mod baseline;
mod chart;
mod frontend;
mod instruments;
mod memory;
mod on_demand;
mod outside;
mod trial;

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use rangelog_protocol::units::format_duration;

use self::{
    instruments::Instruments,
    trial::{Measured, Trial},
};
use crate::{
    Bench,
    report::{Bound, Figure, Report, Row},
};

/// The number of ranges at which the targets are set, and the one that a tick's CPU time is compared with.
const MANY: u32 = 10_000;
const FEWER: u32 = 2000;

#[derive(Args)]
pub struct Reconcile {
    /// Run only these parts
    #[arg(long, value_delimiter = ',', default_value = "cycle,baseline,probe,memory")]
    only: Vec<Part>,
    /// The numbers of ranges
    #[arg(long, value_delimiter = ',', default_value = "10,100,1000,2000,10000")]
    #[arg(value_parser = clap::value_parser!(u32).range(3..=50_000))]
    ranges: Vec<u32>,
    /// The states of the primaries
    #[arg(long, value_delimiter = ',', default_value = "healthy,frozen,slow", conflicts_with = "server")]
    primaries: Vec<Primaries>,
    /// The frontend's reconcile.interval. Far below the usual 1s, it gives many samples in little time
    #[arg(long, default_value = "20ms", value_parser = interval, conflicts_with = "server")]
    interval: Duration,
    /// How long each case is measured, at least
    #[arg(long, default_value = "5s", value_parser = window)]
    duration: Duration,
    /// Draw the cycles' probing times into this file
    #[arg(long, value_name = "FILE", conflicts_with = "server")]
    svg: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Rangelog's reconcile cycle
    Cycle,
    /// One probe per range, one after another, inside the actor
    Baseline,
    /// What a probe on demand adds to a read
    Probe,
    /// The memory of a node with the largest number of ranges
    Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Primaries {
    /// All answer at once
    Healthy,
    /// Every call between nodes takes 5 ms longer
    Slow,
    /// One of the two that the frontend probes is stopped with SIGSTOP
    Frozen,
}

impl Primaries {
    fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Slow => "5 ms slow",
            Self::Frozen => "one frozen",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Design {
    Rangelog,
    Baseline,
}

impl Design {
    fn name(self) -> &'static str {
        match self {
            Self::Rangelog => "Rangelog",
            Self::Baseline => "baseline",
        }
    }
}

/// What one measurement is of: the state of the primaries, the number of ranges and the design.
type Case = (Primaries, u32, Design);
/// Cases sort in the order in which the report shows them.
type Results = BTreeMap<Case, Measured>;

impl Reconcile {
    pub async fn run(mut self, bench: &Bench, report: &mut Report) -> Result<()> {
        self.ranges.sort_unstable();
        self.ranges.dedup();
        if self.only.contains(&Part::Cycle) && bench.is_remote() {
            outside::run(bench, &self.ranges, self.duration, report).await?;
        } else if !bench.is_remote() {
            self.compare(bench, report).await?;
        }
        if self.only.contains(&Part::Probe) {
            on_demand::run(bench, self.duration, report).await?;
        }
        if bench.is_remote() {
            report.note(
                "The baseline, slow and frozen primaries, CPU time and memory need nodes that this program starts.",
            );
        } else if self.only.contains(&Part::Memory) {
            memory::run(bench, self.ranges[self.ranges.len() - 1], report).await?;
        }
        Ok(())
    }

    async fn compare(&self, bench: &Bench, report: &mut Report) -> Result<()> {
        let designs = [(Part::Cycle, Design::Rangelog), (Part::Baseline, Design::Baseline)];
        let designs: Vec<_> = designs.iter().filter(|(part, _)| self.only.contains(part)).map(|it| it.1).collect();
        if designs.is_empty() {
            return Ok(());
        }
        // The file is opened now, so that a wrong path fails before minutes of measuring.
        if let Some(path) = &self.svg {
            let opened = std::fs::File::options().create(true).append(true).open(path);
            opened.with_context(|| format!("cannot write to {path:?}"))?;
        }
        bench.progress.plan(self.ranges.len() * designs.len() * self.primaries.len());
        let instruments = Instruments::install()?;
        let mut results = Results::new();
        // Healthy primaries are reached without a proxy, whose extra hop would count against the baseline most.
        // A frozen one comes after them in the same cluster, so that the two differ in nothing else.
        let clusters = [&[Primaries::Healthy, Primaries::Frozen][..], &[Primaries::Slow]];
        for (&ranges, &design) in self.ranges.iter().flat_map(|it| designs.iter().map(move |design| (it, design))) {
            for states in clusters {
                let mut trial = None;
                for &primaries in states.iter().filter(|it| self.primaries.contains(it)) {
                    bench.progress.step(format!("{ranges} ranges, {}, {}", primaries.name(), design.name()));
                    let case = (primaries, ranges, design);
                    let trial = match &mut trial {
                        Some(trial) => trial,
                        None => trial.insert(Trial::set_up(bench, self, case).await?),
                    };
                    results.insert(case, trial.measure(primaries, &instruments).await?);
                }
                if let Some(trial) = trial {
                    trial.finish().await?;
                }
            }
        }
        tabulate(&results, report);
        judge(&results, report);
        report.note(format!(
            "reconcile.interval is {}. Pass, cycle and probing are medians; \"> \" marks a baseline cut off after {}.",
            format_duration(self.interval),
            format_duration(baseline::CUT_OFF),
        ));
        self.svg.iter().try_for_each(|path| std::fs::write(path, chart::draw(&results))).context("cannot write the SVG")
    }
}

fn tabulate(results: &Results, report: &mut Report) {
    for (&(primaries, ranges, design), measured) in results {
        let row = Row::default()
            .text("primaries", primaries.name())
            .figure("ranges", ranges)
            .text("design", design.name())
            .figure("pass", measured.pass)
            .figure("cycle", measured.cycle)
            .figure("probing per cycle", measured.probing)
            .figure("probed per cycle", measured.probed)
            .figure("CPU per tick", measured.tick_cpu)
            .figure("mailbox p99", measured.mailbox_p99)
            .figure("produce p99", measured.produce_p99);
        report.row("Reconcile", row);
    }
}

/// Holds the results against each target for which both cases were run.
fn judge(results: &Results, report: &mut Report) {
    use Design::{Baseline, Rangelog};
    use Primaries::{Frozen, Healthy, Slow};

    let mut ratio = |what: &str, figure: fn(&Measured) -> Figure, this, that, bound| {
        if let Some((this, that)) = results.get(&this).zip(results.get(&that)) {
            report.target(format!("10,000 ranges: {what}"), figure(this).over(figure(that)), bound);
        }
    };
    for (primaries, bound) in [(Healthy, 50.0), (Slow, 100.0)] {
        let what = format!("probing per cycle, baseline over Rangelog, {}", primaries.name());
        ratio(&what, |it| it.probing, (primaries, MANY, Baseline), (primaries, MANY, Rangelog), Bound::AtLeast(bound));
    }
    let healthy = (Healthy, MANY, Rangelog);
    let frozen = (Frozen, MANY, Rangelog);
    let fewer = (Healthy, FEWER, Rangelog);
    ratio("CPU per tick, over that at 2,000", |it| it.tick_cpu, healthy, fewer, Bound::AtMost(1.5));
    ratio("mailbox p99, one frozen over healthy", |it| it.mailbox_p99, frozen, healthy, Bound::AtMost(2.0));
    ratio("produce p99, one frozen over healthy", |it| it.produce_p99, frozen, healthy, Bound::AtMost(2.0));
}

fn interval(text: &str) -> Result<Duration> {
    let interval = crate::duration(text)?;
    anyhow::ensure!(interval <= Duration::from_secs(1), "use at most 1s");
    Ok(interval)
}

/// Parses `--duration`, which is limited because a node that stays frozen for too long counts as dead.
fn window(text: &str) -> Result<Duration> {
    let window = crate::duration(text)?;
    anyhow::ensure!(window <= Duration::from_secs(120), "use at most 2m");
    Ok(window)
}
