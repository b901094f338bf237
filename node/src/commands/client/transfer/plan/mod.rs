//! Works out how an import makes a topic's ranges again: it repeats their history, as far as the file still has it.
//!
//! Invariant: every record gets the offset that it had in its range.
//! An elastic topic's ranges keep their numbers too, unless retention has removed some of their ancestors.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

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
    /// Where the range ends before them.
    pub from: u64,
    pub records: u64,
    /// The records have labels: offsets in an elastic topic's partitions.
    pub is_labelled: bool,
    /// They have no labels, and take up every offset from `from` to the range's end, so a plain producer can store them.
    pub is_plain: bool,
}

/// Records of one range that follow one another in the file, at rising offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Section {
    pub range: u32,
    /// From the first record to the last.
    pub offsets: Range<u64>,
    pub records: u64,
    pub is_labelled: bool,
}

impl Section {
    /// Adds the file's next record to the sections so far.
    pub fn add(sections: &mut Vec<Self>, range: u32, offset: u64, is_labelled: bool) {
        let end = offset.saturating_add(1);
        let goes_on = |it: &&mut Self| it.range == range && it.is_labelled == is_labelled && it.offsets.end <= offset;
        match sections.last_mut().filter(goes_on) {
            Some(last) => {
                last.offsets.end = end;
                last.records += 1;
            }
            None => sections.push(Self { range, offsets: offset..end, records: 1, is_labelled }),
        }
    }
}

/// What a range of the file becomes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Remade {
    pub number: u32,
    /// A sealed range ends with its last record, whatever gap followed that.
    pub end: u64,
    pub is_sealed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// How many ranges the topic is created with.
    pub first_ranges: u32,
    pub steps: Vec<Step>,
    /// By their numbers in the file.
    pub ranges: BTreeMap<u32, Remade>,
    pub records: u64,
}

impl Plan {
    pub fn of(manifest: &Manifest, sections: &[Section]) -> anyhow::Result<Self> {
        let mut replay = Replay::new(manifest, sections);
        let mut unopened = manifest.ranges.iter().peekable();
        for section in sections {
            while let Some(saved) = unopened.next_if(|saved| saved.number <= section.range) {
                replay.open(saved)?;
            }
            replay.fill(section)?;
        }
        unopened.try_for_each(|saved| replay.open(saved))?;
        Ok(replay.finish())
    }
}

/// Follows the steps on a lineage of its own, and so knows which numbers the cluster will give.
struct Replay<'a> {
    manifest: &'a Manifest,
    is_elastic: bool,
    /// Where the records end, in each range of the file that has any.
    records_ends: BTreeMap<u32, u64>,
    plan: Plan,
    lineage: Lineage,
    filled: BTreeSet<u32>,
}

impl<'a> Replay<'a> {
    fn new(manifest: &'a Manifest, sections: &[Section]) -> Self {
        let lineages = manifest.ranges.iter().filter_map(|range| range.lineage.as_ref());
        let founding = Vec::from_iter(lineages.filter(|it| it.parents.is_empty()).map(SavedLineage::span));
        let has_all_founders =
            !founding.is_empty() && KeySpan::cover(founding.len() as u32).eq(founding.iter().copied());
        let founders = if has_all_founders { founding.len() as u32 } else { 1 };
        let is_elastic = manifest.is_elastic();
        let first_ranges = if is_elastic { founders } else { manifest.ranges.len() as u32 };
        Self {
            manifest,
            is_elastic,
            records_ends: sections.iter().map(|section| (section.range, section.offsets.end)).collect(),
            plan: Plan { first_ranges, ..Plan::default() },
            lineage: Lineage::new(founders),
            filled: BTreeSet::new(),
        }
    }

    /// Makes an empty range that starts where `saved` does.
    fn open(&mut self, saved: &SavedRange) -> anyhow::Result<()> {
        let range = if self.is_elastic { self.open_elastic(saved)? } else { self.plan.ranges.len() as u32 };
        self.plan.ranges.insert(saved.number, Remade { number: range, end: saved.start, is_sealed: false });
        if !self.records_ends.contains_key(&saved.number) && saved.end > saved.start {
            self.plan.steps.push(Step::AdvanceEnd { range, end: saved.end });
        }
        Ok(())
    }

    fn open_elastic(&mut self, saved: &SavedRange) -> anyhow::Result<u32> {
        let lineage = saved.lineage.as_ref().context(MALFORMED)?;
        let range = match lineage.parents.iter().find(|&&parent| self.manifest.range(parent).is_some()) {
            Some(parent) => self.open_child(self.plan.ranges.get(parent).context(MALFORMED)?.number, lineage)?,
            // Its ancestors are gone, so empty ranges stand in for them.
            None => self.carve(lineage.span())?,
        };
        if saved.start > 0 {
            let start = saved.start;
            self.plan.steps.extend([Step::AdvanceEnd { range, end: start }, Step::AdvanceStart { range, start }]);
        }
        self.filled.insert(range);
        Ok(range)
    }

    fn fill(&mut self, section: &Section) -> anyhow::Result<()> {
        let Section { ref offsets, records, is_labelled, .. } = *section;
        let misplaced = || format!("its records of range {} are out of place; use another copy", section.range);
        let saved = self.manifest.range(section.range).with_context(misplaced)?;
        let Remade { number: range, end: from, .. } = *self.plan.ranges.get(&saved.number).with_context(misplaced)?;
        let fits = from <= offsets.start && offsets.end <= saved.end && !self.is_sealed(range);
        ensure!(fits && is_labelled == self.manifest.is_labelled(saved), misplaced());

        let is_plain = !is_labelled && records == saved.end - from;
        self.plan.steps.push(Step::Fill(Fill { range, from, records, is_labelled, is_plain }));
        self.plan.ranges.entry(saved.number).and_modify(|remade| remade.end = offsets.end);
        self.plan.records += records;
        if offsets.end == self.records_ends[&saved.number] && saved.end > offsets.end {
            self.plan.steps.push(Step::AdvanceEnd { range, end: saved.end });
        }
        Ok(())
    }

    fn finish(mut self) -> Plan {
        for saved in &self.manifest.ranges {
            let Remade { number, end, .. } = self.plan.ranges[&saved.number];
            let is_sealed = self.is_sealed(number);
            let end = if is_sealed { end } else { saved.end };
            self.plan.ranges.insert(saved.number, Remade { number, end, is_sealed });
        }
        self.plan
    }

    fn is_sealed(&self, range: u32) -> bool {
        self.is_elastic && self.lineage.get(range).is_none_or(|kin| kin.end.is_some())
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
mod tests;
