//! A topic's ranges, by the numbers that clients know them by.

use std::ops::Index;

use rangelog_peer::RangeId;

/// A topic's ranges. A partitioned topic has every number from 0, but retention and recovery leave gaps in an elastic
/// one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges {
    pub(super) listed: Vec<(u32, RangeId)>,
    pub(super) made: u32,
}

impl Ranges {
    /// The range with this number.
    pub fn get(&self, number: u32) -> Option<RangeId> {
        let in_place = self.listed.get(number as usize).filter(|(found, _)| *found == number);
        let sought =
            || self.listed.binary_search_by_key(&number, |&(number, _)| number).ok().map(|at| &self.listed[at]);
        in_place.or_else(sought).map(|&(_, id)| id)
    }

    /// How many ranges the topic may ever have had, which is also the number of the next.
    pub fn made(&self) -> u32 {
        self.made
    }

    /// Each number with its range, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, RangeId)> {
        self.listed.iter().copied()
    }

    /// The numbers, in order.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = u32> {
        self.iter().map(|(number, _)| number)
    }

    /// The ranges, in the order of their numbers.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = RangeId> {
        self.iter().map(|(_, id)| id)
    }
}

impl Index<u32> for Ranges {
    type Output = RangeId;

    fn index(&self, number: u32) -> &RangeId {
        let position = self.listed.binary_search_by_key(&number, |&(number, _)| number);
        &self.listed[position.expect("the topic has the range")].1
    }
}
