//! Consensus on the metadata. This is the only module that knows openraft.

mod executor;
mod log;
mod log_file;
mod machine;
mod network;
mod scrub;
#[cfg(test)]
mod tests;
mod types;

use std::{
    collections::BTreeSet,
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use openraft::{
    ChangeMembers, Config, EmptyNode, Instant as _, RaftMetrics, ReadPolicy, SnapshotPolicy,
    async_runtime::WatchReceiver,
    errors::{ClientWriteError, RaftError},
    raft::TransferLeaderRequest,
};
use prost::Message;
use rangelog_peer::{
    NodeId, Peers,
    messages::control::{
        self as wire, Charter, Command, Commands, Refusals, append_entries_reply::Outcome, entry::Payload,
    },
};
use rangelog_protocol::{Error, ErrorKind, FormatLevel, Result};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::sync::watch;

use self::{
    log::Log,
    machine::StateMachine,
    network::Network,
    scrub::Scrubber,
    types::{Encoded, Types},
};
pub(crate) use self::{log::create, machine::replay};
use crate::{ClusterConfig, Metadata, identity, metadata::level_of};

/// A log with more than this many bytes of commands is cut, however few its entries, unless the snapshot is larger still.
const MAX_LOG_BYTES: usize = 16 << 20;
/// A snapshot is written only once the log has grown by one part in this many of the last one's size. So the cost of
/// snapshots follows what changes, and not what exists.
const SNAPSHOT_SHARE: usize = 4;
/// A node that is no more than this many entries behind may vote or lead.
const MAX_LAG: u64 = 8;

type Raft = openraft::Raft<Types, StateMachine>;

/// This node's part in the Raft group.
#[derive(Clone)]
pub(crate) struct Consensus {
    raft: Raft,
    log: Log,
    pub scrubber: Arc<Scrubber>,
    lease: Duration,
    snapshot_entries: u64,
    snapshot_bytes: Arc<AtomicUsize>,
    runtime: Runtime,
}

/// The term and its leader, as far as Raft knows. A leader that is cut off goes on naming itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Leadership {
    pub term: u64,
    pub leader: Option<NodeId>,
}

/// The Raft group, as the latest entry in this node's log has it.
#[derive(Clone, Debug, Default)]
pub(crate) struct RaftGroup {
    pub nodes: BTreeSet<NodeId>,
    /// While the voters are being changed, both the old and the new.
    pub voters: BTreeSet<NodeId>,
    pub changing: bool,
    /// The nodes that have nearly all of the log. Only the leader knows.
    pub caught_up: BTreeSet<NodeId>,
}

/// A change to the Raft group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum GroupChange {
    AddLearners(BTreeSet<NodeId>),
    SetVoters(BTreeSet<NodeId>),
    RemoveLearners(BTreeSet<NodeId>),
    TransferLeadership(NodeId),
}

impl Consensus {
    /// Replays the store into `published`, and takes part from then on. A damaged store takes part in nothing.
    pub async fn start(
        runtime: &Runtime,
        peers: &Peers,
        config: &ClusterConfig,
        charter: &Charter,
        published: watch::Sender<Arc<Metadata>>,
    ) -> Result<Self> {
        let (snapshot, log) = machine::open(runtime, charter).await?;
        identity::raise_level(runtime, snapshot.snapshot.format_level()).await?;
        let metadata = published.subscribe();
        let network = Network { runtime: runtime.clone(), peers: peers.clone() };
        let machine = StateMachine::new(runtime, log.clone(), Some(snapshot), published);
        let snapshot_bytes = machine.saved_bytes.clone();
        snapshot_bytes.store(machine::size_on_disk(runtime).await, Ordering::Relaxed);
        let scrubber = Arc::new(Scrubber::new(runtime, log.clone(), machine.saved.clone()).await?);
        let raft = Raft::new(peers.me().0, Arc::new(tuning(config)), network.clone(), log.clone(), machine);
        let raft = executor::within(runtime, Box::pin(raft)).await;
        let raft = raft.map_err(|error| ErrorKind::Internal.error(format!("cannot replay the Raft log: {error}")))?;
        network::serve(&network, &raft, &log, metadata);
        Ok(Self {
            raft,
            log,
            scrubber,
            lease: config.liveness_timeout,
            snapshot_entries: config.snapshot_entries,
            snapshot_bytes,
            runtime: runtime.clone(),
        })
    }

