//! The way out after nodes or copies are gone for good. It is the only code that gives up acknowledged data, so it
//! acts only on what an operator has named, and only when told that the loss is accepted.
//!
//! Each step can be repeated, so a recovery that was interrupted is finished by running it again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{
        Abandon, Command, Done, Flag, SurveyReply, SurveyRequest, TakeOverRequest, command::Kind, range_command::Change,
    },
};
use rangelog_protocol::{ErrorKind, NodeLabel, Offset, Result, majority};

use crate::{
    Metadata, Range,
    context::Context,
    metadata::{command, from_ids, unknown_node},
    seal::fence_quorum,
};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(10);
const REFRESH_ATTEMPTS: usize = 10;
/// Puts the survivors' terms beyond any that the lost nodes can have reached.
const TERM_GAP: u64 = 1 << 20;

/// What an operator gives up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// Nodes that will never come back with their data.
    pub lost: Vec<NodeLabel>,
    /// Ranges, by topic and number, that have too few sound copies.
    pub ranges: Vec<(String, u32)>,
    /// Whether to act. Otherwise nothing changes and, if nothing is named, every range in trouble is reported.
    pub accept_loss: bool,
}

/// What a recovery costs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryReport {
    /// The members that remain.
    pub survivors: Vec<NodeLabel>,
    /// The survivors are no majority of the voters, so the latest changes to topics may be gone too.
    pub majority_lost: bool,
    /// The records that may be gone.
    pub losses: Vec<Loss>,
    /// Whether it was carried out.
    pub applied: bool,
}

/// Offsets whose records may be gone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// The topic's name.
    pub topic: String,
    /// The range's number.
    pub range: u32,
    /// The first offset.
    pub from: Offset,
    /// The end. If absent, what the survivors hold from `from` on is kept, and anything after that is gone.
    pub until: Option<Offset>,
}

pub(crate) fn serve(context: &Arc<Context>) {
    context.handle(|context, _, SurveyRequest {}| async move { describe(&context) });
    context.handle(|context, _, TakeOverRequest { lost, term }| async move {
        let consensus = context.consensus()?;
        let abandon = Abandon { log_lost: may_lack_entries(&describe(&context)?, &lost), nodes: lost };
        tracing::warn!("taking over the cluster without a majority, as an operator asked");
        consensus.take_over(term.saturating_add(TERM_GAP), command(Kind::Abandon(abandon))).await?;
        consensus.campaign().await;
        Ok(Done {})
    });
}

fn describe(context: &Context) -> Result<SurveyReply> {
    let members = context.metadata().members().map(Into::into).collect();
    Ok(SurveyReply { members, ..context.consensus()?.survey() })
}

pub(crate) async fn recover(context: &Context, request: Recovery) -> Result<RecoveryReport> {
    context.consensus()?;
    let unnamed = request.lost.is_empty() && request.ranges.is_empty();
    if unnamed && request.accept_loss {
        return Err(ErrorKind::InvalidArgument.error("name the nodes or the ranges whose loss is accepted"));
    }
    let metadata = match context.refresh().await {
        Err(error) if request.lost.is_empty() => return Err(error),
        fresh => fresh.unwrap_or_else(|_| context.metadata()),
    };
    let mut scope = Scope::resolve(&metadata, &request)?;
    if unnamed {
        scope.ranges = metadata.ranges().map(|range| range.id).collect();
    }
    let (best_informed, term) = survey(context, &metadata, &scope.lost).await?;
    let lost = from_ids(&Vec::from_iter(scope.lost.iter().copied()));
    let take_over = best_informed.filter(|(_, best)| !has_majority(best, &lost));

    let mut after = Metadata::clone(&metadata);
    let log_lost = take_over.as_ref().is_some_and(|(_, best)| may_lack_entries(best, &lost));
    let abandon = command(Kind::Abandon(Abandon { nodes: lost.clone(), log_lost }));
    after.apply(&abandon)?;
    let mut survivors: Vec<NodeLabel> = after.members().map(|member| member.label).collect();
    survivors.sort_unstable();
    let majority_lost = take_over.is_some();
    let losses = scope.assess(&after).0;
    let mut report = RecoveryReport { survivors, majority_lost, losses, applied: request.accept_loss };
    if !request.accept_loss {
        return Ok(report);
    }

    match take_over {
        Some((best_informed, _)) => {
            _ = context.peers.call(best_informed, &TakeOverRequest { lost, term }, TAKE_OVER_TIMEOUT).await?
        }
        None => context.propose(vec![abandon]).await?,
    }
    let mut fresh = context.refresh().await;
    for _ in 1..REFRESH_ATTEMPTS {
        if fresh.is_err() {
            fresh = context.refresh().await;
        }
    }
    let unfinished = |error: rangelog_protocol::Error| {
        ErrorKind::OutcomeUnknown.error(format!("the recovery is unfinished; run it again ({error})"))
    };
    let (losses, commands) = scope.assess(&*fresh.map_err(unfinished)?);
    context.propose(commands).await.map_err(unfinished)?;
    // The survivor that took over may have known more than this node did.
    let key = |loss: &Loss| (loss.topic.clone(), loss.range, loss.from);
    let known: BTreeSet<_> = report.losses.iter().map(key).collect();
    report.losses.extend(losses.into_iter().filter(|loss| !known.contains(&key(loss))));
    tracing::warn!(lost = ?request.lost, losses = report.losses.len(), "an operator accepted a loss");
    Ok(report)
}

