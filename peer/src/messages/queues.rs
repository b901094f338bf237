//! Calls to the coordinator of a queue. Their methods are numbered from 160 to 169.

calls! {
    160: LeaseRecordsRequest -> LeaseRecordsReply on Parked;
    161: SettleLeasesRequest -> SettleLeasesReply on Group;
    162: AbandonTakeRequest -> Empty on Group;
    163: OwedRequest -> OwedReply on Group;
}
