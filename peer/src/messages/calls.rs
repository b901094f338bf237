//! Every call between nodes, with its method number, its answer and its lane.

use super::{
    control::*,
    generated::{Holdings, *},
};

/// The connection that a call travels on. Each lane has its own, so that one kind of traffic never queues behind
/// another; calls on one lane reach their handlers in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// Raft and heartbeats, which bulk traffic must not be able to delay into a failover.
    Control = 0,
    /// Small questions with quick answers: probes, notifications, fences.
    Query = 1,
    /// Rounds, from a primary to its followers.
    Replication = 2,
    /// Batches, from a frontend to a primary.
    Forward = 3,
    /// Stored data, for readers and for repair.
    Fetch = 4,
    /// Requests to a group's coordinator that it answers promptly.
    Group = 5,
    /// Requests that a group's coordinator may keep waiting. However many there are, they take no room from other
    /// calls.
    Parked = 6,
}

/// A request, with the number that names it on the wire and the type of its answer.
pub trait Call: prost::Message + Default + 'static {
    /// Never reused for another call.
    const METHOD: u16;
    /// The connection that it travels on.
    const LANE: Lane;
    /// Its answer.
    type Reply: prost::Message + Default + 'static;
}

macro_rules! calls {
    ($($method:literal: $request:ident -> $reply:ident on $lane:ident;)*) => {$(
        impl Call for $request {
            const METHOD: u16 = $method;
            const LANE: Lane = Lane::$lane;
            type Reply = $reply;
        }
    )*};
}

calls! {
    // The control plane: 1 to 39.
    1: IntroduceRequest -> IntroduceReply on Control;
    2: PingRequest -> PingReply on Control;
    3: ProposeRequest -> ProposeReply on Control;
    4: ReadIndexRequest -> ReadIndexReply on Control;
    5: SealRequest -> Done on Control;
    6: QuorumRequest -> QuorumReply on Control;
    7: SeesObjectRequest -> SeesObjectReply on Query;
    8: MirrorProblemsRequest -> MirrorProblemsReply on Query;
    10: AppendEntriesRequest -> AppendEntriesReply on Control;
    11: VoteRequest -> VoteReply on Control;
    12: SnapshotRequest -> SnapshotReply on Fetch;
    13: TransferRequest -> Done on Control;
    20: SurveyRequest -> SurveyReply on Control;
    21: TakeOverRequest -> Done on Control;

    // On stored copies: 40 to 59.
    40: FenceRequest -> FenceReply on Query;
    41: CopyRequest -> CopyReply on Query;
    42: FetchRequest -> FetchReply on Fetch;
    43: LastTableRequest -> SoughtReply on Fetch;
    44: SeekTimeRequest -> SoughtReply on Fetch;
    45: FindTimesRequest -> FindTimesReply on Fetch;
    46: TallyRequest -> TallyReply on Query;
    47: UsageRequest -> UsageReply on Query;

    // To and from primaries: 60 to 79.
    60: AppendRequest -> AppendReply on Replication;
    61: ConfirmRequest -> ConfirmReply on Query;
    62: ProbeRequest -> CommitPoints on Query;
    63: NotifyRequest -> NotifyReply on Query;
    64: ForwardRequest -> ForwardReply on Forward;
    65: TrafficRequest -> TrafficReply on Query;
    66: RecallRequest -> RecallReply on Query;
    67: SegmentTransactionsRequest -> SegmentTransactionsReply on Query;

    // To a group's coordinator: 80 to 99.
    80: ListGroupsRequest -> ListGroupsReply on Group;
    81: DescribeGroupRequest -> DescribeGroupReply on Group;
    82: DeleteGroupRequest -> Empty on Group;
    83: ResetGroupRequest -> ResetGroupReply on Group;
    84: NativeJoinRequest -> Holdings on Group;
    85: NativeHeartbeatRequest -> Holdings on Parked;
    86: NativeCommitRequest -> NativeCommitReply on Group;
    87: NativeLeaveRequest -> Empty on Group;
    89: RankGroupsRequest -> RankGroupsReply on Group;
    90: NativeSendRequest -> Empty on Group;
    91: SettlePositionsRequest -> Empty on Group;
    92: CopyPositionsRequest -> Empty on Group;
    93: LagHistoryRequest -> LagHistoryReply on Group;

    // To the coordinator of a group of Kafka's clients: 140 to 159.
    140: ClassicJoinRequest -> ClassicJoinReply on Parked;
    141: ClassicSyncRequest -> ClassicSyncReply on Parked;
    142: ClassicHeartbeatRequest -> ClassicHeartbeatReply on Group;
    143: ClassicLeaveRequest -> ClassicLeaveReply on Group;
    144: ClassicCommitRequest -> ClassicChangeReply on Group;
    145: ClassicRemoveRequest -> ClassicChangeReply on Group;
    146: ClassicPositionsRequest -> ClassicPositionsReply on Group;
    147: ClassicDescribeRequest -> ClassicDescription on Group;
    148: ClassicListRequest -> ClassicListReply on Group;
    149: ConsumerHeartbeatRequest -> MemberHeartbeatReply on Group;
    150: DescribeMembersRequest -> DescribeMembersReply on Group;

    // To the coordinator of a queue or a share group: 160 to 169.
    160: LeaseRecordsRequest -> LeaseRecordsReply on Parked;
    161: SettleLeasesRequest -> SettleLeasesReply on Group;
    162: AbandonTakeRequest -> Empty on Group;
    163: OwedRequest -> OwedReply on Group;
    164: ShareHeartbeatRequest -> MemberHeartbeatReply on Group;
    165: ShareFetchRequest -> ShareFetchReply on Parked;
    166: ShareReleaseRequest -> Empty on Parked;
    167: ShareOffsetsRequest -> ShareOffsetsReply on Group;
    168: ShareResetRequest -> ClassicChangeReply on Group;

    // To a transaction's coordinator: 170 to 179.
    170: InitProducerRequest -> ProducerEpoch on Parked;
    171: EnlistRequest -> Transaction on Parked;
    172: EndTransactionRequest -> EndTransactionReply on Parked;
    173: AbortTransactionRequest -> Empty on Parked;
    174: DescribeTransactionRequest -> TransactionDescription on Group;
    175: ListTransactionsRequest -> ListTransactionsReply on Group;
}
