//! Passes over the records of a range queue that have been deleted from the log, and counts them.

use std::mem;

use rangelog_protocol::Offset;

use super::{KeyQueueId, RangeQueue, Status};

impl RangeQueue {
    /// The log now begins at `start`. A record that is with a worker, or dying, is not lost until that has failed.
    pub fn on_start(&mut self, start: Offset) {
        if start > self.frontier {
            // Offsets that were never read may have been gaps, but that can no longer be found out.
            self.skipped += start.0.saturating_sub(self.read_to.0);
            while self.fresh.front().is_some_and(|next| next.offset < start) {
                self.pop_fresh();
                self.skipped += 1;
            }
            self.read_to = self.read_to.max(start);
            self.frontier = self.fresh.front().map_or(self.read_to, |next| next.offset);
        }
        let behind = self.key_queues.all.iter().take_while(|&&(from, _)| from < start);
        for id in Vec::from_iter(behind.map(|&(_, id)| id)) {
            if self.key_queues.get(id).is_some_and(|it| it.lease().is_none() && it.status != Status::Dying) {
                self.key_queues.change(id, |key_queue| {
                    key_queue.unload();
                    key_queue.was_trimmed = true;
                    key_queue.unread = key_queue.unread.map(|unread| unread.max(start));
                });
                self.lose(id);
            }
        }
    }

    /// Says whether compaction may have removed records from the log.
    pub fn set_compacted(&mut self, is_compacted: bool) {
        self.is_compacted = is_compacted;
    }

    /// A dying record was no longer there to be copied.
    pub fn on_dead_letter_lost(&mut self, id: KeyQueueId, offset: Offset) {
        if self.key_queues.dying.contains(&(offset, id)) {
            self.lose(id);
        }
    }

    /// How many records have been passed over since this was last asked.
    pub fn take_skipped(&mut self) -> u64 {
        mem::take(&mut self.skipped)
    }

    /// How many records are lost when the range is removed, once the range queue has been told that it starts at its
    /// end.
    pub fn into_skipped(self) -> u64 {
        let in_key_queues = self.key_queues.iter().map(|(_, it)| u64::from(it.status != Status::Seeking) + it.waiting);
        self.skipped + in_key_queues.sum::<u64>()
    }

    /// Finishes with a key queue's first record, which is gone.
    pub(super) fn lose(&mut self, id: KeyQueueId) {
        self.skipped += u64::from(self.key_queues.get(id).is_some_and(|it| it.status != Status::Seeking));
        self.finish(id);
    }
}
