//! Just enough of Kafka's protocol to produce and fetch in a simulation, where none of its real clients can run.

use std::{io, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use rangelog_protocol::batch::Batch;
use rangelog_runtime::network::{Network, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Host;

/// The error code that sends a client to another node, and has it try again.
pub const NOT_LEADER: i16 = 6;

pub(super) const PRODUCE: i16 = 0;
pub(super) const FETCH: i16 = 1;
const LIST_OFFSETS: i16 = 2;
const METADATA: i16 = 3;
const API_VERSIONS: i16 = 18;

/// Where a simulated node listens for Kafka's clients.
pub fn address(node: Host) -> String {
    format!("node{node}:9092")
}

/// The answer to a produce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Produced {
    /// Kafka's error code.
    pub error: i16,
    /// The offset of the first record, unless the node did not say.
    pub offset: Option<u64>,
    /// How long the client should wait before the next.
    pub throttle_time: Duration,
}

/// What a fetch asks for.
pub(super) struct Fetch<'a> {
    pub topic: &'a str,
    /// Partitions, each with its offset.
    pub positions: &'a [(u32, u64)],
    /// The limit for each partition, and also for all of them together.
    pub max_bytes: u32,
}

/// A fetch session's id, and the epoch of its next request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Session(i32, i32);

impl Session {
    pub const NONE: Self = Self(0, -1);
    pub const WANTED: Self = Self(0, 0);

    pub fn is_open(self) -> bool {
        self.0 != 0
    }
}

/// The answer to a fetch.
pub struct Fetched {
    /// One for each partition asked for, unless the client is throttled or has a session.
    pub partitions: Vec<FetchedPartition>,
    /// How long the client should wait before the next.
    pub throttle_time: Duration,
}

/// What a fetch brought of one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchedPartition {
    /// Its number.
    pub index: u32,
    /// Kafka's error code.
    pub error: i16,
    /// The high watermark.
    pub end: i64,
    /// The batches.
    pub batches: Vec<Batch>,
}

/// One connection. Answers come in the order of the requests.
pub struct Connection(Stream);

impl Connection {
    /// Connects to a node.
    pub async fn open(network: &dyn Network, node: Host) -> io::Result<Self> {
        network.connect(&address(node)).await.map(Self)
    }

    /// Names the client's software, as librdkafka and Java's client do and KafkaJS does not.
    pub async fn introduce(&mut self) -> io::Result<()> {
        self.send(API_VERSIONS, 3, b"\x00\x02a\x021\x00").await?;
        self.receive().await.map(drop)
    }

    /// Sends a batch to partition 0, and does not wait for the answer.
    pub async fn produce(&mut self, topic: &str, batch: &Batch) -> io::Result<()> {
        self.produce_to(topic, 0, batch, -1).await
    }

    /// As [`Connection::produce`], to any partition. With `acks` of 0 there is no answer.
    pub async fn produce_to(&mut self, topic: &str, partition: u32, batch: &Batch, acks: i16) -> io::Result<()> {
        let mut body = Vec::new();
        body.put_i16(-1); // No transaction.
        body.put_i16(acks);
        body.put_i32(30_000);
        put_only_topic(&mut body, topic);
        body.put_i32(1);
        body.put_u32(partition);
        body.put_i32(batch.bytes().len() as i32);
        body.put_slice(batch.bytes());
        self.send(PRODUCE, 7, &body).await
    }

    /// The error code of the oldest unanswered produce.
    pub async fn produced(&mut self) -> io::Result<i16> {
        self.produce_answer().await.map(|produced| produced.error)
    }

    /// The whole answer to the oldest unanswered produce.
    pub async fn produce_answer(&mut self) -> io::Result<Produced> {
        let mut answer = self.receive().await?;
        answer.advance(4);
        skip_string(&mut answer);
        answer.advance(8);
        let error = answer.get_i16();
        let offset = answer.get_i64().try_into().ok();
        answer.advance(16);
        Ok(Produced { error, offset, throttle_time: Duration::from_millis(answer.get_u32().into()) })
    }

    /// Fetches up to 1 MiB of these partitions from these offsets, and waits up to half a second for a record.
    pub async fn fetch(&mut self, topic: &str, positions: &[(u32, u64)]) -> io::Result<Fetched> {
        let mut session = Session::NONE;
        self.fetch_in(&mut session, Fetch { topic, positions, max_bytes: 1 << 20 }).await
    }

