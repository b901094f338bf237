//! A network with no delays and no faults, for unit tests of a few nodes on one paused executor.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use rangelog_protocol::NodeLabel;
use tokio::sync::mpsc;

use super::Machine;
use crate::network::{Listener, Network, Stream};

const BUFFER_BYTES: usize = 256 << 10;
const BACKLOG: usize = 64;
const NOWHERE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

/// Connects whoever shares a clone of it. Any text is an address.
#[derive(Clone, Default)]
pub struct Loopback(Arc<Mutex<BTreeMap<String, mpsc::Sender<Stream>>>>);

impl Loopback {
    /// A machine on this network.
    pub fn machine(&self, label: u32) -> Machine {
        Machine { network: Arc::new(self.clone()), ..Machine::new(NodeLabel(label), label.into()) }
    }
}

impl Network for Loopback {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        let (near, far) = tokio::io::duplex(BUFFER_BYTES);
        let accepted = self.0.lock().get(address).is_some_and(|backlog| backlog.try_send(Box::new(far)).is_ok());
        Box::pin(async move {
            if accepted { Ok(Box::new(near) as _) } else { Err(io::ErrorKind::ConnectionRefused.into()) }
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        let (backlog, arrivals) = mpsc::channel(BACKLOG);
        self.0.lock().insert(address.to_owned(), backlog);
        Box::pin(async move { Ok(Box::new(Arrivals(arrivals.into())) as _) })
    }
}

struct Arrivals(tokio::sync::Mutex<mpsc::Receiver<Stream>>);

impl Listener for Arrivals {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(async move { Ok((self.0.lock().await.recv().await.ok_or(io::ErrorKind::AddrNotAvailable)?, NOWHERE)) })
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(NOWHERE)
    }
}
