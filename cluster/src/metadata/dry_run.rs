//! Says whether a change to a topic would be refused, without proposing it.

use rangelog_peer::messages::control::{AlterTopic, CreateTopic};
use rangelog_protocol::Result;

use super::{Metadata, to_labels, to_settings};
use crate::{NewTopic, TopicChange};

impl Metadata {
    /// How many replicas the topic would have, or why it could not be created.
    pub fn could_create(&self, spec: &NewTopic) -> Result<u32> {
        let name = spec.name.clone();
        let ranges = spec.ranges.unwrap_or(1);
        let settings = to_settings(&spec.settings);
        let create = CreateTopic {
            name,
            ranges,
            replicas: spec.replicas,
            settings,
            elastic: spec.elastic,
            starts: spec.starts.clone(),
            assignments: spec.assignments.iter().map(|nodes| to_labels(nodes)).collect(),
            placements: vec![],
        };
        self.check_create(&create).map(|growth| growth.replicas)
    }

    /// Why the topic could not be changed so, if it could not.
    pub fn could_alter(&self, name: &str, change: &TopicChange) -> Result<()> {
        let ranges = change.ranges;
        let replicas = change.replicas;
        let settings = to_settings(&change.settings);
        let assignments = change.assignments.iter().map(|nodes| to_labels(nodes)).collect();
        let alter = AlterTopic { name: name.to_owned(), ranges, replicas, settings, assignments, placements: vec![] };
        self.check_alter(&alter).map(drop)
    }
}
