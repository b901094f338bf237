//! How far one range has been copied, and whether its source still goes on from there (M2).
//!
//! It is found afresh, from the range's own end, after every failure on either side. So it is never stored.

use rangelog_protocol::{
    Error, Offset, Result,
    batch::{Batch, Record},
};
use rangelog_runtime::{Runtime, Sabotage};

use super::batches::{self, Comparison};
use crate::source::Fetched;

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
    pub witness: Option<(Offset, Record)>,
    /// Whether the source may have compacted the witness away.
    pub may_have_gaps: bool,
    /// While the range has nothing: where the source ended when its topic was made here. What was there before the
    /// mirror may expire without leaving a hole in the copy.
    pub backlog_end: Option<Offset>,
    /// Where the source started and where it was stable, at the last look. Nothing is fetched before the first.
    pub bounds: Option<(Offset, Offset)>,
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
        self.witness.take_if(|(offset, _)| *offset < start || runtime.sabotaged(Sabotage::MirrorTrustsSource));
        self.bounds = Some((start, stable));
        Ok(())
    }

    /// Where to fetch from, once the bounds are known.
    pub fn wanted(&self) -> Option<Offset> {
        let (start, _) = self.bounds?;
        Some(self.witness.as_ref().map_or(self.next.max(start), |&(offset, _)| offset))
    }

    /// The batches to append. They count as stored from now on.
    pub fn on_fetched(&mut self, runtime: &Runtime, fetched: Fetched) -> Result<Vec<Batch>, Halt> {
        let asked = self.wanted();
        // Kafka's high watermark never falls under one leader. Rangelog gives a reader its own offset as the end when
        // only a gap lies ahead.
        let is_at_last_gap = fetched.records.is_empty() && fetched.high_watermark == asked;
        let mut sent = batches::parse(fetched)?;
        if runtime.sabotaged(Sabotage::MirrorAborted) {
            batches::sabotage(&mut sent);
        }
        if let Some((offset, record)) = &self.witness {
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
            self.witness = None;
        }
        let run = match self.bounds {
            Some((_, stable)) if is_at_last_gap => batches::gap(self.next..stable),
            _ => batches::run(&sent, self.next)?,
        };
        if let Some(last) = run.last() {
            self.next = last.end_offset();
            self.backlog_end = None;
        }
        Ok(run)
    }
}
