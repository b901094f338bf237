//! Kafka's transactional producers, old and new, and every kind of committed reader behind them.
//!
//! A transaction spans a partitioned topic, an elastic one that is split and merged at random, a compacted one, and a
//! group. Segments are short, so that many transactions end in a later one than they began in.

mod checker;
mod producers;
mod readers;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, Result, Start, TopicOptions};
use rangelog_runtime::network::Network;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    checker::{Diary, Reader},
    readers::{CONSUMER, CURSOR, Progress, SUBSCRIBER},
};
use crate::{
    Host,
    actors::{RETRY_PAUSE, halt, one_of, persist},
    kafka::{Bookmark, Line},
    keyed::reshape,
};

const PARTITIONED: &str = "payments";
const ELASTIC: &str = "transfers";
const COMPACTED: &str = "balances";
const TOPICS: [&str; 3] = [PARTITIONED, ELASTIC, COMPACTED];
const PARTITIONS: u32 = 2;
/// One for each transactional producer.
const BOOKMARKS: [Bookmark; 4] = [
    Bookmark { group: "bank", topic: PARTITIONED, partition: 0 },
    Bookmark { group: "bank", topic: ELASTIC, partition: 1 },
    Bookmark { group: "bank", topic: COMPACTED, partition: 0 },
    Bookmark { group: "branch", topic: PARTITIONED, partition: 0 },
];
/// A transaction's position is this plus its serial. A position among real offsets could be moved over a gap.
const FIRST_POSITION: u64 = 1 << 20;
/// The number of the producer that has no transactions.
const PLAIN: usize = BOOKMARKS.len();
/// By then the last late request has arrived, and what it began has timed out. It is too soon for a range to ask about
/// a transaction that nobody has closed, which would hide the fault.
const SETTLING: Duration = Duration::from_secs(9);
const LAST_CONSUMER: Reader = "Kafka's last consumer";
const LAST_READER: Reader = "the last reader";

/// Running producers, readers and an operator. Dropping it stops them.
pub struct Transactional {
    client: Client,
    /// Makes the last reads.
    auditor: Actor,
    writers: JoinSet<()>,
    /// It is left to finish its last batch, which no timeout would end, and which could arrive after the last read.
    plain_writer: JoinSet<()>,
    readers: JoinSet<()>,
}

struct Actor {
    network: Arc<dyn Network>,
    nodes: Host,
    diary: Arc<Mutex<Diary>>,
    random: StdRng,
}

impl Transactional {
    /// The first client should know every node. Kafka's clients reach nodes 1 to `nodes` over `network`.
    pub async fn start(
        clients: Vec<Client>,
        network: Arc<dyn Network>,
        nodes: Host,
        replicas: u32,
        seed: u64,
    ) -> Result<Self> {
        let mut auditor = Actor { network, nodes, diary: Arc::default(), random: StdRng::seed_from_u64(seed) };
        let client = clients[0].clone();
        let mut writers = JoinSet::new();
        let mut readers = JoinSet::new();
        for topic in TOPICS {
            let is_elastic = topic == ELASTIC || topic == COMPACTED && auditor.random.random_ratio(1, 3);
            client.create_topic(topic, auditor.options(topic, is_elastic).replicas(replicas)).await?;
            if is_elastic {
                writers.spawn(reshape(client.clone(), topic, auditor.another().random));
            }
        }
        for topic in TOPICS {
            readers.spawn(auditor.another().consume(topic));
            readers.spawn(auditor.another().read_by_cursor(clients.clone(), topic));
            readers.spawn(auditor.another().subscribe(clients.clone(), topic));
        }
        for producer in 0..BOOKMARKS.len() {
            writers.spawn(auditor.another().keep_producing(producer));
            readers.spawn(auditor.another().watch_position(producer));
        }
        let mut plain_writer = JoinSet::new();
        plain_writer.spawn(auditor.another().produce_plainly());
        Ok(Self { client, auditor, writers, plain_writer, readers })
    }

    /// How many transactions are known to be committed so far.
    pub fn commits(&self) -> usize {
        self.auditor.diary.lock().commits()
    }

