//! A range's list of sealed segments, in which a change costs the same however long the list is.

use std::{cmp::Ordering, ops::Index, sync::Arc};

use imbl::{OrdMap, Vector, ordmap::DiffItem};
use rangelog_peer::SegmentId;
use rangelog_protocol::Offset;

use super::SealedSegment;

/// Up to this many are kept in one slice. That is a week of a quiet range, for which trees would cost far more memory.
const FEW: usize = 32;

/// Sealed segments, in the order of their offsets.
#[derive(Clone, Debug)]
pub struct Segments(Kept);

#[derive(Clone, Debug)]
enum Kept {
    Few(Arc<[SealedSegment]>),
    Many(Arc<Trees>),
}

#[derive(Clone, Debug, Default)]
struct Trees {
    in_order: Vector<Arc<SealedSegment>>,
    /// The same segments by id, for diffs: two maps are compared without visiting the nodes that they share.
    by_id: OrdMap<SegmentId, Arc<SealedSegment>>,
    totals: Totals,
}

#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    bytes: u64,
    tiered: usize,
    released: usize,
}

impl Totals {
    fn with(self, sealed: &SealedSegment, by: isize) -> Self {
        Self {
            bytes: self.bytes.strict_add_signed(by as i64 * sealed.bytes as i64),
            tiered: self.tiered.strict_add_signed(by * isize::from(sealed.object.is_some())),
            released: self.released.strict_add_signed(by * isize::from(sealed.is_released())),
        }
    }
}

impl Trees {
    fn insert(&mut self, at: usize, sealed: SealedSegment) {
        let sealed = Arc::new(sealed);
        self.totals = self.totals.with(&sealed, 1);
        self.by_id.insert(sealed.segment.id, sealed.clone());
        self.in_order.insert(at, sealed);
    }
}

