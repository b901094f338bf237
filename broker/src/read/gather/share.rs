//! One log's share of a gather: what it has been given, and what is known of its end.

use rangelog_cluster::Metadata;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId, batch::Batch};

use super::{Found, Wanted};
use crate::{
    Log,
    horizon::{Horizons, floor},
    read::{
        locate::{Location, Span, locate},
        partition::{Head, Unlabelled, span_of},
        position::Need,
    },
    topics::deleted,
};

/// How many chunks without a record of its own a partition goes through in one gather. The next goes on from there.
const MAX_CROSSINGS: u32 = 16;

pub(super) struct Share {
    wanted: Wanted,
    /// The range that has the log's end.
    range: RangeId,
    /// The log has no record between the wanted offset, or the last batch, and this one.
    gap_end: Offset,
    crossings: u32,
    /// How far a partition was last seen to be committed.
    head: Option<Head>,
    /// Why that may be less than its range's horizon, if it may.
    untallied: Option<Error>,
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
    Confirmed(HighWatermark),
    /// By a probe for an earlier request, and the range has been quiet from then until during this one.
    Watched(HighWatermark),
}

impl Share {
    pub fn new(wanted: Wanted, metadata: &Metadata, unlabelled: &Unlabelled) -> Self {
        match wanted.log {
            Log::Range(range) => Self::of(wanted, range, End::Unasked),
            Log::Partition(..) => {
                let range = wanted.log.newest_range(metadata).map(|range| range.id).unwrap_or_default();
                Self { gap_end: unlabelled.past_gap(wanted.log, wanted.from), ..Self::of(wanted, range, End::Unasked) }
            }
        }
    }

    /// For a quiet range that has changed. If it has records, they are returned without the round trip of a probe.
    pub fn woken(wanted: Wanted, range: RangeId, end: HighWatermark) -> Self {
        Self::of(wanted, range, End::Watched(end))
    }

    fn of(wanted: Wanted, range: RangeId, end: End) -> Self {
        let gap_end = wanted.from;
        Self {
            wanted,
            range,
            gap_end,
            crossings: 0,
            head: None,
            untallied: None,
            batches: Vec::new(),
            bytes: 0,
            is_full: false,
            end,
            error: None,
        }
    }

    pub fn log(&self) -> Log {
        self.wanted.log
    }

    pub fn is_partition(&self) -> bool {
        matches!(self.wanted.log, Log::Partition(..))
    }

    pub fn range(&self) -> RangeId {
        self.range
    }

    /// Gives the log's newest range if that has changed. Nothing is known of the end there.
    pub fn follow(&mut self, metadata: &Metadata) -> Option<RangeId> {
        let newest = Some(self.wanted.log).filter(|_| self.is_partition())?.newest_range(metadata)?.id;
        self.untallied = None;
        (newest != self.range).then(|| {
            self.range = newest;
            self.end = End::Unasked;
            newest
        })
    }

    pub fn room(&self) -> usize {
        self.wanted.max_bytes.saturating_sub(self.bytes)
    }

    /// What it counts for towards `min_bytes`: as in Kafka, what is there to be read, up to its limit.
    pub fn counted_bytes(&self) -> usize {
        if self.is_full { self.bytes.max(self.wanted.max_bytes) } else { self.bytes }
    }

    fn next(&self) -> Offset {
        self.batches.last().map_or(self.wanted.from, Batch::end_offset).max(self.gap_end)
    }

