//! A node is decommissioned in the midst of the faults, and then emptied, so that it joins again as a new member.

use std::time::Duration;

use tokio::time::sleep;

use super::Storm;
use crate::simulation::{Host, Task};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What a node says once it has left.
pub(super) const HAS_LEFT: &str = "has been decommissioned";

/// A decommission. A run has at most one, since founders that were all empty at once would found another cluster.
pub(super) struct Departure {
    node: Host,
    request: Task<()>,
}

impl Storm {
    pub(super) fn decommission(&mut self, node: Host) {
        if self.departure.is_some() || self.plan.nodes == 1 || self.last_old_node() == Some(node) {
            return;
        }
        let client = self.sim.client();
        let request = self.sim.spawn(async move {
            while client.decommission(node).await.is_err_and(|error| error.kind().is_transient()) {
                sleep(RETRY_PAUSE).await;
            }
        });
        self.departure = Some(Departure { node, request });
    }

    pub(super) fn wipe_if_departed(&mut self) {
        let Some(Departure { node, .. }) = self.departure else { return };
        if let Some(Err(why)) = self.sim.look(node, |backend| backend.cluster.readiness())
            && why.message().contains(HAS_LEFT)
        {
            self.sim.wipe(node);
        }
    }

    /// Whether no node is about to leave, or has left and is yet to join again.
    pub(super) fn is_complete(&self) -> bool {
        self.departure.as_ref().is_none_or(|departure| departure.request.is_finished())
            && self.sim.metadata().members().filter(|member| !member.leaving).count() == self.sim.nodes().count()
    }
}
