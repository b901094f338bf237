//! Keyed records through an elastic topic that is split and merged at random, and every kind of reader behind them.
//!
//! They take every error in their stride. What matters is the diary that they leave, which the checker judges.

mod checker;
mod producers;
mod readers;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rangelog_client::{Client, Result, State, TopicOptions};
use rangelog_protocol::api::log_client::LogClient;
use rangelog_runtime::network::Network;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::transport::Channel;

use self::checker::{Diary, GROUP, KAFKA};
use crate::actors::{RETRY_PAUSE, halt, milliseconds, one_of};

const TOPIC: &str = "elastic";
const CURSOR: &str = "the reader by cursor";
const LONER: &str = "the lone subscriber";
/// The topic is kept to this many active ranges, since more would only make each run slower.
const MOST_RANGES: usize = 4;
const PARTITIONS: u32 = 8;
const KAFKA_PRODUCER: u32 = 3;

/// Running producers, readers and an operator. Dropping it stops them.
pub struct Keyed {
    diary: Arc<Mutex<Diary>>,
    writers: JoinSet<()>,
    readers: JoinSet<()>,
}

struct Actor {
    diary: Arc<Mutex<Diary>>,
    random: StdRng,
}

impl Keyed {
    /// The first client should know every node. `nodes` are for a producer that uses nothing but the `.proto`.
    /// Kafka's clients reach the same nodes over `network`.
    pub async fn start(
        clients: Vec<Client>,
        nodes: Vec<LogClient<Channel>>,
        network: Arc<dyn Network>,
        replicas: u32,
        seed: u64,
    ) -> Result<Self> {
        let mut random = StdRng::seed_from_u64(seed);
        let diary = Arc::<Mutex<Diary>>::default();
        let options = TopicOptions::new().elastic(true).replicas(replicas).set("retention.ms", "-1");
        let options = options.set("segment.ms", one_of(&mut random, &["700ms", "1h"]));
        let options = options.set("split.bytes_per_second", one_of(&mut random, &["-1", "512"]));
        let options = options.set("split.after.ms", "1s").set("split.max_ranges", MOST_RANGES.to_string());
        clients[0].create_topic(TOPIC, options.set("kafka.partitions", PARTITIONS.to_string())).await?;

        let mut actor = || Actor { diary: diary.clone(), random: StdRng::from_rng(&mut random) };
        let mut writers = JoinSet::new();
        let mut readers = JoinSet::new();
        let last = clients.len() - 1;
        writers.spawn(reshape(clients[0].clone(), TOPIC, actor().random));
        writers.spawn(actor().produce(0, clients[0].clone()));
        writers.spawn(actor().produce(1, clients[last].clone()));
        writers.spawn(actor().produce_as_librdkafka(KAFKA_PRODUCER, network.clone(), nodes.len() as u32));
        readers.spawn(actor().fetch_partitions(network, nodes.len() as u32));
        writers.spawn(actor().produce_plainly(2, nodes));
        readers.spawn(actor().read_by_cursor(clients.clone()));
        readers.spawn(actor().follow_alone(clients.clone()));
        for client in &clients[..2] {
            readers.spawn(actor().come_and_go(client.clone()));
        }
        Ok(Self { diary, writers, readers })
    }

    /// Says that the cluster is at format level 1, and whether it will be upgraded.
    pub fn begin_at_old_level(&self, will_upgrade: bool) {
        let mut diary = self.diary.lock();
        diary.may_have_gaps = true;
        diary.moved_producer = will_upgrade.then_some(KAFKA_PRODUCER);
    }

    /// Says that a loss may be accepted, which leaves a gap in the offsets.
    pub fn allow_gaps(&self) {
        self.diary.lock().may_have_gaps = true;
    }

    /// Stops them, and judges what was read. Gives how many records that was. With a `limit`, which is for when the
    /// faults are over, every reader must first get every record.
    pub async fn stop(mut self, limit: Option<Duration>) -> Result<usize, String> {
        halt(&mut self.writers, "an actor of the elastic topic").await;
        let deadline = limit.map(|limit| Instant::now() + limit);
        let diary = self.diary;
        let unseen = || deadline.and_then(|_| diary.lock().unseen(&[CURSOR, LONER, GROUP, KAFKA]));
        while unseen().is_some() && Some(Instant::now()) < deadline {
            sleep(RETRY_PAUSE * 3).await;
        }
        halt(&mut self.readers, "an actor of the elastic topic").await;
        let seen = diary.lock().check()?;
        unseen().map_or(Ok(seen), Err)
    }
}

/// Splits and merges a topic's ranges for ever. Its requests are not waited for, and may be refused.
pub(crate) async fn reshape(client: Client, topic: &'static str, mut random: StdRng) {
    let mut requests = JoinSet::new();
    loop {
        sleep(milliseconds(&mut random, &[0, 100, 600, 2500])).await;
        let Ok(described) = client.describe_topic(topic).await else { continue };
        let active = Vec::from_iter(described.ranges.iter().filter(|range| range.state == State::Active));
        let client = client.clone();
        let range = active.choose(&mut random).expect("every key has a range").range;
        let splits = random.random_range(1..MOST_RANGES) >= active.len();
        requests.spawn(async move {
            _ = if splits { client.split_range(topic, range).await } else { client.merge_range(topic, range).await };
        });
    }
}

impl Actor {
    async fn rest(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.random.random_range(0..longest_ms))).await;
    }
}
