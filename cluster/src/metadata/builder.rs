//! Builds metadata without a cluster, for tests of the code that reads it.

use std::sync::Arc;

use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{
        Card, Charter, Command, CreateTopic, DeleteTopic, Placement, Seal, command::Kind, range_command::Change,
    },
};
use rangelog_protocol::{FormatLevel, Offset};

use super::{Metadata, Topic, command, from_ids};

/// Metadata that changes by the real commands, with primaries of the test's choosing. A refusal panics.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct MetadataBuilder(pub(crate) Metadata);

impl MetadataBuilder {
    /// A cluster whose members have the ids and labels `1..=members`, each in its first run.
    pub fn new(members: u32) -> Self {
        let format = FormatLevel::NEWEST.0;
        let card = |label: u32| Card { node: label.into(), label, run: 1, format, ..Card::default() };
        Self(Metadata::founded(&Charter { cluster: 1, founders: (1..=members).map(card).collect() }))
    }

    /// The metadata as it now is.
    pub fn metadata(&self) -> Arc<Metadata> {
        Arc::new(self.0.clone())
    }

    /// Creates a topic with one range for each of `primaries`, and up to three replicas.
    pub fn create_topic(&mut self, name: &str, primaries: &[NodeId]) -> Arc<Topic> {
        let placements = primaries.iter().map(|&primary| self.led_by(primary)).collect();
        let ranges = primaries.len() as u32;
        let create = CreateTopic { name: name.to_owned(), ranges, placements, ..Default::default() };
        self.apply(command(Kind::CreateTopic(create)));
        self.0.topic(name).expect("it was just created").clone()
    }

    /// Deletes a topic.
    pub fn delete_topic(&mut self, name: &str) {
        self.apply(command(Kind::DeleteTopic(DeleteTopic { name: name.to_owned() })));
    }

    /// Seals a range's active segment at `end`, on all its replicas, and opens the next on `primary`.
    pub fn seal(&mut self, range: RangeId, end: Offset, primary: NodeId) {
        let range = self.0.range(range).expect("the range exists");
        let active = range.active.as_ref().expect("the range is active");
        let holders = from_ids(&active.replicas);
        let seal = Seal { end: end.0, max_timestamp: -1, holders, next: Some(self.led_by(primary)), ..Seal::default() };
        self.apply(range.command(active.segment.id, Change::Seal(seal)));
    }

    /// Removes a range's records before `start`.
    pub fn advance_start(&mut self, range: RangeId, start: Offset) {
        let range = self.0.range(range).expect("the range exists");
        self.apply(range.active_command(Change::AdvanceStart(start.0)).expect("the range is active"));
    }

    fn apply(&mut self, command: Command) {
        self.0.apply(&command).expect("the command is valid");
        self.0.index += 1;
    }

    fn led_by(&self, primary: NodeId) -> Placement {
        let mut members: Vec<NodeId> = self.0.members().map(|member| member.id).collect();
        let first = members.iter().position(|&member| member == primary).expect("the primary is a member");
        members.rotate_left(first);
        members.truncate(3);
        Placement { replicas: from_ids(&members), run: self.0.members[&primary].run.0 }
    }
}
