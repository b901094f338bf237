//! The Kafka requests that the benchmarks need, each at a version that all brokers since Kafka 1.0 take.
//!
//! A client library would batch by its own rules, on threads of its own, and cost more than the other generators.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use rangelog_protocol::batch::{Batch, Sequence};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

/// Each request's key and version.
const PRODUCE: [i16; 2] = [0, 3];
const FETCH: [i16; 2] = [1, 4];
const METADATA: [i16; 2] = [3, 4];
const CREATE_TOPICS: [i16; 2] = [19, 2];
const DELETE_TOPICS: [i16; 2] = [20, 1];
const INIT_PRODUCER_ID: [i16; 2] = [22, 0];

const TIMEOUT_MS: i32 = 30_000;
/// Java's `max.partition.fetch.bytes` and `fetch.max.bytes`.
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
const FETCH_BYTES: i32 = 50 << 20;
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// The bytes of a batch up to and including its length.
const BATCH_PREFIX: usize = 12;

/// A topic's settings, by key.
pub type Settings = &'static [(&'static str, &'static str)];

pub struct Layout {
    /// Each broker's id and address.
    pub brokers: Vec<(i32, String)>,
    /// The id of each partition's leader.
    pub leaders: BTreeMap<u32, i32>,
}

/// One partition's part of the answer to a fetch.
pub struct Fetched {
    pub partition: u32,
    pub end: u64,
    pub batches: Bytes,
}

/// The batches that were fetched, but for the last if it was cut short.
pub fn whole_batches(mut bytes: Bytes) -> impl Iterator<Item = Result<Batch>> {
    std::iter::from_fn(move || {
        let length = BATCH_PREFIX + u32::from_be_bytes(*bytes.get(..BATCH_PREFIX)?.last_chunk()?) as usize;
        (length <= bytes.len()).then(|| Ok(Batch::from_trusted(bytes.split_to(length))?))
    })
}

/// One connection.
pub struct Broker {
    socket: TcpStream,
    received: BytesMut,
    /// How long a fetch waits for its first byte.
    pub fetch_wait: Duration,
}

