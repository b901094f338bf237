//! Looks after the disk on behalf of the control plane, which does not know the store or the scrubber's pace.

use std::time::Duration;

use rangelog_cluster::Cluster;
use rangelog_runtime::Runtime;
use tokio::time::sleep;

use crate::CustodianConfig;

/// The fewest steps of the scrubber from one pass over the control plane's files to the next.
const STEPS_PER_PASS: u64 = 5;
/// Over time, those files add no more than this fraction to what the scrubber reads.
const BUDGET_SHARE: u64 = 4;

pub(crate) fn start(runtime: &Runtime, cluster: &Cluster, config: &CustodianConfig) {
    let scrubbed = runtime.counter("rangelog_scrub_bytes_total");
    runtime.spawn("control scrubber", scrub(cluster.clone(), config.scrub_interval, config.scrub_bytes, scrubbed));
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
