//! The memory that a range's groups take.
//!
//! A group is open while it is in use, and for a little while after. It is then packed, and takes about a tenth as
//! much. Invariant: only a group that is at rest is packed, so packing loses nothing.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
};

use rangelog_protocol::{ErrorKind, Result, units::format_size};
use tokio::time::Instant;

use super::{
    context::MAX_RANGE_BYTES,
    kind::{Kind, Kinds},
};
use crate::{
    coordinator::changelog::Tables,
    table::{PackedTable, Table},
};

/// With this many groups in use, new groups are refused.
const MAX_GROUPS_IN_USE: usize = 4096;
/// With this much packed, new groups are refused. The rest of the range's memory is left for those that exist.
const MAX_PACKED_BYTES: usize = MAX_RANGE_BYTES / 2;
/// The groups at rest that stay open. A client that commits without joining would otherwise unpack its group each time.
const MAX_RESTING: usize = 256;
/// What a group is charged beyond its name and its table.
const OPEN_OVERHEAD: usize = 2048;
const PACKED_OVERHEAD: usize = 128;

/// An open group.
#[derive(Default)]
pub(super) struct Entry {
    pub table: Table,
    pub state: State,
    pub wake_at: Option<Instant>,
}

/// The number of a group's kind, and its state. A group that has just been opened has none, and is dropped unless it
/// is given some.
pub(super) type State = Option<(u8, Box<dyn Kind>)>;

impl Entry {
    fn is_at_rest(&self) -> bool {
        self.state.as_ref().is_some_and(|(_, state)| state.is_at_rest())
    }
}

enum Slot {
    Open { entry: Box<Entry>, is_queued: bool },
    Packed(PackedTable),
}

impl Slot {
    fn open(table: Table) -> Self {
        Self::Open { entry: Box::new(Entry { table, ..Entry::default() }), is_queued: false }
    }

    fn table(&self) -> Cow<'_, Table> {
        match self {
            Self::Open { entry, .. } => Cow::Borrowed(&entry.table),
            Self::Packed(packed) => Cow::Owned(packed.unpack()),
        }
    }

    fn charge(&self, name: &str) -> usize {
        match self {
            Self::Open { entry, .. } => OPEN_OVERHEAD + name.len() + entry.table.bytes(),
            Self::Packed(packed) => PACKED_OVERHEAD + name.len() + packed.bytes(),
        }
    }
}

#[derive(Default)]
struct Totals {
    open: usize,
    open_bytes: usize,
    packed_bytes: usize,
}

impl Totals {
    fn count(&mut self, name: &str, slot: &Slot, by: isize) {
        let bytes = match slot {
            Slot::Open { .. } => {
                self.open = self.open.strict_add_signed(by);
                &mut self.open_bytes
            }
            Slot::Packed(_) => &mut self.packed_bytes,
        };
        *bytes = bytes.strict_add_signed(by * slot.charge(name).cast_signed());
    }
}

#[derive(Default)]
pub(in crate::coordinator) struct Slots {
    slots: BTreeMap<Arc<str>, Slot>,
    /// The groups to be packed, in the order in which they came to rest. Some may be in use again, or gone.
    resting: VecDeque<Arc<str>>,
    totals: Totals,
    logged_bytes: usize,
}

impl Slots {
    /// Adds a group that was read from the log. One that is not at rest must be given its state next.
    pub fn insert(&mut self, name: Arc<str>, table: Table, is_at_rest: bool) {
        self.logged_bytes += logged_bytes(&name, &table);
        let slot = if is_at_rest { Slot::Packed(table.pack()) } else { Slot::open(table) };
        self.totals.count(&name, &slot, 1);
        self.slots.insert(name, slot);
    }

    /// Opens a group, or a blank one, for `edit`, which is also told what all the others are charged.
    pub(super) fn edit<T>(&mut self, name: &Arc<str>, edit: impl FnOnce(&mut Entry, usize) -> T) -> T {
        let slot = self.slots.entry(name.clone()).and_modify(|slot| self.totals.count(name, slot, -1));
        let slot = slot.or_insert_with(|| Slot::open(Table::default()));
        if let Slot::Packed(packed) = slot {
            *slot = Slot::open(packed.unpack());
        }
        let Slot::Open { entry, is_queued } = slot else { unreachable!("it has just been opened") };

        self.logged_bytes -= logged_bytes(name, &entry.table);
        let outcome = edit(entry, self.totals.open_bytes + self.totals.packed_bytes);
        self.logged_bytes += logged_bytes(name, &entry.table);

        if entry.state.is_none() {
            self.slots.remove(name);
            return outcome;
        }
        if entry.is_at_rest() && !*is_queued {
            *is_queued = true;
            self.resting.push_back(name.clone());
        }
        self.totals.count(name, slot, 1);
        if self.resting.len() > MAX_RESTING {
            self.pack_oldest();
        }
        outcome
    }

