//! Keeps one client's batches for one log in order, while they are pipelined and retried.
//!
//! Invariant: the batches in flight all went to one primary, over one ordered connection, in the order of their
//! tickets. After a failure nothing more is sent until they have all come back, and then the oldest goes first.

use std::collections::BTreeSet;

use rangelog_peer::{NodeId, RangeId, RunId};

/// A batch's place in its send queue.
pub(super) type Ticket = u64;

/// One range, on one run of one primary.
pub(super) type Route = (RangeId, NodeId, RunId);

#[derive(Default)]
pub(super) struct SendQueue {
    next: Ticket,
    unsent: BTreeSet<Ticket>,
    in_flight: BTreeSet<Ticket>,
    route: Option<Route>,
    /// The latest batch that was, or may have been, stored.
    newest_stored: Option<Ticket>,
}

impl SendQueue {
    pub fn enter(&mut self) -> Ticket {
        self.next += 1;
        self.unsent.insert(self.next);
        self.next
    }

    /// Takes `ticket`'s turn to be sent on `route`, if it has come and fewer than `window` batches are ahead of it.
    pub fn try_send(&mut self, ticket: Ticket, route: Route, window: u64) -> bool {
        let joins_flight = match self.in_flight.first().zip(self.in_flight.last()) {
            Some((&first, &last)) => self.route == Some(route) && last < ticket && ticket - first < window,
            None => true,
        };
        let may_send = joins_flight && self.unsent.first() == Some(&ticket);
        if may_send {
            self.unsent.remove(&ticket);
            self.in_flight.insert(ticket);
            self.route = Some(route);
        }
        may_send
    }

    /// The batch came back, and is to be sent again.
    pub fn on_failed(&mut self, ticket: Ticket) {
        self.in_flight.remove(&ticket);
        self.unsent.insert(ticket);
    }

    /// The batch will not be sent again.
    pub fn leave(&mut self, ticket: Ticket, maybe_stored: bool) {
        self.in_flight.remove(&ticket);
        self.unsent.remove(&ticket);
        self.newest_stored = self.newest_stored.max(maybe_stored.then_some(ticket));
    }

    /// Whether an earlier batch is in flight, whose failure the primary would see as a gap before this one.
    pub fn has_flight_before(&self, ticket: Ticket) -> bool {
        self.in_flight.first().is_some_and(|&first| first < ticket)
    }

    /// Whether sending this batch now would store it behind a later one.
    pub fn is_overtaken(&self, ticket: Ticket) -> bool {
        self.newest_stored > Some(ticket)
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Route = (RangeId(1), NodeId(1), RunId(1));
    const NEW: Route = (RangeId(1), NodeId(2), RunId(1));
    const WIDE: u64 = u64::MAX;

    fn send_queue_with_in_flight<const N: usize>() -> (SendQueue, [Ticket; N]) {
        let mut send_queue = SendQueue::default();
        let tickets = [(); N].map(|()| send_queue.enter());
        assert!(tickets.iter().all(|&ticket| send_queue.try_send(ticket, OLD, WIDE)));
        (send_queue, tickets)
    }

    #[test]
    fn a_new_primary_gets_nothing_until_the_old_one_has_answered() {
        let (mut send_queue, [first]) = send_queue_with_in_flight();
        let second = send_queue.enter();
        assert!(!send_queue.try_send(second, NEW, WIDE));
        send_queue.leave(first, true);
        assert!(send_queue.try_send(second, NEW, WIDE));
    }

    #[test]
    fn failed_batches_go_again_oldest_first_once_all_have_come_back() {
        let (mut send_queue, [first, second]) = send_queue_with_in_flight();
        send_queue.on_failed(first);
        let third = send_queue.enter();
        assert!(!send_queue.try_send(first, OLD, WIDE) && !send_queue.try_send(third, OLD, WIDE));
        send_queue.on_failed(second);
        assert!(!send_queue.try_send(second, NEW, WIDE));
        assert!([first, second, third].iter().all(|&ticket| send_queue.try_send(ticket, NEW, WIDE)));
    }

    #[test]
    fn a_batch_is_overtaken_only_by_a_later_one_that_may_be_stored() {
        let (mut send_queue, [first, second, third]) = send_queue_with_in_flight();
        send_queue.leave(third, false);
        assert!(!send_queue.is_overtaken(first));
        send_queue.leave(second, true);
        assert!(send_queue.is_overtaken(first));
    }

    #[test]
    fn the_window_counts_from_the_oldest_batch_in_flight() {
        let (mut send_queue, [first, second]) = send_queue_with_in_flight();
        let third = send_queue.enter();
        send_queue.leave(second, true);
        assert!(!send_queue.try_send(third, OLD, 2));
        send_queue.leave(first, true);
        assert!(send_queue.try_send(third, OLD, 2));
    }
}
