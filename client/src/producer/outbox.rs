//! Routes records to ranges and gathers them into batches, which keep growing until their lane takes them.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use futures::{FutureExt, channel::oneshot, future::Shared};
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result, api,
    batch::{self, BatchBuilder, HEADER_LEN},
    routing::range_for_key,
};

use super::Delivery;
use crate::Record;

/// The offset of a batch's first record, for everyone who has a record in it.
pub(super) type Outcome = Shared<oneshot::Receiver<Result<Offset>>>;

/// A record on its way into a batch.
pub(super) struct Outgoing {
    record: batch::Record,
    range: Option<u32>,
    len_alone: usize,
}

impl Outgoing {
    pub(super) fn new(record: Record) -> Result<Self> {
        let (range, record) = (record.range, record.checked()?);
        Ok(Self { len_alone: BatchBuilder::len_alone(&record), record, range })
    }

    /// About how much of the buffer it takes.
    pub(super) fn cost(&self) -> usize {
        self.len_alone - HEADER_LEN
    }
}

/// The right, and the duty, to say what became of a batch.
#[derive(Debug)]
pub(super) struct Ticket {
    serial: u64,
    permits: usize,
    outcome: oneshot::Sender<Result<Offset>>,
}

struct Open {
    builder: BatchBuilder,
    ticket: Ticket,
    outcome: Outcome,
}

pub(super) struct Outbox {
    ranges: u32,
    max_batch_bytes: usize,
    batch_bytes: usize,
    /// Where keyless records go. It moves on with each batch, which spreads them without making batches small.
    keyless: u32,
    /// By range, oldest first. None of the queues is empty.
    open: BTreeMap<u32, VecDeque<Open>>,
    /// Ranges that have had nothing waiting and now do.
    fresh: Vec<u32>,
    unsettled: BTreeMap<u64, Outcome>,
    next_serial: u64,
    failure: Option<Error>,
    pub(super) closed: bool,
}

impl Outbox {
    pub(super) fn new(routes: &api::Routes, batch_bytes: usize, keyless: u32) -> Self {
        let mut outbox = Self {
            ranges: 1,
            max_batch_bytes: 0,
            batch_bytes,
            keyless,
            open: BTreeMap::new(),
            fresh: Vec::new(),
            unsettled: BTreeMap::new(),
            next_serial: 0,
            failure: None,
            closed: false,
        };
        outbox.follow(routes);
        outbox
    }

    pub(super) fn follow(&mut self, routes: &api::Routes) {
        self.ranges = routes.primaries.len().max(1) as u32;
        self.max_batch_bytes = routes.max_batch_bytes as usize;
        self.keyless %= self.ranges;
    }

    /// Refuses what the node would, so that a bad record fails alone.
    pub(super) fn check(&self, record: &Outgoing) -> Result<()> {
        match record.range {
            Some(range) if range >= self.ranges => Err(ErrorKind::UnknownRange
                .error(format!("the topic has no range {range}; its ranges are 0 to {}", self.ranges - 1))),
            _ if record.len_alone > self.max_batch_bytes => Err(ErrorKind::RecordTooLarge.error(format!(
                "the record takes {} bytes, and the topic's max.message.bytes is {}; raise that or send less",
                record.len_alone, self.max_batch_bytes
            ))),
            _ => Ok(()),
        }
    }

    /// Adds a checked record, for which `permits` were taken from the buffer.
    pub(super) fn push(&mut self, outgoing: Outgoing, permits: usize) -> Delivery {
        let record = &outgoing.record;
        let limit = self.batch_bytes.min(self.max_batch_bytes);
        let is_full = |open: &Open| open.builder.len_with(record) > limit;
        let chosen = outgoing.range.or_else(|| Some(range_for_key(record.key.as_ref()?, self.ranges)));
        if chosen.is_none() && self.open.get(&self.keyless).and_then(VecDeque::back).is_some_and(is_full) {
            self.keyless = (self.keyless + 1) % self.ranges;
        }
        let range = chosen.unwrap_or(self.keyless);

        let queue = self.open.entry(range).or_insert_with(|| {
            self.fresh.push(range);
            VecDeque::with_capacity(1)
        });
        if queue.back().is_none_or(is_full) {
            let (sender, receiver) = oneshot::channel();
            let (serial, outcome) = (self.next_serial, receiver.shared());
            self.next_serial += 1;
            self.unsettled.insert(serial, outcome.clone());
            let ticket = Ticket { serial, permits: 0, outcome: sender };
            queue.push_back(Open { builder: BatchBuilder::with_capacity(outgoing.cost()), ticket, outcome });
        }
        let open = queue.back_mut().expect("one was just added");
        let delivery = Delivery { outcome: open.outcome.clone(), range, index: open.builder.count() };
        open.builder.push(record);
        open.ticket.permits += permits;
        delivery
    }

    pub(super) fn take_fresh(&mut self) -> Vec<u32> {
        mem::take(&mut self.fresh)
    }

    /// The oldest batch that waits for `range`.
    pub(super) fn take(&mut self, range: u32) -> Option<(BatchBuilder, Ticket)> {
        let queue = self.open.get_mut(&range)?;
        let Open { builder, ticket, .. } = queue.pop_front()?;
        if queue.is_empty() {
            self.open.remove(&range);
            if range == self.keyless {
                self.keyless = (range + 1) % self.ranges;
            }
        }
        Some((builder, ticket))
    }

    /// Tells a batch's senders what became of it, and returns the permits that it held.
    pub(super) fn settle(&mut self, ticket: Ticket, outcome: Result<Offset>) -> usize {
        if let Err(error) = &outcome {
            self.failure.get_or_insert_with(|| error.clone());
        }
        _ = ticket.outcome.send(outcome);
        self.unsettled.remove(&ticket.serial);
        ticket.permits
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
