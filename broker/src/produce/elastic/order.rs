//! Decides whether a stream's next batch may be divided and sent, now that the one before it has its outcome.
//!
//! Invariant: no batch overtakes one that has failed and that its client may send again.

use std::time::Duration;

use rangelog_protocol::{Error, ErrorKind, Result, batch::Sequence};
use tokio::time::Instant;

/// Outlasts the batches that were sent before their client had heard of a failure. It must end, because the client may
/// have had the missing ones stored through another node.
const MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Order {
    tickets: u64,
    /// The batches up to this one were waiting when another failed.
    refused_through: u64,
    /// What follows the batches that are known to be stored, and since when.
    expected: Option<(Sequence, Instant)>,
}

impl Order {
    pub fn enter(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub fn expects(&self, now: Instant) -> Option<Sequence> {
        self.expected.filter(|&(_, since)| now - since < MEMORY).map(|(next, _)| next)
    }

    /// `sequence` is given if its producer counts records.
    pub fn check(&self, ticket: u64, sequence: Option<Sequence>, now: Instant) -> Result<()> {
        let leaves_gap = sequence.is_some_and(|it| self.due_from(it, now).is_some_and(|due| it.follows(due.first)));
        if ticket <= self.refused_through || leaves_gap { Err(out_of_turn()) } else { Ok(()) }
    }

    /// Takes the outcome of a batch that was sent. `counted` is its sequence and its number of records.
    pub fn leave(&mut self, counted: Option<(Sequence, u32)>, is_stored: bool, now: Instant) {
        if !is_stored {
            self.refused_through = self.tickets;
        }
        if let Some((sequence, records)) = counted {
            let next = if is_stored { sequence.after(records) } else { sequence };
            let due = self.due_from(sequence, now).filter(|due| !is_stored || due.follows(next.first));
            self.expected = Some((due.unwrap_or(next), now));
        }
    }

    fn due_from(&self, sender: Sequence, now: Instant) -> Option<Sequence> {
        self.expects(now).filter(|due| (due.producer, due.epoch) == (sender.producer, sender.epoch))
    }
}

pub(super) fn out_of_turn() -> Error {
    ErrorKind::Unavailable.error("a batch that was sent before this one has not been stored; send both again, in order")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a batch of ten records, and says whether it was let through.
    fn send(order: &mut Order, first: i32, is_stored: bool, now: Instant) -> bool {
        let (ticket, sequence) = (order.enter(), Sequence { producer: 7, epoch: 0, first });
        order.check(ticket, Some(sequence), now).map(|()| order.leave(Some((sequence, 10)), is_stored, now)).is_ok()
    }

    #[test]
    fn after_a_failure_only_the_retry_goes_and_then_only_what_follows_it() {
        let (mut order, now) = (Order::default(), Instant::now());
        assert!(send(&mut order, 50, true, now) && send(&mut order, 60, false, now));
        let sent = [70, 60, 80, 50, 70, 80].map(|first| send(&mut order, first, true, now));
        assert_eq!(sent, [false, true, false, true, true, true]);
        assert!(!send(&mut order, 200, true, now) && send(&mut order, 200, true, now + MEMORY));
    }

    #[test]
    fn what_waited_behind_a_failure_is_refused_even_without_a_sequence() {
        let (mut order, now) = (Order::default(), Instant::now());
        let [_, waiting] = [(); 2].map(|()| order.enter());
        order.leave(None, false, now);
        let later = order.enter();
        assert_eq!([waiting, later].map(|ticket| order.check(ticket, None, now).is_ok()), [false, true]);
    }
}
