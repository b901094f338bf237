//! The holder of a transactional id, which begins and ends its transactions.
//!
//! Invariant: a transaction begins only once the one before it is known to have ended, so it never takes over the
//! records of one that was dropped or left in doubt.

use std::{collections::BTreeMap, time::Duration};

use rangelog_protocol::{
    ErrorKind, Result, api,
    transaction::{check_id, check_timeout},
};
use tokio::{runtime::Handle, time::Instant};

use super::Transaction;
use crate::{Client, Subscription, client::Called, connection::attempt, producer::Routes};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a node may wait for a transaction's markers before it answers.
pub(super) const MARKER_TIME: Duration = Duration::from_secs(2);
/// Routes are looked up again after this long, but never within a transaction, where a key must keep its range.
const ROUTES_KEPT: Duration = Duration::from_secs(5);

/// Sets up a [`TransactionalProducer`].
#[derive(Debug)]
#[must_use]
pub struct TransactionalProducerBuilder {
    client: Client,
    id: String,
    timeout: Duration,
}

impl Client {
    /// Sets up a producer of transactions. Give it the same `id` each time that it starts, and give that to no other.
    pub fn transactional_producer(&self, id: impl Into<String>) -> TransactionalProducerBuilder {
        TransactionalProducerBuilder { client: self.clone(), id: id.into(), timeout: DEFAULT_TIMEOUT }
    }
}

impl TransactionalProducerBuilder {
    /// How long a transaction may stay open, and so hold readers back if its producer dies. The default is a minute,
    /// and the most is 12 hours.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Takes the id. That aborts its open transaction, and fences the producer that had it.
    pub async fn open(self) -> Result<TransactionalProducer> {
        let Self { client, id, timeout } = self;
        check_id(&id).and(check_timeout(timeout))?;
        let request =
            api::ClaimTransactionalIdRequest { id, timeout_ms: timeout.as_millis() as u32, claim_id: client.random() };
        let transactor =
            client.call(MARKER_TIME, attempt!(transactions.claim_transactional_id(request))).await.result?;
        Ok(TransactionalProducer {
            client,
            transactor,
            may_be_open: false,
            routes: BTreeMap::new(),
            routed: Instant::now(),
        })
    }
}

/// Makes transactions, one at a time. It can go on after any error but [`ErrorKind::ProducerFenced`] from
/// [`begin`](Self::begin), which means that another producer or an operator has taken its id away.
///
/// ```no_run
/// # use rangelog_client::Record;
/// # async fn example(client: rangelog_client::Client) -> rangelog_client::Result<()> {
/// let mut producer = client.transactional_producer("bank").open().await?;
/// let mut transaction = producer.begin().await?;
/// transaction.send("debits", Record::new("10").key("ann")).await?;
/// transaction.send("credits", Record::new("10").key("bob")).await?;
/// transaction.commit().await
/// # }
/// ```
#[derive(Debug)]
pub struct TransactionalProducer {
    pub(super) client: Client,
    pub(super) transactor: api::Transactor,
    /// The transactor may have been used for a transaction, whose end has not been heard of.
    may_be_open: bool,
    routes: BTreeMap<String, Routes>,
    /// When `routes` was last emptied.
    routed: Instant,
}

impl TransactionalProducer {
    /// Begins a transaction, whose timeout runs from now.
    pub async fn begin(&mut self) -> Result<Transaction<'_>> {
        self.open_next().await?;
        Ok(Transaction::new(self, None))
    }

    /// Begins a transaction that also commits the group's positions, past every record that `input` has returned.
    /// Do not acknowledge those yourself.
    ///
    /// Unless the transaction is known to have committed, `input` goes back to the group's positions at its next
    /// [`next`](Subscription::next). So each record takes effect exactly once, however this or the transaction fails.
    pub async fn begin_with<'a>(&'a mut self, input: &'a mut Subscription) -> Result<Transaction<'a>> {
        input.enter_transaction()?;
        self.open_next().await?;
        Ok(Transaction::new(self, Some(input)))
    }

    async fn open_next(&mut self) -> Result<()> {
        if self.may_be_open {
            self.settle().await?;
        }
        if self.routed.elapsed() >= ROUTES_KEPT {
            self.routes.clear();
            self.routed = Instant::now();
        }
        self.may_be_open = true;
        self.client.call(MARKER_TIME, attempt!(transactions.begin_transaction(self.transactor))).await.result.map(drop)
    }

    /// Ends the last transaction. If it turns out to be committed, only a commit is answered with the next transactor.
    async fn settle(&mut self) -> Result<()> {
        match self.abort().await {
            Err(error) if error.kind() == ErrorKind::InvalidTransactionState => self.commit().await,
            aborted => aborted,
        }
    }

    pub(super) async fn commit(&mut self) -> Result<()> {
        match self.client.call(MARKER_TIME, attempt!(transactions.commit_transaction(self.transactor))).await {
            // Only the word that it was aborted rules out that an earlier try has committed it.
            Called { result: Err(error), in_doubt: true } if error.kind() != ErrorKind::InvalidTransactionState => {
                Err(ErrorKind::OutcomeUnknown.error(format!("the transaction may or may not be committed: {error}")))
            }
            called => called.result.map(|next| self.go_on_with(next)),
        }
    }

    pub(super) async fn abort(&mut self) -> Result<()> {
        // Routes that are out of date may be why the transaction failed.
        self.routes.clear();
        abort(&self.client, &self.transactor).await.map(|next| self.go_on_with(next))
    }

    /// Spares readers the wait for the timeout. It names this transactor, so it cannot touch a later transaction.
    pub(super) fn abort_in_background(&self) {
        if self.may_be_open
            && let Ok(runtime) = Handle::try_current()
        {
            let client = self.client.clone();
            let transactor = self.transactor.clone();
            runtime.spawn(async move { abort(&client, &transactor).await });
        }
    }

    fn go_on_with(&mut self, next: api::Transactor) {
        self.transactor = next;
        self.may_be_open = false;
    }

    pub(super) async fn send_positions(&self, request: api::SendPositionsRequest) -> Result<()> {
        if request.positions.is_empty() {
            return Ok(());
        }
        let request = api::SendPositionsRequest { transactor: Some(self.transactor.clone()), ..request };
        self.client.query(attempt!(transactions.send_positions(request))).await.map(drop)
    }

    pub(super) async fn routes(&mut self, topic: &str, create: bool) -> Result<&Routes> {
        if !self.routes.contains_key(topic) {
            let request = api::GetRoutesRequest { topic: topic.to_owned(), create };
            let routes = Routes(self.client.query(attempt!(log.get_routes(request))).await?);
            self.routes.insert(request.topic, routes);
        }
        Ok(&self.routes[topic])
    }
}

async fn abort(client: &Client, transactor: &api::Transactor) -> Result<api::Transactor> {
    client.call(MARKER_TIME, attempt!(transactions.abort_transaction(*transactor))).await.result
}
