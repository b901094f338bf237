//! The horizon: for each range, the furthest commit point that this frontend has heard of.
//!
//! Invariant: a horizon never moves back. Every source goes through the one `max` in [`Horizons::advance`], so news
//! may come late, twice or out of order. And it holds only commit points and sealed ends, never a replica's local
//! end (R8), so whatever lies below it can no longer be lost. The stable offset travels with it (T4).
//!
//! Readers and producers consult it directly, never through the actor's mailbox.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use dashmap::{DashMap, Entry, mapref::one::RefMut};
use parking_lot::Mutex;
use rangelog_cluster::{Metadata, Range};
use rangelog_peer::{HighWatermark, RangeId, SegmentId};
use rangelog_protocol::{Offset, elastic::PartitionOffsets};
use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::{sync::Notify, time::Instant};

/// Where news of a commit point came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This frontend handled the write.
    Acknowledgement,
    /// The primary's notify pump, because a reader here waits on the range.
    Notification,
    /// A probe on demand, because a read or an end-offset query reached the horizon.
    Probe,
    /// The reconcile cycle: the safety net under the other three.
    Reconcile,
    /// This node's own knowledge: a seal in the metadata, or a commit of which it is the primary.
    Local,
}

/// Which sources are heeded. All are, except in a test or benchmark of one of them alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sources {
    /// See [`Source::Acknowledgement`].
    pub acknowledgements: bool,
    /// See [`Source::Notification`].
    pub notifications: bool,
    /// See [`Source::Probe`].
    pub probes: bool,
    /// See [`Source::Reconcile`].
    pub reconcile: bool,
}

impl Default for Sources {
    fn default() -> Self {
        Self { acknowledgements: true, notifications: true, probes: true, reconcile: true }
    }
}

/// The horizons of all ranges.
pub struct Horizons {
    /// A guard of this map must never be held across an `await`.
    ranges: DashMap<RangeId, Horizon, FxBuildHasher>,
    /// Every range below this id has been seen in the metadata. One of them with no entry was deleted, and late news
    /// must not bring it back.
    seen_below: AtomicU64,
    next_watch: AtomicU64,
    sources: Sources,
}

/// How far a range may be read.
#[derive(Default)]
pub(crate) struct Bound {
    pub watermark: HighWatermark,
    pub tally: Option<Tally>,
}

/// Where the partitions of a labelled segment stood at one commit point.
#[derive(Clone)]
pub(crate) struct Tally {
    pub watermark: HighWatermark,
    /// The ends of those that have records in the segment.
    pub ends: PartitionOffsets,
    /// The stable offsets of those that have a transaction open.
    pub held: PartitionOffsets,
}

#[derive(Default)]
struct Horizon {
    watermark: HighWatermark,
    /// As of this high watermark or an earlier one. It is brought up to date only when a reader needs it.
    tally: Option<Box<Tally>>,
    /// When the primary last reported the commit point, other than to the reconcile cycle, which skips fresh ranges.
    refreshed: Option<Instant>,
    /// Boxed, since most ranges have none.
    watches: Option<Box<FxHashMap<u64, Arc<Signal>>>>,
}

impl Horizon {
    fn wake(&self, range: RangeId) {
        self.watches.iter().flat_map(|watches| watches.values()).for_each(|signal| signal.raise(range));
    }
}

impl Horizons {
    pub(crate) fn new(metadata: &Metadata, sources: Sources) -> Self {
        let ranges = metadata.ranges_from(RangeId::default());
        Self {
            ranges: ranges
                .map(|range| (range.id, Horizon { watermark: floor(metadata, range), ..Horizon::default() }))
                .collect(),
            seen_below: metadata.next_range_id().0.into(),
            next_watch: AtomicU64::default(),
            sources,
        }
    }

    /// The horizon of `range`, unless nothing is known of it.
    pub fn get(&self, range: RangeId) -> Option<HighWatermark> {
        self.ranges.get(&range).map(|horizon| horizon.watermark)
    }

    /// Merges news of a commit point, and wakes the range's readers if it is an advance.
    pub fn advance(&self, source: Source, range: RangeId, watermark: HighWatermark) {
        let Some(mut horizon) = self.heeds(source).then(|| self.entry(range)).flatten() else { return };
        let merged = horizon.watermark.merged(watermark);
        if merged != horizon.watermark {
            horizon.watermark = merged;
            horizon.wake(range);
        }
        if matches!(source, Source::Acknowledgement | Source::Notification | Source::Probe) {
            horizon.refreshed = Some(Instant::now());
        }
    }

    /// How far a reader of `range` may go.
    pub(crate) fn bound(&self, range: RangeId) -> Bound {
        let Some(horizon) = self.ranges.get(&range) else { return Bound::default() };
        Bound { watermark: horizon.watermark, tally: horizon.tally.as_deref().cloned() }
    }

    pub(crate) fn advance_tally(&self, range: RangeId, tally: Tally) {
        if let Some(mut horizon) = self.entry(range)
            && horizon.tally.as_ref().is_none_or(|known| known.watermark.point() < tally.watermark.point())
        {
            horizon.tally = Some(Box::new(tally));
        }
    }

    pub(crate) fn heeds(&self, source: Source) -> bool {
        match source {
            Source::Acknowledgement => self.sources.acknowledgements,
            Source::Notification => self.sources.notifications,
            Source::Probe => self.sources.probes,
            Source::Reconcile => self.sources.reconcile,
            Source::Local => true,
        }
    }

