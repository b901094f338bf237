//! Calls on stored copies. Their methods are numbered from 40 to 59.

calls! {
    40: FenceRequest -> FenceReply on Query;
    41: CopyRequest -> CopyReply on Query;
    42: FetchRequest -> FetchReply on Fetch;
    43: LastTableRequest -> SoughtReply on Fetch;
    44: SeekTimeRequest -> SoughtReply on Fetch;
    45: FindTimesRequest -> FindTimesReply on Fetch;
}
