//! The two kinds of load: as fast as the cluster answers, and at a fixed rate whatever the cluster does.
//!
//! Each ends by itself, at a limit of time or of bytes, or after too many errors.

use std::{sync::Arc, thread, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rangelog_client::Producer;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{cluster::Cluster, timings::Timings, topic::Topic};

/// A producer with many records in flight hands them over in this many parts, so that it is never idle.
const PARTS_IN_FLIGHT: u32 = 8;
/// A paced load pauses at this many unanswered records. The pause counts, as each is timed from when it was due.
const MAX_UNANSWERED: usize = 1 << 18;
const LONGEST_PACED_LOAD: Duration = Duration::from_secs(2 * 3600);

/// Producers that each have a client of their own, and send a record whenever one is answered.
#[derive(Clone, Copy)]
pub struct Flood {
    pub producers: u32,
    /// How many records each producer keeps unanswered.
    pub in_flight: u32,
    pub duration: Duration,
    pub max_bytes: u64,
    /// Whether keys choose the ranges. Otherwise the ranges take turns.
    pub is_keyed: bool,
}

pub struct Flooded {
    /// The time from the first send to the last answer.
    pub elapsed: Duration,
    pub latency: Timings,
}

impl Flood {
    /// A flood with enough in flight to keep a cluster busy: 4 MiB for each of four producers.
    pub fn bulk(record_bytes: usize, duration: Duration, max_bytes: u64) -> Self {
        let in_flight = ((4 << 20) / record_bytes).clamp(1, 1 << 16) as u32;
        Self { producers: 4, in_flight, duration, max_bytes, is_keyed: false }
    }

    /// Stores about `bytes`, however long that takes.
    pub async fn fill(cluster: &Cluster, topic: &Topic, bytes: u64) -> Result<()> {
        Self::bulk(topic.record_bytes(), crate::LONGEST_DURATION, bytes).run(cluster, topic).await?;
        topic.expect_no_errors()
    }

    pub async fn run(self, cluster: &Cluster, topic: &Topic) -> Result<Flooded> {
        let mut producers = Vec::new();
        for _ in 0..self.producers {
            producers.push(topic.producer(&cluster.client()?).await?);
        }
        let began = Instant::now();
        let latency = Arc::new(Mutex::default());
        let tasks = (0..).zip(producers).map(|(number, producer)| {
            let flooding = self.flood(topic.clone(), producer, number, began + self.duration, latency.clone());
            AbortOnDropHandle::new(tokio::spawn(flooding))
        });
        for task in tasks.collect::<Vec<_>>() {
            task.await??;
        }
        Ok(Flooded { elapsed: began.elapsed(), latency: latency.lock().clone() })
    }

    async fn flood(
        self,
        topic: Topic,
        producer: Producer,
        mut range: u32,
        deadline: Instant,
        latency: Arc<Mutex<Timings>>,
    ) -> Result<()> {
        let part = (self.in_flight / PARTS_IN_FLIGHT).max(1);
        let max_records = self.max_bytes / topic.record_bytes() as u64;
        let mut unanswered = FuturesUnordered::new();
        loop {
            let sent = Instant::now();
            let goes_on = sent < deadline && topic.sent() < max_records && !topic.is_hopeless();
            if goes_on && unanswered.len() < (self.in_flight / part) as usize {
                range = (range + 1) % topic.ranges();
                let answered = topic.send(&producer, (!self.is_keyed).then_some(range), part).await?;
                unanswered.push(async move { answered.await - sent });
            } else if let Some(waited) = unanswered.next().await {
                latency.lock().record(waited);
            } else {
                return Ok(());
            }
        }
    }
}

/// When each record of a paced load is meant to be sent.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start: Instant,
    pub per_second: u32,
}

impl Schedule {
    pub fn from_now(per_second: u32) -> Self {
        Self { start: Instant::now(), per_second }
    }

    pub fn due(self, record: u64) -> Instant {
        let rate = u64::from(self.per_second);
        let second = Duration::from_secs(1).as_nanos() as u64;
        self.start + Duration::new(record / rate, (record % rate * second / rate) as u32)
    }

    /// Yields each record's time once it has come. A thread keeps the time, since tokio's timers round to 1 ms.
    pub fn ticks(self) -> mpsc::Receiver<Instant> {
        let (tick, ticks) = mpsc::channel(1024);
        thread::spawn(move || {
            for due in (0..).map(|record| self.due(record)).take_while(|&due| due < self.start + LONGEST_PACED_LOAD) {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if tick.blocking_send(due).is_err() {
                    return;
                }
            }
        });
        ticks
    }
}

/// One producer that sends single records on a schedule, to some ranges in turn.
pub struct Paced {
    stop: oneshot::Sender<()>,
    task: AbortOnDropHandle<Result<Waits>>,
}

/// How long records waited for their answers.
#[derive(Default)]
pub struct Waits {
    /// The waits from when each record should have been sent, which include any stall of the sender.
    pub since_due: Timings,
    pub since_sent: Timings,
}

impl Paced {
    pub fn start(topic: &Topic, producer: Producer, ranges: Vec<u32>, schedule: Schedule) -> Self {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(pace(topic.clone(), producer, ranges, schedule, stopped));
        Self { stop, task: AbortOnDropHandle::new(task) }
    }

    /// Stops sending, and waits for the answers.
    pub async fn stop(self) -> Result<Waits> {
        drop(self.stop);
        self.task.await?
    }
}

async fn pace(
    topic: Topic,
    producer: Producer,
    ranges: Vec<u32>,
    schedule: Schedule,
    mut stopped: oneshot::Receiver<()>,
) -> Result<Waits> {
    let mut ticks = schedule.ticks();
    let mut ranges = ranges.into_iter().cycle();
    let mut unanswered = FuturesUnordered::new();
    let mut waits = Waits::default();
    let mut goes_on = true;
    loop {
        tokio::select! {
            biased;
            Some((since_due, since_sent)) = unanswered.next() => {
                waits.since_due.record(since_due);
                waits.since_sent.record(since_sent);
            }
            _ = &mut stopped, if goes_on => goes_on = false,
            due = ticks.recv(), if goes_on && unanswered.len() < MAX_UNANSWERED => {
                let Some((due, range)) = due.zip(ranges.next()).filter(|_| !topic.is_hopeless()) else {
                    goes_on = false;
                    continue;
                };
                let sent = Instant::now();
                let answered = topic.send(&producer, Some(range), 1).await?;
                unanswered.push(async move {
                    let answered = answered.await;
                    (answered - due, answered - sent)
                });
            }
            else => return Ok(waits),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_does_not_drift_at_a_rate_that_does_not_divide_a_second() {
        let schedule = Schedule::from_now(3);
        assert_eq!(schedule.due(1) - schedule.start, Duration::from_nanos(333_333_333));
        assert_eq!(schedule.due(3 * 3600) - schedule.start, Duration::from_secs(3600));
    }
}
