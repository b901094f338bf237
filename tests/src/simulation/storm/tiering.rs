//! An operator tiers every topic, with no room for local copies, and the object store has faults of its own.

use rand::{RngExt, seq::IteratorRandom};
use rangelog_cluster::TopicChange;
use rangelog_runtime::simulation::ObjectFaults;

use super::Storm;
use crate::actors::{milliseconds, one_of};

impl Storm {
    /// Asks for the topics that are not tiered yet to be, and does not wait. An old release refuses that.
    pub(super) fn tier_topics(&mut self) {
        let Some(through) = self.sim.nodes().filter(|&node| self.sim.is_serving(node)).choose(&mut self.random) else {
            return;
        };
        let metadata = self.sim.metadata();
        for name in metadata.topics().filter(|topic| !metadata.is_tiered(topic.id)).map(|topic| topic.name.clone()) {
            let settings = [("remote.storage.enable", "true"), ("local.retention.bytes", "0")];
            let settings = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
            let change = TopicChange { settings, ..TopicChange::default() };
            self.sim
                .spawn_on(through, |backend| async move { backend.cluster.alter_topic(&name, change).await.map(drop) });
        }
    }

    pub(super) fn upset_the_store(&mut self) {
        self.sim.objects().set_faults(ObjectFaults {
            is_down: self.random.random_ratio(1, 6),
            delay: milliseconds(&mut self.random, &[0, 0, 5, 50, 1000]),
            failures: one_of(&mut self.random, &[0.0, 0.0, 0.05, 0.3]),
            flips: one_of(&mut self.random, &[0.0, 0.0, 0.1]),
            fails_deletions: false,
        });
    }
}
