//! Carries Raft's calls over [`Peers`], in both directions.

use std::{iter, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use openraft::{
    EmptyNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
        VoteRequest, VoteResponse,
    },
};
use parking_lot::Mutex;
use rangelog_peer::{
    NodeId, Peers,
    messages::{
        Call,
        control::{self as wire, Done, append_entries_reply::Outcome},
    },
};
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::Runtime;
use tokio::{sync::watch, time::timeout};

use super::{
    Raft,
    log::Log,
    machine, stopped,
    types::{self, Snapshot, Types, Vote},
};
use crate::Metadata;

/// Replaces openraft's timeout of one heartbeat interval, which a single slow sync would exceed.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(10);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const SNAPSHOT_PART_LEN: usize = 1 << 20;
const MAX_SNAPSHOT_LEN: usize = 2 << 30;

type RpcResult<T> = Result<T, RPCError<Types>>;

#[derive(Clone)]
pub(super) struct Network {
    pub runtime: Runtime,
    pub peers: Peers,
}

pub(super) struct Connection {
    network: Network,
    target: NodeId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Connection {
        Connection { network: self.clone(), target: NodeId(target) }
    }
}

impl Connection {
    async fn call<C: Call>(&self, request: C, timeout: Duration) -> Result<C::Reply, Unreachable<Types>> {
        self.network.peers.call(self.target, &request, timeout).await.map_err(unreachable)
    }

    async fn ask_vote(&self, request: VoteRequest<Types>, trial: bool) -> RpcResult<VoteResponse<Types>> {
        let vote = Some(types::stored_vote(request.vote));
        let last = request.last_log_id.map(types::stored_log_id);
        let request = wire::VoteRequest { vote, last, trial, transfer: request.leadership_transfer };
        let reply = self.call(request, CALL_TIMEOUT).await?;
        let vote = types::vote(reply.vote).map_err(unreachable)?;
        Ok(VoteResponse::new(vote, reply.last.map(types::log_id), reply.granted))
    }

    async fn send_snapshot(&self, vote: Vote, snapshot: Snapshot) -> Result<Vote, Unreachable<Types>> {
        let mut rest = Bytes::from(self.network.runtime.blocking(move || machine::encode(&snapshot)).await);
        let vote = Some(types::stored_vote(vote));
        let length = rest.len();
        loop {
            let position = (length - rest.len()) as u64;
            let part = rest.split_to(rest.len().min(SNAPSHOT_PART_LEN));
            let request = wire::SnapshotRequest { vote, position, part, last: rest.is_empty() };
            let reply = self.call(request, SNAPSHOT_TIMEOUT).await?;
            if rest.is_empty() {
                return types::vote(reply.vote).map_err(unreachable);
            }
        }
    }
}

