//! Reads the journal back, and says of any damage whether it lies before the last known sync (R4).
//!
//! Invariant: only two things are taken for a clean end: a stamp, and a round that still has a blank in it. Anything else
//! that stops the reading is reported as a gap, after the whole ring has been searched for what follows it.

use std::io;

use bytes::Bytes;

use super::{
    copy::Health,
    entry::Entry,
    journal::{self, HEADER_LEN, Header, Journal, SECTOR},
    stored,
};

const SEARCH_BYTES: u64 = 1 << 20;

pub(super) enum Replayed {
    /// Its directory is intact; its frames may not be. A copy that is `synced` here and damaged is unknown.
    Round { entries: Vec<Entry>, frames: Bytes, synced: bool },
    /// Unreadable bytes, and the health that they impose on every copy that they may have touched.
    Gap(Health),
}

pub(super) struct Replay {
    journal: Journal,
    /// Where the next header should be; `None` after the end.
    expected: Option<u64>,
    /// The first intact header at or after that.
    found: Option<(Header, Vec<Entry>)>,
    /// One lap after the start. A write past this would have overwritten the start.
    limit: u64,
}

impl Replay {
    pub fn new(journal: Journal, start: u64) -> io::Result<Self> {
        let mut replay = Self { limit: start + journal.ring.capacity, journal, expected: Some(start), found: None };
        replay.found = replay.search(start)?;
        Ok(replay)
    }

    pub fn next(&mut self) -> io::Result<Option<Replayed>> {
        let Some(expected) = self.expected.take() else { return Ok(None) };
        let round = self.found.take_if(|(header, _)| header.position == expected);
        if let Some((header, _)) = &round {
            if header.is_stamp() {
                return Ok(None);
            }
            self.found = self.search(header.end())?;
        }
        let synced = self.found.as_ref().is_some_and(|(later, _)| later.synced > expected);
        if !synced && self.is_torn(expected)? {
            tracing::info!("the journal ends in a write that was cut short, and so was never acknowledged");
            return Ok(None);
        }
        let Some((header, entries)) = round else {
            self.expected = self.found.as_ref().map(|(header, _)| header.position);
            return Ok(Some(Replayed::Gap(if synced { Health::Unknown } else { Health::Doubtful })));
        };
        self.expected = Some(header.end());
        Ok(Some(Replayed::Round { entries, frames: self.journal.frames(header)?, synced }))
    }

    /// Whether the journal proves that no round at `position` was ever wholly on the disk.
    fn is_torn(&self, position: u64) -> io::Result<bool> {
        let ring = self.journal.ring;
        // The least that a round covers is one sector, and another with its stamp.
        let least = self.journal.read(position, 2 * SECTOR as usize)?;
        if ring.before_blank(position, &least).is_some() {
            return Ok(true);
        }
        let Some(header) = ring.claim(position, &least) else { return Ok(false) };
        let claimed = self.journal.read(position, (header.end() + SECTOR - position) as usize)?;
        let Some(landed) = ring.before_blank(position, &claimed) else { return Ok(false) };
        // A damaged length could reach into the blanks after a whole round, so the directory must bear the header out.
        Ok(match landed.get(..HEADER_LEN + header.directory_len) {
            Some(directory) => journal::entries(directory)?.is_some(),
            None => stored::is_start_of_directory(&landed[HEADER_LEN..]),
        })
    }

    fn search(&self, mut position: u64) -> io::Result<Option<(Header, Vec<Entry>)>> {
        // The header is nearly always where it should be, so the first read is a small one.
        let mut window = SECTOR;
        while position < self.limit {
            let bytes = self.journal.read(position, window.min(self.limit - position) as usize)?;
            for sector in bytes.chunks(SECTOR as usize) {
                if let Some(found) = self.journal.directory(position, sector)? {
                    return Ok(Some(found));
                }
                position += SECTOR;
            }
            window = SEARCH_BYTES;
        }
        Ok(None)
    }
}
