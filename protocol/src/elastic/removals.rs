//! The ranges that retention has removed from an elastic topic, for the groups that had not finished them.
//!
//! A group may be idle while any number of ranges come and go. It keeps the [`Removals::total`] of its last look, and
//! the difference is what has gone since.

use std::collections::VecDeque;

use super::Parent;
use crate::Offset;

/// The latest removed ranges that had records, and a count for all before them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Removals {
    /// The records of the ranges that are no longer listed.
    pub unlisted: u64,
    /// In the order of their removal.
    pub listed: VecDeque<Parent>,
}

impl Removals {
    /// How many ranges are listed.
    pub const MAX_LISTED: usize = 256;

    /// Adds a range that has just been removed.
    pub fn push(&mut self, range: Parent) {
        if range.end > Offset(0) {
            self.listed.push_back(range);
        }
        if self.listed.len() > Self::MAX_LISTED {
            self.unlisted += self.listed.pop_front().map_or(0, |oldest| oldest.end.0);
        }
    }

    /// The records that all the removed ranges ever had. It rises with each of them.
    pub fn total(&self) -> u64 {
        self.unlisted + self.listed.iter().map(|range| range.end.0).sum::<u64>()
    }

    /// The listed ranges that were removed after the total was `earlier`.
    pub fn since(&self, earlier: u64) -> impl Iterator<Item = Parent> {
        let mut total = self.unlisted;
        self.listed.iter().copied().filter(move |range| {
            total += range.end.0;
            total > earlier
        })
    }
}
