//! The shelves of one topic, and which of them may be served.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_protocol::{Offset, elastic::Lineage};

use crate::queue::shelf::Shelf;

#[derive(Default)]
pub(super) struct Shelves {
    pub by_range: BTreeMap<u32, Shelf>,
    /// The ranges that may be served, in order.
    pub open: Vec<u32>,
    /// The range that is served first.
    pub turn: u32,
    /// How many ranges the topic had had when it was last looked at, and their lineage.
    pub seen: (u32, Option<Arc<Lineage>>),
}

impl Shelves {
    /// An ordered queue finishes with a range's parents before it starts on the range, or a key could be with two workers.
    pub fn reopen(&mut self) {
        let is_finished = |range| self.is_finished(range);
        self.open = match &self.seen.1 {
            Some(lineage) if self.by_range.values().any(Shelf::is_ordered) => {
                lineage.ready(|range, _| is_finished(range))
            }
            _ => self.by_range.keys().copied().filter(|&range| !is_finished(range)).collect(),
        };
    }

    pub fn is_finished(&self, range: u32) -> bool {
        let kin = self.seen.1.as_ref().and_then(|lineage| lineage.get(range));
        kin.zip(self.by_range.get(&range)).is_some_and(|(kin, shelf)| {
            kin.end.is_some_and(|end| shelf.floor() >= end) || kin.is_drained && shelf.line_count() == 0
        })
    }
}

/// Where a sealed range ended. Its children remember that after it has been removed.
pub(super) fn end_in(lineage: &Lineage, range: u32) -> Option<Offset> {
    let mut parents = lineage.iter().flat_map(|(_, kin)| &kin.parents);
    parents.find(|parent| parent.number == range).map(|parent| parent.end)
}
