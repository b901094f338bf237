//! How Kafka's clients see an elastic topic: as a fixed number of partitions, each a fixed span of keys.
//!
//! A key never changes its partition, so its order asks nothing of clients. A partition shows its keys' records from
//! the ranges that have had them, one range after another, at offsets that are shifted so that they rise throughout.

use super::{KeySpan, Kin, Lineage};
use crate::Offset;

/// A number of partitions, which is a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partitions {
    depth: u32,
}

impl Partitions {
    /// The most that a topic may have.
    pub const MAX: u32 = 1024;

    /// That many, if a topic may have that many.
    pub fn new(count: u32) -> Option<Self> {
        (count.is_power_of_two() && count <= Self::MAX).then(|| Self { depth: count.ilog2() })
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        1 << self.depth
    }

    /// The partition of the keys with this hash. It is the one that Kafka's Java client would choose.
    pub fn of_hash(self, hash: u32) -> u32 {
        hash.reverse_bits() % self.count()
    }

    /// A partition's keys.
    pub fn span(self, partition: u32) -> KeySpan {
        KeySpan::around(partition.reverse_bits(), self.depth)
    }

    /// The partitions that have any key of `span`.
    pub fn overlapping(self, span: KeySpan) -> impl Iterator<Item = u32> {
        (self.of_hash(span.first())..self.count()).step_by(1 << span.depth().min(self.depth))
    }

    /// Whether a range with this span can be shown. A narrower one would share its partition with others that grow at
    /// the same time, and their records could not be given lasting offsets.
    pub fn can_show(self, span: KeySpan) -> bool {
        span.depth() <= self.depth
    }
}

impl Lineage {
    /// The ranges that have, or will have, records with keys in `span`, oldest first. The last is active.
    pub fn chain(&self, span: KeySpan) -> impl Iterator<Item = (u32, &Kin)> {
        self.iter().filter(move |(_, kin)| kin.span.overlaps(span) && !kin.is_drained && kin.end != Some(Offset(0)))
    }

    /// The range that has the next records of `span` from the shifted `offset` on, and that place within it.
    pub fn unshift(&self, span: KeySpan, offset: u64) -> (u32, &Kin, Offset) {
        let found = self.chain(span).find(|(_, kin)| kin.end.is_none_or(|end| offset < kin.shift + end.0));
        let (number, kin) = found.expect("the active spans cover every hash");
        (number, kin, Offset(offset.saturating_sub(kin.shift)))
    }

    /// Where in `span` a group stands that has these positions in ranges, as a shifted offset.
    pub fn shifted_position(&self, span: KeySpan, position: impl Fn(u32) -> Option<Offset>) -> Option<u64> {
        let is_unfinished = |&(number, kin): &(u32, &Kin)| kin.end.is_none() || position(number) < kin.end;
        let (number, kin) = self.chain(span).find(is_unfinished)?;
        let has_begun = || self.ancestors([number]).into_iter().any(|ancestor| position(ancestor).is_some());
        Some(kin.shift + position(number).or_else(|| has_begun().then_some(Offset(0)))?.0)
    }
}
