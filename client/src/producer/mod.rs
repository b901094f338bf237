//! Sending records: stored once each, and in order for each key, through failovers, splits and merges.
//!
//! Senders encode records into the [`outbox`]. One task, the [`driver`], moves its batches into a [`send_window`] per
//! range, and sends them over a [`link`] per address. A batch leaves as soon as its send window has room, so an idle
//! producer adds no delay and a busy one batches by itself.

mod driver;
mod link;
mod outbox;
mod routes;
mod send_window;

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures::FutureExt;
use parking_lot::Mutex;
use rangelog_protocol::{ErrorKind, Result, api, batch::Compression, topic::keyless_refusal};
use tokio::sync::{Notify, Semaphore};

pub(crate) use self::routes::Routes;
use self::{
    driver::Driver,
    outbox::{Outbox, Outcome, Outgoing, Stored},
};
use crate::{Client, Position, Record, connection::attempt};

const DEFAULT_BATCH_BYTES: usize = 1 << 20;
const DEFAULT_BUFFER_BYTES: u32 = 32 << 20;

/// Sets up a [`Producer`].
#[derive(Debug)]
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    topic: String,
    create: bool,
    compression: Compression,
    batch_bytes: usize,
    buffer_bytes: u32,
}

impl Client {
    /// Sets up a producer to `topic`.
    pub fn producer(&self, topic: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder {
            client: self.clone(),
            topic: topic.into(),
            create: true,
            compression: Compression::None,
            batch_bytes: DEFAULT_BATCH_BYTES,
            buffer_bytes: DEFAULT_BUFFER_BYTES,
        }
    }
}

impl ProducerBuilder {
    /// Whether opening creates a missing topic, where the cluster allows that. By default it does.
    pub fn create_topic(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// How to compress batches. By default they are not.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// The size past which a batch takes no more records. The default is 1 MiB, or the topic's limit if that is lower.
    pub fn batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// How much may be sent and not yet acknowledged before [`Producer::send`] waits. The default is 32 MiB.
    pub fn buffer_bytes(self, bytes: usize) -> Self {
        Self { buffer_bytes: bytes.clamp(1, 1 << 28) as u32, ..self }
    }

    /// Looks the topic up, and starts the producer.
    pub async fn open(self) -> Result<Producer> {
        let request = api::GetRoutesRequest { topic: self.topic.clone(), create: self.create };
        let routes = Routes(self.client.query(attempt!(log.get_routes(request))).await?);
        let shared = Arc::new(Shared {
            outbox: Mutex::new(Outbox::new(routes.clone(), self.batch_bytes, self.client.random() as u32)),
            room: Semaphore::new(self.buffer_bytes as usize),
            wake: Notify::new(),
            buffer_bytes: self.buffer_bytes,
            needs_keys: AtomicBool::new(routes.0.needs_keys),
            client: self.client.clone(),
            topic: self.topic,
        });
        tokio::spawn(Driver::new(&self.client, shared.clone(), routes, self.compression).run());
        Ok(Producer(Arc::new(Handle(shared))))
    }
}

/// Sends records to one topic. Clones share its batches and its buffer.
///
/// When a batch fails, the records that wait behind it in its range fail too, so that none overtakes it unnoticed.
/// Records sent afterwards get a fresh try. If every clone is dropped, what was sent is still delivered for as long
/// as the runtime lasts; call [`Producer::flush`] to wait for it.
#[derive(Clone)]
pub struct Producer(Arc<Handle>);

/// Tells the driver when the last [`Producer`] has gone.
struct Handle(Arc<Shared>);

/// What senders and the driver share.
struct Shared {
    client: Client,
    topic: String,
    /// Whether the topic was compacted when it was last heard of.
    needs_keys: AtomicBool,
    outbox: Mutex<Outbox>,
    /// A permit per byte of the buffer. The driver gives them back as batches are settled.
    room: Semaphore,
    buffer_bytes: u32,
    wake: Notify,
}

impl Producer {
    /// Queues a record, waiting only while the buffer is full. Await the [`Delivery`] to learn where it was stored, or
    /// drop it and call [`Producer::flush`] later. An error here means that the record was not queued.
    pub async fn send(&self, record: Record) -> Result<Delivery> {
        let record = Outgoing::new(record)?;
        self.check_keys(std::slice::from_ref(&record)).await?;
        let permits = self.reserve(record.cost()).await;
        let mut outbox = self.shared().outbox.lock();
        outbox.check(&record)?;
        let delivery = outbox.push(record, permits.num_permits());
        drop(outbox);
        permits.forget();
        self.shared().wake.notify_one();
        Ok(delivery)
    }

