//! A rolling upgrade in the middle of a storm. Nodes change their release, either way, while the other faults go on.

use rand::{RngExt, seq::IndexedRandom};
use rangelog_protocol::FormatLevel;

use super::Storm;
use crate::simulation::{Host, Release};

impl Storm {
    /// The node that is upgraded last, while it has yet to be. It keeps the cluster at the old level.
    pub(super) fn last_old_node(&self) -> Option<Host> {
        self.plan.upgraded_last.filter(|&node| self.sim.release(node) == Release::Old)
    }

    /// Upgrades another node, or puts the old release back on it.
    pub(super) fn change_a_release(&mut self) {
        let Some(last) = self.last_old_node().filter(|_| self.random.random()) else { return };
        let Some(&node) = self.sim.others(&[last]).choose(&mut self.random) else { return };
        self.restart_with(node, if self.sim.release(node) == Release::Old { Release::New } else { Release::Old });
    }

    /// Upgrades every node that is left. The level rises once they have all registered, under whatever faults follow.
    pub(super) fn finish_upgrade(&mut self) {
        let Some(last) = self.last_old_node() else { return };
        assert!(self.sim.metadata().format_level() < FormatLevel::NEWEST, "the level rose past an old node");
        for node in self.sim.others(&[last]) {
            if self.sim.release(node) == Release::Old {
                self.restart_with(node, Release::New);
            }
        }
        self.wait_until("the other old runs had ended", |storm| {
            storm.sim.others(&[last]).into_iter().all(|node| storm.sim.running_release(node) != Some(Release::Old))
        });
        self.restart_with(last, Release::New);
    }

    fn restart_with(&mut self, node: Host, release: Release) {
        self.sim.install(node, release);
        if self.random.random() { self.sim.terminate(node) } else { self.sim.crash(node) }
    }
}