impl Broker {
    pub async fn connect(address: &str) -> Result<Self> {
        let socket = TcpStream::connect(address).await.with_context(|| format!("cannot connect to {address}"))?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, received: BytesMut::new(), fetch_wait: Duration::ZERO })
    }

    pub async fn metadata(&mut self, topic: Option<&str>) -> Result<Layout> {
        let request = Request::new(METADATA).i32(topic.is_some().into());
        let mut reply = self.call(topic.into_iter().fold(request, Request::string).i8(0)).await?;
        reply.skip(4)?;
        let mut layout = Layout { brokers: Vec::new(), leaders: BTreeMap::new() };
        for _ in 0..reply.i32()? {
            let id = reply.i32()?;
            let host = reply.string()?;
            let port = reply.i32()?;
            let _rack = reply.string()?;
            let address = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
            layout.brokers.push((id, address));
        }
        let _cluster = reply.string()?;
        let _controller = reply.i32()?;
        for _ in 0..reply.i32()? {
            let _error = reply.take(2)?;
            let _name = reply.string()?;
            let _is_internal = reply.take(1)?;
            for _ in 0..reply.i32()? {
                reply.skip(2)?;
                layout.leaders.insert(reply.i32()? as u32, reply.i32()?);
                let _replicas = reply.counted(4)?;
                let _in_sync = reply.counted(4)?;
            }
        }
        Ok(layout)
    }

    /// Creates a topic in which a write is acknowledged only when a majority of the replicas has it.
    pub async fn create_topic(&mut self, name: &str, partitions: u32, replicas: i16, settings: Settings) -> Result<()> {
        let topic = Request::new(CREATE_TOPICS).i32(1).string(name).i32(partitions as i32).i16(replicas).i32(0);
        let topic = topic.i32(1 + settings.len() as i32);
        let topic = topic.string("min.insync.replicas").string(&(replicas / 2 + 1).to_string());
        let topic = settings.iter().fold(topic, |topic, (key, value)| topic.string(key).string(value));
        self.call(topic.i32(TIMEOUT_MS).i8(0)).await?.skip(4)?.only_topic()?.no_error()
    }

    pub async fn delete_topic(&mut self, name: &str) -> Result<()> {
        let request = Request::new(DELETE_TOPICS).i32(1).string(name).i32(TIMEOUT_MS);
        self.call(request).await?.skip(4)?.only_topic()?.no_error()
    }

    /// The first sequence of a new idempotent producer.
    pub async fn new_producer(&mut self) -> Result<Sequence> {
        let no_transactional_id = -1;
        let mut reply = self.call(Request::new(INIT_PRODUCER_ID).i16(no_transactional_id).i32(TIMEOUT_MS)).await?;
        reply.skip(4)?.no_error()?;
        Ok(Sequence { producer: reply.0.try_get_i64()?, epoch: reply.0.try_get_i16()?, first: 0 })
    }

    /// Sends a batch with `acks=all`, and does not wait.
    pub async fn produce(&mut self, topic: &str, partition: u32, batch: Bytes) -> Result<()> {
        self.send(Request::produce(topic, 1).i32(partition as i32).i32(batch.len() as i32), batch).await
    }

    /// As [`Broker::produce`], with a batch for each of several partitions in one request.
    pub async fn produce_to_each(&mut self, topic: &str, batches: &[(u32, &[u8])]) -> Result<()> {
        let mut request = Request::produce(topic, batches.len());
        request.0.reserve(batches.iter().map(|(_, batch)| 8 + batch.len()).sum());
        for &(partition, batch) in batches {
            request = request.i32(partition as i32).i32(batch.len() as i32).put(batch);
        }
        self.send(request, Bytes::new()).await
    }

    /// The offset of the oldest batch that has not been answered yet.
    pub async fn produced(&mut self) -> Result<u64> {
        let mut reply = self.receive().await?;
        reply.only_topic()?.skip(8)?.no_error()?;
        Ok(reply.0.try_get_u64()?)
    }

    /// By partition, the offsets of the batches of the oldest request that has not been answered yet.
    pub async fn produced_to_each(&mut self) -> Result<BTreeMap<u32, u64>> {
        let mut reply = self.receive().await?;
        let mut offsets = BTreeMap::new();
        for _ in 0..reply.only_topic()?.i32()? {
            let partition = reply.i32()? as u32;
            reply.no_error()?;
            offsets.insert(partition, reply.0.try_get_u64()?);
            let _append_time = reply.take(8)?;
        }
        Ok(offsets)
    }

    /// The partition's end, and batches from `offset` on.
    pub async fn fetch(&mut self, topic: &str, partition: u32, offset: u64) -> Result<(u64, Bytes)> {
        let fetched = self.fetch_from_each(topic, &[(partition, offset)].into()).await?.pop();
        fetched.map(|it| (it.end, it.batches)).context("the broker's answer lacks the partition")
    }

    /// As [`Broker::fetch`], from an offset in each of several partitions.
    pub async fn fetch_from_each(&mut self, topic: &str, offsets: &BTreeMap<u32, u64>) -> Result<Vec<Fetched>> {
        let replica = -1;
        let max_wait_ms = self.fetch_wait.as_millis() as i32;
        let min_bytes = 1;
        let isolation = 0;
        let request = Request::new(FETCH).i32(replica).i32(max_wait_ms).i32(min_bytes).i32(FETCH_BYTES).i8(isolation);
        let mut request = request.only_topic(topic, offsets.len());
        for (&partition, &offset) in offsets {
            request = request.i32(partition as i32).u64(offset).i32(PARTITION_FETCH_BYTES);
        }
        let mut reply = self.call(request).await?;
        let mut fetched = Vec::new();
        for _ in 0..reply.skip(4)?.only_topic()?.i32()? {
            let partition = reply.i32()? as u32;
            reply.no_error()?;
            let end = reply.0.try_get_u64()?;
            let _last_stable = reply.0.try_get_u64()?;
            let _aborted = reply.counted(16)?;
            fetched.push(Fetched { partition, end, batches: reply.counted(1)? });
        }
        Ok(fetched)
    }

    async fn call(&mut self, request: Request) -> Result<Reply> {
        self.send(request, Bytes::new()).await?;
        self.receive().await
    }

    async fn send(&mut self, Request(mut head): Request, tail: Bytes) -> Result<()> {
        let length = head.len() - 4 + tail.len();
        (&mut head[..]).put_u32(length as u32);
        Ok(self.socket.write_all_buf(&mut Buf::chain(&head[..], tail)).await?)
    }

    async fn receive(&mut self) -> Result<Reply> {
        loop {
            let length = 4 + self.received.first_chunk().map_or(0, |length| u32::from_be_bytes(*length) as usize);
            ensure!(length <= MAX_RESPONSE_BYTES, "the answer is not in Kafka's protocol");
            if self.received.len() >= length {
                let mut reply = Reply(self.received.split_to(length).freeze());
                reply.skip(8)?;
                return Ok(reply);
            }
            self.received.reserve((length - self.received.len()).max(1024));
            ensure!(self.socket.read_buf(&mut self.received).await? > 0, "the broker closed the connection");
        }
    }
}

