//! Puts back the records of a backup, at the offsets that they had in their partitions.

use std::sync::Arc;

use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_replication::{Content, Numbering, Part};

use super::{
    NODE_BYTES, WritePath, reserve,
    submission::{Outcome, Submission},
};
use crate::{
    Log,
    topics::{in_range, range_id},
};

impl WritePath {
    /// Appends batches to a range of an elastic topic, at the offsets in their partitions that they name. All share one
    /// sequence number, and the next call may use any higher one.
    pub async fn restore(self: &Arc<Self>, topic: &Topic, number: u32, parts: Vec<Part>) -> Result<()> {
        let range = range_id(topic, number)?;
        let content = Content::Parted(parts);
        let _room = reserve(&self.room, NODE_BYTES, content.bytes()).await;
        let outcome =
            Submission::begin(self, Arc::default(), Log::Range(range), content, Numbering::Sparse).finish().await;
        let stored = outcome.and_then(|outcome| match outcome {
            Outcome::Stored { .. } => Ok(()),
            Outcome::Gone(Some(doubt)) => Err(doubt),
            _ => Err(ErrorKind::Conflict.error("it is not an active range that holds whole partitions")),
        });
        stored.map_err(|error| in_range(error, &self.cluster.metadata(), range))
    }
}
