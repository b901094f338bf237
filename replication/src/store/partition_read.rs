//! Reads of one partition's frames in the local copy of a labelled segment.
//!
//! The promises are those of any read, and no byte of another partition is touched (E3).

use std::time::Duration;

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{ErrorKind, Offset, Result};
use rangelog_runtime::Sabotage;
use tokio::time::Instant;

use super::{
    Store,
    copy::{Boundary, fits_within},
    index::Index,
    partition_index::{IndexedFrame, Tally},
    read::{MAX_READ_BYTES, absent},
};
use crate::frame::Frame;

/// What a labelled segment has of one partition, from some offset on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionSpan {
    /// The segment.
    pub segment: SegmentRef,
    /// The partition.
    pub partition: u32,
    /// An offset in the partition.
    pub from: Offset,
    /// An offset in the range, below which everything is committed.
    pub until: Offset,
}

impl Store {
    /// Where the partitions stand at `end`.
    pub(crate) async fn tally(&self, segment: SegmentRef, end: Offset) -> Result<Tally> {
        self.reach(segment, end)?;
        self.with_index(segment, end, |index| index.partitions.tally(Boundary::start(segment), end)).await
    }

    /// The offset in its partition of a span's first batch with a record at or after `timestamp`.
    pub(crate) async fn seek_partition_time(&self, span: PartitionSpan, timestamp: i64) -> Result<Option<Offset>> {
        let PartitionSpan { segment, partition, from, until } = span;
        self.reach(segment, until)?;
        self.with_index(segment, until, |index| index.partitions.seek_time(partition, from, until, timestamp)).await
    }

    /// As [`Store::read_as`], of one partition and for a patient reader.
    pub(crate) async fn read_partition(&self, span: PartitionSpan, max_bytes: usize) -> Result<(Bytes, Duration)> {
        let PartitionSpan { segment, partition, from, until } = span;
        let until = until.min(self.reach(segment, segment.base + 1)?);
        let max_bytes = self.0.throttle.lock().piece(max_bytes.min(MAX_READ_BYTES), Instant::now());
        let mut fits = fits_within(max_bytes);
        let fits = |entry: &IndexedFrame| fits(entry.len as usize);
        let choose = |index: &Index| index.partitions.frames_of(partition, from, until).take_while(fits).collect();
        let entries: Vec<IndexedFrame> = self.with_index(segment, until, choose).await?;
        let lacking = || format!("this copy of segment {} lacks offset {from} of partition {partition}", segment.id);
        let first = *entries.first().ok_or_else(|| ErrorKind::Unavailable.error(lacking()))?;
        self.0.state.lock().note_read(segment, first.at.position);
        if self.0.runtime.sabotaged(Sabotage::ReadOtherPartitions) {
            self.read_slice(segment, first.at.offset..until, MAX_READ_BYTES).await?;
        }

        let (frames, fetched) = self.collect(segment, &entries).await?;
        let mut rest = frames.clone();
        let mut good_bytes = 0;
        for entry in &entries {
            let frame = Frame::take(&mut rest, segment.id).ok();
            if !frame.is_some_and(|it| it.batch.base_offset() == entry.at.offset && it.label.is_some()) {
                self.0.found_damage(segment, entry.at);
                break;
            }
            good_bytes += entry.len as usize;
        }
        if good_bytes == 0 {
            return Err(self.unreadable(segment, first.at.offset));
        }
        Ok((frames.slice(..good_bytes), self.0.throttle.lock().charge(fetched, Instant::now())))
    }

    /// The bytes of these frames, one after another and not yet verified, and how many had to come from the disk.
    async fn collect(&self, segment: SegmentRef, entries: &[IndexedFrame]) -> Result<(Bytes, u64)> {
        let (in_file, in_memory) = {
            let mut state = self.0.state.lock();
            let copy = state.live(segment).ok_or_else(|| absent(segment))?;
            let (in_file, recent) = entries.split_at(entries.partition_point(|it| it.at.position < copy.file_end()));
            let recent = recent.iter().map(|entry| copy.recent_frame(entry.at.position, entry.len as usize));
            (extents(in_file), recent.collect::<Option<Vec<_>>>().ok_or_else(|| absent(segment))?)
        };
        let mut bytes = Vec::with_capacity(entries.iter().map(|entry| entry.len as usize).sum());
        let mut fetched = 0;
        if !in_file.is_empty() {
            let read = self.with_files_counting(&mut fetched, move |files| {
                files.read_extents(segment, &in_file, &mut bytes).map(|()| bytes)
            });
            bytes = read.await?;
        }
        in_memory.iter().for_each(|frame| bytes.extend_from_slice(frame));
        Ok((bytes.into(), fetched))
    }
}

/// The position and the size of each group of neighbouring frames.
fn extents(entries: &[IndexedFrame]) -> Vec<(u64, usize)> {
    let groups = entries.chunk_by(|one, next| one.at.position + u64::from(one.len) == next.at.position);
    groups.map(|group| (group[0].at.position, group.iter().map(|entry| entry.len as usize).sum())).collect()
}
