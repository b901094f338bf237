//! The last two steps of a seal: copy the tail to a majority, and commit.
//!
//! Invariant: a seal is committed only once as many nodes as a majority have synced all of it. Its tail may never have
//! been acknowledged, but readers will see it from then on, so it must be as safe as the rest.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use rangelog_peer::{
    NodeId, SegmentId,
    messages::{
        CopyOrder, CopyRequest,
        control::{Seal, range_command::Change},
    },
};
use rangelog_protocol::{Error, elastic::PartitionOffsets, majority};
use rangelog_runtime::Sabotage;
use tokio::sync::Semaphore;

use super::{FailedAttempt, Job, StepOutcome, call_while_up, decide::Verdict, tally::tally};
use crate::{Metadata, context::Context, metadata::from_ids};

const COPY_TIMEOUT: Duration = Duration::from_secs(120);
/// A segment that needs more than this copied goes alone.
const LARGE_COPY_BYTES: u64 = 4 << 20;
const MAX_ORDERS: usize = 256;

/// What segments must have in common to share calls and a commit.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    /// Nodes to copy to, best first, until there are enough holders.
    targets: Vec<NodeId>,
    source: Option<NodeId>,
    alone: Option<SegmentId>,
}

pub(super) struct CopyPlan {
    route: Route,
    tails: Vec<Tail>,
}

struct Tail {
    job: Job,
    verdict: Verdict,
    needed: usize,
    failure: Option<String>,
    partition_ends: PartitionOffsets,
}

impl Tail {
    fn is_short(&self) -> bool {
        self.verdict.holders.len() < self.needed
    }
}

pub(super) fn plans(metadata: &Metadata, decided: Vec<(Job, Verdict)>) -> Vec<CopyPlan> {
    let mut spares: Vec<_> = metadata.members().filter(|member| member.alive).collect();
    spares.sort_by_key(|spare| (spare.draining, spare.disk_full, spare.leaving, metadata.load(spare.id).sealed));
    let members = metadata.members().count();

    let mut by_route = BTreeMap::<Route, Vec<Tail>>::new();
    for (job, verdict) in decided {
        let active = &job.active;
        // Only a recovery leaves a cluster with fewer nodes than a majority of a segment's replicas.
        let most = if active.forfeited { spares.len().max(1) } else { members };
        let needed = if verdict.end > active.segment.base { majority(active.replicas.len()).min(most) } else { 0 };
        let mut route = Route::default();
        if verdict.holders.len() < needed {
            let spares = spares.iter().map(|spare| spare.id).filter(|spare| !active.replicas.contains(spare));
            route.targets = verdict.laggards.iter().map(|&(node, _)| node).chain(spares).collect();
            route.source = verdict.sources.first().copied();
            let last_needed = verdict.laggards.get(needed - verdict.holders.len() - 1);
            let bytes = last_needed.map_or(verdict.bytes, |&(_, lacking)| lacking);
            route.alone = (bytes > LARGE_COPY_BYTES).then_some(active.segment.id);
        }
        let tail = Tail { job, verdict, needed, failure: None, partition_ends: PartitionOffsets::default() };
        by_route.entry(route).or_default().push(tail);
    }

    let mut plans = Vec::new();
    for (route, mut tails) in by_route {
        while !route.targets.is_empty() && tails.len() > MAX_ORDERS {
            plans.push(CopyPlan { route: route.clone(), tails: tails.split_off(tails.len() - MAX_ORDERS) });
        }
        plans.push(CopyPlan { route, tails });
    }
    plans
}

