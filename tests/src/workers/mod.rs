//! The workers of a queue, and a producer that keeps them busy, through the real client.
//!
//! They acknowledge, fail, stall, extend, vanish and give up waiting at random, and take every error in their stride.
//! What matters is the diary that they leave, which the checker judges.

mod checker;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, ErrorKind, Job, Record, Result, StoredRecord, TopicOptions};
use rangelog_protocol::topic::dead_letter_name;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use self::checker::{Delivery, Diary, Entry, Logs, Place};
use crate::actors::{RETRY_PAUSE, halt, milliseconds, one_of, persist, read_all};

const GROUP: &str = "workers";
const TOPICS: [&str; 2] = ["urgent", "routine"];
const MAX_ATTEMPTS: u32 = 3;
const KEYS: u8 = 4;

/// Running workers. Dropping it stops them.
pub struct Workers {
    client: Client,
    diary: Arc<Mutex<Diary>>,
    began: Instant,
    actors: JoinSet<()>,
}

impl Workers {
    /// Creates the queue's topics, and starts a worker for each client. The first client should know every node.
    pub async fn start(clients: Vec<Client>, replicas: u32, seed: u64) -> Result<Self> {
        let mut random = StdRng::seed_from_u64(seed);
        let client = clients[0].clone();
        let is_elastic = random.random();
        for (topic, (ranges, is_elastic)) in TOPICS.into_iter().zip([(1, false), (2, is_elastic)]) {
            let options =
                TopicOptions::new().elastic(is_elastic).ranges(ranges).replicas(replicas).set("retention.ms", "-1");
            client.create_topic(topic, options.set("queue.max_attempts", MAX_ATTEMPTS.to_string())).await?;
        }
        let diary = Diary { is_ordered: random.random_ratio(2, 3), max_attempts: MAX_ATTEMPTS, ..Diary::default() };
        let diary = Arc::new(Mutex::new(diary));
        let began = Instant::now();
        let mut actors = JoinSet::new();
        if is_elastic {
            actors.spawn(crate::keyed::reshape(client.clone(), TOPICS[1], StdRng::from_rng(&mut random)));
        }
        let mut actor = |client| Actor { client, diary: diary.clone(), began, random: StdRng::from_rng(&mut random) };
        for topic in TOPICS {
            actors.spawn(actor(client.clone()).produce(topic));
        }
        for client in clients {
            actors.spawn(actor(client).work());
        }
        Ok(Self { client, diary, began, actors })
    }

    /// Stops the workers, and judges what they were handed. Gives how many records that was. With a `limit`, which is
    /// for when the faults are over, every record must first be finished with.
    pub async fn stop(mut self, limit: Option<Duration>) -> Result<usize, String> {
        halt(&mut self.actors, "a worker or its producer").await;
        let Some(limit) = limit else { return self.diary.lock().check(None) };
        let random = StdRng::seed_from_u64(0);
        let actor = Actor { client: self.client.clone(), diary: self.diary.clone(), began: self.began, random };
        let mut why = "there was no answer".to_owned();
        let drained = timeout(limit, async {
            loop {
                match actor.drain().await {
                    Ok(Ok(logs)) => return logs,
                    Ok(Err(lag)) => why = format!("the lag stayed at {lag:?}"),
                    Err(error) => why = error.to_string(),
                }
                sleep(RETRY_PAUSE).await;
            }
        });
        let logs = drained.await.map_err(|_| format!("the queue could not be drained: {why}"))?;
        self.diary.lock().check(Some(&logs))
    }
}

struct Actor {
    client: Client,
    diary: Arc<Mutex<Diary>>,
    began: Instant,
    random: StdRng,
}

/// A job, and its place in the diary.
type Held = (usize, Job);

impl Actor {
    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    fn one_of(&mut self, choices: &[u64]) -> Duration {
        milliseconds(&mut self.random, choices)
    }

    async fn produce(mut self, topic: &'static str) {
        let producer = persist(|| self.client.producer(topic).open()).await;
        for serial in (0_u64..).step_by(4) {
            sleep(self.one_of(&[20, 300, 900])).await;
            let records = (serial..serial + self.random.random_range(1..=4)).map(|serial| {
                let record = Record::new(serial.to_string()).timestamp(0);
                let key = self.random.random_range(0..=KEYS);
                if key < KEYS { record.key(vec![b'a' + key]) } else { record }
            });
            for delivery in producer.send_all(Vec::from_iter(records)).await.into_iter().flatten() {
                _ = delivery.await;
            }
        }
    }