    /// Keeps `leadership` current and the log short. Returns, with the reason, only if Raft stops.
    pub async fn supervise(&self, leadership: &watch::Sender<Leadership>) -> String {
        let mut metrics = self.raft.metrics();
        let mut checked = [0, 0];
        loop {
            let (now, progress, state) = {
                let metrics = metrics.borrow_watched();
                let now = Leadership { term: metrics.current_term, leader: metrics.current_leader.map(NodeId) };
                let progress = [metrics.last_applied, metrics.snapshot].map(|last| last.map_or(0, |last| last.index));
                (now, progress, metrics.running_state.clone())
            };
            if let Err(fatal) = state {
                return format!("Raft has stopped: {fatal}");
            }
            leadership.send_if_modified(|leadership| std::mem::replace(leadership, now) != now);
            // A look costs as much as the log is long, so a long log gets fewer.
            let [applied, snapshot] = progress;
            if snapshot != checked[1] || applied > checked[0] + applied.saturating_sub(snapshot) / 1024 {
                checked = progress;
                self.shorten_log(applied, snapshot).await;
            }
            if metrics.changed().await.is_err() {
                return "Raft has stopped".to_owned();
            }
        }
    }

    async fn shorten_log(&self, applied: u64, snapshot: u64) {
        let worth_a_snapshot = self.snapshot_bytes.load(Ordering::Relaxed) / SNAPSHOT_SHARE;
        let is_too_large = self.log.bytes_after(0) > MAX_LOG_BYTES.max(worth_a_snapshot);
        if is_too_large {
            _ = self.raft.trigger().purge_log(snapshot).await;
        }
        let is_long = applied >= snapshot + self.snapshot_entries;
        if applied > snapshot && (is_too_large || is_long) && self.log.bytes_after(snapshot) >= worth_a_snapshot {
            _ = self.raft.trigger().snapshot().await;
        }
    }

    /// This node's term, if it leads and a majority has lately acknowledged that. Fit for routing, never for safety.
    pub fn leading_term(&self) -> Option<u64> {
        self.with_metrics(|metrics| {
            let alone = metrics.membership_config.voter_ids().eq([metrics.id]);
            let confirmed = alone || metrics.last_quorum_acked.is_some_and(|acked| acked.elapsed() < self.lease);
            (metrics.state.is_leader() && confirmed).then_some(metrics.current_term)
        })
    }

