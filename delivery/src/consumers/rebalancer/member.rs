//! One member: what is stored of it, its deadlines, and the answers that it waits for.

use bytes::Bytes;
use prost::Message;
use rangelog_peer::messages::{ClassicJoinReply, ClassicJoinRequest, ClassicSyncReply, ClassicVerdict as Verdict};
use tokio::{sync::watch, time::Instant};

use crate::millis;

/// An answer, now or once other members have acted. A request that is repeated meanwhile shares it.
pub type Promise<T> = watch::Receiver<Option<T>>;

pub fn at_once<T>(answer: T) -> Promise<T> {
    watch::channel(Some(answer)).1
}

/// The coordinator's end of a promise, while there is one.
pub struct Awaited<T>(Option<watch::Sender<Option<T>>>);

impl<T> Awaited<T> {
    pub fn is_awaited(&self) -> bool {
        self.0.is_some()
    }

    pub fn promise(&mut self) -> Promise<T> {
        self.0.get_or_insert_default().subscribe()
    }

    pub fn answer(&mut self, answer: T) {
        if let Some(sender) = self.0.take() {
            sender.send_replace(Some(answer));
        }
    }
}

/// What is kept of a member across a failover. This is a stored format.
#[derive(Clone, PartialEq, Message)]
pub struct Profile {
    #[prost(string, optional, tag = "1")]
    pub instance: Option<String>,
    #[prost(string, tag = "2")]
    pub client_id: String,
    #[prost(string, tag = "3")]
    pub host: String,
    #[prost(uint32, tag = "4")]
    pub session_timeout_ms: u32,
    #[prost(uint32, tag = "5")]
    pub rebalance_timeout_ms: u32,
    #[prost(message, repeated, tag = "6")]
    pub protocols: Vec<Protocol>,
    /// The latest assignment, which in a rebalance is that of the generation before.
    #[prost(bytes = "bytes", tag = "7")]
    pub assignment: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Protocol {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub metadata: Bytes,
}

impl Profile {
    /// That of the sender of `request`. `earlier` is the sender's last, unless it is a newcomer.
    pub fn of(request: &ClassicJoinRequest, earlier: Option<&Self>) -> Self {
        // Copied, since a slice would keep alive the whole buffer that the call arrived in.
        let protocols = request.protocols.iter().map(|it| (it.name.clone(), Bytes::copy_from_slice(&it.metadata)));
        Self {
            instance: earlier.map_or(&request.instance, |earlier| &earlier.instance).clone(),
            client_id: request.client_id.clone(),
            host: request.host.clone(),
            session_timeout_ms: request.session_timeout_ms,
            rebalance_timeout_ms: request.rebalance_timeout_ms,
            protocols: protocols.map(|(name, metadata)| Protocol { name, metadata }).collect(),
            assignment: earlier.map(|earlier| earlier.assignment.clone()).unwrap_or_default(),
        }
    }

    pub fn metadata(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|it| it.name == protocol).map(|it| &it.metadata)
    }
}

pub struct Member {
    pub profile: Profile,
    pub join: Awaited<ClassicJoinReply>,
    pub sync: Awaited<ClassicSyncReply>,
    /// When it must have sent its sync, or a stuck member could keep its ranges by heartbeats alone.
    pub sync_by: Option<Instant>,
    last_heard: Instant,
}

impl Member {
    pub fn new(profile: Profile, now: Instant) -> Self {
        Self { profile, join: Awaited(None), sync: Awaited(None), sync_by: None, last_heard: now }
    }

    pub fn renew(&mut self, now: Instant) {
        self.last_heard = now;
    }

    /// When it is to be removed. A client cannot send heartbeats while it waits for an answer.
    pub fn deadline(&self) -> Option<Instant> {
        let session_end = self.last_heard + millis(self.profile.session_timeout_ms);
        let is_waiting = self.join.is_awaited() || self.sync.is_awaited();
        (!is_waiting).then(|| self.sync_by.map_or(session_end, |sync_by| sync_by.min(session_end)))
    }

    /// Ends whatever it waits for.
    pub fn turn_away(&mut self, id: &str, verdict: Verdict) {
        self.join.answer(refused_join(id, verdict));
        self.sync.answer(refused_sync(verdict));
    }
}

/// A client takes up its invitation at once, unless the answer was lost, as it may be when a node dies. Waiting out the
/// session for such a client would stop the whole group for that long.
pub const EXPECTED_MS: u32 = 3000;

/// A member id that was given out, and has not been joined with yet. Kafka calls this a pending member.
pub struct Invitation {
    pub timeout_ms: u32,
    pub expires: Instant,
    /// Until when a rebalance would wait for the invited client.
    pub expected_until: Option<Instant>,
}

impl Invitation {
    pub fn new(timeout_ms: u32, now: Instant) -> Self {
        Self { timeout_ms, expires: now + millis(timeout_ms), expected_until: Some(now + millis(EXPECTED_MS)) }
    }

    pub fn deadline(&self) -> Instant {
        self.expected_until.map_or(self.expires, |until| until.min(self.expires))
    }
}

pub fn refused_join(member: &str, verdict: Verdict) -> ClassicJoinReply {
    ClassicJoinReply { verdict: verdict.into(), member: member.to_owned(), generation: -1, ..Default::default() }
}

pub fn refused_sync(verdict: Verdict) -> ClassicSyncReply {
    ClassicSyncReply { verdict: verdict.into(), ..Default::default() }
}
