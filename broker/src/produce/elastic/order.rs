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

/// A batch's place in its stream.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    number: u64,
    came: Instant,
}

impl Order {
    pub fn enter(&mut self, now: Instant) -> Ticket {
        self.tickets += 1;
        Ticket { number: self.tickets, came: now }
    }

    pub fn expects(&self, now: Instant) -> Option<Sequence> {
        self.expected.filter(|&(_, since)| now < since + MEMORY).map(|(next, _)| next)
    }

    /// `sequence` is given if its producer counts records. A batch is judged by what was remembered when it came,
    /// however long it has waited since.
    pub fn check(&mut self, ticket: Ticket, sequence: Option<Sequence>, now: Instant) -> Result<()> {
        let due = sequence.and_then(|it| self.due_from(it, ticket.came));
        let leaves_gap = sequence.zip(due).is_some_and(|(it, due)| it.follows(due.first));
        if ticket.number > self.refused_through && !leaves_gap {
            return Ok(());
        }
        // It will be sent again, so those behind it must wait. A gap must not prolong the memory that shows it.
        if let Some(sequence) = sequence.filter(|_| !leaves_gap) {
            self.expected = Some((due.unwrap_or(sequence), now));
        }
        tracing::debug!(?sequence, ?due, "a batch is out of turn");
        Err(out_of_turn())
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
        let (ticket, sequence) = (order.enter(now), Sequence { producer: 7, epoch: 0, first });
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
    fn a_batch_that_was_refused_for_waiting_behind_an_older_epoch_is_not_overtaken() {
        let (mut order, now) = (Order::default(), Instant::now());
        let numbered = |epoch, first| Sequence { producer: 7, epoch, first };
        let [_, waiting] = [(); 2].map(|()| order.enter(now));
        order.leave(Some((numbered(0, 50), 10)), false, now);
        let [next, retry] = [(); 2].map(|()| order.enter(now));
        let checked = [(waiting, 0), (next, 10), (retry, 0)];
        let passed = checked.map(|(ticket, first)| order.check(ticket, Some(numbered(1, first)), now).is_ok());
        assert_eq!(passed, [false, false, true]);
    }

    #[test]
    fn a_batch_does_not_outwait_the_memory_of_a_failure() {
        let (mut order, now) = (Order::default(), Instant::now());
        assert!(send(&mut order, 50, false, now));
        let slow = order.enter(now);
        assert!(order.check(slow, Some(Sequence { producer: 7, epoch: 0, first: 60 }), now + MEMORY).is_err());
    }

    #[test]
    fn what_waited_behind_a_failure_is_refused_even_without_a_sequence() {
        let (mut order, now) = (Order::default(), Instant::now());
        let [_, waiting] = [(); 2].map(|()| order.enter(now));
        order.leave(None, false, now);
        let later = order.enter(now);
        assert_eq!([waiting, later].map(|ticket| order.check(ticket, None, now).is_ok()), [false, true]);
    }
}
