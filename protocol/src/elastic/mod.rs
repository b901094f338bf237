//! Elastic topics: the spans of keys that their ranges take, and how those ranges descend from one another.

mod frontier;
mod kin;
mod lineage;
mod partitions;
mod removals;
mod settings;
mod span;
#[cfg(test)]
mod tests;

pub use frontier::Frontier;
pub use kin::{Kin, Parent};
pub use lineage::Lineage;
pub use partitions::{PartitionOffsets, Partitions};
pub use removals::Removals;
pub use settings::Elasticity;
pub use span::KeySpan;
