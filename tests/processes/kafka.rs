//! Kafka's own clients, and exact requests, against real nodes. The cases are in `tests/kafka`.

use crate::harness::{Cluster, pytest::Pytest};

/// The cases that hold for a cluster of any size.
const ANY_CLUSTER: &[&str] = &["test_wire.py", "test_clients.py"];

fn assert_passes(nodes: u32, cases: &[&str]) {
    let Some(pytest) = Pytest::if_installed() else { return };
    let mut cluster = Cluster::plan(nodes).with("--set group.initial_rebalance_delay=0ms");
    cluster.start_nodes(1..=nodes);
    pytest.assert_passes(&mut pytest.command(&cluster, cases));
    assert!((1..=nodes).all(|node| cluster.process(node).is_running()), "a node has exited");
}

#[test]
fn kafkas_clients_work_against_one_node() {
    assert_passes(1, ANY_CLUSTER);
}

#[test]
fn kafkas_clients_work_against_three_nodes() {
    assert_passes(3, ANY_CLUSTER);
}
