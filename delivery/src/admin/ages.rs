//! Lag in time: the age of the oldest record that a group has yet to read, by that record's timestamp.

use std::time::Duration;

use futures::{StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;
use rangelog_broker::{Found, Gather, Log, Wanted};
use rangelog_protocol::{Offset, batch::Records, transaction::Isolation};
use rustc_hash::FxBuildHasher;
use tokio::time::{Instant, timeout_at};

use super::{GroupDescription, GroupRange};
use crate::Delivery;

/// How long records are read for. What was found by then is remembered, so the next call gets further.
const PATIENCE: Duration = Duration::from_secs(1);
const READS_AT_ONCE: usize = 16;
const TIMESTAMPS_KEPT: usize = 65_536;

/// The timestamp of the first record from each position on. A group that stands still then costs no read.
pub(crate) struct Timestamps(Mutex<LruCache<(Log, Offset), i64, FxBuildHasher>>);

impl Default for Timestamps {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded_with_hasher(FxBuildHasher)))
    }
}

/// A range or a partition in which a group is behind, and its position there, which is not before the start.
pub(super) type Unread = (Log, Offset);

impl Delivery {
    /// Fills in the lags in time.
    pub async fn date_lags(&self, group: &mut GroupDescription) {
        let behind = |range: &GroupRange| if range.lag > Some(0) { range.unread.clone() } else { Vec::new() };
        let ages = self.greatest_ages(group.ranges.iter().map(behind).collect()).await;
        group.ranges.iter_mut().zip(ages).for_each(|(range, age)| range.lag_time = range.lag.and(age));
    }

    /// One for each list. It is `None` if some record has no timestamp, or cannot be read in time.
    pub(super) async fn greatest_ages(&self, lists: Vec<Vec<Unread>>) -> Vec<Option<Duration>> {
        let deadline = Instant::now() + PATIENCE;
        let ages: Vec<_> = stream::iter(lists.concat())
            .map(|unread| self.age(unread, deadline))
            .buffered(READS_AT_ONCE)
            .collect()
            .await;
        let mut ages = ages.into_iter();
        let greatest = |list: &Vec<Unread>| {
            let own = Vec::from_iter(ages.by_ref().take(list.len()));
            own.into_iter().try_fold(Duration::ZERO, |most, age| Some(most.max(age?)))
        };
        lists.iter().map(greatest).collect()
    }

    async fn age(&self, key @ (log, mut from): Unread, deadline: Instant) -> Option<Duration> {
        let mut timestamp = self.0.timestamps.0.lock().get(&key).copied();
        let mut isolation = Isolation::Committed;
        while timestamp.is_none() && Instant::now() < deadline {
            let logs = &[Wanted { log, from, max_bytes: 1 }];
            let read = self.0.reads.gather(Gather {
                logs,
                quiet: None,
                isolation,
                min_bytes: 0,
                max_bytes: 1,
                wait: Duration::ZERO,
            });
            let Found { mut batches, end, stable, aborted } =
                timeout_at(deadline, read).await.ok()?.logs.pop()?.ok()?;
            let Some(next) = batches.last().map(|batch| batch.end_offset()) else {
                // The group waits for what an open transaction holds back, too. Else only markers and gaps lay ahead.
                if stable < end && isolation == Isolation::Committed {
                    isolation = Isolation::Uncommitted;
                    continue;
                }
                return (from >= end).then_some(Duration::ZERO);
            };
            batches.retain(|batch| !aborted.contains(&batch.base_offset()));
            let work = batches.clone();
            let first = self.0.reads.memory.decode(&batches, move || Records::new(work, from).next()).await;
            timestamp = first.transpose().ok()?.map(|(_, record)| record.timestamp);
            from = next;
        }
        let mut known = self.0.timestamps.0.lock();
        // A record of an open transaction may yet be aborted.
        if isolation == Isolation::Committed {
            known.put(key, timestamp?);
        }
        if known.len() > TIMESTAMPS_KEPT {
            known.pop_lru();
        }
        let age_ms = self.0.runtime.now_ms().saturating_sub(timestamp.filter(|&it| it >= 0)?);
        Some(Duration::from_millis(age_ms.try_into().unwrap_or(0)))
    }
}