    pub fn need(&mut self, metadata: &Metadata, horizons: &Horizons) -> Need {
        if let Log::Partition(topic, number) = self.wanted.log {
            return self.need_of_partition(metadata, horizons, topic, number).unwrap_or_else(|error| {
                self.fail(error);
                Need::Nothing
            });
        }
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

    fn need_of_partition(
        &mut self,
        metadata: &Metadata,
        horizons: &Horizons,
        topic: TopicId,
        number: u32,
    ) -> Result<Need> {
        let log = metadata.partition_log(topic, number).ok_or_else(deleted)?;
        let head = Head::of(log, horizons);
        self.head = head.or(self.head);
        if self.is_full || self.error.is_some() {
            return Ok(Need::Nothing);
        }
        let Some(head) = head else { return Ok(Need::FreshMetadata) };
        if self.next() < log.floor() {
            self.out_of_range(format!("is gone; the log begins at {}", log.start()));
        } else if matches!(self.end, End::Confirmed(end) if end <= head.watermark) && self.wanted.from > head.end {
            self.out_of_range(format!("is past the end, {}", head.end));
        } else {
            let stretch = log.seek(self.next());
            match span_of(metadata, log, stretch, head)? {
                Some(span) => return Ok(Need::Fetch(span)),
                None => self.gap_end = self.gap_end.max(stretch.from.min(head.end)),
            }
            self.untallied.take().map_or(Ok(()), Err)?;
        }
        Ok(Need::Nothing)
    }

    /// The partition has no record before `end`.
    pub fn cross_gap(&mut self, end: Offset, unlabelled: &Unlabelled) {
        if self.batches.is_empty() {
            unlabelled.note_gap(self.wanted.log, self.wanted.from..end);
        }
        self.gap_end = end;
        self.crossings += 1;
        self.is_full |= self.crossings == MAX_CROSSINGS;
    }

    /// It cannot be told how far the partition has come in its active segment, though sealed ones can still be read.
    pub fn on_untallied(&mut self, error: &Error) {
        self.untallied = Some(error.clone());
    }

    pub fn push(&mut self, batch: Batch) {
        self.bytes += batch.bytes().len();
        self.batches.push(batch);
    }

    pub fn close(&mut self) {
        self.is_full = true;
    }

    /// Takes the next batch to be as large as the last, rather than read it only to find that it does not fit. Unlabelled
    /// records are taken a chunk at a time, so that the partitions of one consumer keep in step and share each chunk.
    pub fn close_if_done_with(&mut self, span: &Span, total_room: usize) {
        let until = span.selection.map_or(span.until, |selection| selection.until);
        let is_sifted = span.selection.is_some_and(|selection| selection.is_sifted());
        let is_enough = |last: &Batch| is_sifted || last.bytes().len() > self.room().min(total_room);
        self.is_full |= self.next() < until && self.batches.last().is_some_and(is_enough);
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

    pub fn on_probed(&mut self, range: RangeId, end: Result<HighWatermark>) {
        if range != self.range {
            return;
        }
        self.end = end.as_ref().map_or(End::Unasked, |&end| End::Confirmed(end));
        match end {
            Ok(end) if !self.is_partition() && self.wanted.from > end.commit => {
                self.out_of_range(format!("is past the end, {}", end.commit))
            }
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

    /// What a [`Quiet`](super::Quiet) needs to know, if it is a range and was found with nothing to read.
    pub fn caught_up(&self) -> Option<(RangeId, Wanted, HighWatermark)> {
        let End::Confirmed(end) = self.end else { return None };
        (!self.is_partition() && self.batches.is_empty() && self.error.is_none()).then_some((
            self.range,
            self.wanted,
            end,
        ))
    }

    pub fn is_passed_over(&self, horizons: &Horizons) -> bool {
        self.is_full && self.batches.is_empty() && self.known_end(horizons) > self.wanted.from
    }

    fn known_end(&self, horizons: &Horizons) -> Offset {
        let end = match self.wanted.log {
            Log::Range(range) => horizons.get(range).unwrap_or_default().commit,
            Log::Partition(..) => self.head.map(|head| head.end).unwrap_or_default(),
        };
        end.max(self.next())
    }

    /// Records that were read before an error are returned, and the next read meets the error again.
    pub fn finish(self, horizons: &Horizons) -> Result<Found> {
        let end = self.known_end(horizons);
        // A partition's end is confirmed only once its head has caught up with the probe.
        let has_caught_up = |probed| !self.is_partition() || self.head.is_some_and(|head| head.watermark >= probed);
        let is_confirmed = matches!(self.end, End::Confirmed(probed) if has_caught_up(probed));
        // A reader that has only a gap ahead is at the end, and no batch will ever take it further.
        let end = if is_confirmed && self.batches.is_empty() && self.next() == end { self.wanted.from } else { end };
        let says_something = end > self.wanted.from || is_confirmed;
        match self.error {
            Some(error) if self.batches.is_empty() => Err(error),
            _ if says_something => Ok(Found { batches: self.batches, end }),
            _ => Err(ErrorKind::Unavailable.error("cannot tell where the range ends: its primary has not answered")),
        }
    }
}
