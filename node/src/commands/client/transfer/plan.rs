//! Works out how an import makes a topic's ranges again: it repeats their history, as far as the file still has it.
//!
//! Invariant: every record gets the offset that it had in its range.
//! An elastic topic's ranges keep their numbers too, unless retention has removed some of their ancestors.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use rangelog_protocol::{
    Offset,
    elastic::{KeySpan, Lineage, Parent},
};

use super::manifest::{Manifest, SavedLineage, SavedRange};

const MALFORMED: &str = "its ranges do not descend from one another; use another copy";

/// One thing to do to the new topic. Ranges have their new numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Fill(Fill),
    AdvanceStart { range: u32, start: u64 },
    AdvanceEnd { range: u32, end: u64 },
    Split(u32),
    Merge(u32),
}

/// Stores the file's next records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fill {
    pub range: u32,
    pub records: u64,
    /// The records have labels: offsets in an elastic topic's partitions.
    pub is_labelled: bool,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// How many ranges the topic is created with.
    pub first_ranges: u32,
    pub steps: Vec<Step>,
    /// The new number of each range in the file.
    pub numbers: BTreeMap<u32, u32>,
}

impl Plan {
    pub fn of(manifest: &Manifest) -> anyhow::Result<Self> {
        if manifest.is_elastic() {
            return Replay::of(manifest);
        }
        let mut plan = Self { first_ranges: manifest.ranges.len() as u32, ..Self::default() };
        for (number, saved) in (0..).zip(&manifest.ranges) {
            plan.fill(number, saved, false);
        }
        Ok(plan)
    }

    /// Fills an empty range that starts where `saved` does.
    fn fill(&mut self, range: u32, saved: &SavedRange, is_labelled: bool) {
        self.numbers.insert(saved.number, range);
        let mut next = saved.start;
        for run in &saved.runs {
            self.steps.extend((run.start > next).then_some(Step::AdvanceEnd { range, end: run.start }));
            self.steps.push(Step::Fill(Fill { range, records: run.end.saturating_sub(run.start), is_labelled }));
            next = run.end;
        }
        self.steps.extend((saved.end > next).then_some(Step::AdvanceEnd { range, end: saved.end }));
    }
}

/// Follows the steps on a lineage of its own, and so knows which numbers the cluster will give.
struct Replay {
    plan: Plan,
    lineage: Lineage,
    filled: BTreeSet<u32>,
}

impl Replay {
    fn of(manifest: &Manifest) -> anyhow::Result<Plan> {
        let ranges = manifest.ranges.iter().map(|range| Some((range, range.lineage.as_ref()?)));
        let ranges = ranges.collect::<Option<Vec<_>>>().context(MALFORMED)?;
        let is_saved = |number: &u32| manifest.ranges.binary_search_by_key(number, |it| it.number).is_ok();
        let founding = Vec::from_iter(ranges.iter().filter(|(_, it)| it.parents.is_empty()).map(|(_, it)| it.span()));
        let has_all_founders = KeySpan::cover(founding.len() as u32).eq(founding.iter().copied());
        let first_ranges = if has_all_founders { founding.len() as u32 } else { 1 };
        let plan = Plan { first_ranges, ..Plan::default() };
        let mut replay = Self { plan, lineage: Lineage::new(first_ranges), filled: BTreeSet::new() };

        for (saved, lineage) in ranges {
            let range = match lineage.parents.iter().find(|parent| is_saved(parent)) {
                Some(parent) => replay.open_child(*replay.plan.numbers.get(parent).context(MALFORMED)?, lineage)?,
                // Its ancestors are gone, so empty ranges stand in for them.
                None => replay.carve(lineage.span())?,
            };
            if saved.start > 0 {
                let start = saved.start;
                replay.plan.steps.extend([Step::AdvanceEnd { range, end: start }, Step::AdvanceStart { range, start }]);
            }
            replay.plan.fill(range, saved, manifest.is_labelled(saved));
            replay.filled.insert(range);
        }
        Ok(replay.plan)
    }

    fn open_child(&mut self, parent: u32, wanted: &SavedLineage) -> anyhow::Result<u32> {
        let kin = self.lineage.get(parent).context(MALFORMED)?;
        // The second child of a split is there already.
        if kin.end.is_none() && wanted.parents.len() == 1 {
            self.split(parent)?;
        } else if kin.end.is_none() {
            // If retention has removed the other parent, an empty range stands in for it.
            self.carve(kin.span.other_half().context(MALFORMED)?)?;
            self.merge(parent)?;
        }
        let child = self.lineage.route(wanted.span().first());
        ensure!(self.lineage.get(child).is_some_and(|kin| kin.span == wanted.span()), MALFORMED);
        Ok(child)
    }

    /// The active range with this span, for which wider ones are split.
    fn carve(&mut self, span: KeySpan) -> anyhow::Result<u32> {
        loop {
            let range = self.lineage.route(span.first());
            if self.lineage.get(range).is_some_and(|kin| kin.span == span) {
                return Ok(range);
            }
            ensure!(!self.filled.contains(&range), MALFORMED);
            self.split(range)?;
        }
    }

