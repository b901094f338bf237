//! The list of every copy, as of one position of the journal.
//!
//! Invariant: whatever the catalog counts is synced in the segment files, and whatever happened since is in the
//! journal. A start therefore reads these two and no stored data, and knows which files ought to exist.
//!
//! A store with many copies keeps the whole list in a second file, the **base**, which is seldom written. The catalog
//! then names its base, and lists only what has changed since.

use std::{collections::BTreeMap, io};

use rangelog_peer::{SegmentId, SegmentRef};

use super::{
    copy::{Health, Summary},
    envelope::{Format, Unreadable},
    files::Files,
    journal::Ring,
    stored,
};

pub(super) const PATH: &str = "catalog";

/// The catalog's version also rises whenever that of the journal or of the segment files does.
pub(super) const FORMAT: Format = Format { magic: *b"RLCATLOG", version: 2 };
/// That of a catalog without a base, which is the only kind below format level 2.
const WHOLE_FORMAT: Format = Format { version: 1, ..FORMAT };
const BASE_FORMAT: Format = Format { magic: *b"RLCATBAS", version: 1 };

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Catalog {
    /// Where replay starts. Absent during recovery, while the new journal holds nothing yet.
    pub replay: Option<(Ring, u64)>,
    pub suspicion: Suspicion,
    pub copies: Vec<Summary>,
    pub base: Option<OnBase>,
}

/// What a catalog says of its base.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct OnBase {
    pub generation: u64,
    /// The copies there that are gone.
    pub removed: Vec<SegmentRef>,
}

/// Generations take turns in two files, so a new base never overwrites the one that the catalog names.
pub(super) fn base_path(generation: u64) -> String {
    format!("{PATH}.{}", generation % 2)
}

impl Catalog {
    pub fn save(&self, files: &Files) -> io::Result<()> {
        let replay = |(Ring { generation, capacity }, start)| stored::Replay { generation, capacity, start };
        let catalog = stored::Catalog {
            replay: self.replay.map(replay),
            doubtful_below: self.suspicion.doubtful_below.0,
            unknown_below: self.suspicion.unknown_below.0,
            copies: self.copies.iter().copied().map(Into::into).collect(),
        };
        let Some(OnBase { generation, removed }) = &self.base else {
            return save_twice(files, PATH, &WHOLE_FORMAT, &stored::encode(&catalog));
        };
        let base =
            stored::OnBase { generation: *generation, removed: removed.iter().copied().map(Into::into).collect() };
        save_twice(files, PATH, &FORMAT, &stored::encode(&(catalog, base)))
    }

    pub fn decode(file: &[u8]) -> Result<Self, Unreadable> {
        let decoded: Option<(stored::Catalog, Option<stored::OnBase>)> = match either_half(&WHOLE_FORMAT, file) {
            Err(Unreadable::Newer(_)) => stored::decode(either_half(&FORMAT, file)?).map(|(it, base)| (it, Some(base))),
            whole => stored::decode(whole?).map(|catalog| (catalog, None)),
        };
        let (stored::Catalog { replay, doubtful_below, unknown_below, copies }, base) =
            decoded.ok_or(Unreadable::Undecodable)?;
        let base = base
            .map(|it| OnBase { generation: it.generation, removed: it.removed.into_iter().map(Into::into).collect() });
        Ok(Self {
            replay: replay.map(|stored::Replay { generation, capacity, start }| (Ring { generation, capacity }, start)),
            suspicion: Suspicion { doubtful_below: SegmentId(doubtful_below), unknown_below: SegmentId(unknown_below) },
            copies: copies.into_iter().map(Into::into).collect(),
            base,
        })
    }

    /// Every copy, or `None` if the base is missing or damaged.
    pub fn all_copies(self, files: &Files) -> io::Result<Option<BTreeMap<SegmentRef, Summary>>> {
        let by_segment = |summary: Summary| (summary.segment, summary);
        let Some(OnBase { generation, removed }) = self.base else {
            return Ok(Some(self.copies.into_iter().map(by_segment).collect()));
        };
        let base = files.disk.read_whole(&base_path(generation))?.and_then(|file| decode_base(&file, generation));
        let pieces = base.and_then(|base| {
            base.pieces.iter().map(|it| stored::decode(it)).collect::<Option<Vec<Vec<stored::Summary>>>>()
        });
        let Some(pieces) = pieces else { return Ok(None) };
        let mut copies = BTreeMap::from_iter(pieces.into_iter().flatten().map(Summary::from).map(by_segment));
        removed.iter().for_each(|segment| _ = copies.remove(segment));
        copies.extend(self.copies.into_iter().map(by_segment));
        Ok(Some(copies))
    }
}

pub(super) fn encode_piece(copies: Vec<Summary>) -> Vec<u8> {
    stored::encode(&Vec::from_iter(copies.into_iter().map(stored::Summary::from)))
}

pub(super) fn save_base(files: &Files, base: &stored::Base) -> io::Result<()> {
    save_twice(files, &base_path(base.generation), &BASE_FORMAT, &stored::encode(base))
}

pub(super) fn decode_base(file: &[u8], generation: u64) -> Option<stored::Base> {
    stored::decode(either_half(&BASE_FORMAT, file).ok()?).filter(|base: &stored::Base| base.generation == generation)
}

/// Each file holds its contents twice, so that damage to one half costs nothing.
fn save_twice(files: &Files, path: &str, format: &Format, body: &[u8]) -> io::Result<()> {
    files.replace(path, &format.wrap(body).repeat(2))
}

fn either_half<'a>(format: &Format, file: &'a [u8]) -> Result<&'a [u8], Unreadable> {
    match format.unwrap(file) {
        Err(Unreadable::Damaged) => format.unwrap(&file[file.len() / 2..]),
        first => first,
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
