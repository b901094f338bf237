//! The control plane, as the rest of a node sees it.

mod assign;
mod cleaning;
mod mirrors;
mod partitions;
mod reshape;
mod tier;
mod topics;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use rangelog_peer::{
    NodeId, Peers, RangeId, RunId, SegmentId, SegmentRef,
    messages::control::{self as wire, Command, GroupSettings, command::Kind, range_command::Change},
};
use rangelog_protocol::{
    ErrorKind, FormatLevel, NodeLabel, Offset, Result, TopicId, access::check_user_name, elastic::PartitionOffsets,
    quota::QuotaChange,
};
use rangelog_runtime::{Coalescer, Runtime};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

pub use self::{assign::Reassignment, reshape::Succession};
use crate::{
    Ailments, ClusterConfig, Identity, Metadata, Recovery, RecoveryReport, bootstrap,
    context::Context,
    controller, hung_disk, leader,
    metadata::{command, from_ids, to_settings},
    placement::is_fit,
    recovery,
    tier::sharing,
    watchers,
};

const SEAL_REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
const QUORUM_TIMEOUT: Duration = Duration::from_secs(2);
const RETIRE_TIMEOUT: Duration = Duration::from_secs(5);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);
const HAND_OVER_POLL: Duration = Duration::from_millis(5);

/// How a live primary ends its segment, once all of it is committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seal {
    /// The segment.
    pub segment: SegmentRef,
    /// Its commit point, after which nothing is ever appended.
    pub end: Offset,
    /// Its size.
    pub bytes: u64,
    /// Its newest record timestamp, or -1.
    pub max_timestamp: i64,
    /// If it is labelled: where the partitions end that have records in it.
    pub partition_ends: PartitionOffsets,
    /// The replicas that have synced all of it.
    pub holders: Vec<NodeId>,
    /// How long ago its last record was stored.
    pub idle: Duration,
}

/// Says that this node has gained, or lost, its copy of a sealed segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyChange {
    /// The segment.
    pub segment: SegmentRef,
    /// The revision under which the copy was completed. If it is no longer current, the copy is not recorded.
    pub revision: u64,
    /// Whether the copy is complete and sound.
    pub held: bool,
}

/// One node's part in the control plane. Clones share it.
///
/// Every change goes to the leader, waits out an election, and returns once this node has applied it.
#[derive(Clone)]
pub struct Cluster {
    context: Arc<Context>,
    refreshes: Coalescer<(), Result<Arc<Metadata>>>,
    seal_requests: Coalescer<BTreeMap<RangeId, SegmentId>, ()>,
}

impl Cluster {
    /// Loads what this node has stored, without waiting for any peer. Founding or joining goes on in the background.
    pub async fn start(runtime: &Runtime, peers: &Peers, identity: Identity, config: ClusterConfig) -> Result<Cluster> {
        config.check()?;
        let context = Context::new(runtime, peers, &identity, config);
        bootstrap::start(&context, identity).await?;
        context.handle(watchers::answer_ping);
        context.handle(sharing::answer);
        leader::serve(&context);
        recovery::serve(&context);

        let refresher = context.clone();
        let requester = context.clone();
        let refreshes = Coalescer::new(runtime, move |()| {
            let context = refresher.clone();
            async move { context.refresh().await }
        });
        let seal_requests = Coalescer::new(runtime, move |wanted: BTreeMap<RangeId, SegmentId>| {
            let (ranges, segments) = wanted.into_iter().map(|(range, segment)| (range.0, segment.0)).unzip();
            let request = wire::SealRequest { ranges, segments };
            let call =
                requester.presumed_leader().map(|leader| requester.peers.call(leader, &request, SEAL_REQUEST_TIMEOUT));
            async move { _ = futures::future::OptionFuture::from(call).await }
        });
        Ok(Self { context, refreshes, seal_requests })
    }

    /// This node's identity.
    pub fn me(&self) -> NodeId {
        self.context.me()
    }

    /// This run of this node.
    pub fn run(&self) -> RunId {
        self.context.run()
    }

    /// The Raft leader, if this node is in touch with one.
    pub fn leader(&self) -> Option<NodeId> {
        self.context.leader()
    }

    /// How far each member has the Raft log, as the leader sees it.
    pub async fn quorum(&self) -> Result<wire::QuorumReply> {
        let context = &self.context;
        context.refresh().await?.require_level(FormatLevel::TWO, "describing the quorum")?;
        let leader = context.presumed_leader().ok_or_else(|| context.leaderless())?;
        context.peers.call(leader, &wire::QuorumRequest {}, QUORUM_TIMEOUT).await
    }

    /// The release that a member runs, if this node is in touch with it.
    pub fn version_of(&self, member: NodeId) -> Option<String> {
        self.context.peers.version_of(member)
    }

    /// The latest metadata that this node has durably applied. It never moves back, not even across a restart.
    pub fn metadata(&self) -> Arc<Metadata> {
        self.context.metadata()
    }

    /// Follows [`Cluster::metadata`].
    pub fn subscribe(&self) -> watch::Receiver<Arc<Metadata>> {
        self.context.published.subscribe()
    }

