//! Sealed segments, and a range's list of them, in which a change costs the same however long the list is.

use std::{cmp::Ordering, iter::Inspect, ops::Index, sync::Arc};

use bytes::Bytes;
use imbl::{OrdMap, Vector, ordmap::DiffItem, shared_ptr::DefaultSharedPtr, vector};
use rangelog_peer::{NodeId, SegmentId, SegmentRef};
use rangelog_protocol::Offset;

type Iter<'a> = Inspect<vector::Iter<'a, Arc<SealedSegment>, DefaultSharedPtr>, fn(&&Arc<SealedSegment>)>;

/// A segment that will never change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SealedSegment {
    /// Which segment.
    pub segment: SegmentRef,
    /// Bytes from this offset on are dead (R5).
    pub end: Offset,
    /// Its size.
    pub bytes: u64,
    /// Its newest record timestamp, or -1.
    pub max_timestamp: i64,
    /// When its last record was stored, by the cluster's clock. After a failover that is taken to be when it was sealed.
    pub stored_at: i64,
    /// The nodes that should hold it.
    pub replicas: Vec<NodeId>,
    /// The nodes that have a complete, sound copy.
    pub holders: Vec<NodeId>,
    /// Rises whenever a node may have been told to delete its copy, so that an older report of that copy is ignored.
    pub revision: u64,
    /// The producer table as of its end, once it has been vacated: that is then all that is left of it, and it has no
    /// bytes, replicas or holders.
    pub producers: Option<Bytes>,
    /// Its batches carry their offsets in an elastic topic's partitions.
    pub is_labelled: bool,
    /// What it holds of each of its range's partitions, in order. An unlabelled segment gets them by a census.
    pub holdings: Option<Arc<[Holding]>>,
    /// Present if it has replaced other segments. Its last frame then has the producer table as of its end (X4).
    pub rewritten: Option<Arc<Rewritten>>,
}

/// What is known of a segment that has replaced others, and may have gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewritten {
    /// How many records it has.
    pub records: u64,
    /// The offset after the last of them, or its base if it has none.
    pub records_end: Offset,
    /// The earliest [`SealedSegment::stored_at`] of the segments that its records came from.
    pub first_stored_at: i64,
}

/// What a sealed segment holds of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The partition.
    pub partition: u32,
    /// The offset there of the first record, counting those that compaction has removed.
    pub first: Offset,
    /// The offset after the last of the same. It is `first` if there never was one.
    pub end: Offset,
    /// How many records there are. There may be gaps between them.
    pub records: u64,
    /// The offset after the last record that is there, or else `first`.
    pub records_end: Offset,
}

impl Holding {
    /// A record at each of these offsets.
    pub fn full(partition: u32, offsets: std::ops::Range<Offset>) -> Self {
        let std::ops::Range { start: first, end } = offsets;
        Self { partition, first, end, records: end.0 - first.0, records_end: end }
    }
}

impl SealedSegment {
    /// The offset after its last record, or its base if it has none.
    pub fn records_end(&self) -> Offset {
        self.rewritten.as_ref().map_or(self.end, |rewritten| rewritten.records_end)
    }

    /// How many records it has.
    pub fn records(&self) -> u64 {
        self.rewritten.as_ref().map_or(self.end.0 - self.segment.base.0, |rewritten| rewritten.records)
    }

    /// See [`Rewritten::first_stored_at`].
    pub fn first_stored_at(&self) -> i64 {
        self.rewritten.as_ref().map_or(self.stored_at, |rewritten| rewritten.first_stored_at)
    }

    /// Whether one segment could take the place of this one and `next`.
    pub fn adjoins(&self, next: &Self) -> bool {
        self.end == next.segment.base && self.is_labelled == next.is_labelled
    }

    /// What it holds of a partition, if that is known.
    pub fn holding(&self, partition: u32) -> Option<Holding> {
        let holdings = self.holdings.as_ref()?;
        holdings.binary_search_by_key(&partition, |holding| holding.partition).ok().map(|at| holdings[at])
    }

