//! Values and tombstones for a few keys of a compacted topic, and readers that build tables from them all the while.
//!
//! The topic is fixed, or elastic and then split and merged at random. Its policy keeps changing, but its retention is
//! unlimited, so only compaction ever removes a record.

mod checker;
mod producers;
mod readers;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, RangeOffsets, Result, Start, TopicOptions};
use rangelog_runtime::network::Network;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use self::checker::{Diary, Log, Scan};
use crate::{
    Host,
    actors::{halt, milliseconds, one_of, persist},
    kafka::Connection,
    keyed::reshape,
};

const TOPIC: &str = "compacted";
const PARTITIONS: u32 = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Running producers, readers and an operator. Dropping it stops them.
pub struct Compacted {
    client: Client,
    /// Makes the last reads.
    auditor: Actor,
    producers: JoinSet<()>,
    others: JoinSet<()>,
}

/// What all actors know of the topic and the cluster.
#[derive(Clone, Copy)]
struct Shape {
    nodes: Host,
    is_elastic: bool,
    tombstone_age: Duration,
}

struct Actor {
    shape: Shape,
    network: Arc<dyn Network>,
    diary: Arc<Mutex<Diary>>,
    finishing: Arc<AtomicBool>,
    random: StdRng,
}

impl Compacted {
    /// The first client should know every node. Kafka's clients reach nodes 1 to `nodes` over `network`.
    pub async fn start(
        clients: Vec<Client>,
        network: Arc<dyn Network>,
        nodes: Host,
        replicas: u32,
        seed: u64,
    ) -> Result<Self> {
        let mut random = StdRng::seed_from_u64(seed);
        let tombstone_age = milliseconds(&mut random, &[0, 1000, 4000]);
        let shape = Shape { nodes, is_elastic: random.random(), tombstone_age };
        let options = TopicOptions::new().replicas(replicas).set("retention.ms", "-1");
        let options = options.set("segment.ms", one_of(&mut random, &["500ms", "2s"]));
        let options = match shape.is_elastic {
            true => options.elastic(true).set("kafka.partitions", PARTITIONS.to_string()),
            false => options.ranges(PARTITIONS),
        };
        let client = clients[0].clone();
        client.create_topic(TOPIC, options).await?;

        let mut auditor = Actor { shape, network, diary: Arc::default(), finishing: Arc::default(), random };
        let mut producers = JoinSet::new();
        producers.spawn(auditor.another().produce(0, client.clone()));
        producers.spawn(auditor.another().produce(1, clients[clients.len() - 1].clone()));
        producers.spawn(auditor.another().produce_as_kafka(2));
        let mut others = JoinSet::new();
        others.spawn(auditor.another().change_policy(client.clone()));
        others.spawn(auditor.another().keep_table(clients.clone(), 600));
        others.spawn(auditor.another().keep_table(clients, 4000));
        others.spawn(auditor.another().restore_for_ever());
        if shape.is_elastic {
            others.spawn(reshape(client.clone(), TOPIC, auditor.another().random));
        }
        Ok(Self { client, auditor, producers, others })
    }

    /// Stops them, and judges what was read. Gives how many tables that was. With a `limit`, which is for when the
    /// faults are over, the topic is first compacted to the end and read once more.
    pub async fn stop(mut self, limit: Option<Duration>) -> Result<usize, String> {
        halt(&mut self.others, "an actor of the compacted topic").await;
        let diary = self.auditor.diary.clone();
        let mut stage = "";
        let audited = match limit {
            Some(limit) => timeout(limit, self.audit(&mut stage)).await,
            None => Ok(Ok(())),
        };
        let diary = diary.lock();
        diary.verdict()?;
        audited.map_err(|_| format!("the compacted topic stalled while {stage}"))?.map_err(|it| it.to_string())?;
        Ok(diary.tables)
    }