    /// Metadata that includes all that was committed before the call. Concurrent callers share one round trip.
    pub async fn refresh(&self) -> Result<Arc<Metadata>> {
        self.refreshes.ask(|()| ()).await
    }

    /// `Ok` if this run is registered and in touch with a leader, and otherwise why it is not.
    pub fn readiness(&self) -> Result<()> {
        self.context.registration.lock().clone()?;
        hung_disk::check(&self.context)?;
        self.leader().map(drop).ok_or_else(|| self.context.leaderless())
    }

    /// Whether a node has stopped answering this one's heartbeats. The leader may still hear from it.
    pub fn is_silent(&self, node: NodeId) -> bool {
        self.context.liveness.is_down(node)
    }

    /// The error for a request to these replicas, if this node has no leader and cannot reach a majority of them.
    pub fn cut_off_from(&self, replicas: &[NodeId]) -> Option<rangelog_protocol::Error> {
        let in_reach = replicas.iter().filter(|&&node| !self.context.liveness.is_down(node)).count();
        (in_reach < rangelog_protocol::majority(replicas.len()) && self.leader().is_none())
            .then(|| self.context.leaderless())
    }

    /// Discards a range's records before `start`, which the caller has checked to be at most a commit point.
    pub async fn advance_start(&self, range: RangeId, start: Offset) -> Result<()> {
        self.change_range(range, Change::AdvanceStart(start.0)).await
    }

    /// Has retention ask the coordinator of the internal topic's range `home` before it deletes records of `topic` by
    /// age.
    pub async fn add_queue_home(&self, topic: TopicId, home: u32) -> Result<()> {
        self.context.propose(vec![command(Kind::AddQueueHome(wire::QueueHome { topic: topic.0, home }))]).await
    }

    /// Adds, changes or deletes a user.
    pub async fn change_user(&self, command: wire::UserCommand) -> Result<()> {
        check_user_name(&command.name)?;
        self.propose_once(Kind::User(command)).await
    }

    /// Sets or removes rates of one quota.
    pub async fn alter_quota(&self, change: &QuotaChange) -> Result<()> {
        self.refresh().await?.could_alter_quota(change)?;
        self.propose_once(Kind::AlterQuota(change.into())).await
    }

    /// Changes some of a group's settings, or with `validate_only` only says whether that could be done. An empty value
    /// stands for the default.
    pub async fn alter_group(
        &self,
        group: &str,
        settings: &BTreeMap<String, String>,
        validate_only: bool,
    ) -> Result<()> {
        let change = GroupSettings { group: group.to_owned(), settings: to_settings(settings) };
        self.refresh().await?.could_alter_group(&change)?;
        if validate_only { Ok(()) } else { self.propose_once(Kind::AlterGroup(change)).await }
    }

    /// Starts to move everything off a node, which is then removed. [`Metadata::remaining`] shows the progress.
    pub async fn decommission(&self, node: NodeLabel) -> Result<()> {
        if let Some(leaving) = self.metadata().member_labelled(node).map(|member| member.id) {
            let stranding = sharing::refuse_stranding(&self.context, leaving).await;
            stranding.map_err(|error| error.context(format_args!("node {node} cannot leave")))?;
        }
        self.propose_once(Kind::Decommission(node.0)).await
    }

    /// Waits until this node has been decommissioned, and holds nothing that the cluster needs.
    pub async fn decommissioned(&self) {
        _ = self.context.decommissioned.subscribe().wait_for(|&done| done).await;
    }

    /// Commits a live primary's own seals, and opens what follows them. It is no error if another seal came first.
    pub async fn seal(&self, seals: Vec<Seal>) -> Result<()> {
        let has_clock = self.metadata().format_level() >= FormatLevel::TWO;
        let seal = |Seal { segment, end, bytes, max_timestamp, partition_ends, holders, idle }| {
            let holders = from_ids(&holders);
            let idle_ms = if has_clock { idle.as_millis() as u64 } else { 0 };
            let partition_ends = (!partition_ends.is_empty()).then(|| (&partition_ends).into());
            let seal =
                wire::Seal { end: end.0, bytes, max_timestamp, partition_ends, holders, idle_ms, ..Default::default() };
            (segment, Change::Seal(seal))
        };
        self.change_segments(seals.into_iter().map(seal)).await
    }

    /// Asks the controller to fence, copy and seal these segments. It may be lost, so repeat it while it is needed.
    pub fn request_seal(&self, segments: Vec<SegmentRef>) {
        if !segments.is_empty() {
            drop(self.seal_requests.ask(|wanted| wanted.extend(segments.iter().map(|at| (at.range, at.id)))));
        }
    }

    /// Says that clients wait for these ranges. If their primary is gone, they are sealed before its idle ones.
    pub fn hasten_failover(&self, metadata: &Metadata, ranges: impl IntoIterator<Item = RangeId>) {
        let active = ranges.into_iter().filter_map(|range| metadata.active_in(range));
        self.request_seal(active.filter(|active| metadata.needs_fence(active)).map(|active| active.segment).collect());
    }

