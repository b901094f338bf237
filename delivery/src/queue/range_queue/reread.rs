//! Fills a range queue's key queues from a part of the log that is read again. One read serves every key queue that has
//! reached it.

use std::collections::BTreeSet;

use rangelog_protocol::Offset;

use super::{Chunk, Item, KeyQueueId, RangeQueue, Status};

impl RangeQueue {
    /// Takes what was read behind the frontier.
    pub fn on_reread(&mut self, Chunk { from, to, items }: Chunk) {
        let to = to.min(self.frontier);
        let items = &items[..items.partition_point(|item| item.offset < to)];
        if from < to {
            self.load_heads(from, to, items);
            self.extend_key_queues(from, to, items);
        }
    }

    fn load_heads(&mut self, from: Offset, to: Offset, items: &[Item]) {
        let least = KeyQueueId::Record(Offset(0));
        for (offset, id) in Vec::from_iter(self.key_queues.ready.range((from, least)..(to, least)).copied()) {
            if self.key_queues.get(id).is_some_and(|key_queue| key_queue.head.is_some()) {
                continue;
            }
            let is_front = self.key_queues.ready.first() == Some(&(offset, id));
            match items.binary_search_by_key(&offset, |item| item.offset).map(|at| &items[at]) {
                Ok(item) if is_front || self.key_queues.has_room_for(item) => {
                    self.key_queues.change(id, |key_queue| key_queue.head = Some(item.clone()));
                }
                Ok(_) => {}
                Err(_) if self.is_compacted => self.finish(id),
                Err(_) => self.lose(id),
            }
        }
    }

    fn extend_key_queues(&mut self, from: Offset, to: Offset, items: &[Item]) {
        let has_reached = |unread: Option<Offset>, at: Offset| unread.is_some_and(|it| (from..=at).contains(&it));
        let mut full = BTreeSet::new();
        for item in items {
            let id = self.id_of(item);
            let Some(key_queue) = self.key_queues.get(id).filter(|it| has_reached(it.unread, item.offset)) else {
                continue;
            };
            if key_queue.status == Status::Seeking {
                let head = self.key_queues.has_room_for(item).then(|| item.clone());
                self.key_queues.change(id, |key_queue| {
                    key_queue.from = item.offset;
                    key_queue.status = Status::Ready;
                    key_queue.head = head;
                    key_queue.waiting = key_queue.waiting.saturating_sub(1);
                });
            } else if full.contains(&id) {
                continue;
            } else if !self.key_queues.append(id, item) {
                self.key_queues.set_unread(id, Some(item.offset));
                full.insert(id);
                continue;
            }
            self.key_queues.set_unread(id, Some(item.offset + 1));
        }

        let through = self.key_queues.keyed().filter(|(id, it)| has_reached(it.unread, to) && !full.contains(id));
        for (id, status) in Vec::from_iter(through.map(|(id, key_queue)| (id, key_queue.status))) {
            self.key_queues.set_unread(id, (to < self.frontier).then_some(to));
            if status == Status::Seeking {
                self.finish(id);
            }
        }
    }
}