    pub(crate) fn refreshed(&self, range: RangeId) -> Option<Instant> {
        self.ranges.get(&range)?.refreshed
    }

    /// Makes the range's readers look again.
    pub(crate) fn wake(&self, range: RangeId) {
        if let Some(horizon) = self.ranges.get(&range) {
            horizon.wake(range);
        }
    }

    pub(crate) fn is_watched(&self, range: RangeId) -> bool {
        self.ranges.get(&range).is_some_and(|horizon| horizon.watches.is_some())
    }

    /// Has `signal` raised when one of `ranges` changes. A reader does this before it reads, so it misses no commit.
    pub(crate) fn watch(self: &Arc<Self>, signal: Arc<Signal>, ranges: Vec<RangeId>) -> Watch {
        let id = self.next_watch.fetch_add(1, SeqCst);
        for mut horizon in ranges.iter().filter_map(|&range| self.entry(range)) {
            horizon.watches.get_or_insert_default().insert(id, signal.clone());
        }
        Watch { horizons: self.clone(), id, ranges }
    }

    /// Updates the horizons from `old` metadata to `new`, visiting only the ranges that changed.
    pub(crate) fn follow(&self, old: &Metadata, new: &Metadata) {
        let changed = new.changed_ranges(old);
        for range in changed.iter().filter_map(|&range| new.range(range)) {
            self.advance(Source::Local, range.id, floor(new, range));
        }
        self.seen_below.store(new.next_range_id().0, SeqCst);

        // A range that came and went between the two is in neither, but a reader may have given it an entry.
        let created = self.among(old.next_range_id().0..new.next_range_id().0);
        let deleted = changed.into_iter().chain(created).filter(|&range| new.range(range).is_none());
        deleted.filter_map(|range| self.ranges.remove(&range)).for_each(|(range, horizon)| horizon.wake(range));

        // A topic may have gained ranges, which its waiting readers do not watch yet.
        let altered = new.changed_topics(old).into_iter().filter_map(|topic| old.topic_by_id(topic));
        altered.flat_map(|topic| topic.ranges.ids()).for_each(|range| self.wake(range));
    }

    /// Those of `ids` that have an entry, and perhaps others. A recovery skips billions of ids, so this walks either
    /// the ids or the map, whichever is smaller.
    fn among(&self, ids: std::ops::Range<u64>) -> Vec<RangeId> {
        if ids.end.saturating_sub(ids.start) <= self.ranges.len() as u64 {
            return ids.map(RangeId).collect();
        }
        let mut found: Vec<RangeId> = self.ranges.iter().map(|it| *it.key()).filter(|it| ids.contains(&it.0)).collect();
        found.sort_unstable();
        found
    }

    fn entry(&self, range: RangeId) -> Option<RefMut<'_, RangeId, Horizon>> {
        match self.ranges.entry(range) {
            Entry::Vacant(_) if range.0 < self.seen_below.load(SeqCst) => None,
            entry => Some(entry.or_default()),
        }
    }
}

/// What the metadata alone proves to be committed. It cannot tell which transactions have ended.
pub(crate) fn floor(metadata: &Metadata, range: &Range) -> HighWatermark {
    let commit = range.active.as_ref().map_or_else(|| range.sealed_end(), |active| active.segment.base);
    let plain = HighWatermark::plain(newest_segment(range), commit);
    if metadata.has_transactions(range) {
        HighWatermark { stable: Offset(0), is_settled: false, ..plain }
    } else {
        plain
    }
}

/// A sealed range gets no further segment, so its watermark must outrank any news that is still to come.
pub(crate) fn newest_segment(range: &Range) -> SegmentId {
    range.active.as_ref().map_or(SegmentId(u64::MAX), |active| active.segment.id)
}

/// Wakes one reader.
#[derive(Default)]
pub(crate) struct Signal {
    notify: Notify,
    /// The ranges that it was raised for. They are kept only for a reader that has too many to look at them all.
    ranges: Option<Mutex<BTreeSet<RangeId>>>,
}

impl Signal {
    /// A signal that remembers which ranges raised it, for [`Signal::take_ranges`].
    pub fn naming_ranges() -> Self {
        Self { notify: Notify::new(), ranges: Some(Mutex::default()) }
    }

    pub fn raise(&self, range: RangeId) {
        if let Some(ranges) = &self.ranges {
            ranges.lock().insert(range);
        }
        self.notify.notify_one();
    }

    /// Returns once it has been raised since this last returned.
    pub async fn raised(&self) {
        self.notify.notified().await;
    }

    /// The ranges that it was raised for since the last call.
    pub fn take_ranges(&self) -> BTreeSet<RangeId> {
        self.ranges.as_ref().map(|ranges| std::mem::take(&mut *ranges.lock())).unwrap_or_default()
    }
}

/// A reader's registration for the changes of some ranges. Dropping it ends the wake-ups.
pub(crate) struct Watch {
    horizons: Arc<Horizons>,
    id: u64,
    ranges: Vec<RangeId>,
}

impl Drop for Watch {
    fn drop(&mut self) {
        for mut horizon in self.ranges.iter().filter_map(|range| self.horizons.ranges.get_mut(range)) {
            horizon.watches.take_if(|watches| {
                watches.remove(&self.id);
                watches.is_empty()
            });
        }
    }
}
