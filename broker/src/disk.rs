//! What the store and the control plane must know of each other, since they share one disk.

use std::time::Duration;

use rangelog_cluster::Cluster;
use rangelog_replication::Store;
use rangelog_runtime::Runtime;
use tokio::time::sleep;

use crate::ReplicaManagerConfig;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// Passes over the control plane's files are at least this many scrub intervals apart.
const STEPS_PER_PASS: u64 = 5;
/// Passes are also spaced so that those files add at most one part in this many to what the scrubber reads.
const BUDGET_SHARE: u64 = 4;

pub(crate) fn start(runtime: &Runtime, cluster: &Cluster, store: &Store, config: &ReplicaManagerConfig) {
    runtime.spawn("disk reserve", reserve_for_coordinators(cluster.clone(), store.clone()));
    runtime.spawn("disk watch", watch(cluster.clone(), store.clone()));
    let scrubbed = runtime.counter("rangelog_scrub_bytes_total");
    runtime.spawn("control scrubber", scrub(cluster.clone(), config.scrub_interval, config.scrub_bytes, scrubbed));
}

async fn reserve_for_coordinators(cluster: Cluster, store: Store) {
    let mut changes = cluster.subscribe();
    let mut topics = Vec::new();
    while let Ok(metadata) = changes.wait_for(|metadata| metadata.internal_topics().ne(&topics)).await {
        topics = metadata.internal_topics().cloned().collect();
        store.reserve_for(topics.iter().flat_map(|topic| topic.ranges.ids()));
    }
}

async fn watch(cluster: Cluster, store: Store) {
    loop {
        sleep(WATCH_INTERVAL).await;
        cluster.note_free_bytes(store.free_bytes());
        cluster.note_disk_wait(store.unanswered_for()).await;
    }
}

async fn scrub(cluster: Cluster, interval: Duration, budget: u64, scrubbed: metrics::Counter) {
    let mut verified = 0;
    loop {
        let steps = STEPS_PER_PASS.max(verified * BUDGET_SHARE / budget.max(1));
        sleep(interval.saturating_mul(steps.try_into().unwrap_or(u32::MAX))).await;
        verified = cluster.scrub().await.unwrap_or_else(|error| {
            tracing::debug!(%error, "cannot scrub the control plane's files just now");
            0
        });
        scrubbed.increment(verified);
    }
}
