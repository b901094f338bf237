//! Calls to the coordinator of a group of Kafka clients. Their methods are numbered from 140 to 159.

calls! {
    140: ClassicJoinRequest -> ClassicJoinReply on Parked;
    141: ClassicSyncRequest -> ClassicSyncReply on Parked;
    142: ClassicHeartbeatRequest -> ClassicHeartbeatReply on Group;
    143: ClassicLeaveRequest -> ClassicLeaveReply on Group;
    144: ClassicCommitRequest -> ClassicChangeReply on Group;
    145: ClassicRemoveRequest -> ClassicChangeReply on Group;
    146: ClassicPositionsRequest -> ClassicPositionsReply on Group;
    147: ClassicDescribeRequest -> ClassicDescription on Group;
    148: ClassicListRequest -> ClassicListReply on Group;
}
