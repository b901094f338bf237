//! Faults in Kafka's fetch path, each of which the checker of Kafka's clients must notice.

use rangelog_runtime::Sabotage;
use rangelog_tests::simulation::Setup;

use crate::support::{SECOND, ms};

/// Runs the clients while one node is cut off from the others for a time, and can still be reached by clients.
fn run(sabotage: Option<Sabotage>) -> Result<u64, String> {
    let mut sim = Setup::nodes(3).tick(ms(2)).sabotage(sabotage).start();
    let clients = sim.start_kafka(3);
    sim.run_for(SECOND * 4);
    sim.isolate(1);
    sim.run_for(SECOND * 30);
    sim.heal();
    sim.stop_kafka(clients)
}

#[track_caller]
fn catches(sabotage: Sabotage, fault: &str) {
    let why = run(Some(sabotage)).expect_err("the sabotage went unnoticed");
    assert!(why.contains(fault), "{why}");
}

#[test]
fn kafkas_clients_keep_their_promises_through_a_node_that_is_cut_off() {
    assert!(run(None).unwrap() > 30);
}

#[test]
fn answering_a_failed_fetch_as_empty_hides_acknowledged_records() {
    catches(Sabotage::FetchHidesFailure, "was said to end at");
}

#[test]
fn leaving_out_the_batch_that_a_fetch_begins_in_skips_records() {
    catches(Sabotage::FetchSkipsBegunBatch, "skipped from offset");
}

#[test]
fn a_session_that_keeps_a_partitions_first_offset_repeats_records() {
    catches(Sabotage::SessionKeepsOffset, "nothing new");
}
