//! An operator's say in placement: assigning ranges to nodes, throttling their moves, and electing preferred primaries.

use std::{sync::Arc, time::Duration};

use rangelog_peer::{
    RangeId,
    messages::control::{self as wire, Flag, Throttle, command::Kind, reassignment::Change},
};
use rangelog_protocol::{ErrorKind, FormatLevel, NodeLabel, Result, TopicId};
use tokio::time::timeout;

use super::Cluster;
use crate::{Metadata, Preference, controller::MAX_RETIRING, metadata::to_labels};

/// How long an election is waited for. It outlasts a failover of the range.
const ELECTION_PATIENCE: Duration = Duration::from_secs(10);

/// A change to one range's assignment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reassignment {
    /// Moves it to these nodes, of which the first is its preferred primary.
    To(Vec<NodeLabel>),
    /// Moves it back to where it was, if it is being moved.
    Cancel,
    /// Has its segments placed afresh from now on.
    Remove,
}

impl Cluster {
    /// Changes the assignments of all these ranges of a topic, or of none. Their segments follow in the background.
    pub async fn reassign(&self, topic: TopicId, changes: Vec<(u32, Reassignment)>) -> Result<()> {
        self.refresh().await?.require_level(FormatLevel::TWO, "assigning ranges to nodes")?;
        let stored = |(range, reassignment)| {
            let change = match reassignment {
                Reassignment::To(nodes) => Change::Assign(to_labels(&nodes)),
                Reassignment::Cancel => Change::Cancel(Flag {}),
                Reassignment::Remove => Change::Remove(Flag {}),
            };
            wire::Reassignment { range, change: Some(change) }
        };
        let ranges = changes.into_iter().map(stored).collect();
        self.propose_once(Kind::Reassign(wire::Reassign { topic: topic.0, ranges })).await
    }

    /// Removes the assignment of one range of a topic, or of every range. Gives those that had one.
    pub async fn unassign(&self, name: &str, only: Option<u32>) -> Result<Vec<u32>> {
        let metadata = self.refresh().await?;
        let topic = metadata.existing(name)?;
        if let Some(number) = only.filter(|&number| topic.ranges.get(number).is_none()) {
            return Err(ErrorKind::UnknownRange.error(format!("topic {name} has no range {number}")));
        }
        let is_assigned = |number| metadata.range_of(topic, number).is_some_and(|range| range.assignment.is_some());
        let named = topic.ranges.numbers().filter(|&number| only.is_none_or(|only| only == number));
        let assigned = Vec::from_iter(named.filter(|&number| is_assigned(number)));
        if !assigned.is_empty() {
            self.reassign(topic.id, assigned.iter().map(|&number| (number, Reassignment::Remove)).collect()).await?;
        }
        Ok(assigned)
    }

    /// Sets and lifts throttles.
    pub async fn set_throttles(&self, throttles: Vec<Throttle>) -> Result<()> {
        self.refresh().await?.require_level(FormatLevel::TWO, "a throttle")?;
        self.propose_once(Kind::SetThrottles(wire::Throttles { throttles })).await
    }

    /// Has the preferred primaries of these ranges take over. Gives the metadata as of when all that can have done so,
    /// or when it stopped waiting for them.
    pub async fn elect_preferred(&self, ranges: &[RangeId]) -> Result<Arc<Metadata>> {
        let mut changes = self.subscribe();
        // A failover that comes first may choose yet another primary, so this retires segments until the preferred ones
        // lead.
        let electing = async {
            loop {
                let metadata = changes.borrow_and_update().clone();
                let known = ranges.iter().filter_map(|&id| metadata.range(id));
                let unmet = Vec::from_iter(known.filter(|range| metadata.preference(range) == Preference::Unmet));
                if unmet.is_empty() {
                    return Ok(metadata);
                }
                let due = unmet.into_iter().take(MAX_RETIRING);
                let waiting = due.filter_map(|range| range.active.as_ref().filter(|it| !it.retiring));
                self.retire(waiting.map(|active| active.segment).collect()).await?;
                _ = changes.changed().await;
            }
        };
        timeout(ELECTION_PATIENCE, electing).await.unwrap_or_else(|_| Ok(self.metadata()))
    }
}