fn unreachable(error: Error) -> Unreachable<Types> {
    Unreachable::new(&error)
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = Metadata;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendEntriesResponse<Types>> {
        let request = wire::AppendEntriesRequest {
            vote: Some(types::stored_vote(request.vote)),
            previous: request.prev_log_id.map(types::stored_log_id),
            entries: request.entries.iter().map(types::stored_entry).collect(),
            committed: request.leader_commit.map(types::stored_log_id),
        };
        let outcome = self.call(request, CALL_TIMEOUT).await?.outcome;
        Ok(match outcome.ok_or_else(|| unreachable(types::malformed("has no outcome")))? {
            Outcome::Accepted(_) => AppendEntriesResponse::Success,
            Outcome::Partial(partial) => AppendEntriesResponse::PartialSuccess(partial.matched.map(types::log_id)),
            Outcome::Conflict(_) => AppendEntriesResponse::Conflict,
            Outcome::HigherVote(vote) => {
                AppendEntriesResponse::HigherVote(types::vote(Some(vote)).map_err(unreachable)?)
            }
        })
    }

    async fn vote(&mut self, vote: VoteRequest<Types>, _: RPCOption) -> RpcResult<VoteResponse<Types>> {
        self.ask_vote(vote, false).await
    }

    async fn pre_vote(&mut self, vote: VoteRequest<Types>, _: RPCOption) -> RpcResult<VoteResponse<Types>> {
        self.ask_vote(vote, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            vote = self.send_snapshot(vote, snapshot) => Ok(SnapshotResponse::new(vote?)),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Types>> {
        let request = wire::TransferRequest {
            vote: Some(types::stored_vote(*request.from_leader())),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(types::stored_log_id),
        };
        self.call(request, CALL_TIMEOUT).await?;
        Ok(Ok(()))
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(iter::repeat(RETRY_DELAY)))
    }
}

/// Answers the other nodes' Raft calls.
pub(super) fn serve(network: &Network, raft: &Raft, log: &Log, metadata: watch::Receiver<Arc<Metadata>>) {
    let server =
        Server { network: network.clone(), raft: raft.clone(), log: log.clone(), metadata, arriving: Arc::default() };
    server.handle(Server::append);
    server.handle(Server::vote);
    server.handle(Server::snapshot);
    server.handle(Server::transfer);
}

#[derive(Clone)]
struct Server {
    network: Network,
    raft: Raft,
    log: Log,
    metadata: watch::Receiver<Arc<Metadata>>,
    /// The snapshot that is being received, and its sender.
    arriving: Arc<Mutex<(NodeId, Vec<u8>)>>,
}

impl Server {
    fn handle<C: Call, F>(&self, answer: fn(Self, NodeId, C) -> F)
    where
        F: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let server = self.clone();
        self.network.peers.handle(move |caller, request| {
            // Nodes that were given up as lost may come back together, as a majority of a cluster that has moved on.
            let removed = server.metadata.borrow().former_member(caller).is_some();
            let answer = (!removed).then(|| answer(server.clone(), caller, request));
            async { answer.ok_or_else(|| ErrorKind::Conflict.error("the caller is no longer a member"))?.await }
        });
    }

    /// openraft answers a heartbeat only once all earlier writes are synced, so slow disks would cost the leader its
    /// lease. But a heartbeat's answer claims only the vote and the entry that it names, and those may be durable already.
    async fn append(self, _: NodeId, request: wire::AppendEntriesRequest) -> Result<wire::AppendEntriesReply> {
        let vote = types::vote(request.vote)?;
        let previous = request.previous.map(types::log_id);
        let is_heartbeat = request.entries.is_empty();
        let mut answer = pin!(append(&self.raft, request));
        match timeout(HEARTBEAT_PATIENCE, &mut answer).await {
            Ok(answer) => answer,
            Err(_) if is_heartbeat && self.log.vouches_for(vote, previous) => {
                Ok(wire::AppendEntriesReply { outcome: Some(Outcome::Accepted(Done {})) })
            }
            Err(_) => answer.await,
        }
    }

    async fn vote(self, _: NodeId, request: wire::VoteRequest) -> Result<wire::VoteReply> {
        let vote = types::vote(request.vote)?;
        let last_log_id = request.last.map(types::log_id);
        let asked = VoteRequest { vote, last_log_id, leadership_transfer: request.transfer };
        let reply = if request.trial { self.raft.pre_vote(asked).await } else { self.raft.vote(asked).await };
        let reply = reply.map_err(stopped)?;
        let vote = Some(types::stored_vote(reply.vote));
        let last = reply.last_log_id.map(types::stored_log_id);
        Ok(wire::VoteReply { vote, last, granted: reply.vote_granted })
    }

    async fn snapshot(self, caller: NodeId, request: wire::SnapshotRequest) -> Result<wire::SnapshotReply> {
        let bytes = {
            let (sender, bytes) = &mut *self.arriving.lock();
            if request.position == 0 {
                *sender = caller;
                *bytes = Vec::new();
            }
            if *sender != caller || request.position != bytes.len() as u64 || bytes.len() > MAX_SNAPSHOT_LEN {
                return Err(types::malformed("does not continue the snapshot that is arriving"));
            }
            bytes.extend_from_slice(&request.part);
            if !request.last {
                return Ok(wire::SnapshotReply { vote: None });
            }
            std::mem::take(bytes)
        };
        let snapshot = self.network.runtime.blocking(|| machine::decode(bytes)).await?;
        let reply = self.raft.install_full_snapshot(types::vote(request.vote)?, snapshot).await.map_err(stopped)?;
        Ok(wire::SnapshotReply { vote: Some(types::stored_vote(reply.vote)) })
    }

    async fn transfer(self, _: NodeId, request: wire::TransferRequest) -> Result<Done> {
        let vote = types::vote(request.vote)?;
        let last = request.last.map(types::log_id);
        let outcome = self.raft.handle_transfer_leader(TransferLeaderRequest::new(vote, request.successor, last)).await;
        outcome.map_err(stopped)?.map(|()| Done {}).map_err(|why| ErrorKind::Conflict.error(why.to_string()))
    }
}

pub(super) async fn append(raft: &Raft, request: wire::AppendEntriesRequest) -> Result<wire::AppendEntriesReply> {
    let request = AppendEntriesRequest {
        vote: types::vote(request.vote)?,
        prev_log_id: request.previous.map(types::log_id),
        entries: request.entries.into_iter().map(types::entry).collect::<Result<_>>()?,
        leader_commit: request.committed.map(types::log_id),
    };
    let outcome = match raft.append_entries(request).await.map_err(stopped)? {
        AppendEntriesResponse::Success => Outcome::Accepted(Done {}),
        AppendEntriesResponse::PartialSuccess(matched) => {
            Outcome::Partial(wire::Partial { matched: matched.map(types::stored_log_id) })
        }
        AppendEntriesResponse::Conflict => Outcome::Conflict(Done {}),
        AppendEntriesResponse::HigherVote(vote) => Outcome::HigherVote(types::stored_vote(vote)),
    };
    Ok(wire::AppendEntriesReply { outcome: Some(outcome) })
}
