//! Joins the metadata to the object store: it finds tiered segments for readers, and uploads the rest.

mod bounds;
mod uploader;

use std::sync::Arc;

pub use bounds::TierBounds;
use rangelog_cluster::{Cluster, SealedSegment};
use rangelog_peer::{ObjectKind, SegmentRef};
use rangelog_protocol::Result;
use rangelog_replication::{FindTiered, Replica, TieredSegment};
pub(crate) use uploader::run as upload_sealed;

use crate::sources::sources_of;

pub(crate) fn finder(cluster: Cluster) -> FindTiered {
    Arc::new(move |segment: SegmentRef| {
        let metadata = cluster.metadata();
        let range = metadata.range(segment.range)?;
        let sealed = range.sealed_segment(segment.id)?;
        let object = **sealed.object.as_ref()?;
        Some(TieredSegment {
            object,
            name: metadata.object_name(ObjectKind::Segment, object.id),
            landmark: metadata.landmark(),
            is_released: sealed.is_released(),
            next: range.sealed.first_beyond(sealed.end).map(|next| next.segment),
        })
    })
}

/// Makes one attempt to upload a segment: recorded first, then stored and verified, and then recorded as done (S1).
pub(crate) async fn upload(cluster: &Cluster, replica: &Replica, sealed: &SealedSegment) -> Result<Attempt> {
    let uploads = cluster.begin_upload().await?;
    let named = &uploads.objects[0];
    let note_multipart = |multipart: String| {
        let uploads = &uploads;
        async move { uploads.note_multipart(named.0, &multipart).await }
    };
    let sources = sources_of(&cluster.metadata(), sealed);
    let object = replica.upload(sealed.segment, sealed.end, &sources, named, note_multipart).await?;
    cluster.record_upload(sealed.segment, object).await?;
    Ok(uploads)
}

/// An upload that has been recorded. The object of a replacement's output is deleted if this is dropped before the swap.
pub(crate) type Attempt = rangelog_cluster::Uploads;
