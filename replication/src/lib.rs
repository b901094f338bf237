//! Rangelog's data plane: stored copies of segments, and the primary that writes them.

mod follower;
pub mod frame;
mod primary;
mod pump;
mod replica;
mod store;
mod tier;

pub use primary::{
    AccumulateConfig, Assignment, Assignments, BATCHES_REMEMBERED, Committed, Content, Control, Extent, Finished,
    Inheritance, Lag, Numbering, Part, Predecessor, Primary, Produce,
};
pub use replica::{Completion, Replica};
pub use store::{Append, CopyStatus, PartitionSpan, Refusal, Scrubber, Store, StoreConfig};
pub use tier::{FindTiered, Tier, TieredSegment};
