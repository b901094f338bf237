//! A reader's way through a lineage: parents first, and then their children.
//!
//! Invariant: the spans of a frontier's ranges cover every hash once. All their ancestors have been read, and none of
//! their descendants. So it is as small as the topic once was, however long the history before or after it.

use std::collections::BTreeMap;

use super::{Lineage, Parent};
use crate::{ErrorKind, Offset, Result};

/// The ranges that a reader is in, each with the next offset to read.
pub type Frontier = BTreeMap<u32, Offset>;

impl Lineage {
    /// The frontier before every record that is kept. `start` says where a range starts.
    pub fn beginning(&self, start: impl Fn(u32) -> Offset) -> Frontier {
        let is_gone = |parent: &&Parent| self.get(parent.number).is_none_or(|kin| kin.is_drained);
        let mut frontier = Frontier::new();
        for (number, kin) in self.iter().filter(|(_, kin)| !kin.is_drained) {
            match Vec::from_iter(kin.parents.iter().filter(is_gone)) {
                gone if gone.len() == kin.parents.len() => _ = frontier.insert(number, start(number)),
                gone => frontier.extend(gone.into_iter().map(|parent| (parent.number, parent.end))),
            }
        }
        frontier
    }

    /// Replaces the ranges that have been read to their ends with their children. Half of a merge stays until the other
    /// half is finished too. It fails if retention has removed a range that may have had unread records.
    pub fn advance(&self, frontier: &mut Frontier) -> Result<()> {
        let is_finished = |frontier: &Frontier, parent: &Parent| frontier.get(&parent.number) >= Some(&parent.end);
        for (number, kin) in self.iter().filter(|(_, kin)| !kin.parents.is_empty()) {
            if kin.parents.iter().all(|parent| is_finished(frontier, parent)) {
                kin.parents.iter().for_each(|parent| _ = frontier.remove(&parent.number));
                frontier.insert(number, Offset(0));
                // The other child of a split may have been forgotten, and is then reported as missed below.
                if let ([_], Some(other)) = (&kin.parents[..], kin.span.other_half()) {
                    frontier.insert(if other < kin.span { number - 1 } else { number + 1 }, Offset(0));
                }
            }
        }
        let parents = || self.iter().flat_map(|(_, kin)| &kin.parents);
        let is_missed = |number: &&u32| {
            self.has_forgotten(**number) && !parents().any(|it| it.number == **number && is_finished(frontier, it))
        };
        frontier.keys().find(is_missed).map_or(Ok(()), |number| {
            let why = format!("range {number} has been removed before it was read to its end; read from the start");
            Err(ErrorKind::OffsetOutOfRange.error(why))
        })
    }

    /// Whether a reader at `next` may find another record in a range.
    pub fn has_more(&self, number: u32, next: Offset) -> bool {
        self.get(number).is_some_and(|kin| kin.end.is_none_or(|end| next < end))
    }

    /// The positions of `frontier`, and with them the end of every range that it has finished.
    pub fn positions(&self, frontier: &Frontier) -> Frontier {
        let ancestors = self.ancestors(frontier.keys().copied()).into_iter();
        let finished = ancestors.filter_map(|number| Some((number, self.get(number)?.end?)));
        let within = frontier.iter().map(|(&number, &next)| (number, next)).filter(|it| self.get(it.0).is_some());
        finished.chain(within).collect()
    }
}
