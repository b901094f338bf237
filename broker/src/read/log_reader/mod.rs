//! The one reader: decides what comes next for anyone who walks a log, be it a fetch, a read or a subscription.
//!
//! It has no clock and does no I/O. Its caller gives it the metadata and the bound, does what it asks for, and tells it
//! how that went. It promises:
//!
//! - Nothing beyond the bound is fetched (R8), which for a reader of committed records is the stable offset (T4).
//! - It only moves forward, and crosses gaps, so it reaches the end even if the last offsets hold no record (V1).
//! - It is at the end, or past it, only by a probe that was sent after it began (R9).
//! - If retention has removed its next record, it fails with the offsets that were lost, and never skips them (V3).
//! - If it is given its passes, it fails rather than pass where a tombstone was whose key it may have seen (C4).

#[cfg(test)]
mod tests;

use rangelog_cluster::{Metadata, Range};
use rangelog_peer::{HighWatermark, RangeId, SegmentId};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, batch::Batch, transaction::Isolation};

use super::{
    locate::{Head, Location, locate, locate_in_partition},
    span::Span,
};
use crate::{
    Log,
    horizon::{Bound, newest_segment},
    topics::deleted,
};

pub(super) struct LogReader {
    log: Log,
    /// The range that has the log's end.
    range: RangeId,
    from: Offset,
    /// Every record between `from` and this offset has been fetched.
    next: Offset,
    /// How many passes of compaction the topic had had when its client began, if that must see every tombstone.
    passes: Option<u64>,
    isolation: Isolation,
    /// How far the log was committed at the last step.
    head: Option<Head>,
    end: End,
    /// Why it cannot fetch. A transient error is only a setback, after which it may try again.
    error: Option<Error>,
}

/// What a reader's caller is to do.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Fetch(Span),
    /// The bound lies in a segment that the metadata does not have yet.
    Refresh,
    /// There is nothing below the bound, but the log may go on beyond it.
    Wait,
    /// Every record that was acknowledged before the reader began has been fetched.
    End,
    Failed,
}

/// What is known of the end of the log's range.
enum End {
    Unasked,
    /// The probe went to the primary of this segment.
    Asked(SegmentId),
    /// The probe failed. That does not stop the reader from fetching what is known to be committed.
    Unanswered(Error),
    Confirmed(HighWatermark),
    /// An earlier reader confirmed it, and the range has been watched ever since. Unless this reader finds records, it
    /// must probe for itself.
    Inherited(HighWatermark),
    /// This node is told of the commits in that segment, and the reader has no use for the end.
    Watched(SegmentId),
}

impl LogReader {
    pub fn new(log: Log, from: Offset, metadata: &Metadata) -> Self {
        match log {
            Log::Range(range) => Self::of_range(range, from),
            Log::Partition(..) => {
                let newest = log.newest_range(metadata).map(|range| range.id);
                Self { log, ..Self::of_range(newest.unwrap_or_default(), from) }
            }
        }
    }

    pub fn of_range(range: RangeId, from: Offset) -> Self {
        let log = Log::Range(range);
        Self {
            log,
            range,
            from,
            next: from,
            passes: None,
            isolation: Isolation::Committed,
            head: None,
            end: End::Unasked,
            error: None,
        }
    }

    /// The same reader of a range, for a client that began after this many passes.
    pub fn with_passes(self, passes: Option<u64>) -> Self {
        Self { passes, ..self }
    }

    /// A reader that has not stepped yet is of committed records, unless it is told otherwise.
    pub fn isolate(&mut self, isolation: Isolation) {
        self.isolation = isolation;
    }

    /// Goes on from a reader that had confirmed `end`. If there are new records, it needs no probe.
    pub fn after_watch(range: RangeId, from: Offset, end: HighWatermark) -> Self {
        Self { end: End::Inherited(end), ..Self::of_range(range, from) }
    }

    /// A reader of the same log from another offset. Within what is known to be committed, it needs no new probe.
    pub fn moved_to(&self, from: Offset) -> Self {
        let watched = self.probed_segment().filter(|_| from <= self.known_end());
        let end = watched.map_or(End::Unasked, End::Watched);
        Self { log: self.log, head: self.head, end, ..Self::of_range(self.range, from) }
    }

    pub fn log(&self) -> Log {
        self.log
    }

