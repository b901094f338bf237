//! Judges what the members of one group were handed, by the promises made to them. It knows nothing of grants or leases.
//!
//! A range's deliveries fall into *spells*, in each of which one member gets consecutive offsets. If one member holds
//! the range at a time, and only it can move the position, then a spell begins where the last one began or at an
//! offset that the last one's member acknowledged. Whatever else happens breaks a promise.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Anomaly, Violations};

/// What a member did to a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It was handed the record at `offset`, when those below `trimmed` may have been deleted.
    Delivered {
        /// The record's offset.
        offset: u64,
        /// The furthest that any client had asked to trim the range.
        trimmed: u64,
    },
    /// It acknowledged the records below this offset.
    Acknowledged(u64),
    /// It was told that the records below this offset will never come again.
    Committed(u64),
}

/// The judge of one group, which is told of each step as it happens. Clones share it.
#[derive(Clone, Default)]
pub struct Deliveries(Arc<Mutex<Judge>>);

#[derive(Default)]
struct Judge {
    ranges: BTreeMap<u32, Range>,
    delivered: usize,
    violations: Vec<(Anomaly, String)>,
}

#[derive(Default)]
struct Range {
    holder: Option<u32>,
    /// For each member, the offset that would continue its latest spell.
    next: BTreeMap<u32, u64>,
    /// Where the next spell may begin, unless this is the first.
    positions: BTreeSet<u64>,
    committed: u64,
}

impl Range {
    fn deliver(&mut self, member: u32, offset: u64, trimmed: u64) -> Option<(Anomaly, String)> {
        let continues = self.next.insert(member, offset + 1) == Some(offset);
        let holder = self.holder.replace(member);
        let mut fault = None;
        if !continues || holder != Some(member) {
            let positions = std::mem::replace(&mut self.positions, [offset].into());
            let anomaly = match positions.last() {
                _ if continues => Anomaly::Shared,
                Some(&furthest) if offset < furthest => Anomaly::Redelivered,
                _ => Anomaly::Skipped,
            };
            if offset > trimmed && !positions.contains(&offset) {
                fault =
                    Some((anomaly, format!("after member {holder:?} had left the position at one of {positions:?}")));
            }
        }
        if offset < self.committed {
            fault = Some((Anomaly::Redelivered, format!("after the group had committed {}", self.committed)));
        }
        fault
    }
}

impl Deliveries {
    /// Notes a step that has just been taken.
    pub fn note(&self, member: u32, number: u32, step: Step) {
        let judge = &mut *self.0.lock();
        let range = judge.ranges.entry(number).or_default();
        match step {
            Step::Delivered { offset, trimmed } => {
                judge.delivered += 1;
                judge.violations.extend(range.deliver(member, offset, trimmed).map(|(anomaly, when)| {
                    (anomaly, format!("range {number}: member {member} was handed offset {offset}, {when}"))
                }));
            }
            Step::Acknowledged(next) if range.holder == Some(member) => _ = range.positions.insert(next),
            Step::Acknowledged(_) => {}
            Step::Committed(next) => range.committed = range.committed.max(next),
        }
    }

    /// Notes that the group failed to make progress once the faults were over.
    pub fn stalled(&self, why: String) {
        self.0.lock().violations.push((Anomaly::Stalled, why));
    }

    /// The offset after the furthest record of a range that was handed to anybody.
    pub fn reached(&self, range: u32) -> u64 {
        self.0.lock().ranges.get(&range).and_then(|range| range.next.values().copied().max()).unwrap_or(0)
    }

    /// How many records were handed out, repeats included.
    pub fn count(&self) -> usize {
        self.0.lock().delivered
    }

    /// Whether every promise has been kept so far.
    pub fn verdict(&self) -> Result<(), Violations> {
        let violations = self.0.lock().violations.clone();
        if violations.is_empty() { Ok(()) } else { Err(Violations(violations)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Judges a story of one range. `a3` hands offset 3 to member a, `a>3` acknowledges below it and `a=3` commits.
    fn anomalies(story: &str, trimmed: u64) -> Vec<Anomaly> {
        let deliveries = Deliveries::default();
        for word in story.split(' ') {
            let offset = word[word.len() - 1..].parse().unwrap();
            let step = match word.as_bytes()[1] {
                b'>' => Step::Acknowledged(offset),
                b'=' => Step::Committed(offset),
                _ => Step::Delivered { offset, trimmed },
            };
            deliveries.note(word.as_bytes()[0].into(), 0, step);
        }
        deliveries.verdict().map_or_else(|found| found.anomalies().into_iter().collect(), |()| Vec::new())
    }

    #[test]
    fn an_acknowledgement_that_was_not_answered_may_or_may_not_count() {
        for story in ["a0 a1 a>2 b2", "a0 a1 a>2 b0", "a0 a1 a>1 a=1 a>2 a1", "a0 a>1 b1 b>2 a2"] {
            assert_eq!(anomalies(story, 0), [], "{story}");
        }
        assert_eq!(anomalies("a0 a5 b5", 5), []);
    }

    #[test]
    fn each_broken_promise_is_named() {
        for (story, anomaly) in [
            ("a1", Anomaly::Skipped),
            ("a0 a2", Anomaly::Skipped),
            ("a0 a1 a>1 b2", Anomaly::Skipped),
            ("a0 a1 b0 a>2 c2", Anomaly::Skipped),
            ("a0 a>1 a=1 b0", Anomaly::Redelivered),
            ("a0 a1 a>2 b0 a2", Anomaly::Shared),
        ] {
            assert_eq!(anomalies(story, 0), [anomaly], "{story}");
        }
    }
}
