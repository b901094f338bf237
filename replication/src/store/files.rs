//! Segment files and their indexes, behind a bounded cache of open files. Every call that is not `async` blocks.
//!
//! A segment file is a header that names the segment, and then its frames.

use std::{io, num::NonZeroUsize, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::future::try_join_all;
use lru::LruCache;
use parking_lot::Mutex;
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::{Offset, topic::MAX_BATCH_BYTES};
use rangelog_runtime::{
    Runtime,
    disk::{Disk, File, unless_missing},
};

use super::{
    copy::{Boundary, Slice},
    envelope::{self, Format},
    index::Index,
    reclaim::Reclaimer,
    stored,
};
use crate::frame::{self, Frame, FrameError};

pub(super) const DIRECTORY: &str = "segments";
pub(super) const HEADER_LEN: u64 = envelope::HEADER_LEN as u64 + 24;

const FORMAT: Format = Format { magic: *b"RLSEGMNT", version: 1 };
/// A flush is worth making once it would write this much to each file.
pub(super) const WRITE_BYTES: usize = 1 << 20;
/// A flush that has fallen behind gathers frames until a write has this size.
const GATHERED_BYTES: usize = 2 * WRITE_BYTES;
/// A write past the cache waits for the disk, so a flush makes no smaller one that way.
const LEAST_UNCACHED_BYTES: usize = WRITE_BYTES / 2;
/// A flush takes a disk thread for each so many bytes. One that keeps up so leaves the disk's queue to the rounds, and
/// one that has fallen behind hides the delay of a disk that is far away.
pub(super) const FLUSH_BYTES_PER_THREAD: usize = 4 << 20;
const MAX_FLUSH_THREADS: usize = 4;
/// Where writes cannot go past the system's cache, this much of the end of a file stays there. The rest is dropped in
/// steps of this size, since the system keeps a unit of its cache that is released only in part.
const CACHED_BYTES: u64 = 4 << 20;
/// Syncs that overlap share the file system's commits, which matters when thousands of files are dirty.
const CONCURRENT_SYNCS: usize = 16;
/// Keeps each piece of blocking work short, so that a node can stop in the middle of a checkpoint.
const SYNCS_PER_JOB: usize = 32;
const SYNC_LOCKS: usize = 256;
/// A frame that claims to be larger is damaged: no peer's message could have carried it.
const MAX_FRAME_BYTES: usize = 2 * MAX_BATCH_BYTES;

/// Something to be done to a copy's files. One copy's changes are made in order.
pub(super) enum Change {
    /// At position zero, the header is written too.
    Write { position: u64, bytes: Bytes, caching: Caching },
    /// Cuts off what lies past a sealed end.
    Truncate { position: u64 },
    /// Replaces the index file with these bytes.
    SaveIndex(Vec<u8>),
    /// Removes the segment file and the index.
    Remove,
}

/// Whether frames that are written belong in the system's cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caching {
    /// A reader is likely to need them.
    Keep,
    Avoid,
}

pub(super) struct Files {
    runtime: Runtime,
    pub disk: Arc<dyn Disk>,
    /// Files are opened and removed under this lock, so that the cache never holds a file whose name is gone.
    open: Mutex<LruCache<SegmentRef, Arc<dyn File>>>,
    /// The system tells only one caller that a file could not be written. So a file's syncs take turns, by these locks,
    /// and each lock remembers a failure for later syncs (R4).
    failed: [Mutex<bool>; SYNC_LOCKS],
    reclaimer: Reclaimer,
    syncs: metrics::Counter,
}

pub(super) fn log_path(segment: SegmentRef) -> String {
    format!("{DIRECTORY}/{}-{}-{}.log", segment.range, segment.id, segment.base)
}

pub(super) fn index_path(segment: SegmentRef) -> String {
    format!("{DIRECTORY}/{}-{}-{}.index", segment.range, segment.id, segment.base)
}

/// The segment that a file of [`DIRECTORY`] belongs to, and the file's extension.
pub(super) fn parse_name(name: &str) -> Option<(SegmentRef, &str)> {
    let (stem, extension) = name.split_once('.')?;
    let mut numbers = stem.splitn(3, '-').map(|number| number.parse().ok());
    let mut next = || numbers.next().flatten();
    Some((SegmentRef { range: RangeId(next()?), id: SegmentId(next()?), base: Offset(next()?) }, extension))
}

fn header(segment: SegmentRef) -> Vec<u8> {
    FORMAT.wrap(&stored::encode_segment_header(segment))
}

/// Writes frames that follow each other, past the system's cache.
pub(super) fn write_uncached(file: &dyn File, frames: &[Bytes], position: u64) -> io::Result<()> {
    file.write_uncached(&Vec::from_iter(frames.iter().map(|bytes| &bytes[..])), HEADER_LEN + position)
}

