//! The list of every copy, as of one position of the journal.
//!
//! Invariant: whatever the catalog counts is synced in the segment files, and whatever happened since is in the
//! journal. A start therefore reads these two and no stored data, and knows which files ought to exist.

use std::io;

use rangelog_peer::SegmentId;

use super::{
    copy::{Health, Summary},
    envelope::{Format, Unreadable},
    files::Files,
    journal::Ring,
    stored,
};

pub(super) const PATH: &str = "catalog";

/// The catalog's version also rises whenever that of the journal or of the segment files does.
pub(super) const FORMAT: Format = Format { magic: *b"RLCATLOG", version: 1 };

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Catalog {
    /// Where replay starts. Absent during recovery, while the new journal holds nothing yet.
    pub replay: Option<(Ring, u64)>,
    pub suspicion: Suspicion,
    pub copies: Vec<Summary>,
}

impl Catalog {
    /// The file holds the catalog twice, so that damage to one half costs nothing.
    pub fn save(&self, files: &Files) -> io::Result<()> {
        let replay = |(Ring { generation, capacity }, start)| stored::Replay { generation, capacity, start };
        let body = stored::encode(&stored::Catalog {
            replay: self.replay.map(replay),
            doubtful_below: self.suspicion.doubtful_below.0,
            unknown_below: self.suspicion.unknown_below.0,
            copies: self.copies.iter().copied().map(Into::into).collect(),
        });
        files.replace(PATH, &FORMAT.wrap(&body).repeat(2))
    }

    pub fn decode(file: &[u8]) -> Result<Self, Unreadable> {
        let body = match FORMAT.unwrap(file) {
            Err(Unreadable::Damaged) => FORMAT.unwrap(&file[file.len() / 2..]),
            first => first,
        };
        let stored::Catalog { replay, doubtful_below, unknown_below, copies } =
            stored::decode(body?).ok_or(Unreadable::Undecodable)?;
        Ok(Self {
            replay: replay.map(|stored::Replay { generation, capacity, start }| (Ring { generation, capacity }, start)),
            suspicion: Suspicion { doubtful_below: SegmentId(doubtful_below), unknown_below: SegmentId(unknown_below) },
            copies: copies.into_iter().map(Into::into).collect(),
        })
    }
}

/// The health that is assumed for a segment that this node has never heard of.
///
/// Damaged bytes of the journal may have held its first append, or its fence. Only segments that existed at the time
/// can be affected, but which those are is not known until fresh metadata says so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Suspicion {
    pub doubtful_below: SegmentId,
    pub unknown_below: SegmentId,
}

const UNBOUNDED: SegmentId = SegmentId(u64::MAX);

impl Suspicion {
    pub fn raise(&mut self, health: Health) {
        match health {
            Health::Sound => {}
            Health::Doubtful => self.doubtful_below = UNBOUNDED,
            Health::Unknown => self.unknown_below = UNBOUNDED,
        }
    }

    pub fn bound(&mut self, next: SegmentId) {
        self.doubtful_below = self.doubtful_below.min(next);
        self.unknown_below = self.unknown_below.min(next);
    }

    pub fn is_unbounded(&self) -> bool {
        self.doubtful_below == UNBOUNDED || self.unknown_below == UNBOUNDED
    }

    pub fn of(&self, segment: SegmentId) -> Health {
        if segment < self.unknown_below {
            Health::Unknown
        } else if segment < self.doubtful_below {
            Health::Doubtful
        } else {
            Health::Sound
        }
    }
}
