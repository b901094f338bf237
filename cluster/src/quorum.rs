//! How far each member has the Raft log. Only the leader knows, so it is asked.

use std::{sync::Arc, time::Duration};

use rangelog_peer::messages::control::{QuorumReply, QuorumRequest};
use rangelog_protocol::{FormatLevel, Result};

use crate::context::Context;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn serve(context: &Arc<Context>) {
    context.handle(|context, _, QuorumRequest {}| async move { context.consensus()?.quorum() });
}

pub(crate) async fn describe(context: &Context) -> Result<QuorumReply> {
    context.refresh().await?.require_level(FormatLevel::TWO, "describing the quorum")?;
    let leader = context.route().ok_or_else(|| context.leaderless())?;
    context.peers.call(leader, &QuorumRequest {}, ANSWER_TIMEOUT).await
}
