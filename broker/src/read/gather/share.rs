//! One range's share of a gather: what it has been given, and what is known of its end.

use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, ErrorKind, Mark, Offset, RangeId, Result, batch::Batch};

use super::{Found, Wanted};
use crate::{
    horizon::{Horizons, floor},
    read::{
        locate::{Location, locate},
        position::Need,
    },
    topics::deleted,
};

pub(super) struct Share {
    wanted: Wanted,
    batches: Vec<Batch>,
    bytes: usize,
    /// It has more records, for which there is no room.
    is_full: bool,
    end: End,
    /// A transient error is only a setback, after which the range is tried again.
    error: Option<Error>,
}

#[derive(Clone, Copy)]
enum End {
    Unasked,
    Asked,
    /// By a probe sent after the request arrived.
    Confirmed(Mark),
    /// By a probe for an earlier request, and the range has been quiet from then until during this one.
    Watched(Mark),
}

impl Share {
    pub fn new(wanted: Wanted) -> Self {
        Self { wanted, batches: Vec::new(), bytes: 0, is_full: false, end: End::Unasked, error: None }
    }

    /// For a quiet range that has changed. If it has records, they are returned without the round trip of a probe.
    pub fn woken(wanted: Wanted, end: Mark) -> Self {
        Self { end: End::Watched(end), ..Self::new(wanted) }
    }

    pub fn range(&self) -> RangeId {
        self.wanted.range
    }

    pub fn room(&self) -> usize {
        self.wanted.max_bytes.saturating_sub(self.bytes)
    }

    /// What it counts for towards `min_bytes`: as in Kafka, what is there to be read, up to its limit.
    pub fn counted_bytes(&self) -> usize {
        if self.is_full { self.bytes.max(self.wanted.max_bytes) } else { self.bytes }
    }

    fn next(&self) -> Offset {
        self.batches.last().map_or(self.wanted.from, Batch::end_offset)
    }

    pub fn need(&mut self, metadata: &Metadata, horizons: &Horizons) -> Need {
        if self.is_full || self.error.is_some() {
            return Need::Nothing;
        }
        let horizon = horizons.get(self.range()).unwrap_or_default();
        match metadata.range(self.range()).map(|range| locate(metadata, range, horizon, self.next())) {
            Some(Location::Stored(span)) => return Need::Fetch(span),
            Some(Location::MetadataIsStale) => return Need::FreshMetadata,
            Some(Location::AtHorizon) => {}
            Some(Location::BeforeStart(start)) => self.out_of_range(format!("is gone; the log begins at {start}")),
            None => self.fail(deleted()),
        }
        Need::Nothing
    }

    pub fn push(&mut self, batch: Batch) {
        self.bytes += batch.bytes().len();
        self.batches.push(batch);
    }

    pub fn close(&mut self) {
        self.is_full = true;
    }

    /// Takes the next batch to be as large as the last, rather than read it only to find that it does not fit.
    pub fn close_if_next_is_too_large(&mut self, stored_until: Offset, total_room: usize) {
        let is_too_large = |last: &Batch| last.bytes().len() > self.room().min(total_room);
        self.is_full |= self.next() < stored_until && self.batches.last().is_some_and(is_too_large);
    }

    /// Whether it has come to the end of a range that has been split or merged.
    pub fn is_finished(&self, metadata: &Metadata) -> bool {
        metadata.range(self.range()).is_some_and(|range| range.active.is_none() && self.next() >= range.sealed_end())
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Says whether to ask its primary. A new segment's must be asked again, to learn that a reader waits here.
    pub fn begin_probe(&mut self, metadata: &Metadata) -> bool {
        let newest = || metadata.range(self.range()).map(|range| floor(range).segment);
        let is_needed = match self.end {
            _ if self.is_full || self.error.is_some() => false,
            End::Unasked => newest().is_some(),
            End::Asked => false,
            End::Watched(_) if self.batches.is_empty() => newest().is_some(),
            End::Confirmed(end) | End::Watched(end) => Some(end.segment) < newest(),
        };
        if is_needed {
            self.end = End::Asked;
        }
        is_needed
    }

    pub fn on_probed(&mut self, end: Result<Mark>) {
        self.end = end.as_ref().map_or(End::Unasked, |&end| End::Confirmed(end));
        match end {
            Ok(end) if self.wanted.from > end.commit => self.out_of_range(format!("is past the end, {}", end.commit)),
            Ok(_) => {}
            Err(error) => self.fail(error),
        }
    }

    pub fn fail(&mut self, error: Error) {
        // A read has no effect, so there is no outcome to be in doubt about.
        let error = if error.kind().is_transient() { ErrorKind::Unavailable.error(error.message()) } else { error };
        if !self.has_failed() {
            self.error = Some(error);
        }
    }

    fn out_of_range(&mut self, why: String) {
        self.fail(ErrorKind::OffsetOutOfRange.error(format!("offset {} {why}", self.next())));
    }

    pub fn has_setback(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind().is_transient())
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some() && !self.has_setback()
    }

    pub fn forget_setback(&mut self) {
        self.error.take_if(|error| error.kind().is_transient());
    }

    /// Whether records that were acknowledged before the request, and that there is room for, may be missing.
    pub fn is_in_doubt(&self) -> bool {
        let is_unconfirmed = self.has_setback() || matches!(self.end, End::Unasked | End::Asked);
        is_unconfirmed && !self.is_full && !self.has_failed()
    }

    /// What a [`Quiet`](super::Quiet) needs to know, if the range may go quiet and was found with nothing to read.
    pub fn caught_up(&self) -> Option<(Wanted, Mark)> {
        let End::Confirmed(end) = self.end else { return None };
        (self.wanted.may_go_quiet && self.batches.is_empty() && self.error.is_none()).then_some((self.wanted, end))
    }

    pub fn is_passed_over(&self, horizons: &Horizons) -> bool {
        self.is_full && self.batches.is_empty() && self.known_end(horizons) > self.wanted.from
    }

    fn known_end(&self, horizons: &Horizons) -> Offset {
        horizons.get(self.range()).unwrap_or_default().commit.max(self.next())
    }

    /// Records that were read before an error are returned, and the next read meets the error again.
    pub fn finish(self, horizons: &Horizons) -> Result<Found> {
        let end = self.known_end(horizons);
        let says_something = end > self.wanted.from || matches!(self.end, End::Confirmed(_));
        match self.error {
            Some(error) if self.batches.is_empty() => Err(error),
            _ if says_something => Ok(Found { batches: self.batches, end }),
            _ => Err(ErrorKind::Unavailable.error("cannot tell where the range ends: its primary has not answered")),
        }
    }
}
