//! DescribeShareGroupOffsets, AlterShareGroupOffsets and DeleteShareGroupOffsets.

use std::collections::BTreeMap;

use rangelog_access::Need;
use rangelog_delivery::ShareOffset;
use rangelog_peer::messages::{ShareResetRequest, ShareStartAt};
use rangelog_protocol::{TopicId, access::Permission};

use super::{Codes, RESPONSE_BYTES, check_level, is_absent};
use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
    names::{Name, View},
    wire::{Uuid, messages},
};

/// About what a partition's row takes in memory.
const ROW_BYTES: usize = 64;
const CODES: Codes = Codes { other_kind: Code::GroupIdNotFound, ..Codes::OPERATOR };

messages! { Decode:
    struct DescribeRequest { groups: Vec<AskedGroup> }
    struct AskedGroup { group: String, topics: Option<Vec<AskedTopic>> }
    struct AskedTopic { name: String, partitions: Vec<i32> }

    struct AlterRequest { group: String, topics: Vec<MovedTopic> }
    struct MovedTopic { name: String, partitions: Vec<MovedPartition> }
    struct MovedPartition { index: i32, start: i64 }

    struct DeleteRequest { group: String, topics: Vec<NamedTopic> }
    struct NamedTopic { name: String }
}

messages! { Encode:
    struct DescribeResponse { throttle_ms: i32, groups: Vec<DescribedGroup> }
    struct DescribedGroup { group: String, topics: Vec<DescribedTopic>, refusal: Refusal }
    struct DescribedTopic { name: String, id: Uuid, partitions: Vec<DescribedPartition> }
    struct DescribedPartition { index: i32, start: i64 = -1, leader_epoch: i32 = -1, lag: i64 [1..] = -1, refusal: Refusal }

    struct AlterResponse { throttle_ms: i32, refusal: Refusal, topics: Vec<AlteredTopic> }
    struct AlteredTopic { name: String, id: Uuid, partitions: Vec<AlteredPartition> }
    struct AlteredPartition { index: i32, refusal: Refusal }

    struct DeleteResponse { throttle_ms: i32, refusal: Refusal, topics: Vec<DeletedTopic> }
    struct DeletedTopic { name: String, id: Uuid, refusal: Refusal }
}

pub(in crate::kafka) async fn describe(call: &Call, request: DescribeRequest) -> DescribeResponse {
    let mut view = View::fresh(call, Permission::Describe).await;
    let mut groups = Vec::new();
    let mut rows = 0;
    for AskedGroup { group, topics } in request.groups {
        let offsets = match rows * ROW_BYTES {
            ..RESPONSE_BYTES => offsets_of(call, &group).await,
            _ => Err(Code::CoordinatorLoadInProgress.into()),
        };
        let (topics, refusal) = match (offsets, topics) {
            (Ok(offsets), Some(asked)) => (asked_topics(&mut view, &offsets, asked).await, Refusal::default()),
            (Ok(offsets), None) => (all_topics(call, &view, &offsets), Refusal::default()),
            (Err(refusal), _) => (Vec::new(), refusal),
        };
        rows += topics.iter().map(|topic| topic.partitions.len()).sum::<usize>();
        groups.push(DescribedGroup { group, topics, refusal });
    }
    DescribeResponse { throttle_ms: 0, groups }
}

async fn offsets_of(call: &Call, group: &str) -> Result<Vec<ShareOffset>, Refusal> {
    check_level(call)?;
    match async { call.group(Permission::Describe, group).await?.share_offsets(group).await }.await {
        Err(error) if is_absent(&error) => Ok(Vec::new()),
        offsets => offsets.map_err(|error| CODES.of_error(&error).because(error.message())),
    }
}

fn all_topics(call: &Call, view: &View, offsets: &[ShareOffset]) -> Vec<DescribedTopic> {
    let topics = offsets.chunk_by(|one, next| one.topic == next.topic).filter_map(|offsets| {
        let topic = view.metadata.topic_by_id(offsets[0].topic).filter(|topic| call.who.sees_topic(&topic.name))?;
        let partitions = offsets.iter().map(row).collect();
        Some(DescribedTopic { name: topic.name.clone(), id: view.id_of(topic.id), partitions })
    });
    topics.collect()
}

