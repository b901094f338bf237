//! How much of a replacement is written at a time, by its writer and by the replicas that fetch it.
//!
//! A piece shares a round with produces, and delays them by its size. Where a round is slow anyway they would hardly
//! notice a larger piece, and small ones would take too long.

use std::time::Duration;

use tokio::time::Instant;

/// It is still large enough to bypass the journal.
const SMALL_BYTES: usize = 128 << 10;
const LARGE_BYTES: usize = 512 << 10;
const SLOW: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Pieces {
    last_wait: Duration,
}

impl Pieces {
    /// The size of the next.
    pub fn bytes(&self) -> usize {
        if self.last_wait < SLOW { SMALL_BYTES } else { LARGE_BYTES }
    }

    /// Waits until a piece is stored.
    pub async fn time<T>(&mut self, storing: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = storing.await;
        self.last_wait = began.elapsed();
        outcome
    }
}
