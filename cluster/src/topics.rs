//! Creating, changing and deleting topics.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::messages::{control as wire, control::command::Kind};
use rangelog_protocol::{ErrorKind, NodeLabel, Result, topic::check_name};

use crate::{
    Cluster, Topic,
    metadata::{INTERNAL_TOPIC, check_first_width, check_settings, to_labels, to_settings},
};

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

impl Cluster {
    /// Creates a topic.
    pub async fn create_topic(&self, spec: NewTopic) -> Result<Arc<Topic>> {
        check_name(&spec.name)?;
        let name = spec.name.clone();
        let settings = check_settings(to_settings(&spec.settings))?;
        let ranges = spec.ranges.unwrap_or(1);
        let replicas = spec.replicas;
        let elastic = spec.elastic;
        let create = wire::CreateTopic {
            name,
            ranges,
            replicas,
            settings,
            elastic,
            starts: spec.starts,
            assignments: spec.assignments.iter().map(|nodes| to_labels(nodes)).collect(),
            placements: vec![],
        };
        check_first_width(&create)?;
        self.once(Kind::CreateTopic(create)).await?;
        self.changed_topic(&spec.name)
    }

    /// The internal topic, which is created with this many ranges unless it exists. It keeps its records for ever.
    pub async fn create_internal_topic(&self, ranges: u32) -> Result<Arc<Topic>> {
        // What its coordinators trim is freed a segment at a time, so segments are small.
        let settings = [("retention.ms", "-1"), ("segment.bytes", "32MiB")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        let name = INTERNAL_TOPIC.to_owned();
        let settings = settings.into();
        let create = wire::CreateTopic { name, ranges, settings: to_settings(&settings), ..Default::default() };
        let metadata = match self.once(Kind::CreateTopic(create)).await {
            Err(error) if error.kind() == ErrorKind::TopicExists => self.refresh().await?,
            created => created.map(|()| self.metadata())?,
        };
        metadata
            .internal_topic()
            .cloned()
            .ok_or_else(|| ErrorKind::Unavailable.error("its creation is not applied yet"))
    }

    /// Changes a topic. Its segments follow a new replica count in the background.
    pub async fn alter_topic(&self, name: &str, change: TopicChange) -> Result<Arc<Topic>> {
        check_name(name)?;
        let ranges = change.ranges;
        let replicas = change.replicas;
        let settings = check_settings(to_settings(&change.settings))?;
        let assignments = change.assignments.iter().map(|nodes| to_labels(nodes)).collect();
        let alter =
            wire::AlterTopic { name: name.to_owned(), ranges, replicas, settings, assignments, placements: vec![] };
        self.once(Kind::AlterTopic(alter)).await?;
        self.changed_topic(name)
    }

    /// Deletes a topic and its records.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.once(Kind::DeleteTopic(wire::DeleteTopic { name: name.to_owned() })).await
    }

    fn changed_topic(&self, name: &str) -> Result<Arc<Topic>> {
        let why = || format!("topic {name:?} was deleted right after this change");
        self.metadata().topic(name).cloned().ok_or_else(|| ErrorKind::UnknownTopic.error(why()))
    }
}
