//! The `Groups` service: the calls that manage groups of every kind.

use rangelog_access::Need;
use rangelog_delivery::{GroupKind, MemberInfo, Reset, StoredPosition};
use rangelog_protocol::{
    Result,
    access::Permission::{Describe, DescribeConfigs, Read},
    api::{self, group_position::Place, groups_server::Groups},
};
use tonic::{Request, Response};

use super::{Answer, Frontend, invalid, opened};
use crate::shared;

#[tonic::async_trait]
impl Groups for Frontend {
    async fn list_groups(&self, request: Request<api::ListGroupsRequest>) -> Answer<api::ListGroupsResponse> {
        let who = opened(request).0;
        let groups =
            self.backend.delivery.list_groups().await?.into_iter().filter(|group| who.lists_group(&group.name));
        let groups = groups.map(|it| api::GroupSummary { group: it.name, kind: kind(it.kind), members: it.members });
        Ok(Response::new(api::ListGroupsResponse { groups: groups.collect() }))
    }

    async fn describe_group(&self, request: Request<api::DescribeGroupRequest>) -> Answer<api::DescribeGroupResponse> {
        let (who, request) = opened(request);
        who.check(Need::Group(Describe, &request.group)).await?;
        let mut group = self.backend.delivery.describe_group(&request.group).await?;
        group.ranges.retain(|range| who.sees_topic(&range.topic));
        self.backend.delivery.date_lags(&mut group).await;
        let member = |MemberInfo { id, host, .. }| api::GroupMember { member: id, host };
        let members = Vec::from_iter(group.members.into_iter().map(member));
        let ranges = Vec::from_iter(group.ranges.into_iter().map(|range| api::GroupRange {
            topic: range.topic,
            range: range.range,
            committed: range.committed.map(|offset| offset.0),
            end: range.end.map(|offset| offset.0),
            lag: range.lag,
            lag_ms: range.lag_time.map(|time| time.as_millis() as u64),
            holder: range.holder.map(|index| members[index].clone()),
        }));
        let settings = self.backend.cluster.metadata().group_settings(&request.group).overrides.clone();
        let may_see_settings = who.may(Need::Group(DescribeConfigs, &request.group));
        Ok(Response::new(api::DescribeGroupResponse {
            settings: settings.into_iter().filter(|_| may_see_settings).collect(),
            kind: kind(group.kind),
            members,
            ranges,
            skipped: group.skipped,
        }))
    }

    async fn reset_group(&self, request: Request<api::ResetGroupRequest>) -> Answer<api::ResetGroupResponse> {
        let (who, api::ResetGroupRequest { group, topic, range, to, dry_run, create }) = opened(request);
        let reset =
            Reset { group, topic, range, to: shared::reset_target(to)?, dry_run, create: kind_numbered(create) };
        let moved = shared::reset_group(&self.backend.delivery, &who, reset).await?;
        let ranges = moved.into_iter().map(|moved| api::ResetRange {
            range: moved.range,
            before: moved.from.map(|offset| offset.0),
            after: moved.to.0,
        });
        Ok(Response::new(api::ResetGroupResponse { ranges: ranges.collect() }))
    }

    async fn get_positions(&self, request: Request<api::GetPositionsRequest>) -> Answer<api::GetPositionsResponse> {
        let (who, api::GetPositionsRequest { group, topic, settled }) = opened(request);
        who.check(Need::Group(Describe, &group)).await?;
        who.check(Need::Topic(Describe, &topic)).await?;
        if settled {
            self.await_pending_positions(&group, &topic).await?;
        }
        let positions = self.backend.delivery.stored_positions(&group, &topic).await?.into_iter().map(|stored| {
            let StoredPosition { number, is_partition, offset, metadata, leader_epoch } = stored;
            let place = Some(if is_partition { Place::Partition(number) } else { Place::Range(number) });
            api::GroupPosition { place, offset, metadata, leader_epoch }
        });
        Ok(Response::new(api::GetPositionsResponse { positions: positions.collect() }))
    }

    async fn set_positions(&self, request: Request<api::SetPositionsRequest>) -> Answer<api::SetPositionsResponse> {
        let (who, api::SetPositionsRequest { group, topic, positions, create }) = opened(request);
        who.check(Need::Topic(Read, &topic)).await?;
        let positions = positions.into_iter().map(|api::GroupPosition { place, offset, metadata, leader_epoch }| {
            let place = place.ok_or_else(|| invalid("a position names neither a range nor a partition"))?;
            let (Place::Range(number) | Place::Partition(number)) = place;
            let is_partition = matches!(place, Place::Partition(_));
            Ok(StoredPosition { number, is_partition, offset, metadata, leader_epoch })
        });
        let positions = positions.collect::<Result<Vec<_>>>()?;
        let what = format!("set {} positions of group {group:?} in topic {topic:?}", positions.len());
        let setting = self.backend.delivery.store_positions(&group, &topic, positions, kind_numbered(create));
        who.change(Need::GroupReset(&group), what, setting).await?;
        Ok(Response::new(api::SetPositionsResponse {}))
    }

    async fn alter_group(&self, request: Request<api::AlterGroupRequest>) -> Answer<api::AlterGroupResponse> {
        let (who, api::AlterGroupRequest { group, settings }) = opened(request);
        shared::alter_group(&self.backend.cluster, &who, &group, &settings.into_iter().collect(), false).await?;
        let metadata = self.backend.cluster.metadata();
        let settings = metadata.group_settings(&group).values().map(|(setting, value)| (setting.key.to_owned(), value));
        Ok(Response::new(api::AlterGroupResponse { settings: settings.collect() }))
    }

    async fn delete_group(&self, request: Request<api::DeleteGroupRequest>) -> Answer<api::DeleteGroupResponse> {
        let (who, request) = opened(request);
        shared::delete_group(&self.backend.delivery, &who, &request.group).await?;
        Ok(Response::new(api::DeleteGroupResponse {}))
    }
}

fn kind(kind: GroupKind) -> i32 {
    i32::from(match kind {
        GroupKind::Native => api::GroupKind::Native,
        GroupKind::Classic => api::GroupKind::Kafka,
        GroupKind::Queue => api::GroupKind::Queue,
        GroupKind::Consumer => api::GroupKind::Consumer,
        GroupKind::Share => api::GroupKind::Share,
    })
}

fn kind_numbered(number: i32) -> Option<GroupKind> {
    GroupKind::ALL.into_iter().find(|&it| kind(it) == number)
}
