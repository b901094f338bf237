//! The **cleaner**: compacts ranges, and merges small segments. Both replace sealed segments.
//!
//! Every node has one, and does one thing at a time. Which node's job a range is follows from the metadata, so the work
//! is done once. Nothing rests on that, though: two nodes that clean one range only waste time.

mod agenda;
mod filter;
mod key_map;
mod pass;
mod pieces;
mod plan;
mod replace;
mod rewriter;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::OptionFuture};
use rangelog_cluster::{Cluster, Metadata, Range, Topic};
use rangelog_peer::{RangeId, SegmentRef};
use rangelog_protocol::{Error, Offset, Result};
use rangelog_replication::{Primary, Replica, Store};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::time::{Instant, sleep};

pub(crate) use self::pieces::Pieces;
use self::{
    agenda::Agenda,
    plan::Due,
    replace::{Purpose, Replacer},
};
use crate::probe::Prober;

/// A failover spoils a pass or two, and is no obstacle.
const FAILURES_FORGIVEN: u32 = 2;
/// A range whose pass lies further ahead is looked at again after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// An obstacle is kept in the metadata of every node.
const MAX_OBSTACLE_BYTES: usize = 512;

/// The cleaner's limits.
#[derive(Clone, Debug)]
pub struct CleanerConfig {
    /// How long it rests when it has nothing to do.
    pub interval: Duration,
    /// The most that a pass keeps of its keys. More keys take more passes.
    pub memory_bytes: usize,
    /// How long a small segment is left alone, so that the restart or the failover that made it is over.
    pub merge_delay: Duration,
}

impl Default for CleanerConfig {
    fn default() -> Self {
        Self { interval: Duration::from_secs(1), memory_bytes: 128 << 20, merge_delay: Duration::from_secs(10) }
    }
}

pub(crate) fn start(
    runtime: &Runtime,
    cluster: &Cluster,
    store: &Store,
    replica: &Replica,
    primary: &Primary,
    prober: &Arc<Prober>,
    config: CleanerConfig,
) {
    let replacer = Replacer {
        runtime: runtime.clone(),
        cluster: cluster.clone(),
        store: store.clone(),
        replica: replica.clone(),
        primary: primary.clone(),
        prober: prober.clone(),
        read_bytes: runtime.counter("rangelog_cleaner_read_bytes_total"),
        written_bytes: runtime.counter("rangelog_cleaner_written_bytes_total"),
        replaced: runtime.counter("rangelog_replaced_segments_total"),
        keys: runtime.gauge("rangelog_cleaner_keys"),
        key_bytes: runtime.gauge("rangelog_cleaner_memory_bytes"),
    };
    let agenda = Agenda::new(config.merge_delay, Instant::now());
    runtime.spawn("cleaner", Cleaner { cluster: cluster.clone(), replacer, agenda, config }.run());
}

struct Cleaner {
    cluster: Cluster,
    replacer: Replacer,
    agenda: Agenda,
    config: CleanerConfig,
}

impl Cleaner {
    async fn run(mut self) {
        loop {
            sleep(self.config.interval).await;
            // A cluster has a clock from format level 2 on, which is also when segments may first be replaced.
            while self.cluster.metadata().clock_ms().is_some() && self.cluster.readiness().is_ok() {
                self.agenda.follow(self.cluster.metadata(), Instant::now()).await;
                let range = self.agenda.ranges.take_due(Instant::now());
                let small = self.agenda.small_segments.take_due(Instant::now());
                if range.is_none() && small.is_none() {
                    break;
                }
                OptionFuture::from(range.map(|range| self.tend(range))).await;
                OptionFuture::from(small.map(|small| self.merge_around(small))).await;
                tokio::task::consume_budget().await;
            }
        }
    }

