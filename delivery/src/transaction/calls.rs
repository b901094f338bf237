//! A frontend's side of transactions. Each call goes to the id's coordinator, from any node and through a failover.

use std::{collections::BTreeSet, time::Duration};

use futures::future::try_join_all;
use rangelog_cluster::{InternalTopic, Topic};
use rangelog_peer::{
    NodeId, Transaction,
    messages::{
        AbortTransactionRequest, Call, DescribeTransactionRequest, EndTransactionRequest, EnlistRequest, GrantOffset,
        InitProducerRequest, ListTransactionsRequest, NativeSendRequest, PendingIn, TopicPartition,
        TransactionDescription,
    },
};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Result, TopicId,
    batch::Decision,
    transaction::{check_id, check_timeout},
};

use super::{Instance, answers::MARKER_WAIT, unknown_id};
use crate::{
    Delivery, HeldOffset, check_group_name,
    coordinator::{HOMES, coordinator_at, home_of},
    forward::Route,
};

const ROUTE: Route = Route { topic: InternalTopic::Transactions, wait: MARKER_WAIT, ..Route::READ };

/// Who is asking: an instance that claims a transactional id.
#[derive(Clone, Copy, Debug)]
pub struct Producing<'a> {
    /// The transactional id.
    pub id: &'a str,
    /// What [`Delivery::init_producer`] or the end of its last transaction gave it.
    pub instance: Instance,
    /// Whether the call may add to the transaction, or begin one. A write of Kafka's older clients may not, since they
    /// name each partition and group beforehand.
    pub may_add: bool,
}

impl Delivery {
    /// Creates the internal topic, if need be, so that [`Delivery::transaction_coordinator_of`] has an answer.
    pub async fn prepare_transactions(&self) -> Result<()> {
        if self.0.cluster.metadata().format_level() < FormatLevel::TWO {
            self.0.cluster.refresh().await?.require_level(FormatLevel::TWO, "a transaction")?;
        }
        self.internal_topic(ROUTE.topic, true).await.map(drop)
    }

    /// The coordinator of a transactional id, in use or not, by this node's metadata.
    pub fn transaction_coordinator_of(&self, id: &str) -> Option<NodeId> {
        coordinator_at(&self.0.cluster.metadata(), ROUTE.topic, home_of(id)).map(|(node, _)| node)
    }

    /// Aborts the id's open transaction, and gives a new epoch: to `current`, or else to a new instance that fences all
    /// others (T7).
    pub async fn init_producer(&self, id: &str, timeout: Duration, current: Option<Instance>) -> Result<Instance> {
        self.init_producer_once(id, timeout, current, self.0.runtime.random()).await
    }

    /// As [`Delivery::init_producer`], for a client whose tries share a `nonce`, so that a late one cannot fence it.
    pub async fn init_producer_once(
        &self,
        id: &str,
        timeout: Duration,
        current: Option<Instance>,
        nonce: u64,
    ) -> Result<Instance> {
        check_id(id).and(check_timeout(timeout))?;
        self.prepare_transactions().await?;
        let request = InitProducerRequest {
            id: id.to_owned(),
            timeout_ms: timeout.as_millis() as u32,
            current: current.map(Into::into),
            nonce,
        };
        self.ask_about(id, &request).await.map(Into::into)
    }

    /// The open transaction, once these partitions are durably part of it (T1).
    pub async fn enlist_partitions(&self, by: Producing<'_>, partitions: &[(&Topic, u32)]) -> Result<Transaction> {
        // A marker would take one of a mirror's offsets.
        for (topic, _) in partitions {
            self.0.cluster.check_writable(topic).await?;
        }
        let mut unadmitted = BTreeSet::new();
        let partitions = Vec::from_iter(partitions.iter().map(|&(topic, partition)| {
            unadmitted.extend((!topic.has_transactions).then_some(topic.id));
            TopicPartition { topic: topic.id.0, partition }
        }));
        if !unadmitted.is_empty() {
            // Only a producer that is known may change a topic.
            self.describe_transaction(by.id).await?;
            try_join_all(unadmitted.into_iter().map(|topic| self.0.cluster.admit_transactions(topic))).await?;
        }
        self.enlist(by, partitions, None).await
    }

    /// The transaction to send a group's positions in, once the group is durably part of it (T1).
    pub async fn enlist_group(&self, by: Producing<'_>, group: &str) -> Result<PendingIn> {
        check_group_name(group)?;
        let transaction = self.enlist(by, Vec::new(), Some(group.to_owned())).await?;
        Ok(PendingIn { transaction: Some((&transaction).into()), producer: by.instance.producer })
    }

