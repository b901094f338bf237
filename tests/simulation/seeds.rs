//! Random storms from fixed seeds.

use std::sync::Arc;

use rangelog_runtime::Sabotage;
use rangelog_tests::{
    simulation::{
        Simulation,
        storm::{self, Plan},
    },
    workload::Load,
};

use crate::support::{SECOND, rolling};

/// Every seed that has ever failed. What a seed does drifts as the code changes, so each real bug also has a test.
#[rustfmt::skip]
const REGRESSIONS: &[u64] = &[
    // A batch of an elastic topic was overtaken, and then reported as not stored though a part of it was.
    1463594981,
    // A decommissioned node called itself ready.
    1463595140,
    // The storm took a node that was handing over for healed.
    1079149665, 1079149745, 1463594968, 1463594997,
    // A clock jump expired the dead letters that the checker counts.
    1463595014, 1463595029,
    // A power cut tore a write while another copy was wiped, which is beyond the budget.
    1463595149, 4292350148,
    // A produce that had been given up was stored after the last read, and was taken for a lost one.
    2271180233, 498408472,
    // A tombstone from before an upgrade was kept for ever, because it was the last record of a range that had split.
    16,
];

/// The same for the storms that have only transactions.
#[rustfmt::skip]
const TRANSACTION_REGRESSIONS: &[u64] = &[
    // A position that came before the last transaction's marker was refused for good, and not for now.
    1022,
    // A made-up position lay in a gap of an elastic topic, and was moved over it.
    1259,
    // A plain batch that had been given up was stored after the last read, and was taken for a lost one.
        1345, 2340,
];

fn pass(seeds: impl IntoIterator<Item = u64>) {
    let failures: Vec<String> = seeds.into_iter().filter_map(|seed| storm::run(seed).err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// With the two that are replayed below, the fixed seeds have every shape of cluster.
#[test]
fn the_even_fixed_seeds_keep_every_promise() {
    pass((2..11).step_by(2));
}

#[test]
fn the_odd_fixed_seeds_keep_every_promise() {
    pass((3..11).step_by(2));
}

#[test]
fn the_fixed_seeds_of_transactions_keep_every_promise() {
    let run = |seed| storm::run_plan(&Plan::of_transactions(seed)).unwrap_or_else(|failure| panic!("{failure}"));
    let commits: usize = (0..7).chain(TRANSACTION_REGRESSIONS.iter().copied()).map(|seed| run(seed).commits).sum();
    assert!(commits > 50, "only {commits} transactions were committed, so little was checked");
}

/// The other faults of transactions need a rarer moment than a few seeds have, and are left to their stories.
#[test]
fn storms_of_transactions_notice_planted_faults() {
    for (sabotage, reason) in [
        (Sabotage::ForgetDecided, "a stable offset stood still"),
        (Sabotage::LateEndEnds, "transactions broke"),
        (Sabotage::ForgetOpenTransactions, "transactions broke"),
        (Sabotage::ReadPastStable, "transactions broke"),
        (Sabotage::MissLaterAbort, "transactions broke"),
        (Sabotage::NeverTimeOut, "a stable offset stood still"),
        (Sabotage::KeepZombie, "transactions broke"),
        (Sabotage::CleanAbortedAsCommitted, "transactions broke"),
    ] {
        let notices = |seed| {
            let mut plan = Plan::of_transactions(seed);
            plan.sabotage = Some(sabotage);
            storm::run_plan(&plan).is_err_and(|why| why.contains(reason))
        };
        assert!((0..30).any(notices), "{sabotage:?} went unnoticed");
    }
}

#[test]
fn the_fixed_seeds_of_members_keep_every_promise() {
    let run = |seed| storm::run_plan(&Plan::of_members(seed)).unwrap_or_else(|failure| panic!("{failure}"));
    let (gains, jobs) = (0..7).map(run).fold((0, 0), |(gains, jobs), it| (gains + it.gains, jobs + it.jobs));
    assert!(gains > 50 && jobs > 300, "only {gains} partitions and {jobs} records changed hands");
}

#[test]
fn storms_of_members_notice_planted_faults() {
    for (sabotage, reason) in [
        (Sabotage::AssignBeforeRelease, "two owners"),
        (Sabotage::ForgetRevocations, "two owners"),
        (Sabotage::ConfirmBeforeDurable, "after its acceptance was confirmed"),
        (Sabotage::ReleaseAccepts, "these records are lost"),
    ] {
        let notices = |seed| {
            let mut plan = Plan::of_members(seed);
            plan.sabotage = Some(sabotage);
            storm::run_plan(&plan).is_err_and(|why| why.contains(reason))
        };
        assert!((0..30).any(notices), "{sabotage:?} went unnoticed");
    }
}

#[test]
fn the_seeds_that_once_failed_keep_every_promise() {
    pass(REGRESSIONS.iter().copied());
}

#[test]
fn a_seed_replays_every_message_write_and_answer() {
    let run = |seed| storm::run(seed).unwrap();
    let elsewhere = std::thread::spawn(move || [1, 0].map(run));
    let here = [0, 1].map(run);
    assert_eq!(elsewhere.join().unwrap(), [here[1], here[0]]);
    assert_ne!(here[0].digest, here[1].digest);
}

#[test]
fn nothing_of_a_node_outlives_its_process() {
    let mut sim = Simulation::with_nodes(3);
    let topic = sim.create_topic("orders", rolling().ranges(3));
    let _workload = sim.start_workload(&topic, &Load::default());
    sim.run_for(SECOND);
    for node in sim.nodes() {
        sim.crash(node);
        // Every part of a node holds its runtime, and the runtime holds this.
        assert_eq!(Arc::strong_count(&sim.machine(node).network), 1);
    }
}