    /// How long the write to the log that is under way has been going on, or zero.
    pub fn disk_wait(&self) -> Duration {
        self.log.writing_since().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn group(&self) -> RaftGroup {
        self.with_metrics(|metrics| {
            let membership = metrics.membership_config.membership();
            let last = metrics.last_log_index.unwrap_or(0);
            let progress = metrics.replication.iter().flatten();
            let caught_up = progress.filter(|(_, matched)| matched.is_some_and(|at| at.index + MAX_LAG >= last));
            RaftGroup {
                nodes: membership.nodes().map(|(&node, _)| NodeId(node)).collect(),
                voters: membership.voter_ids().map(NodeId).collect(),
                changing: membership.get_joint_config().len() > 1,
                caught_up: caught_up.map(|(&node, _)| NodeId(node)).collect(),
            }
        })
    }

    /// How far each node has the log, if this one leads.
    pub fn quorum(&self) -> Result<wire::QuorumReply> {
        let term = self.leading_term().ok_or_else(not_leading)?;
        self.with_metrics(|metrics| {
            let progress = |(&node, matched): (&u64, &Option<types::LogId>)| {
                let answered = metrics.heartbeat.as_ref().and_then(|heartbeats| *heartbeats.get(&node)?);
                let silence = if node == metrics.id { Some(Duration::ZERO) } else { answered.map(|at| at.elapsed()) };
                wire::LogProgress {
                    node,
                    is_voter: metrics.membership_config.voter_ids().any(|voter| voter == node),
                    end: matched.map_or(0, |last| last.index + 1),
                    silent_ms: silence.map(|silence| silence.as_millis() as u64),
                }
            };
            let nodes = metrics.replication.as_ref().ok_or_else(not_leading)?.iter().map(progress).collect();
            let committed_end = metrics.last_applied.map_or(0, |last| last.index + 1);
            Ok(wire::QuorumReply { leader: metrics.id, term, committed_end, nodes })
        })
    }

    /// Commits one entry, and gives its index once it is published here.
    pub async fn write(&self, commands: Vec<Command>) -> Result<(u64, Refusals)> {
        match self.raft.client_write(Encoded::new(&self.entry(commands))).await {
            Ok(done) => Ok((done.log_id.index, Refusals::decode(&*done.data.0).expect("this node encoded it"))),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(not_leading()),
            Err(_) => Err(ErrorKind::OutcomeUnknown.error("the leader lost its lead while it was committing")),
        }
    }

    /// An index that covers all that was committed before the call.
    pub async fn read_index(&self) -> Result<u64> {
        let read = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await;
        read.map(|read| read.read_log_id().index()).map_err(|_| not_leading())
    }

    pub async fn change_group(&self, change: GroupChange) -> Result<()> {
        let ids = |nodes: BTreeSet<NodeId>| nodes.into_iter().map(|node| node.0);
        let change = match change {
            GroupChange::AddLearners(nodes) => {
                ChangeMembers::AddNodes(ids(nodes).map(|id| (id, EmptyNode {})).collect())
            }
            GroupChange::SetVoters(nodes) => ChangeMembers::ReplaceAllVoters(ids(nodes).collect()),
            GroupChange::RemoveLearners(nodes) => ChangeMembers::RemoveNodes(ids(nodes).collect()),
            GroupChange::TransferLeadership(node) => {
                return self.raft.trigger().transfer_leader(node.0).await.map_err(stopped);
            }
        };
        let changed = self.raft.change_membership(change, true).await;
        changed.map(drop).map_err(|error| ErrorKind::OutcomeUnknown.error(error.to_string()))
    }

    /// Stops refusing candidates for the sake of a leader that is down. If it is heard from again, so is its lease.
    pub async fn forget_lease(&self, leader: NodeId) {
        let vote = self.raft.metrics().borrow_watched().vote;
        if vote.leader_id.node_id == leader.0 {
            // A transfer ends the lease on every node that is told of it, and this one names no other successor.
            _ = self.raft.handle_transfer_leader(TransferLeaderRequest::new(vote, leader.0, None)).await;
        }
    }

    /// Stands for election, unless a majority has lately heard from a leader.
    pub async fn campaign(&self) {
        _ = self.raft.trigger().elect(true).await;
    }

    /// This node's term, last entry and group.
    pub fn survey(&self) -> wire::SurveyReply {
        let last = self.log.last().map(types::stored_log_id);
        self.with_metrics(|metrics| wire::SurveyReply {
            term: metrics.current_term,
            last,
            membership: Some(types::stored_membership(metrics.membership_config.membership())),
            members: Vec::new(),
        })
    }

    /// Commits this node's whole log, then `command`, then a group in which only this node votes, without a majority.
    ///
    /// The entries come as if from a leader of `term`, so Raft's own code stores and applies them.
    pub async fn take_over(&self, term: u64, command: Command) -> Result<()> {
        let previous = self.log.last().map(types::stored_log_id);
        let id = |nth| Some(wire::LogId { term, leader: 0, index: previous.map_or(0, |last| last.index) + nth });
        let commands = self.entry(vec![command]).encode_to_vec().into();
        let voters = vec![wire::Nodes { nodes: vec![*self.raft.node_id()] }];
        let entries = vec![
            wire::Entry { id: id(1), payload: Some(Payload::Commands(commands)) },
            wire::Entry { id: id(2), payload: Some(Payload::Membership(wire::Membership { voters, nodes: vec![] })) },
        ];
        let vote = Some(wire::Vote { term, leader: 0, committed: true });
        let request = wire::AppendEntriesRequest { vote, previous, entries, committed: id(2) };
        match network::append(&self.raft, request).await?.outcome {
            Some(Outcome::Accepted(_)) => Ok(()),
            _ => Err(ErrorKind::Conflict.error("the cluster changed while it was being recovered; try again")),
        }
    }

    /// An entry states its level, so that a release that would apply it differently stops instead (U2). A proposer may
    /// have heard of a higher level before this node has, so the levels of the commands count too.
    fn entry(&self, commands: Vec<Command>) -> Commands {
        let level = match self.runtime.sabotaged(Sabotage::WriteNewerLevel) {
            true => self.runtime.max_format_level(),
            false => self.runtime.format_level(),
        };
        let FormatLevel(format) = commands.iter().map(level_of).fold(level, Ord::max);
        Commands { format, commands }
    }

    fn with_metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }
}

/// A voter refuses candidates for `election_timeout_max` after it last heard from a leader, and stands itself an
/// election timeout later. Both together fit in the liveness timeout.
fn tuning(config: &ClusterConfig) -> Config {
    let timeout_ms = config.liveness_timeout.as_millis() as u64;
    let snapshot_entries = config.snapshot_entries.min(1 << 20);
    let tuning = Config {
        heartbeat_interval: timeout_ms / 8,
        election_timeout_min: timeout_ms / 3,
        election_timeout_max: timeout_ms / 2,
        enable_pre_vote: Some(true),
        enable_leader_restore: Some(false),
        install_snapshot_timeout: network::SNAPSHOT_TIMEOUT.as_millis() as u64,
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: snapshot_entries / 4,
        // Otherwise a node started on an old copy of its directory panics the leader. It is refused when it registers.
        allow_log_reversion: Some(true),
        // Otherwise a leader that can send but not hear keeps its followers from ever electing another.
        quorum_loss_probe_interval: Some(timeout_ms),
        ..Config::default()
    };
    tuning.validate().expect("the liveness timeout was checked")
}

pub(crate) fn not_leading() -> Error {
    ErrorKind::Unavailable.error("the node that was asked does not lead a majority")
}

fn stopped(cause: impl Display) -> Error {
    ErrorKind::OutcomeUnknown.error(format!("Raft has stopped: {cause}"))
}
