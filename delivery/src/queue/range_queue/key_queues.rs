//! A range's key queues, with the orders in which they are needed.
//!
//! Invariant: a key queue is changed only between [`KeyQueues::remove`] and [`KeyQueues::insert`], which keep the
//! orders true.

use std::collections::{BTreeMap, BTreeSet};

use rangelog_protocol::Offset;
use tokio::time::Instant;

use super::{Item, KeyQueue, KeyQueueId, Status};

/// No key queue keeps more than this fraction of a range queue's cache, so a stuck key leaves room for the others.
const KEY_QUEUES_THAT_FILL_THE_CACHE: usize = 16;

pub(super) type ByOffset = BTreeSet<(Offset, KeyQueueId)>;

#[derive(Default)]
pub(super) struct KeyQueues {
    by_id: BTreeMap<KeyQueueId, KeyQueue>,
    pub all: ByOffset,
    pub ready: ByOffset,
    pub seeking: ByOffset,
    pub dying: ByOffset,
    pub timers: BTreeSet<(Instant, KeyQueueId)>,
    /// Both count each record of a run.
    pub count: usize,
    pub leases: usize,
    /// What the records that key queues keep in memory are charged.
    pub bytes: usize,
    pub cache_bytes: usize,
    /// The key queues that may differ from their rows.
    pub changed: BTreeSet<KeyQueueId>,
}

impl KeyQueues {
    pub fn get(&self, id: KeyQueueId) -> Option<&KeyQueue> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (KeyQueueId, &KeyQueue)> {
        self.by_id.iter().map(|(&id, key_queue)| (id, key_queue))
    }

    pub fn keyed(&self) -> impl Iterator<Item = (KeyQueueId, &KeyQueue)> {
        self.by_id.range(KeyQueueId::Key(0)..).map(|(&id, key_queue)| (id, key_queue))
    }

    /// A run that is no longer leased is parted, since each of its records now has a fate of its own.
    pub fn insert(&mut self, id: KeyQueueId, mut key_queue: KeyQueue) {
        if key_queue.lease().is_none() {
            for offset in (1..=std::mem::take(&mut key_queue.run)).map(|nth| key_queue.from + nth.into()) {
                self.insert(KeyQueueId::Record(offset), key_queue.parted_at(offset));
            }
        }
        self.all.insert((key_queue.from, id));
        self.order_of(key_queue.status).map(|order| order.insert((key_queue.from, id)));
        self.timers.extend(key_queue.due().map(|due| (due, id)));
        self.count += key_queue.weight();
        self.leases += key_queue.lease().map_or(0, |_| key_queue.weight());
        self.bytes += key_queue.bytes();
        self.changed.insert(id);
        assert!(self.by_id.insert(id, key_queue).is_none(), "{id:?} has two key queues");
        assert_eq!(self.all.len(), self.by_id.len(), "a key queue was changed while it was in the orders");
    }

    pub fn remove(&mut self, id: KeyQueueId) -> KeyQueue {
        let key_queue = self.by_id.remove(&id).expect("only a key queue that was just seen is removed");
        self.all.remove(&(key_queue.from, id));
        self.order_of(key_queue.status).map(|order| order.remove(&(key_queue.from, id)));
        key_queue.due().map(|due| self.timers.remove(&(due, id)));
        self.count -= key_queue.weight();
        self.leases -= key_queue.lease().map_or(0, |_| key_queue.weight());
        self.bytes -= key_queue.bytes();
        self.changed.insert(id);
        key_queue
    }

    pub fn change(&mut self, id: KeyQueueId, change: impl FnOnce(&mut KeyQueue)) {
        let mut key_queue = self.remove(id);
        change(&mut key_queue);
        self.insert(id, key_queue);
    }

    pub fn has_room_for(&self, item: &Item) -> bool {
        self.bytes + item.charge() <= self.cache_bytes
    }

    /// Keeps a record at the end of its key queue, and says whether there was room. No order or row depends on this.
    pub fn append(&mut self, id: KeyQueueId, item: &Item) -> bool {
        let has_room = self.has_room_for(item);
        let limit = self.cache_bytes / KEY_QUEUES_THAT_FILL_THE_CACHE;
        let Some(key_queue) = self.by_id.get_mut(&id).filter(|key_queue| has_room && key_queue.rest_bytes < limit)
        else {
            return false;
        };
        key_queue.rest.push_back(item.clone());
        key_queue.rest_bytes += item.charge();
        self.bytes += item.charge();
        true
    }

    /// Counts a record that has joined the end of its key queue.
    pub fn add_waiting(&mut self, id: KeyQueueId) {
        self.by_id.entry(id).and_modify(|key_queue| key_queue.waiting += 1);
        self.changed.insert(id);
    }

    /// No order or row depends on `unread`, so it is changed in place.
    pub fn set_unread(&mut self, id: KeyQueueId, unread: Option<Offset>) {
        self.by_id.entry(id).and_modify(|key_queue| key_queue.unread = unread);
    }

    pub fn unload(&mut self) {
        self.by_id.values_mut().for_each(KeyQueue::unload);
        self.bytes = 0;
    }

    fn order_of(&mut self, status: Status) -> Option<&mut ByOffset> {
        match status {
            Status::Ready => Some(&mut self.ready),
            Status::Seeking => Some(&mut self.seeking),
            Status::Dying => Some(&mut self.dying),
            Status::Leased(..) | Status::Delayed(_) => None,
        }
    }
}
