//! The two ways to produce by key: the Rust client's batches for single ranges, and plain requests that nodes divide.

use std::time::Duration;

use rand::{RngExt, seq::IndexedRandom};
use rangelog_client::{Client, ErrorKind, Record};
use rangelog_protocol::api::{self, log_client::LogClient};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::transport::Channel;

use super::{Actor, RETRY_PAUSE, TOPIC, checker::Fate};
use crate::history::RecordId;

const KEYS: u8 = 8;
const MAX_UNANSWERED: usize = 24;

impl Actor {
    /// Enters a new record in the diary, and gives its key and its value.
    fn compose(&mut self, id: RecordId) -> (Vec<u8>, String) {
        let key = self.random.random_range(0..KEYS);
        self.diary.lock().sent.insert(id, (key, Fate::Unknown));
        (vec![key], format!("{} {}", id.producer, id.number))
    }

    pub(super) async fn produce(mut self, number: u32, client: Client) {
        let producer = loop {
            match client.producer(TOPIC).open().await {
                Ok(producer) => break producer,
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        };
        let mut unanswered = JoinSet::new();
        for id in (0..).map(|serial| RecordId { producer: number, number: serial }) {
            if self.random.random_ratio(1, 3) {
                self.rest(300).await;
            }
            if unanswered.len() == MAX_UNANSWERED {
                unanswered.join_next().await;
            }
            let ((key, value), diary) = (self.compose(id), self.diary.clone());
            let delivery = producer.send(Record::new(value).key(key).timestamp(0)).await.expect("it is a valid record");
            unanswered.spawn(async move {
                let fate =
                    match delivery.await.inspect_err(|error| tracing::debug!(%id, %error, "a keyed produce failed")) {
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
            let record = |(key, value): (Vec<u8>, String)| api::Record {
                key: Some(key.into()),
                value: Some(value.into()),
                ..Default::default()
            };
            let records = ids.iter().map(|&id| record(self.compose(id))).collect();
            let sequence = Some(api::Sequence { producer_id: 77, number: number as i32 });
            let request = api::ProduceRequest { topic: TOPIC.to_owned(), records, sequence, ..Default::default() };
            let mut answer = None;
            while answer.is_none() || self.random.random_ratio(1, 3) {
                self.rest(500).await;
                let mut node = nodes.choose(&mut self.random).expect("there are nodes").clone();
                let patience =
                    Duration::from_millis(*[15, 300, 2000, 2000].choose(&mut self.random).expect("there are choices"));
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
}
