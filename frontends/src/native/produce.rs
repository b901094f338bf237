//! Produces plain records: one batch for each range that a request touches, and one answer for them all.

use std::{collections::BTreeSet, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use rangelog_access::{Need, Principal};
use rangelog_broker::{Addressee, Appended, Appends, Placement, Session};
use rangelog_cluster::Topic;
use rangelog_peer::Transaction;
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::Write,
    api,
    topic::{TopicSettings, check_name},
};

use super::{invalid, plan::Checked, positions, producing, reused};
use crate::{Backend, shared::topic_or_new};

impl Backend {
    /// Queues the records behind the session's earlier ones, and returns a future of their outcome.
    pub(crate) async fn admit_records(
        &self,
        who: &Principal,
        session: &mut Session,
        mut request: api::ProduceRequest,
    ) -> Result<BoxFuture<'static, Result<api::ProduceResponse>>> {
        let name = std::mem::take(&mut request.topic);
        check_name(&name)?;
        who.check(Need::Topic(Write, &name)).await?;
        let transactor = request.transactor.clone();
        if let Some(transactor) = &transactor {
            who.check(Need::Transaction(Write, &transactor.id)).await?;
        }
        let checked = Checked::new(request, self.runtime.now_ms(), self.runtime.random())?;
        let topic = self.topic_to_take(who, &name, &checked).await?;
        if topic.lineage.is_some() {
            return self.admit_by_key(session, transactor, &topic, checked).await;
        }
        let ranges = match checked.sole_producer() {
            Some(producer) => Box::pin(self.ranges_at_first_attempt(&topic, &checked, producer)).await?,
            None => topic.ranges.made(),
        };
        let (batches, pending) = checked.divide(&name, ranges, &topic.settings)?;
        // The batches may have to wait for room, and the request need not be kept meanwhile.
        drop(checked);

        let transaction = match &transactor {
            Some(transactor) => {
                Some(self.enlist(transactor, &topic, batches.iter().map(|&(range, _)| range).collect()).await?)
            }
            None => None,
        };
        let mut appends = Appends::default();
        for (range, batch) in batches {
            let conclude = move |appended| (range, appended);
            appends.push(session, transaction.clone(), &topic, Addressee::Part(range), batch, conclude).await;
        }
        Ok(appends.finish().map(|outcomes| pending.complete(outcomes.collect())).boxed())
    }

    /// A retry is recognised only if it is divided as before, and the topic may have gained ranges since.
    async fn ranges_at_first_attempt(&self, topic: &Topic, request: &Checked, producer: i64) -> Result<u32> {
        let today = topic.ranges.made();
        let earlier = self.cluster.metadata().recent_range_counts(topic);
        if earlier.is_empty() {
            return Ok(today);
        }
        let shares = self.writes.shares_of(topic, producer).await?;

        earlier
            .iter()
            .copied()
            .chain([today])
            .rev()
            .find(|&ranges| request.could_leave(ranges, &shares))
            .ok_or_else(reused)
    }

    /// Finds the topic. A missing one is created only if it would then accept the request.
    async fn topic_to_take(&self, who: &Principal, name: &str, request: &Checked) -> Result<Arc<Topic>> {
        let ranges = self.topics.default_ranges;
        match self.topic_with_range(name, request.range).await {
            Err(unknown) if unknown.kind() == ErrorKind::UnknownTopic && request.range.unwrap_or(0) < ranges => {
                request.divide(name, ranges, &TopicSettings::default())?;
                Box::pin(topic_or_new(&self.topics, who, name)).await
            }
            found => found,
        }
    }

    async fn admit_by_key(
        &self,
        session: &mut Session,
        transactor: Option<api::Transactor>,
        topic: &Topic,
        request: Checked,
    ) -> Result<BoxFuture<'static, Result<api::ProduceResponse>>> {
        if request.range.is_some() {
            return Err(invalid(format!("topic {} is elastic, so keys choose the ranges; name none", topic.name)));
        }
        let (request_id, batch) = request.into_batch();
        let transaction = match &transactor {
            Some(transactor) => {
                Some(self.enlist(transactor, topic, self.writes.partitions_of(topic, &batch).await?).await?)
            }
            None => None,
        };
        let answer = move |Appended { placement, duplicate, .. }| {
            let Placement::ByKey(placed) = placement else { unreachable!("it was sent to the topic") };
            api::ProduceResponse { request_id, positions: positions(&placed), duplicate, error: None }
        };
        let appending = session.append_in(transaction, topic, Addressee::Topic, batch).await;
        Ok(appending.map(move |appended| appended.map(answer)).boxed())
    }

    async fn enlist(&self, by: &api::Transactor, topic: &Topic, partitions: BTreeSet<u32>) -> Result<Transaction> {
        let partitions = Vec::from_iter(partitions.into_iter().map(|partition| (topic, partition)));
        // Boxed, so that a request outside any transaction does not carry this future's memory.
        Box::pin(self.delivery.enlist_partitions(producing(by)?, &partitions)).await
    }
}
