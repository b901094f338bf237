//! The journal's format: a ring of rounds in one file, shared by all segments.
//!
//! ```text
//! round:  header | directory | frames | zeros up to a multiple of 512 bytes
//! stamp:  a header with no directory, in the sector after the last round. The next round overwrites it.
//! blank:  "RLBLANK\0" | generation u64 | position u64 | zeros, in each sector that the next rounds will be written over
//! header: checksum u32 | version u32 | generation u64 | position u64 | synced u64 | directory length u32 | frames length u32
//! ```
//!
//! Positions only grow, and wrap onto the file; the generation is drawn at random at each start. Bytes of an earlier
//! lap or run, or inside somebody's record, therefore never pass for a header. The checksum covers the header and the
//! directory. Frames have their own, so damage to them is pinned to one copy.
//!
//! For the same reason no damage can make a blank. One that is found inside a round shows that the round never wholly
//! reached the disk, and so was never acknowledged.

use std::{io, iter, ops::Range, sync::Arc};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rangelog_protocol::checksum;
use rangelog_runtime::disk::{File, aligned_buffer, unless_missing};

use super::{entry::Entry, files::Files, stored};
use crate::frame::fill_in_checksum;

pub(super) const PATH: &str = "journal";
/// Rounds start on a multiple of this, so that none rewrites a sector that holds acknowledged bytes.
pub(super) const SECTOR: u64 = 512;
pub(super) const HEADER_LEN: usize = 40;
/// The most that one entry takes of a directory.
pub(super) const MAX_ENTRY_LEN: usize = 84;

const VERSION: u32 = 1;
const PAGE: u64 = 4096;
const BLANK_MAGIC: [u8; 8] = *b"RLBLANK\0";
/// Blanks are written in pieces of this size. Where Linux caches the journal, it does so in units as large as its writes,
/// and each sync of a small round then walks all the blocks of its unit.
const BLANK_PIECE_BYTES: usize = 32 << 10;

/// One run's use of the journal file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ring {
    pub generation: u64,
    pub capacity: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub position: u64,
    /// Everything before this position was known to be synced when the header was written.
    pub synced: u64,
    pub directory_len: usize,
    pub frames_len: usize,
}

impl Header {
    pub fn is_stamp(&self) -> bool {
        self.directory_len == 0
    }

    /// Where the next header is.
    pub fn end(&self) -> u64 {
        self.position + round_len(self.directory_len + self.frames_len)
    }
}

/// The room taken by a round with `contents` bytes of directory and frames, without its stamp.
pub(super) fn round_len(contents: usize) -> u64 {
    ((HEADER_LEN + contents) as u64).next_multiple_of(SECTOR)
}

/// A round as it is written, with its stamp.
pub(super) struct Round {
    pub header: Header,
    pub bytes: Bytes,
}

impl Round {
    /// The frames that it carries, in the order of their entries.
    pub fn frames(&self) -> Bytes {
        let frames = self.bytes.slice(HEADER_LEN + self.header.directory_len..).split_to(self.header.frames_len);
        // Much of a small round's buffer is padding, which its readers should not keep alive.
        if frames.len() < 2 * PAGE as usize { Bytes::copy_from_slice(&frames) } else { frames }
    }
}

