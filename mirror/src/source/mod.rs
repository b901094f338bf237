//! A client of the cluster that is mirrored. It only reads, and joins no group.
//!
//! It speaks the versions that Kafka has had since 2.1, and takes the newest that both sides know.

mod connection;
mod groups;
mod partitions;
mod records;
mod sasl;
mod security;
mod settings;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub(crate) use groups::{Group, Position};
pub(crate) use partitions::{Edge, Partition, SourceTopic, Survey};
use rangelog_peer::messages::control::{MirrorSource, SourceTls};
use rangelog_protocol::{Error, Result};
use rangelog_runtime::{Runtime, tls::TlsClient};
pub(crate) use records::Fetched;
pub(crate) use settings::{Resource, Setting};
use tokio::time::timeout;

use self::connection::{Connection, Dialer, Request};
use crate::conflict;

/// A broker that hangs must not keep the mirror from the one that has taken its place.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// Requests that are sent before the first is answered. They are small, so the socket's buffer takes them all.
const PIPELINED: usize = 64;

/// Connections to the source's brokers. A call may be dropped at any point.
pub(crate) struct Source {
    dialer: Dialer,

    /// Whom to ask about the cluster. The last one that answered comes first.
    contacts: Vec<Arc<str>>,
    connections: BTreeMap<Arc<str>, Connection>,
}

impl Source {
    /// It connects only when it is asked something.
    pub async fn new(runtime: &Runtime, MirrorSource { addresses, tls, sasl }: &MirrorSource) -> Result<Self> {
        sasl.iter().try_for_each(|sasl| sasl::check_mechanism(&sasl.mechanism))?;
        let tls = match tls.clone() {
            Some(SourceTls { authorities, chain, key, any_host }) => {
                Some(runtime.blocking(move || TlsClient::new(&authorities, &chain, &key, any_host)).await?)
            }
            None => None,
        };
        let contacts = addresses.iter().map(|address| address.as_str().into()).collect();
        let dialer = Dialer { runtime: runtime.clone(), tls, sasl: sasl.clone() };
        Ok(Self { dialer, contacts, connections: BTreeMap::new() })
    }

    /// A client of the same cluster, with connections of its own.
    pub fn fork(&self) -> Self {
        Self { dialer: self.dialer.clone(), contacts: self.contacts.clone(), connections: BTreeMap::new() }
    }

    /// Asks whichever broker answers.
    async fn ask_any<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        let mut failure = None;
        for _ in 0..self.contacts.len() {
            let broker = self.contacts[0].clone();
            // It goes to the back first, so that one which hangs is not tried first again after a dropped call.
            self.contacts.rotate_left(1);
            match self.ask(&broker, request).await {
                Ok(response) => {
                    self.contacts.rotate_right(1);
                    return Ok(response);
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.expect("a mirror has at least one address"))
    }

    async fn ask<R: Request>(&mut self, broker: &Arc<str>, request: &R) -> Result<R::Response> {
        Ok(self.ask_all(broker, std::slice::from_ref(request)).await?.remove(0))
    }

    async fn ask_all<R: Request>(&mut self, broker: &Arc<str>, requests: &[R]) -> Result<Vec<R::Response>> {
        let at_broker = |error: Error| conflict(format!("the source's broker at {broker}: {error}"));
        let mut responses = Vec::with_capacity(requests.len());
        for requests in requests.chunks(PIPELINED) {
            let mut connection = match self.connections.remove(broker) {
                Some(connection) if connection.is_fresh() => connection,
                _ => within(CONNECT_TIMEOUT, Connection::open(&self.dialer, broker)).await.map_err(at_broker)?,
            };
            responses.extend(within(CALL_TIMEOUT, connection.exchange(requests)).await.map_err(at_broker)?);
            self.connections.insert(broker.clone(), connection);
        }
        Ok(responses)
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.map_err(|_| conflict(format!("it has not answered in {} s", limit.as_secs())))?
}

/// Fails unless Kafka's error `code` is that for no error.
fn check(code: i16) -> Result<()> {
    let meaning = match code {
        0 => return Ok(()),
        1 => "it does not have that offset",
        3 | 100 => "it has no such topic or partition",
        5 | 6 | 74 | 75 | 78 => "the partition is changing its leader",
        14..=16 => "the group is changing its coordinator",
        29 => "its ACLs do not let this login describe, describe the settings of, and read the topic",
        30 => "its ACLs do not let this login describe the group",
        31 => "its ACLs do not let this login describe the cluster",
        56 => "its disk has failed",
        88 => "an open transaction has positions of the group",
        _ => "see Kafka's list of error codes",
    };
    Err(conflict(format!("the source answers with error {code}: {meaning}")))
}
