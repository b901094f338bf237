//! Copies the partitions that one of the source's brokers leads. It fetches the next records while it stores the last.
//!
//! A range takes an append only where it ends. So a failed one cannot leave a hole, and two fetchers of one range
//! cannot store anything twice (M2).

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use rangelog_broker::RangeRead;
use rangelog_cluster::Topic;
use rangelog_peer::RangeId;
use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, Record, Records},
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Assignment, Job,
    progress::{Halt, Progress, Tombstones},
};
use crate::{
    Mirrors,
    source::{Edge, Fetched, Source},
    workers::{Subject, Worker},
};

/// How long a range is left alone after a setback.
const REST: Duration = Duration::from_millis(500);
/// How often the source is asked where its partitions start and end, even if all goes well.
const BOUNDS_INTERVAL: Duration = Duration::from_secs(5);
/// A broker that throttles its client answers at once, with nothing.
const LEAST_IDLE_FETCH: Duration = Duration::from_millis(50);
const RANGES_AT_ONCE: usize = 64;

pub(super) struct Fetcher {
    mirrors: Mirrors,
    worker: Arc<Worker>,
    broker: Arc<str>,
    /// Asks for the leaders to be looked up again.
    failed: Arc<Notify>,
    assignment: Assignment,
    progress: BTreeMap<RangeId, Progress>,
    resting_until: BTreeMap<RangeId, Instant>,
    /// The last range that was sent records. Those after it have first claim on the next fetch.
    last_served: RangeId,
    copied_bytes: metrics::Counter,
}

impl Fetcher {
    pub fn new(mirrors: Mirrors, worker: Arc<Worker>, broker: Arc<str>, failed: Arc<Notify>) -> Self {
        Self {
            copied_bytes: mirrors.runtime.counter("rangelog_mirror_copied_bytes_total"),
            mirrors,
            worker,
            broker,
            failed,
            assignment: Assignment::default(),
            progress: BTreeMap::new(),
            resting_until: BTreeMap::new(),
            last_served: RangeId::default(),
        }
    }

    pub async fn run(mut self, mut source: Source, mut assigned: watch::Receiver<Assignment>) {
        let mut unstored = Vec::new();
        let mut bounds_due = Instant::now();
        loop {
            let assignment = assigned.borrow_and_update().clone();
            self.reassign(assignment);
            self.find_progress().await;
            if Instant::now() >= bounds_due || self.progress.values().any(|progress| progress.bounds.is_none()) {
                self.check_bounds(&mut source).await;
                bounds_due = Instant::now() + BOUNDS_INTERVAL;
            }
            if self.progress.is_empty() && unstored.is_empty() {
                _ = timeout(REST, assigned.changed()).await;
                continue;
            }
            let began = Instant::now();
            let (stored, fetched) = tokio::join!(biased; self.store(unstored), self.fetch(&mut source));
            for (range, outcome) in stored {
                if let Err(error) = outcome {
                    self.halt(range, Halt::Setback(error)).await;
                }
            }
            unstored = self.take_in(fetched).await;
            if unstored.is_empty() && began.elapsed() < LEAST_IDLE_FETCH {
                sleep(LEAST_IDLE_FETCH).await;
            }
        }
    }

    /// A partition that has had another leader may have been truncated, so its range begins again.
    fn reassign(&mut self, new: Assignment) {
        let old = std::mem::replace(&mut self.assignment, new);
        let jobs = &self.assignment.jobs;
        if !Arc::ptr_eq(&old.jobs, jobs) {
            self.progress
                .retain(|range, _| jobs.get(range).is_some_and(|job| job.partition == old.jobs[range].partition));
        }
        self.resting_until.retain(|_, until| Instant::now() < *until);
    }

    async fn find_progress(&mut self) {
        let jobs = self.assignment.jobs.clone();
        let new = jobs
            .iter()
            .filter(|(range, _)| !self.progress.contains_key(range) && !self.resting_until.contains_key(range));
        let finding = Vec::from_iter(new.map(|(&range, job)| self.mirrors.progress_of(range, job)));
        let found: Vec<_> = stream::iter(finding).buffered(RANGES_AT_ONCE).collect().await;
        for (range, progress) in found {
            match progress {
                Ok(progress) => _ = self.progress.insert(range, progress),
                Err(error) => self.halt(range, Halt::Setback(error)).await,
            }
        }
    }

    async fn check_bounds(&mut self, source: &mut Source) {
        let jobs = self.assignment.jobs.clone();
        let ranges = Vec::from_iter(self.progress.keys().copied());
        let partitions = Vec::from_iter(ranges.iter().map(|range| &jobs[range].partition));
        let starts = source.offsets(&partitions, Edge::Start).await;
        let stable = source.offsets(&partitions, Edge::Stable).await;
        for (range, (start, stable)) in ranges.into_iter().zip(starts.into_iter().zip(stable)) {
            let progress = self.progress.get_mut(&range).expect("only this range's own halt removes it");
            if let Err(halt) = (|| progress.on_bounds(&self.mirrors.runtime, start?, stable?))() {
                self.halt(range, halt).await;
            }
        }
    }