    /// Says that clocks may jump far enough for an idle group or transactional id to expire.
    pub fn allow_expiry(&self) {
        self.auditor.diary.lock().allows_expiry = true;
    }

    /// Kills the producers in a healed cluster, and judges all that is read within `limit`. Gives the count of commits.
    pub async fn stop(mut self, limit: Duration) -> Result<usize, String> {
        halt(&mut self.writers, "a transactional producer").await;
        let mut stage = String::new();
        let audited = timeout(limit, self.audit(&mut stage)).await;
        halt(&mut self.readers, "a reader of transactions").await;
        let diary = self.auditor.diary.lock();
        diary.verdict()?;
        audited.map_err(|_| format!("transactions stalled while {stage}"))??;
        Ok(diary.commits())
    }

    /// Sets `stage` to what it waits for.
    async fn audit(&mut self, stage: &mut String) -> Result<(), String> {
        let Self { client, auditor, plain_writer, .. } = self;
        *stage = "the last plain batch was sent".to_owned();
        auditor.diary.lock().is_closing = true;
        std::mem::take(plain_writer).join_all().await;

        let settling = timeout(SETTLING, auditor.consume_until(Progress::Settled, stage)).await;
        settling.map_err(|_| format!("a stable offset stood still past every timeout, while {stage}"))?;

        *stage = format!("{COMPACTED} was compacted");
        persist(|| client.compact_topic(COMPACTED)).await;
        auditor.consume_until(Progress::Finished, stage).await;
        auditor.diary.lock().on_end(LAST_CONSUMER);
        for topic in TOPICS {
            *stage = format!("{LAST_READER} read {topic}");
            let mut start = Start::Beginning;
            while auditor.read_on(LAST_READER, client, topic, &mut start).await.is_err() {
                sleep(RETRY_PAUSE).await;
            }
        }
        auditor.diary.lock().on_end(LAST_READER);

        for producer in 0..BOOKMARKS.len() {
            *stage = format!("the position of producer {producer} was pending");
            let mut line = auditor.line();
            while !auditor.fetch_position(&mut line, producer).await {
                sleep(RETRY_PAUSE).await;
            }
        }
        for reader in [CONSUMER, CURSOR, SUBSCRIBER] {
            *stage = format!("{reader} caught up");
            while auditor.diary.lock().is_behind(reader) {
                sleep(RETRY_PAUSE / 5).await;
            }
        }
        Ok(())
    }
}

impl Actor {
    fn another(&mut self) -> Self {
        let random = StdRng::from_rng(&mut self.random);
        Self { network: self.network.clone(), nodes: self.nodes, diary: self.diary.clone(), random }
    }

    fn options(&mut self, topic: &str, is_elastic: bool) -> TopicOptions {
        let mut options = TopicOptions::new().set("retention.ms", "-1");
        options = options.set("segment.ms", one_of(&mut self.random, &["300ms", "1s", "3s"]));
        if topic == COMPACTED {
            options = options.set("cleanup.policy", "compact").set("min.cleanable.dirty.ratio", "0");
            options = options.set("delete.retention.ms", one_of(&mut self.random, &["0", "1000"]));
        }
        match is_elastic {
            true => options.elastic(true).set("kafka.partitions", PARTITIONS.to_string()),
            false => options.ranges(PARTITIONS),
        }
    }

    /// Reads each topic from its start, until all of its partitions have come as far as `goal`.
    async fn consume_until(&mut self, goal: Progress, stage: &mut String) {
        for topic in TOPICS {
            *stage = format!("{LAST_CONSUMER} read {topic}");
            let mut consumer = self.consumer(LAST_CONSUMER, topic);
            while self.poll(&mut consumer, 1 << 20).await < goal {
                sleep(RETRY_PAUSE / 5).await;
            }
        }
    }

    fn line(&mut self) -> Line {
        Line::new(self.network.clone(), (1..=self.nodes).collect(), self.random.random())
    }

    async fn rest(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.random.random_range(0..longest_ms))).await;
    }
}
