//! The produce path of a frontend: admit a batch, send it to the range's primary, and see it through.
//!
//! Promises: a session's batches for one range are stored in the order in which they were given; a batch is sent
//! again only where that cannot store it twice; and an error other than `OutcomeUnknown` means that it was not stored.

mod delivery;
mod lane;
mod local;
mod resumption;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, ready},
};
use rangelog_cluster::Topic;
use rangelog_protocol::{
    ErrorKind, Offset, RangeId, Result, SegmentId,
    batch::{Batch, Sequence},
    peer::{ForwardReply, ForwardRequest},
    units::format_size,
};
use rangelog_replication::{Committed, Numbering, Primary, Produce};
use rangelog_runtime::Peers;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::{
    delivery::{Delivery, SharedLane},
    resumption::Resumption,
};
use crate::{
    Broker,
    topics::{in_range, range_id},
};

/// The unanswered batches of all of a node's clients, and of one of them. Past either, a client is made to wait.
pub(crate) const NODE_BYTES: usize = 64 << 20;
const SESSION_BYTES: usize = 8 << 20;
/// What a batch is charged beyond its size, which also bounds how many there can be.
const BATCH_OVERHEAD: usize = 2048;
const LANES_KEPT: usize = 1024;

/// A batch that is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Appended {
    /// The offset of its first record.
    pub offset: Offset,
    /// It had been stored before, and was not stored again.
    pub duplicate: bool,
    /// The timestamp that its records were given, if the topic gives them one and the batch is no duplicate.
    pub stamp: Option<i64>,
}

/// One client's ordered stream of batches.
pub struct Session {
    broker: Broker,
    room: Arc<Semaphore>,
    lanes: FxHashMap<RangeId, Arc<SharedLane>>,
    resumption: Option<Arc<Resumption>>,
}

impl Session {
    pub(crate) fn new(broker: Broker) -> Self {
        Self { broker, room: Arc::new(Semaphore::new(SESSION_BYTES)), lanes: FxHashMap::default(), resumption: None }
    }

    /// Lets a producer that a range does not know begin at any sequence, as in Kafka, unless it would leave a hole.
    #[must_use]
    pub fn resuming(self) -> Self {
        Self { resumption: Some(Arc::default()), ..self }
    }

    /// Tells a [resuming](Session::resuming) session of a batch that failed before it got here, and may be sent again.
    pub fn note_failure(&self, number: u32, sequence: Sequence) {
        self.resumption.iter().for_each(|resumption| resumption.on_failure(number, sequence));
    }

    /// Waits for room, and fixes the batch's place in its range's order. The returned future gives the outcome, and
    /// waits through rolls and failovers; poll it concurrently with the session's others, and with later calls.
    pub async fn append(
        &mut self,
        topic: &Topic,
        number: u32,
        batch: Batch,
        numbering: Numbering,
    ) -> BoxFuture<'static, Result<Appended>> {
        let range = match range_id(topic, number).and_then(|range| check_size(topic, &batch).map(|()| range)) {
            Ok(range) => range,
            Err(refusal) => return ready(Err(refusal)).boxed(),
        };
        let charge = batch.bytes().len() + BATCH_OVERHEAD;
        let session_room = take(&self.room, charge.min(SESSION_BYTES)).await;
        let room = (session_room, take(&self.broker.0.produce_room, charge).await);

        if self.lanes.len() >= LANES_KEPT && self.lanes.len() == self.lanes.capacity() {
            self.lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let lane = self
            .lanes
            .entry(range)
            .or_insert_with(|| Arc::new(SharedLane::new(number, self.resumption.clone())))
            .clone();
        let batch = if topic.settings.stamps_records { batch.stamped(self.broker.runtime().now_ms()) } else { batch };
        let delivery = Delivery::begin(self.broker.clone(), lane, range, batch, numbering);
        let broker = self.broker.clone();
        Box::pin(async move {
            let outcome = delivery.finish().await;
            drop(room);
            outcome.map_err(|error| in_range(error, &broker.cluster().metadata(), range))
        })
    }
}

async fn take(room: &Arc<Semaphore>, bytes: usize) -> OwnedSemaphorePermit {
    room.clone().acquire_many_owned(bytes as u32).await.expect("it is never closed")
}

fn check_size(topic: &Topic, batch: &Batch) -> Result<()> {
    let (size, limit) = (batch.bytes().len(), topic.settings.max_message_bytes);
    if size as u64 <= limit {
        return Ok(());
    }
    Err(ErrorKind::RecordTooLarge.error(format!(
        "a batch of {size} bytes exceeds the {} that topic {} allows; send less, or raise its max.message.bytes",
        format_size(limit),
        topic.name,
    )))
}

/// Takes the batches that other frontends forward to this node's primary.
pub(crate) fn accept_forwarded(peers: &Peers, primary: &Primary) {
    let primary = primary.clone();
    peers.handle(move |_, request: ForwardRequest| {
        let (range, segment) = (RangeId(request.range), SegmentId(request.segment));
        let numbering = if request.sparse { Numbering::Sparse } else { Numbering::Consecutive };
        let batch = Batch::from_trusted(request.batch);
        let queued = batch.map(|batch| primary.append(Produce { range, segment, batch, numbering }));
        async move {
            let Committed { offset, duplicate, mark } = queued?.await?;
            Ok(ForwardReply { offset: offset.0, duplicate, segment: mark.segment.0, commit: mark.commit.0 })
        }
    });
}
