//! Loopback ports that belong to one test, also while the node that uses them is down.

use std::{fmt, io, net::SocketAddr};

use tokio::net::TcpSocket;

/// A port that the system gives to nobody else, but that a node may listen on.
///
/// Linux lets sockets with `SO_REUSEADDR` share a port while at most one of them listens. Other systems do not, so
/// there the port is only known to have been free.
pub struct Port {
    address: SocketAddr,
    _claim: Option<TcpSocket>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::claim(0).expect("a free port")
    }

    fn claim(port: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        // Sharing is allowed only after the bind, so that this cannot join another test's claim.
        socket.bind(([127, 0, 0, 1], port).into())?;
        socket.set_reuseaddr(true)?;
        Ok(Self { address: socket.local_addr()?, _claim: cfg!(target_os = "linux").then_some(socket) })
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}

/// A `RANGELOG_PORT_OFFSET` under which the ports of some nodes are reserved.
pub struct PortOffset {
    /// Each node's gRPC and HTTP ports.
    pub nodes: Vec<(Port, Port)>,
    /// Each node's Kafka port.
    pub kafka: Vec<Port>,
    offset: i32,
}

impl PortOffset {
    pub fn reserve(nodes: i32) -> Self {
        let attempt = || {
            let offset = i32::from(Port::reserve().number()) - 7400;
            let claim = |port: i32| Port::claim(u16::try_from(port + offset).ok()?).ok();
            let kafka = (1..=nodes).map(|node| claim(9091 + node)).collect::<Option<_>>()?;
            let nodes = (1..=nodes).map(|node| claim(7390 + 10 * node).zip(claim(7392 + 10 * node)));
            Some(Self { nodes: nodes.collect::<Option<_>>()?, kafka, offset })
        };
        (0..1000).find_map(|_| attempt()).expect("a run of free ports")
    }
}

impl fmt::Display for PortOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offset.fmt(f)
    }
}
