//! Metadata: the nodes, and each partition's leader. The leader is only the shortest way, since any node forwards.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};
use rangelog_access::{Need, Principal};
use rangelog_broker::Log;
use rangelog_cluster::{Assignment, Cluster, Member, Metadata, Range, Topic};
use rangelog_peer::NodeId;
use rangelog_protocol::{ErrorKind, NodeLabel, access::Permission, topic::check_name};
use tokio::time::timeout;

use super::{
    Call,
    assignments::to_ids,
    brokers::{Endpoint, Endpoints},
    code::Code,
    names::{Name, View},
    operations,
    wire::{Uuid, messages},
};
use crate::shared::topic_or_new;

/// The topics that one request creates. The client is told to ask again for the rest.
const MAX_AUTO_CREATED: usize = 100;
const CREATIONS_AT_ONCE: usize = 16;
/// Kafka's own topics. A tool that reads one must not be given an empty one, and conclude that there are no groups.
const NEVER_AUTO_CREATED: [&str; 2] = ["__consumer_offsets", "__transaction_state"];
/// A node that has crashed is known to be down well within this time.
const VERDICT_WAIT: Duration = Duration::from_millis(200);

messages! { Decode:
    struct MetadataRequest {
        topics: Option<Vec<WantedTopic>>,
        may_create: bool [4..] = true,
        with_cluster_operations: bool [8..=10],
        with_topic_operations: bool [8..],
    }
    struct WantedTopic { id: Uuid [10..], name: Option<String> }
}

messages! { Encode:
    struct MetadataResponse {
        throttle_ms: i32 [3..],
        brokers: Vec<BrokerRow>,
        cluster_id: Option<String> [2..],
        controller: i32 [1..],
        topics: Vec<TopicRow>,
        cluster_operations: i32 [8..=10],
        error: Code [13..],
    }
    struct BrokerRow { id: i32, host: String, port: i32, rack: Option<String> [1..] }
    struct TopicRow {
        error: Code,
        name: Option<String>,
        id: Uuid [10..],
        is_internal: bool [1..],
        partitions: Vec<PartitionRow>,
        operations: i32 [8..],
    }
    struct PartitionRow {
        error: Code,
        index: i32,
        leader: i32,
        leader_epoch: i32 [7..] = -1,
        replicas: Vec<i32>,
        in_sync: Vec<i32>,
        offline: Vec<i32> [5..],
    }
}

pub(super) async fn describe(call: &Call, request: MetadataRequest) -> MetadataResponse {
    if call.drain.is_librdkafka() {
        await_verdicts(&call.backend.cluster).await;
    }
    let mut view = View::fresh(call, Permission::Describe).await;
    let mut topics = Vec::new();
    // Version 0 has no null, so there an empty list asks for every topic.
    let names = request.topics.as_deref().filter(|topics| call.version > 0 || !topics.is_empty()).map(distinct);
    let may_create = request.may_create && call.backend.topics.auto_create;
    let mut failures = Vec::new();
    if may_create && view.refresh().await.is_ok() {
        failures = create_missing(call, &mut view, names.as_deref().unwrap_or_default()).await;
    }

    let endpoints = Endpoints::new(call, &view.metadata);
    if names.is_none() {
        let seen = view.metadata.topics().filter(|topic| call.who.sees_topic(&topic.name));
        topics.extend(seen.map(|topic| topic_row(&view, &endpoints, topic)));
    }
    let mut has_transactions = false;
    for name in names.into_iter().flatten() {
        let error = match (view.topic(name).await, name) {
            (Ok(topic), _) => {
                has_transactions |= topic.has_transactions;
                topics.push(topic_row(&view, &endpoints, &topic));
                continue;
            }
            (_, Name::Text(text)) if check_name(text).is_err() => Code::InvalidTopic,
            (Err(refusal), _) if refusal.code == Code::TopicAuthorizationFailed => refusal.code,
            (_, Name::Text(text)) if failures.contains(&text) => Code::PolicyViolation,
            (_, Name::Text(text)) if NEVER_AUTO_CREATED.contains(&text) => Code::UnknownTopicOrPartition,
            (Err(refusal), Name::Text(text))
                if refusal.code == Code::UnknownTopicOrPartition && !(may_create && is_creator(&call.who, text)) =>
            {
                refusal.code
            }
            (Err(refusal), Name::Id(_)) if refusal.code == Code::UnknownTopicId => refusal.code,
            // Consumers drop the partitions of an unknown topic, so doubt must not be reported as that.
            (Err(_), _) => Code::LeaderNotAvailable,
        };
        let (name, id) = match name {
            Name::Text(text) => (Some(text.to_owned()), Uuid::default()),
            Name::Id(id) => ((call.version < 12).then(String::new), id),
        };
        topics.push(TopicRow { error, name, id, ..Default::default() });
    }
    for TopicRow { name, operations, .. } in &mut topics {
        *operations =
            operations::on_topic(&call.who, request.with_topic_operations, name.as_deref().unwrap_or_default());
    }

    let mut brokers = endpoints.all();
    if has_transactions && call.drain.is_librdkafka() {
        brokers.extend(endpoints.stand_ins(&view.metadata));
    }
    let broker_row = |Endpoint { id, host, port, rack, .. }| BrokerRow { id, host, port, rack };
    MetadataResponse {
        brokers: brokers.into_iter().map(broker_row).collect(),
        cluster_id: view.metadata.cluster_id().map(|id| id.to_string()),
        controller: endpoints.controller(&call.backend.cluster),
        topics,
        cluster_operations: operations::on_cluster(&call.who, request.with_cluster_operations),
        ..Default::default()
    }
}

