//! OffsetCommit, TxnOffsetCommit and OffsetDelete. A partition that does not exist is refused alone, before the group is asked.

use rangelog_access::Need;
use rangelog_delivery::{Instance, MAX_METADATA_LEN, Producing, check_group_name, position_number};
use rangelog_peer::messages::{
    ClassicChangeReply, ClassicCommitRequest, ClassicPosition, ClassicRange, ClassicRemoveRequest,
};
use rangelog_protocol::{Error, FormatLevel, TopicId, access::Permission};

use super::Codes;
use crate::kafka::{
    Call,
    code::Code,
    names::{Name, View},
    transactions,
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

    struct TxnOffsetCommitRequest {
        id: String,
        group: String,
        producer: i64,
        epoch: i16,
        generation: i32 [3..] = -1,
        member: String [3..],
        instance: Option<String> [3..],
        topics: Vec<PendingTopic>,
    }
    struct PendingTopic { name: String [..=5], id: Uuid [6..], partitions: Vec<PendingPartition> }
    struct PendingPartition { index: i32, offset: i64, leader_epoch: i32 [2..] = -1, metadata: String }

    struct OffsetDeleteRequest { group: String, topics: Vec<DeleteTopic> }
    struct DeleteTopic { name: String, partitions: Vec<i32> }
}

messages! { Encode:
    struct OffsetCommitResponse { throttle_ms: i32 [3..], topics: Vec<ChangedTopic> }
    struct OffsetDeleteResponse { error: Code, throttle_ms: i32, topics: Vec<ChangedTopic> }
    struct ChangedTopic { name: String [..=9], id: Uuid [10..], partitions: Vec<ChangedPartition> }
    struct ChangedPartition { index: i32, error: Code }

    struct TxnOffsetCommitResponse { throttle_ms: i32, topics: Vec<SentTopic> }
    struct SentTopic { name: String [..=5], id: Uuid [6..], partitions: Vec<ChangedPartition> }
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
    let has_ids = call.version >= 10;
    let (asked, positions) = find(call, topics, has_ids).await;
    let codes = commit_codes(call.version >= 9);
    let request = ClassicCommitRequest { group, member, instance, generation, positions, pending_in: None };
    let reply = async { call.group(Permission::Read, &request.group).await?.classic_commit(request).await };
    OffsetCommitResponse {
        throttle_ms: 0,
        topics: rows(asked, &refused_topics(codes, reply.await), deleted_code(has_ids)),
    }
}

pub(in crate::kafka) async fn commit_in_transaction(
    call: &Call,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let TxnOffsetCommitRequest { id, group, producer, epoch, generation, member, instance, topics } = request;
    let has_ids = call.version >= 6;
    let (asked, positions) = find(call, topics.into_iter().map(Into::into).collect(), has_ids).await;
    let by = Producing { id: &id, instance: Instance { producer, epoch }, may_add: call.version >= 5 };
    let request = ClassicCommitRequest { group, member, instance, generation, positions, pending_in: None };
    let topics = rows(asked, &send(call, by, request).await, deleted_code(has_ids)).into_iter();
    let topics = topics.map(|ChangedTopic { name, id, partitions }| SentTopic { name, id, partitions });
    TxnOffsetCommitResponse { throttle_ms: 0, topics: topics.collect() }
}

/// Gives the topics that the group left alone.
async fn send(call: &Call, by: Producing<'_>, request: ClassicCommitRequest) -> Result<Vec<u64>, Code> {
    let of_transaction = |error| transactions::Codes::of_write(call.version >= 4).code(&error);
    let codes = commit_codes(false);
    let delivery = call.transaction(Permission::Write, by.id).await.map_err(of_transaction)?;
    let allowed = call.group(Permission::Read, &request.group).await.and(check_group_name(&request.group));
    allowed.map_err(|error| codes.of_error(&error))?;
    let pending_in = Some(delivery.enlist_group(by, &request.group).await.map_err(of_transaction)?);
    let sent = refused_topics(codes, delivery.classic_commit(ClassicCommitRequest { pending_in, ..request }).await);
    // Before version 6, a producer knows no other code for a member that has lost its partitions.
    sent.map_err(|code| if code == Code::StaleMemberEpoch && call.version < 6 { Code::IllegalGeneration } else { code })
}

impl From<PendingTopic> for CommitTopic {
    fn from(PendingTopic { name, id, partitions }: PendingTopic) -> Self {
        let partition = |PendingPartition { index, offset, leader_epoch, metadata }| CommitPartition {
            index,
            offset,
            leader_epoch,
            metadata,
            ..Default::default()
        };
        Self { name, id, partitions: partitions.into_iter().map(partition).collect() }
    }
}

/// What is to be said of each partition, and the positions of those that exist.
async fn find(call: &Call, topics: Vec<CommitTopic>, has_ids: bool) -> (Vec<Asked>, Vec<ClassicPosition>) {
    let mut view = View::new(call, Permission::Read);
    let mut asked = Vec::new();
    let mut positions = Vec::new();
    for CommitTopic { name, id, partitions } in topics {
        let mut topic = view.topic(if has_ids { Name::Id(id) } else { Name::Text(&name) }).await;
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
    (asked, positions)
}

fn commit_codes(knows_group_not_found: bool) -> Codes {
    Codes {
        unknown_group: if knows_group_not_found { Code::GroupIdNotFound } else { Code::IllegalGeneration },
        // What Kafka says to an outsider that commits for a group with members.
        other_kind: Code::UnknownMemberId,
        too_large: Code::InvalidCommitOffsetSize,
        ..Codes::MEMBER
    }
}

fn deleted_code(has_ids: bool) -> Code {
    if has_ids { Code::UnknownTopicId } else { Code::UnknownTopicOrPartition }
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
