//! How far one range has been copied, and whether its source still goes on from there (M2).
//!
//! It is found afresh, from the range's own end, after every failure on either side. So it is never stored.

use std::time::Duration;

use rangelog_protocol::{
    Error, Offset, Result,
    batch::{Batch, Record},
};
use rangelog_runtime::{Runtime, Sabotage};

use super::batches::{self, Comparison};
use crate::{settings::LEAST_TOMBSTONE_AGE, source::Fetched};

/// Why a range does not go on.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Halt {
    /// It may, on another try.
    Setback(Error),
    /// It can no longer be the same as its source.
    Failure(String),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Setback(error)
    }
}

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// Where the range ends, once all that has been handed out here is stored.
    pub next: Offset,
    /// One of its last records, until the source has been seen to have the same. A source that was truncated may have
    /// grown past the range's end since, and then only this tells.
    pub specimen: Option<(Offset, Record)>,
    /// Whether the source may have compacted the specimen away.
    pub may_have_gaps: bool,
    /// Present if the topic is compacted.
    pub tombstones: Option<Tombstones>,
    /// While the range has nothing: where the source ended when its topic was made here. What was there before the
    /// mirror may expire without leaving a hole in the copy.
    pub backlog_end: Option<Offset>,
    /// Where the source started and where it was stable, at the last look. Nothing is fetched before the first.
    pub bounds: Option<(Offset, Offset)>,
}

/// A tombstone that was missed would bring its key back from the dead. The source keeps one for some time, so it can be
/// gone only if both the copy and the last record copied are older than that.
#[derive(Debug)]
pub(super) struct Tombstones {
    pub kept_for: Duration,
    pub made_ms: i64,
    /// The timestamp of the last record copied, if there is one.
    pub last_ms: Option<i64>,
}

impl Tombstones {
    fn may_be_gone(&self, now_ms: i64) -> bool {
        let age = |last_ms: i64| Duration::from_millis(now_ms.saturating_sub(last_ms.max(self.made_ms)).max(0) as u64);
        self.last_ms.is_some_and(|last_ms| age(last_ms) > self.kept_for.max(LEAST_TOMBSTONE_AGE))
    }
}

impl Progress {
    /// Takes in where the source starts and where it is stable. Both were asked for after `next` was reached.
    pub fn on_bounds(&mut self, runtime: &Runtime, start: Offset, stable: Offset) -> Result<(), Halt> {
        let next = self.next;
        if stable < next {
            return Err(Halt::Failure(format!(
                "the source has been truncated to offset {stable}, and the mirror is at {next}"
            )));
        }
        let may_skip =
            self.backlog_end.is_some_and(|end| start <= end) || runtime.sabotaged(Sabotage::MirrorSkipsExpired);
        if start > next && !may_skip {
            return Err(Halt::Failure(format!(
                "the source has deleted offsets {next} to {} before they were copied",
                start.0 - 1
            )));
        }
        self.specimen.take_if(|(offset, _)| *offset < start || runtime.sabotaged(Sabotage::MirrorTrustsSource));
        self.bounds = Some((start, stable));
        Ok(())
    }

    /// Where to fetch from, once the bounds are known.
    pub fn wanted(&self) -> Option<Offset> {
        let (start, _) = self.bounds?;
        Some(self.specimen.as_ref().map_or(self.next.max(start), |&(offset, _)| offset))
    }

    /// The batches to append. They count as stored from now on.
    pub fn on_fetched(&mut self, runtime: &Runtime, fetched: Fetched) -> Result<Vec<Batch>, Halt> {
        if Batch::is_old_format(&fetched.records) {
            return Err(Halt::Failure(
                "it has records in a format from before Kafka 0.11; let them expire, or delete them".to_owned(),
            ));
        }
        let asked = self.wanted();
        // Kafka's high watermark never falls under one leader. Rangelog gives a reader its own offset as the end when
        // only a gap lies ahead.
        let is_at_last_gap = fetched.records.is_empty() && fetched.high_watermark == asked;
        let mut sent = batches::parse(fetched)?;
        if runtime.sabotaged(Sabotage::MirrorAborted) {
            batches::sabotage(&mut sent);
        }
        if let Some((offset, record)) = &self.specimen {
            match batches::compare(&sent, *offset, record)?.or(is_at_last_gap.then_some(Comparison::Absent)) {
                None => return Ok(Vec::new()),
                Some(Comparison::Same) => {}
                Some(Comparison::Absent) if self.may_have_gaps => {}
                Some(_) => {
                    return Err(Halt::Failure(format!(
                        "the source has been truncated, and no longer has the record at offset {offset}"
                    )));
                }
            }
            self.specimen = None;
        }
        let run = match self.bounds {
            Some((_, stable)) if is_at_last_gap => batches::gap(self.next..stable),
            _ => batches::run(&sent, self.next)?,
        };
        if let Some(tombstones) = self.tombstones.as_mut().filter(|_| !run.is_empty()) {
            if tombstones.may_be_gone(runtime.now_ms()) && (is_at_last_gap || batches::has_gaps(&sent, self.next)) {
                return Err(Halt::Failure(
                    "it has been behind for longer than delete.retention.ms, and may have missed a tombstone"
                        .to_owned(),
                ));
            }
            let last = run.iter().rfind(|batch| !batch.is_marker() && !batch.is_filler());
            tombstones.last_ms = last.map(Batch::max_timestamp).or(tombstones.last_ms);
        }
        if let Some(last) = run.last() {
            self.next = last.end_offset();
            self.backlog_end = None;
        }
        Ok(run)
    }
}
