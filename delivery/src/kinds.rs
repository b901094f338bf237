//! The kinds of group, by the numbers that are stored and sent.

use std::fmt;

use rangelog_protocol::{ErrorKind, Result};

use crate::{consumers, table::Table};

/// How a group shares out records. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKind {
    /// The coordinator assigns whole ranges to subscriptions.
    Native = 1,
    /// Kafka clients assign partitions among themselves. It has the same positions as a native group.
    Classic = 2,
    /// Workers compete for single records.
    Queue = 3,
    /// The coordinator assigns partitions to Kafka clients. It is stored as a classic group, which it may become again.
    Consumer = 4,
    /// Kafka's share consumers compete for single records.
    Share = 5,
}

impl GroupKind {
    /// Every kind.
    pub const ALL: [Self; 5] = [Self::Native, Self::Classic, Self::Queue, Self::Consumer, Self::Share];

    pub(crate) fn from_number(number: u32) -> Result<Self> {
        let why = "the group is of a kind that only a newer release knows; upgrade this node";
        Self::ALL.into_iter().find(|&kind| kind as u32 == number).ok_or_else(|| ErrorKind::Unavailable.error(why))
    }

    /// `None` until the group has been stored.
    pub(crate) fn of(table: &Table) -> Option<Self> {
        match Self::from_number(table.kind()?.into()).ok()? {
            Self::Classic if consumers::is_incremental(table) => Some(Self::Consumer),
            Self::Consumer => None,
            kind => Some(kind),
        }
    }

    /// As calls give it.
    pub(crate) fn number_of(table: &Table) -> u32 {
        Self::of(table).map_or(0, |kind| kind as u32)
    }

    /// The number in its table.
    pub(crate) fn stored(self) -> u8 {
        (if self == Self::Consumer { Self::Classic } else { self }) as u8
    }

    /// Whether its members take single records, so that a position is only the oldest one that is not done.
    pub(crate) fn leases_records(self) -> bool {
        matches!(self, Self::Queue | Self::Share)
    }

    /// Whether its members are Kafka's clients, which see partitions in an elastic topic.
    pub(crate) fn reads_partitions(self) -> bool {
        matches!(self, Self::Classic | Self::Consumer | Self::Share)
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Classic => "kafka",
            Self::Queue => "queue",
            Self::Consumer => "consumer",
            Self::Share => "share",
        })
    }
}
