//! The table of this node's copies, in which one that nobody uses costs a few words and no time.
//!
//! A copy is **awake** while it is read or written, or has anything amiss. Any other is **resting**. So whatever looks
//! at copies again and again looks only at those that are awake, and a checkpoint writes only those that have changed.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::Bound,
};

use rangelog_peer::SegmentRef;

use super::{
    copy::{Boundary, Health, Summary},
    index::Index,
    local_copy::LocalCopy,
};

#[derive(Default)]
pub(super) struct Copies {
    awake: BTreeMap<SegmentRef, Awake>,
    resting: BTreeMap<SegmentRef, Resting>,
    /// The copies that have gone to rest or been removed, and are not as the catalog's base has them.
    unlike_base: BTreeSet<SegmentRef>,
}

struct Awake {
    copy: Box<LocalCopy>,
    /// How it rested. For as long as it is like that, waking has changed nothing for the catalog.
    was: Option<Resting>,
    /// It has been asked for since the last call of [`Copies::rest_unused`].
    is_used: bool,
}

/// All that there is to know of a sound copy whose frames are in its file.
#[derive(Clone, Copy)]
struct Resting {
    end: Boundary,
    max_timestamp: i64,
    fenced: bool,
    is_sealed: bool,
    /// Its index was [`Index::plain`].
    had_plain_index: bool,
}

impl Resting {
    /// `None` if the summary says more than this can.
    fn of(summary: &Summary) -> Option<Self> {
        let Summary { end, max_timestamp, fenced, .. } = *summary;
        let resting = Self { end, max_timestamp, fenced, is_sealed: summary.sealed.is_some(), had_plain_index: false };
        (resting.summary(summary.segment) == *summary).then_some(resting)
    }

    fn summary(&self, segment: SegmentRef) -> Summary {
        let Self { end, max_timestamp, fenced, is_sealed, .. } = *self;
        let sealed = is_sealed.then_some(end.offset);
        Summary { segment, end, max_timestamp, fenced, health: Health::Sound, sealed, damage: None }
    }
}

impl Awake {
    fn new(copy: LocalCopy, was: Option<Resting>) -> Self {
        Self { copy: Box::new(copy), was, is_used: true }
    }

    fn has_changed(&self) -> bool {
        self.was.is_none_or(|was| was.summary(self.copy.summary.segment) != self.copy.summary)
    }

    fn at_rest(&self) -> Option<Resting> {
        let copy = &*self.copy;
        let resting = Resting::of(&copy.summary).filter(|_| copy.is_quiet())?;
        let Some(index) = &copy.index else { return Some(resting) };
        let had_plain_index = index.is_plain(&copy.summary);
        // A copy that may grow again keeps its index, since nothing but a scan of the whole file would bring that back.
        (had_plain_index || copy.summary.fenced && index.is_cheap_to_load())
            .then_some(Resting { had_plain_index, ..resting })
    }
}

impl FromIterator<Summary> for Copies {
    fn from_iter<I: IntoIterator<Item = Summary>>(summaries: I) -> Self {
        let mut awake = BTreeMap::new();
        let resting = summaries.into_iter().filter_map(|summary| {
            let resting = Resting::of(&summary);
            awake.extend(resting.is_none().then(|| (summary.segment, Awake::new(LocalCopy::new(summary), None))));
            Some((summary.segment, resting?))
        });
        Self { resting: resting.collect(), awake, unlike_base: BTreeSet::new() }
    }
}

impl Copies {
    pub fn len(&self) -> usize {
        self.awake.len() + self.resting.len()
    }

    /// What is known of a copy, without waking it.
    pub fn summary(&self, segment: SegmentRef) -> Option<Summary> {
        self.if_awake(segment).map(|copy| copy.summary).or_else(|| Some(self.resting.get(&segment)?.summary(segment)))
    }

    pub fn if_awake(&self, segment: SegmentRef) -> Option<&LocalCopy> {
        self.awake.get(&segment).map(|awake| &*awake.copy)
    }

