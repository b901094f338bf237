//! What a data directory remembers of its own runs, and of how far the other members had come.

use std::collections::BTreeMap;

use rangelog_peer::{NodeId, RunId, messages::control as stored};
use rangelog_protocol::NodeLabel;

use crate::run::starts;

/// How many of its runs a directory remembers. Testimony about an earlier run is not held against it.
const RUNS_KEPT: usize = 64;

/// A moment in the life of a data directory. Later ones are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Progress {
    pub run: RunId,
    /// How often the run had written its history. 0 says only that the run began.
    pub tick: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct History {
    /// Where each of the latest runs ended, oldest first. The last is the one that wrote this.
    runs: Vec<Progress>,
    /// The furthest that each other member has been seen.
    pub seen: BTreeMap<NodeId, Progress>,
    /// The node that showed this directory to be an old copy. That is final.
    pub exposed_by: Option<NodeLabel>,
}

impl History {
    pub fn begin_run(&mut self, run: RunId) {
        assert!(self.latest().run < run, "run {run} does not follow {:?}", self.latest());
        self.runs.push(Progress { run, tick: 0 });
        self.runs.drain(..self.runs.len().saturating_sub(RUNS_KEPT));
    }

    pub fn tick(&mut self) {
        self.runs.last_mut().expect("a run has begun").tick += 1;
    }

    pub fn latest(&self) -> Progress {
        self.runs.last().copied().unwrap_or_default()
    }

    /// Whether this directory has been through `moment`. A later run proves nothing, since a copy can be started too.
    pub fn includes(&self, moment: Progress) -> bool {
        let is_forgotten = self.runs.first().is_some_and(|oldest| starts(moment.run) < starts(oldest.run));
        is_forgotten || self.runs.iter().any(|end| end.run == moment.run && end.tick >= moment.tick)
    }

    pub fn to_stored(&self) -> stored::History {
        let progress = |it: &Progress| stored::Progress { run: it.run.0, tick: it.tick };
        let seen = |(node, it): (&NodeId, _)| stored::Seen { node: node.0, progress: Some(progress(it)) };
        stored::History {
            runs: self.runs.iter().map(progress).collect(),
            seen: self.seen.iter().map(seen).collect(),
            exposed_by: self.exposed_by.map(|label| label.0),
        }
    }

    pub fn from_stored(history: stored::History) -> Self {
        let progress = |it: stored::Progress| Progress { run: RunId(it.run), tick: it.tick };
        let seen = |it: stored::Seen| (NodeId(it.node), progress(it.progress.unwrap_or_default()));
        Self {
            runs: history.runs.into_iter().map(progress).collect(),
            seen: history.seen.into_iter().map(seen).collect(),
            exposed_by: history.exposed_by.map(NodeLabel),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::run_number;

    fn at(starts: u64, salt: u64, tick: u64) -> Progress {
        Progress { run: run_number(starts, salt), tick }
    }

    #[test]
    fn a_directory_has_been_through_its_own_past_and_nothing_else() {
        let history = History { runs: vec![at(4, 1, 20), at(5, 1, 7), at(7, 1, 90)], ..History::default() };
        for moment in [at(3, 9, 500), at(4, 1, 0), at(5, 1, 7), at(7, 1, 90)] {
            assert!(history.includes(moment), "{moment:?}");
        }
        for moment in [at(4, 2, 0), at(5, 1, 8), at(5, 2, 1), at(6, 1, 1), at(7, 1, 91), at(8, 1, 0)] {
            assert!(!history.includes(moment), "{moment:?}");
        }
    }

    #[test]
    fn a_run_that_has_been_dropped_is_not_held_against_the_directory() {
        let mut history = History::default();
        (1..=3 * RUNS_KEPT as u64).for_each(|starts| history.begin_run(run_number(starts, 1)));
        assert_eq!(history.runs.len(), RUNS_KEPT);
        assert!((1..=3 * RUNS_KEPT as u64).all(|starts| history.includes(at(starts, 1, 0))));
    }
}
