//! Brings the store from whatever is on disk to an empty journal and a catalog that is true (R4).
//!
//! All that is kept of the journal is written to the segment files again and synced, even if it seems to be there:
//! after a failed sync, the page cache shows bytes that the disk does not hold. Frames that bypassed the journal are
//! verified where they lie, and written again unless their round is known to have been synced. Until the new catalog
//! is durable neither the old one nor the journal is touched, so recovery can be cut short any number of times.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::{Runtime, Sabotage};

use super::{
    catalog::{self, Catalog, Suspicion},
    copy::{Boundary, Health, Slice, Summary},
    entry::{Entry, Extent},
    envelope::Unreadable,
    files::{self, Caching, Change, Files},
    journal::{self, Journal, Ring},
    replay::{Replay, Replayed},
};

/// How much replayed data is gathered before it is written.
const BATCH_BYTES: usize = 8 << 20;

pub(super) async fn recover(runtime: &Runtime, files: &Arc<Files>, capacity: u64) -> Result<(Catalog, Journal)> {
    let health_after_cut =
        if runtime.sabotaged(Sabotage::CutTailCountsAsSound) { Health::Sound } else { Health::Doubtful };
    let recovery = Recovery {
        health_after_cut,
        files: files.clone(),
        copies: BTreeMap::new(),
        suspicion: Suspicion::default(),
        changes: Vec::new(),
        written: BTreeSet::new(),
    };
    let (mut catalog, written) = runtime.blocking(|| recovery.run()).await?;
    files.sync_copies(written).await.map_err(cannot)?;

    let ring = Ring { generation: runtime.random(), capacity };
    let begin = move |files: &Files| {
        catalog.save(files)?;
        let journal = Journal::begin(files, ring, 0)?;
        catalog.replay = Some((ring, 0));
        catalog.save(files)?;
        Ok((catalog, journal))
    };
    files.blocking(begin).await.map_err(cannot)
}

pub(super) fn cannot(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => {
            ErrorKind::DiskFull.error("the disk is too full to recover the stored data; free some space and restart")
        }
        io::ErrorKind::InvalidData => undecodable(&error.to_string()),
        _ => {
            ErrorKind::Unavailable.error(format!("cannot recover the stored data: {error}; check the disk and restart"))
        }
    }
}

fn undecodable(what: &str) -> Error {
    ErrorKind::InvalidArgument.error(format!("{what}, though its checksum is right; run the release that wrote it"))
}

struct Recovery {
    health_after_cut: Health,
    files: Arc<Files>,
    copies: BTreeMap<SegmentRef, Summary>,
    suspicion: Suspicion,
    changes: Vec<(SegmentRef, Change)>,
    written: BTreeSet<SegmentRef>,
}