struct Request(Vec<u8>);

impl Request {
    /// Begins a request. `send` fills in its length, and its correlation id is 0, since answers come in order.
    fn new([key, version]: [i16; 2]) -> Self {
        Self(Vec::with_capacity(128)).i32(0).i16(key).i16(version).i32(0).string("rangelog-bench")
    }

    /// Begins a Produce request with `acks=all` and no transaction. The caller adds the partitions.
    fn produce(topic: &str, partitions: usize) -> Self {
        Self::new(PRODUCE).i16(-1).i16(-1).i32(TIMEOUT_MS).only_topic(topic, partitions)
    }

    /// Begins a list of one topic, with a list of so many partitions.
    fn only_topic(self, topic: &str, partitions: usize) -> Self {
        self.i32(1).string(topic).i32(partitions as i32)
    }

    fn string(self, text: &str) -> Self {
        self.i16(text.len() as i16).put(text.as_bytes())
    }

    fn i8(self, number: i8) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn i16(self, number: i16) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn i32(self, number: i32) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn u64(self, number: u64) -> Self {
        self.put(&number.to_be_bytes())
    }

    fn put(mut self, bytes: &[u8]) -> Self {
        self.0.put_slice(bytes);
        self
    }
}

struct Reply(Bytes);

impl Reply {
    /// Skips the start of a list of one topic: the list's length and the topic's name.
    fn only_topic(&mut self) -> Result<&mut Self> {
        self.skip(4)?.string()?;
        Ok(self)
    }

    fn no_error(&mut self) -> Result<()> {
        let code = self.0.try_get_i16()?;
        ensure!(code == 0, "the broker answered with Kafka's error code {code}");
        Ok(())
    }

    fn i32(&mut self) -> Result<i32> {
        Ok(self.0.try_get_i32()?)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.0.try_get_i16()?.max(0);
        Ok(String::from_utf8_lossy(&self.take(length as usize)?).into_owned())
    }

    /// A list of items that each have `item_bytes`.
    fn counted(&mut self, item_bytes: usize) -> Result<Bytes> {
        let count = self.i32()?.max(0);
        self.take(count as usize * item_bytes)
    }

    fn skip(&mut self, length: usize) -> Result<&mut Self> {
        self.take(length).map(|_| self)
    }

    fn take(&mut self, length: usize) -> Result<Bytes> {
        ensure!(length <= self.0.len(), "the broker's answer is cut short");
        Ok(self.0.split_to(length))
    }
}
