//! Decides whether a producer that a range does not know may begin in the middle of its numbering.
//!
//! A range forgets a producer that has long been idle, and a recreated topic knows none. Clients that can take a new
//! epoch are refused, and begin again at 0. The others would never recover from that, and Kafka lets them go on. But a
//! producer whose first batch failed looks just the same, and storing its second would leave a hole that the retry could
//! not fill. So a batch may not resume while an earlier one of its producer and partition has failed lately.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangelog_protocol::{Error, ErrorKind, batch::Sequence};
use tokio::time::Instant;

/// How long a failure bars later batches. It outlasts those that were sent before the client heard of the failure.
const BARRED_FOR: Duration = Duration::from_secs(60);
const FAILURES_KEPT: usize = 256;

/// One session's latest failures, oldest first.
#[derive(Default)]
pub(super) struct Resumption(Mutex<VecDeque<Failure>>);

struct Failure {
    at: Instant,
    /// The partition's number within its topic: a batch may fail because its topic could not be found.
    number: u32,
    sequence: Sequence,
}

/// What one batch needs in order to ask whether it may begin in the middle of its producer's numbering.
pub(super) struct Claim {
    pub failures: Arc<Resumption>,
    pub number: u32,
    pub sequence: Sequence,
}

impl Claim {
    /// Whether the batch may be stored in spite of this refusal.
    pub fn overrules(&self, refusal: &Error) -> bool {
        refusal.kind() == ErrorKind::UnknownProducer && self.failures.allows(self.number, self.sequence)
    }

    /// Records a failure, which stops later batches from resuming. A refusal that an earlier failure caused is not
    /// recorded, or a client that keeps sending would never get through.
    pub fn on_failure(&self, error: &Error) {
        if error.kind() != ErrorKind::UnknownProducer || self.overrules(error) {
            self.failures.on_failure(self.number, self.sequence);
        }
    }
}

impl Resumption {
    pub fn on_failure(&self, number: u32, sequence: Sequence) {
        let mut failures = self.0.lock();
        if failures.len() == FAILURES_KEPT {
            failures.pop_front();
        }
        failures.push_back(Failure { at: Instant::now(), number, sequence });
    }

    fn allows(&self, number: u32, Sequence { producer, epoch, first }: Sequence) -> bool {
        let mut failures = self.0.lock();
        failures.retain(|failure| failure.at.elapsed() < BARRED_FOR);
        let precedes = |Failure { number: its, sequence, .. }: &Failure| {
            (*its, sequence.producer, sequence.epoch) == (number, producer, epoch) && sequence.first < first
        };
        // A full list may have dropped a failure that bars this batch, so it bars every batch.
        failures.len() < FAILURES_KEPT && !failures.iter().any(precedes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAILED: Sequence = Sequence { producer: 7, epoch: 0, first: 40 };
    const NEXT: Sequence = Sequence { first: 41, ..FAILED };

    #[tokio::test(start_paused = true)]
    async fn a_failure_bars_only_the_batches_behind_it_and_only_for_a_while() {
        let resumption = Resumption::default();
        resumption.on_failure(0, FAILED);
        let asked = [(0, NEXT), (0, FAILED), (1, NEXT), (0, Sequence { producer: 8, ..NEXT })];
        assert_eq!(asked.map(|(number, sequence)| resumption.allows(number, sequence)), [false, true, true, true]);
        tokio::time::advance(BARRED_FOR).await;
        assert!(resumption.allows(0, NEXT));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_that_was_crowded_out_still_bars() {
        let resumption = Resumption::default();
        (0..=FAILURES_KEPT as u32).for_each(|number| resumption.on_failure(number, FAILED));
        assert!(!resumption.allows(0, NEXT));
    }
}
