//! A member of a native group, on its frontend: it keeps its lease, hears what it holds, and stores acknowledgements.
//!
//! One call waits at the coordinator for news, and one commit at a time carries all that has been acknowledged since
//! the last.

use std::{collections::BTreeMap, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use rangelog_cluster::Topic;
use rangelog_peer::messages::{
    GroupOffset, Holdings, NativeCommitReply, NativeCommitRequest, NativeHeartbeatRequest, NativeJoinRequest,
    NativeLeaveRequest,
};
use rangelog_protocol::{ErrorKind, FormatLevel, Offset, Result, cursor::Cursor};
use tokio::time::{Instant, sleep_until};

use super::{Event, HeldOffset, Joining, holds::Holds};
use crate::{
    Delivery,
    forward::Route,
    native::{HEARTBEAT_WAIT, LEASE, MemberId, member_name},
};

const MAX_HOST_BYTES: usize = 255;

pub(super) struct Member {
    delivery: Delivery,
    group: String,
    id: MemberId,
    /// A state of the topic that has every range which the member holds.
    pub topic: Arc<Topic>,
    pub holds: Holds,
    /// The group's passes in the topic, which do not change while it has members there.
    pub passes: u64,
    lease_ends: Instant,
    awaits_more: bool,
    /// Holdings wait here while acknowledgements are being stored, so that those are answered before a range is lost.
    unapplied: Option<Holdings>,
    heartbeating: BoxFuture<'static, Result<News>>,
    committing: Option<Committing>,
}

type Committing = BoxFuture<'static, (NativeCommitRequest, Result<NativeCommitReply>)>;

struct News {
    asked: Instant,
    holdings: Holdings,
    topic: Arc<Topic>,
}

impl Member {
    /// Joins a group, and gives the first events of the stream.
    pub async fn join(
        delivery: &Delivery,
        topic: &Arc<Topic>,
        start: &Cursor,
        joining: Joining,
    ) -> Result<(Self, Vec<Event>)> {
        let Joining { group, host, replaces, resume, has_cursor } = joining;
        if host.len() > MAX_HOST_BYTES {
            return Err(ErrorKind::InvalidArgument.error(format!("a host may have at most {MAX_HOST_BYTES} bytes")));
        }
        let replaces = replaces.map(|name| MemberId::from_str_radix(&name, 16)).transpose().map_err(|_| {
            ErrorKind::InvalidArgument.error("that is no member to replace; give the name that its stream opened with")
        })?;
        let initial = match topic.lineage.as_ref().zip(start.frontier()) {
            Some((lineage, frontier)) => lineage.positions(frontier),
            None => topic.ranges.numbers().filter_map(|range| Some((range, start.position(range)?))).collect(),
        };
        let initial =
            initial.into_iter().map(|(range, Offset(offset))| GroupOffset { topic: topic.id.0, range, offset });
        let id = delivery.0.runtime.random();
        let may_send_passes = delivery.0.cluster.metadata().format_level() >= FormatLevel::TWO;
        let passes = (has_cursor && may_send_passes).then_some(start.passes());
        let request = NativeJoinRequest {
            group,
            member: id,
            topic: topic.id.0,
            host,
            replaces,
            initial: initial.collect(),
            passes,
        };

        let asked = Instant::now();
        let holdings = delivery.forward(&request.group, &request, Route::WRITE).await?;
        let topic = covering(delivery, topic.clone(), &holdings).await?;
        let mut member = Self {
            heartbeating: heartbeat(delivery, &request.group, id, &topic, &holdings),
            delivery: delivery.clone(),
            group: request.group,
            id,
            topic,
            holds: Holds::default(),
            passes: holdings.passes,
            lease_ends: asked + LEASE,
            awaits_more: false,
            unapplied: None,
            committing: None,
        };
        let resume = BTreeMap::from_iter(resume.into_iter().map(|held| ((held.range, held.grant), held.offset)));
        let resumed = holdings.ranges.iter().filter(|it| resume.contains_key(&(it.range, it.grant))).map(|it| it.range);
        let mut events = vec![Event::Opened { member: Some(member_name(id)), resumed: resumed.collect() }];
        let begin = |at: HeldOffset| resume.get(&(at.range, at.grant)).map_or(at.offset, |&sent| sent.max(at.offset));
        events.extend(member.apply(&holdings, begin));
        Ok((member, events))
    }

    /// Does the member's work until something has changed. An error ends the membership, as far as this node goes.
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let now = Instant::now();
        // Not left to the timer, which may not have fired yet in a process that was paused.
        if now >= self.lease_ends {
            let group = &self.group;
            let why =
                format!("this node has lost touch with the coordinator of group {group:?}; subscribe through another");
            return Err(ErrorKind::Unavailable.error(why));
        }
        self.holds.expire(now);
        if self.committing.is_none() {
            if let Some(holdings) = self.unapplied.take() {
                return Ok(self.apply(&holdings, |position| position.offset));
            }
            self.committing = self.holds.request().map(|request| self.commit(request));
        }
        let wake_at = self.holds.deadline().map_or(self.lease_ends, |deadline| deadline.min(self.lease_ends));
        tokio::select! {
            biased;
            Some((request, reply)) = OptionFuture::from(self.committing.as_mut()) => {
                self.committing = None;
                return Ok(self.holds.on_answer(&request, &reply?.refused));
            }
            news = &mut self.heartbeating => {
                let News { asked, holdings, topic } = news?;
                self.heartbeating = heartbeat(&self.delivery, &self.group, self.id, &topic, &holdings);
                self.lease_ends = asked + LEASE;
                self.topic = topic;
                self.unapplied = Some(holdings);
            }
            () = sleep_until(wake_at) => {}
        }
        Ok(Vec::new())
    }

    /// Whether it waits for no range that another member has yet to release.
    pub fn has_its_share(&self) -> bool {
        !self.awaits_more
    }

    /// Whether it can leave without leaving an acknowledgement unanswered.
    pub fn is_settled(&self) -> bool {
        self.holds.is_settled(Instant::now())
    }

    /// Frees its ranges at once. If that fails, the end of its lease will.
    pub async fn leave(self) {
        let Self { delivery, group, id, .. } = self;
        let request = NativeLeaveRequest { group, member: id };
        if let Err(error) = delivery.forward(&request.group, &request, Route::READ).await {
            tracing::debug!(%error, "a member cannot leave its group");
        }
    }

    fn apply(&mut self, holdings: &Holdings, begin: impl Fn(HeldOffset) -> Offset) -> Vec<Event> {
        let metadata = self.delivery.0.cluster.metadata();
        self.awaits_more = holdings.awaits_more;
        self.holds.reconcile(&holdings.ranges, Instant::now(), |range| metadata.start_of(&self.topic, range), begin)
    }

    fn commit(&self, request: NativeCommitRequest) -> Committing {
        let delivery = self.delivery.clone();
        let request = NativeCommitRequest { group: self.group.clone(), member: self.id, ..request };
        Box::pin(async move {
            let reply = delivery.forward(&request.group, &request, Route::READ).await;
            (request, reply)
        })
    }
}

