//! A follower is put back from an older copy of its directory, while the only other node with a record is down.

use rangelog_runtime::Sabotage;
use rangelog_tests::{
    checker::Anomaly,
    simulation::{Setup, Simulation},
    workload::Subject,
};

use crate::support::{Cast, SECOND, cast, ms};

#[derive(Clone, Copy)]
enum Backup {
    OfAStoppedNode,
    InMidRun,
}

/// Returns with the old copy started beside the one witness, which has restarted and lacks the last record.
fn restore_beside_a_witness(sabotage: Option<Sabotage>, backup: Backup) -> (Simulation, Subject, Cast) {
    let (mut sim, topic, cast) = cast(Setup::nodes(3).tick(ms(2)).sabotage(sabotage));
    let Cast { range, leader: witness, follower, .. } = cast;
    sim.produce(&topic, range).unwrap();
    if let Backup::OfAStoppedNode = backup {
        sim.crash(follower);
    }
    let copy = sim.disk(follower).snapshot();
    if let Backup::OfAStoppedNode = backup {
        sim.start(follower);
    }
    sim.set_tick(ms(10));
    sim.run_for(ms(1500));
    sim.run_until_healthy();

    sim.power_cut(witness);
    sim.produce_through(&[follower], &topic, range).unwrap();
    sim.crash(cast.primary);
    sim.crash(follower);
    sim.disk(follower).restore(&copy);
    sim.start(follower);
    sim.start(witness);
    sim.run_for(SECOND * 6);
    (sim, topic, cast)
}

fn loses_nothing(backup: Backup) {
    let (mut sim, topic, Cast { range, primary, leader: witness, follower }) = restore_beside_a_witness(None, backup);
    let exit = sim.exit(follower).cloned();
    assert!(matches!(&exit, Some(Err(why)) if why.contains("an old copy")), "{}", sim.describe());
    let writer = sim.witness(&topic, &[witness]);
    let waiting = sim.spawn_produce(writer, range, 1, 16);
    sim.run_for(SECOND);

    sim.start(primary);
    sim.wipe(follower);
    sim.start(follower);
    _ = sim.wait(waiting);
    sim.run_until_healthy();
    sim.audit(&topic).unwrap();
}

#[test]
fn a_copy_of_a_node_that_has_run_since_takes_back_no_record() {
    loses_nothing(Backup::OfAStoppedNode);
}

#[test]
fn a_snapshot_from_the_middle_of_a_nodes_last_run_takes_back_no_record() {
    loses_nothing(Backup::InMidRun);
}

#[test]
fn trusting_an_old_copy_seals_a_record_away() {
    let (mut sim, topic, _) = restore_beside_a_witness(Some(Sabotage::TrustOldCopy), Backup::InMidRun);
    let violations = sim.audit(&topic).expect_err("the sabotage went unnoticed");
    assert!(violations.anomalies().contains(&Anomaly::Lost), "{violations}");
}
