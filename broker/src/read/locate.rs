//! Decides which stored bytes a read at some offset may be served from.
//!
//! Invariant: a span ends at a sealed end or a commit point of its own segment. A copy may hold more than that, but
//! those bytes may yet be lost, or are already dead (R5, R8).

use rangelog_cluster::{Metadata, PartitionLog, PartitionSlice, Range};
use rangelog_peer::{HighWatermark, SegmentRef};
use rangelog_protocol::{ErrorKind, Offset, Result, transaction::Isolation};

use super::{
    sieve::Sieve,
    span::{Selection, Span},
};
use crate::{
    horizon::{Bound, Tally, floor},
    sources::{active_sources_of, sources_of},
};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Location {
    /// Retention has removed it; the log now begins here.
    BeforeStart(Offset),
    Stored(Span),
    /// No record at or after the position is known to be committed. The next one will have this offset or a later one.
    AtHorizon(Offset),
    /// The horizon names a segment that the metadata does not, so the active one has been sealed at an unknown end.
    MetadataIsStale,
}

/// How far a log is known to be committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    /// A commit point of the range that has the log's end.
    pub watermark: HighWatermark,
    /// The log's end there.
    pub end: Offset,
    /// Its stable offset, as far as that is known.
    pub stable: Offset,
}

impl Head {
    /// The head of a partition. `None` if the bound lies in a later segment than the metadata has (R8).
    pub fn of(log: PartitionLog, bound: &Bound) -> Option<Self> {
        let opening = Self::at_opening(log);
        let (_, kin, active) = log.active();
        let horizon = bound.watermark.max(opening.watermark);

        let head = match bound.tally.as_ref().filter(|tally| tally.watermark.segment >= active.segment.id) {
            Some(Tally { watermark, ends, held }) => {
                let end = ends.get(log.number()).unwrap_or(opening.end);
                Self { watermark: *watermark, end, stable: held.get(log.number()).unwrap_or(end).min(end) }
            }
            None if active.partition_bases.is_some() => {
                Self::untallied(opening.watermark, opening.end, horizon.is_settled)
            }
            None => Self::untallied(horizon, horizon.commit + kin.shift, horizon.is_settled),
        };
        (horizon.max(head.watermark).segment == active.segment.id).then_some(head)
    }

    /// Where a partition stood when the active segment was opened.
    pub fn at_opening(log: PartitionLog) -> Self {
        let (range, kin, active) = log.active();
        let watermark = floor(log.metadata(), range);
        Self::untallied(watermark, log.base_in(kin, active), watermark.is_settled)
    }

    pub fn of_range(watermark: HighWatermark) -> Self {
        Self { watermark, end: watermark.commit, stable: watermark.stable }
    }

    /// Without a tally, a partition's stable offset is known only if its range has no transaction open.
    fn untallied(watermark: HighWatermark, end: Offset, is_settled: bool) -> Self {
        Self { watermark, end, stable: if is_settled { end } else { Offset(0) } }
    }

    /// How far a reader may go.
    pub fn end_for(self, isolation: Isolation) -> Offset {
        if isolation == Isolation::Committed { self.stable } else { self.end }
    }
}

pub(super) fn locate(metadata: &Metadata, range: &Range, horizon: HighWatermark, offset: Offset) -> Location {
    if offset < range.start {
        return Location::BeforeStart(range.start);
    }
    // Offsets may have gaps, so a read goes on at the next segment's base.
    let first_in = |segment: SegmentRef| offset.max(segment.base);
    let span = |segment, until, sources| {
        Location::Stored(Span { segment, from: first_in(segment), until, sources, selection: None, stable: None })
    };
    if let Some(sealed) = range.sealed_with_records_from(offset) {
        return span(sealed.segment, sealed.records_end(), sources_of(metadata, sealed));
    }
    match &range.active {
        Some(active) if horizon.segment > active.segment.id => Location::MetadataIsStale,
        Some(active) if horizon.segment == active.segment.id && first_in(active.segment) < horizon.commit => {
            span(active.segment, horizon.commit, active_sources_of(metadata, active))
        }
        Some(active) => Location::AtHorizon(first_in(active.segment)),
        None => Location::AtHorizon(offset.max(range.sealed_end())),
    }
}

pub(super) fn locate_in_partition(
    metadata: &Metadata,
    log: PartitionLog,
    head: Head,
    offset: Offset,
) -> Result<Location> {
    if offset < log.floor() {
        return Ok(Location::BeforeStart(log.start()));
    }
    let slice = log.seek(offset);
    let span = span_of(metadata, log, slice, head)?;
    Ok(span.map_or(Location::AtHorizon(slice.from.min(head.end)), Location::Stored))
}

/// The committed records that a slice has, unless it is the active one and has none up to `head`.
pub(super) fn span_of(
    metadata: &Metadata,
    log: PartitionLog,
    slice: PartitionSlice,
    head: Head,
) -> Result<Option<Span>> {
    let PartitionSlice { range, kin, segment, sealed, is_labelled, from, end } = slice;
    if !log.partitions().are_whole_in(kin.span) {
        return Err(ErrorKind::InvalidArgument.error(format!(
            "range {} is narrower than partition {}, which cannot be read there; merge it, and seek past it",
            range.number,
            log.number()
        )));
    }
    let (until, sources) = match sealed {
        Some(sealed) => (sealed.end, sources_of(metadata, sealed)),
        None => {
            (head.watermark.commit, active_sources_of(metadata, range.active.as_ref().expect("it is the active one")))
        }
    };
    let sieve = (!is_labelled).then(|| Sieve::of(log.partitions(), kin));
    let selection =
        Selection { topic: range.topic, partition: log.number(), from, until: end.unwrap_or(head.end), sieve };
    let from = sieve.map_or(segment.base, |sieve| Offset(from.0 - sieve.shift));
    Ok((selection.from < selection.until).then_some(Span {
        segment,
        from,
        until,
        sources,
        selection: Some(selection),
        stable: None,
    }))
}