/// Checks that the lost nodes are silent and that no others are. Returns the survivor with the latest log, if any node
/// is lost, and the highest term among the survivors.
async fn survey(
    context: &Context,
    metadata: &Metadata,
    lost: &BTreeSet<NodeId>,
) -> Result<(Option<(NodeId, SurveyReply)>, u64)> {
    let members: Vec<NodeId> = metadata.members().map(|member| member.id).filter(|_| !lost.is_empty()).collect();
    let asked = members.iter().map(|&node| context.peers.call(node, &SurveyRequest {}, SURVEY_TIMEOUT));
    let mut survivors = BTreeMap::new();
    for (&node, answer) in members.iter().zip(join_all(asked.collect::<Vec<_>>()).await) {
        let name = metadata.name_of(node);
        let why = match (answer, lost.contains(&node)) {
            (Ok(_), true) => format!("{name} still answers, so it is not lost; stop it, or use `cluster decommission`"),
            (Err(_), false) => format!("{name} does not answer; start it, or name it as lost too"),
            (Ok(reply), false) if reply.members.iter().any(|card| metadata.label_of(NodeId(card.node)).is_none()) => {
                format!("{name} knows of members that this node does not; run the recovery through {name}")
            }
            (answer, _) => {
                survivors.extend(answer.map(|reply| (node, reply)));
                continue;
            }
        };
        return Err(ErrorKind::Conflict.error(why));
    }
    let term = survivors.values().map(|reply| reply.term).max().unwrap_or_default();
    Ok((survivors.into_iter().max_by_key(|(_, reply)| reply.last.map(|id| (id.term, id.leader, id.index))), term))
}

/// For each set of voters, its size and how many of it are not survivors.
fn absences(survey: &SurveyReply, lost: &[u64]) -> impl Iterator<Item = (usize, usize)> {
    let is_absent = |node: &&u64| lost.contains(node) || survey.members.iter().all(|card| card.node != **node);
    let sets = survey.membership.iter().flat_map(|membership| &membership.voters);
    sets.map(move |set| (set.nodes.len(), set.nodes.iter().filter(is_absent).count()))
}

fn has_majority(survey: &SurveyReply, lost: &[u64]) -> bool {
    absences(survey, lost).all(|(voters, absent)| voters - absent >= majority(voters))
}

/// Whether the lost nodes could have committed entries by themselves.
fn may_lack_entries(survey: &SurveyReply, lost: &[u64]) -> bool {
    absences(survey, lost).any(|(voters, absent)| absent >= majority(voters))
}

/// The nodes and ranges that an operator has named.
struct Scope {
    lost: BTreeSet<NodeId>,
    ranges: BTreeSet<RangeId>,
}

impl Scope {
    fn resolve(metadata: &Metadata, request: &Recovery) -> Result<Self> {
        let mut scope = Self { lost: BTreeSet::new(), ranges: BTreeSet::new() };
        for &label in &request.lost {
            let former = metadata.former_members().filter(|former| former.label == label).map(|former| former.id);
            let nodes: Vec<NodeId> = former.chain(metadata.member_labelled(label).map(|member| member.id)).collect();
            if nodes.is_empty() {
                return Err(unknown_node(label));
            }
            scope.lost.extend(nodes);
        }
        for (name, number) in &request.ranges {
            // An internal topic's ranges can be stuck too and are named in reports, so its name is accepted here.
            let internal = metadata.internal_topics().find(|topic| topic.name == *name);
            let ranges = &internal.map_or_else(|| metadata.existing(name), Ok)?.ranges;
            let unknown = || format!("topic {name:?} has no range {number}; it has 0 to {}", ranges.made() - 1);
            scope.ranges.insert(ranges.get(*number).ok_or_else(|| ErrorKind::UnknownRange.error(unknown()))?);
        }
        Ok(scope)
    }

    /// What is lost once the lost nodes are no members, and the commands that give it up.
    fn assess(&self, metadata: &Metadata) -> (Vec<Loss>, Vec<Command>) {
        metadata.ranges().flat_map(|range| self.assess_range(metadata, range)).unzip()
    }

    fn assess_range(&self, metadata: &Metadata, range: &Range) -> Vec<(Loss, Command)> {
        let named = self.ranges.contains(&range.id);
        let touched = |nodes: &[NodeId]| named || nodes.iter().any(|node| self.lost.contains(node));
        let topic = metadata.topic_by_id(range.topic).map_or("", |topic| &topic.name);
        let loss = |from: Offset, until| Loss { topic: topic.to_owned(), range: range.number, from, until };

        let sealed = range.sealed.iter().filter(|sealed| metadata.is_lost(sealed));
        let sealed = sealed.filter(|sealed| touched(&sealed.holders) || touched(&sealed.replicas)).map(|sealed| {
            (loss(sealed.segment.base, Some(sealed.end)), range.command(sealed.segment.id, Change::WriteOff(Flag {})))
        });
        let active = range.active.iter().filter(|active| {
            let left = active.replicas.iter().filter(|&&node| metadata.member(node).is_some()).count();
            let too_few = touched(&active.replicas) && left < fence_quorum(active.replicas.len());
            too_few || active.forfeited || named && active.stuck.is_some()
        });
        let active = active.map(|active| {
            (loss(active.segment.base, None), range.command(active.segment.id, Change::Forfeit(Flag {})))
        });
        sealed.chain(active).collect()
    }
}
