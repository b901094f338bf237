//! What every part of a node's control plane shares, and how any of them reaches the leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use rangelog_peer::{
    NodeId, Peers, RunId,
    messages::{
        Call,
        control::{Card, Command, NodeTime, ProposeRequest, ReadIndexRequest, Tick},
    },
};
use rangelog_protocol::{Error, ErrorKind, FormatLevel, Result, majority};
use rangelog_runtime::{Backoff, Runtime, Sabotage};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Ailments, ClusterConfig, Identity, Metadata,
    ailments::AilmentCounter,
    liveness::Liveness,
    metadata::{level_of, to_settings},
    raft::{Consensus, Leadership},
    witness::Witness,
};

/// The most commands that one proposal may carry.
pub(crate) const MAX_PROPOSAL_LEN: usize = 4096;
/// How long a proposal may take while there is a leader.
const PROPOSE_TIMEOUT: Duration = Duration::from_secs(15);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a call to a leader that has been replaced is given up.
const REROUTE_INTERVAL: Duration = Duration::from_millis(50);
const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));

pub(crate) struct Context {
    pub runtime: Runtime,
    pub peers: Peers,
    pub config: ClusterConfig,
    pub card: Card,
    pub liveness: Arc<Liveness>,
    pub witness: Arc<Witness>,
    pub published: watch::Sender<Arc<Metadata>>,
    pub leadership: watch::Sender<Leadership>,
    /// Set once the node has found its cluster.
    pub consensus: OnceLock<Consensus>,
    /// `Ok` while this run is a registered member, and otherwise why it is not.
    pub registration: Mutex<Result<()>>,
    /// The warning for the operator, while members have come back without their data and have not rejoined.
    pub emptied: Mutex<Option<String>>,
    pub decommissioned: watch::Sender<bool>,
    pub disk_full: AtomicBool,
    pub disk_hangs: AtomicBool,
    pub free_bytes: Mutex<Option<u64>>,
    pub used_bytes: Mutex<Option<u64>>,
    /// The tickets of the uploads that this run is working on.
    pub upload_tickets: Mutex<BTreeSet<u64>>,
    /// The runs of other nodes that have been shown to have this node's object store. It is held during a check.
    pub store_sharers: tokio::sync::Mutex<BTreeMap<NodeId, (RunId, String)>>,
    ailments: tokio::sync::Mutex<AilmentCounter>,
}