fn heartbeat(
    delivery: &Delivery,
    group: &str,
    member: MemberId,
    topic: &Arc<Topic>,
    known: &Holdings,
) -> BoxFuture<'static, Result<News>> {
    let request =
        NativeHeartbeatRequest { group: group.to_owned(), member, epoch: known.epoch, version: known.version };
    let delivery = delivery.clone();
    let topic = topic.clone();
    let asked = Instant::now();
    async move {
        let holdings =
            delivery.forward(&request.group, &request, Route { wait: HEARTBEAT_WAIT, ..Route::READ }).await?;
        Ok(News { asked, topic: covering(&delivery, topic, &holdings).await?, holdings })
    }
    .boxed()
}

/// The topic with every range of `holdings`. The coordinator may have heard of new ranges before this node, or of
/// passes, whose removed records the member must not be sent.
async fn covering(delivery: &Delivery, topic: Arc<Topic>, holdings: &Holdings) -> Result<Arc<Topic>> {
    let has_passes = holdings.passes <= delivery.0.cluster.metadata().passes(topic.id);
    if has_passes && holdings.ranges.iter().all(|held| held.range < topic.ranges.made()) {
        return Ok(topic);
    }
    let deleted = || ErrorKind::UnknownTopic.error(format!("topic {} has been deleted", topic.name));
    delivery.0.cluster.refresh().await?.topic_by_id(topic.id).cloned().ok_or_else(deleted)
}
