//! Which release each machine runs.

use std::sync::Arc;

use rangelog_protocol::FormatLevel;

use super::{
    Host, Simulation,
    old_release::{Checked, OLD_LEVEL},
};

/// What is installed on a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// Stands for the last release: it reads up to [`OLD_LEVEL`], and may be sent only what that release knows.
    Old,
    /// This one.
    New,
}

impl Simulation {
    /// Sets what a node runs from its next start on.
    pub fn install(&mut self, node: Host, release: Release) {
        tracing::info!(node, ?release, "install");
        let interface = self.network.interface(node);
        let machine = &mut self.site(node).machine;
        match release {
            Release::Old => {
                machine.max_format_level = OLD_LEVEL;
                machine.network = Arc::new(Checked(interface));
            }
            Release::New => {
                machine.max_format_level = FormatLevel::NEWEST;
                machine.network = interface;
            }
        }
    }

    /// What a node would run at its next start.
    pub fn release(&self, node: Host) -> Release {
        if self.machine(node).max_format_level == OLD_LEVEL { Release::Old } else { Release::New }
    }

    /// What a node runs now, if it is up.
    pub fn running_release(&self, node: Host) -> Option<Release> {
        self.sites[&node].run.as_ref().map(|run| run.release)
    }
}
