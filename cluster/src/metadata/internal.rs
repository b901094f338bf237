//! The internal topic, in which consumer groups are kept.
//!
//! Invariant: no client can reach it by name. Its name is one that `check_name` refuses, and the lookups by name leave
//! it out. It has as many replicas as a new topic would get, however the cluster grows or shrinks.

use std::sync::Arc;

use rangelog_protocol::TopicId;

use super::{Metadata, Topic};

pub(crate) const INTERNAL_TOPIC: &str = "#groups";

impl Topic {
    /// Whether this is the topic of the groups, which must be refused to a client that names it by id.
    pub fn is_internal(&self) -> bool {
        self.name == INTERNAL_TOPIC
    }
}

impl Metadata {
    /// The topic of the groups, once any group has been used.
    pub fn internal_topic(&self) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(INTERNAL_TOPIC)?)
    }

    /// Every topic so far has a lower id.
    pub fn next_topic_id(&self) -> TopicId {
        self.next_topic
    }

    /// Follows a change of members.
    pub(super) fn fit_internal_topic(&mut self) {
        let Some(topic) = self.internal_topic() else { return };
        let replicas = self.default_replicas();
        if topic.replicas != replicas {
            self.topics.insert(topic.id, Arc::new(Topic { replicas, ..Topic::clone(topic) }));
        }
    }
}
