//! Kafka's clients on a partitioned topic, and a checker of what they are promised.
//!
//! Each partition has one idempotent producer, which sends every batch until it is acknowledged. So its record number
//! `n` belongs at offset `n`, and any loss, repeat or reordering shows as a record at another.

mod checker;
mod committed;
mod connection;
mod line;
pub(crate) mod members;
mod request;
mod transactions;
mod transactor;

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_protocol::batch::{Batch, Record, Sequence};
use rangelog_runtime::network::Network;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use self::{
    checker::{Asked, check_end, check_fetch},
    connection::{Fetch, Session},
};
pub use self::{
    committed::{Committed, CommittedPartitions, fetch_committed},
    connection::{Connection, Fetched, FetchedPartition, NOT_LEADER, Produced, address},
    line::{Line, SILENCE},
    request::{Code, Request},
    transactions::{Bookmark, Dialect, Identity, Member, produce_plainly},
    transactor::Transactor,
};
use crate::Host;

/// The topic that they use.
pub const TOPIC: &str = "kafka";
/// How many partitions it must have.
pub const PARTITIONS: usize = 3;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

type Offsets = [u64; PARTITIONS];

/// Running producers and consumers. Dropping it stops them.
pub struct KafkaClients {
    progress: Arc<Mutex<Progress>>,
    producers: JoinSet<()>,
    _consumers: JoinSet<()>,
}

#[derive(Default)]
struct Progress {
    acknowledged: Offsets,
    /// The positions of the consumer without a fetch session, and of the one with one.
    consumed: [Offsets; 2],
    /// The first promise that was broken.
    broken: Option<String>,
}

struct Client {
    network: Arc<dyn Network>,
    nodes: Host,
    progress: Arc<Mutex<Progress>>,
    random: StdRng,
}

impl KafkaClients {
    /// Starts the producers and consumers, each of which talks to any of nodes 1 to `nodes`.
    pub fn start(network: Arc<dyn Network>, nodes: Host, seed: u64) -> Self {
        let progress = Arc::<Mutex<Progress>>::default();
        let mut random = StdRng::seed_from_u64(seed);
        let mut client = || Client {
            network: network.clone(),
            nodes,
            progress: progress.clone(),
            random: StdRng::from_rng(&mut random),
        };
        let producers = (0..PARTITIONS).map(|partition| client().produce(partition)).collect();
        let _consumers = [false, true].map(|has_session| client().consume(has_session)).into_iter().collect();
        Self { progress, producers, _consumers }
    }

    /// Stops them, once both consumers have every acknowledged record. Gives how many there are, or a broken promise.
    pub async fn finish(mut self, limit: Duration) -> Result<u64, String> {
        self.producers.shutdown().await;
        let deadline = Instant::now() + limit;
        loop {
            sleep(Duration::from_millis(100)).await;
            let Progress { acknowledged, consumed, broken } = &*self.progress.lock();
            broken.clone().map_or(Ok(()), Err)?;
            if consumed.iter().all(|positions| positions.iter().zip(acknowledged).all(|(next, end)| next >= end)) {
                return Ok(acknowledged.iter().sum());
            }
            if Instant::now() >= deadline {
                return Err(format!("Kafka's consumers stalled at {consumed:?}, short of {acknowledged:?}"));
            }
        }
    }
}

impl Client {
    async fn produce(mut self, partition: usize) {
        let mut sequence = Sequence { producer: partition as i64, epoch: 0, first: 0 };
        loop {
            // The later partitions are quiet for longer, and so drop out of the fetch session's answers.
            self.rest(300 << (2 * partition)).await;
            let first = sequence.first as u64;
            let record = |number: u64| Record { value: Some(number.to_string().into()), ..Record::default() };
            let records = Vec::from_iter((first..).take(self.random.random_range(1..=4)).map(record));
            let batch = Batch::of(&records, Some(sequence));
            let offset = loop {
                match timeout(REQUEST_TIMEOUT, self.send(partition, &batch)).await {
                    Ok(Ok(Produced { error: 0, offset, .. })) => break offset,
                    _ => self.rest(200).await,
                }
            };
            sequence = sequence.after(batch.span());
            self.progress.lock().acknowledged[partition] = sequence.first as u64;
            if offset != Some(first) {
                self.judge(Err(format!("record {first} of partition {partition} was acknowledged at {offset:?}")));
            }
        }
    }

    async fn send(&mut self, partition: usize, batch: &Batch) -> io::Result<Produced> {
        let mut connection = self.connect().await?;
        connection.produce_to(TOPIC, partition as u32, batch, -1).await?;
        connection.produce_answer().await
    }

    async fn consume(mut self, has_session: bool) {
        loop {
            self.rest(300).await;
            if let Ok(Ok(connection)) = timeout(REQUEST_TIMEOUT, self.connect()).await {
                _ = self.consume_through(connection, has_session).await;
            }
        }
    }

    /// Fetches a random number of times, or until the connection fails, and then asks where a partition ends.
    async fn consume_through(&mut self, mut connection: Connection, has_session: bool) -> io::Result<()> {
        let mut session = if has_session { Session::WANTED } else { Session::NONE };
        let mut told = [None; PARTITIONS];
        let max_bytes = 1 << self.random.random_range(6..12);
        for _ in 0..self.random.random_range(1..30) {
            let Progress { acknowledged, consumed, .. } = *self.progress.lock();
            let mut positions = consumed[usize::from(has_session)];
            // A session is told only of the partitions that have moved.
            let named = (0..PARTITIONS).filter(|&it| !session.is_open() || told[it] != Some(positions[it]));
            let named = Vec::from_iter(named.map(|partition| (partition as u32, positions[partition])));
            told = positions.map(Some);
            let fetch = Fetch { topic: TOPIC, positions: &named, max_bytes };
            let fetched = timeout(REQUEST_TIMEOUT, connection.fetch_in(&mut session, fetch)).await??;
            self.judge(check_fetch(&Asked { positions, acknowledged, max_bytes }, &fetched.partitions));

            for partition in &fetched.partitions {
                let next = &mut positions[partition.index as usize];
                // It may take only some of the records, and then asks from the middle of a batch.
                let end = partition.batches.last().map(|batch| batch.end_offset().0).filter(|end| end > next);
                *next = end.map_or(*next, |end| self.random.random_range(*next + 1..=end + 2).min(end));
            }
            self.progress.lock().consumed[usize::from(has_session)] = positions;
            self.rest(200).await;
        }
        let partition = self.random.random_range(0..PARTITIONS);
        let acknowledged = self.progress.lock().acknowledged[partition];
        if let Some(end) = timeout(REQUEST_TIMEOUT, connection.end_of(TOPIC, partition as u32)).await?? {
            self.judge(check_end(partition, end, acknowledged));
        }
        Ok(())
    }

    async fn connect(&mut self) -> io::Result<Connection> {
        Connection::open(&*self.network, self.random.random_range(1..=self.nodes)).await
    }

    fn judge(&self, verdict: Result<(), String>) {
        let mut progress = self.progress.lock();
        progress.broken = progress.broken.take().or(verdict.err());
    }

    async fn rest(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.random.random_range(0..longest_ms))).await;
    }
}
