//! What one stream knows of its own batches, which decides whether the next may be divided and sent.
//!
//! It remembers only what stays true for ever: that a batch is stored. So forgetting costs a question to the ranges,
//! and can never let a batch pass a missing one.

use rangelog_protocol::batch::Sequence;

#[derive(Default)]
pub(super) struct Order {
    tickets: u64,
    /// Tickets up to this one are refused, because they waited behind a batch that failed.
    refused_through: u64,
    /// The sequence that comes after the last batch which this stream saw wholly stored.
    next: Option<Sequence>,
}

/// A batch's place in its stream.
#[derive(Clone, Copy)]
pub(super) struct Ticket(u64);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Granted,
    /// It waited behind a batch that failed, and that its client may send again.
    Refused,
    /// The batch numbered before it did not come this way. It may have been stored through another node, or never.
    Unproven(Sequence),
}

impl Order {
    pub fn enter(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Decides whether a batch may be sent, once all earlier ones of the stream have their outcomes. It has a
    /// `sequence` if its producer counts records.
    pub fn turn(&self, ticket: Ticket, sequence: Option<Sequence>) -> Turn {
        match sequence {
            _ if ticket.0 <= self.refused_through => Turn::Refused,
            Some(sequence) if sequence.first != 0 && Some(sequence) != self.next => Turn::Unproven(sequence),
            _ => Turn::Granted,
        }
    }

    pub fn on_stored(&mut self, next: Option<Sequence>) {
        self.next = next;
    }

    pub fn on_failed(&mut self) {
        self.refused_through = self.tickets;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEXT: Sequence = Sequence { producer: 7, epoch: 0, first: 10 };

    #[test]
    fn only_a_first_batch_and_the_successor_of_a_stored_one_go_without_a_question() {
        let mut order = Order::default();
        let ticket = order.enter();
        assert_eq!(order.turn(ticket, Some(NEXT)), Turn::Unproven(NEXT));
        order.on_stored(Some(NEXT));
        for granted in [Some(NEXT), Some(Sequence { epoch: 1, first: 0, ..NEXT }), None] {
            assert_eq!(order.turn(ticket, granted), Turn::Granted);
        }
        for other in [NEXT.after(1), Sequence { epoch: 1, ..NEXT }, Sequence { producer: 8, ..NEXT }] {
            assert_eq!(order.turn(ticket, Some(other)), Turn::Unproven(other));
        }
    }

    #[test]
    fn what_waited_behind_a_failure_is_refused_even_without_a_sequence() {
        let mut order = Order::default();
        let [_, waiting] = [(); 2].map(|()| order.enter());
        order.on_failed();
        let later = order.enter();
        assert_eq!([waiting, later].map(|ticket| order.turn(ticket, None)), [Turn::Refused, Turn::Granted]);
    }
}
