//! Decides what a coordinator writes: the rows that have changed, and from time to time all of them.
//!
//! A checkpoint is a sweep that writes every row again, a chunk in each flush, among the ordinary changes. Once it is
//! through, every row has been written since the sweep began, so nothing before that offset is needed. It has no
//! markers, and one that is cut short does no harm: replaying from any earlier offset gives the same tables.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message;

use super::record::{GroupChanges, Row};
use crate::table::{PackedTable, Table};

/// What a sweep adds to one flush, and so what it adds to a commit's wait.
const SWEEP_CHUNK_BYTES: usize = 256 << 10;
/// A record takes no further group once it is this large. One group's changes are never divided.
const RECORD_BYTES: usize = 4 << 20;
/// A replay packs the tables that it has changed once there are this many. It is more than are in use at once.
const REPLAY_OPEN_TABLES: usize = 8192;

/// The tables of a range's groups, by name.
pub(super) trait Tables {
    fn table(&self, name: &str) -> Option<Cow<'_, Table>>;
    fn tables_from(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, Cow<'_, Table>)>;
}

#[derive(Default)]
pub(super) struct DirtyRows {
    /// The keys to write, by group, each with whether the log may have a row for it.
    unwritten: BTreeMap<Arc<str>, BTreeMap<Bytes, bool>>,
    /// The last group and key that the sweep has taken, while there is one.
    sweep: Option<(Arc<str>, Bytes)>,
}

impl DirtyRows {
    pub fn note(&mut self, name: &Arc<str>, changes: Vec<(Bytes, bool)>) {
        if !changes.is_empty() {
            let keys = self.unwritten.entry(name.clone()).or_default();
            changes.into_iter().for_each(|(key, existed)| _ = keys.entry(key).or_insert(existed));
        }
    }

    pub fn begin_sweep(&mut self) {
        self.sweep = Some(Default::default());
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    pub fn has_work(&self) -> bool {
        self.is_sweeping() || !self.unwritten.is_empty()
    }

    /// The records of the next flush. A row that came and went since the last is in none.
    pub fn cut(&mut self, tables: &impl Tables) -> Vec<Vec<GroupChanges>> {
        self.advance_sweep(tables);
        let mut records = Vec::new();
        let mut room = 0;
        for (name, keys) in std::mem::take(&mut self.unwritten) {
            let table = tables.table(&name);
            let rows = keys.into_iter().filter_map(|(key, is_logged)| {
                let value = table.as_ref().and_then(|table| table.row(&key)).cloned();
                (is_logged || value.is_some()).then_some(Row { key, value })
            });
            let group = GroupChanges { name: name.to_string(), rows: rows.collect() };
            if group.rows.is_empty() {
                continue;
            }
            if room == 0 {
                records.push(Vec::new());
                room = RECORD_BYTES;
            }
            room = room.saturating_sub(group.encoded_len());
            records.last_mut().expect("one was just begun").push(group);
        }
        records
    }

    fn advance_sweep(&mut self, tables: &impl Tables) {
        let Some((last_group, last_key)) = self.sweep.take() else { return };
        let mut taken = 0;
        for (name, table) in tables.tables_from(&last_group) {
            for (key, bytes) in table.keys_after(if *name == last_group { &last_key } else { &[] }) {
                self.unwritten.entry(name.clone()).or_default().insert(key.clone(), true);
                taken += bytes;
                if taken >= SWEEP_CHUNK_BYTES {
                    self.sweep = Some((name.clone(), key.clone()));
                    return;
                }
            }
        }
    }
}

/// The tables that are being rebuilt from the log. Each is in one of the two maps.
#[derive(Default)]
pub(super) struct Replay {
    open: BTreeMap<Arc<str>, Table>,
    packed: BTreeMap<Arc<str>, PackedTable>,
}

impl Replay {
    pub fn apply(&mut self, changes: Vec<GroupChanges>) {
        for GroupChanges { name, rows } in changes {
            let unpack = |name: &Arc<str>| self.packed.remove(name).map(|it| it.unpack()).unwrap_or_default();
            let table = self.open.entry(name.into()).or_insert_with_key(unpack);
            rows.into_iter().for_each(|row| table.write(&row.key, row.value));
            table.take_changes();
            if self.open.len() >= REPLAY_OPEN_TABLES {
                self.pack();
            }
        }
    }

    pub fn finish(mut self) -> BTreeMap<Arc<str>, PackedTable> {
        self.pack();
        self.packed
    }

    fn pack(&mut self) {
        let tables = std::mem::take(&mut self.open).into_iter().filter(|(_, table)| table.bytes() > 0);
        self.packed.extend(tables.map(|(name, table)| (name, table.pack())));
    }
}
