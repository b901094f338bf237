//! Reads of the local copy.
//!
//! Invariant: every frame returned has just passed its checksum, is synced, and lies below the sealed end if there is
//! one (R5). Damage is an error and marks the copy; it is never taken for the end.

use std::{io, ops::Range, sync::atomic::Ordering, time::Duration};

use bytes::{Buf, Bytes};
use futures::future::OptionFuture;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use tokio::time::Instant;

use super::{
    Store,
    copy::{Boundary, Health, Slice},
    files::Files,
    index::{Index, SPAN_BYTES},
};
use crate::frame;

/// No read returns more, unless its one frame is larger.
pub(super) const MAX_READ_BYTES: usize = 16 << 20;
/// How much is read at a time to rebuild an index, or to verify a copy.
pub(super) const SCAN_BYTES: usize = 1 << 20;

/// One read, of whichever copy.
#[derive(Clone, Copy)]
pub(crate) struct Read {
    pub segment: SegmentRef,
    pub from: Offset,
    pub until: Offset,
    pub max_bytes: usize,
    /// The reader gives way to writes.
    pub is_patient: bool,
}

impl Store {
    /// Verified, whole, synced frames of the local copy, from the one that contains `from`: only those that start
    /// below `until`, up to `max_bytes` but at least one.
    ///
    /// It fails with `Damaged`, or with `Unavailable` if the copy does not reach `from`. The answer is never empty.
    pub async fn read(&self, segment: SegmentRef, from: Offset, until: Offset, max_bytes: usize) -> Result<Bytes> {
        Ok(self.read_slice(segment, from..until, max_bytes).await?.bytes)
    }

    /// As [`Store::read`]. It also returns the pause that a patient reader owes.
    pub(crate) async fn read_as(&self, read: Read) -> Result<(Slice, Duration)> {
        if !read.is_patient {
            return Ok((self.read_counting(read, &mut 0).await?, Duration::ZERO));
        }
        let max_bytes = self.0.throttle.lock().piece(read.max_bytes, Instant::now());
        let mut fetched = 0;
        let slice = self.read_counting(Read { max_bytes, ..read }, &mut fetched).await?;
        Ok((slice, self.0.throttle.lock().charge(fetched, Instant::now())))
    }

    pub(crate) async fn read_slice(&self, segment: SegmentRef, within: Range<Offset>, max: usize) -> Result<Slice> {
        let read = Read { segment, from: within.start, until: within.end, max_bytes: max, is_patient: false };
        self.read_counting(read, &mut 0).await
    }

