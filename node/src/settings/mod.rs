//! A node's settings, and where they come from: flags, which beat `RANGELOG_*` variables, which beat a TOML file.
//!
//! Every source is reduced to keys and text, and goes through the one [`table`]. So a setting is spelled, bounded and
//! refused in the same way wherever it is written.

mod file;
pub(crate) mod listeners;
mod security;
pub(crate) mod sources;
mod table;
#[cfg(test)]
mod tests;
mod values;

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use rangelog_broker::BrokerConfig;
use rangelog_cluster::ClusterConfig;
use rangelog_frontends::kafka::ClassicSettings;
use rangelog_protocol::{
    Error, ErrorKind, NodeLabel, Result, address::is_wildcard, topic::TopicSettings, units::nearest,
};
use rangelog_replication::StoreConfig;
use rangelog_runtime::objects::{self, Endpoint, Location, ObjectStore};

pub use self::security::Security;
use self::table::{Setting, TABLE};

/// All that can be set on a node. The default is a whole cluster of one, on loopback.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where `serve` keeps the node's data. A [`Node`](crate::Node) uses the disk of the runtime that it is given.
    pub data_dir: PathBuf,
    /// The label that `serve` gives the node. A [`Node`](crate::Node) uses the label of the runtime that it is given.
    pub node_id: NodeLabel,
    /// The failure domain that the node is in.
    pub rack: Option<String>,
    /// Where the gRPC API listens.
    pub listen: String,
    /// Where the node listens for other nodes.
    pub peer_listen: String,
    /// Where the console, health checks and metrics are served, if anywhere.
    pub http_listen: Option<String>,
    /// The sites whose pages may produce and consume over HTTP.
    pub http_origins: Vec<String>,
    /// The address by which clients reach the node, if it is not `listen`.
    pub advertise: Option<String>,
    /// The address by which other nodes reach the node, if it is not `peer_listen`.
    pub peer_advertise: Option<String>,
    /// Where Kafka's protocol is served, by the name of the listener.
    pub kafka_listen: BTreeMap<String, String>,
    /// The addresses by which Kafka's clients reach those listeners, where they are not the listening ones.
    pub kafka_advertise: BTreeMap<String, String>,
    /// What the members of Kafka's consumer groups are allowed.
    pub kafka_groups: ClassicSettings,
    /// The founders' peer addresses. With none, a node with an empty disk founds a cluster by itself.
    pub peers: BTreeMap<NodeLabel, String>,
    /// Who may use the node, and how its connections are protected.
    pub security: Security,
    /// The most gRPC connections, and the most Kafka connections.
    pub max_connections: u32,
    /// The object store that `serve` gives the node, if it is not the directory `tier` in its data directory.
    pub tier_url: Option<Location>,
    /// That store's server, if it is not Amazon's.
    pub tier_endpoint: Option<Endpoint>,
    /// Tunes the journal and the segment files.
    pub store: StoreConfig,
    /// Tunes producing, reading and repair.
    pub broker: BrokerConfig,
    /// Tunes the control plane. Its rack, addresses and founders are ignored in favour of the fields above.
    pub cluster: ClusterConfig,
    /// How `serve` and `dev` write their log. A [`Node`](crate::Node) leaves the log to the program that runs it.
    pub log_format: LogFormat,
}

/// How the log is written. In either format an event is one line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogFormat {
    /// For people.
    #[default]
    Text,
    /// An object for each event.
    Json,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data_dir: "./rangelog-data".into(),
            node_id: NodeLabel(1),
            rack: None,
            listen: "127.0.0.1:7400".to_owned(),
            peer_listen: "127.0.0.1:7401".to_owned(),
            http_listen: Some("127.0.0.1:7402".to_owned()),
            http_origins: Vec::new(),
            advertise: None,
            peer_advertise: None,
            kafka_listen: [(listeners::UNNAMED.to_owned(), "127.0.0.1:9092".to_owned())].into(),
            kafka_advertise: BTreeMap::new(),
            kafka_groups: ClassicSettings::default(),
            peers: BTreeMap::new(),
            security: Security::default(),
            max_connections: 10_000,
            tier_url: None,
            tier_endpoint: None,
            store: StoreConfig::default(),
            broker: BrokerConfig::default(),
            cluster: ClusterConfig::default(),
            log_format: LogFormat::default(),
        }
    }
}

impl Settings {
    /// Changes one setting, as `--set KEY=VALUE` does. If it fails, nothing is changed.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let setting = find(key)?;
        (setting.set)(self, value).map_err(|error| error.context(setting.key))
    }

    /// The object store that these settings name. It is not yet known to work.
    pub fn objects(&self) -> Result<Arc<dyn ObjectStore>> {
        let location = self.tier_url.clone().unwrap_or_else(|| Location::Directory(self.data_dir.join("tier")));
        if self.tier_endpoint.is_some() && matches!(location, Location::Directory(_)) {
            return Err(invalid(
                "tier.endpoint names a server, so tier.url must name its bucket as s3://BUCKET/PREFIX",
            ));
        }
        // Making it would hide a misspelt name, or a mount that has failed.
        if let Some(Location::Directory(path)) = &self.tier_url
            && !path.is_dir()
        {
            return Err(invalid(format!("tier.url names {path:?}, which is no directory; make it, or mount it")));
        }
        objects::open(&location, self.tier_endpoint.as_ref())
    }

    /// Refuses settings that are each valid, but could not work together.
    pub(crate) fn check(&self) -> Result<()> {
        if self.peer_advertise.is_none() && is_wildcard(&self.peer_listen) {
            let example = self.peers.get(&self.node_id).map_or("HOST:PORT", String::as_str);
            return Err(invalid(format!(
                "this node would tell its peers to reach it at {}, a wildcard that leads each of them to itself; \
                 name an address of this machine with --peer-advertise {example}",
                self.peer_listen
            )));
        }
        self.check_kafka_listeners()?;
        self.check_security()
    }
}

fn find(key: &str) -> Result<&'static Setting> {
    // Flags are written with '-' and keys with '_', and nobody should have to remember which.
    let wanted = key.trim().replace('-', "_");
    TABLE.iter().find(|setting| setting.key == wanted).ok_or_else(|| {
        let shown: String = key.chars().take(60).collect();
        if TopicSettings::default().entries().iter().any(|(name, _)| *name == wanted) {
            return invalid(format!(
                "{shown} is a setting of a topic, not of a node; use `rangelog topic alter --set`"
            ));
        }
        let near = nearest(&shown.to_lowercase(), TABLE.iter().map(|setting| setting.key)).unwrap_or_default();
        invalid(format!("there is no setting {shown:?}; did you mean {near}?"))
    })
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}