    /// Fetches within `session`, and moves that on. If the node has dropped it, the next fetch asks for a new one.
    pub(super) async fn fetch_in(&mut self, session: &mut Session, fetch: Fetch<'_>) -> io::Result<Fetched> {
        let Fetch { topic, positions, max_bytes } = fetch;
        let mut body = Vec::new();
        body.put_i32(-1); // No replica.
        body.put_i32(500);
        body.put_i32(1);
        body.put_u32(max_bytes);
        body.put_i8(0); // Uncommitted records too.
        body.put_i32(session.0);
        body.put_i32(session.1);
        put_only_topic(&mut body, topic);
        body.put_u32(positions.len() as u32);
        for &(partition, offset) in positions {
            body.put_u32(partition);
            body.put_u64(offset);
            body.put_i64(-1); // No log start.
            body.put_u32(max_bytes);
        }
        body.put_i32(0); // Nothing is forgotten.
        self.send(FETCH, 7, &body).await?;
        let mut answer = self.receive().await?;
        let throttle_time = Duration::from_millis(answer.get_u32().into());
        answer.advance(2);
        *session = match answer.get_i32() {
            _ if *session == Session::NONE => Session::NONE,
            0 => Session::WANTED,
            id => Session(id, session.1 + 1),
        };
        let mut partitions = Vec::new();
        for _topic in 0..answer.get_u32() {
            skip_string(&mut answer);
            partitions.extend((0..answer.get_u32()).map(|_| take_partition(&mut answer)));
        }
        Ok(Fetched { partitions, throttle_time })
    }

    /// Where a partition ends, unless the node cannot tell.
    pub(super) async fn end_of(&mut self, topic: &str, partition: u32) -> io::Result<Option<u64>> {
        let mut body = Vec::new();
        body.put_i32(-1); // No replica.
        put_only_topic(&mut body, topic);
        body.put_i32(1);
        body.put_u32(partition);
        body.put_i64(-1); // The latest offset.
        self.send(LIST_OFFSETS, 1, &body).await?;
        let answer = self.receive().await?;
        Ok((&answer[answer.len() - 8..]).get_i64().try_into().ok())
    }

    /// The leader of partition 0.
    pub async fn leader(&mut self, topic: &str) -> io::Result<Host> {
        let mut body = Vec::new();
        put_only_topic(&mut body, topic);
        self.send(METADATA, 0, &body).await?;
        let mut answer = self.receive().await?;
        for _broker in 0..answer.get_i32() {
            answer.advance(4);
            skip_string(&mut answer);
            answer.advance(4);
        }
        answer.advance(6);
        skip_string(&mut answer);
        answer.advance(10);
        Ok(answer.get_u32())
    }

    pub(super) async fn send(&mut self, key: i16, version: i16, body: &[u8]) -> io::Result<()> {
        let mut frame = Vec::new();
        frame.put_u32(10 + body.len() as u32);
        frame.put_i16(key);
        frame.put_i16(version);
        frame.put_i32(0); // The correlation id.
        frame.put_i16(-1); // No client id.
        frame.put_slice(body);
        self.0.write_all(&frame).await
    }

    pub(super) async fn receive(&mut self) -> io::Result<Bytes> {
        let mut frame = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut frame).await?;
        Ok(Bytes::from(frame).slice(4..))
    }
}

fn take_partition(answer: &mut Bytes) -> FetchedPartition {
    let index = answer.get_u32();
    let error = answer.get_i16();
    let end = answer.get_i64();
    answer.advance(20);
    let len = answer.get_u32();
    FetchedPartition { index, error, end, batches: batches_in(answer.split_to(len as usize)) }
}

pub(super) fn batches_in(mut records: Bytes) -> Vec<Batch> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let len = 12 + (&records[8..]).get_u32() as usize;
        batches.push(Batch::from_trusted(records.split_to(len)).expect("a node sends whole batches"));
    }
    batches
}

fn put_only_topic(body: &mut Vec<u8>, topic: &str) {
    body.put_i32(1);
    body.put_i16(topic.len() as i16);
    body.put_slice(topic.as_bytes());
}

fn skip_string(answer: &mut Bytes) {
    let len = answer.get_u16();
    answer.advance(len.into());
}
