//! A key queue: records that are served one at a time and in order, of which only the first can be with a worker.

use std::{collections::VecDeque, ops::Range, time::Duration};

use bytes::Bytes;
use rangelog_peer::messages::TakeTry;
use rangelog_protocol::Offset;
use tokio::time::Instant;

/// What a record in memory is charged beyond its size, which also bounds how many there can be.
const ITEM_OVERHEAD: usize = 96;

/// Names a key queue within its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::queue) enum KeyQueueId {
    /// A record that waits for no other.
    Record(Offset),
    /// The records whose keys have this hash.
    Key(u64),
}

impl KeyQueueId {
    pub fn new(offset: Offset, key: Option<u64>) -> Self {
        key.map_or(Self::Record(offset), Self::Key)
    }

    pub fn key(self) -> Option<u64> {
        match self {
            Self::Record(_) => None,
            Self::Key(key) => Some(key),
        }
    }
}

/// A record that has been read.
#[derive(Clone, Debug)]
pub(in crate::queue) struct Item {
    pub offset: Offset,
    /// The hash of its key.
    pub key: Option<u64>,
    /// As a worker is sent it.
    pub record: Bytes,
}

impl Item {
    pub fn charge(&self) -> usize {
        self.record.len() + ITEM_OVERHEAD
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::queue) struct Lease {
    /// Only its holder has been told this.
    pub nonce: u64,
    pub take: TakeTry,
    pub length: Duration,
}

/// Where a key queue's first record stands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::queue) enum Status {
    /// It has yet to be found in the log, and there may be none.
    Seeking,
    Ready,
    Leased(Lease, Instant),
    Delayed(Instant),
    /// It is on its way to the dead-letter topic.
    Dying,
}

#[derive(Debug)]
pub(in crate::queue) struct KeyQueue {
    /// The offset of the first record, or while `Seeking` the least that it can be. All before are finished with.
    pub from: Offset,
    /// How often the first record has been handed out.
    pub attempts: u32,
    pub status: Status,
    /// How many of the offsets right after the first record are leased with it, as one run. Only a record that waits for
    /// no other has a run, and only while it is leased.
    pub run: u32,
    /// The first record is not to be tried again, whatever attempts it has left.
    pub is_rejected: bool,
    /// How many records wait behind the first, or while `Seeking` how many there are. It serves only to count losses.
    pub waiting: u64,
    /// Retention has deleted some of its records.
    pub(super) was_trimmed: bool,
    /// The first record, if it is `Ready` and at hand.
    pub(super) head: Option<Item>,
    /// The records after the first, as far as there was room.
    pub(super) rest: VecDeque<Item>,
    pub(super) rest_bytes: usize,
    /// From here to the range queue's frontier, the log may have records of the key queue that are not in `rest`.
    pub(super) unread: Option<Offset>,
}

impl KeyQueue {
    /// A key queue with no records in memory.
    pub fn new(id: KeyQueueId, from: Offset, attempts: u32, status: Status) -> Self {
        let unread = id.key().map(|_| if status == Status::Seeking { from } else { from + 1 });
        Self {
            from,
            attempts,
            status,
            run: 0,
            is_rejected: false,
            waiting: 0,
            was_trimmed: false,
            head: None,
            rest: VecDeque::new(),
            rest_bytes: 0,
            unread,
        }
    }

    /// The offsets of the first record and its run.
    pub(super) fn offsets(&self) -> Range<Offset> {
        self.from..self.from + self.weight() as u64
    }

    /// How many key queues it would be if its run were parted.
    pub(super) fn weight(&self) -> usize {
        1 + self.run as usize
    }

    /// A key queue in the same state, for one record of its run.
    pub(super) fn parted_at(&self, offset: Offset) -> Self {
        Self {
            is_rejected: self.is_rejected,
            ..Self::new(KeyQueueId::Record(offset), offset, self.attempts, self.status)
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.head.as_ref().map_or(0, Item::charge) + self.rest_bytes
    }

    pub(super) fn lease(&self) -> Option<Lease> {
        if let Status::Leased(lease, _) = self.status { Some(lease) } else { None }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        match self.status {
            Status::Leased(_, due) | Status::Delayed(due) => Some(due),
            Status::Seeking | Status::Ready | Status::Dying => None,
        }
    }

    /// The key queue without its first record, unless that leaves none below `frontier`.
    pub(super) fn advanced(mut self, frontier: Offset) -> Option<Self> {
        self.attempts = 0;
        self.is_rejected = false;
        self.head = self.rest.pop_front();
        match &self.head {
            Some(next) => {
                self.from = next.offset;
                self.status = Status::Ready;
                self.rest_bytes -= next.charge();
                self.waiting = self.waiting.saturating_sub(1);
            }
            None => {
                self.from = self.unread.filter(|&unread| unread < frontier)?;
                self.status = Status::Seeking;
            }
        }
        Some(self)
    }

    /// Lets go of the records in memory.
    pub(super) fn unload(&mut self) {
        self.unread = self.rest.front().map(|next| next.offset).or(self.unread);
        self.head = None;
        self.rest = VecDeque::new();
        self.rest_bytes = 0;
    }
}
