//! Routes records to ranges and gathers them into batches, which keep growing until their send window takes them.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
};

use futures::{FutureExt, channel::oneshot, future::Shared};
use rangelog_protocol::{
    Error, Offset, Result,
    batch::{self, BatchBuilder, HEADER_LEN},
    elastic::KeySpan,
};

use super::{Delivery, routes::Routes};
use crate::{Position, Record};

/// Where a batch's records are stored.
#[derive(Clone, Debug)]
pub(super) enum Stored {
    /// In the range that it was sent to, from this offset on.
    At(Offset),
    /// Each at its own position, because that range had been split or merged.
    Divided(Arc<[Position]>),
}

/// What became of a batch, for everyone who has a record in it.
pub(super) type Outcome = Shared<oneshot::Receiver<Result<Stored>>>;

/// A record on its way into a batch.
pub(super) struct Outgoing {
    record: batch::Record,
    range: Option<u32>,
    len_alone: usize,
}

impl Outgoing {
    pub(super) fn new(record: Record) -> Result<Self> {
        let range = record.range;
        let record = record.checked()?;
        Ok(Self { len_alone: BatchBuilder::len_alone(&record), record, range })
    }

    pub(super) fn has_key(&self) -> bool {
        self.record.key.is_some()
    }

    /// About how much of the buffer it takes.
    pub(super) fn cost(&self) -> usize {
        self.len_alone - HEADER_LEN
    }
}

/// Tells a batch's senders what became of it. Each is settled exactly once.
#[derive(Debug)]
pub(super) struct Promise {
    serial: u64,
    range: u32,
    permits: usize,
    outcome: oneshot::Sender<Result<Stored>>,
}

struct Open {
    builder: BatchBuilder,
    promise: Promise,
    outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub(super) routes: Routes,
    batch_bytes: usize,
    /// Which of the ranges keyless records go to. It moves on with each batch, which spreads them without making batches small.
    keyless: u32,
    /// By range, oldest first. None of the queues is empty.
    open: BTreeMap<u32, VecDeque<Open>>,
    /// Ranges that had no batch to send, and now may have one.
    ready: Vec<u32>,
    unsettled: BTreeMap<u64, Outcome>,
    /// In an elastic topic: the keys of each range that has unsettled batches, and how many it has.
    spans: BTreeMap<u32, (KeySpan, usize)>,
    next_serial: u64,
    failure: Option<Error>,
    pub(super) closed: bool,
}

impl Outbox {
    pub(super) fn new(routes: Routes, batch_bytes: usize, keyless: u32) -> Self {
        Self { routes, batch_bytes, keyless, ..Self::default() }
    }

    /// Refuses what the node would, so that a bad record fails alone.
    pub(super) fn check(&self, record: &Outgoing) -> Result<()> {
        record.range.map_or(Ok(()), |range| self.routes.check(range, record.has_key()))?;
        self.routes.check_size(record.len_alone)
    }

    /// The keys of a range of an elastic topic, while it has unsettled batches.
    pub(super) fn span(&self, range: u32) -> Option<KeySpan> {
        self.spans.get(&range).map(|&(span, _)| span)
    }

    /// The ranges with unsettled batches that came after `range` for some of its keys, and so wait for it.
    pub(super) fn descendants(&self, range: u32, span: KeySpan) -> Vec<u32> {
        self.spans.range(range + 1..).filter(|(_, (other, _))| other.overlaps(span)).map(|(&it, _)| it).collect()
    }

    fn must_wait(&self, range: u32) -> bool {
        self.span(range).is_some_and(|span| self.spans.range(..range).any(|(_, (earlier, _))| earlier.overlaps(span)))
    }

    /// Adds a checked record, for which `permits` were taken from the buffer.
    pub(super) fn push(&mut self, outgoing: Outgoing, permits: usize) -> Delivery {
        let record = &outgoing.record;
        let limit = self.batch_bytes.min(self.routes.max_batch_bytes());
        let is_full = |open: &Open| open.builder.len_with(record) > limit;
        let chosen = outgoing.range.or_else(|| Some(self.routes.for_key(record.key.as_ref()?)));
        if chosen.is_none()
            && self.open.get(&self.routes.nth(self.keyless)).and_then(VecDeque::back).is_some_and(is_full)
        {
            self.keyless = self.keyless.wrapping_add(1);
        }
        let range = chosen.unwrap_or_else(|| self.routes.nth(self.keyless));

        let queue = self.open.entry(range).or_insert_with(|| {
            self.ready.push(range);
            VecDeque::with_capacity(1)
        });
        if queue.back().is_none_or(is_full) {
            let (sender, receiver) = oneshot::channel();
            let serial = self.next_serial;
            let outcome = receiver.shared();
            self.next_serial += 1;
            self.unsettled.insert(serial, outcome.clone());
            self.routes.span(range).inspect(|&span| self.spans.entry(range).or_insert((span, 0)).1 += 1);
            let promise = Promise { serial, range, permits: 0, outcome: sender };
            queue.push_back(Open { builder: BatchBuilder::with_capacity(outgoing.cost()), promise, outcome });
        }
        let open = queue.back_mut().expect("one was just added");
        let delivery = Delivery { outcome: open.outcome.clone(), range, index: open.builder.count() };
        open.builder.push(record);
        open.promise.permits += permits;
        delivery
    }

    pub(super) fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Gives up all the batches that wait for `range`.
    pub(super) fn take_all(&mut self, range: u32) -> Vec<Promise> {
        self.open.remove(&range).into_iter().flatten().map(|open| open.promise).collect()
    }

    pub(super) fn take_ready(&mut self) -> Vec<u32> {
        mem::take(&mut self.ready)
    }

    /// The oldest batch that waits for `range`, unless earlier records with its keys are still on their way.
    pub(super) fn take(&mut self, range: u32) -> Option<(BatchBuilder, Promise)> {
        if self.must_wait(range) {
            return None;
        }
        let queue = self.open.get_mut(&range)?;
        let Open { builder, promise, .. } = queue.pop_front()?;
        if queue.is_empty() {
            self.open.remove(&range);
            if range == self.routes.nth(self.keyless) {
                self.keyless = self.keyless.wrapping_add(1);
            }
        }
        Some((builder, promise))
    }

    /// Tells a batch's senders what became of it, and returns the permits that it held.
    pub(super) fn settle(&mut self, promise: Promise, outcome: Result<Stored>) -> usize {
        if let Err(error) = &outcome {
            self.failure.get_or_insert_with(|| error.clone());
        }
        _ = promise.outcome.send(outcome);
        self.unsettled.remove(&promise.serial);
        if let Some((span, batches)) = self.spans.get_mut(&promise.range) {
            *batches -= 1;
            if let (span, 0) = (*span, *batches) {
                self.spans.remove(&promise.range);
                self.ready.extend(self.descendants(promise.range, span));
            }
        }
        promise.permits
    }

    pub(super) fn unsettled(&self) -> Vec<Outcome> {
        self.unsettled.values().cloned().collect()
    }

    pub(super) fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    /// Whether nothing is left to deliver, and nothing more can come.
    pub(super) fn is_finished(&self) -> bool {
        self.closed && self.unsettled.is_empty()
    }

    /// Drops the batches that wait, which tells their senders that nobody will deliver them.
    pub(super) fn abandon(&mut self) {
        self.open.clear();
    }
}