/// The same through the cache. The disk starts on a large write at once. Otherwise a checkpoint would start on all of
/// them, and stall rounds.
pub(super) fn write_cached(file: &dyn File, frames: &[Bytes], position: u64) -> io::Result<()> {
    match frames {
        [bytes] => file.write_early(bytes, HEADER_LEN + position),
        _ => file.write_early(&frames.concat(), HEADER_LEN + position),
    }
}

/// What the system may drop from its cache because a copy has grown between these positions.
pub(super) fn left_behind(from: u64, to: u64) -> Range<u64> {
    let kept_from = |end: u64| (end / CACHED_BYTES).saturating_sub(1) * CACHED_BYTES;
    kept_from(from)..kept_from(to)
}

impl Files {
    pub fn new(runtime: &Runtime, open_files: usize, reclaimer: Reclaimer) -> Self {
        let open = Mutex::new(LruCache::new(NonZeroUsize::new(open_files).unwrap_or(NonZeroUsize::MIN)));
        let failed = std::array::from_fn(|_| Mutex::new(false));
        let syncs = runtime.counter("rangelog_disk_syncs_total");
        Self { runtime: runtime.clone(), disk: runtime.disk().clone(), open, failed, reclaimer, syncs }
    }

    /// Runs `work` on a disk thread.
    pub async fn blocking<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let files = self.clone();
        self.runtime.blocking(move || work(&files)).await
    }

    pub fn sync(&self, file: &dyn File) -> io::Result<()> {
        self.syncs.increment(1);
        file.sync()
    }

    pub fn sync_copy(&self, segment: SegmentRef, file: &dyn File) -> io::Result<()> {
        let mut failed = self.failed[segment.id.0 as usize % SYNC_LOCKS].lock();
        if *failed {
            return Err(io::Error::other("an earlier sync failed"));
        }
        self.sync(file).inspect_err(|_| *failed = true)
    }

    pub fn sync_dir(&self, directory: &str) -> io::Result<()> {
        self.syncs.increment(1);
        self.disk.sync_dir(directory)
    }

    pub fn replace(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        self.syncs.increment(2);
        self.disk.replace(path, bytes)
    }

    /// Makes these copies' files durable, names and all. One that has been removed meanwhile is passed over.
    pub async fn sync_copies(self: &Arc<Self>, copies: Vec<SegmentRef>) -> io::Result<()> {
        let sync = |files: &Self, segment| files.open(segment)?.map_or(Ok(()), |file| files.sync_copy(segment, &*file));
        let workers = copies.chunks(copies.len().div_ceil(CONCURRENT_SYNCS).max(1)).map(|assigned| async move {
            for job in assigned.chunks(SYNCS_PER_JOB) {
                let job = job.to_vec();
                self.blocking(move |files| job.into_iter().try_for_each(|segment| sync(files, segment))).await?;
            }
            io::Result::Ok(())
        });
        try_join_all(workers).await?;
        self.blocking(|files| files.sync_dir(DIRECTORY)).await
    }

    /// The bytes of frames that a copy's file has room for, if there is a file.
    pub fn len(&self, segment: SegmentRef) -> io::Result<Option<u64>> {
        self.open(segment)?.map(|file| Ok(file.size()?.saturating_sub(HEADER_LEN))).transpose()
    }

    /// Up to `len` bytes from `position`: fewer, or none, where the file is short, missing or unreadable. An error says
    /// nothing about the file, only that it could not be opened just now.
    pub fn read(&self, segment: SegmentRef, position: u64, len: usize) -> io::Result<Bytes> {
        let Some(file) = self.open(segment)? else { return Ok(Bytes::new()) };
        // One failure is too little to condemn a copy for.
        let read = || file.read_up_to(HEADER_LEN + position, len);
        Ok(read().or_else(|_| read()).unwrap_or_default().into())
    }

    /// About `wanted` bytes of the good frames that the file has between `at` and position `end`, and the whole of the
    /// first frame however large it is.
    pub fn read_frames(&self, segment: SegmentRef, at: Boundary, wanted: usize, end: u64) -> io::Result<Slice> {
        let available = (end - at.position) as usize;
        let mut bytes = self.read(segment, at.position, wanted.max(frame::HEADER_LEN).min(available))?;
        let slice = Slice::longest(segment, at, &bytes);
        if slice.frames.is_empty()
            && let Err(FrameError::Incomplete { needed }) = Frame::take(&mut bytes, segment.id)
            && needed <= available.min(MAX_FRAME_BYTES)
        {
            return Ok(Slice::longest(segment, at, &self.read(segment, at.position, needed)?));
        }
        Ok(slice)
    }

    /// Appends to `out` the bytes at each position, of the given size. Where [`Files::read`] would give fewer, they are
    /// made up with zeros, which are no frame.
    pub fn read_extents(&self, segment: SegmentRef, extents: &[(u64, usize)], out: &mut Vec<u8>) -> io::Result<()> {
        let file = self.open(segment)?;
        for &(position, len) in extents {
            let start = out.len();
            out.resize(start + len, 0);
            let mut read = |file: &Arc<dyn File>| file.read_at(&mut out[start..], HEADER_LEN + position).is_ok();
            if !file.as_ref().is_some_and(|file| read(file) || read(file)) {
                out[start..].fill(0);
            }
        }
        Ok(())
    }

    /// Whether the file begins as it should. It is opened afresh, to notice if its name is gone.
    pub fn has_header(&self, segment: SegmentRef) -> io::Result<bool> {
        self.open.lock().pop(&segment);
        let mut found = [0; HEADER_LEN as usize];
        Ok(self.open(segment)?.is_some_and(|file| file.read_at(&mut found, 0).is_ok() && found[..] == header(segment)))
    }

    pub fn load_index(&self, segment: SegmentRef) -> Option<Index> {
        Index::decode(&self.disk.read_whole(&index_path(segment)).ok()??).filter(|index| index.segment == segment)
    }

    /// As [`Files::apply`], on as many disk threads as the changes are worth.
    pub async fn flush(self: &Arc<Self>, changes: Vec<(SegmentRef, Change)>) -> io::Result<Vec<SegmentRef>> {
        let len = |(_, change): &(_, Change)| if let Change::Write { bytes, .. } = change { bytes.len() } else { 0 };
        let count = (changes.iter().map(len).sum::<usize>() / FLUSH_BYTES_PER_THREAD).clamp(1, MAX_FLUSH_THREADS);
        let mut jobs = Vec::from_iter((0..count).map(|_| Vec::new()));
        changes.into_iter().for_each(|(segment, change)| jobs[segment.id.0 as usize % count].push((segment, change)));
        let jobs = jobs.into_iter().filter(|job| !job.is_empty()).map(|job| self.blocking(|files| files.apply(job)));
        Ok(try_join_all(jobs).await?.concat())
    }

    /// Makes the changes, without syncing. Returns the copies whose file had vanished from under them.
    pub fn apply(&self, mut changes: Vec<(SegmentRef, Change)>) -> io::Result<Vec<SegmentRef>> {
        changes.sort_by_key(|(segment, _)| *segment);
        let mut changes = changes.into_iter().peekable();
        let mut vanished = Vec::new();
        while let Some((segment, change)) = changes.next() {
            match change {
                Change::Write { position, bytes, caching } => {
                    let (file, created) = self.open_or_create(segment)?;
                    vanished.extend((created && position > 0).then_some(segment));
                    if position == 0 || created {
                        file.write_at(&header(segment), 0)?;
                    }
                    let mut len = bytes.len();
                    let mut gathered = vec![bytes];
                    while let Some((_, Change::Write { bytes, .. })) = changes.next_if(|(owner, next)| {
                        let end = position + len as u64;
                        matches!(next, Change::Write { position, .. } if *owner == segment && *position == end)
                            && len < GATHERED_BYTES
                    }) {
                        len += bytes.len();
                        gathered.push(bytes);
                    }
                    match caching {
                        Caching::Avoid if len >= LEAST_UNCACHED_BYTES => write_uncached(&*file, &gathered, position)?,
                        _ => write_cached(&*file, &gathered, position)?,
                    }
                }
                Change::Truncate { position } => {
                    self.open(segment)?.map_or(Ok(()), |file| file.resize(HEADER_LEN + position))?;
                }
                Change::SaveIndex(bytes) => {
                    if let Err(error) = self.disk.create(&index_path(segment)).and_then(|file| file.write_at(&bytes, 0))
                    {
                        tracing::warn!(segment = %segment.id, %error, "cannot save an index; it will be rebuilt");
                    }
                }
                Change::Remove => self.remove(segment)?,
            }
        }
        Ok(vanished)
    }

    fn remove(&self, segment: SegmentRef) -> io::Result<()> {
        unless_missing(self.disk.remove(&index_path(segment)))?;
        // Freeing a large file's blocks is slow. This handle puts that off until the lock has been released.
        let Some(file) = self.open(segment)? else { return Ok(()) };
        let mut open = self.open.lock();
        open.pop(&segment);
        unless_missing(self.disk.remove(&log_path(segment)))?;
        drop(open);
        self.reclaimer.take(file);
        Ok(())
    }

    /// `None` if the copy has no file: only `apply` makes one.
    pub fn open(&self, segment: SegmentRef) -> io::Result<Option<Arc<dyn File>>> {
        let mut open = self.open.lock();
        unless_missing(open.try_get_or_insert(segment, || self.disk.open(&log_path(segment))).cloned())
    }

    fn open_or_create(&self, segment: SegmentRef) -> io::Result<(Arc<dyn File>, bool)> {
        if let Some(file) = self.open(segment)? {
            return Ok((file, false));
        }
        let file = self.disk.create(&log_path(segment))?;
        self.open.lock().put(segment, file.clone());
        Ok((file, true))
    }
}