    pub fn range(&self) -> RangeId {
        self.range
    }

    pub fn from(&self) -> Offset {
        self.from
    }

    pub fn next(&self) -> Offset {
        self.next
    }

    /// Moves a partition's reader on to the range that now has its end, and says whether that has changed.
    pub fn follow(&mut self, metadata: &Metadata) -> bool {
        let newest = self.log.newest_range(metadata).map_or(self.range, |range| range.id);
        let has_moved = std::mem::replace(&mut self.range, newest) != newest;
        if has_moved {
            self.end = End::Unasked;
        }
        has_moved
    }

    /// `bound` is that of [`LogReader::range`], once the reader has followed `metadata`.
    pub fn step(&mut self, metadata: &Metadata, bound: &Bound) -> Step {
        match self.try_step(metadata, bound) {
            Ok(step) if self.error.is_none() => return step,
            Ok(_) => {}
            // A lasting cause, such as retention, replaces the error of a fetch that failed because of it.
            Err(error) => self.error = Some(error),
        }
        Step::Failed
    }

    fn try_step(&mut self, metadata: &Metadata, bound: &Bound) -> Result<Step> {
        let location = match self.log {
            Log::Range(range) => {
                self.head = Some(Head::of_range(bound.watermark));
                let range = metadata.range(range).ok_or_else(deleted)?;
                self.check_tombstones(range)?;
                locate(metadata, range, bound.watermark, self.next)
            }
            Log::Partition(topic, number) => {
                let log = metadata.partition_log(topic, number).ok_or_else(deleted)?;
                debug_assert_eq!(log.active_range().id, self.range, "the bound is that of another range");
                let Some(head) = Head::of(log, bound) else { return Ok(Step::Refresh) };
                self.head = Some(head);
                locate_in_partition(metadata, log, head, self.next)?
            }
        };
        match location {
            Location::BeforeStart(start) => Err(Error::before_start(self.next, start)),
            Location::MetadataIsStale => Ok(Step::Refresh),
            Location::Stored(span) => {
                self.cross_gap(span.offsets().start);
                self.isolated(span).map_or_else(|| self.step_at_bound(), |span| Ok(Step::Fetch(span)))
            }
            Location::AtHorizon(gap_end) => {
                self.cross_gap(gap_end);
                self.step_at_bound()
            }
        }
    }

    /// What this reader may have of a span that begins at its position, if anything.
    fn isolated(&self, span: Span) -> Option<Span> {
        let Some(Head { watermark, stable, .. }) = self.head.filter(|_| self.isolation == Isolation::Committed) else {
            return Some(span);
        };
        // Compaction joins batches, so only in the active segment is the stable offset sure to lie between two.
        let is_exact = span.selection.is_none() && span.segment.id == watermark.segment;
        let until = if is_exact { span.until.min(stable) } else { span.until };
        (self.next < stable).then_some(Span { until, stable: Some(stable), ..span })
    }

    fn step_at_bound(&self) -> Result<Step> {
        match self.confirmed_head() {
            Some(head) if self.from > head.end => Err(Error::past_end(self.from, head.end)),
            Some(head) if self.next >= head.end_for(self.isolation) => Ok(Step::End),
            _ => Ok(Step::Wait),
        }
    }

    /// A loss to retention is reported first, since a group goes on from the new start and may be past the purge there.
    fn check_tombstones(&self, range: &Range) -> Result<()> {
        let has_missed = |passes| self.next >= range.start && range.cleaning().has_purged_for(self.next, passes);
        if !self.passes.is_some_and(has_missed) {
            return Ok(());
        }
        Err(ErrorKind::OffsetOutOfRange.error(format!(
            "compaction has removed tombstones at or after offset {}, so keys that were read may have been deleted \
             unseen; rebuild from the start, in a group after `rangelog group reset` of the whole topic, and raise \
             delete.retention.ms if it recurs",
            self.next
        )))
    }

    /// The log has no record between the reader's position and `end`.
    pub fn cross_gap(&mut self, end: Offset) {
        self.next = self.next.max(end);
    }

    pub fn on_fetched(&mut self, batch: &Batch) {
        let end = batch.end_offset();
        assert!(
            end > self.next,
            "{:?} was at offset {}, and was given a batch that ends at {end}",
            self.log,
            self.next
        );
        self.next = end;
        if let End::Inherited(end) = self.end {
            self.end = End::Watched(end.segment);
        }
    }

