//! The summaries of segments that a node keeps. The least recently used go first.

use std::sync::Arc;

use lru::LruCache;
use rangelog_peer::{AbortedTransaction, SegmentId};

use super::outcomes::Summary;

/// Segments and their transactions, counted together. Each takes about 100 bytes.
const MAX_WEIGHT: usize = 256 << 10;

/// What a summary covers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Covered {
    /// A sealed segment, to its end.
    Whole(SegmentId),
    /// The first of an active segment's aborts, and nothing of what is open.
    Aborts(SegmentId),
}

pub(super) struct Summaries {
    kept: LruCache<Covered, Arc<Summary>>,
    weight: usize,
}

impl Default for Summaries {
    fn default() -> Self {
        Self { kept: LruCache::unbounded(), weight: 0 }
    }
}

impl Summaries {
    pub fn get(&mut self, covered: Covered) -> Option<Arc<Summary>> {
        self.kept.get(&covered).cloned()
    }

    pub fn put(&mut self, covered: Covered, summary: Arc<Summary>) {
        self.take(covered);
        while self.weight + summary.weight() > MAX_WEIGHT
            && let Some((_, evicted)) = self.kept.pop_lru()
        {
            self.weight -= evicted.weight();
        }
        self.weight += summary.weight();
        self.kept.put(covered, summary);
    }

    /// Adds the aborts that follow the first `known` of an active segment. `None` if those have been evicted meanwhile.
    pub fn extend(&mut self, id: SegmentId, known: usize, more: Vec<AbortedTransaction>) -> Option<Arc<Summary>> {
        let mut summary = self.take(Covered::Aborts(id)).unwrap_or_default();
        if summary.aborted.len() < known {
            return None;
        }
        if !more.is_empty() {
            Arc::make_mut(&mut summary).add_aborted(more);
        }
        self.put(Covered::Aborts(id), summary.clone());
        Some(summary)
    }

    fn take(&mut self, covered: Covered) -> Option<Arc<Summary>> {
        self.kept.pop(&covered).inspect(|summary| self.weight -= summary.weight())
    }
}
