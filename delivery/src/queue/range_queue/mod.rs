//! Decides which record of one range is handed out next, and what becomes of it. It has no clock and does no I/O.
//!
//! Invariant: a record is finished with exactly if it lies below the **frontier**, and is not in a [`KeyQueue`] at or
//! after that key queue's `from`. The frontier and each key queue's first record are all that is stored. So a stuck
//! record costs one key queue, however far the others get; and a stuck key costs one too, however many records pile up
//! behind it, since those that do not fit in memory are found again by reading the log.

mod key_queue;
mod key_queues;
mod loss;
mod reread;
mod runs;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem, time::Duration};

pub(super) use key_queue::{Item, KeyQueue, KeyQueueId, Lease, Status};
use rangelog_peer::messages::TakeTry;
use rangelog_protocol::Offset;
use tokio::time::Instant;

use self::key_queues::KeyQueues;

/// More is read ahead once less than this is left.
const LOW_WATER_BYTES: usize = 256 << 10;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// All the records that a range has in `from..to`.
#[derive(Debug)]
pub(super) struct Chunk {
    pub from: Offset,
    pub to: Offset,
    pub items: Vec<Item>,
}

/// Whether there is a record to hand out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Supply {
    Empty,
    /// A read will tell.
    Loading,
    Ready,
}

/// Where a range queue would like the log read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Wants {
    /// For records that have never been handed out.
    pub ahead: Option<Offset>,
    /// For records of its key queues.
    pub behind: Option<Offset>,
}

/// What a worker says of a record.
#[derive(Clone, Copy, Debug)]
pub(super) enum Verdict {
    Ack,
    Nack(Option<Duration>),
    /// No further attempt would help.
    Reject,
    Extend(Duration),
}

/// The time, and what is to become of records that fail.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub now: Instant,
    pub max_attempts: Option<u32>,
    /// Whether a record that has failed waits before it comes again, and longer each time.
    pub backs_off: bool,
    /// Whether a record that is given up on is simply passed over.
    pub drops_dead: bool,
}

impl Terms {
    fn fail(self, key_queue: &mut KeyQueue, delay: Option<Duration>) {
        let attempts = key_queue.attempts;
        let backoff = || FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1)));
        key_queue.status = match delay.or_else(|| self.backs_off.then(|| backoff().min(LONGEST_BACKOFF))) {
            _ if key_queue.is_rejected || self.max_attempts.is_some_and(|most| attempts >= most) => Status::Dying,
            None | Some(Duration::ZERO) => Status::Ready,
            Some(delay) => Status::Delayed(self.now + delay),
        };
    }
}

#[derive(Default)]
pub(super) struct RangeQueue {
    is_ordered: bool,
    frontier: Offset,
    saved_frontier: Offset,
    key_queues: KeyQueues,
    /// All the records in `frontier..read_to`.
    fresh: VecDeque<Item>,
    fresh_bytes: usize,
    read_to: Offset,
    /// The range is known to reach this far.
    end: Offset,
    /// Records that were deleted unfinished, and are yet to be reported.
    skipped: u64,
    /// Records that were given up on without a dead letter, and are yet to be counted.
    dropped: u64,
    /// Compaction may have removed records that it has seen. A later record stands for each, so that is no loss.
    is_compacted: bool,
}

impl RangeQueue {
    pub fn new(is_ordered: bool, frontier: Offset, stored: impl IntoIterator<Item = (KeyQueueId, KeyQueue)>) -> Self {
        let mut range_queue =
            Self { is_ordered, frontier, saved_frontier: frontier, read_to: frontier, ..Self::default() };
        stored.into_iter().for_each(|(id, key_queue)| range_queue.key_queues.insert(id, key_queue));
        range_queue.key_queues.changed.clear();
        range_queue
    }

    /// Sets how much of their records the key queues may keep in memory.
    pub fn limit_cache(&mut self, bytes: usize) {
        self.key_queues.cache_bytes = bytes;
    }

    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// # Panics
    ///
    /// If any record is unfinished, since key queues of the two sorts cannot be served side by side.
    pub fn set_ordered(&mut self, is_ordered: bool) {
        assert_eq!(self.key_queue_count(), 0, "the order changes while records are unfinished");
        self.is_ordered = is_ordered;
    }

    pub fn frontier(&self) -> Offset {
        self.frontier
    }

    /// Every record below this is finished with.
    pub fn floor(&self) -> Offset {
        self.key_queues.all.first().map_or(self.frontier, |&(from, _)| from)
    }

    pub fn key_queue(&self, id: KeyQueueId) -> Option<&KeyQueue> {
        self.key_queues.get(id)
    }

    pub fn key_queue_count(&self) -> usize {
        self.key_queues.count
    }

    pub fn lease_count(&self) -> usize {
        self.key_queues.leases
    }

