//! The one request by which a member joins, stays, learns what it holds, and leaves.

use std::time::Duration;

use rangelog_peer::messages::{
    ClassicVerdict as Verdict, ConsumerHeartbeatRequest, MemberHeartbeat, MemberHeartbeatReply, PartitionList,
};
use rangelog_protocol::group::Liveness;
use tokio::time::Instant;

use super::{Profile, Reconciler, World};
use crate::assignment::{AWAY_EPOCH, JOINING_EPOCH, LEAVING_EPOCH, Partitions, by_topic, each_of};

/// How often a member that awaits partitions asks for them. Nobody reads them between their release and its next
/// heartbeat.
const AWAITING_INTERVAL: Duration = Duration::from_millis(250);

impl Reconciler {
    /// Every answer has the whole assignment, since the one before it may have been lost.
    pub fn heartbeat(
        &mut self,
        now: Instant,
        request: &ConsumerHeartbeatRequest,
        liveness: Liveness,
        world: &mut impl World,
    ) -> Result<MemberHeartbeatReply, Verdict> {
        let heartbeat = request.heartbeat.as_ref().ok_or(Verdict::UnknownMember)?;
        let id = &heartbeat.member;
        let owns = request.owned.as_ref().map(|owned| Partitions::from_iter(each_of(&owned.topics)));
        match heartbeat.epoch {
            JOINING_EPOCH => self.join(now, heartbeat, request, world)?,
            epoch @ (LEAVING_EPOCH | AWAY_EPOCH) => {
                self.leave(now, id, request.instance.as_deref(), epoch == AWAY_EPOCH)?;
                return Ok(MemberHeartbeatReply { epoch, ..Default::default() });
            }
            epoch => {
                let member = self.member_as(id, request.instance.as_deref())?;
                let has_missed_an_answer = (member.previous_epoch..member.epoch).contains(&epoch)
                    && owns.iter().flatten().all(|partition| member.holds_since(partition).is_some());
                if member.is_away || member.is_classic() || epoch != member.epoch && !has_missed_an_answer {
                    return Err(Verdict::FencedEpoch);
                }
                let profile = member.profile.clone().updated(heartbeat, request);
                self.admit(now, id, Some(id), profile, world)?;
            }
        }
        self.reconcile(now, id, heartbeat.epoch, owns.as_ref(), world);

        let member = self.members.get_mut(id).expect("the id has been checked");
        member.session_timeout = Some(liveness.session_timeout);
        let interval = liveness.heartbeat_interval;
        let is_awaiting = member.awaited().next().is_some();
        Ok(MemberHeartbeatReply {
            verdict: Verdict::Accepted.into(),
            epoch: member.epoch,
            interval_ms: if is_awaiting { interval.min(AWAITING_INTERVAL) } else { interval }.as_millis() as u32,
            assignment: Some(PartitionList { topics: by_topic(member.assigned.keys().copied()) }),
        })
    }

    fn join(
        &mut self,
        now: Instant,
        heartbeat: &MemberHeartbeat,
        request: &ConsumerHeartbeatRequest,
        world: &mut impl World,
    ) -> Result<(), Verdict> {
        let id = &heartbeat.member;
        let earlier = self.earlier_id(id, request.instance.as_ref());
        // A classic member never says that it is away, so it is simply replaced.
        let is_running = |earlier: &String| !self.members[earlier].is_away && !self.members[earlier].is_classic();
        if earlier.as_ref().is_some_and(|earlier| earlier != id && is_running(earlier)) {
            return Err(Verdict::UnreleasedInstance);
        }
        self.admit(now, id, earlier.as_deref(), Profile::default().updated(heartbeat, request), world)?;
        self.members.entry(id.clone()).and_modify(|member| member.due_by = None);
        Ok(())
    }

    fn leave(&mut self, now: Instant, id: &str, instance: Option<&str>, will_return: bool) -> Result<(), Verdict> {
        self.member_as(id, instance)?;
        let mut member = self.remove(id);
        // franz-go does not repeat its instance id here, so the one that it joined with counts.
        if will_return && member.profile.instance.is_some() {
            member.revoking.clear();
            member.assigned.retain(|partition, _| member.target.contains(partition));
            (member.is_away, member.last_heard, member.due_by) = (true, now, None);
            self.insert(id, member);
        } else {
            self.change = Some(format!("{id:?} left"));
        }
        Ok(())
    }
}