impl Segments {
    /// How many there are.
    pub fn len(&self) -> usize {
        match &self.0 {
            Kept::Few(few) => few.len(),
            Kept::Many(trees) => trees.in_order.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The sum of their sizes.
    pub fn bytes(&self) -> u64 {
        self.totals().bytes
    }

    /// How many the object store has.
    pub fn tiered(&self) -> usize {
        self.totals().tiered
    }

    /// How many the object store alone has.
    pub fn released(&self) -> usize {
        self.totals().released
    }

    /// The oldest.
    pub fn first(&self) -> Option<&SealedSegment> {
        (!self.is_empty()).then(|| &self[0])
    }

    /// The newest.
    pub fn last(&self) -> Option<&SealedSegment> {
        Some(&self[self.len().checked_sub(1)?])
    }

    /// The one with this id.
    pub fn get(&self, id: SegmentId) -> Option<&SealedSegment> {
        self.find(id).inspect(count_visit)
    }

    /// The first that ends after `offset`.
    pub fn first_beyond(&self, offset: Offset) -> Option<&SealedSegment> {
        self.after(move |sealed| sealed.end <= offset).next()
    }

    /// The segments after those for which `is_before` holds, oldest first. The skipped ones must all be at the front.
    pub fn after(&self, is_before: impl Fn(&SealedSegment) -> bool) -> impl Iterator<Item = &SealedSegment> {
        self.at(self.partition_point(is_before)..self.len())
    }

    /// The segments that end at or before `offset`, newest first.
    pub fn before(&self, offset: Offset) -> impl Iterator<Item = &SealedSegment> {
        self.at(0..self.ending_by(offset)).rev()
    }

    /// All of them, oldest first. Whatever runs after each change should use [`Segments::changed_since`] instead.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &SealedSegment> + ExactSizeIterator + Clone {
        self.at(0..self.len())
    }

    /// Those that are not released, newest first. It looks no further back than the oldest of them.
    pub fn local(&self) -> impl Iterator<Item = &SealedSegment> {
        self.iter().rev().filter(|sealed| !sealed.is_released()).take(self.len() - self.released())
    }

    /// The first `limit` of those whose id is `first` or higher, by id.
    pub fn by_id_from(&self, first: SegmentId, limit: usize) -> Vec<&SealedSegment> {
        let mut found = match &self.0 {
            Kept::Few(few) => Vec::from_iter(few.iter().filter(|sealed| sealed.segment.id >= first)),
            Kept::Many(trees) => trees.by_id.range(first..).take(limit).map(|(_, sealed)| &**sealed).collect(),
        };
        found.sort_by_key(|sealed| sealed.segment.id);
        found.into_iter().take(limit).inspect(count_visit).collect()
    }

    /// Those that were added, changed or removed since `earlier`, each as it last was, by id.
    pub fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a SealedSegment> {
        let mut changed: Vec<&SealedSegment> = match (&earlier.0, &self.0) {
            (Kept::Few(before), Kept::Few(after)) if Arc::ptr_eq(before, after) => Vec::new(),
            (Kept::Many(before), Kept::Many(after)) => {
                let latest = |item| match item {
                    DiffItem::Add(_, it) | DiffItem::Remove(_, it) | DiffItem::Update { new: (_, it), .. } => it,
                };
                before.by_id.diff(&after.by_id).map(latest).map(Arc::as_ref).collect()
            }
            _ => {
                let all = |of: &'a Self| (0..of.len()).map(move |at| &of[at]);
                let removed = all(earlier).filter(|was| self.find(was.segment.id).is_none());
                all(self).filter(|is| earlier.find(is.segment.id) != Some(is)).chain(removed).collect()
            }
        };
        changed.sort_by_key(|sealed| sealed.segment.id);
        changed.into_iter().inspect(count_visit)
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
        let has_room = at == self.len() || sealed.end <= self[at].segment.base;
        assert!(has_room, "{:?} overlaps another segment", sealed.segment);
        match &mut self.0 {
            Kept::Few(few) => *self = Self::in_order([&few[..at], &[sealed], &few[at..]].concat()),
            Kept::Many(trees) => Arc::make_mut(trees).insert(at, sealed),
        }
    }

    /// Stores a new state of a segment that is here.
    pub(super) fn update(&mut self, sealed: SealedSegment) {
        let at = self.ending_by(sealed.end) - 1;
        let facts = |it: &SealedSegment| (it.segment, it.end, it.bytes);
        assert_eq!(facts(&self[at]), facts(&sealed), "a sealed segment never changes");
        match &mut self.0 {
            Kept::Few(few) => Arc::make_mut(few)[at] = sealed,
            Kept::Many(trees) => {
                let Trees { in_order, by_id, totals } = Arc::make_mut(trees);
                let sealed = Arc::new(sealed);
                *totals = totals.with(&in_order[at], -1).with(&sealed, 1);
                by_id.insert(sealed.segment.id, sealed.clone());
                in_order.set(at, sealed);
            }
        }
    }

    pub(super) fn remove(&mut self, id: SegmentId) -> Option<SealedSegment> {
        let sealed = self.find(id)?.clone();
        let at = self.ending_by(sealed.end) - 1;
        match &mut self.0 {
            Kept::Few(few) => *few = [&few[..at], &few[at + 1..]].concat().into(),
            Kept::Many(trees) => {
                let Trees { in_order, by_id, totals } = Arc::make_mut(trees);
                *totals = totals.with(&sealed, -1);
                by_id.remove(&id);
                in_order.remove(at);
            }
        }
        Some(sealed)
    }

    fn in_order(segments: Vec<SealedSegment>) -> Self {
        if segments.is_empty() {
            return Self::default();
        } else if segments.len() <= FEW {
            return Self(Kept::Few(segments.into()));
        }
        let mut trees = Trees::default();
        segments.into_iter().enumerate().for_each(|(at, sealed)| trees.insert(at, sealed));
        Self(Kept::Many(Arc::new(trees)))
    }

    fn totals(&self) -> Totals {
        match &self.0 {
            Kept::Few(few) => few.iter().fold(Totals::default(), |totals, sealed| totals.with(sealed, 1)),
            Kept::Many(trees) => trees.totals,
        }
    }

    fn find(&self, id: SegmentId) -> Option<&SealedSegment> {
        match &self.0 {
            Kept::Few(few) => few.iter().rfind(|sealed| sealed.segment.id == id),
            Kept::Many(trees) => trees.by_id.get(&id).map(Arc::as_ref),
        }
    }

    fn at(
        &self,
        positions: std::ops::Range<usize>,
    ) -> impl DoubleEndedIterator<Item = &SealedSegment> + ExactSizeIterator + Clone {
        positions.map(|at| &self[at]).inspect(count_visit)
    }

    /// How many end at or before `offset`.
    fn ending_by(&self, offset: Offset) -> usize {
        self.partition_point(|sealed| sealed.end <= offset)
    }

    fn partition_point(&self, is_before: impl Fn(&SealedSegment) -> bool) -> usize {
        match &self.0 {
            Kept::Few(few) => few.partition_point(is_before),
            Kept::Many(trees) => {
                let order = |it: &Arc<SealedSegment>| if is_before(it) { Ordering::Less } else { Ordering::Greater };
                trees.in_order.binary_search_by(order).unwrap_or_else(|at| at)
            }
        }
    }
}

impl Default for Segments {
    fn default() -> Self {
        Self(Kept::Few(Arc::default()))
    }
}

impl PartialEq for Segments {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.changed_since(other).next().is_none()
    }
}

impl Eq for Segments {}

impl Index<usize> for Segments {
    type Output = SealedSegment;

    fn index(&self, position: usize) -> &SealedSegment {
        match &self.0 {
            Kept::Few(few) => &few[position],
            Kept::Many(trees) => &trees.in_order[position],
        }
    }
}

impl FromIterator<SealedSegment> for Segments {
    /// They must come in order.
    fn from_iter<I: IntoIterator<Item = SealedSegment>>(sealed: I) -> Self {
        let segments = Vec::from_iter(sealed);
        assert!(segments.is_sorted_by(|one, next| one.end <= next.segment.base), "segments overlap");
        Self::in_order(segments)
    }
}

#[cfg(debug_assertions)]
thread_local!(static VISITS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

fn count_visit(_: &&SealedSegment) {
    #[cfg(debug_assertions)]
    VISITS.set(VISITS.get() + 1);
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;
    use rangelog_peer::{Nodes, RangeId, SegmentRef};

    use super::*;
    use crate::metadata::tests::seeded;

    fn sealed(id: u64, revision: u64) -> SealedSegment {
        SealedSegment {
            segment: SegmentRef { range: RangeId(1), id: SegmentId(id), base: Offset(id * 10) },
            end: Offset(id * 10 + 10),
            bytes: id,
            max_timestamp: -1,
            stored_at: 0,
            replicas: Nodes::default(),
            holders: Nodes::default(),
            revision,
            producers: None,
            is_labelled: false,
            holdings: None,
            rewritten: None,
            object: None,
        }
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn it_agrees_with_a_plain_map_on_what_is_there_and_what_changed(
            count in prop_oneof![1..50_u64, 1..600_u64],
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
