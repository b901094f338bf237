//! Judges a [`History`] by the promises made to clients. It knows nothing of how the cluster keeps them.
//!
//! A history is safe if each range could be one log that only grows, in which every operation takes effect between
//! its beginning and its end.

pub mod deliveries;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::history::{Action, History, Moment, Operation, Outcome, RecordId};

/// Violations shown in a report. One fault tends to cause hundreds.
const SHOWN: usize = 8;

/// A broken promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anomaly {
    /// An acknowledged record is not where its acknowledgement said.
    Lost,
    /// One record is at two offsets.
    Duplicated,
    /// A record lies before one that was sent, or acknowledged, ahead of it.
    Reordered,
    /// Two reads disagree about an offset, or a read returned bytes that nobody wrote.
    Changed,
    /// A read returned a record that had not been sent to that range.
    Phantom,
    /// A record is stored although its produce was refused.
    StoredThoughRefused,
    /// A read skipped or repeated an offset.
    Gap,
    /// A client was told that the log ends, or that an offset is out of range, short of what was already known.
    Stale,
    /// A client was told of an end that the log never reached.
    FalseEnd,
    /// A subscriber went past a record that was never handed out, or never acknowledged.
    Skipped,
    /// A group was handed a record that it had committed.
    Redelivered,
    /// Two members of a group were handed records of one range by turns.
    Shared,
    /// After the faults, a range took no record or could not be read to its end.
    Stalled,
}

/// All that is wrong with a history. Never empty.
#[derive(Clone, PartialEq, Eq)]
pub struct Violations(Vec<(Anomaly, String)>);

impl Violations {
    /// The kinds of promise that were broken.
    pub fn anomalies(&self) -> BTreeSet<Anomaly> {
        self.0.iter().map(|(anomaly, _)| *anomaly).collect()
    }
}

impl fmt::Display for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} violations, of kinds {:?}", self.0.len(), self.anomalies())?;
        self.0.iter().take(SHOWN).try_for_each(|(anomaly, what)| write!(f, "\n  {anomaly:?}: {what}"))
    }
}

impl fmt::Debug for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violations {}

/// Checks that no client was told anything wrong and, if calm was declared, that every range then made progress.
pub fn check(history: &History) -> Result<(), Violations> {
    let mut ranges: BTreeMap<u32, Vec<Operation>> = BTreeMap::new();
    for operation in history.operations() {
        ranges.entry(operation.range).or_default().push(operation);
    }
    let mut violations = Vec::new();
    for (number, operations) in &ranges {
        let mut range = Range::new(*number, operations, &mut violations);
        range.check_reads();
        range.check_acknowledgements();
        range.check_order();
        range.check_ends();
        if let Some(calm) = history.calm() {
            range.check_progress(calm);
        }
    }
    if ranges.is_empty() && history.calm().is_some() {
        violations.push((Anomaly::Stalled, "the clients did nothing at all".to_owned()));
    }
    if violations.is_empty() { Ok(()) } else { Err(Violations(violations)) }
}

/// One range's operations, and the log that they imply.
struct Range<'a> {
    number: u32,
    operations: &'a [Operation],
    produces: BTreeMap<RecordId, (&'a Operation, Outcome)>,
    /// The first record seen at each offset, and the first offset at which each record was seen.
    log: BTreeMap<u64, RecordId>,
    offsets: BTreeMap<RecordId, u64>,
    /// The furthest that any client knew the log to reach, from each moment on.
    known: BTreeMap<Moment, u64>,
    violations: &'a mut Vec<(Anomaly, String)>,
}

impl<'a> Range<'a> {
    fn new(number: u32, operations: &'a [Operation], violations: &'a mut Vec<(Anomaly, String)>) -> Self {
        let produces = BTreeMap::from_iter(operations.iter().filter_map(|operation| match operation.action {
            Action::Produce(id, outcome) => Some((id, (operation, outcome))),
            _ => None,
        }));
        let mut known: BTreeMap<_, _> = operations.iter().map(|op| (op.ended, proven_length(&op.action))).collect();
        let mut furthest = 0;
        for length in known.values_mut() {
            furthest = furthest.max(*length);
            *length = furthest;
        }
        Self { number, operations, produces, log: BTreeMap::new(), offsets: BTreeMap::new(), known, violations }
    }

    fn report(&mut self, anomaly: Anomaly, what: impl fmt::Display) {
        self.violations.push((anomaly, format!("range {}: {what}", self.number)));
    }

    fn known_before(&self, moment: Moment) -> u64 {
        self.known.range(..moment).next_back().map_or(0, |(_, length)| *length)
    }

    /// Below this offset, records may have been deleted by `moment`.
    fn trimmed_by(&self, moment: Moment) -> u64 {
        let trims = self.operations.iter().filter_map(|operation| match operation.action {
            Action::Trim(start) if operation.began < moment => Some(start),
            _ => None,
        });
        trims.max().unwrap_or(0)
    }

    /// Enters a record in the log, and returns the other record that was seen there, if there is one.
    fn place(&mut self, id: RecordId, offset: u64) -> Option<RecordId> {
        let first = *self.offsets.entry(id).or_insert(offset);
        if first != offset && self.log.get(&offset) != Some(&id) {
            self.report(Anomaly::Duplicated, format_args!("{id} is at offsets {first} and {offset}"));
        }
        Some(*self.log.entry(offset).or_insert(id)).filter(|other| *other != id)
    }

