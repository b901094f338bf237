//! Calls to the owner of a group. Their methods are numbered from 80 to 99.

calls! {
    80: ListGroupsRequest -> ListGroupsReply on Group;
    81: DescribeGroupRequest -> DescribeGroupReply on Group;
    82: DeleteGroupRequest -> Empty on Group;
    83: ResetGroupRequest -> ResetGroupReply on Group;
    84: EnlistRequest -> Holdings on Group;
    85: AttendRequest -> Holdings on Parked;
    86: AdvanceRequest -> AdvanceReply on Group;
    87: WithdrawRequest -> Empty on Group;
    89: RankGroupsRequest -> RankGroupsReply on Group;
}
