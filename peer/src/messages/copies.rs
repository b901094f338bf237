//! Calls on stored copies. Their methods are numbered from 40 to 59.

use rangelog_protocol::{Offset, elastic::PartitionOffsets};

use super::TallyReply;

calls! {
    40: FenceRequest -> FenceReply on Query;
    41: CopyRequest -> CopyReply on Query;
    42: FetchRequest -> FetchReply on Fetch;
    43: LastTableRequest -> SoughtReply on Fetch;
    44: SeekTimeRequest -> SoughtReply on Fetch;
    45: FindTimesRequest -> FindTimesReply on Fetch;
    46: TallyRequest -> TallyReply on Query;
}

impl TallyReply {
    /// Where each partition ends.
    pub fn partition_ends(&self) -> PartitionOffsets {
        self.partitions.iter().copied().zip(self.ends.iter().copied().map(Offset)).collect()
    }
}
