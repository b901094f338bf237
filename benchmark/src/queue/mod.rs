//! `queue`: how fast workers drain a backlog, beside a NATS JetStream work queue that is driven in the same way.
//!
//! A figure counts only if every record was handed out once and intact, and the broker then says that none is left.

mod jetstream;
mod native;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Bench,
    cluster::{Cluster, Usage},
    nats::Nats,
    report::{Bound, Figure, Report, Row, Unit},
    timings::Timings,
    up_to,
};

/// A lease outlasts any run, so a record that is handed out twice is a fault.
const LEASE: Duration = Duration::from_secs(3600);
const STALL: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Queue {
    /// How many workers compete, each on a connection of its own
    #[arg(long, default_value = "100", value_parser = up_to(1000))]
    workers: u32,
    /// How many records a worker takes at a time
    #[arg(long, value_delimiter = ',', default_value = "1,10", value_parser = up_to(1000))]
    take: Vec<u32>,
    /// The backlog of each measurement
    #[arg(long, default_value = "40000", value_parser = up_to(100_000_000))]
    records: u32,
    /// The size of a record
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = crate::record_size)]
    record_bytes: usize,
    /// Measure Rangelog alone
    #[arg(long)]
    no_nats: bool,
}

/// How a worker acknowledges.
#[derive(Clone, Copy, PartialEq)]
enum Acks {
    /// It sends the acknowledgements with its next take, and waits for both answers.
    WithTake,
    /// It sends them on their own, and waits for the answer before it takes again.
    Apart,
    /// It asks for no answer to them, which only NATS allows.
    Unconfirmed,
}

/// A queue that has been filled with records numbered from 0.
trait Backlog {
    type Worker: Worker;

    /// Workers are spread over the nodes by their `number`.
    async fn worker(&self, number: usize, acks: Acks) -> Result<Self::Worker>;
    fn usage(&self) -> Vec<Option<Usage>>;
    /// Checks that the broker has no record left to hand out or to be acknowledged, and deletes the queue.
    async fn finish(self) -> Result<()>;
}

trait Worker: Send + 'static {
    /// Acknowledges what it holds, and takes up to `most` records without waiting for any. Gives their numbers.
    fn exchange(&mut self, most: u32) -> impl Future<Output = Result<Vec<u64>>> + Send;
}

struct Tally {
    is_taken: Vec<bool>,
    left: usize,
    exchanges: Timings,
    /// When a take last got records. Timing ends there, to leave out how long a broker takes to say that it is empty.
    last_served: Instant,
}

impl Queue {
    pub async fn run(self, bench: &Bench, report: &mut Report) -> Result<()> {
        let has_nats = !self.no_nats;
        if has_nats {
            Nats::program().context("to measure Rangelog alone, give --no-nats")?;
        }
        bench.progress.plan(self.take.len() * if has_nats { 5 } else { 2 });
        for &most in &self.take {
            let cluster = Cluster::open(bench, 3).await?;
            let mut ours = Vec::new();
            for acks in [Acks::WithTake, Acks::Apart] {
                bench.progress.step(format!("Rangelog, {most} at a time, acks {}", acks.name()));
                let backlog = native::Filled::create(&cluster, self.records, self.record_bytes).await?;
                ours.push(self.measure("Rangelog", backlog, most, acks, report).await?);
            }
            drop(cluster);
            if !has_nats {
                continue;
            }
            let nats = Nats::start(bench).await?;
            let mut theirs = Vec::new();
            for acks in [Acks::WithTake, Acks::Apart, Acks::Unconfirmed] {
                bench.progress.step(format!("{}, {most} at a time, acks {}", nats.version, acks.name()));
                let backlog = jetstream::Filled::create(&nats, self.records, self.record_bytes).await?;
                theirs.push(self.measure(&nats.version, backlog, most, acks, report).await?);
            }
            let best = |rates: Vec<f64>| Figure::new(Unit::Count, rates.into_iter().reduce(f64::max));
            let what = format!("Records/s, {most} at a time, Rangelog's best over NATS's best");
            report.target(what, best(ours).over(best(theirs)), Bound::AtLeast(1.0));
        }
        report.note("Each queue is one range or stream with three replicas on disk, and workers use all nodes alike.");
        report.note("Rangelog syncs every lease and acknowledgement on a majority before it answers.");
        Ok(())
    }

    async fn measure(
        &self,
        system: &str,
        backlog: impl Backlog,
        most: u32,
        acks: Acks,
        report: &mut Report,
    ) -> Result<f64> {
        let workers = try_join_all((0..self.workers as usize).map(|number| backlog.worker(number, acks))).await?;
        let usage = || [backlog.usage(), vec![Usage::of(std::process::id())]].concat();

        let left = self.records as usize;
        let before = usage();
        let began = Instant::now();
        let tally = Tally { is_taken: vec![false; left], left, exchanges: Timings::default(), last_served: began };
        let tally = Arc::new(Mutex::new(tally));
        let spawn = |worker| AbortOnDropHandle::new(tokio::spawn(work(worker, most, tally.clone())));
        try_join_all(workers.into_iter().map(spawn).map(async |task| task.await?)).await?;
        let seconds = (tally.lock().last_served - began).as_secs_f64();
        let mut cores = Vec::from_iter(before.into_iter().zip(usage()).map(|(a, b)| Usage::cores(a, b, seconds)));
        backlog.finish().await?;

        let own = cores.remove(cores.len() - 1);
        let per_second = f64::from(self.records) / seconds;
        let exchanges = &tally.lock().exchanges;
        let row = Row::default()
            .text("system", system)
            .figure("workers", self.workers)
            .figure("take", most)
            .text("acks", acks.name())
            .figure("records/s", Figure::new(Unit::Count, per_second))
            .figure("turn p50", exchanges.p50())
            .figure("turn p99", exchanges.p99())
            .figures("CPU", cores)
            .figure("client CPU", own);
        report.row("Queue", row);
        Ok(per_second)
    }
}

impl Acks {
    fn name(self) -> &'static str {
        match self {
            Self::WithTake => "with the take",
            Self::Apart => "apart",
            Self::Unconfirmed => "unconfirmed",
        }
    }
}

async fn work(mut worker: impl Worker, most: u32, tally: Arc<Mutex<Tally>>) -> Result<()> {
    loop {
        let began = Instant::now();
        let taken = timeout(STALL, worker.exchange(most)).await;
        let taken =
            taken.with_context(|| format!("a worker got no answer, with {} records left", tally.lock().left))??;
        let mut tally = tally.lock();
        if taken.is_empty() {
            if tally.left == 0 {
                return Ok(());
            }
            ensure!(tally.last_served.elapsed() < STALL, "{} records were never handed out", tally.left);
            continue;
        }
        tally.last_served = Instant::now();
        tally.exchanges.record(began.elapsed());
        for id in taken {
            let is_taken =
                tally.is_taken.get_mut(id as usize).with_context(|| format!("record {id} was never sent"))?;
            ensure!(!std::mem::replace(is_taken, true), "record {id} was handed out twice");
            tally.left -= 1;
        }
    }
}
