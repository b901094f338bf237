//! What `serve` refuses to start with. Each refusal names its cause and its remedy, and changes nothing.

use std::{fs, net::TcpListener};

use tempfile::TempDir;

use crate::harness::{Cluster, Output, PortOffset, Process, rangelog};

/// Runs `serve` in an empty directory, and asserts that it stays empty.
#[track_caller]
fn refused(args: &str, variables: &[(&str, &str)]) -> Output {
    let home = TempDir::new().unwrap();
    let mut command =
        rangelog(&format!("serve --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --http-listen off {args}"));
    let output = Process::run(command.envs(variables.iter().copied()).current_dir(&home), "");
    assert_eq!((fs::read_dir(&home).unwrap().count(), output.stdout.as_str()), (0, ""), "{output:#?}");
    output
}

#[test]
fn a_wrong_call_exits_2() {
    Process::run(&mut rangelog(""), "").assert_failure(2, &["Usage: rangelog"]);
    Process::run(&mut rangelog("dev --nodes 0"), "").assert_failure(2, &["--nodes"]);
    refused("--lisen 127.0.0.1:0", &[]).assert_failure(2, &["--listen"]);
    refused("--set reconcile.intervl=1s", &[]).assert_failure(2, &["did you mean reconcile.interval?"]);
    refused("--set reconcile.batch=0", &[]).assert_failure(2, &["reconcile.batch", "use 1 to"]);
}

#[test]
fn a_bad_variable_or_file_is_named() {
    refused("", &[("RANGELOG_SCRUB_INTERVAL", "5")]).assert_failure(1, &["RANGELOG_SCRUB_INTERVAL", "like 250ms"]);
    refused("--config missing.toml", &[]).assert_failure(1, &["missing.toml", "check the path"]);

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "[reconcile]\nbach = 5\n").unwrap();
    let path = file.path().to_str().unwrap();
    refused("", &[("RANGELOG_CONFIG", path)]).assert_failure(1, &[path, "did you mean reconcile.batch?"]);
}

#[test]
fn a_wildcard_is_never_advertised_to_peers() {
    refused("--peer-listen 0.0.0.0:0", &[]).assert_failure(1, &["wildcard", "--peer-advertise"]);
    refused("--peer-advertise 0.0.0.0:7401", &[]).assert_failure(2, &["wildcard"]);
}

#[test]
fn a_node_is_not_exposed_by_accident() {
    refused("--listen 0.0.0.0:0", &[]).assert_failure(1, &["0.0.0.0:0", "--auth", "--insecure"]);
}

#[test]
fn a_port_in_use_is_named_with_its_flag() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--peer-listen", "--http-listen", "--kafka-listen"] {
        refused(&format!("{flag} {address}"), &[]).assert_failure(1, &[&address, "in use", &format!("with {flag}")]);
    }

    let offset = PortOffset::reserve(1);
    let _taken = TcpListener::bind(offset.nodes[0].1.to_string()).unwrap();
    Process::run(rangelog("dev --nodes 1").env("RANGELOG_PORT_OFFSET", offset.to_string()), "")
        .assert_failure(1, &[&offset.nodes[0].1.to_string(), "in use", "RANGELOG_PORT_OFFSET"]);
}

#[test]
fn a_locked_directory_is_refused_and_its_node_carries_on() {
    let cluster = Cluster::start(1);
    refused("", &[("RANGELOG_DATA_DIR", cluster.data_dir(1).to_str().unwrap())])
        .assert_failure(1, &["locked by another process", "--data-dir"]);
    cluster.cli().feed("produce orders", "one\n").success();
}

#[test]
fn somebody_elses_file_is_not_overwritten() {
    let directory = TempDir::new().unwrap();
    let journal = directory.path().join("journal");
    fs::write(&journal, "mine").unwrap();
    refused("", &[("RANGELOG_DATA_DIR", directory.path().to_str().unwrap())])
        .assert_failure(1, &["journal", "--data-dir"]);
    assert_eq!((fs::read_to_string(journal).unwrap().as_str(), fs::read_dir(&directory).unwrap().count()), ("mine", 1));
}

#[test]
fn a_file_is_not_a_data_directory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    refused("", &[("RANGELOG_DATA_DIR", file.path().to_str().unwrap())])
        .assert_failure(1, &["not a directory", "--data-dir"]);
}

#[test]
fn a_directory_that_is_newer_or_another_nodes_is_left_as_it_is() {
    let mut cluster = Cluster::start(1);
    cluster.terminate(1).success();
    let before = cluster.files(1);

    Process::run(cluster.command(1).args(["--node-id", "2"]), "").assert_failure(1, &["node 1", "--node-id"]);
    assert!(cluster.files(1) == before);

    // Every release starts this file with a checksum of the rest, a name of eight bytes and the format's number.
    let path = cluster.data_dir(1).join("identity");
    let mut identity = before[&path].clone();
    identity[12..16].copy_from_slice(&u32::MAX.to_le_bytes());
    let checksum = rangelog_protocol::checksum(&identity[4..]);
    identity[..4].copy_from_slice(&checksum.to_le_bytes());
    fs::write(path, identity).unwrap();
    let before = cluster.files(1);

    Process::run(&mut cluster.command(1), "").assert_failure(1, &["format", "release"]);
    assert!(cluster.files(1) == before);
}

#[test]
fn another_clusters_directory_is_refused_and_harms_neither_cluster() {
    let mut theirs = Cluster::start(1);
    theirs.cli().feed("produce theirs", "kept\n").success();
    theirs.terminate(1).success();
    let mut ours = Cluster::start(3);
    ours.kill([1]);

    let mut mixed_up = ours.command(1);
    Process::run(mixed_up.arg("--data-dir").arg(theirs.data_dir(1)), "").assert_failure(1, &["cluster", "--peers"]);

    ours.start_nodes([1]);
    ours.cli().wait_until_whole(&[1, 2, 3]);
    theirs.start_nodes([1]);
    assert_eq!(theirs.cli().run("consume theirs").success(), "kept\n");
}
