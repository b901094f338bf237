//! Counts what is amiss with the ranges, at the cost of what has changed since the last count.

use std::{collections::BTreeSet, sync::Arc};

use crate::{Metadata, Range, Sweep};

/// What is amiss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ailments {
    /// See [`Metadata::under_replicated`].
    pub under_replicated: u64,
    /// The ranges that cannot be cleaned (C6).
    pub uncleanable: u64,
}

#[derive(Default)]
pub(crate) struct AilmentCounter {
    seen: Arc<Metadata>,
    /// Of the ranges alone.
    counted: Ailments,
}

impl AilmentCounter {
    /// It is safe to cancel.
    pub async fn count(&mut self, metadata: Arc<Metadata>) -> Ailments {
        // A change of members may leave any segment short of copies.
        if metadata.members().eq(self.seen.members()) {
            self.count_changes(&metadata);
        } else {
            let mut counted = Ailments::default();
            Sweep::visit_all(&metadata, |range| {
                counted.under_replicated += metadata.under_replicated_in(range);
                counted.uncleanable += u64::from(is_uncleanable(range));
            })
            .await;
            self.counted = counted;
        }
        let under_replicated = self.counted.under_replicated + metadata.missing_voters();
        self.seen = metadata;
        Ailments { under_replicated, ..self.counted }
    }

    fn count_changes(&mut self, metadata: &Metadata) {
        let seen = &*self.seen;
        let altered = metadata.changed_topics(seen).into_iter().filter_map(|id| metadata.topic_by_id(id));
        let resized = altered.filter(|is| seen.topic_by_id(is.id).is_some_and(|was| was.replicas != is.replicas));
        let resized = BTreeSet::from_iter(resized.flat_map(|topic| topic.ranges.ids()));
        let changed = metadata.changed_ranges(seen).into_iter().filter(|id| !resized.contains(id));
        for id in changed.chain(resized.iter().copied()) {
            let wants_other_copies = resized.contains(&id) || metadata.is_reassigned(seen, id);
            let short = |of: &Metadata| match wants_other_copies {
                true => of.range(id).map_or(0, |range| of.under_replicated_in(range)),
                false => metadata.changed_segments(seen, id).filter(|&it| of.is_under_replicated(it)).count() as u64,
            };
            let uncleanable = |of: &Metadata| u64::from(of.range(id).is_some_and(|range| is_uncleanable(range)));
            self.counted.under_replicated = self.counted.under_replicated + short(metadata) - short(seen);
            self.counted.uncleanable = self.counted.uncleanable + uncleanable(metadata) - uncleanable(seen);
        }
    }
}

fn is_uncleanable(range: &Range) -> bool {
    range.cleaning().obstacle.is_some()
}
