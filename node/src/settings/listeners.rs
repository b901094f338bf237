//! Kafka's named listeners. A client is given the addresses of the listener that it came in by, on every node.

use std::collections::BTreeMap;

use rangelog_protocol::{
    Result,
    address::{HostPort, is_wildcard},
};

use super::{
    Settings, invalid,
    values::{Address, Kind},
};

/// The name of the listener that is given none.
pub(crate) const UNNAMED: &str = "default";
const MAX_LISTENERS: usize = 16;
const MAX_NAME_LEN: usize = 64;

/// Addresses by name, or none: that is written as the given word, or as nothing.
pub(super) struct Named(pub Address, pub &'static str);

impl Kind<BTreeMap<String, String>> for Named {
    fn parse(&self, text: &str) -> Result<BTreeMap<String, String>> {
        let mut listeners = BTreeMap::new();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty() && text != self.1) {
            let (name, address) = entry.split_once('=').unwrap_or((UNNAMED, entry));
            // Kafka's names are usually in capitals, and do not differ by case.
            let name = name.trim().to_ascii_lowercase();
            let is_legal = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'));
            if !is_legal || !(1..=MAX_NAME_LEN).contains(&name.len()) {
                return Err(invalid(format!("{entry:?} has no legal name; use ASCII letters, digits, '-' or '_'")));
            }
            if listeners.insert(name.clone(), self.0.parse(address.trim())?).is_some() {
                return Err(invalid(format!("two listeners are called {name}; name each, as in inside=HOST:PORT")));
            }
        }
        if listeners.len() > MAX_LISTENERS {
            return Err(invalid(format!("there are {} listeners; use at most {MAX_LISTENERS}", listeners.len())));
        }
        Ok(listeners)
    }

    fn format(&self, listeners: &BTreeMap<String, String>) -> String {
        let entries = listeners.iter().map(|(name, address)| match name.as_str() {
            UNNAMED => address.clone(),
            _ => format!("{name}={address}"),
        });
        if listeners.is_empty() { self.1.to_owned() } else { entries.collect::<Vec<_>>().join(",") }
    }

    fn accepts(&self) -> String {
        let list = "[NAME=]HOST:PORT,...";
        if self.1.is_empty() { list.to_owned() } else { format!("{list} or {}", self.1) }
    }
}

impl Settings {
    pub(super) fn check_kafka_listeners(&self) -> Result<()> {
        match self.kafka_advertise.iter().find(|(name, _)| !self.kafka_listen.contains_key(*name)) {
            Some((name, address)) => Err(invalid(format!(
                "{address} is advertised for the Kafka listener {name:?}, which this node does not have; \
                 give --kafka-listen and --kafka-advertise the same NAME="
            ))),
            None => Ok(()),
        }
    }

    /// What clients are told for each listener. A wildcard would lead each to itself, so another host stands in.
    pub(crate) fn kafka_addresses(&self) -> BTreeMap<String, String> {
        let reachable = self.advertise.as_ref().or(self.peer_advertise.as_ref()).unwrap_or(&self.peer_listen);
        let advertised = |name: &String, listening: &String| {
            let parts = HostPort::parse(reachable).zip(HostPort::parse(listening)).filter(|_| is_wildcard(listening));
            let default = parts.map_or_else(|| listening.clone(), |(host, own)| host.with_port(own.port).to_string());
            self.kafka_advertise.get(name).cloned().unwrap_or(default)
        };
        self.kafka_listen.iter().map(|(name, listening)| (name.clone(), advertised(name, listening))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advertised(assignments: &[(&str, &str)]) -> Result<String> {
        let mut settings = Settings::default();
        assignments.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        settings.check_kafka_listeners().map(|()| Named(Address::Reachable, "").format(&settings.kafka_addresses()))
    }

    #[test]
    fn a_listener_advertises_its_own_address_unless_told_otherwise_and_never_a_wildcard() {
        let listen = ("kafka_listen", "0.0.0.0:1,INSIDE=0.0.0.0:2,lan=10.0.0.1:3");
        let others = [listen, ("kafka_advertise", "inside=node1:9"), ("advertise", "example.com:7400")];
        assert_eq!(advertised(&others).unwrap(), "example.com:1,inside=node1:9,lan=10.0.0.1:3");
        assert_eq!(advertised(&[("kafka_listen", "off")]).unwrap(), "");
    }

    #[test]
    fn a_name_that_is_repeated_or_has_no_listener_is_refused() {
        assert!(advertised(&[("kafka_listen", "a:1,b:2")]).unwrap_err().message().contains("name each"));
        assert!(advertised(&[("kafka_advertise", "outside=a:1")]).unwrap_err().message().contains("\"outside\""));
    }
}
