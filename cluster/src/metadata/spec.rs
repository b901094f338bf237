//! What a caller asks of a topic, the command that it becomes, and a dry run of that command.

use std::collections::BTreeMap;

use rangelog_peer::messages::control::{AlterTopic, CreateTopic};
use rangelog_protocol::{NodeLabel, Result};

use super::{Metadata, to_labels, to_settings};

/// A topic to create.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NewTopic {
    /// Its name.
    pub name: String,
    /// How many ranges it has. By default, one.
    pub ranges: Option<u32>,
    /// How many copies each segment has. By default three, or one per member if there are fewer.
    pub replicas: Option<u32>,
    /// Settings other than the defaults.
    pub settings: BTreeMap<String, String>,
    /// Whether its ranges split and merge.
    pub elastic: bool,
    /// The first offset of each range, or none if all start at 0.
    pub starts: Vec<u64>,
    /// The nodes of each range, or none if segments are placed afresh.
    pub assignments: Vec<Vec<NodeLabel>>,
}

/// A change to a topic. What it does not mention stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicChange {
    /// How many ranges it is to have, which cannot be fewer than it has.
    pub ranges: Option<u32>,
    /// How many copies each segment is to have, old ones included.
    pub replicas: Option<u32>,
    /// Settings to change. An empty value restores the default.
    pub settings: BTreeMap<String, String>,
    /// The nodes of each added range, or none.
    pub assignments: Vec<Vec<NodeLabel>>,
}

impl NewTopic {
    /// The leader fills in the placements.
    pub(crate) fn to_command(&self) -> CreateTopic {
        CreateTopic {
            name: self.name.clone(),
            ranges: self.ranges.unwrap_or(1),
            replicas: self.replicas,
            settings: to_settings(&self.settings),
            elastic: self.elastic,
            starts: self.starts.clone(),
            assignments: self.assignments.iter().map(|nodes| to_labels(nodes)).collect(),
            placements: vec![],
        }
    }
}

impl TopicChange {
    pub(crate) fn to_command(&self, name: &str) -> AlterTopic {
        AlterTopic {
            name: name.to_owned(),
            ranges: self.ranges,
            replicas: self.replicas,
            settings: to_settings(&self.settings),
            assignments: self.assignments.iter().map(|nodes| to_labels(nodes)).collect(),
            placements: vec![],
        }
    }
}

impl Metadata {
    /// How many replicas the topic would have, or why it could not be created.
    pub fn could_create(&self, spec: &NewTopic) -> Result<u32> {
        self.check_create(&spec.to_command()).map(|growth| growth.replicas)
    }

    /// Fails with the error that this change to the topic would get.
    pub fn could_alter(&self, name: &str, change: &TopicChange) -> Result<()> {
        self.check_alter(&change.to_command(name)).map(drop)
    }
}
