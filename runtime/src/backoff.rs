//! The wait between retries.

use std::time::Duration;

/// A delay that doubles after each failure, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first`, and never exceeds `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// Counts a failure, and gives the delay that should follow it.
    pub fn fail(&mut self) -> Duration {
        let delay = self.next;
        self.next = (delay * 2).min(self.longest);
        delay
    }

    /// Counts a failure, and waits out its delay.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.fail()).await;
    }

    /// Counts a success.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
