//! What a transaction needs of the write path, beyond its batches.

use std::{collections::BTreeSet, sync::Arc};

use rangelog_cluster::Topic;
use rangelog_peer::{OpenTransaction, RangeId, Transaction};
use rangelog_protocol::{ErrorKind, Result, TopicId, batch::Batch};
use rangelog_replication::{Content, Numbering};

use super::{
    Addressee, WritePath,
    submission::{Outcome, Submission},
};
use crate::Log;

impl WritePath {
    /// The partitions that a batch for [`Addressee::Topic`] will have records in.
    pub async fn partitions_of(&self, topic: &Topic, batch: &Batch) -> Result<BTreeSet<u32>> {
        let keyed = self.find_keys(topic, Addressee::Topic, batch.clone()).await?;
        Ok(keyed.hashes.iter().map(|&hash| topic.settings.elasticity.partitions.of_hash(hash)).collect())
    }

    /// Ends `transaction` in one partition, unless its topic has been deleted (T7). It may be repeated, and must be after
    /// any error.
    pub async fn write_marker(
        self: &Arc<Self>,
        topic: TopicId,
        partition: u32,
        transaction: &Transaction,
        marker: &Batch,
    ) -> Result<()> {
        let moving =
            || ErrorKind::Unavailable.error("the partition is new to this node, or is moving to another range");
        let metadata = self.cluster.metadata();
        let Some(topic) = metadata.topic_by_id(topic) else {
            return if topic < metadata.next_topic_id() { Ok(()) } else { Err(moving()) };
        };
        let log = Log::of_partition(topic, partition).ok_or_else(moving)?;
        let content = match metadata.labels(topic, log.newest_range(&metadata).ok_or_else(moving)?.number) {
            true => Content::Whole(partition, marker.clone()),
            false => Content::Unlabelled(marker.clone()),
        };
        let transaction = Some(transaction.clone());
        match Submission::begin(self, Arc::default(), log, content, Numbering::Sparse, transaction).finish().await? {
            Outcome::Stored { .. } => Ok(()),
            _ => Err(moving()),
        }
    }

    /// The transactions that are open in the ranges that this node is the primary of.
    pub async fn open_transactions(&self) -> Vec<(RangeId, OpenTransaction)> {
        self.primary.open_transactions().await
    }
}
