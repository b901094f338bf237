//! Kafka's error codes. Clients act on the code alone, so each is chosen for what it makes them do.

use rangelog_protocol::{Error, ErrorKind};

use super::wire::{Encode, Writer};

/// The refusals in one response that say why. A message is far longer than the few bytes that can provoke it.
pub(super) const MAX_EXPLAINED: usize = 100;

/// Named as in Kafka's protocol guide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(i16)]
pub(super) enum Code {
    UnknownServerError = -1,
    #[default]
    None = 0,
    OffsetOutOfRange = 1,
    CorruptMessage = 2,
    UnknownTopicOrPartition = 3,
    LeaderNotAvailable = 5,
    NotLeaderOrFollower = 6,
    RequestTimedOut = 7,
    ReplicaNotAvailable = 9,
    MessageTooLarge = 10,
    OffsetMetadataTooLarge = 12,
    CoordinatorLoadInProgress = 14,
    CoordinatorNotAvailable = 15,
    NotCoordinator = 16,
    InvalidTopic = 17,
    InvalidRequiredAcks = 21,
    IllegalGeneration = 22,
    InconsistentGroupProtocol = 23,
    InvalidGroupId = 24,
    UnknownMemberId = 25,
    InvalidSessionTimeout = 26,
    RebalanceInProgress = 27,
    InvalidCommitOffsetSize = 28,
    TopicAuthorizationFailed = 29,
    GroupAuthorizationFailed = 30,
    ClusterAuthorizationFailed = 31,
    InvalidTimestamp = 32,
    UnsupportedSaslMechanism = 33,
    IllegalSaslState = 34,
    UnsupportedVersion = 35,
    TopicAlreadyExists = 36,
    InvalidPartitions = 37,
    InvalidReplicationFactor = 38,
    InvalidReplicaAssignment = 39,
    InvalidConfig = 40,
    NotController = 41,
    InvalidRequest = 42,
    PolicyViolation = 44,
    OutOfOrderSequenceNumber = 45,
    InvalidProducerEpoch = 47,
    InvalidTxnState = 48,
    InvalidProducerIdMapping = 49,
    InvalidTransactionTimeout = 50,
    ConcurrentTransactions = 51,
    TransactionalIdAuthorizationFailed = 53,
    SecurityDisabled = 54,
    OperationNotAttempted = 55,
    KafkaStorageError = 56,
    LogDirNotFound = 57,
    SaslAuthenticationFailed = 58,
    UnknownProducerId = 59,
    DelegationTokenAuthDisabled = 61,
    DelegationTokenRequestNotAllowed = 64,
    NonEmptyGroup = 68,
    GroupIdNotFound = 69,
    FetchSessionIdNotFound = 70,
    InvalidFetchSessionEpoch = 71,
    UnsupportedCompressionType = 76,
    MemberIdRequired = 79,
    PreferredLeaderNotAvailable = 80,
    GroupMaxSizeReached = 81,
    FencedInstanceId = 82,
    EligibleLeadersNotAvailable = 83,
    ElectionNotNeeded = 84,
    NoReassignmentInProgress = 85,
    GroupSubscribedToTopic = 86,
    InvalidRecord = 87,
    UnstableOffsetCommit = 88,
    ProducerFenced = 90,
    ResourceNotFound = 91,
    DuplicateResource = 92,
    UnacceptableCredential = 93,
    InvalidUpdateVersion = 95,
    UnknownTopicId = 100,
    BrokerIdNotRegistered = 102,
    TransactionalIdNotFound = 105,
    FetchSessionTopicIdError = 106,
    FencedMemberEpoch = 110,
    UnreleasedInstanceId = 111,
    UnsupportedAssignor = 112,
    StaleMemberEpoch = 113,
    MismatchedEndpointType = 114,
    UnsupportedEndpointType = 115,
    TransactionAbortable = 120,
    InvalidRecordState = 121,
    ShareSessionNotFound = 122,
    InvalidShareSessionEpoch = 123,
    InvalidRegularExpression = 128,
    RebootstrapRequired = 129,
    ShareSessionLimitReached = 133,
}