    /// A fetch has failed, or something else that the next step needs.
    pub fn on_failed(&mut self, error: Error) {
        if !self.has_failed() {
            self.error = Some(without_doubt(error));
        }
    }

    /// Says whether to probe the range now. The primary of each new segment is asked, so that it learns of the reader.
    pub fn begin_probe(&mut self, metadata: &Metadata) -> bool {
        if self.error.is_some() || matches!(self.end, End::Asked(_) | End::Unanswered(_)) {
            return false;
        }
        let newest = metadata.range(self.range).map(|range| newest_segment(range));
        let due = newest.filter(|&newest| self.probed_segment() < Some(newest));
        due.inspect(|&segment| self.end = End::Asked(segment)).is_some()
    }

    fn probed_segment(&self) -> Option<SegmentId> {
        match self.end {
            End::Confirmed(HighWatermark { segment, .. }) | End::Watched(segment) => Some(segment),
            _ => None,
        }
    }

    /// Takes the answer to a probe of `range`, which the reader may have left meanwhile.
    pub fn on_probed(&mut self, range: RangeId, answer: Result<HighWatermark>) {
        let End::Asked(segment) = self.end else { return };
        match answer {
            _ if range != self.range => {}
            Ok(end) if end.segment >= segment => self.end = End::Confirmed(end),
            Ok(_) => self.end = End::Unanswered(ErrorKind::Unavailable.error("its next segment is not open yet")),
            Err(error) => self.end = End::Unanswered(without_doubt(error)),
        }
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.end, End::Asked(_))
    }

    /// The range's end, if this reader has confirmed it.
    pub fn confirmed(&self) -> Option<HighWatermark> {
        if let End::Confirmed(end) = self.end { Some(end) } else { None }
    }

    /// A partition's end is known only once its head has caught up with the probe.
    fn confirmed_head(&self) -> Option<Head> {
        let watermark = self.confirmed()?;
        match self.log {
            Log::Range(_) => Some(Head::of_range(watermark)),
            Log::Partition(..) => self.head.filter(|head| head.watermark.point() >= watermark.point()),
        }
    }

    /// How far the log is known to be committed. It is never before the reader's position.
    pub fn known_end(&self) -> Offset {
        self.head.map_or(self.next, |head| head.end.max(self.next))
    }

    /// The log's stable offset, as far as that is known.
    pub fn known_stable(&self) -> Offset {
        self.head.map(|head| head.stable).unwrap_or_default()
    }

    /// Whether it is known that it may read on from where it began.
    pub fn had_more(&self) -> bool {
        self.next > self.from || self.head.is_some_and(|head| head.end_for(self.isolation) > self.from)
    }

    /// Whether it has fetched every record that was acknowledged before it began, and that it may have.
    pub fn is_at_end(&self) -> bool {
        self.error.is_none() && self.step_at_bound() == Ok(Step::End)
    }

    /// Whether it may have missed records that were acknowledged before it began, and can still find out.
    pub fn is_in_doubt(&self) -> bool {
        !self.has_failed() && (self.has_setback() || matches!(self.end, End::Unasked | End::Asked(_)))
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref().or(if let End::Unanswered(error) = &self.end { Some(error) } else { None })
    }

    pub fn has_setback(&self) -> bool {
        self.error().is_some_and(|error| error.kind().is_transient())
    }

    pub fn has_failed(&self) -> bool {
        self.error().is_some() && !self.has_setback()
    }

    pub fn cannot_fetch(&self) -> bool {
        self.error.is_some()
    }

    /// Lets it try again whatever met a setback.
    pub fn retry(&mut self) {
        self.error.take_if(|error| error.kind().is_transient());
        if matches!(self.end, End::Unanswered(_)) {
            self.end = End::Unasked;
        }
    }

    /// Notes that the caller has dropped any probe that was under way, so that another is sent.
    pub fn on_probe_dropped(&mut self) {
        if self.is_probing() {
            self.end = End::Unasked;
        }
    }
}

/// Turns every transient error into `Unavailable`: a read changes nothing, so its outcome is never unknown.
fn without_doubt(error: Error) -> Error {
    if error.kind().is_transient() { ErrorKind::Unavailable.error(error.message()) } else { error }
}
