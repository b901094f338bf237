//! Finding topics and ranges by the names that clients use.

use std::sync::Arc;

use rangelog_cluster::{Cluster, Metadata, NewTopic, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, ErrorKind, Result, topic::check_name};

/// Finds topics by name, and knows how this node makes new ones.
#[derive(Clone)]
pub struct Topics {
    pub(crate) cluster: Cluster,
    /// Whether a produce creates its topic.
    pub auto_create: bool,
    /// How many ranges a new topic has, unless its creator says.
    pub default_ranges: u32,
    /// The fewest replicas that a Kafka client's new topic gets, if the cluster has as many nodes.
    pub min_replicas: u32,
}

impl Topics {
    /// The topic of this name. It is called unknown only after fresh metadata says so, since it may have been
    /// created a moment ago through another node.
    pub async fn get(&self, name: &str) -> Result<Arc<Topic>> {
        if let Some(topic) = self.cluster.metadata().topic(name) {
            return Ok(topic.clone());
        }
        check_name(name)?;
        let unknown = format!("topic {name} does not exist; create it with `rangelog topic create {name}`");
        self.cluster.refresh().await?.topic(name).cloned().ok_or_else(|| ErrorKind::UnknownTopic.error(unknown))
    }

    /// The topic of this name, created with the default settings if `topics.auto_create` allows.
    pub async fn get_or_create(&self, name: &str) -> Result<Arc<Topic>> {
        match self.get(name).await {
            Err(error) if error.kind() == ErrorKind::UnknownTopic && self.auto_create => {}
            found => return found,
        }
        let spec = NewTopic { name: name.to_owned(), ranges: Some(self.default_ranges), ..NewTopic::default() };
        match self.cluster.create_topic(spec).await {
            Err(error) if error.kind() == ErrorKind::TopicExists => self.get(name).await,
            // Whatever became of the topic, no record has been sent to it.
            Err(error) if error.kind().is_transient() => Err(ErrorKind::Unavailable.error(error.message())),
            created => created,
        }
    }
}

/// The range of a topic that has this number.
pub fn range_id(topic: &Topic, number: u32) -> Result<RangeId> {
    topic.ranges.get(number).ok_or_else(|| {
        let name = &topic.name;
        let last = topic.ranges.made() - 1;
        ErrorKind::UnknownRange.error(match number <= last {
            true => format!("range {number} of topic {name} has been removed, with all its records"),
            false => format!("topic {name} has no range {number}; its ranges are 0 to {last}"),
        })
    })
}

/// Puts the names that the client knows in front of an error, and adds why the range is unavailable if that is known.
pub(crate) fn in_range(error: Error, metadata: &Metadata, range: RangeId) -> Error {
    let Some((range, topic)) = metadata.range(range).and_then(|it| Some((it, metadata.topic_by_id(it.topic)?))) else {
        return error;
    };
    let stuck = range.active.as_ref().and_then(|active| active.stuck.as_ref()).filter(|_| error.kind().is_transient());
    stuck.into_iter().fold(error.in_range(&topic.name, range.number), Error::adding)
}

pub(crate) fn deleted() -> Error {
    ErrorKind::UnknownTopic.error("the topic has been deleted")
}
