//! Reads a node's copies of segments through, and judges each against the node's own metadata.

use std::collections::BTreeSet;

use anyhow::Context;
use rangelog_cluster::Metadata;
use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::{ErrorKind, Offset, batch::Batch};
use rangelog_replication::{Store, frame};
use serde::Serialize;

const READ_BYTES: usize = 4 << 20;

/// A copy that the node has, or is counted on to have.
#[derive(Serialize)]
pub(super) struct Copy {
    #[serde(skip)]
    segment: SegmentRef,
    /// Records before this have been deleted.
    #[serde(skip)]
    pub start: Offset,
    /// `None` if the metadata does not know the range: it has been deleted, or is newer.
    pub topic: Option<String>,
    pub range: Option<u32>,
    pub file: String,
    pub base: Offset,
    /// How far it reaches without a fault.
    pub end: Offset,
    pub bytes: u64,
    pub sealed: bool,
    pub fault: Option<String>,
}

/// By topic, range and offset.
pub(super) fn list(store: &Store, metadata: &Metadata, me: NodeId) -> Vec<Copy> {
    let sealed = metadata.ranges().flat_map(|range| range.sealed.iter());
    let promised = sealed.filter(|sealed| sealed.holders.contains(&me)).map(|sealed| sealed.segment);
    let segments = BTreeSet::from_iter(promised.chain(store.segments_after(None, usize::MAX)));
    let mut copies = Vec::from_iter(segments.into_iter().filter_map(|segment| judge(store, metadata, me, segment)));
    copies.sort_by_cached_key(|copy| (copy.topic.clone(), copy.range));
    copies
}

/// `None` for a copy that only waits to be deleted.
fn judge(store: &Store, metadata: &Metadata, me: NodeId, segment: SegmentRef) -> Option<Copy> {
    let range = metadata.range(segment.range);
    let status = store.status(segment);
    let sealed = range.and_then(|range| range.sealed_segment(segment.id));
    if sealed.is_none() && metadata.is_closed(segment) {
        return None;
    }
    // What lies past a sealed end is dead (R5).
    let held = status.map_or(segment.base, |status| status.intact_end);
    let end = sealed.map_or(held, |sealed| sealed.end.min(held));
    let fault = match sealed {
        Some(sealed) if end == sealed.end => None,
        _ if status.is_some_and(|status| status.damaged) => Some(format!("damaged or missing from offset {end}")),
        Some(sealed) if sealed.holders.contains(&me) => Some(format!("should reach offset {}", sealed.end)),
        None if store.is_suspect(segment) => Some("may lack records that it acknowledged".to_owned()),
        _ => None,
    };
    Some(Copy {
        segment,
        start: range.map_or(Offset(0), |range| range.start),
        topic: range.and_then(|range| metadata.topic_by_id(range.topic)).map(|topic| topic.name.clone()),
        range: range.map(|range| range.number),
        file: format!("{}-{}-{}.log", segment.range, segment.id, segment.base),
        base: segment.base,
        end,
        bytes: status.map_or(0, |status| status.intact_bytes),
        sealed: sealed.is_some(),
        fault,
    })
}

impl Copy {
    /// Verifies every frame up to the first fault, which it notes, and passes on their batches.
    pub(super) async fn read(
        &mut self,
        store: &Store,
        mut take: impl FnMut(&Self, &Batch) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut next = self.base;
        while next < self.end {
            match store.read(self.segment, next, self.end, READ_BYTES).await {
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    self.end = next;
                    self.fault = Some(format!("damaged at offset {next}"));
                }
                bytes => {
                    for frame in frame::frames(bytes.with_context(|| self.file.clone())?, self.segment.id) {
                        let batch = frame?.batch;
                        take(self, &batch)?;
                        next = batch.end_offset();
                    }
                }
            }
        }
        Ok(())
    }
}