    async fn fetch(&self, source: &mut Source) -> Vec<(RangeId, Result<Fetched>)> {
        let mut wanted = Vec::from_iter(self.progress.iter().filter_map(|(&range, it)| Some((range, it.wanted()?))));
        if wanted.is_empty() {
            return Vec::new();
        }
        let first = wanted.partition_point(|&(range, _)| range <= self.last_served);
        wanted.rotate_left(first);
        let partitions =
            Vec::from_iter(wanted.iter().map(|(range, from)| (&self.assignment.jobs[range].partition, *from)));
        let ranges = wanted.iter().map(|&(range, _)| range);
        match source.fetch(&self.broker, &partitions, self.assignment.max_bytes).await {
            Ok(fetched) => ranges.zip(fetched).collect(),
            Err(error) => ranges.map(|range| (range, Err(error.clone()))).collect(),
        }
    }

    /// The batches to store. What was fetched for a range whose last append has failed is dropped.
    async fn take_in(&mut self, fetched: Vec<(RangeId, Result<Fetched>)>) -> Vec<(RangeId, Vec<Batch>)> {
        let served = fetched.iter().rfind(|(_, fetched)| fetched.as_ref().is_ok_and(|it| !it.records.is_empty()));
        self.last_served = served.map_or(self.last_served, |&(range, _)| range);
        let mut progress = std::mem::take(&mut self.progress);
        let runtime = self.mirrors.runtime.clone();
        let converting = move || {
            let runs = Vec::from_iter(fetched.into_iter().filter_map(|(range, fetched)| {
                let progress = progress.get_mut(&range)?;
                Some((range, fetched.map_err(Halt::from).and_then(|fetched| progress.on_fetched(&runtime, fetched))))
            }));
            (progress, runs)
        };
        let (progress, runs) = self.mirrors.runtime.blocking(converting).await;
        self.progress = progress;
        let mut unstored = Vec::new();
        for (range, run) in runs {
            match run {
                Ok(run) if run.is_empty() => self.worker.forget(Subject::Range(range)),
                Ok(run) => unstored.push((range, run)),
                Err(halt) => self.halt(range, halt).await,
            }
        }
        unstored
    }

    async fn store(&self, runs: Vec<(RangeId, Vec<Batch>)>) -> Vec<(RangeId, Result<()>)> {
        let appends = runs.into_iter().map(async |(range, batches)| {
            let bytes: usize = batches.iter().map(|batch| batch.bytes().len()).sum();
            let outcome = self.mirrors.writes.append_mirrored(range, batches).await;
            if outcome.is_ok() {
                self.copied_bytes.increment(bytes as u64);
                self.worker.forget(Subject::Range(range));
            }
            (range, outcome)
        });
        join_all(Vec::from_iter(appends)).await
    }

    async fn halt(&mut self, range: RangeId, halt: Halt) {
        self.progress.remove(&range);
        self.resting_until.insert(range, Instant::now() + REST);
        self.failed.notify_one();
        let Some(Job { topic, partition, .. }) = self.assignment.jobs.get(&range) else { return };
        let outcome = match halt {
            Halt::Setback(error) => Err(error),
            Halt::Failure(why) => {
                self.mirrors.fail(&self.worker.mirror, topic, format!("partition {}: {why}", partition.number)).await
            }
        };
        self.worker.note(Subject::Range(range), outcome);
    }
}

impl Mirrors {
    async fn progress_of(
        &self,
        range: RangeId,
        Job { topic, original, partition }: &Job,
    ) -> (RangeId, Result<Progress>) {
        let finding = async {
            let end = self.reads.end_offsets(topic, &[partition.number]).await.remove(0)?;
            let metadata = self.cluster.metadata();
            let start = metadata.start_of(topic, partition.number);
            let is_untouched = start == end && metadata.range(range).is_some_and(|range| range.sealed.is_empty());
            let specimen = self.late_record(topic, partition.number, start, end).await?;
            let last_ms = specimen.as_ref().map(|(_, record)| record.timestamp);
            let tombstones = topic.settings.compaction.map(|it| Tombstones {
                kept_for: it.tombstone_age,
                made_ms: original.made_ms,
                last_ms,
            });
            Ok(Progress {
                next: end,
                specimen,
                tombstones,
                may_have_gaps: metadata.may_have_gaps(topic),
                backlog_end: original.backlog_ends.get(partition.number as usize).copied().filter(|_| is_untouched),
                bounds: None,
            })
        };
        (range, finding.await)
    }

    /// The range's last record, or if markers and gaps come after that, one of its last.
    async fn late_record(
        &self,
        topic: &Arc<Topic>,
        number: u32,
        start: Offset,
        end: Offset,
    ) -> Result<Option<(Offset, Record)>> {
        let mut from = end;
        while from > start {
            from = Offset(from.0.saturating_sub((end.0 - from.0).max(1))).max(start);
            let RangeRead { batches, .. } = self.reads.read_range(topic, number, from, 1).await?;
            let work = batches.clone();
            let last =
                move || Records::new(work, from).take_while(|it| !matches!(it, Ok((at, _)) if *at >= end)).last();
            if let Some((offset, record)) = self.reads.memory.decode(&batches, last).await.transpose()? {
                return Ok(Some((offset, record.copied())));
            }
        }
        Ok(None)
    }
}
