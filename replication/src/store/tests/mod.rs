//! The store on a simulated disk, and what its tests share.

mod appends;
mod bypass;
mod faults;
mod formats;
mod model;
mod parsing;
mod reads;
mod scrubs;
mod tears;

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::{
    NodeLabel, Offset, Result,
    batch::{Batch, Record},
};
use rangelog_runtime::{Runtime, simulation::Machine};

use super::{
    files::{HEADER_LEN as FILE_HEADER_LEN, log_path},
    *,
};
use crate::frame::Frame;

pub(crate) const A: SegmentRef = segment(1);
pub(crate) const B: SegmentRef = segment(2);
/// Never written to.
pub(crate) const STRANGER: SegmentRef = segment(9);

pub(crate) const fn segment(id: u64) -> SegmentRef {
    SegmentRef { range: RangeId(id), id: SegmentId(id), base: Offset(100) }
}

/// Frames `from..to` of the one stream that a segment has in these tests. Each holds two records and is dated by its
/// number, but for every tenth, which is from the past; every sixteenth has a producer table.
pub(crate) fn frames(segment: SegmentRef, from: u64, to: u64) -> Bytes {
    let mut out = BytesMut::new();
    for number in from..to {
        let value = vec![(segment.id.0 + number) as u8; 20 + (number * 37 % 400) as usize];
        let timestamp = if number % 10 == 9 { 0 } else { 1000 + number as i64 };
        let message = Record { timestamp, value: Some(value.into()), ..Record::default() };
        let table: &[u8] = if number % 16 == 0 { b"table" } else { b"" };
        Frame::encode(&mut out, segment.id, offset(number), None, table, &Batch::of([&message, &message], None));
    }
    out.freeze()
}

/// Where frame `number` starts.
pub(crate) fn offset(number: u64) -> Offset {
    Offset(100 + 2 * number)
}

pub(crate) fn append(segment: SegmentRef, from: u64, to: u64) -> Append {
    Append { segment, at: offset(from), frames: frames(segment, from, to) }
}

pub(crate) struct Node {
    pub machine: Machine,
    pub runtime: Runtime,
    pub store: Store,
}

impl Node {
    pub async fn new() -> Self {
        Self::with(7, StoreConfig::small()).await
    }

    async fn with(seed: u64, config: StoreConfig) -> Self {
        Self::on(Machine::new(NodeLabel(1), seed), config).await.unwrap()
    }

    pub async fn on(machine: Machine, config: StoreConfig) -> Result<Self> {
        let runtime = machine.boot();
        Ok(Self { store: Store::open(&runtime, config).await?, machine, runtime })
    }

    /// Kills the process and starts another.
    pub async fn restart(&mut self) {
        self.machine.disk.crash();
        self.runtime.stop().await;
        *self = Self::on(self.machine.clone(), self.store.0.config.clone()).await.unwrap();
    }

    pub async fn lose_power(&mut self) {
        self.machine.disk.power_cut_losing_all();
        self.restart().await;
    }

    pub async fn try_write(&self, segment: SegmentRef, from: u64, to: u64) -> Result<Offset, Refusal> {
        self.store.append(vec![append(segment, from, to)]).await.remove(0)
    }

    pub async fn write(&self, segment: SegmentRef, from: u64, to: u64) {
        assert_eq!(self.try_write(segment, from, to).await, Ok(offset(to)));
    }

    pub async fn fence(&self, segment: SegmentRef) -> (Health, Offset) {
        let copy = self.store.fence(vec![segment]).await.unwrap()[0];
        (copy.health, copy.intact().offset)
    }

    pub async fn read(&self, segment: SegmentRef, from: u64, to: u64) -> Result<Bytes> {
        let mut at = offset(from);
        let mut bytes = BytesMut::new();
        while at < offset(to) {
            let slice = self.store.read_slice(segment, at..offset(to), 64 << 10).await?;
            bytes.extend_from_slice(&slice.bytes);
            at = slice.to.offset;
        }
        Ok(bytes.freeze())
    }

    pub async fn assert_holds(&self, segment: SegmentRef, from: u64, to: u64) {
        assert!(self.read(segment, from, to).await.unwrap() == frames(segment, from, to), "other bytes were read");
    }

    /// Waits until everything is in the segment files and the catalog, and nothing in memory.
    pub async fn rest(&self) {
        tokio::time::sleep(Duration::from_secs(7)).await;
    }

    /// Damages the body of one frame in its segment file.
    pub fn rot(&self, segment: SegmentRef, number: u64) {
        self.machine.disk.flip_bit(&log_path(segment), FILE_HEADER_LEN + frames(segment, 0, number).len() as u64 + 90);
    }

    async fn refusal_to_start(&self) -> Error {
        Self::on(self.machine.clone(), StoreConfig::small()).await.err().expect("the store opened")
    }

    /// Where the next round will start.
    fn head(&self) -> u64 {
        self.store.0.state.lock().head
    }

    fn intake(&self) -> u64 {
        self.store.0.state.lock().intake
    }

    fn flip_journal(&self, position: u64) {
        self.machine.disk.flip_bit(journal::PATH, position);
    }
}
