//! Rangelog's control plane: metadata on Raft, liveness, placement and sealing.

mod metadata;

pub use metadata::{ActiveSegment, Load, Member, Metadata, Range, SealedSegment, Sketch, Topic};