impl Ring {
    /// Rounds are synced one at a time, so everything before `position` is known to be.
    pub fn round<'a>(&self, position: u64, entries: &[Entry], frames: impl Iterator<Item = &'a Bytes>) -> Round {
        let directory = stored::encode(&Vec::from_iter(entries.iter().copied().map(stored::Entry::from)));
        let frames_len = entries.iter().map(Entry::frames_len).sum();
        let header = Header { position, synced: position, directory_len: directory.len(), frames_len };
        let len = (header.end() - position) as usize;
        let mut out = aligned_buffer(len + SECTOR as usize);
        self.put(&mut out, header, &directory);
        frames.for_each(|frames| out.put_slice(frames));
        assert_eq!(out.len(), HEADER_LEN + directory.len() + frames_len, "the bytes that a round's entries name");
        out.resize(len, 0);
        out.put_slice(&self.stamp(header.end(), position));
        Round { header, bytes: out.into() }
    }

    pub fn stamp(&self, position: u64, synced: u64) -> BytesMut {
        let mut out = aligned_buffer(SECTOR as usize);
        self.put(&mut out, Header { position, synced, directory_len: 0, frames_len: 0 }, &[]);
        out.resize(SECTOR as usize, 0);
        out
    }

    /// How the blank at `position` begins. Any write to the sector covers these bytes, and so destroys the blank.
    fn blank(&self, position: u64) -> [[u8; 8]; 3] {
        [BLANK_MAGIC, self.generation.to_le_bytes(), position.to_le_bytes()]
    }

    fn blanks(&self, span: Range<u64>) -> BytesMut {
        let mut out = aligned_buffer((span.end - span.start) as usize);
        for position in span.step_by(SECTOR as usize) {
            out.put_slice(self.blank(position).as_flattened());
            out.resize(out.len().next_multiple_of(SECTOR as usize), 0);
        }
        out
    }

    /// The part of `bytes`, which start at `position`, that comes before their first blank. `None` if they have none.
    pub fn before_blank<'a>(&self, position: u64, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let is_blank = |&at: &usize| bytes[at..].starts_with(self.blank(position + at as u64).as_flattened());
        (0..bytes.len()).step_by(SECTOR as usize).find(is_blank).map(|at| &bytes[..at])
    }

    fn put(&self, out: &mut BytesMut, header: Header, directory: &[u8]) {
        out.put_u32_le(0);
        out.put_u32_le(VERSION);
        out.put_u64_le(self.generation);
        out.put_u64_le(header.position);
        out.put_u64_le(header.synced);
        out.put_u32_le(header.directory_len as u32);
        out.put_u32_le(header.frames_len as u32);
        out.put_slice(directory);
        fill_in_checksum(out);
    }

    /// The header in `bytes`, if they claim to be the one at `position`. Its checksum is yet to be verified.
    pub fn claim(&self, position: u64, mut bytes: &[u8]) -> Option<Header> {
        bytes.advance(4);
        if (bytes.get_u32_le(), bytes.get_u64_le(), bytes.get_u64_le()) != (VERSION, self.generation, position) {
            return None;
        }
        let synced = bytes.get_u64_le();
        let directory_len = bytes.get_u32_le() as usize;
        let frames_len = bytes.get_u32_le() as usize;
        Some(Header { position, synced, directory_len, frames_len })
            .filter(|header| header.end() - position <= self.capacity)
    }
}

/// The entries of a header and its directory, or `None` if those fail their checksum.
///
/// Bytes that pass it are as they were written. If they make no sense, to skip them would lose what they say (U2).
pub(super) fn entries(mut bytes: &[u8]) -> io::Result<Option<Vec<Entry>>> {
    if bytes.get_u32_le() != checksum(bytes) {
        return Ok(None);
    }
    bytes.advance(HEADER_LEN - 8);
    let frames_len = u64::from(bytes.get_u32_le());
    let stored = if bytes.is_empty() { Some(Vec::new()) } else { stored::decode::<Vec<stored::Entry>>(bytes) };
    match stored.map(|entries| Vec::from_iter(entries.into_iter().map(Entry::from))) {
        Some(entries) if account_for(&entries, frames_len) => Ok(Some(entries)),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the journal has a round that this release cannot decode")),
    }
}

fn account_for(entries: &[Entry], frames_len: u64) -> bool {
    let unclaimed = entries.iter().try_fold(frames_len, |left, entry| match entry {
        Entry::Write(extent) | Entry::Bypassed(extent) if extent.to.position < extent.from.position => None,
        entry => left.checked_sub(entry.frames_len() as u64),
    });
    unclaimed == Some(0)
}

/// The journal file, addressed by positions that wrap around it.
#[derive(Clone)]
pub(super) struct Journal {
    pub ring: Ring,
    file: Arc<dyn File>,
}

