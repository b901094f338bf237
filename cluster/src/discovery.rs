//! Asks the founders which cluster they are in and where its members are, and notices members of another cluster.
//!
//! If the founders have lost their data, a member that still has its own keeps running, and both sides log the
//! conflict. A node stops only if its own directory is plainly that of another cluster.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use rangelog_peer::{
    NodeId, RunId, Seeker,
    messages::control::{Card, Charter, IntroduceReply, IntroduceRequest},
};
use rangelog_protocol::{ClusterId, ErrorKind, NodeLabel, Result, majority};
use tokio::time::sleep;

use crate::{Metadata, context::Context};

const INTRODUCE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a node that has no leader asks the founders where everyone is.
const INTERVAL: Duration = Duration::from_secs(1);
/// A cluster that has not called for this many liveness timeouts, and cannot be asked, is taken to be gone.
const TIMEOUTS_OF_SILENCE: u32 = 5;

/// What each of the other founders' addresses answered.
pub(crate) type Answers = BTreeMap<NodeLabel, Result<IntroduceReply>>;

/// Checks that the founders are of this node's cluster, and asks them for addresses whenever no leader is in reach.
pub(crate) async fn watch_founders(context: &Context, charter: &Charter) -> Result<()> {
    let cluster = ClusterId(charter.cluster);
    let mut confirmed = false;
    let mut reported = None;
    loop {
        if !confirmed || context.leader().is_none() || context.emptied.lock().is_some() {
            let answers = ask_founders(context).await;
            confirmed |= learn_addresses(context, cluster, &answers);
            let view = View { me: &context.card, charter, metadata: &context.metadata(), answers: &answers };
            if let Some((label, theirs)) = view.outvoted(context.config.founders.len()) {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory belongs to cluster {cluster}, but node {label} of --peers belongs to cluster \
                     {theirs}; correct --data-dir or --peers, or use an empty directory to join that cluster"
                )));
            }
            let emptied = view.emptied();
            let before = std::mem::replace(&mut *context.emptied.lock(), emptied.clone());
            if let Some(news) = emptied.filter(|now| Some(now) != before.as_ref()) {
                tracing::warn!("{news}");
            }
        }
        if let Some(seeker) =
            context.peers.sought_by().filter(|it| it.cluster != cluster && Some(it.cluster) != reported)
            && let Some(survivor) = survivor(context, &seeker).await
        {
            reported = Some(seeker.cluster);
            tracing::warn!(
                "{survivor}. This node has since become part of cluster {cluster}, which has none of that data; \
                 that node's log says how to get at it"
            );
        }
        sleep(INTERVAL).await;
    }
}

/// Why an empty node must not help to found a cluster, if it used to be a member of one that still exists.
pub(crate) async fn reason_not_to_found(context: &Context) -> Option<String> {
    let survivor = survivor(context, &context.peers.sought_by()?).await?;
    Some(format!(
        "{survivor}, and this node's data directory is empty. To rejoin, add that node to --peers; if a majority has \
         lost its data, also run `rangelog cluster recover` through it. To found a new cluster instead, stop it"
    ))
}

/// Names the member of another cluster that has looked for a node at this address, unless it has gone since.
async fn survivor(context: &Context, seeker: &Seeker) -> Option<String> {
    let Seeker { cluster, address, at } = seeker;
    let sought = format!("cluster {cluster} has a member at this address");
    if let Some(address) = address
        && let Ok(reply) = introduce(context, address).await
        && cluster_of(&reply) == Some(*cluster)
    {
        let label = reply.card.unwrap_or_default().label;
        return Some(format!("{sought}, says its node {label} at {address:?}, which still has its data"));
    }
    (at.elapsed() < TIMEOUTS_OF_SILENCE * context.config.liveness_timeout)
        .then(|| format!("{sought}, says one of its nodes, which still has its data"))
}

/// The founders' answers, as a member of a cluster sees them.
struct View<'a> {
    me: &'a Card,
    charter: &'a Charter,
    metadata: &'a Metadata,
    answers: &'a Answers,
}