    /// Sets `stage` to what it waits for.
    async fn audit(self, stage: &mut &str) -> Result<()> {
        let Self { client, mut auditor, producers, .. } = self;
        *stage = "its producers finished";
        auditor.finishing.store(true, Ordering::Relaxed);
        producers.join_all().await;

        *stage = "it was compacted";
        let before = persist(|| client.offsets(TOPIC)).await;
        let thorough = TopicOptions::new().set("cleanup.policy", "compact").set("min.compaction.lag.ms", "0");
        let thorough = thorough.set("delete.retention.ms", "0");
        persist(|| client.alter_topic(TOPIC, thorough.clone())).await;
        persist(|| client.compact_topic(TOPIC)).await;
        let after = persist(|| client.offsets(TOPIC)).await;

        *stage = "it was read";
        let mut by_range = Scan::default();
        auditor.read_on(&client, &mut by_range, &mut Start::Beginning, usize::MAX).await?;
        let by_partition = auditor.restore().await;
        check_offsets(&mut auditor.diary.lock(), &before, &after);
        check_leftovers(&mut auditor.diary.lock(), &by_range, &by_partition);
        Ok(())
    }
}

/// Compaction moves no range's start or end (C1).
fn check_offsets(diary: &mut Diary, before: &[RangeOffsets], after: &[RangeOffsets]) {
    for now in after {
        let has_moved = before.iter().any(|was| was.range == now.range && was != now);
        if has_moved || now.start != 0 || now.end < diary.known_end(Log::Range(now.range)) {
            diary.complain(format!("the offsets are {now:?}, and were {before:?}"));
        }
    }
}

/// Each live key has one record left. A tombstone may stay only as the last record of its partition.
fn check_leftovers(diary: &mut Diary, by_range: &Scan, by_partition: &Scan) {
    if by_range.seen != by_partition.seen {
        diary.complain(format!("the ranges have {:?}, and the partitions {:?}", by_range.seen, by_partition.seen));
    }
    let last = Vec::from_iter(by_partition.reached.iter().filter_map(|(&log, end)| diary.record_at((log, end - 1))));
    for &id in &by_range.seen {
        if !by_range.table.values().any(|&kept| kept == id) {
            diary.complain(format!("{id} is superseded, and has outlasted the last compaction"));
        } else if diary.is_tombstone(id) && !last.contains(&id) {
            diary.complain(format!("{id} is a tombstone, and has outlasted the last compaction"));
        }
    }
}

impl Actor {
    fn another(&mut self) -> Self {
        Self {
            shape: self.shape,
            network: self.network.clone(),
            diary: self.diary.clone(),
            finishing: self.finishing.clone(),
            random: StdRng::from_rng(&mut self.random),
        }
    }

    /// Keeps altering the topic, mostly to be compacted. That is refused until the cluster is at format level 2.
    async fn change_policy(mut self, client: Client) {
        loop {
            let policy = one_of(&mut self.random, &["compact", "compact", "compact", "compact,delete", "delete"]);
            let options = TopicOptions::new()
                .set("cleanup.policy", policy)
                .set("delete.retention.ms", self.shape.tombstone_age.as_millis().to_string())
                .set("min.compaction.lag.ms", one_of(&mut self.random, &["0", "0", "0", "1000"]))
                .set("min.cleanable.dirty.ratio", one_of(&mut self.random, &["0", "0.1", "0.5"]));
            _ = client.alter_topic(TOPIC, options).await;
            self.rest(if policy == "delete" { 2000 } else { 8000 }).await;
            if self.random.random_ratio(1, 3) {
                _ = timeout(REQUEST_TIMEOUT, client.compact_topic(TOPIC)).await;
            }
        }
    }

    fn is_told_to_finish(&self) -> bool {
        self.finishing.load(Ordering::Relaxed)
    }

    /// The log that Kafka's clients know as this partition.
    fn log_of(&self, partition: u32) -> Log {
        if self.shape.is_elastic { Log::Partition(partition) } else { Log::Range(partition) }
    }

    async fn connect(&mut self) -> io::Result<Connection> {
        Connection::open(&*self.network, self.random.random_range(1..=self.shape.nodes)).await
    }

    async fn rest(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.random.random_range(0..longest_ms))).await;
    }
}
