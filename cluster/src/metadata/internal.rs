//! The internal topics, in which consumer groups and transactions are kept.
//!
//! Invariant: no client can reach one by name. Its name is one that `check_name` refuses, and the lookups by name leave
//! it out. However the cluster and its topics change, it has as many replicas as the most replicated topic, up to five,
//! and no fewer than a new topic would get. So groups and transactions work wherever their topics do.

use std::sync::Arc;

use rangelog_protocol::{FormatLevel, TopicId};

use super::{MAX_VOTERS, Metadata, Topic, model::MAX_REPLICAS};

/// A topic that the cluster keeps for itself. Each is created when it is first needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InternalTopic {
    /// The state of groups and queues.
    Groups,
    /// The state of transactional producers.
    Transactions,
}

impl InternalTopic {
    /// Its name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Groups => "#groups",
            Self::Transactions => "#transactions",
        }
    }

    const ALL: [Self; 2] = [Self::Groups, Self::Transactions];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name() == name)
    }
}

/// How many of the users' topics have each number of replicas, so that no command need look at them all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct ReplicaCounts([u32; MAX_REPLICAS as usize + 1]);

impl ReplicaCounts {
    pub fn count(&mut self, topic: &Topic, by: i32) {
        if !topic.is_internal() {
            let count = &mut self.0[topic.replicas as usize];
            *count = count.strict_add_signed(by);
        }
    }

    fn most(&self) -> usize {
        self.0.iter().rposition(|&topics| topics > 0).unwrap_or(0)
    }
}

impl Topic {
    /// Whether this is an internal topic, which must be refused to a client that names it by id.
    pub fn is_internal(&self) -> bool {
        InternalTopic::named(&self.name).is_some()
    }
}

impl Metadata {
    /// An internal topic, once it has been used.
    pub fn internal_topic(&self, which: InternalTopic) -> Option<&Arc<Topic>> {
        self.topics.get(self.names.get(which.name())?)
    }

    /// The internal topics that have been used.
    pub fn internal_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        InternalTopic::ALL.into_iter().filter_map(|which| self.internal_topic(which))
    }

    /// Every topic so far has a lower id.
    pub fn next_topic_id(&self) -> TopicId {
        self.next_topic
    }

    /// More copies than Raft has voters would not help, since a failover takes a majority of those.
    pub(super) fn internal_replicas(&self) -> u32 {
        if self.format_level < FormatLevel::TWO {
            return self.default_replicas();
        }
        let wanted = self.replica_counts.most().min(MAX_VOTERS).min(self.staying());
        self.default_replicas().max(wanted as u32)
    }

    /// Updates the internal topics' replica count after a change of members or topics.
    pub(super) fn fit_internal_topics(&mut self) {
        let replicas = self.internal_replicas();
        for topic in Vec::from_iter(self.internal_topics().filter(|it| it.replicas != replicas).cloned()) {
            self.topics.insert(topic.id, Arc::new(Topic { replicas, ..Topic::clone(&topic) }));
        }
    }
}

#[cfg(test)]
mod tests {
    use rangelog_peer::messages::control::{Card, Charter, Command, CreateTopic, DeleteTopic, command::Kind};

    use super::*;
    use crate::metadata::{
        command,
        tests::{commit, create},
    };

    fn card(label: u32, run: u64, level: FormatLevel) -> Card {
        Card { node: label.into(), label, run, format: level.0, ..Card::default() }
    }

    fn cluster(members: u32, level: FormatLevel) -> Metadata {
        let founders = (1..=members).map(|label| card(label, 1, level)).collect();
        let mut metadata = Metadata::founded(&Charter { cluster: 1, founders });
        let groups = CreateTopic { name: InternalTopic::Groups.name().to_owned(), ranges: 1, ..CreateTopic::default() };
        commit(&mut metadata, command(Kind::CreateTopic(groups))).unwrap();
        metadata
    }

    fn replicas_after(metadata: &mut Metadata, change: Command) -> u32 {
        commit(metadata, change).unwrap();
        metadata.internal_topic(InternalTopic::Groups).unwrap().replicas
    }

    #[test]
    fn groups_have_as_many_copies_as_the_most_replicated_topic_from_three_to_five() {
        let delete = |name: &str| command(Kind::DeleteTopic(DeleteTopic { name: name.to_owned() }));
        let changes = [create("a", 1, 1), create("b", 1, 4), create("c", 1, 7), delete("c"), delete("b")];
        let mut metadata = cluster(7, FormatLevel::TWO);
        assert_eq!(changes.map(|change| replicas_after(&mut metadata, change)), [3, 4, 5, 4, 3]);
    }

    #[test]
    fn groups_keep_three_copies_until_the_last_member_is_upgraded() {
        let mut metadata = cluster(5, FormatLevel::ONE);
        assert_eq!(replicas_after(&mut metadata, create("orders", 1, 5)), 3);
        let upgrades = [1, 2, 3, 4, 5].map(|label| command(Kind::Register(card(label, 2 << 48, FormatLevel::TWO))));
        assert_eq!(upgrades.map(|upgrade| replicas_after(&mut metadata, upgrade)), [3, 3, 3, 3, 5]);
    }
}
