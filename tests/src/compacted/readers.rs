//! Readers that build a table from the topic, as applications do. They dawdle, change nodes, and begin again.

use std::collections::BTreeMap;

use rand::{RngExt, seq::IndexedRandom};
use rangelog_client::{Client, Result, Start, StoredRecord};
use rangelog_protocol::{
    Offset,
    batch::{Record, Records},
};
use tokio::time::{Instant, timeout};

use super::{
    Actor, PARTITIONS, REQUEST_TIMEOUT, TOPIC,
    checker::{Log, Scan},
};
use crate::kafka::FetchedPartition;

const OFFSET_OUT_OF_RANGE: i16 = 1;

impl Actor {
    /// Keeps a table up to date by a cursor, with pauses of up to `longest_pause_ms`.
    pub(super) async fn keep_table(mut self, clients: Vec<Client>, longest_pause_ms: u64) {
        loop {
            let mut scan = Scan::default();
            let mut start = Start::Beginning;
            for _ in 0..self.random.random_range(1..12) {
                self.rest(longest_pause_ms).await;
                let client = clients.choose(&mut self.random).expect("there are clients");
                let most = 1 << self.random.random_range(2..10);
                let outcome = self.read_on(client, &mut scan, &mut start, most).await;
                // It has been told that it may have missed a tombstone, and must begin again (C4).
                if outcome.is_err_and(|error| !error.kind().is_transient()) {
                    break;
                }
            }
        }
    }

    /// Reads up to `most` records from `start`, and moves that on. If it comes to the end, its table is judged.
    pub(super) async fn read_on(
        &mut self,
        client: &Client,
        scan: &mut Scan,
        start: &mut Start,
        most: usize,
    ) -> Result<()> {
        let floor = self.diary.lock().acknowledged.clone();
        let fetch_bytes = 1 << self.random.random_range(8..16);
        let mut reader = client.reader(TOPIC).start(start.clone()).fetch_bytes(fetch_bytes).open().await?;
        for _ in 0..most {
            let next = reader.next().await?;
            *start = Start::Cursor(reader.cursor());
            let Some(StoredRecord { range, offset, timestamp, key, value, headers, .. }) = next else {
                self.diary.lock().on_end(scan, &floor, false);
                break;
            };
            self.diary.lock().on_read(scan, (Log::Range(range), offset), &Record { timestamp, key, value, headers });
        }
        Ok(())
    }

    pub(super) async fn restore_for_ever(mut self) {
        loop {
            self.rest(2000).await;
            self.restore().await;
        }
    }

    /// Reads each partition from offset 0 until its position is the end, as Kafka Streams does, and has the table judged.
    pub(super) async fn restore(&mut self) -> Scan {
        let began = Instant::now();
        let floor = self.diary.lock().acknowledged.clone();
        let mut scan = Scan::default();
        let mut positions = BTreeMap::from_iter((0..PARTITIONS).map(|partition| (partition, 0)));
        while !positions.is_empty() {
            self.rest(100).await;
            let asked = Vec::from_iter(positions.clone());
            let fetching = async { self.connect().await?.fetch(TOPIC, &asked).await };
            let Ok(Ok(fetched)) = timeout(REQUEST_TIMEOUT, fetching).await else { continue };
            for partition in fetched.partitions {
                match self.take_in(&mut scan, positions[&partition.index], &partition) {
                    Some(next) => positions.insert(partition.index, next),
                    None => positions.remove(&partition.index),
                };
            }
        }
        self.diary.lock().on_end(&scan, &floor, began.elapsed() >= self.shape.tombstone_age);
        scan
    }

    /// Judges the answer to a fetch at `from`. Gives the next position, unless that was the end.
    fn take_in(&self, scan: &mut Scan, from: u64, fetched: &FetchedPartition) -> Option<u64> {
        let FetchedPartition { index, error, end, ref batches } = *fetched;
        let log = self.log_of(index);
        let mut diary = self.diary.lock();
        if error == OFFSET_OUT_OF_RANGE {
            diary.complain(format!("offset {from} of {log:?} is out of range"));
        }
        if batches.iter().any(|batch| batch.end_offset().0 <= from || !batch.is_intact()) {
            diary.complain(format!("offset {from} of {log:?} gave a batch that is damaged, or leads nowhere"));
        }
        for record in Records::new(batches.iter().cloned(), Offset(from)) {
            let (Offset(offset), record) = record.expect("an intact batch is valid");
            diary.on_read(scan, (log, offset), &record);
        }
        (error != 0 || end != from as i64).then(|| batches.last().map_or(from, |last| last.end_offset().0))
    }
}
