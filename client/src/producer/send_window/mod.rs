//! The batches of one range that are numbered and not yet settled. No clock or socket is touched here.
//!
//! Invariants: the window spans at most five batches from the oldest unsettled one, so the range recognises any that
//! is sent again (R6). A batch that may have been stored is never renumbered, and never reported as refused.

#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

use rangelog_protocol::{
    Error, ErrorKind, Result,
    batch::{Batch, BatchBuilder, Compression, Sequence},
    topic::PRODUCER_EXPIRY,
};
use tokio::time::Instant;

use crate::client::pause_after;

const WINDOW: usize = 5;

/// `T` is whatever the caller needs in order to report a batch's outcome, and `S` says where a batch is stored.
pub(super) struct SendWindow<T, S> {
    next: Sequence,
    window: VecDeque<Pending<T, S>>,
    settled: Vec<(T, Result<S>)>,
    next_try: u32,
    /// When a batch was last stored, or the send window last had nothing to do.
    progress_at: Instant,
    /// When an answer last came, or the send window last began to wait for one.
    heard_at: Instant,
    retry_at: Instant,
    /// Retries since the last progress.
    failures: u32,
}

struct Pending<T, S> {
    batch: Batch,
    promise: T,
    state: State<S>,
    /// Whether some try may have stored it.
    in_doubt: bool,
    /// Whether every earlier batch was known to be stored when this one was last sent.
    was_oldest: bool,
}

enum State<S> {
    Due,
    Sent(u32),
    Refused(Error),
    Stored(S),
}

