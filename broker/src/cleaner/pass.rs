//! One pass over a range: maps the keys of its dirty records, removes what those supersede, and records that it has.
//!
//! Segments are replaced oldest first, and a range's ancestors before it (C1, C5). A pass may stop at any point. Each
//! removal is right by itself, and a tombstone's time begins to run only once the whole pass is recorded, when no older
//! record of its key is left anywhere (C3).

use std::{sync::Arc, time::Duration};

use rangelog_cluster::{Metadata, Purge, Range, SealedSegment, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Offset, Result, topic::TopicSettings};
use rangelog_replication::frame::end_of;
use rangelog_runtime::Sabotage;
use tokio::time::timeout;

use super::{
    filter::{DirtyKeys, Filter, LastRecords},
    key_map::KeyMap,
    plan::{Pass, ancestors, last_records},
    replace::{Purpose, Replacer},
};
use crate::{topics::deleted, transactions::Outcomes};

/// How long a pass waits for another node's replacement in the same range. Two children share their ancestors.
const TURN_PATIENCE: Duration = Duration::from_secs(30);

impl Replacer {
    /// Cleans as many of the dirty records as have room for their keys in `memory_bytes`.
    pub async fn clean(&self, topic: &Topic, range: &Range, pass: Pass, memory_bytes: usize) -> Result<()> {
        let metadata = self.cluster.metadata();
        // There is no use in reading anything if no segment could be replaced.
        range.sealed.first_beyond(range.start).map_or(Ok(()), |it| metadata.place_replacement(range, it).map(drop))?;
        let keys = Arc::new(self.map_keys(topic, range.id, pass.dirty, memory_bytes).await?);

        let filter = |range: &Range, purge: Option<Purge>| Filter {
            keys: keys.clone(),
            is_ancestor: false,
            purge_before: purge.map(|purge| purge.end).unwrap_or_default(),
            last_records: match purge.is_some() || topic.has_transactions {
                true => last_records(&metadata, range),
                false => LastRecords::default(),
            },
        };
        let has_keys = !keys.map.is_empty();
        let ancestors = ancestors(&metadata, range);
        for ancestor in ancestors.into_iter().filter(|_| has_keys && !self.runtime.sabotaged(Sabotage::SkipAncestors)) {
            let expired = ancestor.cleaning().expired;
            let filter = Filter { is_ancestor: true, ..filter(ancestor, expired) };
            let cleaned = self.remove(topic.settings, ancestor.id, ancestor.sealed_end(), filter, expired).await;
            cleaned.map_err(|error| error.context(format_args!("its ancestor, range {}", ancestor.number)))?;
        }

        let purged_to = pass.purge.map(|purge| purge.end).unwrap_or_default();
        let is_hasty = self.runtime.sabotaged(Sabotage::PurgeTombstonesAtOnce);
        let purge = if is_hasty { Some(Purge { end: keys.end, pass: 0 }) } else { pass.purge };
        let until = if has_keys || topic.has_transactions { keys.end } else { purged_to };
        self.remove(topic.settings, range.id, until, filter(range, purge), purge).await?;
        self.cluster.record_pass(range.id, keys.end, keys.has_tombstones, purged_to).await
    }

    async fn map_keys(
        &self,
        topic: &Topic,
        range: RangeId,
        dirty: std::ops::Range<Offset>,
        memory_bytes: usize,
    ) -> Result<DirtyKeys> {
        let map = KeyMap::new([self.runtime.random(), self.runtime.random()], memory_bytes);
        let partitions = topic.lineage.is_some().then_some(topic.settings.elasticity.partitions);
        let mut keys = DirtyKeys::new(map, partitions, dirty.start);
        keys.has_short_hashes = self.runtime.sabotaged(Sabotage::ShortKeyHash);
        while !keys.is_full {
            let metadata = self.cluster.metadata();
            let next = metadata.range(range).ok_or_else(deleted)?.sealed_with_records_from(keys.end);
            let from = next.map_or(dirty.end, |sealed| sealed.segment.base.max(keys.end)).min(dirty.end);
            let Some(sealed) = next.filter(|_| from < dirty.end) else {
                keys.end = keys.end.max(dirty.end);
                break;
            };
            let outcomes = self.outcomes(&metadata, sealed).await?;
            let mut frames = self.read(sealed, from).await?;
            // A merge may have joined the last segment to one that is too young.
            frames.retain(|frame| frame.batch.base_offset() < dirty.end);
            keys = self
                .runtime
                .blocking(move || frames.iter().try_for_each(|it| keys.add(it, &outcomes)).map(|()| keys))
                .await?;
        }
        self.keys.set(keys.map.len() as f64);
        self.key_bytes.set(keys.map.memory() as f64);
        Ok(keys)
    }

    /// Removes what `filter` rejects from the segments of a range that begin before `until`.
    async fn remove(
        &self,
        settings: TopicSettings,
        range: RangeId,
        until: Offset,
        filter: Filter,
        purge: Option<Purge>,
    ) -> Result<()> {
        let mut next = Offset(0);
        loop {
            let metadata = self.await_turn(range).await;
            // Retention may have removed an ancestor, with all its records.
            let Some(range) = metadata.range(range) else { return Ok(()) };
            let sealed = range.sealed_with_records_from(next.max(range.start));
            let Some(sealed) = sealed.filter(|sealed| sealed.segment.base < until) else { return Ok(()) };
            let cleaning = async {
                if !self.loses_any(sealed, &filter, self.outcomes(&metadata, sealed).await?).await? {
                    return Ok(sealed.end);
                }
                self.replace(sealed, settings, Purpose::Clean { filter: filter.clone(), until, purge }).await
            };
            match cleaning.await {
                Ok(end) => next = end,
                Err(_) if self.was_forestalled(sealed) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether `sealed` has gone, or another node has begun a replacement in its range. The pass then looks again.
    fn was_forestalled(&self, sealed: &SealedSegment) -> bool {
        self.cluster.metadata().range(sealed.segment.range).is_none_or(|range| {
            range.sealed_segment(sealed.segment.id).is_none()
                || range.replacement.as_ref().is_some_and(|staged| staged.writer != self.cluster.me())
        })
    }

    /// Waits until a range has no replacement, so that this node can stage one.
    async fn await_turn(&self, range: RangeId) -> Arc<Metadata> {
        let is_free = |metadata: &Arc<Metadata>| metadata.replacement_in(range).is_none();
        _ = timeout(TURN_PATIENCE, self.cluster.subscribe().wait_for(is_free)).await;
        self.cluster.metadata()
    }

    /// A segment that would lose nothing is left as it is. Reading it is cheap beside writing it on every replica.
    async fn loses_any(&self, sealed: &SealedSegment, filter: &Filter, outcomes: Outcomes) -> Result<bool> {
        let mut next = sealed.segment.base;
        while next < sealed.records_end() {
            let frames = self.read(sealed, next).await?;
            next = end_of(&frames);
            let filter = filter.clone();
            let outcomes = outcomes.clone();
            if self.runtime.blocking(move || filter.removes_any(&frames, &outcomes)).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
