//! What the cleaner is to look at, and when. It follows what changes, so an idle range costs it nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rangelog_cluster::{Metadata, Range};
use rangelog_peer::{RangeId, SegmentRef};
use rangelog_protocol::Offset;
use rangelog_runtime::Backoff;
use tokio::{task::consume_budget, time::Instant};

use super::plan::{is_small, least_merge};

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// Things that each have a time. The one that has waited longest comes first, so none holds up the others (C6).
pub(super) struct Schedule<K> {
    times: BTreeMap<K, Instant>,
    in_order: BTreeSet<(Instant, K)>,
}

impl<K> Default for Schedule<K> {
    fn default() -> Self {
        Self { times: BTreeMap::new(), in_order: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Schedule<K> {
    /// Has `key` come due at `time`, unless it will sooner.
    pub fn add(&mut self, key: K, time: Instant) {
        let kept = self.times.entry(key).or_insert(time);
        self.in_order.remove(&(*kept, key));
        *kept = time.min(*kept);
        self.in_order.insert((*kept, key));
    }

    pub fn remove(&mut self, key: K) {
        self.times.remove(&key).into_iter().for_each(|time| _ = self.in_order.remove(&(time, key)));
    }

    pub fn take_due(&mut self, now: Instant) -> Option<K> {
        self.in_order.first().filter(|&&(time, _)| time <= now)?;
        let (_, key) = self.in_order.pop_first()?;
        self.times.remove(&key);
        Some(key)
    }
}

/// A range's passes that have failed one after another.
struct Failures {
    count: u32,
    backoff: Backoff,
    retry_at: Instant,
}

pub(super) struct Agenda {
    pub metadata: Arc<Metadata>,
    /// When the cluster's clock was first seen to show what it does.
    clock_seen: Instant,
    merge_delay: Duration,
    /// Ranges that may be due for a pass.
    pub ranges: Schedule<RangeId>,
    /// Small segments that may have others to merge with.
    pub small_segments: Schedule<SegmentRef>,
    failures: BTreeMap<RangeId, Failures>,
}

impl Agenda {
    pub fn new(merge_delay: Duration, now: Instant) -> Self {
        Self {
            metadata: Arc::default(),
            clock_seen: now,
            merge_delay,
            ranges: Schedule::default(),
            small_segments: Schedule::default(),
            failures: BTreeMap::new(),
        }
    }

    /// The cluster's clock, carried forward from its last reading by this node's monotonic one.
    pub fn clock_ms(&self, now: Instant) -> i64 {
        self.metadata.clock_ms().unwrap_or_default().saturating_add((now - self.clock_seen).as_millis() as i64)
    }

    pub async fn follow(&mut self, metadata: Arc<Metadata>, now: Instant) {
        let before = std::mem::replace(&mut self.metadata, metadata.clone());
        if before.clock_ms() != metadata.clock_ms() {
            self.clock_seen = now;
        }
        // A node that has come back may be what a range was waiting for. A disk that has room again is no such news,
        // since the range's own replacement may be what filled it.
        if metadata.members().any(|member| member.alive && !before.is_alive(member.id)) {
            self.failures.values_mut().for_each(|failures| failures.retry_at = now);
        }
        // Other members or settings may make other nodes the writers, and other work due.
        let altered = metadata.changed_topics(&before).into_iter().filter(|&id| before.topic_by_id(id).is_some());
        let mut renewed = Vec::from_iter(altered.filter_map(|id| metadata.topic_by_id(id)));
        if !before.members().eq(metadata.members()) {
            renewed.extend(metadata.topics().filter(|topic| topic.settings.compaction.is_some()));
        }
        for id in Vec::from_iter(renewed.into_iter().flat_map(|topic| topic.ranges.ids())) {
            metadata.range(id).into_iter().for_each(|range| self.look_at(range, now));
            consume_budget().await;
        }
        for id in metadata.changed_ranges(&before) {
            consume_budget().await;
            let had_obstacle = before.range(id).is_some_and(|range| range.cleaning().obstacle.is_some());
            // An operator's request clears the obstacle, and is not made to wait for the next retry.
            if metadata.range(id).is_none_or(|range| had_obstacle && range.cleaning().obstacle.is_none()) {
                self.failures.remove(&id);
            }
            let Some(range) = metadata.range(id) else { continue };
            self.look_at(range, now);
            // The groups' coordinators shed their own small segments, with a checkpoint and a trim.
            let Some(topic) = metadata.topic_by_id(range.topic).filter(|it| !it.is_internal()) else { continue };
            let changed = metadata.changed_segments(&before, id).filter_map(|it| range.sealed_segment(it.id));
            // Clean segments may be merged where dirty ones may not, and a pass need not change them.
            let was_cleaned_to = before.range(id).map(|range| range.cleaning().cleaned_to).unwrap_or_default();
            let cleaned = range.sealed.before(range.cleaning().cleaned_to).take_while(|it| it.end > was_cleaned_to);
            // One segment stands for its small neighbours. One that has too few is taken up with the next.
            let mut covered = Offset(0)..Offset(0);
            for small in changed.chain(cleaned).filter(|sealed| is_small(&topic.settings, sealed)) {
                if !covered.contains(&small.segment.base)
                    && let Some(offsets) = least_merge(range, &topic.settings, small)
                {
                    covered = offsets;
                    self.small_segments.add(small.segment, now + self.merge_delay);
                }
            }
        }
    }

    /// Counts a failed pass and schedules the next. Returns how many have failed in a row.
    pub fn on_failed(&mut self, range: RangeId, now: Instant) -> u32 {
        let failures = self.failures.entry(range).or_insert(Failures { count: 0, backoff: RETRY, retry_at: now });
        failures.count += 1;
        failures.retry_at = now + failures.backoff.fail();
        self.ranges.add(range, failures.retry_at);
        failures.count
    }

    pub fn on_unhindered(&mut self, range: RangeId) {
        self.failures.remove(&range);
    }

    fn look_at(&mut self, range: &Range, now: Instant) {
        let compacts = self.metadata.topic_by_id(range.topic).is_some_and(|topic| topic.settings.compaction.is_some());
        if compacts || range.replacement.is_some() || range.cleaning().obstacle.is_some() {
            self.ranges.add(range.id, self.failures.get(&range.id).map_or(now, |failures| failures.retry_at));
        }
    }
}
