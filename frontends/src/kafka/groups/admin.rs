//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::future::join_all;
use prost::Message;
use rangelog_delivery::GroupKind;
use rangelog_peer::messages::{ClassicDescription, ClassicMember, ClassicPhase};
use rangelog_protocol::access::Permission;

use super::{Codes, GROUPS_AT_ONCE, RESPONSE_BYTES, is_absent};
use crate::{
    kafka::{Call, brokers::Endpoints, code::Code, names::View, operations, wire::messages},
    shared,
};

messages! { Decode:
    struct ListGroupsRequest { states: Vec<String> [4..], types: Vec<String> [5..] }
    struct DescribeGroupsRequest { groups: Vec<String>, with_operations: bool [3..] }
    struct DeleteGroupsRequest { groups: Vec<String> }
}

messages! { Encode:
    struct ListGroupsResponse { throttle_ms: i32 [1..], error: Code, groups: Vec<ListedGroup> }
    struct ListedGroup { group: String, protocol_type: String, state: String [4..], group_type: String [5..] }

    struct DescribeGroupsResponse { throttle_ms: i32 [1..], groups: Vec<DescribedGroup> }
    struct DescribedGroup {
        error: Code,
        message: Option<String> [6..],
        group: String,
        state: String,
        protocol_type: String,
        protocol: String,
        members: Vec<DescribedMember>,
        operations: i32 [3..],
    }
    struct DescribedMember {
        id: String,
        instance: Option<String> [4..],
        client_id: String,
        host: String,
        metadata: Bytes,
        assignment: Bytes,
    }

    struct DeleteGroupsResponse { throttle_ms: i32, results: Vec<DeletedGroup> }
    struct DeletedGroup { group: String, error: Code, message: Option<String> [3..] }
}

/// Clients ask every node and join the answers, so only one lists each group: its coordinator, or else the first node.
pub(in crate::kafka) async fn list(call: &Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let endpoints = Endpoints::new(call, &View::fresh(call, Permission::Describe).await.metadata);

    let groups = match call.backend.delivery.classic_list(|node| endpoints.is_listed_here(node)).await {
        Ok(groups) => groups,
        Err(error) => return ListGroupsResponse { error: Codes::OPERATOR.of_error(&error), ..Default::default() },
    };
    let [states, types] = [request.states, request.types].map(|names| {
        let names = BTreeSet::from_iter(names.iter().map(|name| name.trim().to_ascii_lowercase()));
        move |name: &str| names.is_empty() || names.contains(&name.to_ascii_lowercase())
    });
    let listed = groups.into_iter().filter(|it| states(state(it.phase())) && types(type_of(it)));
    let listed = listed.filter(|it| call.who.lists_group(&it.group)).map(|it| ListedGroup {
        state: state(it.phase()).to_owned(),
        group_type: type_of(&it).to_owned(),
        group: it.group,
        protocol_type: it.protocol_type,
    });
    ListGroupsResponse { groups: listed.collect(), ..Default::default() }
}

pub(in crate::kafka) async fn describe(call: &Call, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let mut groups = Vec::new();
    let mut bytes = 0;
    let blank = |group: &String| DescribedGroup {
        group: group.clone(),
        operations: operations::on_group(&call.who, request.with_operations, group),
        ..Default::default()
    };
    for names in request.groups.chunks(GROUPS_AT_ONCE) {
        if bytes > RESPONSE_BYTES {
            groups
                .extend(names.iter().map(|it| DescribedGroup { error: Code::CoordinatorLoadInProgress, ..blank(it) }));
            continue;
        }
        let found = join_all(names.iter().map(|name| description(call, name))).await;
        bytes += found.iter().flatten().map(Message::encoded_len).sum::<usize>();
        groups.extend(names.iter().map(blank).zip(found).map(|(blank, found)| match found {
            Ok(description) => described(description, blank),
            Err(error) if is_absent(&error) => dead(call.version, blank),
            Err(error) => DescribedGroup {
                error: Codes::OPERATOR.of_error(&error),
                message: Some(error.message().to_owned()),
                ..blank
            },
        }));
    }
    DescribeGroupsResponse { throttle_ms: 0, groups }
}

async fn description(call: &Call, group: &str) -> rangelog_protocol::Result<ClassicDescription> {
    call.group(Permission::Describe, group).await?.classic_describe(group).await
}

fn described(description: ClassicDescription, blank: DescribedGroup) -> DescribedGroup {
    let member = |ClassicMember { id, instance, metadata, assignment, client_id, host }| {
        // As Java prints an address, which tools have come to expect.
        DescribedMember { id, instance, client_id, host: format!("/{host}"), metadata, assignment }
    };
    DescribedGroup {
        state: state(description.phase()).to_owned(),
        protocol_type: description.protocol_type,
        protocol: description.protocol,
        members: description.members.into_iter().map(member).collect(),
        ..blank
    }
}

/// That a group does not exist is an error only from version 6 on (KIP-1043).
fn dead(version: i16, blank: DescribedGroup) -> DescribedGroup {
    let error = if version >= 6 { Code::GroupIdNotFound } else { Code::None };
    let message = Some("there is no such classic group".to_owned());
    DescribedGroup { error, message, state: "Dead".to_owned(), ..blank }
}

fn type_of(group: &ClassicDescription) -> &'static str {
    match group.kind {
        None => "classic",
        Some(kind) if kind == GroupKind::Share as u32 => "share",
        Some(_) => "consumer",
    }
}

pub(super) fn state(phase: ClassicPhase) -> &'static str {
    match phase {
        ClassicPhase::Empty => "Empty",
        ClassicPhase::Joining => "PreparingRebalance",
        ClassicPhase::Syncing => "CompletingRebalance",
        ClassicPhase::Stable => "Stable",
        ClassicPhase::Reconciling => "Reconciling",
    }
}

pub(in crate::kafka) async fn delete(call: &Call, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let mut groups = request.groups;
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(group.clone()));
    let mut results = Vec::new();
    for groups in groups.chunks(GROUPS_AT_ONCE) {
        let outcomes =
            join_all(groups.iter().map(|group| shared::delete_group(&call.backend.delivery, &call.who, group))).await;
        results.extend(groups.iter().zip(outcomes).map(|(group, outcome)| DeletedGroup {
            group: group.clone(),
            error: match &outcome {
                Ok(()) => Code::None,
                Err(error) if is_absent(error) => Code::GroupIdNotFound,
                Err(error) => Codes::OPERATOR.of_error(error),
            },
            message: outcome.err().map(|error| error.message().to_owned()),
        }));
    }
    DeleteGroupsResponse { throttle_ms: 0, results }
}
