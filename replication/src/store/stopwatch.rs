//! Times work on the disk while it is still going on, since work on a disk that hangs never ends.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// When each piece of work began, oldest first. Each of the store's tasks times one at a time.
#[derive(Default)]
pub(super) struct Stopwatch(Mutex<Vec<Instant>>);

struct Running<'a> {
    stopwatch: &'a Stopwatch,
    began: Instant,
}

impl Stopwatch {
    pub async fn time<T>(&self, work: impl Future<Output = T>) -> T {
        let running = Running { stopwatch: self, began: Instant::now() };
        self.0.lock().push(running.began);
        work.await
    }

    /// The age of the oldest work that has not ended, or zero.
    pub fn longest(&self) -> Duration {
        self.0.lock().first().map_or(Duration::ZERO, Instant::elapsed)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut running = self.stopwatch.0.lock();
        let index = running.iter().position(|&began| began == self.began).expect("it was added when it began");
        running.remove(index);
    }
}