    /// Gives a range the pass that it is due for, if that is this node's job.
    async fn tend(&mut self, id: RangeId) {
        let metadata = self.agenda.metadata.clone();
        let Some((range, topic)) = metadata.range(id).and_then(|it| Some((it, metadata.topic_by_id(it.topic)?))) else {
            return;
        };
        // The range comes up again when its replacement ends. One of this node's own was left behind by a failure.
        if let Some(staged) = &range.replacement {
            if staged.writer == self.cluster.me() && self.cluster.discard(staged.output.segment).await.is_err() {
                self.agenda.on_failed(id, Instant::now());
            }
            return;
        }
        let oldest = range.dirty_segments().next().or_else(|| range.sealed.last());
        if oldest.and_then(|sealed| metadata.writer_for(sealed)) != Some(self.cluster.me()) {
            return self.agenda.on_unhindered(id);
        }
        let stable = match topic.has_transactions && topic.settings.compaction.is_some() {
            true => self.stable_offset(&metadata, range).await,
            false => range.sealed_end(),
        };
        let stable = match self.restorable_end(&metadata, topic, range).await {
            Ok(end) => stable.min(end),
            Err(error) => return self.on_failed(&topic.name, range, &error).await,
        };
        let now_ms = self.agenda.clock_ms(Instant::now());
        let outcome = match plan::due(&metadata, range, &topic.settings, stable, now_ms) {
            Due::Now(pass) => self.replacer.clean(topic, range, pass, self.config.memory_bytes).await,
            waiting => {
                if let Due::At(due_ms) = waiting {
                    let wait = Duration::from_millis(due_ms.abs_diff(now_ms)).min(LONGEST_WAIT);
                    self.agenda.ranges.add(id, Instant::now() + wait);
                }
                match range.cleaning().obstacle {
                    Some(_) => self.cluster.report_obstacle(id, "").await,
                    None => Ok(()),
                }
            }
        };
        match outcome {
            Ok(()) => self.agenda.on_unhindered(id),
            Err(error) => self.on_failed(&topic.name, range, &error).await,
        }
    }

    /// A range's stable offset as far as it is known, after a probe if that might let more be cleaned.
    async fn stable_offset(&self, metadata: &Arc<Metadata>, range: &Range) -> Offset {
        let prober = &self.replacer.prober;
        let known = || prober.horizons.get(range.id).unwrap_or_default().stable;
        if known() < range.sealed_end() {
            prober.probe(metadata, [range.id].into_iter(), false).next().await;
        }
        known()
    }

    /// A record may displace others only if a restore would bring it back committed, or that could have none of them.
    async fn restorable_end(&self, metadata: &Metadata, topic: &Topic, range: &Range) -> Result<Offset> {
        let is_tiered = topic.settings.tiering.is_some_and(|tiering| tiering.uploads || range.sealed.tiered() > 0);
        match is_tiered && topic.settings.compaction.is_some() {
            false => Ok(range.sealed_end()),
            true if topic.has_transactions => self.replacer.prober.index.tiered_stable(metadata, range).await,
            true => Ok(range.tiered_end()),
        }
    }

    async fn on_failed(&mut self, topic: &str, range: &Range, error: &Error) {
        if self.replacer.runtime.sabotaged(Sabotage::CleanerStopsAtFailure) {
            std::future::pending::<()>().await;
        }
        let is_obstacle = self.agenda.on_failed(range.id, Instant::now()) > FAILURES_FORGIVEN;
        let why = &error.message()[..error.message().floor_char_boundary(MAX_OBSTACLE_BYTES)];
        if is_obstacle && range.cleaning().obstacle.as_deref() != Some(why) {
            tracing::warn!(topic, range = range.number, %error, "cannot clean a range");
            _ = self.cluster.report_obstacle(range.id, why).await;
        } else {
            tracing::debug!(topic, range = range.number, %error, "cannot clean a range yet");
        }
    }

    /// Merges a small segment with its neighbours, if that is worth it and this node's job. Every node goes on looking
    /// at it until that is done, since the job may become its own.
    async fn merge_around(&mut self, small: SegmentRef) {
        let metadata = self.cluster.metadata();
        let Some(range) = metadata.range(small.range) else { return };
        let (Some(topic), Some(anchor)) = (metadata.topic_by_id(range.topic), range.sealed_segment(small.id)) else {
            return;
        };
        let inputs = plan::to_merge(range, &topic.settings, anchor);
        let (Some(first), Some(last)) = (inputs.first(), inputs.last()) else { return };
        // One of them stands for all, however long they must wait.
        inputs.iter().for_each(|input| self.agenda.small_segments.remove(input.segment));
        let is_ours = metadata.writer_for(first) == Some(self.cluster.me());
        if is_ours && range.replacement.is_none() && inputs.iter().all(|input| metadata.is_whole(range, input)) {
            let merged = self.replacer.replace(first, topic.settings, Purpose::Merge { end: last.end }).await;
            _ = merged.inspect_err(|error| tracing::debug!(range = %range.id, %error, "cannot merge segments yet"));
        }
        self.agenda.small_segments.add(small, Instant::now() + self.config.merge_delay.max(self.config.interval));
    }
}