/// Waits a moment for the members that this node has lost touch with to be declared down. librdkafka asks as soon as it
/// loses a connection, and if it is sent to the same node again, it does not ask again for up to a second.
async fn await_verdicts(cluster: &Cluster) {
    let is_in_doubt = |member: &Member| member.alive && cluster.version_of(member.id).is_none();
    let mut changes = cluster.subscribe();
    _ = timeout(VERDICT_WAIT, changes.wait_for(|metadata| !metadata.members().any(is_in_doubt))).await;
}

/// Names each topic once, or a short request could ask for the largest topic's description without end.
fn distinct(topics: &[WantedTopic]) -> Vec<Name<'_>> {
    let names = topics.iter().map(|topic| match topic.name.as_deref() {
        Some(text) if !text.is_empty() || topic.id == Uuid::default() => Name::Text(text),
        _ => Name::Id(topic.id),
    });
    let mut seen = BTreeSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}

fn is_creator(who: &Principal, topic: &str) -> bool {
    who.may(Need::Topic(Permission::Create, topic))
}

/// Creates the missing topics, and gives the names of those that the cluster's limits rule out.
async fn create_missing<'a>(call: &Call, view: &mut View, names: &[Name<'a>]) -> Vec<&'a str> {
    let missing = names.iter().filter_map(|name| match *name {
        Name::Text(text) if NEVER_AUTO_CREATED.contains(&text) || !is_creator(&call.who, text) => None,
        Name::Text(text) if view.metadata.topic(text).is_none() && check_name(text).is_ok() => Some(text),
        _ => None,
    });
    let create = |name| async move { (name, topic_or_new(&call.backend.topics, &call.who, name).await) };
    let creations: Vec<_> = missing.take(MAX_AUTO_CREATED).map(create).collect();
    let mut created: Vec<_> = stream::iter(creations).buffered(CREATIONS_AT_ONCE).collect().await;
    view.metadata = call.backend.cluster.metadata();
    created.retain(|(_, outcome)| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Conflict));
    created.into_iter().map(|(name, _)| name).collect()
}

fn topic_row(view: &View, endpoints: &Endpoints, topic: &Topic) -> TopicRow {
    TopicRow {
        name: Some(topic.name.clone()),
        id: view.id_of(topic.id),
        partitions: partition_rows(&view.metadata, endpoints, topic, 0..topic.partition_count()),
        ..Default::default()
    }
}

pub(super) fn partition_rows(
    metadata: &Metadata,
    endpoints: &Endpoints,
    topic: &Topic,
    numbers: impl Iterator<Item = u32>,
) -> Vec<PartitionRow> {
    let row = |number| match Log::of_partition(topic, number).and_then(|log| log.newest_range(metadata)) {
        Some(range) => partition_row(metadata, endpoints, range, number),
        None => {
            PartitionRow { error: Code::LeaderNotAvailable, index: number as i32, leader: -1, ..Default::default() }
        }
    };
    numbers.map(row).collect()
}

/// Whether a range takes writes, or will once a failover is over.
pub(super) fn is_served(metadata: &Metadata, range: &Range) -> bool {
    let active = range.active.as_ref().filter(|active| active.stuck.is_none());
    active.is_some_and(|active| active.replicas.iter().any(|&node| metadata.is_alive(node)))
}

fn partition_row(metadata: &Metadata, endpoints: &Endpoints, range: &Range, number: u32) -> PartitionRow {
    let replicas = range.active.as_ref().map_or(&[][..], |active| &active.replicas);
    let label = |node: &NodeId| metadata.label_of(*node).map(|label| label.0 as i32);

    // While a dead primary is replaced, another replica takes requests and holds them, so clients see no error.
    let nearest = endpoints.first_of(replicas);
    let leader = endpoints.or_this_node(nearest).filter(|_| is_served(metadata, range));
    let mut row = PartitionRow {
        error: if leader.is_some() { Code::None } else { Code::LeaderNotAvailable },
        index: number as i32,
        leader: leader.map_or(-1, |leader| leader.id),
        replicas: replicas.iter().filter_map(label).collect(),
        in_sync: replicas.iter().filter(|&&node| metadata.is_alive(node)).filter_map(label).collect(),
        offline: replicas.iter().filter(|&&node| !metadata.is_alive(node)).filter_map(label).collect(),
        ..Default::default()
    };
    if let Some(assignment) = &range.assignment {
        follow_assignment(&mut row, metadata, assignment);
    }
    row
}

/// Puts the replicas in the assignment's order. During a move the old nodes stay listed, and the new ones are not in
/// sync, as in Kafka: a tool that watches the row must not take the move for done, and have the old nodes removed.
fn follow_assignment(row: &mut PartitionRow, metadata: &Metadata, assignment: &Assignment) {
    let assigned = to_ids(&assignment.nodes);
    if let Some(origin) = &assignment.origin {
        let origin = to_ids(&origin.nodes);
        let is_alive = |id: &i32| metadata.member_labelled(NodeLabel(*id as u32)).is_some_and(|member| member.alive);
        let all = BTreeSet::from_iter(assigned.iter().chain(&origin).chain(&row.replicas).copied());
        row.in_sync =
            all.iter().copied().filter(|id| is_alive(id) && (origin.contains(id) || *id == row.leader)).collect();
        row.offline = all.iter().copied().filter(|id| !is_alive(id)).collect();
        row.replicas = all.into_iter().collect();
    }
    for nodes in [&mut row.replicas, &mut row.in_sync] {
        nodes.sort_by_key(|id| assigned.iter().position(|it| it == id).unwrap_or(assigned.len()));
    }
}
