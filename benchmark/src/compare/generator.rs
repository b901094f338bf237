//! The one load generator, which drives every system through the same two traits.

use std::{cell::RefCell, collections::VecDeque, ops::Range, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, FuturesUnordered},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::workload::Workload;
use crate::{
    cluster::Usage,
    ledger::{Ledger, Tallies, Values},
    load::Schedule,
    timings::Timings,
};

/// How long a system has to answer what is in flight when the load ends.
const PATIENCE: Duration = Duration::from_secs(60);
/// How many connections are opened at a time. More would overflow a listener's backlog.
const CONNECTING_AT_ONCE: usize = 32;

/// A topic, made for one run, in any of the systems.
pub trait Log {
    type Connection: Connection;

    fn name(&self) -> &str;

    /// A connection of its own for writing to `range`.
    async fn connect(&self, range: u32) -> Result<Self::Connection>;

    /// Shows `found` the offset and value of every record of `range`.
    async fn read(&self, range: u32, until: Until, found: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()>;

    async fn delete(self) -> Result<()>;
}

/// How long a reader goes on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    End,
    /// It waits at the end for more.
    Dropped,
}

pub trait Connection {
    /// Sends the records with these ids as one batch.
    async fn send(&mut self, ids: Range<u64>, values: &Values) -> Result<()>;

    /// Waits until one more batch of `records` records is acknowledged, and shows `stored` each one's offset and id.
    async fn receive(&mut self, records: u32, stored: &mut dyn FnMut(u64, u64)) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Span {
    pub warm_up: Duration,
    pub measured: Duration,
    /// The load ends early once it has written this much.
    pub max_bytes: u64,
}

/// What one run did after its warm-up.
pub struct Run {
    pub records: u64,
    pub elapsed: Duration,
    pub latency: Timings,
    /// The time from when a batch was due until a reader at the tail had it.
    pub delivery: Timings,
    /// What each of the system's processes had used at the start of the run, and at its end.
    pub usage: Vec<Option<(Usage, Usage)>>,
    pub generator_cpu: Option<Duration>,
}

/// Writes to a log, and keeps account of all that was acknowledged.
pub struct Generator<L> {
    pub log: L,
    workload: Workload,
    values: Values,
    books: RefCell<Books>,
}

#[derive(Default)]
struct Books {
    next_id: u64,
    ledger: Ledger,
    /// When each batch was due, in the order of their ids. It is kept only for readers at the tail.
    dues: Vec<Instant>,
    /// How many times a batch has been sent that a reader at the tail is to get, less the times that one has.
    undelivered: u64,
    /// This count and the fields below are reset when the warm-up ends, so that they leave it out.
    records: u64,
    latency: Timings,
    delivery: Timings,
    last_answer: Option<Instant>,
}

impl<L: Log> Generator<L> {
    pub fn new(log: L, workload: Workload) -> Self {
        Self { log, workload, values: Values::new(workload.record_bytes), books: RefCell::default() }
    }

    /// Runs the load for `span`. `usage` is called to see what the system's processes have used.
    pub async fn run(&self, span: Span, usage: impl Fn() -> Vec<Option<Usage>>) -> Result<Run> {
        let ranges = (0..self.workload.connections).map(|number| number % self.workload.ranges);
        let connecting = stream::iter(ranges).map(async |range| anyhow::Ok((range, self.log.connect(range).await?)));
        let connections: Vec<_> = connecting.buffered(CONNECTING_AT_ONCE).try_collect().await?;

        let warm = Instant::now() + span.warm_up;
        let last_id = self.books.borrow().next_id + span.max_bytes / self.workload.record_bytes as u64;
        let goes_on = || Instant::now() < warm + span.measured && self.books.borrow().next_id < last_id;
        let look = || (Instant::now(), usage(), Usage::of(std::process::id()));
        let warming = async {
            if !span.warm_up.is_zero() {
                sleep_until(warm).await;
            }
            let mut books = self.books.borrow_mut();
            (books.records, books.latency, books.delivery, books.last_answer) = Default::default();
            Ok(look())
        };
        let loads = (0..).zip(connections).map(|(number, (range, to))| self.load(number, to, range, &goes_on));
        let loads = async {
            try_join_all(loads).await?;
            // The slowest deliveries count too.
            while self.books.borrow().undelivered > 0 {
                sleep(Duration::from_millis(1)).await;
            }
            anyhow::Ok(())
        };
        let ended = timeout(span.warm_up + span.measured + PATIENCE, async { futures::try_join!(warming, loads) });
        let mut readers = FuturesUnordered::from_iter((0..self.workload.readers).map(|number| self.follow(number)));
        let ((began, before, own_before), ()) = tokio::select! {
            ended = ended => ended.context("some batches were never answered, or never delivered")??,
            Some(stopped) = readers.next() => return stopped.and(Err(anyhow!("a reader at the tail has stopped"))),
        };

        let (_, after, own_after) = look();
        let books = self.books.borrow();
        Ok(Run {
            records: books.records,
            elapsed: books.last_answer.context("the load ended within its warm-up; raise --max-bytes")? - began,
            latency: books.latency.clone(),
            delivery: books.delivery.clone(),
            usage: before.into_iter().zip(after).map(|(before, after)| before.zip(after)).collect(),
            generator_cpu: own_before.zip(own_after).map(|(before, after)| after.cpu - before.cpu),
        })
    }

