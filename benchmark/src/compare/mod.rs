//! `compare`: the same workloads on Rangelog, on other brokers and on the bare disk, taking turns within one run.
//!
//! A machine's speed drifts, so only figures that were taken side by side are ever divided by each other.

mod chart;
mod generator;
mod limits;
mod reading;
mod strain;
mod summary;
mod systems;
mod workload;

use std::{collections::BTreeMap, fs::File, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use self::{
    generator::Span,
    summary::Runs,
    systems::{Route, Running, System, kafka},
    workload::{BATCHED, BULK, LATENCY, NARROW, PACED, SINGLE, WIDE, Workload},
};
use crate::{
    Bench,
    cluster::{Cluster, free_bytes},
    nats::Nats,
    report::{Bound, Figure, Report, Row, Unit, median, spread},
    up_to,
};

const MAX_NODE_BYTES: f64 = (256 << 20) as f64;

#[derive(Args)]
pub struct Compare {
    /// The parts to run [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// The systems to start. Frozen, reading and growth in stored data are Rangelog's own, and ignore this
    #[arg(long, value_delimiter = ',', default_value = "grpc,kafka,nats")]
    systems: Vec<System>,
    /// Also measure the Kafka-protocol cluster that has a broker at this address, in topics named bench-*
    #[arg(long, value_name = "HOST:PORT")]
    kafka: Option<String>,
    /// How often each measurement is taken
    #[arg(long, default_value = "3", value_parser = up_to(100))]
    repeats: u32,
    /// How long each load runs before it is measured
    #[arg(long, default_value = "1s", value_parser = crate::duration)]
    warm_up: Duration,
    /// How long each load is measured
    #[arg(long, default_value = "5s", value_parser = crate::duration)]
    duration: Duration,
    /// End a load early once it has written this much
    #[arg(long, value_name = "SIZE", default_value = "8GiB", value_parser = crate::data_size)]
    max_bytes: u64,
    /// How much is stored for the parts that need a backlog
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = crate::data_size)]
    backlog: u64,
    /// Draw the results in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Large batches, against the disk's limit
    Bulk,
    /// Middling batches, one at a time on each connection
    Batched,
    /// Single records on many connections
    Single,
    /// Small batches on 240 ranges, and on 6
    Wide,
    /// One record at a time, back to back and at a fixed rate
    Latency,
    /// Bulk through nodes that are not the primary
    Forwarded,
    /// Ten times the connections, and ten times what is in flight
    Overload,
    /// Bulk with a frozen follower
    Frozen,
    /// Ten times the ranges, and ten times the stored data
    Growth,
    /// Reading a backlog, and what a reader of cold data does to writes
    Reading,
}

/// What was measured, by workload name and system.
type Results = BTreeMap<(&'static str, System), Runs>;

/// One run of the comparison.
struct Session<'a> {
    args: &'a Compare,
    bench: &'a Bench,
    report: &'a mut Report,
    span: Span,
    results: Results,
    /// The most bytes of memory that a node has used in the runs that `results` does not hold.
    other_peak: Option<u64>,
}

impl Compare {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        ensure!(!bench.is_remote(), "compare starts its own clusters; give another one by its --kafka address");
        if self.systems.contains(&System::Nats) {
            Nats::program().context("leave NATS out with --systems grpc,kafka, or install it")?;
        }
        if let Some(path) = &self.svg {
            // The file is opened now, so that a wrong path fails before minutes of measuring.
            File::options().create(true).append(true).open(path).with_context(|| format!("cannot write {path:?}"))?;
        }
        if let Some(address) = &self.kafka {
            let replicas = kafka::replicas_at(address).await.context("cannot use the cluster of --kafka")?;
            report.note(format!("The number of replicas in the cluster of --kafka was {replicas}."));
        }
        // A load may write a quarter of the free disk, so that its three copies leave a quarter free.
        let room = free_bytes(&bench.options.dir).map_or(u64::MAX, |free| free / 4);
        let span = Span { warm_up: self.warm_up, measured: self.duration, max_bytes: self.max_bytes.min(room) };
        let mut session = Session { args: &self, bench, report, span, results: Results::new(), other_peak: None };
        let parts = if self.only.is_empty() { Part::value_variants() } else { &self.only };
        bench.progress.plan(parts.len());
        for &part in parts {
            bench.progress.step(part.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default());
            session.run(part).await?;
        }
        if let Some(most) = session.peak_memory() {
            session.report.target("a node's peak memory, in any workload", most, Bound::AtMost(MAX_NODE_BYTES));
        }
        if let Some(path) = &self.svg {
            std::fs::write(path, chart::draw(&session.results)).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(())
    }
}

