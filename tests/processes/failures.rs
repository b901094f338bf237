//! Processes stop, crash and lose their disks, and no acknowledged record is lost or repeated.

use std::{fs, ops::Range};

use crate::harness::{Cluster, Load, eventually};

const NODES: [u32; 3] = [1, 2, 3];

#[test]
fn a_rolling_restart_under_load_hands_over_and_no_client_sees_an_error() {
    // With this much patience, a busy machine causes no failover. Only a node that did not hand over would.
    let mut cluster = Cluster::plan(3).with("--set liveness.timeout=10s");
    cluster.start_nodes(NODES);
    let mut load = Load::start(cluster.cli(), "orders");
    for node in NODES {
        let stopped = cluster.terminate(node);
        let leader = stopped.stderr.lines().rfind(|line| line.ends_with("leads the cluster")).unwrap();
        assert!(stopped.code == Some(0) && !leader.contains(&format!("node {node} leads")), "{stopped:#?}");
        load.wait_for_progress();
        for other in NODES.into_iter().filter(|&other| other != node) {
            assert_eq!(cluster.metric(other, "rangelog_failovers_total").unwrap_or(0.0), 0.0);
        }
        cluster.start_nodes([node]);
        cluster.cli().wait_until_whole(&NODES);
    }
    load.finish().assert_read_by(&cluster.cli());
}

#[test]
fn killing_the_leader_and_then_every_node_loses_nothing() {
    let mut cluster = Cluster::start(3);
    let mut load = Load::start(cluster.cli(), "orders");
    let status = cluster.cli().wait_for_status("there is a leader", |status| status["leader"].is_u64());
    let leader = status["leader"].as_u64().unwrap() as u32;

    cluster.kill([leader]);
    load.wait_for_progress();
    cluster.start_nodes([leader]);
    load.wait_for_progress();

    cluster.kill(NODES);
    cluster.start_nodes(NODES);
    load.wait_for_progress();

    let acknowledged = load.finish();
    NODES.into_iter().for_each(|node| acknowledged.assert_read_by(&cluster.via(node)));
}

#[test]
fn replacing_all_three_disks_one_after_another_loses_nothing() {
    let mut cluster = Cluster::start(3);
    let at_rest = Load::start(cluster.cli(), "archive").finish();
    let mut load = Load::start(cluster.cli(), "orders");
    for node in NODES {
        cluster.kill([node]);
        fs::remove_dir_all(cluster.data_dir(node)).unwrap();
        cluster.start_nodes([node]);
        cluster.via(node).wait_until_whole(&NODES);
        load.wait_for_progress();
    }
    load.finish().assert_read_by(&cluster.cli());
    at_rest.assert_read_by(&cluster.cli());
}

#[test]
fn a_node_with_a_damaged_raft_store_refuses_to_start_and_its_advice_works() {
    let mut cluster = Cluster::start(3);
    let acknowledged = Load::start(cluster.cli(), "orders").finish();
    cluster.kill([2]);
    let log = cluster.data_dir(2).join("raft/log");
    fs::write(&log, vec![0xa5; fs::metadata(&log).unwrap().len() as usize]).unwrap();

    cluster.spawn(2);
    cluster.process(2).wait().assert_failure(1, &["damaged", "will not vote", "move the directory aside"]);

    fs::rename(cluster.data_dir(2), cluster.data_dir(2).with_extension("aside")).unwrap();
    cluster.start_nodes([2]);
    cluster.via(2).wait_until_whole(&NODES);
    acknowledged.assert_read_by(&cluster.via(2));
}

#[test]
fn a_deleted_topic_frees_the_disk_of_a_node_that_was_down() {
    const BULK: u64 = 2 << 20;
    let mut cluster = Cluster::start(3);
    let wait_until_stored = |cluster: &Cluster, wanted: Range<u64>| {
        eventually(&format!("each node stores {wanted:?} bytes"), || {
            let stored = NODES.map(|node| cluster.stored_bytes(node));
            if stored.iter().all(|bytes| wanted.contains(bytes)) { Ok(()) } else { Err(format!("{stored:?}")) }
        });
    };
    cluster.cli().feed("produce kept", "one\n").success();
    cluster.cli().feed("produce bulk", format!("{}\n", "x".repeat(BULK as usize / 8)).repeat(8)).success();
    wait_until_stored(&cluster, BULK..2 * BULK);

    cluster.kill([3]);
    cluster.cli().run("topic delete bulk").success();
    cluster.start_nodes([3]);

    wait_until_stored(&cluster, 1..4096);
    assert_eq!(cluster.via(3).run("consume kept").success(), "one\n");
}

#[cfg(target_os = "linux")]
#[test]
fn a_node_whose_writes_fail_recovers_by_itself_once_they_work_again() {
    use rustix::process::{Resource, Rlimit, prlimit};

    use crate::harness::{PROGRAM, clean_command};

    // Past its limit on file size a process gets an error from every write, as long as it ignores the signal.
    let mut cluster = Cluster::plan(1);
    let mut command = clean_command("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh", PROGRAM]).args(cluster.command(1).get_args());
    cluster.spawn_with(1, &mut command);
    cluster.wait_until_ready(1);
    let mut load = Load::start(cluster.cli(), "orders");

    let pid = cluster.process(1).pid();
    let usual = rustix::process::getrlimit(Resource::Fsize);
    prlimit(Some(pid), Resource::Fsize, Rlimit { current: Some(0), ..usual }).unwrap();
    cluster.process(1).wait_for_line("recovering from the disk in 500ms");
    prlimit(Some(pid), Resource::Fsize, usual).unwrap();

    load.wait_for_progress();
    load.finish().assert_read_by(&cluster.cli());
    cluster.terminate(1).success();
}