impl Context {
    pub fn new(runtime: &Runtime, peers: &Peers, identity: &Identity, config: ClusterConfig) -> Arc<Self> {
        let card = Card {
            node: identity.node.0,
            label: runtime.label().0,
            run: identity.run.0,
            rack: config.rack.clone(),
            peer_address: config.peer_address.clone(),
            client_address: config.client_address.clone(),
            kafka_addresses: to_settings(&config.kafka_addresses),
            format: runtime.max_format_level().0,
        };
        peers.advertise(&card.peer_address);
        Arc::new(Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            liveness: Liveness::start(runtime, peers, &card, identity.witness.clone(), config.liveness_timeout),
            witness: identity.witness.clone(),
            registration: Mutex::new(Err(ErrorKind::Unavailable.error(format!("node {} is starting", card.label)))),
            config,
            card,
            published: watch::Sender::default(),
            leadership: watch::Sender::default(),
            consensus: OnceLock::new(),
            emptied: Mutex::default(),
            decommissioned: watch::Sender::new(false),
            disk_full: AtomicBool::new(false),
            disk_hangs: AtomicBool::new(false),
            free_bytes: Mutex::default(),
            used_bytes: Mutex::default(),
            upload_tickets: Mutex::default(),
            store_sharers: Default::default(),
            ailments: Default::default(),
        })
    }

    pub fn me(&self) -> NodeId {
        NodeId(self.card.node)
    }

    pub fn run(&self) -> RunId {
        RunId(self.card.run)
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.published.borrow().clone()
    }

    pub async fn ailments(&self) -> Ailments {
        // The metadata is taken under the lock, so that the counter never has to go back.
        let mut counter = self.ailments.lock().await;
        counter.count(self.metadata()).await
    }

    pub fn free_bytes_of(&self, node: NodeId) -> Option<u64> {
        if node == self.me() { *self.free_bytes.lock() } else { self.liveness.free_bytes_of(node) }
    }

    pub fn used_bytes_of(&self, node: NodeId) -> Option<u64> {
        if node == self.me() { *self.used_bytes.lock() } else { self.liveness.used_bytes_of(node) }
    }

    pub fn consensus(&self) -> Result<&Consensus> {
        self.consensus.get().ok_or_else(|| self.registration.lock().clone().err().unwrap_or_else(|| self.leaderless()))
    }

    /// Returns whether it changed. A decommissioned node keeps its error, even if its registration is answered later.
    pub fn set_registration(&self, new: Result<()>) -> bool {
        let mut registration = self.registration.lock();
        !*self.decommissioned.borrow() && std::mem::replace(&mut *registration, new.clone()) != new
    }

    pub fn leading_term(&self) -> Option<u64> {
        self.consensus.get()?.leading_term()
    }

    /// The leader, if this node is in touch with one that has a majority behind it.
    pub fn leader(&self) -> Option<NodeId> {
        let mine = self.leading_term().map(|term| (term, self.me()));
        mine.max(self.liveness.claimed_leader()).map(|(_, leader)| leader)
    }

    /// The best guess at the leader, from Raft or else from heartbeats. Raft hears of an election sooner, but tells
    /// only the nodes that are already in its group.
    pub fn presumed_leader(&self) -> Option<NodeId> {
        let Leadership { term, leader } = *self.leadership.borrow();
        let elected = leader.filter(|&leader| !self.liveness.is_down(leader)).map(|leader| (term, leader));
        elected.max(self.liveness.claimed_leader()).map(|(_, leader)| leader)
    }

    /// The error that says why this node has no leader.
    pub fn leaderless(&self) -> Error {
        if let Some(emptied) = &*self.emptied.lock() {
            return ErrorKind::Unavailable.error(format!("node {} has no leader: {emptied}", self.card.label));
        }
        let metadata = self.metadata();
        let label = self.card.label;
        let mut voters: Vec<_> = metadata.members().filter(|member| metadata.is_voter(member.id)).collect();
        voters.sort_by_key(|voter| voter.label);
        let down = voters.iter().filter(|voter| self.liveness.is_down(voter.id));
        let down: Vec<String> = down.map(|voter| voter.label.to_string()).collect();
        ErrorKind::Unavailable.error(if !down.is_empty() && voters.len() - down.len() < majority(voters.len()) {
            format!(
                "node {label} is cut off from a majority of the cluster (no answer from node {}); use another node, \
                 or bring those back; if they are gone for good, see `rangelog cluster recover`",
                down.join(", ")
            )
        } else {
            format!("node {label} is not in touch with a leader; try again once one has been elected")
        })
    }

    /// Commits `commands`, in several entries if need be, and waits until they are applied here.
    /// They are sent again whenever their outcome is unknown, so each must be safe to repeat.
    pub async fn propose(&self, commands: Vec<Command>) -> Result<()> {
        self.consensus()?;
        let level = commands.iter().map(level_of).max().unwrap_or_default();
        if level > self.metadata().format_level() {
            self.refresh().await?.require_level(level, "this change")?;
        }
        let mut commands = commands.into_iter().peekable();
        while commands.peek().is_some() {
            self.commit(&ProposeRequest { commands: commands.by_ref().take(MAX_PROPOSAL_LEN).collect() }).await?;
        }
        Ok(())
    }

    /// What this node knows of the time now, if the cluster is at a level that has a clock.
    pub fn tick(&self, metadata: &Metadata) -> Option<Tick> {
        if metadata.format_level() < FormatLevel::TWO {
            return None;
        }
        let own_ms = self.runtime.now_ms();
        let uptime_ms = match self.runtime.sabotaged(Sabotage::TrustOwnClock) {
            true => own_ms as u64,
            false => self.runtime.uptime().as_millis() as u64,
        };
        let walls = self.liveness.wall_clocks().into_iter().chain([(self.me(), own_ms)]);
        let walls = walls.filter(|&(node, _)| metadata.member(node).is_some());
        Some(Tick {
            node: self.card.node,
            run: self.card.run,
            uptime_ms,
            walls: walls.map(|(node, ms)| NodeTime { node: node.0, ms }).collect(),
        })
    }

    /// Commits an entry that holds nothing but the leader's tick.
    pub async fn commit_tick(&self) -> Result<()> {
        self.commit(&ProposeRequest::default()).await
    }

    async fn commit(&self, request: &ProposeRequest) -> Result<()> {
        let started = Instant::now();
        let mut retry = RETRY;
        let mut in_doubt = false;
        let deadline = started + PROPOSE_TIMEOUT;
        loop {
            let error = match self.ask_leader(request, deadline).await {
                Ok(reply) => match reply.refusal.map(|why| ErrorKind::from_name(&why.kind).error(why.message)) {
                    Some(refusal) if refusal.kind().is_transient() => refusal,
                    // A refusal also waits to be applied here: a caller who hears that a topic exists looks it up next.
                    Some(refusal) => {
                        self.applied(reply.index, deadline.min(Instant::now() + REFRESH_TIMEOUT)).await;
                        return Err(refusal);
                    }
                    None if self.applied(reply.index, deadline).await.is_some() => return Ok(()),
                    None => ErrorKind::OutcomeUnknown.error("the change was made, but has not reached this node"),
                },
                Err(error) => error,
            };
            in_doubt |= error.kind() == ErrorKind::OutcomeUnknown;
            let hopeless = self.leader().is_none() && started.elapsed() >= 2 * self.config.liveness_timeout;
            if hopeless || Instant::now() >= deadline || !error.kind().is_transient() {
                let error = if hopeless { self.leaderless() } else { error };
                return Err(if in_doubt { ErrorKind::OutcomeUnknown.error(error.message()) } else { error });
            }
            retry.wait().await;
        }
    }

    /// Metadata that includes all that was committed before the call.
    pub async fn refresh(&self) -> Result<Arc<Metadata>> {
        self.consensus()?;
        let deadline = Instant::now() + REFRESH_TIMEOUT;
        let mut retry = RETRY;
        while Instant::now() < deadline {
            if let Ok(reply) = self.ask_leader(&ReadIndexRequest {}, deadline).await {
                let behind = format!("node {} is behind the leader; try again, or use another node", self.card.label);
                return self.applied(reply.index, deadline).await.ok_or_else(|| ErrorKind::Unavailable.error(behind));
            }
            retry.wait().await;
        }
        Err(self.leaderless())
    }

    async fn ask_leader<C: Call>(&self, request: &C, deadline: Instant) -> Result<C::Reply> {
        let leader = self.presumed_leader().ok_or_else(|| self.leaderless())?;
        let replaced = async {
            while self.presumed_leader() == Some(leader) {
                sleep(REROUTE_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            reply = self.peers.call(leader, request, deadline - Instant::now()) => reply,
            () = replaced => Err(ErrorKind::OutcomeUnknown.error("the leader was lost before it answered")),
        }
    }

    async fn applied(&self, index: u64, deadline: Instant) -> Option<Arc<Metadata>> {
        let mut published = self.published.subscribe();
        let reached = timeout_at(deadline, published.wait_for(|metadata| metadata.index() >= index)).await;
        Some(reached.ok()?.ok()?.clone())
    }

    /// Answers calls of type `C`.
    pub fn handle<C: Call, F>(self: &Arc<Self>, answer: impl Fn(Arc<Self>, NodeId, C) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let context = self.clone();
        self.peers.handle(move |caller, request| answer(context.clone(), caller, request));
    }
}
