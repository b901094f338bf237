//! Rangelog's queue, through the Rust client.

use std::{mem, time::Duration};

use anyhow::{Result, ensure};
use rangelog_client::{Client, Queue, TopicOptions};

use super::{Acks, Backlog, LEASE, Worker};
use crate::{
    cluster::{Cluster, Usage},
    topic::Topic,
};

const RECORDS_PER_SEND: u32 = 1000;

/// A topic that is full of records, and a queue of the same name on it.
pub struct Filled<'a> {
    cluster: &'a Cluster,
    topic: Topic,
}

impl<'a> Filled<'a> {
    pub async fn create(cluster: &'a Cluster, records: u32, record_bytes: usize) -> Result<Self> {
        let client = cluster.client()?;
        let topic = Topic::create(&client, TopicOptions::new(), record_bytes).await?;
        // The queue is made beforehand, as NATS's consumer is.
        client.queue(topic.name(), [topic.name()]).take(Duration::ZERO).await?;
        let producer = topic.producer(&client).await?;
        for first in (0..records).step_by(RECORDS_PER_SEND as usize) {
            topic.sweep(&producer, RECORDS_PER_SEND.min(records - first)).await?;
        }
        topic.expect_no_errors()?;
        cluster.settle().await;
        Ok(Self { cluster, topic })
    }
}

impl Backlog for Filled<'_> {
    type Worker = Taker;

    async fn worker(&self, number: usize, acks: Acks) -> Result<Taker> {
        let client = self.cluster.nodes[number % self.cluster.nodes.len()].client()?;
        let topic = self.topic.clone();
        // This call connects the worker, so that connecting is not timed.
        client.offsets(topic.name()).await?;
        let queue = client.queue(topic.name(), [topic.name()]).lease(LEASE);
        Ok(Taker { client, queue, topic, acks, held: Vec::new() })
    }

    fn usage(&self) -> Vec<Option<Usage>> {
        self.cluster.usage()
    }

    async fn finish(self) -> Result<()> {
        let client = self.cluster.client()?;
        let lag: Option<u64> = client.describe_group(self.topic.name()).await?.ranges.iter().map(|it| it.lag).sum();
        ensure!(lag == Some(0), "all was acknowledged, and yet the queue's lag is {lag:?}");
        client.delete_group(self.topic.name()).await?;
        self.topic.finish().await
    }
}

pub struct Taker {
    client: Client,
    queue: Queue,
    topic: Topic,
    acks: Acks,
    held: Vec<String>,
}

impl Worker for Taker {
    async fn exchange(&mut self, most: u32) -> Result<Vec<u64>> {
        let mut refused = Vec::new();
        if self.acks == Acks::Apart && !self.held.is_empty() {
            refused = self.client.ack_all(mem::take(&mut self.held)).await?;
        }
        let taken = self.queue.ack_and_take(mem::take(&mut self.held), most, Duration::ZERO).await?;
        if let Some(refusal) = refused.into_iter().chain(taken.refused).next() {
            return Err(refusal.error.into());
        }
        let ids = taken.jobs.iter().map(|job| self.topic.id_of(&job.record)).collect();
        self.held.extend(taken.jobs.into_iter().map(|job| job.receipt));
        ids
    }
}
