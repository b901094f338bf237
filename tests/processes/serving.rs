//! `serve` and `dev` on a good day.

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::{Cli, Cluster, PortOffset, Process, SMALL, eventually, http_get, rangelog, readiness};

#[test]
fn a_lone_node_says_where_it_listens_and_keeps_its_records_when_its_ports_change() {
    let home = TempDir::new().unwrap();
    let start = || {
        let mut command = rangelog("serve --listen 127.0.0.1:0 --peer-listen 127.0.0.1:0 --http-listen 127.0.0.1:0");
        let mut node =
            Process::spawn(command.args(SMALL.split(' ')).env("RANGELOG_PORT", "injected").current_dir(&home));
        let line = node.wait_for_line("listens on");
        node.wait_for_line("node 1 is ready");
        let address = |name| line.split_once(name).unwrap().1.split(',').next().unwrap().to_owned();
        assert_eq!(readiness(&address("HTTP ")), Ok(()));
        (node, Cli::new([address("gRPC ")]))
    };

    let (mut node, cli) = start();
    cli.feed("produce orders", "one\ntwo\n").success();
    node.signal(Signal::INT);
    node.wait().success();
    assert!(home.path().join("rangelog-data").is_dir());

    let (_node, cli) = start();
    assert_eq!(cli.run("consume orders").success(), "one\ntwo\n");
}

#[test]
fn a_node_is_healthy_at_once_but_ready_only_with_a_majority() {
    let mut cluster = Cluster::plan(3);
    let not_ready = |cluster: &Cluster| match http_get(&cluster.http(2), "/readyz")? {
        (503, reason) if reason.trim().contains(' ') => Ok(()),
        other => Err(format!("{other:?}")),
    };
    cluster.spawn(2);
    cluster.process(2).wait_for_line("listens on");
    assert_eq!(http_get(&cluster.http(2), "/healthz").unwrap().0, 200);
    assert_eq!(not_ready(&cluster), Ok(()));

    cluster.start_nodes([3, 1]);
    cluster.wait_until_ready(2);

    cluster.kill([1, 3]);
    eventually("the node knows that it is alone", || not_ready(&cluster));
    cluster.via(2).feed("produce orders --timeout 1s", "refused\n").assert_failure(1, &["error"]);
    cluster.terminate(2).success();
}

#[test]
fn the_promised_metrics_exist_from_the_start() {
    let cluster = Cluster::start(1);
    let expected = [
        "rangelog_reconcile_pass_seconds_bucket",
        "rangelog_reconcile_cycle_seconds_bucket",
        "rangelog_broker_mailbox_delay_seconds_bucket",
        "rangelog_reconcile_probed_ranges_total",
        "rangelog_reconcile_probe_calls_total",
        "rangelog_reconcile_probe_failures_total",
        "rangelog_disk_syncs_total",
        "rangelog_under_replicated_segments",
        "rangelog_scrub_repairs_total",
    ];
    for name in expected {
        eventually(&format!("{name} exists"), || cluster.metric(1, name).ok_or_else(String::new));
    }

    let syncs = cluster.metric(1, "rangelog_disk_syncs_total");
    cluster.cli().feed("produce orders", "one\n").success();
    assert!(cluster.metric(1, "rangelog_disk_syncs_total") > syncs);
}

#[test]
fn dev_runs_a_cluster_on_the_promised_ports_and_leaves_nothing_behind() {
    let offset = PortOffset::reserve(3);
    let scratch = TempDir::new().unwrap();
    let mut command = rangelog(&format!("dev {SMALL}"));
    command.env("RANGELOG_PORT_OFFSET", offset.to_string()).env("TMPDIR", scratch.path()).current_dir(&scratch);
    let mut dev = Process::spawn(&mut command);
    dev.wait_for_line("The cluster is ready");

    Cli::new([&offset.nodes[0].0]).feed("produce orders", "hello\n").success();
    assert!(offset.kafka.iter().all(|port| std::net::TcpStream::connect(port.to_string()).is_ok()));
    for (grpc, http) in &offset.nodes {
        assert_eq!(Cli::new([grpc]).run("consume orders").success(), "hello\n");
        eventually("the node is ready", || readiness(&http.to_string()));
    }

    dev.signal(Signal::INT);
    dev.wait().success();
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}
