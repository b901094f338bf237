//! The ranges of an elastic topic, and which came from which.
//!
//! Invariants: the spans of the active ranges cover every hash exactly once. A range has a higher number than its
//! parents, and the two children of a split have consecutive ones. Records are deleted from a range only when its
//! ancestors have none left, and a range is forgotten only after its parents.

use std::collections::{BTreeMap, BTreeSet};

use super::{KeySpan, Kin, Parent, Removals};
use crate::{Error, ErrorKind, Offset, Result};

/// Every range of an elastic topic that has not been forgotten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    ranges: BTreeMap<u32, Kin>,
    /// The numbers of the active ranges, by their first hashes.
    active: BTreeMap<u32, u32>,
    next_number: u32,
    /// What went with the ranges that have been forgotten, from format level 2 on.
    pub removals: Removals,
}

impl FromIterator<(u32, Kin)> for Lineage {
    fn from_iter<I: IntoIterator<Item = (u32, Kin)>>(ranges: I) -> Self {
        let ranges = BTreeMap::from_iter(ranges);
        let active = ranges.iter().filter(|(_, kin)| kin.end.is_none());
        let next_number = ranges.last_key_value().map_or(0, |(number, _)| number + 1);
        let active = active.map(|(&number, kin)| (kin.span.first(), number)).collect();
        Self { active, ranges, next_number, removals: Removals::default() }
    }
}

impl Lineage {
    /// The lineage of a new topic with this many ranges.
    pub fn new(ranges: u32) -> Self {
        (0..).zip(KeySpan::cover(ranges).map(|span| Kin { span, ..Kin::default() })).collect()
    }

    /// The range with this number.
    pub fn get(&self, number: u32) -> Option<&Kin> {
        self.ranges.get(&number)
    }

