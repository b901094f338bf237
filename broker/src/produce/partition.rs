//! Producing to a partition, as Kafka's clients do.
//!
//! Promise (E1): an elastic topic stores the batch whole, in the one range that holds the partition. So one primary sees
//! all of a producer's sequence numbers there, and checks them as in a partitioned topic.

use std::sync::Arc;

use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, ready},
};
use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch};
use rangelog_replication::{Content, Numbering, Part};
use rangelog_runtime::Sabotage;

use super::{
    Addressee, Appended, Session, check_size,
    submission::{Outcome, Submission},
};
use crate::{
    Broker, Log,
    topics::{deleted, in_range, range_id},
};

/// A batch that a partition has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Acknowledged {
    /// The offset there of its first record. It is absent only if the batch had to be divided by key.
    pub offset: Option<Offset>,
    /// As in [`Appended`].
    pub stamp: Option<i64>,
}

impl From<Appended> for Acknowledged {
    fn from(Appended { offset, stamp, .. }: Appended) -> Self {
        Self { offset: Some(offset), stamp }
    }
}

impl Session {
    /// As [`Session::append`], to a partition of either kind of topic. It fails with `InvalidArgument` if the partition
    /// has been split.
    pub async fn append_to_partition(
        &mut self,
        topic: &Topic,
        partition: u32,
        batch: Batch,
    ) -> BoxFuture<'static, Result<Acknowledged>> {
        if topic.lineage.is_none() {
            return self.append(topic, partition, batch, Numbering::Consecutive).await.map_ok(Into::into).boxed();
        }
        let log = Log::Partition(topic.id, partition);
        if !self.broker.cluster().metadata().is_labelling() {
            return self.append_divided(topic, Addressee::Partition(partition), batch).await;
        }
        if let Err(refusal) = check_size(topic, &batch) {
            return ready(Err(refusal)).boxed();
        }
        self.finish_dividing(topic.id, partition).await;
        self.broker.0.traffic.count_partition(topic, partition, &batch);

        let is_lax = self.broker.runtime().sabotaged(Sabotage::PartitionTakesAnySequence);
        let numbering = if is_lax { Numbering::Sparse } else { Numbering::Consecutive };
        let delivered = self.deliver(topic, log, partition, batch.clone(), numbering).await;
        let broker = self.broker.clone();
        let topic = topic.id;
        let acknowledged = async move {
            match delivered.await? {
                Outcome::Stored(appended, _) => Ok(appended.into()),
                Outcome::Gone(Some(doubt)) => Err(doubt),
                Outcome::Gone(None) => {
                    broker.cluster().metadata().topic_by_id(topic).ok_or_else(deleted)?;
                    let why =
                        format!("partition {partition} has been split, and takes nothing until its ranges are merged");
                    Err(ErrorKind::InvalidArgument.error(why))
                }
                Outcome::Divided => {
                    let topic = broker.cluster().metadata().topic_by_id(topic).cloned().ok_or_else(deleted)?;
                    Box::pin(broker.session().append_divided(&topic, Addressee::Retried(partition), batch)).await.await
                }
                Outcome::Earlier(_) => unreachable!("a whole batch has no pieces"),
            }
        };
        acknowledged.boxed()
    }
}

impl Broker {
    /// Appends batches to a range of an elastic topic, at the offsets in their partitions that they name. They share one
    /// sequence, and their producer's next has any higher one.
    pub async fn restore(&self, topic: &Topic, number: u32, parts: Vec<Part>) -> Result<()> {
        let range = range_id(topic, number)?;
        let content = Content::Parted(parts);
        let _room = self.session().reserve(content.bytes()).await;
        let outcome = Submission::begin(self.clone(), Arc::default(), Log::Range(range), content, Numbering::Sparse)
            .finish()
            .await;
        let stored = outcome.and_then(|outcome| match outcome {
            Outcome::Stored(..) => Ok(()),
            Outcome::Gone(Some(doubt)) => Err(doubt),
            _ => Err(ErrorKind::Conflict.error("it is not an active range that holds whole partitions")),
        });
        stored.map_err(|error| in_range(error, &self.cluster().metadata(), range))
    }
}
