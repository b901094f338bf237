//! Serves a partition's unlabelled records, and crosses the gaps between them inside the node (E4).
//!
//! Clients are never sent an empty batch to move them past a gap. So a client that stands before a gap asks from the
//! same offset again and again, and the node remembers how far the gap is known to reach.

use std::{collections::VecDeque, num::NonZero, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rangelog_peer::SegmentId;
use rangelog_protocol::{Offset, Result, batch::Batch};
use rangelog_runtime::Sabotage;

use super::{
    ReadPath,
    sieve::{Sieve, Sifted},
    span::{Fetched, Selection, Span},
};
use crate::Log;

/// The size of one chunk from each of a topic's ranges, together. A range's share follows its part of the key space, so
/// that a chunk of every range can be kept at once.
const CHUNK_BYTES: usize = 2 << 20;
const MIN_CHUNK_BYTES: usize = 64 << 10;
const KEPT_BYTES: usize = 32 << 20;
const TURNS_KEPT: NonZero<usize> = NonZero::new(1024).unwrap();
const GAPS_KEPT: NonZero<usize> = NonZero::new(65_536).unwrap();

pub(super) struct Unlabelled {
    /// What was sifted lately, oldest first.
    chunks: Mutex<VecDeque<(SegmentId, Arc<Sifted>)>>,
    /// A consumer wants the same chunk for each of its partitions, so the readers of one segment take turns to sift it.
    turns: Mutex<LruCache<SegmentId, Arc<tokio::sync::Mutex<()>>>>,
    /// For a position that a client has asked from: the offset up to which there is no record.
    gaps: Mutex<LruCache<(Log, Offset), Offset>>,
}

impl Default for Unlabelled {
    fn default() -> Self {
        Self {
            chunks: Mutex::default(),
            turns: Mutex::new(LruCache::sparse(TURNS_KEPT)),
            gaps: Mutex::new(LruCache::sparse(GAPS_KEPT)),
        }
    }
}

impl Unlabelled {
    /// Where to look for the first record at or after `from`.
    pub fn past_gap(&self, log: Log, from: Offset) -> Offset {
        self.gaps.lock().get(&(log, from)).copied().unwrap_or(from)
    }

    pub fn note_gap(&self, log: Log, gap: std::ops::Range<Offset>) {
        self.gaps.lock().put((log, gap.start), gap.end);
    }

    /// Gives back the memory of the oldest chunk, so that a node whose readers have moved on keeps none.
    pub fn release_one(&self) {
        self.chunks.lock().pop_front();
    }

    fn chunk_with(&self, segment: SegmentId, offset: Offset) -> Option<Arc<Sifted>> {
        let chunks = self.chunks.lock();
        chunks.iter().find(|(of, sifted)| *of == segment && sifted.offsets.contains(&offset)).map(|(_, it)| it.clone())
    }

    fn keep(&self, segment: SegmentId, sifted: Arc<Sifted>) {
        let mut chunks = self.chunks.lock();
        chunks.push_back((segment, sifted));
        while chunks.iter().map(|(_, sifted)| sifted.bytes.max(MIN_CHUNK_BYTES)).sum::<usize>() > KEPT_BYTES {
            chunks.pop_front();
        }
    }
}

impl ReadPath {
    /// The selected batches of one chunk, or if there are none, where that ends.
    pub(super) async fn fetch_unlabelled(
        &self,
        span: &Span,
        selection: Selection,
        sieve: Sieve,
        max_bytes: usize,
    ) -> Result<Fetched> {
        let (sifted, pause) = self.sifted(span, sieve).await?;
        let own = sifted.batches.get(&selection.partition).map_or(&[][..], Vec::as_slice);
        let ahead = &own[own.partition_point(|batch| batch.end_offset() <= selection.from)..];
        let Some((last, others)) = ahead.split_last() else {
            let is_stuck = self.runtime.sabotaged(Sabotage::StopAtGap);
            let gap_end = if is_stuck { selection.from } else { sifted.offsets.end };
            return Ok(Fetched::gap(gap_end, pause));
        };
        // The last batch is stretched over the gap after it, so its reader reaches the next chunk or the log's end.
        let metadata = self.cluster.metadata();
        let log = metadata.partition_log(selection.topic, selection.partition);
        let last = last.stretched_to(log.map_or(sifted.offsets.end, |log| log.seek(sifted.offsets.end).from));
        Ok(Fetched::of(fitting(others.iter().cloned().chain([last]), max_bytes), pause))
    }

    /// A chunk that has the span's first offset, and the pause that is owed for reading it.
    async fn sifted(&self, span: &Span, sieve: Sieve) -> Result<(Arc<Sifted>, Duration)> {
        let Span { segment, from, until, ref sources, .. } = *span;
        let unlabelled = &self.unlabelled;
        let turn = unlabelled.turns.lock().get_or_insert(segment.id, Arc::default).clone();
        let _turn = turn.lock().await;
        if let Some(sifted) = unlabelled.chunk_with(segment.id, from + sieve.shift) {
            return Ok((sifted, Duration::ZERO));
        }
        let max_bytes = (CHUNK_BYTES >> sieve.span.depth()).max(MIN_CHUNK_BYTES);
        let (frames, pause) = self.replica.read_patiently(segment, from, until, max_bytes, sources).await?;
        let batches = Vec::from_iter(frames.into_iter().map(|frame| frame.batch));
        let work = batches.clone();
        let sifted = Arc::new(self.memory.decode(&batches, move || sieve.sift(&work, from)).await?);
        unlabelled.keep(segment.id, sifted.clone());
        Ok((sifted, pause))
    }
}

/// The first batch, and as many more as fit `max_bytes`.
fn fitting(batches: impl Iterator<Item = Batch>, max_bytes: usize) -> Vec<Batch> {
    let mut bytes = 0;
    let fits = |batch: &Batch| {
        let is_first = bytes == 0;
        bytes += batch.bytes().len();
        is_first || bytes <= max_bytes
    };
    batches.take_while(fits).collect()
}