    /// Queues records at one stroke, so that they share as few batches as they can. All are queued, or none is.
    pub async fn send_all(&self, records: impl IntoIterator<Item = Record>) -> Result<Vec<Delivery>> {
        let records = records.into_iter().map(Outgoing::new).collect::<Result<Vec<_>>>()?;
        self.check_keys(&records).await?;
        let permits = self.reserve(records.iter().map(Outgoing::cost).sum()).await;
        let mut outbox = self.shared().outbox.lock();
        records.iter().try_for_each(|record| outbox.check(record))?;
        let mut unassigned = permits.num_permits();
        let deliveries = records.into_iter().map(|record| {
            let its_permits = record.cost().min(unassigned);
            unassigned -= its_permits;
            outbox.push(record, its_permits)
        });
        let deliveries = deliveries.collect();
        drop(outbox);
        permits.forget();
        self.shared().wake.notify_one();
        Ok(deliveries)
    }

    /// Waits until every record sent so far has been stored or has failed. Returns the first failure since the
    /// previous flush, so `Ok` means that all records sent since then are stored.
    pub async fn flush(&self) -> Result<()> {
        let unsettled = self.shared().outbox.lock().unsettled();
        let mut flushed = Ok(());
        for outcome in unsettled {
            flushed = flushed.and(settled(outcome.await).map(drop));
        }
        self.shared().outbox.lock().take_failure().map_or(flushed, Err)
    }

    /// Refuses a record without a key here, so that it does not fail the others of its batch. A node is asked first, since
    /// a producer that sends nothing would never hear that the topic is no longer compacted.
    async fn check_keys(&self, records: &[Outgoing]) -> Result<()> {
        let Shared { client, topic, needs_keys, .. } = self.shared();
        if !needs_keys.load(Relaxed) || records.iter().all(Outgoing::has_key) {
            return Ok(());
        }
        let request = api::GetRoutesRequest { topic: topic.clone(), create: false };
        if Box::pin(client.query(attempt!(log.get_routes(request)))).await?.needs_keys {
            return Err(keyless_refusal(topic));
        }
        needs_keys.store(false, Relaxed);
        Ok(())
    }

    /// Whatever is larger than the whole buffer waits until it has the buffer to itself.
    async fn reserve(&self, bytes: usize) -> tokio::sync::SemaphorePermit<'_> {
        let Shared { room, buffer_bytes, .. } = self.shared();
        room.acquire_many(bytes.min(*buffer_bytes as usize) as u32).await.expect("the semaphore is never closed")
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.outbox.lock().closed = true;
        self.0.wake.notify_one();
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").field("topic", &self.shared().topic).finish_non_exhaustive()
    }
}

/// Resolves once a record is durable. Dropping it cancels nothing.
///
/// [`ErrorKind::OutcomeUnknown`] means that the record may have been stored; any other error, that it was not.
#[derive(Debug)]
pub struct Delivery {
    outcome: Outcome,
    range: u32,
    /// The record's index in its batch.
    index: u32,
}

impl Future for Delivery {
    type Output = Result<Position>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let unplaced = || ErrorKind::Internal.error("the node stored the record, and did not say where");
        self.outcome.poll_unpin(context).map(|outcome| match settled(outcome)? {
            Stored::At(base) => Ok(Position { range: self.range, offset: (base + self.index.into()).0 }),
            Stored::Divided(positions) => positions.get(self.index as usize).copied().ok_or_else(unplaced),
        })
    }
}

fn settled<E>(outcome: Result<Result<Stored>, E>) -> Result<Stored> {
    outcome.unwrap_or_else(|_| {
        Err(ErrorKind::OutcomeUnknown.error("the runtime shut down, so the record may or may not have been stored"))
    })
}