    fn check_reads(&mut self) {
        for read in self.operations {
            let Action::Read { from, records, .. } = &read.action else { continue };
            if let Some((due, (offset, _))) = (*from..).zip(records).find(|(due, (offset, _))| due != offset) {
                self.report(Anomaly::Gap, format_args!("a read from {from} gave offset {offset} in place of {due}"));
            }
            for &(offset, id) in records {
                let Some(id) = id else {
                    self.report(Anomaly::Changed, format_args!("offset {offset} holds bytes that nobody wrote"));
                    continue;
                };
                match self.produces.get(&id).filter(|(produce, _)| produce.began < read.ended) {
                    None => self.report(Anomaly::Phantom, format_args!("{id}, at {offset}, had not been sent here")),
                    Some((_, Outcome::Refused)) => {
                        self.report(Anomaly::StoredThoughRefused, format_args!("{id} is at {offset}"));
                    }
                    Some(_) => {}
                }
                if let Some(other) = self.place(id, offset) {
                    self.report(Anomaly::Changed, format_args!("offset {offset} was read as {other} and as {id}"));
                }
            }
        }
    }

    fn check_acknowledgements(&mut self) {
        for operation in self.operations {
            if let Action::Produce(id, Outcome::Acknowledged(offset)) = operation.action
                && let Some(other) = self.place(id, offset)
            {
                self.report(Anomaly::Lost, format_args!("{id} was acknowledged at {offset}, which holds {other}"));
            }
        }
    }

    /// A produce that was given up may still be on its way, so only acknowledged records bind those sent after them.
    fn check_order(&mut self) {
        let mut latest: Option<(RecordId, u64)> = None;
        for (id, offset) in self.offsets.clone() {
            let Some(&(produce, outcome)) = self.produces.get(&id) else { continue };
            if let Some((earlier, at)) = latest.filter(|(earlier, at)| earlier.producer == id.producer && *at > offset)
            {
                self.report(Anomaly::Reordered, format_args!("{id} is at {offset}, but {earlier} is at {at}"));
            } else if let known = self.known_before(produce.began)
                && offset < known
            {
                self.report(Anomaly::Reordered, format_args!("{id} is at {offset}; the log had reached {known}"));
            }
            if matches!(outcome, Outcome::Acknowledged(_)) {
                latest = Some((id, offset));
            }
        }
    }

    fn check_ends(&mut self) {
        let mut sent: Vec<Moment> = self.produces.values().map(|(produce, _)| produce.began).collect();
        sent.sort_unstable();
        for operation in self.operations {
            let known = self.known_before(operation.began);
            if let Some(end) = claimed_end(&operation.action) {
                if end < known {
                    self.report(Anomaly::Stale, format_args!("the end was given as {end}, after {known} was known"));
                }
                let sent = sent.partition_point(|began| *began < operation.ended) as u64;
                if end > sent {
                    self.report(Anomaly::FalseEnd, format_args!("the end was given as {end}, with {sent} sent"));
                }
            }
            if let Action::OutOfRange(offset) = operation.action
                && (self.trimmed_by(operation.ended)..=known).contains(&offset)
            {
                self.report(Anomaly::Stale, format_args!("{offset} was out of range, after {known} was known"));
            }
        }
    }

    /// The range must take a record, and a reader must then see all of it that was not trimmed.
    fn check_progress(&mut self, calm: Moment) {
        let operations = self.operations;
        let later = || operations.iter().filter(|operation| operation.began > calm);
        for operation in later() {
            if let Action::GaveUp(why) = &operation.action {
                self.report(Anomaly::Stalled, why);
            }
        }
        if !later().any(|operation| matches!(operation.action, Action::Produce(_, Outcome::Acknowledged(_)))) {
            self.report(Anomaly::Stalled, "no record was acknowledged after the faults ended");
        }
        let ends = later().filter(|operation| matches!(operation.action, Action::Read { .. }));
        let Some((end, asked)) = ends.filter_map(|read| Some((claimed_end(&read.action)?, read.began))).max() else {
            return self.report(Anomaly::Stalled, "no read reached the end after the faults ended");
        };
        let reads = later().filter_map(|operation| match &operation.action {
            Action::Read { records, .. } => Some(records),
            _ => None,
        });
        let read: BTreeSet<u64> = reads.flatten().map(|(offset, _)| *offset).collect();
        let start = self.trimmed_by(self.operations.iter().map(|operation| operation.ended).max().unwrap_or(calm));
        if let Some(offset) = (start..end).find(|offset| !read.contains(offset)) {
            self.report(Anomaly::Stalled, format_args!("offset {offset} was not read after the faults ended"));
        }
        // A produce that was given up may be stored even after that read, and a subscriber may then see it.
        let known = self.known_before(asked).max(end);
        if let Some((offset, id)) = self.log.range(end..known).next().map(|(offset, id)| (*offset, *id)) {
            self.report(Anomaly::Lost, format_args!("{id} was at {offset}, but the log ends at {end}"));
        }
    }
}

/// How long the log must be, once a client has been given this answer.
fn proven_length(action: &Action) -> u64 {
    match action {
        Action::Produce(_, Outcome::Acknowledged(offset)) => offset + 1,
        Action::Read { records, .. } => records.last().map_or(0, |(offset, _)| offset + 1),
        Action::End(end) => *end,
        _ => 0,
    }
}

/// Where this answer says that the log ends.
fn claimed_end(action: &Action) -> Option<u64> {
    match action {
        Action::Read { from, records, at_end: true } => Some(records.last().map_or(*from, |(offset, _)| offset + 1)),
        Action::End(end) => Some(*end),
        _ => None,
    }
}
