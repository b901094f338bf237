//! A topic made for one measurement. All that is written goes through it, so that all of it can be checked.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use parking_lot::Mutex;
use rangelog_client::{Client, ErrorKind, Producer, ReaderBuilder, Record, StoredRecord, TopicOptions};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::ledger::{Ledger, Tallies, Values};

/// Loads stop after this many failed records, which bounds the ledger's list of those in doubt.
const MAX_ERRORS: u64 = 100_000;

#[derive(Clone)]
pub struct Topic(Arc<Inner>);

struct Inner {
    client: Client,
    name: String,
    ranges: u32,
    values: Values,
    next_id: AtomicU64,
    ledger: Mutex<Ledger>,
}

/// A name that no user's topic is likely to have.
pub fn fresh_name() -> String {
    format!("bench-{:012x}", rand::random::<u64>() >> 16)
}

impl Topic {
    pub async fn create(client: &Client, options: TopicOptions, record_bytes: usize) -> Result<Self> {
        let created = client.create_topic(&fresh_name(), options).await.context("cannot create a topic")?;
        Ok(Self(Arc::new(Inner {
            client: client.clone(),
            name: created.name,
            ranges: created.ranges,
            values: Values::new(record_bytes),
            next_id: AtomicU64::new(0),
            ledger: Mutex::default(),
        })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn ranges(&self) -> u32 {
        self.0.ranges
    }

    pub fn record_bytes(&self) -> usize {
        self.0.values.value_bytes()
    }

    /// How many records have been handed to producers. Their ids count up from 0.
    pub fn sent(&self) -> u64 {
        self.0.next_id.load(Relaxed)
    }

    pub fn acknowledged(&self) -> u64 {
        self.0.ledger.lock().acknowledged.records()
    }

    pub fn errors(&self) -> u64 {
        self.0.ledger.lock().errors
    }

    pub fn first_error(&self) -> Option<String> {
        self.0.ledger.lock().first_error.clone()
    }

    pub fn is_hopeless(&self) -> bool {
        self.errors() >= MAX_ERRORS
    }

    pub async fn producer(&self, client: &Client) -> Result<Producer> {
        client.producer(self.name()).create_topic(false).open().await.context("cannot open a producer")
    }

    /// Queues `records` records for `range`. Without a range, each record has its id for a key, as little-endian bytes.
    /// The inner future says when the last of them was answered.
    pub async fn send(
        &self,
        producer: &Producer,
        range: Option<u32>,
        records: u32,
    ) -> Result<impl Future<Output = Instant> + Send + use<>> {
        let first = self.0.next_id.fetch_add(records.into(), Relaxed);
        let ids = first..first + u64::from(records);
        let records = self.0.values.make(ids.clone()).zip(ids.clone()).map(|(value, id)| match range {
            Some(range) => Record::new(value).range(range),
            None => Record::new(value).key(id.to_le_bytes().to_vec()),
        });
        let deliveries = producer.send_all(records).await.context("a record was refused")?;
        let topic = self.clone();
        Ok(async move {
            let mut outcomes = Vec::with_capacity(deliveries.len());
            for delivery in deliveries {
                outcomes.push(delivery.await);
            }
            let answered = Instant::now();
            let mut ledger = topic.0.ledger.lock();
            for (id, outcome) in ids.zip(outcomes) {
                match outcome {
                    Ok(position) => ledger.acknowledged.count(position.range, position.offset, id),
                    Err(error) => {
                        ledger.errors += 1;
                        ledger.first_error.get_or_insert_with(|| error.to_string());
                        ledger.in_doubt.extend((error.kind() == ErrorKind::OutcomeUnknown).then_some(id));
                    }
                }
            }
            answered
        })
    }

    /// Writes `records` records to every range at once, and waits for all the answers.
    pub async fn sweep(&self, producer: &Producer, records: u32) -> Result<()> {
        let mut answers = Vec::new();
        for range in 0..self.ranges() {
            answers.push(self.send(producer, Some(range), records).await?);
        }
        join_all(answers).await;
        Ok(())
    }

    /// Fails if any record did, for a measurement that would mean nothing then.
    pub fn expect_no_errors(&self) -> Result<()> {
        self.first_error().map_or(Ok(()), |error| Err(anyhow!("{} records failed: {error}", self.errors())))
    }

    /// The id of a record that was read, if it is intact.
    pub fn id_of(&self, record: &StoredRecord) -> Result<u64> {
        let id = self.0.values.id_of(record.value.as_deref().unwrap_or_default());
        id.with_context(|| format!("range {}, offset {}", record.range, record.offset))
    }

    /// Runs `readers` side by side, and checks that between them they return exactly what was acknowledged.
    pub async fn verify_with(&self, readers: impl IntoIterator<Item = ReaderBuilder>) -> Result<()> {
        let ledger = Arc::new(self.0.ledger.lock().clone());
        let read = |reader| AbortOnDropHandle::new(tokio::spawn(self.clone().tally(reader, ledger.clone())));
        let mut all = Tallies::default();
        for tallies in readers.into_iter().map(read).collect::<Vec<_>>() {
            all.add(tallies.await?.context("cannot read the records back")?);
        }
        ledger.check(&all).with_context(|| format!("topic {} is not what was acknowledged", self.name()))
    }

    pub async fn verify(&self) -> Result<()> {
        self.verify_with([self.0.client.reader(self.name())]).await
    }

    pub async fn delete(self) -> Result<()> {
        self.0.client.delete_topic(self.name()).await.with_context(|| format!("cannot delete topic {}", self.name()))
    }

    /// Verifies the topic and deletes it. One that fails is kept, as evidence.
    pub async fn finish(self) -> Result<()> {
        self.verify().await?;
        self.delete().await
    }

    async fn tally(self, reader: ReaderBuilder, ledger: Arc<Ledger>) -> Result<Tallies> {
        let mut reader = reader.open().await?;
        let mut tallies = Tallies::default();
        while let Some(record) = reader.next().await? {
            let id = self.id_of(&record)?;
            if !ledger.in_doubt.contains(&id) {
                tallies.count(record.range, record.offset, id);
            }
        }
        Ok(tallies)
    }
}
