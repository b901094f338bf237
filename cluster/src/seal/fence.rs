//! The first step of a seal: one fence per node, and a verdict on each segment as soon as its answers allow one.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, join_all},
    stream::FuturesUnordered,
};
use rangelog_peer::{
    NodeId, SegmentId, SegmentRef,
    messages::{CopyReport, FenceRequest, Health},
};
use tokio::time::{Instant, timeout_at};

use super::{
    FailedAttempt, Job, PATIENCE, StepOutcome, call_while_up,
    decide::{Answer, decide, fence_quorum, salvage},
};
use crate::{Metadata, context::Context};

const FENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// One node's reports, or `None` if it gave none.
type Reports = Option<Arc<BTreeMap<SegmentId, CopyReport>>>;

/// The fences on one set of replicas.
pub(super) struct Fences(Vec<Fence>);

#[derive(Clone)]
struct Fence {
    node: NodeId,
    /// The node was believed alive when the fence was sent.
    expected: bool,
    reports: Shared<BoxFuture<'static, Reports>>,
}

impl Fences {
    /// What has been heard of a segment so far.
    fn answers(&self, segment: SegmentId) -> Vec<Answer> {
        let report = |fence: &Fence| fence.reports.peek()?.as_ref()?.get(&segment).copied();
        self.0.iter().map(|fence| (fence.node, report(fence))).collect()
    }
}

/// Fences the jobs' segments, and groups the jobs by the nodes that they wait for.
pub(super) fn send(context: &Arc<Context>, jobs: &[Job]) -> Vec<(Vec<Job>, Fences)> {
    let mut by_node = BTreeMap::<NodeId, Vec<SegmentRef>>::new();
    let mut by_replicas = BTreeMap::<Vec<NodeId>, Vec<Job>>::new();
    for job in jobs {
        let mut replicas = job.active.replicas.to_vec();
        replicas.iter().for_each(|&node| by_node.entry(node).or_default().push(job.active.segment));
        replicas.sort_unstable();
        by_replicas.entry(replicas).or_default().push(job.clone());
    }
    let metadata = context.metadata();
    let fence = |(node, segments)| {
        let expected = metadata.is_alive(node) && !context.liveness.is_down(node);
        (node, Fence { node, expected, reports: ask(context.clone(), node, segments).boxed().shared() })
    };
    let fences: BTreeMap<NodeId, Fence> = by_node.into_iter().map(fence).collect();
    let of = |replicas: Vec<NodeId>| Fences(replicas.iter().map(|node| fences[node].clone()).collect());
    by_replicas.into_iter().map(|(replicas, jobs)| (jobs, of(replicas))).collect()
}

async fn ask(context: Arc<Context>, node: NodeId, segments: Vec<SegmentRef>) -> Reports {
    let request = FenceRequest { segments: segments.iter().map(|&segment| segment.into()).collect() };
    let reply = call_while_up(&context, node, request, FENCE_TIMEOUT).await.ok()?;
    Some(Arc::new(segments.iter().map(|segment| segment.id).zip(reply.copies).collect()))
}

/// Waits for a fence quorum, and then briefly for the other live replicas: each that has the tail need not copy it.
pub(super) async fn decide_early(jobs: Vec<Job>, fences: Fences) -> StepOutcome {
    let mut pending: FuturesUnordered<_> = fences.0.iter().map(|fence| fence.reports.clone()).collect();
    let mut answered = 0;
    while answered < fence_quorum(fences.0.len()) {
        let Some(reports) = pending.next().await else { break };
        answered += usize::from(reports.is_some());
    }
    let expected = fences.0.iter().filter(|fence| fence.expected).map(|fence| fence.reports.clone());
    _ = timeout_at(Instant::now() + PATIENCE, join_all(expected)).await;

    let mut decided = Vec::new();
    let mut undecided = Vec::new();
    for job in jobs {
        match decide(job.active.segment.base, &fences.answers(job.active.segment.id)) {
            Some(verdict) => decided.push((job, verdict)),
            None => undecided.push(job),
        }
    }
    StepOutcome { undecided: (!undecided.is_empty()).then_some((undecided, fences)), decided, failed: Vec::new() }
}

/// Waits for every replica, for the segments that the first answers did not decide.
pub(super) async fn decide_late(context: Arc<Context>, jobs: Vec<Job>, fences: Fences) -> StepOutcome {
    join_all(fences.0.iter().map(|fence| fence.reports.clone())).await;
    let metadata = context.metadata();
    let mut outcome = StepOutcome::default();
    for job in jobs {
        let segment = job.active.segment;
        let answers = fences.answers(segment.id);
        let living_heard = answers.iter().all(|(node, report)| report.is_some() || !metadata.is_alive(*node));
        let salvaged = || (job.active.forfeited && living_heard).then(|| salvage(segment.base, &answers));
        match decide(segment.base, &answers).or_else(salvaged) {
            Some(verdict) => outcome.decided.push((job, verdict)),
            None => outcome.failed.push(FailedAttempt { segment, why: explain(&metadata, &answers) }),
        }
    }
    outcome
}

fn explain(metadata: &Metadata, answers: &[Answer]) -> String {
    let faults = answers.iter().filter_map(|(node, report)| {
        let fault = match report.map(|report| report.health()) {
            Some(Health::Sound) => return None,
            Some(Health::Doubtful) => "has lost the end of its copy",
            Some(Health::Unknown) => "has a damaged copy",
            None if metadata.member(*node).is_some() => "does not answer",
            None => "is gone, with its disk",
        };
        Some(format!("{} {fault}", metadata.name_of(*node)))
    });
    format!(
        "it needs {} of its {} copies to be sound, but {}; bring the nodes back, or accept the loss with \
         `rangelog cluster recover`",
        fence_quorum(answers.len()),
        answers.len(),
        faults.collect::<Vec<_>>().join(", ")
    )
}
