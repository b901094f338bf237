//! Any broker that speaks Kafka's protocol, Rangelog included.

use std::{collections::VecDeque, ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::time::{Instant, sleep};

use super::{Route, encode};
use crate::{
    compare::generator::{Connection, Log, Until},
    kafka_wire::{Broker, Layout, Settings, whole_batches},
    ledger::Values,
    topic::fresh_name,
};

const LEADERS_TIMEOUT: Duration = Duration::from_secs(60);
const LEADERS_POLL: Duration = Duration::from_millis(50);
/// Java's `fetch.max.wait.ms`.
const FETCH_WAIT: Duration = Duration::from_millis(500);

pub struct Topic {
    pub bootstrap: String,
    pub name: String,
    /// The address of each partition's leader, which is read from. Writes go to its address in `frontends`.
    leaders: Vec<String>,
    frontends: Vec<String>,
}

/// How many replicas a topic gets in this cluster: three, unless it has fewer brokers.
pub async fn replicas_at(bootstrap: &str) -> Result<i16> {
    Ok(Broker::connect(bootstrap).await?.metadata(None).await?.brokers.len().min(3) as i16)
}

impl Topic {
    pub async fn create(bootstrap: &str, partitions: u32, route: Route, settings: Settings) -> Result<Self> {
        let mut broker = Broker::connect(bootstrap).await?;
        let name = fresh_name();
        let replicas = replicas_at(bootstrap).await?;
        broker.create_topic(&name, partitions, replicas, settings).await.context("cannot create a topic")?;

        let deadline = Instant::now() + LEADERS_TIMEOUT;
        loop {
            let Layout { brokers, leaders } = broker.metadata(Some(&name)).await?;
            let by = |route: Route| (0..partitions).map(|it| route.choose(&brokers, leaders.get(&it)?)).collect();
            let outcome = match Option::zip(by(Route::ToPrimary), by(route)) {
                Some((leaders, frontends)) => {
                    let topic = Self { bootstrap: bootstrap.to_owned(), name: name.clone(), leaders, frontends };
                    topic.check_leaders().await.map(|()| topic)
                }
                None => Err(anyhow::anyhow!("a partition has no leader")),
            };
            if outcome.is_ok() || Instant::now() > deadline {
                return outcome;
            }
            sleep(LEADERS_POLL).await;
        }
    }

    /// Fetches from each partition's leader, since Kafka names a leader before that broker knows of the partition.
    async fn check_leaders(&self) -> Result<()> {
        for (partition, leader) in (0..).zip(&self.leaders) {
            Broker::connect(leader).await?.fetch(&self.name, partition, 0).await?;
        }
        Ok(())
    }
}

impl Log for Topic {
    type Connection = Producer;

    fn name(&self) -> &str {
        &self.name
    }

    async fn connect(&self, partition: u32) -> Result<Producer> {
        let broker = Broker::connect(&self.frontends[partition as usize]).await?;
        Ok(Producer { broker, topic: self.name.clone(), partition, first_ids: VecDeque::new() })
    }

    async fn read(&self, partition: u32, until: Until, found: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut broker = Broker::connect(&self.leaders[partition as usize]).await?;
        if until == Until::Dropped {
            broker.fetch_wait = FETCH_WAIT;
        }
        let mut next = 0;
        loop {
            let (end, batches) = broker.fetch(&self.name, partition, next).await?;
            match until {
                Until::End if next >= end => return Ok(()),
                Until::Dropped if batches.is_empty() => continue,
                _ => {}
            }
            let asked = next;
            for batch in whole_batches(batches) {
                let batch = batch?;
                for record in batch.records() {
                    let (offset, record) = record?;
                    found(offset.0, record.value.as_deref().unwrap_or_default())?;
                }
                next = batch.end_offset().0;
            }
            ensure!(next > asked, "the broker has nothing at offset {asked}, though the partition ends at {end}");
        }
    }

    async fn delete(self) -> Result<()> {
        Broker::connect(&self.bootstrap).await?.delete_topic(&self.name).await.context("cannot delete the topic")
    }
}

pub struct Producer {
    broker: Broker,
    topic: String,
    partition: u32,
    /// The first record id of each batch in flight. Answers come in order, so the next is for the one in front.
    first_ids: VecDeque<u64>,
}

impl Connection for Producer {
    async fn send(&mut self, ids: Range<u64>, values: &Values) -> Result<()> {
        self.first_ids.push_back(ids.start);
        self.broker.produce(&self.topic, self.partition, encode(ids, values)).await
    }

    async fn receive(&mut self, records: u32, stored: &mut dyn FnMut(u64, u64)) -> Result<()> {
        let offset = self.broker.produced().await?;
        let first_id = self.first_ids.pop_front().context("nothing was sent")?;
        (0..records.into()).for_each(|index: u64| stored(offset + index, first_id + index));
        Ok(())
    }
}
