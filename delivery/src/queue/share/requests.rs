//! A frontend's side of a share group's calls. Each goes to the coordinator, from any node and through a failover.

use std::time::Duration;

use futures::future::join_all;
use rangelog_peer::messages::{
    ClassicChangeReply, ClassicVerdict, MemberHeartbeatReply, ShareFetchReply, ShareFetchRequest,
    ShareHeartbeatRequest, ShareOffsetsRequest, ShareProgress, ShareReleaseRequest, ShareResetRequest, ShareStartAt,
    TakeTry,
};
use rangelog_protocol::{ErrorKind, FormatLevel, Offset, Result, TopicId};
use rangelog_runtime::Backoff;
use tokio::time::Instant;

use crate::{Delivery, ResetTo, forward::Route, millis};

/// How long past its wait a fetch is tried again.
const PATIENCE: Duration = Duration::from_secs(5);

/// Where a share group stands in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareOffset {
    /// The partition's topic.
    pub topic: TopicId,
    /// Its number.
    pub partition: u32,
    /// Every record before this is finished with.
    pub start: Offset,
    /// How many offsets are not finished with, unless the partition is unavailable.
    pub lag: Option<u64>,
}

impl Delivery {
    /// The one request by which a member joins, stays and leaves.
    pub async fn share_heartbeat(&self, request: ShareHeartbeatRequest) -> Result<MemberHeartbeatReply> {
        self.send_heartbeat(request.heartbeat.as_ref(), &request).await
    }

    /// Acknowledges records and leases more. Dropping the future gives back what it was about to return.
    pub async fn share_fetch(&self, mut request: ShareFetchRequest) -> Result<ShareFetchReply> {
        let deadline = Instant::now() + millis(request.wait_ms);
        let mut take = request.take.unwrap_or_default();
        let mut in_doubt = InDoubt(Some((self, request.group.clone(), take)));
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
        loop {
            let route = Route { repeatable: false, wait: millis(request.wait_ms), ..Route::READ };
            match self.ask(&request.group, &request, route).await {
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown && Instant::now() < deadline + PATIENCE => {}
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown || take.is_retry() => {
                    return Err(ErrorKind::OutcomeUnknown.error(error.message()));
                }
                outcome => {
                    in_doubt.0 = None;
                    return outcome;
                }
            }
            backoff.wait().await;
            take.number += 1;
            request.take = Some(take);
            request.wait_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u32;
        }
    }

    /// Has what was leased through a session released soon, since its connection has closed.
    pub fn share_disconnected(&self, group: String, session: u64) {
        let take = Some(TakeTry { id: session, number: 0 });
        self.release(ShareReleaseRequest { group, take, is_disconnected: true });
    }

    /// Where a share group stands, by topic and partition. A group of another kind stands nowhere.
    pub async fn share_offsets(&self, group: &str) -> Result<Vec<ShareOffset>> {
        let reply = self.forward(group, &ShareOffsetsRequest { group: group.to_owned() }, Route::READ).await?;
        let metadata = self.fresh_metadata().await;
        let topics = reply.partitions.chunk_by(|one, next| one.topic == next.topic).map(async |partitions| {
            let topic = metadata.topic_by_id(TopicId(partitions[0].topic))?;
            let starts = self.partition_offsets(topic, ResetTo::Start).await.unwrap_or_default();
            let ends = self.partition_offsets(topic, ResetTo::End).await.unwrap_or_default();
            let offset = |&ShareProgress { partition, floor, frontier, unfinished, .. }| {
                let [start, end] = [&starts, &ends].map(|offsets| offsets.get(partition as usize).copied());
                let start = start.unwrap_or_default();
                let lag = end.map(|end| {
                    end.0.saturating_sub(frontier.max(start.0)) + unfinished.min(frontier.saturating_sub(start.0))
                });
                ShareOffset { topic: topic.id, partition, start: start.max(Offset(floor)), lag }
            };
            Some(Vec::from_iter(partitions.iter().map(offset)))
        });
        Ok(join_all(Vec::from_iter(topics)).await.into_iter().flatten().flatten().collect())
    }

    /// Moves a share group that has no members, or has it forget topics. The reply lists those that it did not read.
    pub async fn share_reset(&self, request: ShareResetRequest) -> Result<ClassicChangeReply> {
        self.fresh_metadata().await.require_level(FormatLevel::TWO, "a share group")?;
        self.ask(&request.group, &request, Route { create: !request.starts.is_empty(), ..Route::READ }).await
    }

    /// As [`Delivery::share_reset`], for an operator's command.
    pub(crate) async fn move_share_group(&self, group: &str, starts: Vec<ShareStartAt>) -> Result<()> {
        let reply =
            self.share_reset(ShareResetRequest { group: group.to_owned(), starts, removed: Vec::new() }).await?;
        let why = match reply.verdict() {
            ClassicVerdict::Accepted => return Ok(()),
            ClassicVerdict::InUse => "has active members; stop them first",
            ClassicVerdict::Full => "has no room for the topic; use several groups",
            _ => "is not a share group; use another name",
        };
        Err(ErrorKind::Conflict.error(format!("group {group:?} {why}")))
    }

    /// If this fails, the leases run out instead.
    fn release(&self, request: ShareReleaseRequest) {
        let delivery = self.clone();
        self.0
            .runtime
            .spawn("share release", async move { _ = delivery.forward(&request.group, &request, Route::READ).await });
    }
}

/// A fetch whose outcome is not known. If it is dropped so, it gives back whatever any of its tries was served.
struct InDoubt<'a>(Option<(&'a Delivery, String, TakeTry)>);

impl Drop for InDoubt<'_> {
    fn drop(&mut self) {
        if let Some((delivery, group, take)) = self.0.take() {
            delivery.release(ShareReleaseRequest { group, take: Some(take), is_disconnected: false });
        }
    }
}