    /// Every range by number, and so each after its ancestors.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u32, &Kin)> {
        self.ranges.iter().map(|(&number, kin)| (number, kin))
    }

    /// The ranges that take records, in the order of their spans.
    pub fn active(&self) -> impl ExactSizeIterator<Item = (u32, &Kin)> {
        self.active.values().map(|number| (*number, &self.ranges[number]))
    }

    /// The range that takes the keys with this hash.
    pub fn route(&self, hash: u32) -> u32 {
        *self.active.range(..=hash).next_back().expect("the active spans cover every hash").1
    }

    /// The number that the next range will get.
    pub fn next_number(&self) -> u32 {
        self.next_number
    }

    /// Skips the unused numbers below `next`. They count as forgotten ranges from now on.
    pub fn skip_to(&mut self, next: u32) {
        self.next_number = self.next_number.max(next);
    }

    /// Whether there may have been such a range, and retention or an accepted loss has removed it.
    pub fn has_forgotten(&self, number: u32) -> bool {
        number < self.next_number() && self.get(number).is_none()
    }

    /// Where a sealed range ended. That is still known for a while after it has been forgotten.
    pub fn end_of(&self, number: u32) -> Option<Offset> {
        if let Some(kin) = self.get(number) {
            return kin.end;
        }
        let mut named = self.removals.listed.iter().chain(self.ranges.values().flat_map(|kin| &kin.parents));
        named.find(|range| range.number == number).map(|range| range.end)
    }

    /// The ancestors of any of `ranges`, but for those that have been forgotten.
    pub fn ancestors(&self, ranges: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
        let mut found = BTreeSet::new();
        let mut unvisited = Vec::from_iter(ranges);
        while let Some(number) = unvisited.pop() {
            let parents = self.get(number).into_iter().flat_map(|kin| &kin.parents).map(|parent| parent.number);
            unvisited.extend(parents.filter(|&parent| self.get(parent).is_some() && found.insert(parent)));
        }
        found
    }

    /// The oldest ancestor that still has records, if any does.
    pub fn older_records(&self, number: u32) -> Option<u32> {
        let has_records = |kin: &Kin| !kin.is_drained && kin.end > Some(Offset(0));
        self.ancestors([number]).into_iter().find(|ancestor| has_records(&self.ranges[ancestor]))
    }

    /// The ranges that a reader may be in: it has finished all their ancestors, and not them. `is_finished` is asked
    /// only about sealed ranges.
    pub fn ready(&self, is_finished: impl Fn(u32, &Kin) -> bool) -> Vec<u32> {
        let mut unfinished = BTreeSet::new();
        let mut ready = Vec::new();
        for (number, kin) in self.iter() {
            let must_wait = kin.parents.iter().any(|parent| unfinished.contains(&parent.number));
            if must_wait || kin.end.is_none() || !is_finished(number, kin) {
                unfinished.insert(number);
                ready.extend((!must_wait).then_some(number));
            }
        }
        ready
    }

    /// Why a range cannot be split, if it cannot.
    pub fn check_split(&self, number: u32) -> Result<()> {
        let span = self.check_active(number)?.span;
        span.halves().map(drop).ok_or_else(|| {
            conflict(format!("range {number} spans only one hash, {:08x}, and cannot be halved", span.first()))
        })
    }

    /// The range that this one can be merged with, or why there is none.
    pub fn other_half(&self, number: u32) -> Result<u32> {
        let alone = || conflict(format!("range {number} spans every key, so it has no other half to merge with"));
        let wanted = self.check_active(number)?.span.other_half().ok_or_else(alone)?;
        match Vec::from_iter(self.active.range(wanted.first()..=wanted.last()).map(|(_, &part)| part))[..] {
            [other] => Ok(other),
            ref parts => Err(conflict(format!(
                "the other half of range {number} has split further, into ranges {}; merge those first",
                listed(parts)
            ))),
        }
    }

    /// Seals a range that [may be split](Lineage::check_split), or two that are halves of one span, and opens what
    /// follows. Gives the numbers of the children.
    pub fn succeed(&mut self, parents: &[Parent], is_by_hand: bool, now_ms: i64) -> std::ops::Range<u32> {
        let span = self.ranges[&parents[0].number].span;
        let spans = match parents {
            [_] => Vec::from(span.halves().expect("the split was checked")),
            _ => vec![span.whole().expect("the merge was checked")],
        };
        let children = self.next_number()..self.next_number() + spans.len() as u32;
        let mut shift = 0;
        for &Parent { number, end } in parents {
            let kin = self.ranges.get_mut(&number).expect("a parent was active");
            kin.end = Some(end);
            kin.sealed_at = now_ms;
            kin.children = children.clone().collect();
            shift = shift.max(kin.shift + end.0);
            self.active.remove(&kin.span.first());
        }
        for (number, span) in children.clone().zip(spans) {
            self.ranges.insert(number, Kin { span, parents: parents.to_vec(), shift, is_by_hand, ..Kin::default() });
            self.active.insert(span.first(), number);
        }
        self.next_number = children.end;
        children
    }

    /// Raises the shift of a range's new children to `least`.
    pub fn shift_children(&mut self, number: u32, least: u64) {
        for child in self.ranges[&number].children.clone() {
            self.ranges.entry(child).and_modify(|kin| kin.shift = kin.shift.max(least));
        }
    }

    /// Notes that retention has reached a range, which drains its ancestors, and the range itself if `is_drained`.
    pub fn note_trimmed(&mut self, number: u32, is_drained: bool) {
        for number in self.ancestors([number]).into_iter().chain(is_drained.then_some(number)) {
            self.ranges.entry(number).and_modify(|kin| kin.is_drained = true);
        }
    }

    /// Moves a sealed range's end back, after its last records have been given up as lost.
    pub fn shorten(&mut self, number: u32, end: Offset) {
        self.ranges.entry(number).and_modify(|kin| kin.end = Some(end));
        let named = self.ranges.values_mut().flat_map(|kin| &mut kin.parents).filter(|it| it.number == number);
        named.for_each(|parent| parent.end = end);
    }

    /// Forgets the drained ranges that `is_spent` and that have no parent left, and gives their numbers.
    pub fn forget(&mut self, is_spent: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut forgotten = Vec::from_iter(self.iter().filter(|(_, kin)| kin.is_drained).map(|(number, _)| number));
        forgotten.retain(|&number| {
            let is_root = self.ranges[&number].parents.iter().all(|parent| self.get(parent.number).is_none());
            is_root && is_spent(number) && self.ranges.remove(&number).is_some()
        });
        forgotten
    }

    fn check_active(&self, number: u32) -> Result<&Kin> {
        let choices = || listed(&Vec::from_iter(self.active.values().copied()));
        match self.get(number) {
            Some(kin) if kin.end.is_none() => Ok(kin),
            None if number >= self.next_number() => Err(ErrorKind::UnknownRange
                .error(format!("there is no range {number}; the active ranges are {}", choices()))),
            _ => Err(conflict(format!(
                "range {number} is sealed, having been split or merged already; the active ranges are {}",
                choices()
            ))),
        }
    }
}

fn listed(numbers: &[u32]) -> String {
    const SHOWN: usize = 16;
    let shown = Vec::from_iter(numbers.iter().take(SHOWN).map(u32::to_string)).join(", ");
    if numbers.len() > SHOWN { format!("{shown} and more") } else { shown }
}

fn conflict(why: String) -> Error {
    ErrorKind::Conflict.error(why)
}
