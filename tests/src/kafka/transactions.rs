//! The requests of a transactional producer, and those for the positions that it sends.

use std::time::Duration;

use bytes::{Buf, Bytes};
use rangelog_protocol::batch::{Batch, Decision};

use super::{
    connection::PRODUCE,
    request::{Answer, Body, Code, Request},
};

const OFFSET_FETCH: i16 = 9;
const JOIN_GROUP: i16 = 11;
const INIT_PRODUCER_ID: i16 = 22;
const ADD_PARTITIONS_TO_TXN: i16 = 24;
const ADD_OFFSETS_TO_TXN: i16 = 25;
const END_TXN: i16 = 26;
const TXN_OFFSET_COMMIT: i16 = 28;
const TIMEOUT_MS: i32 = 30_000;

/// The two protocols of transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// The producer names each partition and group beforehand, and keeps its epoch.
    Older,
    /// A write adds its partition or group, and each transaction has an epoch of its own.
    Kip890,
}

/// One instance of a transactional producer, as its requests name it.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The transactional id.
    pub id: String,
    /// The protocol that it speaks.
    pub dialect: Dialect,
    /// The id in its batches, or -1 until it has one.
    pub producer: i64,
    /// The epoch in its batches, or -1 until it has one.
    pub epoch: i16,
}

/// Where a group keeps one position.
#[derive(Clone, Copy, Debug)]
pub struct Bookmark {
    /// The group.
    pub group: &'static str,
    /// The topic.
    pub topic: &'static str,
    /// The partition.
    pub partition: u32,
}

/// A member of a group, in one generation.
#[derive(Clone, Debug)]
pub struct Member {
    generation: i32,
    id: Bytes,
}

impl Member {
    /// A client that has not joined.
    pub const OUTSIDER: Self = Self { generation: -1, id: Bytes::new() };

    /// Joins as a static member. A new `subscription` brings about a new generation.
    pub fn join(&self, group: &str, subscription: &str) -> Request<Self> {
        let body = Body::new().bytes(group).i32(TIMEOUT_MS).i32(TIMEOUT_MS).bytes(&self.id).bytes("instance");
        body.bytes("simulated").count(1).bytes("any").bytes(subscription).end().request(JOIN_GROUP, 6, |mut answer| {
            answer.skip_throttle_time().check()?;
            let generation = answer.0.get_i32();
            let [_protocol, _leader, id] = [(); 3].map(|()| answer.bytes());
            Ok(Self { generation, id })
        })
    }
}

impl Bookmark {
    /// Asks for the position, unless a transaction may yet change it.
    pub fn fetch_stable(&self) -> Request<Option<u64>> {
        let body = Body::new().bytes(self.group).only(self.topic, self.partition).end().flag(true);
        body.request(OFFSET_FETCH, 7, |mut answer| {
            let offset = answer.skip_throttle_time().only().0.get_i64();
            let _metadata = answer.skip(4).bytes();
            answer.check().map(|()| offset.try_into().ok())
        })
    }
}

impl Identity {
    /// Asks for a producer id and an epoch.
    pub fn init(&self, timeout: Duration) -> Request<(i64, i16)> {
        let body = Body::new().bytes(&self.id).i32(timeout.as_millis() as i32).i64(self.producer).i16(self.epoch);
        body.request(INIT_PRODUCER_ID, 4, producer_and_epoch)
    }

    /// Names a partition that the transaction will write to.
    pub fn add_partition(&self, topic: &str, partition: u32) -> Request<()> {
        self.body().only(topic, partition).end().request(ADD_PARTITIONS_TO_TXN, 3, partition_code)
    }

    /// Names a group that the transaction will send positions to.
    pub fn add_group(&self, group: &str) -> Request<()> {
        self.body().bytes(group).request(ADD_OFFSETS_TO_TXN, 3, |mut answer| answer.skip_throttle_time().check())
    }

    /// Stores a batch of the transaction.
    pub fn produce(&self, topic: &str, partition: u32, batch: &Batch) -> Request<()> {
        produce(Body::new().bytes(&self.id), self.version(11, 12), topic, partition, batch)
    }

    /// Sets a position when the transaction commits.
    pub fn send_position(&self, member: &Member, bookmark: Bookmark, offset: u64) -> Request<()> {
        let body = Body::new().bytes(&self.id).bytes(bookmark.group).i64(self.producer).i16(self.epoch);
        let body = body.i32(member.generation).bytes(&member.id).null();
        let body = body.only(bookmark.topic, bookmark.partition).i64(offset as i64).i32(-1).bytes("").end().end();
        body.request(TXN_OFFSET_COMMIT, self.version(3, 5), partition_code)
    }

    /// Ends the transaction. Only a client of KIP-890 is told the producer id and the epoch of its next.
    pub fn end(&self, decision: Decision) -> Request<Option<(i64, i16)>> {
        let body = self.body().flag(decision.commits());
        match self.dialect {
            Dialect::Older => body.request(END_TXN, 4, |mut answer| answer.skip_throttle_time().check().map(|()| None)),
            Dialect::Kip890 => body.request(END_TXN, 5, |answer| producer_and_epoch(answer).map(Some)),
        }
    }

    fn body(&self) -> Body {
        Body::new().bytes(&self.id).i64(self.producer).i16(self.epoch)
    }

    fn version(&self, older: i16, newer: i16) -> i16 {
        if self.dialect == Dialect::Older { older } else { newer }
    }
}

/// Stores a batch outside any transaction.
pub fn produce_plainly(topic: &str, partition: u32, batch: &Batch) -> Request<()> {
    produce(Body::new().null(), 11, topic, partition, batch)
}

fn produce(id: Body, version: i16, topic: &str, partition: u32, batch: &Batch) -> Request<()> {
    let body = id.i16(-1).i32(TIMEOUT_MS).only(topic, partition).bytes(batch.bytes()).end().end();
    body.request(PRODUCE, version, |mut answer| answer.only().check())
}

fn producer_and_epoch(mut answer: Answer) -> Result<(i64, i16), Code> {
    answer.skip_throttle_time().check().map(|()| (answer.0.get_i64(), answer.0.get_i16()))
}

fn partition_code(mut answer: Answer) -> Result<(), Code> {
    answer.skip_throttle_time().only().check()
}
