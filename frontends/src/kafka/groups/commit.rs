//! OffsetCommit and OffsetDelete. A partition that does not exist is refused alone, before the group is asked.

use rangelog_access::Need;
use rangelog_delivery::{MAX_METADATA_LEN, position_number};
use rangelog_peer::messages::{
    ClassicChangeReply, ClassicCommitRequest, ClassicPosition, ClassicRange, ClassicRemoveRequest,
};
use rangelog_protocol::{Error, FormatLevel, TopicId, access::Permission};

use super::{Codes, name_of};
use crate::kafka::{
    Call,
    code::Code,
    names::{Name, View},
    wire::{Uuid, messages},
};

messages! { Decode:
    struct OffsetCommitRequest {
        group: String,
        generation: i32 [1..] = -1,
        member: String [1..],
        instance: Option<String> [7..],
        _retention_ms: i64 [2..=4],
        topics: Vec<CommitTopic>,
    }
    struct CommitTopic { name: String [..=9], id: Uuid [10..], partitions: Vec<CommitPartition> }
    struct CommitPartition { index: i32, offset: i64, leader_epoch: i32 [6..] = -1, _timestamp: i64 [1..=1], metadata: String }

    struct OffsetDeleteRequest { group: String, topics: Vec<DeleteTopic> }
    struct DeleteTopic { name: String, partitions: Vec<i32> }
}

messages! { Encode:
    struct OffsetCommitResponse { throttle_ms: i32 [3..], topics: Vec<ChangedTopic> }
    struct OffsetDeleteResponse { error: Code, throttle_ms: i32, topics: Vec<ChangedTopic> }
    struct ChangedTopic { name: String [..=9], id: Uuid [10..], partitions: Vec<ChangedPartition> }
    struct ChangedPartition { index: i32, error: Code }
}

/// One topic of a request, while the group is being asked.
struct Asked {
    name: String,
    id: Uuid,
    partitions: Vec<(i32, Status)>,
}

#[derive(Clone, Copy)]
enum Status {
    Sent(TopicId),
    Unknown(Code),
    TooLarge,
}

pub(in crate::kafka) async fn commit(call: &Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let OffsetCommitRequest { group, generation, member, instance, topics, .. } = request;
    let mut view = View::new(call, Permission::Read);
    let mut asked = Vec::new();
    let mut positions = Vec::new();
    for CommitTopic { name, id, partitions } in topics {
        let mut topic = view.topic(name_of(call.version, &name, id)).await;
        let mut statuses = Vec::new();
        for CommitPartition { index, offset, leader_epoch, metadata, .. } in partitions {
            let status = match view.partition(&mut topic, index).await {
                Err(refusal) => Status::Unknown(Codes::MEMBER.unresolved(&refusal)),
                Ok(_) if metadata.encode_utf16().count() > MAX_METADATA_LEN => Status::TooLarge,
                Ok(partition) => {
                    positions.push(ClassicPosition {
                        topic: partition.topic.id.0,
                        range: position_number(&partition.topic, partition.number),
                        offset: stored_offset(offset, view.metadata.format_level()),
                        metadata: Some(metadata).filter(|metadata| !metadata.is_empty()),
                        leader_epoch: Some(leader_epoch).filter(|&epoch| epoch >= 0),
                    });
                    Status::Sent(partition.topic.id)
                }
            };
            statuses.push((index, status));
        }
        asked.push(Asked { name, id, partitions: statuses });
    }
    let codes = Codes {
        unknown_group: if call.version >= 9 { Code::GroupIdNotFound } else { Code::IllegalGeneration },
        // What Kafka says to an outsider that commits for a group with members.
        other_kind: Code::UnknownMemberId,
        too_large: Code::InvalidCommitOffsetSize,
        ..Codes::MEMBER
    };
    let request = ClassicCommitRequest { group, member, instance, generation, positions };
    let reply = async { call.group(Permission::Read, &request.group).await?.classic_commit(request).await };
    let deleted = if call.version >= 10 { Code::UnknownTopicId } else { Code::UnknownTopicOrPartition };
    OffsetCommitResponse { throttle_ms: 0, topics: rows(asked, &refused_topics(codes, reply.await), deleted) }
}

pub(in crate::kafka) async fn delete(call: &Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let mut view = View::new(call, Permission::Read);
    let mut asked = Vec::new();
    let mut ranges = Vec::new();
    for DeleteTopic { name, partitions } in request.topics {
        let mut topic = view.topic(Name::Text(&name)).await;
        let mut statuses = Vec::new();
        for index in partitions {
            let status = match view.partition(&mut topic, index).await {
                Err(refusal) => Status::Unknown(Codes::OPERATOR.unresolved(&refusal)),
                Ok(partition) => {
                    let range = position_number(&partition.topic, partition.number);
                    ranges.push(ClassicRange { topic: partition.topic.id.0, range });
                    Status::Sent(partition.topic.id)
                }
            };
            statuses.push((index, status));
        }
        asked.push(Asked { name, id: Uuid::default(), partitions: statuses });
    }
    let group = &request.group;
    let topics = Vec::from_iter(asked.iter().map(|topic| &topic.name));
    let what = format!("delete positions of group {group:?} in topics {topics:?}");
    let removing = call.backend.delivery.classic_remove(ClassicRemoveRequest { group: group.clone(), ranges });
    let reply = call.who.change(Need::PositionDeletion(group), what, removing).await;
    match refused_topics(Codes::OPERATOR, reply) {
        Err(error) => OffsetDeleteResponse { error, ..Default::default() },
        read => OffsetDeleteResponse { topics: rows(asked, &read, Code::GroupSubscribedToTopic), ..Default::default() },
    }
}

/// Kafka stores any number. -1 also means "no position", so it need not be stored. KafkaJS commits -2 to ask
/// for the earliest offset.
fn stored_offset(offset: i64, level: FormatLevel) -> Option<i64> {
    (offset >= 0 || offset < -1 && level >= FormatLevel::TWO).then_some(offset)
}

fn refused_topics(codes: Codes, reply: Result<ClassicChangeReply, Error>) -> Result<Vec<u64>, Code> {
    codes.accepted(reply, |reply| reply.verdict).map(|reply| reply.refused_topics)
}

/// `refusal` is the code for the topics that the group left alone.
fn rows(asked: Vec<Asked>, outcome: &Result<Vec<u64>, Code>, refusal: Code) -> Vec<ChangedTopic> {
    let row = |(index, status)| {
        let error = match (status, outcome) {
            (Status::Unknown(code), _) | (_, &Err(code)) => code,
            (Status::TooLarge, _) => Code::OffsetMetadataTooLarge,
            (Status::Sent(topic), Ok(refused)) if refused.binary_search(&topic.0).is_ok() => refusal,
            (Status::Sent(_), Ok(_)) => Code::None,
        };
        ChangedPartition { index, error }
    };
    let topic = |Asked { name, id, partitions }| ChangedTopic {
        name,
        id,
        partitions: partitions.into_iter().map(row).collect(),
    };
    asked.into_iter().map(topic).collect()
}
