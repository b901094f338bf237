//! How a node finds its cluster, and how each run registers with it (R1).
//!
//! Invariant: a node takes part in Raft only under a charter that it has stored, and it stores only one. Only the
//! lowest of the founders writes a charter, and only when every other founder says that it has none, and no
//! member of a cluster is looking for a node that used to be here.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use rangelog_protocol::{
    ClusterId, ErrorKind, NodeId, NodeLabel, Result, RunId, majority,
    peer::control::{Card, Charter, IntroduceReply, IntroduceRequest, command::Kind},
};
use rangelog_runtime::Backoff;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Identity, Metadata, context::Context, coordinator, metadata::command, raft::Consensus, watchers};

const INTRODUCE_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));
/// How often a node that has no leader asks the founders where everyone is.
const LOOKOUT_INTERVAL: Duration = Duration::from_secs(1);

/// How long a founder listens for heartbeats that are meant for its former self. By default, several fit.
pub(crate) const LISTEN: Duration = Duration::from_millis(300);

/// What each of the other founders' addresses answered.
type Answers = BTreeMap<NodeLabel, Result<IntroduceReply>>;

/// Resumes the node's cluster if it has one. Finding one, and registering, go on in the background.
pub(crate) async fn start(context: &Arc<Context>, identity: Identity) -> Result<()> {
    let known = Arc::new(Mutex::new(identity.charter.clone()));
    if let Some(charter) = &identity.charter {
        enter(context, charter).await?;
    }
    let shown = known.clone();
    context.handle(move |context, _, IntroduceRequest {}| {
        let members = context.metadata().members().map(Card::from).collect();
        std::future::ready(Ok(IntroduceReply {
            card: Some(context.card.clone()),
            charter: shown.lock().clone(),
            members,
        }))
    });
    let context = context.clone();
    context.runtime.clone().spawn("admission", async move {
        let admitted = async {
            let cluster = match &identity.charter {
                Some(charter) => charter.cluster,
                None => settle(&context, identity, &known).await?,
            };
            tokio::try_join!(biased; register(&context), look_out(&context, ClusterId(cluster)))
        };
        if let Err(error) = admitted.await {
            context.runtime.fail(error.message());
            context.set_standing(Err(ErrorKind::Unavailable.error(error.message())));
        }
    });
    Ok(())
}

/// Founds a cluster or finds one, and ties the data directory to it.
async fn settle(context: &Arc<Context>, identity: Identity, known: &Mutex<Option<Charter>>) -> Result<u64> {
    let (mut retry, began) = (RETRY, Instant::now());
    let (charter, answers) = loop {
        let answers = ask_founders(context).await;
        match choose(&context.card, &context.config.founders, &answers, context.runtime.random()) {
            Ok(charter) if answers.values().flatten().any(|reply| reply.charter.is_some()) => break (charter, answers),
            Ok(_) if began.elapsed() < LISTEN => {
                sleep_until(began + LISTEN).await;
                continue;
            }
            Ok(charter) => match context.peers.sought_by() {
                Some((cluster, at)) if at.elapsed() < 5 * context.config.liveness_timeout => wait_because(
                    context,
                    &format!(
                        "cluster {cluster} has a member at this address; to rejoin, name its other nodes in --peers"
                    ),
                ),
                _ => break (charter, answers),
            },
            Err(reason) => wait_because(context, &reason),
        }
        retry.wait().await;
    };
    Consensus::create(&context.runtime).await?;
    Identity { charter: Some(charter.clone()), ..identity }.save(&context.runtime).await?;
    tracing::info!(cluster = %ClusterId(charter.cluster), "this node now belongs to a cluster");
    meet(context, ClusterId(charter.cluster), &answers);
    enter(context, &charter).await?;
    Ok(known.lock().insert(charter).cluster)
}

async fn enter(context: &Arc<Context>, charter: &Charter) -> Result<()> {
    let Context { runtime, peers, config, published, .. } = &**context;
    peers.set_cluster(ClusterId(charter.cluster));
    let consensus = Consensus::start(runtime, peers, config, charter, published.clone()).await?;
    let consensus = context.consensus.get_or_init(|| consensus);
    watchers::start(context, consensus);
    coordinator::start(context, consensus);
    Ok(())
}

