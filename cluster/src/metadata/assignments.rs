//! Assignments: the nodes on which an operator wants a range. Without one, each of its segments is placed afresh.
//!
//! Invariant: an assignment is a preference, and never a condition. Placement and repair use its nodes while they are
//! fit, and others in their stead while they are not, so a range has as many copies either way.

use std::{collections::BTreeSet, sync::Arc};

use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{self as stored, Reassign, reassignment::Change},
};
use rangelog_protocol::{ErrorKind, NodeLabel, Result, TopicId, kafka_settings::check_quorum};

use super::{
    Assignment, Member, Metadata, Range, SealedSegment, Topic, meaningless_command, model::MAX_REPLICAS, topic_deleted,
};

impl Assignment {
    pub(super) fn new(nodes: &[u32], replicas: u32) -> Self {
        Self { nodes: nodes.iter().copied().map(NodeLabel).collect(), replicas, origin: None }
    }

    /// This assignment with another number of copies. If that is fewer, the nodes that are named last are dropped.
    fn resized(&self, replicas: u32) -> Self {
        let nodes = self.nodes.iter().copied().take(replicas as usize).collect();
        Self { nodes, replicas, origin: self.origin.as_ref().map(|origin| Box::new(origin.resized(replicas))) }
    }
}

impl Range {
    /// Whether it has an assignment that some of its segments have yet to follow.
    pub fn is_moving(&self) -> bool {
        self.assignment.as_ref().is_some_and(|assignment| assignment.origin.is_some())
    }

    pub(crate) fn assigned_labels(&self) -> &[NodeLabel] {
        self.assignment.as_ref().map_or(&[], |assignment| &assignment.nodes)
    }
}

impl Metadata {
    /// How many copies each of a range's segments should have.
    pub fn replicas_of(&self, range: &Range) -> u32 {
        range.assignment.as_ref().map_or_else(|| self.topics[&range.topic].replicas, |assignment| assignment.replicas)
    }

    /// Whether a range's assignment was made, changed or removed between `since` and this snapshot.
    pub(crate) fn is_reassigned(&self, since: &Metadata, range: RangeId) -> bool {
        let [before, after] = [since, self].map(|it| it.range(range).and_then(|range| range.assignment.as_ref()));
        before != after
    }

    /// The members that a range is assigned to, in order.
    pub(crate) fn assigned<'a>(&'a self, range: &'a Range) -> impl Iterator<Item = &'a Member> {
        range.assigned_labels().iter().filter_map(|&label| self.member_labelled(label))
    }

    /// Fails if a range of `topic` could not be assigned to `nodes`.
    pub fn could_assign(&self, topic: &Topic, nodes: &[NodeLabel]) -> Result<()> {
        check_partitioned(topic.lineage.is_some())?;
        self.check_nodes(nodes)?;
        check_quorum(&topic.overrides, nodes.len() as u32, self.format_level)
    }

    /// Fails if no range could be assigned to `nodes`. A dead node may be named, as in Kafka.
    pub fn check_nodes(&self, nodes: &[NodeLabel]) -> Result<()> {
        let refuse = |why: String| Err(ErrorKind::InvalidArgument.error(why));
        if !(1..=MAX_REPLICAS as usize).contains(&nodes.len()) {
            return refuse(format!("an assignment names 1 to {MAX_REPLICAS} nodes, and not {}", nodes.len()));
        }
        let mut named: Vec<&Member> = Vec::new();
        for &label in nodes {
            match self.member_labelled(label) {
                None => return refuse(format!("the cluster has no node {label}")),
                Some(member) if member.leaving => return refuse(format!("node {label} is being decommissioned")),
                Some(member) if named.contains(&member) => return refuse(format!("node {label} is named twice")),
                Some(member) => named.push(member),
            }
        }
        let in_rack_of =
            |member: &Member| named.iter().filter(|it| it.rack.is_some() && it.rack == member.rack).count();
        let crowded = named.iter().max_by_key(|member| in_rack_of(member)).expect("a node is named");
        let others = self.members().filter(|member| !member.leaving && !nodes.contains(&member.label));
        match others.min_by_key(|member| (in_rack_of(member), member.label)) {
            Some(spare) if in_rack_of(spare) + 1 < in_rack_of(crowded) => refuse(format!(
                "{} of the nodes are in rack {:?}, and may fail together; name node {} in place of one of them",
                in_rack_of(crowded),
                crowded.rack.as_deref().unwrap_or_default(),
                spare.label
            )),
            _ => Ok(()),
        }
    }