    async fn read_counting(&self, read: Read, fetched: &mut u64) -> Result<Slice> {
        let Read { segment, from, until, .. } = read;
        if from < segment.base || from >= until {
            let why = format!("{from}..{until} is no part of segment {}, which starts at {}", segment.id, segment.base);
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        let until = until.min(self.reach(segment, from + 1)?);
        let max_bytes = read.max_bytes.min(MAX_READ_BYTES);
        let mut at = self.boundary_before(segment, from).await?;
        let mut past_damage = false;
        self.0.state.lock().note_read(segment, at.position);
        loop {
            let lead_in = if at.offset == from { 0 } else { SPAN_BYTES as usize };
            let slice = self.scan(segment, at, lead_in + max_bytes, fetched).await?;
            if slice.frames.is_empty() {
                // A boundary that was guessed must never be recorded: a repair would write at it.
                if !past_damage {
                    self.0.found_damage(segment, at);
                }
                let next =
                    self.step_over(segment, at).await?.filter(|next| at.offset < next.offset && next.offset <= from);
                at = next.ok_or_else(|| self.unreadable(segment, from))?;
                past_damage = true;
            } else if slice.to.offset <= from {
                at = slice.to;
            } else {
                let scanned = slice.bytes.len();
                return Ok(slice.answer(segment, from..until, max_bytes, scanned));
            }
        }
    }

    /// The base offset of the last frame below `end` that carries a producer table.
    pub(crate) async fn last_table(&self, segment: SegmentRef, end: Offset) -> Result<Offset> {
        let end = self.0.state.lock().live(segment).and_then(|copy| copy.summary.sealed).map_or(end, |e| e.min(end));
        self.reach(segment, end)?;
        self.with_index(segment, end, |index| index.last_table(end)).await?.ok_or_else(|| {
            ErrorKind::InvalidArgument.error(format!("segment {} has no producer table below {end}", segment.id))
        })
    }

    /// The base offset of the first batch in `from..until` with a record at or after `timestamp`.
    pub(crate) async fn seek_time(
        &self,
        segment: SegmentRef,
        from: Offset,
        until: Offset,
        timestamp: i64,
    ) -> Result<Option<Offset>> {
        let mut from = from.max(segment.base);
        while from < until {
            self.reach(segment, until)?;
            let candidate = self.with_index(segment, until, |index| index.first_candidate(from, timestamp)).await?;
            let Some(candidate) = candidate.filter(|&candidate| candidate < until) else { break };
            let slice = self.read_slice(segment, candidate..until, SPAN_BYTES as usize).await?;
            if let Some(frame) = slice.frames.iter().find(|frame| frame.batch.max_timestamp() >= timestamp) {
                return Ok(Some(frame.batch.base_offset()));
            }
            from = slice.to.offset;
        }
        Ok(None)
    }

    /// Where the copy's live records end, provided that this is not before `needed`.
    pub(super) fn reach(&self, segment: SegmentRef, needed: Offset) -> Result<Offset> {
        let summary = self.0.state.lock().live(segment).ok_or_else(|| absent(segment))?.summary;
        let end = summary.sealed.map_or(summary.end.offset, |sealed| sealed.min(summary.end.offset));
        if end >= needed {
            Ok(end)
        } else if summary.health == Health::Unknown && summary.sealed.is_some_and(|sealed| sealed >= needed) {
            Err(damaged(segment, end))
        } else {
            Err(ErrorKind::Unavailable.error(format!("this copy of segment {} ends at {end}", segment.id)))
        }
    }

    /// A boundary at or shortly before the frame that holds `offset`.
    pub(super) async fn boundary_before(&self, segment: SegmentRef, offset: Offset) -> Result<Boundary> {
        if offset == segment.base {
            return Ok(Boundary::start(segment));
        }
        if let Some(recent) = self.0.state.lock().live(segment).and_then(|copy| copy.recent_before(offset)) {
            return Ok(recent);
        }
        match self.with_index(segment, offset, |index| index.before(offset)).await {
            // The index stops at the damage, and the reader may be able to step over it.
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.with_index(segment, segment.base, |index| index.before(offset)).await
            }
            found => found,
        }
    }

    /// Asks a question of the index, once it covers everything below `end`.
    pub(super) async fn with_index<T>(
        &self,
        segment: SegmentRef,
        end: Offset,
        ask: impl FnOnce(&Index) -> T,
    ) -> Result<T> {
        // An index that is only a little behind, as a growing copy's is after loading, is extended in place.
        let behind = match self.0.state.lock().index(segment) {
            Some(index) if index.covered.offset >= end => return Ok(ask(index)),
            partial => partial.map(|index| index.covered),
        };
        let next =
            OptionFuture::from(behind.map(|covered| self.verify(segment, covered, SCAN_BYTES))).await.transpose()?;
        // Any other index is built here and then handed over, so that a full cache cannot take it away half-done.
        let loaded = match self.0.state.lock().index(segment) {
            Some(index) => {
                next.iter().for_each(|slice| index.extend(slice));
                if index.covered.offset >= end {
                    return Ok(ask(index));
                }
                Some(index.clone())
            }
            None => None,
        };
        let mut index = match loaded {
            Some(index) => index,
            None => self.with_files(move |it| Ok(it.load_index(segment))).await?.unwrap_or_else(|| Index::new(segment)),
        };
        let mut outcome = Ok(());
        while index.covered.offset < end && outcome.is_ok() {
            outcome = self.verify(segment, index.covered, SCAN_BYTES).await.map(|slice| index.extend(&slice));
        }
        let answer = outcome.map(|()| ask(&index));
        self.keep_index(segment, index);
        answer
    }

    fn keep_index(&self, segment: SegmentRef, index: Index) {
        let limit = self.0.config.index_bytes;
        let memory = index.memory();
        let mut state = self.0.state.lock();
        if let Some(copy) = state.live(segment)
            && copy.index.as_ref().is_none_or(|kept| kept.covered < index.covered)
        {
            copy.index = Some(Box::new(index));
        }
        state.index(segment);
        if self.0.index_growth.fetch_add(memory, Ordering::Relaxed) + memory > limit / 2 {
            self.0.index_growth.store(0, Ordering::Relaxed);
            state.trim_indexes(limit);
        }
    }