    /// Sets positions of a native group when the transaction commits (T6). Each names the grant that its range is held
    /// under, or 0 if the group has no member in the topic.
    pub async fn send_positions(
        &self,
        by: Producing<'_>,
        group: &str,
        topic: TopicId,
        at: &[HeldOffset],
    ) -> Result<()> {
        let position = |&HeldOffset { range, grant, offset }| GrantOffset { range, grant, offset: offset.0 };
        let request = NativeSendRequest {
            group: group.to_owned(),
            pending_in: Some(self.enlist_group(by, group).await?),
            topic: topic.0,
            positions: at.iter().map(position).collect(),
        };
        self.forward(group, &request, Route::WRITE).await.map(drop)
    }

    /// Ends the transaction that the instance's epoch stands for, and gives the epoch for its next. The decision is
    /// durable when this returns, and unless a range is failing over, readers can see it too.
    pub async fn end_transaction(&self, id: &str, instance: Instance, decision: Decision) -> Result<Instance> {
        let request = EndTransactionRequest { bumps_epoch: true, ..end_request(id, instance, decision) };
        Ok(self.ask_about(id, &request).await?.instance.unwrap_or_default().into())
    }

    /// As [`Delivery::end_transaction`], for a producer that keeps its epoch. Unless it names the open transaction by its
    /// `number`, nothing is done, and the answer is that number.
    pub async fn end_numbered_transaction(
        &self,
        id: &str,
        instance: Instance,
        decision: Decision,
        number: Option<u64>,
    ) -> Result<Option<u64>> {
        let request = EndTransactionRequest { number, ..end_request(id, instance, decision) };
        Ok(self.ask_about(id, &request).await?.unconfirmed)
    }

    /// Aborts the open transaction of an id, if it has this `number` or none is given, and fences its producer.
    pub async fn abort_transaction(&self, id: &str, number: Option<u64>) -> Result<()> {
        // With a number, a call that arrives twice cannot abort the next transaction too.
        let number = match number {
            Some(number) => number,
            None => self.describe_transaction(id).await?.transaction.unwrap_or_default().number,
        };
        self.ask_about(id, &AbortTransactionRequest { id: id.to_owned(), number }).await.map(drop)
    }

    /// An id, and its latest transaction.
    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription> {
        self.ask_about(id, &DescribeTransactionRequest { id: id.to_owned() }).await
    }

    /// The ids that `is_wanted`, of those whose coordinator, or lack of one, `is_asked`. They are in no order.
    pub async fn list_transactions(
        &self,
        is_asked: impl Fn(Option<NodeId>) -> bool,
        is_wanted: impl Fn(&TransactionDescription) -> bool,
    ) -> Result<Vec<TransactionDescription>> {
        let homes = 0..self.internal_topic(ROUTE.topic, false).await?.map_or(0, |_| HOMES);
        let metadata = self.0.cluster.metadata();
        let homes = homes.filter(|&home| is_asked(coordinator_at(&metadata, ROUTE.topic, home).map(|(node, _)| node)));
        let is_wanted = &is_wanted;
        let list = |home| async move {
            let mut request = ListTransactionsRequest { home, after: String::new() };
            let mut wanted = Vec::new();
            loop {
                let page = self.forward_to(home, &request, ROUTE).await?;
                let last = page.transactions.last().and_then(|it| it.transaction.clone()).filter(|_| page.has_more);
                wanted.extend(page.transactions.into_iter().filter(is_wanted));
                let Some(last) = last else { return Result::<_>::Ok(wanted) };
                request.after = last.id;
            }
        };
        Ok(try_join_all(Vec::from_iter(homes.map(list))).await?.concat())
    }

    async fn enlist(
        &self,
        by: Producing<'_>,
        partitions: Vec<TopicPartition>,
        group: Option<String>,
    ) -> Result<Transaction> {
        let instance = Some(by.instance.into());
        let request = EnlistRequest { id: by.id.to_owned(), instance, partitions, group, may_add: by.may_add };
        let enlisted = self.ask_about(by.id, &request).await.map(Into::into);
        // Whatever became of the enlistment, no record and no position has been sent.
        enlisted.map_err(|error| match error.kind() {
            ErrorKind::OutcomeUnknown => ErrorKind::Unavailable.error(error.message()),
            _ => error,
        })
    }

    async fn ask_about<C: Call>(&self, id: &str, request: &C) -> Result<C::Reply> {
        check_id(id)?;
        self.internal_topic(ROUTE.topic, false).await?.ok_or_else(|| unknown_id(id))?;
        self.forward_to(home_of(id), request, ROUTE).await
    }
}

fn end_request(id: &str, instance: Instance, decision: Decision) -> EndTransactionRequest {
    let instance = Some(instance.into());
    EndTransactionRequest { id: id.to_owned(), instance, commits: decision.commits(), ..Default::default() }
}
