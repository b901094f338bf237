//! Readers that keep breaking off and resuming: by cursor, by subscription, as members of a group, and by partition.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, seq::IndexedRandom};
use rangelog_client::{Client, Result, Start, StoredRecord};
use rangelog_runtime::network::Network;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Actor, CURSOR, LONER, PARTITIONS, TOPIC,
    checker::{GROUP, KAFKA, Place, Step},
};
use crate::{Host, history::RecordId, kafka::Connection};

/// The longest that a cursor may be: enough for the ranges that are active at once, but not for their ancestors.
const LONGEST_CURSOR: usize = 80;
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const OFFSET_OUT_OF_RANGE: i16 = 1;

impl Actor {
    fn note(&self, view: &'static str, step: Step) {
        self.diary.lock().views.entry(view).or_default().push(step);
    }

    fn see(&self, view: &'static str, record: &StoredRecord) -> RecordId {
        self.see_at(view, record.value.as_deref(), (record.range, record.offset))
    }

    fn see_at(&self, view: &'static str, value: Option<&[u8]>, place: Place) -> RecordId {
        let value = String::from_utf8_lossy(value.unwrap_or_default());
        let (producer, number) = value.split_once(' ').expect("a producer wrote it");
        let id = RecordId {
            producer: producer.parse().expect("it is a number"),
            number: number.parse().expect("it is a number"),
        };
        self.note(view, Step::Seen(id, place));
        id
    }

    pub(super) async fn read_by_cursor(mut self, clients: Vec<Client>) {
        let mut start = Start::Beginning;
        loop {
            let client = clients.choose(&mut self.random).expect("there are clients");
            let most = 1 << self.random.random_range(0..10);
            let fetch_bytes = 1 << self.random.random_range(8..16);
            let reading = async {
                let mut reader = client.reader(TOPIC).start(start.clone()).fetch_bytes(fetch_bytes).open().await?;
                for _ in 0..most {
                    let Some(record) = reader.next().await? else { break };
                    self.see(CURSOR, &record);
                    start = resumed(reader.cursor());
                }
                Ok(())
            };
            tolerate(reading.await);
            self.rest(1200).await;
        }
    }

    pub(super) async fn follow_alone(mut self, clients: Vec<Client>) {
        let mut start = Start::Beginning;
        loop {
            let client = clients.choose(&mut self.random).expect("there are clients");
            let lifetime = Duration::from_millis(self.random.random_range(0..6000));
            let following = async {
                let mut subscription = client.subscription(TOPIC).start(start.clone()).open().await?;
                while let Some(record) = subscription.next().await? {
                    self.see(LONER, &record);
                    start = resumed(subscription.cursor().expect("it has opened"));
                }
                Ok(())
            };
            tolerate(timeout(lifetime, following).await.unwrap_or(Ok(())));
            self.rest(1500).await;
        }
    }

    /// Fetches all partitions through any node. As KafkaJS does, it goes on after the last record that it was handed.
    pub(super) async fn fetch_partitions(mut self, network: Arc<dyn Network>, nodes: Host) {
        let mut positions = Vec::from_iter((0..PARTITIONS).map(|partition| (partition, 0)));
        loop {
            self.rest(800).await;
            let node = self.random.random_range(1..=nodes);
            let fetching = async { Connection::open(&*network, node).await?.fetch(TOPIC, &positions).await };
            let Ok(Ok(fetched)) = timeout(FETCH_TIMEOUT, fetching).await else { continue };
            for ((partition, next), fetched) in positions.iter_mut().zip(fetched.partitions) {
                let error = fetched.error;
                assert_ne!(error, OFFSET_OUT_OF_RANGE, "offset {next} of partition {partition} is out of range");
                for batch in fetched.batches {
                    let records = batch.records().map(|record| record.expect("it was valid"));
                    let from = *next;
                    for (offset, record) in records.filter(|(offset, _)| offset.0 >= from) {
                        self.see_at(KAFKA, record.value.as_deref(), (*partition, offset.0));
                        *next = offset.0 + 1;
                    }
                    assert!(*next > from && batch.is_intact(), "partition {partition} got a batch with nothing new");
                }
            }
        }
    }

    pub(super) async fn come_and_go(mut self, client: Client) {
        loop {
            tolerate(self.be_a_member(&client).await);
            self.rest(1500).await;
        }
    }

    async fn be_a_member(&mut self, client: &Client) -> Result<()> {
        let mut subscription = client.subscription(TOPIC).group("keyed").open().await?;
        let leaves = Instant::now() + Duration::from_millis(self.random.random_range(0..10_000));
        let mut uncommitted = Vec::new();
        while let Ok(next) = timeout_at(leaves, subscription.next()).await {
            let record = next?.expect("it follows");
            let id = self.see(GROUP, &record);
            if self.random.random_ratio(1, 16) {
                self.rest(300).await;
            }
            self.note(GROUP, Step::Acknowledged(id));
            subscription.acknowledge(record.position());
            uncommitted.push(id);
            if self.random.random_ratio(1, 8) {
                let is_committed = subscription.commit().await.is_ok();
                uncommitted.drain(..).filter(|_| is_committed).for_each(|id| self.note(GROUP, Step::Committed(id)));
            }
        }
        // Half of the time it leaves without closing, as a process that is killed does.
        if self.random.random() { subscription.close().await } else { Ok(()) }
    }
}

fn resumed(cursor: String) -> Start {
    assert!(cursor.len() <= LONGEST_CURSOR, "the cursor {cursor} has grown");
    Start::Cursor(cursor)
}

fn tolerate(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!(%error, "a reader of the elastic topic failed");
    }
}
