//! Kafka's own clients, and exact requests, against real nodes. The cases are in `tests/kafka`.

use std::ffi::OsStr;

use crate::harness::{
    Process, clean_command,
    docker::Script,
    pytest::{Pytest, is_installed},
};

// The cases are run in parts, so that they share the test threads.
const SOAK: &[&str] = &["test_soak.py"];
const CLIENTS: &[&str] = &["test_every_client.py"];
const ELASTIC: &[&str] =
    &["test_elastic.py", "test_elastic_requests.py", "test_lag.py", "test_restarts.py", "test_sequences.py"];
const COMPACTION: &[&str] = &["test_compacted_clients.py", "test_compaction.py", "test_connect.py", "test_streams.py"];
const EXACTLY_ONCE: &[&str] = &["test_exactly_once.py"];
const TRANSACTIONS: &[&str] = &["test_tools_transactions.py", "test_transaction_requests.py", "test_transactions.py"];
const CONSUMER_GROUPS: &[&str] = &["test_consumer_group_requests.py", "test_consumer_groups.py"];
const SHARE_GROUPS: &[&str] = &["test_share_groups.py", "test_share_requests.py"];
const MIRRORS: &[&str] = &["test_mirror.py"];
const TOOLS: &[&str] = &[
    "test_differential.py",
    "test_tools_cluster.py",
    "test_tools_groups.py",
    "test_tools_records.py",
    "test_tools_topics.py",
];
const ACCESS: &[&str] = &[
    "test_access.py",
    "test_acl_matrix.py",
    "test_acls.py",
    "test_certificates.py",
    "test_quotas.py",
    "test_reauthentication.py",
    "test_sasl.py",
    "test_scram_users.py",
    "test_tokens.py",
];

fn assert_passes(args: &[impl AsRef<OsStr>]) {
    if let Some(pytest) = Pytest::if_installed().filter(|_| has_clients()) {
        pytest.assert_passes(args);
    }
}

#[test]
fn no_client_loses_a_record_through_faults() {
    assert_passes(SOAK);
}

#[test]
fn every_client_produces_consumes_and_administers() {
    assert_passes(CLIENTS);
}

#[test]
fn a_partition_of_an_elastic_topic_is_as_one_of_a_fixed_topic() {
    assert_passes(ELASTIC);
}

#[test]
fn topics_are_compacted_and_streams_and_connect_run_on_them() {
    assert_passes(COMPACTION);
}

#[test]
fn transactions_are_whole_and_isolated_and_fence_old_producers() {
    assert_passes(TRANSACTIONS);
}

#[test]
fn four_clients_book_each_transfer_exactly_once_through_faults() {
    assert_passes(EXACTLY_ONCE);
}

#[test]
fn consumer_groups_rebalance_incrementally_and_convert_while_they_run() {
    assert_passes(CONSUMER_GROUPS);
}

#[test]
fn share_groups_deliver_each_record_until_it_is_acknowledged() {
    assert_passes(SHARE_GROUPS);
}

#[test]
fn kafkas_tools_work_and_replies_match_a_real_kafkas() {
    assert_passes(TOOLS);
}

#[test]
fn applications_move_in_from_a_real_kafka() {
    assert_passes(MIRRORS);
}

#[test]
fn logins_permissions_and_quotas_hold() {
    assert_passes(ACCESS);
}

#[test]
fn all_other_cases_pass() {
    let groups = [CONSUMER_GROUPS, SHARE_GROUPS, MIRRORS].concat();
    let others = [SOAK, CLIENTS, ELASTIC, COMPACTION, TRANSACTIONS, EXACTLY_ONCE, &groups, TOOLS, ACCESS].concat();
    assert_passes(&Vec::from_iter(others.iter().map(|file| format!("--ignore={file}"))));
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

    let name = &cluster.name;
    let image = &kcat.name;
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

fn has_clients() -> bool {
    let check = "for program in javac mvn go npm openssl; do command -v $program || exit; done";
    has_kcat() && is_installed("sh", &["-c", check], "apt-get install default-jdk-headless maven golang-go npm openssl")
}
