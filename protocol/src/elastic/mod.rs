//! Elastic topics: the spans of keys that their ranges take, and how those ranges descend from one another.

mod frontier;
mod lineage;
mod partitions;
mod removals;
mod settings;
mod span;
#[cfg(test)]
mod tests;

pub use frontier::Frontier;
pub use lineage::{Kin, Lineage, Parent};
pub use partitions::{PartitionOffsets, Partitions};
pub use removals::Removals;
pub use settings::Elasticity;
pub use span::KeySpan;

use crate::Offset;

/// Where a part of a batch is stored: those of its records whose keys lie in `span`, and that no range with a lower
/// number has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    /// The range's number.
    pub range: u32,
    /// The range's span.
    pub span: KeySpan,
    /// The offset of the first of those records. The others follow it.
    pub offset: Offset,
    /// They are sorted by partition, and not in the batch's order.
    pub is_parted: bool,
}