impl Recovery {
    fn run(mut self) -> Result<(Catalog, Vec<SegmentRef>)> {
        let catalog = match self.files.disk.read_whole(catalog::PATH).map_err(cannot)?.as_deref().map(Catalog::decode) {
            Some(Err(Unreadable::Newer(version))) => {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory is in storage format {version}, and this release reads up to {}; \
                     run the newer release that wrote it",
                    catalog::FORMAT.version
                )));
            }
            Some(Err(Unreadable::Undecodable)) => return Err(undecodable("this release cannot decode the catalog")),
            decoded => decoded.and_then(Result::ok),
        };
        self.restore(catalog).map_err(cannot)?;

        let count = |health| self.copies.values().filter(|copy| copy.health == health).count();
        let doubtful = count(Health::Doubtful);
        let unknown = count(Health::Unknown);
        if doubtful + unknown > 0 {
            tracing::warn!(doubtful, unknown, "some copies may lack data; they will be repaired from other replicas");
        }
        let catalog = Catalog {
            replay: None,
            suspicion: self.suspicion,
            copies: self.copies.into_values().collect(),
            base: None,
        };
        Ok((catalog, self.written.into_iter().collect()))
    }

    fn restore(&mut self, mut catalog: Option<Catalog>) -> io::Result<()> {
        let disk = self.files.disk.clone();
        // The catalog is the first thing to be made, so any other trace of a store shows that one has been lost.
        if !disk.list("")?.iter().any(|name| [catalog::PATH, journal::PATH, files::DIRECTORY].contains(&&**name)) {
            catalog.insert(Catalog::default()).save(&self.files)?;
        }
        disk.create_dir(files::DIRECTORY)?;
        self.files.sync_dir("")?;
        let names = disk.list(files::DIRECTORY)?;
        let named = || names.iter().filter_map(|name| files::parse_name(name));
        let logs: BTreeSet<SegmentRef> =
            named().filter(|(_, kind)| *kind == "log").map(|(segment, _)| segment).collect();

        let head = catalog.as_ref().map(|catalog| (catalog.suspicion, catalog.replay));
        let copies = catalog.map(|catalog| catalog.all_copies(&self.files)).transpose()?.flatten();
        let lost = match head.zip(copies) {
            Some(((suspicion, replay), copies)) => {
                self.suspicion = suspicion;
                self.copies = copies;
                self.check_files(&logs)?;
                replay.map_or(Ok(Health::Sound), |(ring, start)| self.replay(ring, start))?
            }
            None => {
                tracing::error!("the catalog is missing or damaged; reading every segment file to make a new one");
                Health::Unknown
            }
        };

        let strays: BTreeSet<SegmentRef> =
            named().map(|(segment, _)| segment).filter(|segment| !self.copies.contains_key(segment)).collect();
        for segment in strays {
            // If the journal and the catalog are whole, a file that they do not name is left from a deletion.
            if lost == Health::Sound {
                self.changes.push((segment, Change::Remove));
            } else {
                self.adopt(segment)?;
            }
        }
        if lost != Health::Sound {
            self.suspicion.raise(lost);
            self.copies.values_mut().filter(|copy| copy.sealed.is_none()).for_each(|copy| copy.fence(lost));
        }
        self.write_out()
    }

    /// Looks for missing files, and for short ones among the copies that a fence may ask about.
    fn check_files(&mut self, logs: &BTreeSet<SegmentRef>) -> io::Result<()> {
        for copy in self.copies.values_mut().filter(|copy| copy.end.position > 0) {
            if !logs.contains(&copy.segment)
                || (copy.sealed.is_none() && self.files.len(copy.segment)? < Some(copy.end.position))
            {
                copy.damage_at(Boundary::start(copy.segment));
            }
        }
        Ok(())
    }

    /// Applies the journal. Returns the health that its gaps impose on every copy, known or not.
    fn replay(&mut self, ring: Ring, start: u64) -> io::Result<Health> {
        let Some(journal) = Journal::open(&self.files, ring)? else {
            tracing::error!("the journal is missing or cut short");
            return Ok(Health::Unknown);
        };
        let mut replay = Replay::new(journal, start)?;
        let mut lost = Health::Sound;
        let mut gathered = 0;
        while let Some(replayed) = replay.next()? {
            match replayed {
                Replayed::Gap(health) => {
                    tracing::warn!(?health, "a part of the journal is unreadable");
                    lost = lost.max(if health == Health::Doubtful { self.health_after_cut } else { health });
                }
                Replayed::Round { entries, mut frames, synced } => {
                    gathered += frames.len();
                    for entry in entries {
                        self.apply(entry, frames.split_to(entry.frames_len()), synced)?;
                    }
                }
            }
            if gathered >= BATCH_BYTES {
                gathered = 0;
                self.write_out()?;
            }
        }
        Ok(lost)
    }

    fn apply(&mut self, entry: Entry, mut bytes: Bytes, synced: bool) -> io::Result<()> {
        match entry {
            Entry::Write(extent) | Entry::Bypassed(extent) => {
                let Extent { segment, from, to, max_timestamp } = extent;
                let is_intact = |bytes: &Bytes| Slice::longest(segment, from, bytes).to == to;
                let mut intact = is_intact(&bytes);
                if !intact {
                    let bypassed = self.files.read(segment, from.position, extent.len())?;
                    intact = is_intact(&bypassed);
                    if intact || bytes.is_empty() {
                        bytes = bypassed;
                    }
                }
                let cut = self.health_after_cut;
                let copy = self.copy(segment);
                if !synced && (!intact || from > copy.end) {
                    if cut != Health::Sound {
                        copy.fence(cut);
                    }
                    return Ok(());
                }
                copy.write(from, to, max_timestamp);
                if !intact {
                    // The bytes are stored all the same, for the sake of the good frames among them.
                    copy.damage_at(Slice::longest(segment, from, &bytes).to);
                }
                if !(synced && matches!(entry, Entry::Bypassed(_))) {
                    let write = Change::Write { position: from.position, bytes, caching: Caching::Keep };
                    self.changes.push((segment, write));
                    self.written.insert(segment);
                }
            }
            Entry::Fence { segment, health, damage } => {
                let copy = self.copy(segment);
                copy.fence(health);
                if let Some(at) = damage.filter(|&at| at < copy.end) {
                    copy.damage_at(at);
                }
            }
            Entry::Delete { segment } => {
                self.copies.remove(&segment);
                self.changes.push((segment, Change::Remove));
            }
        }
        Ok(())
    }

    /// Keeps the good frames of a file that nothing accounts for, since no other node may have them.
    fn adopt(&mut self, segment: SegmentRef) -> io::Result<()> {
        self.write_out()?;
        let Some(len) = self.files.len(segment)? else { return Ok(()) };
        let mut copy = Summary::empty(segment);
        copy.fence(Health::Unknown);
        while copy.end.position < len {
            let slice = self.files.read_frames(segment, copy.end, BATCH_BYTES, len)?;
            if slice.frames.is_empty() {
                break;
            }
            copy.write(slice.from, slice.to, slice.max_timestamp());
            let write = Change::Write { position: slice.from.position, bytes: slice.bytes, caching: Caching::Keep };
            self.files.apply(vec![(segment, write)])?;
        }
        self.copies.insert(segment, copy);
        self.written.insert(segment);
        Ok(())
    }

    fn copy(&mut self, segment: SegmentRef) -> &mut Summary {
        self.copies.entry(segment).or_insert_with(|| Summary::empty(segment))
    }

    /// A file that has vanished is known about already, from the catalog or from the gap before its next write.
    fn write_out(&mut self) -> io::Result<()> {
        self.files.apply(std::mem::take(&mut self.changes)).map(drop)
    }
}
