//! CreateTopics, DeleteTopics and CreatePartitions. Each answers once its change is committed, whatever its timeout.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use rangelog_access::Need;
use rangelog_broker::Topics;
use rangelog_cluster::{Metadata, NewTopic, Topic, TopicChange};
use rangelog_protocol::{access::Permission, topic::check_name};

use super::{
    Call, assignments,
    code::{Code, Refusal, if_invalid, invalid},
    configs::{self, ConfigEntry},
    names::{Name, View, once_each},
    wire::{Uuid, messages},
};
use crate::shared;

/// Changes that are proposed together share one Raft append.
const CHANGES_AT_ONCE: usize = 32;
/// The new topics whose settings one response lists. In a dry run, each takes a hundred times the bytes that asked.
const MAX_DESCRIBED: usize = 1000;

messages! { Decode:
    struct CreateTopicsRequest { topics: Vec<WantedTopic>, _timeout_ms: i32, validate_only: bool [1..] }
    struct WantedTopic {
        name: String,
        partitions: i32,
        replicas: i16,
        assignments: Vec<ReplicaAssignment>,
        settings: Vec<ConfigEntry>,
    }
    struct ReplicaAssignment { index: i32, brokers: Vec<i32> }

    struct DeleteTopicsRequest { topics: Vec<TopicToDelete> [6..], names: Vec<String> [..=5], _timeout_ms: i32 }
    struct TopicToDelete { name: Option<String>, id: Uuid }

    struct CreatePartitionsRequest { topics: Vec<Growth>, _timeout_ms: i32, validate_only: bool }
    struct Growth { name: String, count: i32, assignments: Vec<NewAssignment> }
    struct NewAssignment { brokers: Vec<i32> }
}

messages! { Encode:
    struct CreateTopicsResponse { throttle_ms: i32 [2..], topics: Vec<Created> }
    struct Created {
        name: String,
        id: Uuid [7..],
        error: Code,
        message: Option<String> [1..],
        partitions: i32 [5..] = -1,
        replicas: i16 [5..] = -1,
        settings: Vec<CreatedSetting> [5..],
    }
    struct CreatedSetting { name: String, value: String, is_read_only: bool, source: i8, is_sensitive: bool }

    struct DeleteTopicsResponse { throttle_ms: i32 [1..], topics: Vec<Deleted> }
    struct Deleted { name: Option<String>, id: Uuid [6..], error: Code, message: Option<String> [5..] }

    struct CreatePartitionsResponse { throttle_ms: i32, topics: Vec<Grown> }
    struct Grown { name: String, refusal: Refusal }
}

pub(super) async fn create(call: &Call, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let mut view = View::fresh(call, Permission::Create).await;
    let mut wanted = Vec::new();
    for (topic, once) in once_each(request.topics, |topic| topic.name.clone()) {
        wanted.push((once.and(view.permit(&topic.name).await), topic));
    }
    let view = &view;
    let mut descriptions = MAX_DESCRIBED;
    let creations = stream::iter(wanted).map(|(allowed, wanted)| {
        let plan = allowed.and_then(|()| plan(&call.backend.topics, &view.metadata, &wanted));
        let is_described =
            plan.is_ok() && descriptions > 0 && call.who.may(Need::Topic(Permission::DescribeConfigs, &wanted.name));
        descriptions -= usize::from(is_described);
        async move {
            let created = async { create_one(call, view, plan?, request.validate_only, is_described).await }.await;
            let refused = |Refusal { code, message }| Created { error: code, message, ..Default::default() };
            Created { name: wanted.name, ..created.unwrap_or_else(refused) }
        }
    });
    CreateTopicsResponse { throttle_ms: 0, topics: creations.buffered(CHANGES_AT_ONCE).collect().await }
}

/// The cluster refuses with one kind of error and Kafka with four, so the request is put to it a part at a time.
fn plan(topics: &Topics, metadata: &Metadata, wanted: &WantedTopic) -> Result<NewTopic, Refusal> {
    check_name(&wanted.name).map_err(if_invalid(Code::InvalidTopic))?;
    let mut spec = NewTopic { name: wanted.name.clone(), ..NewTopic::default() };
    let mut partitions = wanted.partitions;
    let mut replicas = i32::from(wanted.replicas);
    metadata.could_create(&spec).map_err(if_invalid(Code::InvalidTopic))?;

    let mut assigned = Vec::new();
    if let Some(first) = wanted.assignments.first() {
        if (partitions, replicas) != (-1, -1) {
            return Err(invalid("give an assignment, or numbers of partitions and replicas"));
        }
        partitions = wanted.assignments.len() as i32;
        replicas = first.brokers.len() as i32;
        let by_index = BTreeMap::from_iter(wanted.assignments.iter().map(|it| (it.index, &it.brokers[..])));
        if !by_index.keys().copied().eq(0..partitions) {
            return Err(Code::InvalidReplicaAssignment.because("number the partitions from 0, each once"));
        }
        assigned = assignments::of_new_partitions(metadata, &Vec::from_iter(by_index.into_values()))?;
    }
    spec.ranges = count(partitions).or(Some(topics.default_ranges));
    metadata.could_create(&spec).map_err(if_invalid(Code::InvalidPartitions))?;
    spec.replicas = count(replicas);
    metadata.could_create(&spec).map_err(if_invalid(Code::InvalidReplicationFactor))?;
    spec.replicas = spec.replicas.map(|wanted| wanted.max(assignments::min_replicas(topics, metadata)));
    spec.assignments = assigned;
    spec.settings = configs::assigned(&wanted.settings)?;
    spec.replicas = Some(metadata.could_create(&spec).map_err(if_invalid(Code::InvalidConfig))?);
    Ok(spec)
}

