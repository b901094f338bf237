//! Keeps the cluster's clock going while nothing else is committed, and says whose wall clock is wrong.

use std::time::Duration;

use tokio::time::sleep;

use super::Controller;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Every entry carries a tick. An idle cluster commits one this often, so a crash costs the clock no more than this.
const RECORD_INTERVAL_MS: i64 = 60_000;

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let mut named = Vec::new();
    loop {
        sleep(LOOK_INTERVAL).await;
        let metadata = context.metadata();
        let Some(clock) = context.tick(&metadata).map(|tick| metadata.clock_after(&tick)) else { continue };
        for (&node, &ahead_ms) in clock.skews_ms.iter().filter(|(node, _)| !named.contains(*node)) {
            tracing::warn!(ahead_ms, "the wall clock of {} is wrong", metadata.name_of(node));
        }
        named = clock.skews_ms.keys().copied().collect();

        let is_due = metadata
            .clock()
            .is_none_or(|last| clock.is_news_since(last) || clock.now_ms - last.now_ms >= RECORD_INTERVAL_MS);
        if is_due && context.leading_term().is_some() {
            _ = context.commit_tick().await;
        }
    }
}