    pub fn leases(&self) -> impl Iterator<Item = Lease> {
        self.key_queues.iter().filter_map(|(_, key_queue)| key_queue.lease())
    }

    /// What its records in memory are charged.
    pub fn bytes(&self) -> usize {
        self.fresh_bytes + self.key_queues.bytes
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.key_queues.timers.first().map(|&(due, _)| due)
    }

    pub fn dying(&self) -> impl Iterator<Item = (KeyQueueId, &KeyQueue)> {
        self.key_queues.dying.iter().filter_map(|&(_, id)| Some((id, self.key_queues.get(id)?)))
    }

    pub fn dying_count(&self) -> usize {
        self.key_queues.dying.len()
    }

    pub fn has_changes(&self) -> bool {
        self.frontier != self.saved_frontier || !self.key_queues.changed.is_empty() || self.skipped > 0
    }

    /// The key queues that must be stored, or removed from storage, together with the frontier.
    pub fn take_changes(&mut self) -> impl Iterator<Item = KeyQueueId> + use<> {
        let offsets = [self.saved_frontier, self.frontier, self.read_to];
        assert!(offsets.is_sorted(), "the stored frontier, the new one and the end of what is read are {offsets:?}");
        self.saved_frontier = self.frontier;
        mem::take(&mut self.key_queues.changed).into_iter()
    }

    pub fn wants(&self) -> Wants {
        let seeking = || self.key_queues.seeking.first().map(|&(from, _)| from);
        let unloaded = self.front().filter(|front| front.head.is_none()).map(|front| front.from);
        Wants { ahead: (self.fresh_bytes < LOW_WATER_BYTES).then_some(self.read_to), behind: unloaded.or_else(seeking) }
    }

    pub fn on_end(&mut self, end: Offset) {
        self.end = self.end.max(end);
    }

    /// Takes what was read ahead.
    pub fn on_read(&mut self, chunk: Chunk) {
        if (chunk.from..chunk.to).contains(&self.read_to) {
            for item in chunk.items.into_iter().filter(|item| item.offset >= self.read_to) {
                self.fresh_bytes += item.charge();
                self.fresh.push_back(item);
            }
            self.read_to = chunk.to;
            self.frontier = self.fresh.front().map_or(self.read_to, |next| next.offset);
        }
    }

    /// Lets go of every record in memory.
    pub fn unload(&mut self) {
        self.fresh = VecDeque::new();
        self.fresh_bytes = 0;
        self.read_to = self.frontier;
        self.key_queues.unload();
    }

    /// Looks for the next record, passing over those whose keys are busy. A new record needs room for a key queue.
    pub fn supply(&mut self, has_room: bool) -> Supply {
        if let Some(key_queue) = self.front() {
            return if key_queue.head.is_some() { Supply::Ready } else { Supply::Loading };
        }
        while let Some(id) = self.fresh.front().map(|next| self.id_of(next))
            && let Some(unread) = self.key_queues.get(id).map(|key_queue| key_queue.unread)
        {
            let item = self.pop_fresh().expect("it was just seen");
            self.key_queues.add_waiting(id);
            if unread.is_none() && !self.key_queues.append(id, &item) {
                self.key_queues.set_unread(id, Some(item.offset));
            }
        }
        match self.fresh.is_empty() {
            false if has_room => Supply::Ready,
            true if has_room && self.read_to < self.end => Supply::Loading,
            _ if self.key_queues.seeking.is_empty() => Supply::Empty,
            _ => Supply::Loading,
        }
    }

    /// Leases the next record, if it is at hand. Gives its key queue's id and the attempt's number with it.
    pub fn hand_out(&mut self, lease: Lease, now: Instant, has_room: bool) -> Option<(KeyQueueId, u32, Item)> {
        if self.supply(has_room) != Supply::Ready {
            return None;
        }
        let (id, mut key_queue) = match self.key_queues.ready.first() {
            Some(&(_, id)) => (id, self.key_queues.remove(id)),
            None => {
                let item = self.pop_fresh()?;
                let id = self.id_of(&item);
                let from = item.offset;
                (id, KeyQueue { head: Some(item), unread: None, ..KeyQueue::new(id, from, 0, Status::Ready) })
            }
        };
        // The record is not kept: most are never needed again, and the log has the rest.
        let item = key_queue.head.take().expect("the supply is ready");
        let attempt = key_queue.attempts.saturating_add(1);
        key_queue.attempts = attempt;
        key_queue.status = Status::Leased(lease, now + lease.length);
        self.key_queues.insert(id, key_queue);
        Some((id, attempt, item))
    }

