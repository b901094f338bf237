//! The batches of one request, for any protocol.

use std::pin::pin;

use futures::{FutureExt, StreamExt, future::BoxFuture};
use rangelog_cluster::Topic;
use rangelog_peer::Transaction;
use rangelog_protocol::{Result, batch::Batch};
use rangelog_runtime::Flights;

use super::{Addressee, Appended, session::Session};

/// Admits a request's batches one after another, and gives their outcomes in the same order.
pub struct Appends<T> {
    pending: Flights<BoxFuture<'static, (usize, T)>>,
    outcomes: Vec<Option<T>>,
}

impl<T> Default for Appends<T> {
    fn default() -> Self {
        Self { pending: Flights::default(), outcomes: Vec::new() }
    }
}

impl<T> Appends<T> {
    /// As [`Session::append_in`]. `conclude` is given the batch's result as soon as there is one.
    pub async fn push(
        &mut self,
        session: &mut Session,
        transaction: Option<Transaction>,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
        conclude: impl FnOnce(Result<Appended>) -> T + Send + 'static,
    ) {
        let mut admission = pin!(session.append_in(transaction, topic, to, batch));
        // The room that this batch waits for may be held by the request's own earlier ones.
        let appended = loop {
            tokio::select! {
                biased;
                appended = &mut admission => break appended,
                Some((index, outcome)) = self.pending.next() => self.outcomes[index] = Some(outcome),
            }
        };
        let index = self.outcomes.len();
        self.outcomes.push(None);
        self.pending.push(appended.map(move |appended| (index, conclude(appended))).boxed());
    }

    /// Records the outcome of a batch that its frontend has refused, so that the outcomes keep the request's order.
    pub fn push_refused(&mut self, outcome: T) {
        self.outcomes.push(Some(outcome));
    }

    /// Waits for all the outcomes.
    pub async fn finish(mut self) -> impl Iterator<Item = T> {
        while let Some((index, outcome)) = self.pending.next().await {
            self.outcomes[index] = Some(outcome);
        }
        self.outcomes.into_iter().map(|outcome| outcome.expect("none is pending"))
    }
}
