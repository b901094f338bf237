//! How a node finds its cluster, and how each run registers with it (R1).
//!
//! Invariant: a node takes part in Raft only under a charter (the cluster's id and its founders) that it has stored,
//! and it stores only one. Only the founder with the lowest label writes a charter, and only when every other founder
//! says that it has none, and no member of a cluster is looking for a node that used to be at this address.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangelog_peer::messages::control::{Card, Charter, IntroduceReply, IntroduceRequest, command::Kind};
use rangelog_protocol::{ClusterId, ErrorKind, Result};
use rangelog_runtime::Backoff;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    ClusterConfig, Identity,
    context::Context,
    controller,
    discovery::{self, Answers},
    metadata::command,
    raft::{self, Consensus},
    watchers,
};

const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));

/// How long a founder listens for heartbeats to a member that used to be at its address. By default, several fit.
pub(crate) const LISTEN: Duration = Duration::from_millis(300);
/// How long a node that starts waits for a member that neither answers nor refuses.
const PROBATION: Duration = Duration::from_millis(500);

/// Resumes the node's cluster if it has one. Finding one, and registering, go on in the background.
pub(crate) async fn start(context: &Arc<Context>, identity: Identity) -> Result<()> {
    let known = Arc::new(Mutex::new(identity.charter.clone()));
    if let Some(charter) = &identity.charter {
        enter(context, charter).await?;
    }
    context.runtime.spawn("probation", serve_probation(context.clone()));
    let shown = known.clone();
    context.handle(move |context, _, IntroduceRequest {}| {
        let members = context.metadata().members().map(Card::from).collect();
        let charter = shown.lock().clone();
        std::future::ready(Ok(IntroduceReply { card: Some(context.card.clone()), charter, members }))
    });
    let context = context.clone();
    context.runtime.clone().spawn("bootstrap", async move {
        let admitted = async {
            let charter = match &identity.charter {
                Some(charter) => charter.clone(),
                None => settle(&context, identity, &known).await?,
            };
            tokio::try_join!(biased; register(&context), discovery::watch_founders(&context, &charter))
        };
        if let Err(error) = admitted.await {
            context.runtime.fail(error.message());
            context.set_registration(Err(ErrorKind::Unavailable.error(error.message())));
        }
    });
    Ok(())
}

/// Keeps the node out until every other member has testified, or is down. A member that was away when an old copy was
/// made cannot expose that copy, and must not rely on it before the members that can have been heard.
async fn serve_probation(context: Arc<Context>) {
    let others = Vec::from_iter(context.metadata().members().map(|member| member.id).filter(|&id| id != context.me()));
    let mut statuses = context.liveness.subscribe();
    _ = timeout(PROBATION, statuses.wait_for(|it| others.iter().all(|node| it.contains_key(node)))).await;
    context.witness.end_probation();
}

/// Founds a cluster or finds one, and ties the data directory to it.
async fn settle(context: &Arc<Context>, identity: Identity, known: &Mutex<Option<Charter>>) -> Result<Charter> {
    let mut retry = RETRY;
    let began = Instant::now();
    let (charter, answers) = loop {
        let answers = discovery::ask_founders(context).await;
        match choose(&context.card, &context.config, &answers, context.runtime.random()) {
            Ok(charter) if answers.values().flatten().any(|reply| reply.charter.is_some()) => break (charter, answers),
            Ok(_) if began.elapsed() < LISTEN => {
                sleep_until(began + LISTEN).await;
                continue;
            }
            chosen => match (discovery::reason_not_to_found(context).await, chosen) {
                (Some(reason), _) | (None, Err(reason)) => wait_because(context, &reason),
                (None, Ok(charter)) => break (charter, answers),
            },
        }
        retry.wait().await;
    };
    raft::create(&context.runtime).await?;
    Identity { charter: Some(charter.clone()), ..identity }.save(&context.runtime).await?;
    tracing::info!(cluster = %ClusterId(charter.cluster), "this node now belongs to a cluster");
    discovery::learn_addresses(context, ClusterId(charter.cluster), &answers);
    enter(context, &charter).await?;
    Ok(known.lock().insert(charter).clone())
}

async fn enter(context: &Arc<Context>, charter: &Charter) -> Result<()> {
    let Context { runtime, peers, config, published, .. } = &**context;
    peers.set_cluster(ClusterId(charter.cluster));
    let consensus = Consensus::start(runtime, peers, config, charter, published.clone()).await?;
    assert!(context.consensus.get().is_none(), "this run entered a second cluster, {}", ClusterId(charter.cluster));
    let consensus = context.consensus.get_or_init(|| consensus);
    watchers::start(context, consensus);
    controller::start(context, consensus);
    Ok(())
}

/// The charter that an empty node should adopt, or what it is waiting for.
fn choose(me: &Card, config: &ClusterConfig, answers: &Answers, random: u64) -> Result<Charter, String> {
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
        let address = &config.founders[label];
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
    match config.founders.keys().next() {
        Some(lowest) if lowest.0 != me.label => Err(format!("node {lowest} has yet to found the cluster")),
        _ => Ok(Charter { cluster: random, founders: cards }),
    }
}

/// Registers this run. A new node becomes a member, and replaces any dead member that has the same label.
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
    context.set_registration(Ok(()));
    Ok(())
}

fn wait_because(context: &Context, reason: &str) {
    let registration = Err(ErrorKind::Unavailable.error(format!("node {} is waiting: {reason}", context.card.label)));
    if context.set_registration(registration) {
        tracing::info!(reason, "waiting to take part in the cluster");
    }
}
