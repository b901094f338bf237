//! Rangelog's data plane: stored copies of segments, and the primary that writes them.

mod follower;
mod primary;
mod pump;
mod replica;
mod store;

pub use primary::{
    AccumulateConfig, Assignment, Assignments, BATCHES_REMEMBERED, Committed, Control, Extent, Finished, Inheritance,
    Lag, Numbering, Predecessor, Primary, Produce,
};
pub use replica::{Completion, Replica};
pub use store::{Append, CopyStatus, Refusal, Scrubber, Store, StoreConfig};
