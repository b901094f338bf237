//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::time::Duration;

use bytes::Bytes;
use rangelog_delivery::check_group_name;
use rangelog_peer::messages::{
    ClassicAssignment, ClassicHeartbeatRequest, ClassicIdentity, ClassicJoinRequest, ClassicLeaveRequest,
    ClassicMember, ClassicProtocol, ClassicSyncRequest,
};
use rangelog_protocol::access::Permission::Read;
use rangelog_runtime::Runtime;

use super::Codes;
use crate::kafka::{Call, code::Code, wire::messages};

/// How much of a client's id or reason is kept, in a member's id and in the log.
const MAX_QUOTED_BYTES: usize = 255;

messages! { Decode:
    struct JoinGroupRequest {
        group: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..],
        member: String,
        instance: Option<String> [5..],
        protocol_type: String,
        protocols: Vec<Protocol>,
        reason: String [8..],
    }
    struct Protocol { name: String, metadata: Bytes }

    struct SyncGroupRequest {
        group: String,
        generation: i32,
        member: String,
        instance: Option<String> [3..],
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignments: Vec<Assignment>,
    }
    struct Assignment { member: String, assignment: Bytes }

    struct HeartbeatRequest { group: String, generation: i32, member: String, instance: Option<String> [3..] }

    struct LeaveGroupRequest { group: String, member: String [..=2], members: Vec<LeavingMember> [3..] }
    struct LeavingMember { member: String, instance: Option<String>, reason: String [5..] }
}

messages! { Encode:
    struct JoinGroupResponse {
        throttle_ms: i32 [2..],
        error: Code,
        generation: i32 = -1,
        protocol_type: Option<String> [7..],
        protocol: Option<String>,
        leader: String,
        skip_assignment: bool [9..],
        member: String,
        members: Vec<JoinedMember>,
    }
    struct JoinedMember { id: String, instance: Option<String> [5..], metadata: Bytes }

    struct SyncGroupResponse {
        throttle_ms: i32 [1..],
        error: Code,
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignment: Bytes,
    }

    struct HeartbeatResponse { throttle_ms: i32 [1..], error: Code }

    struct LeaveGroupResponse { throttle_ms: i32 [1..], error: Code, members: Vec<LeftMember> [3..] }
    struct LeftMember { member: String, instance: Option<String>, error: Code }
}

pub(in crate::kafka) async fn join(call: &Call, request: JoinGroupRequest) -> JoinGroupResponse {
    // The protocol may be null only from version 7 on.
    let refused = |error, member| JoinGroupResponse {
        error,
        member,
        protocol: (call.version < 7).then(String::new),
        ..Default::default()
    };
    let claimed = request.member.clone();
    let reply = async {
        let request = translate_join(call, request)?;
        let reply = async { call.group(Read, &request.group).await?.classic_join(request).await };
        reply.await.map_err(|error| Codes::MEMBER.of_error(&error))
    };
    let reply = match reply.await {
        Ok(reply) => reply,
        Err(code) => return refused(code, claimed),
    };
    let joined = |ClassicMember { id, instance, metadata, .. }| JoinedMember { id, instance, metadata };
    match Codes::MEMBER.of_verdict(reply.verdict) {
        Code::None => JoinGroupResponse {
            generation: reply.generation,
            protocol_type: Some(reply.protocol_type),
            protocol: Some(reply.protocol),
            leader: reply.leader,
            skip_assignment: reply.skip_assignment,
            member: reply.member,
            members: reply.members.into_iter().map(joined).collect(),
            ..Default::default()
        },
        code => refused(code, reply.member),
    }
}

