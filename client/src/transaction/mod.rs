//! Storing records in any topics, and moving groups' positions, all together or not at all.
//!
//! A [`producer`] has a transactional id, and one [`Transaction`] at a time. That gathers records in an [`outbox`], and
//! sends them when it is full or at the commit. No task sends in the background, so nothing is on its way at a commit.

mod admin;
mod outbox;
mod producer;

use std::{collections::BTreeMap, fmt};

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_protocol::{Error, ErrorKind, Result, api};

use self::outbox::{Lane, Outbox, Outgoing};
pub use self::{
    admin::{TransactionDescription, TransactionState, TransactionSummary, TransactionTopic},
    producer::{TransactionalProducer, TransactionalProducerBuilder},
};
use crate::{Position, Record, StoredRecord, Subscription, connection::attempt};

const REQUESTS_AT_ONCE: usize = 64;

/// An open transaction. Dropping it aborts it, unless it has been committed.
///
/// Once one of its calls has failed or been cancelled, it can only abort: [`Transaction::commit`] then does that, and
/// returns the failure.
#[must_use = "dropping a transaction aborts it"]
pub struct Transaction<'a> {
    producer: &'a mut TransactionalProducer,
    input: Option<&'a mut Subscription>,
    outbox: Outbox,
    failure: Option<Error>,
}

impl<'a> Transaction<'a> {
    fn new(producer: &'a mut TransactionalProducer, input: Option<&'a mut Subscription>) -> Self {
        Self { outbox: Outbox::new(producer.client.random() as u32), producer, input, failure: None }
    }

    /// Adds a record, and waits only if earlier ones must be sent to make room. A missing topic is created, where the
    /// cluster allows that. In an elastic topic, a record cannot name its range.
    pub async fn send(&mut self, topic: &str, record: Record) -> Result<()> {
        self.begin_step()?;
        let outcome = self.queue(topic, record).await;
        self.end_step(outcome)
    }

    /// Waits until every record so far is stored. A commit does so by itself.
    pub async fn flush(&mut self) -> Result<()> {
        self.begin_step()?;
        let outcome = self.send_queued().await;
        self.end_step(outcome)
    }

    /// Takes another record of the subscription that this [began with](TransactionalProducer::begin_with), if one has
    /// come. It never waits, since an open transaction holds readers back.
    pub fn next_buffered(&mut self) -> Result<Option<StoredRecord>> {
        self.input.as_mut().map_or(Ok(None), |input| input.take())
    }

    /// Moves a group that has no members past the records at these positions, if the transaction commits. A reader
    /// goes on from [`Client::settled_positions`](crate::Client::settled_positions).
    pub async fn send_positions(
        &mut self,
        group: &str,
        topic: &str,
        handled: impl IntoIterator<Item = Position>,
    ) -> Result<()> {
        self.begin_step()?;
        let mut ends = BTreeMap::<u32, u64>::new();
        for Position { range, offset } in handled {
            let end = ends.entry(range).or_default();
            *end = offset.saturating_add(1).max(*end);
        }
        let positions = ends.into_iter().map(|(range, offset)| api::HeldOffset { range, grant: 0, offset }).collect();
        let request =
            api::SendPositionsRequest { transactor: None, group: group.to_owned(), topic: topic.to_owned(), positions };
        let outcome = self.producer.send_positions(request).await;
        self.end_step(outcome)
    }

    /// Sends what is left, and commits. When it returns `Ok`, all of the transaction is durable.
    ///
    /// After [`ErrorKind::OutcomeUnknown`], or if the future is dropped, either all of it counts or none does. After
    /// any other error, none does.
    pub async fn commit(mut self) -> Result<()> {
        let outcome = match self.prepare().await {
            Ok(()) => self.producer.commit().await,
            // Whatever became of a record, it cannot count without a commit.
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                Err(ErrorKind::Unavailable.error(error.message()))
            }
            Err(error) => Err(error),
        };
        match &outcome {
            Ok(()) => self.input.iter_mut().for_each(|input| input.on_committed()),
            // The cluster is out of reach, and the caller has waited long enough. Dropping tries to abort.
            Err(error) if error.kind().is_transient() => {}
            Err(_) => _ = self.producer.abort().await,
        }
        outcome
    }

    /// Aborts. Even if that fails, nothing of the transaction counts, though it holds readers back until its timeout.
    pub async fn abort(self) -> Result<()> {
        self.producer.abort().await
    }

    async fn prepare(&mut self) -> Result<()> {
        self.flush().await?;
        match &self.input {
            Some(input) => self.producer.send_positions(input.positions_to_send()?).await,
            None => Ok(()),
        }
    }

    async fn queue(&mut self, topic: &str, record: Record) -> Result<()> {
        // A new topic would have only one range, so a record for another must not create it.
        let routes = self.producer.routes(topic, record.range.unwrap_or(0) == 0).await?;
        let record = Outgoing::new(topic, routes, record)?;
        let lane = Lane { topic: topic.to_owned(), range: self.outbox.range_for(routes, &record) };
        if !self.outbox.has_room(&lane, &record, routes.max_batch_bytes()) {
            self.send_queued().await?;
        }
        self.outbox.push(lane, record);
        Ok(())
    }

    async fn send_queued(&mut self) -> Result<()> {
        let TransactionalProducer { client, transactor, .. } = &*self.producer;
        let send =
            |request: api::ProduceRequest| async move { client.query(attempt!(log.produce(request))).await.map(drop) };
        let sending = Vec::from_iter(self.outbox.take(transactor).into_iter().map(send));
        stream::iter(sending).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await
    }

    /// A step counts as failed until it has ended, since one that is cancelled may have lost records.
    fn begin_step(&mut self) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let why = "a call of the transaction was cancelled, so it cannot commit; begin another";
        self.failure = Some(ErrorKind::InvalidTransactionState.error(why));
        Ok(())
    }

    fn end_step(&mut self, outcome: Result<()>) -> Result<()> {
        self.failure = outcome.clone().err();
        outcome
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        self.producer.abort_in_background();
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("id", &self.producer.transactor.id).finish_non_exhaustive()
    }
}