    async fn work(mut self) {
        let mut done = Vec::new();
        loop {
            let lease = self.one_of(&[150, 600, 2500]);
            let wait = self.one_of(&[0, 200, 1000, 1000]);
            let topics = one_of(&mut self.random, &[&TOPICS[..], &TOPICS[..], &TOPICS[1..]]);
            let most = self.random.random_range(1..=3);
            let patience = self.one_of(&[8, 40, 60_000, 60_000, 60_000]);
            let taken = timeout(patience, self.take(topics, lease, std::mem::take(&mut done), most, wait)).await;
            let Ok(Ok(held)) = taken else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            for held in held {
                sleep(self.one_of(&[0, 0, 0, 10, 10, 200])).await;
                done.extend(self.handle(held).await);
            }
            sleep(self.one_of(&[0, 30])).await;
        }
    }

    /// Gives back the job if it is to be acknowledged with the next take.
    async fn handle(&mut self, (index, job): Held) -> Option<Held> {
        match self.random.random_range(0..12) {
            0 => {}
            1..3 => {
                self.diary.lock().deliveries[index].let_go(self.now());
                let delay = self.random.random::<bool>().then(|| self.one_of(&[0, 400]));
                _ = self.client.nack(&job.receipt, delay).await;
            }
            3 => {
                let asked = self.now();
                let lease = Duration::from_secs(3);
                if self.client.extend(&job.receipt, lease).await.is_ok() {
                    self.diary.lock().deliveries[index].held_until = asked + lease;
                }
                sleep(self.one_of(&[0, 700])).await;
                return Some((index, job));
            }
            4..8 => {
                self.diary.lock().deliveries[index].send_ack(self.now());
                if self.client.ack(&job.receipt).await.is_ok() {
                    self.diary.lock().deliveries[index].acked = Some(self.now());
                }
            }
            _ => return Some((index, job)),
        }
        None
    }

    async fn take(
        &self,
        topics: &[&str],
        lease: Duration,
        done: Vec<Held>,
        most: u32,
        wait: Duration,
    ) -> Result<Vec<Held>> {
        let asked = self.now();
        let is_ordered = self.diary.lock().is_ordered;
        let queue = self.client.queue(GROUP, topics.iter().copied()).lease(lease).ordered(is_ordered);
        done.iter().for_each(|&(index, _)| self.diary.lock().deliveries[index].send_ack(asked));
        let taken = queue.ack_and_take(done.iter().map(|(_, job)| &job.receipt), most, wait).await?;

        let mut diary = self.diary.lock();
        let received = self.now();
        for (number, &(index, _)) in done.iter().enumerate() {
            diary.deliveries[index].acked = taken.refused.iter().all(|it| it.index != number).then_some(received);
        }
        let note = |job: Job| {
            let entry = entry(&job.topic, &job.record);
            let attempt = job.attempt;
            let held_until = asked + lease;
            let delivery = Delivery { entry, attempt, asked, received, held_until, ack_sent: None, acked: None };
            diary.deliveries.push(delivery);
            (diary.deliveries.len() - 1, job)
        };
        Ok(taken.jobs.into_iter().map(note).collect())
    }

    /// Acknowledges all that can be taken. Gives the logs if the queue then says that it is through them, or else its lag.
    async fn drain(&self) -> Result<Result<Logs, Option<u64>>> {
        let take = |done| self.take(&TOPICS, Duration::from_secs(5), done, 100, RETRY_PAUSE);
        let mut done = take(Vec::new()).await?;
        while !done.is_empty() {
            done = take(done).await?;
        }
        let mut entries = Vec::new();
        for topic in TOPICS {
            entries.extend(read_all(self.client.reader(topic)).await?.iter().map(|record| entry(topic, record)));
        }
        let lag = self.client.describe_group(GROUP).await?.ranges.iter().map(|range| range.lag).sum();
        if lag != Some(0) {
            return Ok(Err(lag));
        }
        let mut dead = BTreeSet::new();
        for topic in TOPICS {
            match read_all(self.client.reader(dead_letter_name(topic))).await {
                Err(error) if error.kind() == ErrorKind::UnknownTopic => {}
                letters => dead.extend(letters?.iter().map(origin)),
            }
        }
        Ok(Ok(Logs { entries, dead }))
    }
}

fn entry(topic: &str, record: &StoredRecord) -> Entry {
    let place = Place { topic: topic.to_owned(), range: record.range, offset: record.offset };
    Entry { place, key: record.key.clone(), value: record.value.clone() }
}

fn origin(letter: &StoredRecord) -> Place {
    let header = |name: &str| {
        let value = letter.headers.iter().find(|header| header.name == name).and_then(|header| header.value.as_deref());
        String::from_utf8_lossy(value.expect("a dead letter names its origin")).into_owned()
    };
    let number = |name| header(name).parse::<u64>().expect("it is a number");
    Place { topic: header("rangelog.topic"), range: number("rangelog.range") as u32, offset: number("rangelog.offset") }
}
