//! An elastic topic's partitions: a fixed number of logs, each of which lies in one range at a time.
//!
//! A partition is a fixed span of hashes, so a range is a group of partitions, and a split parts the group.

use std::sync::Arc;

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

    /// The partitions that have any key of `span`, in order.
    pub fn overlapping(self, span: KeySpan) -> impl Iterator<Item = u32> {
        (self.of_hash(span.first())..self.count()).step_by(1 << span.depth().min(self.depth))
    }

    /// Whether a range with this span holds whole partitions. A narrower one shares its partition with others that grow
    /// at the same time, so their records cannot be given offsets in it.
    pub fn are_whole_in(self, span: KeySpan) -> bool {
        span.depth() <= self.depth
    }
}

impl KeySpan {
    /// Whether a span of whole partitions has this one, however many the topic has.
    pub fn has_partition(self, partition: u32) -> bool {
        self.contains(partition.reverse_bits())
    }
}

/// An offset in each of some partitions. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionOffsets(Arc<[(u32, Offset)]>);

impl FromIterator<(u32, Offset)> for PartitionOffsets {
    /// A partition that is named more than once gets the highest of its offsets.
    fn from_iter<I: IntoIterator<Item = (u32, Offset)>>(offsets: I) -> Self {
        let mut offsets = Vec::from_iter(offsets);
        offsets.sort_unstable_by(|one, other| one.0.cmp(&other.0).then(other.1.cmp(&one.1)));
        offsets.dedup_by_key(|&mut (partition, _)| partition);
        Self(offsets.into())
    }
}

impl PartitionOffsets {
    /// The offset in one partition.
    pub fn get(&self, partition: u32) -> Option<Offset> {
        self.0.binary_search_by_key(&partition, |&(partition, _)| partition).ok().map(|at| self.0[at].1)
    }

    /// Each partition with its offset, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, Offset)> {
        self.0.iter().copied()
    }

    /// Whether there is no partition.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same partitions, each at its offset in `other` if that is higher.
    #[must_use]
    pub fn raised_to(&self, other: &Self) -> Self {
        self.iter().map(|(partition, offset)| (partition, offset.max(other.get(partition).unwrap_or(offset)))).collect()
    }
}

impl Lineage {
    /// The ranges that have, or will have, records with keys in `span`, oldest first. The last is active.
    pub fn chain(&self, span: KeySpan) -> impl Iterator<Item = (u32, &Kin)> {
        self.iter().filter(move |(_, kin)| kin.span.overlaps(span) && !kin.is_drained && kin.end != Some(Offset(0)))
    }

    /// Where a group with these positions in ranges has come to for the keys in `span`: a range, and an offset there.
    pub fn progress(&self, span: KeySpan, position: impl Fn(u32) -> Option<Offset>) -> Option<(u32, Offset)> {
        let (number, _) = self.chain(span).find(|&(number, kin)| kin.end.is_none() || position(number) < kin.end)?;
        let has_begun = || self.ancestors([number]).into_iter().any(|ancestor| position(ancestor).is_some());
        Some((number, position(number).or_else(|| has_begun().then_some(Offset(0)))?))
    }
}
