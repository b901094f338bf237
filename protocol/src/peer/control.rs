//! Calls and stored formats of the control plane. Its methods are numbered from 1 to 39.

use super::{Call, Lane};
use crate::{Offset, elastic};

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rangelog.control.v1.rs"));
}

pub use generated::*;

macro_rules! control_calls {
    ($($method:literal: $request:ident -> $reply:ident on $lane:ident;)*) => {$(
        impl Call for $request {
            const METHOD: u16 = $method;
            const LANE: Lane = Lane::$lane;
            type Reply = $reply;
        }
    )*};
}

control_calls! {
    1: IntroduceRequest -> IntroduceReply on Control;
    2: PingRequest -> PingReply on Control;
    3: ProposeRequest -> ProposeReply on Control;
    4: ReadIndexRequest -> ReadIndexReply on Control;
    5: SealRequest -> Done on Control;
    6: QuorumRequest -> QuorumReply on Control;
    10: AppendEntriesRequest -> AppendEntriesReply on Control;
    11: VoteRequest -> VoteReply on Control;
    12: SnapshotRequest -> SnapshotReply on Fetch;
    13: TransferRequest -> Done on Control;
    20: SurveyRequest -> SurveyReply on Control;
    21: TakeOverRequest -> Done on Control;
}

impl From<&elastic::PartitionOffsets> for PartitionOffsets {
    fn from(offsets: &elastic::PartitionOffsets) -> Self {
        let (partitions, offsets) = offsets.iter().map(|(partition, offset)| (partition, offset.0)).unzip();
        Self { partitions, offsets }
    }
}

impl From<&PartitionOffsets> for elastic::PartitionOffsets {
    fn from(stored: &PartitionOffsets) -> Self {
        stored.partitions.iter().copied().zip(stored.offsets.iter().copied().map(Offset)).collect()
    }
}