    /// As `scan` from a true boundary, but a bad first frame marks the copy and is an error.
    pub(super) async fn verify(&self, segment: SegmentRef, at: Boundary, wanted: usize) -> Result<Slice> {
        let slice = self.scan(segment, at, wanted, &mut 0).await?;
        if slice.frames.is_empty() {
            self.0.found_damage(segment, at);
            return Err(self.unreadable(segment, at.offset));
        }
        Ok(slice)
    }

    /// The error for a frame that was not in its file. A copy that was deleted during the read is not damaged: its
    /// segment may have been replaced, and the reader can go on in the new one (X3).
    pub(super) fn unreadable(&self, segment: SegmentRef, offset: Offset) -> Error {
        if self.0.state.lock().live(segment).is_some() { damaged(segment, offset) } else { absent(segment) }
    }

    /// About `wanted` bytes of good frames from `at`. There are none only if the first is bad. What had to come from
    /// the disk is added to `fetched`.
    pub(super) async fn scan(
        &self,
        segment: SegmentRef,
        at: Boundary,
        wanted: usize,
        fetched: &mut u64,
    ) -> Result<Slice> {
        let (file_end, worth_reading, recent) = {
            let mut state = self.0.state.lock();
            let copy = state.live(segment).ok_or_else(|| absent(segment))?;
            let in_memory = at.position >= copy.file_end();
            let limit = at.position + wanted as u64;
            let limit = copy.index.as_ref().map_or(limit, |index| index.worth_reading_to(limit));
            let recent = in_memory.then(|| copy.recent_from(at.position, wanted));
            (copy.file_end(), limit.saturating_sub(at.position) as usize, recent)
        };
        match recent.as_deref() {
            Some([only]) => Ok(Slice::about(segment, at, only, wanted)),
            Some(parts) => Ok(Slice::longest(segment, at, &parts.concat().into())),
            None => {
                let read = move |files: &Files| files.read_frames(segment, at, worth_reading, file_end);
                self.with_files_counting(fetched, read).await
            }
        }
    }

    /// Adds to `fetched` what had to come from the disk, if there are writes that this may have held up.
    pub(super) async fn with_files_counting<T: Send + 'static>(
        &self,
        fetched: &mut u64,
        read: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let counts = self.0.throttle.lock().is_writing(Instant::now());
        let counting = move |files: &Files| {
            let so_far = || if counts { files.disk.fetched_by_thread() } else { 0 };
            let before = so_far();
            Ok((read(files)?, so_far().saturating_sub(before)))
        };
        let (found, from_disk) = self.with_files(counting).await?;
        *fetched += from_disk;
        Ok(found)
    }

    /// Guesses the boundary after the bad frame at `at`, from the lengths that it claims.
    async fn step_over(&self, segment: SegmentRef, at: Boundary) -> Result<Option<Boundary>> {
        self.with_files(move |files| {
            let lengths = |position| {
                let mut header = files.read(segment, position, frame::HEADER_LEN)?;
                let mut field = || header.try_get_u32_le().map(u64::from).ok();
                let lengths = field().and(field()).zip(field());
                io::Result::Ok(lengths.map(|(lead, batch)| (frame::HEADER_LEN as u64 + lead, batch)))
            };
            let Some((lead, batch)) = lengths(at.position)? else { return Ok(None) };
            let position = at.position + lead + batch;
            let Some((lead, _)) = lengths(position)? else { return Ok(None) };
            let base = files.read(segment, position + lead, size_of::<u64>())?.try_get_u64();
            Ok(base.ok().map(|base| Boundary { position, offset: Offset(base) }))
        })
        .await
    }

    pub(super) async fn with_files<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.0.file_reads.acquire().await;
        let outcome = self.0.files.blocking(read).await;
        outcome.map_err(|error| ErrorKind::Unavailable.error(format!("cannot open a segment file: {error}")))
    }
}

pub(super) fn absent(segment: SegmentRef) -> Error {
    ErrorKind::Unavailable.error(format!("this node has no copy of segment {}", segment.id))
}

fn damaged(segment: SegmentRef, offset: Offset) -> Error {
    ErrorKind::Damaged.error(format!("this copy of segment {} is damaged at offset {offset}", segment.id))
}
