//! ConsumerGroupHeartbeat and ShareGroupHeartbeat, by which a member joins, stays, learns what to read, and leaves.

use rangelog_access::Need;
use rangelog_delivery::{AWAY_EPOCH, Assignor, JOINING_EPOCH, LEAVING_EPOCH, whole_match};
use rangelog_peer::messages::{
    self as peer, ClassicVerdict as Verdict, MemberHeartbeat, MemberHeartbeatReply, PartitionList, TopicNames,
};
use rangelog_protocol::{Error, TopicId, access::Permission};

use super::{Codes, check_level, check_member_id, membership::member_id};
use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
    names::View,
    wire::{OrNull, Uuid, messages},
};

/// Clients take `GroupIdNotFound` for final. That is right for a group of another kind, but the member of a group that
/// has been deleted meanwhile need only join again.
const CODES: Codes = Codes { other_kind: Code::GroupIdNotFound, ..Codes::MEMBER };

messages! { Decode:
    struct ConsumerHeartbeatRequest {
        group: String,
        member: String,
        epoch: i32,
        instance: Option<String>,
        rack: Option<String>,
        rebalance_timeout_ms: i32,
        topics: Option<Vec<String>>,
        regex: Option<String> [1..],
        assignor: Option<String>,
        owned: Option<Vec<OwnedTopic>>,
    }
    struct OwnedTopic { id: Uuid, partitions: Vec<i32> }

    struct ShareHeartbeatRequest { group: String, member: String, epoch: i32, rack: Option<String>, topics: Option<Vec<String>> }
}

messages! { Encode:
    struct HeartbeatResponse {
        throttle_ms: i32,
        refusal: Refusal,
        member: Option<String>,
        epoch: i32,
        interval_ms: i32,
        assignment: OrNull<Assignment>,
    }
    struct Assignment { topics: Vec<AssignedTopic> }
    struct AssignedTopic { id: Uuid, partitions: Vec<i32> }
}

pub(in crate::kafka) async fn consumer(call: &Call, mut request: ConsumerHeartbeatRequest) -> HeartbeatResponse {
    // Before version 1, a newcomer leaves its id to the broker.
    if call.version == 0 && request.epoch == JOINING_EPOCH && request.member.is_empty() {
        request.member = member_id(&call.backend.runtime, request.instance.as_ref().unwrap_or(&call.client_id));
    }
    let member = request.member.clone();
    let reply = async {
        let ConsumerHeartbeatRequest { group, member, epoch, rack, topics, .. } = request.clone();
        let common = ShareHeartbeatRequest { group, member, epoch, rack, topics };
        let heartbeat = Some(admit(call, common, || check_consumer(&request)).await?);
        let ConsumerHeartbeatRequest { instance, rebalance_timeout_ms, regex, assignor, owned, .. } = request;
        let owned_topic = |OwnedTopic { id, partitions }| peer::TopicPartitions {
            topic: id.0 as u64,
            partitions: partitions.into_iter().map(i32::cast_unsigned).collect(),
        };
        let request = peer::ConsumerHeartbeatRequest {
            heartbeat,
            instance,
            rebalance_timeout_ms: rebalance_timeout_ms.try_into().ok(),
            user: regex.as_ref().and(call.who.name()).map(str::to_owned),
            regex,
            assignor,
            owned: owned.map(|topics| PartitionList { topics: topics.into_iter().map(owned_topic).collect() }),
        };
        accepted(call.backend.delivery.consumer_heartbeat(request).await)
    };
    response(call, member, reply.await)
}

pub(in crate::kafka) async fn share(call: &Call, request: ShareHeartbeatRequest) -> HeartbeatResponse {
    let checked = match request.epoch {
        epoch if epoch < LEAVING_EPOCH => Err(invalid("MemberEpoch is invalid")),
        JOINING_EPOCH if request.topics.as_ref().is_none_or(Vec::is_empty) => {
            Err(invalid("a join must name its topics"))
        }
        _ => Ok(()),
    };
    let member = request.member.clone();
    let reply = async {
        let heartbeat = Some(admit(call, request, || checked).await?);
        accepted(call.backend.delivery.share_heartbeat(peer::ShareHeartbeatRequest { heartbeat }).await)
    };
    response(call, member, reply.await)
}

