//! Offsets in the partitions of an elastic topic.
//!
//! The metadata records each partition's offsets in every sealed segment. For the active segment, the index of any copy
//! gives a **tally**: where each partition ends as of the range's horizon. So a partition's end is as exact, and as
//! fresh, as its range's (E2).

mod census;
mod offsets;
mod runs;
mod times;
mod trim;

use std::collections::BTreeMap;

use futures::future::join_all;
use rangelog_cluster::{ActiveSegment, Metadata};
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{Error, Offset, Result, elastic::PartitionOffsets};
pub use runs::Run;

use super::ReadPath;
use crate::{
    horizon::{Bound, Tally},
    sources::{active_sources_of, sources_of},
    transactions::Inquiry,
};

impl ReadPath {
    /// Brings the tallies of these ranges up to their horizons. Gives the ranges for which that failed.
    pub(super) async fn tally_horizons(
        &self,
        metadata: &Metadata,
        ranges: impl Iterator<Item = RangeId>,
    ) -> Vec<(RangeId, Error)> {
        let due = ranges.filter_map(|range| self.due_tally(metadata, range));
        let tallies = due.map(async |(active, horizon)| {
            let range = active.segment.range;
            let tally = self.tally(metadata, active, horizon).await;
            tally.map(|tally| self.horizons.advance_tally(range, tally)).err().map(|error| (range, error))
        });
        join_all(Vec::from_iter(tallies)).await.into_iter().flatten().collect()
    }

    /// The range's active segment and its horizon, if its partitions have not been tallied that far.
    pub(super) fn due_tally<'a>(
        &self,
        metadata: &'a Metadata,
        range: RangeId,
    ) -> Option<(&'a ActiveSegment, HighWatermark)> {
        let active = metadata.range(range)?.active.as_ref().filter(|active| active.partition_bases.is_some())?;
        let Bound { watermark: horizon, tally } = self.horizons.bound(range);
        let is_behind =
            horizon.segment == active.segment.id && tally.is_none_or(|it| it.watermark.point() < horizon.point());
        (is_behind && (horizon.commit > active.segment.base || !horizon.is_settled)).then_some((active, horizon))
    }

    /// A tally at `horizon` or later. Only the primary knows which partitions an open transaction holds back.
    async fn tally(&self, metadata: &Metadata, active: &ActiveSegment, horizon: HighWatermark) -> Result<Tally> {
        let mut watermark = horizon;
        let mut held = BTreeMap::new();
        if !horizon.is_settled {
            let transactions = Box::pin(self.prober.index.ask(active, Inquiry::Open)).await?;
            watermark = transactions.watermark;
            for open in transactions.open {
                let stable = held.entry(open.writer.partition.unwrap_or_default()).or_insert(open.first);
                *stable = open.first.min(*stable);
            }
        }
        let ends = match watermark.commit > active.segment.base {
            true => self.replica.tally(active.segment, watermark.commit, &active_sources_of(metadata, active)).await?,
            false => PartitionOffsets::default(),
        };
        Ok(Tally { watermark, ends, held: held.into_iter().collect() })
    }

    /// Where each partition ends as of the range's `offset`, which must be committed. The result is empty unless
    /// `offset` lies inside a labelled segment, and names only the partitions with records in that segment before it.
    pub(super) async fn tally_at(&self, range: RangeId, offset: Offset) -> Result<PartitionOffsets> {
        self.across_replacements(|| self.try_tally_at(range, offset), Result::is_err).await
    }

    async fn try_tally_at(&self, range: RangeId, offset: Offset) -> Result<PartitionOffsets> {
        let metadata = &*self.cluster.metadata();
        let Some(range) = metadata.range(range) else { return Ok(PartitionOffsets::default()) };
        let found = match range.sealed.first_beyond(offset) {
            Some(sealed) => sealed.is_labelled.then(|| (sealed.segment, sources_of(metadata, sealed))),
            None => {
                let active = range.active.as_ref().filter(|active| active.partition_bases.is_some());
                active.map(|active| (active.segment, active_sources_of(metadata, active)))
            }
        };
        match found.filter(|(segment, _)| segment.base < offset) {
            Some((segment, sources)) => self.replica.tally(segment, offset, &sources).await,
            None => Ok(PartitionOffsets::default()),
        }
    }
}
