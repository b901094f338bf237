//! A part of the 32-bit key hash that can be reached by halving.

use std::fmt;

/// The hashes that share their first `depth` bits. Two spans are either apart, or one lies within the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeySpan {
    first: u32,
    depth: u8,
}

impl KeySpan {
    /// Every hash.
    pub const ALL: Self = Self { first: 0, depth: 0 };

    /// The span that has `hash`, of those that `depth` halvings give.
    pub fn around(hash: u32, depth: u32) -> Self {
        let depth = depth.min(u32::BITS);
        Self { first: hash & !free_bits(depth), depth: depth as u8 }
    }

    /// The smallest span that has both hashes.
    pub fn between(first: u32, last: u32) -> Self {
        Self::around(first, (first ^ last).leading_zeros())
    }

    /// `count` spans that cover every hash, in order and as evenly as halving allows. There is at least one.
    pub fn cover(count: u32) -> impl Iterator<Item = Self> {
        let depth = count.max(1).ilog2();
        let halved = count.max(1) - (1 << depth);
        (0..1 << depth).flat_map(move |index: u32| {
            let span = Self::around(index.checked_shl(u32::BITS - depth).unwrap_or(0), depth);
            span.halves().filter(|_| index < halved).map_or_else(|| vec![span], Vec::from)
        })
    }

    /// Its lowest hash.
    pub fn first(self) -> u32 {
        self.first
    }

    /// Its highest hash.
    pub fn last(self) -> u32 {
        self.first | free_bits(self.depth())
    }

    /// How often all hashes must be halved to give it.
    pub fn depth(self) -> u32 {
        self.depth.into()
    }

    /// Whether it has `hash`.
    pub fn contains(self, hash: u32) -> bool {
        Self::around(hash, self.depth()) == self
    }

    /// Whether any hash is in both.
    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.first) || other.contains(self.first)
    }

    /// Its lower and its upper half, unless it has only one hash.
    pub fn halves(self) -> Option<[Self; 2]> {
        (self.depth() < u32::BITS).then(|| [self.first, self.last()].map(|hash| Self::around(hash, self.depth() + 1)))
    }

    /// The span that it is a half of, unless it has every hash.
    pub fn whole(self) -> Option<Self> {
        Some(Self::around(self.first, self.depth().checked_sub(1)?))
    }

    /// The rest of [`KeySpan::whole`].
    pub fn other_half(self) -> Option<Self> {
        self.whole()?.halves()?.into_iter().find(|&half| half != self)
    }
}

fn free_bits(depth: u32) -> u32 {
    u32::MAX.checked_shr(depth).unwrap_or(0)
}

impl fmt::Display for KeySpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}-{:08x}", self.first, self.last())
    }
}
