//! Puts back the records of a backup, at the offsets that they had in their ranges and partitions.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Result, batch::Batch};
use rangelog_replication::{Content, Numbering};

use super::{
    NODE_BYTES, WritePath, reserve,
    submission::{Outcome, Submission},
};
use crate::{
    Log,
    topics::{in_range, range_id},
};

impl WritePath {
    /// [`Batch::validate_restored`], where it cannot hold up other tasks.
    pub async fn validate_restored(&self, bytes: Bytes) -> Result<Batch> {
        self.decoder.run(&[Batch::from_trusted(bytes.clone())?], || Batch::validate_restored(bytes)).await
    }

    /// Appends batches to a range at the offsets that they name. All share one sequence number, and the next call may
    /// use any higher one.
    pub async fn restore(self: &Arc<Self>, topic: &Topic, number: u32, content: Content) -> Result<()> {
        self.cluster.check_writable(topic).await?;
        let range = range_id(topic, number)?;
        let refusal = match content.is_labelled() {
            true => "it is not an active range that holds whole partitions of an elastic topic",
            false => "it is not active, or it holds whole partitions and the records name none",
        };
        let _room = reserve(&self.room, NODE_BYTES, content.bytes()).await;
        let outcome =
            Submission::begin(self, Arc::default(), Log::Range(range), content, Numbering::Sparse, None).finish().await;
        let stored = outcome.and_then(|outcome| match outcome {
            Outcome::Stored { .. } => Ok(()),
            Outcome::Gone(Some(doubt)) => Err(doubt),
            _ => Err(ErrorKind::Conflict.error(refusal)),
        });
        stored.map_err(|error| in_range(error, &self.cluster.metadata(), range))
    }
}
