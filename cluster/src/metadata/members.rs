//! Applies the commands on members.
//!
//! Invariant (R1): no two members share a label, and an identity that has left never comes back.

use std::sync::Arc;

use rangelog_peer::{
    NodeId, RangeId, RunId,
    messages::control::{Abandon, Card, Drain, SetStatus},
};
use rangelog_protocol::{Error, ErrorKind, NodeLabel, Result};

use super::{FormerMember, Load, Member, Metadata, check_readable, model::LOSS_GAP};
use crate::run::starts;

const MAX_MEMBERS: usize = 128;
const FORMER_MEMBERS_KEPT: usize = 1024;

impl Metadata {
    /// How many members are not leaving.
    pub(crate) fn staying(&self) -> usize {
        self.members().filter(|member| !member.leaving).count()
    }

    /// Whether `node` is alive, and no live member has been so for longer. Several may tie.
    pub fn is_longest_present(&self, node: NodeId) -> bool {
        let earliest = self.members().filter(|member| member.alive).map(|member| member.present_since).min();
        self.member(node).is_some_and(|member| member.alive && Some(member.present_since) == earliest)
    }

    /// Refuses with `Conflict` what may yet change, and with `InvalidArgument` what will not.
    pub(super) fn register(&mut self, card: &Card) -> Result<()> {
        let mut arrival = Member { present_since: self.next_segment, ..Member::from(card) };
        if let Some(former) = self.former_member(arrival.id) {
            return Err(ErrorKind::InvalidArgument.error(former.explain()));
        }
        check_readable("the cluster", self.format_level, arrival.max_format_level)?;
        if let Some(known) = self.member(arrival.id) {
            if known.run == arrival.run {
                return Ok(());
            }
            if starts(known.run) >= starts(arrival.run) {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory is an old copy: node {} has been started since it was made; \
                     empty it, and the node will rejoin as a new member",
                    known.label
                )));
            }
            arrival.leaving = known.leaving;
        } else if let Some(namesake) = self.member_labelled(arrival.label) {
            if namesake.alive {
                return Err(ErrorKind::Conflict.error(format!(
                    "another node {} still looks alive at {:?}; stop it to have it replaced, or use another --node-id",
                    namesake.label, namesake.peer_address
                )));
            }
            self.dismiss(namesake.id, false);
        } else if self.members.len() >= MAX_MEMBERS {
            return Err(ErrorKind::Conflict.error(format!("a cluster has at most {MAX_MEMBERS} nodes")));
        }
        self.members.insert(arrival.id, arrival);
        self.fit_format_level();
        Ok(())
    }

    pub(super) fn set_status(&mut self, status: &SetStatus) {
        let next_segment = self.next_segment;
        let Some(member) = self.member_in_run(status.node, status.run) else { return };
        if status.alive && !member.alive {
            member.present_since = next_segment;
        }
        member.alive = status.alive;
        member.disk_full = status.disk_full;
    }

    pub(super) fn drain(&mut self, drain: &Drain) {
        if let Some(member) = self.member_in_run(drain.node, drain.run) {
            member.draining = true;
        }
    }

    pub(super) fn decommission(&mut self, label: NodeLabel) -> Result<()> {
        let member = self.member_labelled(label).ok_or_else(|| unknown_node(label))?;
        if member.leaving {
            return Ok(());
        }
        let refuse = |why: String| Err(ErrorKind::Conflict.error(format!("node {label} cannot leave: {why}")));
        let rest = self.staying() - 1;
        if rest == 0 {
            return refuse("it is the last node; add another first".to_owned());
        }
        if let Some(topic) = self.topics().find(|topic| topic.replicas as usize > rest) {
            return refuse(format!(
                "topic {:?} has {} replicas, and {rest} nodes would remain; \
                 add a node, or lower the topic's --replicas",
                topic.name, topic.replicas
            ));
        }
        if let Some(range) = self.ranges().find(|it| it.assignment.is_some() && self.replicas_of(it) as usize > rest) {
            return refuse(format!(
                "range {} of topic {:?} is assigned {} replicas, and {rest} nodes would remain; \
                 add a node, or see `rangelog topic unassign`",
                range.number,
                self.topics[&range.topic].name,
                self.replicas_of(range)
            ));
        }
        let id = member.id;
        self.members[&id].leaving = true;
        Ok(())
    }

    pub(super) fn remove(&mut self, node: NodeId) {
        if self.member(node).is_some_and(|member| member.leaving) && self.load(node) == Load::default() {
            self.dismiss(node, true);
            self.fit_format_level();
        }
    }

    pub(super) fn abandon(&mut self, abandon: &Abandon) {
        abandon.nodes.iter().for_each(|&node| self.dismiss(NodeId(node), false));
        self.fit_format_level();
        if self.staying() == 0 {
            self.members =
                self.members().map(|member| (member.id, Member { leaving: false, ..member.clone() })).collect();
        }
        if !abandon.log_lost {
            return;
        }
        // Entries that are gone may have opened topics, ranges and segments, and written to any range.
        self.next_topic.0 += LOSS_GAP;
        self.next_range.0 += LOSS_GAP;
        self.next_segment.0 += LOSS_GAP;
        self.skip_range_numbers();
        for id in self.ranges.keys().copied().collect::<Vec<RangeId>>() {
            Arc::make_mut(&mut self.ranges[&id]).active.iter_mut().for_each(|active| active.forfeited = true);
        }
    }

    fn member_in_run(&mut self, node: u64, run: u64) -> Option<&mut Member> {
        self.members.get_mut(&NodeId(node)).filter(|member| member.run == RunId(run))
    }

    fn dismiss(&mut self, id: NodeId, decommissioned: bool) {
        let Some(member) = self.members.remove(&id) else { return };
        self.former_members.push_back(FormerMember { id, label: member.label, decommissioned });
        if self.former_members.len() > FORMER_MEMBERS_KEPT {
            self.former_members.pop_front();
        }
    }
}

impl FormerMember {
    /// What to tell whoever still runs it.
    pub(crate) fn explain(&self) -> String {
        let label = self.label;
        if self.decommissioned {
            format!("node {label} has been decommissioned; stop it, and delete its data directory")
        } else {
            format!(
                "this data directory's node {label} has been replaced, or given up as lost; \
                 empty the directory, and the node will join as a new member"
            )
        }
    }
}

pub(crate) fn unknown_node(label: NodeLabel) -> Error {
    let why = format!("the cluster has no node {label}; `rangelog cluster status` lists its nodes");
    ErrorKind::InvalidArgument.error(why)
}