fn check_consumer(request: &ConsumerHeartbeatRequest) -> Result<(), Refusal> {
    let ConsumerHeartbeatRequest { instance, rebalance_timeout_ms, topics, regex, assignor, owned, .. } = request;
    match request.epoch {
        _ if instance.as_ref().is_some_and(|it| it.trim().is_empty()) => Err(invalid("InstanceId is empty")),
        epoch if epoch < AWAY_EPOCH => Err(invalid("MemberEpoch is invalid")),
        JOINING_EPOCH if *rebalance_timeout_ms < 0 => Err(invalid("a join must give RebalanceTimeoutMs")),
        JOINING_EPOCH if owned.as_ref().is_none_or(|it| !it.is_empty()) => {
            Err(invalid("a join must own no partitions"))
        }
        JOINING_EPOCH if topics.is_none() && regex.is_none() => Err(invalid("a join must give topics or a regex")),
        _ => Ok(()),
    }?;
    if assignor.as_ref().is_some_and(|name| Assignor::ALL.iter().all(|it| it.name() != name)) {
        let names = Assignor::ALL.map(Assignor::name).join(" or ");
        return Err(Code::UnsupportedAssignor.because(format!("there is no such assignor; use {names}")));
    }
    let compiled = regex.as_deref().map(whole_match).transpose();
    compiled.map(drop).map_err(|error| Code::InvalidRegularExpression.because(error.message()))
}

/// Checks what both kinds of heartbeat have, which is all that a share group's has.
async fn admit(
    call: &Call,
    request: ShareHeartbeatRequest,
    check_rest: impl FnOnce() -> Result<(), Refusal>,
) -> Result<MemberHeartbeat, Refusal> {
    let ShareHeartbeatRequest { group, member, epoch, rack, topics } = request;
    check_level(call)?;
    call.group(Permission::Read, &group).await.map_err(refusal)?;
    for (field, value) in [("GroupId", Some(&group)), ("RackId", rack.as_ref())] {
        if value.is_some_and(|value| value.trim().is_empty()) {
            return Err(invalid(format!("{field} is empty")));
        }
    }
    check_member_id(&member)?;
    check_rest()?;
    for topic in topics.iter().flatten() {
        call.who.check(Need::Topic(Permission::Describe, topic)).await?;
    }
    let (client_id, host) = (call.client_id.clone(), call.who.address().ip().to_canonical().to_string());
    Ok(MemberHeartbeat {
        group,
        member,
        epoch,
        client_id,
        host,
        rack,
        topics: topics.map(|names| TopicNames { names }),
    })
}

fn refusal(error: Error) -> Refusal {
    CODES.of_error(&error).because(error.message())
}

fn accepted(reply: Result<MemberHeartbeatReply, Error>) -> Result<MemberHeartbeatReply, Refusal> {
    let reply = reply.map_err(refusal)?;
    let code = CODES.of_verdict(reply.verdict);
    Err(match reply.verdict() {
        _ if code == Code::None => return Ok(reply),
        Verdict::OtherKind => code.because("a group of another kind has this name; `rangelog group list` shows which"),
        Verdict::WrongProtocol => Code::GroupIdNotFound.because(
            "the group's classic members are not plain consumers, so it cannot change its protocol while they run",
        ),
        Verdict::Full => code.because("the group has no room for another member, or for more topics"),
        Verdict::UnreleasedInstance => code.because("another member has this instance id, and has not left"),
        _ => code.into(),
    })
}

fn response(call: &Call, member: String, reply: Result<MemberHeartbeatReply, Refusal>) -> HeartbeatResponse {
    let reply = match reply {
        Ok(reply) => reply,
        Err(refusal) => return HeartbeatResponse { refusal, ..Default::default() },
    };
    let view = View::new(call, Permission::Describe);
    let assigned = |peer::TopicPartitions { topic, partitions }| AssignedTopic {
        id: view.id_of(TopicId(topic)),
        partitions: partitions.into_iter().map(u32::cast_signed).collect(),
    };
    HeartbeatResponse {
        member: Some(member),
        epoch: reply.epoch,
        interval_ms: reply.interval_ms.cast_signed(),
        assignment: OrNull(
            reply.assignment.map(|it| Assignment { topics: it.topics.into_iter().map(assigned).collect() }),
        ),
        ..Default::default()
    }
}