    /// Records which sealed segments this node now holds, or no longer does.
    pub async fn report_copies(&self, reports: Vec<CopyChange>) -> Result<()> {
        let report = |CopyChange { segment, revision, held }| {
            (segment, Change::ReportCopy(wire::ReportCopy { node: self.me().0, revision, held }))
        };
        self.change_segments(reports.into_iter().map(report)).await
    }

    /// Frees the copies of segments whose records have all expired. Each comes with the producer table as of its end.
    pub async fn vacate(&self, segments: Vec<(SegmentRef, Vec<u8>)>) -> Result<()> {
        self.change_segments(segments.into_iter().map(|(segment, table)| (segment, Change::Vacate(table.into())))).await
    }

    /// Records, of active segments that this run leads, whether a live replica is not keeping up.
    pub async fn report_lagging(&self, reports: Vec<(SegmentRef, bool)>) -> Result<()> {
        self.change_segments(reports.into_iter().map(|(segment, lagging)| (segment, Change::Lagging(lagging)))).await
    }

    /// Says whether this node's disk is nearly full, so that segments are placed elsewhere.
    pub fn set_disk_full(&self, full: bool) {
        self.context.disk_full.store(full, Ordering::Relaxed);
    }

    /// Says how much of this node's disk is free, by which disks are evened out.
    pub fn note_free_bytes(&self, free_bytes: u64) {
        *self.context.free_bytes.lock() = Some(free_bytes);
    }

    /// A member's free disk, if this node is in touch with it.
    pub fn free_bytes_of(&self, member: NodeId) -> Option<u64> {
        self.context.free_bytes_of(member)
    }

    /// Says how large this node's copies are.
    pub fn note_used_bytes(&self, used_bytes: u64) {
        *self.context.used_bytes.lock() = Some(used_bytes);
    }

    /// The size of a member's copies, if this node is in touch with it.
    pub fn used_bytes_of(&self, member: NodeId) -> Option<u64> {
        self.context.used_bytes_of(member)
    }

    /// What is amiss, as of [`Cluster::metadata`]. It costs what has changed since it was last asked for.
    pub async fn ailments(&self) -> Ailments {
        self.context.ailments().await
    }

    /// Says how long the store has been waiting for the disk. A node whose disk hangs counts as dead until it answers.
    pub async fn note_disk_wait(&self, waited: Duration) {
        hung_disk::judge(&self.context, waited).await;
    }

    /// Verifies the identity and Raft's files, and writes any that is damaged again from memory. Returns their size.
    pub async fn scrub(&self) -> Result<u64> {
        self.context.consensus()?.scrubber.pass().await
    }

    /// Reports what giving up the named nodes and ranges would lose and, if the request accepts that, gives them up.
    pub async fn recover(&self, request: Recovery) -> Result<RecoveryReport> {
        recovery::recover(&self.context, request).await
    }

    /// Before a shutdown: moves this run's primaries to other nodes, and then passes on the lead if it has it.
    /// It gives up on whatever is not done within a few seconds.
    pub async fn hand_over(&self) {
        let context = &self.context;
        let me = self.me();
        let (Ok(()), Ok(consensus)) = (self.readiness(), context.consensus()) else { return };
        let retired = || {
            let metadata = self.metadata();
            metadata.load(me).primaries == 0 || !metadata.members().any(is_fit)
        };
        let retire = async {
            let drain = command(Kind::Drain(wire::Drain { node: me.0, run: self.run().0 }));
            if context.propose(vec![drain]).await.is_ok() {
                until(|| retired() || self.leader().is_none()).await;
            }
        };
        _ = timeout(RETIRE_TIMEOUT, retire).await;

        if context.leading_term().is_some() && controller::transfer_leadership(context, consensus).await {
            _ = timeout(TRANSFER_TIMEOUT, until(|| context.presumed_leader().is_some_and(|leader| leader != me))).await;
        }
    }

    /// Proposes a command under a random request id, so that a retry neither repeats its effect nor is refused.
    async fn propose_once(&self, kind: Kind) -> Result<()> {
        self.context.propose(vec![Command { request: self.context.runtime.random().max(1), kind: Some(kind) }]).await
    }

    /// Asks the primaries of these active segments to seal them.
    async fn retire(&self, segments: Vec<SegmentRef>) -> Result<()> {
        self.change_segments(segments.into_iter().map(|segment| (segment, Change::Retire(wire::Flag {})))).await
    }

    async fn change_range(&self, range: RangeId, change: Change) -> Result<()> {
        let gone = || ErrorKind::UnknownTopic.error("the range's topic has been deleted");
        let command = self.metadata().range(range).ok_or_else(gone)?.command(SegmentId(0), change);
        self.context.propose(vec![command]).await
    }

    async fn change_segments(&self, changes: impl Iterator<Item = (SegmentRef, Change)>) -> Result<()> {
        let metadata = self.metadata();
        let commands = changes.filter_map(|(at, change)| Some(metadata.range(at.range)?.command(at.id, change)));
        self.context.propose(commands.collect()).await
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(HAND_OVER_POLL).await;
    }
}