/// -1 asks for the default. Any other negative number is as wrong as zero.
fn count(number: i32) -> Option<u32> {
    (number != -1).then(|| number.max(0) as u32)
}

async fn create_one(
    call: &Call,
    view: &View,
    spec: NewTopic,
    validate_only: bool,
    is_described: bool,
) -> Result<Created, Refusal> {
    let partitions = spec.ranges.unwrap_or(1) as i32;
    let replicas = spec.replicas.unwrap_or(1);
    let level = view.metadata.format_level();
    let described = if is_described { configs::of_topic(&spec.settings, replicas, level) } else { Vec::new() };
    let settings = described.into_iter().map(|setting| CreatedSetting {
        name: setting.name.to_owned(),
        source: setting.source,
        value: setting.value,
        ..Default::default()
    });
    let settings = settings.collect();
    let mut created = Created { partitions, replicas: replicas as i16, settings, ..Default::default() };
    if !validate_only {
        let topic = shared::create_topic(&call.backend.cluster, &call.who, spec).await;
        created.id = view.id_of(topic.map_err(if_invalid(Code::InvalidRequest))?.id);
    }
    Ok(created)
}

pub(super) async fn delete(call: &Call, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let mut view = View::fresh(call, Permission::Delete).await;
    let named = request.names.into_iter().map(|name| TopicToDelete { name: Some(name), id: Uuid::default() });
    let mut wanted = Vec::new();
    for (TopicToDelete { name, id }, once) in once_each(named.chain(request.topics), |it| (it.name.clone(), it.id)) {
        let topic = match (&name, id == Uuid::default()) {
            (Some(name), true) => view.topic_needing(Name::Text(name), |it| Need::TopicDeletion(it)).await,
            (None, false) => view.topic_needing(Name::Id(id), |it| Need::TopicDeletion(it)).await,
            _ => Err(invalid("give a topic's name or its id")),
        };
        let (name, id) = topic.as_ref().map_or((name, id), |topic| (Some(topic.name.clone()), view.id_of(topic.id)));
        wanted.push((name, id, once.and(topic.map_err(Refusal::for_admin_client))));
    }
    let deletions = stream::iter(wanted).map(|(name, id, topic)| async move {
        let deleted = async {
            let deleted = shared::delete_topic(&call.backend.cluster, &call.who, &topic?.name).await;
            deleted.map_err(if_invalid(Code::InvalidRequest))
        };
        let Refusal { code, message } = deleted.await.err().unwrap_or_default();
        Deleted { name, id, error: code, message }
    });
    DeleteTopicsResponse { throttle_ms: 0, topics: deletions.buffered(CHANGES_AT_ONCE).collect().await }
}

pub(super) async fn add_partitions(call: &Call, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let mut view = View::fresh(call, Permission::Alter).await;
    let mut plans = Vec::new();
    for (growth, once) in once_each(request.topics, |growth| growth.name.clone()) {
        let topic = once.and(view.topic(Name::Text(&growth.name)).await.map_err(Refusal::for_admin_client));
        plans.push((topic.and_then(|topic| plan_growth(&view.metadata, &topic, &growth)), growth.name));
    }
    let changes = stream::iter(plans).map(|(plan, name)| async move {
        let outcome = match plan {
            Ok(change) if !request.validate_only => {
                let grown = shared::alter_topic(&call.backend.cluster, &call.who, &name, change).await;
                grown.map(drop).map_err(if_invalid(Code::InvalidPartitions))
            }
            plan => plan.map(drop),
        };
        Grown { name, refusal: outcome.err().unwrap_or_default() }
    });
    CreatePartitionsResponse { throttle_ms: 0, topics: changes.buffered(CHANGES_AT_ONCE).collect().await }
}

fn plan_growth(metadata: &Metadata, topic: &Topic, growth: &Growth) -> Result<TopicChange, Refusal> {
    let present = topic.partition_count() as usize;
    let wanted = growth.count.max(0) as usize;
    if wanted <= present {
        let why = format!("topic {} already has {present} partitions; ask for more", topic.name);
        return Err(Code::InvalidPartitions.because(why));
    }
    let mut change = TopicChange { ranges: Some(wanted as u32), ..TopicChange::default() };
    if !growth.assignments.is_empty() {
        // A topic that was assigned too few nodes was given more replicas than its creator knows of.
        let first = metadata.range_of(topic, 0).and_then(|range| range.assignment.as_ref());
        let counts = [topic.replicas as usize, first.map_or(topic.replicas as usize, |it| it.nodes.len())];
        let is_whole = |assignment: &NewAssignment| counts.contains(&assignment.brokers.len());
        if growth.assignments.len() != wanted - present || !growth.assignments.iter().all(is_whole) {
            return Err(Code::InvalidReplicaAssignment.because("assign all replicas of each new partition, or none"));
        }
        let asked = Vec::from_iter(growth.assignments.iter().map(|assignment| &assignment.brokers[..]));
        change.assignments = assignments::of_new_partitions(metadata, &asked)?;
    }
    metadata.could_alter(&topic.name, &change).map_err(if_invalid(Code::InvalidPartitions))?;
    Ok(change)
}
