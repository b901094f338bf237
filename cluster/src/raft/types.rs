//! openraft's types, and their conversions to and from our formats. None of openraft's own is ever stored or sent.

use std::{collections::BTreeSet, fmt, sync::Arc};

use openraft::{EmptyNode, EntryPayload, impls::leader_id_adv::LeaderId, type_config::alias};
use rangelog_peer::messages::control as stored;
use rangelog_protocol::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::executor::Executor;

openraft::declare_raft_types!(
    pub(crate) Types: D = Encoded, R = Encoded, Node = EmptyNode, AsyncRuntime = Executor,
);

pub(super) type LogId = alias::LogIdOf<Types>;
pub(super) type Vote = alias::VoteOf<Types>;
pub(super) type Entry = alias::EntryOf<Types>;
pub(super) type Membership = openraft::Membership<u64, EmptyNode>;
pub(super) type StoredMembership = alias::StoredMembershipOf<Types>;
pub(super) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(super) type Snapshot = alias::SnapshotOf<Types, crate::Metadata>;

/// A protobuf message, which openraft carries without looking into it: commands, or their refusals.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Encoded(pub Arc<[u8]>);

impl Encoded {
    pub fn new(message: &impl prost::Message) -> Self {
        Self(message.encode_to_vec().into())
    }
}

impl fmt::Display for Encoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Encoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn log_id(id: stored::LogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
}

pub(super) fn stored_log_id(id: LogId) -> stored::LogId {
    stored::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(super) fn vote(vote: Option<stored::Vote>) -> Result<Vote> {
    let vote = vote.ok_or_else(|| malformed("names no vote"))?;
    Ok(Vote { leader_id: LeaderId { term: vote.term, node_id: vote.leader }, committed: vote.committed })
}

pub(super) fn stored_vote(vote: Vote) -> stored::Vote {
    stored::Vote { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
}

pub(super) fn membership(membership: stored::Membership) -> Membership {
    let voters = membership.voters.into_iter().map(|set| BTreeSet::from_iter(set.nodes));
    Membership::new_with_defaults(voters.collect(), membership.nodes)
}

pub(super) fn stored_membership(membership: &Membership) -> stored::Membership {
    let voters = membership.get_joint_config().iter().map(|set| stored::Nodes { nodes: set.iter().copied().collect() });
    stored::Membership { voters: voters.collect(), nodes: membership.nodes().map(|(&node, _)| node).collect() }
}

pub(super) fn entry(entry: stored::Entry) -> Result<Entry> {
    let payload = match entry.payload {
        None => EntryPayload::Blank,
        Some(stored::entry::Payload::Commands(commands)) => EntryPayload::Normal(Encoded(Arc::from(&*commands))),
        Some(stored::entry::Payload::Membership(nodes)) => EntryPayload::Membership(membership(nodes)),
    };
    Ok(Entry { log_id: log_id(entry.id.ok_or_else(|| malformed("has an entry without an id"))?), payload })
}

pub(super) fn stored_entry(entry: &Entry) -> stored::Entry {
    let payload = match &entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(commands) => {
            Some(stored::entry::Payload::Commands(bytes::Bytes::from_owner(commands.0.clone())))
        }
        EntryPayload::Membership(nodes) => Some(stored::entry::Payload::Membership(stored_membership(nodes))),
    };
    stored::Entry { id: Some(stored_log_id(entry.log_id)), payload }
}

pub(super) fn malformed(how: &str) -> Error {
    ErrorKind::InvalidArgument.error(format!("the Raft message {how}"))
}