    /// Refuses the assignments of `count` new ranges, unless each has one that fits, or none has any.
    pub(super) fn check_assignments(&self, assignments: &[stored::Labels], count: usize, replicas: u32) -> Result<()> {
        let fit = assignments.len() == count && assignments.iter().all(|it| it.labels.len() <= replicas as usize);
        if !fit && !assignments.is_empty() {
            let why = format!("give each of the {count} new ranges at most {replicas} nodes, or assign none");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        assignments.iter().try_for_each(|it| self.check_nodes(&Assignment::new(&it.labels, replicas).nodes))
    }

    /// Gives the newest ranges of a topic their assignments, by which they have just been placed.
    pub(super) fn assign_new_ranges(&mut self, topic: TopicId, assignments: &[stored::Labels]) {
        let topic = self.topics[&topic].clone();
        for (number, assigned) in (0..topic.ranges.made()).rev().zip(assignments.iter().rev()) {
            let assignment = Assignment::new(&assigned.labels, topic.replicas);
            Arc::make_mut(&mut self.ranges[&topic.ranges[number]]).assignment = Some(Arc::new(assignment));
        }
    }

    /// Has the assigned ranges of a topic follow its new replica count, as the others do.
    pub(super) fn resize_assignments(&mut self, topic: &Topic) {
        for id in topic.ranges.ids() {
            if let Some(resized) = self.ranges[&id].assignment.as_ref().map(|it| it.resized(topic.replicas)) {
                Arc::make_mut(&mut self.ranges[&id]).assignment = Some(Arc::new(resized));
            }
        }
    }

    /// Makes all the changes, or none.
    pub(super) fn reassign(&mut self, command: &Reassign) -> Result<()> {
        let topic = self.topic_by_id(TopicId(command.topic)).ok_or_else(topic_deleted)?.clone();
        let mut changed = Vec::new();
        for reassignment in &command.ranges {
            let unknown = || format!("topic {} has no range {}", topic.name, reassignment.range);
            let range = self.range_of(&topic, reassignment.range);
            let range = range.ok_or_else(|| ErrorKind::UnknownRange.error(unknown()))?;
            let assignment = match reassignment.change.as_ref().ok_or_else(meaningless_command)? {
                Change::Assign(nodes) => Some(self.start_move(&topic, range, &nodes.labels)?),
                Change::Cancel(_) => self.cancel_move(&topic, range),
                Change::Finish(_) => range.assignment.as_deref().cloned(),
                Change::Remove(_) => None,
            };
            let mut range = Range { assignment: assignment.map(Arc::new), ..Range::clone(range) };
            if self.has_arrived(&range) {
                range.assignment.iter_mut().for_each(|assignment| Arc::make_mut(assignment).origin = None);
            }
            changed.push(range);
        }
        self.ranges.extend(changed.into_iter().map(|range| (range.id, Arc::new(range))));
        self.fit_replica_count(&topic);
        Ok(())
    }

    /// A move that takes the place of another keeps its origin, so a cancellation undoes both.
    fn start_move(&self, topic: &Topic, range: &Range, nodes: &[u32]) -> Result<Assignment> {
        let target = Assignment::new(nodes, nodes.len() as u32);
        self.could_assign(topic, &target.nodes)?;
        let origin = match range.assignment.as_deref() {
            Some(Assignment { origin: Some(origin), .. }) => Assignment::clone(origin),
            Some(settled) => settled.clone(),
            None => {
                let replicas = range.active.iter().flat_map(|active| &active.replicas);
                let nodes = replicas.filter_map(|&node| Some(self.member(node)?.label));
                let nodes = nodes.take(topic.replicas as usize).collect();
                Assignment { nodes, replicas: topic.replicas, origin: None }
            }
        };
        Ok(Assignment { origin: Some(Box::new(origin)), ..target })
    }

    /// The way back is a move too, since some segments may have left already. It is its own origin, so that a second
    /// cancellation changes nothing. If the origin can no longer be assigned, the range is placed afresh.
    fn cancel_move(&self, topic: &Topic, range: &Range) -> Option<Assignment> {
        let assignment = range.assignment.as_deref()?;
        let Some(origin) = &assignment.origin else { return Some(assignment.clone()) };
        let is_possible = self.check_nodes(&origin.nodes).is_ok()
            && check_quorum(&topic.overrides, origin.replicas, self.format_level).is_ok()
            && origin.replicas as usize <= self.staying();
        is_possible.then(|| Assignment { origin: Some(origin.clone()), ..Assignment::clone(origin) })
    }

    /// Whether a moving range is wholly on its assigned nodes, and no other has a copy to spare. A node that has been
    /// decommissioned meanwhile is not waited for.
    pub(crate) fn has_arrived(&self, range: &Range) -> bool {
        let Some(Assignment { replicas, origin: Some(origin), .. }) = range.assignment.as_deref() else { return false };
        let assigned = Vec::from_iter(self.assigned(range).filter(|member| !member.leaving));
        let count = (*replicas as usize).min(self.members.len());
        let are_right = |nodes: &[NodeId]| nodes.len() == count && assigned.iter().all(|it| nodes.contains(&it.id));
        let is_in_place = |sealed: &SealedSegment| {
            !sealed.needs_copies() || are_right(&sealed.replicas) && are_right(&sealed.holders)
        };
        assigned.iter().all(|member| member.alive || origin.nodes.contains(&member.label))
            && range.active.as_ref().is_some_and(|active| are_right(&active.replicas))
            // The newest are copied last, so this seldom looks at more than one.
            && range.sealed.iter().rev().all(is_in_place)
    }

    /// Kafka's way to change a replication factor is to reassign every partition. The topic then has the new count.
    fn fit_replica_count(&mut self, topic: &Topic) {
        let settled_count = |number| {
            let range = self.range_of(topic, number).filter(|range| !range.is_moving())?;
            Some(range.assignment.as_ref()?.replicas)
        };
        let Some(replicas) = settled_count(0).filter(|&replicas| replicas != topic.replicas) else { return };
        if (0..topic.ranges.made()).rev().all(|number| settled_count(number) == Some(replicas)) {
            self.store_topic(Topic { replicas, ..topic.clone() }, &[], &[]);
        }
    }

    /// Every member that holds any segment of a range, or should. It looks at them all.
    pub fn nodes_of(&self, range: &Range) -> BTreeSet<NodeLabel> {
        let active = range.active.iter().flat_map(|active| active.replicas.iter().copied());
        let nodes = range.sealed.iter().flat_map(|sealed| sealed.nodes()).chain(active);
        nodes.filter_map(|node| Some(self.member(node)?.label)).collect()
    }
}

pub(super) fn check_partitioned(is_elastic: bool) -> Result<()> {
    let why = "the ranges of an elastic topic come and go with its load, so they cannot be assigned to nodes";
    if is_elastic { Err(ErrorKind::InvalidArgument.error(why)) } else { Ok(()) }
}

pub(crate) fn to_labels(nodes: &[NodeLabel]) -> stored::Labels {
    stored::Labels { labels: nodes.iter().map(|label| label.0).collect() }
}

impl From<&Assignment> for stored::Assignment {
    fn from(assignment: &Assignment) -> Self {
        let origin = assignment.origin.as_deref().map(|origin| Box::new(origin.into()));
        Self { nodes: to_labels(&assignment.nodes).labels, replicas: assignment.replicas, origin }
    }
}

impl From<stored::Assignment> for Assignment {
    fn from(stored: stored::Assignment) -> Self {
        let origin = stored.origin.map(|origin| Box::new((*origin).into()));
        Self { origin, ..Self::new(&stored.nodes, stored.replicas) }
    }
}
