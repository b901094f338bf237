//! Rangelog's data plane: stored copies of segments, and the primary that writes them.

mod replica;
mod store;

pub use replica::{Completion, Replica};
pub use store::{Append, CopyStatus, Refusal, Scrubber, Store, StoreConfig};
