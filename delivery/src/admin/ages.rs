//! Lag in time: the age of the oldest record that a group has yet to read, by that record's timestamp.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use rangelog_broker::RangeRead;
use rangelog_cluster::Topic;
use rangelog_peer::RangeId;
use rangelog_protocol::{Offset, batch::Records};
use rustc_hash::FxBuildHasher;
use tokio::time::{Instant, timeout_at};

use super::GroupDescription;
use crate::Delivery;

/// How long records are read for. What was found by then is remembered, so the next call gets further.
const PATIENCE: Duration = Duration::from_secs(1);
const READS_AT_ONCE: usize = 16;
const TIMESTAMPS_KEPT: usize = 65_536;

/// The timestamp of the first record from each position on. A group that stands still then costs no read.
pub(crate) struct Timestamps(Mutex<LruCache<(RangeId, Offset), i64, FxBuildHasher>>);

impl Default for Timestamps {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded_with_hasher(FxBuildHasher)))
    }
}

/// A topic, the number of one of its ranges, and a group's position there.
pub(super) type Unread = (Arc<Topic>, u32, Offset);

impl Delivery {
    /// Fills in the lags in time.
    pub async fn date_lags(&self, group: &mut GroupDescription) {
        let metadata = self.0.cluster.metadata();
        let mut behind = Vec::new();
        let mut unread = Vec::new();
        for range in &mut group.ranges {
            match (range.lag, metadata.topic(&range.topic)) {
                (Some(0), _) => range.lag_time = Some(Duration::ZERO),
                (Some(_), Some(topic)) => {
                    unread.push((topic.clone(), range.range, range.committed.unwrap_or_default()));
                    behind.push(range);
                }
                _ => {}
            }
        }
        behind.into_iter().zip(self.ages(unread).await).for_each(|(range, age)| range.lag_time = age);
    }

    /// `None` where the record has no timestamp, or cannot be read in time.
    pub(super) async fn ages(&self, unread: Vec<Unread>) -> Vec<Option<Duration>> {
        let deadline = Instant::now() + PATIENCE;
        stream::iter(unread).map(|unread| self.age(unread, deadline)).buffered(READS_AT_ONCE).collect().await
    }

    async fn age(&self, (topic, number, position): Unread, deadline: Instant) -> Option<Duration> {
        let mut from = position.max(self.0.cluster.metadata().start_of(&topic, number));
        let key = (topic.ranges.get(number)?, from);
        let mut timestamp = self.0.timestamps.0.lock().get(&key).copied();
        while timestamp.is_none() && Instant::now() < deadline {
            let read = timeout_at(deadline, self.0.reads.read_range(&topic, number, from, 1));
            let RangeRead { batches, next, at_end, .. } = read.await.ok()?.ok()?;
            let work = batches.clone();
            let first = self.0.reads.memory.decode(&batches, move || Records::new(work, from).next()).await;
            timestamp = first.transpose().ok()?.map(|(_, record)| record.timestamp);
            // Only markers, gaps and open transactions lie ahead.
            if timestamp.is_none() && (at_end || next == from) {
                return at_end.then_some(Duration::ZERO);
            }
            from = next;
        }
        let mut known = self.0.timestamps.0.lock();
        known.put(key, timestamp?);
        if known.len() > TIMESTAMPS_KEPT {
            known.pop_lru();
        }
        let age_ms = self.0.runtime.now_ms().saturating_sub(timestamp.filter(|&it| it >= 0)?);
        Some(Duration::from_millis(age_ms.try_into().unwrap_or(0)))
    }
}
