//! Decides whether a node whose disk failed should try again, and when.

use std::time::Duration;

use rangelog_runtime::Backoff;

/// Failures in a row after which the disk needs a person. The waits between them come to about a minute.
const MAX_IN_A_ROW: u32 = 8;
/// A run that lasted this long shows that the failures before it were over.
const HEALTHY_RUN: Duration = Duration::from_secs(600);

pub(super) struct Restarts {
    in_a_row: u32,
    backoff: Backoff,
}

impl Default for Restarts {
    fn default() -> Self {
        Self { in_a_row: 0, backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(30)) }
    }
}

impl Restarts {
    /// Counts the failure of a run that `lasted` so long. Gives the wait before the next run, or `None` to give up.
    pub(super) fn after(&mut self, lasted: Duration) -> Option<Duration> {
        if lasted >= HEALTHY_RUN {
            *self = Self::default();
        }
        self.in_a_row += 1;
        (self.in_a_row <= MAX_IN_A_ROW).then(|| self.backoff.fail())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_that_keeps_failing_is_tried_ever_more_slowly_and_then_given_up() {
        let mut restarts = Restarts::default();
        let waits: Vec<_> = (0..100).map_while(|_| restarts.after(Duration::from_secs(1))).collect();
        assert_eq!(waits, [250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000].map(Duration::from_millis));
    }

    #[test]
    fn rare_failures_never_add_up() {
        let mut restarts = Restarts::default();
        assert!((0..100).all(|_| restarts.after(HEALTHY_RUN) == Some(Duration::from_millis(250))));
    }
}
