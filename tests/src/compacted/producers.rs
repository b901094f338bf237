//! Idempotent producers of values and tombstones, each with keys of its own: the Rust client's, and Kafka's.

use std::io;

use rand::RngExt;
use rangelog_client::{Client, ErrorKind, Record};
use rangelog_protocol::{
    batch::{self, Batch, BatchBuilder, Compression, Sequence},
    routing::range_for_key,
};
use tokio::{task::JoinSet, time::timeout};

use super::{
    Actor, PARTITIONS, REQUEST_TIMEOUT, TOPIC,
    checker::{Log, Place},
};
use crate::{
    actors::{one_of, persist},
    history::RecordId,
    kafka::Produced,
};

/// Each of a producer's keys is written half as often as the one before, so the last ones outlive many passes.
const KEYS: u32 = 7;
const MAX_UNANSWERED: usize = 12;
const CODECS: [Compression; 6] =
    [Compression::None, Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

impl Actor {
    /// Enters a new record in the diary. If a `partition` is given, its key belongs there.
    fn compose(&mut self, id: RecordId, partition: Option<u32>) -> batch::Record {
        let keys = (0..).map(|serial: u32| format!("{}-{serial}", id.producer));
        let mut keys = keys.filter(|key| partition.is_none_or(|it| it == range_for_key(key.as_bytes(), PARTITIONS)));
        let nth = self.random.random::<u32>().trailing_zeros().min(KEYS - 1);
        let key = keys.nth(nth as usize).expect("there is no end of keys");
        let value_bytes = one_of(&mut self.random, &[None, None, Some(0), Some(20), Some(20), Some(200), Some(1500)]);
        self.diary.lock().compose(id, key.into(), value_bytes)
    }

    pub(super) async fn produce(mut self, number: u32, client: Client) {
        let codec = one_of(&mut self.random, &CODECS);
        let producer = persist(|| client.producer(TOPIC).compression(codec).open()).await;
        let mut unanswered = JoinSet::new();
        for id in (0..).map(|serial| RecordId { producer: number, number: serial }) {
            if self.random.random_ratio(1, 3) {
                self.rest(800).await;
            }
            if unanswered.len() == MAX_UNANSWERED {
                unanswered.join_next().await;
            }
            if self.is_told_to_finish() {
                break;
            }
            let composed = self.compose(id, None);
            let mut record = Record::default().timestamp(composed.timestamp);
            record.key = composed.key;
            record.value = composed.value;
            record.headers = composed.headers;
            let delivery = producer.send(record).await.expect("it is a valid record");
            let diary = self.diary.clone();
            unanswered.spawn(async move {
                match delivery.await {
                    Ok(at) => diary.lock().on_acknowledged(id, Some((Log::Range(at.range), at.offset))),
                    Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {}
                    Err(_) => diary.lock().on_refused(id),
                }
            });
        }
        unanswered.join_all().await;
    }

    /// Sends each batch until it is acknowledged. Often it then waits, perhaps until the batch has been cleaned away,
    /// and sends it again.
    pub(super) async fn produce_as_kafka(mut self, producer: u32) {
        let partition = self.random.random_range(0..PARTITIONS);
        let mut sequence = Sequence { producer: producer.into(), epoch: 0, first: 0 };
        while !self.is_told_to_finish() {
            let numbers = (sequence.first as u64..).take(self.random.random_range(1..=6));
            let ids = Vec::from_iter(numbers.map(|number| RecordId { producer, number }));
            let mut builder = BatchBuilder::with_capacity(0);
            ids.iter().for_each(|&id| builder.push(&self.compose(id, Some(partition))));
            let batch = builder.finish_compressed(Some(sequence), one_of(&mut self.random, &CODECS));
            for _ in 0..one_of(&mut self.random, &[1, 1, 2]) {
                let first = self.deliver(partition, &batch).await;
                for (nth, &id) in (0..).zip(&ids) {
                    self.diary.lock().on_acknowledged(id, first.map(|(log, offset)| (log, offset + nth)));
                }
                self.rest(1500).await;
            }
            sequence = sequence.after(batch.span());
        }
    }

    /// Gives the place of the batch's first record, if the node has said it.
    async fn deliver(&mut self, partition: u32, batch: &Batch) -> Option<Place> {
        loop {
            if let Ok(Ok(Produced { error: 0, offset, .. })) =
                timeout(REQUEST_TIMEOUT, self.send(partition, batch)).await
            {
                return offset.map(|offset| (self.log_of(partition), offset));
            }
            self.rest(200).await;
        }
    }

    async fn send(&mut self, partition: u32, batch: &Batch) -> io::Result<Produced> {
        let mut connection = self.connect().await?;
        connection.introduce().await?;
        connection.produce_to(TOPIC, partition, batch, -1).await?;
        connection.produce_answer().await
    }
}
