//! Just enough of Kafka's protocol to produce and fetch in a simulation, where none of its real clients can run.

use std::{io, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use rangelog_protocol::batch::Batch;
use rangelog_runtime::network::{Network, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::simulation::network::Host;

/// The error code that sends a client to another node, and has it try again.
pub const NOT_LEADER: i16 = 6;

const PRODUCE: i16 = 0;
const FETCH: i16 = 1;
const METADATA: i16 = 3;
const API_VERSIONS: i16 = 18;

/// Where a simulated node listens for Kafka's clients.
pub fn address(node: Host) -> String {
    format!("node{node}:9092")
}

/// The answer to a fetch.
pub struct Fetched {
    /// How many batches it has.
    pub batches: u64,
    /// How long the client should wait before the next.
    pub throttle_time: Duration,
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
        self.produce_with_acks(topic, batch, -1).await
    }

    /// As [`Connection::produce`]. With `acks` of 0 there is no answer.
    pub async fn produce_with_acks(&mut self, topic: &str, batch: &Batch, acks: i16) -> io::Result<()> {
        let mut body = Vec::new();
        body.put_i16(-1); // No transaction.
        body.put_i16(acks);
        body.put_i32(30_000);
        put_only_topic(&mut body, topic);
        body.put_i32(1);
        body.put_i32(0);
        body.put_i32(batch.bytes().len() as i32);
        body.put_slice(batch.bytes());
        self.send(PRODUCE, 7, &body).await
    }

    /// The error code of the oldest unanswered produce.
    pub async fn produced(&mut self) -> io::Result<i16> {
        self.produced_with_throttle_time().await.map(|(error, _)| error)
    }

    /// As [`Connection::produced`], with how long the client should wait before the next.
    pub async fn produced_with_throttle_time(&mut self) -> io::Result<(i16, Duration)> {
        let mut answer = self.receive().await?;
        answer.advance(4);
        skip_string(&mut answer);
        answer.advance(8);
        let error = answer.get_i16();
        answer.advance(24);
        Ok((error, Duration::from_millis(answer.get_u32().into())))
    }

    /// Fetches up to 1 MiB of partition 0, and waits up to half a second for it.
    pub async fn fetch(&mut self, topic: &str, offset: u64) -> io::Result<Fetched> {
        let mut body = Vec::new();
        body.put_i32(-1); // No replica.
        body.put_i32(500);
        body.put_i32(1);
        body.put_i32(1 << 20);
        body.put_i8(0); // Uncommitted records too.
        put_only_topic(&mut body, topic);
        body.put_i32(1);
        body.put_i32(0);
        body.put_u64(offset);
        body.put_i32(1 << 20);
        self.send(FETCH, 4, &body).await?;
        let mut answer = self.receive().await?;
        let mut fetched = Fetched { batches: 0, throttle_time: Duration::from_millis(answer.get_u32().into()) };
        if answer.get_i32() > 0 {
            skip_string(&mut answer);
            answer.advance(8);
            assert_eq!(answer.get_i16(), 0, "the fetch failed");
            answer.advance(24);
        }
        while answer.has_remaining() {
            answer.advance(8);
            let length = answer.get_u32();
            answer.advance(length as usize);
            fetched.batches += 1;
        }
        Ok(fetched)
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

    async fn send(&mut self, key: i16, version: i16, body: &[u8]) -> io::Result<()> {
        let mut frame = Vec::new();
        frame.put_u32(10 + body.len() as u32);
        frame.put_i16(key);
        frame.put_i16(version);
        frame.put_i32(0); // The correlation id.
        frame.put_i16(-1); // No client id.
        frame.put_slice(body);
        self.0.write_all(&frame).await
    }

    async fn receive(&mut self) -> io::Result<Bytes> {
        let mut frame = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut frame).await?;
        Ok(Bytes::from(frame).slice(4..))
    }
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
