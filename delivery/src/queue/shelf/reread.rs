//! Fills a shelf's lines from a part of the log that is read again. One read serves every line that has reached it.

use std::collections::BTreeSet;

use rangelog_protocol::Offset;

use super::{Chunk, Item, Shelf, Slot, Status};

impl Shelf {
    /// Takes what was read behind the frontier.
    pub fn on_reread(&mut self, Chunk { from, to, items }: Chunk) {
        let to = to.min(self.frontier);
        let items = &items[..items.partition_point(|item| item.offset < to)];
        if from < to {
            self.load_heads(from, to, items);
            self.extend_lines(from, to, items);
        }
    }

    fn load_heads(&mut self, from: Offset, to: Offset, items: &[Item]) {
        let least = Slot::Record(Offset(0));
        for (offset, slot) in Vec::from_iter(self.lines.ready.range((from, least)..(to, least)).copied()) {
            if self.lines.get(slot).is_some_and(|line| line.head.is_some()) {
                continue;
            }
            let is_front = self.lines.ready.first() == Some(&(offset, slot));
            match items.binary_search_by_key(&offset, |item| item.offset).map(|at| &items[at]) {
                Ok(item) if is_front || self.lines.has_room_for(item) => {
                    self.lines.change(slot, |line| line.head = Some(item.clone()));
                }
                Ok(_) => {}
                Err(_) => self.lose(slot),
            }
        }
    }

    fn extend_lines(&mut self, from: Offset, to: Offset, items: &[Item]) {
        let has_reached = |unread: Option<Offset>, at: Offset| unread.is_some_and(|it| (from..=at).contains(&it));
        let mut full = BTreeSet::new();
        for item in items {
            let slot = self.slot_of(item);
            let Some(line) = self.lines.get(slot).filter(|line| has_reached(line.unread, item.offset)) else {
                continue;
            };
            if line.status == Status::Seeking {
                let head = self.lines.has_room_for(item).then(|| item.clone());
                self.lines.change(slot, |line| {
                    line.from = item.offset;
                    line.status = Status::Ready;
                    line.head = head;
                    line.waiting = line.waiting.saturating_sub(1);
                });
            } else if full.contains(&slot) {
                continue;
            } else if !self.lines.append(slot, item) {
                self.lines.set_unread(slot, Some(item.offset));
                full.insert(slot);
                continue;
            }
            self.lines.set_unread(slot, Some(item.offset + 1));
        }

        let through = self.lines.keyed().filter(|(slot, line)| has_reached(line.unread, to) && !full.contains(slot));
        for (slot, status) in Vec::from_iter(through.map(|(slot, line)| (slot, line.status))) {
            self.lines.set_unread(slot, (to < self.frontier).then_some(to));
            if status == Status::Seeking {
                self.finish(slot);
            }
        }
    }
}