/// The charter that an empty node should adopt, or what it is waiting for.
fn choose(
    me: &Card,
    founders: &BTreeMap<NodeLabel, String>,
    answers: &Answers,
    random: u64,
) -> Result<Charter, String> {
    let charters: Vec<&Charter> = answers.values().flatten().filter_map(|reply| reply.charter.as_ref()).collect();
    let support = |charter: &Charter| charters.iter().filter(|other| other.cluster == charter.cluster).count();
    if let Some(&best) = charters.iter().max_by_key(|charter| support(charter)) {
        if 2 * support(best) > charters.len() {
            return Ok(best.clone());
        }
        return Err("the nodes in --peers belong to different clusters; check their --data-dir".to_owned());
    }
    let mut cards = vec![me.clone()];
    for (label, answer) in answers {
        let address = &founders[label];
        match answer.as_ref().map(|reply| reply.card.clone().unwrap_or_default()) {
            Ok(card) if card.label == label.0 => cards.push(card),
            Ok(card) => return Err(format!("{address:?} is node {}, not node {label}; correct --peers", card.label)),
            Err(error) => {
                return Err(format!(
                    "node {label} of --peers must be started too ({error}); or, if the cluster exists already, name one of \
                 its running nodes in --peers"
                ));
            }
        }
    }
    match founders.keys().next() {
        Some(lowest) if lowest.0 != me.label => Err(format!("node {lowest} has yet to found the cluster")),
        _ => Ok(Charter { cluster: random, founders: cards }),
    }
}

/// Makes this run known, as a member or in the place of a dead one of the same label.
async fn register(context: &Context) -> Result<()> {
    let mut retry = RETRY;
    loop {
        match context.propose(vec![command(Kind::Register(context.card.clone()))]).await {
            Ok(()) => break,
            Err(error) if error.kind() == ErrorKind::InvalidArgument => return Err(error),
            Err(error) => wait_because(context, error.message()),
        }
        retry.wait().await;
    }
    tracing::info!(run = %context.run(), "this node has registered with the cluster");
    context.set_standing(Ok(()));
    Ok(())
}

/// Checks that the founders are of this node's cluster, and asks them for addresses whenever no leader is in reach.
async fn look_out(context: &Context, cluster: ClusterId) -> Result<()> {
    let mut confirmed = false;
    loop {
        if !confirmed || context.leader().is_none() {
            let answers = ask_founders(context).await;
            confirmed |= meet(context, cluster, &answers);
            if let Some((label, theirs)) = outvoted(&context.metadata(), context.config.founders.len(), &answers) {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory belongs to cluster {cluster}, but node {label} of --peers belongs to cluster \
                     {theirs}; correct --data-dir or --peers, or use an empty directory to join that cluster"
                )));
            }
        }
        sleep(LOOKOUT_INTERVAL).await;
    }
}

/// A founder of another cluster, if it is this node that is out of place. One stray node must not stop the others.
fn outvoted(ours: &Metadata, founders: usize, answers: &Answers) -> Option<(NodeLabel, ClusterId)> {
    let cluster_of = |answer: &Result<IntroduceReply>| Some(ClusterId(answer.as_ref().ok()?.charter.as_ref()?.cluster));
    let clusters = answers.iter().filter_map(|(&label, answer)| Some((label, cluster_of(answer)?)));
    let foreign: Vec<_> = clusters.filter(|&(_, theirs)| Some(theirs) != ours.cluster_id()).collect();
    let namesakes = foreign.iter().filter(|&&(label, _)| ours.member_labelled(label).is_some()).count();
    let out_of_place = match namesakes {
        0 => foreign.len() >= majority(founders).min(answers.len()),
        _ => foreign.len() >= majority(founders) && namesakes >= majority(ours.members().count()),
    };
    foreign.first().copied().filter(|_| out_of_place)
}

async fn ask_founders(context: &Context) -> Answers {
    let others = context.config.founders.iter().filter(|(label, _)| label.0 != context.card.label);
    let answers = others.map(async |(&label, address): (&NodeLabel, &String)| {
        (label, context.peers.call_address(address, &IntroduceRequest {}, INTRODUCE_TIMEOUT).await)
    });
    join_all(answers.collect::<Vec<_>>()).await.into_iter().collect()
}

/// Notes the addresses that nodes of `cluster` gave, and says whether there were any.
fn meet(context: &Context, cluster: ClusterId, answers: &Answers) -> bool {
    let is_ours = |reply: &&IntroduceReply| reply.charter.as_ref().is_some_and(|charter| charter.cluster == cluster.0);
    let (ours, metadata) = (answers.values().flatten().filter(is_ours).collect::<Vec<_>>(), context.metadata());
    for card in ours.iter().flat_map(|reply| reply.members.iter().chain(&reply.card)) {
        if metadata.former_member(NodeId(card.node)).is_none() {
            context.liveness.meet(NodeId(card.node), RunId(card.run), &card.peer_address);
        }
    }
    !ours.is_empty()
}

fn wait_because(context: &Context, reason: &str) {
    let standing = Err(ErrorKind::Unavailable.error(format!("node {} is waiting: {reason}", context.card.label)));
    if context.set_standing(standing) {
        tracing::info!(reason, "waiting to take part in the cluster");
    }
}
