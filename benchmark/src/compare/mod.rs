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
mod tools;
mod workload;
mod writing;

use std::{collections::BTreeMap, fs::File, path::PathBuf, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use rand::seq::SliceRandom;

use self::{
    generator::Span,
    summary::Runs,
    systems::{Route, Running, System, kafka},
    workload::{BATCHED, BULK, SINGLE, WIDE, Workload},
};
use crate::{
    Bench,
    apache_kafka::{ApacheKafka, Jars},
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
    /// The systems to start. Frozen, backlog, reading and growth in stored data ignore this
    #[arg(long, value_delimiter = ',', default_value = "grpc,kafka,nats")]
    systems: Vec<System>,
    /// Also start Apache Kafka from the jars in this folder, such as a release's libs, and measure it synced and not
    #[arg(long, value_name = "DIR")]
    kafka_libs: Option<PathBuf>,
    /// How long that Kafka is loaded before anything is measured
    #[arg(long, default_value = "60s", value_parser = crate::duration)]
    kafka_warm_up: Duration,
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
    /// The time from produce to consume, at half of Kafka's top rate. It needs --kafka-libs
    Delivery,
    /// Batched, with and without 20 readers at the tail
    Tail,
    /// Kafka's own producer and consumer performance tests. It needs --kafka-libs
    Tools,
    /// Bulk through nodes that are not the primary
    Forwarded,
    /// Ten times the connections, and ten times what is in flight
    Overload,
    /// Bulk with a frozen follower
    Frozen,
    /// Ten times the ranges, and ten times the stored data
    Growth,
    /// Reading a backlog
    Backlog,
    /// That, and what a reader of cold data does to writes
    Reading,
}

impl Part {
    fn needs_apache(self) -> bool {
        matches!(self, Self::Delivery | Self::Tools)
    }

    fn name(self) -> String {
        self.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
    }
}

/// What was measured, by workload name and system.
type Results = BTreeMap<(&'static str, System), Runs>;

/// One run of the comparison.
struct Session<'a> {
    args: &'a Compare,
    bench: &'a Bench,
    report: &'a mut Report,
    span: Span,
    jars: Option<Jars>,
    apache: Option<Rc<ApacheKafka>>,
    results: Results,
    /// The rates at which each system's backlog was read for the first time, and again.
    backlogs: [BTreeMap<System, Figure>; 2],
    /// The most bytes of memory that a node has used in the runs that `results` does not hold.
    other_peak: Option<u64>,
}

impl Compare {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        ensure!(!bench.is_remote(), "compare starts its own clusters; give another one by its --kafka address");
        if self.systems.contains(&System::Nats) {
            Nats::program().context("leave NATS out with --systems grpc,kafka, or install it")?;
        }
        let jars = self.kafka_libs.as_deref().map(Jars::find).transpose().context("--kafka-libs cannot be used")?;
        let parts = self.parts()?;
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
        let mut session = Session {
            args: &self,
            bench,
            report,
            span,
            jars: jars.clone(),
            apache: None,
            results: Results::new(),
            backlogs: Default::default(),
            other_peak: None,
        };
        bench.progress.plan(parts.len() + usize::from(jars.is_some()));
        if let Some(jars) = &jars {
            session.warm_apache(jars).await?;
        }
        for part in parts {
            bench.progress.step(part.name());
            let outcome = session.run(part).await;
            session.report.unless_failed(&part.name(), outcome);
        }
        if let Some(most) = session.peak_memory() {
            session.report.target("a node's peak memory, in any workload", most, Bound::AtMost(MAX_NODE_BYTES));
        }
        if let Some(path) = &self.svg {
            let written = std::fs::write(path, chart::draw(&session.results, &session.backlogs));
            session.report.unless_failed("the chart", written.with_context(|| format!("cannot write {path:?}")));
        }
        Ok(())
    }

    fn parts(&self) -> Result<Vec<Part>> {
        let can_run = |part: &Part| self.kafka_libs.is_some() || !part.needs_apache();
        if let Some(part) = self.only.iter().find(|part| !can_run(part)) {
            bail!("the part {} needs Apache Kafka; name its jars with --kafka-libs", part.name());
        }
        // Reading includes the backlog.
        let all = Part::value_variants().iter().copied().filter(|part| can_run(part) && *part != Part::Backlog);
        Ok(if self.only.is_empty() { all.collect() } else { self.only.clone() })
    }
}

