//! The full seal: fence, copy, commit. It ends a segment whose primary cannot.
//!
//! Every step is safe to repeat, to abandon, and to run on two nodes at once, because only the first commit counts.
//! Segments share a call only while they need the same thing, so one that is stuck never delays another.

mod copy;
mod decide;
mod fence;
mod tally;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

pub(crate) use decide::fence_quorum;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rangelog_peer::{NodeId, SegmentRef, messages::Call};
use rangelog_protocol::{ErrorKind, Result};
use tokio::{sync::Semaphore, time::sleep};

use self::{decide::Verdict, fence::Fences};
use crate::{ActiveSegment, context::Context};

/// The most segments in one fence.
const MAX_FENCE_LEN: usize = 16_384;
/// How long a replica that is slow, or believed dead, is waited for.
const PATIENCE: Duration = Duration::from_millis(200);
const MAX_LARGE_COPIES: usize = 8;

/// A segment to seal.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub active: ActiveSegment,
    /// Its primary looks alive but has failed at its job, so the next segment should have another.
    pub depose: bool,
}

/// An attempt that did not end in a commit. The next one starts again with a fence.
#[derive(Clone, Debug)]
pub(crate) struct FailedAttempt {
    pub segment: SegmentRef,
    pub why: String,
}

/// What one step made of its jobs.
#[derive(Default)]
struct StepOutcome {
    /// Jobs that must wait for the replicas that have not answered yet.
    undecided: Option<(Vec<Job>, Fences)>,
    decided: Vec<(Job, Verdict)>,
    failed: Vec<FailedAttempt>,
}

/// The attempts in progress. Dropping it abandons them.
pub(crate) struct Driver {
    context: Arc<Context>,
    large_copies: Arc<Semaphore>,
    steps: FuturesUnordered<BoxFuture<'static, StepOutcome>>,
}

impl Driver {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, large_copies: Arc::new(Semaphore::new(MAX_LARGE_COPIES)), steps: FuturesUnordered::new() }
    }

    /// Starts one attempt at each job.
    pub fn start(&mut self, jobs: &[Job]) {
        for jobs in jobs.chunks(MAX_FENCE_LEN) {
            for (jobs, fences) in fence::send(&self.context, jobs) {
                self.steps.push(fence::decide_early(jobs, fences).boxed());
            }
        }
    }

    /// Drives the attempts until some fail. Those that succeed show in the metadata. Cancelling this loses nothing.
    pub async fn failed_attempts(&mut self) -> Vec<FailedAttempt> {
        while let Some(StepOutcome { undecided, decided, failed }) = self.steps.next().await {
            if let Some((jobs, fences)) = undecided {
                self.steps.push(fence::decide_late(self.context.clone(), jobs, fences).boxed());
            }
            for plan in copy::plans(&self.context.metadata(), decided) {
                self.steps.push(copy::finish(self.context.clone(), self.large_copies.clone(), plan).boxed());
            }
            if !failed.is_empty() {
                return failed;
            }
        }
        std::future::pending().await
    }
}

/// Calls a node, but does not wait out `timeout` for one that is down.
async fn call_while_up<C: Call>(context: &Context, node: NodeId, request: C, timeout: Duration) -> Result<C::Reply> {
    let down = sleep(PATIENCE).then(|()| context.liveness.down(node));
    tokio::select! {
        biased;
        reply = context.peers.call(node, &request, timeout) => reply,
        () = down => Err(ErrorKind::OutcomeUnknown.error("it is down")),
    }
}
