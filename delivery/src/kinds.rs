//! The kinds of group, by the numbers that are stored and sent.

use std::fmt;

use rangelog_protocol::{ErrorKind, Result};

use crate::table::Table;

/// How a group shares out records. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKind {
    /// The coordinator assigns whole ranges to subscriptions.
    Native = 1,
    /// Kafka clients assign ranges among themselves. It has the same positions as a native group.
    Classic = 2,
    /// Workers compete for single records.
    Queue = 3,
}

impl GroupKind {
    pub(crate) fn from_number(number: u32) -> Result<Self> {
        let known = [Self::Native, Self::Classic, Self::Queue].into_iter().find(|&kind| kind as u32 == number);
        let why = "the group is of a kind that only a newer release knows; upgrade this node";
        known.ok_or_else(|| ErrorKind::Unavailable.error(why))
    }

    /// `None` until the group has been stored.
    pub(crate) fn of(table: &Table) -> Option<Self> {
        Self::from_number(table.kind()?.into()).ok()
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Classic => "kafka",
            Self::Queue => "queue",
        })
    }
}
