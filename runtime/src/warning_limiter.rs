//! Spaces out a warning that a stranger can provoke, and must not be able to fill the log with.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_secs(5);

/// One kind of warning.
#[derive(Default)]
pub struct WarningLimiter(Mutex<Option<Instant>>);

impl WarningLimiter {
    /// Whether to warn now.
    pub fn is_due(&self) -> bool {
        let mut last = self.0.lock();
        last.take_if(|at| at.elapsed() >= INTERVAL);
        last.is_none() && last.replace(Instant::now()).is_none()
    }
}
