//! A producer's batch on its way through the primary, and the answer that it is owed.

use rangelog_peer::{HighWatermark, Piece, RangeId, SegmentId, Transaction};
use rangelog_protocol::{Error, Offset, Result};
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::Instant,
};

use super::{
    Content, Numbering,
    accumulator::{Load, Weighed},
    producers::Location,
};

/// A batch to append.
#[derive(Clone, Debug)]
pub struct Produce {
    /// Where it goes.
    pub range: RangeId,
    /// The segment that the sender believes active. If that is news to the primary, it waits to hear of it too.
    pub segment: SegmentId,
    /// The batch.
    pub content: Content,
    /// How its producer numbers batches, if it is idempotent.
    pub numbering: Numbering,
    /// The transaction that it belongs to, or that it ends.
    pub transaction: Option<Transaction>,
}

/// A batch that a majority has synced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    /// The offset of its first record: in the partition that it was sent to, or else in the range.
    pub offset: Offset,
    /// Its records are stored sorted by partition.
    pub is_parted: bool,
    /// It had been stored before, and was not stored again.
    pub duplicate: bool,
    /// The commit point that covers it.
    pub watermark: HighWatermark,
    /// The parts of it that the range's ancestors have. If there are any, this range has stored nothing for the call.
    pub earlier: Vec<Piece>,
}

impl Committed {
    pub(super) fn at(location: Location, duplicate: bool, watermark: HighWatermark) -> Self {
        assert!(location.end <= watermark.commit, "{location:?} would be acknowledged at {watermark:?} (R3)");
        Self { offset: location.offset, is_parted: location.is_parted, duplicate, watermark, earlier: Vec::new() }
    }
}

pub(super) struct Request {
    pub produce: Produce,
    pub arrived: Instant,
    pub answer: Answer,
}

pub(super) struct Answer {
    pub reply: oneshot::Sender<Result<Committed>>,
    /// Counts the request against the primary's memory until it is answered.
    pub _room: OwnedSemaphorePermit,
}

impl Answer {
    pub fn send(self, outcome: Result<Committed>) {
        // A client that has hung up changes nothing about what is stored, or who is notified.
        _ = self.reply.send(outcome);
    }
}

pub(super) fn refuse(requests: impl IntoIterator<Item = Request>, why: &Error) {
    requests.into_iter().for_each(|request| request.answer.send(Err(why.clone())));
}

impl Weighed for Request {
    fn load(&self) -> Load {
        Load { records: self.produce.content.records() as usize, bytes: self.produce.content.bytes() }
    }

    fn arrived(&self) -> Instant {
        self.arrived
    }
}