    /// Every node that holds it or should, once each.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.replicas.iter().chain(self.holders.iter().filter(|node| !self.replicas.contains(node))).copied()
    }
}

/// Sealed segments, in the order of their offsets.
#[derive(Clone, Debug, Default)]
pub struct Segments {
    in_order: Vector<Arc<SealedSegment>>,
    /// The same segments by id, for diffs: two maps are compared without visiting the nodes that they share.
    by_id: OrdMap<SegmentId, Arc<SealedSegment>>,
    bytes: u64,
}

impl Segments {
    /// How many there are.
    pub fn len(&self) -> usize {
        self.in_order.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.in_order.is_empty()
    }

    /// The sum of their sizes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The oldest.
    pub fn first(&self) -> Option<&Arc<SealedSegment>> {
        self.in_order.front()
    }

    /// The newest.
    pub fn last(&self) -> Option<&Arc<SealedSegment>> {
        self.in_order.back()
    }

    /// The one with this id.
    pub fn get(&self, id: SegmentId) -> Option<&Arc<SealedSegment>> {
        self.by_id.get(&id).inspect(count_visit)
    }

    /// The first that ends after `offset`.
    pub fn first_beyond(&self, offset: Offset) -> Option<&Arc<SealedSegment>> {
        self.in_order.get(self.ending_by(offset)).inspect(count_visit)
    }

    /// The segments after those for which `is_before` holds, oldest first. The skipped ones must all be at the front.
    pub fn after(&self, is_before: impl Fn(&SealedSegment) -> bool) -> impl Iterator<Item = &SealedSegment> {
        let order = |sealed: &Arc<SealedSegment>| if is_before(sealed) { Ordering::Less } else { Ordering::Greater };
        let skipped = self.in_order.binary_search_by(order).unwrap_or_else(|at| at);
        (skipped..self.len()).map(|at| &self.in_order[at]).inspect(count_visit).map(|sealed| &**sealed)
    }

    /// The segments that end at or before `offset`, newest first.
    pub fn before(&self, offset: Offset) -> impl Iterator<Item = &SealedSegment> {
        (0..self.ending_by(offset)).rev().map(|at| &self.in_order[at]).inspect(count_visit).map(|sealed| &**sealed)
    }

    /// All of them, oldest first. Whatever runs after each change should use [`Segments::changed_since`] instead.
    pub fn iter(&self) -> Iter<'_> {
        self.in_order.iter().inspect(count_visit)
    }

    /// Those whose id is `first` or higher, by id.
    pub fn iter_from(&self, first: SegmentId) -> impl Iterator<Item = &Arc<SealedSegment>> {
        self.by_id.range(first..).map(|(_, sealed)| sealed).inspect(count_visit)
    }

    /// Those that were added, changed or removed since `earlier`, each as it last was.
    pub fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a Arc<SealedSegment>> {
        let latest = |item| match item {
            DiffItem::Add(_, it) | DiffItem::Remove(_, it) | DiffItem::Update { new: (_, it), .. } => it,
        };
        earlier.by_id.diff(&self.by_id).map(latest).inspect(count_visit)
    }

    /// How many segments this thread has looked at, so that tests can measure work without timing it.
    #[cfg(debug_assertions)]
    #[doc(hidden)]
    pub fn visits() -> u64 {
        VISITS.get()
    }

    /// Adds a segment at the place that its offsets give it.
    pub(super) fn insert(&mut self, sealed: SealedSegment) {
        let at = self.ending_by(sealed.segment.base);
        let has_room = self.in_order.get(at).is_none_or(|next| sealed.end <= next.segment.base);
        assert!(has_room, "{:?} overlaps another segment", sealed.segment);
        let sealed = Arc::new(sealed);
        self.bytes += sealed.bytes;
        self.by_id.insert(sealed.segment.id, sealed.clone());
        self.in_order.insert(at, sealed);
    }

    /// Stores a new state of a segment that is here.
    pub(super) fn update(&mut self, sealed: SealedSegment) {
        let sealed = Arc::new(sealed);
        let earlier = self.by_id.insert(sealed.segment.id, sealed.clone()).expect("the segment is here");
        assert_eq!((earlier.end, earlier.bytes), (sealed.end, sealed.bytes), "a sealed segment never changes");
        self.in_order.set(self.ending_by(sealed.end) - 1, sealed);
    }

    pub(super) fn remove(&mut self, id: SegmentId) -> Option<Arc<SealedSegment>> {
        let sealed = self.by_id.remove(&id)?;
        self.bytes -= sealed.bytes;
        Some(self.in_order.remove(self.ending_by(sealed.end) - 1))
    }

    /// How many end at or before `offset`.
    fn ending_by(&self, offset: Offset) -> usize {
        self.in_order.binary_search_by(|sealed| sealed.end.cmp(&offset)).map_or_else(|at| at, |at| at + 1)
    }
}

