//! Uploads and restores.

use rangelog_peer::{ObjectKind, SegmentObject, SegmentRef, messages::control::range_command::Change};
use rangelog_protocol::Result;

use super::Cluster;
use crate::{
    Restorables, Restoration, Restored, Uploads,
    tier::{restore, sharing},
};

impl Cluster {
    /// Names an object for a sealed segment, and records that this run may store it (S1).
    pub async fn begin_upload(&self) -> Result<Uploads> {
        // Local copies go only once all nodes are known to share the store, so mere doubt need not hold up an upload.
        sharing::check_writer(&self.context).await?;
        Uploads::begin(&self.context, ObjectKind::Segment, 1).await
    }

    /// Records that an upload has been verified. It is no error if the segment has gone meanwhile.
    pub async fn record_upload(&self, segment: SegmentRef, object: SegmentObject) -> Result<()> {
        self.change_segments([(segment, Change::Tier(object.into()))].into_iter()).await
    }

    /// The tiered topics that other clusters have left in the object store.
    pub async fn restorable(&self) -> Result<Restorables> {
        restore::list(&self.context).await
    }

    /// Makes a topic of a copy of what another cluster has tiered. If the future is dropped, the copies are deleted.
    pub async fn restore(&self, request: Restoration) -> Result<Restored> {
        restore::restore(&self.context, request).await
    }
}