    fn split(&mut self, range: u32) -> anyhow::Result<()> {
        self.lineage.check_split(range).context(MALFORMED)?;
        self.succeed(&[range], Step::Split(range));
        Ok(())
    }

    fn merge(&mut self, range: u32) -> anyhow::Result<()> {
        let other = self.lineage.other_half(range).context(MALFORMED)?;
        self.succeed(&[range, other], Step::Merge(range));
        Ok(())
    }

    fn succeed(&mut self, parents: &[u32], step: Step) {
        self.lineage.succeed(&Vec::from_iter(parents.iter().map(|&number| Parent { number, end: Offset(0) })), true, 0);
        self.plan.steps.push(step);
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};

    use super::*;

    /// A lineage with the next offset of each range, changed as the cluster changes it.
    struct Model {
        lineage: Lineage,
        /// Where each range's last record ends, and where its next would go.
        ends: BTreeMap<u32, (u64, u64)>,
        /// The range, the span and the offset of each record, in the order stored.
        records: Vec<(u32, KeySpan, u64)>,
    }

    impl Model {
        fn new(ranges: u32) -> Self {
            Self { lineage: Lineage::new(ranges), ends: BTreeMap::new(), records: Vec::new() }
        }

        fn take(&mut self, step: Step) {
            match step {
                Step::Fill(Fill { range, records, .. }) => {
                    let kin = self.lineage.get(range).filter(|kin| kin.end.is_none()).expect("an active range");
                    let (end, next) = self.ends.entry(range).or_default();
                    self.records.extend((*next..*next + records).map(|at| (range, kin.span, at)));
                    *next += records;
                    *end = *next;
                }
                Step::AdvanceStart { range, start } => self.ends.entry(range).or_default().0 = start,
                Step::AdvanceEnd { range, end } => self.ends.entry(range).or_default().1 = end,
                Step::Split(range) => self.seal(vec![range]),
                Step::Merge(range) => self.seal(vec![range, self.lineage.other_half(range).unwrap()]),
            }
        }

        fn seal(&mut self, parents: Vec<u32>) {
            let ends = |number| self.ends.get(&number).copied().unwrap_or_default();
            let sealed = Vec::from_iter(parents.iter().map(|&number| Parent { number, end: Offset(ends(number).0) }));
            self.lineage.succeed(&sealed, true, 0);
        }

        fn manifest(&self) -> Manifest {
            let saved = self.lineage.iter().filter(|(_, kin)| !kin.is_drained).map(|(number, kin)| {
                let (end, next) = self.ends.get(&number).copied().unwrap_or_default();
                let runs = self.records.iter().filter(|it| it.0 == number).map(|it| it.2..it.2 + 1).collect();
                let parents = kin.parents.iter().map(|parent| parent.number).collect();
                let lineage = Some(SavedLineage { span: [kin.span.first(), kin.span.last()], parents });
                SavedRange { number, start: 0, end: if kin.end.is_some() { end } else { next }, runs, lineage }
            });
            Manifest { ranges: saved.collect(), ..Manifest::default() }
        }
    }

    #[test]
    fn any_history_is_repeated_with_the_same_offsets_whatever_retention_and_losses_have_taken() {
        for seed in 0..300 {
            let mut random = StdRng::seed_from_u64(seed);
            let mut old = Model::new(random.random_range(1..=5));
            for _ in 0..25 {
                let range = old.lineage.active().map(|(number, _)| number).choose(&mut random).unwrap();
                let next = old.ends.get(&range).map_or(0, |it| it.1);
                old.take(match random.random_range(0..8) {
                    0 | 1 => Step::Split(range),
                    2 | 3 if old.lineage.other_half(range).is_ok() => Step::Merge(range),
                    4 => Step::AdvanceEnd { range, end: next + 100 },
                    _ => Step::Fill(Fill { range, records: 2, is_labelled: false }),
                });
            }
            let trims = seed as usize % 3;
            for range in old.lineage.iter().map(|(number, _)| number).sample(&mut random, trims) {
                old.lineage.note_trimmed(range, false);
            }
            old.records.retain(|record| !old.lineage.get(record.0).unwrap().is_drained);
            old.records.sort_unstable();

            let plan = Plan::of(&old.manifest()).unwrap();
            let mut new = Model::new(plan.first_ranges);
            plan.steps.iter().for_each(|&step| new.take(step));
            old.records.iter_mut().for_each(|record| record.0 = plan.numbers[&record.0]);
            assert_eq!(new.records, old.records, "seed {seed}");
            let active = |model: &Model| Vec::from_iter(model.lineage.active().map(|(_, kin)| kin.span));
            assert_eq!(active(&new), active(&old), "seed {seed}");
            assert!(trims > 0 || plan.numbers.iter().all(|(old, new)| old == new), "seed {seed}");
        }
    }
}
