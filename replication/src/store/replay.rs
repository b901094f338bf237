//! Reads the journal back, and says of any damage whether it lies before the last known sync (R4).
//!
//! Invariant: only a stamp is taken for a clean end. Anything else that stops the reading is reported as a gap, after
//! the whole ring has been searched for what follows it.

use std::io;

use bytes::Bytes;

use super::{
    copy::Health,
    journal::{self, Entry, HEADER_LEN, Header, Journal, SECTOR},
};

const SEARCH_BYTES: u64 = 1 << 20;

pub(super) enum Piece {
    /// Its directory is intact; its frames may not be. A copy that is `synced` here and damaged is unknown.
    Round { entries: Vec<Entry>, frames: Bytes, synced: bool },
    /// Bytes that could have held anything, and what that makes of every copy that they may have touched.
    Gap(Health),
}

pub(super) struct Replay {
    journal: Journal,
    /// Where the next header should be; `None` after the end.
    expected: Option<u64>,
    /// The first intact header at or after that.
    found: Option<(Header, Vec<Entry>)>,
    /// The writer never passed this, for it would have overwritten the start.
    limit: u64,
}

impl Replay {
    pub fn new(journal: Journal, start: u64) -> io::Result<Self> {
        let mut replay = Self { limit: start + journal.ring.capacity, journal, expected: Some(start), found: None };
        replay.found = replay.search(start)?;
        Ok(replay)
    }

    pub fn next(&mut self) -> io::Result<Option<Piece>> {
        let Some(expected) = self.expected.take() else { return Ok(None) };
        if self.found.as_ref().is_none_or(|(header, _)| header.position != expected) {
            self.expected = self.found.as_ref().map(|(header, _)| header.position);
            return Ok(Some(Piece::Gap(if self.was_synced(expected) { Health::Unknown } else { Health::Doubtful })));
        }
        let Some((header, entries)) = self.found.take().filter(|(header, _)| !header.is_stamp()) else {
            return Ok(None);
        };
        let frames_at = header.position + (HEADER_LEN + header.directory_len) as u64;
        let frames = self.journal.read(frames_at, header.frames_len)?;
        (self.expected, self.found) = (Some(header.end()), self.search(header.end())?);
        Ok(Some(Piece::Round { entries, frames, synced: self.was_synced(header.position) }))
    }

    fn was_synced(&self, position: u64) -> bool {
        self.found.as_ref().is_some_and(|(later, _)| later.synced > position)
    }

    fn search(&self, mut position: u64) -> io::Result<Option<(Header, Vec<Entry>)>> {
        // The header is nearly always where it should be, so the first read is a small one.
        let mut window = SECTOR;
        while position < self.limit {
            let bytes = self.journal.read(position, window.min(self.limit - position) as usize)?;
            for sector in bytes.chunks(SECTOR as usize) {
                if let Some(header) = self.journal.ring.claim(position, sector)
                    && let Some(entries) = self.entries(header, sector)?
                {
                    return Ok(Some((header, entries)));
                }
                position += SECTOR;
            }
            window = SEARCH_BYTES;
        }
        Ok(None)
    }

    fn entries(&self, header: Header, sector: &[u8]) -> io::Result<Option<Vec<Entry>>> {
        let len = HEADER_LEN + header.directory_len;
        match sector.get(..len) {
            Some(bytes) => journal::entries(bytes),
            None => journal::entries(&self.journal.read(header.position, len)?),
        }
    }
}