    pub fn inspect<T>(&self, kinds: &dyn Kinds, name: &str, look: impl FnOnce(&Table, &dyn Kind) -> T) -> Option<T> {
        match self.slots.get(name)? {
            Slot::Open { entry, .. } => Some(look(&entry.table, &*entry.state.as_ref()?.1)),
            Slot::Packed(packed) => {
                let table = packed.unpack();
                let state = kinds.at_rest(&table).expect("only a group at rest is packed");
                Some(look(&table, &*state))
            }
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.slots.contains_key(name)
    }

    pub fn is_open(&self, name: &str) -> bool {
        matches!(self.slots.get(name), Some(Slot::Open { .. }))
    }

    pub fn names_after<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Arc<str>> + use<'a> {
        self.slots.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(name, _)| name)
    }

    /// About what a checkpoint takes.
    pub fn logged_bytes(&self) -> usize {
        self.logged_bytes
    }

    /// Whether there may be a new group.
    pub fn check_room_for(&self, name: &str) -> Result<()> {
        let others = if self.totals.open >= MAX_GROUPS_IN_USE + self.resting.len() {
            format!("{MAX_GROUPS_IN_USE} others that are queues or have members")
        } else if self.totals.packed_bytes >= MAX_PACKED_BYTES {
            format!("{} of idle ones", format_size(MAX_PACKED_BYTES as u64))
        } else {
            return Ok(());
        };
        Err(ErrorKind::Conflict.error(format!("group {name:?} would be stored with {others}; delete unused groups")))
    }

    fn pack_oldest(&mut self) {
        let Some(name) = self.resting.pop_front() else { return };
        let Some(slot) = self.slots.get_mut(&name) else { return };
        let Slot::Open { entry, is_queued } = slot else { return };
        *is_queued = false;
        if entry.is_at_rest() {
            assert!(entry.wake_at.is_none(), "group {name:?} is at rest, and has a timer");
            let packed = Slot::Packed(entry.table.pack());
            self.totals.count(&name, slot, -1);
            self.totals.count(&name, &packed, 1);
            *slot = packed;
        }
    }
}

impl Tables for Slots {
    fn table(&self, name: &str) -> Option<Cow<'_, Table>> {
        self.slots.get(name).map(Slot::table)
    }

    fn tables_from(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, Cow<'_, Table>)> {
        self.slots.range::<str, _>((Bound::Included(name), Bound::Unbounded)).map(|(name, slot)| (name, slot.table()))
    }
}

fn logged_bytes(name: &str, table: &Table) -> usize {
    if table.bytes() == 0 { 0 } else { name.len() + table.logged_bytes() }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::{Offset, TopicId};

    use super::*;
    use crate::{coordinator::HOMES, native::Native};

    fn console_consumer(number: u32) -> Arc<str> {
        format!("console-consumer-{number:036}").into()
    }

    fn commit(slots: &mut Slots, name: &Arc<str>, ranges: u32) {
        slots.edit(name, |entry, _| {
            entry.table.set_kind(Native::number());
            (0..ranges).for_each(|range| entry.table.set_position(TopicId(1), range, Offset(1 << 30)));
            entry.table.take_changes();
            entry.state = Some((Native::number(), Box::new(Native::default())));
        });
    }

    #[test]
    fn a_million_idle_groups_of_64_positions_each_are_within_the_limit() {
        const SAMPLE: u32 = 100;
        let mut slots = Slots::default();
        (0..SAMPLE + MAX_RESTING as u32).for_each(|number| commit(&mut slots, &console_consumer(number), 64));
        assert_eq!(slots.totals.open, MAX_RESTING);
        let each = slots.totals.packed_bytes / SAMPLE as usize;
        assert!(each * 1_000_000 / (HOMES as usize) < MAX_PACKED_BYTES, "each takes {each} bytes");
    }

    #[test]
    fn new_groups_are_refused_once_idle_ones_fill_their_memory_and_deleting_them_frees_it_all() {
        let mut slots = Slots::default();
        let mut large = Table::default();
        large.put(b"key", vec![0; MAX_PACKED_BYTES / 8]);
        large.take_changes();
        for number in 0..8 {
            assert_eq!(slots.check_room_for("new"), Ok(()));
            slots.insert(console_consumer(number), large.clone(), true);
        }
        assert_eq!(slots.check_room_for("new").map_err(|error| error.kind()), Err(ErrorKind::Conflict));

        (0..8).for_each(|number| slots.edit(&console_consumer(number), |entry, _| entry.table.clear()));
        let Totals { open, open_bytes, packed_bytes } = slots.totals;
        assert_eq!([open, open_bytes, packed_bytes, slots.logged_bytes], [0; 4]);
    }
}
