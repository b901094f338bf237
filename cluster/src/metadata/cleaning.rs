//! How far each range has been compacted, and when its tombstones may go (C3).
//!
//! Invariant: no record below a range's `cleaned_to` has an older one of its key, in that range or in an ancestor.
//! Records only ever disappear, so this stays true whichever nodes clean the range, and in whatever order they finish.

use std::{sync::Arc, time::Duration};

use rangelog_peer::messages::control::{self as stored, Pass};
use rangelog_protocol::{Offset, TopicId, cleanup::Compaction};

use super::{Metadata, Range, Ranges, SealedSegment};

/// Beyond this many, the passes that were nearest in time share an entry, so that some tombstones stay a little longer.
const MAX_TOMBSTONE_ENTRIES: usize = 32;

static UNCLEANED: Cleaning = Cleaning {
    cleaned_to: Offset(0),
    requested_to: Offset(0),
    tombstones: Vec::new(),
    expired: None,
    purge: None,
    obstacle: None,
};

/// The state of one range's compaction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cleaning {
    /// The records from this offset on are **dirty**: they have yet to displace the older ones of their keys.
    pub cleaned_to: Offset,
    /// An operator wants the range cleaned up to here, however little there is to gain.
    pub requested_to: Offset,
    /// The cleaned tombstones that no pass has found to be due yet, oldest first.
    pub tombstones: Vec<Tombstones>,
    /// Those that one has. Any of them that is left ended its log then, and goes in a pass after it no longer does.
    pub expired: Option<Purge>,
    /// The tombstones that have been removed.
    pub purge: Option<Purge>,
    /// Why it cannot be cleaned (C6).
    pub obstacle: Option<Arc<str>>,
}

/// The tombstones that one pass has cleaned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tombstones {
    /// They lie before this offset.
    pub end: Offset,
    /// The pass's number in its topic.
    pub pass: u64,
    /// When the older records of their keys were gone, by the cluster's clock.
    pub since_ms: i64,
}

/// Tombstones that have been removed, or may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Purge {
    /// The offset after the last of them.
    pub end: Offset,
    /// By the end of this pass, the older records of all their keys were gone.
    pub pass: u64,
}

impl Tombstones {
    /// When they may go, by the cluster's clock.
    pub fn due_ms(&self, compaction: &Compaction) -> i64 {
        after(self.since_ms, compaction.tombstone_age)
    }

    /// Their removal.
    pub fn as_purge(&self) -> Purge {
        Purge { end: self.end, pass: self.pass }
    }
}

impl SealedSegment {
    /// When it may first be cleaned, by the cluster's clock.
    pub fn cleanable_ms(&self, compaction: &Compaction) -> i64 {
        after(self.stored_at, compaction.min_lag)
    }
}

fn after(time_ms: i64, age: Duration) -> i64 {
    time_ms.saturating_add(age.as_millis().try_into().unwrap_or(i64::MAX))
}

impl Cleaning {
    /// Whether a reader may have seen a key whose tombstone it can no longer see (C4). It stands at `position`, and began
    /// when its topic had had this many [passes](Metadata::passes).
    pub fn has_purged_for(&self, position: Offset, passes: u64) -> bool {
        self.purge.is_some_and(|purge| position < purge.end && passes < purge.pass)
    }

    /// The offset after the last tombstone that has been removed.
    pub fn purged_to(&self) -> Offset {
        self.purge.map(|purge| purge.end).unwrap_or_default()
    }

    fn add_tombstones(&mut self, tombstones: Tombstones) {
        self.tombstones.push(tombstones);
        if self.tombstones.len() > MAX_TOMBSTONE_ENTRIES {
            let wait = |&at: &usize| self.tombstones[at + 1].since_ms - self.tombstones[at - 1].since_ms;
            // The oldest entry is never put off, so that some tombstones always come due.
            let nearest = (1..MAX_TOMBSTONE_ENTRIES).min_by_key(wait).expect("there are several");
            self.tombstones.remove(nearest);
        }
    }
}

impl Range {
    /// How far it has been compacted.
    pub fn cleaning(&self) -> &Cleaning {
        self.cleaning.as_deref().unwrap_or(&UNCLEANED)
    }

    /// Where its dirty records begin.
    pub fn dirty_from(&self) -> Offset {
        self.cleaning().cleaned_to.max(self.start)
    }

    /// The sealed segments that have dirty records, oldest first.
    pub fn dirty_segments(&self) -> impl Iterator<Item = &SealedSegment> {
        let from = self.dirty_from();
        self.sealed.after(move |sealed| sealed.end <= from)
    }

