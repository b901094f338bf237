//! The pauses with which a read of cold data leaves the disk to writes.

use std::time::Duration;

use tokio::time::sleep;

/// Once a request has paused for this long, it is answered with what it has.
const ENOUGH: Duration = Duration::from_millis(100);

/// The pauses of one request.
#[derive(Default)]
pub(super) struct Pauses {
    owed: Duration,
    taken: Duration,
}

impl Pauses {
    /// Notes a fetch's pause. Only the longest is owed, because the fetches ran concurrently.
    pub fn owe(&mut self, pause: Duration) {
        self.owed = self.owed.max(pause);
    }

    /// Pauses for what is owed, and says whether the request may fetch more.
    pub async fn take(&mut self) -> bool {
        let owed = std::mem::take(&mut self.owed);
        if !owed.is_zero() {
            sleep(owed).await;
        }
        self.taken += owed;
        self.taken < ENOUGH
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_takes_the_longest_pause_of_each_step_and_ends_when_they_add_up() {
        let mut pauses = Pauses::default();
        let began = Instant::now();
        let mut steps = 0;
        while pauses.take().await {
            [ENOUGH / 4, ENOUGH / 10].into_iter().for_each(|pause| pauses.owe(pause));
            steps += 1;
        }
        assert_eq!((steps, began.elapsed()), (4, ENOUGH));
    }
}