impl<T, S> SendWindow<T, S> {
    pub(super) fn new(producer: i64, now: Instant) -> Self {
        Self {
            next: Sequence { producer, epoch: 0, first: 0 },
            window: VecDeque::new(),
            settled: Vec::new(),
            next_try: 0,
            progress_at: now,
            heard_at: now,
            retry_at: now,
            failures: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.window.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.window.len() < WINDOW && !self.is_refused()
    }

    pub(super) fn is_waiting_for_answers(&self) -> bool {
        self.window.iter().any(|pending| matches!(pending.state, State::Sent(_)))
    }

    /// How long the send window has had work and stored nothing.
    pub(super) fn stuck_for(&self, now: Instant) -> Duration {
        if self.is_idle() { Duration::ZERO } else { now - self.progress_at }
    }

    /// Whether answers are overdue. Patience doubles after a retry, so that overload is not fed with retries.
    pub(super) fn is_stalled(&self, patience: Duration, now: Instant) -> bool {
        self.is_waiting_for_answers() && now - self.heard_at >= patience * (1 << self.failures.min(1))
    }

    /// Notes that its batches are waiting for their user's quota, which counts neither as stalled nor as stuck.
    pub(super) fn on_throttled(&mut self, now: Instant) {
        if self.is_waiting_for_answers() {
            self.heard_at = now;
            self.progress_at = now;
        }
    }

    /// Numbers a batch, and makes it due.
    pub(super) fn push(&mut self, builder: BatchBuilder, compression: Compression, promise: T, now: Instant) {
        assert!(self.window.len() < WINDOW, "a range would not recognise a retry of more than {WINDOW} batches");
        if self.is_idle() {
            // The range may have forgotten the producer. Starting afresh now is safe; after a lost answer it is not.
            if now - self.progress_at > PRODUCER_EXPIRY / 2 {
                self.start_epoch();
            }
            self.progress_at = now;
        }
        let sequence = self.number(builder.count());
        let batch = builder.finish_compressed(Some(sequence), compression);
        self.window.push_back(Pending { batch, promise, state: State::Due, in_doubt: false, was_oldest: false });
    }

    /// Hands `send` each batch that should go out now, in order, with the number that its answer must bear.
    pub(super) fn send_due(&mut self, now: Instant, mut send: impl FnMut(u32, &Batch)) {
        if now < self.retry_at || self.is_refused() {
            return;
        }
        if !self.is_waiting_for_answers() {
            self.heard_at = now;
        }
        for (index, pending) in self.window.iter_mut().enumerate() {
            if matches!(pending.state, State::Due) {
                self.next_try = self.next_try.wrapping_add(1);
                pending.state = State::Sent(self.next_try);
                pending.was_oldest = index == 0;
                send(self.next_try, &pending.batch);
            }
        }
    }

    /// Takes a node's answer to one try. Returns the error if it was final and ended the send window's whole window.
    pub(super) fn answer(&mut self, try_number: u32, result: Result<S>, now: Instant) -> Option<Error> {
        let pending = self.window.iter_mut().find(|it| matches!(it.state, State::Sent(n) if n == try_number))?;
        // A fault in the node says nothing about what it had done by then.
        pending.in_doubt |=
            result.as_ref().is_err_and(|e| matches!(e.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Internal));
        pending.state = result.map_or_else(State::Refused, State::Stored);
        self.heard_at = now;
        while let Some(Pending { state: State::Stored(stored), promise, .. }) =
            self.window.pop_front_if(|it| matches!(it.state, State::Stored(_)))
        {
            self.settled.push((promise, Ok(stored)));
            self.progress_at = now;
            self.failures = 0;
        }
        if self.is_waiting_for_answers() { None } else { self.recover(now) }
    }

    /// With every answer in, only the oldest batch's refusal means anything: the later ones follow from it.
    fn recover(&mut self, now: Instant) -> Option<Error> {
        let Some(Pending { state: State::Refused(error), was_oldest, .. }) = self.window.front() else { return None };
        match error.kind() {
            ErrorKind::OutOfSequence | ErrorKind::UnknownProducer if !was_oldest => {}
            ErrorKind::OutOfSequence | ErrorKind::UnknownProducer if self.window.iter().all(Pending::is_not_stored) => {
                self.renumber();
            }
            kind if kind.is_transient() => {}
            _ => {
                let error = error.clone();
                self.fail(&error);
                return Some(error);
            }
        }
        self.retry_at = now + pause_after(self.failures);
        self.retry_all();
        None
    }

    /// Stops waiting for answers, and makes every unsettled batch due again.
    pub(super) fn retry_all(&mut self) {
        self.failures = self.failures.saturating_add(1);
        for pending in self.window.iter_mut().filter(|pending| !matches!(pending.state, State::Stored(_))) {
            pending.in_doubt |= matches!(pending.state, State::Sent(_));
            pending.state = State::Due;
        }
    }

    /// Gives up on the whole window. The new epoch keeps a stray copy from being stored after what is sent next.
    pub(super) fn fail(&mut self, cause: &Error) {
        for pending in self.window.drain(..) {
            let outcome = match pending.state {
                State::Stored(stored) => Ok(stored),
                _ if pending.is_not_stored() => Err(not_stored(cause)),
                _ => {
                    Err(ErrorKind::OutcomeUnknown.error(format!("the record may or may not have been stored: {cause}")))
                }
            };
            self.settled.push((pending.promise, outcome));
        }
        self.failures = 0;
        self.start_epoch();
    }

    /// The outcomes that have become known, oldest first.
    pub(super) fn take_settled(&mut self) -> impl Iterator<Item = (T, Result<S>)> {
        self.settled.drain(..)
    }

    fn is_refused(&self) -> bool {
        self.window.iter().any(|pending| matches!(pending.state, State::Refused(_)))
    }

    fn renumber(&mut self) {
        self.start_epoch();
        for index in 0..self.window.len() {
            let sequence = self.number(self.window[index].batch.span());
            self.window[index].batch = self.window[index].batch.renumbered(sequence);
        }
    }

    fn start_epoch(&mut self) {
        let Sequence { producer, epoch, .. } = self.next;
        self.next = match epoch.checked_add(1) {
            Some(epoch) => Sequence { producer, epoch, first: 0 },
            None => Sequence { producer: producer.wrapping_add(1) & i64::MAX, epoch: 0, first: 0 },
        };
    }

    fn number(&mut self, records: u32) -> Sequence {
        let sequence = self.next;
        self.next = sequence.after(records);
        sequence
    }
}

impl<T, S> Pending<T, S> {
    fn is_not_stored(&self) -> bool {
        !self.in_doubt && matches!(self.state, State::Due | State::Refused(_))
    }
}

/// The error for a record that certainly was not stored.
pub(super) fn not_stored(cause: &Error) -> Error {
    cause.clone().context("the record was not stored")
}
