//! What the metadata says of one sealed segment. A cluster has millions, so whatever most of them lack is a pointer.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_peer::{NodeId, Nodes, SegmentObject, SegmentRef};
use rangelog_protocol::Offset;

/// A segment that will never change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SealedSegment {
    /// Which segment.
    pub segment: SegmentRef,
    /// Bytes from this offset on are dead (R5).
    pub end: Offset,
    /// Its size.
    pub bytes: u64,
    /// Its newest record timestamp, or -1.
    pub max_timestamp: i64,
    /// When its last record was stored, by the cluster's clock. After a failover that is taken to be when it was sealed.
    pub stored_at: i64,
    /// The nodes that should hold it.
    pub replicas: Nodes,
    /// The nodes that have a complete, sound copy.
    pub holders: Nodes,
    /// Rises whenever a node may have been told to delete its copy, so that an older report of that copy is ignored.
    pub revision: u64,
    /// The producer table as of its end, once it has been vacated: that is then all that is left of it, and it has no
    /// bytes, replicas or holders.
    pub producers: Option<Arc<Bytes>>,
    /// Its batches carry their offsets in an elastic topic's partitions.
    pub is_labelled: bool,
    /// What it holds of each of its range's partitions, in order. An unlabelled segment gets them by a census.
    pub holdings: Option<Arc<[Holding]>>,
    /// Present if it has replaced other segments. Its last frame then has the producer table as of its end (X4).
    pub rewritten: Option<Arc<Rewritten>>,
    /// Present once it is **tiered**: the object store has a verified copy (S1).
    pub object: Option<Arc<SegmentObject>>,
}

/// What is known of a segment that has replaced others, and may have gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewritten {
    /// How many records it has.
    pub records: u64,
    /// The offset after the last of them, or its base if it has none.
    pub records_end: Offset,
    /// The earliest [`SealedSegment::stored_at`] of the segments that its records came from.
    pub first_stored_at: i64,
}

/// What a sealed segment holds of one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The partition.
    pub partition: u32,
    /// The offset there of the first record, counting those that compaction has removed.
    pub first: Offset,
    /// The offset after the last of the same. It is `first` if there never was one.
    pub end: Offset,
    /// How many records there are. There may be gaps between them.
    pub records: u64,
    /// The offset after the last record that is there, or else `first`.
    pub records_end: Offset,
}

impl Holding {
    /// A record at each of these offsets.
    pub fn full(partition: u32, offsets: std::ops::Range<Offset>) -> Self {
        let std::ops::Range { start: first, end } = offsets;
        Self { partition, first, end, records: end.0 - first.0, records_end: end }
    }
}

impl SealedSegment {
    /// Whether the object store has it, and its local copies have been given up for good.
    pub fn is_released(&self) -> bool {
        self.object.is_some() && self.replicas.is_empty()
    }

    /// Whether nodes are to keep copies of it, which they are until it is vacated or released.
    pub fn needs_copies(&self) -> bool {
        self.producers.is_none() && !self.is_released()
    }

    /// The offset after its last record, or its base if it has none.
    pub fn records_end(&self) -> Offset {
        self.rewritten.as_ref().map_or(self.end, |rewritten| rewritten.records_end)
    }

    /// How many records it has.
    pub fn records(&self) -> u64 {
        self.rewritten.as_ref().map_or(self.end.0 - self.segment.base.0, |rewritten| rewritten.records)
    }

    /// See [`Rewritten::first_stored_at`].
    pub fn first_stored_at(&self) -> i64 {
        self.rewritten.as_ref().map_or(self.stored_at, |rewritten| rewritten.first_stored_at)
    }

    /// Whether one segment could take the place of this one and `next`.
    pub fn adjoins(&self, next: &Self) -> bool {
        self.end == next.segment.base && self.is_labelled == next.is_labelled
    }

    /// What it holds of a partition, if that is known.
    pub fn holding(&self, partition: u32) -> Option<Holding> {
        let holdings = self.holdings.as_ref()?;
        holdings.binary_search_by_key(&partition, |holding| holding.partition).ok().map(|at| holdings[at])
    }

    /// Every node that holds it or should, once each.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.replicas.iter().chain(self.holders.iter().filter(|node| !self.replicas.contains(node))).copied()
    }
}