impl View<'_> {
    /// The founders that are in no cluster, or in another.
    fn outsiders(&self) -> impl Iterator<Item = (NodeLabel, &IntroduceReply)> {
        let replies = self.answers.iter().filter_map(|(&label, answer)| Some((label, answer.as_ref().ok()?)));
        replies.filter(|(_, reply)| cluster_of(reply) != Some(ClusterId(self.charter.cluster)))
    }

    /// Whether an outsider is one of our members after a wipe: it has that member's label and address under another id,
    /// and its cluster has no node with this node's label.
    fn was_emptied(&self, reply: &IntroduceReply) -> bool {
        let Some(card) = &reply.card else { return false };
        let mut ours = self.metadata.members().map(Card::from).chain(self.charter.founders.iter().cloned());
        ours.any(|it| it.label == card.label && it.peer_address == card.peer_address && it.node != card.node)
            && reply.members.iter().all(|theirs| theirs.label != self.me.label)
    }

    /// What to tell the operator, if members have come back without their data and have not rejoined.
    fn emptied(&self) -> Option<String> {
        let is_member = |label| self.metadata.member_labelled(label).is_some();
        let emptied = Vec::from_iter(self.outsiders().filter(|&(label, it)| is_member(label) && self.was_emptied(it)));
        let labels = Vec::from_iter(emptied.iter().map(|(label, _)| label.to_string())).join(",");
        let Card { label, peer_address, .. } = self.me;
        let ours = ClusterId(self.charter.cluster);
        let kept = format!(
            "Node {label} keeps its data of cluster {ours}. If too few members are left for a majority, \
             `rangelog cluster recover --lost {labels}` through it serves what they hold"
        );
        emptied.first()?;
        Some(match emptied.iter().find_map(|(_, reply)| cluster_of(reply)) {
            Some(theirs) => format!(
                "node {labels} started with an empty data directory, and founded cluster {theirs} anew. {kept}, which \
                 `rangelog topic export` can then carry over"
            ),
            None => format!(
                "node {labels} has started with an empty data directory, and can rejoin with {label}={peer_address} in \
                 --peers. {kept}"
            ),
        })
    }

    /// A founder of another cluster, if so many are that this node must be the stray. One stray must not stop the
    /// others.
    fn outvoted(&self, founders: usize) -> Option<(NodeLabel, ClusterId)> {
        let strangers = self.outsiders().filter(|(_, reply)| !self.was_emptied(reply));
        let foreign = Vec::from_iter(strangers.filter_map(|(label, reply)| Some((label, cluster_of(reply)?))));
        let namesakes = foreign.iter().filter(|&&(label, _)| self.metadata.member_labelled(label).is_some()).count();
        let out_of_place = match namesakes {
            0 => foreign.len() >= majority(founders).min(self.answers.len()),
            _ => foreign.len() >= majority(founders) && namesakes >= majority(self.metadata.members().count()),
        };
        foreign.first().copied().filter(|_| out_of_place)
    }
}

pub(crate) async fn ask_founders(context: &Context) -> Answers {
    let others = context.config.founders.iter().filter(|(label, _)| label.0 != context.card.label);
    let answers =
        others.map(async |(&label, address): (&NodeLabel, &String)| (label, introduce(context, address).await));
    join_all(answers.collect::<Vec<_>>()).await.into_iter().collect()
}

/// Notes the addresses that nodes of `cluster` gave, and says whether there were any.
pub(crate) fn learn_addresses(context: &Context, cluster: ClusterId, answers: &Answers) -> bool {
    let ours = Vec::from_iter(answers.values().flatten().filter(|reply| cluster_of(reply) == Some(cluster)));
    let metadata = context.metadata();
    for card in ours.iter().flat_map(|reply| reply.members.iter().chain(&reply.card)) {
        if metadata.former_member(NodeId(card.node)).is_none() {
            context.liveness.track(NodeId(card.node), RunId(card.run), &card.peer_address);
        }
    }
    !ours.is_empty()
}

async fn introduce(context: &Context, address: &str) -> Result<IntroduceReply> {
    context.peers.call_address(address, &IntroduceRequest {}, INTRODUCE_TIMEOUT).await
}

fn cluster_of(reply: &IntroduceReply) -> Option<ClusterId> {
    reply.charter.as_ref().map(|charter| ClusterId(charter.cluster))
}
