//! One pass: the task that does a tick's I/O, so that the actor does none.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use rangelog_peer::{NodeId, RangeId, messages::CommitPoints};
use rangelog_protocol::{ErrorKind, Result};
use tracing::Instrument;

use super::{Mailbox, Message, RECONCILE_SPAN, plan::Calls};

pub(super) const MAX_CALLS_AT_ONCE: usize = 16;

/// Asks one primary for the commit points of some of its ranges.
pub(crate) type Probe = Arc<dyn Fn(NodeId, Vec<RangeId>) -> BoxFuture<'static, Result<CommitPoints>> + Send + Sync>;

/// Makes the calls, and mails each result as it arrives, so that a hung primary holds up nobody else's.
pub(super) async fn run(calls: Calls, probe: Probe, timeout: Duration, mailbox: Mailbox) {
    let probing = stream::iter(calls).for_each_concurrent(MAX_CALLS_AT_ONCE, |(primary, ranges)| {
        let answer = tokio::time::timeout(timeout, probe(primary, ranges));
        let mailbox = &mailbox;
        async move {
            let late = |_| Err(ErrorKind::Unavailable.error("the primary did not answer in time"));
            mailbox.mail(Message::Probed(primary, answer.await.unwrap_or_else(late)));
        }
    });
    // A pass only gathers hints, so a bug in it need not take the node down.
    if AssertUnwindSafe(probing).catch_unwind().instrument(tracing::trace_span!(RECONCILE_SPAN)).await.is_err() {
        tracing::error!("a reconcile pass panicked; its ranges wait for the next cycle");
    }
    mailbox.mail(Message::PassEnded);
}
