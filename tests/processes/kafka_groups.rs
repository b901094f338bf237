//! Kafka's consumer groups on three nodes. The clients and the cases are in `tests/kafka`.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use crate::harness::{Cluster, clean_command, pytest::Pytest};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka");

/// The script is librdkafka's clients and their judge. `KAFKA_KILLS=40` makes it longer.
#[test]
fn kills_of_the_primary_and_of_the_groups_owner_lose_double_and_reorder_nothing() {
    obey("outages.py", &[&std::env::var("KAFKA_KILLS").unwrap_or_else(|_| "4".to_owned())]);
}

#[test]
fn every_client_waits_for_an_unreachable_owner_and_resumes_at_its_position() {
    obey("unreachable.py", &[]);
}

/// Runs a script against three nodes, and kills and starts those that it names.
fn obey(script: &str, args: &[&str]) {
    let Some(_) = Pytest::if_installed() else { return };
    let mut cluster = Cluster::plan(3).with("--set group.initial_rebalance_delay=0ms");
    cluster.start_nodes(1..=3);
    let mut command = clean_command("python3");
    command.args(["-B", &format!("{SCRIPTS}/{script}")]).args(args).env("KAFKA_BOOTSTRAP", cluster.kafka());
    // The script limits each of its waits, and ends when its input does.
    let mut clients = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut replies, orders) = (clients.stdin.take().unwrap(), BufReader::new(clients.stdout.take().unwrap()));

    for order in orders.lines().map(Result::unwrap) {
        let (verb, nodes) = order.split_once(' ').unwrap();
        let nodes = nodes.split(' ').map(|node| node.parse().unwrap());
        match verb {
            "kill" => cluster.kill(nodes),
            "start" => {
                cluster.start_nodes(nodes);
                cluster.cli().wait_until_whole(&[1, 2, 3]);
            }
            _ => panic!("the script ordered {order:?}"),
        }
        _ = writeln!(replies);
    }
    assert!(clients.wait().unwrap().success(), "the clients found a fault");
}
