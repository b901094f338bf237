//! The ranges that one peer watches, and those of their commit points that it has not been sent.
//!
//! Invariant: there is one entry per watched range, so memory follows distinct ranges and never traffic.

use rangelog_peer::{HighWatermark, RangeId};
use rustc_hash::{FxHashMap, FxHashSet};

/// How often a healthy peer may reject a range before it is dropped. The usual cause, metadata that lags, is brief.
pub(super) const REJECTION_BUDGET: u32 = 5;

#[derive(Default)]
pub(super) struct Watches {
    watched: FxHashMap<RangeId, Watch>,
    pending: FxHashSet<RangeId>,
    /// Set aside until their retry, so that they hold up nothing else.
    rejected: FxHashSet<RangeId>,
    drains: u64,
}

#[derive(Default)]
struct Watch {
    watermark: HighWatermark,
    rejections: u32,
    /// The number of drains that had begun when the peer last asked for this range.
    renewed: u64,
}

impl Watches {
    pub fn watch(&mut self, range: RangeId) {
        self.watched.entry(range).or_default().renewed = self.drains;
    }

    pub fn forget(&mut self, range: RangeId) {
        self.watched.remove(&range);
        self.pending.remove(&range);
        self.rejected.remove(&range);
    }

    /// Notes a commit, and says whether there is now something to send.
    pub fn committed(&mut self, range: RangeId, watermark: HighWatermark) -> bool {
        let Some(watch) = self.watched.get_mut(&range) else { return false };
        watch.watermark = watch.watermark.max(watermark);
        !self.rejected.contains(&range) && self.pending.insert(range)
    }

    /// Swaps the pending set out, with each range's current commit point.
    pub fn drain(&mut self) -> Vec<(RangeId, HighWatermark)> {
        let marked = self.pending.len() + self.rejected.len();
        assert!(marked <= self.watched.len(), "{marked} ranges are marked, of {} watched", self.watched.len());
        self.drains += 1;
        let pending = std::mem::take(&mut self.pending).into_iter();
        pending.filter_map(|range| Some((range, self.watched.get(&range)?.watermark))).collect()
    }

    /// The connection failed, which is not the entries' fault and costs none of their budget.
    pub fn on_outage(&mut self, sent: impl Iterator<Item = RangeId>) {
        self.pending.extend(sent.filter(|range| self.watched.contains_key(range)));
    }

    pub fn on_accepted(&mut self, range: RangeId) {
        self.watched.entry(range).and_modify(|watch| watch.rejections = 0);
    }

    /// The peer had no reader left. The watch stays if the peer has renewed it since the drain began.
    pub fn on_unwatched(&mut self, range: RangeId) {
        if self.watched.get(&range).is_some_and(|watch| watch.renewed < self.drains) {
            self.forget(range);
        }
    }

    /// Says whether that used up the range's budget, and it was dropped.
    pub fn on_rejected(&mut self, range: RangeId) -> bool {
        let Some(watch) = self.watched.get_mut(&range) else { return false };
        watch.rejections += 1;
        if watch.rejections >= REJECTION_BUDGET {
            self.forget(range);
            return true;
        }
        self.pending.remove(&range);
        self.rejected.insert(range);
        false
    }

    pub fn has_rejected(&self) -> bool {
        !self.rejected.is_empty()
    }

    pub fn retry_rejected(&mut self) {
        self.pending.extend(self.rejected.drain());
    }
}
