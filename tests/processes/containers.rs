//! Three nodes in containers, each with a network address and a disk of its own.

use crate::harness::{
    Load,
    containers::Containers,
    docker::{NODES, Script},
};

#[test]
fn what_is_produced_through_each_node_is_read_through_each_and_outlives_kill_9() {
    let Some(cluster) = Containers::if_docker() else { return };
    let mut acknowledged =
        Vec::from(NODES.map(|node| Load::start(cluster.script.via(node), &format!("via{node}")).finish()));
    for node in NODES {
        acknowledged.iter().for_each(|records| records.assert_read_by(&cluster.script.via(node)));
    }

    let mut load = Load::start(cluster.script.cli(), "orders");
    for victims in [&[2][..], &NODES] {
        cluster.end(victims, "KILL");
        if victims.len() == 1 {
            load.wait_for_progress();
        }
        cluster.start(victims);
        load.wait_for_progress();
    }
    acknowledged.push(load.finish());
    for node in NODES {
        acknowledged.iter().for_each(|records| records.assert_read_by(&cluster.script.via(node)));
    }
}

#[test]
fn the_script_runs_a_cluster_keeps_its_data_and_removes_all_that_it_made() {
    let Some(script) = Script::if_docker() else { return };
    go_through_the_verbs(&script);
}

#[test]
fn what_the_script_asks_of_docker_makes_a_working_cluster() {
    let Some(script) = Script::if_namespaces() else { return };
    go_through_the_verbs(&script);
}

fn go_through_the_verbs(script: &Script) {
    let run = |args: &str| script.run(args, "").success();
    script.run("kill 1", "").assert_failure(1, &["is not up"]);
    script.run("up many", "").assert_failure(2, &["not a number of nodes"]);
    let taken = std::net::TcpListener::bind(script.ports.nodes[1].0.to_string()).unwrap();
    script.run("up", "").assert_failure(1, &["is in use", "RANGELOG_PORT_OFFSET"]);
    drop(taken);

    assert!(run("up").contains(&script.cli().servers));
    script.run("cli produce orders", "one\ntwo\n").success();
    assert_eq!(script.via(3).run("consume orders").success(), "one\ntwo\n");
    script.run("kill 4", "").assert_failure(2, &["the nodes are 1 2 3"]);
    script.run("cli topic describe missing", "").assert_failure(1, &["missing"]);

    for (harm, state, cure) in
        [("kill", "exited", "start"), ("pause", "paused", "resume"), ("isolate", "isolated", "heal")]
    {
        run(&format!("{harm} 2"));
        assert!(run("status").lines().any(|line| line.starts_with('2') && line.contains(state)));
        run(&format!("{cure} 2"));
        script.wait_until_ready(2);
    }
    assert!(run("logs").contains("node2 | node 2 is ready"));

    run("down");
    script.run("up 1", "").assert_failure(1, &["data is on 3 nodes"]);
    run("up");
    assert_eq!(run("cli consume orders"), "one\ntwo\n");

    run("down --volumes");
    for listing in ["container ls --all", "network ls", "volume ls", "image ls --all"] {
        let left = script.docker(&format!("{listing} --quiet --filter=label=rangelog.cluster={}", script.name));
        assert_eq!(left, "", "{listing}");
    }
}
