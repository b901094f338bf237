//! A range's lines, with the orders in which they are needed.
//!
//! Invariant: a line is changed only between [`Lines::remove`] and [`Lines::insert`], which keep the orders true.

use std::collections::{BTreeMap, BTreeSet};

use rangelog_protocol::Offset;
use tokio::time::Instant;

use super::{Item, Line, Slot, Status};

/// No line keeps more than this fraction of a shelf's cache, so a stuck key leaves room for the others.
const LINES_THAT_FILL_THE_CACHE: usize = 16;

pub(super) type ByOffset = BTreeSet<(Offset, Slot)>;

#[derive(Default)]
pub(super) struct Lines {
    by_slot: BTreeMap<Slot, Line>,
    pub all: ByOffset,
    pub ready: ByOffset,
    pub seeking: ByOffset,
    pub dying: ByOffset,
    pub timers: BTreeSet<(Instant, Slot)>,
    pub leases: usize,
    /// What the records that lines keep in memory are charged.
    pub bytes: usize,
    pub cache_bytes: usize,
    /// The lines that may differ from their rows.
    pub changed: BTreeSet<Slot>,
}

impl Lines {
    pub fn get(&self, slot: Slot) -> Option<&Line> {
        self.by_slot.get(&slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Line)> {
        self.by_slot.iter().map(|(&slot, line)| (slot, line))
    }

    pub fn keyed(&self) -> impl Iterator<Item = (Slot, &Line)> {
        self.by_slot.range(Slot::Key(0)..).map(|(&slot, line)| (slot, line))
    }

    pub fn insert(&mut self, slot: Slot, line: Line) {
        self.all.insert((line.from, slot));
        self.order_of(line.status).map(|order| order.insert((line.from, slot)));
        self.timers.extend(line.due().map(|due| (due, slot)));
        self.leases += usize::from(line.lease().is_some());
        self.bytes += line.bytes();
        self.changed.insert(slot);
        assert!(self.by_slot.insert(slot, line).is_none(), "{slot:?} has two lines");
    }

    pub fn remove(&mut self, slot: Slot) -> Line {
        let line = self.by_slot.remove(&slot).expect("only a line that was just seen is removed");
        self.all.remove(&(line.from, slot));
        self.order_of(line.status).map(|order| order.remove(&(line.from, slot)));
        line.due().map(|due| self.timers.remove(&(due, slot)));
        self.leases -= usize::from(line.lease().is_some());
        self.bytes -= line.bytes();
        self.changed.insert(slot);
        line
    }

    pub fn change(&mut self, slot: Slot, change: impl FnOnce(&mut Line)) {
        let mut line = self.remove(slot);
        change(&mut line);
        self.insert(slot, line);
    }

    pub fn has_room_for(&self, item: &Item) -> bool {
        self.bytes + item.charge() <= self.cache_bytes
    }

    /// Keeps a record at the end of its line, and says whether there was room. No order or row depends on this.
    pub fn append(&mut self, slot: Slot, item: &Item) -> bool {
        let (has_room, share) = (self.has_room_for(item), self.cache_bytes / LINES_THAT_FILL_THE_CACHE);
        let Some(line) = self.by_slot.get_mut(&slot).filter(|line| has_room && line.rest_bytes < share) else {
            return false;
        };
        line.rest.push_back(item.clone());
        line.rest_bytes += item.charge();
        self.bytes += item.charge();
        true
    }

    /// Counts a record that has joined the end of its line.
    pub fn add_waiting(&mut self, slot: Slot) {
        self.by_slot.entry(slot).and_modify(|line| line.waiting += 1);
        self.changed.insert(slot);
    }

    /// No order or row depends on this.
    pub fn set_unread(&mut self, slot: Slot, unread: Option<Offset>) {
        self.by_slot.entry(slot).and_modify(|line| line.unread = unread);
    }

    pub fn unload(&mut self) {
        self.by_slot.values_mut().for_each(Line::unload);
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