pub(super) async fn finish(context: Arc<Context>, large_copies: Arc<Semaphore>, plan: CopyPlan) -> StepOutcome {
    let CopyPlan { route, mut tails } = plan;
    let permit = if route.alone.is_some() { large_copies.acquire().await.ok() } else { None };
    for &target in &route.targets {
        copy_to(&context, target, tails.iter_mut().filter(|tail| tail.is_short()).collect()).await;
    }
    drop(permit);

    let (short, copied): (Vec<Tail>, Vec<Tail>) = tails.into_iter().partition(Tail::is_short);
    let failed_attempt = |tail: &Tail, why| FailedAttempt { segment: tail.job.active.segment, why };
    let lacking = |tail: &Tail| {
        let cause = tail.failure.as_deref().unwrap_or("no other node is alive");
        failed_attempt(tail, format!("its tail must be on {} nodes, but {cause}", tail.needed))
    };
    let mut failed: Vec<FailedAttempt> = short.iter().map(lacking).collect();
    // Segments are committed as their tallies arrive, so a slow tally holds up no other segment.
    let count = copied.len().max(1);
    let tallies = FuturesUnordered::from_iter(copied.into_iter().map(|tail| find_partition_ends(&context, tail)));
    let mut tallied = tallies.ready_chunks(count);
    while let Some(outcomes) = tallied.next().await {
        let mut whole = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok(tail) => whole.push(tail),
                Err(failure) => failed.push(failure),
            }
        }
        if let Err(error) = commit(&context, &whole).await {
            let why = format!("its seal could not be committed: {error}");
            failed.extend(whole.iter().map(|tail| failed_attempt(tail, why.clone())));
        }
    }
    StepOutcome { failed, ..StepOutcome::default() }
}

async fn copy_to(context: &Context, target: NodeId, tails: Vec<&mut Tail>) {
    if tails.is_empty() {
        return;
    }
    if context.runtime.sabotaged(Sabotage::SkipCopy) {
        return tails.into_iter().for_each(|tail| tail.verdict.holders.push(target));
    }
    let order = |tail: &&mut Tail| CopyOrder {
        segment: Some(tail.job.active.segment.into()),
        end: tail.verdict.end.0,
        sources: from_ids(&tail.verdict.sources),
    };
    let request = CopyRequest { orders: tails.iter().map(order).collect() };
    let failures: Vec<Option<Error>> = match call_while_up(context, target, request, COPY_TIMEOUT).await {
        Ok(reply) => reply.outcomes.into_iter().map(|outcome| outcome.failure.map(Error::from)).collect(),
        Err(error) => vec![Some(error); tails.len()],
    };
    let name = context.metadata().name_of(target);
    for (tail, failure) in tails.into_iter().zip(failures) {
        match failure {
            None => tail.verdict.holders.push(target),
            Some(error) => tail.failure = Some(format!("{name} could not copy it: {error}")),
        }
    }
}

async fn find_partition_ends(context: &Context, mut tail: Tail) -> Result<Tail, FailedAttempt> {
    let segment = tail.job.active.segment;
    if tail.job.active.partition_bases.is_some() {
        let unknown =
            |error| FailedAttempt { segment, why: format!("it is not known where its partitions end: {error}") };
        tail.partition_ends = tally(context, segment, &mut tail.verdict).await.map_err(unknown)?;
    }
    Ok(tail)
}

async fn commit(context: &Context, tails: &[Tail]) -> Result<(), Error> {
    let metadata = context.metadata();
    let seal = |Tail { job, verdict, needed, partition_ends, .. }: &Tail| {
        let segment = job.active.segment;
        let &Verdict { end, bytes, max_timestamp, .. } = verdict;
        let holders = from_ids(&verdict.holders);
        assert!(holders.len() >= *needed, "{segment:?} is sealed on {} nodes of {needed}", holders.len());
        let partition_ends = (!partition_ends.is_empty()).then(|| partition_ends.into());
        let seal =
            Seal { end: end.0, bytes, max_timestamp, partition_ends, holders, depose: job.depose, ..Seal::default() };
        metadata.active(segment.range, segment.id)?;
        Some(metadata.range(segment.range)?.command(segment.id, Change::Seal(seal)))
    };
    let seals: Vec<_> = tails.iter().filter_map(seal).collect();
    let segments = seals.len() as u64;
    if segments > 0 {
        context.propose(seals).await?;
        context.runtime.counter("rangelog_failovers_total").increment(segments);
        tracing::info!(segments, "sealed segments that their primaries could not");
    }
    Ok(())
}
