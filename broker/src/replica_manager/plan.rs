//! Decides what a node owes one segment, from what the metadata says of it and what the store holds.
//!
//! Invariant: a copy or a fence is deleted only if the metadata rules it out for ever, never because the metadata does
//! not mention it (R7).

use rangelog_cluster::Metadata;
use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::Offset;
use rangelog_replication::CopyStatus;

/// What the metadata says of a segment, as far as it concerns one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// This node's metadata is too old to have heard of the segment.
    Unheard,
    Active {
        is_replica: bool,
    },
    /// A replacement that is still being written.
    Staged,
    /// It is sealed, or is a replacement that has been written.
    Sealed(Sealed),
    /// No copy is needed: the segment was empty, has expired, been vacated, released, replaced or discarded, or its
    /// topic is deleted.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sealed {
    pub end: Offset,
    pub bytes: u64,
    pub revision: u64,
    pub is_replica: bool,
    pub is_holder: bool,
    pub has_holders: bool,
}

impl Fate {
    pub fn of(metadata: &Metadata, me: NodeId, segment: SegmentRef) -> Self {
        let range = metadata.range(segment.range);
        if let Some(active) = range.and_then(|range| range.active_segment(segment.id)) {
            Self::Active { is_replica: active.replicas.contains(&me) }
        } else if let Some(sealed) = range.and_then(|range| range.finished_segment(segment.id))
            && sealed.needs_copies()
        {
            Self::Sealed(Sealed {
                end: sealed.end,
                bytes: sealed.bytes,
                revision: sealed.revision,
                is_replica: sealed.replicas.contains(&me),
                is_holder: sealed.holders.contains(&me),
                has_holders: !sealed.holders.is_empty(),
            })
        } else if metadata.replacement_by(segment).is_some() {
            Self::Staged
        } else if metadata.is_closed(segment) {
            Self::Gone
        } else {
            Self::Unheard
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Duty {
    Nothing,
    /// The copy of an active segment is fenced, so only a new segment can restore the range's full set of replicas.
    AskForSeal,
    /// Cut or complete the copy to the sealed end. With `disclaim`, also report that this node has no complete copy,
    /// since the metadata lists it as a holder.
    Finish {
        sealed: Sealed,
        disclaim: bool,
    },
    /// Report that the copy is complete, so that the metadata lists this node as a holder.
    Claim {
        revision: u64,
    },
    Delete,
}

/// `suspect` is whether the store would refuse the segment although it has no record of it.
pub(super) fn decide(fate: Fate, copy: Option<CopyStatus>, suspect: bool) -> Duty {
    match (fate, copy) {
        (Fate::Active { .. }, Some(copy)) if copy.fenced => Duty::AskForSeal,
        (Fate::Active { is_replica: true }, None) if suspect => Duty::AskForSeal,
        (Fate::Unheard | Fate::Staged | Fate::Active { .. }, _) | (Fate::Gone, None) => Duty::Nothing,
        (Fate::Gone, Some(_)) => Duty::Delete,
        // While nobody has a whole copy, even an unwanted one may hold records that exist nowhere else.
        (Fate::Sealed(sealed), copy) if !sealed.is_replica && !sealed.is_holder => {
            if copy.is_some() && sealed.has_holders { Duty::Delete } else { Duty::Nothing }
        }
        (Fate::Sealed(sealed), Some(copy)) if copy.is_final && sealed.is_holder => Duty::Nothing,
        (Fate::Sealed(sealed), Some(copy)) if copy.is_final => Duty::Claim { revision: sealed.revision },
        (Fate::Sealed(sealed), copy) => {
            Duty::Finish { sealed, disclaim: sealed.is_holder && copy.is_none_or(|copy| copy.intact_end < sealed.end) }
        }
    }
}
