//! Reading one partition of an elastic topic.
//!
//! The metadata knows what each sealed segment holds of it. What the active one holds follows from the range's horizon,
//! by a **tally** that any copy's index can make. So a partition's end is as exact, and as fresh, as its range's (E2).

mod census;
mod offsets;
mod runs;
mod sieve;
mod times;
mod trim;
mod unlabelled;

pub(crate) use census::take_censuses;
use futures::future::join_all;
use rangelog_cluster::{Metadata, PartitionLog, Stretch};
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, elastic::PartitionOffsets};
use rangelog_replication::PartitionSpan;
pub use runs::Run;
pub(crate) use unlabelled::Unlabelled;

use self::sieve::Sieve;
use super::{
    fetch::Fetched,
    locate::{Span, active_sources_of, sources_of},
};
use crate::{Broker, Horizons};

/// Which records of a [`Span`] are wanted: those of one partition, between two of its offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Selection {
    pub topic: TopicId,
    pub partition: u32,
    pub from: Offset,
    pub until: Offset,
    /// How to find them, if the segment is unlabelled.
    sieve: Option<Sieve>,
}

/// How far a partition is known to be committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    /// A commit point in the active segment of its range.
    pub watermark: HighWatermark,
    /// The partition's end there.
    pub end: Offset,
}

impl Head {
    /// `None` if this node has heard of a later segment than the metadata has (R8).
    pub fn of(log: PartitionLog, horizons: &Horizons) -> Option<Self> {
        let opening = Self::at_opening(log);
        let (range, kin, active) = log.active();
        let horizon = horizons.get(range.id).unwrap_or_default().max(opening.watermark);
        let head = match horizons.tally(range.id).filter(|(watermark, _)| *watermark > opening.watermark) {
            Some((watermark, ends)) => Self { watermark, end: ends.get(log.number()).unwrap_or(opening.end) },
            None if active.partition_bases.is_some() => opening,
            None => Self { watermark: horizon, end: horizon.commit + kin.shift },
        };
        (horizon.max(head.watermark).segment == active.segment.id).then_some(head)
    }

    /// Where the partition stood when the active segment was opened.
    fn at_opening(log: PartitionLog) -> Self {
        let (_, kin, active) = log.active();
        Self {
            watermark: HighWatermark { segment: active.segment.id, commit: active.segment.base },
            end: log.base_in(kin, active),
        }
    }
}

/// The committed records that a stretch has, unless it is the active one and has none up to `head`.
pub(super) fn span_of(metadata: &Metadata, log: PartitionLog, stretch: Stretch, head: Head) -> Result<Option<Span>> {
    let Stretch { range, kin, segment, sealed, is_labelled, from, end } = stretch;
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
    Ok((selection.from < selection.until).then_some(Span { segment, from, until, sources, selection: Some(selection) }))
}

impl Selection {
    pub fn is_sifted(self) -> bool {
        self.sieve.is_some()
    }

    fn within(self, span: &Span) -> PartitionSpan {
        PartitionSpan { segment: span.segment, partition: self.partition, from: self.from, until: span.until }
    }
}

impl Broker {
    /// Brings the tallies of these ranges up to their horizons. Gives the ranges for which that failed.
    pub(super) async fn tally_horizons(
        &self,
        metadata: &Metadata,
        ranges: impl Iterator<Item = RangeId>,
    ) -> Vec<(RangeId, rangelog_protocol::Error)> {
        let due = ranges.filter_map(|range| {
            let active = metadata.range(range)?.active.as_ref().filter(|active| active.partition_bases.is_some())?;
            let horizon = self.horizons().get(range).filter(|it| it.segment == active.segment.id)?;
            let is_behind = self.horizons().tally(range).is_none_or(|(watermark, _)| watermark < horizon);
            (is_behind && horizon.commit > active.segment.base).then_some((active, horizon))
        });
        let tallies = due.map(async |(active, horizon)| {
            let range = active.segment.range;
            let ends = self.0.replica.tally(active.segment, horizon.commit, &active_sources_of(metadata, active)).await;
            ends.map(|ends| self.horizons().advance_tally(range, horizon, ends)).err().map(|error| (range, error))
        });
        join_all(Vec::from_iter(tallies)).await.into_iter().flatten().collect()
    }

    /// Where the partitions end that have records before `offset` in the labelled segment which it lies within, if it does.
    /// The offset must be committed.
    pub(super) async fn tally_at(
        &self,
        metadata: &Metadata,
        range: RangeId,
        offset: Offset,
    ) -> Result<PartitionOffsets> {
        let Some(range) = metadata.range(range) else { return Ok(PartitionOffsets::default()) };
        let found = match range.sealed.first_beyond(offset) {
            Some(sealed) => sealed.is_labelled.then(|| (sealed.segment, sources_of(metadata, sealed))),
            None => {
                let active = range.active.as_ref().filter(|active| active.partition_bases.is_some());
                active.map(|active| (active.segment, active_sources_of(metadata, active)))
            }
        };
        match found.filter(|(segment, _)| segment.base < offset) {
            Some((segment, sources)) => self.0.replica.tally(segment, offset, &sources).await,
            None => Ok(PartitionOffsets::default()),
        }
    }

    /// At least one of the selected batches, or else how far there are none.
    pub(super) async fn fetch_selection(&self, span: &Span, selection: Selection, max_bytes: usize) -> Result<Fetched> {
        if let Some(sieve) = selection.sieve {
            return Box::pin(self.fetch_unlabelled(span, selection, sieve, max_bytes)).await;
        }
        let (batches, pause) = self.0.replica.read_partition(selection.within(span), max_bytes, &span.sources).await?;
        Ok(Fetched::of(batches, pause))
    }
}
