//! A storm whose only workload is the members of a consumer group and of a share group.

use super::{Report, Storm};
use crate::{
    members::Members,
    simulation::{CLIENTS, PATIENCE},
};

impl Storm {
    pub(super) fn run_members(mut self) -> Result<Report, String> {
        let (client, network) = (self.sim.client(), self.sim.network.interface(CLIENTS));
        let starting = Members::start(client, network, self.plan.nodes, self.plan.replicas, self.plan.seed);
        let members = self.sim.run(starting).expect("the cluster is healthy");
        for _ in 0..self.plan.strikes {
            self.pause();
            self.pause();
            self.strike();
        }
        self.pause();
        self.recover();
        let verdict = self.sim.run(members.stop(PATIENCE / 2));
        let (gains, jobs) = verdict.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let segments = self.sim.metadata().next_segment_id().0;
        Ok(Report { digest: self.sim.digest(), elapsed: self.sim.now(), gains, jobs, segments, ..Report::default() })
    }
}