    /// Wakes a copy, if there is one.
    pub fn get_mut(&mut self, segment: SegmentRef) -> Option<&mut LocalCopy> {
        let awake = match self.awake.entry(segment) {
            Entry::Occupied(awake) => awake.into_mut(),
            Entry::Vacant(place) => {
                let was = self.resting.remove(&segment)?;
                let summary = was.summary(segment);
                let index = was.had_plain_index.then(|| Box::new(Index::plain(&summary)));
                place.insert(Awake::new(LocalCopy { index, ..LocalCopy::new(summary) }, Some(was)))
            }
        };
        awake.is_used = true;
        Some(&mut awake.copy)
    }

    /// Adds a copy of a segment that has none.
    pub fn insert(&mut self, copy: LocalCopy) {
        assert!(self.summary(copy.summary.segment).is_none(), "{:?} has a copy already", copy.summary.segment);
        self.awake.insert(copy.summary.segment, Awake::new(copy, None));
    }

    pub fn remove(&mut self, segment: SegmentRef) {
        self.awake.remove(&segment);
        self.resting.remove(&segment);
        self.unlike_base.insert(segment);
    }

    /// The copies between two bounds that are awake, in order.
    pub fn awake_mut(
        &mut self,
        within: impl std::ops::RangeBounds<SegmentRef>,
    ) -> impl DoubleEndedIterator<Item = &mut LocalCopy> {
        self.awake.range_mut(within).map(|(_, awake)| &mut *awake.copy)
    }

    /// The segments from `start` on, in order.
    pub fn segments(&self, start: Bound<SegmentRef>) -> impl Iterator<Item = SegmentRef> {
        let mut awake = self.awake.range((start, Bound::Unbounded)).map(|(&segment, _)| segment).peekable();
        let mut resting = self.resting.range((start, Bound::Unbounded)).map(|(&segment, _)| segment).peekable();
        std::iter::from_fn(move || match (awake.peek(), resting.peek()) {
            (Some(one), Some(other)) if other < one => resting.next(),
            _ => awake.next().or_else(|| resting.next()),
        })
    }

    /// Puts to rest the copies that can be, and have not been asked for since the last call.
    pub fn rest_unused(&mut self) {
        self.awake.retain(|&segment, awake| {
            let is_used = std::mem::take(&mut awake.is_used);
            let Some(resting) = (!is_used).then(|| awake.at_rest()).flatten() else { return true };
            self.unlike_base.extend(awake.has_changed().then_some(segment));
            self.resting.insert(segment, resting);
            false
        });
    }

    /// Forgets the catalog's base. What changes from now on is held against the next.
    pub fn begin_base(&mut self) {
        self.unlike_base.clear();
    }

    /// The next `limit` copies for a base. The pieces may be taken at different times, since whatever changes meanwhile
    /// is among [`Copies::changes`].
    pub fn piece_of_base(&mut self, start: Bound<SegmentRef>, limit: usize) -> Vec<Summary> {
        let segments = Vec::from_iter(self.segments(start).take(limit));
        let summary = |segment| match self.awake.get_mut(&segment) {
            Some(awake) => {
                awake.was = Resting::of(&awake.copy.summary);
                awake.copy.summary
            }
            None => self.resting[&segment].summary(segment),
        };
        segments.into_iter().map(summary).collect()
    }

    /// The copies that may differ from the base, and the segments that have none any more.
    pub fn changes(&self) -> (Vec<Summary>, Vec<SegmentRef>) {
        let awake = self.awake.iter().filter(|(_, awake)| awake.has_changed()).map(|(&segment, _)| segment);
        let mut changed = Vec::new();
        let mut removed = Vec::new();
        for segment in awake.filter(|it| !self.unlike_base.contains(it)).chain(self.unlike_base.iter().copied()) {
            match self.summary(segment) {
                Some(summary) => changed.push(summary),
                None => removed.push(segment),
            }
        }
        (changed, removed)
    }
}
