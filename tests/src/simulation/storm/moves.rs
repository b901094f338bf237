//! An operator moves ranges between nodes in the midst of the faults, and changes their mind.

use rand::{
    RngExt,
    seq::{IteratorRandom, SliceRandom},
};
use rangelog_cluster::Reassignment;
use rangelog_protocol::NodeLabel;

use super::Storm;

impl Storm {
    /// Asks to move a range, and does not wait. The replica count is kept, since the budget of damage rests on it.
    pub(super) fn reassign(&mut self) {
        let number = self.random.random_range(0..self.subject.ranges);
        let Some(through) = self.sim.nodes().filter(|&node| self.sim.is_serving(node)).choose(&mut self.random) else {
            return;
        };
        let metadata = self.sim.metadata();
        let Some(range) = metadata.topic(&self.subject.topic).and_then(|it| metadata.range_of(it, number)).cloned()
        else {
            return;
        };
        let mut nodes = Vec::from_iter(self.sim.nodes().map(NodeLabel));
        nodes.shuffle(&mut self.random);
        nodes.truncate(metadata.replicas_of(&range) as usize);
        let change = match self.random.random_range(0..6) {
            0 => Reassignment::Remove,
            1 | 2 if range.is_moving() => Reassignment::Cancel,
            _ => Reassignment::To(nodes),
        };
        self.sim.spawn_on(through, |backend| async move {
            backend.cluster.reassign(range.topic, vec![(number, change)]).await?;
            backend.cluster.elect_preferred(&[range.id]).await.map(drop)
        });
    }

    pub(super) fn is_moving(&self) -> bool {
        self.sim.metadata().ranges().any(|range| range.is_moving())
    }
}
