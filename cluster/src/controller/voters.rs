//! Keeps the Raft group in step with the members: all of them learn, and up to five vote.

use std::{collections::BTreeSet, time::Duration};

use rangelog_peer::NodeId;
use rangelog_protocol::majority;
use tokio::time::{sleep, timeout};

use super::{Controller, POLL_INTERVAL};
use crate::{
    Member, Metadata,
    context::Context,
    metadata::MAX_VOTERS,
    placement::fill,
    raft::{Consensus, GroupChange, RaftGroup},
};

const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let consensus = &controller.consensus;
    let mut published = context.published.subscribe();
    loop {
        let metadata = published.borrow_and_update().clone();
        let Some(change) = plan(&metadata, &consensus.group(), &controller.overdue(&metadata), context.me()) else {
            _ = timeout(POLL_INTERVAL, published.changed()).await;
            continue;
        };
        if let (Ok(Ok(())), GroupChange::SetVoters(voters)) =
            (timeout(CHANGE_TIMEOUT, consensus.change_group(change.clone())).await, change)
        {
            let voters: Vec<String> = voters.into_iter().map(|voter| metadata.name_of(voter)).collect();
            tracing::info!("the voters are now {}", voters.join(", "));
        }
        sleep(POLL_INTERVAL / 4).await;
    }
}

/// The next change that leader `me` should make.
pub(super) fn plan(
    metadata: &Metadata,
    group: &RaftGroup,
    overdue: &BTreeSet<NodeId>,
    me: NodeId,
) -> Option<GroupChange> {
    let members: BTreeSet<NodeId> = metadata.members().map(|member| member.id).collect();
    if !members.is_subset(&group.nodes) {
        return Some(GroupChange::AddLearners(&members - &group.nodes));
    }

    let staying = || metadata.members().filter(|member| !member.leaving);
    let voting = |member: &&Member| group.voters.contains(&member.id);
    let able = |member: &&Member| member.alive && group.caught_up.contains(&member.id);
    let is_present = |member: &&Member| voting(member) && !overdue.contains(&member.id);
    let leader_first = |member: &Member| member.id != me;
    // Present voters come first, then learners that have caught up, then long-dead voters that nobody can replace.
    let mut chosen = Vec::new();
    fill(&mut chosen, MAX_VOTERS, || staying().filter(is_present), &[], leader_first);
    fill(&mut chosen, MAX_VOTERS, || staying().filter(able), &[], leader_first);
    fill(&mut chosen, MAX_VOTERS, || staying().filter(voting), &[], leader_first);
    let voters: BTreeSet<NodeId> = chosen.iter().map(|member| member.id).collect();
    if voters != group.voters || group.changing {
        // A change is committed by the new voters too, and blocks the log until it is.
        if chosen.iter().filter(|member| member.id == me || able(member)).count() < majority(chosen.len()) {
            return None;
        }
        let transferee = transferee(metadata, group, me).filter(|_| !voters.contains(&me));
        let voters = voters.into_iter().chain([me]).collect();
        return Some(transferee.map_or(GroupChange::SetVoters(voters), GroupChange::TransferLeadership))
            .filter(|change| group.changing || *change != GroupChange::SetVoters(group.voters.clone()));
    }
    let gone = &group.nodes - &members;
    (!gone.is_empty()).then_some(GroupChange::RemoveLearners(gone))
}

/// Asks Raft to pass the lead to another voter, and says whether there was one to take it.
pub(crate) async fn transfer_leadership(context: &Context, consensus: &Consensus) -> bool {
    let Some(transferee) = transferee(&context.metadata(), &consensus.group(), context.me()) else { return false };
    _ = consensus.change_group(GroupChange::TransferLeadership(transferee)).await;
    true
}

/// The voter to which leader `me` should pass the lead.
fn transferee(metadata: &Metadata, group: &RaftGroup, me: NodeId) -> Option<NodeId> {
    let ready = group.voters.intersection(&group.caught_up).filter_map(|&voter| metadata.member(voter));
    let willing = ready.filter(|voter| voter.id != me && voter.alive && !voter.draining && !voter.leaving);
    willing.min_by_key(|voter| voter.label).map(|voter| voter.id)
}