fn translate_join(call: &Call, request: JoinGroupRequest) -> Result<ClassicJoinRequest, Code> {
    let settings = &call.frontend.groups;
    check_group_name(&request.group).map_err(|_| Code::InvalidGroupId)?;
    let allowed = settings.min_session_timeout..=settings.max_session_timeout;
    let session_timeout_ms = u32::try_from(request.session_timeout_ms).ok();
    let session_timeout_ms = session_timeout_ms.filter(|&ms| allowed.contains(&Duration::from_millis(ms.into())));
    let session_timeout_ms = session_timeout_ms.ok_or(Code::InvalidSessionTimeout)?;
    let rebalance_timeout_ms = u32::try_from(request.rebalance_timeout_ms).ok().filter(|&ms| ms > 0);
    let protocols = request.protocols.into_iter().map(|Protocol { name, metadata }| ClassicProtocol { name, metadata });
    Ok(ClassicJoinRequest {
        fresh_id: member_id(&call.backend.runtime, request.instance.as_ref().unwrap_or(&call.client_id)),
        group: request.group,
        member: request.member,
        instance: request.instance,
        client_id: call.client_id.clone(),
        host: call.who.address().ip().to_canonical().to_string(),
        session_timeout_ms,
        // Before version 1, one timeout was both.
        rebalance_timeout_ms: rebalance_timeout_ms.unwrap_or(session_timeout_ms),
        gathering_ms: settings.initial_rebalance_delay.as_millis().try_into().unwrap_or(u32::MAX),
        protocol_type: request.protocol_type,
        protocols: protocols.collect(),
        takes_invitation: call.version >= 4,
        can_skip_assignment: call.version >= 9,
        reason: quote(&request.reason).to_owned(),
    })
}

/// A new id, shaped as Kafka's are. Assignors sort members by id, so people name their clients to decide the order.
pub(super) fn member_id(runtime: &Runtime, name: &str) -> String {
    let hex = format!("{:016x}{:016x}", runtime.random(), runtime.random());
    [quote(name), &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

fn quote(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)]
}

pub(in crate::kafka) async fn sync(call: &Call, request: SyncGroupRequest) -> SyncGroupResponse {
    let SyncGroupRequest { group, generation, member, instance, protocol_type, protocol, assignments } = request;
    // KIP-559 made both mandatory.
    if call.version >= 5 && (protocol_type.is_none() || protocol.is_none()) {
        return SyncGroupResponse { error: Code::InconsistentGroupProtocol, ..Default::default() };
    }
    let assignment = |Assignment { member, assignment }| ClassicAssignment { member, assignment };
    let assignments = assignments.into_iter().map(assignment).collect();
    let request = ClassicSyncRequest { group, member, instance, generation, protocol_type, protocol, assignments };
    let codes = Codes { too_large: Code::UnknownServerError, ..Codes::MEMBER };
    let reply = async { call.group(Read, &request.group).await?.classic_sync(request).await };
    match codes.accepted(reply.await, |reply| reply.verdict) {
        Ok(reply) => SyncGroupResponse {
            protocol_type: Some(reply.protocol_type),
            protocol: Some(reply.protocol),
            assignment: reply.assignment,
            ..Default::default()
        },
        Err(error) => SyncGroupResponse { error, ..Default::default() },
    }
}

pub(in crate::kafka) async fn heartbeat(call: &Call, request: HeartbeatRequest) -> HeartbeatResponse {
    let HeartbeatRequest { group, generation, member, instance } = request;
    let request = ClassicHeartbeatRequest { group, member, instance, generation };
    let reply = async { call.group(Read, &request.group).await?.classic_heartbeat(request).await }.await;
    let error = Codes::MEMBER.accepted(reply, |reply| reply.verdict).err().unwrap_or_default();
    HeartbeatResponse { throttle_ms: 0, error }
}

pub(in crate::kafka) async fn leave(call: &Call, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let LeaveGroupRequest { group, member, members } = request;
    let is_batch = call.version >= 3;
    let leavers = if is_batch { members } else { vec![LeavingMember { member, ..Default::default() }] };
    let identity = |it: &LeavingMember| ClassicIdentity { member: it.member.clone(), instance: it.instance.clone() };
    let reason = leavers.first().map_or("", |leaver| quote(&leaver.reason)).to_owned();
    let request = ClassicLeaveRequest { group, members: leavers.iter().map(identity).collect(), reason };
    let reply = async { call.group(Read, &request.group).await?.classic_leave(request).await };
    let errors = match reply.await.map_err(|error| Codes::MEMBER.of_error(&error)) {
        Ok(reply) => reply.verdicts.into_iter().map(|verdict| Codes::MEMBER.of_verdict(verdict)).collect(),
        Err(Code::UnknownMemberId) => vec![Code::UnknownMemberId; leavers.len()],
        Err(error) => return LeaveGroupResponse { error, ..Default::default() },
    };
    let error = errors.first().copied().filter(|_| !is_batch).unwrap_or_default();
    let left = |(LeavingMember { member, instance, .. }, error)| LeftMember { member, instance, error };
    LeaveGroupResponse { throttle_ms: 0, error, members: leavers.into_iter().zip(errors).map(left).collect() }
}
