//! The control plane's own use of the object store. `metadata/tier.rs` has the account that it keeps of the objects.

pub(crate) mod manifest;
pub(crate) mod restore;
pub(crate) mod sharing;
pub(crate) mod uploads;

pub use restore::{Restorable, Restorables, Restoration, Restored, RestoredRange};
pub use sharing::check_store;
pub use uploads::Uploads;

/// How many small requests one task has under way at the store.
pub(crate) const REQUESTS_AT_ONCE: usize = 16;
