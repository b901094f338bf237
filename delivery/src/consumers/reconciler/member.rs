//! One member: what it has said of itself, what it holds, and what it is to hold.

use std::{collections::BTreeMap, time::Duration};

use prost::Message;
use rangelog_peer::messages::{ConsumerHeartbeatRequest, MemberDescription, MemberHeartbeat};
use tokio::time::Instant;

use crate::{
    assignment::{AWAY_EPOCH, Partition, Partitions, by_topic},
    consumers::rebalancer::Protocol,
    millis,
};

/// Partitions, each with the member's epoch when it was given them (KIP-1251).
pub type Holds = BTreeMap<Partition, i32>;

/// This is a stored format, as are its parts.
#[derive(Clone, PartialEq, Message)]
pub struct Profile {
    #[prost(string, optional, tag = "1")]
    pub instance: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub rack: Option<String>,
    #[prost(string, tag = "3")]
    pub client_id: String,
    #[prost(string, tag = "4")]
    pub host: String,
    #[prost(uint32, tag = "5")]
    pub rebalance_timeout_ms: u32,
    #[prost(message, required, tag = "6")]
    pub subscription: Subscription,
    #[prost(string, optional, tag = "7")]
    pub assignor: Option<String>,
    /// Present for a member that speaks the classic protocol.
    #[prost(message, optional, tag = "8")]
    pub classic: Option<ClassicTerms>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Subscription {
    /// In order, and each once.
    #[prost(string, repeated, tag = "1")]
    pub names: Vec<String>,
    #[prost(message, optional, tag = "2")]
    pub pattern: Option<Pattern>,
}

/// A regular expression, and whose view of the topics it is matched against.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Pattern {
    #[prost(string, tag = "1")]
    pub regex: String,
    /// The user and its client's address, where clients log in.
    #[prost(string, optional, tag = "2")]
    pub user: Option<String>,
    #[prost(string, tag = "3")]
    pub host: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ClassicTerms {
    #[prost(uint32, tag = "1")]
    pub session_timeout_ms: u32,
    #[prost(message, repeated, tag = "2")]
    pub protocols: Vec<Protocol>,
}

impl Subscription {
    pub fn to<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut names = Vec::from_iter(names.into_iter().map(str::to_owned));
        names.sort_unstable();
        names.dedup();
        Self { names, pattern: None }
    }
}

impl Profile {
    /// With what a heartbeat changes. A join leaves nothing as it was.
    pub fn updated(mut self, heartbeat: &MemberHeartbeat, request: &ConsumerHeartbeatRequest) -> Self {
        self.instance = self.instance.or_else(|| request.instance.clone().filter(|_| heartbeat.epoch == 0));
        self.rack = heartbeat.rack.clone().or(self.rack);
        self.client_id.clone_from(&heartbeat.client_id);
        self.host.clone_from(&heartbeat.host);
        self.rebalance_timeout_ms = request.rebalance_timeout_ms.unwrap_or(self.rebalance_timeout_ms);
        self.assignor = request.assignor.clone().or(self.assignor);
        if let Some(topics) = &heartbeat.topics {
            self.subscription.names = Subscription::to(topics.names.iter().map(String::as_str)).names;
        }
        if let Some(regex) = &request.regex {
            let host = request.user.as_ref().map(|_| heartbeat.host.clone()).unwrap_or_default();
            let pattern = Pattern { regex: regex.clone(), user: request.user.clone(), host };
            self.subscription.pattern = (!regex.is_empty()).then_some(pattern);
        }
        self
    }
}

pub struct Member {
    pub profile: Profile,
    pub epoch: i32,
    /// The epoch that it last spoke in, since it may never have got the answer. A heartbeat of an older one has been
    /// overtaken, and what that says of its partitions is no longer true.
    pub previous_epoch: i32,
    pub assigned: Holds,
    /// What it has been told to release, and holds until it says that it has.
    pub revoking: Holds,
    pub target: Partitions,
    /// It is static and has stopped. Its partitions wait for it until its session ends.
    pub is_away: bool,
    pub last_heard: Instant,
    /// The group's when the member was last told how often to send heartbeats. A shorter one counts only from the next.
    pub session_timeout: Option<Duration>,
    /// When it must have done what it was told, or a stuck member could keep its partitions by heartbeats alone.
    pub due_by: Option<Instant>,
}

impl Member {
    pub fn new(profile: Profile, now: Instant) -> Self {
        Self {
            profile,
            epoch: 0,
            previous_epoch: 0,
            assigned: Holds::new(),
            revoking: Holds::new(),
            target: Partitions::new(),
            is_away: false,
            last_heard: now,
            session_timeout: None,
            due_by: None,
        }
    }

    pub fn is_classic(&self) -> bool {
        self.profile.classic.is_some()
    }

    /// The epoch in which it was given a partition that it still holds.
    pub fn holds_since(&self, partition: &Partition) -> Option<i32> {
        self.assigned.get(partition).or(self.revoking.get(partition)).copied()
    }

    pub fn held(&self) -> impl Iterator<Item = Partition> {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    /// What it is to hold, and has not been given.
    pub fn awaited(&self) -> impl Iterator<Item = Partition> {
        self.target.iter().filter(|partition| !self.assigned.contains_key(partition)).copied()
    }

    pub fn start_rebalance_timeout(&mut self, now: Instant) {
        self.due_by.get_or_insert(now + millis(self.profile.rebalance_timeout_ms));
    }

    /// When it is to be removed. A classic member has chosen its own session timeout.
    pub fn deadline(&self, session_timeout: Duration) -> Instant {
        let session_timeout = self
            .profile
            .classic
            .as_ref()
            .map(|it| millis(it.session_timeout_ms))
            .or(self.session_timeout)
            .unwrap_or(session_timeout);
        self.due_by.into_iter().fold(self.last_heard + session_timeout, Instant::min)
    }

    pub fn description(&self, id: &str) -> MemberDescription {
        let Profile { instance, rack, client_id, host, subscription, .. } = self.profile.clone();
        MemberDescription {
            id: id.to_owned(),
            instance,
            rack,
            epoch: if self.is_away { AWAY_EPOCH } else { self.epoch },
            client_id,
            host,
            topics: subscription.names,
            regex: subscription.pattern.map(|pattern| pattern.regex),
            assignment: by_topic(self.assigned.keys().copied()),
            target: by_topic(self.target.iter().copied()),
            is_classic: self.is_classic(),
        }
    }
}