    /// Applies a worker's ack, nack or extension, and says whether the worker held the lease.
    pub fn settle(&mut self, id: KeyQueueId, offset: Offset, nonce: u64, verdict: Verdict, terms: Terms) -> bool {
        let Some(&KeyQueue { from, status: Status::Leased(lease, until), .. }) = self.key_queues.get(id) else {
            return false;
        };
        if (from, lease.nonce) != (offset, nonce) || until <= terms.now {
            return false;
        }
        match verdict {
            Verdict::Ack => self.finish(id),
            Verdict::Nack(delay) => self.fail(id, delay, terms),
            Verdict::Reject => {
                self.key_queues.change(id, |key_queue| key_queue.is_rejected = true);
                self.fail(id, None, terms);
            }
            Verdict::Extend(length) => {
                self.set_status(id, Status::Leased(Lease { length, ..lease }, terms.now + length));
            }
        }
        true
    }

    pub fn is_finished(&self, id: KeyQueueId, offset: Offset) -> bool {
        offset < self.frontier && self.key_queues.get(id).is_none_or(|key_queue| offset < key_queue.from)
    }

    /// Puts back the records of leases that nobody was told of, with no attempt counted (R11). Says how many.
    pub fn abandon(&mut self, is_abandoned: impl Fn(TakeTry) -> bool) -> usize {
        let leases = self.lease_count();
        for id in self.leased_to(is_abandoned) {
            self.key_queues.change(id, |key_queue| {
                key_queue.attempts = key_queue.attempts.saturating_sub(1);
                key_queue.status = Status::Ready;
            });
        }
        leases - self.lease_count()
    }

    /// Ends leases now, as if they had run out.
    pub fn revoke(&mut self, is_revoked: impl Fn(TakeTry) -> bool, terms: Terms) {
        self.leased_to(is_revoked).into_iter().for_each(|id| self.fail(id, None, terms));
    }

    /// Ends the leases and delays that have run out.
    pub fn on_timer(&mut self, terms: Terms) {
        while let Some(&(_, id)) = self.key_queues.timers.first().filter(|&&(due, _)| due <= terms.now) {
            let was_delayed = self.key_queues.get(id).is_some_and(|it| matches!(it.status, Status::Delayed(_)));
            self.fail(id, was_delayed.then_some(Duration::ZERO), terms);
        }
    }

    /// How many records have been given up on without a dead letter since this was last asked.
    pub fn take_dropped(&mut self) -> u64 {
        mem::take(&mut self.dropped)
    }

    /// A dying record has reached the dead-letter topic, or else is to be tried again at `retry`.
    pub fn on_dead_letter(&mut self, id: KeyQueueId, offset: Offset, retry: Option<Instant>) {
        if self.key_queues.dying.contains(&(offset, id)) {
            match retry {
                Some(retry) => self.set_status(id, Status::Delayed(retry)),
                None => self.finish(id),
            }
        }
    }

    /// The key queue that is served next. Whatever comes again goes before what is new, even if it must be read first.
    fn front(&self) -> Option<&KeyQueue> {
        self.key_queues.ready.first().and_then(|&(_, id)| self.key_queues.get(id))
    }

    fn id_of(&self, item: &Item) -> KeyQueueId {
        KeyQueueId::new(item.offset, item.key.filter(|_| self.is_ordered))
    }

    fn pop_fresh(&mut self) -> Option<Item> {
        let item = self.fresh.pop_front()?;
        self.fresh_bytes -= item.charge();
        self.frontier = self.fresh.front().map_or(self.read_to, |next| next.offset);
        Some(item)
    }

    fn leased_to(&self, is_wanted: impl Fn(TakeTry) -> bool) -> Vec<KeyQueueId> {
        let leased = self.key_queues.iter().filter(|(_, it)| it.lease().is_some_and(|lease| is_wanted(lease.take)));
        leased.map(|(id, _)| id).collect()
    }

    fn fail(&mut self, id: KeyQueueId, delay: Option<Duration>, terms: Terms) {
        self.key_queues.change(id, |key_queue| terms.fail(key_queue, delay));
        while let Some(&(_, id)) = self.key_queues.dying.first().filter(|_| terms.drops_dead) {
            self.finish(id);
            self.dropped += 1;
        }
    }

    fn set_status(&mut self, id: KeyQueueId, status: Status) {
        self.key_queues.change(id, |key_queue| key_queue.status = status);
    }

    fn finish(&mut self, id: KeyQueueId) {
        let key_queue = self.key_queues.remove(id);
        let lost = if self.is_compacted && !key_queue.was_trimmed { 0 } else { key_queue.waiting };
        match key_queue.advanced(self.frontier) {
            Some(key_queue) => self.key_queues.insert(id, key_queue),
            // The log has no more of this key queue, so any that still wait have been deleted.
            None => self.skipped += lost,
        }
    }
}

/// Whether `take` is the try `last` or an earlier one, and so is given up with it.
pub(super) fn ends(last: TakeTry, take: TakeTry) -> bool {
    take.id == last.id && take.number <= last.number
}
