//! Takes a node out of service for as long as its disk does not answer.
//!
//! Such a node can neither store a record nor apply a change to the metadata, although its network works. It refuses
//! heartbeats, so that the cluster treats it as dead: its ranges fail over, and it is given no others.

use std::{sync::atomic::Ordering, time::Duration};

use rangelog_protocol::{ErrorKind, Result};

use crate::{context::Context, controller::transfer_leadership};

/// A disk that takes this long over one sync is hung, and no longer just slow.
const HUNG_AFTER: Duration = Duration::from_secs(5);

/// Judges the disk by how long the store, and Raft's log, have been waiting for it.
pub(crate) async fn judge(context: &Context, store_waited: Duration) {
    let Ok(consensus) = context.consensus() else { return };
    let waited = store_waited.max(consensus.disk_wait());
    let hangs = waited >= HUNG_AFTER.max(context.config.liveness_timeout);
    match (context.disk_hangs.swap(hangs, Ordering::Relaxed), hangs) {
        (false, true) => tracing::error!(?waited, "the disk does not answer; this node counts as dead until it does"),
        (true, false) => tracing::info!("the disk answers again"),
        _ => {}
    }
    if hangs && context.leading_term().is_some() {
        transfer_leadership(context, consensus).await;
    }
}

/// Fails while the disk hangs.
pub(crate) fn check(context: &Context) -> Result<()> {
    if context.disk_hangs.load(Ordering::Relaxed) {
        let why = format!("node {}'s disk does not answer; use another node", context.card.label);
        return Err(ErrorKind::Unavailable.error(why));
    }
    Ok(())
}
