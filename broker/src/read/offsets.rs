//! Questions about offsets: where a range ends, where a time falls, and moving its start.

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use rangelog_cluster::Topic;
use rangelog_peer::{HighWatermark, RangeId};
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result,
    elastic::{Frontier, Lineage},
    transaction::Isolation,
};
use rustc_hash::FxHashMap;

use super::{PATIENCE, ReadPath};
use crate::{
    retry::Retry,
    topics::{deleted, in_range, range_id},
};

impl ReadPath {
    /// Where each of these ranges ends. Every record acknowledged before the call lies below its answer (R9).
    pub async fn end_offsets(&self, topic: &Topic, numbers: &[u32]) -> Vec<Result<Offset>> {
        self.visible_ends(topic, numbers, Isolation::Uncommitted).await
    }

    /// As [`ReadPath::end_offsets`], for a reader with this isolation.
    pub async fn visible_ends(&self, topic: &Topic, numbers: &[u32], isolation: Isolation) -> Vec<Result<Offset>> {
        self.watermarks(topic, numbers).await.into_iter().map(|watermark| Ok(watermark?.end(isolation))).collect()
    }

    /// As [`ReadPath::end_offsets`], with the stable offsets. None of those is before its range's start.
    pub async fn watermarks(&self, topic: &Topic, numbers: &[u32]) -> Vec<Result<HighWatermark>> {
        let ends = self.ends(numbers.iter().filter_map(|&number| range_id(topic, number).ok())).await;
        let metadata = self.cluster.metadata();
        let end_of = |range| ends[&range].clone().map_err(|error| in_range(error, &metadata, range));
        let watermark = |&number: &u32| {
            let watermark = end_of(range_id(topic, number)?)?;
            let stable = watermark.stable.max(metadata.start_of(topic, number)).min(watermark.commit);
            Ok(HighWatermark { stable, ..watermark })
        };
        numbers.iter().map(watermark).collect()
    }

    /// As [`ReadPath::visible_ends`], but fails unless every end is known.
    pub async fn ends_by_number(
        &self,
        topic: &Topic,
        numbers: &[u32],
        isolation: Isolation,
    ) -> Result<BTreeMap<u32, Offset>> {
        numbers
            .iter()
            .zip(self.visible_ends(topic, numbers, isolation).await)
            .map(|(&number, end)| Ok((number, end?)))
            .collect()
    }

    /// The place in an elastic topic after every record that was acknowledged before the call, if `topic` is fresh. For a
    /// reader of committed records, it is before the whole of each open transaction.
    pub async fn frontier_at_end(&self, topic: &Topic, lineage: &Lineage, isolation: Isolation) -> Result<Frontier> {
        let active = Vec::from_iter(lineage.active().map(|(number, _)| number));
        let ends = self.watermarks(topic, &active).await.into_iter().collect::<Result<Vec<_>>>()?;
        let may_have_inherited = |end: &HighWatermark| !end.is_settled && end.stable == Offset(0);
        if isolation == Isolation::Uncommitted || !ends.iter().any(may_have_inherited) {
            return Ok(active.into_iter().zip(ends.into_iter().map(|end| end.end(isolation))).collect());
        }
        frontier_by(topic, lineage, |numbers| async move {
            self.visible_ends(topic, &numbers, isolation).await.into_iter().collect()
        })
        .await
    }

    /// The place in an elastic topic before each key's first record with `timestamp` or a later one.
    pub async fn frontier_at_time(&self, topic: &Topic, lineage: &Lineage, timestamp: i64) -> Result<Frontier> {
        frontier_by(topic, lineage, |numbers| async move { self.offsets_for_time(topic, &numbers, timestamp).await })
            .await
    }

