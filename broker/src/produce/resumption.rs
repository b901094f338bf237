//! Decides whether a producer that a range does not know may begin in the middle of its numbering.
//!
//! A range forgets a producer that has long been idle, and a recreated topic knows none. Kafka lets such a producer go
//! on, and some of its clients never recover from a refusal. But a producer whose first batch failed looks just the
//! same, and storing its second would leave a hole. So a session that has had a failure lately may not resume.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Outlasts the batches that were sent before their client had heard of the failure.
const BARRED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Resumption {
    last_failure: Mutex<Option<Instant>>,
}

impl Resumption {
    pub fn on_failure(&self) {
        *self.last_failure.lock() = Some(Instant::now());
    }

    pub fn is_allowed(&self) -> bool {
        self.last_failure.lock().is_none_or(|failed| failed.elapsed() >= BARRED_FOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_failure_bars_resuming_for_a_while() {
        let resumption = Resumption::default();
        assert!(resumption.is_allowed());
        resumption.on_failure();
        tokio::time::advance(BARRED_FOR / 2).await;
        assert!(!resumption.is_allowed());
        tokio::time::advance(BARRED_FOR / 2).await;
        assert!(resumption.is_allowed());
    }
}
