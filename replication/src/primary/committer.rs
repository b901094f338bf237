//! Holds each sequenced request until the commit point has passed it.

use std::collections::VecDeque;

use rangelog_peer::HighWatermark;
use rangelog_protocol::Error;
use tokio::time::Instant;

use super::{
    producers::Location,
    request::{Answer, Committed},
};

pub(super) struct Waiter {
    pub location: Location,
    pub duplicate: bool,
    pub answer: Answer,
}

#[derive(Default)]
pub(super) struct Committer {
    /// In the order of their ends.
    waiters: VecDeque<Waiter>,
    /// Since when somebody has waited and nothing has been committed.
    pub stalled_since: Option<Instant>,
}

impl Committer {
    pub fn shrink(&mut self) {
        self.waiters.shrink_to_fit();
    }

    /// A duplicate is queued beside its original, and so shares its outcome (R6).
    pub fn wait(&mut self, waiter: Waiter, now: Instant) {
        self.stalled_since.get_or_insert(now);
        let turn = self.waiters.partition_point(|earlier| earlier.location.end <= waiter.location.end);
        self.waiters.insert(turn, waiter);
    }

    pub fn answer_up_to(&mut self, watermark: HighWatermark, now: Instant) {
        while let Some(waiter) = self.waiters.pop_front_if(|waiter| waiter.location.end <= watermark.commit) {
            waiter.answer.send(Ok(Committed::at(waiter.location, waiter.duplicate, watermark)));
        }
        self.stalled_since = (!self.waiters.is_empty()).then_some(now);
    }

    pub fn fail_all(&mut self, why: &Error) {
        self.waiters.drain(..).for_each(|waiter| waiter.answer.send(Err(why.clone())));
        self.stalled_since = None;
    }
}
