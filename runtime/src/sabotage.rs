//! Deliberate bugs, with which a simulation proves that its checker would notice each of them.

use crate::Runtime;

/// A safeguard that a simulated node can be told to leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// A replica acknowledges what it has not synced (R3).
    AcknowledgeBeforeSync,
    /// A seal commits without copying the tail to a majority.
    SkipCopy,
    /// A replica does not remember a fence on a segment that it has never heard of.
    NoFenceOnEmptyReplica,
    /// A node with an empty disk takes its old identity (R1).
    WipedNodeKeepsIdentity,
    /// A node takes part although another has seen its directory further on (R1).
    TrustOldCopy,
    /// A copy whose tail was cut still reports itself sound (R4).
    CutTailCountsAsSound,
    /// Reads of a sealed segment run on past its end (R5).
    ServeDeadBytes,
    /// A new primary starts from an empty producer table (R6).
    DropProducerTable,
    /// A new primary's producer table includes batches past the sealed end (R6).
    ProducerTablePastSealedEnd,
    /// A primary answers a probe without confirming that it is not fenced (R9).
    UnconfirmedProbe,
    /// The children of a split or a merge start from empty producer tables (R6).
    InheritNoProducers,
    /// A batch is divided by key without proof that its producer's batch before it is stored (R6).
    DivideUnproven,
    /// A partition of an elastic topic takes a batch although its producer's batch before it is missing (E1).
    PartitionTakesAnySequence,
    /// A seal keeps some of a batch's parts without the rest (E1).
    SealTornBatch,
    /// A primary's seal does not say how far the partitions have come (E2).
    ForgetPartitionEnds,
    /// A fetch of one partition reads the batches of the others too (E3).
    ReadOtherPartitions,
    /// A fetch does not go on past a stretch of unlabelled records that has none of its partition (E4).
    StopAtGap,
    /// Kafka's fetch answers with no records where it cannot tell whether there are any (R9).
    FetchHidesFailure,
    /// Kafka's fetch leaves out a batch that begins before the wanted offset (V1).
    FetchSkipsBegunBatch,
    /// A fetch session goes on reading a partition from the offset at which it was added (V1).
    SessionKeepsOffset,
    /// A replacement claims its last input's offsets, and leaves out that input's records (X1).
    ReplacementSkipsInput,
    /// A replacement is swapped in while only its writer has it (X2).
    SwapWithOneCopy,
    /// A reader takes a segment that it cannot fetch, because it has been replaced, for a gap (X3).
    ReplacedIsGap,
    /// A replacement carries an empty producer table (X4).
    ReplacementDropsProducers,
    /// The survivors of a batch are given consecutive offsets (C1).
    RenumberSurvivors,
    /// The cleaner tells keys apart by four bits of their hashes (C2).
    ShortKeyHash,
    /// A tombstone goes in the pass that removes the older records of its key (C3).
    PurgeTombstonesAtOnce,
    /// A native reader is not told that it may have missed a tombstone (C4).
    HideMissedTombstones,
    /// A replacement is dated when it is written, and not as its inputs were (C5).
    ReplacementRenewsAge,
    /// The cleaner leaves a range's ancestors as they are (C5).
    SkipAncestors,
    /// The cleaner stays at a range that fails, and neither says why nor turns to another (C6).
    CleanerStopsAtFailure,
    /// The cleaner lets an aborted record replace a committed one (C1).
    CleanAbortedAsCommitted,
    /// A transaction's markers are written before its decision is durable (T1).
    MarkBeforeDecision,
    /// A new coordinator does not finish the transactions that were decided (T1).
    ForgetDecided,
    /// A range lets a late batch open a transaction that has ended there (T2).
    LateBatchOpens,
    /// A marker closes whichever transaction of its producer is open (T2).
    LateMarkerCloses,
    /// A late EndTxn ends whichever transaction of its producer is open (T2).
    LateEndEnds,
    /// A new primary's producer table lacks the open transactions (T3).
    ForgetOpenTransactions,
    /// The stable offset is the commit point, whatever is open (T4).
    ReadPastStable,
    /// A read looks for a transaction's abort only in the segment that it reads (T5).
    MissLaterAbort,
    /// A stable fetch of positions does not wait for those that are pending (T6).
    IgnorePendingPositions,
    /// A member of an older generation may send positions in a transaction (T6).
    AcceptOldGeneration,
    /// A transaction never times out (T7).
    NeverTimeOut,
    /// A new instance shares the epoch and the transaction of the old one (T7).
    KeepZombie,
    /// A partition is given to a member while another has yet to release it (G1).
    AssignBeforeRelease,
    /// A new coordinator has forgotten what members were told to release (G1).
    ForgetRevocations,
    /// A share group confirms an acknowledgement before it is durable (Q1).
    ConfirmBeforeDurable,
    /// A share group takes a released record for an accepted one (Q1).
    ReleaseAccepts,
    /// An upload is recorded as done without having been read back (S1).
    SkipVerifyingUpload,
    /// An upload that has failed, or whose node has, is taken off the list without being deleted (S2).
    ForgetLostUploads,
    /// A reader takes a missing or damaged object for a gap (S3).
    LostObjectIsGap,
    /// A range's last segment loses its local copies while a new primary would need it (S3).
    ReleaseNeededTable,
    /// A request that the object store has failed counts as carried out (S4).
    IgnoreFailedDeletion,
    /// A mirror copies the records of aborted transactions (M1).
    MirrorAborted,
    /// A mirror goes on at its source's start, although that lies past its own end (M2).
    MirrorSkipsExpired,
    /// A mirror goes on without comparing its last record with its source's (M2).
    MirrorTrustsSource,
    /// A mirror is promoted before it has reached its source's end (M3).
    PromoteBehind,
    /// A promotion does not take the groups' positions once more (M3).
    PromoteWithOldPositions,
    /// A group is given a range before it has finished the parents.
    ChildrenBeforeParents,
    /// The leader takes its own wall clock for every member's.
    TrustOwnClock,
    /// A leader writes Raft entries at its own format level, and not at the cluster's (U1).
    WriteNewerLevel,
    /// A node sends a field of its own format level to one that does not know it (U1).
    SendNewerField,
}

impl Runtime {
    /// Whether this node was told to leave out a safeguard. That is never so outside the simulation's build, so the
    /// compiler removes every deliberate bug.
    #[inline(always)]
    pub fn sabotaged(&self, sabotage: Sabotage) -> bool {
        cfg!(feature = "simulation") && self.0.sabotage == Some(sabotage)
    }
}