impl PartialEq for Segments {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.changed_since(other).next().is_none()
    }
}

impl Eq for Segments {}

impl Index<usize> for Segments {
    type Output = Arc<SealedSegment>;

    fn index(&self, position: usize) -> &Arc<SealedSegment> {
        &self.in_order[position]
    }
}

impl<'a> IntoIterator for &'a Segments {
    type Item = &'a Arc<SealedSegment>;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

impl FromIterator<SealedSegment> for Segments {
    fn from_iter<I: IntoIterator<Item = SealedSegment>>(sealed: I) -> Self {
        let mut segments = Self::default();
        sealed.into_iter().for_each(|sealed| segments.insert(sealed));
        segments
    }
}

#[cfg(debug_assertions)]
thread_local!(static VISITS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

fn count_visit(_: &&Arc<SealedSegment>) {
    #[cfg(debug_assertions)]
    VISITS.set(VISITS.get() + 1);
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;
    use rangelog_peer::RangeId;

    use super::*;
    use crate::metadata::tests::seeded;

    fn sealed(id: u64, revision: u64) -> SealedSegment {
        SealedSegment {
            segment: SegmentRef { range: RangeId(1), id: SegmentId(id), base: Offset(id * 10) },
            end: Offset(id * 10 + 10),
            bytes: id,
            max_timestamp: -1,
            stored_at: 0,
            replicas: Vec::new(),
            holders: Vec::new(),
            revision,
            producers: None,
            is_labelled: false,
            holdings: None,
            rewritten: None,
        }
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn it_agrees_with_a_plain_map_on_what_is_there_and_what_changed(
            count in 1..600_u64,
            steps in prop::collection::vec((0..4_u8, 0..600_u64), 0..40),
        ) {
            let earlier = Segments::from_iter((0..count).map(|id| sealed(id, 0)));
            let before = BTreeMap::from_iter((0..count).map(|id| (id, 0)));
            let mut segments = earlier.clone();
            let mut model = before.clone();
            for ((kind, pick), step) in steps.into_iter().zip(1..) {
                let id = if kind == 3 { model.keys().copied().next().unwrap_or(0) } else { pick % count };
                match kind {
                    0 => {
                        segments.insert(sealed(count + step, 0));
                        model.insert(count + step, 0);
                    }
                    1 if model.contains_key(&id) => {
                        segments.update(sealed(id, step));
                        model.insert(id, step);
                    }
                    _ => prop_assert_eq!(segments.remove(SegmentId(id)).is_some(), model.remove(&id).is_some()),
                }
            }
            prop_assert!(segments.iter().map(|it| (it.segment.id.0, it.revision)).eq(model.clone()));
            prop_assert_eq!(segments.bytes(), model.keys().sum::<u64>());
            let ids = BTreeSet::from_iter(before.keys().chain(model.keys()).copied());
            let changed = ids.into_iter().filter(|id| before.get(id) != model.get(id));
            prop_assert!(segments.changed_since(&earlier).map(|it| it.segment.id.0).eq(changed));
        }
    }
}
