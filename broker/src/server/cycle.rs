//! The walk over all ranges, one batch at a time.
//!
//! Promise: a cycle visits, once, every range that exists from its start to its end. Range ids only increase, so its
//! whole state is the next id and the last: deletions cannot make it skip a range, nor creations keep it from ending.

use rangelog_cluster::{Metadata, Range};
use rangelog_peer::RangeId;

#[derive(Default)]
pub(super) struct Cycle {
    /// The ids still to be visited, or `None` between cycles.
    pending: Option<std::ops::Range<RangeId>>,
}

pub(super) struct Batch<'a> {
    pub ranges: Vec<&'a Range>,
    pub ends_cycle: bool,
}

impl Cycle {
    /// The next `limit` ranges at most. After the batch that ends a cycle, the next one begins another.
    pub fn next_batch<'a>(&mut self, metadata: &'a Metadata, limit: usize) -> Batch<'a> {
        let pending = self.pending.take().unwrap_or(RangeId::default()..metadata.next_range_id());
        let mut left = metadata.ranges_from(pending.start).map(|range| &**range).take_while(|it| it.id < pending.end);
        let ranges = left.by_ref().take(limit).collect();
        self.pending = left.next().map(|next| next.id..pending.end);
        Batch { ranges, ends_cycle: self.pending.is_none() }
    }
}
