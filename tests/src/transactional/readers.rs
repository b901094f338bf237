//! Readers of committed records and of stable positions. They change nodes, and now and then begin again.

use rand::{RngExt, seq::IndexedRandom};
use rangelog_client::{Client, Result, Start, StoredRecord};
use tokio::time::timeout;

use super::{
    Actor, BOOKMARKS, FIRST_POSITION, PARTITIONS,
    checker::{Reader, Serial},
};
use crate::{
    actors::milliseconds,
    kafka::{Code, Line, fetch_committed},
};

pub(super) const CONSUMER: Reader = "Kafka's consumer";
pub(super) const CURSOR: Reader = "the reader by cursor";
pub(super) const SUBSCRIBER: Reader = "the subscriber";

const OFFSET_OUT_OF_RANGE: Code = 1;

/// A Kafka consumer of all of a topic's partitions.
pub(super) struct Consumer {
    reader: Reader,
    topic: &'static str,
    line: Line,
    positions: Vec<(u32, u64)>,
}

/// How far a fetch has shown all of a topic's partitions to be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    Unsettled,
    /// The stable offset is the end.
    Settled,
    /// So is the consumer's position, and was before the fetch.
    Finished,
}

impl Actor {
    pub(super) fn consumer(&mut self, reader: Reader, topic: &'static str) -> Consumer {
        self.diary.lock().on_rewound(reader, topic);
        Consumer { reader, topic, line: self.line(), positions: (0..PARTITIONS).map(|it| (it, 0)).collect() }
    }

    pub(super) async fn consume(mut self, topic: &'static str) {
        loop {
            let mut consumer = self.consumer(CONSUMER, topic);
            while !self.random.random_ratio(1, 40) {
                // A small fetch ends inside a transaction, so the next one begins there.
                let max_bytes = 1 << self.random.random_range(7..15);
                self.poll(&mut consumer, max_bytes).await;
                if self.random.random_ratio(1, 4) {
                    consumer.line.hang_up();
                }
                self.rest(300).await;
            }
        }
    }

    pub(super) async fn poll(&self, consumer: &mut Consumer, max_bytes: i32) -> Progress {
        let Consumer { reader, topic, ref mut line, ref mut positions } = *consumer;
        let fetched = line.call(&fetch_committed(topic, positions, max_bytes)).await;
        let mut diary = self.diary.lock();
        let mut progress = [Progress::Unsettled; PARTITIONS as usize];
        for (partition, fetched) in fetched.into_iter().flatten() {
            let position = &mut positions[partition as usize].1;
            match fetched {
                Ok(fetched) => {
                    progress[partition as usize] = match fetched.end {
                        end if end != fetched.stable => Progress::Unsettled,
                        end if end != *position => Progress::Settled,
                        _ => Progress::Finished,
                    };
                    fetched.consume(position).into_iter().for_each(|it| diary.on_read(reader, topic, it.key, it.value));
                }
                Err(OFFSET_OUT_OF_RANGE) => diary.complain(format!("{position} is outside {topic}-{partition}")),
                Err(_) => line.hang_up(),
            }
        }
        progress.into_iter().fold(Progress::Finished, Progress::min)
    }

    pub(super) async fn read_by_cursor(mut self, clients: Vec<Client>, topic: &'static str) {
        loop {
            self.diary.lock().on_rewound(CURSOR, topic);
            let mut start = Start::Beginning;
            while !self.random.random_ratio(1, 16) {
                let client = clients.choose(&mut self.random).expect("there are clients");
                let outcome = self.read_on(CURSOR, client, topic, &mut start).await;
                self.excuse(CURSOR, outcome);
                self.rest(1200).await;
            }
        }
    }

    /// Reads from `start` for as long as there is anything, and moves that on.
    pub(super) async fn read_on(
        &mut self,
        name: Reader,
        client: &Client,
        topic: &'static str,
        start: &mut Start,
    ) -> Result<()> {
        let fetch_bytes = 1 << self.random.random_range(9..16);
        let mut reader = client.reader(topic).start(start.clone()).fetch_bytes(fetch_bytes).open().await?;
        while let Some(StoredRecord { key, value, .. }) = reader.next().await? {
            self.diary.lock().on_read(name, topic, key, value);
            *start = Start::Cursor(reader.cursor());
        }
        Ok(())
    }

    pub(super) async fn subscribe(mut self, clients: Vec<Client>, topic: &'static str) {
        let mut start = Start::Beginning;
        loop {
            let client = clients.choose(&mut self.random).expect("there are clients");
            let lifetime = milliseconds(&mut self.random, &[500, 3000, 8000]);
            let following = async {
                let mut subscription = client.subscription(topic).start(start.clone()).open().await?;
                while let Some(StoredRecord { key, value, .. }) = subscription.next().await? {
                    self.diary.lock().on_read(SUBSCRIBER, topic, key, value);
                    start = Start::Cursor(subscription.cursor().expect("it has opened"));
                }
                Ok(())
            };
            let outcome = timeout(lifetime, following).await.unwrap_or(Ok(()));
            self.excuse(SUBSCRIBER, outcome);
            self.rest(300).await;
        }
    }

    /// It asks again soon after a failure, so that it may reach a group's next coordinator before a marker does.
    pub(super) async fn watch_position(mut self, producer: usize) {
        let mut line = self.line();
        loop {
            let is_answered = self.fetch_position(&mut line, producer).await;
            if self.random.random_ratio(1, 8) {
                line.hang_up();
            }
            self.rest(if is_answered { 500 } else { 100 }).await;
        }
    }

    /// Has a producer's position judged, and says whether there was an answer to judge.
    pub(super) async fn fetch_position(&self, line: &mut Line, producer: usize) -> bool {
        let floor = self.diary.lock().position(producer);
        let Ok(given) = line.attempt(&BOOKMARKS[producer].fetch_stable()).await else { return false };
        self.diary.lock().on_position(
            producer,
            floor,
            given.map(|offset| offset.wrapping_sub(FIRST_POSITION) as Serial),
        );
        true
    }

    /// Faults may make a reader try again, but an open transaction is no reason to refuse it.
    fn excuse(&self, reader: Reader, outcome: Result<()>) {
        if let Some(error) = outcome.err().filter(|error| !error.kind().is_transient()) {
            self.diary.lock().complain(format!("{reader} was refused: {error}"));
        }
    }
}