    pub(super) fn request_cleaning(&mut self) {
        let end = self.sealed_end();
        let cleaning = self.cleaning_mut();
        cleaning.requested_to = end;
        cleaning.obstacle = None;
    }

    pub(super) fn set_obstacle(&mut self, why: &str) {
        self.cleaning_mut().obstacle = (!why.is_empty()).then(|| why.into());
    }

    /// A range that retention has left no sealed segment has nothing to wait for, and no node to clean it.
    pub(super) fn settle_cleaning(&mut self) {
        if let Some(cleaning) = self.cleaning.as_mut().filter(|_| self.sealed.is_empty()).map(Arc::make_mut) {
            cleaning.tombstones.clear();
            cleaning.obstacle = None;
        }
    }

    pub(super) fn note_purge(&mut self, purge: Purge) {
        let known = self.cleaning_mut().purge.get_or_insert(purge);
        *known = Purge { end: known.end.max(purge.end), pass: known.pass.max(purge.pass) };
    }

    fn cleaning_mut(&mut self) -> &mut Cleaning {
        Arc::make_mut(self.cleaning.get_or_insert_default())
    }
}

impl Metadata {
    /// How many passes of compaction a topic's ranges have had together.
    pub fn passes(&self, topic: TopicId) -> u64 {
        self.passes.get(&topic).copied().unwrap_or(0)
    }

    pub(super) fn record_pass(&mut self, range: &mut Range, pass: &Pass) {
        let number = self.passes(range.topic) + 1;
        self.passes.insert(range.topic, number);
        let cleaning = range.cleaning_mut();
        let end = Offset(pass.end);
        if pass.has_tombstones && end > cleaning.cleaned_to {
            cleaning.add_tombstones(Tombstones { end, pass: number, since_ms: self.clock_ms().unwrap_or_default() });
        }
        let expired = cleaning.tombstones.extract_if(.., |tombstones| tombstones.end.0 <= pass.purged_to).last();
        cleaning.expired = expired.as_ref().map(Tombstones::as_purge).or(cleaning.expired);
        cleaning.cleaned_to = cleaning.cleaned_to.max(end);
        cleaning.obstacle = None;
    }

    /// Counts as a pass, so that only readers who begin after it may go through what it names.
    pub(super) fn advance_purge(&mut self, range: &mut Range, end: Offset) {
        if range.cleaning().purged_to() < end {
            let pass = self.passes(range.topic) + 1;
            self.passes.insert(range.topic, pass);
            range.note_purge(Purge { end, pass });
        }
    }

    /// Discards what is being made under settings that no longer hold. It may lack records that the new ones keep.
    pub(super) fn interrupt_cleaning(&mut self, ranges: &Ranges) {
        for id in ranges.ids() {
            if self.ranges[&id].replacement.is_some() || self.ranges[&id].cleaning().obstacle.is_some() {
                let range = Arc::make_mut(&mut self.ranges[&id]);
                range.replacement = None;
                range.set_obstacle("");
            }
        }
    }
}

impl From<Purge> for stored::Purge {
    fn from(Purge { end, pass }: Purge) -> Self {
        Self { end: end.0, pass }
    }
}

impl From<stored::Purge> for Purge {
    fn from(stored::Purge { end, pass }: stored::Purge) -> Self {
        Self { end: Offset(end), pass }
    }
}

impl From<&Cleaning> for stored::Cleaning {
    fn from(cleaning: &Cleaning) -> Self {
        let tombstones = |&Tombstones { end, pass, since_ms }| stored::Tombstones { end: end.0, pass, since_ms };
        Self {
            cleaned_to: cleaning.cleaned_to.0,
            requested_to: cleaning.requested_to.0,
            tombstones: cleaning.tombstones.iter().map(tombstones).collect(),
            expired: cleaning.expired.map(Into::into),
            purge: cleaning.purge.map(Into::into),
            obstacle: cleaning.obstacle.as_deref().map(str::to_owned),
        }
    }
}

impl From<stored::Cleaning> for Cleaning {
    fn from(cleaning: stored::Cleaning) -> Self {
        let tombstones = |stored::Tombstones { end, pass, since_ms }| Tombstones { end: Offset(end), pass, since_ms };
        Self {
            cleaned_to: Offset(cleaning.cleaned_to),
            requested_to: Offset(cleaning.requested_to),
            tombstones: cleaning.tombstones.into_iter().map(tombstones).collect(),
            expired: cleaning.expired.map(Into::into),
            purge: cleaning.purge.map(Into::into),
            obstacle: cleaning.obstacle.map(Arc::from),
        }
    }
}
