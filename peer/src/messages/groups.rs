//! Calls to the coordinator of a group. Their methods are numbered from 80 to 99.

calls! {
    80: ListGroupsRequest -> ListGroupsReply on Group;
    81: DescribeGroupRequest -> DescribeGroupReply on Group;
    82: DeleteGroupRequest -> Empty on Group;
    83: ResetGroupRequest -> ResetGroupReply on Group;
    84: NativeJoinRequest -> Holdings on Group;
    85: NativeHeartbeatRequest -> Holdings on Parked;
    86: NativeCommitRequest -> NativeCommitReply on Group;
    87: NativeLeaveRequest -> Empty on Group;
    89: RankGroupsRequest -> RankGroupsReply on Group;
}
