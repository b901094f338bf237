//! Kafka's own clients, and exact requests, against real nodes. The cases are in `tests/kafka`.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use crate::harness::{
    Cluster, PROGRAM, Process, clean_command,
    docker::Script,
    pytest::{Pytest, is_installed},
};

const RESTARTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka/restarts.py");
/// The cases that hold for a cluster of any size.
const ANY_CLUSTER: &[&str] = &["test_wire.py", "test_clients.py"];

/// No node dies in these tests, so a busy machine must not be taken for a reason to fail over.
fn start(nodes: u32) -> Cluster {
    let mut cluster = Cluster::plan(nodes).with("--set group.initial_rebalance_delay=0ms --set liveness.timeout=1m");
    cluster.start_nodes(1..=nodes);
    cluster
}

fn assert_passes(nodes: u32, cases: &[&str]) {
    let Some(pytest) = Pytest::if_installed() else { return };
    let mut cluster = start(nodes);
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

#[test]
fn every_version_of_every_request_is_served_as_the_manual_says() {
    assert_passes(3, &["test_versions.py", "test_partitions.py", "test_admin.py"]);
}

#[test]
fn records_cross_between_the_protocols_unchanged() {
    assert_passes(1, &["test_native.py"]);
}

#[test]
fn kafkas_clients_keep_key_order_across_splits_and_merges() {
    assert_passes(3, &["test_elastic.py"]);
}

#[test]
fn no_batch_is_acknowledged_while_an_earlier_one_is_missing() {
    assert_passes(3, &["test_sequences.py"]);
}

/// The script is the producers and their judge. `KAFKA_RESTARTS=20` makes it longer.
#[test]
fn rolling_restarts_of_five_nodes_lose_and_double_nothing_that_librdkafka_delivered() {
    let Some(_) = Pytest::if_installed() else { return };
    let mut cluster = Cluster::start(5);
    let restarts = std::env::var("KAFKA_RESTARTS").unwrap_or_else(|_| "5".to_owned());
    let mut command = clean_command("python3");
    command.args(["-B", RESTARTS, &restarts]).env("KAFKA_BOOTSTRAP", cluster.kafka());
    command.env("RANGELOG_BINARY", PROGRAM).env("RANGELOG_SERVER", cluster.cli().servers);
    // The script limits each of its waits, and ends when its input does.
    let mut producers = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut replies = producers.stdin.take().unwrap();
    for order in BufReader::new(producers.stdout.take().unwrap()).lines().map(Result::unwrap) {
        let node = order.strip_prefix("restart ").and_then(|node| node.parse().ok()).expect("an order names a node");
        cluster.terminate(node).success();
        // Partitions change their leaders when a node is given up, and again when it returns.
        cluster.cli().wait_for_status("the node is missed", |status| {
            status["nodes"].as_array().unwrap().iter().any(|it| it["id"] == node && it["alive"] == false)
        });
        cluster.start_nodes([node]);
        cluster.cli().wait_until_whole(&[1, 2, 3, 4, 5]);
        _ = writeln!(replies);
    }
    assert!(producers.wait().unwrap().success(), "the producers found a fault");
}

#[test]
fn kcat_and_sarama_produce_and_consume_in_groups() {
    if has_kcat() && has_sarama() {
        assert_passes(3, &["test_tools.py"]);
    }
}

/// The cases read the node's memory from `/proc`.
#[cfg(target_os = "linux")]
#[test]
fn no_bytes_on_the_kafka_port_stop_a_node_or_grow_its_memory() {
    let Some(pytest) = Pytest::if_installed() else { return };
    let mut cluster = start(1);
    let pid = cluster.process(1).pid().as_raw_nonzero().to_string();
    pytest.assert_passes(pytest.command(&cluster, &["test_bad_input.py"]).env("RANGELOG_PID", pid));
    let log = cluster.process(1).stderr();
    assert!(log.contains("the client speaks TLS") && log.contains("the client speaks HTTP") && !log.contains("panic"));
}

#[test]
fn kcat_reaches_the_docker_cluster_from_the_host_and_from_a_container() {
    let Some(cluster) = Script::if_docker().filter(|_| has_kcat()) else { return };
    // The script makes an image of any program and its libraries, and removes it again.
    let Some(mut kcat) = Script::if_docker() else { return };
    kcat.program = Process::run(clean_command("sh").args(["-c", "command -v kcat"]), "").success().trim().to_owned();
    kcat.run("image", "").success();
    cluster.run("up", "").success();
    cluster.cli().run("topic create orders --ranges 3").success();

    let (name, image) = (&cluster.name, &kcat.name);
    let on_the_host = format!("kcat -b {}", cluster.ports.kafka[0]);
    let in_a_container = format!(
        "docker run --rm --interactive --label rangelog.cluster={name} --network {name}-clients --dns 127.0.0.1 \
         {image}:local -b {name}-node1:9092"
    );
    let run = |kcat: &str, args: &str, input: &str| {
        let mut words = kcat.split(' ').chain(args.split(' '));
        Process::run(clean_command(words.next().unwrap()).args(words), input).success()
    };
    // The partitions have different leaders, so each client has to reach every node at the address that it is given.
    for (writer, reader, first) in [(&on_the_host, &in_a_container, 0), (&in_a_container, &on_the_host, 30)] {
        let numbers = first..first + 30;
        run(writer, "-P -t orders -K:", &numbers.clone().map(|it| format!("{it}:{it}\n")).collect::<String>());
        let read = run(reader, "-X auto.offset.reset=earliest -e -G billing orders", "");
        let mut read: Vec<u32> = read.lines().map(|line| line.parse().unwrap()).collect();
        read.sort_unstable();
        assert_eq!(read, Vec::from_iter(numbers));
    }
}

fn has_kcat() -> bool {
    is_installed("kcat", &["-V"], "apt-get install kcat")
}

fn has_sarama() -> bool {
    let check = "go version && test -d /usr/share/gocode/src/github.com/Shopify/sarama";
    is_installed("sh", &["-c", check], "apt-get install golang-go golang-github-shopify-sarama-dev")
}
