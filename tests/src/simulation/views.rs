//! What a test can see of a simulated cluster without disturbing it.

use std::{fmt::Write, ops::RangeInclusive, sync::Arc};

use rangelog::Backend;
use rangelog_cluster::{ActiveSegment, Metadata, Range};
use rangelog_peer::NodeId;

use super::{Host, Simulation};
use crate::workload::Subject;

impl Simulation {
    /// The label of every node, up or down.
    pub fn nodes(&self) -> RangeInclusive<Host> {
        1..=self.sites.len() as Host
    }

    /// The nodes but these.
    pub fn others(&self, these: &[Host]) -> Vec<Host> {
        self.nodes().filter(|node| !these.contains(node)).collect()
    }

    /// Whether a node's process exists.
    pub fn is_up(&self, node: Host) -> bool {
        self.sites[&node].run.is_some()
    }

    /// Whether a node is up, and has been sent no SIGTERM. One that has may look well for seconds yet.
    pub fn stays_up(&self, node: Host) -> bool {
        self.sites[&node].run.as_ref().is_some_and(|run| !run.is_stopping)
    }

    /// Whether a node has recovered its data, and so has a broker.
    pub fn is_serving(&self, node: Host) -> bool {
        self.serving(node).is_some()
    }

    /// Whether a node says that it is ready.
    pub fn is_ready(&self, node: Host) -> bool {
        self.look(node, |backend| backend.cluster.readiness().is_ok()) == Some(true)
    }

    /// Whether every node that is up is ready, and counts nothing as under-replicated.
    pub fn is_healthy(&self) -> bool {
        let up = || self.nodes().filter(|node| self.is_up(*node));
        up().all(|node| self.is_ready(node)) && up().all(|node| self.metadata_of(node).under_replicated() == 0)
    }

    /// How a node that is down ended, if it did so by itself.
    pub fn exit(&self, node: Host) -> Option<&Result<(), String>> {
        self.sites[&node].exit.as_ref()
    }

    /// A node's operations. Whatever awaits or reads the clock belongs in [`Simulation::on`].
    #[track_caller]
    pub fn backend(&self, node: Host) -> &Backend {
        self.serving(node).unwrap_or_else(|| panic!("node {node} is not serving\n{}", self.describe()))
    }

    /// Looks at a node's broker on the node's own clock. `None` if it has no broker now.
    pub fn look<T>(&self, node: Host, look: impl FnOnce(&Backend) -> T) -> Option<T> {
        let run = self.sites[&node].run.as_ref()?;
        run.backend.get().map(|backend| run.process.enter(|| look(backend)))
    }

    /// The metadata as one node has it.
    #[track_caller]
    pub fn metadata_of(&self, node: Host) -> Arc<Metadata> {
        self.backend(node).cluster.metadata()
    }

    /// The newest metadata that any node has.
    pub fn metadata(&self) -> Arc<Metadata> {
        let known = self.nodes().filter(|node| self.is_serving(*node)).map(|node| self.metadata_of(node));
        known.max_by_key(|metadata| metadata.index()).unwrap_or_default()
    }

    /// The node that leads the control plane in its own opinion and that of most others, if there is one.
    pub fn leader(&self) -> Option<Host> {
        let opinions: Vec<_> = self.nodes().filter_map(|node| self.look(node, |it| it.cluster.leader())?).collect();
        let following = |node: &Host| {
            let (me, leader) = self.look(*node, |it| (it.cluster.me(), it.cluster.leader()))?;
            (leader == Some(me)).then(|| opinions.iter().filter(|leader| **leader == me).count())
        };
        self.nodes().filter(|node| following(node).is_some()).max_by_key(following)
    }

    /// The label of a member.
    #[track_caller]
    pub fn label(&self, id: NodeId) -> Host {
        self.metadata().label_of(id).expect("a member, present or former").0
    }

    /// The labels of some members, sorted.
    #[track_caller]
    pub fn labels(&self, ids: &[NodeId]) -> Vec<Host> {
        let mut labels: Vec<_> = ids.iter().map(|id| self.label(*id)).collect();
        labels.sort_unstable();
        labels
    }

    /// A range, in the newest metadata.
    #[track_caller]
    pub fn range(&self, subject: &Subject, range: u32) -> Arc<Range> {
        let metadata = self.metadata();
        let id = metadata.topic(&subject.topic).expect("the topic exists").ranges[range];
        metadata.range(id).expect("a topic's ranges exist").clone()
    }

    /// A range's active segment, in the newest metadata.
    #[track_caller]
    pub fn active(&self, subject: &Subject, range: u32) -> ActiveSegment {
        self.range(subject, range).active.clone().expect("the range has an active segment")
    }

    /// The node that writes a range, in the newest metadata.
    #[track_caller]
    pub fn primary(&self, subject: &Subject, range: u32) -> Host {
        self.label(self.active(subject, range).primary)
    }

    /// The state of every node and range, for a failure's message.
    pub fn describe(&self) -> String {
        let mut text = format!("at {:?}, with leader {:?}:", self.now, self.leader());
        for node in self.nodes() {
            let serving = |backend: &Backend| {
                let me = backend.cluster.me();
                let missing = backend.cluster.metadata().under_replicated();
                format!("member {me}, {missing} under-replicated, readiness {:?}", backend.cluster.readiness())
            };
            let idle = || if self.is_up(node) { "starting".to_owned() } else { format!("down: {:?}", self.exit(node)) };
            _ = write!(text, "\n  node {node}: {}", self.look(node, serving).unwrap_or_else(idle));
        }
        let metadata = self.metadata();
        let label = |id: &NodeId| metadata.member(*id).map_or(id.to_string(), |member| member.label.to_string());
        let labels = |ids: &[NodeId]| ids.iter().map(label).collect::<Vec<_>>().join(",");
        for range in metadata.ranges() {
            _ = write!(text, "\n  range {} from {}:", range.id, range.start);
            for it in range.sealed.iter() {
                let replicas = labels(&it.replicas);
                let holders = labels(&it.holders);
                _ = write!(text, " #{} to {} for {replicas} on {holders};", it.segment.id, it.end);
            }
            if let Some(it) = &range.replacement {
                _ = write!(text, " #{} staged by {};", it.output.segment.id, label(&it.writer));
            }
            if let Some(why) = &range.cleaning().obstacle {
                _ = write!(text, " not cleaned, since {why};");
            }
            if let Some(it) = &range.active {
                _ = write!(text, " #{} led by {} for {}", it.segment.id, label(&it.primary), labels(&it.replicas));
            }
        }
        text
    }

    fn serving(&self, node: Host) -> Option<&Backend> {
        self.sites[&node].run.as_ref()?.backend.get()
    }
}