impl Journal {
    /// `None` if the file is missing or cut short.
    pub fn open(files: &Files, ring: Ring) -> io::Result<Option<Self>> {
        let Some(file) = unless_missing(files.disk.open(PATH))? else { return Ok(None) };
        Ok((file.size()? >= ring.capacity).then_some(Self { ring, file }))
    }

    /// Durably makes the journal end at `head`, with a stamp. Nothing before that may be needed any more. An existing
    /// file is reused for its blocks.
    pub fn begin(files: &Files, ring: Ring, head: u64) -> io::Result<Self> {
        let file = unless_missing(files.disk.open(PATH))?.map_or_else(|| files.disk.create(PATH), Ok)?;
        file.resize(ring.capacity)?;
        let journal = Self { ring, file };
        journal.write(head, &ring.stamp(head, head))?;
        journal.sync(files)?;
        files.sync_dir("")?;
        Ok(journal)
    }

    /// The header at `position` and its entries, if they are intact. `sector` is what the journal has there.
    pub fn directory(&self, position: u64, sector: &[u8]) -> io::Result<Option<(Header, Vec<Entry>)>> {
        let Some(header) = self.ring.claim(position, sector) else { return Ok(None) };
        let len = HEADER_LEN + header.directory_len;
        let entries = match sector.get(..len) {
            Some(bytes) => entries(bytes)?,
            None => entries(&self.read(position, len)?)?,
        };
        Ok(entries.map(|entries| (header, entries)))
    }

    pub fn frames(&self, header: Header) -> io::Result<Bytes> {
        self.read(header.position + (HEADER_LEN + header.directory_len) as u64, header.frames_len)
    }

    pub fn write(&self, position: u64, sectors: &[u8]) -> io::Result<()> {
        self.write_with_blanks(position, sectors, None)
    }

    /// Writes `sectors`, and blanks from their end up to `blank_until`, with no wait in between. Nothing but a start or
    /// the scrubber reads the journal, so it is kept out of the system's cache.
    pub fn write_with_blanks(&self, position: u64, sectors: &[u8], blank_until: Option<u64>) -> io::Result<()> {
        let end = position + sectors.len() as u64;
        let blanks = blank_until.map(|until| self.ring.blanks(end..until)).unwrap_or_default();
        let (at, mut before_wrap) = self.locate(position, sectors.len() + blanks.len());
        let mut first = Vec::new();
        let mut second = Vec::new();
        for piece in iter::once(sectors).chain(blanks.chunks(BLANK_PIECE_BYTES)) {
            let (before, after) = piece.split_at(before_wrap.min(piece.len()));
            before_wrap -= before.len();
            first.extend(Some(before).filter(|it| !it.is_empty()));
            second.extend(Some(after).filter(|it| !it.is_empty()));
        }
        self.file.write_uncached(&first, at)?;
        if second.is_empty() { Ok(()) } else { self.file.write_uncached(&second, 0) }
    }

    pub fn read(&self, position: u64, len: usize) -> io::Result<Bytes> {
        let mut bytes = vec![0; len];
        let (at, before_wrap) = self.locate(position, len);
        let (first, second) = bytes.split_at_mut(before_wrap);
        self.file.read_at(first, at)?;
        self.file.read_at(second, 0)?;
        Ok(bytes.into())
    }

    /// Drops these positions from the system's cache, so that the next read shows what the disk has.
    pub fn forget(&self, span: Range<u64>) {
        let start = span.start / PAGE * PAGE;
        let len = (span.end.next_multiple_of(PAGE) - start) as usize;
        let (at, before_wrap) = self.locate(start, len);
        self.file.release(at, before_wrap as u64);
        self.file.release(0, (len - before_wrap) as u64);
    }

    pub fn sync(&self, files: &Files) -> io::Result<()> {
        files.sync(&*self.file)
    }

    fn locate(&self, position: u64, len: usize) -> (u64, usize) {
        let at = position % self.ring.capacity;
        (at, len.min((self.ring.capacity - at) as usize))
    }
}
