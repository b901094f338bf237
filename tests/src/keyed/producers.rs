//! The ways to produce by key: the Rust client's batches for single ranges, and the plain requests that nodes
//! divide, and Kafka's batches for one partition.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures::future::join_all;
use rand::{RngExt, seq::IndexedRandom};
use rangelog_client::{Client, ErrorKind, Record};
use rangelog_protocol::{
    api::{self, log_client::LogClient},
    batch::{self, Batch, Sequence},
};
use rangelog_runtime::network::Network;
use tokio::{task::JoinSet, time::timeout};
use tonic::transport::Channel;

use super::{Actor, PARTITIONS, TOPIC, checker::Fate};
use crate::{
    Host,
    actors::{milliseconds, persist},
    history::RecordId,
    kafka::Connection,
};

const KEYS: u8 = 8;
const MAX_UNANSWERED: usize = 24;
const BATCHES_IN_FLIGHT: usize = 5;

impl Actor {
    /// Enters a new record in the diary, and gives its key and its value.
    fn compose(&mut self, id: RecordId) -> (Bytes, Bytes) {
        let key = self.random.random_range(0..KEYS);
        self.diary.lock().sent.insert(id, (key, Fate::Unknown));
        (vec![key].into(), format!("{} {}", id.producer, id.number).into())
    }

    pub(super) async fn produce(mut self, number: u32, client: Client) {
        let producer = persist(|| client.producer(TOPIC).open()).await;
        let mut unanswered = JoinSet::new();
        for id in (0..).map(|serial| RecordId { producer: number, number: serial }) {
            if self.random.random_ratio(1, 3) {
                self.rest(300).await;
            }
            if unanswered.len() == MAX_UNANSWERED {
                unanswered.join_next().await;
            }
            let (key, value) = self.compose(id);
            let diary = self.diary.clone();
            let delivery = producer.send(Record::new(value).key(key).timestamp(0)).await.expect("it is a valid record");
            unanswered.spawn(async move {
                let stored = delivery.await.inspect_err(|error| tracing::debug!(%id, %error, "a keyed produce failed"));
                let fate = match stored {
                    Ok(position) => Fate::Stored((position.range, position.offset)),
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => Fate::Unknown,
                    Err(_) => Fate::Refused,
                };
                diary.lock().sent.entry(id).and_modify(|sent| sent.1 = fate);
            });
        }
    }

    /// Sends each request until it is answered, through any node, and often once more after that.
    pub(super) async fn produce_plainly(mut self, producer: u32, nodes: Vec<LogClient<Channel>>) {
        const RECORDS: u64 = 5;
        for number in 0.. {
            let ids = Vec::from_iter((0..RECORDS).map(|index| RecordId { producer, number: number * RECORDS + index }));
            let record = |(key, value)| api::Record { key: Some(key), value: Some(value), ..Default::default() };
            let records = ids.iter().map(|&id| record(self.compose(id))).collect();
            let sequence = Some(api::Sequence { producer_id: 77, number: number as i32 });
            let request = api::ProduceRequest { topic: TOPIC.to_owned(), records, sequence, ..Default::default() };
            let mut answer = None;
            while answer.is_none() || self.random.random_ratio(1, 3) {
                self.rest(500).await;
                let mut node = nodes.choose(&mut self.random).expect("there are nodes").clone();
                let patience = milliseconds(&mut self.random, &[15, 300, 2000, 2000]);
                let Ok(Ok(response)) = timeout(patience, node.produce(request.clone())).await else { continue };
                let places = Vec::from_iter(response.get_ref().positions.iter().map(|at| (at.range, at.offset)));
                assert_eq!(places.len(), ids.len());
                assert_eq!(answer.get_or_insert_with(|| places.clone()), &places, "a retry is duplicated");
                for (&id, place) in ids.iter().zip(places) {
                    self.diary.lock().sent.entry(id).and_modify(|sent| sent.1 = Fate::Stored(place));
                }
            }
        }
    }

    /// Pipelines one partition's batches as librdkafka does, whatever their keys, and as it does takes a batch's
    /// acknowledgement for that of all before it. It changes nodes with batches in flight, and some never arrive.
    pub(super) async fn produce_as_librdkafka(mut self, producer: u32, network: Arc<dyn Network>, nodes: Host) {
        let mut unanswered = VecDeque::<(Batch, Vec<RecordId>)>::new();
        let partition = self.random.random_range(0..PARTITIONS);
        let mut next = Sequence { producer: 78, epoch: 0, first: 0 };
        loop {
            self.rest(1000).await;
            while unanswered.len() < BATCHES_IN_FLIGHT {
                let numbers = (next.first as u64..).take(self.random.random_range(1..=3));
                let ids = Vec::from_iter(numbers.map(|number| RecordId { producer, number }));
                let record = |(key, value)| batch::Record { key: Some(key), value: Some(value), ..Default::default() };
                let records = Vec::from_iter(ids.iter().map(|&id| record(self.compose(id))));
                unanswered.push_back((Batch::of(&records, Some(next)), ids));
                next = next.after(records.len() as u32);
            }

            let mut runs = vec![Vec::new()];
            for (index, (batch, _)) in unanswered.iter().enumerate() {
                runs.last_mut().expect("there is a run").push((index, batch));
                runs.extend(self.random.random_ratio(1, 3).then(Vec::new));
            }
            runs.retain(|run| !run.is_empty() && self.random.random_ratio(7, 8));
            let patience = milliseconds(&mut self.random, &[30, 2000, 2000]);
            let mut any_node = || self.random.random_range(1..=nodes);
            let pipelines = runs.iter().map(|run| pipeline(&*network, any_node(), partition, run, patience));
            let acknowledged = BTreeMap::from_iter(join_all(pipelines).await.into_iter().flatten());
            let delivered = acknowledged.last_key_value().map_or(0, |(index, _)| index + 1);
            for (index, (_, ids)) in unanswered.drain(..delivered).enumerate() {
                let first = acknowledged.get(&index).copied().flatten();
                for (nth, id) in (0..).zip(ids) {
                    let fate = first.map_or(Fate::Delivered, |first| Fate::StoredInPartition((partition, first + nth)));
                    self.diary.lock().sent.entry(id).and_modify(|sent| sent.1 = fate);
                }
            }
        }
    }
}

/// Sends numbered batches over a new connection. Gives those that were acknowledged in time, with their offsets.
async fn pipeline(
    network: &dyn Network,
    node: Host,
    partition: u32,
    run: &[(usize, &Batch)],
    patience: Duration,
) -> Vec<(usize, Option<u64>)> {
    let mut acknowledged = Vec::new();
    let exchange = async {
        let mut connection = Connection::open(network, node).await?;
        connection.introduce().await?;
        for (_, batch) in run {
            connection.produce_to(TOPIC, partition, batch, -1).await?;
        }
        for &(index, _) in run {
            let produced = connection.produce_answer().await?;
            acknowledged.extend((produced.error == 0).then_some((index, produced.offset)));
        }
        std::io::Result::Ok(())
    };
    _ = timeout(patience, exchange).await;
    acknowledged
}