    /// At a fixed rate a batch is timed from when it was due, so that a stall counts against all that it held up.
    async fn load(
        &self,
        number: u32,
        mut connection: L::Connection,
        range: u32,
        goes_on: impl Fn() -> bool,
    ) -> Result<()> {
        let Workload { batch, in_flight, rate, connections, .. } = self.workload;
        // The connections take turns, or all of their batches would be due at the same moments.
        let start = |rate: u32| Instant::now() + Duration::from_secs(1) / rate * number / connections;
        let mut ticks = rate.map(|rate| Schedule { start: start(rate), per_second: rate }.ticks());
        let mut unanswered = VecDeque::new();
        loop {
            while unanswered.len() < in_flight as usize && goes_on() {
                let due = match &mut ticks {
                    Some(ticks) => ticks.recv().await.context("the schedule has ended")?,
                    None => Instant::now(),
                };
                unanswered.push_back(due);
                connection.send(self.take_ids(range, due), &self.values).await?;
            }
            let Some(due) = unanswered.pop_front() else { return Ok(()) };
            let mut stored = |offset, id| self.books.borrow_mut().ledger.acknowledged.count(range, offset, id);
            connection.receive(batch, &mut stored).await?;

            let now = Instant::now();
            let mut books = self.books.borrow_mut();
            books.records += u64::from(batch);
            books.latency.record(now - due);
            books.last_answer = Some(now);
        }
    }

    /// The ids of the next batch's records.
    fn take_ids(&self, range: u32, due: Instant) -> Range<u64> {
        let Workload { readers, ranges, .. } = self.workload;
        let mut books = self.books.borrow_mut();
        books.undelivered += u64::from(readers / ranges + u32::from(range < readers % ranges));
        books.dues.extend((readers > 0).then_some(due));
        let first = books.next_id;
        books.next_id += u64::from(self.workload.batch);
        first..books.next_id
    }

    /// Reads at the tail, and times the last record of each batch.
    async fn follow(&self, reader: u32) -> Result<()> {
        let batch = u64::from(self.workload.batch);
        let mut found = |_, value: &[u8]| {
            let id = self.values.id_of(value)?;
            if id % batch == batch - 1 {
                let mut books = self.books.borrow_mut();
                let due = books.dues[(id / batch) as usize];
                books.delivery.record(due.elapsed());
                books.undelivered = books.undelivered.checked_sub(1).context("a batch was delivered twice")?;
            }
            Ok(())
        };
        self.log.read(reader % self.workload.ranges, Until::Dropped, &mut found).await
    }

    /// The bytes of all values acknowledged so far.
    pub fn written(&self) -> u64 {
        self.books.borrow().ledger.acknowledged.records() * self.workload.record_bytes as u64
    }

    /// Reads the log back, and fails unless it is exactly what was acknowledged.
    pub async fn verify(&self) -> Result<()> {
        let ranges = stream::iter(0..self.workload.ranges).map(async |range| {
            let mut tallies = Tallies::default();
            let mut found = |offset, value: &[u8]| self.values.id_of(value).map(|id| tallies.count(range, offset, id));
            self.log
                .read(range, Until::End, &mut found)
                .await
                .with_context(|| format!("cannot read range {range} back"))?;
            anyhow::Ok(tallies)
        });
        let mut ranges = ranges.buffer_unordered(CONNECTING_AT_ONCE);
        let mut read = Tallies::default();
        while let Some(tallies) = ranges.try_next().await? {
            read.add(tallies);
        }
        self.books.borrow().ledger.check(&read)
    }
}
