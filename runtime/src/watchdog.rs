//! A time limit that is set again and again, and is seldom reached.

use std::{pin::Pin, time::Duration};

use tokio::time::{Instant, Sleep, sleep};

/// Keeps one timer for many waits. Moving a timer later is an atomic store, where a new `timeout` takes the executor's
/// lock twice and may wake it by a system call.
pub struct Watchdog(Pin<Box<Sleep>>);

impl Default for Watchdog {
    fn default() -> Self {
        Self(Box::pin(sleep(Duration::ZERO)))
    }
}

impl Watchdog {
    /// The output of `work`, unless `limit` passes first.
    pub async fn within<T>(&mut self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        self.0.as_mut().reset(Instant::now() + limit);
        tokio::select! {
            biased;
            output = work => Some(output),
            () = &mut self.0 => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn each_wait_has_its_whole_limit_whatever_became_of_the_last() {
        let mut watchdog = Watchdog::default();
        for (limit, takes) in [(3, 2), (3, 2), (9, 1), (1, 2), (3, 2)] {
            let work = sleep(Duration::from_secs(takes));
            assert_eq!(watchdog.within(Duration::from_secs(limit), work).await.is_some(), takes < limit);
        }
    }
}
