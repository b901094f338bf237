//! A storm whose only workload is transactions. It is short and its faults are dense, so that a seed costs little.

use std::time::Duration;

use rand::RngExt;

use super::{Report, Storm, weather::Fault};
use crate::transactional::Transactional;

/// Longer than a failover.
const LONGEST_LULL: Duration = Duration::from_secs(3);

impl Storm {
    pub(super) fn start_transactional(&mut self) -> Transactional {
        let transactional = self.sim.start_transactional(self.plan.replicas);
        if self.plan.faults.contains(&Fault::ClockJump) {
            transactional.allow_expiry();
        }
        transactional
    }

    pub(super) fn run_transactions(mut self) -> Result<Report, String> {
        let transactional = self.start_transactional();
        for strike in 0..self.plan.strikes {
            // A fault that strikes while the last still stops all producers finds no transaction in mid-step.
            if strike == 0 || self.random.random_ratio(2, 3) {
                self.await_commit(&transactional);
            }
            self.pause();
            self.strike();
        }
        self.pause();
        self.recover();
        let commits = self.sim.stop_transactional(transactional);
        let commits = commits.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let segments = self.sim.metadata().next_segment_id().0;
        Ok(Report { digest: self.sim.digest(), elapsed: self.sim.now(), commits, segments, ..Report::default() })
    }

    fn await_commit(&mut self, transactional: &Transactional) {
        let before = transactional.commits();
        let deadline = self.sim.now() + LONGEST_LULL;
        while transactional.commits() == before && self.sim.now() < deadline {
            self.pass(Duration::from_millis(20));
        }
    }
}
