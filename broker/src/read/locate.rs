//! Decides which stored bytes a read at some offset may be served from.
//!
//! Invariant: a span ends at a sealed end or a commit point of its own segment. A copy may hold more than that, but
//! those bytes may yet be lost, or are already dead (R5, R8).

use rangelog_cluster::{ActiveSegment, Metadata, Range, SealedSegment};
use rangelog_peer::{HighWatermark, NodeId, SegmentRef};
use rangelog_protocol::Offset;

use super::partition::Selection;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// Retention has removed it; the range now begins here.
    BeforeStart(Offset),
    Stored(Span),
    /// Nothing at or after it is known to be committed.
    AtHorizon,
    /// The horizon names a segment that the metadata does not, so the active one has been sealed at an unknown end.
    MetadataIsStale,
}

/// Committed records of one segment.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub segment: SegmentRef,
    pub from: Offset,
    pub until: Offset,
    /// The nodes to ask, best first.
    pub sources: Vec<NodeId>,
    /// Present if only one partition's records are wanted.
    pub selection: Option<Selection>,
}

pub(crate) fn locate(metadata: &Metadata, range: &Range, horizon: HighWatermark, offset: Offset) -> Location {
    if offset < range.start {
        return Location::BeforeStart(range.start);
    }
    // Offsets may have gaps, so a read goes on at the next segment's base.
    let span = |segment: SegmentRef, until, sources| {
        Location::Stored(Span { segment, from: offset.max(segment.base), until, sources, selection: None })
    };
    if let Some(sealed) = range.sealed.first_beyond(offset) {
        return span(sealed.segment, sealed.end, sources_of(metadata, sealed));
    }
    match &range.active {
        Some(active) if horizon.segment > active.segment.id => Location::MetadataIsStale,
        Some(active) if horizon.segment == active.segment.id && offset.max(active.segment.base) < horizon.commit => {
            span(active.segment, horizon.commit, active_sources_of(metadata, active))
        }
        _ => Location::AtHorizon,
    }
}

/// Where a sealed segment can be read. A replica that is no holder has a part of it, which may be enough.
pub(crate) fn sources_of(metadata: &Metadata, sealed: &SealedSegment) -> Vec<NodeId> {
    best_first(metadata, &sealed.holders, &sealed.replicas)
}

pub(crate) fn active_sources_of(metadata: &Metadata, active: &ActiveSegment) -> Vec<NodeId> {
    best_first(metadata, &[active.primary], &active.replicas)
}

/// The `likely` nodes and then the `others`, but with those believed dead last.
fn best_first(metadata: &Metadata, likely: &[NodeId], others: &[NodeId]) -> Vec<NodeId> {
    let mut nodes: Vec<NodeId> =
        likely.iter().chain(others.iter().filter(|it| !likely.contains(it))).copied().collect();
    nodes.sort_by_key(|&node| !metadata.member(node).is_some_and(|member| member.alive));
    nodes
}

#[cfg(test)]
mod tests {
    use rangelog_cluster::Sketch;
    use rangelog_peer::SegmentId;

    use super::*;

    /// A range with one segment sealed at 10, and where a read at `offset` ends under a horizon that is `ahead`
    /// segments newer than the active one.
    fn until(offset: u64, ahead: i64, commit: u64) -> Result<u64, Box<Location>> {
        let mut sketch = Sketch::new(3);
        let range = sketch.create_topic("t", &[NodeId(1)]).ranges[0];
        sketch.seal(range, Offset(10), NodeId(2));
        let metadata = sketch.metadata();
        let range = metadata.range(range).unwrap();
        let segment = SegmentId(range.active.as_ref().unwrap().segment.id.0.strict_add_signed(ahead));
        match locate(&metadata, range, HighWatermark { segment, commit: Offset(commit) }, Offset(offset)) {
            Location::Stored(span) => Ok(span.until.0),
            other => Err(other.into()),
        }
    }

    #[test]
    fn a_sealed_segment_is_read_to_its_sealed_end_whatever_the_horizon_says() {
        assert_eq!([until(9, -1, 3), until(0, 0, 20), until(9, 1, 30)], [Ok(10), Ok(10), Ok(10)]);
    }

    #[test]
    fn a_horizon_bounds_reads_of_its_own_segment_only() {
        assert_eq!([until(10, 0, 20), until(20, 0, 20)], [Ok(20), Err(Location::AtHorizon.into())]);
        assert_eq!(until(10, -1, 20), Err(Location::AtHorizon.into()));
        assert_eq!(until(10, 1, 20), Err(Location::MetadataIsStale.into()));
    }
}
