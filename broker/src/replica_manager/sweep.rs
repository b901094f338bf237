//! A walk through every segment that the store or the metadata knows of, a few at a time.

use std::collections::BTreeSet;

use rangelog_cluster::Metadata;
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_replication::Store;

#[derive(Default)]
pub(super) struct Sweep {
    /// The last segment that was visited, or `None` before the first.
    after: Option<SegmentRef>,
}

impl Sweep {
    /// The next `limit` segments at most. After the last it begins again.
    pub fn next(&mut self, store: &Store, metadata: &Metadata, limit: usize) -> Vec<SegmentRef> {
        let mut segments = store.segments_after(self.after, limit);
        segments.extend(segments_after(metadata, self.after, limit));
        segments.sort_unstable();
        segments.dedup();
        segments.truncate(limit);
        self.after = segments.get(limit - 1).copied();
        segments
    }

    pub fn has_come_round(&self) -> bool {
        self.after.is_none()
    }
}

/// The next `limit` of the metadata's segments, by range and id.
fn segments_after(metadata: &Metadata, after: Option<SegmentRef>, limit: usize) -> Vec<SegmentRef> {
    let segments = metadata.ranges_from(after.map_or(RangeId(0), |after| after.range)).flat_map(move |range| {
        let first =
            after.filter(|after| after.range == range.id).map_or(SegmentId(0), |after| SegmentId(after.id.0 + 1));
        let active = range.active.as_ref().map(|active| active.segment);
        let unsealed = active.into_iter().chain(range.replacement.as_ref().map(|it| it.output.segment));
        let sealed = range.sealed.by_id_from(first, limit).into_iter().map(|sealed| sealed.segment);
        BTreeSet::from_iter(unsealed.filter(|segment| segment.id >= first).chain(sealed))
    });
    segments.take(limit).collect()
}
