//! The `Groups` service: the calls that manage groups of every kind.

use rangelog_delivery::{GroupKind, MemberInfo, Reset, ResetTo};
use rangelog_protocol::{
    Offset, Result,
    api::{self, groups_server::Groups, reset_group_request::To},
};
use tonic::{Request, Response, Status};

use super::{Frontend, invalid};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Groups for Frontend {
    async fn list_groups(&self, _: Request<api::ListGroupsRequest>) -> Answer<api::ListGroupsResponse> {
        let groups = self.delivery.list_groups().await?.into_iter();
        let groups = groups.map(|it| api::GroupSummary { group: it.name, kind: kind(it.kind), members: it.members });
        Ok(Response::new(api::ListGroupsResponse { groups: groups.collect() }))
    }

    async fn describe_group(&self, request: Request<api::DescribeGroupRequest>) -> Answer<api::DescribeGroupResponse> {
        let group = self.delivery.describe_group(&request.get_ref().group).await?;
        let member = |MemberInfo { id, host, .. }| api::GroupMember { member: id, host };
        let members = Vec::from_iter(group.members.into_iter().map(member));
        let ranges = Vec::from_iter(group.ranges.into_iter().map(|range| api::GroupRange {
            topic: range.topic,
            range: range.range,
            committed: range.committed.map(|offset| offset.0),
            end: range.end.map(|offset| offset.0),
            lag: range.lag,
            holder: range.holder.map(|index| members[index].clone()),
        }));
        Ok(Response::new(api::DescribeGroupResponse { kind: kind(group.kind), members, ranges }))
    }

    async fn reset_group(&self, request: Request<api::ResetGroupRequest>) -> Answer<api::ResetGroupResponse> {
        let api::ResetGroupRequest { group, topic, range, to, dry_run, create } = request.into_inner();
        let create =
            [GroupKind::Native, GroupKind::Classic, GroupKind::Queue].into_iter().find(|&it| kind(it) == create);
        let moved = self.delivery.reset_group(Reset { group, topic, range, to: target(to)?, dry_run, create }).await?;
        let ranges = moved.into_iter().map(|moved| api::ResetRange {
            range: moved.range,
            before: moved.from.map(|offset| offset.0),
            after: moved.to.0,
        });
        Ok(Response::new(api::ResetGroupResponse { ranges: ranges.collect() }))
    }

    async fn delete_group(&self, request: Request<api::DeleteGroupRequest>) -> Answer<api::DeleteGroupResponse> {
        self.delivery.delete_group(&request.get_ref().group).await?;
        Ok(Response::new(api::DeleteGroupResponse {}))
    }
}

fn kind(kind: GroupKind) -> i32 {
    i32::from(match kind {
        GroupKind::Native => api::GroupKind::Native,
        GroupKind::Classic => api::GroupKind::Kafka,
        GroupKind::Queue => api::GroupKind::Queue,
    })
}

/// A reset has no default, since a forgotten field would deliver a whole topic again.
fn target(to: Option<To>) -> Result<ResetTo> {
    match to {
        Some(To::Edge(edge)) if edge == api::Edge::Start as i32 => Ok(ResetTo::Start),
        Some(To::Edge(edge)) if edge == api::Edge::End as i32 => Ok(ResetTo::End),
        Some(To::Timestamp(timestamp)) => Ok(ResetTo::Time(timestamp)),
        Some(To::Offset(offset)) => Ok(ResetTo::Offset(Offset(offset))),
        _ => Err(invalid("the reset does not say where to; give EDGE_START, EDGE_END, a timestamp or an offset")),
    }
}
