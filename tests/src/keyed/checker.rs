//! Judges the order in which each key's records were seen. It knows nothing of spans or lineage.
//!
//! A *view* is all that one reader was handed, or one group. In each, an acknowledged record must come after the one
//! that its producer sent before it with the same key, which covers both skipping and reordering.
//!
//! Kafka's consumer is a view too. Its places are partitions and offsets there, which must have no gaps.

use std::collections::{BTreeMap, BTreeSet};

use crate::history::RecordId;

/// Violations shown in a report. One fault tends to cause hundreds.
const SHOWN: usize = 6;

/// The number of a range or a partition, and an offset there.
pub(super) type Place = (u32, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Stored(Place),
    /// It is stored at this place in a partition, as a Kafka producer is told.
    StoredInPartition(Place),
    /// Its producer takes it for stored, and was not told where.
    Delivered,
    Refused,
    Unknown,
}

impl Fate {
    fn is_acknowledged(self) -> bool {
        matches!(self, Self::Stored(_) | Self::StoredInPartition(_) | Self::Delivered)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    Seen(RecordId, Place),
    Acknowledged(RecordId),
    Committed(RecordId),
}

/// The one view that may be handed a record again, until it is committed.
pub(super) const GROUP: &str = "the group";
/// The one view that reads by partition.
pub(super) const KAFKA: &str = "Kafka's consumer";

#[derive(Default)]
pub(super) struct Diary {
    /// Each record's key, and what its producer was told.
    pub sent: BTreeMap<RecordId, (u8, Fate)>,
    pub views: BTreeMap<&'static str, Vec<Step>>,
    /// Records were stored at format level 1, or a loss may have been accepted.
    pub may_have_gaps: bool,
    /// A Kafka producer whose records went by key before an upgrade, and go to the partition that it names after it.
    pub moved_producer: Option<u32>,
}

impl Diary {
    /// Gives the number of records that were seen, or the broken promises.
    pub fn check(&self) -> Result<usize, String> {
        let mut latest = BTreeMap::new();
        let mut previous = BTreeMap::new();
        for (&id, &(key, _)) in self.sent.iter().filter(|(_, (_, fate))| fate.is_acknowledged()) {
            previous.extend(latest.insert((id.producer, key), id).map(|before| (id, before)));
        }
        previous.retain(|id, _| Some(id.producer) != self.moved_producer);
        let told = |by_partition| {
            let place = |(&id, &(_, fate)): (&RecordId, &(u8, Fate))| match (fate, by_partition) {
                (Fate::Stored(place), false) | (Fate::StoredInPartition(place), true) => Some((id, place)),
                _ => None,
            };
            BTreeMap::from_iter(self.sent.iter().filter_map(place))
        };
        let mut in_ranges = told(false);
        let mut in_partitions = told(true);
        let mut next_offsets = BTreeMap::new();
        let mut broken = Vec::new();
        let mut count = 0;
        for (&view, steps) in &self.views {
            let mut seen = BTreeSet::new();
            let mut settled = BTreeSet::new();
            let places = if view == KAFKA { &mut in_partitions } else { &mut in_ranges };
            for &step in steps {
                let Step::Seen(id, place) = step else {
                    settled.insert(step);
                    continue;
                };
                let is_acknowledged = |id| settled.contains(&Step::Acknowledged(id));
                let is_committed = settled.contains(&Step::Committed(id));
                count += 1;
                let known = *places.entry(id).or_insert(place);
                let is_repeat = !seen.insert(id);
                let is_after_gap = view == KAFKA && next_offsets.insert(place.0, place.1 + 1).unwrap_or(0) != place.1;
                let fault = match previous.get(&id) {
                    _ if self.sent.get(&id).is_none_or(|it| it.1 == Fate::Refused) => {
                        "was refused or never sent".to_owned()
                    }
                    _ if known != place => format!("is duplicated, at {known:?} too"),
                    _ if is_repeat && (view != GROUP || is_committed) => "came again".to_owned(),
                    Some(before) if !seen.contains(before) => format!("overtook {before}"),
                    Some(before) if view == GROUP && places[before].0 != place.0 && !is_acknowledged(*before) => {
                        format!("overtook the acknowledgement of {before}")
                    }
                    _ if is_after_gap && !self.may_have_gaps => "follows a gap".to_owned(),
                    _ => continue,
                };
                broken.push(format!("for {view}, {id} at {place:?} {fault}"));
            }
        }
        if broken.is_empty() {
            return Ok(count);
        }
        let shown = broken[..broken.len().min(SHOWN)].join("\n  ");
        Err(format!("the elastic topic broke {} promises:\n  {shown}", broken.len()))
    }

    /// An acknowledged record that one of these views has not seen yet.
    pub fn unseen(&self, views: &[&str]) -> Option<String> {
        views.iter().find_map(|view| {
            let steps = self.views.get(view).into_iter().flatten();
            let seen = steps.filter_map(|step| if let Step::Seen(id, _) = step { Some(id) } else { None });
            let seen = BTreeSet::from_iter(seen);
            let (id, (_, fate)) = self.sent.iter().find(|(id, it)| it.1.is_acknowledged() && !seen.contains(id))?;
            Some(format!("{view} never got {id}, {fate:?}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: RecordId = RecordId { producer: 0, number: 0 };
    const SECOND: RecordId = RecordId { producer: 0, number: 1 };
    const PARENT: Step = Step::Seen(FIRST, (0, 5));
    const CHILD: Step = Step::Seen(SECOND, (1, 0));

    fn verdict(view: &'static str, steps: &[Step]) -> String {
        let sent = [(FIRST, (7, Fate::Stored((0, 5)))), (SECOND, (7, Fate::Stored((1, 0))))].into();
        let diary = Diary { sent, views: [(view, steps.to_vec())].into(), ..Diary::default() };
        diary.check().err().or_else(|| diary.unseen(&[view])).unwrap_or_default()
    }

    #[test]
    fn each_broken_promise_is_named() {
        assert_eq!(verdict("a reader", &[PARENT, CHILD]), "");
        assert_eq!(verdict(GROUP, &[PARENT, PARENT, Step::Acknowledged(FIRST), CHILD]), "");
        for (view, steps, fault) in [
            ("a reader", &[CHILD, PARENT][..], "overtook record 0"),
            ("a reader", &[PARENT, PARENT], "came again"),
            ("a reader", &[PARENT, Step::Seen(FIRST, (1, 1))], "is duplicated"),
            ("a reader", &[PARENT], "never got record 1"),
            (KAFKA, &[PARENT, CHILD], "follows a gap"),
            (GROUP, &[PARENT, CHILD], "overtook the acknowledgement"),
            (GROUP, &[PARENT, Step::Committed(FIRST), PARENT], "came again"),
        ] {
            assert!(verdict(view, steps).contains(fault), "{steps:?}");
        }
    }
}
