//! The leader's one queue of proposals. All that waits in it is placed, and then committed as one entry.
//!
//! Each command is placed against the metadata as the commands before it will leave it, so that concurrent proposals
//! do not all choose the same idle node.

use std::{sync::Arc, time::Duration};

use rangelog_peer::messages::control::{
    Command, ProposeReply, ProposeRequest, QuorumRequest, ReadIndexReply, ReadIndexRequest, Refusals, command::Kind,
};
use rangelog_protocol::{ErrorKind, Result};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use crate::{
    Metadata,
    context::{Context, MAX_PROPOSAL_LEN},
    controller::transfer_leadership,
    metadata::command,
    placement,
    raft::not_leading,
};

const MAX_WAITING: usize = 4096;
/// A leader that is cut off would wait for a majority for ever.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);

struct Proposal {
    commands: Vec<Command>,
    reply: oneshot::Sender<Result<ProposeReply>>,
}

/// Answers the calls that only a leader can.
pub(crate) fn serve(context: &Arc<Context>) {
    let (queue, waiting) = mpsc::channel(MAX_WAITING);
    context.runtime.spawn("proposals", drain(context.clone(), waiting));
    context.handle(move |_, _, ProposeRequest { commands }| {
        let (reply, outcome) = oneshot::channel();
        let queued = commands.len() <= MAX_PROPOSAL_LEN && queue.try_send(Proposal { commands, reply }).is_ok();
        async move {
            if !queued {
                return Err(ErrorKind::Overloaded.error("too many changes are waiting at the leader; try again"));
            }
            outcome.await.unwrap_or_else(|_| Err(ErrorKind::OutcomeUnknown.error("the leader is stopping")))
        }
    });
    context.handle(|context, _, ReadIndexRequest {}| async move {
        Ok(ReadIndexReply { index: context.consensus()?.read_index().await? })
    });
    context.handle(|context, _, QuorumRequest {}| async move { context.consensus()?.quorum() });
}

async fn drain(context: Arc<Context>, mut waiting: mpsc::Receiver<Proposal>) {
    while let Some(first) = waiting.recv().await {
        // The tick comes first, so that the other commands are dated by it.
        let mut commands = Vec::from_iter(context.tick(&context.metadata()).map(|tick| command(Kind::Tick(tick))));
        let mut replies = Vec::new();
        let mut next = Some(first);
        while let Some(proposal) = next {
            if !proposal.reply.is_closed() {
                let from = commands.len() as u32;
                commands.extend(proposal.commands);
                replies.push((from..commands.len() as u32, proposal.reply));
            }
            next = (commands.len() < MAX_PROPOSAL_LEN).then(|| waiting.try_recv().ok()).flatten();
        }
        if replies.is_empty() {
            continue;
        }
        let outcome = commit(&context, commands).await;
        for (own, reply) in replies {
            _ = reply.send(outcome.as_ref().map_err(Clone::clone).map(|(index, refused)| ProposeReply {
                index: *index,
                refusal: refused.refusals.iter().find(|refusal| own.contains(&refusal.position)).cloned(),
            }));
        }
    }
}

async fn commit(context: &Context, mut commands: Vec<Command>) -> Result<(u64, Refusals)> {
    if context.leadership.borrow().leader != Some(context.me()) {
        return Err(not_leading());
    }
    let mut projected = Metadata::clone(&context.metadata());
    let now_ms = context.runtime.now_ms();
    let mut rest = commands.iter_mut().peekable();
    while let Some(command) = rest.next() {
        placement::complete(&projected, command, now_ms);
        if rest.peek().is_some() {
            _ = projected.apply(command);
        }
    }
    let consensus = context.consensus()?;
    if let Ok(written) = timeout(COMMIT_TIMEOUT, consensus.write(commands)).await {
        return written;
    }
    // A leader whose disk hangs still sends heartbeats, so nobody else would ever be elected.
    if consensus.disk_wait() > COMMIT_TIMEOUT * 3 / 4 && transfer_leadership(context, consensus).await {
        tracing::warn!("this node's disk is not answering; passing on the lead");
    }
    Err(ErrorKind::OutcomeUnknown.error("the leader could not commit in time"))
}
