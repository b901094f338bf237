//! ConsumerGroupDescribe and ShareGroupDescribe: the groups whose coordinator assigns.

use futures::future::join_all;
use prost::Message;
use rangelog_delivery::GroupKind;
use rangelog_peer::messages::{DescribeMembersReply, MemberDescription, TopicPartitions};
use rangelog_protocol::{TopicId, access::Permission};

use super::{Codes, GROUPS_AT_ONCE, RESPONSE_BYTES, admin::state, check_level, is_absent};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    names::View,
    operations,
    wire::{Encode, Uuid, Writer, messages},
};

messages! { Decode:
    struct DescribeRequest { groups: Vec<String>, with_operations: bool }
}

messages! { Encode:
    struct DescribeResponse { throttle_ms: i32, groups: Vec<DescribedGroup> }
    struct DescribedGroup {
        refusal: Refusal,
        group: String,
        state: String,
        epoch: i32,
        assignment_epoch: i32,
        assignor: String,
        members: Vec<Member>,
        operations: i32 = operations::OMITTED,
    }
    struct Consumer {
        id: String,
        instance: Option<String>,
        rack: Option<String>,
        epoch: i32,
        client_id: String,
        host: String,
        topics: Vec<String>,
        regex: String,
        assignment: Assignment,
        target: Assignment,
        is_not_classic: bool [1..],
    }
    struct ShareConsumer {
        id: String,
        rack: Option<String>,
        epoch: i32,
        client_id: String,
        host: String,
        topics: Vec<String>,
        assignment: Assignment,
    }
    struct Assignment { topics: Vec<AssignedTopic> }
    struct AssignedTopic { id: Uuid, name: String, partitions: Vec<i32> }
}

/// The two responses differ in this alone.
#[derive(Clone, Debug)]
pub(in crate::kafka) enum Member {
    Consumer(Consumer),
    Share(ShareConsumer),
}

impl Encode for Member {
    fn encode(&self, writer: &mut Writer) {
        match self {
            Self::Consumer(member) => writer.write(member),
            Self::Share(member) => writer.write(member),
        }
    }
}

pub(in crate::kafka) async fn describe_consumers(call: &Call, request: DescribeRequest) -> DescribeResponse {
    describe(call, request, GroupKind::Consumer).await
}

pub(in crate::kafka) async fn describe_shares(call: &Call, request: DescribeRequest) -> DescribeResponse {
    describe(call, request, GroupKind::Share).await
}

async fn describe(call: &Call, request: DescribeRequest, kind: GroupKind) -> DescribeResponse {
    let view = View::fresh(call, Permission::Describe).await;
    let mut groups = Vec::new();
    let mut bytes = 0;
    for names in request.groups.chunks(GROUPS_AT_ONCE) {
        let found = match bytes {
            ..RESPONSE_BYTES => join_all(names.iter().map(|name| members_of(call, name, kind))).await,
            _ => vec![Err(Code::CoordinatorLoadInProgress.into()); names.len()],
        };
        bytes += found.iter().flatten().map(Message::encoded_len).sum::<usize>();
        groups.extend(names.iter().zip(found).map(|(name, found)| {
            let described =
                found.and_then(|found| described(call, &view, found, kind)).map(|described| DescribedGroup {
                    operations: operations::on_group(&call.who, request.with_operations, name),
                    ..described
                });
            let described = described.unwrap_or_else(|refusal| DescribedGroup { refusal, ..Default::default() });
            DescribedGroup { group: name.clone(), ..described }
        }));
    }
    DescribeResponse { throttle_ms: 0, groups }
}

/// To `GroupIdNotFound`, admin clients ask again in the classic protocol.
async fn members_of(call: &Call, group: &str, kind: GroupKind) -> Result<DescribeMembersReply, Refusal> {
    let absent = || Code::GroupIdNotFound.because(format!("there is no such {kind} group"));
    let refusal =
        |error| if is_absent(&error) { absent() } else { Codes::OPERATOR.of_error(&error).because(error.message()) };
    let delivery = call.group(Permission::Describe, group).await.map_err(refusal)?;
    check_level(call).map_err(|_| absent())?;
    if group.is_empty() {
        return Err(Code::InvalidGroupId.into());
    }
    Some(delivery.describe_members(group).await.map_err(refusal)?)
        .filter(|it| it.kind == kind as u32)
        .ok_or_else(absent)
}

/// As in Kafka, a group is not described at all to one who may not see all of its topics.
fn described(
    call: &Call,
    view: &View,
    group: DescribeMembersReply,
    kind: GroupKind,
) -> Result<DescribedGroup, Refusal> {
    let assignment = |topics: Vec<TopicPartitions>| {
        let topics =
            topics.into_iter().filter_map(|it| Some((view.metadata.topic_by_id(TopicId(it.topic))?, it.partitions)));
        let topics = topics.map(|(topic, partitions)| {
            let partitions = partitions.into_iter().map(u32::cast_signed).collect();
            let hidden = || Code::TopicAuthorizationFailed.because("the group reads a topic that you may not describe");
            let assigned = AssignedTopic { id: view.id_of(topic.id), name: topic.name.clone(), partitions };
            call.who.sees_topic(&topic.name).then_some(assigned).ok_or_else(hidden)
        });
        topics.collect::<Result<_, _>>().map(|topics| Assignment { topics })
    };
    let state = state(group.phase()).to_owned();
    let members = group.members.into_iter().map(|member| {
        let MemberDescription { id, instance, rack, epoch, client_id, topics, .. } = member;
        let regex = member.regex.unwrap_or_default();
        let (host, target, assignment) =
            (format!("/{}", member.host), assignment(member.target)?, assignment(member.assignment)?);
        let is_not_classic = !member.is_classic;
        Ok(match kind {
            GroupKind::Share => Member::Share(ShareConsumer { id, rack, epoch, client_id, host, topics, assignment }),
            _ => Member::Consumer(Consumer {
                id,
                instance,
                rack,
                epoch,
                client_id,
                host,
                topics,
                regex,
                assignment,
                target,
                is_not_classic,
            }),
        })
    });
    Ok(DescribedGroup {
        state,
        epoch: group.epoch,
        assignment_epoch: group.epoch,
        assignor: group.assignor,
        members: members.collect::<Result<_, Refusal>>()?,
        ..Default::default()
    })
}
