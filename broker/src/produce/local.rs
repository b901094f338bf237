//! An append that is never forwarded, for a writer whose authority is that it is the range's primary.

use std::time::Duration;

use rangelog_peer::RangeId;
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch};
use rangelog_replication::{Content, Numbering, Produce};

use super::{WritePath, submission::check_disks};
use crate::retry::Retry;

/// How long a batch waits for the range's next segment.
const PATIENCE: Duration = Duration::from_secs(3);

impl WritePath {
    /// Appends a batch to a range that this run leads, waiting through a roll, and gives its offset. The topic's
    /// `max.message.bytes` does not apply. Any error but `OutcomeUnknown` means that it was not stored.
    pub async fn append_as_primary(&self, range: RangeId, batch: Batch) -> Result<Offset> {
        self.append_here(range, Content::Unlabelled(batch)).await
    }

    /// The same for a mirror, whose batches are stored only if the range ends where they begin.
    pub async fn append_mirrored(&self, range: RangeId, batches: Vec<Batch>) -> Result<()> {
        let metadata = self.cluster.metadata();
        metadata
            .range(range)
            .and_then(|range| range.active.as_ref())
            .map_or(Ok(()), |active| check_disks(&metadata, active))?;
        drop(metadata);
        self.append_here(range, Content::Mirrored(batches)).await.map(drop)
    }

    async fn append_here(&self, range: RangeId, content: Content) -> Result<Offset> {
        let cluster = &self.cluster;
        let mut retry = Retry::within(PATIENCE, cluster);
        loop {
            let active = cluster.metadata().range(range).and_then(|range| range.active.clone());
            let Some(active) = active.filter(|active| (active.primary, active.run) == (cluster.me(), cluster.run()))
            else {
                return Err(ErrorKind::Unavailable.error(format!("node {} is not the primary", self.runtime.label())));
            };
            let content = content.clone();
            let produce =
                Produce { range, segment: active.segment.id, content, numbering: Numbering::Sparse, transaction: None };
            match self.primary.append(produce).await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Overloaded)
                        && retry.pause().await => {}
                outcome => return outcome.map(|committed| committed.offset),
            }
        }
    }
}
