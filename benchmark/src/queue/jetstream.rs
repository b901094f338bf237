//! A NATS JetStream work queue, with one durable pull consumer that all workers share.
//!
//! A worker has one inbox for life, and sends its acknowledgements and its pull in one write. That is less work for
//! both ends than the client library's `fetch` and `double_ack`, which subscribe anew for every call.

use std::{mem, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use async_nats::{
    Client, StatusCode, Subject, Subscriber,
    jetstream::{
        consumer::{AckPolicy, PullConsumer, pull},
        stream::{self, RetentionPolicy},
    },
};
use bytes::Bytes;
use futures::{StreamExt, future::try_join_all};
use tokio::time::{Instant, sleep};

use super::{Acks, Backlog, LEASE, STALL, Worker};
use crate::{cluster::Usage, ledger::Values, nats::Nats, topic::fresh_name};

const CONSUMER: &str = "workers";
const RECORDS_PER_SEND: u64 = 1000;
/// A pull needs an expiry, or NATS never answers one whose messages went to other workers, even with `no_wait`.
const PULL_EXPIRY: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(100);

pub struct Filled<'a> {
    nats: &'a Nats,
    /// The stream's name, which is also its subject.
    name: String,
    consumer: PullConsumer,
    values: Arc<Values>,
}

impl<'a> Filled<'a> {
    pub async fn create(nats: &'a Nats, records: u32, record_bytes: usize) -> Result<Self> {
        let name = fresh_name();
        let values = Arc::new(Values::new(record_bytes));
        let records = u64::from(records);
        let config = stream::Config { retention: RetentionPolicy::WorkQueue, ..name.as_str().into() };
        let (stream, _) = nats.create_stream(config).await?;
        let consumer = stream.create_consumer(pull::Config {
            durable_name: Some(CONSUMER.to_owned()),
            ack_policy: AckPolicy::Explicit,
            ack_wait: LEASE,
            // These two limits are lifted, so that neither is what holds the workers back.
            max_ack_pending: -1,
            max_waiting: 4096,
            ..Default::default()
        });
        let consumer = consumer.await?;
        let replicas = consumer.cached_info().cluster.as_ref().map_or(0, |cluster| cluster.replicas.len()) + 1;
        ensure!(replicas == nats.addresses.len(), "NATS gave the consumer {replicas} replicas");
        for first in (0..records).step_by(RECORDS_PER_SEND as usize) {
            let publish = async |value| anyhow::Ok(nats.jetstream.publish(name.clone(), value).await?.await?);
            try_join_all(values.make(first..records.min(first + RECORDS_PER_SEND)).map(publish)).await?;
        }
        Ok(Self { nats, name, consumer, values })
    }
}

impl Backlog for Filled<'_> {
    type Worker = Puller;

    async fn worker(&self, number: usize, acks: Acks) -> Result<Puller> {
        let client = async_nats::connect(&self.nats.addresses[number % self.nats.addresses.len()]).await?;
        let inbox = Subject::from(client.new_inbox());
        let answers = client.subscribe(inbox.clone()).await?;
        client.flush().await?;
        let pull = format!("$JS.API.CONSUMER.MSG.NEXT.{}.{CONSUMER}", self.name).into();
        Ok(Puller { client, pull, inbox, answers, values: self.values.clone(), acks, held: Vec::new() })
    }

    fn usage(&self) -> Vec<Option<Usage>> {
        self.nats.usage()
    }

    async fn finish(mut self) -> Result<()> {
        // Acknowledgements that were not waited for may still be on their way.
        let deadline = Instant::now() + STALL;
        while let left @ 1.. = self.consumer.info().await.map(|it| it.num_pending + it.num_ack_pending as u64)? {
            ensure!(Instant::now() < deadline, "all was acknowledged, and yet NATS has {left} messages left");
            sleep(POLL).await;
        }
        self.nats.jetstream.delete_stream(&self.name).await?;
        Ok(())
    }
}

pub struct Puller {
    client: Client,
    pull: Subject,
    inbox: Subject,
    answers: Subscriber,
    values: Arc<Values>,
    acks: Acks,
    /// The messages that the worker holds, each as the subject to which its acknowledgement goes.
    held: Vec<Subject>,
}

impl Puller {
    /// Receives until `unconfirmed` acknowledgements have been answered, and a pull of `most` messages has ended.
    async fn receive(&mut self, mut unconfirmed: usize, mut most: u32) -> Result<Vec<u64>> {
        let mut ids = Vec::new();
        while unconfirmed > 0 || most > 0 {
            let message = self.answers.next().await.context("NATS closed the connection")?;
            match (message.status, message.reply) {
                (Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT), _) => most = 0,
                (Some(status), _) => bail!("NATS said {status} {}", message.description.unwrap_or_default()),
                (None, None) => unconfirmed = unconfirmed.saturating_sub(1),
                (None, Some(ack)) => {
                    ids.push(self.values.id_of(&message.payload)?);
                    self.held.push(ack);
                    most = most.saturating_sub(1);
                }
            }
        }
        Ok(ids)
    }
}

impl Worker for Puller {
    async fn exchange(&mut self, most: u32) -> Result<Vec<u64>> {
        let mut unconfirmed = 0;
        let mut ids = Vec::new();
        for ack in mem::take(&mut self.held) {
            if self.acks == Acks::Unconfirmed {
                self.client.publish(ack, Bytes::new()).await?;
            } else {
                self.client.publish_with_reply(ack, self.inbox.clone(), Bytes::new()).await?;
                unconfirmed += 1;
            }
        }
        if self.acks == Acks::Apart {
            ids = self.receive(mem::take(&mut unconfirmed), 0).await?;
        }
        let request = format!(r#"{{"batch":{most},"no_wait":true,"expires":{}}}"#, PULL_EXPIRY.as_nanos());
        self.client.publish_with_reply(self.pull.clone(), self.inbox.clone(), request.into()).await?;
        ids.extend(self.receive(unconfirmed, most).await?);
        Ok(ids)
    }
}
