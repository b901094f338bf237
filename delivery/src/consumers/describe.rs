//! Groups as Kafka's tools see them. A native group looks like one of consumers, so their lag monitors cover it too.

use std::{any::Any, collections::BTreeSet};

use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::messages::{
    ClassicDescribeRequest, ClassicDescription, ClassicListReply, ClassicListRequest, ClassicMember, ClassicPhase,
    DescribeMembersReply, DescribeMembersRequest,
};
use rangelog_protocol::Result;

use super::{Consumers, Protocol, consumer};
use crate::{
    Delivery, GroupKind, MemberInfo,
    coordinator::{Kind, unknown_group},
    queue::Share,
    table::Table,
};

/// The protocol, and each member's client id, of a native group.
const NATIVE: &str = "rangelog";

/// A group whose coordinator assigns is unknown to this request, as it is in Kafka.
pub(super) async fn one(delivery: Delivery, request: ClassicDescribeRequest) -> Result<ClassicDescription> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let metadata = delivery.0.cluster.metadata();
    let description = group.inspect(|table, kind| match protocol_of(kind) {
        Some(Protocol::Classic(group)) => Some(group.description()),
        _ => native_summary(table, kind).map(|summary| ClassicDescription {
            protocol: if kind.is_busy() { NATIVE.to_owned() } else { String::new() },
            members: kind.members(&metadata).into_iter().map(|member| native_member(member, &metadata)).collect(),
            ..summary
        }),
    });
    let description = group.answer(description).await?.ok_or_else(|| unknown_group(&request.group))?;
    Ok(ClassicDescription { group: request.group, ..description })
}

pub(super) async fn members(delivery: Delivery, request: DescribeMembersRequest) -> Result<DescribeMembersReply> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let metadata = delivery.0.cluster.metadata();
    let description = group.inspect(|table, kind| {
        let description = match protocol_of(kind) {
            Some(Protocol::Incremental(group)) => Some(group.description()),
            _ => (kind as &dyn Any).downcast_ref::<Share>().map(|share| share.description(&metadata)),
        };
        DescribeMembersReply { kind: GroupKind::number_of(table), ..description.unwrap_or_default() }
    });
    group.answer(description).await
}

pub(super) async fn list(delivery: Delivery, request: ClassicListRequest) -> Result<ClassicListReply> {
    let groups = delivery.0.coordinator.scan(request.home, |name, table, kind| {
        let assigned = |protocol_type: &str, phase: ClassicPhase| ClassicDescription {
            kind: Some(GroupKind::number_of(table)),
            phase: phase.into(),
            protocol_type: protocol_type.to_owned(),
            ..Default::default()
        };
        let summary = match protocol_of(kind) {
            Some(Protocol::Classic(group)) => group.summary(),
            Some(Protocol::Incremental(group)) => assigned(consumer::PROTOCOL_TYPE, group.phase()),
            None if GroupKind::of(table) == Some(GroupKind::Share) => assigned("share", plain_phase(kind)),
            None => native_summary(table, kind)?,
        };
        Some(ClassicDescription { group: name.to_owned(), ..summary })
    });
    Ok(ClassicListReply { groups: groups.await?.into_iter().flatten().collect() })
}

fn protocol_of(kind: &dyn Kind) -> Option<&Protocol> {
    (kind as &dyn Any).downcast_ref().map(|consumers: &Consumers| &consumers.protocol)
}

/// The phase of a group that has no rebalances to show.
fn plain_phase(kind: &dyn Kind) -> ClassicPhase {
    if kind.is_busy() { ClassicPhase::Stable } else { ClassicPhase::Empty }
}

fn native_summary(table: &Table, kind: &dyn Kind) -> Option<ClassicDescription> {
    (GroupKind::of(table) == Some(GroupKind::Native)).then(|| ClassicDescription {
        phase: plain_phase(kind).into(),
        protocol_type: consumer::PROTOCOL_TYPE.to_owned(),
        ..Default::default()
    })
}

fn native_member(MemberInfo { id, host, ranges }: MemberInfo, metadata: &Metadata) -> ClassicMember {
    let held = ranges.chunk_by(|a, b| a.0 == b.0).filter_map(|ranges| {
        let topic = metadata.topic_by_id(ranges[0].0)?;
        Some((&*topic.name, partitions_in(topic, ranges.iter().map(|&(_, number)| number))))
    });
    let [metadata, assignment] = consumer::encode(&Vec::from_iter(held));
    ClassicMember { id, instance: None, metadata, assignment, client_id: NATIVE.to_owned(), host }
}

/// The partitions that have records in these ranges.
fn partitions_in(topic: &Topic, ranges: impl Iterator<Item = u32>) -> Vec<u32> {
    let Some(lineage) = &topic.lineage else { return ranges.collect() };
    let spans = ranges.filter_map(|number| Some(lineage.get(number)?.span));
    let partitions = spans.flat_map(|span| topic.settings.elasticity.partitions.overlapping(span));
    Vec::from_iter(BTreeSet::from_iter(partitions))
}