async fn asked_topics(view: &mut View, offsets: &[ShareOffset], asked: Vec<AskedTopic>) -> Vec<DescribedTopic> {
    let offsets = BTreeMap::from_iter(offsets.iter().map(|it| ((it.topic, it.partition.cast_signed()), it)));
    let mut topics = Vec::new();
    for AskedTopic { name, partitions } in asked {
        let topic = view.topic(Name::Text(&name)).await.map(|topic| topic.id).map_err(|it| CODES.unresolved(&it));
        let partitions = partitions.into_iter().map(|index| match topic.map(|topic| offsets.get(&(topic, index))) {
            Ok(Some(offset)) => row(offset),
            // A name that is no topic's merely has no offsets.
            Ok(None) | Err(Code::UnknownTopicOrPartition) => DescribedPartition { index, ..Default::default() },
            Err(code) => DescribedPartition { index, refusal: code.into(), ..Default::default() },
        });
        let id = topic.map(|topic| view.id_of(topic)).unwrap_or_default();
        topics.push(DescribedTopic { name, id, partitions: partitions.collect() });
    }
    topics
}

fn row(offset: &ShareOffset) -> DescribedPartition {
    let lag = offset.lag.map_or(-1, u64::cast_signed);
    DescribedPartition {
        index: offset.partition.cast_signed(),
        start: offset.start.0.cast_signed(),
        lag,
        ..Default::default()
    }
}

pub(in crate::kafka) async fn alter(call: &Call, request: AlterRequest) -> AlterResponse {
    let mut view = View::new(call, Permission::Read);
    let mut starts = Vec::new();
    let mut topics = Vec::new();
    for MovedTopic { name, partitions: moved } in request.topics {
        let mut topic = view.topic(Name::Text(&name)).await;
        let mut partitions = Vec::new();
        for MovedPartition { index, start } in moved {
            let partition = view.partition(&mut topic, index).await.map_err(|it| CODES.unresolved(&it).into());
            let start = partition.and_then(|partition| {
                let offset = start.try_into().map_err(|_| invalid("a start offset cannot be negative"))?;
                Ok(ShareStartAt { topic: partition.topic.id.0, partition: partition.number, offset })
            });
            partitions
                .push(AlteredPartition { index, refusal: start.map(|it| starts.push(it)).err().unwrap_or_default() });
        }
        topics.push(AlteredTopic { name, id: topic.map(|it| view.id_of(it.id)).unwrap_or_default(), partitions });
    }
    let group = &request.group;
    let what = format!("move share group {group:?} in topics {:?}", Vec::from_iter(topics.iter().map(|it| &it.name)));
    let has_nothing = starts.is_empty();
    let request = ShareResetRequest { group: group.clone(), starts, removed: Vec::new() };
    match reset(call, Need::GroupReset(group), what, request).await {
        Err(refusal) if !(has_nothing && refusal.code == Code::GroupIdNotFound) => {
            AlterResponse { refusal, ..Default::default() }
        }
        _ => AlterResponse { topics, ..Default::default() },
    }
}

pub(in crate::kafka) async fn delete(call: &Call, request: DeleteRequest) -> DeleteResponse {
    let mut view = View::new(call, Permission::Read);
    let mut topics = Vec::new();
    for NamedTopic { name } in request.topics {
        let topic = view.topic(Name::Text(&name)).await.map(|topic| topic.id).map_err(|it| CODES.unresolved(&it));
        topics.push((name, topic));
    }
    let group = &request.group;
    let what = format!(
        "delete positions of share group {group:?} in topics {:?}",
        Vec::from_iter(topics.iter().map(|it| &it.0))
    );
    let removed = topics.iter().filter_map(|(_, topic)| Some(topic.ok()?.0)).collect();
    let request = ShareResetRequest { group: group.clone(), starts: Vec::new(), removed };
    let unread = match reset(call, Need::PositionDeletion(group), what, request).await {
        Ok(unread) => unread,
        Err(refusal) => return DeleteResponse { refusal, ..Default::default() },
    };
    let topics = topics.into_iter().map(|(name, topic)| {
        let refusal = match topic {
            Ok(TopicId(id)) if unread.contains(&id) => {
                Code::UnknownTopicOrPartition.because("the group has no offsets there")
            }
            topic => topic.err().unwrap_or_default().into(),
        };
        DeletedTopic { name, id: topic.map(|topic| view.id_of(topic)).unwrap_or_default(), refusal }
    });
    DeleteResponse { topics: topics.collect(), ..Default::default() }
}

/// Gives the removed topics that the group did not read.
async fn reset(call: &Call, need: Need<'_>, what: String, request: ShareResetRequest) -> Result<Vec<u64>, Refusal> {
    check_level(call)?;
    let reply = call.who.change(need, what, call.backend.delivery.share_reset(request)).await;
    Ok(CODES.accepted(reply, |reply| reply.verdict)?.refused_topics)
}