impl Session<'_> {
    async fn run(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Bulk => self.bulk().await,
            Part::Batched => self.against_nats(BATCHED, 5.0).await,
            Part::Single => self.against_nats(SINGLE, 3.0).await,
            Part::Wide => self.wide().await,
            Part::Latency => self.latency().await,
            Part::Forwarded => self.forwarded().await,
            Part::Overload => self.overload().await,
            Part::Frozen => self.frozen().await,
            Part::Growth => self.growth().await,
            Part::Reading => self.reading().await,
        }
    }

    async fn bulk(&mut self) -> Result<()> {
        let dir = &self.bench.options.dir;
        let duration = self.span.measured;
        let mut rates = Vec::new();
        let cases = [(BULK, Route::ToPrimary)];
        self.take_turns(&self.systems(), &cases, || limits::disk(dir, duration).map(|rate| rates.push(rate))).await?;
        let limit = self.report_rates("The machine", ("limit", "three writers that overwrite and sync, each"), rates);
        self.hold((BULK, "throughput over the disk's limit"), Runs::throughput, |_, _| limit, Bound::AtLeast(0.6));
        Ok(())
    }

    async fn against_nats(&mut self, workload: Workload, times: f64) -> Result<()> {
        self.measure(&self.systems(), &[workload]).await?;
        let nats = self.figure(workload, System::Nats, Runs::records_per_second);
        self.hold((workload, "rate over NATS"), Runs::records_per_second, |_, _| nats, Bound::AtLeast(times));
        Ok(())
    }

    async fn wide(&mut self) -> Result<()> {
        // NATS would need a Raft group for each of the ranges.
        let systems = Vec::from_iter(self.systems().into_iter().filter(|&system| system != System::Nats));
        self.measure(&systems, &[WIDE, NARROW]).await?;
        self.hold_rate(WIDE, NARROW, 0.8);
        Ok(())
    }

    async fn latency(&mut self) -> Result<()> {
        self.measure(&self.systems(), &[LATENCY, PACED]).await?;
        for workload in [LATENCY, PACED] {
            for (what, quantile, times) in [("p50 over NATS", 0.5, 1.5), ("p99 over NATS", 0.99, 2.0)] {
                let nats = self.figure(workload, System::Nats, |runs| runs.latency(quantile));
                self.hold((workload, what), |runs| runs.latency(quantile), |_, _| nats, Bound::AtMost(times));
            }
        }
        Ok(())
    }

    fn systems(&self) -> Vec<System> {
        self.args.systems.iter().copied().chain(self.args.kafka.as_ref().map(|_| System::Given)).collect()
    }

    fn rangelog_systems(&self) -> Vec<System> {
        System::RANGELOG.into_iter().filter(|system| self.args.systems.contains(system)).collect()
    }

    async fn measure(&mut self, systems: &[System], workloads: &[Workload]) -> Result<()> {
        let cases = Vec::from_iter(workloads.iter().map(|&workload| (workload, Route::ToPrimary)));
        self.take_turns(systems, &cases, || Ok(())).await
    }

    /// Starts the systems afresh. In each repeat, every system runs every case in turn, and then `also` is called.
    async fn take_turns(
        &mut self,
        systems: &[System],
        cases: &[(Workload, Route)],
        mut also: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut running = Vec::new();
        for &system in systems {
            let started = Running::start(system, self.bench, self.args.kafka.as_deref().unwrap_or_default()).await?;
            if let Running::Nats(nats) = &started {
                self.report
                    .note(format!("{} ran with its defaults, under which it does not sync a write.", nats.version));
            }
            running.push((system, started));
        }
        let mut results = Results::new();
        for _ in 0..self.args.repeats {
            for &(workload, route) in cases {
                for (system, running) in &running {
                    settle_disk();
                    let run = running.measure(workload, route, self.span).await.context(system.name())?;
                    let empty = Runs { workload, runs: Vec::new() };
                    results.entry((workload.name, *system)).or_insert(empty).runs.push(run);
                }
            }
            settle_disk();
            also()?;
            // The order rotates, so that the same system does not always run while the disk recovers from another.
            running.rotate_left(systems.len().min(1));
        }
        for (workload, _) in cases {
            systems.iter().for_each(|&system| self.keep(system, results.remove(&(workload.name, system))));
        }
        Ok(())
    }

    fn keep(&mut self, system: System, runs: impl IntoIterator<Item = Runs>) {
        for runs in runs {
            self.report.row("Writing", runs.to_row(system.name()));
            self.report.note(format!("{}.", runs.workload));
            self.results.insert((runs.workload.name, system), runs);
        }
    }

    /// Reports the throughputs of some repeats, in a row that begins with `what` under `heading`. Returns the median.
    fn report_rates(&mut self, table: &str, (heading, what): (&'static str, &str), rates: Vec<f64>) -> Figure {
        let rate = median(Unit::BytesPerSecond, rates.clone());
        let row = Row::default().text(heading, what).figure("throughput", rate);
        self.report.row(table, row.figure("spread", spread(rates)));
        rate
    }

    fn figure(&self, workload: Workload, system: System, of: impl Fn(&Runs) -> Figure) -> Figure {
        self.results.get(&(workload.name, system)).map_or(Figure::new(Unit::Number, None), of)
    }

    /// For each of Rangelog's protocols, sets the target that the figure `of`, divided by `base`, is within `bound`.
    fn hold(
        &mut self,
        (workload, what): (Workload, &str),
        of: impl Fn(&Runs) -> Figure,
        base: impl Fn(&Self, System) -> Figure,
        bound: Bound,
    ) {
        for system in System::RANGELOG {
            if let Some(runs) = self.results.get(&(workload.name, system)) {
                let ratio = of(runs).over(base(self, system));
                self.report.target(format!("{}: {what} ({})", workload.name, system.name()), ratio, bound);
            }
        }
    }

    /// Sets the target that a workload's rate is at least `share` of that of `base` on the same protocol.
    fn hold_rate(&mut self, workload: Workload, base: Workload, share: f64) {
        let what = format!("rate over that of \"{}\"", base.name);
        let rate = Runs::records_per_second;
        self.hold((workload, &what), rate, |it, system| it.figure(base, system, rate), Bound::AtLeast(share));
    }

    fn note_memory(&mut self, cluster: &Cluster) {
        let peak = cluster.usage().into_iter().flatten().map(|usage| usage.peak_resident_bytes).max();
        self.other_peak = self.other_peak.max(peak);
    }

    fn peak_memory(&self) -> Option<Figure> {
        let ours = self.results.iter().filter(|((_, system), _)| System::RANGELOG.contains(system));
        let peaks = ours.filter_map(|(_, runs)| runs.peak_memory().value).chain(self.other_peak.map(|it| it as f64));
        Some(Figure::new(Unit::Bytes, peaks.reduce(f64::max)?))
    }
}

/// Writes out what the last system left in the page cache, which would otherwise be done in the next one's turn.
fn settle_disk() {
    rustix::fs::sync();
}
