//! One range of one read: how far it has come, and what is known of its end.

use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, batch::Batch};

use super::{
    CutOff, RangeRead,
    locate::{Location, Span, locate},
};
use crate::{
    horizon::{Horizons, floor},
    topics::deleted,
};

pub(super) struct Position {
    pub range: RangeId,
    next: Offset,
    batches: Vec<Batch>,
    /// The range's end, from a probe sent after the request arrived.
    confirmed: Option<HighWatermark>,
    /// A transient error is only a setback, after which the range may be tried again.
    error: Option<Error>,
}

pub(super) enum Need {
    Fetch(Span),
    FreshMetadata,
    Nothing,
}

impl Position {
    pub fn new(range: RangeId, offset: Offset) -> Self {
        Self { range, next: offset, batches: Vec::new(), confirmed: None, error: None }
    }

    pub fn need(&mut self, metadata: &Metadata, horizons: &Horizons) -> Need {
        if self.error.is_some() {
            return Need::Nothing;
        }
        let Some(range) = metadata.range(self.range) else {
            self.fail(deleted());
            return Need::Nothing;
        };
        match locate(metadata, range, horizons.get(self.range).unwrap_or_default(), self.next) {
            Location::Stored(span) => return Need::Fetch(span),
            Location::MetadataIsStale => return Need::FreshMetadata,
            Location::BeforeStart(start) => {
                self.out_of_range(format!("has been removed; the log begins at {start}, so read from there"))
            }
            // Offsets may have a gap before the active segment.
            Location::AtHorizon => {
                self.next = range.active.as_ref().map_or(self.next, |it| it.segment.base.max(self.next))
            }
        }
        Need::Nothing
    }

    /// Why it has nothing to return, if that is because this node is cut off from another.
    pub fn obstacle(&self, metadata: &Metadata, horizons: &Horizons, cut_off: &CutOff) -> Option<Error> {
        let range = metadata.range(self.range).filter(|_| self.batches.is_empty())?;
        let location = locate(metadata, range, horizons.get(self.range).unwrap_or_default(), self.next);
        cut_off.obstacle(metadata, range, &location, self.has_setback())
    }

    pub fn push(&mut self, batch: Batch) {
        self.next = batch.end_offset();
        self.batches.push(batch);
    }

    /// A new segment calls for a new probe, since its primary does not know that a reader waits here.
    pub fn needs_probe(&self, metadata: &Metadata) -> bool {
        let newest = metadata.range(self.range).map(|range| floor(range).segment);
        self.error.is_none() && self.confirmed.map(|end| end.segment) < newest
    }

    /// Takes a probe's answer, and says whether it shows more to read.
    pub fn on_probed(&mut self, end: Result<HighWatermark>) -> bool {
        match end {
            Ok(end) if self.next > end.commit => self.out_of_range(format!("is past the end, which is {}", end.commit)),
            Ok(end) => self.confirmed = Some(end),
            Err(error) => self.fail(error),
        }
        self.confirmed.is_some_and(|end| self.next < end.commit)
    }

    pub fn fail(&mut self, error: Error) {
        // A read has no effect, so there is no outcome to be in doubt about.
        let is_in_doubt = error.kind() == ErrorKind::OutcomeUnknown;
        self.error = Some(if is_in_doubt { ErrorKind::Unavailable.error(error.message()) } else { error });
    }

    fn out_of_range(&mut self, why: String) {
        self.fail(ErrorKind::OffsetOutOfRange.error(format!("offset {} {why}", self.next)));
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

    pub fn is_at_end(&self) -> bool {
        self.error.is_none() && self.confirmed.is_some_and(|end| self.next >= end.commit)
    }

    /// Records that were read before an error are returned, and the next read meets the error again. A setback is
    /// not reported beside other ranges' records: the range is simply not at its end.
    pub fn into_read(self, vouch_for_end: bool, read_has_records: bool) -> Result<RangeRead> {
        let at_end = vouch_for_end && self.is_at_end();
        let is_excused = !self.batches.is_empty() || (read_has_records && self.has_setback());
        match self.error {
            Some(error) if !is_excused => Err(error),
            _ => Ok(RangeRead { batches: self.batches, next: self.next, at_end }),
        }
    }
}