impl Session<'_> {
    async fn run(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Bulk => self.bulk().await,
            Part::Batched => self.batched().await,
            Part::Single => self.single().await,
            Part::Wide => self.wide().await,
            Part::Latency => self.latency().await,
            Part::Delivery => self.delivery().await,
            Part::Tail => self.tail().await,
            Part::Tools => self.tools().await,
            Part::Forwarded => self.forwarded().await,
            Part::Overload => self.overload().await,
            Part::Frozen => self.frozen().await,
            Part::Growth => self.growth().await,
            Part::Backlog => self.backlog().await,
            Part::Reading => self.reading().await,
        }
    }

    /// Starts Kafka, and loads it until Java's compiler has brought it to its speed.
    async fn warm_apache(&mut self, jars: &Jars) -> Result<()> {
        self.bench.progress.step(format!("starting and warming up {}", jars.version));
        let kafka = Rc::new(ApacheKafka::start(self.bench, jars).await?);
        let running = Running::Apache(kafka.clone(), &[]);
        let loads = [Workload { readers: BATCHED.ranges, ..BATCHED }, BULK, SINGLE, WIDE, BATCHED];
        let measured = self.args.kafka_warm_up / loads.len() as u32;
        for load in loads {
            running.measure(load, Route::ToPrimary, Span { warm_up: Duration::ZERO, measured, ..self.span }).await?;
        }
        self.report.note(format!("{} does not sync a write unless flush.messages is set.", jars.version));
        self.apache = Some(kafka);
        Ok(())
    }

    async fn start(&mut self, system: System) -> Result<Running> {
        let apache = || self.apache.clone().context("Kafka is not running; name its jars with --kafka-libs");
        Ok(match system {
            System::Grpc => Running::Grpc(Cluster::open(self.bench, 3).await?),
            System::Kafka => Running::Kafka(Cluster::open(self.bench, 3).await?),
            System::Apache => Running::Apache(apache()?, &[]),
            System::ApacheSynced => Running::Apache(apache()?, &[("flush.messages", "1")]),
            System::Given => Running::Given(self.args.kafka.clone().context("no cluster was given")?),
            System::Nats => {
                let nats = Nats::start(self.bench).await?;
                let note = format!("{} ran with its defaults, under which it does not sync a write.", nats.version);
                self.report.note(note);
                Running::Nats(Box::new(nats))
            }
        })
    }

    /// Starts the systems, and leaves out any that fail to.
    async fn start_all(&mut self, systems: &[System]) -> Vec<(System, Running)> {
        let mut running = Vec::new();
        for &system in systems {
            let started = self.start(system).await;
            running.extend(self.report.unless_failed(system.name(), started).map(|started| (system, started)));
        }
        running
    }

    fn systems(&self) -> Vec<System> {
        let apache = self.apache.iter().flat_map(|_| System::APACHE);
        self.args.systems.iter().copied().chain(apache).chain(self.args.kafka.as_ref().map(|_| System::Given)).collect()
    }

    fn systems_but(&self, left_out: &[System]) -> Vec<System> {
        self.systems().into_iter().filter(|system| !left_out.contains(system)).collect()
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
        let mut running = self.start_all(systems).await;
        let mut results = Results::new();
        for _ in 0..self.args.repeats {
            for &(workload, route) in cases {
                for (system, running) in &running {
                    settle_disk();
                    let run = running.measure(workload, route, self.span).await;
                    let what = format!("{} ({})", workload.name, system.name());
                    let Some(run) = self.report.unless_failed(&what, run) else { continue };
                    let empty = Runs { workload, runs: Vec::new() };
                    results.entry((workload.name, *system)).or_insert(empty).runs.push(run);
                }
            }
            settle_disk();
            self.report.unless_failed("the machine's limit", also());
            // Otherwise the same system would always run while the disk recovers from another.
            running.shuffle(&mut rand::rng());
        }
        for (workload, _) in cases {
            systems.iter().for_each(|&system| self.keep(system, results.remove(&(workload.name, system))));
        }
        Ok(())
    }

    fn keep(&mut self, system: System, runs: impl IntoIterator<Item = Runs>) {
        for runs in runs {
            self.report.row("Writing", runs.to_row(system.name()));
            if runs.workload.readers > 0 {
                self.report.row("From produce to consume", runs.to_delivery_row(system.name()));
            }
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

    /// Sets the target that the figure `of`, divided by a rival's for the same workload, is within `bound`.
    fn hold_to(
        &mut self,
        rival: System,
        (workload, what): (Workload, &str),
        of: impl Fn(&Runs) -> Figure,
        bound: Bound,
    ) {
        let theirs = self.figure(workload, rival, &of);
        let rival = if rival == System::Nats { "NATS" } else { "unsynced Kafka" };
        self.hold((workload, &format!("{what} over {rival}")), of, |_, _| theirs, bound);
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
