//! Consumer groups of both protocols, and the members of share groups. Any node forwards to a group's coordinator.

pub(super) mod admin;
pub(super) mod assigned;
pub(super) mod commit;
pub(super) mod committed;
pub(super) mod coordinator;
pub(super) mod heartbeats;
pub(super) mod membership;
pub(super) mod share_offsets;

use std::time::Duration;

use rangelog_peer::messages::ClassicVerdict as Verdict;
use rangelog_protocol::{Error, ErrorKind, FormatLevel};

use super::{
    Call,
    code::{Code, Refusal},
    names::Name,
    wire::Uuid,
};

/// Groups that one request names are asked about together, so that they share their coordinators' writes.
const GROUPS_AT_ONCE: usize = 8;
/// Groups that come after this much of a response are told to ask again. A few bytes can name a large group.
const RESPONSE_BYTES: usize = 32 << 20;

/// Room for those that a node makes up, which begin with a client's id.
const MAX_MEMBER_ID_BYTES: usize = 512;

/// What a node allows the members of classic groups that join through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClassicSettings {
    /// How long an empty group waits after each newcomer for another, before it forms a generation.
    pub initial_rebalance_delay: Duration,
    /// The shortest session that a member may ask for.
    pub min_session_timeout: Duration,
    /// The longest.
    pub max_session_timeout: Duration,
}

/// Kafka's defaults.
impl Default for ClassicSettings {
    fn default() -> Self {
        Self {
            initial_rebalance_delay: Duration::from_secs(3),
            min_session_timeout: Duration::from_secs(6),
            max_session_timeout: Duration::from_secs(1800),
        }
    }
}

/// The codes that depend on which request was refused.
#[derive(Clone, Copy)]
struct Codes {
    unknown_group: Code,
    /// The group is of a kind that cannot serve the request.
    other_kind: Code,
    too_large: Code,
    /// The group's coordinator is out of reach for now.
    unreachable: Code,
}

impl Codes {
    const MEMBER: Self = Self {
        unknown_group: Code::UnknownMemberId,
        other_kind: Code::InconsistentGroupProtocol,
        too_large: Code::GroupMaxSizeReached,
        // Consumers keep their membership, look for the coordinator again, and repeat the request. Some would take
        // `CoordinatorNotAvailable` for final: sarama from a join, and Java 3.8 from a fetch of positions.
        unreachable: Code::NotCoordinator,
    };
    const OPERATOR: Self = Self {
        unknown_group: Code::GroupIdNotFound,
        other_kind: Code::NonEmptyGroup,
        too_large: Code::InvalidRequest,
        // Java's admin client would take `NotCoordinator` from ListGroups for final.
        unreachable: Code::CoordinatorNotAvailable,
    };

    fn of_verdict(self, verdict: i32) -> Code {
        match Verdict::try_from(verdict) {
            Ok(Verdict::Accepted) => Code::None,
            Ok(Verdict::UnknownGroup) => self.unknown_group,
            Ok(Verdict::UnknownMember) => Code::UnknownMemberId,
            Ok(Verdict::Fenced) => Code::FencedInstanceId,
            Ok(Verdict::WrongGeneration) => Code::IllegalGeneration,
            Ok(Verdict::Rebalancing | Verdict::Undecided) => Code::RebalanceInProgress,
            Ok(Verdict::Invited) => Code::MemberIdRequired,
            Ok(Verdict::WrongProtocol) => Code::InconsistentGroupProtocol,
            Ok(Verdict::Full) => self.too_large,
            Ok(Verdict::OtherKind) => self.other_kind,
            Ok(Verdict::InUse) => Code::NonEmptyGroup,
            Ok(Verdict::FencedEpoch) => Code::FencedMemberEpoch,
            Ok(Verdict::StaleEpoch) => Code::StaleMemberEpoch,
            Ok(Verdict::UnreleasedInstance) => Code::UnreleasedInstanceId,
            // A newer coordinator's refusal must not pass for consent.
            Err(_) => Code::UnknownServerError,
        }
    }

    fn of_error(self, error: &Error) -> Code {
        match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidGroupId,
            ErrorKind::PermissionDenied | ErrorKind::Unauthenticated => Code::GroupAuthorizationFailed,
            ErrorKind::UnknownGroup => self.unknown_group,
            ErrorKind::Conflict => self.other_kind,
            ErrorKind::RecordTooLarge => self.too_large,
            kind if kind.is_transient() || kind == ErrorKind::DiskFull => self.unreachable,
            _ => Code::UnknownServerError,
        }
    }

    /// The reply, if it accepts the request.
    fn accepted<T>(self, reply: Result<T, Error>, verdict: impl FnOnce(&T) -> i32) -> Result<T, Code> {
        let reply = reply.map_err(|error| self.of_error(&error))?;
        match self.of_verdict(verdict(&reply)) {
            Code::None => Ok(reply),
            code => Err(code),
        }
    }

    /// The code for a partition that was not found. To a group's request, clients retry only a coordinator's errors.
    fn unresolved(self, refusal: &Refusal) -> Code {
        match refusal.code {
            code @ (Code::UnknownTopicOrPartition | Code::UnknownTopicId | Code::TopicAuthorizationFailed) => code,
            _ => self.unreachable,
        }
    }
}

/// Refuses the groups whose coordinator assigns, until every node knows them. Clients take this code for final.
pub(super) fn check_level(call: &Call) -> Result<(), Refusal> {
    let level = call.backend.cluster.metadata().require_level(FormatLevel::TWO, "this kind of group");
    level.map_err(|error| Code::UnsupportedVersion.because(error.message()))
}

pub(super) fn check_member_id(id: &str) -> Result<(), Refusal> {
    let is_legal = !id.trim().is_empty() && id.len() <= MAX_MEMBER_ID_BYTES;
    is_legal
        .then_some(())
        .ok_or_else(|| Code::InvalidRequest.because(format!("MemberId is 1 to {MAX_MEMBER_ID_BYTES} bytes")))
}

/// Whether a group does not exist. A request that only asks about a group treats an illegal name as an unknown one.
fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::UnknownGroup | ErrorKind::InvalidArgument)
}

/// Commits and their fetches name topics by id from version 10 on.
fn name_of(version: i16, name: &str, id: Uuid) -> Name<'_> {
    if version >= 10 { Name::Id(id) } else { Name::Text(name) }
}
