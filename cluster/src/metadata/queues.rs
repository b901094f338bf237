//! Which topics queues read, so that retention knows whom to ask before it deletes by age.
//!
//! A queue's progress changes too often for Raft. So all that is kept here is its home: the range of the internal topic
//! in which it is stored. That is at most one entry for each topic and home, however many queues there are.

use rangelog_peer::messages::control::QueueHome;
use rangelog_protocol::TopicId;

use super::{InternalTopic, Metadata};

impl Metadata {
    /// The ranges of the internal topic that hold, or once held, a queue that reads `topic`.
    pub fn queue_homes(&self, topic: TopicId) -> impl Iterator<Item = u32> {
        self.queue_homes.range((topic, 0)..=(topic, u32::MAX)).map(|&(_, home)| home)
    }

    pub(super) fn add_queue_home(&mut self, &QueueHome { topic, home }: &QueueHome) {
        let is_home =
            self.internal_topic(InternalTopic::Groups).is_some_and(|internal| internal.ranges.get(home).is_some());
        if is_home && self.topics.contains_key(&TopicId(topic)) {
            self.queue_homes.insert((TopicId(topic), home));
        }
    }

    pub(super) fn forget_queue_homes(&mut self, topic: TopicId) {
        for home in Vec::from_iter(self.queue_homes(topic)) {
            self.queue_homes.remove(&(topic, home));
        }
    }
}
