//! A frontend's side of Kafka's group requests. Each goes to the group's coordinator, from any node and through a
//! failover.
//!
//! A request fails with `UnknownGroup`, or is given that verdict, when there is no such group.

use futures::future::try_join_all;
use rangelog_cluster::InternalTopic;
use rangelog_peer::{
    NodeId,
    messages::{
        Call, ClassicChangeReply, ClassicCommitRequest, ClassicDescribeRequest, ClassicDescription,
        ClassicHeartbeatReply, ClassicHeartbeatRequest, ClassicJoinReply, ClassicJoinRequest, ClassicLeaveReply,
        ClassicLeaveRequest, ClassicListRequest, ClassicPositionsReply, ClassicPositionsRequest, ClassicRemoveRequest,
        ClassicSyncReply, ClassicSyncRequest, ClassicVerdict as Verdict, ConsumerHeartbeatRequest,
        DescribeMembersReply, DescribeMembersRequest, MemberHeartbeat, MemberHeartbeatReply,
    },
};
use rangelog_protocol::{ErrorKind, Result, units::format_size};

use super::PARKING;
use crate::{Delivery, assignment::JOINING_EPOCH, coordinator::coordinator_at, forward::Route};

/// More than a group can store, and less than a call can carry.
const MAX_REQUEST_BYTES: usize = 16 << 20;

impl Delivery {
    /// Creates the internal topic, if need be, so that [`Delivery::coordinator_of`] has an answer.
    pub async fn prepare_groups(&self) -> Result<()> {
        self.internal_topic(InternalTopic::Groups, true).await.map(drop)
    }

    /// Joins a group, and waits for its next generation.
    pub async fn classic_join(&self, mut request: ClassicJoinRequest) -> Result<ClassicJoinReply> {
        loop {
            let route = Route { create: request.member.is_empty(), wait: PARKING, ..Route::READ };
            let reply = self.ask(&request.group, &request, route).await?;
            if reply.verdict() != Verdict::Undecided {
                return Ok(reply);
            }
            // Asking again without its id would bring a removed member back, or fence the member that replaced it.
            request.member = reply.member;
        }
    }

    /// Gives the leader's assignments, or waits for them.
    pub async fn classic_sync(&self, request: ClassicSyncRequest) -> Result<ClassicSyncReply> {
        loop {
            let reply = self.ask(&request.group, &request, Route { wait: PARKING, ..Route::READ }).await?;
            if reply.verdict() != Verdict::Undecided {
                return Ok(reply);
            }
        }
    }

    /// Renews a member's session.
    pub async fn classic_heartbeat(&self, request: ClassicHeartbeatRequest) -> Result<ClassicHeartbeatReply> {
        self.ask(&request.group, &request, Route::READ).await
    }

    /// Removes members.
    pub async fn classic_leave(&self, request: ClassicLeaveRequest) -> Result<ClassicLeaveReply> {
        self.ask(&request.group, &request, Route::READ).await
    }

    /// The one request of a member whose coordinator assigns.
    pub async fn consumer_heartbeat(&self, request: ConsumerHeartbeatRequest) -> Result<MemberHeartbeatReply> {
        self.send_heartbeat(request.heartbeat.as_ref(), &request).await
    }

    pub(crate) async fn send_heartbeat<C: Call>(&self, of: Option<&MemberHeartbeat>, request: &C) -> Result<C::Reply> {
        let (group, create) = of.map(|it| (&*it.group, it.epoch == JOINING_EPOCH)).unwrap_or_default();
        self.ask(group, request, Route { create, ..Route::READ }).await
    }

    /// The members of a group whose coordinator assigns, or else only the group's kind.
    pub async fn describe_members(&self, group: &str) -> Result<DescribeMembersReply> {
        self.ask(group, &DescribeMembersRequest { group: group.to_owned() }, Route::READ).await
    }

    /// Sets positions, forward or back. They are durable when this returns.
    pub async fn classic_commit(&self, request: ClassicCommitRequest) -> Result<ClassicChangeReply> {
        self.ask(&request.group, &request, Route { create: request.generation < 0, ..Route::READ }).await
    }

    /// Removes positions in topics that no member reads.
    pub async fn classic_remove(&self, request: ClassicRemoveRequest) -> Result<ClassicChangeReply> {
        self.ask(&request.group, &request, Route::READ).await
    }

    /// The positions of a group of any kind, by topic and range.
    pub async fn classic_positions(&self, request: ClassicPositionsRequest) -> Result<ClassicPositionsReply> {
        self.ask(&request.group, &request, Route::READ).await
    }

    /// A classic group, or a native one.
    pub async fn classic_describe(&self, group: &str) -> Result<ClassicDescription> {
        self.ask(group, &ClassicDescribeRequest { group: group.to_owned() }, Route::READ).await
    }

    /// All groups but queues, whose coordinator, or lack of one, `is_wanted`.
    pub async fn classic_list(&self, is_wanted: impl Fn(Option<NodeId>) -> bool) -> Result<Vec<ClassicDescription>> {
        let homes = self.homes().await?;
        let metadata = self.0.cluster.metadata();
        let homes =
            Vec::from_iter(homes.filter(|&home| {
                is_wanted(coordinator_at(&metadata, InternalTopic::Groups, home).map(|(node, _)| node))
            }));
        let list = |home| async move { self.forward_to(home, &ClassicListRequest { home }, Route::READ).await };
        Ok(try_join_all(homes.into_iter().map(list)).await?.into_iter().flat_map(|reply| reply.groups).collect())
    }

    pub(crate) async fn ask<C: Call>(&self, group: &str, request: &C, route: Route) -> Result<C::Reply> {
        if request.encoded_len() > MAX_REQUEST_BYTES {
            let limit = format_size(MAX_REQUEST_BYTES as u64);
            return Err(ErrorKind::RecordTooLarge.error(format!("a request to a group cannot be over {limit}")));
        }
        self.forward(group, request, route).await
    }
}
