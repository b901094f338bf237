//! Seeing and aborting anyone's transactions. The results serialize to the JSON that `rangelog transaction` prints.

use std::fmt;

use rangelog_protocol::{Result, api};
use serde::Serialize;

use super::producer::MARKER_TIME;
use crate::{Client, connection::attempt};

impl Client {
    /// Every transactional id, with its latest transaction.
    pub async fn list_transactions(&self) -> Result<Vec<TransactionSummary>> {
        let response = self.query(attempt!(transactions.list_transactions(api::ListTransactionsRequest {}))).await?;
        Ok(response.transactions.into_iter().map(TransactionSummary::from_api).collect())
    }

    /// An id's latest transaction, with what it has written to.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription> {
        let request = api::DescribeTransactionRequest { id: id.to_owned() };
        let api::TransactionDescription { summary, topics, groups } =
            self.query(attempt!(transactions.describe_transaction(request))).await?;
        let topic = |api::TransactionTopic { topic, partitions }| TransactionTopic { topic, partitions };
        let summary = TransactionSummary::from_api(summary.unwrap_or_default());
        Ok(TransactionDescription { summary, topics: topics.into_iter().map(topic).collect(), groups })
    }

    /// Aborts an id's open transaction, and fences its producer.
    pub async fn abort_transaction(&self, id: &str) -> Result<()> {
        // With the number, a retry cannot abort the transaction of a producer that has started since.
        let number = Some(self.describe_transaction(id).await?.summary.number);
        let request = api::ForceAbortRequest { id: id.to_owned(), number };
        self.slow_change(MARKER_TIME, attempt!(transactions.force_abort(request))).await.result.map(drop)
    }
}

/// How far a transaction has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TransactionState {
    /// The id's producer has begun none.
    Empty,
    /// It takes records and positions.
    Open,
    /// It is committed, and its markers are being written.
    Committing,
    /// It is aborted, and its markers are being written.
    Aborting,
    /// It is committed, and holds no reader back.
    Committed,
    /// It is aborted, and holds no reader back.
    Aborted,
    /// A state of a later release.
    Unknown,
}

impl fmt::Display for TransactionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A transactional id, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TransactionSummary {
    /// The id.
    pub id: String,
    /// The transaction's state.
    pub state: TransactionState,
    /// Higher for each of the id's transactions.
    pub number: u64,
    /// How long ago it began, unless it is over.
    pub age_ms: Option<u64>,
    /// How long it may stay open.
    pub timeout_ms: u32,
    /// The id in its producer's batches.
    pub producer_id: i64,
    /// The producer's epoch.
    pub epoch: i32,
}

impl TransactionSummary {
    fn from_api(summary: api::TransactionSummary) -> Self {
        let state = match summary.state() {
            api::TransactionState::Empty => TransactionState::Empty,
            api::TransactionState::Open => TransactionState::Open,
            api::TransactionState::Committing => TransactionState::Committing,
            api::TransactionState::Aborting => TransactionState::Aborting,
            api::TransactionState::Committed => TransactionState::Committed,
            api::TransactionState::Aborted => TransactionState::Aborted,
            api::TransactionState::Unspecified => TransactionState::Unknown,
        };
        let api::TransactionSummary { id, number, age_ms, timeout_ms, producer_id, epoch, state: _ } = summary;
        Self { id, state, number, age_ms, timeout_ms, producer_id, epoch }
    }
}

/// A transaction with what it has written to, which is nothing once it is over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TransactionDescription {
    /// As in the list.
    #[serde(flatten)]
    pub summary: TransactionSummary,
    /// Those that it writes to, by name.
    pub topics: Vec<TransactionTopic>,
    /// Those that it sends positions to.
    pub groups: Vec<String>,
}

/// Where a transaction writes in one topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TransactionTopic {
    /// The topic's name.
    pub topic: String,
    /// The numbers of ranges, or in an elastic topic, of partitions.
    pub partitions: Vec<u32>,
}