    /// For each of these ranges, the offset of the first record that is not older than `timestamp`, or else its end.
    pub async fn offsets_for_time(&self, topic: &Topic, numbers: &[u32], timestamp: i64) -> Result<Vec<Offset>> {
        let questions = numbers.iter().map(|&number| Ok((range_id(topic, number)?, timestamp)));
        let questions = questions.collect::<Result<Vec<_>>>()?;
        let found = self.records_since(&questions).await;
        let metadata = self.cluster.metadata();
        let offsets = questions.into_iter().zip(found).map(|((range, _), found)| match found {
            Ok(found) => Ok(found.record.map_or(found.end, |(offset, _)| offset)),
            Err(error) => Err(in_range(error, &metadata, range)),
        });
        offsets.collect()
    }

    /// Removes the records before `start`, which may be the range's end at most.
    pub async fn advance_start(&self, topic: &Topic, number: u32, start: Offset) -> Result<()> {
        let range = range_id(topic, number)?;
        let named = |error| in_range(error, &self.cluster.metadata(), range);
        let end = self.end(range).await.map_err(named)?.commit;
        if start > end {
            return Err(named(Error::past_end(start, end)));
        }
        if topic.lineage.is_none() {
            return self.cluster.advance_start(range, start).await;
        }
        // The metadata must be fresh, so that it has the segment that the probe named (R8).
        self.fresh_metadata(PATIENCE).await?;
        let mut applied = None;
        // A merge may have taken in whole segments before `start` meanwhile, which leaves more to cut off.
        loop {
            match self.tally_at(range, start).await.map_err(named)? {
                cut if applied.as_ref() == Some(&cut) => return Ok(()),
                cut if cut.is_empty() => {
                    self.cluster.advance_start(range, start).await.map(|()| applied = Some(cut))?
                }
                cut => self.cluster.trim(range, start, &cut).await.map(|()| applied = Some(cut))?,
            }
        }
    }

    pub(super) async fn end(&self, range: RangeId) -> Result<HighWatermark> {
        self.ends([range].into_iter()).await[&range].clone()
    }

    pub(super) async fn ends(
        &self,
        ranges: impl Iterator<Item = RangeId>,
    ) -> FxHashMap<RangeId, Result<HighWatermark>> {
        let unasked = Err(ErrorKind::Unavailable.error("its primary has not been asked yet"));
        let mut ends: FxHashMap<_, _> = ranges.map(|range| (range, unasked.clone())).collect();
        let is_open = |end: &Result<HighWatermark>| end.as_ref().is_err_and(|error| error.kind().is_transient());
        let mut retry = Retry::within(PATIENCE, &self.cluster);
        loop {
            let metadata = self.cluster.metadata();
            ends.iter_mut()
                .filter(|(range, _)| metadata.range(**range).is_none())
                .for_each(|(_, end)| *end = Err(deleted()));
            let open = ends.iter().filter(|(_, end)| is_open(end)).map(|(&range, _)| range);
            let answers = self.prober.probe(&metadata, open, false);
            ends.extend(answers.concat().await);
            if !ends.iter().any(|(&range, end)| is_open(end) && !retry.is_in_vain(range)) || !retry.pause().await {
                return ends;
            }
        }
    }
}

/// Walks a lineage from its beginning. It goes on to a range's children if the offset that is found there is its end.
async fn frontier_by<F: Future<Output = Result<Vec<Offset>>>>(
    topic: &Topic,
    lineage: &Lineage,
    find: impl Fn(Vec<u32>) -> F,
) -> Result<Frontier> {
    let mut frontier = lineage.beginning(|_| Offset(0));
    let mut sought = BTreeSet::new();
    loop {
        let unsought =
            frontier.keys().copied().filter(|&number| topic.ranges.get(number).is_some() && sought.insert(number));
        let numbers = Vec::from_iter(unsought);
        if numbers.is_empty() {
            return Ok(frontier);
        }
        let found = find(numbers.clone()).await?;
        frontier.extend(numbers.into_iter().zip(found));
        lineage.advance(&mut frontier)?;
    }
}
