//! Newtypes that keep the system's many integers apart. They serialize as plain numbers, for JSON and never for storage.

use std::ops;

/// Defines a newtype of an integer, which is displayed in the given format.
#[macro_export]
macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id!(
    /// Drawn at random when a cluster is founded.
    ClusterId(u64), "{:016x}"
);
id!(
    /// The number that people and Kafka clients know a node by: its `--node-id`.
    NodeLabel(u32), "{}"
);
id!(
    /// Never reused, so it tells a topic from an earlier one of the same name.
    TopicId(u64), "{}"
);
id!(
    /// A record's position within its range. As an end, it is the first position not included.
    Offset(u64), "{}"
);

impl ops::Add<u64> for Offset {
    type Output = Offset;

    fn add(self, records: u64) -> Offset {
        Offset(self.0.saturating_add(records))
    }
}

/// How many of `members` make a majority.
pub const fn majority(members: usize) -> usize {
    members / 2 + 1
}
