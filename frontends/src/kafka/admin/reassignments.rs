//! AlterPartitionReassignments and ListPartitionReassignments.
//!
//! Promise: a partition is listed until all of it, sealed segments too, is on its assigned nodes and on no others.

use std::collections::BTreeSet;

use rangelog_access::Need;
use rangelog_broker::Topics;
use rangelog_cluster::{Metadata, Range, Reassignment, Topic};
use rangelog_protocol::{NodeLabel, access::Permission};

use super::{NamedPartitions, Outcome, TopicOutcomes, find_partition, selection};
use crate::kafka::{
    Call,
    assignments::{self, to_ids},
    code::{Code, Refusal, if_invalid},
    names::once_each,
    wire::messages,
};

messages! { Decode:
    struct AlterRequest { _timeout_ms: i32, may_resize: bool [1..] = true, topics: Vec<TopicTargets> }
    struct TopicTargets { name: String, partitions: Vec<Target> }
    struct Target { index: i32, nodes: Option<Vec<i32>> }

    struct ListRequest { _timeout_ms: i32, topics: Option<Vec<NamedPartitions>> }
}

messages! { Encode:
    struct AlterResponse { throttle_ms: i32, may_resize: bool [1..], refusal: Refusal, topics: Vec<TopicOutcomes> }

    struct ListResponse { throttle_ms: i32, refusal: Refusal, topics: Vec<TopicMoves> }
    struct TopicMoves { name: String, partitions: Vec<Move> }
    struct Move { index: i32, replicas: Vec<i32>, adding: Vec<i32>, removing: Vec<i32> }
}

pub(in crate::kafka) async fn alter(call: &Call, request: AlterRequest) -> AlterResponse {
    let metadata = call.fresh_metadata(Permission::Alter).await;
    let mut topics = Vec::new();
    for topic in request.topics {
        let partitions = match &metadata {
            Ok(metadata) => alter_topic(call, metadata, &topic, request.may_resize).await,
            Err(Refusal { code, .. }) => {
                topic.partitions.iter().map(|it| Outcome { index: it.index, refusal: (*code).into() }).collect()
            }
        };
        topics.push(TopicOutcomes { name: topic.name, partitions });
    }
    let refusal = metadata.err().unwrap_or_default();
    AlterResponse { throttle_ms: 0, may_resize: request.may_resize, refusal, topics }
}

/// Makes all of a topic's valid changes in one step.
async fn alter_topic(call: &Call, metadata: &Metadata, wanted: &TopicTargets, may_resize: bool) -> Vec<Outcome> {
    let plan = |(target, once): (&Target, Result<(), Refusal>)| {
        (target.index, once.and_then(|()| plan(&call.backend.topics, metadata, &wanted.name, target, may_resize)))
    };
    let plans = Vec::from_iter(once_each(&wanted.partitions, |target| target.index).into_iter().map(plan));
    let changes = Vec::from_iter(plans.iter().filter_map(|(index, plan)| Some((*index as u32, plan.clone().ok()?))));
    let mut done = Ok(());
    if let Some(topic) = metadata.topic(&wanted.name).filter(|_| !changes.is_empty()) {
        let what = format!("reassign topic {:?}: {}", topic.name, summary(&changes));
        let reassigning = call.backend.cluster.reassign(topic.id, changes);
        let outcome = call.who.change(Need::Cluster(Permission::Alter), what, reassigning).await;
        done = outcome.map_err(|error| Refusal::on_cluster_with(error, Code::InvalidReplicaAssignment));
    }
    let refusal = |plan: Result<_, _>| plan.and(done.clone()).err().unwrap_or_default();
    plans.into_iter().map(|(index, plan)| Outcome { index, refusal: refusal(plan) }).collect()
}

fn plan(
    topics: &Topics,
    metadata: &Metadata,
    name: &str,
    target: &Target,
    may_resize: bool,
) -> Result<Reassignment, Refusal> {
    let (topic, number) = find_partition(metadata, name, target.index)?;
    let range = metadata.range_of(topic, number);
    let Some(nodes) = &target.nodes else {
        let is_moving = range.is_some_and(|range| range.is_moving());
        return if is_moving { Ok(Reassignment::Cancel) } else { Err(Code::NoReassignmentInProgress.into()) };
    };
    let present = range.map_or(topic.replicas, |range| metadata.replicas_of(range));
    if !may_resize && nodes.len() != present as usize {
        let why = format!("it has {present} replicas, and the request allows no other number");
        return Err(Code::InvalidReplicationFactor.because(why));
    }
    let nodes = assignments::to_labels(nodes)?;
    metadata.could_assign(topic, &nodes).map_err(if_invalid(Code::InvalidReplicaAssignment))?;
    let floor = assignments::min_replicas(topics, metadata).min(present);
    if nodes.len() < floor as usize {
        let why = format!("name at least {floor} nodes, or lower the nodes' setting topics.min_replicas");
        return Err(Code::InvalidReplicaAssignment.because(why));
    }
    Ok(Reassignment::To(nodes))
}

fn summary(changes: &[(u32, Reassignment)]) -> String {
    let describe = |(range, change): &(u32, Reassignment)| match change {
        Reassignment::To(nodes) => format!("range {range} to nodes {:?}", to_ids(nodes)),
        Reassignment::Cancel | Reassignment::Remove => format!("range {range} back"),
    };
    Vec::from_iter(changes.iter().map(describe)).join(", ")
}

pub(in crate::kafka) async fn list(call: &Call, request: ListRequest) -> ListResponse {
    let metadata = match call.fresh_metadata(Permission::Describe).await {
        Ok(metadata) => metadata,
        Err(refusal) => return ListResponse { refusal, ..Default::default() },
    };
    let is_wanted = selection(request.topics.as_deref());
    let moves = |topic: &Topic| {
        let ranges = topic.ranges.ids().filter_map(|id| metadata.range(id)).filter(|range| range.is_moving());
        let ranges = ranges.filter(|it| is_wanted(&topic.name, it.number as i32));
        let partitions = Vec::from_iter(ranges.filter_map(|range| describe(&metadata, range)));
        (!partitions.is_empty()).then(|| TopicMoves { name: topic.name.clone(), partitions })
    };
    ListResponse { topics: metadata.topics().filter_map(|topic| moves(topic)).collect(), ..Default::default() }
}

fn describe(metadata: &Metadata, range: &Range) -> Option<Move> {
    let assignment = range.assignment.as_ref()?;
    let origin = &assignment.origin.as_ref()?.nodes;
    let adding = assignment.nodes.iter().filter(|node| !origin.contains(node));
    let mut removing: BTreeSet<NodeLabel> = metadata.nodes_of(range);
    removing.extend(origin);
    removing.retain(|node| !assignment.nodes.contains(node));
    Some(Move {
        index: range.number as i32,
        replicas: to_ids(assignment.nodes.iter().chain(&removing)),
        adding: to_ids(adding),
        removing: to_ids(&removing),
    })
}
