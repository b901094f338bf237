//! The entries of the journal. Each is one change to one copy.

use rangelog_peer::SegmentRef;

use super::{
    copy::{Boundary, Health},
    stored,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    /// The round carries these frames: an append, or a patch over damage.
    Write(Extent),
    /// The copy refuses its primary, and this is what is known against it.
    Fence { segment: SegmentRef, health: Health, damage: Option<Boundary> },
    /// The copy is gone, and its fence with it (R7).
    Delete { segment: SegmentRef },
    /// These frames bypassed the journal. They are in their segment file, which was synced with the round.
    Bypassed(Extent),
}

/// The frames of a copy between two boundaries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub segment: SegmentRef,
    pub from: Boundary,
    pub to: Boundary,
    pub max_timestamp: i64,
}

impl Extent {
    pub fn len(&self) -> usize {
        (self.to.position - self.from.position) as usize
    }
}

impl Entry {
    /// What it adds to its round's frames.
    pub fn frames_len(&self) -> usize {
        match self {
            Self::Write(extent) => extent.len(),
            Self::Fence { .. } | Self::Delete { .. } | Self::Bypassed(_) => 0,
        }
    }
}

impl From<Entry> for stored::Entry {
    fn from(entry: Entry) -> Self {
        let extent = |Extent { segment, from, to, max_timestamp }| stored::Extent {
            segment: segment.into(),
            from: from.into(),
            to: to.into(),
            max_timestamp,
        };
        match entry {
            Entry::Write(frames) => Self::Write(extent(frames)),
            Entry::Fence { segment, health, damage } => {
                Self::Fence { segment: segment.into(), health: health.into(), damage: damage.map(Into::into) }
            }
            Entry::Delete { segment } => Self::Delete { segment: segment.into() },
            Entry::Bypassed(frames) => Self::Bypassed(extent(frames)),
        }
    }
}

impl From<stored::Entry> for Entry {
    fn from(stored: stored::Entry) -> Self {
        let extent = |stored::Extent { segment, from, to, max_timestamp }| Extent {
            segment: segment.into(),
            from: from.into(),
            to: to.into(),
            max_timestamp,
        };
        match stored {
            stored::Entry::Write(frames) => Self::Write(extent(frames)),
            stored::Entry::Fence { segment, health, damage } => {
                Self::Fence { segment: segment.into(), health: health.into(), damage: damage.map(Into::into) }
            }
            stored::Entry::Delete { segment } => Self::Delete { segment: segment.into() },
            stored::Entry::Bypassed(frames) => Self::Bypassed(extent(frames)),
        }
    }
}
