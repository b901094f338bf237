//! Binds a node's addresses. That comes before anything else, so that a port in use changes nothing.

use std::{collections::BTreeMap, fmt, io, net::SocketAddr};

use rangelog_protocol::{ErrorKind, Result, address::HostPort};
use rangelog_runtime::{network::Listener, tls::Tls};

use crate::{Settings, settings::listeners::UNNAMED};

/// Where a node listens, with the ports that the system chose for those set to 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// The gRPC API.
    pub grpc: SocketAddr,
    /// Calls from other nodes.
    pub peer: SocketAddr,
    /// The console, health checks and metrics, unless they are off.
    pub http: Option<SocketAddr>,
    /// Kafka's protocol, by the name of the listener.
    pub kafka: BTreeMap<String, SocketAddr>,
}

impl Addresses {
    /// Writes the chosen ports into `settings`, which keep their hosts as the user spelled them.
    pub(crate) fn pin(&self, settings: &mut Settings) {
        let pin = |address: &mut String, bound: SocketAddr| {
            if let Some(wanted) = HostPort::parse(address) {
                *address = wanted.with_port(bound.port()).to_string();
            }
        };
        pin(&mut settings.listen, self.grpc);
        pin(&mut settings.peer_listen, self.peer);
        if let Some((address, bound)) = settings.http_listen.as_mut().zip(self.http) {
            pin(address, bound);
        }
        settings.kafka_listen.values_mut().zip(self.kafka.values()).for_each(|(address, &bound)| pin(address, bound));
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gRPC {}, peers {}", self.grpc, self.peer)?;
        self.http.map_or(Ok(()), |http| write!(f, ", HTTP {http}"))?;
        self.kafka.iter().try_for_each(|(name, address)| match name.as_str() {
            UNNAMED => write!(f, ", Kafka {address}"),
            _ => write!(f, ", Kafka {name}={address}"),
        })
    }
}

pub(crate) struct Listeners {
    pub grpc: Box<dyn Listener>,
    pub peer: Box<dyn Listener>,
    pub http: Option<Box<dyn Listener>>,
    pub kafka: Vec<(String, Box<dyn Listener>)>,
    pub addresses: Addresses,
}

/// An address that could not be bound.
pub(crate) struct Unbound {
    pub address: String,
    pub cause: io::Error,
    flag: &'static str,
}

impl From<Unbound> for rangelog_protocol::Error {
    fn from(Unbound { address, cause, flag }: Unbound) -> Self {
        let (cause, remedy) = match cause.kind() {
            io::ErrorKind::AddrInUse => {
                ("the port is in use".to_owned(), "stop the program that has it, or choose another port")
            }
            io::ErrorKind::PermissionDenied => (cause.to_string(), "choose a port above 1023"),
            _ => (cause.to_string(), "name an address of this machine"),
        };
        ErrorKind::InvalidArgument.error(format!("cannot listen on {address}: {cause}; {remedy} with {flag}"))
    }
}

impl Listeners {
    /// Puts TLS on the listeners that have a certificate.
    pub(crate) fn secured(self, for_clients: Option<&Tls>, for_peers: Option<&Tls>) -> Self {
        let secure = |tls: Option<&Tls>, listener, protocol| match tls {
            Some(tls) => tls.listener(listener, protocol),
            None => listener,
        };
        Self {
            grpc: secure(for_clients, self.grpc, Some("h2")),
            peer: secure(for_peers, self.peer, None),
            http: self.http.map(|listener| secure(for_clients, listener, Some("http/1.1"))),
            kafka: self.kafka.into_iter().map(|(name, listener)| (name, secure(for_clients, listener, None))).collect(),
            addresses: self.addresses,
        }
    }

    /// Binds through the real network, for a node that has no runtime yet because it has not touched its disk.
    pub(crate) async fn bind_tcp(settings: &Settings) -> Result<Self, Unbound> {
        Self::bind(settings, |address| async move { Ok(Box::new(tokio::net::TcpListener::bind(address).await?) as _) })
            .await
    }

    pub(crate) async fn bind<'a, F>(settings: &'a Settings, listen: impl Fn(&'a str) -> F) -> Result<Self, Unbound>
    where
        F: Future<Output = io::Result<Box<dyn Listener>>>,
    {
        let (grpc, grpc_address) = bound(listen(&settings.listen).await, &settings.listen, "--listen")?;
        let (peer, peer_address) = bound(listen(&settings.peer_listen).await, &settings.peer_listen, "--peer-listen")?;
        let (http, http_address) = match &settings.http_listen {
            Some(address) => Some(bound(listen(address).await, address, "--http-listen")?),
            None => None,
        }
        .unzip();
        let mut kafka = Vec::new();
        let mut kafka_addresses = BTreeMap::new();
        for (name, address) in &settings.kafka_listen {
            let (listener, address) = bound(listen(address).await, address, "--kafka-listen")?;
            kafka.push((name.clone(), listener));
            kafka_addresses.insert(name.clone(), address);
        }
        let addresses =
            Addresses { grpc: grpc_address, peer: peer_address, http: http_address, kafka: kafka_addresses };
        Ok(Self { grpc, peer, http, kafka, addresses })
    }
}

fn bound(
    listener: io::Result<Box<dyn Listener>>,
    address: &str,
    flag: &'static str,
) -> Result<(Box<dyn Listener>, SocketAddr), Unbound> {
    let bound = listener.and_then(|listener| listener.local_address().map(|address| (listener, address)));
    bound.map_err(|cause| Unbound { address: address.to_owned(), cause, flag })
}