impl Code {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, message: Some(message.into()) }
    }
}

impl Encode for Code {
    fn encode(&self, writer: &mut Writer) {
        writer.write(&(*self as i16));
    }
}

/// A code, and the explanation that later versions carry beside it. The default is no error.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Refusal {
    pub code: Code,
    pub message: Option<String>,
}

/// For a response that carries both, one after the other, in every version.
impl Encode for Refusal {
    fn encode(&self, writer: &mut Writer) {
        writer.write(&self.code);
        writer.write(&self.message);
    }
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self { code, message: None }
    }
}

/// For an operation on a partition. A transient error gets a code that clients retry, and an unknown outcome gets
/// one that they do not take for proof that nothing was stored.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidRequest,
            ErrorKind::UnknownTopic | ErrorKind::UnknownRange => Code::UnknownTopicOrPartition,
            ErrorKind::PermissionDenied | ErrorKind::Unauthenticated => Code::TopicAuthorizationFailed,
            ErrorKind::TopicExists => Code::TopicAlreadyExists,
            ErrorKind::OffsetOutOfRange => Code::OffsetOutOfRange,
            ErrorKind::RecordTooLarge => Code::MessageTooLarge,
            ErrorKind::CorruptBatch => Code::InvalidRecord,
            ErrorKind::OutOfSequence => Code::OutOfOrderSequenceNumber,
            ErrorKind::UnknownProducer => Code::UnknownProducerId,
            ErrorKind::ProducerFenced => Code::InvalidProducerEpoch,
            ErrorKind::InvalidTransactionState => Code::InvalidTxnState,
            // This code also makes the client ask for metadata, which may lead it to a node that is better off.
            ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Conflict => Code::NotLeaderOrFollower,
            ErrorKind::OutcomeUnknown => Code::RequestTimedOut,
            ErrorKind::DiskFull | ErrorKind::Damaged => Code::KafkaStorageError,
            _ => Code::UnknownServerError,
        };
        code.because(error.message())
    }
}

impl Refusal {
    /// For a produce or a fetch, which is wrong in itself only if the partition has been split.
    pub fn of_partition(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument => Code::PolicyViolation.because(error.message()),
            _ => error.into(),
        }
    }

    /// For a request about the cluster itself, rather than one of its topics or groups.
    pub fn on_cluster(error: Error) -> Self {
        Self::on_cluster_with(error, Code::InvalidRequest)
    }

    /// As [`Refusal::on_cluster`], with the code for a request that is `invalid`.
    pub fn on_cluster_with(error: Error, invalid: Code) -> Self {
        match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::Unauthenticated => {
                Code::ClusterAuthorizationFailed.because(error.message())
            }
            _ => if_invalid(invalid)(error),
        }
    }

    /// For a topic that could not be looked up: `NotController` is the code that admin clients retry.
    pub fn for_admin_client(self) -> Self {
        Self { code: if self.code == Code::NotLeaderOrFollower { Code::NotController } else { self.code }, ..self }
    }

    /// Clients too old to know `KafkaStorageError` would take it for final.
    pub fn for_client(self, knows_storage_error: bool) -> Self {
        let is_unknown = self.code == Code::KafkaStorageError && !knows_storage_error;
        Self { code: if is_unknown { Code::NotLeaderOrFollower } else { self.code }, ..self }
    }
}

/// Translates the error of a change to the metadata, with `code` for a change that is wrong in itself.
pub(super) fn if_invalid(code: Code) -> impl Fn(Error) -> Refusal {
    move |error| match error.kind() {
        ErrorKind::InvalidArgument => code.because(error.message()),
        ErrorKind::Conflict => Code::PolicyViolation.because(error.message()),
        ErrorKind::Unavailable | ErrorKind::Overloaded => Code::NotController.because(error.message()),
        _ => error.into(),
    }
}

pub(super) fn invalid(why: impl Into<String>) -> Refusal {
    Code::InvalidRequest.because(why)
}
