//! Format levels, which let two releases share a cluster.
//!
//! A level covers all that nodes store and send to each other, and what a command does to the metadata. A cluster is at
//! the newest level that all its members read, and nothing of a newer one is written, sent or offered (U1).

use std::fmt;

/// This release's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A generation of the stored and sent formats. A release reads its own and all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// The level of release 0.1.
    pub const ONE: Self = Self(1);
    /// The level of release 0.2.
    pub const TWO: Self = Self(2);
    /// The newest that this release reads.
    pub const NEWEST: Self = Self::TWO;
}

impl Default for FormatLevel {
    /// What is safe to write while nothing is known of the cluster.
    fn default() -> Self {
        Self::ONE
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
