//! Managing mirrors, which copy topics from Kafka or from another cluster. The results serialize to the JSON that
//! `rangelog mirror` prints.

use std::{fmt, time::Duration};

use rangelog_protocol::{ErrorKind, Result, api};
use serde::Serialize;

use crate::{Client, connection::attempt};

/// How long a node may be busy with the source before it counts as slow.
const SOURCE_TIME: Duration = Duration::from_secs(120);

impl Client {
    /// Starts a mirror. One that exists goes on from where it is, with these options.
    pub async fn start_mirror(&self, name: &str, options: MirrorOptions) -> Result<MirrorPlan> {
        let request = api::StartMirrorRequest { name: name.to_owned(), ..options.0 };
        let response = self.slow_change(SOURCE_TIME, attempt!(mirrors.start_mirror(request))).await.result?;
        Ok(MirrorPlan { topics: response.topics, not_honoured: response.not_honoured })
    }

    /// The name of every mirror.
    pub async fn list_mirrors(&self) -> Result<Vec<String>> {
        Ok(self.query(attempt!(mirrors.list_mirrors(api::ListMirrorsRequest {}))).await?.names)
    }

    /// How far a mirror is behind its source.
    pub async fn mirror_status(&self, name: &str) -> Result<MirrorStatus> {
        let request = api::MirrorRequest { name: name.to_owned() };
        self.call(SOURCE_TIME, attempt!(mirrors.describe_mirror(request))).await.result.map(MirrorStatus::from_api)
    }

    /// Makes a mirror's topics writable. Unless `accept_loss`, it fails with [`ErrorKind::Conflict`] while the source
    /// is still written, is read by a group, or has anything that the mirror lacks.
    pub async fn promote_mirror(&self, name: &str, accept_loss: bool) -> Result<MirrorStatus> {
        let request = api::PromoteMirrorRequest { name: name.to_owned(), accept_loss };
        let called = self.slow_change(SOURCE_TIME, attempt!(mirrors.promote_mirror(request))).await;
        called.result.map(MirrorStatus::from_api)
    }

    /// Stops copying. The topics still take no records. A mirror that was promoted, or has no topics, is forgotten.
    pub async fn stop_mirror(&self, name: &str) -> Result<()> {
        let request = api::MirrorRequest { name: name.to_owned() };
        let called = self.change(attempt!(mirrors.stop_mirror(request))).await;
        match called.result {
            Err(error) if called.in_doubt && error.kind() == ErrorKind::Conflict => Ok(()),
            result => result.map(drop),
        }
    }
}

/// What a mirror copies, and how it reaches its source.
#[derive(Clone)]
#[must_use]
pub struct MirrorOptions(api::StartMirrorRequest);

impl MirrorOptions {
    /// Copies every topic from the brokers at these addresses, which speak Kafka's protocol.
    pub fn new(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(api::StartMirrorRequest {
            addresses: addresses.into_iter().map(Into::into).collect(),
            ..Default::default()
        })
    }

    /// Copies only the topics that are named so.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.0.topics.push(topic.into());
        self
    }

    /// Speaks TLS, and trusts these certificates in DER. With none, each node's system decides. With `any_host`, a
    /// broker's certificate need not name its host.
    pub fn tls(mut self, authorities: Vec<Vec<u8>>, any_host: bool) -> Self {
        let tls = self.0.tls.get_or_insert_default();
        (tls.authorities, tls.any_host) = (authorities.into_iter().map(Into::into).collect(), any_host);
        self
    }

    /// Speaks TLS, and shows the first certificate of `chain`. All is in DER.
    pub fn certificate(mut self, chain: Vec<Vec<u8>>, key: Vec<u8>) -> Self {
        let tls = self.0.tls.get_or_insert_default();
        (tls.chain, tls.key) = (chain.into_iter().map(Into::into).collect(), key.into());
        self
    }

    /// Logs in by `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub fn sasl(mut self, mechanism: &str, user: &str, password: &str) -> Self {
        self.0.sasl =
            Some(api::SourceSasl { mechanism: mechanism.into(), user: user.into(), password: password.into() });
        self
    }

    /// Whether only to say what would be copied, and what would not.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self(api::StartMirrorRequest { dry_run, ..self.0 })
    }
}

impl fmt::Debug for MirrorOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MirrorOptions").field("addresses", &self.0.addresses).finish_non_exhaustive()
    }
}

/// What a mirror carries over, and what it does not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MirrorPlan {
    /// By name.
    pub topics: Vec<String>,
    /// What the source uses that is not carried over, each as a sentence.
    pub not_honoured: Vec<String>,
}

/// What a mirror is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MirrorState {
    /// It copies.
    Running,
    /// Some topic cannot go on. The others are still copied.
    Failed,
    /// An operator has stopped it.
    Stopped,
    /// Its topics are like any others.
    Promoted,
    /// A state of a later release.
    Unknown,
}

impl fmt::Display for MirrorState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A mirror, as it was during the call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MirrorStatus {
    /// Its name.
    pub name: String,
    /// What it is doing.
    pub state: MirrorState,
    /// The addresses that it was given.
    pub from: Vec<String>,
    /// The sum of its topics' lags, if all are known.
    pub lag: Option<u64>,
    /// By name.
    pub topics: Vec<MirrorTopic>,
    /// What has lately been in its way, and is being tried again.
    pub problems: Vec<String>,
}

impl MirrorStatus {
    fn from_api(status: api::MirrorStatus) -> Self {
        let state = match status.state() {
            api::MirrorState::Running => MirrorState::Running,
            api::MirrorState::Failed => MirrorState::Failed,
            api::MirrorState::Stopped => MirrorState::Stopped,
            api::MirrorState::Promoted => MirrorState::Promoted,
            api::MirrorState::Unspecified => MirrorState::Unknown,
        };
        let api::MirrorStatus { name, addresses, lag, topics, problems, state: _ } = status;
        let topic = |api::MirrorTopic { name, partitions, lag, error }| MirrorTopic { name, partitions, lag, error };
        Self { name, state, from: addresses, lag, topics: topics.into_iter().map(topic).collect(), problems }
    }
}

/// One topic of a mirror.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MirrorTopic {
    /// Its name.
    pub name: String,
    /// How many it has here.
    pub partitions: u32,
    /// The offsets of committed records that the source has and the mirror lacks, if that is known.
    pub lag: Option<u64>,
    /// Why it cannot go on, or else why its lag is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
