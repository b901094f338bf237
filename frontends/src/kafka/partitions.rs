//! DescribeTopicPartitions: what Metadata says of topics, a page at a time. It creates none.

use std::collections::BTreeSet;

use rangelog_protocol::{access::Permission, topic::check_name};

use super::{
    Call,
    brokers::Endpoints,
    code::Code,
    metadata::{PartitionRow, partition_rows},
    names::{Name, View},
    operations,
    wire::{OrNull, Uuid, messages},
};

/// The most partitions on a page, as in Kafka.
const MAX_PARTITIONS: i32 = 2000;

messages! { Decode:
    struct DescribeRequest { topics: Vec<WantedTopic>, limit: i32, cursor: OrNull<Cursor> }
    struct WantedTopic { name: String }
    struct Cursor { topic: String, partition: i32 }
}

messages! { Encode:
    struct DescribeResponse { throttle_ms: i32, topics: Vec<TopicPage>, next: OrNull<NextCursor> }
    struct TopicPage {
        error: Code,
        name: String,
        id: Uuid,
        is_internal: bool,
        partitions: Vec<Described>,
        operations: i32 = operations::OMITTED,
    }
    struct Described {
        error: Code,
        index: i32,
        leader: i32,
        leader_epoch: i32,
        replicas: Vec<i32>,
        in_sync: Vec<i32>,
        eligible: Vec<i32>,
        last_known_eligible: Vec<i32>,
        offline: Vec<i32>,
    }
    struct NextCursor { topic: String, partition: i32 }
}

pub(super) async fn describe(call: &Call, request: DescribeRequest) -> DescribeResponse {
    let mut view = View::fresh(call, Permission::Describe).await;
    let metadata = view.metadata.clone();
    let mut names = BTreeSet::from_iter(request.topics.iter().map(|topic| &*topic.name));
    let refused = |name: &str, error| TopicPage { error, name: name.to_owned(), ..Default::default() };
    if request.cursor.0.as_ref().is_some_and(|it| it.partition < 0 || !names.is_empty() && !names.contains(&*it.topic))
    {
        let topics = names.into_iter().map(|name| refused(name, Code::InvalidRequest)).collect();
        return DescribeResponse { topics, ..Default::default() };
    }
    if names.is_empty() {
        names.extend(metadata.topics().map(|topic| &*topic.name).filter(|name| call.who.sees_topic(name)));
    }

    let cursor = request.cursor.0.unwrap_or_default();
    let endpoints = Endpoints::new(call, &metadata);
    let mut room = request.limit.clamp(1, MAX_PARTITIONS) as u32;
    let mut response = DescribeResponse::default();
    for &name in names.range(&*cursor.topic..) {
        if room == 0 {
            response.next.0 = Some(NextCursor { topic: name.to_owned(), partition: 0 });
            break;
        }
        let topic = match view.topic(Name::Text(name)).await {
            Ok(topic) => topic,
            Err(refusal) => {
                let is_illegal = refusal.code == Code::UnknownTopicOrPartition && check_name(name).is_err();
                response.topics.push(refused(name, if is_illegal { Code::InvalidTopic } else { refusal.code }));
                continue;
            }
        };
        let count = topic.partition_count();
        let first = if name == cursor.topic { count.min(cursor.partition as u32) } else { 0 };
        let end = count.min(first + room);
        room -= end - first;
        response.topics.push(TopicPage {
            name: name.to_owned(),
            id: view.id_of(topic.id),
            partitions: partition_rows(&metadata, &endpoints, &topic, first..end).into_iter().map(described).collect(),
            operations: operations::on_topic(&call.who, true, name),
            ..Default::default()
        });
        if end < count {
            response.next.0 = Some(NextCursor { topic: name.to_owned(), partition: end as i32 });
            break;
        }
    }
    response
}

/// Here a partition without a leader is no error.
fn described(row: PartitionRow) -> Described {
    let PartitionRow { index, leader, leader_epoch, replicas, in_sync, offline, .. } = row;
    Described { index, leader, leader_epoch, replicas, in_sync, offline, ..Default::default() }
}
