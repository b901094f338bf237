//! Decides how a connection ends when its node stops, so that producers neither wait nor lose anything.
//!
//! By then other nodes lead this one's partitions, and it takes no new connections. Clients need one of two things.
//!
//! Most are *redirected*: their produces are refused with `NOT_LEADER_OR_FOLLOWER`, and the connection stays open for
//! them to ask for metadata. Were it closed first, librdkafka might have no other, and not ask for up to a second.
//!
//! KafkaJS must never be refused. It retries a `send` only at the nodes that have not answered it yet, and so drops the
//! records of a partition that has moved to one that has. Its connection is closed at a lull, and it finds out before
//! its next `send` begins. To make such a lull, the other nodes answer it late. Should it have written a request all the
//! same, that is stored, though it cannot be answered.

use std::time::Duration;

use tokio::time::Instant;

use crate::kafka::requests::{API_VERSIONS, METADATA};

/// The silence that shows a client not to be sending one request after another.
const LULL: Duration = Duration::from_millis(20);
/// How much later the other nodes answer meanwhile.
pub(super) const DELAY: Duration = Duration::from_millis(100);
/// How long a client has to ask for metadata after it was redirected, or to notice that its connection was closed.
const GRACE: Duration = Duration::from_millis(250);
/// How long a stopping node waits for a producer's next produce, and then how long it waits for a lull.
const PATIENCE: Duration = Duration::from_secs(1);
/// KafkaJS does not say what it is. It is among the clients that know neither of these versions.
const FIRST_NAMED_API_VERSIONS: i16 = 3;
const FIRST_RECENT_PRODUCE: i16 = 8;

#[derive(Default)]
pub(in crate::kafka) struct Drain {
    is_recent: bool,
    is_librdkafka: bool,
    stage: Stage,
    /// When the first produce came to the stopping node.
    busy_since: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    NoProducer,
    Producing,
    Redirected,
    /// Nothing more is sent, and the client's last requests are still read.
    HungUp,
}

/// Which node is stopping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stopping {
    Nobody,
    /// A member is handing over its work, or draining its connections.
    Member,
    /// This node is draining its connections.
    ThisNode,
}

/// What to do with a produce.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action {
    Take,
    /// Answer after [`DELAY`].
    TakeAndDelay,
    Redirect,
    /// The client leaves no lull. It is waiting for this answer, so at least it is not about to write.
    HangUpAndTake,
}

impl Drain {
    pub fn on_api_versions(&mut self, version: i16, software: &str) {
        self.is_recent |= version >= FIRST_NAMED_API_VERSIONS;
        self.is_librdkafka |= software.contains("rdkafka") || software.starts_with("confluent-kafka");
    }

    /// Whether the client has named itself as librdkafka, or as one of the libraries that wrap it.
    pub fn is_librdkafka(&self) -> bool {
        self.is_librdkafka
    }

    /// Whether the client is one like librdkafka or Java's, which can be redirected, and can take a new producer epoch.
    pub fn is_recent_client(&self) -> bool {
        self.is_recent
    }

    /// Whether a stopping node still answers this request, which is not a produce.
    pub(super) fn answers(&self, key: i16) -> bool {
        [API_VERSIONS, METADATA].contains(&key) && self.stage != Stage::HungUp
    }

    /// A client that wants no answer cannot be told anything.
    pub(super) fn on_produce(&mut self, version: i16, wants_answer: bool, stopping: Stopping) -> Action {
        self.is_recent |= version >= FIRST_RECENT_PRODUCE;
        if self.stage == Stage::HungUp {
            return Action::Take;
        }
        self.stage = Stage::Producing;
        match stopping {
            Stopping::Member if wants_answer && !self.is_recent => Action::TakeAndDelay,
            Stopping::Nobody | Stopping::Member => Action::Take,
            Stopping::ThisNode if wants_answer && self.is_recent => {
                self.stage = Stage::Redirected;
                Action::Redirect
            }
            Stopping::ThisNode if self.busy_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE => Action::Take,
            Stopping::ThisNode => Action::HangUpAndTake,
        }
    }

    /// How long a stopping node lets the client be silent, once all its requests are answered.
    pub(super) fn silence(&self) -> Duration {
        match self.stage {
            // Wait for a produce: only that can be redirected, and just after one the next is furthest away.
            Stage::Producing if self.busy_since.is_none() => PATIENCE,
            Stage::Redirected | Stage::HungUp => GRACE,
            Stage::NoProducer | Stage::Producing => LULL,
        }
    }

    /// Notes that nothing more is sent, and says whether the connection was open until now.
    pub(super) fn hang_up(&mut self) -> bool {
        std::mem::replace(&mut self.stage, Stage::HungUp) != Stage::HungUp
    }
}
