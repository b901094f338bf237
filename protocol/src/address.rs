//! `HOST:PORT`, wherever it is written: in settings, in a client's list of nodes, or in the metadata.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

/// The longest name that DNS allows.
const MAX_HOST_LEN: usize = 253;

/// A host, as it was spelled, and a port. It is never looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostPort<'a> {
    /// A name or an IP address, without the brackets that IPv6 needs beside a port.
    pub host: &'a str,
    /// The port.
    pub port: u16,
}

impl<'a> HostPort<'a> {
    /// `None` unless the text is a host and a port, and nothing else.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_valid = text.parse::<SocketAddr>().is_ok() || is_name(host);
        Some(Self { host: host.trim_matches(['[', ']']), port: port.parse().ok().filter(|_| is_valid)? })
    }

    /// The same host with another port.
    #[must_use]
    pub fn with_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    fn ip(self) -> Option<IpAddr> {
        self.host.parse().ok().map(|ip: IpAddr| ip.to_canonical())
    }
}

impl fmt::Display for HostPort<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Whether an address can only be this machine. Any name but `localhost` could lead anywhere by the time that it is used.
pub fn is_loopback(address: &str) -> bool {
    HostPort::parse(address)
        .is_some_and(|it| it.host.eq_ignore_ascii_case("localhost") || it.ip().is_some_and(|ip| ip.is_loopback()))
}

/// Whether an address stands for every interface.
pub fn is_wildcard(address: &str) -> bool {
    HostPort::parse(address).and_then(HostPort::ip).is_some_and(|ip| ip.is_unspecified())
}

fn is_name(host: &str) -> bool {
    let is_legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
    // The C library reads digits such as "0" or "10.1" as an address that nobody meant.
    let is_numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
    host.len() <= MAX_HOST_LEN && host.chars().all(is_legal) && (!is_numeric || host.parse::<Ipv4Addr>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_is_written_as_it_was_read() {
        for (text, host) in [("Node_1:7400", "Node_1"), ("127.0.0.1:7400", "127.0.0.1"), ("[::1]:7400", "::1")] {
            assert_eq!(HostPort::parse(text), Some(HostPort { host, port: 7400 }));
            assert_eq!(HostPort::parse(text).unwrap().to_string(), text);
        }
    }

    #[test]
    fn nothing_else_is_an_address() {
        for text in ["", "a", ":1", "http://a:1", "a:1/b", "a:99999", "a b:1", "u@a:1", "::1:1", "[a]:1", "10.1:1"] {
            assert_eq!(HostPort::parse(text), None, "{text}");
        }
    }

    #[test]
    fn loopback_and_wildcards_are_known_in_every_spelling() {
        assert!(["LocalHost:1", "127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].into_iter().all(is_loopback));
        assert!(!["localhost.example:1", "localhost", "0.0.0.0:1"].into_iter().any(is_loopback));
        assert_eq!(["0.0.0.0:1", "[::]:1", "127.0.0.1:1"].map(is_wildcard), [true, true, false]);
    }
}
