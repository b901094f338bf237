//! The `Transactions` service: the calls that begin and end transactions, and those that show them to an operator.

use std::{collections::BTreeSet, time::Duration};

use rangelog_access::{Need, Principal};
use rangelog_delivery::Instance;
use rangelog_peer::messages::ClassicPositionsRequest;
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::{Describe, Read, Write},
    api::{self, transactions_server::Transactions},
    batch::Decision,
};
use rangelog_runtime::Backoff;
use tokio::time::Instant;
use tonic::{Request, Response};

use super::{Answer, Frontend, check_range, invalid, opened, subscribe::held};
use crate::{
    native::{instance_of, producing},
    shared::{self, enlisted_topics, transaction_summary},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a call waits for pending positions. A client would take a node that is silent for much longer to be down.
const PENDING_WAIT: Duration = Duration::from_secs(1);
const PENDING_POLL: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(100));

#[tonic::async_trait]
impl Transactions for Frontend {
    async fn claim_transactional_id(
        &self,
        request: Request<api::ClaimTransactionalIdRequest>,
    ) -> Answer<api::Transactor> {
        let (who, api::ClaimTransactionalIdRequest { id, timeout_ms, claim_id }) = opened(request);
        who.check(Need::Transaction(Write, &id)).await?;
        let timeout = if timeout_ms == 0 { DEFAULT_TIMEOUT } else { Duration::from_millis(timeout_ms.into()) };
        let nonce = if claim_id == 0 { self.backend.runtime.random() } else { claim_id };
        let instance = self.backend.delivery.init_producer_once(&id, timeout, None, nonce).await?;
        Ok(Response::new(transactor(id, instance)))
    }

    async fn begin_transaction(&self, request: Request<api::Transactor>) -> Answer<api::BeginTransactionResponse> {
        let (who, by) = opened(request);
        who.check(Need::Transaction(Write, &by.id)).await?;
        self.backend.delivery.enlist_partitions(producing(&by)?, &[]).await?;
        Ok(Response::new(api::BeginTransactionResponse {}))
    }

    async fn send_positions(&self, request: Request<api::SendPositionsRequest>) -> Answer<api::SendPositionsResponse> {
        let (who, api::SendPositionsRequest { transactor, group, topic, positions }) = opened(request);
        let by = transactor.ok_or_else(|| invalid("positions are sent in a transaction; give its `transactor`"))?;
        for need in [Need::Transaction(Write, &by.id), Need::Group(Read, &group), Need::Topic(Read, &topic)] {
            who.check(need).await?;
        }
        let ranges = BTreeSet::from_iter(positions.iter().map(|position| position.range));
        let Some(&last) = ranges.last().filter(|_| ranges.len() == positions.len()) else {
            return Err(invalid("send at least one position, and no more than one for each range").into());
        };
        let topic = self.backend.topic_with_range(&topic, Some(last)).await?;
        check_range(&topic.name, last, topic.ranges.made())?;
        let positions = Vec::from_iter(positions.into_iter().map(held));
        self.backend.delivery.send_positions(producing(&by)?, &group, topic.id, &positions).await?;
        Ok(Response::new(api::SendPositionsResponse {}))
    }

    async fn commit_transaction(&self, request: Request<api::Transactor>) -> Answer<api::Transactor> {
        let (who, by) = opened(request);
        Ok(Response::new(self.end(&who, by, Decision::Commit).await?))
    }

    async fn abort_transaction(&self, request: Request<api::Transactor>) -> Answer<api::Transactor> {
        let (who, by) = opened(request);
        Ok(Response::new(self.end(&who, by, Decision::Abort).await?))
    }

    async fn list_transactions(
        &self,
        request: Request<api::ListTransactionsRequest>,
    ) -> Answer<api::ListTransactionsResponse> {
        let who = opened(request).0;
        let transactions = shared::list_transactions(&self.backend, &who).await?;
        Ok(Response::new(api::ListTransactionsResponse { transactions }))
    }

    async fn describe_transaction(
        &self,
        request: Request<api::DescribeTransactionRequest>,
    ) -> Answer<api::TransactionDescription> {
        let (who, api::DescribeTransactionRequest { id }) = opened(request);
        who.check(Need::Transaction(Describe, &id)).await?;
        let found = self.backend.delivery.describe_transaction(&id).await?;
        let mut topics = enlisted_topics(&self.backend.cluster, &who, &found);
        topics.sort_by(|a, b| a.topic.cmp(&b.topic));
        let groups = found.groups.iter().filter(|group| who.sees_group(group)).cloned().collect();
        let summary = Some(transaction_summary(found, self.backend.runtime.now_ms()));
        Ok(Response::new(api::TransactionDescription { summary, topics, groups }))
    }

    async fn force_abort(&self, request: Request<api::ForceAbortRequest>) -> Answer<api::ForceAbortResponse> {
        let (who, api::ForceAbortRequest { id, number }) = opened(request);
        shared::abort_transaction(&self.backend.delivery, &who, &id, number).await?;
        Ok(Response::new(api::ForceAbortResponse {}))
    }
}

impl Frontend {
    async fn end(&self, who: &Principal, by: api::Transactor, decision: Decision) -> Result<api::Transactor> {
        who.check(Need::Transaction(Write, &by.id)).await?;
        match self.backend.delivery.end_transaction(&by.id, instance_of(&by)?, decision).await {
            Ok(next) => Ok(transactor(by.id, next)),
            // The coordinator may have stored the decision before it went out of reach.
            Err(error) if error.kind().is_transient() => Err(ErrorKind::OutcomeUnknown.error(error.message())),
            Err(refusal) => Err(refusal),
        }
    }

    /// Returns once no open transaction has a position of the group in this topic (T6).
    pub(super) async fn await_pending_positions(&self, group: &str, topic: &str) -> Result<()> {
        let topic = self.backend.topics.get(topic).await?.id;
        let request = ClassicPositionsRequest { group: group.to_owned(), all: false, ranges: Vec::new() };
        let deadline = Instant::now() + PENDING_WAIT;
        let mut backoff = PENDING_POLL;
        while self
            .backend
            .delivery
            .classic_positions(request.clone())
            .await?
            .pending
            .iter()
            .any(|it| it.topic == topic.0)
        {
            if Instant::now() >= deadline {
                return Err(ErrorKind::Unavailable.error(format!(
                    "group {group:?} waits for an open transaction; try again, or see `rangelog transaction list`"
                )));
            }
            backoff.wait().await;
        }
        Ok(())
    }
}

fn transactor(id: String, Instance { producer, epoch }: Instance) -> api::Transactor {
    api::Transactor { id, producer_id: producer, epoch: epoch.into() }
}
