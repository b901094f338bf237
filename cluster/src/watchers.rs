//! The small loops that every node runs once it has a cluster, whether or not it leads.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rangelog_peer::{
    NodeId, RunId,
    messages::control::{PingReply, PingRequest},
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result};
use tokio::time::sleep;

use crate::{
    context::Context,
    hung_disk,
    metadata::FormerMember,
    raft::{Consensus, Leadership},
    tier::{sharing, uploads},
    witness::Progress,
};

const GAUGE_INTERVAL: Duration = Duration::from_millis(250);
const CAMPAIGNS_PER_TIMEOUT: u32 = 15;
/// A long liveness timeout asks for patience with a silent node, not for slow elections.
const LONGEST_CAMPAIGN_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn start(context: &Arc<Context>, consensus: &Consensus) {
    let runtime = &context.runtime;
    let node = context.clone();
    let raft = consensus.clone();
    runtime.spawn("raft supervisor", async move { node.runtime.fail(raft.supervise(&node.leadership).await) });
    runtime.spawn("election watcher", hasten_elections(context.clone(), consensus.clone()));
    runtime.spawn("member watcher", follow_members(context.clone()));
    runtime.spawn("object store check", sharing::report_foreign_store(context.clone()));
    runtime.spawn("upload janitor", uploads::abandon_ended(context.clone()));
    runtime.spawn("replication gauge", gauge_under_replication(context.clone()));
}

pub(crate) async fn answer_ping(context: Arc<Context>, caller: NodeId, ping: PingRequest) -> Result<PingReply> {
    let metadata = context.metadata();
    if metadata.member(caller).is_some() {
        context.liveness.track(caller, RunId(ping.run), &ping.peer_address);
        context.witness.note(caller, Progress { run: RunId(ping.run), tick: ping.tick });
    }
    let leading_term = context.leading_term();
    // Nodes find the leader by its answers, so a leader whose disk hangs answers until it has passed on the lead.
    if leading_term.is_none() {
        hung_disk::check(&context)?;
    }
    let is_level_two = metadata.format_level() >= FormatLevel::TWO;
    Ok(PingReply {
        disk_full: context.disk_full.load(Ordering::Relaxed),
        leading_term,
        wall_ms: is_level_two.then(|| context.runtime.now_ms()),
        free_bytes: context.free_bytes_of(context.me()).filter(|_| is_level_two),
        used_bytes: context.used_bytes_of(context.me()).filter(|_| is_level_two),
        removed: metadata.former_member(caller).map(|&former| former.into()),
    })
}

/// Keeps the address book current, and notices when this node has been removed.
async fn follow_members(context: Arc<Context>) {
    let mut published = context.published.subscribe();
    let mut statuses = context.liveness.subscribe();
    loop {
        let metadata = published.borrow_and_update().clone();
        metadata.members().for_each(|member| context.liveness.track(member.id, member.run, &member.peer_address));
        context.witness.follow(&metadata, context.me());
        metadata.former_members().for_each(|former| context.liveness.forget(former.id));
        // The leader stops sending to a node that it removes, so the news may come only with a heartbeat.
        let told = statuses.borrow_and_update().values().find_map(|status| status.answer?.removed);
        if let Some(former) = metadata.former_member(context.me()).copied().or(told.map(FormerMember::from)) {
            // The lock is held until the decommission is noted, so that a late registration cannot clear the error.
            let mut registration = context.registration.lock();
            *registration = Err(ErrorKind::Unavailable.error(former.explain()));
            if former.decommissioned {
                context.decommissioned.send_replace(true);
                return tracing::info!("{}", former.explain());
            }
            drop(registration);
            return context.runtime.fail(former.explain());
        }
        tokio::select! {
            biased;
            _ = published.changed() => {}
            _ = statuses.changed() => {}
        }
    }
}

/// Stands for election as soon as the leader is known to be gone, which is sooner than Raft's own timer would.
/// A new cluster has no leader to wait for, so there the lowest founder stands at once.
async fn hasten_elections(context: Arc<Context>, consensus: Consensus) {
    if consensus.group().voters.iter().eq([&context.me()]) {
        consensus.campaign().await;
    }
    let mut leadership = context.leadership.subscribe();
    let mut statuses = context.liveness.subscribe();
    let pause = (context.config.liveness_timeout / CAMPAIGNS_PER_TIMEOUT).min(LONGEST_CAMPAIGN_PAUSE);
    let is_lowest = context.metadata().members().min_by_key(|it| it.label).is_some_and(|it| it.id == context.me());
    let mut announced = None;
    loop {
        let Leadership { term, leader } = *leadership.borrow_and_update();
        if let Some(leader) = leader.filter(|&leader| announced.replace(leader) != Some(leader)) {
            tracing::info!("{} leads the cluster", context.metadata().name_of(leader));
            context.liveness.check(leader);
        }
        let status = leader.and_then(|leader| statuses.borrow_and_update().get(&leader).copied());
        let is_gone = status.is_some_and(|it| it.answer.is_none_or(|answer| answer.leading_term.is_none()));
        if is_gone || (term == 0 && is_lowest) {
            if let Some(leader) = leader.filter(|&leader| context.liveness.is_down(leader)) {
                consensus.forget_lease(leader).await;
            }
            consensus.campaign().await;
            // A new leader may not have heard from its majority when it last answered, so it is asked again.
            leader.into_iter().for_each(|leader| context.liveness.check(leader));
            sleep(context.runtime.jitter(pause)).await;
            continue;
        }
        tokio::select! {
            biased;
            _ = leadership.changed() => {}
            _ = statuses.changed() => {}
        }
    }
}

async fn gauge_under_replication(context: Arc<Context>) {
    let gauge = context.runtime.gauge("rangelog_under_replicated_segments");
    loop {
        // Without a leader nothing is recorded, not even the deaths that cost the cluster its majority.
        gauge.set(context.ailments().await.under_replicated.max(context.leader().is_none().into()) as f64);
        sleep(GAUGE_INTERVAL).await;
    }
}
