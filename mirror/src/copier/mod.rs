//! Shares out the ranges of a mirror that this node is the primary of: one fetcher for each of the source's brokers
//! that leads any of their partitions.

mod batches;
mod fetcher;
mod progress;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rangelog_cluster::{Metadata, MirrorTopic, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::Result;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use self::fetcher::Fetcher;
use crate::{
    Mirrors, conflict,
    source::{Partition, Source},
    topics::{RECREATED, check_cluster, is_recreated, topics_of},
    workers::{Subject, Worker, spawn_guarded},
};

/// The leaders are looked up this often, and also whenever a fetcher fails or the ranges change.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const LEAST_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
/// What one mirror's fetchers on a node ask for together. Each also holds its last answer until that is stored.
const FETCH_BYTES: usize = 32 << 20;
const FETCH_BYTES_EACH: (usize, usize) = (1 << 20, 8 << 20);

/// A range, and the partition that it is a copy of.
#[derive(Clone)]
struct Job {
    topic: Arc<Topic>,
    original: Arc<MirrorTopic>,
    partition: Partition,
}

/// All that one fetcher is to do.
#[derive(Clone, Default)]
struct Assignment {
    jobs: Arc<BTreeMap<RangeId, Job>>,
    max_bytes: usize,
}

/// A range that this run is the primary of.
struct Led<'a> {
    topic: &'a Arc<Topic>,
    original: &'a Arc<MirrorTopic>,
    number: u32,
    id: RangeId,
}

impl Mirrors {
    pub(crate) async fn copy(&self, worker: &Arc<Worker>, mut source: Source) {
        let mut changes = self.cluster.subscribe();
        let failed = Arc::new(Notify::new());
        let mut fetchers = BTreeMap::new();
        loop {
            let metadata = changes.borrow_and_update().clone();
            let led = self.led(&metadata, &worker.mirror);
            if let Some(jobs) =
                worker.note(Subject::Leaders, self.find_jobs(worker, &mut source, &metadata, &led).await)
            {
                fetchers.retain(|broker, _| jobs.contains_key(broker));
                let max_bytes = (FETCH_BYTES / jobs.len().max(1)).clamp(FETCH_BYTES_EACH.0, FETCH_BYTES_EACH.1);
                for (broker, jobs) in jobs {
                    let (assign, _) = fetchers.entry(broker.clone()).or_insert_with(|| {
                        let (assign, assigned) = watch::channel(Assignment::default());
                        let fetcher = Fetcher::new(self.clone(), worker.clone(), broker, failed.clone());
                        (assign, spawn_guarded(&self.runtime, "mirror's fetcher", fetcher.run(source.fork(), assigned)))
                    });
                    assign.send_replace(Assignment { jobs: Arc::new(jobs), max_bytes });
                }
            }
            let before = Vec::from_iter(led.iter().map(|range| range.id));
            drop(metadata);
            sleep(LEAST_SURVEY_INTERVAL).await;
            let changed = async {
                while self
                    .led(&changes.borrow_and_update().clone(), &worker.mirror)
                    .iter()
                    .map(|it| it.id)
                    .eq(before.iter().copied())
                {
                    _ = changes.changed().await;
                    sleep(LEAST_SURVEY_INTERVAL).await;
                }
            };
            tokio::select! {
                biased;
                () = failed.notified() => {}
                _ = timeout(SURVEY_INTERVAL, changed) => {}
            }
            let still_led =
                BTreeSet::from_iter(self.led(&self.cluster.metadata(), &worker.mirror).iter().map(|it| it.id));
            before.iter().filter(|id| !still_led.contains(id)).for_each(|&id| worker.forget(Subject::Range(id)));
        }
    }

    fn led<'a>(&self, metadata: &'a Metadata, mirror: &str) -> Vec<Led<'a>> {
        let this_run = (self.cluster.me(), self.cluster.run());
        let is_led = |id| {
            metadata.range(id).and_then(|it| it.active.as_ref()).is_some_and(|it| (it.primary, it.run) == this_run)
        };
        let topics = metadata.mirror(mirror).into_iter().flat_map(|mirror| topics_of(metadata, mirror));
        let ranges = topics.filter(|(_, original)| original.failure.is_none()).flat_map(|(topic, original)| {
            topic.ranges.iter().map(move |(number, id)| Led { topic, original, number, id })
        });
        ranges.filter(|range| is_led(range.id)).collect()
    }

    /// By the address of their partitions' leader.
    async fn find_jobs(
        &self,
        worker: &Worker,
        source: &mut Source,
        metadata: &Metadata,
        led: &[Led<'_>],
    ) -> Result<BTreeMap<Arc<str>, BTreeMap<RangeId, Job>>> {
        let mut jobs = BTreeMap::<_, BTreeMap<_, _>>::new();
        let topics = || led.chunk_by(|one, next| one.topic.id == next.topic.id);
        if led.is_empty() {
            return Ok(jobs);
        }
        let survey = source.survey(Some(topics().map(|ranges| ranges[0].topic.name.clone()).collect())).await?;
        check_cluster(&survey, metadata.mirror(&worker.mirror)?)?;
        for ranges in topics() {
            let Led { topic, original, .. } = ranges[0];
            let found = survey.topic(&topic.name);
            if found.as_ref().is_ok_and(|found| is_recreated(original, found)) {
                self.fail(&worker.mirror, topic, RECREATED.to_owned()).await?;
                continue;
            }
            for &Led { number, id, .. } in ranges {
                let partition = found.clone().map(|found| found.partitions.get(number as usize));
                let Some(partition @ Partition { leader: Some(leader), .. }) =
                    partition.as_ref().ok().copied().flatten()
                else {
                    let leaderless =
                        || conflict("the partition has no leader at the source").in_range(&topic.name, number);
                    worker.note::<()>(Subject::Range(id), Err(partition.err().unwrap_or_else(leaderless)));
                    continue;
                };
                let job = Job { topic: topic.clone(), original: original.clone(), partition: partition.clone() };
                jobs.entry(leader.clone()).or_default().insert(id, job);
            }
        }
        Ok(jobs)
    }
}
